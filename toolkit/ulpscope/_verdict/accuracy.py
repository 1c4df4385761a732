"""How far one result is from the exact one."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._common.result import Message, Result, figure
from ulpscope._references.norms import Norms

from . import thresholds
from .terms import Cause, Edit, Symptom

if TYPE_CHECKING:
    from .precision.recipes import Recipe

GRADES = ("sound", "unclear", "faulty")


@dataclass(frozen=True, repr=False, eq=False)
class Accuracy(Result):
    """One side against the exact result. A figure that was not measured is NaN."""

    side: str
    status: str = "ok"
    # "sound", "faulty" or "unclear"; `reason` says why it is unclear.
    grade: str = "unclear"
    reason: str = ""
    dtype: str = ""
    max_ulp: float = math.nan
    scale_ulp: float = math.nan
    max_abs: float = math.nan
    max_rel: float = math.nan
    misrounded: float = math.nan
    bias: float = math.nan
    nonfinite_mismatches: int = 0
    worst: tuple[int, ...] | None = None
    score: float = math.nan
    sound_score: float = math.nan
    sound_ulp: float = math.nan
    amplification: float = math.nan
    notes: tuple[str, ...] = ()
    # Under a declared precision: signal over noise in dB for the whole error, for what the format costs and
    # for what the kernel adds; and how it quantises each operand, as far as that was found.
    sqnr: float = math.nan
    format_sqnr: float = math.nan
    added_sqnr: float = math.nan
    recipe: str = ""
    # The quantisers, with any mistake, that reproduce the result or do so after a named edit.
    _recipe: "Recipe" = ()
    # The evidence in words, where ULPs are not its measure.
    _summary: str = ""
    # The edit that reproduces the result, if grading has found it.
    _edit: Edit | None = None
    # Per element, its distance from the recipe's result, over the root mean square of the exact one.
    _added: Array | None = None
    _ulps: Array | None = None
    _decisive: Array | None = None
    # The elements that no sound algorithm gives, unless the operator has an excuse for them.
    _suspect: Array | None = None
    # Set where the result is wrong in a way that already names the cause.
    _cause: Cause | None = None
    # Per element, the largest sound error.
    _allowed: Array | None = None
    _norms: Norms = field(default_factory=Norms)
    # For each jump that it was excused for crossing, whether that led away from zero.
    _jumps: Array | None = None
    # The finding behind the grade, if that was not the largest error.
    _finding: str = ""
    # The format whose ULPs are counted; none for integers.
    _format: str = ""
    # A finer cause that is already known.
    _symptom: Symptom | None = None
    # The side's result in float64, where only that shows the fault.
    _wide: Array | None = None
    # In a sample, the arrays above hold only these indices of each axis.
    _places: tuple[Array, ...] = ()

    def _evidence(self, name_format: bool = False, shown_limit: float = math.inf) -> str:
        """`shown_limit` is the count of ULPs that the message gives as sound, perhaps for another element."""
        if self._summary:
            return self._summary + (f"; {self.reason}" if self.reason else "")
        # Where the reference is unknown, no error was found because none could be looked for.
        found_nothing = not (self.max_ulp or self.nonfinite_mismatches)
        if self._ulps is None or (self.grade == "unclear" and self.reason and found_nothing):
            return self.reason or "not measured"
        parts, largest = [], min(self.max_ulp, thresholds.MEANINGFUL_ULP)
        if self.nonfinite_mismatches:
            parts.append(f"{self.nonfinite_mismatches:,} unmatched NaN or infinity")
        if math.isfinite(self.max_ulp) or not parts:
            if self.max_ulp >= thresholds.MEANINGFUL_ULP:
                amount = f"{self.max_abs:.2g} from exact in absolute terms"
            elif not self._format:
                amount = f"{figure(self.max_ulp)} from exact"
            else:
                amount = f"{figure(self.max_ulp)} {self._unit(name_format)} from exact"
            if largest > thresholds.SCALE_NOTE * max(self.scale_ulp, 1):
                amount += f" ({figure(self.scale_ulp)} ULP at the output's scale)"
            parts.append(amount)
        if self._finding:
            parts = [", ".join(parts) + f"; {self._finding}"]
        elif self.grade == "sound" and self.max_ulp > shown_limit:
            parts.append(self._why_sound())
        elif self.grade != "sound" and self.worst:
            there = self._ulps[tuple(map(np.searchsorted, self._places, self.worst)) or self.worst]
            lead = f"an unexplained {figure(there)}" if there < largest else "worst"
            parts.append(f"{lead} at {list(self.worst)}")
        return ", ".join(parts) + (f"; {self.reason}" if self.reason else "")

    def _why_sound(self) -> str:
        if self.max_ulp <= self.sound_ulp < thresholds.MEANINGFUL_ULP:
            return f"at {list(self.worst or ())}, where rounding explains {figure(self.sound_ulp)}"
        return "where the result jumps" if self._cause else "where the result cancels"

    def _unit(self, name_format: bool) -> str:
        return f"{self._format} ULP" if name_format else "ULP"

    def _message(self) -> Message:
        return Message(f"{self.side} is {self.grade}: {self._evidence()}", remarks=self.notes)


def worst_of(accuracies: Iterable[Accuracy]) -> Accuracy:
    """Among one side's outputs."""
    return max(accuracies, key=lambda each: (GRADES.index(each.grade), np.nan_to_num(each.score)))
