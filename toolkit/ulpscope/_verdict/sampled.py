"""A trial on part of a result. The sides still run at full size, as their kernels depend on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array
from ulpscope._common.errors import UlpscopeError
from ulpscope._compare.statistics import Limit, Tally
from ulpscope._operators.operator import Shape
from ulpscope._references.sample import part_of
from ulpscope._sides.side import Inputs, Outcome, Side

from . import thresholds
from .grade import fits
from .output import Sampling
from .terms import ROLES
from .trial import Trial


@dataclass(frozen=True, repr=False, kw_only=True)
class _Cropped(Side):
    """Takes the part's inputs, puts them back among the others, and gives the part's results."""

    side: Side
    case: Inputs
    sampling: Sampling
    reruns: bool = True
    source: str | None = None

    def underlying(self, inputs: Inputs) -> tuple[Side, Inputs]:
        return self.side, self.case

    def run(self, inputs: Inputs) -> Outcome:
        side, case, sampling = self.side, self.case, self.sampling
        arrays = []
        for x, new, kept in zip(case.arrays, inputs.arrays, sampling.part.of_inputs, strict=True):
            if new.shape != tuple(map(len, kept)):
                return Outcome(None, "unsupported", "only a sample is judged")
            with np.errstate(all="ignore"):
                arrays.append(x.astype(new.dtype))
            arrays[-1][np.ix_(*kept)] = new
        return _cropped(side.run(case.replaced(arrays)), sampling)


def _cropped(outcome: Outcome, sampling: Sampling) -> Outcome:
    if outcome.value is None:
        return outcome
    if not fits(outcome.value, sampling.shape):
        return Outcome(None, "ok", f"its result has shape {outcome.value.shape}, not {sampling.shape}")
    return Outcome(sampling.part.result(outcome.value.reshape(sampling.shape)))


def _standing_out(values: Sequence[Array]) -> list[Shape]:
    """Where two results are furthest apart, and where one alone is first NaN or infinite."""
    if not values:
        return []
    first, second = values[0], values[1] if len(values) > 1 else np.zeros((), values[0].dtype)
    with ieee():
        masks = [np.isnan(first) != np.isnan(second), np.isinf(first) != np.isinf(second)]
        places = [int(mask.argmax()) for mask in masks if mask.any()]
        # By the absolute gap, and by steps, which finds it among small values.
        for limit in (Limit(0, 1e-30, None, True), Limit(0, 0, 0, True)) if len(values) > 1 else ():
            (tally := Tally(limit)).add("sample", first, second, None)
            if tally.found.rank:
                places.append(tally.found.worst)
    return [tuple(map(int, np.unravel_index(place, first.shape))) for place in places]


def sample_of(whole: Trial, size: int) -> Trial:
    """The trial on about `size` of the results, or `whole` if it has no more."""
    spec, case, shapes = whole.spec, whole.inputs, [x.shape for x in whole.inputs.arrays]
    if case.quantised:
        raise UlpscopeError(
            "A quantised input cannot be cut to a sample. Drop sample=, or use a smaller one."
        )
    shape, axes = spec.repeating_axes(case)
    if size >= math.prod(shape):
        return whole
    if not axes:
        text = f"There is no sample to judge: no part of this {spec.name} follows from a part of its inputs."
        raise UlpscopeError(
            f"{text} Drop sample=, or use a smaller input.",
            shell=f"{text} Drop --sample, or use a smaller input.",
        )
    given = [run.value for run in whole.runs if run and run.value is not None]
    if len(given) == 1 and (rough := spec.rough_result(case)) is not None:
        given.append(rough)
    part = part_of(
        shapes, shape, axes, size, _standing_out([x.reshape(shape) for x in given if fits(x, shape)])
    )
    sampling = Sampling(part, shape)
    sides = [
        side
        if side.is_exact
        else _Cropped(
            side.label, side=side, case=case, sampling=sampling, reruns=side.reruns, source=side.source
        )
        for side in whole.sides
    ]
    known = {i: _cropped(run, sampling) for i, run in enumerate(whole.runs) if run}
    trial = Trial(spec, sides, case.replaced(part.inputs(case.arrays)), known)
    (output,) = trial.outputs.values()
    output.sampling = sampling
    output.note(
        f"only {part.size:,} of {math.prod(shape):,} results were judged: at random, at the ends of each "
        "axis, and where the results differ most. A fault elsewhere would not show"
    )
    for role, run in zip(ROLES, whole.runs, strict=True):
        if run and run.value is not None and run.value.shape != shape and fits(run.value, shape):
            output.reshaped = True
            output.note(f"{role}: its result has shape {run.value.shape}, but {spec.name} gives {shape}")
    if math.prod(len(part.of_result[axis]) for axis in axes) < thresholds.LEAST_SAMPLED_PARTS:
        spots = {spot for group in axes.values() for spot in group}
        terms = (
            math.prod(n for axis, n in enumerate(own) if (i, axis) not in spots)
            for i, own in enumerate(shapes)
        )
        most = max(terms)
        for truth in output.references.truths:
            truth.least_terms = most
    return trial
