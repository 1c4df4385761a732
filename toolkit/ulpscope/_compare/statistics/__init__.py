"""Counts and measures the gaps between two arrays, block by block."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ulpscope._arrays.blocks import aligned, blocks, fetched, release
from ulpscope._arrays.convert import to_pair
from ulpscope._arrays.formats import Array, coarsest, is_integer, widen
from ulpscope._arrays.printed import farthest, nearest, printing_of
from ulpscope._compare.comparison import Comparison
from ulpscope._compare.thumbnail import Thumbnail, Tiles

from . import fused
from .figures import Figures, Limit, measure, plainly_within

# NumPy makes some twenty temporaries of a block, which at this size stay in the cache.
BLOCK = 2**15


def _undecided(a: Array, e: Array, near: tuple[Array, Array], printings: Any, limit: Limit) -> int:
    """How many elements could pass or fail, given their lost digits. `near` is the closest they can be."""
    finite = np.isfinite(widen(a)) & np.isfinite(widen(e))
    could = [limit.outside(x[finite], y[finite]) for x, y in farthest(a, e, *printings)]
    return int((np.any(could, 0) & ~limit.outside(near[0][finite], near[1][finite])).sum())


@dataclass
class Tally:
    """The figures of one output, or of all together."""

    limit: Limit
    # Whether to keep a sample for pictures. If not, a lone array that plainly passes is not measured.
    drawable: bool = False
    plainly_close: bool = False
    total: int = 0
    found: Figures = field(default_factory=Figures)
    scaled: float = 0.0
    printed: bool = False
    worst: str | None = None
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    alarms: list[str] = field(default_factory=list)
    sample: Thumbnail | None = None
    # For the pytest plugin, which must not convert the user's values a second time.
    latest: tuple[Array, Array] | None = None

    @property
    def mismatched(self) -> int:
        return self.found.outside + self.found.unmatched

    def result(self, **more: Any) -> Comparison:
        found, by_ulp = self.found, self.limit.ulps is not None
        return Comparison(
            ok=not self.problems and not self.mismatched,
            total=self.total,
            mismatched=self.mismatched,
            nonfinite_mismatches=found.unmatched,
            max_abs=found.max_abs,
            max_rel=found.max_rel,
            max_ulp=found.max_ulp,
            needed=found.needed * (1 + 2.0**-50),  # rounded up, so that it does pass
            worst=self.worst,
            rtol=None if by_ulp else self.limit.rtol,
            atol=None if by_ulp else self.limit.atol,
            ulp_limit=self.limit.ulps,
            problems=tuple(self.problems),
            notes=tuple(self.notes),
            undecided=found.undecided,
            printed=self.printed,
            _scaled=self.scaled,
            **more,
        )

    def note(self, path: str, text: str, alarm: bool = False) -> None:
        text = f"{path}: {text}" if path else text
        self.notes.append(text)
        if alarm:
            self.alarms.append(text)

    def add(self, path: str, actual: Any, expected: Any, dtype: np.dtype | None) -> None:
        a, e = self.latest = to_pair(actual, expected, dtype)
        where = f" at {path}" if path else ""
        if a.shape != e.shape:
            self.problems.append(f"the shapes differ{where}, {a.shape} against {e.shape} (never broadcast)")
            return
        for role, side, x in (("actual", actual, a), ("expected", expected, e)):
            uncertified = getattr(side, "certified", True) is False
            if uncertified and (unknown := int((np.isnan(widen(x)) & ~side._decided).sum())):
                cause = f"the exact value is unknown for {unknown:,} elements of {role}{where}"
                self.problems.append(f"{cause}, so this is undecided")
        printings = printing_of(actual), printing_of(expected)
        masks = [side.mask for side in (actual, expected) if _is_masked(side)]
        if a.dtype == e.dtype and not (path or self.drawable or masks or any(printings)):
            real = 0 < a.size <= BLOCK and a.ndim and a.dtype.kind != "c" and not is_integer(a.dtype)
            if real and plainly_within(a, e, self.limit):
                self.plainly_close = True
                return
        if a.dtype != e.dtype and all(each.typed for each in printings if each):
            common = coarsest(a.dtype, e.dtype)
            unit = f"; ULPs are {common} steps" if common else ""
            self.note(path, f"actual is {a.dtype} but expected is {e.dtype}{unit}")
        if a.size == 0:
            self.note(path, f"both sides are empty, with shape {a.shape}")
            return
        tiles = Tiles(a.shape, a.dtype, e.dtype) if self.drawable and not masks and Tiles.needed(a) else None
        if not (masks or any(printings)) and fused.repays(a, e):
            self.total, self.found = a.size, fused.measure_all(a, e, self.limit, tiles)
        else:
            self._add_blocks(path, aligned(a, e, *masks), printings, tiles)
        self._conclude(path, a, e, printings)
        if self.drawable and not masks:
            if tiles:
                self.sample = tiles.sample(a, e, self.found.worst, self.limit.equal_nan, printings)
            else:
                x, y = nearest(a.ravel(), e.ravel(), *printings) if any(printings) else (a.copy(), e.copy())
                self.sample = Thumbnail.whole(x.reshape(a.shape), y.reshape(a.shape), self.limit.equal_nan)

    def _add_blocks(self, path: str, arrays: list[Array], printings: Any, tiles: Tiles | None) -> None:
        """`arrays` are the two sides, and then the masks of those that have one."""
        masks_differ = False
        for start, index in blocks(arrays[0].shape, BLOCK):
            a, e, *masks = (fetched(x[index]) for x in arrays)
            if masks:
                masks_differ |= len(masks) == 1 or bool((masks[0] != masks[1]).any())
                kept = np.flatnonzero(~(masks[0] | masks[-1]))
                a, e = a[kept], e[kept]
            if a.size:
                pair = nearest(a, e, *printings) if any(printings) else (a, e)
                found, shares = measure(pair[0], pair[1], self.limit)
                if found.rank:
                    found.worst = start + (int(kept[found.worst]) if masks else found.worst)
                found.undecided = _undecided(a, e, pair, printings, self.limit) if any(printings) else 0
                self.found.absorb(found)
                self.total += a.size
                if tiles:
                    tiles.add(start, shares)
                    tiles.keep(start, a, e)
            for x in arrays[:2]:
                release(x[index])
        if hidden := (size := arrays[0].size) - self.total:
            self.note(path, f"{hidden:,} of {size:,} are masked and not compared", not self.total)
        if masks_differ:
            self.problems.append(f"the masks differ at {path}" if path else "the masks differ")

    def _conclude(self, path: str, a: Array, e: Array, printings: Any) -> None:
        found = self.found
        if any(printings):
            self.printed, roles = True, zip(("actual", "expected"), printings, strict=True)
            told = "; ".join(f"{role} {each}" for role, each in roles if each)
            self.note(path, f"{told}. Only the gap that this cannot explain is counted")
            if all(each and not each.typed for each in printings):
                self.note(path, "neither text names its dtype, so ULPs are float64 steps unless you give one")
        if found.nans:
            text = f"{found.nans:,} of {self.total:,} are NaN on both sides"
            self.note(path, text, alarm=found.nans == self.total)
        if found.rank:
            place = tuple(map(int, np.unravel_index(found.worst, a.shape)))
            # Short forms of different dtypes would look alike, as 0.1 against 0.1.
            in_full = (a.dtype != e.dtype or a.itemsize < 4) and not any(printings)
            x, y = (side[place].item() if in_full else str(side[place]) for side in (a, e))
            self.worst = f"{x} against {y}" + (f" at {path}{list(place) or ''}" if path or place else "")
        if found.max_abs:
            self.scaled = found.max_abs / found.size if found.size and found.max_abs < math.inf else math.inf
        if self.limit.rtol or self.limit.atol or self.limit.ulps:
            self._check_blind_spots(path, a.dtype, e.dtype)

    def _check_blind_spots(self, path: str, of_a: np.dtype, of_e: np.dtype) -> None:
        """Note the ways in which passing this tolerance proves less than it seems to."""
        found = self.found
        if found.peak is not None and not self.limit.outside(np.zeros(1, of_a), found.peak).any():
            text = f"this tolerance would also pass all zeros (the largest |expected| is {found.size:.3g})"
            self.note(path, text, alarm=True)
        if found.outside:
            return
        if is_integer(of_a) and is_integer(of_e) and found.max_abs:
            raw = of_a == of_e == np.uint16 and self.limit.ulps is None
            hint = "; if they are bfloat16 bits, pass dtype='bfloat16'" if raw else ""
            self.note(path, f"these integers differ, and pass only through the tolerance{hint}", alarm=raw)
        for name in sorted(found.lost_parts, reverse=True):
            self.note(path, f"some {name} parts share no digit, and pass only beside the other part")


def _is_masked(side: Any) -> bool:
    # Looking at np.ma imports it, which a plain array need not wait for.
    return isinstance(side, np.ndarray) and type(side) is not np.ndarray and np.ma.is_masked(side)


def merged(parts: Iterable[Tally], limit: Limit, problems: list[str]) -> Tally:
    whole = Tally(limit, problems=problems)
    for part in parts:
        for name in ("total", "problems", "notes", "alarms"):
            setattr(whole, name, getattr(whole, name) + getattr(part, name))
        whole.scaled, whole.printed = max(whole.scaled, part.scaled), whole.printed or part.printed
        if part.found.rank > whole.found.rank:
            whole.worst = part.worst
        whole.found.absorb(part.found)
    return whole
