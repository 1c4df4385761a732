"""Distances and angles between vectors."""

import math
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._operators.enclosures import at_least, from_formula
from ulpscope._operators.operator import Convention, Operator, Shape, spelled_in

from .normalizations import eps_domain, normalize
from .reductions import ALONG, reduced, total
from .statistics import norm_domain, vector_norm


def _cdist(x: Array, y: Array, p: Any = 2, order: str = "pairwise") -> Array:
    return vector_norm(x[..., :, None, :] - y[..., None, :, :], p, -1, False, order)


def _cdist_domain(x: Array, y: Array, p: Any) -> Shape:
    if min(x.ndim, y.ndim) < 2 or x.shape[-1] != y.shape[-1]:
        raise ValueError("x and y must be (..., m, d) and (..., n, d)")
    norm_domain(x, p, -1, False)
    if float(p) < 0:
        raise ValueError("p must be at least 0")
    return *np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-2]


def _scipy_cdist(p: Any) -> str | None:
    metric = "'euclidean'" if p == 2 else "'minkowski', p=float(p)"
    return f"scipy.spatial.distance.cdist(x, y, {metric})" if p else None


def _cosine(x: Array, y: Array, axis: int = -1, eps: float = 1e-8, order: str = "pairwise") -> Array:
    x, y = (normalize(each, axis, eps, order) for each in np.broadcast_arrays(x, y))
    return total(x * y, axis, False, order)


def _paddle_cosine(x: Array, y: Array, axis: int = -1, eps: float = 1e-8, order: str = "pairwise") -> Array:
    x, y = np.broadcast_arrays(x, y)
    lengths = np.asarray(vector_norm(x, 2, axis, False, order) * vector_norm(y, 2, axis, False, order))
    return total(x * y, axis, False, order) / at_least(lengths, eps)


_CLIPPED_PRODUCT = Convention(
    ("paddle",),
    "Paddle's cosine_similarity clips the product of the squared norms at eps², and not each norm at eps",
    lambda **params: from_formula(_paddle_cosine, infinities=False),
)


def _cosine_domain(x: Array, y: Array, axis: Any, eps: Any) -> Shape:
    both = np.broadcast_arrays(x, y)[0]
    eps_domain(both, eps=eps, axis=axis)
    return reduced(both, axis, False)


OPERATORS = (
    Operator(
        "cdist",
        inputs=("x", "y"),
        spellings={
            "scipy": _scipy_cdist,
            "torch": "torch.cdist(x, y, float(p))",
            "paddle": "paddle.cdist(x, y, float(p))",
        },
        params={"p": 2},
        choices={"p": (2, 1, 3, "inf")},
        axes="...md,...nd",
        repeats="...mn",
        domain=_cdist_domain,
        **from_formula(_cdist, infinities=False),
        complex_inputs=False,
        work=lambda x, y: 6 * math.prod(np.broadcast_shapes(x[:-2], y[:-2])) * math.prod(x[-2:]) * y[-2],
        shapes=((4, 8), (26, 2)),
    ),
    Operator(
        "cosine_similarity",
        inputs=("x", "y"),
        spellings=spelled_in("nn.functional.cosine_similarity(x, y, axis, eps)", "torch", "paddle"),
        params={"axis": -1, "eps": 1e-8},
        choices=ALONG["choices"],
        axes="...d,...d",
        repeats="axis",
        domain=_cosine_domain,
        **from_formula(_cosine, infinities=False),
        cancels=True,
        conventions=[_CLIPPED_PRODUCT],
        complex_inputs=False,
        work=lambda x, y: 16 * math.prod(np.broadcast_shapes(x, y)),
        shapes=((4, 16),),
    ),
)
