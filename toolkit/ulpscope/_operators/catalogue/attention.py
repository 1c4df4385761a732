"""Scaled dot-product attention."""

import math
from functools import partial
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._operators.enclosures import as_balls, from_formula, peaks, root
from ulpscope._operators.operator import Operator, Shape, with_variants

from .linalg import product
from .reductions import total


def _attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Any = None,
    causal: bool = False,
    scale: Any = None,
    order: str = "forward",
) -> Array:
    factor = 1 / root(np.array(q.shape[-1], q.dtype)) if scale is None else scale
    keys = k.swapaxes(-1, -2)
    scores = product(q * factor, keys, order) if order == "backward" else product(q, keys, order) * factor
    scores = scores if mask is None else scores + mask
    if causal:
        hidden = as_balls(-math.inf) if q.dtype == object else -math.inf
        scores = np.where(np.tri(scores.shape[-2], scores.shape[-1]) > 0, scores, hidden)
    powers = np.exp(scores - peaks(scores))
    sums = total(powers, -1, True, order)
    # Fused kernels divide last.
    return product(powers, v, order) / sums if order == "forward" else product(powers / sums, v, order)


def _domain(q: Array, k: Array, v: Array, *mask: Array, causal: Any, scale: Any) -> Shape:
    if type(causal) is not bool or not (scale is None or type(scale) in (int, float)):
        raise ValueError("causal must be True or False, and scale a number or None")
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError("q, k and v must be (..., L, E), (..., S, E) and (..., S, Ev)")
    if 0 in k.shape[-2:]:
        raise ValueError("it needs at least one key, of at least one element")
    rows = (*np.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2]), q.shape[-2])
    if mask and np.broadcast_shapes(mask[0].shape, (*rows, k.shape[-2])) != (*rows, k.shape[-2]):
        raise ValueError("the mask must broadcast to (..., L, S)")
    return *rows, v.shape[-1]


def _work(q: Shape, k: Shape, v: Shape, *mask: Shape) -> float:
    rows = math.prod(np.broadcast_shapes(q[:-2], k[:-2], v[:-2])) * q[-2]
    return sum(map(math.prod, (q, k, v))) + rows * (k[-2] * (8 + (q[-1] + v[-1]) / 100) + 3 * v[-1])


def _heads_last(library: str, mask: bool, causal: bool, scale: Any) -> str | None:
    """JAX and Paddle take (batch, length, heads, size). Every matrix becomes a batch entry with one head."""
    if library == "paddle" and mask and causal:
        return None
    flat = "(t.reshape([-1, t.shape[-2], 1, t.shape[-1]]) for t in (q, k, v))"
    numpy = "jax.numpy" if library == "jax" else library
    lengths = "q.shape[-2], k.shape[-2]"
    bias = (
        f"{numpy}.broadcast_to(mask, [*q.shape[:-2], {lengths}]).reshape([-1, 1, {lengths}])"
        if mask
        else None
    )
    call = (
        "jax.nn.dot_product_attention"
        if library == "jax"
        else "paddle.nn.functional.scaled_dot_product_attention"
    )
    scaled = "" if scale is None else ", scale=scale"
    return f"{call}(*{flat}, {bias}, is_causal=causal{scaled}).reshape([*q.shape[:-1], v.shape[-1]])"


def _declared(*inputs: str) -> Operator:
    mask = "mask" in inputs
    return Operator(
        "attention",
        inputs=inputs,
        spellings={
            "torch": f"torch.nn.functional.scaled_dot_product_attention({', '.join(inputs)}, "
            "is_causal=causal, scale=scale)",
            **{library: partial(_heads_last, library, mask) for library in ("jax", "paddle")},
        },
        params={"causal": False, "scale": None},
        choices={"causal": (False, True), "scale": (None, 0.5)},
        axes="...le,...se,...sv,ls" if mask else "...le,...se,...sv",
        repeats="...",
        domain=_domain,
        **from_formula(_attention),
        cancels=True,
        complex_inputs=False,
        input_shapes=lambda shape: (shape, shape, shape, shape[-2:-1] * 2)[: len(inputs)],
        work=_work,
        shapes=((1, 2, 8, 8),),
    )


OPERATORS = (with_variants(_declared("q", "k", "v"), _declared("q", "k", "v", "mask")),)
