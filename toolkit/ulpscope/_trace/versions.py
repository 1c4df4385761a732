"""Judges two versions of a model: where they part, and whether that is a fault or another formula."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import count, figure
from ulpscope._interpreters.torch.places import is_within
from ulpscope._interpreters.torch.runs import Subject, changed

from . import thresholds as limits
from .alignment import between
from .differences import VersionPair
from .logits import agreement
from .pieces import matched
from .result import ADVICE, NO_CULPRIT, SIDES, Trace
from .scores import Gap, unit
from .swaps import best_swap, gap_removed, listed
from .traced_run import TracedRun
from .tracing import traced

# Tries some modules, and gives the share of the final gap that is then gone, with its description.
Experiment = Callable[[VersionPair, list[str]], tuple[float, str]]


def _dtype_of(function: Any) -> Any:
    weights = function.parameters() if isinstance(function, torch.nn.Module) else ()
    return next((each.dtype for each in weights if each.is_floating_point()), None)


def _converted(subject: Subject, other: Subject) -> Subject:
    """Inputs in the other version's format are cast to this one's."""
    own, theirs = _dtype_of(subject.function), _dtype_of(other.function)
    if own is None or own == theirs:
        return subject
    args, kwargs = changed((subject.args, subject.kwargs), lambda x: x.to(own) if x.dtype == theirs else x)
    return Subject(subject.function, args, kwargs, subject.name)


def _swap(pair: VersionPair, names: list[str]) -> tuple[float, str]:
    """The share of the final gap that is gone when the first version runs the second's modules."""
    try:
        after = pair.gap_to_b(pair.alignment.with_swapped(names))
    except Exception as error:  # the model's own, since its parts need not fit the other's
        return math.nan, f"none could be made, since the modules cannot be swapped ({type(error).__name__})"
    return gap_removed(
        f"swapping in the second version's {listed(names)}", pair.final, after, pair.coarse.unit
    )


def _correct(pair: VersionPair, names: list[str]) -> tuple[float, str]:
    """The share that is gone without what these modules add. A swap cannot change how they are called."""
    lined = pair.alignment
    try:
        after = between(lined.with_corrected(names), lined.leader.outputs, pair.coarse.dtype)
    except Exception as error:  # the model's own, if other values lead it elsewhere
        return math.nan, f"none could be made, since the corrected run raised {type(error).__name__}"
    return gap_removed(
        f"taking out the difference made in {listed(names)}", pair.final, after, pair.coarse.unit
    )


def _best(pair: VersionPair, parted: list[str], experiment: Experiment) -> tuple[str, float, str]:
    def tried(names: list[str]) -> tuple[float, str]:
        return (math.nan, "") if "" in names or pair.misfit else experiment(pair, names)

    return best_swap({name: pair.added[name] for name in parted}, tried)


def _formula(pair: VersionPair, base: Trace, parted: list[str]) -> Trace | None:
    """The module that differs, if those that differ matter to the result."""
    shared, in_pieces = all(map(pair.shares, filter(None, parted))), pair.alignment.in_pieces
    name, removed, experiment = _best(pair, parted, _correct if shared else _swap)
    # Two copies of a model may differ in their code or weights, or only in how they are called.
    by_call = in_pieces and (shared or not removed >= limits.MATTERS)
    if by_call and not shared:
        name, removed, experiment = _best(pair, parted, _correct)
    if removed < limits.MATTERS and pair.a.dtype != pair.b.dtype and not pair.is_unexplained:
        return None
    detail, side, row = pair.how_called(name) if by_call else pair.how(name)
    assert base.against
    steps = base.steps if side == "traced" else base.against.steps
    fallback = (step for step in reversed(steps) if is_within(step.module, name))
    step = steps[row.index] if row else next(fallback, steps[-1])
    gap = pair.added[name].roundings(pair.coarse.unit)
    apart = f"are {figure(gap)} roundings apart" if gap < math.inf else "differ in NaN or infinities"
    apart = "give different kinds of result" if pair.misfit and not name else apart
    reason = f"on the same inputs and in float64, the two versions of it {apart}"
    if by_call:
        reason = f"on the same first input and in float64, its results in pieces and whole {apart}"
        if piece := pair.alignment.first_piece(name):
            reason += f", first in {piece}"
        if pair.uses_training_mode(name):
            reason += ". It is in training mode"
    if trains := pair.trains(name):
        reason += f". Only {SIDES[trains]} is in training mode"
    notes = [f"they also part in {listed(others)}"] if (others := [x for x in parted if x != name]) else []
    if not row:
        notes.append("no one operation shows the difference, so the step is only the module's last")
    both = functools.partial(pair.alignment.furthest_apart, name)
    return dataclasses.replace(
        base,
        culprit=dataclasses.replace(step, module=name, _versions=both),
        cause="precision_loss" if detail == "rounded weights" else "different_formula",
        detail=detail,
        reason=reason,
        advice=ADVICE[detail],
        removed=removed,
        notes=(*base.notes, *notes),
        side=side,
        _experiment=experiment,
    )


def _own_fault(base: Trace, own: dict[str, Trace]) -> Trace | None:
    """A step at fault within one version. The larger error explains more of the gap."""
    faulty = {side: each for side, each in own.items() if each.culprit}
    if not faulty:
        return None
    side = max(faulty, key=lambda side: faulty[side].final_error * unit(getattr(torch, faulty[side].dtype)))
    notes = [f"in {SIDES[key]}, {each._headline()}" for key, each in faulty.items() if key != side]
    return dataclasses.replace(
        base, **faulty[side]._finding(side), notes=(*base.notes, *faulty[side].notes, *notes)
    )


def _unblamed(pair: VersionPair, base: Trace, own: dict[str, Trace], parted: list[str]) -> Trace:
    cause, reason = "rounding", ""
    # A float64 version needs no clearing beside a narrower one.
    judged = {side: each for side, each in own.items() if each.dtype != "float64" or base.dtype == "float64"}
    for kind in ("ill_conditioned", "undecided"):
        if side := next((side for side, each in judged.items() if each.cause == kind), None):
            cause, reason = kind, f"in {SIDES[side]}, {own[side].reason}"
    if cause == "rounding" and pair.doubt:
        cause, reason = "undecided", pair.doubt
    elif cause == "rounding" and pair.is_unexplained:
        cause = "undecided"
        reason = "the final gap is larger than their own rounding errors, and no module explains it"
    notes = [f"they part in {listed(parted)}, but that barely shows in the result"] if parted else []
    slight = [
        name for name, gap in pair.added.items() if gap.overall > limits.SAME_FORMULA and name not in parted
    ]
    if slight and pair.a.dtype == pair.b.dtype:
        notes.append(f"another formula or other weights, within rounding of the first: {listed(slight)}")
    all_notes = (*base.notes, *notes)
    return dataclasses.replace(base, cause=cause, reason=reason, advice=ADVICE[cause], notes=all_notes)


def lined_up(first: Subject, second: Subject) -> Trace:
    a, b = TracedRun(_converted(first, second)), TracedRun(_converted(second, first))
    for each in (a, b):
        if not each.repeats:
            raise UlpscopeError(
                f"{each.subject.name.capitalize()} gives another result each time it runs, so the two "
                "cannot be lined up. If it keeps state, such as a cache, build that inside the function."
            )
    own, pair = {"traced": traced(a), "against": traced(b)}, VersionPair(a, b)
    rounding, notes = pair.coarse.unit, []
    ours, theirs = pair.alignment.called
    unpaired = {
        "of the first version only": ours - theirs,
        "of the second version only": theirs - ours,
        "whose calls could not be lined up": (ours & theirs) - pair.names,
    }
    for which, names in unpaired.items():
        if names:
            notes.append(
                f"{count(len(names), 'module')} {which}, counted with the parent: {listed(sorted(names))}"
            )
    if any(x.dtype != y.dtype for x, y in zip(a.subject.inputs, b.subject.inputs, strict=True)):
        notes.append("the inputs were cast to each version's format")
    labels = matched(a.outputs, b.outputs)
    results = {k + other: (a.outputs[k], b.outputs[other]) for k, other in labels.items()}
    base = dataclasses.replace(
        own["traced"],
        **agreement(results, a),
        **NO_CULPRIT,
        dtype=pair.coarse.format,
        final_error=pair.final.roundings(rounding),
        diverges=a.diverges or b.diverges,
        notes=tuple(notes),
        against=own["against"],
        _misfit=pair.misfit,
        _gaps={
            name: (pair.added.get(name, Gap()).roundings(rounding), gap.roundings(rounding))
            for name, gap in pair.carried.items()
        },
    )
    parted = pair.parted()
    formula = _formula(pair, base, parted) if parted and pair.shows else None
    fault = _own_fault(base, own)
    if formula and fault:
        formula = dataclasses.replace(formula, notes=(*formula.notes, fault._headline()))
    return formula or fault or _unblamed(pair, base, own, parted)
