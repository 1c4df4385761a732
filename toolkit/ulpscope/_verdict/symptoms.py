"""Finer causes of a fault. Each is named only if an experiment or an exact match shows it."""

import contextlib
import itertools
import math
from collections.abc import Iterator

import numpy as np

from ulpscope._arrays.blocks import LARGE, blockwise
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Array, format_of, is_integer, keep_bits, round_to, widen
from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import percent
from ulpscope._interpreters.traits import Trait, traits_of
from ulpscope._references.inferred import Inferred
from ulpscope._references.sample import Part, part_of, repeating_axes
from ulpscope._references.truth import Truth
from ulpscope._sides.draws import main_input
from ulpscope._sides.side import Inputs, Side

from . import thresholds
from .fault import Fault
from .terms import Cause, Symptom

# By name, the bits that such inputs keep, and the advice.
_SHORT_INPUTS = {
    "bfloat16-like inputs": (8, "Remove the cast of the inputs, or switch off the mode that makes it."),
    "TF32-like inputs": (
        11,
        "Switch TF32 off (in torch, {switch} = False), or test at 11 bits.",
    ),
}
# By name, the part of a step that is added to a magnitude before it is cut. None rounds ties to even.
_ROUNDINGS = {"rounded": None, "truncated": 0.0, "rounded half away": 0.5}


def symptom_of(fault: Fault, cause: Cause) -> Symptom | None:
    """For a faulty side whose coarse `cause` is known, or undecided."""
    accuracy = fault.accuracy
    if (
        accuracy._symptom
        or accuracy._decisive is None
        or not accuracy._format
        or not all(x.size for x in fault.inputs.arrays)
    ):
        return accuracy._symptom
    if accuracy._wide is not None:
        scale = constant_scale(accuracy._wide, fault.truth.values())
        return scale or (None if fault.is_sample else tail(fault.where))
    if found := _flushed(fault) or _faulty_tail(fault, cause):
        return found
    if not fault.is_shared and not fault.is_explained and (found := _accumulator(fault, cause)):
        return found
    if cause in (Cause.PRECISION_LOSS, Cause.UNDECIDED) and (found := _short_inputs(fault)):
        return found
    if cause in (Cause.DIFFERENT_FORMULA, Cause.UNDECIDED):
        return constant_scale(fault.value, fault.truth.values())
    return None


def _flushed(fault: Fault) -> Symptom | None:
    def without_subnormals(x: Array) -> Array:
        if is_integer(x.dtype):
            return x
        least = 2.0 ** format_of(x.dtype).emin
        return blockwise(lambda part: np.where(np.abs(widen(part)) < least, np.zeros_like(part), part), x)

    def subnormal(x: Array) -> Array:
        return blockwise(lambda part: (part != 0) & (np.abs(widen(part)) < 2.0**fault.form.emin), x)

    with ieee():
        is_flushed = (fault.value == 0) & subnormal(fault.truth.values())
        keeps_some = subnormal(fault.value).any()
        arrays = list(map(without_subnormals, fault.truth.inputs))
    # A result that merely underflows on the way is zero beside others that are subnormal.
    if is_flushed[fault.where].all() and not keeps_some:
        evidence = "every faulty result is 0 where the exact one is subnormal"
    elif fault.is_right_for(arrays):
        evidence = "its result is right for these inputs with their subnormals set to 0"
    else:
        return None
    step = "Switch flush-to-zero off, or allow an atol of the smallest normal number."
    return Symptom("flushed subnormals", evidence, step, Cause.RANGE)


def _cut(x: Array, bits: int, added: float | None) -> Array:
    if added is None or is_integer(x.dtype) or x.dtype.kind == "c":
        return keep_bits(x, bits)
    fraction, exponent = np.frexp(widen(x))
    steps = np.trunc(np.ldexp(fraction, bits) + np.copysign(added, fraction))
    return np.asarray(np.ldexp(steps, exponent - bits)).astype(x.dtype)


def _tf32_switch(fault: Fault) -> str:
    truth = fault.truth
    names = truth.formula.observed.names if isinstance(truth, Inferred) else {truth.name}
    switches = {"backends.cudnn.allow_tf32" for name in names if "conv" in name.removeprefix("convert")}
    if not switches or any(Trait.PLAIN_MATMUL in traits_of("torch", name) for name in names):
        switches.add("backends.cuda.matmul.allow_tf32")
    return " = ".join(sorted(switches))


def _short_inputs(fault: Fault) -> Symptom | None:
    value, given = fault.value, fault.inputs.arrays
    if fault.form.precision <= thresholds.NARROW_BITS or not widen(value).any():
        return None
    with ieee():
        # A result that is short itself is the same for many inputs.
        is_short = np.array_equal(keep_bits(value, FLOATS["float16"].precision), value)
    for name, (bits, template) in _SHORT_INPUTS.items():
        step = template.format(switch=_tf32_switch(fault))
        for rounding, added in _ROUNDINGS.items():
            with ieee():
                arrays = [_cut(x, bits, added) for x in given]
            inputs = f"these inputs {rounding} to {bits} bits"
            if fault.is_right_for(arrays):
                return Symptom(name, f"its result is right for {inputs}", step, Cause.PRECISION_LOSS)
            differs = any(x.tobytes() != y.tobytes() for x, y in zip(arrays, given, strict=True))
            if fault.side.reruns and differs and not is_short:
                again = fault.rerun(arrays).value
                if again is not None and again.tobytes() == value.tobytes():
                    return Symptom(
                        name, f"its result is the very same for {inputs}", step, Cause.PRECISION_LOSS
                    )
    return None


def _accumulator(fault: Fault, cause: Cause) -> Symptom | None:
    """With fewer terms of the same kind the error has to shrink, as no other lost digit would."""
    truth, given = fault.truth, fault.inputs.arrays
    # A sum that has stalled is as steady as a wrong formula, so only float64 tells them apart at once.
    may_stall = not fault.takes_other_layouts and fault.form.precision <= thresholds.NARROW_BITS
    if cause not in (Cause.PRECISION_LOSS, Cause.UNDECIDED) and not (
        may_stall and cause is Cause.DIFFERENT_FORMULA
    ):
        return None
    if not fault.side.reruns or fault.where.mean() < thresholds.ACCUMULATOR_SHARE or truth.is_elementwise:
        return None
    lengths = {n for x in given for n in x.shape if n >= thresholds.LEAST_ACCUMULATED}
    full = _relative_error(fault.value, truth) if lengths else 0.0
    for length in sorted(lengths, reverse=True)[:3]:
        if cause is Cause.PRECISION_LOSS:
            parts = [slice(None, None, length // thresholds.FEW_TERMS)]
        else:
            # Every term has to be in some part, or a part could shrink just by leaving out a mishandled one.
            parts = [slice(first, None, thresholds.INTERLEAVED) for first in range(thresholds.INTERLEAVED)]
        with contextlib.suppress(UlpscopeError):
            rows = _part_for_reruns(fault, length)
            shorter = (_error_with_terms(fault, length, part, rows) for part in parts)
            found = list(
                itertools.takewhile(lambda short: short < full / thresholds.ACCUMULATOR_SHRINK, shorter)
            )
            if len(found) == len(parts) and (not truth.is_inferred or truth.terms):
                if cause is Cause.DIFFERENT_FORMULA and _scales_along(fault):
                    return None
                evidence = (
                    f"its relative error grows with the number of terms, from {found[0]:.2g} for "
                    f"{len(range(length)[parts[0]])} to {full:.2g} for {length:,}"
                )
                return accumulator_symptom(evidence)
    return None


def accumulator_symptom(evidence: str) -> Symptom:
    step = "Accumulate in a wider format, or in blocks or pairs, and round once at the end."
    return Symptom("narrow accumulator", evidence, step, Cause.PRECISION_LOSS)


def _scales_along(fault: Fault) -> bool:
    """Whether the wrong result follows a scaled input as the right one does.

    A sum stalls at a power of two, so it would not.
    """
    arrays, main = list(fault.inputs.arrays), main_input(fault.inputs)
    with ieee():
        arrays[main] = round_to(widen(arrays[main]) * thresholds.OFF_BINADE, arrays[main].dtype)
    if (value := fault.rerun(arrays).value) is None or value.size != fault.value.size:
        return False
    with ieee():
        exact = [_some(truth.values()) for truth in (fault.truth, fault.truth.at(arrays))]
        norms = [np.linalg.norm(x) for x in exact]
        before, after = (_some(x) / norm for x, norm in zip((fault.value, value), norms, strict=True))
        size = min(_relative_error(fault.value, fault.truth), own := float(np.linalg.norm(before)))
        # The scaled input is rounded anew, and so is the result.
        noise = np.linalg.norm(exact[1] / norms[1] - exact[0] / norms[0]) + fault.form.eps * own
        limit = min(thresholds.SCALED_ALONG * size, thresholds.SCALED_ROUNDINGS * noise)
        return bool(np.linalg.norm(after - before) < limit)


def _part_for_reruns(fault: Fault, length: int) -> Part | None:
    """Of a large black box's result, a part that is enough to grade a rerun, with all `length` terms."""
    truth = fault.truth
    if fault.takes_other_layouts or fault.value.size <= LARGE or not isinstance(truth, Inferred):
        return None
    axes = {axis: x for axis, x in repeating_axes(truth.formula).items() if truth.shape[axis] != length}
    return part_of([x.shape for x in truth.inputs], truth.shape, axes, thresholds.MOST_RERUN_ELEMENTS)


def _error_with_terms(fault: Fault, length: int, part: slice, rows: Part | None) -> float:
    """With only a part of each axis of that length. A black box keeps its shapes, and gets zeros instead."""
    arrays = []
    for x in fault.inputs.arrays:
        index = tuple(part if n == length else slice(None) for n in x.shape)
        if fault.takes_other_layouts:
            arrays.append(x[index])
        elif is_integer(x.dtype):
            arrays.append(x)
        else:
            arrays.append(np.zeros_like(x))
            arrays[-1][index] = x[index]
    value = fault.rerun(arrays).value
    if rows and value is not None and value.size == fault.value.size:
        value, arrays = rows.result(value.reshape(fault.value.shape)), rows.inputs(arrays)
    return _relative_error(value, fault.truth.at(arrays))


def _relative_error(value: Array | None, truth: Truth) -> float:
    """In the 2-norm. It is NaN where there is none to be had."""
    if value is None or value.size != math.prod(truth.shape):
        return math.nan
    got, exact = (_some(x) for x in (value, truth.values()))
    with ieee():
        scale = np.abs(exact).max(initial=0)
        return float(np.linalg.norm((got - exact) / scale) / np.linalg.norm(exact / scale))


def _some(x: Array) -> Array:
    """As many of the elements as a statistic needs, flat and widened."""
    return widen(x.ravel()[:: x.size // thresholds.MOST_RERUN_ELEMENTS | 1])


def constant_scale(
    got: Array, want: Array, names: tuple[str, str] = ("its", "the reference's")
) -> Symptom | None:
    got, want = _some(got), _some(want)
    with ieee():
        usable = np.isfinite(got) & np.isfinite(want)
        got, want = (
            x[usable] / (np.abs(want[usable]).max(initial=0) or 1) for x in (widen(got), widen(want))
        )
        if np.unique(want).size < thresholds.LEAST_SCALED_VALUES:
            return None
        factor = np.vdot(want, got) / np.vdot(want, want)
        remaining = np.linalg.norm(got - factor * want)
        if not (factor and remaining < np.linalg.norm(got - want) / thresholds.SCALE_SHRINK):
            return None
    digits = min(max(3 - math.floor(math.log10(abs(factor - 1) or 1)), 4), 16)
    step = "Look for a wrong factor: N against N - 1, a missing scale, or a mistyped constant."
    return Symptom("constant scale", f"{names[0]} results are {factor:.{digits}g} times {names[1]}", step)


def _along(where: Array, axis: int) -> Array:
    """Which indices of `axis` hold any of `where`, in a shape that broadcasts against it."""
    return np.asarray(where.any(tuple(n for n in range(where.ndim) if n != axis), keepdims=True))


def _tails(where: Array) -> Iterator[tuple[int, int]]:
    """Each axis whose last few indices hold all of `where` and are mostly filled by it, and their number."""
    for axis, length in enumerate(where.shape):
        hit = np.flatnonzero(_along(where, axis))
        in_second_half = hit.size and 2 * hit[0] >= length >= thresholds.LEAST_TAIL_AXIS
        if in_second_half and np.moveaxis(where, axis, 0)[hit[0] :].mean() >= 0.5:
            yield axis, length - int(hit[0])


def tail(where: Array) -> Symptom | None:
    for axis, count in _tails(where):
        name = "elements" if where.ndim == 1 else "columns" if axis == where.ndim - 1 else "rows"
        evidence = (
            f"all differences lie in the last {count:,} of {where.shape[axis]:,} along axis {axis}, "
            f"{percent(float(where.mean()))} of the result"
        )
        step = "Look at the handling of the last, partial block: its bounds and its mask."
        return Symptom(f"last {name}", evidence, step, Cause.DIFFERENT_FORMULA)
    return None


def _faulty_tail(fault: Fault, cause: Cause) -> Symptom | None:
    if fault.is_sample or not (found := tail(where := fault.where)):
        return None
    with ieee():
        errors = np.abs(widen(fault.value) - fault.truth.values())
        elsewhere, there = errors.max(initial=0, where=~where & np.isfinite(errors)), np.median(errors[where])
    if there <= thresholds.TAIL_CONTRAST * elsewhere:
        return None
    if depends := depends_on_place(fault.side, fault.value, fault.inputs, where, there):
        evidence = f"{found.evidence}, and stay there when the inputs are rotated"
        return found._replace(evidence=evidence, is_never_meant=True)
    return found if depends is None and cause in (Cause.DIFFERENT_FORMULA, Cause.UNDECIDED) else None


def depends_on_place(side: Side, value: Array, inputs: Inputs, where: Array, error: float) -> bool | None:
    """Whether data give other results once rotated out of the tail. None if that cannot be tried."""
    noise = float(np.nan_to_num(error, nan=1)) * thresholds.ROTATION_NOISE
    for axis, _ in _tails(where) if side.reruns else ():
        length = where.shape[axis]
        spots = [(i, n) for i, x in enumerate(inputs.arrays) for n in range(x.ndim) if x.shape[n] == length]
        aligned = [(i, n) for i, n in spots if inputs.arrays[i].ndim - n == where.ndim - axis]
        # The elements that take the tail's place may go wrong instead.
        may_move = where | np.roll(_along(where, axis), -(length // 2), axis)
        for chosen in filter(None, [*([spot] for spot in spots), aligned]):
            arrays = list(inputs.arrays)
            for i, n in chosen:
                arrays[i] = np.roll(arrays[i], length // 2, n)
            again = side.run(inputs.replaced(arrays)).value
            if again is not None and again.size == value.size:
                back = np.roll(again.reshape(where.shape), -(length // 2), axis)
                with ieee():
                    moved = ~(np.abs(widen(back) - widen(value.reshape(where.shape))) <= noise)
                if not (moved & ~may_move).any():
                    return bool(moved[where].any())
    return None
