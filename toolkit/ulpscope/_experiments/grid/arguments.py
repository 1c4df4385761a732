"""From the arguments of `explore` and `calibrate_grid` to Settings."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ulpscope._common.errors import UlpscopeError, several
from ulpscope._common.files import as_path
from ulpscope._experiments.sweep import Sweep, is_saved, read_saved
from ulpscope._operators.lookup import find
from ulpscope._operators.operator import Operator
from ulpscope._sides.recording import Recording, as_recordings
from ulpscope._sides.resolve import IN_PROCESS, resolve, runnable
from ulpscope._sides.side import signature_of
from ulpscope._verdict.specs import as_spec
from ulpscope._verdict.trial import Default

from .overlay import plan_of
from .settings import Settings

FIRST_OPERATOR = Default("matrix_exp")


def subject_and_op(subject: Any, op: Any) -> tuple[Any, Any]:
    """Without a first argument, op= takes its place. The path of a saved sweep is read."""
    if subject is FIRST_OPERATOR:
        subject, op = op, None
    elif op is FIRST_OPERATOR:
        op = None
    if isinstance(subject, str | os.PathLike):
        # An operator's name wins over a folder of that name.
        try:
            find(subject)
        except UlpscopeError as error:
            if not is_saved(as_path(subject)):
                raise UlpscopeError(f"There is no saved sweep at {subject!s:.200}. {error}") from None
            subject = read_saved(as_path(subject))
    return subject, op


def _default_sides(operator: Operator, planned: Sequence[str]) -> list[str]:
    """An environment may be slow to start, so it is only chosen if a saved sweep had it."""
    usable = [*runnable(operator), "exact"]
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


def _plan(subject: Any, expected: Any, op: Any, sides: Any) -> tuple[dict[str, Any], Any]:
    """What the first arguments say: a sweep's plan, or just its "op", and the sides if they are known."""
    if isinstance(subject, list | tuple) and subject:
        return {"op": op}, subject
    if callable(subject) and sides is None:
        return {"op": op}, (subject, "exact" if expected is None else expected)
    if expected is not None or (sides is None and subject is None):
        raise UlpscopeError("Give two functions as (actual, expected, inputs), or an operator with sides=.")
    if subject is not None and op is not None:
        raise UlpscopeError("The first argument says what is computed, and so does op=. Give one of them.")
    if isinstance(subject, Recording):
        return plan_of(subject), sides
    if isinstance(subject, Sweep) and "inputs" in subject.plan:
        raise UlpscopeError(
            f"This sweep's inputs came from {subject.plan['inputs']}. Draw its frame with ulpscope.plots, or "
            "call explore(actual, expected, inputs)."
        )
    return subject.plan if isinstance(subject, Sweep) else {"op": op if subject is None else subject}, sides


def read_settings(
    subject: Any,
    expected: Any,
    inputs: Any,
    *,
    op: Any,
    sides: Any,
    shapes: Any,
    dtypes: Any,
    distribution: str | None,
    scale: float | None,
    params: Mapping[str, Any],
    recordings: Any = (),
    **others: Any,
) -> Settings:
    """`others` are fields of Settings. What is not given comes from a sweep, the example or the operator."""
    plan, sides = _plan(subject, expected, op, sides)
    op, params = plan.get("op"), {**plan.get("params", {}), **params}
    declared = [params.pop("precision")] if "precision" in params else []
    if op is None or callable(op):
        grad = params.pop("grad", None) or False
        if inputs is None:
            inputs, distribution = _default_example(several("sides", sides)), distribution or "normal"
        spec = as_spec(op, {"grad": grad}, inputs)
    else:
        found = find(op, params)
        op, params, grad = found.forward or found, {}, False if found.wrt is None else found.inputs[found.wrt]
        sides = _default_sides(found, plan.get("sides", ())) if sides is None else sides
        spec = as_spec(found, {}, inputs)
    if len(sides := several("sides", sides)) != 2:
        raise UlpscopeError("sides is a pair, (actual, expected). For one side alone, pair it with 'exact'.")
    cells = spec.cells(
        plan.get("shapes") if shapes is None else shapes,
        plan.get("dtypes") if dtypes is None else dtypes,
        plan.get("distributions", [None])[0] if distribution is None else [distribution],
        [plan.get("scales", [1.0])[0] if scale is None else scale],
    )
    example = spec.example
    has_fixed_shapes = example and callable(example.given) and "shape" not in example.takes
    settings = Settings(
        op=op,
        sides=tuple(sides),
        example=example,
        params=params,
        grad=grad,
        shapes=None if has_fixed_shapes else tuple(dict.fromkeys(cell.shape for cell in cells)),
        dtypes=tuple(dict.fromkeys(cell.dtype for cell in cells)),
        distribution=str(cells[0].distribution),
        scale=cells[0].scale,
        recordings=(*([subject] if isinstance(subject, Recording) else ()), *as_recordings(recordings)),
        **others,
    )
    return settings.with_precision(*declared) if declared else settings
