"""From the trial of one case to its outcome. It is the verdict's answer, with the work that cannot change it
left out.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ulpscope._arrays.formats import FLOATS, Array, is_integer
from ulpscope._common.errors import UlpscopeError
from ulpscope._interpreters.traits import Trait
from ulpscope._references.inferred import Inferred
from ulpscope._references.truth import Truth
from ulpscope._verdict import thresholds
from ulpscope._verdict.accuracy import Accuracy
from ulpscope._verdict.decision import Decision
from ulpscope._verdict.judge import decide
from ulpscope._verdict.memory import refuse_too_large
from ulpscope._verdict.output import UNWRITTEN, Output
from ulpscope._verdict.trial import Trial

from .case import Case
from .gradients import has_kink, is_slight
from .outcomes import SOUND, UNDECIDED, UNDEFINED, Judged
from .recipes import KnownRecipes

KERNEL, REFERENCE = 0, 1
# The fewest probes that give each element a noise of its own.
_FEW_PROBES = 4
# Gross errors get only those few, once all probes have confirmed this many of them and excused none.
_CONFIRMED = 3
# Values on which any reference is expected to be sound.
_ORDINARY = ("", "positive")


@dataclass
class Experience:
    """What earlier cases have shown about the two sides."""

    recipes: KnownRecipes = field(default_factory=KnownRecipes)
    is_reference_random: bool = False
    # By the name of the gradient, or "", how many gross errors proved to be faults, and how many did not.
    confirmed: Counter[str] = field(default_factory=Counter)
    excused: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Grading:
    case: Case
    trial: Trial
    # Those of the reference's forward pass.
    results: Sequence[Array]
    # The kernel's results differ between runs, and the reference's do not.
    varies: bool
    experience: Experience

    def outcome(self) -> Judged:
        """The gravest output speaks for all."""
        try:
            refuse_too_large(self.trial.inputs.arrays, self.results)
            self.experience.recipes.tell(self.trial.outputs.values(), is_brief=True)
            found = list(map(self._on_output, self.trial.outputs.values()))
        except UlpscopeError as error:
            return Judged(UNDECIDED, str(error))
        return max(
            found,
            key=lambda x: (x.fails, x.is_shared, x.outcome != SOUND, not x.is_slight, x.max_ulp),
        )

    def _on_output(self, output: Output) -> Judged:
        if output.references.decided or output.precision:
            return self._by_decision(output)
        quick = output.references.truths[KERNEL].with_probes(_FEW_PROBES)
        if found := self._by_few_probes(output, quick):
            return found
        name, seen = output.gradient_for, self.experience
        is_gross = not self.case.values and _is_gross(output, quick)
        if is_gross and seen.confirmed[name] >= _CONFIRMED and not seen.excused[name]:
            output.references = dataclasses.replace(output.references, truths=[quick] * 2)
        # Nothing overturns a sound grade against a definition, so the reference then needs no grade.
        kernel = output._graded_side(KERNEL, output.references.truths[KERNEL])
        found = self._sound(kernel) if kernel.grade == "sound" else self._by_decision(output)
        if is_gross and found.outcome != UNDEFINED:
            (seen.confirmed if found.fails else seen.excused)[name] += 1
        return found

    def _sound(self, kernel: Accuracy) -> Judged:
        return Judged(SOUND, "", kernel.max_ulp, bool(kernel.nonfinite_mismatches), self.varies)

    def _is_slight(self, output: Output, kernel: Accuracy) -> bool:
        return bool(output.gradient_for) and is_slight(output, kernel, self.results)

    def _slight(self, output: Output, kernel: Accuracy) -> Judged:
        reason = f"its gradient for {output.gradient_for} is a few ULP off, as a fused one may be"
        return dataclasses.replace(self._sound(kernel).but(UNDECIDED, reason), is_slight=True)

    def _by_few_probes(self, output: Output, quick: Truth) -> Judged | None:
        """For an error so small that it is no failure, whatever more probes or an edit would show."""
        if is_integer((value := output.values[KERNEL]).dtype):
            return None
        # A result that is nearly the rounded reference needs no probes of how far rounding could move it.
        rough = output.measured(value, unprobed := quick.with_probes(0))
        is_near = rough.grade == "sound" and rough._norms.excess <= thresholds.SOUND_NORM
        if is_near and (kernel := output._graded_side(KERNEL, unprobed)).grade == "sound":
            return self._sound(kernel)
        if not self._is_slight(output, rough):
            return None
        kernel = output._graded_side(KERNEL, quick, seeks_edit=False)
        if kernel.grade == "sound":
            return self._sound(kernel)
        return None if _is_unwritten(kernel) else self._slight(output, kernel)

    def _by_decision(self, output: Output) -> Judged:
        kernel, reference = (decision := decide(output)).final_accuracies()
        self.experience.recipes.learn(output, kernel)
        found = self._sound(kernel)
        evidence = f"in the gradient for {output.gradient_for}, " if output.gradient_for else ""
        evidence += kernel._evidence()
        if kernel.grade == "sound":
            return found
        if self._is_reference_random(output, decision):
            return found.but(
                UNDECIDED, "the reference draws random numbers; use eval(), or make them an input"
            )
        if reference.grade == "faulty" and not _loses_far_more(kernel, reference):
            reason = f"the reference is itself faulty here: {reference._evidence()}"
            found = found.but(UNDECIDED if self.case.values in _ORDINARY else UNDEFINED, reason)
            is_shared = kernel.grade == "faulty" and not self._is_slight(output, kernel)
            return dataclasses.replace(found, is_shared=is_shared)
        if _is_unwritten(kernel):
            return found.but("unwritten", evidence)
        if self._is_slight(output, kernel):
            return self._slight(output, kernel)
        if output.gradient_for and has_kink(output):
            return found.but(UNDEFINED, "the reference has more than one gradient here")
        if self.varies and (kernel.grade == "faulty" or KERNEL in decision.random):
            return found.but("varies", evidence)
        if kernel.grade == "faulty":
            return found.but("faulty", evidence)
        return found.but(UNDECIDED, kernel.reason or next(iter(decision.notes), evidence))

    def _is_reference_random(self, output: Output, decision: Decision) -> bool:
        """On a small case its runs may agree by chance, so what other cases have shown counts too."""
        self.experience.is_reference_random |= REFERENCE in decision.random
        draws = output.definition is not None and output.definition.formula.observed.is_random
        return self.experience.is_reference_random or draws


def _is_unwritten(kernel: Accuracy) -> bool:
    return kernel.grade == "faulty" and kernel._symptom is UNWRITTEN


def _is_gross(output: Output, quick: Truth) -> bool:
    """Whether only a jump could excuse the kernel's error, and no step of the reference is known to jump."""
    if not isinstance(quick, Inferred) or is_integer((value := output.values[KERNEL]).dtype):
        return False
    if quick.formula.observed.traits & (Trait.JUMPS | Trait.SELECTS):
        return False
    kernel = output.measured(value, quick)
    is_narrow = FLOATS[kernel._format].precision <= thresholds.NARROW_BITS
    return kernel.grade == "faulty" and kernel._norms.excess > thresholds.GROSS_NORM[is_narrow]


def _loses_far_more(kernel: Accuracy, reference: Accuracy) -> bool:
    """A reference that loses some digits does not excuse every error."""
    if kernel.grade != "faulty" or reference.nonfinite_mismatches:
        return False
    if kernel.nonfinite_mismatches:
        return True
    return kernel.max_abs > thresholds.AVOIDABLE_LOSS * reference.max_abs > 0
