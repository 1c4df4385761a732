"""Elementwise APIs, with numbers as operands."""

import math
from functools import partial
from typing import Any

from ulpscope._common.errors import UlpscopeError
from ulpscope._experiments.paddleapitest.arguments import Arguments
from ulpscope._experiments.paddleapitest.plan import Number, Plan, View
from ulpscope._operators.catalogue.contractions import labels_of
from ulpscope._operators.lookup import CATALOGUE, find

from .table import add


def _elementwise(op: str, names: str, a: Arguments, **params: Any) -> Plan:
    operands: list[View | Number] = []
    for name in names.split():
        if len(names.split()) > 1 and isinstance(a.raw(name), int | float | complex):
            operands.append(int(a[name]) if isinstance(a[name], bool) else a[name])
        else:
            operands.append(View(name))
    axes = {x.name: labels_of("...", len(a.tensor(x.name).shape)) for x in operands if isinstance(x, View)}
    if not axes:
        raise UlpscopeError("it has no tensor")
    return Plan(find(CATALOGUE[op], params), operands, axes)


def _unary(homes: str, names: str, op: str = "", more: str = "") -> None:
    """APIs whose other arguments, `more`, are covered only at their defaults."""
    for name in names.split():
        add(homes, name, f"x {more}", partial(_elementwise, op or name, "x"))


def _clip(a: Arguments) -> Plan:
    low, high = None if a["min"] == -math.inf else a["min"], None if a["max"] == math.inf else a["max"]
    return _elementwise("clip", "x", a, min=low, max=high)


def _gelu(a: Arguments) -> Plan:
    by_tanh = a.among("approximate", False, True, "none", "tanh") in (True, "tanh")
    return _elementwise("gelu", "x", a, approximate="tanh" if by_tanh else "none")


def _nan_to_num(a: Arguments) -> Plan:
    return _elementwise("nan_to_num", "x", a, nan=a["nan"], posinf=a["posinf"], neginf=a["neginf"])


def _softplus(a: Arguments) -> Plan:
    # Past the threshold the result is x itself. The inputs stay within 0.6.
    largest = a.number("threshold", 0, math.inf) / 0.61
    return _elementwise("softplus", "x", a, beta=a.number("beta", 1e-3, largest))


def _scale(a: Arguments) -> Plan:
    a.flag("bias_after_scale")
    if "int" in a.tensor("x").dtype and a.number("scale", -math.inf, math.inf) % 1:
        raise a.refusal("scale", "for integers it is no plain product")
    return _elementwise("multiply", "x scale", a)


_unary(
    "pt",
    "abs sign square reciprocal sqrt rsqrt floor ceil angle exp expm1 log log2 log10 log1p sin cos tan asin "
    "acos atan sinh cosh tanh asinh acosh atanh sinc erf erfinv lgamma digamma i0 i0e i1 i1e sigmoid",
)
_unary("f", "sigmoid tanh log_sigmoid mish relu")
_unary("f", "silu swish", "silu", "inplace=False")
_unary("pt", "neg negative", "negative")
_unary("t", "__neg__", "negative")
_unary("t", "__abs__", "abs")
_unary("pt", "gammaln", "lgamma")
_unary("pt", "round", more="decimals=0")
_unary("pt", "logit", more="eps=None")
add("pt", "polygamma", "x n", lambda a: _elementwise("polygamma", "x", a, n=a.number("n", 0, 30)))
add("f", "elu", "x alpha=1.0", lambda a: _elementwise("elu", "x", a, alpha=a["alpha"]))
add("f", "softplus", "x beta=1 threshold=20", _softplus)
add("f", "gelu", "x approximate=False", _gelu)
add("pt", "clip", "x min=None max=None", _clip)
add("pt", "nan_to_num", "x nan=0.0 posinf=None neginf=None", _nan_to_num)
add("pt", "trunc", "input", partial(_elementwise, "trunc", "input"))
add("pt", "scale", "x scale=1.0 bias=0.0 bias_after_scale=True act=None", _scale)
for _op, _names, _marks, _more in (
    ("add", "add", "add", "* alpha=1"),
    ("subtract", "subtract", "sub", "* alpha=1"),
    ("multiply", "multiply", "mul", ""),
    ("divide", "divide", "truediv div", "* rounding_mode=None"),
    ("pow", "pow", "pow", ""),
    ("remainder", "remainder mod floor_mod", "mod", ""),
    ("floor_divide", "floor_divide", "floordiv", ""),
    *((name, name, "", "") for name in ("maximum", "minimum", "hypot", "atan2", "logaddexp", "copysign")),
):
    add("pt", _names, f"x y {_more}", partial(_elementwise, _op, "x y"))
    for _mark in _marks.split():
        add("t", f"__{_mark}__", "x y", partial(_elementwise, _op, "x y"))
        add("t", f"__r{_mark}__", "x y", partial(_elementwise, _op, "y x"))
for _op, _names, _order in (
    ("greater_than", "greater_than __gt__", "x y"),
    ("greater_than", "less_than __lt__", "y x"),
    ("greater_equal", "greater_equal __ge__", "x y"),
    ("greater_equal", "less_equal __le__", "y x"),
    ("equal", "equal __eq__", "x y"),
):
    add("p", _names.split()[0], "x y", partial(_elementwise, _op, _order))
    add("t", _names, "x y", partial(_elementwise, _op, _order))
