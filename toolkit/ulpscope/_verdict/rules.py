"""The rules that amend a decision. `judge.RULES` has their order."""

from collections.abc import Callable, Iterator

import numpy as np

from ulpscope._arrays.convert import working_dtype
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import DTYPES, FLOATS, coarsest, format_of, is_integer, widen
from ulpscope._common.result import percent
from ulpscope._interpreters.traits import Trait
from ulpscope._references.inferred import Inferred, Promoted, traits_of_all
from ulpscope._sides.gradients import BackwardSide

from . import advice, thresholds
from .accuracy import Accuracy
from .decision import Advice, Culprit, Decision, doubted
from .output import Output
from .symptoms import constant_scale, tail
from .terms import ROLES, Cause, Symptom

Rule = Callable[[Output, Decision], Decision | None]


def _inferred(output: Output) -> Iterator[tuple[str, Inferred, bool]]:
    """Each role whose reference comes from a function, that reference, and whether it is the side's own."""
    for role, side, truth in zip(ROLES, output.sides, output.references.truths, strict=False):
        if isinstance(truth, Inferred):
            yield role, truth, truth.formula.side is side and truth.formula.is_transparent


def _uses(output: Output, trait: Trait) -> bool:
    return output.by_own_formulas and trait in traits_of_all(output.candidates)


def formulas_differ(output: Output, decision: Decision) -> Decision | None:
    """Nothing says which of the two is meant."""
    if not (split := decision.split):
        return None
    symptom = tail(split.where) or constant_scale(*split.values, names=("actual's", "expected's"))
    decision = decision.but(symptom.evidence if symptom else "", symptom=symptom)
    decision = decision.but("each side's error is measured against its own formula")
    return decision.withdrawn(split.describe(output.dtype), advice.UNALIGNED, Cause.DIFFERENT_FORMULA)


def weights_differ(output: Output, decision: Decision) -> Decision | None:
    """Two modules that were built apart compute different functions, whatever their code."""
    if decision.cause is not Cause.DIFFERENT_FORMULA or not any(_inferred(output)):
        return None
    functions = [output.definition, *output.candidates] if output.definition else output.candidates
    first, *others = [own for each in functions if (own := each.formula.observed.weights)] or [set()]
    if not any(first.isdisjoint(own) and dict(first).keys() == dict(own).keys() for own in others):
        return None
    return decision.but(
        "the functions hold different weights; if that is not meant, load one state into both"
    )


def precision_explains(output: Output, decision: Decision) -> Decision | None:
    if not output.precision or not any(each._summary for each in decision.accuracies):
        return None
    name = output.precision.name
    if decision.culprit is Culprit.NEITHER:
        step = Advice(
            f"The gap is what {name} costs. calibrate() or check() with the same precision= exports a test.",
            f"The gap is what {name} costs. ulpscope check with the same --precision exports a test.",
        )
        return decision.but(symptom=Symptom(name, "", ""), advice=step)
    if decision.culprit is Culprit.UNDECIDED:
        step = Advice(
            "Write the kernel's own quantisation into the reference, and judge it without precision=."
        )
        return decision.but(advice=step)
    may_be_meant = decision.symptom and not decision.symptom.is_never_meant
    if output.is_definition_assumed and decision.cause is Cause.DIFFERENT_FORMULA and may_be_meant:
        return decision.withdrawn("", advice.UNALIGNED, Cause.DIFFERENT_FORMULA)
    return None


def reference_shares_the_fault(output: Output, decision: Decision) -> Decision | None:
    """A formula that loses its digits in a narrow format loses many in float64 too."""
    for index in output.references.borrowers if decision.culprit is Culprit.BOTH else ():
        if isinstance(output.references.truths[index], Promoted):
            lender, accuracies = ROLES[1 - index], list(decision.accuracies)
            accuracies[index] = doubted(accuracies[index])
            note = f"{ROLES[index]} is not judged, since the reference shares the fault of {lender}"
            step = Advice(f"Fix {lender} first.")
            return decision.but(note, culprit=Culprit(lender), advice=step, accuracies=accuracies)
    return None


def replay_may_misread(output: Output, decision: Decision) -> Decision | None:
    """A side cannot compute another formula than its own."""
    for role, _, is_own in _inferred(output):
        unexplained = decision.cause is Cause.DIFFERENT_FORMULA and not decision.symptom
        if is_own and decision.culprit == role and unexplained:
            note = f"{role} differs from its own replay by more than rounding, so the replay may misread it"
            return decision.withdrawn(note, advice.SAY_WHAT_IS_MEANT)
    return None


def threshold_follows_dtype(output: Output, decision: Decision) -> Decision | None:
    """That is of no concern where the function gives the same in both dtypes, to within rounding."""
    for role, truth, _ in _inferred(output):
        if role not in decision.culprit.roles or not isinstance(truth, Promoted):
            continue
        if truth.formula.watch.follows_dtype and output.measured(truth.formula.value, truth).grade != "sound":
            note = "a threshold follows the dtype, so that float64 may compute something else"
            return decision.withdrawn(note, advice.SAY_WHAT_IS_MEANT)
    return None


def interpolation_rounds_positions(output: Output, decision: Decision) -> Decision | None:
    if decision.cause is not Cause.PRECISION_LOSS or not _uses(output, Trait.INTERPOLATES):
        return None
    note = "interpolation rounds its positions, which no probe moves"
    return decision.withdrawn(note, advice.SAY_WHAT_IS_MEANT)


def selection_may_flip(output: Output, decision: Decision) -> Decision | None:
    """A near tie in a top-k, as in routing to experts, changes whole rows. A probe may miss that."""
    if decision.cause not in (Cause.PRECISION_LOSS, Cause.UNDECIDED) or not decision.culprit.roles:
        return None
    if not any(Trait.SELECTS in truth.formula.observed.traits for _, truth, _ in _inferred(output)):
        return None
    for accuracy in (decision.accuracies[ROLES.index(role)] for role in decision.culprit.roles):
        if accuracy._suspect is None or accuracy._suspect.ndim < 2 or not accuracy._format:
            return None
        if not 0 < accuracy._suspect.any(-1).mean() <= thresholds.FLIPPED_ROWS:
            return None
    note = "only a few rows are off, as when rounding flips a near tie in a selection"
    return decision.withdrawn(
        note, Advice("Compute the selection once, and give it to both sides as an input.")
    )


def gradient_cancels(output: Output, decision: Decision) -> Decision | None:
    """A backward pass works from rounded results, as in softmax - 1, and no probe moves those."""
    if decision.cause is not Cause.PRECISION_LOSS or decision.symptom:
        return None
    if not (side := next((each for each in output.sides if isinstance(each, BackwardSide)), None)):
        return None
    dys = output.inputs.arrays[len(side.inputs) :]
    usual = thresholds.DY_ROUNDINGS * max(
        format_of(x.dtype).eps * np.abs(widen(x)).max(initial=0) for x in dys
    )
    if output.definition and output.references.truths:
        plain = output.definition_accuracy(output.references.truths[0])
        usual = max(usual, thresholds.FAULT_FACTOR * plain.max_abs)
    if any(decision.accuracies[ROLES.index(role)].max_abs > usual for role in decision.culprit.roles):
        return None
    note = "the gradient cancels here, and a plain backward pass may lose as many digits"
    return decision.withdrawn(note, Advice("Try inputs with a larger gradient, or a wider dtype."))


def both_may_mean_it(output: Output, decision: Decision) -> Decision | None:
    """Sides that agree on something other than the reference may both mean that."""
    if decision.culprit is not Culprit.BOTH or not output.by_own_formulas:
        return None
    a, e = output.values
    is_discrete = decision.cause is Cause.TYPE_SEMANTICS or is_integer(a.dtype)
    if decision.cause is not Cause.DIFFERENT_FORMULA and not (is_discrete and np.array_equal(a, e)):
        return None
    note = "both sides differ alike from unbounded arithmetic, which may be what they are meant to do"
    return decision.withdrawn(note, advice.SAY_WHAT_IS_MEANT)


def borrower_loses_far_more(output: Output, decision: Decision) -> Decision | None:
    """Amplified rounding could hide that a side without a reference of its own computes something else."""
    for index in output.references.borrowers if decision.culprit is Culprit.NEITHER else ():
        own, lender = decision.accuracies[index], decision.accuracies[1 - index]
        is_large = own._format and own.scale_ulp * FLOATS[own._format].eps > thresholds.BORROWER_ERROR
        if is_large and own.scale_ulp > thresholds.BORROWER_MARGIN * lender.scale_ulp:
            role, other = ROLES[index], ROLES[1 - index]
            note = f"the input amplifies rounding enough to excuse {role}, but {other} loses far less"
            return decision.withdrawn(note, Advice("Try an input that amplifies rounding less."))
    return None


def borrower_computes_something_else(output: Output, decision: Decision) -> Decision | None:
    """That is no fault, unless it depends on the data's place. A stored actual is held to expected."""
    if decision.cause not in (Cause.DIFFERENT_FORMULA, Cause.UNDECIDED):
        return None
    if decision.symptom and decision.symptom.is_never_meant:
        return None
    for index in output.references.borrowers:
        role, other = ROLES[index], ROLES[1 - index]
        if decision.culprit == role and (output.sides[index].reruns or role == "expected"):
            cause = Cause.DIFFERENT_FORMULA if decision.symptom else decision.cause
            return decision.withdrawn(f"{role} does not compute what {other} does", advice.UNALIGNED, cause)
    return None


def fault_may_be_chance(output: Output, decision: Decision) -> Decision | None:
    """A side that is not deterministic may be meant to be random, unless a definition says otherwise."""
    is_blamed = any(ROLES[index] in decision.culprit.roles for index in output.varying)
    if not is_blamed or (decision.symptom and decision.symptom.is_never_meant):
        return None
    if output.definition or all(output.candidates[index].promoted for index in output.varying):
        return None
    return decision.withdrawn(
        "", Advice("Make that side deterministic, so that chance can be told from error.")
    )


def _is_lone_gradient(output: Output, decision: Decision) -> bool:
    """Whether a gradient was cleared with nothing to compare it with but its own formula."""
    is_alone = any(side.is_exact for side in output.sides) and output.by_own_formulas
    return bool(output.gradient_for) and is_alone and decision.culprit is Culprit.NEITHER


def backward_misses_the_derivative(output: Output, decision: Decision) -> Decision | None:
    """Beside a function, only actual is blamed: expected may stop a gradient on purpose."""
    is_lone, differ = _is_lone_gradient(output, decision), decision.split and output.gradient_for
    for index, error in enumerate(output.derivative_errors if is_lone or differ else ()):
        if not error:
            continue
        role = ROLES[index]
        finding = f"{percent(error)} off the derivative of its own forward pass, in float64"
        if not is_lone and (role == "expected" or output.derivative_errors[1] != 0):
            return decision.but(f"{role}: it is {finding}")
        accuracies = list(decision.accuracies)
        accuracies[index] = Accuracy(output.sides[index].label, grade="faulty", reason=finding)
        step = Advice("Fix the backward pass. If it leaves the derivative on purpose, say how with op=.")
        cause = Cause.DIFFERENT_FORMULA
        return decision.but(culprit=Culprit(role), cause=cause, advice=step, accuracies=accuracies)
    return None


def backward_is_unchecked(output: Output, decision: Decision) -> Decision | None:
    if not _is_lone_gradient(output, decision) or None not in output.derivative_errors:
        return None
    note = "differences of its forward pass cannot confirm the gradient, as at a kink or in a compiled kernel"
    return decision.withdrawn(note, advice.SAY_WHAT_IS_MEANT)


def inputs_are_promoted_differently(output: Output, decision: Decision) -> Decision | None:
    """The sides agree once their mixed inputs have one dtype."""
    arrays, dtype = output.inputs.arrays, output.dtype
    if not output.by_own_formulas or len({x.dtype for x in arrays}) == 1 or dtype is None:
        return None
    is_sound = decision.culprit is Culprit.NEITHER and decision.cause in (
        Cause.ROUNDING,
        Cause.ILL_CONDITIONED,
    )
    if not (is_sound or decision.cause is Cause.TYPE_SEMANTICS) or not all(
        each.formula.is_transparent for each in output.candidates
    ):
        return None
    are_integers = all(is_integer(x.dtype) for x in output.values)

    def agree(a: np.ndarray, e: np.ndarray) -> bool:
        return np.array_equal(a, e) if are_integers else a.dtype == e.dtype

    if agree(*output.values):
        return None
    with ieee():
        alike = output.inputs.replaced([x.astype(dtype) for x in arrays])
    first, second = (side.run(alike).value for side in output.sides)
    if first is None or second is None or not agree(first, second):
        return None
    note = f"one side first casts the inputs to {dtype}, by its rules of promotion"
    step = advice.FOR_CAUSE[Cause.TYPE_SEMANTICS]
    return decision.but(note, culprit=Culprit.NEITHER, cause=Cause.TYPE_SEMANTICS, advice=step)


def result_dtypes_differ(output: Output, decision: Decision) -> Decision | None:
    """Where op= says what is meant, that is more than rounding unless the narrower is the inputs' format."""
    truths, working = output.references.truths, working_dtype(output.inputs.arrays)
    if decision.cause is not Cause.ROUNDING or not truths or output.by_own_formulas or truths[0].fixed_dtype:
        return None
    dtypes = {DTYPES[each.dtype] for each in decision.accuracies}
    narrowest = coarsest(*dtypes)
    if narrowest and not is_integer(working):
        is_usual = format_of(narrowest) is format_of(working)
    else:
        # A function's integers may be indices, into weights of any format.
        is_usual = truths[0].is_inferred
    if len(dtypes) == 1 or is_usual or any(each._summary for each in decision.accuracies):
        return None
    has_integers = any(map(is_integer, dtypes))
    step = advice.FOR_CAUSE[Cause.TYPE_SEMANTICS] if has_integers else advice.OTHER_DTYPES
    return decision.but(cause=Cause.TYPE_SEMANTICS, advice=step)


def shapes_differ(output: Output, decision: Decision) -> Decision | None:
    if decision.culprit is not Culprit.NEITHER or not output.reshaped:
        return None
    step = Advice(
        "The values are sound, but a shape is not the operator's. Align it; no tolerance does that."
    )
    return decision.but(advice=step, shape_mismatch=True)


def sample_hides_the_cause(output: Output, decision: Decision) -> Decision | None:
    """All faulty results have the last index of an axis that was thinned out."""
    if not (sampling := output.sampling):
        return None
    lengths = zip(map(len, sampling.part.of_result), sampling.shape, strict=True)
    thinned = [axis for axis, (kept, length) in enumerate(lengths) if 1 < kept < length]
    faults = [each._decisive for each in decision.accuracies if each.grade == "faulty"]
    if all(where is None or np.moveaxis(where, axis, 0)[:-1].any() for where in faults for axis in thinned):
        return None
    step = Advice("Only the last index of an axis is faulty in this sample. Look at the last, partial block.")
    return decision.but(cause=Cause.UNDECIDED, symptom=None, advice=step)
