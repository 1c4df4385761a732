"""`explore` and `investigate`. They load widgets and plotting only when called."""

import os
from collections.abc import Sequence
from typing import Any

from ulpscope._arrays.formats import as_dtype
from ulpscope._common.errors import UlpscopeError, as_limits, non_negative
from ulpscope._common.files import as_path
from ulpscope._compare.pair import Pair, looks_like_pair, read_pair
from ulpscope._experiments.check.result import Check
from ulpscope._experiments.grid.arguments import FIRST_OPERATOR, read_settings, subject_and_op
from ulpscope._experiments.sweep import Sweep
from ulpscope._experiments.tolerance.calibrate import FRESH_DRAWS
from ulpscope._sides.state import keeping_random_state
from ulpscope._trace import Trace


def _opened(given: Any) -> Any:
    """The failing pair, if `given` is the path of one."""
    is_path = isinstance(given, str | os.PathLike)
    if is_path and (str(given).endswith(".pair") or looks_like_pair(as_path(given))):
        return read_pair(as_path(given))
    return given


def explore(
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
    recordings: Any = (),
    **params: Any,
) -> Any:
    """A widget that gives a verdict and a checked tolerance for each shape and dtype chosen in it.

    `explore(actual, expected, inputs)` takes two functions. `inputs` is an example that the draws resemble,
    or a function `draw(rng)`, and `op` may say what is meant, as in `diagnose`. `explore(op, sides=...)`
    takes an operator and (actual, expected): names, "exact" or functions. The first argument may also be a
    sweep or its path, a check, a trace, a recording or a saved failing pair to show.

    `current` is the (rtol, atol) that the test has now, drawn for comparison. `recordings` from other
    machines are drawn over the results. `grad=True`, or an input's name, shows the gradient. `precision`
    is as in `diagnose`. Other keywords are the parameters of the operator or of the functions.
    """
    subject, op = subject_and_op(_opened(subject), _opened(op))
    if isinstance(subject, Pair):
        from .widgets.pair import PairExplorer

        return PairExplorer(subject, op, inputs, params)
    if isinstance(subject, Trace):
        from .widgets.steps import TraceExplorer

        return TraceExplorer(subject)
    if isinstance(subject, Check):
        from .widgets.check import CheckExplorer

        return CheckExplorer(subject)
    from .widgets.explorer import Explorer

    saved = subject if isinstance(subject, Sweep) else None
    with keeping_random_state():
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
            recordings=recordings,
            draws=draws,
            fresh_draws=fresh_draws,
            false_alarm=false_alarm,
            portable=bool(portable),
            seed=seed,
        )
        # Loading a framework takes seconds, which saved rows need not wait for.
        if not saved or sides is not None:
            settings.resolved_sides()
    return Explorer(settings, as_limits("current", current), saved)


def investigate(
    *given: Any,
    rtol: float = 0.0,
    atol: float = 0.0,
    dtype: Any = None,
    shape: Any = None,
    inputs: Any = None,
    op: Any = None,
    **params: Any,
) -> Any:
    """A widget to paste a log into, or to pick two files in, that shows the comparison and the next step.

    It starts empty, with one log, or with two files, folders or printed arrays. Each is a path or the text.
    A saved pair stands for two files. With `inputs`, as paths or arrays, and with `op`, its parameters and
    `precision` as for `diagnose`, it also says which side is wrong.
    """
    from .widgets.failure import Investigator
    from .widgets.pair import PairExplorer

    if len(given) > 2 or not all(isinstance(each, str | os.PathLike) for each in given):
        raise UlpscopeError(
            "investigate() takes one log or two files, as paths or text. compare() takes arrays."
        )
    if op is None and (unused := [name for name in params if name != "precision"]):
        raise UlpscopeError(f"Unknown argument {unused[0]!r}. An operator's parameters need op=.")
    if len(given) == 1 and os.path.isfile(given[0]) and looks_like_pair(as_path(given[0])):
        if rtol or atol or dtype or shape:
            raise UlpscopeError("A pair holds its own tolerance, dtypes and shapes.")
        return PairExplorer(read_pair(as_path(given[0])), op, inputs, params)
    if len(given) == 1 and (op is not None or inputs is not None or params):
        raise UlpscopeError(
            "precision=, inputs= and op= judge two files or a saved pair, and a log is neither."
        )
    limits = non_negative("rtol", rtol), non_negative("atol", atol)
    named = None if dtype is None else as_dtype(dtype).name
    return Investigator(
        [os.fspath(each) for each in given],
        limits,
        named,
        "" if shape is None else str(shape),
        op,
        inputs,
        params,
    )
