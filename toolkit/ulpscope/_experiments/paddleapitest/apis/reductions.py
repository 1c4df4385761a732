"""APIs that work along axes."""

import math
from functools import partial
from typing import Any

from ulpscope._experiments.paddleapitest.arguments import Arguments
from ulpscope._experiments.paddleapitest.plan import Plan, View
from ulpscope._operators.catalogue.contractions import Labels

from .table import add, long_axes, planned


def _reduction(op: str, a: Arguments, **params: Any) -> Plan:
    shape, axis = a.tensor("x").shape, None if a["axis"] == () else a["axis"]
    # A 0-d tensor has the axes 0 and -1.
    axis = None if not shape and axis in (0, -1, (0,), (-1,)) else axis
    params |= {"axis": axis, "keepdims": a.flag("keepdim")}
    return planned(a, op, params, ("x", long_axes(len(shape), axis)))


def _spread(op: str, a: Arguments) -> Plan:
    unbiased = a.among("unbiased", None, False, True)
    return _reduction(op, a, ddof=a.among("correction", 1, 0) if unbiased is None else int(unbiased))


def _vector_norm(a: Arguments) -> Plan:
    p = 2 if a["p"] in (None, "fro") else a.number("p", -math.inf, math.inf)
    return _reduction("vector_norm", a, ord=str(p) if math.isinf(p) else p)


def _norm(a: Arguments) -> Plan:
    """Over two axes it is a matrix norm, and of those only Frobenius's is a vector norm too."""
    if isinstance(a["axis"], tuple) and len(a["axis"]) == 2:
        a.among("p", "fro")
    return _vector_norm(a)


def _median(a: Arguments) -> Plan:
    shape, axis = a.tensor("x").shape, a["axis"]
    labels = long_axes(len(shape), axis)
    kept = tuple(1 if isinstance(label, str) else n for label, n in zip(labels, shape, strict=True))
    result = View(shape=kept if a.flag("keepdim") else None)
    return planned(a, "median", {"axis": axis}, ("x", labels), result=result)


def _along(op: str, a: Arguments, x: str = "x", axis: str = "axis", **params: Any) -> Plan:
    shape, along = a.tensor(x).shape, a[axis]
    flat = not shape or (along is None and op in ("cumsum", "cumprod", "logcumsumexp"))
    view = View(x, shape=(math.prod(shape),) if flat else None)
    result = View(shape=() if flat and along is not None else None)
    params["axis"] = -1 if flat and along is None else along
    return planned(a, op, params, (view, long_axes(len(shape), along)), result=result)


def _sort(a: Arguments) -> Plan:
    a.flag("stable")
    return _along("sort", a)


def _topk(a: Arguments) -> Plan:
    shape, axis, k = a.tensor("x").shape, -1 if a["axis"] is None else a["axis"], a["k"]
    return planned(
        a,
        "topk",
        {"k": k, "axis": axis},
        ("x", long_axes(len(shape), axis)),
        named=lambda tensors: {"k": min(k, tensors["x"].shape[axis])},
        pick=(0, "the values are judged, and not the indices"),
    )


def _stretch(rank: int, axis: int) -> Labels:
    return tuple("w" if n == range(rank)[axis] else n - rank for n in range(rank))


def _diff(a: Arguments) -> Plan:
    labels, params = _stretch(len(a.tensor("x").shape), a["axis"]), {"n": a["n"], "axis": a["axis"]}
    parts = ((name, labels) for name in a.present("prepend", "x", "append"))
    return planned(a, "diff", params, *parts, least={"w": 2 * a.number("n", 1, 64)})


def _unfold_axis(a: Arguments) -> Plan:
    params = {name: a[name] for name in ("axis", "size", "step")}
    labels = _stretch(len(a.tensor("x").shape), a["axis"])
    return planned(a, "unfold_axis", params, ("x", labels), least={"w": a["size"] + a["step"]})


_REDUCE = "x axis=None keepdim=False"
add("pt", "sum", "x axis=None dtype=None keepdim=False", partial(_reduction, "sum"))
add("pt", "mean", f"{_REDUCE} * dtype=None", partial(_reduction, "mean"))
add("pt", "prod", f"{_REDUCE} dtype=None out=None", partial(_reduction, "prod"))
add("pt", "max amax", _REDUCE, partial(_reduction, "max"))
add("pt", "min amin", _REDUCE, partial(_reduction, "min"))
add("pt", "logsumexp", _REDUCE, partial(_reduction, "logsumexp"))
add("pt", "var", "x axis=None unbiased=None keepdim=False * correction=1", partial(_spread, "var"))
add("pt", "std", "x axis=None unbiased=True keepdim=False", partial(_spread, "std"))
add("pt", "median", f"{_REDUCE} mode='avg'", _median)
add("l", "vector_norm", "x p=2.0 axis=None keepdim=False * dtype=None", _vector_norm)
add("ptl", "norm", "x p=None axis=None keepdim=False out=None dtype=None", _norm)
add("l", "matrix_norm", "x p='fro' axis=(-2,-1) keepdim=False", _norm)
add("pt", "cumprod", "x dim=None * dtype=None", partial(_along, "cumprod", axis="dim"))
add("pt", "sort", "x axis=-1 descending=False stable=False", _sort)
add("pt", "topk", "x k axis=None largest=True sorted=True", _topk)
add("pt", "diff", "x n=1 axis=-1 prepend=None append=None", _diff)
add("pt", "unfold", "x axis size step", _unfold_axis)
add("pt", "softmax", "input dim dtype=None", partial(_along, "softmax", x="input", axis="dim"))
add(
    "f",
    "normalize",
    "x p=2 axis=1 epsilon=1e-12 out=None",
    lambda a: _along("normalize", a, eps=a["epsilon"]),
)
for _op in ("cumsum", "logcumsumexp"):
    add("pt", _op, "x axis=None dtype=None", partial(_along, _op))
for _op in ("softmax", "log_softmax"):
    add("f", _op, "x axis=-1 dtype=None", partial(_along, _op))
for _op in ("fft", "ifft", "rfft"):
    add("d", _op, "x n=None axis=-1 norm='backward'", partial(_along, _op))
