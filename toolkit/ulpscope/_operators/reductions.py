"""Operators that reduce or normalise along axes."""

import math
from functools import partial
from typing import Any

import numpy as np

from .._formats import Array
from .base import ORDERS, Operator, signs_only, summed


def _axes(x: Array, axis: Any) -> tuple[int, ...]:
    axes = tuple(range(x.ndim)) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    if axis == () or any(type(n) is not int or not -x.ndim <= n < x.ndim for n in axes):
        raise ValueError(f"axis={axis!r} names no axis of it")
    if len({n % x.ndim for n in axes}) < len(axes):
        raise ValueError(f"axis={axis!r} names an axis twice")
    return tuple(n % x.ndim for n in axes)


def _terms(x: Array, axis: Any, keepdims: bool) -> Array:
    """`x` in the result's shape, with the terms of each result along one more axis."""
    axes = _axes(x, axis)
    shape = [1 if n in axes else size for n, size in enumerate(x.shape) if keepdims or n not in axes]
    moved = np.moveaxis(x, axes, range(x.ndim - len(axes), x.ndim))
    return moved.reshape(*shape, math.prod(x.shape[n] for n in axes))


def _sum(x: Array, axis: Any, keepdims: bool, order: str = "pairwise") -> Array:
    return summed(_terms(x, axis, keepdims), order)


def _mean(x: Array, axis: Any, keepdims: bool, order: str = "pairwise") -> Array:
    terms = _terms(x, axis, keepdims)
    if terms.shape[-1] == 0:
        return np.full(terms.shape[:-1], np.nan)
    return summed(terms, order) / terms.shape[-1]


def _softmax_domain(x: Array, axis: Any) -> None:
    if type(axis) is not int:
        raise ValueError("axis must be one integer")
    _axes(x, axis)


def _exact_softmax(x: Array, axis: int) -> Array:
    if x.size == 0:
        return x
    # The shift only keeps the balls narrow; any would do.
    peaks = np.take_along_axis(x, x.astype(float).argmax(axis, keepdims=True), axis)
    powers = np.exp(x - peaks)
    return powers / powers.sum(axis, keepdims=True)


def _softmax(x: Array, axis: int, order: str = "pairwise", base_two: bool = False) -> Array:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    if base_two:
        powers = np.exp2(shifted * math.log2(math.e))
        return powers * (1 / _sum(powers, axis, True, order))
    powers = np.exp(shifted)
    return powers / _sum(powers, axis, True, order)


def _reduction(name: str, function: Any, integer_result: str) -> Operator:
    return Operator(
        name,
        exact=function,
        spellings={
            "numpy": f"numpy.{name}(x, axis=axis, keepdims=keepdims)",
            "torch": f"torch.{name}(x, dim=axis, keepdim=keepdims)",
            "paddle": f"paddle.{name}(x, axis=axis, keepdim=keepdims)",
        },
        params={"axis": None, "keepdims": False},
        domain=lambda x, axis, keepdims: _axes(x, axis),
        special=lambda x, **params: function(signs_only(x), **params, order="forward"),
        orders=[partial(function, order=order) for order in ORDERS],
        integer_result=integer_result,
        truncates=True,
        cancels=True,
    )


OPERATORS = (
    _reduction("sum", _sum, "int"),
    _reduction("mean", _mean, "float64"),
    Operator(
        "softmax",
        exact=_exact_softmax,
        spellings={
            "numpy": "(p := numpy.exp(x - x.max(axis, keepdims=True))) / p.sum(axis, keepdims=True)",
            "scipy": "scipy.special.softmax(x, axis=axis)",
            "torch": "torch.softmax(x, dim=axis)",
            "paddle": "paddle.nn.functional.softmax(x, axis=axis)",
        },
        params={"axis": -1},
        domain=_softmax_domain,
        special=_softmax,
        orders=[partial(_softmax, order=order, base_two=order != "forward") for order in ORDERS],
        complex_inputs=False,
        work=lambda shape: 2 * math.prod(shape),
        shapes=((8,), (2, 32)),
    ),
)
