"""Linear systems, determinants and powers of stacks of matrices."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array, Format
from ulpscope._operators.balls import flint, mapped, rational
from ulpscope._operators.enclosures import (
    adjoint,
    as_balls,
    conjugate,
    enclosing,
    in_orders,
    log,
    squares,
    summed,
)
from ulpscope._operators.gradients import TAPE_COST, Backward
from ulpscope._operators.operator import Operator, Shape, spelled_in
from ulpscope._operators.tape import is_complex, primitive

from .linalg import as_matrix, exact_product, per_matrix, product

# Reversing the rows or columns changes the pivots, or the order of elimination.
_FLIPS = ((), (-1,), (-2, -1))


def stacked(function: Callable[..., Any], shape: Shape, *stacks: Array) -> Array:
    """Apply a function of 2-d arrays across broadcast stacks. LAPACK is never given a NaN or infinity."""
    batch = np.broadcast_shapes(*(stack.shape[:-2] for stack in stacks))
    out = np.full(batch + shape, np.nan, stacks[0].dtype)
    for index in np.ndindex(batch) if out.size else ():
        matrices = [np.broadcast_to(stack, batch + stack.shape[-2:])[index] for stack in stacks]
        if out.dtype == object or all(np.isfinite(m).all() for m in matrices):
            out[index] = function(*matrices)
    return out


def _eliminated(a: Array, b: Array) -> tuple[Array, Array]:
    """Gaussian elimination with partial pivoting: the pivots, signed by their swaps, and the solution."""
    # numpy.linalg would compute float32 in float64.
    n, m = len(a), np.concatenate([a, b], 1)
    pivots = np.ones(n, m.dtype)
    for j in range(n):
        best = j + int(np.abs(m[j:, j]).argmax())
        m[[j, best]] = m[[best, j]]
        pivots[j] = m[j, j] if best == j else -m[j, j]
        m[j + 1 :, j + 1 :] -= np.outer(m[j + 1 :, j] / (m[j, j] or 1), m[j, j + 1 :])
    for j in reversed(range(n)):
        m[j, n:] /= m[j, j]
        m[:j, n:] -= np.outer(m[:j, j], m[j, n:])
    return pivots, m[:, n:]


@primitive(
    lambda dy, x, a, b: -exact_product(_exact_solve(a.swapaxes(-1, -2), dy), x.swapaxes(-1, -2)),
    lambda dy, x, a, b: _exact_solve(a.swapaxes(-1, -2), dy),
)
def _exact_solve(a: Array, b: Array) -> Array:
    return per_matrix(lambda m, right: m.solve(right, nonstop=True), b.shape[-2:], a, b)


def _solve(a: Array, b: Array, flips: tuple[int, ...] = ()) -> Array:
    if b.ndim == 1:
        return _solve(a, b[:, None], flips)[..., 0]
    if a.dtype == object:
        return _exact_solve(a, b)
    x = stacked(lambda *pair: _eliminated(*pair)[1], b.shape[-2:], np.flip(a, flips), np.flip(b, flips[:-1]))
    return np.flip(x, -2) if flips else x


def _inv(x: Array, flips: tuple[int, ...] = ()) -> Array:
    return _solve(x, np.eye(x.shape[-1], dtype=x.dtype), flips)


@primitive(lambda dy, det, m: _inv(m).T * det * dy)
def _ball_det(m: Array) -> Any:
    det = as_matrix(m).det()
    if all(z.is_exact() and z.is_finite() for z in m.flat) and (len(m) <= 16 or det.contains(0)):
        # Only rationals prove a zero, or keep a whole number exact.
        real, imag = mapped(lambda z: rational(z.real), m), mapped(lambda z: rational(z.imag), m)
        if not any(map(is_complex, m.flat)):
            return flint().arb(flint().fmpq_mat(*m.shape, list(real.flat)).det())
        if det.contains(0) and flint().fmpq_mat(np.block([[real, -imag], [imag, real]]).tolist()).det() == 0:
            return flint().acb(0)
    return det


def _factors(x: Array, flips: tuple[int, ...]) -> Array:
    """Numbers along the last axis whose product is the determinant."""
    if x.dtype == object:
        return stacked(_ball_det, (1,), x)
    pivots = stacked(lambda m: _eliminated(m, m[:, :0])[0], x.shape[-1:], np.flip(x, flips))
    pivots[..., :1] *= (-1) ** (len(flips) * (x.shape[-1] // 2))
    return pivots


def _det(x: Array, flips: tuple[int, ...] = ()) -> Array:
    return _factors(x, flips).prod(-1)


def _logdet(x: Array, flips: tuple[int, ...] = ()) -> Array:
    return log(np.abs(_factors(x, flips))).sum(-1)


def _fill_noise(m: Array, relative: bool) -> float:
    """What a change of each element by its size in |L| |U| does to the determinant."""
    import scipy.linalg

    lower, upper = scipy.linalg.lu(m, permute_l=True)
    fill, pivots = np.abs(lower) @ np.abs(upper), upper.diagonal()
    # A singular matrix has cofactors too; a tiny pivot stands for a zero one.
    np.fill_diagonal(upper, np.where(pivots == 0, np.abs(upper).max() * 2.0**-100, pivots))
    inverse = _eliminated(upper, _inv(lower))[1]
    effect = np.linalg.norm(inverse.T * fill) * (1 if relative else np.abs(pivots).prod())
    return float(effect) if np.isfinite(effect) else 0.0


def _det_noise(x: Array, form: Format, relative: bool = False) -> Array:
    """Elimination, by rows or by columns, rounds what it fills in where the input has zeros."""
    if x.size == 0:
        return np.zeros(x.shape[:-2])
    effects = stacked(lambda m: max(_fill_noise(each, relative) for each in (m, m.T)), (), x)
    return effects.real * form.eps / 2


def _cholesky(x: Array, order: str = "pairwise") -> Array:
    lower = np.zeros_like(x)
    for j in range(x.shape[-1]):
        column = x[..., j:, j] - summed(lower[..., j:, :j] * conjugate(lower[..., j : j + 1, :j]), order)
        pivot = mapped(lambda z: z.real, column[..., :1]) if x.dtype == object else column[..., :1].real
        # Unlike `root`, this gives no number unless the matrix is proven positive definite.
        lower[..., j : j + 1, j] = pivot = np.sqrt(pivot)
        lower[..., j + 1 :, j] = (
            column[..., 1:] * (1 / pivot) if order == "backward" else column[..., 1:] / pivot
        )
    return lower


def hermitian_gradient(exact: Callable[..., Array]) -> dict[str, dict[str, Any]]:
    """For an operator that reads one triangle. Libraries differ in how they share a gradient between the two.

    The exact result shares it evenly, as torch does. Only the diagonal of a real matrix can prove a fault.
    """

    def gradient(x: Array, dy: Array) -> Array:
        lower = Backward(exact, 0).exact(x, dy)
        return (lower + adjoint(lower)) / 2

    def work(x: Shape, dy: Shape) -> float:
        return TAPE_COST * math.prod(x) * (10 + x[-1] / 2)

    def excuse(index: Shape, value: Any, x: Array, dy: Array, form: Format) -> str:
        return "" if index[-1] == index[-2] and x.dtype.kind != "c" else "undecided"

    return {"x": {"exact": gradient, "excuse": excuse, "work": work}}


def _unread_triangle(
    index: Shape, value: Any, b: Array, factor: Array, dy: Array, form: Format, upper: bool
) -> str:
    """Torch's backward pass uses the triangle that the forward pass ignores, and gives it a gradient."""
    below = np.tri(factor.shape[-1], k=-1, dtype=bool)
    unread = below if upper else below.T
    return "undecided" if unread[index[-2:]] or factor[index[:-2]][unread].any() else ""


def _positive_definite(x: Array) -> tuple[Array]:
    """x x*, with enough on the diagonal to stay positive definite in any format."""
    gram = product(x, adjoint(x), "forward")
    return (gram + np.eye(x.shape[-1]) * np.abs(gram).sum(-1, keepdims=True) / 4,)


def _matrix_power(x: Array, n: int = 2, order: str = "pairwise") -> Array:
    if n < 0:
        return _matrix_power(_inv(x), -n, order)
    if n < 2:
        return x if n else np.broadcast_to(np.eye(x.shape[-1], dtype=x.dtype), x.shape).copy()
    half = _matrix_power(x, n // 2, order)
    even = product(half, half, order)
    return even if n % 2 == 0 else product(x, even, order) if order == "backward" else product(even, x, order)


def _substituted(lower: Array, b: Array, order: str) -> Array:
    """Forward substitution, which reads only the lower triangle."""
    x = np.zeros(np.broadcast_shapes((*lower.shape[:-1], 1), b.shape), np.result_type(lower, b))
    for j in range(x.shape[-2]):
        known = summed(lower[..., j : j + 1, :j] * x[..., :j, :].swapaxes(-1, -2), order)
        x[..., j, :] = (b[..., j, :] - known) / lower[..., j, j : j + 1]
    return x


def _cholesky_solve(b: Array, factor: Array, upper: bool = False, order: str = "pairwise") -> Array:
    lower = adjoint(factor) if upper else factor
    half = _substituted(lower, b, order)
    return np.flip(_substituted(np.flip(adjoint(lower), (-2, -1)), np.flip(half, -2), order), -2)


def _cholesky_solve_domain(b: Array, factor: Array, upper: Any) -> Shape:
    if type(upper) is not bool or b.ndim < 2 or b.shape[-2] != square(factor)[-1]:
        raise ValueError("b must be matrices with as many rows as the factor, and upper True or False")
    return *np.broadcast_shapes(b.shape[:-2], factor.shape[:-2]), *b.shape[-2:]


def _cholesky_solve_work(b: Shape, factor: Shape, upper: bool) -> float:
    return 3 * math.prod(np.broadcast_shapes(b[:-2], factor[:-2])) * b[-1] * b[-2] ** 2


def _pinv(x: Array, rcond: float = 1e-15, flips: tuple[int, ...] = ()) -> Array:
    """For balls it is known only at full rank, where `rcond` is proven to cut off no singular value."""
    if x.size == 0:
        return x.swapaxes(-1, -2)
    if x.shape[-2] < x.shape[-1]:
        return _pinv(x.swapaxes(-1, -2), rcond, flips).swapaxes(-1, -2)
    if x.dtype != object:
        import scipy.linalg

        inverse = stacked(partial(scipy.linalg.pinv, rtol=rcond), x.shape[:-3:-1], np.flip(x, flips))
        return np.flip(inverse, tuple(-3 - axis for axis in flips))
    inverse = _solve(exact_product(adjoint(x), x), adjoint(x))
    # The Frobenius norms bound the condition number. The factor keeps rounding from reaching the cut.
    bound = squares(x).sum((-2, -1), keepdims=True) * squares(inverse).sum((-2, -1), keepdims=True)
    return np.where(bound * (2 * rcond) ** 2 < 1, inverse, as_balls(math.nan))


def _pinv_domain(x: Array, rcond: Any) -> Shape:
    if x.ndim < 2 or type(rcond) not in (int, float) or not 0 <= rcond <= 1:
        raise ValueError("a matrix needs two axes, and rcond must be a number from 0 to 1")
    return x.swapaxes(-1, -2).shape


def square(x: Array, n: Any = 0) -> Shape:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError("it needs square matrices on the last two axes")
    if type(n) is not int or abs(n) >= 2**63:
        raise ValueError("n must be an integer of at most 64 bits")
    return x.shape


def _solve_domain(a: Array, b: Array) -> Shape:
    if b.ndim == 0 or b.shape[-min(b.ndim, 2)] != square(a)[-1]:
        raise ValueError("b must be one vector, or matrices with as many rows as a")
    if b.ndim > 1 and b.shape == a.shape[:-1]:
        raise ValueError("libraries disagree on whether b holds vectors or matrices; give it one more axis")
    return *np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]


def linalg_spellings(call: str) -> dict[str, Any]:
    return spelled_in(f"linalg.{call}") | {"scipy": f"scipy.linalg.{call}"}


def _declared(name: str, function: Callable[..., Array], **fields: Any) -> Operator:
    declared: dict[str, Any] = {
        "exact": enclosing(function),
        "spellings": linalg_spellings(f"{name}(x)"),
        "domain": square,
        "axes": "...nn",
        "repeats": "...",
        "orders": [partial(function, flips=flips) for flips in _FLIPS],
        "work": lambda *shapes: sum(math.prod(shape) * (6 + shapes[0][-1] / 2) for shape in shapes),
        "shapes": ((2, 2), (5, 5)),
    }
    return Operator(name, **declared | fields)


OPERATORS = (
    _declared(
        "solve",
        _solve,
        inputs=("a", "b"),
        spellings=linalg_spellings("solve(a, b)"),
        domain=_solve_domain,
        axes="...nn,...nk",
        normwise_axes=lambda a, b: (-min(b.ndim, 2),),
    ),
    _declared("inv", _inv, normwise_axes=2),
    _declared(
        "det",
        _det,
        spellings=linalg_spellings("det(x)") | {"onnxruntime": "out = Det(x)"},
        domain=lambda x: square(x)[:-2],
        noise=_det_noise,
        gradients={"x": {"normwise_axes": 2}},
        cancels=True,
    ),
    _declared(
        "logdet",
        _logdet,
        spellings=spelled_in("linalg.slogdet(x)[1]"),
        domain=lambda x: square(x)[:-2],
        noise=partial(_det_noise, relative=True),
        gradients={"x": {"normwise_axes": 2}},
        real_result=True,
        cancels=True,
    ),
    _declared(
        "cholesky",
        _cholesky,
        spellings=linalg_spellings("cholesky(x)")
        | {
            "scipy": "scipy.linalg.cholesky(x, lower=True)",
            "jax": "jax.lax.linalg.cholesky(x, symmetrize_input=False)",
        },
        orders=in_orders(_cholesky),
        normwise_axes=2,
        gradients=hermitian_gradient(_cholesky),
        prepare=_positive_definite,
    ),
    _declared(
        "cholesky_solve",
        _cholesky_solve,
        inputs=("b", "factor"),
        spellings={
            "torch": "torch.cholesky_solve(b, factor, upper)",
            "paddle": "paddle.linalg.cholesky_solve(b, factor, upper)",
        },
        params={"upper": False},
        choices={"upper": (False, True)},
        domain=_cholesky_solve_domain,
        definable=True,
        gradients={"b": {}, "factor": {"excuse": _unread_triangle}},
        axes="...nk,...nn",
        orders=in_orders(_cholesky_solve),
        normwise_axes=lambda b, factor, upper: (-2,),
        more_work=_cholesky_solve_work,
    ),
    _declared(
        "pinv",
        _pinv,
        spellings=linalg_spellings("pinv(x, rtol=rcond)") | {"paddle": "paddle.linalg.pinv(x, rcond)"},
        params={"rcond": 1e-15},
        domain=_pinv_domain,
        definable=True,
        axes="...mn",
        normwise_axes=2,
        work=lambda shape: math.prod(shape) * (20 + min(shape[-2:])),
        shapes=((3, 3), (6, 4)),
    ),
    _declared(
        "matrix_power",
        _matrix_power,
        spellings=spelled_in("linalg.matrix_power(x, n)"),
        params={"n": 2},
        choices={"n": (2, 3, 0, 1, 5, -1)},
        orders=in_orders(_matrix_power),
        normwise_axes=lambda x, n: (-2, -1) if n < 0 else (),
        cancels=True,
        integer_result="int",
    ),
)
