"""The little that a comparison keeps of its arrays, so that it can be drawn later."""

import math
from dataclasses import dataclass

import numpy as np

from ._difference import gap
from ._formats import Array, widen
from ._ulp import nonfinite_mismatch, steps

_SIDE = 96


@dataclass(frozen=True, eq=False)
class Sample:
    """Two arrays as matrices. In large ones, each entry is the worst element of a block."""

    actual: Array
    expected: Array
    # Each entry's flat index in the arrays, which have this shape.
    index: Array
    shape: tuple[int, ...]
    equal_nan: bool = True
    name: str = ""

    @classmethod
    def whole(cls, a: Array, e: Array, equal_nan: bool, name: str = "") -> "Sample":
        x, y = (side.reshape(-1, (1, *a.shape)[-1]) for side in (a, e))
        return cls(x, y, np.arange(a.size).reshape(x.shape), a.shape, equal_nan, name)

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

    def thinned(self, rtol: float, atol: float, max_ulp: int | None) -> "Sample":
        """A copy of bounded size."""
        rows, columns = self.index.shape
        chosen = self.index
        if self.index.size > _SIDE**2:
            shares = np.nan_to_num(self.shares(rtol, atol, max_ulp), nan=np.inf).reshape(rows, columns)
            height = math.ceil(rows / max(_SIDE, _SIDE**2 // columns))
            width = math.ceil(columns / max(_SIDE, _SIDE**2 // rows))
            padded = np.pad(shares, ((0, -rows % height), (0, -columns % width)), constant_values=-1)
            blocks = padded.reshape(-1, height, padded.shape[1] // width, width).swapaxes(1, 2)
            down, across = np.divmod(blocks.reshape(*blocks.shape[:2], -1).argmax(-1), width)
            top, left = np.indices(down.shape)
            chosen = (top * height + down) * columns + left * width + across
        a, e = (side.take(chosen) for side in (self.actual, self.expected))
        return Sample(a, e, chosen, self.shape, self.equal_nan, self.name)
