"""`explore` and `investigate`. They load widgets and plotting only when called."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ulpscope._arrays.formats import as_dtype
from ulpscope._common.errors import UlpscopeError, as_limits, non_negative, several, whole_number
from ulpscope._common.files import as_path
from ulpscope._compare.pair import Pair, looks_like_pair, read_pair
from ulpscope._experiments.overlay import plan_of
from ulpscope._experiments.sweep import Sweep, is_saved, read_saved
from ulpscope._experiments.tolerance.calibrate import check_rate
from ulpscope._experiments.tolerance.evidence import MIN_DRAWS
from ulpscope._operators.lookup import find
from ulpscope._operators.operator import Operator
from ulpscope._sides.recording import Recording, as_recordings
from ulpscope._sides.resolve import IN_PROCESS, resolve
from ulpscope._sides.side import signature_of
from ulpscope._trace import Trace
from ulpscope._verdict.operator_spec import OperatorSpec
from ulpscope._verdict.specs import as_spec


def _names_a_sweep(given: Any) -> bool:
    """Whether `given` is the path of a saved sweep. An operator's name wins over a folder of that name."""
    if not isinstance(given, str | os.PathLike):
        return False
    try:
        find(given)
    except UlpscopeError as error:
        if is_saved(as_path(given)):
            return True
        raise UlpscopeError(f"There is no saved sweep at {given!s:.200}. {error}") from None
    return False


def _default_sides(operator: Operator, planned: Sequence[str]) -> list[str]:
    """An environment may be slow to start, so it is only chosen if a saved sweep had it."""
    from .widgets.explorer import usable_sides

    usable = usable_sides(OperatorSpec(operator))
    names = [name for name in planned if name in usable] + [name for name in usable if name in IN_PROCESS]
    if not names:
        able = ", ".join(name for name in IN_PROCESS if operator.spelling(name))
        raise UlpscopeError(
            f"No installed library has {operator.name}. Install one of {able}, or give sides=."
        )
    return [*dict.fromkeys(names), "exact"][:2]


def _default_example(sides: Sequence[Any]) -> tuple[Any, ...]:
    """A normal 16x16 matrix for each argument that the functions require."""
    counts = [1]
    for function in filter(None, (resolve(side, None).function for side in sides)):
        found = signature.parameters.values() if (signature := signature_of(function)) else ()
        required = [p for p in found if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
        counts.append(getattr(function, "nin", len(required)))
    return tuple(np.random.default_rng(0).standard_normal((max(counts), 16, 16), np.float32))


def explore(
    op: Any = "matrix_exp",
    expected: Any = None,
    inputs: Any = None,
    *,
    sides: Sequence[Any] | None = None,
    shapes: Any = None,
    dtypes: Any = None,
    distribution: str | None = None,
    scale: float | None = None,
    draws: int = 15,
    false_alarm: float = 1e-3,
    seed: int = 0,
    current: tuple[float, float] | None = None,
    recordings: Any = (),
    **params: Any,
) -> Any:
    """A widget that gives the verdict and a tolerance for the case chosen in it.

    `op` is an operator, or a sweep or its path, a trace, a recording or a saved failing pair to show.
    `sides` is (actual, expected): names, "exact" or functions. `explore(actual, expected, inputs)` needs no
    operator: `inputs` is an example that the draws resemble, or a function `draw(rng)`.

    `current` is the (rtol, atol) that the test has now, drawn for comparison. `recordings` from other
    machines are drawn over the results. `grad=True`, or an input's name, shows the gradient. Other keywords
    are the operator's parameters.
    """
    from .widgets.explorer import Explorer

    if isinstance(op, str | os.PathLike) and (str(op).endswith(".pair") or looks_like_pair(as_path(op))):
        op = read_pair(as_path(op))
    if _names_a_sweep(op):
        op = read_saved(as_path(op))
    if isinstance(op, Pair):
        from .widgets.pair import PairExplorer

        return PairExplorer(op, None, inputs, params)
    if isinstance(op, Trace):
        from .widgets.steps import TraceExplorer

        return TraceExplorer(op)
    if callable(op) or op is None or isinstance(op, list | tuple):
        if callable(op) == (sides is not None) and not isinstance(op, list | tuple):
            raise UlpscopeError(
                "Give two functions as explore(actual, expected), or an operator with sides=."
            )
        sides = (op, "exact" if expected is None else expected) if callable(op) else op or sides
        if inputs is None:
            inputs, distribution = _default_example(several("sides", sides)), distribution or "normal"
    elif expected is not None or inputs is not None:
        raise UlpscopeError(
            "explore(actual, expected, inputs) takes two functions. With an operator, give sides=(actual, "
            "expected)."
        )
    saved = op if isinstance(op, Sweep) else None
    plan: dict[str, Any] = saved.plan if saved else {"op": op}
    overlaid = as_recordings(recordings)
    if isinstance(op, Recording):
        plan, overlaid = plan_of(op), [op, *overlaid]
    if "inputs" in plan:
        raise UlpscopeError(
            f"This sweep's inputs came from {plan['inputs']}. Draw its frame with ulpscope.plots, or call "
            "explore(actual, expected, inputs)."
        )
    load_sides = not saved or sides is not None
    if inputs is None:
        operator = find(plan.get("op"), plan.get("params", {}) | params)
        sides = _default_sides(operator, plan.get("sides", ())) if sides is None else sides
    spec = OperatorSpec(operator) if inputs is None else as_spec(None, params, inputs)
    if len(sides := several("sides", sides)) != 2:
        raise UlpscopeError("sides is a pair, (actual, expected). For one side alone, pair it with 'exact'.")
    current = as_limits("current", current)
    cells = spec.cells(
        plan.get("shapes") if shapes is None else shapes,
        plan.get("dtypes") if dtypes is None else dtypes,
        plan.get("distributions", [None])[0] if distribution is None else [distribution],
        [plan.get("scales", [1.0])[0] if scale is None else scale],
    )
    draws, seed = whole_number("draws", draws, MIN_DRAWS), whole_number("seed", seed)
    rate = check_rate(false_alarm)
    panel = Explorer(spec, sides, cells, draws, rate, seed, current, overlaid, load_sides)
    if saved:
        panel._show_saved(saved)
    else:
        panel._run()
    return panel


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
    A saved pair stands for two files. With `inputs`, as paths or arrays, and with `op` and its parameters as
    for `diagnose`, it also says which side is wrong.
    """
    from .widgets.failure import Investigator
    from .widgets.pair import PairExplorer

    if len(given) > 2 or not all(isinstance(each, str | os.PathLike) for each in given):
        raise UlpscopeError(
            "investigate() takes one log or two files, as paths or text. compare() takes arrays."
        )
    if params and op is None:
        raise UlpscopeError(f"Unknown argument {next(iter(params))!r}. An operator's parameters need op=.")
    if len(given) == 1 and os.path.isfile(given[0]) and looks_like_pair(as_path(given[0])):
        if rtol or atol or dtype or shape:
            raise UlpscopeError("A pair holds its own tolerance, dtypes and shapes.")
        return PairExplorer(read_pair(as_path(given[0])), op, inputs, params)
    if len(given) == 1 and (op is not None or inputs is not None):
        raise UlpscopeError("inputs= and op= judge two files or a saved pair, and a log is neither.")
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
