"""Elementwise arithmetic and rounding."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array, Format
from ulpscope._operators.balls import flint, pi
from ulpscope._operators.elementwise import elementwise, is_minus_zero, like_numpy, refined
from ulpscope._operators.enclosures import ORDERS, by_signs, conjugate, enclosing
from ulpscope._operators.tape import ball, differentiable

from .reductions import total

_INTEGERS: dict[str, Any] = {"integer_result": "int", "dtypes": ("float32", "int32", "int64")}
_COPIES: dict[str, Any] = {**_INTEGERS, "unrounded": True}


def power(x: Any, y: Any) -> Any:
    if y.is_integer() and x.contains(0) and not x.is_exact() and y > 0:
        # Arb's own power gives up on a ball around zero.
        return flint().arb(0, (x.abs_upper() ** y).upper())
    z = x**y
    if z.is_exact():
        # An exact power of two this large would be written out as an integer.
        return z * (ball(1) / 3 * 3) if abs(z) > 2**1100 else z
    if x.is_integer() and y.is_integer() and y > 0 and abs(z) < 2**1100:
        return ball(x.unique_fmpz() ** int(y.unique_fmpz()))
    return z


def _trunc(x: Any) -> Any:
    return x.floor() if x >= 0 else x.ceil() if x <= 0 else x.floor().union(x.ceil())


def _round(x: Any) -> Any:
    if x.is_integer():
        return x
    if (2 * x).is_integer():
        return 2 * (x / 2 + 0.5).floor()
    up, down = (x + 0.5).floor(), (x - 0.5).ceil()
    return up if up == down else up.union(down)


def _modulo(whole: Callable[[Any], Any]) -> Callable[..., Any]:
    def rest(x: Any, y: Any) -> Any:
        if y.is_finite():
            return x - whole(x / y) * y
        return x if whole is _trunc or x * y.sgn() >= 0 else ball(math.nan)

    return refined(rest)


def maximum(x: Any, y: Any) -> Any:
    return x if x >= y else y if y >= x else x.max(y)


def _hypot(x: Any, y: Any) -> Any:
    return (x * x + y * y).nonnegative_part().sqrt()


_arb_atan2 = differentiable(
    lambda y, x: flint().arb.atan2(y, x),
    lambda angle, y, x: x / (x * x + y * y),
    lambda angle, y, x: -y / (x * x + y * y),
)


def _atan2(y: Any, x: Any) -> Any:
    if y == 0 and (x < 0 or is_minus_zero(x)):
        return -pi() if is_minus_zero(y) else pi()
    y, x = ball(y), ball(x)
    if not (y.is_finite() or x.is_finite()):
        y, x = y.sgn(), x.sgn()
    return -_arb_atan2(-y, x) if y < 0 else _arb_atan2(y, x)


def _cbrt(x: Any) -> Any:
    if x.contains(0):
        return x if x.is_zero() else flint().arb(0, x.abs_upper().root(3).upper())
    root = x.sgn() * abs(x).root(3)
    return near if x.is_exact() and (near := ball(float(root))) * near * near == x else root


def _quotient_excuse(index: tuple[int, ...], value: Any, x: Array, y: Array, form: Format) -> str:
    """The floor of a rounded quotient is sound too. Libraries differ on the floor of an infinite one."""
    a, b = (each[index].item() for each in np.broadcast_arrays(x, y))
    if math.isinf(a) or math.isinf(b):
        return "undecided"
    if not (b and math.isfinite(a) and math.isfinite(b)):
        return ""
    quotient = Fraction(a) / Fraction(b)
    slip = abs(quotient) * Fraction(2 * form.eps) + Fraction(2) ** form.least
    low, high = math.floor(quotient - slip), math.floor(quotient + slip)
    reached = value is None or (low <= value <= high and value.is_integer())
    return "ill_conditioned" if a and low < high and reached else ""


def _remainder_excuse(index: tuple[int, ...], value: Any, x: Array, y: Array, form: Format) -> str:
    """Where a rounded quotient reaches the next integer, the remainder moves by the divisor."""
    a, b = (each[index].item() for each in np.broadcast_arrays(x, y))
    if not (b and math.isfinite(a) and math.isfinite(b)):
        return ""
    slip, gap = 2 * form.eps * abs(a), abs(math.remainder(a, b))
    reached = value is None or min(abs(value), abs(abs(value) - abs(b))) <= 2 * slip
    return "ill_conditioned" if a and gap <= slip < abs(b) / 8 and reached else ""


def _angle_excuse(index: tuple[int, ...], value: Any, x: Array, form: Format) -> str:
    """A real -0 has the angle 0 in torch, and pi in NumPy."""
    return "non_unique" if x.dtype.kind != "c" and is_minus_zero(x[index].item()) and not value else ""


def _by_zero(*balls: Any) -> bool:
    return bool(balls[-1].is_zero())


def _pulled_back(
    term: Callable[..., Any], index: int, x: Array, y: Array, dy: Array, order: str = "pairwise"
) -> Array:
    """Each element's share of a gradient, summed over the axes along which the input was broadcast."""
    shape, terms = (x, y)[index].shape, np.asarray(term(conjugate(x), conjugate(y), dy))
    lengths = (1,) * (dy.ndim - len(shape)) + shape
    spread = tuple(axis for axis, n in enumerate(lengths) if n != dy.shape[axis])
    return np.asarray(total(terms, spread, False, order) if spread else terms).reshape(shape)


def _gradients(*terms: Callable[..., Any]) -> dict[str, dict[str, Any]]:
    """From the terms for x and for y, as functions of x, y and dy. Unlike the tape, these certify a NaN."""
    pulls = (partial(_pulled_back, term, index) for index, term in enumerate(terms))
    return {
        name: {
            "exact": enclosing(pull),
            "special": by_signs(pull, infinities=False),
            "orders": [partial(pull, order=order) for order in ORDERS],
        }
        for name, pull in zip("xy", pulls, strict=True)
    }


_SUM = _gradients(lambda x, y, dy: dy, lambda x, y, dy: dy)
_DIFFERENCE = _gradients(lambda x, y, dy: dy, lambda x, y, dy: -dy)
_PRODUCT = _gradients(lambda x, y, dy: dy * y, lambda x, y, dy: dy * x)
_QUOTIENT = _gradients(lambda x, y, dy: dy / y, lambda x, y, dy: -dy * (x / y) / y)
# Not division or the square root, which libraries refine from an estimate.
_BASIC: dict[str, Any] = {**_INTEGERS, "on_complex": True, "correctly_rounded": True}
_DIVIDES: dict[str, Any] = {"on_complex": True, "edge": _by_zero, "truncates": True}
_REMAINDERS: dict[str, Any] = {**_INTEGERS, "edge": _by_zero, "excuse": _remainder_excuse}

OPERATORS = (
    like_numpy("add", operator.add, np.add, "Add", gradients=_SUM, **_BASIC),
    like_numpy("subtract", operator.sub, np.subtract, "Sub", "sub", gradients=_DIFFERENCE, **_BASIC),
    like_numpy("multiply", operator.mul, np.multiply, "Mul", "mul", gradients=_PRODUCT, **_BASIC),
    like_numpy(
        "divide", operator.truediv, np.divide, "Div", "div true_divide", gradients=_QUOTIENT, **_DIVIDES
    ),
    like_numpy(
        "pow",
        power,
        np.power,
        "Pow",
        "float_power",
        on_complex=refined(operator.pow),
        cut="real",
        edge=lambda x, y: x.is_zero() or (x < 0 and not y.contains_integer()),
        truncates=True,
        **_INTEGERS,
    ),
    like_numpy("fmod", _modulo(_trunc), np.fmod, "Mod<fmod=1>", paddle="", **_REMAINDERS),
    like_numpy("remainder", _modulo(lambda q: q.floor()), np.remainder, **_REMAINDERS),
    like_numpy(
        "floor_divide",
        refined(lambda x, y: (x / y).floor()),
        np.floor_divide,
        edge=_by_zero,
        excuse=_quotient_excuse,
        **_COPIES,
    ),
    like_numpy("maximum", maximum, np.maximum, "Max", **_COPIES),
    like_numpy(
        "minimum", lambda x, y: x if x <= y else y if y <= x else x.min(y), np.minimum, "Min", **_COPIES
    ),
    like_numpy("hypot", _hypot, np.hypot),
    like_numpy("atan2", _atan2, np.arctan2, inputs=("y", "x"), cut="zeros"),
    like_numpy("negative", operator.neg, np.negative, "Neg", "neg", paddle="neg", on_complex=True, **_COPIES),
    like_numpy("abs", abs, np.absolute, "Abs", "fabs", on_complex=True, real_result=True, **_COPIES),
    like_numpy("sign", lambda x: x.sgn(), np.sign, "Sign", "sgn", **_COPIES),
    like_numpy("square", lambda x: x * x, np.square, **_BASIC),
    like_numpy("reciprocal", lambda x: 1 / x, np.reciprocal, "Reciprocal", **_DIVIDES),
    like_numpy(
        "sqrt", lambda x: x.sqrt(), np.sqrt, "Sqrt", on_complex=True, cut="real", edge=lambda x: x < 0
    ),
    elementwise(
        "rsqrt",
        lambda x: x.rsqrt(),
        lambda x: 1 / np.sqrt(x),
        {"torch": "rsqrt", "paddle": "rsqrt", "jax": "lax.rsqrt"},
        "rsqrt",
        on_complex=True,
        cut="real",
        edge=lambda x: x <= 0,
    ),
    like_numpy("cbrt", _cbrt, np.cbrt, scipy="special.cbrt", torch="", paddle=""),
    like_numpy("floor", lambda x: x.floor(), np.floor, "Floor", **_COPIES),
    like_numpy("ceil", lambda x: x.ceil(), np.ceil, "Ceil", **_COPIES),
    like_numpy("trunc", _trunc, np.trunc, **_COPIES),
    like_numpy("round", _round, np.rint, "Round", numpy="round", jax="numpy.round", **_COPIES),
    like_numpy(
        "angle",
        lambda x: _atan2(x.imag, x.real),
        np.angle,
        on_complex=True,
        cut="zeros",
        real_result=True,
        excuse=_angle_excuse,
    ),
)
