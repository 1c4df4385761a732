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

from .evidence import Evidence
from .judging import Trial, judge
from .recorder import Row
from .result import ADVICE, Trace, outcome
from .scores import Gap, name_of, unit
from .step import Step

REFERENCE = "promoted (float64), which shares the function's own formula"


def _tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        array = to_array(value)
        bits = torch.from_numpy(array.reshape(-1).copy().view(np.uint8))
        return bits.view(getattr(torch, array.dtype.name)).reshape(array.shape)
    return value


def subject_of(function: Any, inputs: Any, name: str = "the function") -> Subject:
    if not callable(function) or isinstance(function, type):
        raise UlpscopeError(f"trace() takes a torch function or module, not {function!r:.60}.")
    args, kwargs = (), {}
    if isinstance(inputs, Mapping):
        kwargs = dict(inputs)
    else:
        args = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    for each in (*args, *kwargs.values()):
        if (framework := framework_of(each)) not in (None, "torch"):
            raise UlpscopeError(f"trace() follows torch operations only, but an input is from {framework}.")
        if isinstance(each, torch.Tensor) and each.is_meta:
            raise UlpscopeError("An input is on the meta device, so it has no values to follow.")
    args, kwargs = changed((args, kwargs), _tensor)
    return Subject(function, args, kwargs, name)


def _note(row: Row) -> str:
    if row.blind or row.cut:
        return row.blind or row.cut
    if row.born:
        return "it overflows" if row.born == "overflow" else f"it makes {row.born}"
    if row.carried.unmatched:
        return f"{row.carried.unmatched:,} NaN or infinity that the promoted run does not share"
    if not row.is_float and row.carried.overall:
        return f"{percent(row.carried.overall)} of its results differ in the promoted run"
    if not row.is_unique:
        return "its result may have several right forms"
    return "float64 has no wider reference" if math.isnan(row.scores.strict) else ""


def _step(evidence: Evidence, row: Row) -> Step:
    # A step that rounds to a narrower format is held to the working one.
    coarser = max(unit(row.dtype) / evidence.unit, 1) if row.is_float else 1
    module, source, op, _ = row.key
    return Step(
        row.index,
        op,
        module,
        source,
        name_of(row.dtype or "none"),
        row.shape,
        tuple(name_of(dtype) for dtype, _ in row.inputs),
        tuple(shape for _, shape in row.inputs),
        math.inf if row.born else row.scores.strict * coarser,
        math.inf if row.born else row.scores.at_scale * coarser,
        row.max_ulp,
        size_of(row.carried, evidence.unit) if row.is_float else math.nan,
        _note(row),
        _evidence=evidence,
        _part=(row.index,),
    )


def size_of(gap: Gap, unit: float) -> float:
    return math.inf if gap.unmatched else gap.overall / unit


def _experiment(evidence: Evidence, trial: Trial) -> str:
    if trial.after is None:
        return f"none could be made, since {evidence.obstacle}"
    modules = {evidence.rows[max(part)].key[0] for part in trial.parts}
    what = "widening this step" if len(trial.steps) == 1 else f"widening {count(len(trial.steps), 'step')}"
    if len(modules) > 1:
        what += f", in the {len(modules)} modules that run this line,"
    before, after = (getattr(each, trial.measure) for each in (evidence.final, trial.after))
    if trial.measure == "unmatched":
        return outcome(what, trial.removed, before, after, "NaN or infinities")
    if trial.suspect.proven and evidence.rows[trial.suspect.step].born and not trial.removed:
        return f"{what} does not help"
    where = "roundings in a quarter of the elements" if trial.measure == "typical" else "roundings"
    return outcome(what, trial.removed, before / evidence.unit, after / evidence.unit, where)


def traced(evidence: Evidence) -> Trace:
    finding = judge(evidence)
    steps, trial = tuple(_step(evidence, row) for row in evidence.rows), finding.trial
    return Trace(
        dataclasses.replace(steps[trial.suspect.step], _part=tuple(sorted(trial.parts[0])))
        if trial
        else None,
        finding.cause,
        trial.suspect.detail if trial else "",
        trial.suspect.evidence if trial else finding.reason,
        ADVICE[trial.suspect.detail if trial else finding.cause],
        evidence.format,
        math.inf if evidence.holds_nan else size_of(evidence.final, evidence.unit),
        tuple(sorted(trial.steps)) if trial and trial.after else (),
        trial.removed if trial else math.nan,
        evidence.diverges,
        REFERENCE,
        tuple(finding.notes),
        steps,
        side="traced" if trial else "",
        _experiment=_experiment(evidence, trial) if trial else "",
    )
