"""The lengths, values and layouts at which kernels break, for `check`, `search` and `sweep`.

Each function needs only NumPy, so that an exported test can hold its source.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

# 1, primes, and each side of the usual widths of vectors, warps and tiles.
LENGTHS = (1, 2, 3, 7, 8, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 96, 127, 128, 129, 256, 257, 1024, 1025)


def tiny(x: Any, rng: Any) -> Any:
    """Small enough for an eps to matter."""
    return x / 512


def small(x: Any, rng: Any) -> Any:
    return x / 16


def large(x: Any, rng: Any) -> Any:
    """Large enough for an exponential to overflow."""
    return x * 32


def positive(x: Any, rng: Any) -> Any:
    """Nothing cancels, so a sum grows."""
    return np.abs(x)


def negative(x: Any, rng: Any) -> Any:
    """Below any zeros that pad a tile or start a maximum."""
    return -np.abs(x) - 4 * x.std()


def offset(x: Any, rng: Any) -> Any:
    return x + 3 * x.std()


def far(x: Any, rng: Any) -> Any:
    """With a mean that dwarfs the spread."""
    return x + 100 * x.std()


def deep(x: Any, rng: Any) -> Any:
    """So far below 0 that an exponential underflows, unless the true maximum is subtracted."""
    return x - 128 * x.std()


def constant(x: Any, rng: Any) -> Any:
    return np.full_like(x, x.flat[0])


def tied(x: Any, rng: Any) -> Any:
    """Only three different values."""
    return rng.choice(x.ravel()[:3], x.shape)


def sparse(x: Any, rng: Any) -> Any:
    return np.where(rng.random(x.shape) < 0.1, x, 0)


def spike(x: Any, rng: Any) -> Any:
    """The last column and the last row are far larger, so that a running maximum changes late."""
    y = x.copy()
    if x.ndim > 1:
        y[..., -1, :] *= 8
    y[..., -1] = 8 * np.abs(x).max()
    return y


def infinite(x: Any, rng: Any) -> Any:
    return np.where(rng.random(x.shape) < 0.05, np.copysign(np.inf, x), x)


def nan(x: Any, rng: Any) -> Any:
    return np.where(rng.random(x.shape) < 0.05, np.nan, x)


# Each takes ordinary values in float64 and a random generator, and gives others in the same shape.
FINITE = (tiny, small, large, positive, negative, offset, far, deep, constant, tied, sparse, spike)
VALUES: dict[str, Callable[[Any, Any], Any]] = {each.__name__: each for each in (*FINITE, infinite, nan)}


def sliced(x: Any) -> Any:
    """Rows that are the start of longer ones."""
    return np.concatenate([x, np.flip(x)], -1)[..., : x.shape[-1]]


def strided(x: Any) -> Any:
    """Every second element."""
    return np.stack([x, np.flip(x)], -1)[..., 0]


def transposed(x: Any) -> Any:
    return x.swapaxes(-1, -2).copy().swapaxes(-1, -2)


def permuted(x: Any) -> Any:
    """Rows stay contiguous, as when heads and positions are swapped."""
    return x.swapaxes(-2, -3).copy().swapaxes(-2, -3)


def shifted(x: Any) -> Any:
    """Contiguous, but one element into its storage, and so not aligned for vector loads."""
    memory = np.resize(np.flip(x), x.size + 64)
    memory[1 : x.size + 1] = x.ravel()
    return memory[1 : x.size + 1].reshape(x.shape)


def broadcast(x: Any) -> Any:
    """The first entry repeated, with a stride of 0."""
    return np.broadcast_to(x.copy()[:1], x.shape)


# Each gives a view whose storage is at least as large as a contiguous copy. Only `broadcast` changes values.
LAYOUTS: dict[str, Callable[[Any], Any]] = {
    each.__name__: each for each in (sliced, strided, transposed, permuted, shifted, broadcast)
}
# The number of axes that a layout needs, where that is more than one.
LEAST_AXES = {"sliced": 2, "transposed": 2, "permuted": 3}
