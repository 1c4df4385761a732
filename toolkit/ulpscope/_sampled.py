"""A verdict on part of a result. The sides still run at full size, as their kernels depend on it."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._accuracy import Accuracy
from ._backends import Inputs, Outcome, Side
from ._bias import examine
from ._errors import UlpscopeError
from ._operators import Operator
from ._operators.parts import Part, divisible, part_of
from ._references import NoReference, Truth
from ._verdict import MISSHAPEN, ROLES, Verdict, judge, run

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


def _cropped(outcome: Outcome, part: Part, shape: tuple[int, ...]) -> Outcome:
    if outcome.value is None:
        return outcome
    if outcome.value.squeeze().shape != tuple(n for n in shape if n != 1):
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
    shape, part = op.check(shapes, [x.dtype for x in case.arrays]), part_of(op, shapes, size)
    if part.size == math.prod(shape):
        raise UlpscopeError(
            f"No part of this {op.name} can be computed from a part of its inputs, so there is no sample to "
            "judge. Drop sample=, or use a smaller input."
        )
    inputs = case.replaced(part.inputs(case.arrays))
    truth = Truth(op, inputs.arrays)
    truth.is_sample, axes = True, divisible(op, shapes)
    if math.prod(len(part.of_result[axis]) for axis in axes) < _ENOUGH:
        spots = {spot for group in axes.values() for spot in group}
        truth.least_terms = max(
            math.prod(n for axis, n in enumerate(own) if (i, axis) not in spots)
            for i, own in enumerate(shapes)
        )
    wholes = [Outcome(None) if side.is_exact else side.run(case) for side in sides]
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
        f"only {part.size:,} of {math.prod(shape):,} results were judged, at random indices and at the ends "
        "of each axis; a fault elsewhere would not show"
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
