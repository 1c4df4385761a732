"""The fused pass, compiled by numba. Importing this package loads numba.

Each chunk fits the first cache. It is screened cheaply, what that flags is measured exactly as NumPy
would, and the worst element of each tile is noted for the picture.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

from ..figures import OUTSIDE
from .base import CHUNK, OPTIONS, OUT, RANK, SIZE, STEPS, WORST, f32, f64, i32, i64, u64, value_of
from .measuring import measure
from .pooling import pool_lanes, pool_tiles
from .screening import count_flags, count_outside, extent, prepare, screen

# Rows up to this long are pooled column by column, and longer ones tile by tile.
_NARROW = 4096


def _compiled(function: Callable[..., Any]) -> Any:
    # numba's cache watches only this file, and would keep stale code from the others after an upgrade.
    here = Path(__file__).parent
    shared = (
        here.parents[1] / name
        for name in ("_twofold.py", "_difference.py", "_sample.py", "_tally/figures.py")
    )
    sources = b"".join(path.read_bytes() for path in (*sorted(here.glob("*.py")), *shared) if path.exists())
    function.__qualname__ += "_" + hashlib.sha256(sources).hexdigest()[:12]
    try:
        return numba.njit(nogil=True, cache=True, **OPTIONS)(function)
    except RuntimeError:  # there is no folder to cache in
        return numba.njit(nogil=True, **OPTIONS)(function)


def workspace(dtype: np.dtype, columns: int, height: int) -> tuple[Any, ...]:
    """The memory that `scan` works in."""
    real, whole = f"f{max(dtype.itemsize, 4)}", f"u{dtype.itemsize}"
    flags, shares, extents = np.zeros(CHUNK, np.uint8), np.empty(CHUNK, real), np.empty(2, whole)
    coarse = shares if shares.dtype == f32 else np.empty(CHUNK, f32)
    period = columns * max(min(CHUNK // columns, height // 32), 1) if 0 < columns <= _NARROW else 0
    return (
        (np.empty(9, real), np.empty(CHUNK, whole), extents, extents.view(dtype), flags, flags.view(u64)),
        (np.empty(CHUNK + 1, i64), np.empty(CHUNK), np.empty(CHUNK), np.empty(CHUNK), np.empty(CHUNK, real)),
        (shares, coarse, coarse.view(i32), np.full(period, -1, i32)),
    )


@_compiled
def scan(sides: Any, start: int, limit: Any, forms: Any, figures: Any, tiles: Any, space: Any) -> bool:
    """Adds a block to `figures` and `tiles`. False, with both spoilt, if NumPy has to settle the block."""
    (a, e, a_bits, e_bits), (form, fine, codes) = sides, forms
    (counts, maxima), (grid, best, where) = figures, tiles
    marks, distances, extents, magnitudes, flags, words = space[0]
    (chosen, x, y, ranks, finer), (shares, coarse, keys, lanes) = space[1], space[2]
    by_steps = limit[3] or limit[0] == limit[1] == 0
    for offset in range(0, len(a), CHUNK):
        u, v = a[offset : offset + CHUNK], e[offset : offset + CHUNK]
        flagged = n = len(u)
        outside = 0
        if len(codes) and n == CHUNK:
            far, extents[0], extents[1] = extent(a_bits[offset:][:n], e_bits[offset:][:n], codes, distances)
            size, rough = f64(value_of(magnitudes[0])), f64(value_of(magnitudes[1]))
            counts[STEPS], maxima[SIZE] = max(counts[STEPS], u64(far)), max(maxima[SIZE], size)
            if prepare(limit, fine, maxima, size, rough, marks):
                screen(u, v, distances[: n * by_steps], marks, shares, flags)
                outside = count_outside(marks, shares, flags) if maxima[RANK] >= OUTSIDE else 0
                flagged = count_flags(words)
        whole = flagged > n // 4
        if whole:
            for i in range(n):
                x[i], y[i] = value_of(u[i]), value_of(v[i])
        else:
            counts[OUT] += u64(outside)
            n = word = 0
            while n < flagged:
                for i in range(8 * word, 8 * word + 8 if words[word] else 0):
                    chosen[n] = i
                    n += flags[i]
                word += 1
            for i in range(n):
                x[i], y[i] = value_of(u[chosen[i]]), value_of(v[chosen[i]])
        if n:
            worst = measure(x[:n], y[:n], limit, form, counts, maxima, (shares if whole else finer, ranks))
            if worst == -2:
                return False
            if worst >= 0:
                counts[WORST] = start + offset + (worst if whole else chosen[worst])
            for i in range(0 if whole else n):
                shares[chosen[i]] = finer[i]
        for i in range(len(u) if len(best) and shares.itemsize > 4 else 0):
            coarse[i] = shares[i]
        if len(lanes):
            pool_lanes(keys[: len(u)], start + offset, grid, best, where, lanes, offset + CHUNK >= len(a))
        elif len(best):
            pool_tiles(keys[: len(u)], start + offset, grid, best, where)
    return True
