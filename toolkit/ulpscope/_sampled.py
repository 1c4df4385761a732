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
from ._operators.parts import Part, part_of
from ._references import NoReference, Truth
from ._verdict import Verdict, judge, run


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
    if outcome.value.shape != shape:
        return Outcome(None, "raised", f"its result has shape {outcome.value.shape}, not {shape}")
    return Outcome(outcome.value[np.ix_(*part.of_result)])


def _placed(accuracy: Accuracy, part: Part) -> Accuracy:
    worst = accuracy.worst and tuple(
        int(kept[i]) for kept, i in zip(part.of_result, accuracy.worst, strict=True)
    )
    return dataclasses.replace(accuracy, worst=worst, _places=tuple(part.of_result))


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
    truth.is_sample = True
    outcomes = [
        run(side, inputs, truth) if side.is_exact else _cropped(side.run(case), part, shape) for side in sides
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
    note = (
        f"only {part.size:,} of {math.prod(shape):,} results were judged, at random indices and at the ends "
        "of each axis; a fault elsewhere would not show"
    )
    return dataclasses.replace(
        verdict,
        actual=_placed(verdict.actual, part),
        expected=_placed(verdict.expected, part),
        notes=(note, *verdict.notes),
        sampled=part.size,
    )
