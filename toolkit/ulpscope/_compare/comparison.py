"""What `compare` returns, and how it reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ulpscope._common.result import Message, Result, count

from .thumbnail import Thumbnail
from .ulp import UNBOUNDED

# The next step for two results, in Python and in the shell. Capitals are for the reader to fill in.
DIAGNOSE = (
    "us.diagnose(ACTUAL, EXPECTED, INPUTS, op=OP)",
    "ulpscope diagnose ACTUAL EXPECTED --op OP --inputs INPUTS",
)
_LISTED = 20
_COLUMNS = ("name", "outside", "largest gap", "over largest value", "ULP")


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """The result of `compare`. The maxima cover the finite pairs, so a NaN hides nothing."""

    ok: bool
    total: int
    mismatched: int
    nonfinite_mismatches: int
    max_abs: float
    max_rel: float
    max_ulp: int
    # The smallest value that passes the finite pairs when used as both rtol and atol.
    needed: float
    worst: str | None
    rtol: float | None
    atol: float | None
    ulp_limit: int | None
    problems: tuple[str, ...]
    notes: tuple[str, ...]
    # Elements of printed text that could be inside or outside the limit. They are no mismatches.
    undecided: int = 0
    # A side has lost digits in print, so each gap is the least that the digits allow.
    printed: bool = False
    # Where there are several arrays, the comparison of each by its name, worst first.
    outputs: Mapping[str, "Comparison"] = field(default_factory=dict, compare=False)
    # What the files hold besides the arrays that were compared, unless both hold the very same.
    unchecked: tuple[str, ...] = ()
    # The largest gap over the largest |expected|, which ranks the outputs.
    _scaled: float = field(default=0.0, compare=False)
    _sample: Thumbnail | None = field(default=None, compare=False)

    def __bool__(self) -> bool:
        return self.ok

    def _badness(self) -> tuple[bool, bool, float]:
        return not self.ok, bool(self.problems or self.nonfinite_mismatches), self._scaled

    def _gaps(self) -> tuple[str, str]:
        size = f"{self.max_abs:,}" if isinstance(self.max_abs, int) else f"{self.max_abs:.3g}"
        return size, "unbounded" if self.max_ulp == UNBOUNDED else f"{self.max_ulp:,}"

    def _headline(self, limit: str) -> str:
        if self.undecided and self.ok:
            return (
                f"undecided: no mismatch shows, but {self.undecided:,} of {count(self.total, 'element')} "
                f"{'has' if self.undecided == 1 else 'have'} too few printed digits to check {limit}"
            )
        if self.ok and self.unchecked:
            return f"incomplete: {count(self.total, 'element')} within {limit}, but not all was checked"
        if self.ok:
            return f"close: {count(self.total, 'element')} within {limit}"
        if self.problems:
            return f"not close: {'; '.join(self.problems)}"
        return f"not close: {self.mismatched:,} of {count(self.total, 'element')} outside {limit}"

    def _message(self) -> Message:
        limit = f"rtol={self.rtol!r}, atol={self.atol!r}"
        if self.ulp_limit is not None:
            limit = f"max_ulp={self.ulp_limit}"
        rows = []
        if self.problems and self.mismatched:
            rows.append(("elsewhere", f"{self.mismatched:,} of {self.total:,} outside {limit}"))
        if self.nonfinite_mismatches:
            rows.append(("NaN or infinity", f"{self.nonfinite_mismatches:,} unmatched"))
        if self.undecided and not self.ok:
            rows.append(("undecided", f"{self.undecided:,} more, with too few printed digits"))
        if self.worst:
            size, ulps = self._gaps()
            if self.max_abs:
                gaps = f"{size} absolute, {self.max_rel:.3g} relative, {ulps} ULP"
                rows.append(("largest gap", f"at least {gaps}" if self.printed else gaps))
            rows.append(("worst", self.worst))
        notes = [f"unchecked: {each}" for each in self.unchecked[:_LISTED]]
        if len(self.unchecked) > _LISTED:
            notes.append(f"and {len(self.unchecked) - _LISTED:,} more unchecked")
        notes += [f"note: {note}" for note in self.notes[:_LISTED]]
        if len(self.notes) > _LISTED:
            notes.append(f"and {count(len(self.notes) - _LISTED, 'more note')}")
        advice = shell_advice = ""
        if self.ok and self.undecided:
            advice = "Save the values as .npy to compare every digit."
        elif not self.ok and not self.problems:
            # Printed results have too few digits to be judged.
            lead = "With both results as .npy and the inputs," if self.printed else "With the inputs,"
            advice, shell_advice = (f"{lead} `{call}` says which side is wrong." for call in DIAGNOSE)
        return Message(self._headline(limit), rows, notes, advice, shell_advice=shell_advice)

    def _row(self, name: str) -> tuple[str, ...]:
        if self.problems:
            return name, "shapes or masks differ", "-", "-", "-"
        state = f"{self.mismatched:,} of {self.total:,}"
        state += f" ({self.nonfinite_mismatches:,} NaN or inf)" if self.nonfinite_mismatches else ""
        state += f" ({self.undecided:,} undecided)" if self.undecided else ""
        (size, ulps), bound = self._gaps(), "≥ " if self.printed else ""
        return name, state, bound + size, f"{bound}{self._scaled:.2g}", bound + ulps

    def _messages(self) -> list[Message]:
        message = self._message()
        if len(self.outputs) < 2:
            return [message]
        failing = sum(not part.ok for part in self.outputs.values())
        shown = list(self.outputs.items())[: max(failing, _LISTED)]
        answer = f"{failing:,} of {count(len(self.outputs), 'array')} not close, worst first:"
        if not failing and self.problems:
            answer = f"The {len(self.outputs):,} arrays that pair up have no mismatch, worst first:"
        rows = [_COLUMNS, *(part._row(name) for name, part in shown)]
        hidden = len(self.outputs) - len(shown)
        remarks = [f"and {hidden:,} more with no mismatch"] if hidden else []
        # The advice moves below the table.
        table = message._replace(answer=answer, rows=rows, remarks=remarks, header=True)
        return [message._replace(advice="", shell_advice=""), table]
