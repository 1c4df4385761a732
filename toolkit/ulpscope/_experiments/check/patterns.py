"""Sorts failing cases into distinct faults, by the conditions that tell them from the cases that pass."""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .case import Case, Space
from .outcomes import SOUND, Judged

_TILES = (2, 4, 8, 16, 32, 64, 128, 256)
# In choosing a condition, a case that meets it and passes outweighs this many that fail.
_EXCEPTION = 2


class Condition(NamedTuple):
    """`subject` is what it is about: some axes, "layout" or "values"."""

    text: str
    holds: Callable[[Case], bool]
    subject: object = None


ALWAYS = Condition("", lambda case: True)


@dataclass(frozen=True)
class Fault:
    """Cases that fail in one way, where any of `conditions` holds."""

    cases: tuple[Case, ...]
    conditions: tuple[Condition, ...]

    def holds(self, case: Case) -> bool:
        return any(each.holds(case) for each in self.conditions)

    def joined(self, other: "Fault") -> "Fault":
        return Fault(self.cases + other.cases, self.conditions + other.conditions)


def _on_axis(space: Space, i: int, lengths: Sequence[int]) -> Iterator[Condition]:
    """`lengths` are those of the failing cases. Of conditions that fit equally well, the first is taken."""

    def that(text: str, test: Callable[[int], bool]) -> Condition:
        return Condition(f"{space.axes[i].name} is {text}", lambda case: test(case.sizes[i]), (i,))

    def of_tile(m: int) -> Iterator[Condition]:
        yield that("odd" if m == 2 else f"no multiple of {m}", lambda n: n % m != 0)
        yield that(f"above {m} and no multiple of it", lambda n: n > m and n % m != 0)
        yield that(f"one more than a multiple of {m}", lambda n: n % m == 1)
        yield that("even" if m == 2 else f"a multiple of {m}", lambda n: n % m == 0)

    yield from (that(f"{n}", n.__eq__) for n in lengths)
    yield from (that(f"at least {n:,}", n.__le__) for n in reversed(lengths))
    yield from (that(f"at most {n:,}", n.__ge__) for n in lengths)
    yield from itertools.chain(*map(of_tile, _TILES))
    yield that("no power of two", lambda n: n & (n - 1) != 0)


def _on_sizes(space: Space, failing: Sequence[Case]) -> Iterator[Condition]:
    def between(i: int, words: str, j: int, test: Callable[[int, int], bool]) -> Condition:
        text = f"{space.axes[i].name} {words} {space.axes[j].name}"
        return Condition(text, lambda case: test(case.sizes[i], case.sizes[j]), (i, j))

    for i in range(len(space.axes)):
        yield from _on_axis(space, i, sorted({case.sizes[i] for case in failing}))
    for i, j in itertools.combinations(range(len(space.axes)), 2):
        yield between(i, "differs from", j, operator.ne)
        yield between(i, "is longer than", j, operator.gt)
        yield between(i, "is shorter than", j, operator.lt)


def _on_inputs(space: Space, failing: Sequence[Case]) -> Iterator[Condition]:
    def like(model: Case, targets: tuple[int, ...]) -> Condition:
        names = " and ".join(map(space.name_of, targets))
        verb = ("has", "have") if model.values else ("is", "are")
        text = f"{names} {verb[len(targets) > 1]} {model.layout or f'{model.values} values'}"

        def holds(case: Case) -> bool:
            return (case.values, case.layout) == (model.values, model.layout) and {*targets} <= {
                *case.targets
            }

        return Condition(text, holds, "values" if model.values else "layout")

    return (like(case, case.targets) for case in failing if case.targets)


def _both(first: Condition, second: Condition) -> Condition:
    subject = first.subject if isinstance(first.subject, str) else (first.subject, second.subject)
    return Condition(f"{first.text} and {second.text}", lambda c: first.holds(c) and second.holds(c), subject)


def peers_of(cases: Sequence[Case], judged: Mapping[Case, Judged]) -> list[Case]:
    """The sound cases in the dtypes and the pass of `cases`."""
    scopes = {(case.dtype, case.grad) for case in cases}
    return [c for c, found in judged.items() if found.outcome == SOUND and (c.dtype, c.grad) in scopes]


def _best(space: Space, failing: Sequence[Case], judged: Mapping[Case, Judged]) -> Condition:
    sound = peers_of(failing, judged)

    def score(condition: Condition) -> int:
        met = [case for case in failing if condition.holds(case)]
        scopes = {(case.dtype, case.grad) for case in met}
        passing = sum(condition.holds(case) for case in sound if (case.dtype, case.grad) in scopes)
        return len(met) - _EXCEPTION * passing if met else -len(judged) * _EXCEPTION

    on_sizes = list(_on_sizes(space, failing))
    simple = [ALWAYS, *{each.text: each for each in _on_inputs(space, failing)}.values(), *on_sizes]
    best = max(simple, key=score)
    # A second clause has to rule out passing cases, and is looked for only where there are some.
    widest = sorted(simple[1:], key=lambda each: (-sum(map(each.holds, failing)), -score(each)))[:3]
    leads = [each for each in (best, *widest) if each is not ALWAYS and any(map(each.holds, sound))]
    pairs = (_both(lead, other) for lead in leads for other in on_sizes if other.subject != lead.subject)
    pair = max(pairs, key=score, default=best)
    return pair if score(pair) > score(best) + 1 else best


def faults_in(space: Space, judged: Mapping[Case, Judged]) -> list[Fault]:
    """Every failing case is in exactly one. Conditions on the same subject make one fault."""
    faults: dict[object, Fault] = {}
    for grad in (False, True):
        left = [case for case, found in judged.items() if found.fails and case.grad == grad]
        while left:
            # Failures on ordinary inputs are explained first, since they recur with any layout or values.
            ordinary = [case for case in left if not case.targets]
            condition = _best(space, ordinary or left, judged)
            met = [case for case in left if condition.holds(case)]
            kind = judged[met[0]].outcome == "overwrites" or (
                condition.subject == "values" and judged[met[0]].is_nonfinite
            )
            key, fault = (grad, condition.subject, kind), Fault(tuple(met), (condition,))
            faults[key] = faults[key].joined(fault) if key in faults else fault
            left = [case for case in left if case not in met]
    return list(faults.values())
