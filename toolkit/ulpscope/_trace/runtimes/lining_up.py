"""Finds, for each tensor that enters or leaves a torch module, its counterpart in another runtime.

The torch model runs with each such tensor replaced by its counterpart, so no difference travels on. Most
counterparts are the same value to within rounding. Where none is, the versions part or the runtime has fused
the value away. A name then says which value is meant; without one, a guess stands if a later tensor matches.
"""

import itertools
import math
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ulpscope._interpreters.torch.calls import Call
from ulpscope._interpreters.torch.interpreter import unwatched
from ulpscope._interpreters.torch.places import StepKey, is_within
from ulpscope._interpreters.torch.runs import EndRun, changed, labelled
from ulpscope._interpreters.torch.shadows import is_dense, put, widened
from ulpscope._trace import thresholds as limits
from ulpscope._trace.alignment import Crossing, between, modules_of, watch
from ulpscope._trace.scores import Gap, sound_score, unit
from ulpscope._trace.traced_run import Tensors, TracedRun
from ulpscope._trace.widening import Widened
from ulpscope._verdict.thresholds import FAULT_FACTOR

from .observation import Observation, Shelf, fingerprint


class Place(NamedTuple):
    """One tensor of a crossing. The model's results leave the module ""."""

    module: str
    turn: int
    way: str
    label: str

    @property
    def holder(self) -> str:
        """The module that hands the tensor over."""
        return self.module if self.way == "out" else self.module.rpartition(".")[0]


class Match(NamedTuple):
    part: int
    # The order of the part's axes that gives torch's, or () if it is at most reshaped.
    axes: tuple[int, ...] = ()

    def read(self, seen: Observation, shape: Any) -> Any:
        x = seen.values[self.part]
        return x.permute(self.axes) if self.axes else x.reshape(shape)

    def shape(self, seen: Observation) -> tuple[int, ...]:
        """The part's, with its axes in torch's order."""
        own = seen.parts[self.part].shape
        return tuple(own[axis] for axis in self.axes) or own

    def written(self, x: Any, shape: Any) -> Any:
        """A tensor of torch's in the part's layout."""
        return x.permute([*map(self.axes.index, range(x.ndim))]) if self.axes else x.reshape(shape)


class Lineage(NamedTuple):
    """What a tensor has come through since the last values that were replaced."""

    # The places of those values, the places without a counterpart since, and the modules whose code ran.
    sources: frozenset[Place] = frozenset()
    passed: frozenset[Place] = frozenset()
    modules: frozenset[str] = frozenset()


# Is given a place, torch's tensor in float64 and its lineage, and returns the tensor to go on with, or None.
Meet = Callable[[Place, Any, Lineage], Any]


class _Follower(Widened):
    def __init__(self, meet: Meet, wide: bool) -> None:
        super().__init__(lambda key: wide)
        self.meet, self.wide = meet, wide
        self.lineages = weakref.WeakKeyDictionary[Any, Lineage]()

    def _lineage(self, x: Any) -> Lineage:
        return self.lineages.get(x.untyped_storage(), Lineage()) if is_dense(x) else Lineage()

    def step(self, call: Call, key: StepKey) -> Any:
        returned = super().step(call, key)
        if not call.is_view:
            given = [Lineage(modules=frozenset([key.module])), *map(self._lineage, call.given)]
            joined = Lineage(*(frozenset().union(*column) for column in zip(*given, strict=True)))
            self.lineages.update({x.untyped_storage(): joined for x in call.results if is_dense(x)})
        return returned

    def _replaced(self, place: Place, x: Any) -> Any:
        lineage, shadow = self._lineage(x), self.shadows.of(x)
        if (y := self.meet(place, self.shadows.read(x), lineage)) is None:
            self.lineages[x.untyped_storage()] = lineage._replace(passed=lineage.passed | {place})
            return x
        # A new tensor changes in place, so that its other readers, such as a residual sum, see that too.
        is_whole = x.numel() * x.element_size() == x.untyped_storage().nbytes()
        x = x if shadow.made and lineage.modules and is_whole else x.detach().clone()
        put(x, y := y.to(x.device))
        if self.wide:
            self.shadows.write(x, widened(y))
        sources = frozenset([place]) | (frozenset() if lineage.modules else lineage.sources)
        self.lineages[x.untyped_storage()] = Lineage(sources)
        return x

    def see(self, key: Crossing, owner: str, value: Any) -> Any:
        floats = {k: x for k, x in labelled(value).items() if is_dense(x) and x.is_floating_point()}
        new = {id(x): self._replaced(Place(*key, label), x) for label, x in floats.items() if x.numel()}
        return changed(value, lambda x: new.get(id(x), x))

    def finish(self, results: Tensors) -> None:
        with unwatched():
            for label, x in results.items():
                if x.is_floating_point() and x.numel():
                    self.meet(Place("", 1, "out", label), self.shadows.read(x), self._lineage(x))


def follow(model: TracedRun, meet: Meet, wide: bool = False) -> None:
    """Run the torch model, in float64 if `wide`, and let `meet` replace what crosses its modules."""
    run = _Follower(meet, wide)
    watch(model, modules_of(model), run, run.see)


def _layouts(theirs: tuple[int, ...], ours: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    if theirs != ours and sorted(theirs) == sorted(ours) and len(ours) <= limits.MOST_AXES:
        orders = itertools.permutations(range(len(ours)))
        yield from (axes for axes in orders if tuple(theirs[axis] for axis in axes) == ours)
    yield ()
    if theirs == ours and len(ours) > 3 and len({*ours[1:]}) == 1:  # the shape cannot show channels last
        yield (0, len(ours) - 1, *range(1, len(ours) - 1))


def _pattern(place: Place) -> tuple[str, ...]:
    """What a place shares with its likes in other layers."""
    return re.sub(r"\.\d+\.", "..", f".{place.module}"), place.way, place.label


class Lining:
    """`matches` has each place's counterpart in the order of the run, and `pins` those that are not close."""

    def __init__(self, model: TracedRun, seen: Observation, dtype: Any, results: dict[str, int]) -> None:
        """`results` has the part for each of torch's results."""
        self.model, self.seen, self.dtype = model, seen, dtype
        self._close = FAULT_FACTOR * sound_score(dtype) * unit(dtype)
        self._by_size, self._by_name = defaultdict(list), defaultdict(list)
        for index, each in enumerate(seen.parts):
            if each.fingerprint:
                self._by_size[size := math.prod(each.shape)].append(index)
                for way, names in (("in", each.part.enters), ("out", each.part.leaves)):
                    for name in filter(None, names):
                        self._by_name[name, way, size].append(index)
        self._results = results
        # By place or by pattern: which of the guesses to take.
        self._choices: dict[Any, int] = {}
        self._fused: set[Place] | None = None
        # The places whose near value is a later place's, as before a batch norm that changes little.
        self._early: set[Place] = set()
        # The places whose tensor has no name of its own, so that a name of its module is another's.
        self._nameless: set[Place] = set()
        self._run()
        self._fused = self._folded()
        has_names = any(self._by_name.get((*place[::2], size)) for place, size in self.unmatched.items())
        self._nameless = self._short_of_names()
        if has_names:
            self._run()
        self._search()

    def _folded(self) -> set[Place]:
        """The outputs that go straight into a module of which the version has nothing, like a batch norm."""
        named = {each.part.module for each in self.seen.parts if each.part.module}
        modules = modules_of(self.model)

        def is_absent(name: str) -> bool:
            return bool(modules[name].state_dict()) and not any(is_within(each, name) for each in named)

        pairs = itertools.pairwise(self.lineages)
        return {a for a, b in pairs if (a.way, b.way) == ("out", "in") and is_absent(b.module)}

    def _short_of_names(self) -> set[Place]:
        """The places of a module that has more values than names.

        An input of the model or a weight has none, nor has what goes from one call of a module to the next.
        """
        found = set[Place]()
        for key, values in self._values.items():
            names = len(self._by_name.get(key, ()))
            made = {k: v for k, v in values.items() if self.lineages[k].modules or self.lineages[k].sources}
            if len({*made.values()}) > names:
                found |= values.keys()
            elif len({*values.values()}) > names:
                found |= values.keys() - made.keys()
        return found

    def _gap(self, x: Any, match: Match) -> Gap:
        return between({"": match.read(self.seen, x.shape)}, {"": x}, self.dtype)

    def _fits(self, indices: list[int], x: Any) -> list[Match]:
        shape = tuple(x.shape)
        return [Match(i, axes) for i in indices for axes in _layouts(self.seen.parts[i].shape, shape)]

    def _same_value(self, indices: list[int], x: Any, within: float) -> Match | None:
        own = fingerprint(x)

        def distance(index: int) -> float:
            pairs = zip(self.seen.parts[index].fingerprint or (), own, strict=True)
            return round(max(abs(a - b) / (max(a, b) or 1) for a, b in pairs), 12)

        near = sorted((i for i in indices if distance(i) <= 2 * within), key=distance)
        gaps = {match: self._gap(x, match) for match in self._fits(near[: limits.MOST_COMPARED], x)}
        close = [k for k, gap in gaps.items() if max(gap.roundings(), gap.peak / limits.TYPICAL) <= within]
        return min(close, key=lambda match: (gaps[match].overall, match.part), default=None)

    def _guesses(self, x: Any, lineage: Lineage) -> list[Match]:
        """Of the values that follow those it came from: the most alike first, and then in their order."""
        start = max((self.matches[place].part for place in lineage.sources), default=0)
        shape = [n for n in sorted(x.shape) if n != 1]
        later = [i for i in self._by_size[x.numel()] if i >= start]
        later = [i for i in later if [n for n in sorted(self.seen.parts[i].shape) if n != 1] == shape]
        # Of one value's layouts, that of the values it came from is the likeliest.
        layouts = {self.matches[place].axes for place in lineage.sources}
        fits = self._fits(later[: limits.WINDOW], x)
        fits.sort(key=lambda match: (match.part, match.axes not in layouts))
        gaps = {match: self._gap(x, match).overall for match in fits}
        alike = sorted((match for match in gaps if gaps[match] < limits.ALIKE), key=gaps.__getitem__)
        # Copies of one value are one guess.
        distinct = {gaps[match]: match for match in reversed(gaps)}
        ranked = [*alike[:1], *gaps]
        return [*dict.fromkeys(distinct[gaps[match]] for match in ranked)][: limits.MOST_GUESSES]

    def _pin(self, place: Place, x: Any, lineage: Lineage, named: list[int]) -> Match | None:
        if not place.module:
            return Match(named[0]) if named else None
        taken = {match.part for other, match in self.matches.items() if other[:2] == place[:2]}
        taken = taken if place.way == "in" else set()
        if place.way == "out" and not named:  # it may have been folded into the module before it
            folded = lineage.passed & (self._fused or set())
            named = [i for each in folded for i in self._by_name.get((each.module, "out", x.numel()), [])]
        trusts_names = self._fused is not None and place not in self._fused
        if trusts_names and (fits := self._fits([i for i in named if i not in taken], x)):
            return min(fits, key=lambda match: self._gap(x, match).overall)
        unnamed = (
            self._by_size[x.numel()] if lineage.modules and not named and place not in self._early else []
        )
        # A module that changes its input little is near that too, which only a confirmed guess may claim.
        given = {self.seen.origin(self.matches[each].part) for each in lineage.sources}
        unnamed = [index for index in unnamed if self.seen.origin(index) not in given]
        if near := self._same_value(unnamed, x, limits.NEAR):
            self._near.add(place)
            return near
        choice = self._choices.get(place, self._choices.get(_pattern(place), -1))
        guesses = self._guesses(x, lineage) if choice >= 0 and lineage.modules else []
        if choice in range(len(guesses)):
            self._guessed.add(place)
            return guesses[choice]
        return None

    def _meet(self, place: Place, x: Any, lineage: Lineage) -> Any:
        self.lineages[place] = lineage
        key = place.module, place.way, x.numel()
        if place.module:
            named = [] if place in self._nameless else self._by_name.get(key, [])
        else:
            named = [self._results[place.label]] if place.label in self._results else []
        if match := self._same_value(named or self._by_size[x.numel()], x, self._close):
            if lineage.modules or not place.module:
                origin = self.seen.origin(match.part) if place.module else None
                sources = lineage.sources & self._guessed
                self._confirmed |= {k for k in sources if self.seen.origin(self.matches[k].part) != origin}
        elif match := self._pin(place, x, lineage, named):
            self.pins[place] = x
        else:
            self.unmatched[place], self._values[key][place] = x.numel(), fingerprint(x)
            return None
        self.matches[place], self._values[key][place] = match, self.seen.parts[match.part].fingerprint
        if lineage.modules:
            near = lineage.sources & self._near
            self._early |= {each for each in near if self.matches[each].part == match.part}
        return match.read(self.seen, x.shape)

    def _run(self) -> None:
        self.matches: dict[Place, Match] = {}
        self.lineages: dict[Place, Lineage] = {}
        # With torch's own value, in its own format.
        self.pins = Shelf()
        # With their sizes.
        self.unmatched: dict[Place, int] = {}
        # By module, way and size, as names are: the fingerprint at each place.
        self._values = defaultdict[Any, dict[Place, Any]](dict)
        self._guessed, self._confirmed, self._near = set[Place](), set[Place](), set[Place]()
        follow(self.model, self._meet)
        if self._near & self._early:
            self._run()

    def _open(self) -> list[Place]:
        """The unmatched places before a result or a near value that differs, and unconfirmed guesses."""
        ends = self._near | {place for place in self.matches if not place.module and place in self.pins}
        wanted = set().union(self._guessed - self._confirmed, *(self.lineages[each].passed for each in ends))
        return [place for place, lineage in self.lineages.items() if place in wanted and lineage.modules]

    def _search(self) -> None:
        """Try the guesses for the first open place until one is confirmed, and then go on to the next."""
        given_up = set[Place]()
        for _ in range(limits.MOST_LINING_RUNS):
            if not (place := next((each for each in self._open() if each not in given_up), None)):
                break
            self._choices[place] = self._choices.get(place, -1) + 1
            self._run()
            if place in self._confirmed:
                self._choices[_pattern(place)] = self._choices[place]
            elif place not in self._guessed:
                given_up.add(place)
        while doubtful := self._guessed - self._confirmed:
            self._choices |= dict.fromkeys(doubtful, -1)
            self._run()

    def follow(
        self, meet: Callable[[Place, Any, Any], None], seen: Observation, wide: bool, replaces: bool = True
    ) -> None:
        """Run again, and call `meet(place, torch's value, that in seen)` at each match."""

        def replace(place: Place, x: Any, lineage: Lineage) -> Any:
            if (match := self.matches.get(place)) is None or match.part not in seen.values:
                return None
            meet(place, x, y := match.read(seen, x.shape))
            return y if replaces else None

        follow(self.model, replace, wide)

    def both_at(self, place: Place, seen: Observation, wide: bool) -> list[Any]:
        """Their value at a place, and what torch makes there of their earlier values."""
        found: list[Any] = []

        def meet(here: Place, x: Any, y: Any) -> None:
            if here == place:
                found.extend([y, x.clone()])
                raise EndRun

        self.follow(meet, seen, wide)
        return found
