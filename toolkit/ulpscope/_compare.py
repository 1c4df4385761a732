"""How two results differ, and whether that is within a tolerance."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ._arrays import paired, to_pair
from ._difference import exceeds, gap, relative_gap
from ._errors import UlpscopeError, UlpscopeWarning, non_negative, whole_number
from ._formats import Array, as_dtype, coarsest, is_integer, widen
from ._ieee import ieee
from ._result import Message, Result, count
from ._ulp import UNBOUNDED, nonfinite_mismatch, steps


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """The result of `compare`. The maxima cover the finite pairs, so a NaN hides nothing."""

    ok: bool
    total: int
    mismatched: int
    nonfinite_mismatches: int
    max_abs: float
    max_rel: float
    max_ulp: int
    # The smallest value that passes the finite pairs when used as both rtol and atol.
    needed: float
    worst: str | None
    rtol: float | None
    atol: float | None
    ulp_limit: int | None
    problems: tuple[str, ...]
    notes: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.ok

    def _message(self) -> Message:
        limit = f"rtol={self.rtol!r}, atol={self.atol!r}"
        if self.ulp_limit is not None:
            limit = f"max_ulp={self.ulp_limit}"
        if self.ok:
            answer = f"close: {count(self.total, 'element')} within {limit}"
        elif self.problems:
            answer = f"not close: {'; '.join(self.problems)}"
        else:
            answer = f"not close: {self.mismatched:,} of {count(self.total, 'element')} outside {limit}"
        rows = []
        if self.problems and self.mismatched:
            rows.append(("elsewhere", f"{self.mismatched:,} of {self.total:,} outside {limit}"))
        if self.nonfinite_mismatches:
            rows.append(("NaN or infinity", f"{self.nonfinite_mismatches:,} unmatched"))
        if self.worst:
            size = f"{self.max_abs:,}" if isinstance(self.max_abs, int) else f"{self.max_abs:.3g}"
            ulps = "unbounded" if self.max_ulp == UNBOUNDED else f"{self.max_ulp:,}"
            if self.max_abs:
                rows.append(("largest gap", f"{size} absolute, {self.max_rel:.3g} relative, {ulps} ULP"))
            rows.append(("worst", self.worst))
        advice = "" if self.ok or self.problems else "diagnose() says which side is wrong."
        return Message(answer, rows, [f"note: {note}" for note in self.notes], advice)


def _finite_parts(x: Array) -> Array:
    return x if is_integer(x.dtype) else np.nan_to_num(widen(x), posinf=0, neginf=0).astype(x.dtype)


@dataclass
class _Tally:
    """Running figures over the outputs of one comparison."""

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
    worst: tuple[float, str] | None = None
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    alarms: list[str] = field(default_factory=list)
    # For the pytest plugin, which must not convert the user's values a second time.
    latest: tuple[Array, Array] | None = None

    def note(self, path: str, text: str, alarm: bool = False) -> None:
        self.notes.append(f"{path}: {text}" if path else text)
        if alarm:
            self.alarms.append(self.notes[-1])

    def outside(self, a: Array, e: Array) -> Array:
        if self.ulp_limit is None:
            return exceeds(a, e, gap(a, e), self.rtol, self.atol)
        return steps(a, e) > np.uint64(min(self.ulp_limit, int(UNBOUNDED) - 1))

    def add(self, path: str, actual: Any, expected: Any, dtype: np.dtype | None) -> None:
        self.latest = None
        a, e = self.latest = to_pair(actual, expected, dtype)
        where = f" at {path}" if path else ""
        if a.shape != e.shape:
            self.problems.append(f"the shapes differ{where}, {a.shape} against {e.shape} (never broadcast)")
            return
        if a.dtype != e.dtype:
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

        def describe(i: int) -> str:
            place = [int(n) for n in np.unravel_index(index[i], shape)] or ""
            # Short forms of different dtypes would look alike, as 0.1 against 0.1.
            in_full = a.dtype != e.dtype or a.itemsize < 4
            x, y = (side[i].item() if in_full else str(side[i]) for side in (a, e))
            return f"{x} against {y}" + (f" at {path}{place}" if path or place else "")

        wide_a, wide_e = widen(a), widen(e)
        nan = np.isnan(wide_a) & np.isnan(wide_e)
        unmatched = nonfinite_mismatch(wide_a, wide_e) | (nan & (not self.equal_nan))
        if (matched := int((nan & ~unmatched).sum())) > 0:
            self.note(path, f"{matched:,} of {a.size:,} are NaN on both sides", alarm=matched == a.size)
        self.nonfinite += int(unmatched.sum())
        self.mismatched += int(unmatched.sum())
        if unmatched.any() and self.worst is None:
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


def _limits(tolerance: Any, rtol: Any, atol: Any, max_ulp: Any) -> tuple[float, float, int | None]:
    if sum((tolerance is not None, rtol is not None or atol is not None, max_ulp is not None)) > 1:
        raise UlpscopeError("Give one kind of limit: rtol and atol, max_ulp, or a Tolerance.")
    if tolerance is not None:
        if not (hasattr(tolerance, "rtol") and hasattr(tolerance, "atol")):
            raise UlpscopeError(
                "The third argument is a Tolerance from calibrate(); name numbers, as in rtol=."
            )
        rtol, atol = tolerance.rtol, tolerance.atol
    return (
        0.0 if rtol is None else non_negative("rtol", rtol),
        0.0 if atol is None else non_negative("atol", atol),
        None if max_ulp is None else whole_number("max_ulp", max_ulp),
    )


def _compare(actual: Any, expected: Any, limits: tuple[Any, ...], dtype: Any, equal_nan: bool) -> Comparison:
    with ieee():
        tally = _Tally(*_limits(*limits), equal_nan)
        bits = None if dtype is None else as_dtype(dtype)
        for item in paired(actual, expected):
            if isinstance(item, str):
                tally.problems.append(item)
            else:
                tally.add(*item, bits)
    ok = not tally.problems and not tally.mismatched
    if tally.mismatched > tally.nonfinite and all(limit is None for limit in limits):
        tally.note("", "no tolerance was given, so any difference counts")
    if ok and not tally.total and not tally.notes:
        tally.note("", "there was nothing to compare")
    for alarm in tally.alarms:
        warnings.warn(alarm, UlpscopeWarning, stacklevel=3)
    by_ulp = tally.ulp_limit is not None
    return Comparison(
        ok=ok,
        total=tally.total,
        mismatched=tally.mismatched,
        nonfinite_mismatches=tally.nonfinite,
        max_abs=tally.max_abs,
        max_rel=tally.max_rel,
        max_ulp=tally.max_ulp,
        needed=tally.needed,
        worst=tally.worst[1] if tally.worst else None,
        rtol=None if by_ulp else tally.rtol,
        atol=None if by_ulp else tally.atol,
        ulp_limit=tally.ulp_limit,
        problems=tuple(tally.problems),
        notes=tuple(tally.notes),
    )


def compare(
    actual: Any,
    expected: Any,
    tolerance: Any = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    max_ulp: int | None = None,
    dtype: Any = None,
    equal_nan: bool = True,
) -> Comparison:
    """Compare two arrays, tensors, lists or scalars, or nested tuples and dicts of them.

    An element passes if |actual - expected| <= atol + rtol * |expected|, decided exactly, or if it
    is at most `max_ulp` steps away. With no limit given, the values must be equal. `dtype` says
    how to read raw bits, such as Paddle's uint16 for bfloat16.
    """
    return _compare(actual, expected, (tolerance, rtol, atol, max_ulp), dtype, equal_nan)


def assert_close(
    actual: Any,
    expected: Any,
    tolerance: Any = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    max_ulp: int | None = None,
    dtype: Any = None,
    equal_nan: bool = True,
) -> None:
    """Like `compare`, but raises AssertionError with the comparison as its message."""
    __tracebackhide__ = True
    comparison = _compare(actual, expected, (tolerance, rtol, atol, max_ulp), dtype, equal_nan)
    if not comparison.ok:
        raise AssertionError(str(comparison))
