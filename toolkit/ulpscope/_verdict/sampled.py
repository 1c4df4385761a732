"""A verdict on part of a result. The sides still run at full size, as their kernels depend on it."""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, is_integer
from ulpscope._common.errors import NoReference, UlpscopeError
from ulpscope._compare.statistics import Limit, Tally
from ulpscope._operators.operator import Operator, Shape
from ulpscope._operators.parts import Part, divisible, part_of
from ulpscope._references.truth import Truth
from ulpscope._sides.resolve import resolve
from ulpscope._sides.side import Inputs, Outcome, Side

from .accuracy import Accuracy, fits
from .bias import examine
from .verdict import MISSHAPEN, ROLES, Verdict, judge, run

# With fewer independent parts than this, the plain evaluation orders can all be lucky.
_ENOUGH = 64


@dataclass(frozen=True, repr=False)
class _Cropped(Side):
    """Takes the part's inputs, puts them back among the others, and gives the part's results."""

    whole: Any = None

    def apply(self, values: Sequence[Any]) -> Any:
        raise NoReference("only a sample is judged")

    def run(self, inputs: Inputs) -> Outcome:
        side, case, part, shape = self.whole
        arrays = []
        for x, new, kept in zip(case.arrays, inputs.arrays, part.of_inputs, strict=True):
            if new.shape != tuple(map(len, kept)):
                return Outcome(None, "unsupported", "only a sample is judged")
            with np.errstate(all="ignore"):
                arrays.append(x.astype(new.dtype))
            arrays[-1][np.ix_(*kept)] = new
        return _cropped(side.run(case.replaced(arrays)), part, shape)


def _scout(op: Operator, case: Inputs) -> Array | None:
    """A library's result, to show where a lone side is worth judging. It has no say in the verdict."""
    narrow = [not is_integer(x.dtype) and x.itemsize < 4 for x in case.arrays]
    arrays = tuple(x.astype(np.float32) if own else x for x, own in zip(case.arrays, narrow, strict=True))
    for name in ("numpy", "scipy", *(each for each in ("torch", "jax", "paddle") if each in sys.modules)):
        with contextlib.suppress(UlpscopeError):
            if (value := resolve(name, op).run(Inputs.of(arrays)).value) is not None:
                return value
    return None


def _standing_out(values: list[Array], op: Operator, case: Inputs) -> list[Shape]:
    """Where two results are furthest apart, and where one alone is first NaN or infinite."""
    if len(values) == 1 and (other := _scout(op, case)) is not None and other.size == values[0].size:
        values = [values[0], other.reshape(values[0].shape)]
    if not values:
        return []
    with ieee():
        masks = [np.isnan(values[0]), np.isinf(values[0])]
        if len(values) > 1:
            masks = [np.isnan(values[0]) != np.isnan(values[1]), np.isinf(values[0]) != np.isinf(values[1])]
        places = [int(mask.argmax()) for mask in masks if mask.any()]
        # By the absolute gap, and by steps, which finds it among small values.
        for limit in (Limit(0, 1e-30, None, True), Limit(0, 0, 0, True)) if len(values) > 1 else ():
            (tally := Tally(limit)).add("sample", values[0], values[1], None)
            places += [tally.found.worst] * bool(tally.found.rank)
    return [tuple(map(int, np.unravel_index(place, values[0].shape))) for place in places]


def _cropped(outcome: Outcome, part: Part, shape: tuple[int, ...]) -> Outcome:
    if outcome.value is None:
        return outcome
    if not fits(outcome.value, shape):
        return Outcome(None, "ok", f"its result has shape {outcome.value.shape}, not {shape}")
    return Outcome(outcome.value.reshape(shape)[np.ix_(*part.of_result)])


def _placed(accuracy: Accuracy, part: Part) -> Accuracy:
    worst = accuracy.worst and tuple(
        int(kept[i]) for kept, i in zip(part.of_result, accuracy.worst, strict=True)
    )
    return dataclasses.replace(accuracy, worst=worst, _places=tuple(part.of_result))


def _at_an_end(accuracy: Accuracy, part: Part, shape: tuple[int, ...]) -> bool:
    """Whether all faulty results have the last index of an axis that was thinned out."""
    if accuracy.grade != "faulty" or accuracy._decisive is None:
        return False
    thinned = (axis for axis, kept in enumerate(part.of_result) if 1 < len(kept) < shape[axis])
    return any(not np.moveaxis(accuracy._decisive, axis, 0)[:-1].any() for axis in thinned)


def judge_sample(sides: Sequence[Side], case: Inputs, op: Operator, size: int) -> Verdict:
    """For a result of more than `size` elements."""
    shapes = [x.shape for x in case.arrays]
    shape, axes = op.check(shapes, [x.dtype for x in case.arrays]), divisible(op, shapes)
    if not axes:
        raise UlpscopeError(
            f"No part of this {op.name} can be computed from a part of its inputs, so there is no sample to "
            "judge. Drop sample=, or use a smaller input."
        )
    wholes = [Outcome(None) if side.is_exact else side.run(case) for side in sides]
    values = [
        each.value.reshape(shape) for each in wholes if each.value is not None and fits(each.value, shape)
    ]
    part = part_of(op, shapes, size, _standing_out(values, op, case))
    inputs = case.replaced(part.inputs(case.arrays))
    truth = Truth(op, inputs.arrays)
    truth.is_sample = True
    if math.prod(len(part.of_result[axis]) for axis in axes) < _ENOUGH:
        spots = {spot for group in axes.values() for spot in group}
        truth.least_terms = max(
            math.prod(n for axis, n in enumerate(own) if (i, axis) not in spots)
            for i, own in enumerate(shapes)
        )
    outcomes = [
        run(side, inputs, truth) if side.is_exact else _cropped(whole, part, shape)
        for side, whole in zip(sides, wholes, strict=True)
    ]
    fields = [field.name for field in dataclasses.fields(Side)]
    sides = [
        _Cropped(**{name: getattr(side, name) for name in fields}, whole=(side, case, part, shape))
        if not side.is_exact
        else side
        for side in sides
    ]
    accuracies = [examine(side, got, inputs, truth) for side, got in zip(sides, outcomes, strict=True)]
    verdict = judge(sides, outcomes, accuracies, inputs, truth)
    notes = [
        f"only {part.size:,} of {math.prod(shape):,} results were judged: at random, at the ends of each "
        "axis, and where the results differ most. A fault elsewhere would not show"
    ]
    for role, whole in zip(ROLES, wholes, strict=True):
        if verdict.culprit == "neither" and whole.value is not None and whole.value.shape != shape:
            notes.append(f"{role}: its result has shape {whole.value.shape}, but {op.name} gives {shape}")
            verdict = dataclasses.replace(verdict, advice=MISSHAPEN)
    if any(_at_an_end(accuracy, part, shape) for accuracy in accuracies):
        advice = "Only the last index of an axis is faulty in this sample. Look at the last, partial block."
        verdict = dataclasses.replace(verdict, cause="undecided", detail="", advice=advice)
    return dataclasses.replace(
        verdict,
        actual=_placed(verdict.actual, part),
        expected=_placed(verdict.expected, part),
        notes=(*notes, *verdict.notes),
        sampled=part.size,
    )
