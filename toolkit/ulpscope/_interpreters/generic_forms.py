"""Exact forms for whole classes of operations, read from runs of the operation itself on small whole numbers.

Float64 holds such results exactly, so they show which elements make up each result. `run` takes and returns
float64 arrays. A TypeError means that the operation is not of the class.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array

from .exact_arithmetic import Budget, as_balls, each, ranked

Run = Callable[..., Any]
# Fractions with denominators up to this lie 1e-10 apart, so another number is hardly ever this close to one.
_LARGEST_DENOMINATOR, _COEFFICIENT_ERROR = 10**5, 1e-14
_LINEAR_RTOL = 1e-9  # Far above the rounding of a sum, and far below what a maximum or a product changes.
# In ball operations: one run, and each element of its result.
_RUN_WORK, _ELEMENT_WORK = 100, 0.01


def as_fraction(number: float, error: float) -> Fraction | None:
    """The simple fraction, such as 1/9, that lies within `error` of `number`."""
    fraction = Fraction(number).limit_denominator(_LARGEST_DENOMINATOR)
    return fraction if abs(fraction - number) <= error else None


def _pool(operands: Sequence[Array]) -> Array:
    return np.concatenate([as_balls(x, keep_nan=True).ravel() for x in operands])


def _shaped_like(row: Array, operands: Sequence[Array]) -> list[Array]:
    parts = np.split(row, np.cumsum([np.size(x) for x in operands]))
    return [part.reshape(np.shape(x)) for part, x in zip(parts, operands, strict=False)]


def moved(run: Run, operands: Sequence[Array]) -> list[Array]:
    """For an operation that only moves elements and pads with zeros. `run` returns a list of results."""
    pool = _pool([np.zeros(1), *operands])
    places = run(*_shaped_like(np.arange(1.0, pool.size), operands))
    return [np.asarray(pool[np.asarray(x).astype(int)], object) for x in places]


def selected(run: Run, operands: Sequence[Array]) -> list[Array]:
    """For an operation that only compares elements, as a median does. It is run on their ranks."""
    pool = _pool(operands)
    places = np.flatnonzero([not isinstance(x, float) for x in pool])  # a NaN has no rank
    order = places[ranked(pool[places], 0)]
    is_new = np.append(
        True, ~each(lambda a, b: a is b or a == b, pool[order[1:]], pool[order[:-1]]).astype(bool)
    )
    ranks = np.full(pool.size, np.nan)
    ranks[order] = np.cumsum(is_new)[: order.size]
    values = dict(zip(ranks[order].tolist(), pool[order], strict=True))
    # Any other result, such as the infinity of an empty maximum, stands for itself.
    results = run(*_shaped_like(ranks, operands))
    return [each(lambda rank: values.get(rank, rank), x) if x.dtype.kind == "f" else x for x in results]


def _columns(run: Run, size: int, budget: Budget) -> Iterator[tuple[int, Array, Array]]:
    """Of a linear map's matrix: each column's index, and the places and values of its non-zero entries."""
    trial = np.random.default_rng(0).uniform(1, 2, size)
    rest = np.array(run(trial)).ravel()
    limit = _LINEAR_RTOL * np.abs(rest).max(initial=1)
    budget.spend(size * (_RUN_WORK + _ELEMENT_WORK * rest.size))
    for index in range(size):
        column = np.ravel(run(np.eye(1, size, index)[0]))
        if not np.isfinite(column).all():
            break
        budget.spend((places := np.flatnonzero(column)).size)
        rest -= trial[index] * column
        yield index, places, column[places]
    if not (np.abs(rest) <= limit).all():
        raise TypeError("it is not linear")


def linear(
    run: Run, operands: Sequence[Array], budget: Budget, as_product: bool = False, batch: tuple[int, ...] = ()
) -> Array:
    """For sums of elements times simple fractions, as in average pooling. Or those elements' product.

    A single operand may have leading axes of the shape `batch`, which `run` does not get.
    """
    pool = as_balls(_pool(operands)).reshape(math.prod(batch), -1).T
    zeros = [np.zeros(np.shape(x)[len(batch) :]) for x in operands]
    shape = np.shape(run(*zeros))
    rows: list[list[tuple[Fraction, Array]]] = [[] for _ in range(math.prod(shape))]
    fraction_of = functools.cache(lambda number: as_fraction(number, _COEFFICIENT_ERROR))
    if not all(x.is_finite() for x in pool.flat):
        raise TypeError("zero times an infinity may be among its terms")
    for index, places, entries in _columns(lambda x: run(*_shaped_like(x, zeros)), len(pool), budget):
        budget.spend(places.size * pool.shape[1])
        for place, entry in zip(places.tolist(), entries.tolist(), strict=True):
            if (fraction := fraction_of(entry)) is None:
                raise TypeError("a coefficient is no simple fraction")
            rows[place].append((fraction, pool[index]))
    results = np.zeros((len(rows), pool.shape[1]), object)
    for place, row in enumerate(rows):
        # One division at the end keeps a result exact if it can be, as at a tie between two floats.
        common = math.lcm(*(factor.denominator for factor, _ in row))
        terms = (x * (factor.numerator * common // factor.denominator) for factor, x in row)
        results[place] = math.prod(x for _, x in row) if as_product else sum(terms) / common
    return as_balls(results.T).reshape(batch + shape)


def bilinear(run: Run, x: Array, y: Array, budget: Budget) -> Array:
    """For sums of products in which a result uses each element once at most, as in any convolution."""
    if x.size < y.size:
        return bilinear(lambda a, b: run(b, a), y, x, budget)
    xs, ys, numbers = as_balls(x).ravel(), as_balls(y).ravel(), np.arange(1.0, x.size + 1).reshape(x.shape)
    shape = np.shape(run(numbers, np.zeros(y.shape)))
    total = as_balls(np.zeros(shape)).ravel()
    for index, places, serials in _columns(lambda row: run(numbers, row.reshape(y.shape)), y.size, budget):
        total[places] += xs[np.rint(serials).astype(int) - 1] * ys[index]
    return total.reshape(shape)
