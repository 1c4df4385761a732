"""The result of `check`."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ulpscope._common.errors import unknown
from ulpscope._common.files import as_path, check_free, write_text
from ulpscope._common.result import Message, Result, count, plain
from ulpscope._experiments.sweep.job import Job

from .case import Case, Space, case_text, shape_of
from .failures import KernelFailure
from .outcomes import LOST, REFUSED, SKIPPED, SOUND, UNDECIDED, UNDEFINED, Judged
from .plan import Topic

if TYPE_CHECKING:
    import pandas as pd

_NAMED_CASES = 3


class ExportedTest(str):
    """A test's text. It is shown as its opening comment, since most of the rest is stored numbers."""

    def __repr__(self) -> str:
        return "\n".join(itertools.takewhile(lambda line: line.startswith("#"), self.splitlines()))


@dataclass(frozen=True, repr=False, eq=False)
class Check(Result):
    """The result of `check`. `frame` has a row for each case."""

    kernel: str
    reference: str
    # No case fails, and enough were judged. If it is False without a failure, `doubt` says why.
    ok: bool
    failures: tuple[KernelFailure, ...]
    doubt: str
    # The number of cases by outcome.
    outcomes: Mapping[str, int]
    # What was not checked, and why.
    notes: tuple[str, ...]
    seed: int
    frame: "pd.DataFrame"
    # Unprepared: `_job.spec` has the reference as its definition, and `_job.sides[0]` is the kernel.
    _job: Job
    # `_space.inputs(case)` gives the inputs of a case.
    _space: Space
    _judged: Mapping[Case, Judged]
    _topics: Mapping[Case, Topic]
    # By dtype, the inputs and parameters whose gradients were judged.
    _wrt: Mapping[str, tuple[str, ...]]
    # Whether the child was a fork: `Process(_job, _forked)` starts another like it.
    _forked: bool
    # The families of values that were asked for.
    _values: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"frame": plain(self.frame.to_dict("records"))}

    def export(self, format: str, path: Any = None, *, overwrite: bool = False) -> str:
        """A test that needs no ulpscope, also written to `path` if one is given. `format` is "pytest".

        It holds the failures, and a few cases chosen to catch the most mutants of the reference.
        """
        from .exported.writing import pytest_file

        if format != "pytest":
            raise unknown("format", format, ["pytest"])
        self._space.example.inputs.refuse_encoded()
        if path is not None:
            check_free(as_path(path), overwrite)
        return ExportedTest(write_text(path, pytest_file(self), overwrite))

    def _listed(self, outcome: str) -> list[str]:
        """A line that names the first cases with this outcome."""
        if not (cases := [case for case, found in self._judged.items() if found.outcome == outcome]):
            return []
        names = "; ".join(case_text(self._space, case) for case in cases[:_NAMED_CASES])
        more = f"; and {len(cases) - _NAMED_CASES:,} more" if len(cases) > _NAMED_CASES else ""
        return [f"{outcome}: {names}{more} ({self._judged[cases[0]].reason.rstrip('.')})"]

    def _message(self) -> Message:
        sound = [case for case, found in self._judged.items() if found.outcome == SOUND]
        if self.failures:
            answer = f"{count(len(self.failures), 'fault')} found"
        elif self.ok:
            dtypes = " and ".join(dict.fromkeys(case.dtype for case in sound))
            answer = f"no fault in {count(len(sound), 'case')} of {dtypes}"
            answer += ", gradients among them" if any(case.grad for case in sound) else ""
        else:
            answer = f"undecided, since {self.doubt}"
        remarks = []
        for number, failure in enumerate(self.failures, 1):
            message = failure._message()
            remarks += [f"{number}. {message.answer}", *(f"   {line}" for line in message.remarks)]
        tally = ", ".join(f"{n:,} {outcome}" for outcome, n in self.outcomes.items())
        remarks.append(f"{count(len(self._judged), 'case')}: {tally}")
        remarks += [line for outcome in (LOST, UNDECIDED, REFUSED, SKIPPED) for line in self._listed(outcome)]
        remarks += [f"note: {note}" for note in self.notes]
        if self._job.spec.precision and any(failure.grad for failure in self.failures):
            remarks.append("note: for a kernel that is only for inference, give grad=False or --no-grad")
        if any(failure.verdict and failure.verdict._may_quantise for failure in self.failures):
            remarks.append("note: for a kernel that quantises its operands, give precision= or --precision")
        given = ".failures[0].inputs"
        if self.failures and self.failures[0].grad:
            given += " and .failures[0].dy, giving diagnose() grad=True"
        advice = f'Debug with {given}, and save a test with .export("pytest", "test_kernel.py").'
        return Message(
            f"{self.kernel} against {self.reference}: {answer}",
            remarks=remarks,
            advice=advice if self.failures else "",
            shell_advice="--pytest test_kernel.py saves a test, and --json gives every case."
            if self.failures
            else "",
        )


def doubt_about(judged: Mapping[Case, Judged]) -> str:
    """Why these cases would not clear the kernel even if none failed, or ""."""
    outcomes = Counter(found.outcome for found in judged.values())
    if outcomes[LOST]:
        return "the process died, as it does some time after a kernel has written outside its buffers"
    if not outcomes[SOUND]:
        return "no case could be judged"
    if shared := sum(found.is_shared and found.outcome == UNDECIDED for found in judged.values()):
        return (
            f"the kernel and the reference both lose digits in {count(shared, 'case')} with ordinary values; "
            "let the reference compute in a wider dtype"
        )
    sizes = next(iter(judged)).sizes
    examples = [
        found for case, found in judged.items() if case.sizes == sizes and not (case.targets or case.grad)
    ]
    if all(found.outcome == REFUSED for found in examples):
        return "the kernel refuses the example itself"
    for dtype, grad in dict.fromkeys((case.dtype, case.grad) for case in judged):
        own = Counter(found.outcome for c, found in judged.items() if (c.dtype, c.grad) == (dtype, grad))
        if not own[SOUND] and own[UNDEFINED] > own[REFUSED]:
            return f"the reference has no defined {'gradient' if grad else 'result'} in {dtype}"
        if grad and not own[SOUND] and own[REFUSED]:
            return f"the kernel's backward pass raises in {dtype}"
        slight = sum(found.is_slight for c, found in judged.items() if (c.dtype, c.grad) == (dtype, grad))
        if (open_ := own[UNDECIDED] + own[SKIPPED]) > min(own[SOUND], slight + own[SOUND] / 3):
            kind = "gradient case" if grad else "case"
            return f"{open_:,} of {count(open_ + own[SOUND], kind)} in {dtype} could not be judged"
    return ""


def frame_of(
    space: Space, judged: Mapping[Case, Judged], failures: tuple[KernelFailure, ...]
) -> "pd.DataFrame":
    import pandas as pd

    numbers = {case: number for number, failure in enumerate(failures) for case in failure._cases}
    rows = [
        {
            "dtype": case.dtype,
            "shape": shape_of(space, case),
            "layout": case.layout or "example",
            "values": case.values or "example",
            "of": " and ".join(map(space.name_of, case.targets)),
            "grad": case.grad,
            "outcome": found.outcome,
            "max_ulp": found.max_ulp,
            "reason": found.reason,
            "failure": numbers.get(case, -1),
        }
        for case, found in judged.items()
    ]
    return pd.DataFrame(rows)
