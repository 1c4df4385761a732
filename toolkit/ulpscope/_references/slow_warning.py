"""Warn before a slow exact evaluation."""

import sys
import time
from collections.abc import Callable, Sequence

from ulpscope._arrays.formats import Array
from ulpscope._operators.operator import Operator
from ulpscope._operators.parts import divisible

from .sample import part_of

# A verdict takes about three times as long as one exact result.
LONG_SECONDS = 10.0
# Less work than this is quick for every operator, and one unit usually takes this long.
_QUICK, _UNIT_SECONDS = 5e4, 7e-7
# A part of this many results is timed, unless it is more than this share of the work.
_TIMED_RESULTS, _MOST_TIMED = 2000, 0.05
_HINT = " diagnose can judge a labelled sample instead, with sample=10000 or --sample 10000."
_told: set[tuple[str, str]] = set()


def _in_words(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 90 else f"{seconds / 60:.0f} minutes"


def warn_if_slow(
    op: Operator, inputs: Sequence[Array], cost: float, evaluate: Callable[[list[Array]], object]
) -> None:
    """Times a small part where there is one. The notice goes to standard error, once for each shape."""
    shapes = [x.shape for x in inputs]
    if cost < _QUICK or (key := (op.name, ", ".join(map(str, shapes)))) in _told:
        return
    _told.add(key)
    axes, seconds = divisible(op, shapes), cost * _UNIT_SECONDS
    small = part_of(shapes, op.check(shapes, ()), axes, _TIMED_RESULTS).inputs(inputs)
    if 0 < (share := op.cost([x.shape for x in small]) / cost) < _MOST_TIMED:
        # The first run also pays for imports and Arb's tables.
        evaluate(small)
        start = time.thread_time()
        evaluate(small)
        seconds = (time.thread_time() - start) / share
    if seconds >= LONG_SECONDS:
        print(
            f"ulpscope: an exact {op.name} of shape {key[1]} takes roughly {_in_words(seconds)}, "
            f"and a verdict {_in_words(3 * seconds)}." + (_HINT if axes else ""),
            file=sys.stderr,
            flush=True,
        )
