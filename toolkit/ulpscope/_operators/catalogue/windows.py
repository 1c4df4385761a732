"""Sliding windows: of an image as columns (unfold, or im2col), or along one axis."""

import functools
import math
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._operators.enclosures import signs_only
from ulpscope._operators.operator import Operator, Shape

from .reductions import along_axis


def _pairs(**params: Any) -> list[tuple[int, int]]:
    pairs = []
    for name in ("kernel_size", "stride", "padding", "dilation"):
        value, least = params[name], int(name != "padding")
        pair = value if isinstance(value, tuple) else (value, value)
        if len(pair) != 2 or any(type(n) is not int or n < least for n in pair):
            raise ValueError(f"{name} must be a whole number of at least {least}, or a pair of them")
        pairs.append((pair[0], pair[1]))
    return pairs


def _steps(shape: Shape, **params: Any) -> list[int]:
    axes = zip(shape[2:], *_pairs(**params), strict=True)
    return [(size + 2 * pad - gap * (kernel - 1) - 1) // step + 1 for size, kernel, step, pad, gap in axes]


def _domain(x: Array, **params: Any) -> Shape:
    if x.ndim != 4:
        raise ValueError("an image has four axes: batch, channel, height and width")
    if min(steps := _steps(x.shape, **params)) < 1:
        raise ValueError("the window is larger than the padded image")
    return x.shape[0], x.shape[1] * math.prod(_pairs(**params)[0]), math.prod(steps)


def _sources(shape: Shape, **params: Any) -> Array:
    """Per place in the window and per window, the flat index of its pixel. Padding is one past the end."""
    height, width = shape[2:]
    rows, columns = (
        np.add.outer(gap * np.arange(kernel), step * np.arange(steps)) - pad
        for steps, kernel, step, pad, gap in zip(_steps(shape, **params), *_pairs(**params), strict=True)
    )
    rows, columns = rows[:, None, :, None], columns[None, :, None, :]
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    flat = np.where(inside, rows * width + columns, height * width)
    return flat.reshape(flat.shape[0] * flat.shape[1], -1)


def _unfold(x: Array, **params: Any) -> Array:
    pixels = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    padded = np.concatenate([pixels, np.zeros((*x.shape[:2], 1), x.dtype)], axis=-1)
    return padded[..., _sources(x.shape, **params)].reshape(_domain(x, **params))


def _fold(x: Array, dy: Array, backward: bool = False, **params: Any) -> Array:
    sources = _sources(x.shape, **params)
    terms = dy.reshape(*x.shape[:2], *sources.shape)
    total = np.zeros((*x.shape[:2], math.prod(x.shape[2:]) + 1), dy.dtype)
    for place in range(len(sources))[:: -1 if backward else 1]:
        total[..., sources[place]] += terms[:, :, place]
    return total[..., :-1].reshape(x.shape)


def _paddle(**params: Any) -> str:
    return f"paddle.nn.functional.unfold(x, {', '.join(str(list(pair)) for pair in _pairs(**params))})"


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
                "orders": [_fold, functools.partial(_fold, backward=True)],
            }
        },
        shapes=((1, 2, 6, 6),),
    ),
)
