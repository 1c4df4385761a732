"""Counts and measures the gaps between two arrays."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ._arrays import to_pair
from ._comparison import Comparison
from ._difference import exceeds, gap, relative_gap
from ._formats import Array, coarsest, is_integer, widen
from ._printed import farthest, nearest, printing_of
from ._ulp import UNBOUNDED, nonfinite_mismatch, steps


def _finite_parts(x: Array) -> Array:
    return x if is_integer(x.dtype) else np.nan_to_num(widen(x), posinf=0, neginf=0).astype(x.dtype)


@dataclass
class Tally:
    """The figures of one output, or of all together."""

    rtol: float
    atol: float
    ulp_limit: int | None
    equal_nan: bool
    total: int = 0
    mismatched: int = 0
    nonfinite: int = 0
    max_abs: float = 0.0
    max_rel: float = 0.0
    max_ulp: int = 0
    needed: float = 0.0
    scaled: float = 0.0
    undecided: int = 0
    printed: bool = False
    worst: tuple[float, str] | None = None
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    alarms: list[str] = field(default_factory=list)
    # For the pytest plugin, which must not convert the user's values a second time.
    latest: tuple[Array, Array] | None = None
    # The same without what printing changed, if they can be drawn.
    compared: tuple[Array, Array] | None = None

    def result(self, **more: Any) -> Comparison:
        by_ulp = self.ulp_limit is not None
        return Comparison(
            ok=not self.problems and not self.mismatched,
            total=self.total,
            mismatched=self.mismatched,
            nonfinite_mismatches=self.nonfinite,
            max_abs=self.max_abs,
            max_rel=self.max_rel,
            max_ulp=self.max_ulp,
            needed=self.needed,
            worst=self.worst[1] if self.worst else None,
            rtol=None if by_ulp else self.rtol,
            atol=None if by_ulp else self.atol,
            ulp_limit=self.ulp_limit,
            problems=tuple(self.problems),
            notes=tuple(self.notes),
            undecided=self.undecided,
            printed=self.printed,
            _scaled=self.scaled,
            **more,
        )

    def note(self, path: str, text: str, alarm: bool = False) -> None:
        self.notes.append(f"{path}: {text}" if path else text)
        if alarm:
            self.alarms.append(self.notes[-1])

    def outside(self, a: Array, e: Array) -> Array:
        if self.ulp_limit is None:
            return exceeds(a, e, gap(a, e), self.rtol, self.atol)
        return steps(a, e) > np.uint64(min(self.ulp_limit, int(UNBOUNDED) - 1))

    def add(self, path: str, actual: Any, expected: Any, dtype: np.dtype | None) -> None:
        a, e = self.latest = to_pair(actual, expected, dtype)
        where = f" at {path}" if path else ""
        if a.shape != e.shape:
            self.problems.append(f"the shapes differ{where}, {a.shape} against {e.shape} (never broadcast)")
            return
        for role, side, x in (("actual", actual, a), ("expected", expected, e)):
            if getattr(side, "certified", True) is False and (
                unknown := int((np.isnan(widen(x)) & ~side._decided).sum())
            ):
                self.problems.append(
                    f"the exact value is unknown for {unknown:,} elements of {role}{where}, so this is "
                    "undecided"
                )
        printings = printing_of(actual), printing_of(expected)
        if a.dtype != e.dtype and all(each.typed for each in printings if each):
            common = coarsest(a.dtype, e.dtype)
            unit = f"; ULPs are {common} steps" if common else ""
            self.note(path, f"actual is {a.dtype} but expected is {e.dtype}{unit}")
        if a.size == 0:
            self.note(path, f"both sides are empty, with shape {a.shape}")
        shape, a, e = a.shape, a.ravel(), e.ravel()
        index = np.arange(a.size)
        if np.ma.is_masked(actual) or np.ma.is_masked(expected):
            masks = [
                np.ma.getmaskarray(x) if np.ma.is_masked(x) else np.zeros(shape, bool)
                for x in (actual, expected)
            ]
            index = np.flatnonzero(~(masks[0] | masks[1]))
            self.note(
                path, f"{a.size - index.size:,} of {a.size:,} are masked and not compared", not index.size
            )
            if (masks[0] != masks[1]).any():
                self.problems.append(f"the masks differ{where}")
            a, e = a[index], e[index]
        self.total += a.size
        given = a, e

        def describe(i: int) -> str:
            place = [int(n) for n in np.unravel_index(index[i], shape)] or ""
            # Short forms of different dtypes would look alike, as 0.1 against 0.1.
            in_full = (a.dtype != e.dtype or a.itemsize < 4) and not any(printings)
            x, y = (side[i].item() if in_full else str(side[i]) for side in given)
            return f"{x} against {y}" + (f" at {path}{place}" if path or place else "")

        if any(printings):
            a, e = self.add_printed(path, a, e, printings)
        if 0 < a.size == math.prod(shape):
            self.compared = a.reshape(shape), e.reshape(shape)
        wide_a, wide_e = widen(a), widen(e)
        nan = np.isnan(wide_a) & np.isnan(wide_e)
        unmatched = nonfinite_mismatch(wide_a, wide_e) | (nan & (not self.equal_nan))
        if (matched := int((nan & ~unmatched).sum())) > 0:
            self.note(path, f"{matched:,} of {a.size:,} are NaN on both sides", alarm=matched == a.size)
        self.nonfinite += int(unmatched.sum())
        self.mismatched += int(unmatched.sum())
        if unmatched.any():
            self.worst = (1.0, describe(int(unmatched.argmax())))

        finite = np.isfinite(wide_a) & np.isfinite(wide_e)
        if "c" in (a.dtype.kind, e.dtype.kind) and not finite.all():
            # In inf+1j against inf+2j the finite parts still have to agree.
            finite = ~unmatched
            x, y = _finite_parts(a), _finite_parts(e)
        else:
            x, y = a, e
        if finite.any():
            kept = np.flatnonzero(finite)
            if worst := self.add_finite(path, x[kept], y[kept]):
                self.worst = (worst[0], describe(kept[worst[1]]))

    def add_printed(self, path: str, a: Array, e: Array, printings: tuple[Any, Any]) -> tuple[Array, Array]:
        """Count what the lost digits leave open. Returns the closest pair that the printed ones allow."""
        self.printed = True
        told = "; ".join(
            f"{role} {each}" for role, each in zip(("actual", "expected"), printings, strict=True) if each
        )
        self.note(path, f"{told}. Only the gap that this cannot explain is counted")
        if all(each and not each.typed for each in printings):
            self.note(path, "neither text names its dtype, so ULPs are float64 steps; dtype= names another")
        near = nearest(a, e, *printings)
        finite = np.isfinite(widen(a)) & np.isfinite(widen(e))
        could = [self.outside(x[finite], y[finite]) for x, y in farthest(a, e, *printings)]
        self.undecided = int((np.any(could, 0) & ~self.outside(near[0][finite], near[1][finite])).sum())
        return near

    def add_finite(self, path: str, a: Array, e: Array) -> tuple[float, int] | None:
        """Count finite pairs. Returns the rank and index of a new worst element, if there is one."""
        gaps, distances, outside = gap(a, e), steps(a, e), self.outside(a, e)
        largest: float = float(gaps.max())
        if is_integer(a.dtype) and is_integer(e.dtype):
            largest = int(distances.max())
            if largest == UNBOUNDED:
                largest = max(abs(int(a[i]) - int(e[i])) for i in np.flatnonzero(distances == UNBOUNDED))
        self.mismatched += int(outside.sum())
        self.max_abs = max(largest, self.max_abs)
        self.max_rel = max(self.max_rel, float(relative_gap(a, e, gaps).max()))
        self.max_ulp = max(self.max_ulp, int(distances.max()))
        self.needed = max(self.needed, float(relative_gap(a, e, gaps, floor=1.0).max()) * (1 + 2.0**-50))
        self.check_blind_spots(path, a, e, passed=not outside.any())
        if not largest:
            return None
        self.scaled = float(np.nan_to_num(gaps.max() / np.abs(widen(e)).max(), nan=np.inf, posinf=np.inf))
        # Finite failures rank above an unmatched NaN (1), which ranks above the nearest pass.
        limit = self.atol + self.rtol * np.abs(widen(e))
        need = widen(distances) if self.ulp_limit is not None or not limit.any() else gaps / limit
        need = np.log1p(np.nan_to_num(np.where(gaps == 0, 0, need), nan=np.inf)) / 1000
        rank = np.where(outside, 2 + need, need)
        i = int(rank.argmax())
        return (rank[i], i) if self.worst is None or rank[i] > self.worst[0] else None

    def check_blind_spots(self, path: str, a: Array, e: Array, passed: bool) -> None:
        """Note the ways in which passing this tolerance proves less than it seems to."""
        if self.rtol == self.atol == 0 and not self.ulp_limit:
            return
        size = np.abs(widen(e))
        peak = e[[size.argmax()]]
        if size.any() and not self.outside(np.zeros(1, a.dtype), peak).any():
            text = f"this tolerance would also pass all zeros (the largest |expected| is {size.max():.3g})"
            self.note(path, text, alarm=True)
        if not passed:
            return
        if is_integer(a.dtype) and is_integer(e.dtype) and gap(a, e).any():
            raw = a.dtype == e.dtype == np.uint16 and self.ulp_limit is None
            hint = "; if they are bfloat16 bits, pass dtype='bfloat16'" if raw else ""
            self.note(path, f"these integers differ, and pass only through the tolerance{hint}", alarm=raw)
        if e.dtype.kind == "c" and self.ulp_limit is None:
            for name, x, y in (("real", widen(a).real, e.real), ("imaginary", widen(a).imag, e.imag)):
                if (self.outside(x, y) & (gap(x, y) > np.abs(y) / 2)).any():
                    self.note(path, f"some {name} parts share no digit, and pass only beside the other part")


def merged(parts: Iterable[Tally], limit: tuple[Any, ...], problems: list[str]) -> Tally:
    whole = Tally(*limit)
    whole.problems = problems
    for part in parts:
        for name in ("total", "mismatched", "nonfinite", "undecided", "problems", "notes", "alarms"):
            setattr(whole, name, getattr(whole, name) + getattr(part, name))
        for name in ("max_abs", "max_rel", "max_ulp", "needed", "scaled", "printed"):
            setattr(whole, name, max(getattr(part, name), getattr(whole, name)))
        if part.worst and (whole.worst is None or part.worst[0] > whole.worst[0]):
            whole.worst = part.worst
    return whole
