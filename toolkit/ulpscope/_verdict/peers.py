"""What other implementations lose on the same inputs, and a side's errors in norm beside theirs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ulpscope._arrays.formats import FLOATS, Array
from ulpscope._common.result import figure
from ulpscope._references.formula import Formula
from ulpscope._references.noise import plain_sum
from ulpscope._references.truth import Truth

from . import thresholds
from .accuracy import Accuracy


@dataclass
class Peers:
    """The results that one side is compared with. Each is computed when it is first needed."""

    truth: Truth
    # The definition, or else the other side. An operator has its own evaluation orders instead.
    formula: Formula | None
    measure: Callable[[Array], Accuracy]

    @functools.cached_property
    def native(self) -> Accuracy | None:
        """The function's result as it runs."""
        return self.formula and self.measure(self.formula.value)

    @functools.cached_property
    def stepwise(self) -> Accuracy | None:
        value = self.formula and self.formula.stepwise
        return None if value is None else self.measure(value)

    @property
    def all(self) -> Sequence[Accuracy]:
        return [each for each in (self.native, self.stepwise) if each and each._format]

    def steps_explain(self, own: Accuracy) -> bool:
        """Whether a sound, fused function would lose as much if each of its steps were rounded."""
        if not self.native or self.native.grade != "sound" or not self.stepwise:
            return False
        return own.score <= thresholds.FAULT_FACTOR * self.stepwise.score

    def _ratios(self, own: Accuracy) -> Sequence[Callable[[], float]]:
        """From the cheapest on, what each kind of sound implementation loses in norm."""
        form, truth = FLOATS[own._format], self.truth

        def of(*found: Accuracy | None) -> float:
            return max((each._norms.ratio for each in found if each), default=0)

        def summed() -> float:
            has_long_sums = plain_sum(1, form.precision) > 0
            return plain_sum(max(truth.terms, truth.least_terms), form.precision) if has_long_sums else 0

        orders = truth.other_orders(truth.dtype_for(form.dtype))
        return [lambda: of(self.native, *map(self.measure, orders)), summed, lambda: of(self.stepwise)]

    def in_norm(self, own: Accuracy, shape: tuple[int, ...]) -> Accuracy:
        """`own`, with a worse grade if its errors taken together are larger than sound ones."""
        if own.grade == "faulty" or not own._format or (self.truth.is_inferred and not self.formula):
            return own
        is_narrow = FLOATS[own._format].precision <= thresholds.NARROW_BITS
        norms, usual = own._norms, 1.0
        limit = thresholds.SOUND_NORM if is_narrow else thresholds.WIDE_SOUND_NORM
        for ratio in self._ratios(own) if norms.excess > limit else ():
            usual = max(usual, ratio())
            if norms.excess <= (limit := max(limit, thresholds.PEER_NORM * usual)):
                break
        if norms.excess <= limit:
            return own
        where = f" in {norms.place}" if norms.place else ""
        finding = (
            f"its 2-norm error{where} is {figure(norms.worst_ratio / usual)} times a plain implementation's, "
            f"where sound ones stay within {figure(limit * norms.chance / usual)}"
        )
        grade = "faulty" if norms.excess > limit * thresholds.NORM_FAULT_FACTOR else "unclear"
        return dataclasses.replace(own, grade=grade, reason="", _finding=finding, _decisive=norms.mask(shape))
