"""Errors that are rounding at the scale of the whole result, but large for the small elements they hit."""

import dataclasses

import numpy as np

from ulpscope._arrays.blocks import LARGE
from ulpscope._arrays.formats import FLOATS
from ulpscope._interpreters.traits import Trait
from ulpscope._references.formula import Formula
from ulpscope._references.inferred import Inferred, Promoted
from ulpscope._references.thresholds import PROMOTED_FLOOR

from . import thresholds
from .accuracy import Accuracy
from .peers import Peers

_NOTE = "its small elements are accurate only relative to the largest"


def may_be_normwise(accuracy: Accuracy) -> bool:
    """Whether it fails on the size of its errors, which an algorithm may bound only in norm."""
    if accuracy.grade == "sound" or not accuracy._format or accuracy._allowed is None:
        return False
    # Grading a large result again is slow, and no use if it misses even the largest allowance.
    return accuracy._allowed.size <= LARGE or accuracy.max_abs <= accuracy._allowed.max()


def tempered(
    own: Accuracy, loose: Accuracy, formula: Formula, truth: Inferred, peers: Peers, traits: Trait
) -> Accuracy:
    """`loose` is the grade at the scale of the whole result. `traits` are those of all the functions."""
    sizes = np.nan_to_num(np.abs(truth.values()), posinf=0)
    avoidable = peers.native is not None and peers.native.grade == "sound"
    if loose.grade != "sound" or own._suspect is None:
        if own.grade == "faulty" and not (sizes.any() or own._cause or avoidable):
            return dataclasses.replace(
                own, grade="unclear", reason="the exact result is 0, which gives no scale"
            )
        return own
    floor = PROMOTED_FLOOR * sizes.max() if isinstance(truth, Promoted) else 0
    spoiled = 0.0 if Trait.NORMWISE in traits else np.mean(own._suspect & (sizes > floor))
    is_shared = peers.native and not avoidable and own.score <= thresholds.AVOIDABLE_LOSS * peers.native.score
    if peers.native and is_shared and peers.native._suspect is not None:
        # A loss that both share counts alike for both, and not at all inside a fused definition.
        is_fused = peers.is_definition and peers.formula and Trait.ADDS not in peers.formula.observed.traits
        spoiled = 0.0 if is_fused else min(spoiled, np.mean(peers.native._suspect & (sizes > floor)))
    lost_half = own.score > 2 ** (FLOATS[own._format].precision / 2)
    faulty = dataclasses.replace(own, notes=(*own.notes, f"{_NOTE}, which an atol would hide"))
    if spoiled and own.grade == "faulty":
        if spoiled >= thresholds.MANY_ELEMENTS and (lost_half or avoidable) and not peers.steps_explain(own):
            return faulty
        is_avoidable = avoidable and all(own.score > thresholds.AVOIDABLE_LOSS * x.score for x in peers.all)
        if is_avoidable and lost_half:
            return faulty
        # Libraries accept such a loss inside a fused operation, but the side's own subtraction counts.
        may_be_its_own = not formula.is_transparent or Trait.ADDS in formula.observed.traits
        if may_be_its_own and (is_avoidable or (lost_half and peers.native is None)):
            return dataclasses.replace(own, grade="unclear", reason=_NOTE)
    notes = (*own.notes, _NOTE) if own.grade == "faulty" and sizes.any() else own.notes
    return dataclasses.replace(loose, notes=notes, _norms=own._norms)
