"""Finer causes of a fault. Each is named only if an experiment or an exact match shows it."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Array, format_of, is_integer, keep_bits, widen
from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import figure, percent
from ulpscope._references.truth import Truth
from ulpscope._sides.side import Inputs, Side

from .accuracy import Accuracy, measure

Symptom = tuple[str, str]
ROTATED = ", and stay there when the inputs are rotated"
ADVICE = {
    "narrow accumulator": "Accumulate in a wider format, or in blocks or pairs, and round once at the end.",
    "TF32-like inputs": "Switch TF32 off (in torch, backends.cuda.matmul.allow_tf32), or test at 11 bits.",
    "bfloat16-like inputs": "Remove the cast of the inputs, or switch off the mode that makes it.",
    "truncating store": "Round to nearest when storing; dropping the low bits biases every element.",
    "flushed subnormals": "Switch flush-to-zero off, or allow an atol of the smallest normal number.",
    "constant scale": "Look for a wrong factor: N against N - 1, a missing scale, or a mistyped constant.",
    "last rows": "Look at the handling of the last, partial block: its bounds and its mask.",
}
# The coarse cause that a symptom proves.
CAUSES = {
    **dict.fromkeys(list(ADVICE)[:4], "precision_loss"),
    "flushed subnormals": "range",
    **dict.fromkeys(("last rows", "last columns", "last elements"), "different_formula"),
}
ADVICE["last columns"] = ADVICE["last elements"] = ADVICE["last rows"]


def explains(value: Array, accuracy: Accuracy, truth: Truth, arrays: Sequence[Array]) -> bool:
    """Whether `value` is a sound result for these slightly different inputs."""
    if all(x.tobytes() == y.tobytes() for x, y in zip(arrays, truth.inputs, strict=True)):
        return False
    try:
        other = truth.at(arrays)
    except UlpscopeError:
        return False
    if is_integer(value.dtype):
        return other.integers() == value.ravel().tolist()
    with ieee():
        got, exact = widen(value).reshape(other.shape), other.values()
        errors, before = np.abs(got - exact), np.abs(got - truth.values())
        closer = np.median(errors[accuracy._decisive]) <= np.median(before[accuracy._decisive]) / 16
        return bool(closer and ((errors <= accuracy._allowed) | (got == exact) | np.isnan(exact)).all())


def flushed(value: Array, accuracy: Accuracy, truth: Truth) -> Symptom | None:
    tiny = 2.0 ** FLOATS[accuracy._format].emin
    with ieee():
        size, zero = np.abs(truth.values()), widen(value) == 0
        # A result that merely underflows on the way is zero beside others that are subnormal.
        if (zero & (size > 0) & (size < tiny))[accuracy._decisive].all() and not (
            (np.abs(widen(value)) < tiny) & ~zero
        ).any():
            return "flushed subnormals", "every faulty result is 0 where the exact one is subnormal"
        arrays = [
            x
            if is_integer(x.dtype)
            else np.where(np.abs(widen(x)) < 2.0 ** format_of(x.dtype).emin, np.zeros_like(x), x)
            for x in truth.inputs
        ]
    if explains(value, accuracy, truth, arrays):
        return "flushed subnormals", "its result is right for these inputs with their subnormals set to 0"
    return None


def _cut(x: Array, bits: int, rule: str) -> Array:
    if rule == "rounded" or is_integer(x.dtype) or x.dtype.kind == "c":
        return keep_bits(x, bits)
    fraction, exponent = np.frexp(widen(x))
    steps = np.trunc(np.ldexp(fraction, bits) + np.copysign(0.5, fraction) * (rule != "truncated"))
    return np.asarray(np.ldexp(steps, exponent - bits)).astype(x.dtype)


def short_inputs(
    side: Side, value: Array, accuracy: Accuracy, inputs: Inputs, truth: Truth
) -> Symptom | None:
    if FLOATS[accuracy._format].precision <= 11 or not widen(value).any():
        return None
    with ieee():
        is_short = np.array_equal(keep_bits(value, 11), value)
    for name, bits in (("bfloat16-like inputs", 8), ("TF32-like inputs", 11)):
        for rule in ("rounded", "truncated", "rounded half away"):
            with ieee():
                arrays = [_cut(x, bits, rule) for x in inputs.arrays]
            if explains(value, accuracy, truth, arrays):
                return name, f"its result is right for these inputs {rule} to {bits} bits"
            differs = any(x.tobytes() != y.tobytes() for x, y in zip(arrays, inputs.arrays, strict=True))
            if side.reruns and differs and not is_short:
                again = side.run(inputs.replaced(arrays)).value
                if again is not None and again.tobytes() == value.tobytes():
                    return name, f"its result is the very same for these inputs {rule} to {bits} bits"
    return None


def accumulator(side: Side, accuracy: Accuracy, inputs: Inputs, truth: Truth) -> Symptom | None:
    """With fewer terms of the same kind the error has to shrink, as no other lost digit would."""
    assert accuracy._decisive is not None
    lengths = sorted({n for x in inputs.arrays for n in x.shape if n >= 64}, reverse=True)[:3]
    if not side.reruns or accuracy._decisive.mean() < 0.25 or truth.op.elementwise:
        return None
    for length in lengths if truth.terms or not truth.op.inferred else ():
        stride = max(length // 8, 1)
        arrays = [
            x[tuple(slice(None, None, stride if n == length else 1) for n in x.shape)] for x in inputs.arrays
        ]
        with contextlib.suppress(UlpscopeError):
            short = measure("", side.run(inputs.replaced(arrays)), truth.at(arrays))
            if (
                short.score < accuracy.score / 3
                and short._ulps is not None
                and _shrinks(short, accuracy, length)
            ):
                return "narrow accumulator", (
                    f"its error grows with the number of terms, from {figure(short.scale_ulp)} ULP for "
                    f"{math.ceil(length / stride)} to {figure(accuracy.scale_ulp)} for {length:,}"
                )
    return None


def _shrinks(short: Accuracy, full: Accuracy, length: int) -> bool:
    """A maximum over fewer results is smaller too, so the typical error has to shrink as well."""
    assert short._ulps is not None and full._ulps is not None
    return bool(np.median(short._ulps) < np.median(full._ulps) / 3 and short.scale_ulp < full.scale_ulp / 3)


def constant_scale(got: Array, want: Array) -> Symptom | None:
    with ieee():
        usable = np.isfinite(got) & np.isfinite(want)
        got, want = (
            x[usable] / (np.abs(want[usable]).max(initial=0) or 1) for x in (widen(got), widen(want))
        )
        if np.unique(want).size < 4:
            return None
        factor = np.vdot(want, got) / np.vdot(want, want)
        if factor and np.linalg.norm(got - factor * want) < np.linalg.norm(got - want) / 8:
            digits = max(2 - math.floor(math.log10(abs(factor - 1) or 1)), 3)
            return "constant scale", f"its results are {factor:.{min(digits + 1, 16)}g} times the reference's"
    return None


def _tails(where: Array) -> Iterator[tuple[int, int]]:
    """Each axis whose last few indices hold all of `where`, and are mostly filled by it."""
    for axis, length in enumerate(where.shape):
        hit = np.flatnonzero(where.any(tuple(n for n in range(where.ndim) if n != axis)))
        if hit.size and 2 * hit[0] >= length >= 3 and np.moveaxis(where, axis, 0)[hit[0] :].mean() >= 0.5:
            yield axis, length - int(hit[0])


def misplaces(side: Side, value: Array, inputs: Inputs, where: Array, noise: float) -> bool | None:
    """Whether data give other results once moved out of the tail. None if that cannot be tried."""
    for axis, _ in _tails(where) if side.reruns else ():
        length = where.shape[axis]
        spots = [(i, n) for i, x in enumerate(inputs.arrays) for n in range(x.ndim) if x.shape[n] == length]
        aligned = [(i, n) for i, n in spots if inputs.arrays[i].ndim - n == where.ndim - axis]
        for chosen in [*([spot] for spot in spots), aligned]:
            arrays = list(inputs.arrays)
            for i, n in chosen:
                arrays[i] = np.roll(arrays[i], length // 2, n)
            again = side.run(inputs.replaced(arrays)).value
            if chosen and again is not None and again.size == value.size:
                back = np.roll(again.reshape(where.shape), -(length // 2), axis)
                with ieee():
                    moved = ~(np.abs(widen(back) - widen(value.reshape(where.shape))) <= noise)
                # The elements that took the tail's place may go wrong instead.
                if not (
                    moved
                    & ~where
                    & ~np.roll(
                        where.any(tuple(n for n in range(where.ndim) if n != axis), keepdims=True),
                        -(length // 2),
                        axis,
                    )
                ).any():
                    return bool(moved[where].any())
    return None


def tail(where: Array) -> Symptom | None:
    for axis, count in _tails(where):
        name = "elements" if where.ndim == 1 else "columns" if axis == where.ndim - 1 else "rows"
        evidence = (
            f"all differences lie in the last {count:,} of {where.shape[axis]:,} along axis {axis}, "
            f"{percent(float(where.mean()))} of the result"
        )
        return f"last {name}", evidence
    return None


def symptom_of(
    side: Side, value: Array, accuracy: Accuracy, inputs: Inputs, truth: Truth, cause: str
) -> Symptom | None:
    """For a faulty side whose coarse `cause` is known, or undecided."""
    if accuracy._symptom or accuracy._decisive is None or not all(x.size for x in inputs.arrays):
        return accuracy._symptom
    value, where = value.reshape(truth.shape), accuracy._decisive
    if accuracy._wide is not None:
        return constant_scale(accuracy._wide, truth.values()) or (None if truth.is_sample else tail(where))
    if accuracy._format and (found := flushed(value, accuracy, truth)):
        return found
    with ieee():
        errors = np.abs(widen(value) - truth.values())
        elsewhere, there = errors.max(initial=0, where=~where & np.isfinite(errors)), np.median(errors[where])
    # An error that merely grows along the axis, as in a running sum, is not confined to its end.
    if not truth.is_sample and (found := tail(where)) and not there <= 16 * elsewhere:
        moves = misplaces(side, value, inputs, where, float(np.nan_to_num(there, nan=1)) / 4)
        if moves or (moves is None and cause in ("different_formula", "undecided")):
            return found[0], found[1] + ROTATED * bool(moves)
    if cause in ("precision_loss", "undecided"):
        found = accumulator(side, accuracy, inputs, truth) or short_inputs(
            side, value, accuracy, inputs, truth
        )
        if found:
            return found
    return constant_scale(value, truth.values()) if cause in ("different_formula", "undecided") else None
