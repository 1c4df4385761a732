"""Steps that work alike on arrays of floats and of Arb balls, however wide or infinite the balls are."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array

from .balls import flint, mapped
from .tape import Traced, ball, is_traced, ranked

ORDERS = ("forward", "backward", "pairwise")


def as_balls(x: Any) -> Array:
    """Padding, empty sums and the rules for infinities leave Python numbers among the balls."""
    x = np.asarray(x, object)
    return x if set(map(type, x.flat)) <= {flint().arb, flint().acb, Traced} else mapped(ball, x)


def conjugate(x: Array) -> Array:
    if x.dtype != object:
        return np.conj(x)
    kinds = (flint().acb, Traced)
    return mapped(lambda z: z.conjugate(exact=True) if type(z) in kinds else z, x)


def adjoint(x: Array) -> Array:
    return conjugate(x).swapaxes(-1, -2)


def signs_only(x: Array) -> Array:
    """Finite values as -1, 0 or 1, so that only the infinities among the inputs can give one."""
    if x.dtype.kind == "c":
        return signs_only(np.ascontiguousarray(x).view(np.float64)).view(np.complex128).reshape(x.shape)
    return np.where(np.isfinite(x) & (x != 0), np.sign(x), x)


def summed(terms: Array, order: str) -> Array:
    """The sum over the last axis, in the dtype of `terms`: "forward", "backward" or "pairwise"."""
    if order == "pairwise" or terms.shape[-1] == 0:
        return np.ascontiguousarray(terms).sum(axis=-1)
    return np.cumsum(terms if order == "forward" else terms[..., ::-1], axis=-1)[..., -1]


def divided(x: Array, n: int) -> Array:
    """x / n in the dtype of `x`, which NumPy 1 would widen if `x` is a single number."""
    is_float = isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fc"
    return x / (x.dtype.type(n) if is_float else n)


def is_infinite(z: Any) -> bool:
    """Whether it is proven infinite, which a ball of infinite radius is not."""
    return bool(type(z) is flint().arb and not z.is_finite() and not z.is_nan() and z.rad().is_finite())


def _infinity_as_float(z: Any) -> Any:
    return float(z) if is_infinite(z) else z


def enclosing(function: Callable[..., Any]) -> Callable[..., Array]:
    """`function` as an exact form. A proven infinity is its answer, but Arb's NaN may be just a wide ball."""
    return lambda *inputs, **params: mapped(_infinity_as_float, function(*map(as_balls, inputs), **params))


def unknown_where_nan(exact: Callable[..., Any]) -> Callable[..., Array]:
    """For a form whose NaN means that there is no answer, not that NaN is the answer."""
    return lambda *inputs, **params: as_balls(exact(*inputs, **params))


def _for_both(on_floats: Callable[..., Any], on_ball: Callable[..., Any]) -> Callable[..., Array]:
    def function(x: Any, *args: Any) -> Array:
        if (x := np.asarray(x)).dtype.kind in "fc":
            return np.asarray(on_floats(x, *args))
        return mapped(lambda z: on_ball(z, *args), as_balls(x))

    return function


def _lower(z: Any) -> Any:
    return z if z.is_exact() else z.lower()


def _upper(z: Any) -> Any:
    return z if z.is_exact() else z.upper()


def _between(low: Any, high: Any) -> Any:
    return low if low == high else low.union(high)


def _power(z: Any, p: Any) -> Any:
    """z**p for a number that is known not to be negative, even if its ball reaches below zero."""
    if z.is_nan() or (z.is_finite() and z > 0):
        return z.sqrt() if p == 0.5 else z**p
    if z.is_zero() or is_infinite(z):
        return type(z)(0 if z.is_zero() == (p > 0) else math.inf)
    return _power(z.abs_upper(), p).union(0) if p > 0 else ball(math.nan)


power = _for_both(np.power, _power)
root = _for_both(np.sqrt, lambda z: _power(z, 0.5))
log = _for_both(np.log, lambda z: z.neg_inf() if z.is_zero() else z.log())
at_least = _for_both(np.maximum, lambda z, floor: z.max(floor))
squares = _for_both(lambda x: (x * np.conj(x)).real, lambda z: z.real * z.real + z.imag * z.imag)


def monotone(pick: Callable[[Array], Any], x: Array) -> Array:
    """`pick` along the last axis, where it is np.sort, np.max or np.min."""
    if x.dtype != object:
        return np.asarray(pick(x))
    if is_traced(x):
        rows = np.array(list(map(ranked, x.reshape(-1, x.shape[-1]))), object).reshape(x.shape)
        result = np.asarray(rows[..., pick(np.arange(x.shape[-1]))], object)
    else:
        ends = (np.asarray(pick(mapped(end, x)), object) for end in (_lower, _upper))
        result = mapped(_between, *ends)
    result[mapped(lambda z: z.is_nan(), x).astype(bool).any(-1)] = as_balls(math.nan).item()
    return result


def peaks(x: Array, axis: int = -1) -> Array:
    """A shift for exponentials. Any exact number would do; one near the largest keeps the balls narrow."""
    if x.dtype != object or x.size == 0:
        return x.max(axis, keepdims=True, initial=-math.inf)
    top = np.take_along_axis(x, x.astype(float).argmax(axis, keepdims=True), axis)
    return mapped(lambda z: z.mid(), top)


def in_orders(function: Callable[..., Array]) -> list[Callable[..., Array]]:
    return [functools.partial(function, order=order) for order in ORDERS]


def factors(x: Array) -> Array:
    """`signs_only` for a product. The parts of a complex product do not follow from their signs."""
    return np.ones_like(x) if x.dtype.kind == "c" else signs_only(x)


def by_signs(function: Callable[..., Array], infinities: bool = True) -> Callable[..., Array]:
    """An `Operator.special` for the elements that a NaN reaches, or with `infinities` an infinity."""

    def special(*inputs: Array, **params: Any) -> Array:
        tame = (signs_only(x) if infinities else np.where(np.isnan(x), np.nan, 1.0) for x in inputs)
        result = np.asarray(function(*tame, **params))
        return np.where(np.isfinite(result) if infinities else ~np.isnan(result), 1.0, result)

    return special


def from_formula(function: Callable[..., Array], infinities: bool = True) -> dict[str, Any]:
    """An operator's `exact`, `special` and `orders`, from one function of balls or floats with an `order`."""
    return {
        "exact": enclosing(function),
        "special": by_signs(function, infinities),
        "orders": in_orders(function),
    }
