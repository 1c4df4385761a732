"""Sorts failing cases into distinct faults, by the conditions that tell them from the cases that pass."""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .case import Case, Space
from .outcomes import FAILURES, SOUND, UNDECIDED, Judged

_TILES = (2, 4, 8, 16, 32, 64, 128, 256)
# In choosing a condition, a case that meets it and passes outweighs this many that fail.
_EXCEPTION = 2
# A pattern has at most this many clauses about sizes.
_MOST_CLAUSES = 2
# These have causes of their own. The others go together, as a read outside a buffer gives any of them.
_APART = ("overwrites", "misshapen", "narrowed", "hung")


class Condition(NamedTuple):
    """In words, it is `before`, `word` and `after`. Conditions that differ only in `word` share a clause."""

    before: str
    word: str
    holds: Callable[[Case], bool]
    # The positions of some axes, or "layout" or "values".
    subject: tuple[int, ...] | str = ()
    # On one axis, "tile", "long" and "short" are different faults. One with none of these joins any.
    kind: str = ""
    after: str = ""
    # A second condition, which `holds` and `after` include.
    second: "Condition | None" = None


ALWAYS = Condition("", "", lambda case: True)


@dataclass(frozen=True)
class FaultyCases:
    """Cases that fail in one way, where any of `conditions` holds."""

    cases: tuple[Case, ...]
    conditions: tuple[Condition, ...]

    def holds(self, case: Case) -> bool:
        return any(each.holds(case) for each in self.conditions)

    def joined(self, other: "FaultyCases") -> "FaultyCases":
        return FaultyCases(self.cases + other.cases, self.conditions + other.conditions)


def _on_axis(space: Space, i: int, lengths: Sequence[int]) -> Iterator[Condition]:
    """`lengths` are those of the failing cases. Of conditions that fit equally well, the first is taken."""

    def that(word: str, kind: str, test: Callable[[int], bool]) -> Condition:
        return Condition(f"{space.axes[i].name} is ", word, lambda case: test(case.sizes[i]), (i,), kind)

    def of_tile(m: int) -> Iterator[Condition]:
        yield that("odd" if m == 2 else f"no multiple of {m}", "tile", lambda n: n % m != 0)
        yield that(
            "odd and above 1" if m == 2 else f"above {m} and no multiple of it",
            "tile",
            lambda n: n > m and n % m != 0,
        )
        yield that(f"one more than a multiple of {m}", "tile", lambda n: n % m == 1)
        yield that("even" if m == 2 else f"a multiple of {m}", "tile", lambda n: n % m == 0)

    own = space.axes[i].length
    yield that("1", "short", lambda n: n == 1)
    yield from (that(f"at least {n:,}", "long", n.__le__) for n in reversed(lengths))
    yield from (that(f"at most {n:,}", "short", n.__ge__) for n in lengths)
    yield from (that(f"{n:,}", "", n.__eq__) for n in lengths)
    yield from itertools.chain(*map(of_tile, _TILES))
    yield that("no power of two", "tile", lambda n: n & (n - 1) != 0)
    yield that(f"not {own:,}", "", own.__ne__)


def _on_sizes(space: Space, failing: Sequence[Case]) -> list[Condition]:
    def between(i: int, words: str, j: int, test: Callable[[int, int], bool]) -> Condition:
        def holds(case: Case) -> bool:
            return test(case.sizes[i], case.sizes[j])

        return Condition(f"{space.axes[i].name} {words} ", space.axes[j].name, holds, (i, j))

    axes = range(len(space.axes))
    relations = {"differs from": operator.ne, "is longer than": operator.gt, "is shorter than": operator.lt}
    found = [each for i in axes for each in _on_axis(space, i, sorted({case.sizes[i] for case in failing}))]
    for i, j in itertools.combinations(axes, 2):
        found += [between(i, words, j, test) for words, test in relations.items()]
    return found


def _like(space: Space, model: Case) -> Condition:
    """That a case has the layout or the values of `model`, on the same inputs."""

    def holds(case: Case) -> bool:
        is_alike = (case.values, case.layout) == (model.values, model.layout)
        return is_alike and set(model.targets) <= set(case.targets)

    names, several = " and ".join(map(space.name_of, model.targets)), len(model.targets) > 1
    if model.values:
        return Condition(
            f"{names} {'have' if several else 'has'} ", model.values, holds, "values", "", " values"
        )
    return Condition(f"{names} {'are' if several else 'is'} ", model.layout, holds, "layout")


def _both(first: Condition, second: Condition) -> Condition:
    return first._replace(
        holds=lambda case: first.holds(case) and second.holds(case),
        after=f"{first.after} and {second.before}{second.word}",
        second=second,
    )


def _peers(cases: Sequence[Case], judged: Mapping[Case, Judged], *outcomes: str) -> list[Case]:
    """The cases with right results, or else with one of `outcomes`, in the dtypes and the pass of `cases`."""
    scopes = {(case.dtype, case.grad) for case in cases}
    outcomes += (SOUND,) if judged[cases[0]].outcome == "overwrites" else (SOUND, "overwrites")
    return [c for c, found in judged.items() if found.outcome in outcomes and (c.dtype, c.grad) in scopes]


def _best(space: Space, failing: Sequence[Case], judged: Mapping[Case, Judged]) -> Condition:
    """For cases that all have ordinary inputs, or of which none has."""
    passing, on_sizes = _peers(failing, judged), _on_sizes(space, failing)

    def met(condition: Condition) -> int:
        return sum(map(condition.holds, failing))

    def score(condition: Condition) -> tuple[bool, int]:
        return met(condition) > 0, met(condition) - _EXCEPTION * sum(map(condition.holds, passing))

    if failing[0].targets:
        leads = [_like(space, min(failing, key=lambda case: len(case.targets)))]
    else:
        leads = sorted([ALWAYS, *on_sizes], key=score, reverse=True)
    # A second clause has to rule out passing cases and no failing one.
    widest = [leads[0], *sorted(leads, key=met, reverse=True)[:4]]
    widest += [each for each in leads if each.kind == "long" and met(each) == len(failing)]
    pairs = [
        pair
        for lead in widest
        for other in (on_sizes if lead is not ALWAYS and any(map(lead.holds, passing)) else ())
        if other.subject != lead.subject and met(pair := _both(lead, other)) == met(lead)
    ]
    # Of pairs that fit equally well, a threshold is the likeliest.
    pair = max(pairs, key=lambda each: (score(each), each.kind == "long"), default=leads[0])
    return pair if score(pair)[1] > score(leads[0])[1] + 1 else leads[0]


def _restated(space: Space, fault: FaultyCases, judged: Mapping[Case, Judged]) -> FaultyCases:
    """With one condition on the sizes in place of several, if that has few exceptions."""
    if len(fault.conditions) == 1 or isinstance(fault.conditions[0].subject, str):
        return fault
    passing = _peers(fault.cases, judged)
    covering = [
        each for each in (ALWAYS, *_on_sizes(space, fault.cases)) if all(map(each.holds, fault.cases))
    ]
    best = min(covering, key=lambda each: sum(map(each.holds, passing)))
    return (
        FaultyCases(fault.cases, (best,)) if 2 * sum(map(best.holds, passing)) <= len(fault.cases) else fault
    )


def _explained(space: Space, left: list[Case], judged: Mapping[Case, Judged]) -> list[FaultyCases]:
    faults: dict[tuple[object, object], FaultyCases] = {}
    while left:
        # A failure on ordinary inputs recurs with any layout or values. It shows best in the first dtype.
        first = [case for case in left if not case.targets] or left
        condition = _best(space, [case for case in first if case.dtype == first[0].dtype], judged)
        fault = FaultyCases(tuple(filter(condition.holds, left)), (condition,))
        left = [case for case in left if not condition.holds(case)]
        # An overflow is another fault than an inaccuracy.
        kind = judged[fault.cases[0]].is_nonfinite if condition.subject == "values" else condition.kind
        key: tuple[object, object] = (condition.subject, kind)
        if kind == "":
            key = next((each for each in faults if each[0] == condition.subject), key)
        faults[key] = faults[key].joined(fault) if key in faults else fault
    return [_restated(space, fault, judged) for fault in faults.values()]


def faults_in(space: Space, judged: Mapping[Case, Judged]) -> list[FaultyCases]:
    """Every failing case is in exactly one."""
    groups: dict[tuple[bool, str], list[Case]] = {}
    for case, found in judged.items():
        if found.fails:
            groups.setdefault((case.grad, found.outcome if found.outcome in _APART else ""), []).append(case)
    return [fault for cases in groups.values() for fault in _explained(space, cases, judged)]


def _either(words: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _is_on_sizes(condition: Condition) -> bool:
    return isinstance(condition.subject, tuple) or condition.second is not None


def _clauses(conditions: Sequence[Condition]) -> str:
    clauses: dict[tuple[str, str], list[str]] = {}
    for each in conditions:
        clauses.setdefault((each.before, each.after), []).append(each.word)
    return ", or ".join(f"{before}{_either(words)}{after}" for (before, after), words in clauses.items())


def pattern_of(fault: FaultyCases, judged: Mapping[Case, Judged]) -> str:
    """It gives a count if any judged case meets the conditions and does not fail."""
    outcomes = {judged[case].outcome for case in fault.cases}
    if len(outcomes) > 1:
        outcomes = {outcome if outcome == "crashed" else "faulty" for outcome in outcomes}
    does = _either([verb for outcome, verb in FAILURES.items() if outcome in outcomes])
    does = f"the backward pass {does}" if fault.cases[0].grad else does
    others = sum(map(fault.holds, _peers(fault.cases, judged, UNDECIDED)))
    share = f"{len(fault.cases):,} of {len(fault.cases) + others:,}"
    if ALWAYS in fault.conditions:
        return (
            f"{does} on {share} cases" if others or len(fault.cases) > 1 else f"{does} on the one case judged"
        )
    if len({(x.before, x.after) for x in fault.conditions if _is_on_sizes(x)}) <= _MOST_CLAUSES:
        text = f"{does} when {_clauses(fault.conditions)}"
        return f"{text} ({share} such cases)" if others else text
    # So many conditions fit by chance, as when an error is near its limit on every shape.
    peers = _peers(fault.cases, judged, UNDECIDED)
    sure = [x for x in fault.conditions if not _is_on_sizes(x) and not any(map(x.holds, peers))]
    rest = sum(not any(x.holds(case) for x in sure) for case in fault.cases)
    text = f"on {rest:,} of {rest + len(peers):,}{' other' if sure else ''} cases, with no simple pattern"
    return f"{does} when {_clauses(sure)}, and {text}" if sure else f"{does} {text}"
