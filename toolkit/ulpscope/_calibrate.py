"""Measure the tolerance that two sides need, and what it still catches."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ._backends import Inputs, resolve
from ._errors import UlpscopeError, non_negative, whole_number
from ._progress import tracked
from ._study import Study
from ._tolerance import Tolerance
from ._verdict import operator_for

MIN_DRAWS = 10
FIT_DRAWS = 300
FRESH_DRAWS = 2000
_BUG_DRAWS = 20


def check_rate(false_alarm: Any) -> float:
    if not 1e-9 <= non_negative("false_alarm", false_alarm) <= 0.25:
        raise UlpscopeError(
            f"false_alarm is a share from 1e-9 to 0.25, such as 0.001 for 0.1%; got {false_alarm}."
        )
    return float(false_alarm)


def calibrate(
    actual: Any,
    expected: Any,
    draw: Callable[[np.random.Generator], Any],
    op: str | None = None,
    false_alarm: float = 1e-3,
    portable: bool = True,
    *,
    draws: int = FIT_DRAWS,
    fresh_draws: int = FRESH_DRAWS,
    seed: int = 0,
    dtype: Any = None,
    progress: bool | None = None,
    **params: Any,
) -> Tolerance:
    """The tightest rtol and atol that a share `false_alarm` of inputs from `draw(rng)` will exceed.

    It is fitted on `draws` inputs and checked on `fresh_draws` others. `portable` also leaves room
    for other sound evaluation orders. `dtype` says how to read raw bits. Other keywords are the
    operator's parameters.
    """
    operator, rate = operator_for(op, params), check_rate(false_alarm)
    draws, fresh = whole_number("draws", draws, MIN_DRAWS), whole_number("fresh_draws", fresh_draws)
    if not callable(draw):
        raise UlpscopeError(
            "draw must be a function of a NumPy generator, such as lambda rng: (rng.random((5, 5)),)."
        )
    sides = [resolve(side, operator) for side in (actual, expected)]
    study = Study(operator, sides, bool(portable), whole_number("seed", seed))

    def case(stream: int, index: int) -> Inputs:
        try:
            drawn = draw(np.random.default_rng([seed, stream, index]))
        except Exception as error:
            raise UlpscopeError(f"draw(rng) raised {type(error).__name__}: {error}") from error
        inputs = Inputs.of(drawn, dtype)
        if operator:
            operator.check([x.shape for x in inputs.arrays], [x.dtype for x in inputs.arrays])
        return inputs

    def track(items: Iterable[int], total: int, label: str) -> Iterable[int]:
        return tracked(items, total, label, progress)

    for index in track(range(draws), draws, "fitting"):
        study.draw(case(0, index), with_bugs=index < _BUG_DRAWS)
    if len({tuple(x.tobytes() for x in inputs.arrays) for inputs, _ in study.samples}) == 1:
        study.notes["the first draws were all the same input, so the rate may hold for that input only"] = (
            None
        )
    return study.tolerance(*study.check(case, fresh, rate, track), rate)
