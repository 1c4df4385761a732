"""How much of its tolerance each assertion used, and which assertions deserve a look."""

import functools
import math
import numbers
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ulpscope._compare.difference import gap

from .calls import CheckerCall, NotMeasurable

# A test that uses this share of its limit may fail on another machine.
NEARLY = 0.5
# How far the limit must exceed every gap to be loose. 16-bit formats have too few digits for the former.
HEADROOM, NARROW_HEADROOM = 1000, 100
# Twice NumPy's default rtol, so that the default with a small atol beside it counts too.
CUSTOMARY = 2e-7
# Integers count as float64, since a table of cases often mixes 1 with 0.5.
_DOUBLE = 2.0**-52
# Formats with a larger epsilon than this have 16 bits or fewer.
_NARROW_EPS = 1e-4
# A gap that passed may exceed its limit by this much in our arithmetic, through rounding.
_SLACK = 1e-9
# How many elements are asked whether they fit a narrower format.
_SAMPLE = 256


class Assertion(NamedTuple):
    """`via` is the line in a helper that holds the assertion. An unmeasured call has no dtype.

    `end` is the "line:column" where the call of the checker ends, unless a hidden wrapper makes it.
    `function` is the "file::name" of the outermost function around that line.
    """

    site: str
    via: str
    checker: str
    end: str = ""
    function: str = ""
    dtype: str = ""
    rtol: float | None = None
    atol: float | None = None
    max_ulp: int | None = None

    @property
    def place(self) -> tuple[str, str, str, str, str]:
        return self.site, self.via, self.checker, self.end, self.function


@dataclass
class Margin:
    """One call, or the sum of several."""

    calls: int = 0
    failed: int = 0
    # The largest share of its limit that any element used.
    used: float = 0.0
    max_abs: float = 0.0
    max_expected: float = 0.0
    # The limit over the result's scale, in the call where that is least.
    width: float = math.inf
    eps: float = 0.0
    zeros_pass: bool = True
    default: bool = False
    # The test that used the most.
    test: str = ""
    # The epsilon of a narrower format that holds both sides, which may have been widened from it.
    narrow_eps: float = 0.0

    def add(self, other: "Margin") -> None:
        if other.used > self.used or not self.test:
            self.used, self.test = other.used, other.test
        self.calls += other.calls
        self.failed += other.failed
        self.max_abs = max(self.max_abs, other.max_abs)
        self.max_expected = max(self.max_expected, other.max_expected)
        self.width, self.eps = min(self.width, other.width), max(self.eps, other.eps)
        self.zeros_pass &= other.zeros_pass
        self.default |= other.default
        self.narrow_eps = max(self.narrow_eps, other.narrow_eps)

    @property
    def slack(self) -> float:
        """The limit over the larger of the gaps and one rounding."""
        return min(1 / self.used if self.used else math.inf, self.width / self.eps)


@functools.cache
def _format(dtype: np.dtype) -> tuple[float, str]:
    is_whole = dtype.kind == "b" or "int" in dtype.name
    return 0.0 if is_whole else float(ml_dtypes.finfo(dtype.type).eps), dtype.name


def _narrow_eps(call: CheckerCall) -> float:
    """A result that went through .float() or .item() still has the rounding errors of its own format."""
    samples = [side.flat[:: side.size // _SAMPLE + 1] for side in (call.actual, call.expected)]
    values = np.concatenate([sample.astype(np.complex128) for sample in samples]).view(np.float64)
    values = values[np.isfinite(values)]
    if values.any():
        for narrow in map(np.dtype, (ml_dtypes.bfloat16, np.float16, np.float32)):
            if (values.astype(narrow).astype(np.float64) == values).all():
                return _format(narrow)[0]
    return 0.0


def number(limit: Any) -> float | None:
    """A tolerance, if it is one finite number."""
    if isinstance(limit, np.ndarray) and limit.size == 1:
        limit = limit.item()
    return float(limit) if isinstance(limit, numbers.Real) and 0 <= float(limit) < math.inf else None


def measure(call: CheckerCall, passed: bool) -> tuple[str, Margin]:
    """The coarser side's dtype, and the call's margin."""
    eps, dtype = max(_format(call.actual.dtype), _format(call.expected.dtype), key=lambda each: each[0])
    if not passed:
        return dtype, Margin(calls=1, failed=1, eps=eps or _DOUBLE, zeros_pass=False)
    # An unsafe cast would warn about a complex tolerance, inside the user's test.
    terms = (np.asarray(x).astype(np.float64, casting="same_kind", copy=False) for x in call.terms())
    gaps, limits, zero_gaps = np.broadcast_arrays(*terms)
    # NaN and infinity passed by matching, so they use none of the limit, and a zero would not match them.
    finite = np.isfinite(gaps) & np.isfinite(zero_gaps)
    if call.max_ulp is not None:
        finite &= np.isfinite(call.expected)
    all_finite = bool(finite.all())
    gaps, limits, sizes = (x if all_finite else x[finite] for x in (gaps, limits, zero_gaps))
    near_zero = bool((sizes <= limits).all())
    zeros_pass = near_zero and all_finite
    used = float(np.where(gaps == 0, 0, gaps / limits).max(initial=0))
    if not 0 <= used <= 1 + _SLACK:
        raise NotMeasurable("passed by arithmetic that ulpscope could not repeat")
    if call.max_ulp is not None:
        a, e = call.actual[finite], call.expected[finite]
        gaps, sizes = gap(a, e), gap(np.zeros_like(e), e)
    peak, limit = float(sizes.max(initial=0)), float(limits.max(initial=0))
    if limit == 0 or (not eps and limit < 1):
        width = math.inf  # an exact comparison says nothing about the tolerance
    elif call.max_ulp is not None and eps:
        width = limit * eps
    else:
        # A result that is zero within the tolerance has no scale of its own.
        width = min(limit / (max(peak, 1.0) if near_zero else peak or 1.0), 1e300)
    largest = float(gaps.max(initial=0))
    margin = Margin(1, 0, used, largest, peak, width, eps or _DOUBLE, zeros_pass, call.default)
    margin.narrow_eps = _narrow_eps(call) if limit else 0.0
    return dtype, margin


def findings(margins: dict[Assertion, Margin]) -> dict[str, list[Assertion]]:
    """The assertions that deserve a look, by kind and worst first."""
    # A claim about every call cannot be made where some were not measured.
    blind = {key.place for key in margins if not key.dtype}
    # Each precision runs code of its own, which the calls in another do not test.
    whole: dict[tuple[Any, ...], Margin] = defaultdict(Margin)
    for key, margin in margins.items():
        whole[key.place, margin.eps].add(margin)
    nearly, zeros, loose = [], [], []
    for key, margin in sorted(margins.items(), key=lambda item: repr(item[0])):
        if margin.used >= NEARLY:
            nearly.append(key)
        if key.place in blind or margin.failed:
            continue
        headroom = HEADROOM if margin.eps < _NARROW_EPS else NARROW_HEADROOM
        if whole[key.place, margin.eps].zeros_pass and margin.max_expected:
            zeros.append(key)
        elif margin.used * headroom <= 1 and math.sqrt(margin.eps) <= margin.width < math.inf:
            loose.append(key)
    loose.sort(key=lambda key: -margins[key].slack)
    customary = {key for key in loose if margins[key].default or margins[key].width <= CUSTOMARY}
    return {
        "nearly_failing": sorted(nearly, key=lambda key: -margins[key].used),
        "satisfied_by_zeros": sorted(zeros, key=lambda key: -margins[key].max_expected),
        "too_loose": [key for key in loose if key not in customary],
        "loose_by_default": [key for key in loose if key in customary],
    }
