"""Narrow arithmetic that is meant: that of the definition, or of both sides alike."""

import dataclasses

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Format, format_of, is_integer, widen
from ulpscope._interpreters.watch import is_quantised
from ulpscope._references.inferred import Inferred

from . import thresholds
from .output import Output, References


def means_to_quantise(output: Output) -> bool:
    """Whether the definition casts to 8 bits on the way, or else both sides do."""
    if output.definition:
        return output.definition.casts_to_8_bits
    if any(side.is_exact for side in output.sides):
        return False
    seen = [each for each in output.candidates if each.promoted]
    if not seen or not all(each.casts_to_8_bits for each in seen):
        return False
    if len(seen) == 2 or not (unquantised := seen[0].promoted):
        return True
    # A black box shows that it quantises alike by being near the side that does.
    with ieee():
        a, e = map(widen, output.values)
        loss = np.linalg.norm(widen(seen[0].formula.value) - unquantised.values())
        return bool(np.linalg.norm(a - e) < loss / thresholds.SAME_QUANTISATION)


def _formats(truth: Inferred, casts: bool) -> set[Format]:
    """Those of the function's inputs and weights, and perhaps those that it casts to."""
    watch = truth.formula.observed
    found = {format_of(x.dtype) for x in truth.inputs if not is_integer(x.dtype)}
    found |= {form for form in FLOATS.values() if any(form.eps == eps for eps, _ in watch.weights)}
    found |= {FLOATS[name] for name in watch.autocast | (watch.formats if casts else set())}
    return {form for form in found if not is_quantised(form.dtype)}


def with_meant_arithmetic(output: Output, references: References) -> References:
    """Judge in a narrower format than the results', if that is meant and explains their errors."""
    truths = [truth for truth in references.truths if isinstance(truth, Inferred)]
    if not truths or any(is_integer(x.dtype) for x in output.values):
        return references
    if output.definition:
        witnesses = [(output.definition.formula.value, truths[0])]
    else:
        witnesses = [
            (x, truth)
            for x, truth, side in zip(output.values, truths, output.sides, strict=True)
            if not side.is_exact
        ]
    # A lone function's cast has nothing to show that it is meant.
    casts = bool(output.definition) or len(witnesses) == 2
    shared = set.intersection(*(_formats(truth, casts) for _, truth in witnesses))
    shared = {
        form
        for form in shared
        if all(form.eps > format_of(truth.dtype_for(x.dtype)).eps for x, truth in witnesses)
    }
    if shared and all(output.measured(x, truth).grade != "sound" for x, truth in witnesses):
        for form in sorted(shared, key=lambda each: each.eps):
            coarser = {truth: truth.computing_in(form) for truth in truths}
            if any(output.measured(x, coarser[truth]).grade != "faulty" for x, truth in witnesses):
                who = "the definition computes" if output.definition else "the functions compute"
                note = f"{who} in {form.name}, so results are judged in that"
                meant = [coarser[truth] for truth in truths]
                return dataclasses.replace(references, truths=meant, notes=(*references.notes, note))
    return references
