"""Runs the numba kernel over blocks in threads, once there is enough work to repay loading numba."""

import functools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ulpscope._arrays.blocks import aligned, blocks, fetched, map_of, release
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, Format, coarsest, format_of, is_integer
from ulpscope._compare.thumbnail import Tiles

from .figures import Figures, Limit, measure

# Loading numba takes about as long as NumPy needs for this many elements, in one array or in several.
START_UP = 10_000_000
# NumPy is as fast for smaller arrays.
_LEAST = 1000
_MOST_THREADS = 8
# The bytes of a side that all threads together hold at a time, if they have to copy or page it in.
_HELD = 2**22
_NO_TILES = (0, 0, 0, 0), np.empty(0, np.int32), np.empty(0, np.int64)
_spent = 0


@functools.cache
def _kernel() -> Any:
    try:
        from . import kernel
    except ImportError:  # as when NumPy is newer than numba knows
        return None
    return None if kernel.numba.config.DISABLE_JIT else kernel


def repays(a: Array, e: Array) -> bool:
    global _spent
    if a.size < _LEAST or any(is_integer(x.dtype) or x.dtype.kind == "c" for x in (a, e)):
        return False
    if a.dtype != e.dtype and not format_of(coarsest(a.dtype, e.dtype) or a.dtype).signed:
        return False  # the kernel rounds as if there were negative numbers and a zero
    _spent += a.size
    return _spent >= START_UP and _kernel() is not None


@functools.cache
def _layout(form: Format) -> tuple[Any, ...]:
    """How the bits of a float64 turn into steps of `form`."""
    shift = 53 - form.precision
    below = (1022 + form.emin) << (form.precision - 1)
    largest = (int(np.float64(form.largest).view(np.int64)) >> shift) - below
    if not shift:
        return 0, 0, 0, 0, 0.0, 0.0, largest
    return shift, 2 ** (shift - 1) - 1, 1, below, 2.0**form.emin, 2.0**-form.least, largest


@functools.cache
def _screening(form: Format) -> tuple[tuple[float, ...], Array]:
    """The screen's own format with the ratio below which those of `form` are sparse in it, and the bits of
    the sign, of infinity, and of the most steps for which it holds a gap exactly."""
    info, whole = np.finfo(f"f{max(form.dtype.itemsize, 4)}"), f"u{form.dtype.itemsize}"
    sparse = min(4.0 ** -(form.precision + 1) / (8 * float(info.eps)), 0.25)
    sign, infinity = np.array([-0.0, np.inf], form.dtype).view(whole)
    exact = max(info.nmant - form.precision - 1, 1) << (form.precision - 1)
    return (*map(float, (info.eps, info.tiny, info.max)), sparse), np.array([sign, infinity, exact], whole)


class _Pass:
    """One thread's share. It takes its blocks in rising order, so the first of equal elements wins."""

    def __init__(self, a: Array, e: Array, limit: Limit, tiles: Tiles | None) -> None:
        self.a, self.e, self.limit, self.tiles = a, e, limit, tiles
        self.same = a.dtype == e.dtype and a.itemsize > 1
        bits = {"float16": np.int16, "bfloat16": np.uint16}.get(a.dtype.name, a.dtype)
        self.dtype = np.dtype(bits if self.same else np.float64)
        form = format_of(coarsest(a.dtype, e.dtype) or a.dtype)
        fine, codes = _screening(form if self.same else format_of(self.dtype))
        self.forms = _layout(form), fine, codes if self.same else codes[:0]
        self.space: Any = None
        self.counts, self.maxima, self.found = np.zeros(5, np.uint64), np.zeros(5), Figures()

    def _scanned(self, start: int, a: Array, e: Array) -> bool:
        """Run the kernel on a block. If it declines, undo its changes and return False."""
        x, y = (v.view(self.dtype) if self.same else v.astype(self.dtype, copy=False) for v in (a, e))
        # numba compiles anew for each kind of array, so all are made the same kind.
        x, y = (side.view() if side.flags.aligned else side.copy() for side in (x, y))
        x.flags.writeable = y.flags.writeable = False
        rtol, atol, ulps, equal_nan = self.limit
        limit = rtol, atol, self.limit.most_steps, ulps is not None, self.limit.by_steps, equal_nan
        figures = self.counts, self.maxima
        tiles = (self.tiles.grid, self.tiles.keys, self.tiles.index) if self.tiles else _NO_TILES
        before = [(part, part.copy()) for part in (*figures, *tiles[1:])]
        space = self.space = self.space or _kernel().workspace(self.dtype, *tiles[0][:2])
        whole = self.forms[2].dtype
        sides = x, y, x.view(whole), y.view(whole)
        if _kernel().scan(sides, start, limit, self.forms, figures, tiles, space):
            return True
        self.space = None
        for part, saved in before:
            part[:] = saved
        return False

    def _by_numpy(self, start: int, a: Array, e: Array) -> None:
        for first, index in blocks(a.shape, 2**14):
            found, shares = measure(a[index], e[index], self.limit)
            found.worst += start + first if found.rank else 0
            self.found.absorb(found)
            if self.tiles:
                self.tiles.add(start + first, shares)

    @ieee()
    def run(self, todo: Iterator[tuple[int, Any]]) -> None:
        for start, index in todo:
            a, e = fetched(self.a[index]), fetched(self.e[index])
            if not self._scanned(start, a, e):
                self._by_numpy(start, a, e)
            if self.tiles:
                self.tiles.keep(start, a, e)
            release(self.a[index])
            release(self.e[index])
        outside, unmatched, nans, steps, worst = self.counts.tolist()
        gap, relative, needed, size, rank = self.maxima.tolist()
        peak = np.array([size]).astype(self.e.dtype)
        found = Figures(outside, unmatched, nans, 0, gap, relative, steps, needed, size, peak, rank, worst)
        self.found.absorb(found)


def measure_all(a: Array, e: Array, limit: Limit, tiles: Tiles | None) -> Figures:
    """As `figures.measure`, for whole arrays of real floats."""
    a, e = aligned(a, e)
    threads = max(1, min(_kernel().numba.config.NUMBA_NUM_THREADS, _MOST_THREADS, a.size // 2**19))
    passes = [_Pass(a, e, limit, tiles.blank() if tiles and n else tiles) for n in range(threads)]
    direct = all(x.flags.c_contiguous and x.flags.aligned and not map_of(x) for x in (a, e))
    most = 2**23 if direct and passes[0].same else _HELD // threads // passes[0].dtype.itemsize
    # As many blocks for one thread as for another.
    most = -(-a.size // (threads * -(-a.size // (threads * most))))
    todo, lock = blocks(a.shape, most), threading.Lock()

    def take() -> Any:
        with lock:
            return next(todo, None)

    with ThreadPoolExecutor(threads) as pool:
        others = [pool.submit(each.run, iter(take, None)) for each in passes[1:]]
        try:
            passes[0].run(iter(take, None))
        finally:
            # After an interrupt, the others stop at their next block.
            todo = iter(())
        for other in others:
            other.result()
    found = passes[0].found
    for each in passes[1:]:
        found.absorb(each.found)
        if tiles and each.tiles:
            tiles.absorb(each.tiles)
    return found
