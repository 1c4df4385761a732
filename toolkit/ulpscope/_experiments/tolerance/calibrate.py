"""Measure the tolerance that two sides need, and what it still catches."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ulpscope._common.errors import UlpscopeError, non_negative, whole_number
from ulpscope._common.progress import tracked
from ulpscope._sides.draws import Example
from ulpscope._sides.gradients import wants_gradients
from ulpscope._sides.recording import as_recordings
from ulpscope._sides.resolve import told_apart
from ulpscope._sides.side import Inputs, Side
from ulpscope._sides.state import keeping_random_state
from ulpscope._verdict.specs import as_spec
from ulpscope._verdict.trial import Spec

from .evidence import MIN_DRAWS, Study
from .platforms import pooled, recorded_studies, run_recorded
from .tolerance import Tolerance

FIT_DRAWS = 300
FRESH_DRAWS = 2000
ROUNDS = 3
# The draws that a recording's inputs are compared with.
_LIKENED_DRAWS = 200


def check_rate(false_alarm: Any) -> float:
    if not 1e-9 <= non_negative("false_alarm", false_alarm) <= 0.25:
        raise UlpscopeError(
            f"false_alarm is a share from 1e-9 to 0.25, such as 0.001 for 0.1%; got {false_alarm}."
        )
    return float(false_alarm)


@keeping_random_state()
def calibrate(
    actual: Any,
    expected: Any,
    draw: Callable[[np.random.Generator], Any] | None,
    op: Any = None,
    false_alarm: float = 1e-3,
    portable: bool = True,
    *,
    draws: int = FIT_DRAWS,
    fresh_draws: int = FRESH_DRAWS,
    seed: int = 0,
    dtype: Any = None,
    progress: bool | None = None,
    recordings: Any = (),
    **params: Any,
) -> Tolerance:
    """The tightest rtol and atol that a share `false_alarm` of inputs from `draw(rng)` will exceed.

    It is fitted on `draws` inputs and checked on `fresh_draws` others. `portable` also leaves room
    for other sound evaluation orders. `dtype` says how to read raw bits. The name of an input or
    a parameter as `grad` calibrates that gradient. `grad=True` covers all gradients of a function, and an
    operator's first. Other keywords are the operator's parameters.

    `recordings` from other machines each get a tolerance in `platforms`, and the result covers them
    all. With `draw=None` only they are used, and `dtype` picks among their dtypes.
    """
    spec, rate = as_spec(op, params), check_rate(false_alarm)
    draws, fresh = whole_number("draws", draws, MIN_DRAWS), whole_number("fresh_draws", fresh_draws)
    seed, recorded = whole_number("seed", seed), as_recordings(recordings)
    track = functools.partial(tracked, show=progress)

    def case(stream: int, index: int) -> Inputs:
        rng = np.random.default_rng([seed, stream, index])
        inputs = Example(draw, dtype).call(rng, {})
        return ready.case(inputs, rng)

    def new_study(spec: Spec, sides: Sequence[Side]) -> Study:
        return Study(spec, told_apart(sides), bool(portable), seed)

    studies, samples = [], []
    if draw is not None or not recorded:
        if not callable(draw):
            raise UlpscopeError(
                "draw must be a function of a NumPy generator, such as lambda rng: (rng.random((5, 5)),). "
                "calibrate_grid() and check() take an example."
            )
        example = Example(draw, dtype).call(np.random.default_rng([seed, 0, 0]), {})
        ready, sides = spec.prepared([spec.side(actual), spec.side(expected)], example)
        if not all(side.reruns for side in sides):
            raise UlpscopeError(
                "A recorded side cannot run new draws. Name its backend as the side, and give the file as "
                "recordings=."
            )
        studies.append(live := new_study(ready, sides))
        if wants_gradients(example) and not live.facts.gradients:
            live.note("the inputs require gradients, but this is for the forward pass only; add grad=True")
        if recorded:
            samples = [case(0, index).copy() for index in range(min(draws, _LIKENED_DRAWS))]
    # Recordings that cannot be used are refused before the long work.
    others = [
        pair
        for each in recorded
        for pair in recorded_studies((actual, expected), each, spec, samples, dtype, new_study)
    ]
    for study in studies:
        study.run(case, draws, [fresh] * ROUNDS, rate, track)
    if not recorded:
        return live.tolerance(*live.limits, rate)
    return pooled([*studies, *(run_recorded(study, cases, rate, track) for study, cases in others)], rate)
