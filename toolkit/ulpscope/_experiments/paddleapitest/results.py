"""What became of one line, and of a file of them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ulpscope._common.result import Message, Result, count, printable
from ulpscope._experiments.tolerance.planted_bugs import ZEROS
from ulpscope._experiments.tolerance.tolerance import Tolerance
from ulpscope._operators.distributions import shape_text
from ulpscope._verdict.terms import Cause
from ulpscope._verdict.verdict import Verdict

STATUSES = ("ran", "skipped", "unparsed")
_OTHER_KERNELS = "another device or build has other kernels"


def _short(text: str, most: int) -> str:
    return printable(text if len(text) <= most else f"{text[: most - 3]}...")


@dataclass(frozen=True, repr=False, eq=False)
class ApiCase(Result):
    """One line. In `verdict` and `tolerance`, actual is Paddle, and expected is torch or else exact."""

    line: int
    text: str
    status: str
    # Why it did not run, or why a line that ran has no tolerance.
    reason: str = ""
    api: str = ""
    backward: bool = False
    shrunk: bool = False
    # A length that the rounding error grows with was shrunk too.
    shortened: bool = False
    # Those that ran, in the order of the line's tensors.
    shapes: tuple[tuple[int, ...], ...] = ()
    verdict: Verdict | None = None
    tolerance: Tolerance | None = None
    notes: tuple[str, ...] = ()
    device: str = "cpu"

    def _finding(self) -> str:
        if (verdict := self.verdict) is None:
            return self.reason
        if verdict.actual.status != "ok":
            return f"Paddle {verdict.actual.reason.replace('_', ' ', 1)}"
        cause = verdict.cause.replace("_", " ")
        who = {"actual": "Paddle is", "expected": "torch is", "both": "both are", "neither": "neither is"}
        if verdict.culprit not in who:
            return "undecided" if verdict.cause == Cause.UNDECIDED else f"undecided: {cause}"
        if verdict._shape_mismatch:
            return "the values are sound, but a result has another shape"
        if verdict.culprit == "neither" and verdict.expected.side == "exact":
            return f"Paddle alone ran, and is not at fault: {cause}"
        faulty = [side for side in (verdict.actual, verdict.expected) if side.grade == "faulty"]
        if verdict.cause == Cause.UNDECIDED:
            cause = "cause undecided"
        if faulty and not any(side.nonfinite_mismatches for side in faulty):
            cause += f", off by up to {max(side.max_abs for side in faulty):.2g}"
        return f"{who[verdict.culprit]} at fault: {cause}"

    def _shrinkage(self) -> str:
        text = f"shrunk to {', '.join(map(shape_text, self.shapes))}"
        return f"{text} (not valid at full size)" if self.shortened else text

    def _row(self) -> tuple[str, str, str, str]:
        """The line's number, its API, its status, and the outcome."""
        parts = [self._finding()]
        if t := self.tolerance:
            stopgap = " (a stop-gap)" if t.stopgap else ""
            parts.append(t._limits() + stopgap + (" (all zeros would pass)" if ZEROS in t.hidden else ""))
        elif self.verdict:
            parts.append(f"no tolerance: {self.reason}")
        if self.shrunk:
            parts.append(self._shrinkage())
        api = _short(self.api.removeprefix("paddle."), 40) + (" (backward)" if self.backward else "")
        return str(self.line), api, self.status, "; ".join(parts)

    def _message(self) -> Message:
        rows = [("case", _short(self.text, 300))]
        if self.backward:
            rows.append(("pass", "backward"))
        if not self.verdict:
            return Message(f"line {self.line}: {self.status}, {self.reason}", rows)
        rows.append(("ran", f"here on {self.device}, with new inputs; {_OTHER_KERNELS}"))
        if self.shrunk:
            rows.append(("", self._shrinkage()))
        if not self.tolerance:
            rows.append(("tolerance", f"none: {self.reason}"))
        return Message(f"line {self.line}: {self._finding()}", rows, [f"note: {n}" for n in self.notes])

    def _messages(self) -> list[Message]:
        return [part._message() for part in (self, self.verdict, self.tolerance) if part]


@dataclass(frozen=True, repr=False, eq=False)
class Cases(Result):
    """The result of `diagnose_cases`: one ApiCase per line, in the file's order."""

    cases: tuple[ApiCase, ...]

    def __len__(self) -> int:
        return len(self.cases)

    def __iter__(self) -> Iterator[ApiCase]:
        return iter(self.cases)

    def __getitem__(self, index: Any) -> Any:
        return self.cases[index]

    def _message(self) -> Message:
        statuses = Counter(case.status for case in self)
        tally = ", ".join(f"{statuses[status]:,} {status}" for status in STATUSES if statuses[status])
        answer = f"{count(len(self), 'case')}: {tally}"
        culprits = Counter(case.verdict.culprit for case in self if case.verdict)
        for name, role in (("Paddle", "actual"), ("torch", "expected")):
            if blamed := culprits[role] + culprits["both"]:
                answer += f"; {name} is at fault in {blamed:,}"
        if undecided := culprits["undecided"]:
            answer += f"; {undecided:,} undecided"
        devices = sorted({case.device for case in self if case.verdict})
        remarks = [f"these ran here on {name}; {_OTHER_KERNELS}" for name in devices]
        if tolerances := [case.tolerance for case in self if case.tolerance]:
            weakest = max(tolerances, key=lambda t: t.false_alarm_bound)
            remarks.append(f"each tolerance was checked; at worst, {weakest._check()}")
        if any(case.shrunk and case.tolerance for case in self):
            remarks.append(
                "a shrunk line's tolerance is extrapolated to its own shapes, unless it says 'not valid'"
            )
        rows = [("line", "API", "status", "outcome"), *(case._row() for case in self)]
        return Message(answer, rows, remarks, header=True)
