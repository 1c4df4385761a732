"""Exact forms for whole classes of operations, read from runs of the operation itself on small whole numbers.

Float64 holds such results exactly, so they show which elements make up each result. `run` takes and returns
float64 arrays. A TypeError means that the operation is not of the class.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array

from .exact_arithmetic import Budget, as_balls

Run = Callable[..., Any]
# Fractions with denominators up to this lie 1e-10 apart, so another number is hardly ever this close to one.
_LARGEST_DENOMINATOR, _FRACTION_RTOL = 10**5, 1e-14
# In ball operations: one run, and each element of its result.
_RUN_WORK, _ELEMENT_WORK = 40, 0.01


def as_fraction(number: float) -> Any:
    """The ball of the simple fraction, such as 1/9, that `number` was rounded from."""
    import flint

    fraction = Fraction(number).limit_denominator(_LARGEST_DENOMINATOR)
    if abs(fraction - number) > _FRACTION_RTOL * abs(number):
        raise TypeError("a coefficient is no simple fraction")
    return flint.arb(fraction.numerator) / fraction.denominator


def _pool(operands: Sequence[Array]) -> Array:
    return np.concatenate([as_balls(x, keep_nan=True).ravel() for x in operands])


def _shaped_like(row: Array, operands: Sequence[Array]) -> list[Array]:
    parts = np.split(row, np.cumsum([np.size(x) for x in operands]))
    return [part.reshape(np.shape(x)) for part, x in zip(parts, operands, strict=False)]


def moved(run: Run, operands: Sequence[Array]) -> list[Array]:
    """For an operation that only moves elements and pads with zeros. `run` returns a list of results."""
    pool = _pool([np.zeros(1), *operands])
    places = run(*_shaped_like(np.arange(1.0, pool.size), operands))
    return [np.asarray(pool[np.asarray(each).astype(int)], object) for each in places]


def _sum_of_terms(run: Run, size: int, term: Callable[[int, Array], Any], budget: Budget) -> Array:
    """Runs each unit vector of that size. `term(index, values)` makes balls of its non-zero results."""
    shape = np.shape(run(np.zeros(size)))
    total = as_balls(np.zeros(shape)).ravel()
    budget.spend(size * (_RUN_WORK + _ELEMENT_WORK * total.size))
    for index in range(size):
        values = np.ravel(run(np.eye(1, size, index)[0]))
        budget.spend((places := np.flatnonzero(values)).size)
        total[places] += term(index, values[places])
    return total.reshape(shape)


def linear(run: Run, operands: Sequence[Array], budget: Budget) -> Array:
    """For sums of elements times simple fractions, as in average pooling."""
    pool = as_balls(_pool(operands))

    def term(index: int, coefficients: Array) -> Array:
        distinct, which = np.unique(coefficients, return_inverse=True)
        return np.array([as_fraction(each) * pool[index] for each in distinct.tolist()], object)[which]

    return _sum_of_terms(lambda row: run(*_shaped_like(row, operands)), pool.size, term, budget)


def bilinear(run: Run, x: Array, y: Array, budget: Budget) -> Array:
    """For sums of products in which a result uses each element once at most, as in any convolution."""
    if x.size < y.size:
        return bilinear(lambda a, b: run(b, a), y, x, budget)
    xs, ys, numbers = as_balls(x).ravel(), as_balls(y).ravel(), np.arange(1.0, x.size + 1).reshape(x.shape)

    def term(index: int, serials: Array) -> Array:
        return xs[np.rint(serials).astype(int) - 1] * ys[index]

    return _sum_of_terms(lambda row: run(numbers, row.reshape(y.shape)), y.size, term, budget)
