"""Reads the rows for steps that may be at fault, and the parts of the run to widen for each."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from ulpscope._common.result import figure
from ulpscope._verdict.thresholds import FAULT_FACTOR

from .evidence import Evidence
from .recorder import INPUTS, Row
from .scores import is_finite, name_of, sound_score, unit

Part = frozenset[int]
# They pass a relative error on as it is, so one that stands out here was made earlier.
_FAITHFUL = {"mul", "div", "sqrt", "rsqrt", "reciprocal", "pow", "neg", "abs", "addcdiv", "sum", "mean"}
_FAITHFUL |= {"clone", "cat", "_to_copy", "index", "gather", "nll_loss_forward"}
_SUMS = {"add", "sub", "rsub"}
# A step is suspected of amplifying once the error that leaves it is this many times what enters.
_GROWTH = 3
_MOST_STEPS = 32
_MOST_TRIED = 3
_LOOP = 8


@dataclass(frozen=True)
class Suspect:
    detail: str
    step: int
    evidence: str
    # The parts to try, smallest first. Each has one entry for each time that the suspect's line runs, of
    # which the first holds `step`.
    parts: tuple[tuple[Part, ...], ...]
    # The rows prove the fault, whatever it does to the result. Otherwise the part is scored as one operation.
    proven: bool = False
    # The score of a step that needs no more scoring, over the limit for sound ones.
    excess: float = math.nan
    limit: float = 0.0


def _name(row: Row) -> str:
    return row.key[2].partition(".")[2].rstrip("_")


def _is_own(row: Row, measure: str) -> bool:
    """Whether the step makes most of the error that leaves it, and so amplifies nothing."""
    return bool(getattr(row.added, measure) > 0.9 * getattr(row.carried, measure)) and not row.underflows


def _by_line(rows: Iterable[Row]) -> list[list[Row]]:
    """One line of code is one fault, in however many layers it runs."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.key[1:3]].append(row)
    return list(groups.values())


def _leading(group: list[Row], size: Callable[[Row], float]) -> list[Row]:
    """With the first that is about as bad as any in front."""
    lead = next(row for row in group if size(row) >= max(map(size, group)) / 2)
    return [lead, *(row for row in group if row is not lead)]


class Suspects:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.all = evidence, evidence.rows
        self.rows = [row for row in self.all if row.index in evidence.reaching and row.is_float]
        self._is_finite = all(map(is_finite, evidence.outputs))
        self.children = defaultdict(list)
        for row in self.all:
            for parent in row.parents if not row.is_view else ():
                self.children[parent].append(row.index)

    def _forward(self, row: Row, passes: Callable[[Row], bool]) -> Part:
        """The step, and what follows it for as long as the steps `pass`, with the first that does not."""
        part, waiting = {row.index}, [row.index]
        while waiting:
            fresh = [child for child in self.children[waiting.pop()] if child not in part]
            part.update(fresh)
            waiting += [child for child in fresh if passes(self.all[child])]
        return frozenset(part)

    def _backward(self, row: Row, barred: set[int]) -> list[Part]:
        """The step with its ancestors, back to each point where they all come from one tensor."""

        def sources(row: Row) -> set[int]:
            return set(row.parents) - self.evidence.tables - barred

        part, frontier, found = {row.index}, sources(row), list[Part]()
        while (latest := max(frontier, default=INPUTS)) != INPUTS and len(part) < _MOST_STEPS:
            rounds = any(self.all[each].added.overall for each in part - {row.index})
            leaves_module = not found and self.all[latest].key[0] != row.key[0]
            if rounds and (len(frontier) == 1 or leaves_module):
                found.append(frozenset(part))
            part.add(latest)
            frontier = frontier - {latest} | sources(self.all[latest])
        return [*found, frozenset(part)][:_MOST_TRIED]

    def _backward_parts(self, group: list[Row], barred: set[int]) -> tuple[tuple[Part, ...], ...]:
        each = [self._backward(row, barred) for row in group]
        return tuple(tuple(parts[min(n, len(parts) - 1)] for parts in each) for n in range(len(each[0])))

    def _is_narrow(self, row: Row) -> bool:
        return row.is_float and unit(row.dtype) > self.evidence.unit

    def casts(self) -> Iterator[Suspect]:
        """Rounding to a format narrower than the one the run works in."""
        evidence, covered, firsts = self.evidence, set[int](), []
        for row in self.rows:
            if self._is_narrow(row) and row.added.overall and row.index not in covered:
                covered |= self._forward(row, self._is_narrow)
                firsts.append(row)
        # The casts of one narrow operation's several inputs are one fault.
        groups: list[tuple[list[Row], set[int]]] = []
        for group in _by_line(firsts):
            steps = {each for row in group for each in self._forward(row, self._is_narrow)}
            if joined := next((other for other in groups if self._share_narrow(other[1], steps)), None):
                joined[0].extend(group)
            else:
                groups.append((group, steps))
        for group, _ in groups:
            parts = [self._forward(row, self._is_narrow) for row in group]
            parts[0] = parts[0].union(*(each for each in parts if each & parts[0]))
            words = f"it rounds to {name_of(group[0].dtype)}, in a run that works in {evidence.format}"
            yield Suspect("stray cast", group[0].index, words, (tuple(parts),), proven=True)
        cut = (row for row in self.rows if row.from_bits and row.added.worst > 1.01 * evidence.unit)
        for group in _by_line(cut):
            size = figure(group[0].added.worst / evidence.unit)
            words = f"it drops bits, which moves values by up to {size} roundings"
            yield Suspect("stray cast", group[0].index, words, _alone(group), proven=True)

    def _share_narrow(self, a: set[int], b: set[int]) -> bool:
        return any(self._is_narrow(self.all[each]) for each in a & b)

    def _excess(self, row: Row) -> float:
        """A wider step's error matters as far as it shows in the working format."""
        return row.scores.at_scale * min(unit(row.dtype) / self.evidence.unit, 1) / row.limit

    def operations(self) -> Iterator[Suspect]:
        """Kernels that are wrong on their own inputs."""
        rows = [row for row in self.rows if not row.from_bits and not row.born]
        for group in _by_line(row for row in rows if self._excess(row) > 1):
            lead = (group := _leading(group, self._excess))[0]
            words = (
                f"on its own inputs it is {figure(lead.scores.at_scale)} roundings off, where a sound kernel "
                f"stays within {figure(lead.limit)}"
            )
            excess = self._excess(lead)
            yield Suspect("faulty operation", lead.index, words, _alone(group), excess > FAULT_FACTOR, excess)
        for group in _by_line(row for row in rows if row.cut and unit(row.dtype) >= self.evidence.unit):
            yield Suspect("truncating store", group[0].index, group[0].cut, _alone(group), proven=True)

    def is_harmless(self, row: Row) -> bool:
        """Whether the NaN or infinity that a step makes does no damage, as in tanh or behind a mask."""
        if self._is_finite and not row.carried.unmatched:
            return True
        after = [self.all[each] for each in self._forward(row, lambda row: row.broken)]
        bar, healed = self.evidence.limit * self.evidence.unit / 2, [row for row in after if not row.broken]
        before = max((self.all[each].carried.overall for each in row.parents if each != INPUTS), default=0)
        reaches = any(row.broken and row.index in self.evidence.exits for row in after)
        return not reaches and all(
            not row.carried.unmatched and row.carried.overall <= max(bar, 2 * before) for row in healed
        )

    def ranges(self) -> Iterator[Suspect]:
        """Overflow, NaN and underflow. Those that reach the result as NaN or infinity come first."""
        spoiled = self.evidence.ancestors(
            () if self._is_finite else self.evidence.ends, lambda row: row.broken
        )
        born = [row for row in self.rows if row.born and not self.is_harmless(row)]
        born.sort(key=lambda row: row.index not in spoiled)
        for group in _by_line(born)[: 2 * _MOST_TRIED]:
            lead, form = group[0], name_of(group[0].dtype)
            if lead.born == "overflow" or lead.unfit:
                parts: tuple[tuple[Part, ...], ...] = (
                    tuple(self._forward(x, lambda x: x.unfit) for x in group),
                )
            else:
                parts = (
                    _alone(group) if math.isinf(lead.scores.strict) else self._backward_parts(group, set())
                )
            if math.isinf(lead.scores.strict):
                words = f"it gives NaN or infinity where the result on its own inputs fits {form}"
            elif lead.born == "overflow":
                words = f"its result is too large for {form}"
            else:
                words = f"it makes {lead.born} from inputs that hold none"
                words += (
                    ", and not in the promoted run"
                    if lead.carried.unmatched
                    else ", as the promoted run does"
                )
            yield Suspect(lead.born, lead.index, words, parts, lead.index in spoiled, math.inf)
        lost = (row for row in self.rows if row.unfit and row.underflows and not self._is_narrow(row))
        for group in _by_line(
            row for row in lost if row.added.overall > self.evidence.limit * self.evidence.unit
        ):
            words = f"its results are too small for {name_of(group[0].dtype)} to hold their digits"
            parts = (tuple(self._forward(row, lambda row: row.unfit) for row in group),)
            excess = group[0].added.overall / self.evidence.unit / self.evidence.limit
            yield Suspect("underflow", group[0].index, words, parts, excess=excess)

    def growth(self, row: Row, measure: str = "overall") -> float:
        """How many times the error that leaves a step exceeds what enters it, or one rounding."""
        entering = (getattr(self.all[each].carried, measure) for each in row.parents if each != INPUTS)
        return float(getattr(row.carried, measure) / max([*entering, self.evidence.unit / 2]))

    def is_void(self, row: Row) -> bool:
        """Whether the promoted result is itself only rounding, as the mean of centred values is."""
        return row.carried.peak > self.evidence.unit / 2.0**-53 / 1000 and self.evidence.unit > 2.0**-53

    def _is_smooth(self, part: Part) -> bool:
        """A result that jumps, or may take either sign, changes when widened without any step being wrong."""
        rows = [self.all[each] for each in part]
        return all(row.is_unique and not (row.jumps and row.carried.overall) for row in rows)

    def _is_early_cast(self, row: Row) -> bool:
        """Whether it is the first to round values that were computed in a wider format."""
        wide = bool(row.parents) and self.evidence.fine.issuperset(row.parents)
        return wide and _name(row) == "_to_copy" and row.added.overall > self.evidence.unit / 8

    def _amplifier(self, group: list[Row], measure: str, barred: set[int]) -> Suspect | None:
        group = _leading(group, lambda row: self.growth(row, measure))
        lead, parts = group[0], self._backward_parts(group, barred)
        if not (parts := tuple(each for each in parts if self._is_smooth(each[0]))):
            return None
        steps = [self.all[each] for each in sorted(parts[-1][0])]
        words = f"the error grows {figure(self.growth(lead, measure))} times here"
        if counted := next((row for row in steps if row.from_integers and row.added.overall), None):
            words = (
                f"{name_of(counted.dtype)} cannot hold all of these whole numbers, and {lead.key[2]} shows it"
            )
            return Suspect("rounded integers", counted.index, words, parts[-1:])
        for cast in filter(self._is_early_cast, steps if _name(lead) not in _SUMS else ()):
            if lead.index in (part := self._forward(cast, lambda row: _name(row) in _FAITHFUL)):
                size = figure(self.growth(lead, measure))
                words = f"it rounds too early, and {lead.key[2]} multiplies that error by {size}"
                return Suspect("stray cast", cast.index, words, ((part,),))
        if _name(lead) in _FAITHFUL or lead.underflows:
            earlier = max(steps, key=lambda row: self.growth(row, "worst"))
            if _name(earlier) in _FAITHFUL and not earlier.underflows:
                before = self.evidence.ancestors([earlier.index])
                earlier = next((row for row in steps if row.underflows and row.index in before), earlier)
            if earlier.underflows and _name(earlier) not in _SUMS:
                words = f"some of its results are too small for {name_of(earlier.dtype)} to hold their digits"
                return Suspect("underflow", earlier.index, words, parts)
            if earlier is not lead and earlier.scores.strict > FAULT_FACTOR * earlier.limit:
                size = figure(earlier.scores.strict)
                words = (
                    f"its small results are up to {size} roundings off, and {lead.key[2]} depends on those"
                )
                return Suspect("faulty operation", earlier.index, words, parts)
            if self.growth(earlier, "worst") > self.evidence.limit and _name(earlier) in _SUMS:
                lead, words = (
                    earlier,
                    f"some elements' error grows {figure(self.growth(earlier, 'worst'))} times here",
                )
        detail = "cancellation" if _name(lead) in _SUMS or "mm" in _name(lead) else "amplified rounding"
        return Suspect(detail, lead.index, f"it is accurate itself, but {words}", parts)

    def amplifiers(self, barred: set[int]) -> Iterator[Suspect]:
        """Steps that are right on their inputs, but magnify what earlier rounding did to those."""
        evidence = self.evidence
        bar = evidence.limit * evidence.unit
        # Small elements' errors drown in a sum, so they count only if the result still shows them.
        for measure in ("overall", "typical")[
            : 1 + (evidence.final.typical > max(bar, 8 * evidence.final.overall))
        ]:
            rows = [row for row in self.rows if row.index not in barred and row.index not in evidence.tables]
            rows = [row for row in rows if getattr(row.carried, measure) > bar and not row.unfit]
            rows = [row for row in rows if not self.is_void(row) and not _is_own(row, measure)]
            groups = _by_line(row for row in rows if self.growth(row, measure) > _GROWTH)
            groups.sort(key=lambda group: -max(self.growth(row, measure) for row in group))
            yield from filter(
                None, (self._amplifier(group, measure, barred) for group in groups[:_MOST_TRIED])
            )

    def loops(self, barred: set[int]) -> Iterator[Suspect]:
        """A line that runs again and again on its own result, and loses a little each time."""
        evidence, runs = self.evidence, defaultdict(list)
        for row in self.rows:
            if row.added.overall and row.index not in barred and row.index not in evidence.tables:
                runs[row.key[:3]].append(row)
        worn = [
            rows
            for rows in runs.values()
            if len(rows) >= _LOOP
            and rows[-1].carried.overall
            > max(evidence.limit * evidence.unit / 2, _GROWTH * rows[0].carried.overall)
        ]
        worn.sort(key=lambda rows: (_name(rows[0]) not in _SUMS, -rows[-1].carried.overall))
        for rows in worn[:2]:
            first, last = rows[0].index, rows[-1].index
            body = evidence.ancestors([last], lambda row, first=first: row.index >= first) - barred  # type: ignore[misc]
            if first in body and self._is_smooth(frozenset(body)):
                parts = dict.fromkeys([(frozenset(row.index for row in rows),), (frozenset(body),)])
                words = f"it rounds a running result to {name_of(rows[0].dtype)} {len(rows):,} times"
                suspect = Suspect("narrow accumulator", last, words, tuple(parts))
                yield replace(suspect, limit=sound_score(evidence.dtype, len(rows)))


def _alone(group: list[Row]) -> tuple[tuple[Part, ...], ...]:
    return (tuple(frozenset([row.index]) for row in group),)
