"""Amends the trace of uncompiled code with what the compiled code really gives."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import torch

from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import figure
from ulpscope._compare.compare import compare
from ulpscope._compare.comparison import Comparison
from ulpscope._interpreters.torch.places import is_within
from ulpscope._interpreters.torch.shadows import is_float
from ulpscope._sides.writes import eagerly
from ulpscope._trace import thresholds as limits
from ulpscope._trace.alignment import corresponds, matched
from ulpscope._trace.logits import agreement
from ulpscope._trace.result import ADVICE, NO_CULPRIT, SIDES, Trace
from ulpscope._trace.scores import Gap, name_of, unit
from ulpscope._trace.step import Step
from ulpscope._trace.swaps import listed
from ulpscope._trace.traced_run import Tensors

from .graph import source_of
from .narrowing import Blame, Miscompiled, Narrowing, NotNarrowed, exact_value, gap_between
from .reproducer import export


def _name(node: Any) -> str:
    return str(getattr(node.target, "__name__", node.target))


@dataclass(frozen=True, repr=False, eq=False)
class CompiledStep(Step):
    """The nodes that a backend gets wrong. It keeps their inputs."""

    _fault: Miscompiled = field(kw_only=True)

    def compare(self) -> Comparison:
        segment, inputs, value, *_ = self._fault
        return compare(value, exact_value(segment.subject(inputs)).to(value.dtype))

    def export(self, path: Any, *, overwrite: bool = False) -> str:
        return export(self._fault, self._title(), path, overwrite)

    def _rows(self) -> list[tuple[str, str]]:
        nodes, paths, rows = self._fault.segment.nodes, self._fault.paths, super()._rows()
        if not nodes:
            return [*rows, ("nodes", "none: the value changes as the graph returns it")]
        lines = dict.fromkeys(
            source for node in nodes if (source := source_of(node)) not in ("", self.source)
        )
        names = (_name(node) + (f" in {paths[node]}" if paths[node] != self.module else "") for node in nodes)
        return [*(("source", line) for line in lines), *rows, ("nodes", ", ".join(names))]


def _culprit(fault: Miscompiled, steps: tuple[Step, ...]) -> Step:
    """It takes its index from the uncompiled step that is most like it."""
    module, end, value = fault.module, fault.segment.end, fault.value
    source, inputs = source_of(end), [x for x in fault.inputs if hasattr(x, "dtype")]

    def likeness(step: Step) -> tuple[bool, ...]:
        return (
            step.module == module,
            is_within(step.module, module),
            step.source == source,
            _name(end) in step.op,
        )

    like = max(steps, key=likeness)
    return CompiledStep(
        index=like.index,
        op=_name(end),
        module=module,
        source=source or like.source,
        dtype=name_of(value.dtype),
        shape=tuple(value.shape),
        input_dtypes=tuple(name_of(x.dtype) for x in inputs),
        input_shapes=tuple(tuple(x.shape) for x in inputs),
        added=fault.score,
        added_at_scale=fault.score,
        max_ulp=math.nan,
        carried=math.nan,
        note="",
        _run=like._run,
        _part=(like.index,),
        _fault=fault,
    )


class _RealRun:
    """A version as the user runs it. If any of it is compiled, that is judged beside its eager run."""

    def __init__(self, steps: tuple[Step, ...]) -> None:
        self.run = run = steps[0]._run
        self.steps, self.doubt, self.notes = steps, "", list[str]()
        self.blame: Blame | None = None
        self.results = self._results()
        # `moved` is the relative gap to the eager result.
        self.error, self.is_closer, self.moved = run.error_of(self.results), False, 0.0
        if run.subject.places.compiles:
            self._judge()

    def _results(self) -> Tensors:
        subject = self.run.subject
        try:
            return subject.run_unobserved()
        except Exception as error:  # the backend's own
            if not subject.has_grad or subject.differentiates:
                cause = f"{type(error).__name__}: {error}"
                raise UlpscopeError(f"{subject.name.capitalize()} runs only uncompiled: {cause}") from error
        # With gradients on, a backward graph is compiled too, which a model for inference need not allow.
        subject.has_grad = False
        self.notes.append("compiling fails with gradients on, so it ran under no_grad")
        return self._results()

    @property
    def is_sound(self) -> bool:
        return self._size(self.error) <= self.run.limit

    def _size(self, gap: Gap) -> float:
        return gap.size / self.run.unit

    def _judge(self) -> None:
        run = self.run
        with eagerly():
            eager = run.subject.run_unobserved()
        moved, own = gap_between(self.results, eager, run.dtype), run.error_of(eager)
        ours, theirs, self.moved = self._size(self.error), self._size(own), moved.roundings()
        pairs = zip(self.results.values(), eager.values(), strict=False)
        flips = any(not is_float(x) and not x.equal(y) for x, y in pairs)
        if not self._size(moved) and not flips:
            self.notes.append(
                "the compiled result is the same as the eager one; the steps listed are eager's"
            )
            return
        errors = (figure(each.roundings(run.unit)) for each in (self.error, own))
        text = "the compiled error is {} roundings and the eager one {}; the steps listed are eager's"
        self.notes.append(text.format(*errors))
        self.is_closer = limits.WORSE * self.error.roundings() < own.roundings() and ours < theirs
        is_faulty = flips or ours > max(run.limit, limits.UNEXPLAINED * theirs)
        is_worse = ours > max(limits.LEAST_ERROR, limits.WORSE * theirs)
        if is_faulty or is_worse or min(ours, self._size(moved)) > run.limit:
            narrowing = Narrowing(run, self.results, eager)
            try:
                self.blame = narrowing.blame(is_faulty)
            except NotNarrowed as why:
                self.doubt = f"the compiled result differs from the eager one, and {why}"
            self.notes += narrowing.notes


def _blamed(blame: Blame, side: str, steps: tuple[Step, ...]) -> dict[str, Any]:
    return {
        "culprit": _culprit(blame.faults[0], steps),
        "cause": "precision_loss",
        "detail": "miscompiled",
        "reason": blame.faults[0].evidence,
        "side": side,
        "widened": (),
        "removed": blame.removed,
        "_experiment": blame.experiment,
    }


def _answer(eager: Trace, real: dict[str, _RealRun]) -> dict[str, Any]:
    """The fields of the answer, where that of the uncompiled code does not stand."""
    # Of two differences, the one to name makes more of the gap.
    parts = eager.cause == "different_formula"
    uncompiled = eager.final_error * unit(getattr(torch, eager.dtype)) if parts else 0
    for side, each in real.items():
        if each.blame and each.moved >= uncompiled:
            return _blamed(each.blame, side, each.steps)
    if parts:
        return {}
    if doubt := next((each.doubt for each in real.values() if each.doubt), ""):
        return NO_CULPRIT | {"cause": "undecided", "reason": doubt}
    closer = [side for side, each in real.items() if each.is_closer]
    is_one_model = eager.against is not None and not eager.final_error and len(closer) == 1
    if eager.cause == "undecided" or not (is_one_model or eager.side in closer):
        return {}
    # A step at fault in the eager run is excused only if compiling has mended it.
    if eager.culprit and not any(real[side].is_sound for side in closer):
        return {}
    return NO_CULPRIT | {"cause": "rounding", "detail": "more accurate", "reason": ""}


def _gaps(eager: Trace, first: _RealRun, second: _RealRun) -> dict[str, Any]:
    """The fields that compare two versions. Zeros between their uncompiled modules would say nothing."""
    coarse, labels = (
        max(first.run, second.run, key=lambda run: run.unit),
        matched(first.results, second.results),
    )
    ours, theirs = {k: first.results[k] for k in labels}, {k: second.results[labels[k]] for k in labels}
    final = gap_between(ours, theirs, coarse.dtype).roundings(coarse.unit)
    gaps = dict(eager._gaps) if eager.final_error else dict.fromkeys(eager._gaps, (math.nan, math.nan))
    for fault in (fault for each in (first, second) if each.blame for fault in each.blame.faults):
        gaps[fault.module] = fault.error, math.nan
    gaps[""] = gaps[""][0], final
    results = {k + other: (ours[k], theirs[k]) for k, other in labels.items()}
    fields = {"final_error": final, "_gaps": gaps, **agreement(results, first.run)}
    if not eager._misfit and not all(corresponds(ours[k], theirs[k]) for k in labels):
        fields["_misfit"] = "the compiled result has another shape or kind"
    return fields


def _amended(eager: Trace, real: dict[str, _RealRun]) -> Trace:
    first, notes, fields = real["traced"], [*eager.notes], _answer(eager, real)
    for side, each in real.items():
        own = [*each.notes, each.doubt] if each.doubt and fields.get("reason") != each.doubt else each.notes
        if each.blame and fields.get("side") != side:
            own = [*own, f"{listed([each.blame.faults[0].module])} is miscompiled too"]
        notes += [f"in {SIDES[side]}, {note}" if eager.against else note for note in own]
    if fields:
        fields["advice"] = ADVICE[fields["detail"] or fields["cause"]]
        notes += [f"uncompiled, {eager._headline()}"] if eager.culprit else []
    if eager.against:
        fields |= _gaps(eager, *real.values())
        fields["against"] = _amended(eager.against, {"traced": real["against"]})
    else:
        fields["final_error"] = math.inf if first.run.holds_nan else first.error.roundings(first.run.unit)
    return dataclasses.replace(eager, **fields, notes=tuple(notes))


def as_compiled(eager: Trace) -> Trace:
    traces = zip(SIDES, (eager, eager.against), strict=True)
    return _amended(eager, {side: _RealRun(each.steps) for side, each in traces if each})
