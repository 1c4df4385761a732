"""From a function and its inputs to its trace."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ulpscope._arrays.convert import framework_of, to_array
from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import count, percent
from ulpscope._interpreters.torch.runs import Subject, changed
from ulpscope._interpreters.traits import Trait
from ulpscope._sides.tensors import convert

from .judging import Experiment, judge
from .recorder import Row
from .result import ADVICE, Trace, outcome
from .scores import name_of, unit
from .step import Step
from .traced_run import TracedRun

REFERENCE = "promoted (float64), which shares the function's own formula"


def subject_of(function: Any, inputs: Any, name: str = "the function") -> Subject:
    if not callable(function) or isinstance(function, type):
        raise UlpscopeError(f"trace() takes a torch function or module, not {function!r:.60}.")
    args, kwargs = (), {}
    if isinstance(inputs, Mapping):
        kwargs = dict(inputs)
    else:
        args = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    for each in (*args, *kwargs.values()):
        if isinstance(each, torch.Tensor) and each.is_meta:
            raise UlpscopeError("An input is on the meta device, so it has no values to follow.")
    args, kwargs = tuple(map(_unowned, args)), {key: _unowned(each) for key, each in kwargs.items()}
    args, kwargs = changed((args, kwargs), _as_tensor)
    return Subject(function, args, kwargs, name)


def _unowned(value: Any) -> Any:
    return value if framework_of(value) in (None, "torch") else to_array(value)


def _as_tensor(value: Any) -> Any:
    return convert(to_array(value).copy(), "torch") if isinstance(value, np.ndarray) else value


def _note(row: Row) -> str:
    if row.blind or row.truncation:
        return row.blind or row.truncation
    if row.makes:
        return f"it {row.event}"
    if row.carried.unmatched:
        return f"{row.carried.unmatched:,} NaN or infinity that the promoted run does not share"
    if not row.is_float and row.carried.overall:
        return f"{percent(row.carried.overall)} of its results differ in the promoted run"
    if Trait.NOT_UNIQUE in row.traits:
        return "its result may have several right forms"
    return "float64 has no wider reference" if math.isnan(row.scores.strict) else ""


def _step(run: TracedRun, row: Row) -> Step:
    # A step that rounds to a narrower format is held to the working one.
    coarser = max(unit(row.dtype) / run.unit, 1) if row.is_float else 1
    return Step(
        index=row.index,
        op=row.key.op,
        module=row.key.module,
        source=row.key.source,
        dtype=name_of(row.dtype or "none"),
        shape=row.shape,
        input_dtypes=tuple(name_of(dtype) for dtype, _ in row.inputs),
        input_shapes=tuple(shape for _, shape in row.inputs),
        added=math.inf if row.makes else row.scores.strict * coarser,
        added_at_scale=math.inf if row.makes else row.scores.at_scale * coarser,
        max_ulp=row.max_ulp,
        carried=row.carried.roundings(run.unit) if row.is_float else math.nan,
        note=_note(row),
        _run=run,
        _part=(row.index,),
    )


def _described(run: TracedRun, tried: Experiment) -> str:
    if tried.after is None:
        return f"none could be made, since {run.obstacle}"
    modules = {run.rows[max(part)].key.module for part in tried.parts}
    what = "widening this step" if len(tried.steps) == 1 else f"widening {count(len(tried.steps), 'step')}"
    if len(modules) > 1:
        what += f", in the {len(modules)} modules that run this line,"
    before, after = (getattr(each, tried.measure) for each in (run.final, tried.after))
    if tried.measure == "unmatched":
        return outcome(what, tried.removed, before, after, "NaN or infinities")
    if tried.suspect.proven and tried.suspect.row.makes and not tried.removed:
        return f"{what} does not help"
    where = "roundings in a quarter of the elements" if tried.measure == "typical" else "roundings"
    return outcome(what, tried.removed, before / run.unit, after / run.unit, where)


def traced(run: TracedRun) -> Trace:
    conclusion, steps = judge(run), tuple(_step(run, row) for row in run.rows)
    culprit = None
    if tried := conclusion.blamed:
        culprit = dataclasses.replace(steps[tried.suspect.row.index], _part=tuple(sorted(tried.parts[0])))
    return Trace(
        culprit=culprit,
        cause=conclusion.cause,
        detail=tried.suspect.detail if tried else "",
        reason=conclusion.reason,
        advice=ADVICE[tried.suspect.detail if tried else conclusion.cause],
        dtype=run.format,
        final_error=math.inf if run.holds_nan else run.final.roundings(run.unit),
        widened=tuple(sorted(tried.steps)) if tried and tried.after else (),
        removed=tried.removed if tried else math.nan,
        diverges=run.diverges,
        reference=REFERENCE,
        notes=tuple(conclusion.notes),
        steps=steps,
        side="traced" if tried else "",
        _experiment=_described(run, tried) if tried else "",
    )
