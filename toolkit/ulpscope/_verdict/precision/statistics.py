"""Statistics of a residual: its size by row and column, its slope, and what its size follows."""

import math
from collections.abc import Sequence

import numpy as np

from ulpscope._arrays.formats import Array

# Chance goes as far as this many standard deviations.
SIGMAS = 4.0
# One row's own errors may be this many times what is typical for its size.
_ROW_ROOM = 1.25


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


def beside_slope(residual: Array, result: Array) -> Array:
    """The part of `residual` that no common factor on `result` explains."""
    result = finite(result)
    return residual - result * (np.vdot(residual, result) / (np.vdot(result, result) or 1))


def over_chance(scores: Array) -> Array:
    """Each row's root mean square, over what the largest of so many would be by chance."""
    count, length = scores.shape
    chance = (SIGMAS + math.sqrt(2 * math.log(count))) / math.sqrt(2 * length)
    return np.sqrt(scores.mean(1)) / ((1 + chance) * (_ROW_ROOM if count > 1 else 1))


def explains(residual: Array, cause: Array, rival: Array) -> bool:
    """Whether most of the squared residual follows that of `cause`, beside a constant and that of `rival`."""
    columns: Sequence[Array] = [np.square(x).ravel() for x in (cause, rival, np.ones_like(cause), residual)]
    if not np.isfinite(table := np.column_stack(columns)).all() or len(table) <= table.shape[1]:
        return False
    weighted = table / (table[:, :1] + table[:, 0].mean() / 4 + np.finfo(float).tiny)
    given, wanted = weighted[:, :-1], weighted[:, -1]
    slopes = np.linalg.lstsq(given, wanted, rcond=None)[0]
    chance = np.std(wanted - given @ slopes) * math.sqrt(np.linalg.pinv(given.T @ given)[0, 0])
    return bool(slopes[0] > SIGMAS * chance and slopes[0] * table[:, 0].mean() > table[:, -1].mean() / 2)
