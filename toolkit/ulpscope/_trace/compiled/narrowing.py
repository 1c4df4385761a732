"""Narrows the gap between a compiled and an eager run to a few nodes of a graph."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch.fx import Node

from ulpscope._common.result import count, figure
from ulpscope._interpreters.torch.calls import tensors
from ulpscope._interpreters.torch.places import common_parent
from ulpscope._interpreters.torch.runs import Stepper, Subject
from ulpscope._interpreters.torch.shadows import is_float, widened
from ulpscope._trace import thresholds as limits
from ulpscope._trace.alignment import between, corresponds
from ulpscope._trace.judging import removed_share
from ulpscope._trace.scores import MISMATCH, Gap, Yardstick, sound_score, unit
from ulpscope._trace.swaps import gap_removed, listed
from ulpscope._trace.traced_run import Tensors, TracedRun
from ulpscope._trace.widening import Perturbation, Widened

from .capture import Capture
from .graph import DynamoGraph, Segment, source_of


class NotNarrowed(Exception):
    """The message says why no nodes can be named."""


class Miscompiled(NamedTuple):
    """A segment whose compiled value is far from its exact one, on its own inputs, where eager's is not."""

    segment: Segment
    inputs: list[Any]
    value: Any
    evidence: str
    # In roundings: the score, which is infinite for integers, and the error in the 2-norm.
    score: float
    error: float
    # The module's path for each of its nodes, and the arguments of its whole graph.
    paths: dict[Node, str]
    arguments: tuple[Any, ...]

    @property
    def size(self) -> int:
        return sum(node in self.segment.graph.makers for node in self.segment.nodes)

    @property
    def module(self) -> str:
        return (
            self.paths[self.segment.end]
            if self.size <= limits.FEW_NODES
            else common_parent(self.paths.values())
        )


class Blame(NamedTuple):
    # The first is the one to name. All ran eagerly in the experiment.
    faults: list[Miscompiled]
    removed: float
    experiment: str


def gap_between(these: Tensors, those: Tensors, dtype: Any) -> Gap:
    """Between two runs of one function, whose results should have the same form."""
    fits = len(these) == len(those) and all(map(corresponds, these.values(), those.values()))
    return between(these, those, dtype) if fits else MISMATCH


def exact_value(subject: Subject, noise: Perturbation | None = None) -> Any:
    subject.run(run := Widened(lambda key: True, noise))
    return run.unrounded[""]


def _judged(segment: Segment, inputs: list[Any], value: Any) -> tuple[str, float, float] | None:
    """The evidence, the score and the error, if the value is faulty."""
    subject, dtype = segment.subject(inputs), segment.end.meta["example_value"].dtype
    got, eager = widened(value.detach()), subject.run(Stepper())[""]
    if got.shape == eager.shape and got.equal(eager):
        return None
    if not corresponds(got, eager) or not value.is_floating_point():
        return "on its own inputs it gives another result than eager", math.inf, math.inf
    exact, rounding, seeds = exact_value(subject), unit(dtype), iter(range(limits.PART_PROBES))
    limit = sound_score(dtype, max([1, *(length for x in tensors(inputs) for length in x.shape)]))
    ours, theirs = (Yardstick(x, exact, dtype, rounding) for x in (got, eager))

    def probe() -> Any:
        theirs.probe(moved := exact_value(subject, Perturbation(rounding, next(seeds), (), True)))
        return moved

    score = ours.settled(probe, lambda scores: scores.at_scale <= limit, limits.PART_PROBES).at_scale
    own = theirs.scores().at_scale
    if score <= max(limit, limits.UNEXPLAINED * own):
        return None
    off = f"is {figure(score)} roundings off" if score < math.inf else "gives NaN or infinity"
    evidence = f"on its own inputs the compiled code {off}, where eager is {figure(own)} off"
    return evidence, score, between({"": got}, {"": exact}, dtype).roundings(rounding)


class Narrowing:
    def __init__(self, run: TracedRun, real: Tensors, eager: Tensors) -> None:
        self.run, self.real, self.eager, self.capture = run, real, eager, Capture()
        # Beside floats a few integers do not count, so where the floats are equal they are left out.
        self._only_integers = not gap_between(real, eager, run.dtype).size
        self.final = self._gap(real)
        self.notes: list[str] = []

    def _gap(self, results: Tensors) -> Gap:
        both = results, self.eager
        if self._only_integers:
            ours, theirs = ({k: x for k, x in each.items() if not is_float(x)} for each in both)
            return gap_between(ours, theirs, self.run.dtype)
        return gap_between(*both, self.run.dtype)

    def _keeps_gap(self, results: Tensors) -> bool:
        return removed_share(self.final, self._gap(results), math.inf)[0] < 1 / 2

    def _run(self, call: Callable[[DynamoGraph, tuple[Any, ...]], Any]) -> Tensors:
        try:
            with self.capture.running(call):
                return self.run.subject.run_unobserved()
        except Exception as error:  # the backend's own, as where it cannot call a custom operator
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            raise NotNarrowed(f"its graphs cannot be observed ({cause:.200})") from error

    def _survey(self) -> list[Node]:
        """Run the graphs eagerly, and return the nodes that can be tapped."""
        results = self._run(
            lambda graph, args: graph.module(*args) if graph.autocasts else graph.survey(args)
        )
        if any(graph.is_random for graph in self.capture.graphs):
            raise NotNarrowed("it draws random numbers, which a backend may draw in its own way")
        if self._keeps_gap(results):
            raise NotNarrowed(
                "dynamo's graphs differ from the function even when they run eagerly, as with a branch on "
                "is_compiling(), so no backend is to blame"
            )
        return [node for graph in self.capture.graphs for node in graph.makers]

    def _observe(self, taps: Collection[Node]) -> tuple[list[Miscompiled], Tensors]:
        faults, places = dict[Any, Miscompiled](), self.run.subject.places

        def call(graph: DynamoGraph, args: tuple[Any, ...]) -> Any:
            parent = places.here(None)[0]

            def see(segment: Segment, inputs: list[Any], value: Any) -> Any:
                if segment.key not in faults and (found := _judged(segment, inputs, value)):
                    nodes = (*segment.nodes, segment.end)
                    paths = {node: places.path_of(graph.modules[node.name], parent) for node in nodes}
                    faults[segment.key] = Miscompiled(segment, inputs, value.detach(), *found, paths, args)
                return value

            return graph.run(args, taps, see)

        results = self._run(call)
        return [*faults.values()], results

    def _experiment(self, taps: Collection[Node], faults: list[Miscompiled], before: Gap) -> Blame:
        keys = {each.segment.key for each in faults}

        def see(segment: Segment, inputs: list[Any], value: Any) -> Any:
            return (
                segment.subject(inputs).run(Stepper())[""].to(value.dtype) if segment.key in keys else value
            )

        after = self._gap(self._run(lambda graph, args: graph.run(args, taps, see)))
        nodes = sum(max(each.size, 1) for each in faults)
        what = f"running {count(nodes, 'node')} eagerly and the rest by the backend"
        return Blame(faults, *gap_removed(what, before, after, self.run.unit))

    def _blame(self, taps: Collection[Node], faults: list[Miscompiled], results: Tensors) -> Blame | None:
        """One line of code is one fault, in however many layers it runs."""
        if not faults or not self._keeps_gap(results):
            return None
        lines = defaultdict(list)
        for each in faults:
            lines[source_of(each.segment.end), each.segment.end.target].append(each)
        groups = sorted(lines.values(), key=lambda group: -max(each.error for each in group))
        tried = [self._experiment(taps, each, self._gap(results)) for each in groups[: limits.MOST_TRIED]]
        if (best := max(tried, key=lambda each: each.removed)).removed < limits.MATTERS:
            best = self._experiment(taps, faults, self._gap(results))
        if best.removed < limits.MATTERS:
            return None
        if others := [*dict.fromkeys(each.module for each in faults if each.module != best.faults[0].module)]:
            self.notes.append(f"also miscompiled: {listed(others)}")
        return best

    def _fused(self, nodes: list[Node], known: set[Any]) -> set[Node]:
        """The nodes to leave without a tap, for a fault that needs them joined to the next."""

        def fault(untapped: list[Node]) -> Miscompiled | None:
            faults = self._observe(set(nodes).difference(untapped))[0]
            return next((each for each in faults if each.segment.key not in known), None)

        if not (found := fault(nodes)):
            raise NotNarrowed(
                "each graph is right when it is compiled again. The fault is in a backward pass or in a "
                "write to an input, or the code was compiled under other settings"
            )
        # Find the shortest start of the run that has the fault, and then a short end of that.
        low, high = 0, len(nodes)
        while high - low > 1:
            if shorter := fault(nodes[: (middle := (low + high) // 2)]):
                high, found = middle, shorter
            else:
                low = middle
        inner, length = [node for node in nodes[:high] if node in found.segment.nodes], 1
        while length < len(inner) and not fault(inner[-length:]):
            length *= 2
        lines = {(source_of(node), node.target) for node in inner[-length:]}
        return {node for node in nodes if (source_of(node), node.target) in lines}

    def blame(self, is_faulty: bool) -> Blame | None:
        """If the result `is_faulty` beyond doubt, nodes are named or `NotNarrowed` is raised."""
        nodes = self._survey()
        faults, results = self._observe(set(nodes))
        moved = gap_between(results, self.real, self.run.dtype).roundings(self.run.unit)
        if moved > self.run.limit:
            size = f" by {figure(moved)} roundings" if moved < math.inf else ""
            self.notes.append(
                f"observing every node keeps the backend from fusing, which changes the result{size}"
            )
        if (found := self._blame(set(nodes), faults, results)) or not is_faulty:
            return found
        if not self._keeps_gap(results):
            taps = set(nodes) - self._fused(nodes, {each.segment.key for each in faults})
            found = self._blame(taps, *self._observe(taps))
        if not found or found.faults[0].size > limits.MOST_STEPS:
            raise NotNarrowed("no few nodes explain that, in the forward pass at least")
        return found
