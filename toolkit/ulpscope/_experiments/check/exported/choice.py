"""Chooses a test's cases: one for each failure, and then those that show the mutants most clearly."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ulpscope._common.errors import NoReference, UlpscopeError
from ulpscope._experiments.check.case import Case
from ulpscope._experiments.check.failures import KernelFailure
from ulpscope._experiments.check.outcomes import SOUND, UNDECIDED
from ulpscope._experiments.check.runner import Runner

from .candidates import REPEATING, CandidateCases, elements
from .mutants import Key
from .quantised import QuantisedStudy
from .study import Entry, MutationStudy

# Besides the failures, for a dtype's forward pass and for its backward pass.
_MOST_CASES, _MOST_GRADIENT_CASES = 8, 4
# A case that shows a mutant at twice the margin would also catch a bug half as large, up to this margin.
_CLEAR = 32
# In doublings of a margin: what catching a mutant is worth, and the least that a further case has to bring.
_CATCH, _LEAST_GAIN = 3, 1
# This many of the best shapes are combined with as many of the best families of values.
_COMBINED = 3
# The mutants stand for only some bugs, so a forward pass is also tested at each of these scales.
_SCALES = ("tiny", "small", "large")
# The terms of a long reduction, and the results that the limit on their root mean square needs to be tight.
_LONG, _ENOUGH_RESULTS = 16, 16
Margins = Mapping[Key, float]


def _worth(margin: float) -> float:
    return math.log2(min(max(margin, 1), _CLEAR)) + (_CATCH if margin > 1 else 0)


def _results(entry: Entry) -> int:
    return min(output.expected.size for output in entry.outputs.values())


@dataclass
class Choice:
    """The cases of one dtype and pass."""

    study: MutationStudy
    entries: dict[Case, Entry] = field(default_factory=dict)
    # Of every mutant that changes some candidate's result, the largest margin in a chosen case.
    best: dict[Key, float] = field(default_factory=dict)

    @property
    def survivors(self) -> list[Key]:
        return [key for key, margin in self.best.items() if margin <= 1]

    def _clear(self) -> set[Key]:
        return {key for key, margin in self.best.items() if margin >= _CLEAR}

    def _gain(self, margins: Margins) -> float:
        return sum(max(_worth(x) - _worth(self.best.get(key, 0)), 0) for key, x in margins.items())

    def _add(self, entry: Entry, margins: Margins | None = None) -> None:
        self.entries[entry.case] = entry
        for key, margin in (self.study.margins(entry, self._clear()) if margins is None else margins).items():
            self.best[key] = max(margin, self.best.get(key, 0))

    def _usable(self, case: Case) -> Entry | None:
        """None unless the kernel runs, and the test fails it only if the verdict does."""
        self.study.runner.progress.update()
        found = self.study.runner.visit(case)
        if not (found.fails or found.outcome in (SOUND, UNDECIDED)):
            return None
        try:
            entry = self.study.fitted(case)
        except (NoReference, UlpscopeError):
            return None
        is_checked = entry.fresh_draws and not entry.fresh_failures
        return entry if is_checked and (found.fails or not self.study.catches_kernel(entry)) else None

    def _screened(self, cases: Iterable[Case]) -> dict[Case, Margins]:
        found, clear = dict[Case, Margins](), self._clear()
        for case in dict.fromkeys(case for case in cases if case not in self.entries):
            self.study.runner.progress.update()
            if entry := self.study.unfitted(case):
                found[case] = self.study.margins(entry, clear)
                self.best |= {key: 0 for key in found[case] if key not in self.best}
        return found

    def add_failure(self, failure: KernelFailure, most_elements: int) -> list[Case]:
        """One case for each way in which it fails: the smallest, unless only a larger one stands out.

        If that fails narrowly, another form of the bug could pass it, so the clearest case is added.
        """
        study, first, by_outcome = self.study, failure._case, dict[str, dict[Case, int]]()
        for case in (x for x in (first, *failure._cases) if (x.dtype, x.grad) == (first.dtype, first.grad)):
            if (size := elements(study.runner.space, case)) <= most_elements or case == first:
                by_outcome.setdefault(study.runner.judged[case].outcome, {})[case] = size
        added = []
        for outcome, sizes in by_outcome.items():
            entry = study.fitted(min(sizes, key=sizes.__getitem__))
            if outcome == "faulty" and not study.catches_kernel(entry):
                others = (study.fitted(max(sizes, key=sizes.__getitem__), strict) for strict in (False, True))
                entry = next((x for x in others if not x.fresh_failures and study.catches_kernel(x)), entry)
            entries = [entry]
            if outcome == "faulty" and (margin := study.kernel_margin(entry)) < _CLEAR:
                entries += self._clearer(sizes, margin)
            for each in entries:
                self._add(each)
                added.append(each.case)
        return added

    def _clearer(self, sizes: Mapping[Case, int], than: float) -> list[Entry]:
        """Among the smallest failing cases of each family and layout, one that fails far more clearly."""
        ranked = sorted(sizes, key=sizes.__getitem__, reverse=True)
        smallest = {(x.values, x.layout): x for x in ranked if x.values not in REPEATING}
        margins = [(self.study.kernel_margin(x), x) for x in map(self._usable, smallest.values()) if x]
        margin, best = max(margins, key=lambda pair: pair[0], default=(0, None))
        return [best] if best and margin > 2 * max(than, 1) else []

    def add_best(self, candidates: CandidateCases) -> None:
        room, anchors = len(self.entries), candidates.anchors()
        if not anchors:
            return
        self._add_usable(anchors)
        self._add_usable([] if anchors[0].grad else self._longest_reduction(candidates))
        shapes, values = self._screened(candidates.shapes()), self._screened(candidates.values(anchors[0]))
        pairs = itertools.product(self._leading(shapes), self._leading(values))
        pool = shapes | values | self._screened(candidates.layouts(anchors[0]))
        pool |= self._screened(family.but(sizes=shape.sizes) for shape, family in pairs)
        room += _MOST_GRADIENT_CASES if anchors[0].grad else _MOST_CASES
        # A case is fitted only once it leads, and then competes again with its own limits.
        fitted: dict[Case, Entry] = {}
        while pool and len(self.entries) < room:
            if self._gain(pool[case := max(pool, key=lambda each: self._gain(pool[each]))]) < _LEAST_GAIN:
                break
            if case in fitted:
                self._add(fitted[case], pool.pop(case))
            elif entry := self._usable(case):
                fitted[case], pool[case] = entry, self.study.margins(entry, self._clear())
            else:
                del pool[case]
        for case in () if anchors[0].grad else candidates.values(anchors[0]):
            if case.values in _SCALES and all(each.values != case.values for each in self.entries):
                self._add_usable([case] if self.study.unfitted(case) else [])

    def _add_usable(self, cases: Iterable[Case]) -> None:
        for case in cases:
            if case not in self.entries and (entry := self._usable(case)):
                self._add(entry)

    def _longest_reduction(self, candidates: CandidateCases) -> list[Case]:
        """The shape with the most inputs for each result, widened until it can show a small loss."""

        def terms(entry: Entry) -> float:
            return elements(candidates.space, entry.case) / _results(entry)

        entry = max(filter(None, map(self.study.unfitted, candidates.shapes())), key=terms, default=None)
        if not entry or terms(entry) < _LONG:
            return []
        for axis in range(len(entry.case.sizes)):
            if _results(entry) < _ENOUGH_RESULTS:
                wider = self.study.unfitted(candidates.widened(entry.case, axis)) or entry
                entry = max(entry, wider, key=_results)
        return [entry.case]

    def _leading(self, pool: Mapping[Case, Margins]) -> list[Case]:
        """The best few, with no family twice."""
        ranked = sorted((case for case in pool if pool[case]), key=lambda case: -self._gain(pool[case]))
        return [next(same) for _, same in itertools.groupby(ranked, lambda x: x.values or x)][:_COMBINED]


def choose(
    runner: Runner, failures: Sequence[KernelFailure], values: Sequence[str]
) -> tuple[list[Choice], dict[Case, list[KernelFailure]]]:
    """The choice for each dtype and pass, and the failures that each case stands for."""
    choices, standing, judged = [], dict[Case, list[KernelFailure]](), dict(runner.judged)
    for like in {(case.dtype, case.grad): case for case in judged}.values():
        own = [x for x in failures if (x.dtype, x.grad) == (like.dtype, like.grad)]
        candidates = CandidateCases(runner.space, judged, values, like)
        plain = (x._case.but(values="", layout="", targets=()) for x in own)
        if first := next(itertools.chain(candidates.anchors(), plain), None):
            study = (QuantisedStudy if runner.process.job.spec.precision else MutationStudy)(runner, first)
            choices.append(choice := Choice(study))
            # The usual shapes name the mutants. On a failure's tiny case, edits fit by chance.
            for case in (first, *candidates.anchors()):
                study.unfitted(case)
            study.mutants.is_complete = True
            for failure in own:
                for case in choice.add_failure(failure, candidates.most_elements):
                    standing.setdefault(case, []).append(failure)
            choice.add_best(candidates)
    return choices, standing
