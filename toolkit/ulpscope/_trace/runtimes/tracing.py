"""From a version in another runtime and a torch model to their trace."""

import copy
import dataclasses
import math
from typing import Any

import torch

from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import figure
from ulpscope._interpreters.torch.runs import Subject
from ulpscope._interpreters.version import Version
from ulpscope._trace import thresholds as limits
from ulpscope._trace.alignment import between
from ulpscope._trace.logits import agreement
from ulpscope._trace.result import ADVICE, NO_CULPRIT, SIDES, Trace
from ulpscope._trace.scores import Gap
from ulpscope._trace.swaps import best_swap, listed
from ulpscope._trace.traced_run import TracedRun
from ulpscope._trace.tracing import traced

from .naming import what_differs
from .observed import Observed, RealRuns


def _kernel_fault(run: Observed) -> dict[str, Any] | None:
    """An operator that is far from its own definition, if that matters to the result."""
    faulty: dict[str, list[int]] = {}
    for index, each in enumerate(run.seen.parts):
        if each.kernel.at_scale > each.kernel.limit:
            faulty.setdefault(each.part.op, []).append(index)
    for indices in [*faulty.values()][: limits.MOST_TRIED]:
        removed, experiment = run.correct(indices)
        if removed >= limits.MATTERS:
            index = max(indices, key=lambda index: run.seen.parts[index].kernel.at_scale)
            kernel = run.seen.parts[index].kernel
            return {
                "culprit": run.step(index, run.steps[index].module, None),
                "cause": "precision_loss",
                "detail": "faulty kernel",
                "reason": f"on its own inputs it is {figure(kernel.at_scale)} roundings from its definition, "
                f"where a sound kernel stays within {figure(kernel.limit)}",
                "widened": tuple(indices),
                "removed": removed,
                "_experiment": experiment,
            }
    return None


def _formula(run: Observed, notes: list[str], needs_name: bool = False) -> dict[str, Any] | None:
    """The module in which the versions part."""
    if not run.parted:
        return None
    worst = {name: max(places, key=lambda k: run.added[k].roundings()) for name, places in run.parted.items()}
    name, removed, experiment = best_swap({name: run.added[place] for name, place in worst.items()}, run.swap)
    if removed < limits.MATTERS and not run.pair.misfit:
        return None
    place, others = worst[name], [each for each in run.parted if each != name]
    gap = run.added[place].roundings(run.pair.unit)
    apart = f"are {figure(gap)} roundings apart" if gap < math.inf else "differ in NaN or infinities"
    reason = f"on the same inputs, {run.name} and torch in float64 {apart}"
    module, detail, phrase = what_differs(run, place, name)
    if not phrase and (needs_name or run.latitude(place)):
        return None
    if others:
        notes.append(f"they also part in {listed(others)}")
    if len(fused := run.lining.lineages[place].modules) > 1:
        notes.append(f"{run.name} has no value between {listed(sorted(fused))}, so they are judged as one")
    if run.seen.parts[run.part_at(place)].part.module is None:
        notes.append("its steps have no names, so one between two modules counts with the later module")
    return {
        "culprit": run.step(run.part_at(place), module, place),
        "cause": "precision_loss" if detail == "rounded weights" else "different_formula",
        "detail": detail,
        "reason": f"{reason}: {phrase}" if phrase else reason,
        "removed": removed,
        "_experiment": experiment,
    }


def _slight_formula(run: Observed, notes: list[str]) -> dict[str, Any] | None:
    """A difference that rounding could make, as another eps does. It counts only if an edit reproduces it."""
    pair, places = run.pair, [place for place, gap in run.added.items() if run.pair.exceeds(gap, Gap())]
    if not places or run.final.roundings() < limits.TIED * pair.model.final.roundings():
        return None
    worst = max(places, key=lambda place: run.added[place].roundings())
    if not what_differs(run, worst, run.owner(worst)).phrase:
        return None
    slight = copy.copy(run)
    slight.parted = {}
    for place in places:
        slight.parted.setdefault(run.owner(place), []).append(place)
    return _formula(slight, notes, needs_name=True)


def _finding(run: Observed, notes: list[str]) -> dict[str, Any] | None:
    return (_kernel_fault(run) or _formula(run, notes)) if run.pair.shows(run.final) else None


def _is_torchs_fault(pair: RealRuns, own: Trace) -> bool:
    """Whether the torch model has a faulty step, whose error is a large gap's main part."""
    gap, error = pair.final.roundings(pair.unit), pair.model.final.roundings(pair.unit)
    matters = own.removed >= limits.MATTERS or error == math.inf
    return bool(own.culprit) and matters and pair.limit < gap <= limits.TIED * error


def _unexplained(run: Observed) -> str:
    """Why a gap that shows has no culprit."""
    pair, places = run.pair, (place for each in run.parted.values() for place in each)
    if latitude := next(filter(None, map(run.latitude, places)), ""):
        return f"they part where {latitude}, so both may be right"
    if pair.shows(between(pair.theirs, pair.model.outputs, pair.dtype)):
        return "the torch model gives another result once it is uncompiled and unfused, so trace it alone"
    what = "the final gap" if pair.exceeds(pair.final, pair.model.final) else "the gap in small elements"
    return f"{what} is more than rounding makes, and no swap of a module closes it"


def _unblamed(run: Observed, own: Trace, notes: list[str]) -> dict[str, Any]:
    pair, cause, reason = run.pair, "undecided", run.pair.doubt
    if pair.misfit or (pair.shows(pair.final) and pair.shows(run.final)):
        reason = pair.misfit or _unexplained(run)
        last = next(reversed(run.lining.matches), None)
        if pair.misfit and last and last.module and not run.parted:
            reason += f". They agree as far as the {last.way}put of {last.module}"
    elif pair.shows(pair.final):
        reason = f"only the real run of {run.name} differs from torch, and its steps cannot be observed"
    elif (
        own.cause != "rounding"
        and not own.culprit
        and (own.dtype != "float64" or pair.dtype == torch.float64)
    ):
        cause, reason = own.cause, f"in the torch model, {own.reason}"
    elif not reason:
        cause = "rounding"
    if own.culprit:
        notes.append(f"traced alone, the torch model has a finding: {own.detail}, {own.culprit._title()}")
    if run.parted:
        slight = "" if pair.shows(pair.final) else ", but that barely shows in the result"
        notes.append(f"they part in {listed([*run.parted])}{slight}")
    return {"cause": cause, "reason": reason}


def across(version: Version, subject: Subject, side: str) -> Trace:
    """`side` says which of the two arguments the version was: "traced" or "against"."""
    if not (model := TracedRun(subject)).repeats:
        raise UlpscopeError(
            "The torch model gives another result each time it runs, so the two cannot be lined up. "
            "If it keeps state, such as a cache, build that inside the function."
        )
    own, pair = traced(model), RealRuns(version, model)
    run, notes = Observed(version, pair), list[str]()
    found = _finding(run, notes) if pair.shows(pair.final) else None
    if pair.shows(moved := between(run.seen.results, pair.real, pair.dtype)):
        size = figure(moved.roundings(pair.unit))
        notes.append(f"observing {version.name} step by step changes its result by {size} roundings")
        is_optimised = pair.shows(pair.final) and not pair.shows(run.final)
        rewritten = version.optimised() if is_optimised else None
        if rewritten and (found := _finding(fused := Observed(rewritten, pair), notes)):
            run, found["detail"] = fused, "graph optimisation"
            found["reason"] += f". Without optimisations, {version.name} agrees with torch"
    if not found and not pair.shows(moved):
        found = _slight_formula(run, notes)
    other = next(each for each in SIDES if each != side)
    if found:
        found["side"] = side
    elif _is_torchs_fault(pair, own):
        found = own._finding(other)
    else:
        found = _unblamed(run, own, notes)
    found.setdefault("advice", ADVICE[found.get("detail") or found["cause"]])
    order = 1 if side == "traced" else -1
    results = {label + k: (pair.real[label], pair.theirs[k])[::order] for label, k in pair.labels.items()}
    base = dataclasses.replace(
        own,
        **NO_CULPRIT | found | agreement(results, model),
        dtype=run.format,
        final_error=pair.final.roundings(pair.unit),
        reference="the torch model, promoted (float64)",
        notes=tuple(notes),
        steps=run.steps,
    )
    both: dict[str, Any] = {"_misfit": pair.misfit, "_gaps": run.gaps()}
    if side == "traced":
        return dataclasses.replace(base, **both, against=own)
    alone = base if base.side == side else dataclasses.replace(base, **NO_CULPRIT)
    return dataclasses.replace(base, **both, steps=own.steps, against=alone)
