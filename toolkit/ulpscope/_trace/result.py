"""The result of `trace`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from ulpscope._common.result import Message, Result, count, figure, percent

from .fix import Fix
from .step import Step

if TYPE_CHECKING:
    import pandas as pd

_REPRODUCE = "This trace's `.culprit.export('reproducer.py')` saves a reproducer."
ADVICE = {
    "stray cast": "Remove the cast, move it later, or cast to a wider format.",
    "faulty operation": f"Fix this kernel, or give it wider inputs. {_REPRODUCE}",
    "faulty kernel": "The graph is right. Report this operator to the runtime, or replace it in the model.",
    "graph optimisation": "The graph is right. Run it with fewer optimisations, and report this rewrite.",
    "miscompiled": f"Fix the backend, or keep this code out of it with torch.compiler.disable. {_REPRODUCE}",
    "more accurate": "Nothing in the compiled version needs fixing. Hold it to a float64 run, not to eager.",
    "truncating store": f"Round its result to nearest. {_REPRODUCE}",
    "overflow": "Rescale before this step, as by subtracting the maximum, or compute it in a wider format.",
    "underflow": "Rescale before this step, or compute it in a wider format.",
    "NaN": "Keep its inputs inside its domain, or use a form that has no such point.",
    "infinity": "Keep its inputs in range, or use a fused form such as log_softmax.",
    "cancellation": "Rewrite it so that no nearly equal values are subtracted, or widen these steps.",
    "amplified rounding": "Compute its input in a wider format, or use a fused form such as log1p.",
    "rounded integers": "Keep these values in an integer or a wider format until the result is formed.",
    "narrow accumulator": "Accumulate in a wider format, or use one reduction.",
    "rounded weights": "Keep this module's weights and buffers in the wider format.",
    "different weights": "Check how this module's weights and buffers were loaded.",
    "different code": "Align the two definitions, or confirm that the change is meant.",
    "different code or weights": "Compare the settings and the weights of these modules in both versions.",
    "different calls": "Check what else this module reads: positions, a mask, a cache, or the other rows.",
    "rounding": "No step needs fixing. calibrate() measures a tolerance for the result.",
    "ill_conditioned": "No step is at fault. Change the input, or use a wider format throughout.",
    "undecided": "Look at that place with us.explore() on this trace, or trace it apart from the rest.",
}
SIDES = {"traced": "the first version", "against": "the second version"}
# The fields that name a culprit, where there is none.
NO_CULPRIT: dict[str, Any] = {
    "culprit": None,
    "detail": "",
    "side": "",
    "widened": (),
    "removed": math.nan,
    "_experiment": "",
}


def _amount(error: float) -> str:
    return figure(error) if error < math.inf else "NaN or infinity"


@dataclass(frozen=True, repr=False, eq=False)
class Trace(Result):
    """Errors are counted in roundings of `dtype`, each of which is half its epsilon."""

    culprit: Step | None
    cause: str
    detail: str
    # What the culprit does, or why there is none.
    reason: str
    advice: str
    dtype: str
    # Against the promoted run, or between the two versions. It is infinite for unmatched NaN or infinity.
    final_error: float
    # The steps that the experiment widened, and the share of the final error that went away.
    widened: tuple[int, ...]
    removed: float
    # Where the promoted run takes another path, if it does.
    diverges: str
    reference: str
    notes: tuple[str, ...]
    steps: tuple[Step, ...]
    # The second version's own trace, and whose the culprit is: "traced" or "against".
    against: "Trace | None" = None
    side: str = ""
    # With the versions' results read as logits: the share of rows with the same likeliest class, and the
    # mean KL divergence of the first version from the second, in nats.
    top1_agreement: float = math.nan
    kl_divergence: float = math.nan
    # The results look like logits, so the message gives those two.
    _has_logits: bool = False
    _experiment: str = ""
    # How the versions' results differ in shape or kind.
    _misfit: str = ""
    # By module in the order they finish: the gap between the versions that it adds, and that at its output.
    _gaps: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    @property
    def frame(self) -> "pd.DataFrame":
        """One row for each step."""
        import pandas as pd

        names = [each.name for each in fields(Step) if not each.name.startswith("_")]
        rows = [[getattr(step, name) for name in names] for step in self.steps]
        return pd.DataFrame(rows, columns=names).set_index("index").rename_axis("step")

    @property
    def modules(self) -> "pd.DataFrame":
        """One row for each module that runs steps of its own, or that both versions have."""
        import pandas as pd

        table = self.frame.groupby("module", sort=False).agg(
            steps=("op", "size"),
            added=("added", "max"),
            added_at_scale=("added_at_scale", "max"),
            carried=("carried", "last"),
        )
        if self.against is None:
            return table
        gaps = pd.DataFrame.from_dict(dict(self._gaps), "index", columns=["added_gap", "carried_gap"])
        table = table.reindex([*dict.fromkeys([*gaps.index, *table.index])]).join(gaps)
        return table.fillna({"steps": 0}).astype({"steps": int}).rename_axis("module")

    def smallest_fix(self, target: float) -> Fix:
        """A small set of modules to keep in float32, so that a 16-bit run is within `target` roundings.

        The model runs a few times for each module that is considered, and is left as it was.
        """
        from .smallest_fix import smallest_fix

        return smallest_fix(self, target)

    def _finding(self, side: str) -> dict[str, Any]:
        """The fields that make this trace's culprit the answer for two versions, of which it is `side`."""
        return {name: getattr(self, name) for name in (*NO_CULPRIT, "cause", "reason", "advice")} | {
            "side": side
        }

    def _headline(self) -> str:
        if self.culprit is None:
            if self.cause == "undecided":
                return "undecided: the evidence neither blames a step nor clears them all"
            if self.cause == "ill_conditioned":
                return "no step is at fault: ill conditioned"
            if self.detail == "more accurate":
                return "no step is at fault: the compiled version is only more accurate than eager"
            if self.against and not self.final_error:
                return "no step is at fault: the versions give the same result"
            what = "the versions differ by" if self.against else "it is all"
            return f"no step is at fault: {what} ordinary {self.dtype} rounding"
        if self.cause == "different_formula":
            return f"the versions part in {self.culprit.module or 'the outermost code'}: {self.detail}"
        whose = f" of {SIDES[self.side]}" if self.against else ""
        return f"{self.culprit._title()}{whose} is the step to fix: {self.detail}"

    def _message(self) -> Message:
        rows = self.culprit._rows() if self.culprit else []
        rows += [
            ("found in", SIDES[self.side] if self.cause == "different_formula" else ""),
            ("evidence" if self.culprit else "why", self.reason),
            ("experiment", self._experiment),
            ("control flow", f"diverges: {self.diverges}" if self.diverges else ""),
        ]
        rows = [(name, text) for name, text in rows if text]
        unit = f" roundings of {self.dtype}" if self.final_error < math.inf else ""
        size = f"{_amount(self.final_error)}{unit}, after {count(len(self.steps), 'step')}"
        rows.append(("final gap" if self.against else "final error", self._misfit or size))
        if self.final_error and self._has_logits:
            same = f"top-1 agreement {percent(self.top1_agreement)}"
            rows.append(("as logits", f"{same}, KL divergence {figure(self.kl_divergence)}"))
        remarks = [*(f"note: {note}" for note in self.notes), f"reference: {self.reference}"]
        step = self.advice
        if self.cause == "rounding" and self.final_error and self.dtype in ("float16", "bfloat16"):
            step += " If a model is too far off, .smallest_fix(target) names modules to keep in float32."
        return Message(self._headline(), rows, remarks, step)


def outcome(
    what: str, removed: float, before: float, after: float, unit: str = "roundings", of: str = "error"
) -> str:
    change = f"from {_amount(before)} to {_amount(after)} {unit}"
    return f"{what} removes {percent(removed)} of the final {of}: {change}"
