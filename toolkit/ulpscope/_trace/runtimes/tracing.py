"""From a version in another runtime and a torch model to their trace."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import figure, percent
from ulpscope._interpreters.torch.places import is_within
from ulpscope._interpreters.torch.runs import Stepper, Subject, changed
from ulpscope._interpreters.torch.shadows import is_float
from ulpscope._interpreters.version import RunPart, Version
from ulpscope._sides.state import keeping_modules
from ulpscope._trace import thresholds as limits
from ulpscope._trace.alignment import between, corresponds, matched
from ulpscope._trace.judging import removed_share
from ulpscope._trace.logits import agreement
from ulpscope._trace.result import ADVICE, SIDES, Trace, outcome
from ulpscope._trace.scores import MISMATCH, Gap, name_of, sound_score, unit, worst_of
from ulpscope._trace.step import Step
from ulpscope._trace.traced_run import Tensors, TracedRun
from ulpscope._trace.tracing import traced
from ulpscope._trace.versions import _listed as listed

from .lining_up import Lining, Place
from .observation import RESULT, Observation, exact_value, tensors_of


class PartStep(Step):
    """A step of a version that is not eager torch."""

    def export(self, path: Any, *, overwrite: bool = False) -> str:
        raise UlpscopeError(
            f"A reproducer holds torch operations, and this step is one of {self._run.name}. "
            "Its compare() gives both results on the same inputs."
        )


class _Unwatched(Stepper):
    """The run that the user would make, with its fast paths."""

    def interpret(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = changed((args, kwargs), torch.clone)
        with keeping_modules(function):
            return changed(function(*args, **kwargs), torch.clone)


class RealRuns:
    """The real runs of a version and of the torch model."""

    def __init__(self, version: Version, model: TracedRun) -> None:
        self.model, self.theirs = model, model.subject.run(_Unwatched())
        self.real = tensors_of(version.run())
        floats = [x.dtype for x in self.real.values() if x.is_floating_point()]
        self.dtype = max([model.dtype, *floats[:1]], key=unit)
        self.unit, self.limit = unit(self.dtype), sound_score(self.dtype)
        self.labels = matched(self.real, self.theirs)
        self.misfit = self.doubt = ""
        for label, other in self.labels.items():
            if not corresponds(x := self.real[label], y := self.theirs[other]):
                self.misfit = (
                    f"result{other} is {list(x.shape)} in {version.name} and {list(y.shape)} in torch"
                )
            elif not is_float(x) and (share := between({"": x}, {"": y}, self.dtype).overall):
                self.doubt = f"{percent(share)} of the integers in result{other} differ, perhaps at ties"
        alone = [*self.real.keys() - self.labels.keys(), *self.theirs.keys() - self.labels.values()]
        if alone:
            self.doubt = f"only one version gives result{min(alone)}, so it could not be compared"
        self.final = self.gap_of(self.real)

    def gap_of(self, results: Tensors) -> Gap:
        return MISMATCH if self.misfit else between(results, self.theirs, self.dtype)

    def exceeds(self, gap: Gap, own: Gap) -> bool:
        """Whether a gap is more than rounding makes, where torch's own error is `own`."""
        size, rounding = (max(x.roundings(), x.peak / limits.TYPICAL) for x in (gap, own))
        # A version in a narrower format than torch's has that much more rounding.
        allowed = limits.UNEXPLAINED * rounding * self.unit / self.model.unit
        return size == math.inf or size > max(self.limit * self.unit, allowed)

    def shows(self, gap: Gap) -> bool:
        return self.exceeds(gap, self.model.final)


class Observed:
    """A version's parts, each judged on its own inputs."""

    def __init__(self, version: Version, pair: RealRuns) -> None:
        self.version, self.pair, self.name, self.format = version, pair, version.name, name_of(pair.dtype)
        self.seen = seen = Observation(version, scores=True)
        if not any(each.fingerprint and each.part.op != RESULT for each in seen.parts):
            raise UlpscopeError(f"No floating-point step of {version.name} can be observed.")
        self.final = pair.gap_of(seen.results)
        first = len(seen.parts) - len(seen.results)
        parts = {label: first + i for i, label in enumerate(seen.results)}
        fitting = {k: v for k, v in pair.labels.items() if corresponds(seen.results[k], pair.theirs[v])}
        self.lining = Lining(pair.model, seen, pair.dtype, {v: parts[k] for k, v in fitting.items()})
        self.added, self.carried = dict[Place, Gap](), dict[Place, Gap]()
        self.parted: dict[str, list[Place]] = {}
        self.lining.follow(self._judge, seen, wide=True)
        self.lining.follow(self._carry, seen, wide=False, replaces=False)

    def _judge(self, place: Place, exact: Any, value: Any) -> None:
        self.added[place] = gap = between({"": value}, {"": exact}, self.pair.dtype)
        if place in self.lining.pins:
            own = between({"": self.lining.pins[place]}, {"": exact}, self.pair.dtype)
            if self.pair.exceeds(gap, own):
                self.parted.setdefault(self.owner(place), []).append(place)

    def _carry(self, place: Place, own: Any, value: Any) -> None:
        self.carried[place] = between({"": value}, {"": own}, self.pair.dtype)

    def part_at(self, place: Place) -> int:
        return self.seen.origin(self.lining.matches[place].index)

    def owner(self, place: Place) -> str:
        """The module whose code makes a tensor. Of several that ran as one, the named one or their parent."""
        modules = self.lining.lineages[place].modules
        if (named := self.seen.parts[self.part_at(place)].part.module) in modules:
            return str(named)
        # A tensor that torch only passes on was changed by the module that it leaves, or by the caller.
        path = min(modules, default=place.module if place.way == "out" else place.module.rpartition(".")[0])
        while not all(is_within(each, path) for each in modules):
            path = path.rpartition(".")[0]
        return path

    def _experiment(
        self, what: str, replace: Callable[[Observation, int, RunPart], Any]
    ) -> tuple[float, str]:
        after = self.pair.gap_of(Observation(self.version, replace).results)
        share = removed_share(self.final, after, math.inf)[0]
        if share < limits.NO_HELP:
            return share, f"{what} does not help"
        sizes = (each.roundings(self.pair.unit) for each in (self.final, after))
        return share, outcome(what, share, *sizes, of="gap")

    def swap(self, names: Sequence[str]) -> tuple[float, str]:
        """The share of the gap that is gone when these modules give what torch's make of the same inputs."""
        places = {self.lining.matches[place].index: place for name in names for place in self.parted[name]}

        def replace(seen: Observation, index: int, part: RunPart) -> Any:
            if index not in places or not (both := self.lining.both_at(places[index], seen, wide=False)):
                return None
            return self.lining.matches[places[index]].written(both[1], part.value.shape)

        return self._experiment(f"swapping in torch's {listed(list(names))}", replace)

    def correct(self, indices: Sequence[int]) -> tuple[float, str]:
        """The share of the gap that is gone when these parts give what their definition does."""
        nodes = "it" if len(indices) == 1 else f"its {len(indices)} faulty calls"
        what = f"computing {nodes} by the definition in float64"
        return self._experiment(
            what, lambda seen, index, part: exact_value(part) if index in indices else None
        )

    def both(self, index: int, place: Place | None) -> list[Any]:
        """A part's value, and that of torch's module or else of its definition, on the same inputs."""
        found: list[Any] = []

        def keep(seen: Observation, here: int, part: RunPart) -> None:
            if here == index and (exact := exact_value(part)) is not None:
                found.extend([seen.values[index], exact])

        if place:
            found = self.lining.both_at(place, self.seen, wide=True)
        elif not math.isnan(self.seen.parts[index].kernel.strict):
            Observation(self.version, keep)
        if not found:
            raise UlpscopeError(f"Step {index} has no definition, and no counterpart in the torch model.")
        return [found[0], found[1].to(found[0].dtype)]

    def step(self, index: int, module: str, place: Place | None) -> Step:
        seen, rounding = self.seen.parts[index], self.pair.unit
        coarser = max(unit(seen.dtype) / rounding, 1) if seen.fingerprint else 1
        added, at_scale = seen.kernel.strict * coarser, seen.kernel.at_scale * coarser
        if place and math.isnan(added):
            added = at_scale = self.added[place].roundings(rounding)
        return PartStep(
            index=index,
            op=seen.part.op,
            module=module,
            source=seen.part.source,
            dtype=name_of(seen.dtype),
            shape=seen.shape,
            input_dtypes=tuple(dtype for dtype, _ in seen.inputs),
            input_shapes=tuple(shape for _, shape in seen.inputs),
            added=added,
            added_at_scale=at_scale,
            max_ulp=seen.kernel.max_ulp,
            carried=self.carried[place].roundings(rounding) if place in self.carried else math.nan,
            note="it is judged only with its module" if math.isnan(added) else "",
            _run=self,  # type: ignore[arg-type]
            _part=(index,),
            _versions=functools.partial(self.both, index, place),
        )

    @functools.cached_property
    def steps(self) -> tuple[Step, ...]:
        """A part without a name belongs to the module of the next one that has a counterpart."""
        places = {self.part_at(place): place for place in reversed(self.added)}
        found, module = [], ""
        for index, seen in reversed([*enumerate(self.seen.parts)]):
            module = self.owner(places[index]) if index in places else module
            named = seen.part.module
            found.append(self.step(index, module if named is None else named, places.get(index)))
        return tuple(reversed(found))

    def gaps(self) -> dict[str, tuple[float, float]]:
        """By module, in the order they finish: the gap that it adds, and that at its output."""
        added = {name: list[Gap]() for name, _, way, _ in self.lining.lineages if way == "out"} | {"": []}
        carried = {name: list[Gap]() for name in added}
        for place, gap in self.added.items():
            added.setdefault(self.owner(place), []).append(gap)
            if place.way == "out" and place in self.carried:
                carried[place.module].append(self.carried[place])

        def size(gaps: list[Gap] | None) -> float:
            return worst_of(gaps).roundings(self.pair.unit) if gaps else math.nan

        return {name: (size(gaps), size(carried.get(name))) for name, gaps in added.items()}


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


def _best_swap(sizes: dict[str, float], run: Observed) -> tuple[str, float, str]:
    """The module to name, with its experiment: alone, with its likes in other layers, or with all."""
    major = [name for name, size in sizes.items() if size >= max(sizes.values()) / limits.MINOR_GAP]
    order, layers = [*dict.fromkeys([*major, *sizes])], dict[str, list[str]]()
    for name in order:
        layers.setdefault(re.sub(r"\d+", "", name), []).append(name)
    choices = [each for names in layers.values() for each in (names[:1], names)]
    best = (order[0], 0.0, "")
    for names in dict.fromkeys(map(tuple, [*choices[: limits.MOST_SWAPS], order])):
        if best[1] >= (limits.ENOUGH if len(names) < len(order) or len(layers) == 1 else limits.MATTERS):
            break
        if (tried := run.swap(names))[0] >= best[1] + limits.BETTER or not best[2]:
            best = names[0], *tried
    return best


def _formula(run: Observed, notes: list[str]) -> dict[str, Any] | None:
    """The module in which the versions part."""
    if not run.parted:
        return None
    worst = {name: max(places, key=lambda k: run.added[k].roundings()) for name, places in run.parted.items()}
    sizes = {name: run.added[place].roundings() for name, place in worst.items()}
    name, removed, experiment = _best_swap(sizes, run)
    if removed < limits.MATTERS and not run.pair.misfit:
        return None
    place, gap = worst[name], sizes[name] / run.pair.unit
    apart = f"are {figure(gap)} roundings apart" if gap < math.inf else "differ in NaN or infinities"
    reason = f"on the same inputs, {run.name} and torch in float64 {apart}"
    detail, phrase = run.version.describe(name) or ("different code", "")
    if others := [each for each in run.parted if each != name]:
        notes.append(f"they also part in {listed(others)}")
    if len(modules := run.lining.lineages[place].modules) > 1:
        notes.append(
            f"no value between them has a counterpart, so these count as one: {listed(sorted(modules))}"
        )
    return {
        "culprit": run.step(run.part_at(place), name, place),
        "cause": "different_formula",
        "detail": detail,
        "reason": f"{reason}: {phrase}" if phrase else reason,
        "removed": removed,
        "_experiment": experiment,
    }


def _finding(run: Observed, notes: list[str]) -> dict[str, Any] | None:
    return (_kernel_fault(run) or _formula(run, notes)) if run.pair.shows(run.final) else None


def _unblamed(run: Observed, own: Trace, notes: list[str]) -> dict[str, Any]:
    pair, cause, reason = run.pair, "undecided", run.pair.doubt
    if pair.misfit or (pair.shows(pair.final) and pair.shows(run.final)):
        reason = pair.misfit or "the final gap is more than rounding makes, and no swap of a module closes it"
    elif pair.shows(pair.final):
        reason = f"only the real run of {run.name} differs from torch, and its steps cannot be observed"
    elif own.cause != "rounding" and (own.dtype != "float64" or pair.dtype == torch.float64):
        cause, reason = own.cause, f"in the torch model, {own.reason}"
    elif not reason:
        cause = "rounding"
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
        rewritten = None if found else version.optimised()
        if rewritten and (found := _finding(fused := Observed(rewritten, pair), notes)):
            run, found["detail"] = fused, "graph optimisation"
            found["reason"] += f". Without optimisations, {version.name} agrees with torch"
    other = next(each for each in SIDES if each != side)
    if found:
        found["side"] = side
    elif own.culprit and pair.final.roundings(pair.unit) > pair.limit and not pair.shows(pair.final):
        kept = ("culprit", "cause", "detail", "reason", "advice", "widened", "removed", "_experiment")
        found = {name: getattr(own, name) for name in kept} | {"side": other}
    else:
        found = _unblamed(run, own, notes)
    found.setdefault("advice", ADVICE[found.get("detail") or found["cause"]])
    nothing = {
        "culprit": None,
        "detail": "",
        "side": "",
        "widened": (),
        "removed": math.nan,
        "_experiment": "",
    }
    order = 1 if side == "traced" else -1
    results = {k: (pair.real[label], pair.theirs[k])[::order] for label, k in pair.labels.items()}
    base = dataclasses.replace(
        own,
        **nothing | found | agreement(results),
        dtype=run.format,
        final_error=pair.final.roundings(pair.unit),
        reference="the torch model, promoted (float64)",
        notes=tuple(notes),
        steps=run.steps,
    )
    both = {"_misfit": pair.misfit, "_gaps": run.gaps()}
    if side == "traced":
        return dataclasses.replace(base, **both, against=own)
    alone = base if base.side == side else dataclasses.replace(base, **nothing)
    return dataclasses.replace(base, **both, steps=own.steps, against=alone)
