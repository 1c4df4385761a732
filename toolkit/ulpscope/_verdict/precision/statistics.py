"""Statistics of a residual: its size by row and column, its slope, and what its size follows."""

import math
from collections.abc import Sequence

import numpy as np

from ulpscope._arrays.formats import Array

# Chance goes as far as this many standard deviations.
SIGMAS = 4.0
# One row's own errors may be this many times what is typical for its size.
_ROW_ROOM = 1.25
# So many rows tell the size of a column.
_FEWEST_LINES = 5


def finite(x: Array) -> Array:
    return x if np.isfinite(x).all() else np.nan_to_num(x, posinf=0, neginf=0)


def norm(x: Array) -> float:
    return float(np.linalg.norm(finite(x)))


def as_table(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1] if x.ndim else 1)


def smoothed(squares: Array) -> Array:
    """The root of a smooth estimate of `squares`: its row's mean, times its column's, over the whole's."""
    table = as_table(finite(squares))
    product = table.mean(1, keepdims=True) * (table.mean(0) / (table.mean() or 1))
    return np.sqrt(product).reshape(squares.shape)


def typical_size(x: Array) -> Array:
    """By row and column. With few of either, one that is small by chance would outweigh all others."""
    size = smoothed(np.square(x)) + np.finfo(np.float32).tiny
    return np.maximum(size, np.median(size)) if min(as_table(x).shape) < _FEWEST_LINES else size


def beside_slope(residual: Array, result: Array, least: float = -math.inf, most: float = math.inf) -> Array:
    """The part of `residual` that no common factor on `result` explains, from 1 + `least` to 1 + `most`."""
    result = finite(result)
    return residual - result * np.clip(
        np.vdot(residual, result) / (np.vdot(result, result) or 1), least, most
    )


def over_chance(scores: Array) -> Array:
    """Each row's root mean square, over what the largest of so many would be by chance."""
    count, length = scores.shape
    chance = (SIGMAS + math.sqrt(2 * math.log(count))) / math.sqrt(2 * length)
    return np.sqrt(scores.mean(1)) / ((1 + chance) * (_ROW_ROOM if count > 1 else 1))


def repeats(x: Array) -> Array:
    """How many nonzero magnitudes equal another: in their row, and in the whole."""
    tables = (np.sort(np.abs(each)) for each in (as_table(finite(x)), finite(x).reshape(1, -1)))
    return np.array([np.count_nonzero((np.diff(each) == 0) & (each[:, 1:] > 0)) for each in tables])


def explains(residual: Array, cause: Array, rivals: Sequence[Array]) -> bool:
    """Whether most of the squared residual follows that of `cause`, beside a constant and the `rivals`."""
    table = np.column_stack([np.square(x).ravel() for x in (cause, *rivals, np.ones_like(cause), residual)])
    if not np.isfinite(table).all() or len(table) <= table.shape[1] or not (means := table.mean(0)).all():
        return False
    table /= means
    weighted = table / (table[:, :1] + 1 / 4)
    given, wanted = weighted[:, :-1], weighted[:, -1]
    slopes = (inverse := np.linalg.pinv(given)) @ wanted
    # Squares have long tails, so each element brings its own variance.
    chance = norm(inverse[0] * (wanted - given @ slopes))
    return bool(slopes[0] > max(SIGMAS * chance, 1 / 2))
