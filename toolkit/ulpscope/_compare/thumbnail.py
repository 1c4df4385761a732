"""The small copy that a comparison keeps of its arrays, so that it can be drawn later."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array, widen
from ulpscope._arrays.printed import nearest

from .difference import gap
from .ulp import nonfinite_mismatch, steps

# A thumbnail has about this many rows and columns.
_SIDE = 96
# Keys leave this many places free, for the fused pass to number the elements of a chunk.
KEY_STEP = 2048


@dataclass(frozen=True, eq=False)
class Thumbnail:
    """Two arrays as matrices. In large ones, each entry is the worst element of a block."""

    actual: Array
    expected: Array
    # Each entry's flat index in the arrays, which have this shape.
    index: Array
    shape: tuple[int, ...]
    equal_nan: bool = True
    name: str = ""
    # A side has lost digits in print, and these are the nearest values that its digits allow.
    printed: bool = False

    @classmethod
    def whole(cls, a: Array, e: Array, equal_nan: bool) -> "Thumbnail":
        x, y = (side.reshape(-1, (1, *a.shape)[-1]) for side in (a, e))
        return cls(x, y, np.arange(a.size).reshape(x.shape), a.shape, equal_nan)

    @property
    def is_whole(self) -> bool:
        return self.index.size == math.prod(self.shape)

    def gaps(self) -> Array:
        """Flat, and 0 where a side is not finite."""
        a, e = self.actual.ravel(), self.expected.ravel()
        return np.where(np.isfinite(widen(a)) & np.isfinite(widen(e)), gap(a, e), 0)

    def shares(self, rtol: float, atol: float, max_ulp: int | None = None) -> Array:
        """Each gap over its limit, or in ULP if that is zero; flat. NaN marks an unmatched NaN or inf."""
        a, e = self.actual.ravel(), self.expected.ravel()
        x, y, gaps = widen(a), widen(e), self.gaps()
        if max_ulp is None and (rtol or atol):
            shares = gaps / (atol + rtol * np.abs(y))
        else:
            shares = steps(a, e) / np.float64(min(max_ulp or 1, 2**64))
        shares = np.where(gaps == 0, 0, np.nan_to_num(shares, nan=np.inf, posinf=np.inf))
        return np.where(nonfinite_mismatch(x, y) | (np.isnan(y) & (not self.equal_nan)), np.nan, shares)


class Tiles:
    """Finds the worst element in each tile of two large arrays, from one run of elements at a time."""

    def __init__(self, shape: tuple[int, ...], *dtypes: np.dtype) -> None:
        self.shape, columns = shape, shape[-1]
        rows = math.prod(shape) // columns
        height = math.ceil(rows / max(_SIDE, _SIDE**2 // columns))
        width = math.ceil(columns / max(_SIDE, _SIDE**2 // rows))
        self.grid = columns, height, width, math.ceil(columns / width)
        count = math.ceil(rows / height) * self.grid[3]
        # A key is the leading bits of an element's share of its limit, as a float32.
        self.keys, self.index = np.full(count, -1, np.int32), np.full(count, -1)
        self.values = [np.zeros(count, dtype) for dtype in dtypes]

    @staticmethod
    def needed(x: Array) -> bool:
        return x.size > _SIDE**2

    def blank(self) -> "Tiles":
        return Tiles(self.shape, *(x.dtype for x in self.values))

    def _tile(self, index: Any) -> Any:
        columns, height, width, across = self.grid
        return index // (columns * height) * across + index % columns // width

    @functools.cached_property
    def _corners(self) -> Array:
        columns, height, width, across = self.grid
        down, right = np.divmod(np.arange(self.keys.size), across)
        return down * height * columns + right * width

    def add(self, start: int, shares: Array) -> None:
        if not shares.any():
            begun = slice(*np.searchsorted(self._corners, [start, start + shares.size]))
            self.keys[begun], self.index[begun] = 0, self._corners[begun]
            return
        keys = np.where(shares < np.inf, np.minimum(shares, 1e38), np.inf).astype(np.float32).view(np.int32)
        # The low half orders equal keys, so that the first wins.
        packed = (keys & -KEY_STEP).astype(np.int64) << 32 | np.arange(keys.size)[::-1]
        top = np.full(self.keys.size, -1 << 32)
        np.maximum.at(top, self._tile(np.arange(start, start + keys.size)), packed)
        better = top >> 32 > self.keys
        self.keys[better] = top[better] >> 32
        self.index[better] = start + keys.size - 1 - (top[better] & 0xFFFFFFFF)

    def keep(self, start: int, *sides: Array) -> None:
        """Copy what was chosen from the latest run, while it is at hand."""
        fresh = np.flatnonzero(self.index >= start)
        for kept, side in zip(self.values, sides, strict=True):
            kept[fresh] = side[self.index[fresh] - start]

    def absorb(self, other: "Tiles") -> None:
        better = (other.keys > self.keys) | (other.keys == self.keys) & (other.index < self.index)
        ours, theirs = (self.keys, self.index, *self.values), (other.keys, other.index, *other.values)
        for target, source in zip(ours, theirs, strict=True):
            np.copyto(target, source, where=better)

    def sample(self, a: Array, e: Array, worst: int, equal_nan: bool, printings: Any) -> Thumbnail:
        """Keys are coarse, so the comparison's `worst` is put in its tile unless a NaN holds that."""
        if worst >= 0 and self.keys[tile := self._tile(worst)] < np.float32(np.inf).view(np.int32):
            place = np.unravel_index(worst, self.shape)
            self.index[tile], self.values[0][tile], self.values[1][tile] = worst, a[place], e[place]
        x, y = nearest(self.values[0], self.values[1], *printings) if any(printings) else self.values
        x, y, index = (each.reshape(-1, self.grid[3]) for each in (x, y, self.index))
        return Thumbnail(x, y, index, self.shape, equal_nan)
