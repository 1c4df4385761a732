"""Matrix operators."""

import functools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._operators.balls import flint
from ulpscope._operators.enclosures import ORDERS, adjoint, signs_only, summed
from ulpscope._operators.estimates import sliced_product
from ulpscope._operators.operator import Operator, Shape, spelled_in
from ulpscope._operators.tape import primitive


def as_matrix(x: Array) -> Any:
    has_complex = flint().acb in set(map(type, x.flat))
    return (flint().acb_mat if has_complex else flint().arb_mat)(*x.shape, x.ravel().tolist())


def per_matrix(function: Callable[..., Any], shape: Shape, *stacks: Array) -> Array:
    """Apply a function of Arb matrices across broadcast stacks. Each result has `shape`."""
    batch = np.broadcast_shapes(*(stack.shape[:-2] for stack in stacks))
    stacks = tuple(np.broadcast_to(stack, batch + stack.shape[-2:]) for stack in stacks)
    out = np.zeros((*batch, math.prod(shape)), object)
    if all(stack.size for stack in stacks):
        for index in np.ndindex(batch):
            matrices = [as_matrix(stack[index]) for stack in stacks]
            if len(set(map(type, matrices))) > 1:  # python-flint 0.8 does not mix real with complex
                matrices = list(map(flint().acb_mat, matrices))
            out[index] = function(*matrices).entries()
    return out.reshape(batch + shape)


def _square(x: Array) -> Shape:
    if x.ndim == 1 or (x.ndim and x.shape[-1] != x.shape[-2]):
        raise ValueError("the last two axes must have the same length")
    return x.shape


def _as_stack(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """A 0-d input counts as a 1x1 matrix, as in Paddle and SciPy."""
    return lambda x: function(np.atleast_2d(x)).reshape(x.shape)


def _by_squaring(x: Array, approximate: Callable[[Array], Array], radius: float) -> Array:
    norms = np.abs(x).sum(-2).max(-1, initial=0)[..., None, None]
    halvings = np.maximum(np.frexp(norms / radius)[1], 0)
    result = approximate(x * np.ldexp(np.ones_like(norms), -halvings))
    for done in range(halvings.max(initial=0)):
        result = np.where(halvings > done, result @ result, result)
    return result


def _taylor(x: Array) -> Array:
    result = identity = np.eye(x.shape[-1], dtype=x.dtype)
    for k in range(19, 0, -1):
        result = identity + x @ result / k
    return result


def _pade(x: Array, degree: int = 9) -> Array:
    identity, square = np.eye(x.shape[-1], dtype=x.dtype), x @ x
    halves = [0 * identity, 0 * identity]
    for k in range(degree, -1, -1):
        halves[k % 2] = square @ halves[k % 2] + math.comb(degree, k) / math.perm(2 * degree, k) * identity
    even, odd = halves[0], x @ halves[1]
    return np.linalg.solve(even - odd, even + odd)


def _exp_special(x: Array) -> Array:
    """Where Arb has no answer, a NaN among the inputs gives NaN; an infinity only has a rule in 1x1."""
    if x.shape[-1] == 1:
        return np.exp(x)
    return np.where(np.isnan(x).any((-2, -1), keepdims=True), x * np.nan, np.ones_like(x))


def _as_matrices(function: Callable[..., Any]) -> Callable[..., Any]:
    """Extend a product of matrix stacks to vectors, by matmul's rules."""

    def extended(x: Array, y: Array, **options: Any) -> Array:
        result = function(x[None] if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y, **options)
        return result.squeeze(tuple(axis for axis, side in ((-2, x), (-1, y)) if side.ndim == 1))

    return extended


def _product_domain(x: Array, y: Array) -> Shape:
    if not (x.ndim and y.ndim):
        raise ValueError("both inputs need at least one axis")
    if x.shape[-1] != y.shape[-min(y.ndim, 2)]:
        raise ValueError("the inner lengths differ")
    return *np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), *x.shape[-2:-1], *y.shape[1:][-1:]


@_as_matrices
def plain_product(x: Array, y: Array, order: str = "forward") -> Array:
    if order != "pairwise" and x.shape[-1] and x.shape[-2] * y.shape[-1] >= 4096:
        # The same sums, taken for all results at once.
        steps = reversed(range(x.shape[-1])) if order == "backward" else range(x.shape[-1])
        terms = (x[..., :, k, None] * y[..., None, k, :] for k in steps)
        return functools.reduce(operator.iadd, terms)
    columns = y.swapaxes(-1, -2)[..., None, :, :]
    rows = max(1, 2**20 // max(y.size, 1))
    blocks = (x[..., start : start + rows, None, :] for start in range(0, x.shape[-2] or 1, rows))
    return np.concatenate([summed(block * columns, order) for block in blocks], axis=-2)


@_as_matrices
@primitive(
    lambda dy, result, x, y: product(dy, y.swapaxes(-1, -2), "forward"),
    lambda dy, result, x, y: product(x.swapaxes(-1, -2), dy, "forward"),
)
def exact_product(x: Array, y: Array) -> Array:
    return per_matrix(operator.mul, (x.shape[-2], y.shape[-1]), x, y)


def product(x: Array, y: Array, order: str) -> Array:
    """The matrix product of balls, or of floats summed in that order."""
    return exact_product(x, y) if x.dtype == object else plain_product(x, y, order=order)


def product_work(x: Shape, y: Shape) -> float:
    outputs = math.prod(np.broadcast_shapes(x[:-2], y[:-2])) * math.prod(x[-2:-1]) * math.prod(y[1:][-1:])
    return math.prod(x) + math.prod(y) + outputs * (2 + x[-1] / 100)


def _exp_gradient(exp: Callable[[Array], Array]) -> Callable[[Array, Array], Array]:
    """The upper right block of exp([[x*, dy], [0, x*]])."""

    def gradient(x: Array, dy: Array) -> Array:
        diagonal, corner = adjoint(np.atleast_2d(x)), np.atleast_2d(dy)
        n = diagonal.shape[-1]
        # A large dy would force needless squarings, and the result is linear in it.
        peak = np.abs(corner).max(initial=0) if x.dtype != object else 0
        scale = math.ldexp(1, math.frexp(peak)[1] - 1) if 1 < peak < math.inf else 1
        block = np.block(
            [[diagonal, corner if scale == 1 else corner / scale], [np.zeros_like(diagonal), diagonal]]
        )
        return np.asarray(exp(block)[..., :n, n:] * scale).reshape(x.shape)

    return gradient


def _product_gradient(x: Array, y: Array, dy: Array, index: int, product: Callable[..., Array]) -> Array:
    """dy times the other input's adjoint, summed over broadcast axes. It is much faster than the tape."""
    left, right = x[None] if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    dy = dy.reshape(*batch, left.shape[-2], right.shape[-1])
    if index == 0:
        own, parts = left, product(dy, adjoint(right))
    else:
        own, parts = right, product(adjoint(left), dy)
    lengths = (1,) * (parts.ndim - own.ndim) + own.shape
    spread = tuple(axis for axis in range(len(batch)) if lengths[axis] != batch[axis])
    return parts.sum(spread).reshape((x, y)[index].shape)


_exact_exp = _as_stack(lambda x: per_matrix(lambda m: m.exp(), x.shape[-2:], x))
_EXP_ORDERS = [
    _as_stack(partial(_by_squaring, approximate=_taylor, radius=1.0)),
    _as_stack(partial(_by_squaring, approximate=_pade, radius=2.0)),
    _as_stack(partial(_by_squaring, approximate=partial(_pade, degree=13), radius=4.0)),
]
_PRODUCT_ORDERS = [partial(plain_product, order=order) for order in ORDERS]
OPERATORS = (
    Operator(
        "matrix_exp",
        exact=_exact_exp,
        spellings={
            "scipy": "scipy.linalg.expm(x)",
            "torch": "torch.linalg.matrix_exp(x)",
            "paddle": "paddle.linalg.matrix_exp(x)",
            "jax": "jax.scipy.linalg.expm(x)",
        },
        domain=_square,
        special=_as_stack(_exp_special),
        orders=_EXP_ORDERS,
        gradients={
            "x": {
                "exact": _exp_gradient(_exact_exp),
                "orders": list(map(_exp_gradient, _EXP_ORDERS)),
                "cancels": False,
                "work": lambda shape, dy: 4 * math.prod(shape) * (6 + math.prod(shape[-1:])),
            }
        },
        axes="...nn",
        repeats="...",
        normwise_axes=2,
        work=lambda shape: math.prod(shape) * (6 + math.prod(shape[-1:]) / 3),
        shapes=((2, 2), (5, 5)),
    ),
    Operator(
        "matmul",
        inputs=("x", "y"),
        exact=exact_product,
        estimate=sliced_product,
        spellings=spelled_in("matmul(x, y)") | {"onnxruntime": "out = MatMul(x, y)"},
        domain=_product_domain,
        special=lambda x, y: plain_product(signs_only(x), signs_only(y)),
        orders=_PRODUCT_ORDERS,
        gradients={
            name: {
                "exact": partial(_product_gradient, index=index, product=exact_product),
                "orders": [partial(_product_gradient, index=index, product=each) for each in _PRODUCT_ORDERS],
            }
            for index, name in enumerate("xy")
        },
        axes="...mk,...kn",
        repeats="...mn",
        integer_result="int",
        cancels=True,
        input_shapes=lambda shape: (shape, (*shape[:-2], *shape[-2:][::-1])),
        work=product_work,
        shapes=((4, 4), (4, 32)),
    ),
)
