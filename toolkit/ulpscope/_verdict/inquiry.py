"""Which references judge one output of two functions: promoted where that settles it, else replayed."""

import dataclasses
from collections.abc import Sequence

from ulpscope._arrays.formats import is_integer
from ulpscope._references.agreement import Split, known, split_of
from ulpscope._references.inferred import Inferred, Meaning, Promoted, Replayed

from .accuracy import Accuracy
from .apart import apart
from .caveats import agreed, borrowed, guarded, typed
from .measuring import SUPPLY, Sides
from .verdict import ROLES, Verdict


def inquire(pair: Sides) -> Verdict:
    verdict = _by_definition(pair, pair.definition) if pair.definition else _by_own_formulas(pair)
    return dataclasses.replace(verdict, notes=tuple(dict.fromkeys((*pair.notes, *verdict.notes))))


def _undecided(pair: Sides, advice: str, meanings: Sequence[tuple[str, Meaning]]) -> Verdict:
    for role, meaning in meanings:
        if not meaning.side.is_exact:
            pair.notes += [f"{role}: {why}" for why in meaning.lacks.values()]
    actual, expected = (Accuracy(side.label) for side in pair.sides)
    return Verdict("undecided", "undecided", advice, None, actual, expected, "none", ())


def _by_definition(pair: Sides, definition: Meaning) -> Verdict:
    promoted = definition.promoted if _all_narrow(pair) else None
    if promoted and definition.watch.thorough and known(promoted).all():
        # Float64 is so much finer than 16 bits that a replay would add nothing.
        coarse = _is_coarse(pair) and not definition.watch.follows_dtype
        if coarse or pair.clears([promoted] * 2):
            return pair.judge([promoted] * 2)
    if certified := definition.certified:
        return pair.judge([certified] * 2)
    if promoted:
        return guarded(pair, pair.judge([promoted] * 2), [promoted] * 2)
    return _undecided(pair, SUPPLY, [("op", definition)])


def _all_narrow(pair: Sides) -> bool:
    return all(meaning.is_narrow or is_integer(meaning.value.dtype) for meaning in pair.meanings)


def _is_coarse(pair: Sides) -> bool:
    return pair.dtype is not None and pair.dtype.itemsize < 4


def _split(pair: Sides, truths: Sequence[Inferred | None]) -> Split | None:
    one, other = truths
    return split_of(one, other, pair.dtype) if one and other else None


def _by_own_formulas(pair: Sides) -> Verdict:
    # Float64 may not hold integers, so those are replayed first.
    promoted = [None if m.all_integers and m.certified else m.promoted for m in pair.meanings]
    if verdict := _by_promotion(pair, promoted):
        return typed(pair, verdict)
    truths: list[Inferred | None] = []
    for meaning, rough in zip(pair.meanings, promoted, strict=True):
        finer = meaning.certified
        truths.append(rough if not finer or (rough and known(rough).sum() > known(finer).sum()) else finer)
    if (split := _split(pair, truths)) and split.kind == "noise":
        # One promoted run has kept some rounding. Only those that cannot have are still of use.
        truths = [t if isinstance(t, Replayed) or (t and t.meaning.watch.thorough) else None for t in truths]
    elif split and (verdict := apart(pair, split, [truth for truth in truths if truth])):
        return verdict
    if truths[0] and truths[1] and (known(truths[0]) != known(truths[1])).any():
        # A reference that is known wherever the other is, and beyond, serves both sides.
        first, second = known(truths[0]), known(truths[1])
        truths = [
            None if (first <= second).all() else truths[0],
            None if (second <= first).all() else truths[1],
        ]
    borrowers = [truth is None for truth in truths]
    if not (some := truths[1] or truths[0]) or (
        isinstance(some, Promoted) and any(borrowers) and not _all_narrow(pair)
    ):
        return _undecided(pair, SUPPLY, list(zip(ROLES, pair.meanings, strict=True)))
    verdict = guarded(pair, pair.judge(used := [truth or some for truth in truths]), used)
    return typed(pair, borrowed(pair, agreed(pair, verdict), borrowers))


def _by_promotion(pair: Sides, promoted: Sequence[Inferred | None]) -> Verdict | None:
    """None unless the promoted references settle it without a replay."""
    usable = [truth for truth in promoted if truth and known(truth).all()]
    if len(usable) == 2 and (split := _split(pair, usable)):
        # In float32, a kernel's approximation can outlast promotion and pass for another formula.
        coarse = _is_coarse(pair) and split.kind == "formula"
        return apart(pair, split, usable) if coarse and pair.clears(usable) else None
    if len(usable) == 2:
        settled = not any(m.watch.follows_dtype for m in pair.meanings) or pair.clears(usable)
        return agreed(pair, pair.judge(usable)) if settled else None
    lone = usable and None in promoted and _all_narrow(pair) and usable[0].meaning.watch.thorough
    if lone and pair.clears(usable * 2):
        return borrowed(pair, pair.judge(usable * 2), [truth is None for truth in promoted])
    return None
