"""The decision on two results that have no reference, from how they respond to perturbed inputs."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, coarsest, format_of, is_integer
from ulpscope._common.errors import NoReference
from ulpscope._compare.ulp import nonfinite_mismatch
from ulpscope._interpreters.traits import Trait
from ulpscope._references.formula import Formula
from ulpscope._references.inferred import Candidates, traits_of_all
from ulpscope._references.perturbation import RUNS, Neighbourhood, Response, Run

from . import advice
from .accuracy import Accuracy
from .decision import Advice, Culprit, Decision
from .output import Output, References
from .terms import ROLES, Cause


class Margins(NamedTuple):
    # Sound library functions lie up to this many ULPs apart.
    ulps: float
    # A gap is rounding up to this many times a measured response.
    rounding: float
    # A gap is another formula from this many times the noise, which leaves room for rounded constants.
    formula: float
    # A side is unstable from this many times the other's noise, which leaves room for a plain long sum.
    unstable: float


# By precision. Narrow formats have fewer digits to spare, and their kernels compute in a wider one.
_MARGINS = {53: Margins(32, 32, 1000, 1000), 24: Margins(8, 8, 32, 256)}
_NARROW_MARGINS = Margins(2, 4, 6, 10)
# Noise uses about a quarter of its limit on average, and a small bias more than this share.
_MEAN_USE = 0.4
# An unstable side also carries rounded constants, whose effect is up to this many times its noise.
_CONSTANTS_PER_NOISE = 8
# Any axis may be summed over, but libraries add at most about this many terms in a row.
_BLOCKED_TERMS = 1024
# Two figures are alike if they differ by less than this share.
_ALIKE = 0.25
# Digits that are lost only below the output's scale are a fault if they spoil this share of the elements.
_MANY_ELEMENTS = 0.15
# Sound sides are "ill conditioned" from this many ULPs apart at the output's scale, or half their digits.
_AMPLIFIED_ULPS = 100


class Finding(NamedTuple):
    """On two functions."""

    cause: Cause
    # For each, the figure that decided.
    reasons: Sequence[str]
    # The position of the one that loses digits.
    unstable: int | None = None


def _for_both(cause: Cause, reason: str) -> Finding:
    return Finding(cause, [reason] * 2)


class _Parting:
    """The difference between two results, and what explains it."""

    def __init__(self, probe: Neighbourhood, dtype: np.dtype, terms: float, is_normwise: bool) -> None:
        self.probe, self.form = probe, format_of(dtype)
        self.margins = _MARGINS.get(self.form.precision, _NARROW_MARGINS)
        self.gap = np.nan_to_num(np.abs(probe.values[0] - probe.values[1]))
        self.size = np.nan_to_num(np.maximum(*map(np.abs, probe.values)), posinf=0)
        # Transforms and linear algebra are accurate only relative to their largest result.
        self.ulp = self.form.ulp(np.full_like(self.size, self.size.max()) if is_normwise else self.size)
        # A left-to-right sum is this much noisier than a pairwise one.
        self.plain = max(math.sqrt(terms) / 4, 1) if self.form.precision in _MARGINS else 1
        self.words = f"the gap of {self.gap.max():.2g}"

    def _pooled(self, level: Array) -> Array:
        """A few runs underrate some elements by chance, so low figures are raised towards the typical one."""
        relative = np.median(level / np.maximum(self.size, self.ulp))
        typical = np.maximum(np.median(level), relative * self.size)
        return np.clip(typical, level, level * level.size ** (2 / RUNS))

    def is_within(self, level: Array) -> bool:
        limit = np.maximum(self.margins.rounding * self._pooled(level), self.margins.ulps * self.ulp)
        use = self.gap / limit
        return bool(use.max() <= 1 and use.mean() <= _MEAN_USE + use.size**-0.5)

    def finding(self) -> Finding:
        probe, noise = self.probe, np.zeros_like(self.gap)
        if self.is_within(noise):
            return self._both_close()
        sensitivity, noise = self._sensitivity(), probe.nearest.gap_noise
        is_small = self.is_within(self.plain * sensitivity)
        if self.form.precision in _MARGINS:
            # Here rounded constants and polynomial approximations leave a lasting gap of this size.
            noise = np.maximum(noise, self._slope())
        for bits in probe.steps:
            line = probe.along(bits)
            noise = np.maximum(noise, line.gap_noise)
            if is_small and self.is_within(noise):
                return self._both_noisy(sensitivity)
            if finding := self._one_noisy(line, 0) or self._one_noisy(line, 1):
                return finding
        level = self._pooled(np.maximum(noise, sensitivity))
        stays = np.abs(probe.nearest.gap - self.gap) < _ALIKE * self.gap
        # A result that stands still may have lost its digits. Only a 0 beside the standard is not excused so.
        stays &= (line.noises[1] > 0) & ((line.noises[0] > 0) | (probe.values[0] == 0))
        if (far := stays & (self.gap > self.margins.formula * np.maximum(level, self.ulp.max()))).any():
            worst = np.where(far, self.gap, 0).argmax()
            text = f"a gap of {self.gap[worst]:.2g} stays put at nearby inputs; its rounding noise there is"
            return Finding(Cause.DIFFERENT_FORMULA, [f"{text} {x[worst]:.2g}" for x in self._first_noises()])
        text = f"{self.words} is neither clearly rounding nor clearly more; its rounding noise is"
        return Finding(Cause.UNDECIDED, [f"{text} {x.max():.2g}" for x in self._first_noises()])

    def _slope(self) -> Array:
        """The smooth effect of one ULP in the inputs, scaled down from the shortest line."""
        bits = self.probe.steps[0]
        return np.minimum(*self.probe.along(bits).shifts) / max(2.0 ** (self.form.precision - bits), RUNS)

    def _sensitivity(self) -> Array:
        """What one ULP in the inputs does to the quieter side. Coarser inputs than the result are exact."""
        if self.probe.precision < self.form.precision:
            return self._slope()
        return np.maximum(self._slope(), np.minimum(*self.probe.nearest.shifts))

    def _first_noises(self) -> Sequence[Array]:
        return self.probe.along(self.probe.steps[0]).noises

    def _both_close(self) -> Finding:
        """Sides that agree may still share one unstable step."""
        line = self.probe.along(self.probe.steps[0])
        shift, noise = (np.minimum(*each).max() for each in (line.shifts, line.noises))
        reason = f"{self.words} is at most {(self.gap / self.ulp).max():.2g} ULP"
        if not shift or noise > max(_ALIKE * shift, self.margins.unstable * self.ulp.max()):
            return _for_both(Cause.UNDECIDED, f"{reason}, but neither side follows its inputs smoothly")
        return _for_both(Cause.ROUNDING, reason)

    def _both_noisy(self, sensitivity: Array) -> Finding:
        """If the problem amplifies the noise, a longer step moves both sides together, and further."""
        line, ulp = self.probe.along(self.probe.steps[0]), self.ulp.max()
        together = self._pooled(np.minimum(*line.shifts)) / 2
        if (line.gap > np.maximum(together, self.margins.ulps * ulp)).any():
            reason = f"{self.words} is noise, but both sides may be unstable: longer steps show no more"
            return _for_both(Cause.UNDECIDED, reason)
        is_amplified = self.gap.max() > min(_AMPLIFIED_ULPS, 2 ** (self.form.precision / 2)) * ulp
        reason = f"{self.words} is noise: one ULP in the inputs moves either by {sensitivity.max():.2g}"
        return _for_both(Cause.ILL_CONDITIONED if is_amplified else Cause.ROUNDING, reason)

    def _one_noisy(self, line: Response, own: int) -> Finding | None:
        other = 1 - own
        # A result that stands still is too coarse for this step. Beside it, curvature would pass for noise.
        moves = line.noises[other] > 0
        noise = np.where(moves, line.noises[own], 0)
        noise = np.where(moves & (noise == 0), noise.max(), noise)
        usual = self._pooled(
            np.max([line.noises[other], self._first_noises()[other], self._sensitivity()], 0)
        )
        bar = self.margins.unstable * np.maximum(usual, self.ulp)
        lost = (noise > bar) & (self.gap > _ALIKE * bar)
        is_widespread = lost.mean() >= _MANY_ELEMENTS
        if not (is_widespread or (noise[lost] > self.margins.unstable * self.plain * self.ulp.max()).any()):
            return None
        if not self.is_within(np.maximum(_CONSTANTS_PER_NOISE * noise, usual)):
            return None
        # The quiet side may solve an easier problem, such as a regularized one. Then they part further on.
        far = max(self.probe.along(bits).gap.max() for bits in self.probe.steps)
        if far > min(self.margins.rounding * self.gap.max(), _ALIKE * self.size.max()):
            return None
        worst = np.where(lost, self.gap, 0).argmax()
        reasons = [f"its rounding noise is {x[worst]:.2g}" for x in line.noises]
        reasons[own] += f", which explains a gap of {self.gap[worst]:.2g}"
        return Finding(Cause.PRECISION_LOSS, reasons, own)


def compared(output: Output, runs: Sequence[Run], values: Sequence[Array]) -> Finding:
    """Of two functions that give `values` on the output's inputs. Raises NoReference if it cannot tell."""
    arrays, dtype = output.inputs.arrays, coarsest(*(x.dtype for x in values))
    if dtype is None or not values[0].size or all(is_integer(x.dtype) for x in arrays):
        raise NoReference("it takes floats as inputs and as results")
    longest = max(max(x.shape, default=1) for x in arrays)
    terms = max(*(x.size / values[0].size for x in arrays), min(longest, _BLOCKED_TERMS))
    probe = Neighbourhood(runs, output.inputs, values)
    if nonfinite_mismatch(*probe.values).any():
        raise NoReference("only one result is NaN or infinite somewhere")
    with np.errstate(all="ignore"):
        return _Parting(probe, dtype, terms, Trait.NORMWISE in traits_of_all(output.candidates)).finding()


def decided(output: Output, findings: Sequence[Finding | None], reference: str) -> Decision:
    """`findings` has each side against the standard, or None for a side that gives the standard's result."""
    some = next(filter(None, findings))
    accuracies, causes = [], []
    for side, value, finding in zip(output.sides, output.values, findings, strict=True):
        cause, reasons, unstable = finding or some
        own = 0 if finding else 1
        is_off = cause is Cause.DIFFERENT_FORMULA and finding and output.definition
        is_faulty = (is_off or unstable == own) and not side.is_exact
        is_sound = cause in (Cause.ROUNDING, Cause.ILL_CONDITIONED, Cause.NON_UNIQUE)
        grade = "faulty" if is_faulty else "sound" if is_sound else "unclear"
        reason = "" if side.is_exact else reasons[own]
        accuracies.append(Accuracy(side.label, grade=grade, reason=reason, dtype=value.dtype.name))
        causes.append(cause)
    if blamed := [role for role, each in zip(ROLES, accuracies, strict=True) if each.grade == "faulty"]:
        cause, who = causes[ROLES.index(blamed[0])], " and ".join(blamed)
        step = Advice(f"Fix {who}: no tolerance should cover this gap.")
        return Decision(Culprit.among(blamed), cause, accuracies, step, reference)
    if all(each.grade == "sound" for each in accuracies):
        return Decision(Culprit.NEITHER, min(causes), accuracies, advice.FOR_CAUSE[min(causes)], reference)
    if Cause.DIFFERENT_FORMULA in causes:
        return Decision(Culprit.UNDECIDED, Cause.DIFFERENT_FORMULA, accuracies, advice.UNALIGNED, reference)
    return Decision(Culprit.UNDECIDED, Cause.UNDECIDED, accuracies, advice.SAY_WHAT_IS_MEANT, reference)


def against_standard(output: Output, compare: Callable[[Formula, Formula], Finding]) -> list[Finding | None]:
    """Each side against the definition, or without one, actual against expected."""
    standard = (output.definition or output.candidates[1]).formula
    with ieee():
        same = [x.tobytes() == standard.value.tobytes() for x in output.values]
    return [
        None if is_same else compare(each.formula, standard)
        for each, is_same in zip(output.candidates, same, strict=True)
    ]


def without_reference(output: Output, tried: dict[str, Candidates]) -> References:
    notes = [
        f"{role}: {why}"
        for role, each in tried.items()
        if not each.formula.side.is_exact
        for why in each.lacks.values()
    ]

    def compare(*pair: Formula) -> Finding:
        if not all(each.side.reruns for each in pair):
            raise NoReference("a result was computed elsewhere")
        runs = [lambda inputs, side=each.side: side.run(inputs).value for each in pair]
        return compared(output, runs, [each.value for each in pair])

    try:
        if not any(findings := against_standard(output, compare)):
            raise NoReference("that takes two different results")
        reference = "none; the functions were rerun on perturbed inputs, to tell noise from a lasting gap"
        decision = decided(output, findings, reference)
    except NoReference as error:
        notes.append(f"perturbing the inputs cannot tell, since {error}")
        unmeasured = [Accuracy(side.label) for side in output.sides]
        decision = Decision(Culprit.UNDECIDED, Cause.UNDECIDED, unmeasured, advice.SAY_WHAT_IS_MEANT)
    return References(decided=decision, notes=tuple(notes))
