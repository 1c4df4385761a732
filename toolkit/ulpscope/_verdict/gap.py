"""How far the two sides are from each other, which every verdict states."""

import math
from collections.abc import Sequence

import numpy as np

from ulpscope._arrays.blocks import pieces, same_bits
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, widen
from ulpscope._common.result import count, figure
from ulpscope._compare.difference import gap
from ulpscope._compare.ulp import nonfinite_mismatch

from .accuracy import Accuracy
from .output import Output

_IDENTICAL = "the sides are identical"


def _in_words(largest: float, unmatched: int) -> str:
    parts = [f"by up to {figure(largest)}"] if largest else []
    if unmatched:
        parts.append(f"by a NaN or infinity in {count(unmatched, 'element')}")
    return f"the sides differ {', and '.join(parts)}" if parts else "the sides have equal values"


def _between(pairs: Sequence[tuple[Array, Array]]) -> str:
    if any(a.squeeze().shape != e.squeeze().shape for a, e in pairs):
        return "the sides differ in shape"
    if all(same_bits(a, e) for a, e in pairs):
        return _IDENTICAL
    largest, unmatched = 0.0, 0
    with ieee():
        for a, e in (
            block for whole_a, whole_e in pairs for block in pieces(whole_a.squeeze(), whole_e.squeeze())
        ):
            if not math.isfinite(most := float(np.max(gaps := gap(a, e), initial=0))):
                unmatched += int(np.count_nonzero(nonfinite_mismatch(widen(a), widen(e))))
                most = float(np.max(gaps, initial=0, where=np.isfinite(gaps)))
            largest = max(largest, most)
    return _in_words(largest, unmatched)


def gap_between(output: Output, accuracies: Sequence[Accuracy]) -> str:
    """Beside "exact", a side's gap is its error."""
    own = [each for side, each in zip(output.sides, accuracies, strict=True) if not side.is_exact]
    if len(own) < len(accuracies):
        if not own or own[0]._ulps is None or math.isnan(own[0].max_abs):
            return "there is no exact result to measure a gap to" if own else _IDENTICAL
        if not own[0].misrounded and own[0].max_abs:
            return "the sides are identical, once the exact result is rounded"
        return _in_words(own[0].max_abs, own[0].nonfinite_mismatches)
    first, second = (list(each.by_path().values()) for each in output.outcomes)
    if not first or not second:
        return "a side gave no result, so there is no gap to measure"
    if len(first) != len(second):
        return "the sides differ in their number of outputs"
    return _between(list(zip(first, second, strict=True)))
