"""A version in another runtime beside a torch model: their real runs, and what each part adds to the gap."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import percent
from ulpscope._interpreters.torch.places import common_parent
from ulpscope._interpreters.torch.shadows import is_float
from ulpscope._interpreters.version import RunPart, Version
from ulpscope._trace import thresholds as limits
from ulpscope._trace.alignment import between, corresponds, matched
from ulpscope._trace.scores import MISMATCH, Gap, name_of, sound_score, unit, worst_of
from ulpscope._trace.step import Step
from ulpscope._trace.swaps import gap_removed, listed
from ulpscope._trace.traced_run import Tensors, TracedRun

from .lining_up import Lining, Place
from .observation import RESULT, Observation, exact_value, tensors_of


class PartStep(Step):
    """A step of a version that is not eager torch."""

    def export(self, path: Any, *, overwrite: bool = False) -> str:
        raise UlpscopeError(
            "A reproducer holds torch operations, and this step is one of another runtime. "
            "Its compare() gives both results on the same inputs."
        )


class RealRuns:
    """The real runs of a version and of the torch model."""

    def __init__(self, version: Version, model: TracedRun) -> None:
        # The other runtime only infers, and a graph for the backward pass would keep every step's result.
        model.subject.has_grad = model.subject.differentiates
        self.model, self.theirs = model, model.subject.run_unobserved()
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
        """Between results, many small elements that are far off count too."""
        return self.exceeds(Gap(gap.size), Gap(self.model.final.size))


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
        # By place: the gap on the same inputs, that between the runs, and torch's own error there.
        self.added, self.carried, self.own = dict[Place, Gap](), dict[Place, Gap](), dict[Place, Gap]()
        self.parted: dict[str, list[Place]] = {}
        # An export leaves out a result that nothing reads, so its namesake would be another value.
        self._read = frozenset().union(*(each.sources for each in self.lining.lineages.values()))
        self.lining.follow(self._judge, seen, wide=True)
        self.lining.follow(self._carry, seen, wide=False, replaces=False)

    def _judge(self, place: Place, exact: Any, value: Any) -> None:
        self.added[place] = gap = between({"": value}, {"": exact}, self.pair.dtype)
        if place in self.lining.pins:
            self.own[place] = own = between({"": self.lining.pins[place]}, {"": exact}, self.pair.dtype)
            if self.pair.exceeds(gap, own) and (place in self._read or not place.module):
                self.parted.setdefault(self.owner(place), []).append(place)

    def _carry(self, place: Place, own: Any, value: Any) -> None:
        self.carried[place] = between({"": value}, {"": own}, self.pair.dtype)

    def part_at(self, place: Place) -> int:
        return self.seen.origin(self.lining.matches[place].part)

    def owner(self, place: Place) -> str:
        """The module whose code makes a tensor. Of several that ran as one, the named one or their parent."""
        modules = self.lining.lineages[place].modules
        if (named := self.seen.parts[self.part_at(place)].part.module) in modules:
            return str(named)
        return common_parent(modules or [place.holder])

    def latitude(self, place: Place) -> str:
        """A step on the way to a place that each runtime may do in its own way, if there is one."""
        rows = (row for row in self.pair.model.rows if row.key.module in self.lining.lineages[place].modules)
        return next((f"{row.place} {row.latitude}" for row in rows if row.latitude), "")

    def _experiment(
        self, what: str, replace: Callable[[Observation, int, RunPart], Any]
    ) -> tuple[float, str]:
        after = self.pair.gap_of(Observation(self.version, replace).results)
        return gap_removed(what, self.final, after, self.pair.unit)

    def swap(self, names: Sequence[str]) -> tuple[float, str]:
        """The share of the gap that is gone when these modules give what torch's make of the same inputs."""
        places = {self.lining.matches[place].part: place for name in names for place in self.parted[name]}

        def replace(seen: Observation, index: int, part: RunPart) -> Any:
            if index not in places or not (both := self.lining.both_at(places[index], seen, wide=False)):
                return None
            return self.lining.matches[places[index]].written(both[1], part.value.shape)

        return self._experiment(f"swapping in torch's result for {listed(names)}", replace)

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
        names = [*(place.module for place in self.lining.lineages if place.way == "out"), ""]
        added, carried = ({name: list[Gap]() for name in names} for _ in range(2))
        for place, gap in self.added.items():
            added.setdefault(self.owner(place), []).append(gap)
            if place.way == "out" and place in self.carried:
                carried[place.module].append(self.carried[place])

        def size(gaps: list[Gap] | None) -> float:
            return worst_of(gaps).roundings(self.pair.unit) if gaps else math.nan

        return {name: (size(gaps), size(carried.get(name))) for name, gaps in added.items()}
