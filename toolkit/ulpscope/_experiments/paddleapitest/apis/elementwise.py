"""Elementwise APIs, with numbers as operands."""

import math
from collections.abc import Callable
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
        if " " not in names or not isinstance(value := a.raw(name), int | float | complex):
            operands.append(View(name))
        else:
            operands.append(int(a[name]) if isinstance(value, bool) else a[name])
    axes = {x.name: labels_of("...", len(a.tensor(x.name).shape)) for x in operands if isinstance(x, View)}
    if not axes:
        raise UlpscopeError("it has no tensor")
    return Plan(find(CATALOGUE[op], params), operands, axes)


def _unary(
    homes: str, names: str, op: str = "", more: str = "", **params: Callable[[Arguments], Any]
) -> None:
    def translation(op: str, a: Arguments) -> Plan:
        return _elementwise(op, "x", a, **{key: read(a) for key, read in params.items()})

    for name in names.split():
        add(homes, name, f"x {more}", partial(translation, op or name))


def _bound(a: Arguments, name: str, open_end: float) -> Any:
    return None if a[name] == open_end else a[name]


def _softplus_beta(a: Arguments) -> float:
    # Past the threshold the result is x itself. The inputs stay within 0.6.
    return a.number("beta", 1e-3, a.number("threshold", 0, math.inf) / 0.61)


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
_unary("pt", "polygamma", more="n", n=lambda a: a.number("n", 0, 30))
_unary("f", "elu", more="alpha=1.0", alpha=lambda a: a["alpha"])
_unary("f", "softplus", more="beta=1 threshold=20", beta=_softplus_beta)
_unary(
    "f",
    "gelu",
    more="approximate=False",
    approximate=lambda a: (
        "tanh" if a.among("approximate", False, True, "none", "tanh") in (True, "tanh") else "none"
    ),
)
_unary(
    "pt",
    "clip",
    more="min=None max=None",
    min=lambda a: _bound(a, "min", -math.inf),
    max=lambda a: _bound(a, "max", math.inf),
)
_unary(
    "pt",
    "nan_to_num",
    more="nan=0.0 posinf=None neginf=None",
    nan=lambda a: a["nan"],
    posinf=lambda a: a["posinf"],
    neginf=lambda a: a["neginf"],
)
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
