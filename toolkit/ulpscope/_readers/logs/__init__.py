"""Numerical failures in a test log."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ulpscope._common.result import Message, Result, count
from ulpscope._common.text import Source

from .failure import Failure
from .scan import LONGEST_LINE, failures
from .totals import Totals
from .wordings import mentions_failure

__all__ = ["Failure", "Totals", "Triage", "failures", "triage"]

SHOWN = 20
_RECOGNISED = (
    ("NumPy, JAX, TensorFlow", '"Not equal to tolerance", "Arrays are not ...", "Items are not equal"'),
    ("torch", '"Tensor-likes are not close", "Scalars are not close", "failed to compare as equal"'),
    ("Paddle OpTest", '"Output (...) has diff at", "max gradient diff ... over limit"'),
    ("PaddleAPITest", '"[accuracy error]", "[paddle_accuracy]"'),
    ("dynamo, gradcheck", '"RMSE (res-fp64)", "allclose not within tol", "Jacobian mismatch"'),
    ("pytest.approx, Liger", '"comparison failed", "Number of mismatched elements"'),
    ("unittest, ulpscope", '"within ... places", "not close: ... elements outside"'),
    ("googletest, Polygraphy", '"The difference between", "Difference exceeds tolerance"'),
)


@dataclass(frozen=True, repr=False)
class Triage(Result):
    """The failures of one log, in order. `cut_lines` counts the lines that were too long to read whole.

    `unrecognised` is how many more failed tests the log reports than these failures account for.
    """

    failures: tuple[Failure, ...]
    cut_lines: int = 0
    # Failures that the command line counted and did not keep.
    _dropped: int = 0
    unrecognised: int = 0

    def __len__(self) -> int:
        return len(self.failures)

    def __iter__(self) -> Iterator[Failure]:
        return iter(self.failures)

    def __getitem__(self, index: int) -> Failure:
        return self.failures[index]

    def _message(self) -> Message:
        cut = f"{count(self.cut_lines, 'line')} ran past {LONGEST_LINE:,} characters"
        remarks = [f"{cut}; a failure beyond that is missed"] if self.cut_lines else []
        if self.unrecognised:
            tests = count(self.unrecognised, "failed test")
            remarks.append(f"the log reports {tests} with no recognised message, which may be numerical too")
        if found := len(self) + self._dropped:
            limit = "A log never says which side is wrong."
            if any(failure.rmse for failure in self.failures):
                limit = "Only dynamo's RMSE says which side is further from float64."
            return Message(f"{count(found, 'numerical failure')}. {limit}", remarks=remarks)
        answer = "No numerical failure found. These wordings are recognised:"
        advice = "Tests may have failed in other words: a bare `assert allclose(...)` prints no figures."
        return Message(answer, _RECOGNISED, remarks, advice)

    def _messages(self) -> Sequence[Message]:
        messages = [self._message(), *(failure._message() for failure in self.failures[:SHOWN])]
        if (more := len(self) + self._dropped - SHOWN) > 0:
            messages.append(
                Message(f"{more:,} more are in .failures; `ulpscope triage LOG` prints them all.")
            )
        return messages


def triage(log: Any) -> Triage:
    """Find the numerical failures in a log, and say how large each is.

    `log` is a path or the text itself. Text of one line must hold a failure, or it is taken for a path.
    """
    source = Source.of(log, one_line=isinstance(log, str) and mentions_failure(log))
    cut: list[int] = []
    found = tuple(failures(source, cut.append, totals := Totals()))
    return Triage(found, len(cut), unrecognised=totals.unrecognised)
