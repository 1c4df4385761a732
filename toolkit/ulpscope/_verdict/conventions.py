"""The rules for differences that a convention leaves open, and that are therefore no fault."""

import numpy as np

from ulpscope._arrays.formats import is_integer
from ulpscope._interpreters.traits import Trait
from ulpscope._references.inferred import traits_of_all
from ulpscope._references.invariants import is_reordered

from . import advice
from .decision import Advice, Culprit, Decision
from .free_signs import signs_are_left_open
from .libraries import library_follows_its_convention
from .output import Output
from .terms import ROLES, Cause


def _by_convention(decision: Decision, cause: Cause, note: str, step: Advice) -> Decision:
    culprit = Culprit.NEITHER if decision.culprit is Culprit.NEITHER else Culprit.UNDECIDED
    return decision.but(note, culprit=culprit, cause=cause, advice=step, split=None)


def one_side_cuts_to_integers(output: Output, decision: Decision) -> Decision | None:
    if not (split := decision.split):
        return None
    is_bool, is_whole = [x.dtype == bool for x in output.values], [is_integer(x.dtype) for x in output.values]
    if is_bool[0] != is_bool[1] and np.array_equal(split.values[0] != 0, split.values[1] != 0):
        index = is_bool.index(True)
    elif is_whole[0] != is_whole[1] and split.largest < 1:
        index = is_whole.index(True)
    else:
        return None
    note = f"{ROLES[index]} cuts the result to {output.values[index].dtype}"
    return _by_convention(decision, Cause.TYPE_SEMANTICS, note, advice.FOR_CAUSE[Cause.TYPE_SEMANTICS])


def order_is_left_open(output: Output, decision: Decision) -> Decision | None:
    if not decision.split or Trait.UNORDERED not in traits_of_all(output.candidates):
        return None
    if any(is_integer(x.dtype) for x in output.values) or not is_reordered(*decision.split.values):
        return None
    note = "they hold the same values, in an order that the operation leaves open"
    return _by_convention(
        decision, Cause.NON_UNIQUE, note, Advice("Sort both results before comparing them.")
    )


RULES = (one_side_cuts_to_integers, order_is_left_open, signs_are_left_open, library_follows_its_convention)
