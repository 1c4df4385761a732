"""Convolutions and pooling."""

import math
from functools import partial
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._operators.enclosures import from_formula
from ulpscope._operators.operator import Operator, Shape, spelled_in, with_variants

from .linalg import product
from .reductions import average


def per_axis(rank: int, name: str, value: Any) -> list[int]:
    values = list(value) if isinstance(value, tuple | list) else [value] * rank
    least = 0 if name == "padding" else 1
    if len(values) != rank or any(type(n) is not int or n < least for n in values):
        raise ValueError(f"{name} must be a whole number of at least {least}, or one per axis")
    return values


def _geometry(rank: int, stride: Any, padding: Any, dilation: Any) -> list[list[int]]:
    return [
        per_axis(rank, *item) for item in (("stride", stride), ("padding", padding), ("dilation", dilation))
    ]


def positions(x: Array, kernel: Any, stride: Any, padding: Any = 0, dilation: Any = 1) -> Shape:
    """How many places the window takes along each spatial axis."""
    axes = zip(x.shape[2:], kernel, *_geometry(len(kernel), stride, padding, dilation), strict=True)
    steps = tuple(
        (size + 2 * pad - gap * (width - 1) - 1) // step + 1 for size, width, step, pad, gap in axes
    )
    if min(*steps, *kernel) < 1:
        raise ValueError("the window is empty, or larger than the padded input")
    return steps


def windows_of(x: Array, kernel: Any, stride: Any, padding: Any = 0, dilation: Any = 1) -> Array:
    """A view with the axes batch, channel, the window's position, and the place in the window."""
    strides, pads, gaps = _geometry(len(kernel), stride, padding, dilation)
    padded = np.pad(x, [(pad, pad) for pad in (0, 0, *pads)], constant_values=np.zeros((), x.dtype))
    spans = [gap * (width - 1) + 1 for gap, width in zip(gaps, kernel, strict=True)]
    view: Any = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(2, x.ndim)))
    return view[(..., *(slice(None, None, step) for step in (*strides, *gaps)))]


def _conv(
    x: Array,
    weight: Array,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    order: str = "forward",
) -> Array:
    rank, terms = x.ndim - 2, math.prod(weight.shape[1:])
    windows = windows_of(x, weight.shape[2:], stride, padding, dilation)
    steps = windows.shape[2:-rank]
    columns = np.moveaxis(windows, range(2, x.ndim), range(-rank, 0)).reshape(
        len(x), groups, terms, math.prod(steps)
    )
    y = product(weight.reshape(groups, len(weight) // groups, terms), columns, order)
    y = y.reshape(len(x), len(weight), *steps)
    return y if bias is None else y + bias.reshape(len(bias), *[1] * rank)


def _conv_domain(rank: int, x: Array, weight: Array, *bias: Array, groups: Any, **params: Any) -> Shape:
    if x.ndim != rank + 2 or weight.ndim != rank + 2:
        raise ValueError(f"x and weight need {rank + 2} axes")
    if (
        type(groups) is not int
        or groups < 1
        or len(weight) % groups
        or x.shape[1] != weight.shape[1] * groups
    ):
        raise ValueError("weight must be (outputs, channels / groups, ...), and groups divide the outputs")
    if bias and bias[0].shape != weight.shape[:1]:
        raise ValueError("bias has one element per output channel")
    return len(x), len(weight), *positions(x, weight.shape[2:], **params)


def _conv_work(x: Shape, weight: Shape, *bias: Shape) -> float:
    places, window = x[0] * math.prod(x[2:]), math.prod(weight[2:])
    return places * (x[1] * window + 3 * weight[0] + math.prod(weight) / 100) + x[0] * math.prod(weight)


def _jax_conv(rank: int, bias: bool, groups: int, **params: Any) -> str:
    strides, pads, gaps = _geometry(rank, **params)
    call = f"x, weight, {strides}, {[(pad, pad) for pad in pads]}, None, {gaps}, None, groups"
    added = f" + bias.reshape(-1{', 1' * rank})" if bias else ""
    return f"jax.lax.conv_general_dilated({call}){added}"


def _onnx_conv(rank: int, inputs: str, groups: int, **params: Any) -> str:
    strides, pads, gaps = _geometry(rank, **params)
    return f"out = Conv<strides={strides}, pads={pads * 2}, dilations={gaps}, group={groups}>({inputs})"


def _convolution(rank: int, bias: bool) -> Operator:
    inputs = ("x", "weight", "bias") if bias else ("x", "weight")
    call = (
        f"nn.functional.conv{rank}d(x, weight, {'bias' if bias else None}, stride, padding, dilation, groups)"
    )
    return Operator(
        f"conv{rank}d",
        inputs=inputs,
        spellings={
            "torch": f"torch.{call}",
            "paddle": f"paddle.{call}",
            "jax": partial(_jax_conv, rank, bias),
            "onnxruntime": partial(_onnx_conv, rank, ", ".join(inputs)),
        },
        params={"stride": 1, "padding": 0, "dilation": 1, "groups": 1},
        choices={"stride": (1, 2), "padding": (1, 0, 2), "dilation": (1, 2)},
        axes=("ncw,ocj", "nchw,ocij", "ncdhw,ocijk")[rank - 1] + (",o" if bias else ""),
        repeats="n",
        domain=partial(_conv_domain, rank),
        **from_formula(_conv),
        cancels=True,
        integer_result="int",
        input_shapes=lambda shape: (shape, (*shape[1:2] * 2, *(min(n, 3) for n in shape[2:])), shape[1:2])[
            : len(inputs)
        ],
        work=_conv_work,
        definable=rank == 3,
        shapes=(((1, 4, 16),), ((1, 3, 6, 6),), ((1, 2, 4, 4, 4),))[rank - 1],
    )


def _pool_geometry(kernel_size: Any, stride: Any) -> tuple[list[int], list[int]]:
    return per_axis(2, "kernel_size", kernel_size), per_axis(
        2, "stride", kernel_size if stride is None else stride
    )


def _avg_pool(x: Array, kernel_size: Any = 2, stride: Any = None, order: str = "forward") -> Array:
    return average(windows_of(x, *_pool_geometry(kernel_size, stride)), (-2, -1), False, order)


def _pool_domain(x: Array, **params: Any) -> Shape:
    if x.ndim != 4:
        raise ValueError("an image has four axes: batch, channel, height and width")
    return *x.shape[:2], *positions(x, *_pool_geometry(**params))


def _onnx_pool(**params: Any) -> str:
    return "out = AveragePool<kernel_shape={}, strides={}>(x)".format(*_pool_geometry(**params))


OPERATORS = (
    *(with_variants(_convolution(rank, bias=False), _convolution(rank, bias=True)) for rank in (1, 2, 3)),
    Operator(
        "avg_pool2d",
        spellings=spelled_in("nn.functional.avg_pool2d(x, kernel_size, stride)", "torch", "paddle")
        | {"onnxruntime": _onnx_pool},
        params={"kernel_size": 2, "stride": None},
        choices={"kernel_size": (2, 1, 3, (2, 1)), "stride": (None, 1, 2)},
        axes="nchw",
        repeats="nc",
        domain=_pool_domain,
        **from_formula(_avg_pool),
        cancels=True,
        truncates=True,
        complex_inputs=False,
        work=lambda shape: 4 * math.prod(shape),
        shapes=((1, 2, 6, 6),),
    ),
)
