"""Operators that rescale their input by statistics of its own."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._operators.enclosures import (
    at_least,
    from_formula,
    log,
    peaks,
    root,
    squares,
)
from ulpscope._operators.operator import Convention, Operator, Shape, with_variants

from .reductions import ALONG, along_axis, average, total
from .statistics import log_sum_noise, vector_norm


def log_softmax(x: Array, axis: int = -1, order: str = "pairwise") -> Array:
    shifted = x - peaks(x, axis)
    return shifted - log(total(np.exp(shifted), axis, True, order))


def _scaled(x: Array, axis: Any, eps: float, order: str, centred: bool = True) -> Array:
    if x.size == 0:
        return x
    x = x - average(x, axis, True, order) if centred else x
    spread = root(average(squares(x), axis, True, order) + eps)
    return x / spread if order == "pairwise" else x * (1 / spread)


def _affine(centred: bool) -> Callable[..., Array]:
    def norm(x: Array, weight: Any = 1, bias: Any = 0, eps: float = 1e-5, order: str = "pairwise") -> Array:
        return _scaled(x, -1, eps, order, centred) * weight + bias

    return norm


def _group_norm(x: Array, groups: int = 1, eps: float = 1e-5, order: str = "pairwise") -> Array:
    return _scaled(x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups), -1, eps, order).reshape(
        x.shape
    )


def _batch_norm(x: Array, eps: float = 1e-5, order: str = "pairwise") -> Array:
    return _scaled(x, (0, *range(2, x.ndim)), eps, order)


def normalize(x: Array, axis: int = -1, eps: float = 1e-12, order: str = "pairwise") -> Array:
    length = at_least(vector_norm(x, 2, axis, True, order), eps)
    return x / length if order == "pairwise" else x * (1 / length)


def eps_domain(x: Array, *affine: Array, eps: Any, axis: Any = -1) -> Shape:
    if type(eps) not in (int, float) or eps < 0:
        raise ValueError("eps must be a number of at least 0")
    if any(each.shape != x.shape[-1:] for each in affine):
        raise ValueError("weight and bias have one element per place on the last axis")
    return along_axis(x, axis)


def _channel_domain(x: Array, eps: Any, groups: Any = 1) -> Shape:
    if x.ndim < 2 or type(groups) is not int or groups < 1 or x.shape[1] % groups:
        raise ValueError("it needs a batch axis and then a channel axis, which any groups divide evenly")
    return eps_domain(x, eps=eps)


_FLOAT32_EPS = Convention(
    ("onnxruntime",),
    "ONNX stores epsilon as float32",
    lambda eps, **others: {"params": {**others, "eps": float(np.float32(eps))}},
    choices={"eps": (1e-5, 1e-6, 1e-12)},
)


def _norm(
    name: str, function: Callable[..., Array], inputs: tuple[str, ...] = ("x",), **fields: Any
) -> Operator:
    declared: dict[str, Any] = {
        "params": {"eps": 1e-5},
        "domain": eps_domain,
        "conventions": [_FLOAT32_EPS],
        "shapes": ((16,), (2, 64)),
        "work": lambda shape, *rest: 10 * math.prod(shape),
    }
    return Operator(
        name,
        inputs=inputs,
        **from_formula(function, infinities=False),
        complex_inputs=False,
        **declared | fields,
    )


def _over_last_axis(name: str, *extra: str) -> Operator:
    weight, bias = (*extra, "None", "None")[:2]
    spellings: dict[str, Any] = {
        "torch": f"torch.nn.functional.rms_norm(x, x.shape[-1:], {weight}, eps)",
    }
    if name == "layer_norm":
        ones = (
            "n = Shape<start=-1>(x) ones = ConstantOfShape<value=float[1]{1}>(n) weight = CastLike(ones, x) "
        )
        rest = f"x.shape[-1:], {weight}, {bias}, eps"
        spellings["torch"] = f"torch.nn.functional.layer_norm(x, {rest})"
        # Paddle needs an axis before the normalised one.
        call = "paddle.nn.functional.layer_norm"
        spellings["paddle"] = f"({call}(x, {rest}) if x.ndim > 1 else {call}(x[None], {rest})[0])"
        spellings["jax"] = "jax.nn.standardize(x, epsilon=eps)" + "".join(
            (" * weight", " + bias")[: len(extra)]
        )
        spellings["onnxruntime"] = lambda eps: (
            f"{'' if extra else ones}out = LayerNormalization<epsilon={eps:.17e}>"
            f"(x, {', '.join(extra) or 'weight'})"
        )
    return _norm(
        name,
        _affine(centred=name == "layer_norm"),
        ("x", *extra),
        spellings=spellings,
        axes="...d" + ",d" * len(extra),
        repeats="...",
        input_shapes=lambda shape: (shape, *[shape[-1:]] * len(extra)),
        cancels=name == "layer_norm",
    )


_CHANNELS: dict[str, Any] = {
    "domain": _channel_domain,
    "axes": "bkl",
    "shapes": ((2, 4, 8),),
    "cancels": True,
}
OPERATORS = (
    Operator(
        "log_softmax",
        spellings={
            "scipy": "scipy.special.log_softmax(x, axis)",
            "jax": "jax.nn.log_softmax(x, axis)",
            "torch": "torch.log_softmax(x, axis)",
            "paddle": "paddle.nn.functional.log_softmax(x, axis)",
            "onnxruntime": lambda axis: f"out = LogSoftmax<axis={axis}>(x)",
        },
        domain=along_axis,
        **from_formula(log_softmax),
        noise=log_sum_noise,
        complex_inputs=False,
        work=lambda shape: 5 * math.prod(shape),
        shapes=((8,), (2, 32)),
        **ALONG,
    ),
    with_variants(
        *(_over_last_axis("layer_norm", *extra) for extra in ((), ("weight",), ("weight", "bias")))
    ),
    with_variants(_over_last_axis("rms_norm"), _over_last_axis("rms_norm", "weight")),
    _norm(
        "group_norm",
        _group_norm,
        spellings={
            "torch": "torch.nn.functional.group_norm(x, groups, eps=eps)",
            "paddle": "paddle.nn.functional.group_norm(x, groups, epsilon=eps)",
        },
        params={"groups": 1, "eps": 1e-5},
        choices={"groups": (1, 2)},
        **_CHANNELS,
    ),
    _norm(
        "batch_norm",
        _batch_norm,
        spellings={
            "torch": "torch.nn.functional.batch_norm(x, None, None, training=True, eps=eps)",
            "paddle": "paddle.nn.functional.batch_norm(x, *paddle.ones([2, x.shape[1]], x.dtype), "
            "None, None, training=True, epsilon=eps)",
        },
        **_CHANNELS,
    ),
    _norm(
        "normalize",
        normalize,
        spellings={
            "torch": "torch.nn.functional.normalize(x, dim=axis, eps=eps)",
            "paddle": "paddle.nn.functional.normalize(x, axis=axis, epsilon=eps)",
        },
        params={"axis": -1, "eps": 1e-12},
        choices=ALONG["choices"],
        repeats="axis",
    ),
)
