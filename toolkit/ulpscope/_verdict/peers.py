"""What other implementations lose on the same inputs, and a side's errors in norm beside theirs."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ulpscope._arrays.formats import FLOATS, Array, Format
from ulpscope._common.result import figure
from ulpscope._interpreters.traits import Trait
from ulpscope._references.formula import Formula
from ulpscope._references.noise import plain_sum
from ulpscope._references.thresholds import ACCUMULATOR_BITS
from ulpscope._references.truth import Truth

from . import thresholds
from .accuracy import Accuracy


@dataclass
class Peers:
    """The results that one side is compared with. Each is computed when it is first needed."""

    truth: Truth
    # The definition, or else the other side. An operator has its own evaluation orders instead.
    formula: Formula | None
    is_definition: bool
    measure: Callable[[Array], Accuracy]
    # Along each axis, the indices of the whole result that are judged.
    indices: Sequence[Any]

    @functools.cached_property
    def native(self) -> Accuracy | None:
        """The function's result as it runs."""
        return self.measure(self.formula.value) if self.formula else None

    @functools.cached_property
    def stepwise(self) -> Accuracy | None:
        value = self.formula.stepwise if self.formula else None
        return None if value is None else self.measure(value)

    @property
    def all(self) -> Sequence[Accuracy]:
        return [each for each in (self.native, self.stepwise) if each and each._format]

    def steps_explain(self, own: Accuracy) -> bool:
        """Whether a sound, fused function would lose as much if each of its steps were rounded."""
        if not self.native or self.native.grade != "sound" or not self.stepwise:
            return False
        return own.score <= thresholds.FAULT_FACTOR * self.stepwise.score

    def by_jumps(self, own: Accuracy) -> Accuracy:
        """Each jump may be within rounding of the input, but a sound side crosses only so many."""
        if own.grade != "sound" or own._jumps is None or own._jumps.size <= thresholds.FREE_JUMPS:
            return own
        # Inputs in 16 bits leave so much room that it hides a wrong rounding rule. Wider inputs near so many
        # jumps lie on a grid, where a sound side may well cross all of them.
        if not self.native or self.truth.form.precision > thresholds.NARROW_BITS:
            return own
        usual = max(
            0 if x is None or x._jumps is None else x._jumps.size for x in (self.native, self.stepwise)
        )
        if own._jumps.size <= thresholds.FREE_JUMPS + thresholds.MOST_JUMPS * usual:
            return own
        finding = f"it crosses {own._jumps.size:,} jumps, where a sound run crosses {usual:,}"
        if max(own._jumps.mean(), 1 - own._jumps.mean()) < thresholds.ONE_WAY_JUMPS:
            return dataclasses.replace(own, grade="unclear", _finding=finding, _cause=None, notes=())
        return dataclasses.replace(
            own,
            grade="faulty",
            _finding=f"{finding}, nearly all one way",
            _cause=None,
            notes=(),
            _decisive=own._suspect,
        )

    def _ratios(self, form: Format) -> Iterator[float]:
        """From the cheapest on, what each kind of sound implementation loses in norm."""
        orders = map(self.measure, self.truth.other_orders(self.truth.dtype_for(form.dtype)))
        yield thresholds.PEER_NORM * max((x._norms.ratio for x in (self.native, *orders) if x), default=0)
        if form.precision >= ACCUMULATOR_BITS:
            yield thresholds.PEER_NORM * plain_sum(
                max(self.truth.terms, self.truth.least_terms), form.precision
            )
        if self.stepwise:
            yield thresholds.STEPWISE_NORM * self.stepwise._norms.ratio

    def in_norm(self, own: Accuracy) -> Accuracy | None:
        """`own` as its errors taken together grade it. None if they are no larger than sound ones."""
        if not own._format or (self.truth.is_inferred and not self.formula):
            return None
        form, norms = FLOATS[own._format], own._norms
        is_narrow = form.precision <= thresholds.NARROW_BITS
        least = thresholds.SOUND_NORM if is_narrow else thresholds.WIDE_SOUND_NORM
        is_long = self.formula is not None and self.formula.observed.steps > thresholds.LONG_COMPUTATION
        room = thresholds.LONG_COMPUTATION_ROOM if is_long else 1
        for limit in (room * each for each in itertools.accumulate(self._ratios(form), max, initial=least)):
            if norms.excess <= limit:
                return None
        where = f" in {norms.place(self.indices)}" if norms.kind else ""
        finding = (
            f"its 2-norm error{where} is {figure(norms.worst_ratio)} times a plain implementation's, "
            f"where sound ones stay within {figure(limit * norms.chance)}"
        )
        # One selection that rounding has flipped can make up the whole norm.
        may_flip = self.formula is not None and Trait.SELECTS in self.formula.observed.traits
        is_proven = norms.excess > limit * thresholds.NORM_FAULT_FACTOR and not may_flip
        grade = "faulty" if is_proven else "unclear"
        where_faulty = norms.mask(self.truth.shape)
        return dataclasses.replace(own, grade=grade, reason="", _finding=finding, _decisive=where_faulty)
