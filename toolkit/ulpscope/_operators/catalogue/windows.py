"""Sliding windows: of an image as columns (unfold, or im2col), or along one axis."""

import functools
import math
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._operators.enclosures import signs_only
from ulpscope._operators.operator import Operator, Shape

from .convolutions import per_axis, positions, windows_of
from .reductions import along_axis


def _domain(x: Array, kernel_size: Any, **params: Any) -> Shape:
    if x.ndim != 4:
        raise ValueError("an image has four axes: batch, channel, height and width")
    kernel = per_axis(2, "kernel_size", kernel_size)
    return len(x), x.shape[1] * math.prod(kernel), math.prod(positions(x, kernel, **params))


def _unfold(x: Array, kernel_size: Any, **params: Any) -> Array:
    windows = windows_of(x, per_axis(2, "kernel_size", kernel_size), **params)
    return np.moveaxis(windows, (2, 3), (4, 5)).reshape(_domain(x, kernel_size, **params))


def _fold(x: Array, dy: Array, direction: int = 1, **params: Any) -> Array:
    """Adds each element of dy to the pixel that it came from. Pixels count from 1, and the padding is 0."""
    pixels = _unfold(np.arange(1, x.size + 1).reshape(x.shape), **params)
    total = np.zeros(x.size + 1, dy.dtype)
    np.add.at(total, pixels.ravel()[::direction], dy.ravel()[::direction])
    return total[1:].reshape(x.shape)


def _paddle(**params: Any) -> str:
    pairs = (per_axis(2, name, params[name]) for name in ("kernel_size", "stride", "padding", "dilation"))
    return f"paddle.nn.functional.unfold(x, {', '.join(map(str, pairs))})"


def _slide(x: Array, axis: int = -1, size: int = 2, step: int = 1) -> Array:
    view: Any = np.lib.stride_tricks.sliding_window_view(x, size, axis)
    return view[(*[slice(None)] * (axis % x.ndim), slice(None, None, step))]


def _slide_domain(x: Array, axis: Any, size: Any, step: Any) -> Shape:
    along_axis(x, axis)
    if type(size) is not int or type(step) is not int or min(size, step) < 1:
        raise ValueError("size and step must be whole numbers of at least 1")
    return _slide(x, axis, size, step).shape


OPERATORS = (
    Operator(
        "unfold_axis",
        exact=_slide,
        spellings={"torch": "x.unfold(axis, size, step)", "paddle": "paddle.unfold(x, axis, size, step)"},
        params={"axis": -1, "size": 2, "step": 1},
        choices={"axis": (-1, 0), "size": (2, 1, 3), "step": (1, 2)},
        domain=_slide_domain,
        definable=True,
        special=_slide,
        orders=[_slide],
        unrounded=True,
        integer_result="int",
    ),
    Operator(
        "unfold",
        exact=_unfold,
        spellings={
            "torch": "torch.nn.functional.unfold(x, kernel_size, dilation, padding, stride)",
            "paddle": _paddle,
        },
        params={"kernel_size": 3, "stride": 1, "padding": 0, "dilation": 1},
        choices={
            "kernel_size": (1, 2, 3, (2, 1)),
            "stride": (1, 2),
            "padding": (0, 1, (1, 0)),
            "dilation": (1, 2),
        },
        axes="nchw",
        repeats="n",
        domain=_domain,
        special=_unfold,
        orders=[_unfold],
        unrounded=True,
        integer_result="int",
        gradients={
            "x": {
                "exact": _fold,
                "special": lambda x, dy, **params: _fold(x, signs_only(dy), **params),
                "orders": [_fold, functools.partial(_fold, direction=-1)],
            }
        },
        shapes=((1, 2, 6, 6),),
    ),
)
