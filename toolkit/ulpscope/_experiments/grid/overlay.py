"""Recorded results as rows beside the explorer's own."""

from typing import Any

from ulpscope._common.errors import UlpscopeError
from ulpscope._experiments.sweep import trial_rows
from ulpscope._experiments.tolerance.evidence import Track
from ulpscope._operators.distributions import Cell
from ulpscope._sides.recording import Recording
from ulpscope._sides.side import Inputs
from ulpscope._verdict.operator_spec import OperatorSpec
from ulpscope._verdict.trial import Spec, Trial


def overlay(recording: Recording, spec: Spec, cell: Cell, draws: int, track: Track) -> list[dict[str, Any]]:
    """The first `draws` recorded cases of the cell, measured here against the exact result."""
    cases = [
        case
        for case in (recording._of(spec.op) if isinstance(spec, OperatorSpec) else ())
        if case.origin and case.origin[0] == cell and case.origin[2] < draws
    ]
    sides = [spec.side(recording[name]) for name in recording.sides] if cases else []
    rows = []
    for index in track(range(len(cases)), len(cases), recording.name):
        case = cases[index]
        assert case.origin
        trial = Trial(spec, sides, Inputs.of(case.inputs))
        rows += trial_rows(trial, [side.name for side in sides], case.origin)
    return rows


def plan_of(recording: Recording) -> dict[str, Any]:
    """Settings under which the explorer shows the recording's first kind of case."""
    cases = [case for case in recording._cases.values() if case.origin]
    if not cases:
        raise UlpscopeError(
            f"{recording.name} holds no cases of a sweep, which the explorer could draw again. Use it as a "
            "side of diagnose(), or give it to calibrate() as recordings=."
        )
    first = cases[0]
    origins = [c.origin for c in cases if c.origin and (c.op, c.params) == (first.op, first.params)]
    lead = origins[0][0]
    cells = [
        cell for cell, _, _ in origins if (cell.distribution, cell.scale) == (lead.distribution, lead.scale)
    ]
    return {
        "op": first.op,
        "params": dict(first.params),
        "sides": [about["backend"] for about in recording.sides.values()],
        "shapes": list(dict.fromkeys(cell.shape for cell in cells)),
        "dtypes": list(dict.fromkeys(cell.dtype for cell in cells)),
        "distributions": [lead.distribution],
        "scales": [lead.scale],
    }
