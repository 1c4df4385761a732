"""Which references judge one output of two functions: promoted where that settles it, else replayed."""

from collections.abc import Sequence

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import format_of
from ulpscope._references.agreement import Divergence, Split, split_of
from ulpscope._references.inferred import Candidates, Inferred, Promoted, Replayed

from . import thresholds
from .grade import measure
from .intent import means_to_quantise, with_meant_arithmetic
from .output import Output, References
from .stability import without_reference
from .symptoms import depends_on_place, tail
from .terms import ROLES


def references_for(output: Output) -> References:
    if output.precision and output.definition:  # what is declared need not be inferred
        return _by_definition(output, output.definition)
    if means_to_quantise(output):
        output.keep_quantisation()
    found = _by_definition(output, output.definition) if output.definition else _by_own_formulas(output)
    return with_meant_arithmetic(output, found)


def _by_definition(output: Output, definition: Candidates) -> References:
    promoted = definition.promoted if _all_promotable(output) else None
    watch = definition.formula.watch
    if promoted and watch.thorough and promoted.known.all():
        # Float64 is far finer than 16 bits, and adds as many digits to a definition that loses none.
        suffices = _is_narrow(output) and not watch.follows_dtype
        if suffices or output.definition_accuracy(promoted).grade == "sound" or output.clears([promoted] * 2):
            return References([promoted] * 2)
    if truth := definition.certified or promoted:
        return References([truth] * 2)
    return without_reference(output, {"op": definition})


def _by_own_formulas(output: Output) -> References:
    # Float64 may not hold integers, so those are replayed first.
    promoted = [
        None if each.formula.all_integers and each.certified else each.promoted for each in output.candidates
    ]
    if references := _by_promotion(output, promoted):
        return references
    truths = [_fuller(own.certified, rough) for own, rough in zip(output.candidates, promoted, strict=True)]
    first, second = truths
    if first and second and (split := split_of(first, second, output.dtype)):
        if split.kind is Divergence.NOISE:
            # One promoted run has kept some rounding. Only those that cannot have are still of use.
            truths = [each if _has_no_rounding(each) else None for each in (first, second)]
        elif references := _where_they_differ(output, split, [first, second]):
            return references
    first, second = truths
    if first and second and (first.known != second.known).any():
        # A reference that is known wherever the other is, and beyond, serves both sides.
        if (first.known <= second.known).all():
            truths = [None, second]
        elif (second.known <= first.known).all():
            truths = [first, None]
    lender = truths[1] or truths[0]
    if not lender or (isinstance(lender, Promoted) and None in truths and not _all_promotable(output)):
        return without_reference(output, dict(zip(ROLES, output.candidates, strict=True)))
    return _shared(output, truths, lender)


def _by_promotion(output: Output, promoted: Sequence[Inferred | None]) -> References | None:
    """None unless the promoted references settle it without a replay."""
    usable = [truth for truth in promoted if truth and truth.known.all()]
    if len(usable) == 2 and (split := split_of(usable[0], usable[1], output.dtype)):
        # In float32, a kernel's approximation can outlast promotion and pass for another formula.
        proven = _is_narrow(output) and split.kind is Divergence.FORMULA and output.clears(usable)
        return _where_they_differ(output, split, usable) if proven else None
    if len(usable) == 2:
        assert isinstance(usable[0], Promoted) and isinstance(usable[1], Promoted)
        usable[0].share_work(usable[1])
        follows_dtype = any(truth.formula.watch.follows_dtype for truth in usable)
        return References(usable) if not follows_dtype or output.clears(usable) else None
    if not usable or None not in promoted or not _all_promotable(output):
        return None
    # A run that may have kept a cast needs a second result to confirm it.
    is_confirmed = usable[0].formula.watch.thorough or not any(side.is_exact for side in output.sides)
    return _shared(output, promoted, usable[0]) if is_confirmed and output.clears(usable * 2) else None


def _where_they_differ(output: Output, split: Split, truths: Sequence[Inferred]) -> References | None:
    """Return None when one side's fault explains the difference between the two formulas."""
    where, close = split.where, thresholds.SAME_VALUES
    for own, other in ((0, 1), (1, 0)) if split.nearby is not None else ():
        at_limit = np.allclose(split.values[other][where], np.asarray(split.nearby)[where], close, close)
        if at_limit and np.isnan(split.values[own][where]).all():
            note = "the NaN comes from a step such as 0/0 or 0·∞, where the function has a limit"
            return References([truths[other]] * 2, notes=(note,))
    for accuracy, truth in zip(output.accuracies(truths), truths, strict=True):
        if accuracy.grade != "faulty" or accuracy._ulps is None:
            continue
        is_larger = isinstance(truth, Promoted) and accuracy.max_abs > split.largest
        if is_larger or (np.isinf(accuracy._ulps[where]).all() and np.isfinite(truth.values()[where]).all()):
            return None
    if steady := _unaffected_by_place(output, split):
        return References([steady] * 2, notes=(split.describe(output.dtype),))
    return References(truths, split=split)


def _unaffected_by_place(output: Output, split: Split) -> Inferred | None:
    """One side's reference, if the other treats the end of an axis differently from the rest."""
    if not tail(split.where):
        return None
    with ieee():
        error = np.median(np.abs(split.values[0] - split.values[1])[split.where])
    depends = [
        depends_on_place(side, x, output.inputs, split.where, error)
        for side, x in zip(output.sides, output.values, strict=True)
    ]
    if set(depends) != {True, False}:
        return None
    steady, suspect = output.candidates[depends.index(False)], output.outcomes[depends.index(True)]
    truth = steady.promoted or steady.certified
    return truth if truth and measure("", suspect, truth).grade == "faulty" else None


def _shared(output: Output, truths: Sequence[Inferred | None], lender: Inferred) -> References:
    """A side without a reference of its own borrows the lender's."""
    borrowers, notes = [i for i in range(2) if truths[i] is None and not output.sides[i].is_exact], []
    for i in borrowers:
        why = next(reversed(output.candidates[i].lacks.values()), "its own is incomplete")
        notes.append(f"{ROLES[i]} is measured against the formula of {ROLES[1 - i]}, since {why}")
    return References([truth or lender for truth in truths], borrowers=borrowers, notes=tuple(notes))


def _fuller(replayed: Inferred | None, promoted: Inferred | None) -> Inferred | None:
    if replayed and promoted and promoted.known.sum() > replayed.known.sum():
        return promoted
    return replayed or promoted


def _has_no_rounding(truth: Inferred) -> bool:
    return isinstance(truth, Replayed) or truth.formula.watch.thorough


def _all_promotable(output: Output) -> bool:
    return all(each.formula.is_promotable for each in output.candidates)


def _is_narrow(output: Output) -> bool:
    return output.dtype is not None and format_of(output.dtype).precision <= thresholds.NARROW_BITS
