"""Operators that reduce or normalise along axes."""

import math
from functools import partial
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array, Format
from ulpscope._operators.enclosures import ORDERS, as_balls, divided, peaks, signs_only, summed
from ulpscope._operators.operator import Operator, Shape

REDUCING: dict[str, Any] = {
    "params": {"axis": None, "keepdims": False},
    "choices": {"axis": (None, 0, -1, 1, (0, -1)), "keepdims": (False, True)},
    "repeats": "axis",
}
ALONG: dict[str, Any] = {"params": {"axis": -1}, "choices": {"axis": (-1, 0, 1)}, "repeats": "axis"}


def _axes(x: Array, axis: Any) -> tuple[int, ...]:
    axes = tuple(range(x.ndim)) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    if axis == () or any(type(n) is not int or not -x.ndim <= n < x.ndim for n in axes):
        raise ValueError(f"axis={axis!r} names no axis of it")
    if len({n % x.ndim for n in axes}) < len(axes):
        raise ValueError(f"axis={axis!r} names an axis twice")
    return tuple(n % x.ndim for n in axes)


def reduced(x: Array, axis: Any, keepdims: bool) -> Shape:
    axes = _axes(x, axis)
    return tuple(1 if n in axes else size for n, size in enumerate(x.shape) if keepdims or n not in axes)


def terms_of(x: Array, axis: Any, keepdims: bool) -> Array:
    """`x` in the result's shape, with the terms of each result along one more axis."""
    axes, shape = _axes(x, axis), reduced(x, axis, keepdims)
    moved = np.moveaxis(x, axes, range(x.ndim - len(axes), x.ndim))
    return moved.reshape(*shape, math.prod(x.shape[n] for n in axes))


def total(x: Array, axis: Any, keepdims: bool, order: str = "pairwise") -> Array:
    return summed(terms_of(x, axis, keepdims), order)


def average(x: Array, axis: Any, keepdims: bool, order: str = "pairwise") -> Array:
    terms = terms_of(x, axis, keepdims)
    if terms.shape[-1] == 0:
        return np.full(terms.shape[:-1], np.nan)
    return divided(summed(terms, order), terms.shape[-1])


def _sum_gradient(x: Array, dy: Array, axis: Any, keepdims: bool) -> Array:
    return np.broadcast_to(dy.reshape(reduced(x, axis, True)), x.shape).copy()


def _mean_gradient(x: Array, dy: Array, axis: Any, keepdims: bool) -> Array:
    return _sum_gradient(x, dy, axis, keepdims) / (math.prod(x.shape[n] for n in _axes(x, axis)) or 1)


def along_axis(x: Array, axis: Any) -> Shape:
    if type(axis) is not int:
        raise ValueError("axis must be one integer")
    _axes(x, axis)
    return x.shape


def exact_softmax(x: Array, axis: int = -1) -> Array:
    if x.size == 0:
        return x
    x = as_balls(x)
    powers = np.exp(x - peaks(x, axis))
    return powers / powers.sum(axis, keepdims=True)


def softmax(x: Array, axis: int, order: str = "pairwise", base_two: bool = False) -> Array:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    if base_two:
        powers = np.exp2(shifted * math.log2(math.e))
        return powers * (1 / total(powers, axis, True, order))
    powers = np.exp(shifted)
    return powers / total(powers, axis, True, order)


def _softmax_gradient(x: Array, dy: Array, axis: int, order: str = "pairwise") -> Array:
    """Several times faster than the tape."""
    y = exact_softmax(x, axis) if x.dtype == object else softmax(x, axis, order)
    return y * (dy - total(y * dy, axis, True, order))


def _softmax_gradient_noise(x: Array, dy: Array, form: Format, axis: int) -> Array:
    """Every backward pass starts from the stored softmax, whose rounding no later step can undo."""
    y = softmax(x, axis)
    slip = y * form.eps / 2 + 2.0**form.least
    pull = np.abs(dy) + total(y * np.abs(dy), axis, True)
    return slip * pull + y * total(slip * np.abs(dy), axis, True)


def onnx_reduction(node: str, axis: Any, keepdims: bool) -> str:
    call = f"out = {node}<keepdims={int(keepdims)}>"
    if axis is None:
        return f"{call}(x)"
    return f"axes = Constant<value_ints={np.ravel(axis).tolist()}>() {call}(x, axes)"


def reduction_spellings(name: str) -> dict[str, Any]:
    return {
        "numpy": f"numpy.{name}(x, axis=axis, keepdims=keepdims)",
        "torch": f"torch.{name}(x, dim=axis, keepdim=keepdims)",
        "paddle": f"paddle.{name}(x, axis=axis, keepdim=keepdims)",
        "jax": f"jax.numpy.{name}(x, axis=axis, keepdims=keepdims)",
        "onnxruntime": partial(onnx_reduction, f"Reduce{name.title()}"),
    }


def _reduction(name: str, function: Any, gradient: Any, integer_result: str) -> Operator:
    return Operator(
        name,
        exact=function,
        spellings=reduction_spellings(name),
        domain=reduced,
        gradients={
            "x": {"exact": gradient, "special": gradient, "orders": [gradient], "unrounded": name == "sum"}
        },
        special=lambda x, **params: function(signs_only(x), **params, order="forward"),
        orders=[partial(function, order=order) for order in ORDERS],
        integer_result=integer_result,
        truncates=True,
        cancels=True,
        **REDUCING,
    )


OPERATORS = (
    _reduction("sum", total, _sum_gradient, "int"),
    _reduction("mean", average, _mean_gradient, "float64"),
    Operator(
        "softmax",
        exact=exact_softmax,
        spellings={
            "numpy": "(p := numpy.exp(x - x.max(axis, keepdims=True))) / p.sum(axis, keepdims=True)",
            "scipy": "scipy.special.softmax(x, axis=axis)",
            "torch": "torch.softmax(x, dim=axis)",
            "paddle": "paddle.nn.functional.softmax(x, axis=axis)",
            "jax": "jax.nn.softmax(x, axis=axis)",
            "onnxruntime": lambda axis: f"out = Softmax<axis={axis}>(x)",
        },
        domain=along_axis,
        gradients={
            "x": {
                "exact": _softmax_gradient,
                "orders": [partial(_softmax_gradient, order=order) for order in ORDERS],
                "noise": _softmax_gradient_noise,
            }
        },
        special=softmax,
        orders=[partial(softmax, order=order, base_two=order != "forward") for order in ORDERS],
        complex_inputs=False,
        work=lambda shape: 2 * math.prod(shape),
        shapes=((8,), (2, 32)),
        **ALONG,
    ),
)
