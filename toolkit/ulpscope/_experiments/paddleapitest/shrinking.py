"""Shapes small enough for an exact result. Batch axes go first: rounding errors do not grow with them."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

from ulpscope._common.errors import UlpscopeError

from .apis import translate
from .arguments import Arguments
from .grammar import ApiCall
from .plan import FIXED, Plan, cost

# In ball operations: the aim, what is spent to keep a reduction whole, and the most that is run at all.
AIM = 1e4
LONG = 2e5
MOST = 1e6
# Halving an axis is kept only if no more than this share of the work is left.
_WORTH_HALVING = 0.95


class Shrunk(NamedTuple):
    plan: Plan
    arguments: Arguments
    # The arguments that differ from the line's.
    changes: dict[str, Any]
    # Whether a length that the rounding error grows with is among those that shrank.
    shortened: bool = False
    # The share of the line's work that is left.
    share: float = 1.0

    @property
    def work(self) -> float:
        return cost(self.plan, self.arguments)

    @property
    def lengths(self) -> dict[str | int, int]:
        """By label, the longest such axis."""
        lengths: dict[str | int, int] = {}
        for name, x in self.arguments.tensors.items():
            for label, n in zip(self.plan.axes[name], x.shape, strict=True):
                lengths[label] = max(n, lengths.get(label, 0))
        return lengths


def _long(now: Shrunk, backward: bool) -> set[str | int]:
    """The labels that errors grow with. A gradient also sums over every axis that its input lacks."""
    found = {label for label in now.lengths if str(label).isupper()}
    for name, x in now.arguments.tensors.items() if backward else ():
        own = {label for label, n in zip(now.plan.axes[name], x.shape, strict=True) if n > 1}
        found |= now.lengths.keys() - own
    return found


def _cut(plan: Plan, a: Arguments, label: str | int, length: int) -> dict[str, Any]:
    tensors = {}
    for name, x in a.tensors.items():
        shape = (
            min(n, length) if own == label else n for own, n in zip(plan.axes[name], x.shape, strict=True)
        )
        tensors[name] = dataclasses.replace(x, shape=tuple(shape))
    return {**tensors, **plan.named(tensors)}


def _halved(call: ApiCall, now: Shrunk, labels: list[str | int], floor: int) -> Shrunk | None:
    """With the longest of `labels` halved, among those where that is valid and saves some work."""
    plan, a, lengths, work = now.plan, now.arguments, now.lengths, now.work
    least = {label: plan.least.get(str(label), floor) for label in labels}
    for label in sorted(labels, key=lambda label: least[label] / max(lengths[label], 1)):
        if lengths[label] > least[label]:
            changes = now.changes | _cut(plan, a, label, max(lengths[label] // 2, least[label]))
            with contextlib.suppress(UlpscopeError):
                if (smaller := Shrunk(*translate(call, changes), changes)).work < _WORTH_HALVING * work:
                    return smaller
    return None


def _down_to(aim: float, call: ApiCall, now: Shrunk, labels: list[str | int], floor: int = 2) -> Shrunk:
    while now.work > aim and (smaller := _halved(call, now, labels, floor)):
        now = smaller
    return now


def shrink(call: ApiCall, backward: bool = False) -> Shrunk:
    """The call's plan at shapes that fit. No array is made for the line's own shapes."""
    now = Shrunk(*translate(call, {}), {})
    full = now.work  # it refuses shapes that do not fit together, which shrinking might mend
    original, long = now.lengths, _long(now, backward)
    labels = [label for label in original if label != FIXED]
    free = [label for label in labels if label not in long]
    now = _down_to(AIM, call, now, free)
    # A batch of two still shows a wrong stride, so batches become 1 only to save a reduction.
    whole = _down_to(LONG, call, now, [label for label in free if isinstance(label, int)], floor=1)
    now = whole if whole.work <= LONG else _down_to(LONG / 4, call, now, labels)
    if (work := now.work) > MOST:
        raise UlpscopeError(f"at its smallest, an exact result needs about {work:.0e} operations")
    shortened = any(now.lengths[label] < original[label] for label in long)
    return now._replace(shortened=shortened, share=max(work, 1) / max(full, 1))
