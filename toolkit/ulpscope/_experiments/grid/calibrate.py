"""The explorer's table, in code."""

import functools
from collections.abc import Sequence
from typing import Any

from ulpscope._common.errors import as_limits
from ulpscope._common.progress import tracked
from ulpscope._experiments.tolerance.calibrate import FRESH_DRAWS
from ulpscope._sides.state import keeping_random_state

from .arguments import FIRST_OPERATOR, read_settings, subject_and_op
from .measurement import checked, first_look
from .table import GridEntry, ToleranceGrid


@keeping_random_state()
def calibrate_grid(
    subject: Any = FIRST_OPERATOR,
    /,
    expected: Any = None,
    inputs: Any = None,
    *,
    op: Any = FIRST_OPERATOR,
    sides: Sequence[Any] | None = None,
    shapes: Any = None,
    dtypes: Any = None,
    distribution: str | None = None,
    scale: float | None = None,
    draws: int = 15,
    fresh_draws: int = FRESH_DRAWS,
    false_alarm: float = 1e-3,
    portable: bool = True,
    seed: int = 0,
    current: tuple[float, float] | None = None,
    progress: bool | None = None,
    **params: Any,
) -> ToleranceGrid:
    """A verdict and a checked tolerance for each shape and dtype, as `explore` shows for these arguments.

    The result has a `frame` with one row per cell, and an `export` that holds them all.
    """
    subject, op = subject_and_op(subject, op)
    settings = read_settings(
        subject,
        expected,
        inputs,
        op=op,
        sides=sides,
        shapes=shapes,
        dtypes=dtypes,
        distribution=distribution,
        scale=scale,
        params=params,
        draws=draws,
        fresh_draws=fresh_draws,
        false_alarm=false_alarm,
        portable=bool(portable),
        seed=seed,
    )
    current, track = as_limits("current", current), functools.partial(tracked, show=progress)
    settings.resolved_sides()  # a side that cannot load is a bad argument, not a finding about each cell
    looks = (first_look(settings, cell, track) for cell in settings.cells)
    measured = (checked(each, track) if each.needs_check else each for each in looks)
    return ToleranceGrid(list(map(GridEntry.of, measured)), current)
