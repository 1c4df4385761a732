"""What can come of one case."""

from dataclasses import dataclass, replace

SOUND, UNDECIDED, REFUSED, UNDEFINED, SKIPPED = "sound", "undecided", "refused", "undefined", "skipped"
# The process died, and no one case did it. A write outside a buffer does that, some time later.
LOST = "lost"
# The outcomes that are failures, each with what the kernel does.
FAILURES = {
    "faulty": "fails",
    "crashed": "crashes",
    "hung": "hangs",
    "unwritten": "leaves results unwritten",
    "misshapen": "gives the wrong shape",
    "narrowed": "gives too narrow a dtype",
    "overwrites": "overwrites an input",
    "varies": "fails, with other results on each run,",
}


@dataclass(frozen=True)
class Judged:
    """`outcome` is one of the names above."""

    outcome: str
    reason: str = ""
    # The kernel's largest error.
    max_ulp: float = float("nan")
    # It gives NaN or infinity where the reference does not, which tells one fault from another.
    is_nonfinite: bool = False
    # Its results differ between runs, though only by rounding.
    is_unsteady: bool = False
    # It is undecided, but its error is no more than a few ULP at the scale of the result.
    is_slight: bool = False
    # It is further from exact than rounding explains, but so is the reference.
    is_shared: bool = False

    @property
    def fails(self) -> bool:
        return self.outcome in FAILURES

    def but(self, outcome: str, reason: str) -> "Judged":
        return replace(self, outcome=outcome, reason=reason)
