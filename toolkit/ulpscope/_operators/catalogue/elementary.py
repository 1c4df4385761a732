"""Exponentials, logarithms, and trigonometric and hyperbolic functions."""

from operator import methodcaller
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._operators.elementwise import Form, elementwise, like_numpy, limits, refined, scipy_special
from ulpscope._operators.enclosures import is_infinite
from ulpscope._operators.estimates import taylor
from ulpscope._operators.operator import Operator
from ulpscope._operators.tape import ball

from .arithmetic import power


def logaddexp(x: Any, y: Any) -> Any:
    high, low = (x, y) if x.mid() >= y.mid() else (y, x)
    return high if is_infinite(high) and not low.is_nan() else high + (low - high).exp().log1p()


def _logarithm(base: int) -> dict[str, Any]:
    return {
        "form": lambda x: x.log_base(base),
        "on_complex": lambda z: z.log() / ball(base).log(),
        **_LOG,
        "estimate": taylor(lambda x: x.log() / ball(base).log(), singular_at_zero=True),
    }


def _log1p(x: Array) -> Array:
    """NumPy's complex log1p loses the real part of a small result."""
    if x.dtype.kind != "c":
        return np.log1p(x)
    result = np.array(np.log1p(x))
    result.real = np.where(abs(x) < 0.5, np.log1p(x.real * (2 + x.real) + x.imag**2) / 2, result.real)
    return result


def _above(name: str, sign: int = 1) -> dict[str, Any]:
    """For cuts along the real axis, which Arb closes from below on the right."""

    def form(z: Any) -> Any:
        w = getattr(z, name)()
        return type(w)(w.real, sign * abs(w.imag)) if z.imag.is_zero() else w

    return {"on_complex": refined(form), "cut": "real"}


def _right(name: str) -> dict[str, Any]:
    """For cuts along the imaginary axis, which Arb closes from the left below zero."""

    def form(z: Any) -> Any:
        w = getattr(z, name)()
        return type(w)(abs(w.real), w.imag) if z.real.is_zero() else w

    return {"on_complex": refined(form), "cut": "imag"}


def _from_arb(ufunc: Any, onnx: bool = True, **fields: Any) -> Operator:
    """A ufunc that Arb has as a method of the same name."""
    name = ufunc.__name__.replace("arc", "a")
    form: Form = methodcaller(name)
    fields.setdefault("on_complex", refined(form))
    if name in _SERIES:
        fields["estimate"] = taylor(_SERIES[name], singular_at_zero=name == "log")
    return like_numpy(name, form, ufunc, name.title() if onnx else "", **fields)


_SERIES: dict[str, Form] = {
    **{name: methodcaller(name) for name in ("exp", "log", "sin", "cos", "tan", "atan")},
    "expm1": lambda x: x.exp() - 1,
    "log1p": lambda x: (1 + x).log(),
    "sinh": lambda x: (x.exp() - (-x).exp()) / 2,
    "cosh": lambda x: (x.exp() + (-x).exp()) / 2,
    "tanh": lambda x: 2 / (1 + (-2 * x).exp()) - 1 if x[0] > 0 else 1 - 2 / (1 + (2 * x).exp()),
}
_LOG: dict[str, Any] = {"edge": lambda x: x <= 0, "cut": "real"}

OPERATORS = (
    _from_arb(np.exp),
    like_numpy(
        "exp2",
        lambda x: power(ball(2), x),
        np.exp2,
        on_complex=lambda z: 2**z,
        scipy="special.exp2",
        paddle="",
    ),
    _from_arb(np.expm1, onnx=False, scipy="special.expm1"),
    _from_arb(np.log, **_LOG),
    like_numpy("log2", ufunc=np.log2, **_logarithm(2)),
    like_numpy("log10", ufunc=np.log10, **_logarithm(10)),
    _from_arb(np.log1p, onnx=False, scipy="special.log1p", ieee=_log1p, edge=lambda x: x <= -1, cut="real"),
    like_numpy("logaddexp", logaddexp, np.logaddexp),
    elementwise(
        "xlogy",
        lambda x, y: x if x.is_zero() else x * y.log(),
        scipy_special("xlogy"),
        {"scipy": "special.xlogy", "torch": "xlogy", "jax": "scipy.special.xlogy"},
        "xlogy",
        inputs=("x", "y"),
        edge=lambda x, y: y <= 0,
    ),
    *map(_from_arb, (np.sin, np.cos, np.tan)),
    _from_arb(np.arcsin, edge=lambda x: x < -1 or x > 1, **_above("asin")),
    _from_arb(np.arccos, edge=lambda x: x < -1 or x > 1, **_above("acos", -1)),
    _from_arb(np.arctan, **_right("atan")),
    *map(_from_arb, (np.sinh, np.cosh, np.tanh)),
    _from_arb(np.arcsinh, **_right("asinh")),
    _from_arb(np.arccosh, edge=lambda x: x < 1, cut="real"),
    _from_arb(np.arctanh, edge=lambda x: x <= -1 or x >= 1, **_above("atanh")),
    like_numpy("sinc", lambda x: x.sinc_pi(), np.sinc, ieee=limits(np.sinc, 0, 0), on_complex=True),
)
