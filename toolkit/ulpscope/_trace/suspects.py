"""Reads the rows for steps that may be at fault, and finds the parts of the run to widen for each."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ulpscope._common.result import figure
from ulpscope._interpreters.traits import Trait
from ulpscope._verdict.thresholds import FAULT_FACTOR

from . import thresholds as limits
from .recorder import INPUTS, Row
from .scores import is_finite, name_of, sound_score, unit
from .traced_run import TracedRun

# The indices of steps that are widened together.
Part = frozenset[int]
# One part for each time that a suspect's line runs. The first holds the suspect.
Parts = tuple[Part, ...]


@dataclass(frozen=True)
class Suspect:
    detail: str
    row: Row
    reason: str
    # What to try widening, smallest first.
    choices: list[Parts]
    # The rows prove the fault, whatever it does to the result. Otherwise the part is scored as one operation.
    proven: bool = False
    # The score of a step that needs no more scoring, over the limit for sound ones.
    excess: float = math.nan
    limit: float = 0.0


def _by_line(rows: Iterable[Row]) -> list[list[Row]]:
    """One line of code is one fault, in however many layers it runs."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.key.source, row.key.op].append(row)
    return list(groups.values())


def _leading(group: list[Row], size: Callable[[Row], float]) -> list[Row]:
    """The group, led by the first step that is about as bad as any."""
    least = limits.LEADING_SHARE * max(map(size, group))
    lead = next(row for row in group if size(row) >= least)
    return [lead, *(row for row in group if row is not lead)]


def _alone(group: list[Row]) -> list[Parts]:
    return [tuple(frozenset([row.index]) for row in group)]


def _keeps_error(row: Row) -> bool:
    return Trait.KEEPS_RELATIVE_ERROR in row.traits


class Suspects:
    def __init__(self, run: TracedRun) -> None:
        self.run, self.all = run, run.rows
        self.rows = [row for row in self.all if row.index in run.reaching and row.is_float]
        self._is_finite = all(map(is_finite, run.outputs.values()))
        self._children = defaultdict(list)
        for row in self.all:
            for parent in row.parents if not row.is_view else ():
                self._children[parent].append(row.index)

    def _forward(self, row: Row, passes: Callable[[Row], bool]) -> Part:
        """The step and its descendants, up to and including the first ones that fail `passes`."""
        part, waiting = {row.index}, [row.index]
        while waiting:
            fresh = [child for child in self._children[waiting.pop()] if child not in part]
            part.update(fresh)
            waiting += [child for child in fresh if passes(self.all[child])]
        return frozenset(part)

    def _backward(self, row: Row, barred: set[int]) -> list[Part]:
        """The step with its ancestors, back to each point where they all come from one tensor."""

        def sources(row: Row) -> set[int]:
            return set(row.parents) - self.run.tables - barred

        part, frontier, found = {row.index}, sources(row), list[Part]()
        while (latest := max(frontier, default=INPUTS)) != INPUTS and len(part) < limits.MOST_STEPS:
            rounds = any(self.all[each].added.overall for each in part - {row.index})
            leaves_module = not found and self.all[latest].key.module != row.key.module
            if rounds and (len(frontier) == 1 or leaves_module):
                found.append(frozenset(part))
            part.add(latest)
            frontier = frontier - {latest} | sources(self.all[latest])
        return [*found, frozenset(part)][: limits.MOST_TRIED]

    def _backward_choices(self, group: list[Row], barred: set[int]) -> list[Parts]:
        each = [self._backward(row, barred) for row in group]
        return [tuple(parts[min(n, len(parts) - 1)] for parts in each) for n in range(len(each[0]))]

    def _unfit_choices(self, group: list[Row]) -> list[Parts]:
        return [tuple(self._forward(row, lambda row: row.unfit) for row in group)]

    def _is_narrow(self, row: Row) -> bool:
        return row.is_float and unit(row.dtype) > self.run.unit

    def casts(self) -> Iterator[Suspect]:
        """Rounding to a format narrower than the one the run works in."""
        run, covered, reach = self.run, set[int](), dict[int, Part]()
        for row in self.rows:
            if self._is_narrow(row) and row.added.overall and row.index not in covered:
                reach[row.index] = self._forward(row, self._is_narrow)
                covered |= reach[row.index]
        # The casts of one narrow operation's several inputs are one fault.
        faults: list[tuple[list[Row], set[int]]] = []
        for group in _by_line(self.all[index] for index in reach):
            narrow = {each for row in group for each in reach[row.index] if self._is_narrow(self.all[each])}
            if joined := next((rows for rows, steps in faults if steps & narrow), None):
                joined.extend(group)
            else:
                faults.append((group, narrow))
        for group, _ in faults:
            parts = [reach[row.index] for row in group]
            parts[0] = parts[0].union(*(each for each in parts if each & parts[0]))
            reason = f"it rounds to {name_of(group[0].dtype)}, in a run that works in {run.format}"
            yield Suspect("stray cast", group[0], reason, [tuple(parts)], proven=True)
        cut = (row for row in self.rows if row.from_bits and row.added.worst > limits.DROPPED_BITS * run.unit)
        for group in _by_line(cut):
            size = figure(group[0].added.worst / run.unit)
            reason = f"it drops bits, which moves values by up to {size} roundings"
            yield Suspect("stray cast", group[0], reason, _alone(group), proven=True)

    def _excess(self, row: Row) -> float:
        """A wider step's error matters as far as it shows in the working format."""
        return row.scores.at_scale * min(unit(row.dtype) / self.run.unit, 1) / row.limit

    def operations(self) -> Iterator[Suspect]:
        """Kernels that are wrong on their own inputs."""
        rows = [row for row in self.rows if not row.from_bits and not row.makes]
        for group in _by_line(row for row in rows if self._excess(row) > 1):
            lead = (group := _leading(group, self._excess))[0]
            size, limit, excess = figure(lead.scores.at_scale), figure(lead.limit), self._excess(lead)
            reason = (
                f"on its own inputs it is {size} roundings off, where a sound kernel stays within {limit}"
            )
            proven = excess > FAULT_FACTOR and not lead.in_tail
            yield Suspect("faulty operation", lead, reason, _alone(group), proven, excess)
        for group in _by_line(row for row in rows if row.truncation and unit(row.dtype) >= self.run.unit):
            yield Suspect("truncating store", group[0], group[0].truncation, _alone(group), proven=True)

    def _entering(self, row: Row, measure: str = "overall") -> float:
        return max((getattr(self.all[i].carried, measure) for i in row.parents if i != INPUTS), default=0.0)

    def _is_harmless(self, row: Row) -> bool:
        """Whether the NaN or infinity that a step makes does no damage, as in tanh or behind a mask."""
        if self._is_finite and not row.carried.unmatched:
            return True
        after = [self.all[each] for each in self._forward(row, lambda row: row.nonfinite)]
        if any(each.nonfinite and each.index in self.run.exits for each in after):
            return False
        allowed = max(self.run.sound_error / 2, limits.HEALED_GROWTH * self._entering(row))
        healed = (each.carried for each in after if not each.nonfinite)
        return all(not error.unmatched and error.overall <= allowed for error in healed)

    def ranges(self) -> Iterator[Suspect]:
        """Overflow, NaN and underflow. Those that reach the result as NaN or infinity come first."""
        run = self.run
        spoiled = run.ancestors(() if self._is_finite else run.ends, lambda row: row.nonfinite)
        makers = [row for row in self.rows if row.makes and not self._is_harmless(row)]
        makers.sort(key=lambda row: row.index not in spoiled)
        for group in _by_line(makers)[: limits.MOST_LOCAL]:
            lead, form = group[0], name_of(group[0].dtype)
            is_own = math.isinf(lead.scores.strict)
            if lead.makes == "overflow" or lead.unfit:
                choices = self._unfit_choices(group)
            else:
                choices = _alone(group) if is_own else self._backward_choices(group, set())
            if is_own:
                reason = f"it gives NaN or infinity where the result on its own inputs fits {form}"
            elif lead.makes == "overflow":
                reason = f"its result is too large for {form}"
            else:
                also = "and not in the promoted run" if lead.carried.unmatched else "as the promoted run does"
                reason = f"it makes {lead.makes} from inputs that hold none, {also}"
            yield Suspect(lead.makes, lead, reason, choices, lead.index in spoiled, math.inf)
        lost = (row for row in self.rows if row.unfit and row.underflows and not self._is_narrow(row))
        for group in _by_line(row for row in lost if row.added.overall > run.sound_error):
            reason = f"its results are too small for {name_of(group[0].dtype)} to hold their digits"
            excess = group[0].added.overall / run.sound_error
            yield Suspect("underflow", group[0], reason, self._unfit_choices(group), excess=excess)

    def growth(self, row: Row, measure: str = "overall") -> float:
        """How many times the error that leaves a step exceeds what enters it, or one rounding."""
        return float(getattr(row.carried, measure) / max(self._entering(row, measure), self.run.unit / 2))

    def is_void(self, row: Row) -> bool:
        """Whether the promoted result is itself only rounding, as the mean of centred values is."""
        float64_gain = self.run.unit / 2.0**-53
        return float64_gain > 1 and row.carried.peak > float64_gain / limits.VOID_ROUNDINGS

    def _is_smooth(self, part: Iterable[int]) -> bool:
        """A result that jumps, or may take either sign, changes when widened without any step being wrong."""
        rows = (self.all[each] for each in part)
        return not any(Trait.NOT_UNIQUE in row.traits or (row.jumps and row.carried.overall) for row in rows)

    def _is_early_cast(self, row: Row) -> bool:
        """Whether it is the first to round values that were computed in a wider format."""
        wide = bool(row.parents) and self.run.fine.issuperset(row.parents)
        return (
            wide and row.key.op == "aten._to_copy" and row.added.overall > limits.EARLY_CAST * self.run.unit
        )

    def _amplifier(self, group: list[Row], measure: str, barred: set[int]) -> Suspect | None:
        group = _leading(group, lambda row: self.growth(row, measure))
        choices = [parts for parts in self._backward_choices(group, barred) if self._is_smooth(parts[0])]
        if not choices:
            return None
        lead, steps = group[0], [self.all[each] for each in sorted(choices[-1][0])]
        op, factor = lead.key.op, figure(self.growth(lead, measure))
        if counted := next((row for row in steps if row.from_integers and row.added.overall), None):
            reason = f"{name_of(counted.dtype)} cannot hold all of these whole numbers, and {op} shows it"
            return Suspect("rounded integers", counted, reason, choices[-1:])
        for cast in filter(self._is_early_cast, steps if Trait.ADDS not in lead.traits else ()):
            if lead.index in (part := self._forward(cast, _keeps_error)):
                reason = f"it rounds too early, and {op} multiplies that error by {factor}"
                return Suspect("stray cast", cast, reason, [(part,)])
        grows = f"the error grows {factor} times here"
        if _keeps_error(lead) or lead.underflows:
            # The error only shows here. It was made where the worst element's error grew most.
            earlier = max(steps, key=lambda row: self.growth(row, "worst"))
            if _keeps_error(earlier) and not earlier.underflows:
                before = self.run.ancestors([earlier.index])
                earlier = next((row for row in steps if row.underflows and row.index in before), earlier)
            if earlier.underflows and Trait.ADDS not in earlier.traits:
                reason = (
                    f"some of its results are too small for {name_of(earlier.dtype)} to hold their digits"
                )
                return Suspect("underflow", earlier, reason, choices)
            if earlier is not lead and earlier.scores.strict > FAULT_FACTOR * earlier.limit:
                size = figure(earlier.scores.strict)
                reason = f"its small results are up to {size} roundings off, and {op} depends on those"
                return Suspect("faulty operation", earlier, reason, choices)
            if (worst := self.growth(earlier, "worst")) > self.run.limit and Trait.ADDS in earlier.traits:
                lead, grows = earlier, f"some elements' error grows {figure(worst)} times here"
        cancels = lead.traits & (Trait.ADDS | Trait.MULTIPLIES_MATRICES)
        detail = "cancellation" if cancels else "amplified rounding"
        return Suspect(detail, lead, f"it is accurate itself, but {grows}", choices)

    def _amplifies(self, row: Row, measure: str) -> bool:
        added, carried = getattr(row.added, measure), getattr(row.carried, measure)
        is_own = added > limits.OWN_SHARE * carried and not row.underflows
        stands_out = carried > self.run.sound_error and self.growth(row, measure) > limits.GROWTH
        return stands_out and not (is_own or row.unfit or self.is_void(row))

    def amplifiers(self, barred: set[int]) -> Iterator[Suspect]:
        """Steps that are right on their inputs, but magnify what earlier rounding did to those."""
        rows = [row for row in self.rows if row.index not in barred and row.index not in self.run.tables]
        # Small elements' errors drown in a sum, so they count only if the result still shows them.
        for measure in dict.fromkeys(["overall", self.run.final.measure(self.run.sound_error)]):
            groups = _by_line(row for row in rows if self._amplifies(row, measure))
            groups.sort(key=lambda group: -max(self.growth(row, measure) for row in group))
            for group in groups[: limits.MOST_TRIED]:
                if suspect := self._amplifier(group, measure, barred):
                    yield suspect

    def loops(self, barred: set[int]) -> Iterator[Suspect]:
        """A line that runs again and again on its own result, and loses a little each time."""
        run, turns, worn = self.run, defaultdict(list), []
        for row in self.rows:
            if row.added.overall and row.index not in barred and row.index not in run.tables:
                turns[row.key._replace(turn=0)].append(row)
        for rows in turns.values():
            allowed = max(run.sound_error / 2, limits.GROWTH * rows[0].carried.overall)
            if len(rows) >= limits.LOOP_TURNS and rows[-1].carried.overall > allowed:
                worn.append(rows)
        worn.sort(key=lambda rows: (Trait.ADDS not in rows[0].traits, -rows[-1].carried.overall))
        for rows in worn[: limits.MOST_LOOPS]:
            first, last = rows[0], rows[-1]
            body = frozenset(each for each in run.ancestors([last.index]) - barred if each >= first.index)
            if first.index in body and self._is_smooth(body):
                line, limit = frozenset(row.index for row in rows), sound_score(run.dtype, len(rows))
                reason = f"it rounds a running result to {name_of(first.dtype)} {len(rows):,} times"
                choices: list[Parts] = [(line,)] if body == line else [(line,), (body,)]
                yield Suspect("narrow accumulator", last, reason, choices, limit=limit)
