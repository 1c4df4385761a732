"""Why a faulty side is wrong, found by rerunning it on changed inputs."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ulpscope._arrays.blocks import blockwise, pieces
from ulpscope._arrays.convert import working_dtype
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import (
    FLOATS,
    Array,
    coarsest,
    format_of,
    is_integer,
    keep_bits,
    round_to,
    widen,
)
from ulpscope._common.errors import NoReference, UlpscopeError
from ulpscope._interpreters.traits import Trait
from ulpscope._references.agreement import Divergence, has_no_rounding, split_of
from ulpscope._references.inferred import Inferred, Promoted
from ulpscope._references.noise import signed_error
from ulpscope._references.thresholds import SHAKE_RANGE, STABLE_ERROR
from ulpscope._references.truth import Truth

from . import thresholds
from .fault import Fault
from .grade import measure
from .terms import Cause


@dataclass(frozen=True)
class _Rerun:
    """One run's inputs, and its results at the elements that were first found faulty."""

    arrays: tuple[Array, ...]
    where: Array
    value: Array
    exact: Array
    error: Array

    @classmethod
    def of(cls, value: Array | None, truth: Truth, where: Array) -> "_Rerun | None":
        if value is None or value.size != np.prod(truth.shape):
            return None
        with ieee():
            value = value.reshape(truth.shape)
            if isinstance(truth, Promoted):
                got, exact = (widen(x[where]) for x in (value, truth.values()))
                parts = [got, exact, got - exact]
            else:
                reference = truth.rounded(truth.float_dtype)
                parts = [widen(x[where]) for x in (value, reference.value, signed_error(value, reference))]
            return cls(tuple(truth.inputs), where, *parts) if np.isfinite(parts).all() else None

    @property
    def worst(self) -> float:
        return float(np.abs(self.error).max())

    def change(self, other: "_Rerun") -> float:
        """How much the error differs in another run, as a share of this one's."""
        return float(np.abs(other.error - self.error).max()) / self.worst


def _thinned(where: Array) -> Array:
    """No more of these elements than an experiment needs."""
    if (step := np.count_nonzero(where) // thresholds.MOST_RERUN_ELEMENTS) < 2:
        return where
    some = np.zeros(where.shape, bool)
    some.flat[np.flatnonzero(where)[:: step | 1]] = True
    return some


def cause_of(fault: Fault) -> Cause:
    accuracy, truth, own = fault.accuracy, fault.truth, fault.against_itself
    empty = [x.size == 0 for x in fault.inputs.arrays]
    if all(empty) or (any(empty) and not truth.is_inferred):
        return Cause.EMPTY_INPUT
    if accuracy._cause:
        return accuracy._cause
    if fault.is_explained:
        return Cause.DIFFERENT_FORMULA
    if _is_about_types(fault):
        return Cause.TYPE_SEMANTICS
    if not accuracy._format:
        if not own:
            return Cause.UNDECIDED
        return (
            Cause.TYPE_SEMANTICS if all(is_integer(x.dtype) for x in truth.inputs) else Cause.PRECISION_LOSS
        )
    if _is_about_range(fault):
        return Cause.RANGE
    if own and isinstance(truth, Promoted):
        return Cause.PRECISION_LOSS
    # Against its own replay, a float64 run that agrees shows that the replay has not misread it.
    if (not own or fault.own.promoted) and (cause := _by_own_formula(fault)):
        return cause
    size = min(accuracy.scale_ulp * fault.form.eps, accuracy.max_rel)
    if fault.side.reruns and (base := _Rerun.of(fault.value, truth, _thinned(fault.where))) and base.worst:
        if truth.normwise_axes is None:
            size = min(base.worst / (float(np.abs(base.exact).max()) or base.worst), 1.0)
        cause = _by_experiment(fault, base, size)
        jumps = isinstance(truth, Inferred) and Trait.JUMPS in truth.formula.observed.traits
        if cause is Cause.PRECISION_LOSS and jumps and not own:
            return Cause.UNDECIDED  # where the formula rounds, a wrong one's errors look like noise too
        # A kernel that approximates an operation too coarsely has lost digits, not changed its meaning.
        lost = cause is Cause.UNDECIDED or size < thresholds.OWN_FORMULA_LOSS or not base.value.any()
        return Cause.PRECISION_LOSS if own and lost else cause
    # Without a rerun, only an error confined to the low digits can be put down to precision.
    small = np.clip(thresholds.STORED_ROUNDINGS * fault.form.eps, *thresholds.STORED_LOSS_RANGE)
    return _lost_if(
        own or size < (thresholds.STORED_FLOAT64_LOSS if fault.form is FLOATS["float64"] else small)
    )


def _by_own_formula(fault: Fault) -> Cause | None:
    """In high precision, lost digits come back and another formula stays. None if that cannot be seen."""
    own = fault.own
    if fault.side.source or fault.is_sample or not own.formula.is_transparent:
        return None
    if not (formula := own.promoted or own.certified) or not formula.known[fault.where].all():
        return None
    with ieee():
        exact = fault.truth.values()[where := _thinned(fault.where)]
        now, before = (np.abs(widen(x[where]) - exact) for x in (formula.values(), fault.value))
        if np.nanmax(now, initial=0) <= np.nanmax(before, initial=0) / thresholds.WIDE_SHRINK:
            return None if np.isnan(now).any() else Cause.PRECISION_LOSS
    if has_no_rounding(formula):
        return Cause.DIFFERENT_FORMULA
    split = split_of(formula, fault.truth, fault.form.dtype)
    return Cause.DIFFERENT_FORMULA if split and split.kind is not Divergence.NOISE else None


def _lost_if(is_small: bool) -> Cause:
    return Cause.PRECISION_LOSS if is_small else Cause.UNDECIDED


def _by_experiment(fault: Fault, base: _Rerun, size: float) -> Cause:
    """Rounding errors depend on the precision and on the inputs' low bits; a formula's error does not.

    `size` is the error relative to the result.
    """
    rng, gain = np.random.default_rng(0), max(fault.accuracy.amplification, 1.0)

    def rerun(change: Callable[[Array], Array]) -> _Rerun | None:
        with ieee():
            arrays = tuple(map(change, base.arrays))
        try:
            return _Rerun.of(fault.rerun(arrays).value, fault.truth.at(arrays), base.where)
        except NoReference:
            return None

    def shaken(amount: float, low: float) -> _Rerun | None:
        def shake(x: Array) -> Array:
            if is_integer(x.dtype):
                return x
            return round_to(widen(x) * (1 + amount * rng.uniform(low, 1, x.shape)), x.dtype)

        return rerun(lambda x: blockwise(shake, x))

    if any(x.dtype not in (np.float64, np.complex128) for x in base.arrays):
        if fault.takes_other_layouts and (wide := rerun(widen)):
            if wide.worst < base.worst / thresholds.WIDE_SHRINK:
                return Cause.PRECISION_LOSS
            base = wide
    elif size < thresholds.FLOAT64_LOSS:
        return Cause.PRECISION_LOSS
    if is_integer(dtype := working_dtype(base.arrays)):
        return Cause.UNDECIDED
    if (
        format_of(dtype).precision <= thresholds.NARROW_BITS
        and fault.form.precision <= thresholds.NARROW_BITS
    ):
        again = shaken(
            -2 * max(thresholds.NARROW_SHAKE, format_of(dtype).eps), 0
        )  # inwards, so none overflows
        return _by_pattern(base, again, size) if again else Cause.UNDECIDED
    # Given narrower inputs, a kernel may well compute in float32 whatever it gets.
    narrow = coarsest(*(x.dtype for x in fault.inputs.arrays))
    eps = max(format_of(dtype).eps, min(format_of(narrow or dtype).eps, FLOATS["float32"].eps))

    # bfloat16, float16 and TF32 all hold these inputs exactly.
    coarse = rerun(lambda x: keep_bits(x, FLOATS["bfloat16"].precision))
    if coarse and coarse.worst < base.worst / thresholds.COARSE_SHRINK and size < thresholds.NARROWING:
        return Cause.PRECISION_LOSS
    step = thresholds.SHAKE_ROUNDINGS * eps
    if near := shaken(step, 0) if step * gain < thresholds.MOST_SHAKE_EFFECT else None:
        # A result that ignores so small a change has been rounded inside.
        moved = np.abs(near.exact - base.exact) > thresholds.NOTICED_ROUNDINGS * eps * np.abs(base.exact)
        if (near.value == base.value)[moved].sum() > moved.sum() / 2:
            return _lost_if(size < thresholds.NARROWING * gain and bool(base.value.any()))
        if not moved.any() and base.exact.any():
            return Cause.UNDECIDED
        if (change := base.change(near)) > thresholds.UNSTABLE_ERROR:
            return _lost_if(change > thresholds.ROUNDING_ERROR)
    amount = min(size, SHAKE_RANGE[1]) / gain
    if amount < eps or (again := shaken(amount, -1)) is None:
        return _lost_if(size < thresholds.UNTESTED_LOSS)
    if base.change(again) < STABLE_ERROR:
        return Cause.DIFFERENT_FORMULA
    return _lost_if(near is None and size < thresholds.NARROWING)


def _by_pattern(base: _Rerun, again: _Rerun, size: float) -> Cause:
    """No change of 16-bit inputs is small. Only a formula's errors keep their pattern under it."""
    first, second = (np.linalg.norm(each.error) for each in (base, again))
    likeness = np.vdot(base.error, again.error).real / (first * second or 1)
    if likeness > thresholds.SAME_PATTERN and second > first / 2:
        return Cause.DIFFERENT_FORMULA
    is_noise = likeness < thresholds.OTHER_PATTERN and again.error.size >= thresholds.LEAST_PATTERN
    return _lost_if(bool(is_noise and second > first / thresholds.NOISE_SHRINK and size < 1))


def _is_about_types(fault: Fault) -> bool:
    """Whether the result is right for the inputs cast to one other dtype, or wider integers put it right."""
    given, result = fault.truth.inputs, fault.value.dtype
    dtypes = dict.fromkeys(x.dtype for x in given)
    whole = all(map(is_integer, dtypes))
    if any(dtype.kind == "c" for dtype in dtypes) or not (whole or len(dtypes) > 1 or is_integer(result)):
        return False
    others = ("f8", "f4", "f2", "i4") if is_integer(result) else (result,)
    for dtype in dict.fromkeys([*dtypes, *map(np.dtype, others)]):
        with ieee():
            cast = [x.astype(dtype) for x in given]
            pairs = zip(cast, given, strict=True)
            same = all(np.array_equal(x.astype(y.dtype), y) and np.array_equal(x, y) for x, y in pairs)
        # Cutting floats to integers changes so much that a match would be chance.
        if (whole or not is_integer(dtype)) and not same and fault.is_right_for(cast):
            return True
    wider = [x.astype(np.int64) if is_integer(x.dtype) and x.itemsize < 8 else x for x in given]
    if not fault.takes_other_layouts or all(x is y for x, y in zip(wider, given, strict=True)):
        return False
    again = fault.rerun(wider)
    widened = again.value is not None and again.value.dtype != result and not is_integer(result)
    return not widened and measure("", again, fault.truth).grade == "sound"


def _is_sound_when_smaller(fault: Fault, peak: float) -> bool:
    """A square that overflows in a divisor gives zeros. They go away if only the large inputs shrink."""
    with ieee():
        arrays = [
            round_to(widen(x) * 2.0 ** -math.frexp(peak)[1], x.dtype)
            if not is_integer(x.dtype) and np.abs(widen(x)).max(initial=0) ** 2 > fault.form.largest
            else x
            for x in fault.truth.inputs
        ]
    try:
        return measure("", fault.rerun(arrays), fault.truth.at(arrays)).grade == "sound"
    except UlpscopeError:
        return False


def _is_about_range(fault: Fault) -> bool:
    """For a finite but wrong result: whether a step on the way overflows or underflows."""
    truth, where = fault.truth, fault.where
    some = _thinned(where)
    with ieee():
        exact, got = truth.values()[some], widen(fault.value[some])
        lost = np.median(np.abs(got - exact) / np.abs(exact)) > thresholds.RANGE_LOSS
        sizes = (np.abs(widen(part)) for x in truth.inputs for (part,) in pieces(x))
        peak = max(float(x.max(initial=0, where=np.isfinite(x))) for x in sizes)
    if lost and (fault.against_itself or _by_own_formula(fault) is Cause.PRECISION_LOSS):
        formula = fault.own.formula
        if any(map(formula.leaves, {fault.form, *(FLOATS[name] for name in formula.observed.formats)})):
            return True
    if fault.accuracy._finding:
        return False  # reruns are graded by their largest error, and that did not show this fault either
    if fault.side.reruns and peak * peak > fault.form.largest and np.mean(got == 0) > 0.5:
        return _is_sound_when_smaller(fault, peak)
    # A power of two changes no rounding. If it only scales the exact result, it only moves the range.
    shift = -math.frexp(peak)[1]
    if not fault.side.reruns or abs(shift) < min(-fault.form.emin / 8, thresholds.LEAST_RESCALING):
        return False
    with contextlib.suppress(UlpscopeError):
        with ieee():
            half = 2.0 ** (shift // 2)
            arrays = [
                x if is_integer(x.dtype) else round_to(widen(x) * half * 2.0 ** (shift - shift // 2), x.dtype)
                for x in truth.inputs
            ]
        scaled = truth.at(arrays)
        if np.median(np.abs(scaled.values()[some])) < 2.0**fault.form.emin:
            return False  # among subnormals, any small error is hidden
        with ieee():
            powers = (np.log2(np.abs(scaled.values()[some])) - np.log2(np.abs(exact))) / shift * 2
            slack = np.abs(powers - np.rint(np.median(powers))).max() * abs(shift)
        return (
            bool(slack < thresholds.SCALING_SLACK)
            and measure("", fault.rerun(arrays), scaled).grade == "sound"
        )
    return False
