"""The fused pass, compiled by numba. Importing this package loads numba.

Each chunk fits the L1 cache. It is screened cheaply, what that flags is measured exactly as NumPy
would, and the worst element of each tile is noted for the picture. The inner loops compute with booleans
in place of branches, so that they vectorise.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

from ulpscope._compare.statistics.figures import OUTSIDE

from .base import CHUNK, OPTIONS, OUT, RANK, SIZE, STEPS, WORST, f32, f64, i32, i64, u64, value_of
from .measuring import measure
from .pooling import pool_lanes, pool_tiles
from .screening import count_flags, count_outside, prepare, screen

# Rows up to this long are pooled column by column, and longer ones tile by tile.
_NARROW = 4096


def _compiled(function: Callable[..., Any]) -> Any:
    # numba's cache watches only this file, and would keep stale code from the others after an upgrade.
    here = Path(__file__).parent
    shared = ("statistics/figures.py", "difference.py", "thumbnail.py", "../_arrays/double_double.py")
    paths = [*sorted(here.glob("*.py")), *(here.parents[1] / name for name in shared)]
    sources = b"".join(path.read_bytes() for path in paths if path.exists())
    function.__qualname__ += "_" + hashlib.sha256(sources).hexdigest()[:12]
    try:
        return numba.njit(nogil=True, cache=True, **OPTIONS)(function)
    except RuntimeError:  # there is no folder to cache in
        return numba.njit(nogil=True, **OPTIONS)(function)


def _aligned(count: int, dtype: Any) -> Any:
    """An empty array that starts at a cache line. A vector that straddles two costs twice as much."""
    size = count * np.dtype(dtype).itemsize
    room = np.empty(size + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][:size].view(dtype)


def workspace(dtype: np.dtype, columns: int, height: int) -> tuple[Any, ...]:
    """The memory that `scan` works in."""
    real, whole = f"f{max(dtype.itemsize, 4)}", f"u{dtype.itemsize}"
    flags, shares, extents = _aligned(CHUNK, np.uint8), _aligned(CHUNK, real), np.empty(2, whole)
    coarse = shares if shares.dtype == f32 else _aligned(CHUNK, f32)
    period = columns * max(min(CHUNK // columns, height // 32), 1) if 0 < columns <= _NARROW else 0
    lanes = _aligned(period, i32)
    lanes[:] = -1
    screening = np.empty(9, real), extents, extents.view(dtype), flags, flags.view(u64)
    measuring = _aligned(CHUNK + 1, i64), *(_aligned(CHUNK, kind) for kind in (f64, f64, f64, real))
    return screening, measuring, (shares, coarse, coarse.view(i32), lanes)


@_compiled
def scan(sides: Any, start: int, limit: Any, forms: Any, figures: Any, tiles: Any, space: Any) -> bool:
    """Adds a block to `figures` and `tiles`. False, leaving both invalid, if NumPy must do the block."""
    (a, e, a_bits, e_bits), (form, fine, codes) = sides, forms
    (counts, maxima), (grid, best, where) = figures, tiles
    marks, extents, magnitudes, flags, words = space[0]
    (chosen, x, y, ranks, finer), (shares, coarse, keys, lanes) = space[1], space[2]
    _, _, _, _, by_steps, _ = limit
    rough = 0.0
    # A short first chunk brings the others to a cache line.
    lead = -i64(a.ctypes.data) % 64 // a.itemsize
    for end in range(lead if lead else CHUNK, len(a) + CHUNK, CHUNK):
        offset = max(end - CHUNK, 0)
        u, v = a[offset:end], e[offset:end]
        flagged = n = len(u)
        outside = 0
        while len(codes) and n == CHUNK and prepare(limit, fine, maxima, rough, marks):
            chunk = u, v, a_bits[offset:end], e_bits[offset:end]
            far, extents[0], extents[1] = screen(chunk, by_steps, codes, marks, shares, flags)
            size, bound = f64(value_of(magnitudes[0])), f64(value_of(magnitudes[1]))
            counts[STEPS] = max(counts[STEPS], u64(far))
            if size <= maxima[SIZE] and bound <= rough:
                outside = count_outside(marks, shares, flags) if maxima[RANK] >= OUTSIDE else 0
                flagged = count_flags(words)
                break
            # The thresholds assumed smaller values, and are set again.
            maxima[SIZE], rough = max(maxima[SIZE], size), max(rough, bound)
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
            pool_lanes(keys[: len(u)], start + offset, grid, best, where, lanes, end >= len(a))
        elif len(best):
            pool_tiles(keys[: len(u)], start + offset, grid, best, where)
    return True
