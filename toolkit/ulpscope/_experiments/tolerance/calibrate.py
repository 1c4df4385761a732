"""Measure the tolerance that two sides need, and what it still catches."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ulpscope._arrays.formats import as_dtype
from ulpscope._common.errors import UlpscopeError, non_negative, whole_number
from ulpscope._common.progress import tracked
from ulpscope._operators.operator import Operator
from ulpscope._sides.recording import as_recordings
from ulpscope._sides.side import Inputs, Side
from ulpscope._verdict.specs import as_spec

from .evidence import BUG_DRAWS, MIN_DRAWS, Study
from .platforms import Run, pooled, recorded_runs
from .spec_facts import facts_of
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


def drawn(draw: Any, op: Operator | None, rng: np.random.Generator, dtype: Any = None) -> Inputs:
    """One case from the user's function."""
    if not callable(draw):
        raise UlpscopeError(
            "draw must be a function of a NumPy generator, such as lambda rng: (rng.random((5, 5)),)."
        )
    try:
        given = draw(rng)
    except Exception as error:
        raise UlpscopeError(f"draw(rng) raised {type(error).__name__}: {error}") from error
    inputs = Inputs.of(given, dtype).completed(op, rng)
    if op:
        op.check([x.shape for x in inputs.arrays], [x.dtype for x in inputs.arrays])
    return inputs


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
    for other sound evaluation orders. `dtype` says how to read raw bits. `grad=True`, or an input's
    name, calibrates the gradient. Other keywords are the operator's parameters.

    `recordings` from other machines each get a tolerance in `platforms`, and the result covers them
    all. With `draw=None` only they are used, and `dtype` picks among their dtypes.
    """
    spec, rate = as_spec(op, params), check_rate(false_alarm)
    draws, fresh = whole_number("draws", draws, MIN_DRAWS), whole_number("fresh_draws", fresh_draws)
    seed, recorded = whole_number("seed", seed), as_recordings(recordings)
    facts_of(spec)  # refuses a spec that one tolerance cannot cover
    if recorded and spec.operator_name is None:
        raise UlpscopeError("recordings= needs op= to say which recorded cases to use.")

    def case(stream: int, index: int) -> Inputs:
        rng = np.random.default_rng([seed, stream, index])
        return spec.case(drawn(draw, None, rng, dtype), rng)

    def track(items: Iterable[int], total: int, label: str) -> Iterable[int]:
        return tracked(items, total, label, progress)

    def new_study(sides: Sequence[Side]) -> Study:
        return Study(spec, sides, bool(portable), seed)

    runs: list[Run] = []
    if is_live := draw is not None or not recorded:
        example = drawn(draw, None, np.random.default_rng([seed, 0, 0]), dtype)
        spec, sides = spec.prepared([spec.side(actual), spec.side(expected)], example)
        if not all(side.reruns for side in sides):
            raise UlpscopeError(
                "A recorded side cannot run new draws. Name its backend as the side, and give the file as "
                "recordings=."
            )
    if recorded:
        samples = [case(0, i).copy().arrays for i in range(min(draws, _LIKENED_DRAWS))] if is_live else []
        chosen = None if dtype is None else as_dtype(dtype)
        for each in recorded:
            runs += recorded_runs((actual, expected), each, spec.op, samples, chosen, new_study, rate, track)  # type: ignore[attr-defined]
    if is_live:
        study = new_study(sides)
        for index in track(range(draws), draws, "fitting"):
            study.draw(case(0, index), with_bugs=index < BUG_DRAWS)
        if len({tuple(x.tobytes() for x in trial.inputs.arrays) for trial in study.samples}) == 1:
            study.note("the first draws were all the same input, so the rate may hold for that input only")
        runs.insert(0, (study, study.check(case, [fresh] * ROUNDS, rate, track)))
    return pooled(runs, rate) if recorded else study.tolerance(*runs[0][1], rate)
