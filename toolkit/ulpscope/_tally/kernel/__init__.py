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

from ..._formats import Array
from .base import CHUNK, OPTIONS, OUT, WORST, f32, i32, i64, u64, value_of
from .measuring import measure
from .pooling import pool_lanes, pool_tiles
from .screening import prepare, screen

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


def workspace(real: np.dtype, columns: int, height: int) -> tuple[Any, ...]:
    """The memory that `scan` works in, for a screen in the format `real`."""
    flags, shares = np.zeros(CHUNK, np.uint8), np.empty(CHUNK, f32)
    period = columns * max(min(CHUNK // columns, height // 32), 1) if 0 < columns <= _NARROW else 0
    return (
        (
            np.empty(11, real),
            np.empty(2, f"u{real.itemsize}"),
            flags,
            flags.view(u64),
            np.empty(CHUNK + 1, i64),
        ),
        (np.empty(CHUNK), np.empty(CHUNK), np.empty(CHUNK), shares, shares.view(i32), np.empty(CHUNK, f32)),
        np.full(period, -1, i32),
    )


@_compiled
def scan(
    a: Array, e: Array, start: int, limit: Any, forms: Any, figures: Any, tiles: Any, space: Any
) -> bool:
    """Adds a block to `figures` and `tiles`. False, with both spoilt, if NumPy has to settle the block."""
    (form, fine, screened), (counts, maxima), (grid, best, where) = forms, figures, tiles
    (marks, steps, flags, words, chosen), (x, y, ranks, shares, keys, finer), lanes = space
    by_steps = limit[3] or limit[0] == limit[1] == 0
    for offset in range(0, len(a), CHUNK):
        u, v = a[offset : offset + CHUNK], e[offset : offset + CHUNK]
        flagged = n = len(u)
        outside = 0
        if screened and n == CHUNK and prepare(limit, fine, counts, maxima, marks, steps):
            flagged, outside = screen(u, v, by_steps, marks, steps, shares, flags)
        whole = flagged > n // 4
        if whole:
            for i in range(n):
                x[i], y[i] = value_of(u[i]), value_of(v[i])
        else:
            counts[OUT] += u64(outside)
            n = 0
            for word in range(CHUNK // 8 if flagged else 0):
                for i in range(8 * word, 8 * word + 8 if words[word] else 0):
                    chosen[n] = i
                    n += flags[i]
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
        if len(lanes):
            pool_lanes(keys[: len(u)], start + offset, grid, best, where, lanes, offset + CHUNK >= len(a))
        elif len(best):
            pool_tiles(keys[: len(u)], start + offset, grid, best, where)
    return True
