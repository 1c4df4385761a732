"""Eigenvalues of Hermitian matrices, and singular values."""

import math
from functools import partial
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._operators.balls import flint, mapped
from ulpscope._operators.enclosures import (
    adjoint,
    as_balls,
    conjugate,
    enclosing,
    monotone,
    root,
    squares,
)
from ulpscope._operators.operator import Operator, Shape
from ulpscope._operators.tape import primitive

from .linalg import exact_product
from .solvers import hermitian_gradient, linalg_spellings, square, stacked


def _middles(x: Array) -> Array:
    return mapped(lambda z: z.mid(), x)


def _projections(dy: Array, values: Array, a: Array) -> Array:
    """Each eigenvalue's derivative is the projection on its vector. It is NaN if any value is repeated."""
    found, left, right = flint().acb_mat(a.tolist()).eig(left=True, right=True, nonstop=True)
    order = sorted(range(len(a)), key=lambda i: found[i].real.mid())
    left, right = (np.array(m.tolist(), object) for m in (left, right))
    return exact_product(left[order].T * dy, right.T[order])


@primitive(_projections)
def _eigenvalues(a: Array) -> Array:
    """Of one Hermitian matrix of balls. The basis is only a guess; the bounds hold for any basis."""
    n = len(a)
    if not all(z.is_finite() for z in a.flat):
        return as_balls([math.nan] * n)
    guess = flint().acb_mat(a.tolist()).mid().eig(right=True, algorithm="approx")[1]
    q = np.array(guess.transpose().tolist(), object)
    # The vectors of a repeated eigenvalue do not come out orthogonal.
    for j in range(n):
        q[j] = _middles(q[j] / root(squares(q[j]).sum()))
        q[j + 1 :] = _middles(q[j + 1 :] - np.outer(q[j + 1 :] @ conjugate(q[j]), q[j]))
    turned = exact_product(conjugate(q), exact_product(a, q.T))
    centres = mapped(lambda z: z.real.mid(), turned.diagonal())
    # Weyl's theorem bounds what is off the diagonal, and Ostrowski's what the basis lacks of being unitary.
    rest, skew = (
        root(squares(m).sum()).item().upper() * flint().arb(0, 1)
        for m in (turned - np.diag(centres), exact_product(conjugate(q), q.T) - np.eye(n, dtype=object))
    )
    return (monotone(np.sort, centres) + rest) / (1 + skew)


def _eigvalsh(x: Array, driver: str = "ev") -> Array:
    if x.dtype != object:
        import scipy.linalg

        return stacked(partial(scipy.linalg.eigvalsh, driver=driver), x.shape[-1:], x).real
    lower = np.where(np.tri(x.shape[-1], dtype=bool), x, adjoint(x))
    hermitian = np.where(np.eye(x.shape[-1], dtype=bool), mapped(lambda z: z.real, x), lower)
    return stacked(_eigenvalues, x.shape[-1:], hermitian)


def _svdvals(x: Array, flips: tuple[int, ...] = ()) -> Array:
    if x.dtype != object:
        import scipy.linalg

        return stacked(scipy.linalg.svdvals, (min(x.shape[-2:]),), np.flip(x, flips)).real
    wide = x if x.shape[-2] <= x.shape[-1] else x.swapaxes(-1, -2)
    return root(_eigvalsh(as_balls(exact_product(wide, adjoint(wide)))))[..., ::-1]


def _svd_domain(x: Array) -> Shape:
    if x.ndim < 2:
        raise ValueError("a matrix needs two axes")
    return *x.shape[:-2], min(x.shape[-2:])


_SHARED: dict[str, Any] = {
    "normwise_axes": 1,
    "real_result": True,
    "work": lambda shape: math.prod(shape) * 20 + math.prod(shape[:-2]) * 8 * min(shape[-2:]) ** 3,
}
OPERATORS = (
    Operator(
        "eigvalsh",
        exact=enclosing(_eigvalsh),
        spellings=linalg_spellings("eigvalsh(x)")
        | {"jax": "jax.numpy.linalg.eigh(x, symmetrize_input=False)[0]"},
        axes="...nn",
        repeats="...",
        domain=lambda x: square(x)[:-1],
        gradients=hermitian_gradient(_eigvalsh),
        orders=[partial(_eigvalsh, driver=driver) for driver in ("ev", "evr")],
        shapes=((2, 2), (5, 5)),
        **_SHARED,
    ),
    Operator(
        "svdvals",
        exact=enclosing(_svdvals),
        spellings=linalg_spellings("svdvals(x)"),
        axes="...mn",
        repeats="...",
        domain=_svd_domain,
        orders=[partial(_svdvals, flips=flips) for flips in ((), (-1,), (-2, -1))],
        shapes=((3, 3), (6, 4)),
        **_SHARED,
    ),
)
