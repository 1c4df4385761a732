"""Arithmetic on arrays of Arb balls for a replay: the catalogue's exact forms, comparisons and casts."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpscope._arrays.formats import FLOATS, Array, Format, format_of, is_integer
from ulpscope._arrays.perturb import nudge
from ulpscope._common.errors import NoReference
from ulpscope._operators.balls import balls_of
from ulpscope._operators.lookup import CATALOGUE, DEFINED
from ulpscope._operators.operator import Operator

MAX_WORK = 6e6  # Ball operations in one replay, which is some seconds of work.
_FULL_RANK = 1e-13  # Singular values above this share of the largest clear float64's default cut-offs.
_SIGN_RTOL, _SIGN_ATOL = 0.1, 1e-30  # The sign of a zero changes a result by far more, if at all.


class Unsettled(Exception):
    """The balls are too wide to decide a comparison or an index."""


@dataclass
class Budget:
    """The work done in one replay. With a generator, constants are moved by one rounding."""

    rng: np.random.Generator | None = None
    form: Format | None = None
    spent: float = 0.0

    def spend(self, work: float) -> None:
        self.spent += work
        if self.spent > MAX_WORK:
            raise NoReference(f"it needs more than {MAX_WORK:.0e} operations to be replayed exactly")

    def constant(self, x: Array, weight: bool = False) -> Array:
        self.spend(x.size)
        balls = as_balls(x, keep_nan=True)
        return self.perturbed(balls, x, weight=True) if weight and x.size > 1 else balls

    def perturbed(self, balls: Array, x: Array, weight: bool = False) -> Array:
        """Whole numbers are exact.

        A weight is at least as good as its own format, and a table that the function builds as float32.
        """
        if not (self.rng and self.form) or is_integer(x.dtype) or (x == np.rint(x)).all():
            return balls
        own = format_of(x.dtype) if weight else FLOATS["float32"]
        form = max(self.form, own, key=lambda each: each.precision)
        return np.asarray(
            balls + balls_of([np.where(x == np.rint(x), 0, nudge(x, form, self.rng))])[0], object
        )


def each(function: Callable[..., Any], *arrays: Any) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def as_balls(value: Any, keep_nan: bool = False) -> Array:
    """Numbers as balls. A NaN that is known to be one can stay a float, as elementwise forms take it."""
    import flint

    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        balls = balls_of([value := np.asarray(value)])[0]
        return np.where(np.isnan(value), math.nan, balls) if keep_nan and value.dtype.kind in "fV" else balls

    def ball(x: Any) -> Any:
        if type(x) in (flint.arb, flint.acb) or (keep_nan and type(x) is float and math.isnan(x)):
            return x
        return flint.acb(x) if isinstance(x, complex) else flint.arb(x + 0)  # adding 0 makes a bool an int

    return each(ball, np.asarray(value, object))


def stored(value: Any, is_complex: bool) -> Array:
    """Balls of the kind that an array of that dtype holds."""
    import flint

    if is_complex:
        return each(flint.acb, as_balls(value))
    return each(lambda x: x.real if type(x) is flint.acb else x, np.asarray(value, object))


def finished(balls: Array) -> Array:
    """A replay's result, with each exact infinity or NaN as a Python float."""
    import flint

    return each(
        lambda x: float(x) if type(x) is flint.arb and x.is_exact() and not x.is_finite() else x, balls
    )


def exact(op: str | Operator, *inputs: Any, **params: Any) -> Array:
    op = CATALOGUE[op] if isinstance(op, str) else op
    extra = {"form": FLOATS["float64"]} if op.reads_format else {}
    balls = (as_balls(x, keep_nan=op.elementwise) for x in inputs)
    return np.asarray(op.taking(len(inputs)).exact(*balls, **extra, **{**op.params, **params}), object)


@functools.cache
def _aliases() -> dict[str, Operator]:
    return {"copysign": CATALOGUE["copysign"]} | {
        name: op for op in CATALOGUE.values() for name in op.aliases
    }


def elementwise(name: str) -> Callable[..., Array] | None:
    """The form that ATen, NumPy or SciPy know by `name`."""
    if name in _LOGIC:
        return lambda *inputs: each(_LOGIC[name], *(as_balls(x, keep_nan=True) for x in inputs))
    if (op := DEFINED.get(name) or _aliases().get(name)) is None:
        return None

    def form(*inputs: Any) -> Array:
        if len(inputs) != len(op.inputs):
            raise TypeError("it has other arguments")
        return exact(op, *inputs)

    return form


def _decided(holds: Callable[..., bool], fails: Callable[..., bool]) -> Callable[[Any, Any], int]:
    def compare(x: Any, y: Any) -> int:
        if isinstance(x, float) or isinstance(y, float):  # NaN
            return int(holds is operator.ne)
        if holds(x, y):
            return 1
        if fails(x, y):
            return 0
        raise Unsettled

    return compare


def _equal(x: Any, y: Any) -> bool:
    return x == y or (x is y and x.is_finite())


def _kind(x: Any) -> str:
    if isinstance(x, float):
        return "nan"
    if not (x.is_finite() or x.is_exact()):
        raise Unsettled
    return "finite" if x.is_finite() else "inf"


def _true(x: Any) -> int:
    return _LOGIC["ne"](x, 0)


_NAMED: dict[str, Callable[..., Any]] = {
    "gt greater": _decided(operator.gt, lambda x, y: x <= y or _equal(x, y)),
    "ge greater_equal": _decided(lambda x, y: x >= y or _equal(x, y), operator.lt),
    "lt less": _decided(operator.lt, lambda x, y: x >= y or _equal(x, y)),
    "le less_equal": _decided(lambda x, y: x <= y or _equal(x, y), operator.gt),
    "eq equal": _decided(_equal, operator.ne),
    "ne not_equal": _decided(operator.ne, _equal),
    "logical_not": lambda x: 1 - _true(x),
    "logical_and": lambda x, y: _true(x) & _true(y),
    "logical_or": lambda x, y: _true(x) | _true(y),
    "logical_xor": lambda x, y: _true(x) ^ _true(y),
    "isnan": lambda x: int(_kind(x) == "nan"),
    "isinf": lambda x: int(_kind(x) == "inf"),
    "isneginf": lambda x: int(_kind(x) == "inf" and x < 0),
    "isposinf": lambda x: int(_kind(x) == "inf" and x > 0),
    "isfinite": lambda x: int(_kind(x) == "finite"),
    "conjugate conj_physical _conj_physical": lambda z: z if z.imag.is_zero() else z.conjugate(exact=True),
    "positive": lambda x: x,
}
_LOGIC = {name: function for names, function in _NAMED.items() for name in names.split()}
# On truth values, these are logic.
BOOLEAN = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "bitwise_not": "logical_not",
    "invert": "logical_not",
}


def apply(name: str, *inputs: Any) -> Array:
    form = elementwise(name)
    assert form
    return form(*inputs)


def wholes(balls: Any) -> Array:
    """Indices or truth values, as int64."""
    found: list[Any] = [ball.unique_fmpz() if ball.is_exact() else None for ball in as_balls(balls).ravel()]
    if any(whole is None for whole in found):
        raise Unsettled
    return np.array(list(map(int, found)), np.int64).reshape(np.shape(balls))


def cast(balls: Array, source: np.dtype, target: np.dtype) -> Array:
    """A cast keeps the value, except that an integer has no fraction. It never wraps."""
    if target == np.bool_:
        return apply("ne", balls, 0)
    if is_integer(target) and not is_integer(source):
        return exact("trunc", stored(balls, False))
    return stored(balls, target.kind == "c")


def held(balls: Any, dtype: np.dtype) -> Any:
    """The balls as an array of `dtype` would hold them: truncated for integers, though never wrapped."""
    return cast(as_balls(balls), np.dtype(float), dtype) if is_integer(dtype) else balls


def unless_signs_matter(balls: Any, real: Array, operands: Iterable[Any]) -> Any:
    """Arb has no -0, so an element that seems to depend on that sign, as across a branch cut, is unknown."""
    for x in map(np.asarray, operands):
        if x.dtype.kind not in "fc" or x.ndim > real.ndim:
            continue
        signed = ((x.real == 0) & np.signbit(x.real)) | ((x.imag == 0) & np.signbit(x.imag))
        if signed.any() and np.shape(balls) == real.shape == np.broadcast_shapes(x.shape, real.shape):
            with np.errstate(all="ignore"):
                values = np.asarray(balls, object).astype(complex)
                apart = ~np.isclose(values, real.astype(complex), _SIGN_RTOL, _SIGN_ATOL, equal_nan=True)
            balls = np.where(signed & apart, as_balls(np.array(math.nan)), balls)
    return balls


def clip(x: Any, low: Any = None, high: Any = None) -> Array:
    x = x if low is None else exact("maximum", x, low)
    return x if high is None else exact("minimum", x, high)


def ranked(x: Array, axis: int, descending: bool = False) -> Array:
    """The indices that sort `x`, equal values in their own order."""
    rows = np.moveaxis(as_balls(x), axis, -1)
    order = np.zeros(rows.shape, np.int64)
    for index in np.ndindex(rows.shape[:-1]):
        middles = [ball.mid() for ball in rows[index]]
        order[index] = sorted(range(len(middles)), key=middles.__getitem__, reverse=descending)
    ordered = np.take_along_axis(rows, order, -1)
    if not wholes(apply("ge" if descending else "le", ordered[..., :-1], ordered[..., 1:])).all():
        raise Unsettled
    return np.moveaxis(order, -1, axis)


def transposed(x: Array) -> Array:
    return x.swapaxes(-1, -2)


def adjoint(x: Array) -> Array:
    return as_balls(apply("conjugate", transposed(x)))


def triangle(x: Array, upper: bool, unit_diagonal: bool) -> Array:
    """The matrices that a triangular solver reads."""
    x = np.triu(x) if upper else np.tril(x)
    return np.where(np.eye(x.shape[-2], x.shape[-1], dtype=bool), 1, x) if unit_diagonal else x


def solve(a: Array, b: Array, left: bool = True) -> Array:
    """The X of A X = B, or else of X A = B."""
    return exact("solve", a, b) if left else transposed(exact("solve", transposed(a), transposed(b)))


def lu(x: Array) -> tuple[Array, Array, Array]:
    """As LAPACK: both factors in one matrix, the row swapped in at each step, and the final order of rows."""
    factors, steps = as_balls(x).copy(), min(x.shape[-2:])
    swaps, order = np.zeros((*x.shape[:-2], steps), int), np.indices(x.shape[:-1])[-1]
    for index in np.ndindex(x.shape[:-2]):
        a, rows = factors[index], order[index]
        for k in range(steps):
            sizes = each(lambda z: abs(z.real) + abs(z.imag), a[k:, k])
            swaps[index][k] = pivot = k + ranked(sizes, 0, descending=True)[0]
            a[[k, pivot]], rows[[k, pivot]] = a[[pivot, k]], rows[[pivot, k]]
            a[k + 1 :, k] /= a[k, k]
            a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return factors, swaps, order


def real_inverse_fourier(x: Array, axes: Sequence[int], size: int) -> Array:
    """irfftn, where the last of the axes has `size` results. Each inner term stands for its conjugate too."""
    for axis in axes[:-1]:
        x = exact("ifft", x, axis=axis)
    half = np.moveaxis(x, axes[-1], -1)[..., : size // 2 + 1]
    whole = as_balls(np.zeros((*half.shape[:-1], size)))
    whole[..., : half.shape[-1]] = half * [1 if 2 * k % size == 0 else 2 for k in range(half.shape[-1])]
    return np.moveaxis(stored(exact("ifft", stored(whole, True)), False), -1, axes[-1])


def pseudoinverse(x: Array, rcond: Any = None, atol: Any = None) -> Array:
    """Only of full rank, and so far from the thresholds that none could drop a singular value."""
    values = exact("svdvals", x).astype(float)
    rcond, atol = (0 if limit is None else np.asarray(limit, float).max() for limit in (rcond, atol))
    cutoff = np.maximum(max(_FULL_RANK, rcond) * values[..., 0], atol) * (max(x.shape[-2:]) + 1)
    if not (values[..., -1] > cutoff).all():
        raise TypeError("a threshold may matter")
    if x.shape[-2] >= x.shape[-1]:
        return exact("solve", exact("matmul", adjoint(x), x), adjoint(x))
    return exact("matmul", adjoint(x), exact("inv", exact("matmul", x, adjoint(x))))


def least_squares(x: Array, b: Array, rcond: Any = None) -> Array:
    vectors = np.ndim(b) < x.ndim
    return exact("matmul", pseudoinverse(x, rcond), b[..., None] if vectors else b)
