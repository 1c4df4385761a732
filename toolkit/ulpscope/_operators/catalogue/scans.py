"""Running totals and sorted values along one axis."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._operators.enclosures import (
    by_signs,
    enclosing,
    factors,
    monotone,
    signs_only,
)
from ulpscope._operators.operator import Operator, Shape, spelled_in

from .elementary import logaddexp
from .reductions import ALONG, along_axis


def _scan(step: np.ufunc, x: Array, axis: int = -1, order: str = "forward") -> Array:
    """Left to right, in blocks of eight, or by doubling strides as on a GPU."""
    if order == "forward":
        return step.accumulate(x, axis)
    y = np.moveaxis(x, axis, -1).copy()
    if order == "blocks":
        for start in range(0, y.shape[-1], 8):
            block = step.accumulate(y[..., start : start + 8], -1)
            y[..., start : start + 8] = step(y[..., start - 1 : start], block) if start else block
    else:
        for stride in (2**k for k in range(max(y.shape[-1] - 1, 0).bit_length())):
            y[..., stride:] = step(y[..., :-stride], y[..., stride:])
    return np.moveaxis(y, -1, axis)


def _sort(x: Array, axis: int = -1) -> Array:
    return np.moveaxis(monotone(np.sort, np.moveaxis(x, axis, -1)), -1, axis)


def _topk(x: Array, k: int = 1, axis: int = -1) -> Array:
    return np.flip(_sort(x, axis), axis).take(range(k), axis)


def _topk_domain(x: Array, k: Any, axis: Any) -> Shape:
    shape = list(along_axis(x, axis))
    if type(k) is not int or not 0 <= k <= shape[axis]:
        raise ValueError("k must be a whole number, at most the axis's length")
    shape[axis] = k
    return tuple(shape)


def _running(name: str, step: np.ufunc, spellings: dict[str, Any], **fields: Any) -> Operator:
    declared: dict[str, Any] = {
        "exact": enclosing(partial(_scan, step)),
        "spellings": spelled_in(f"{name}(x, axis)") | spellings,
        "special": lambda x, axis: _scan(step, (signs_only if step is np.add else factors)(x), axis),
        "orders": [partial(_scan, step, order=order) for order in ("forward", "blocks", "doubling")],
    }
    return Operator(name, domain=along_axis, **ALONG, **declared | fields)


def _ranking(name: str, function: Callable[..., Array], **fields: Any) -> Operator:
    return Operator(
        name,
        exact=enclosing(function),
        special=function,
        orders=[function],
        unrounded=True,
        gradients={"x": {"unrounded": True}},
        integer_result="int",
        complex_inputs=False,
        work=lambda shape: 20 * math.prod(shape),
        **fields,
    )


OPERATORS = (
    _running(
        "cumsum",
        np.add,
        {"onnxruntime": lambda axis: f"along = Constant<value_int={axis}>() out = CumSum(x, along)"},
        integer_result="int",
        cancels=True,
    ),
    _running("cumprod", np.multiply, {}, integer_result="int"),
    _running(
        "logcumsumexp",
        np.logaddexp,
        {"numpy": "numpy.logaddexp.accumulate(x, axis)", "jax": "jax.lax.cumlogsumexp(x, axis % x.ndim)"},
        exact=enclosing(partial(_scan, np.frompyfunc(logaddexp, 2, 1))),
        special=by_signs(partial(_scan, np.logaddexp)),
        cancels=True,
        complex_inputs=False,
        work=lambda shape: 8 * math.prod(shape),
    ),
    _ranking(
        "sort",
        _sort,
        spellings=spelled_in("sort(x, axis)") | {"torch": "torch.sort(x, axis).values"},
        domain=along_axis,
        **ALONG,
    ),
    _ranking(
        "topk",
        _topk,
        spellings={
            "jax": "jax.lax.top_k(x.swapaxes(axis, -1), k)[0].swapaxes(axis, -1)",
            "torch": "torch.topk(x, k, axis).values",
            "paddle": "paddle.topk(x, k, axis)[0]",
            "onnxruntime": lambda k, axis: (
                f"n = Constant<value_ints=[{k}]>() out, at = TopK<axis={axis}>(x, n)"
            ),
        },
        params={"k": 1} | ALONG["params"],
        choices={"k": (1, 2, 3)} | ALONG["choices"],
        domain=_topk_domain,
    ),
)
