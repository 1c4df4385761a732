"""Of the modules in which two versions part, the one to name: that whose swap closes the gap."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from . import thresholds as limits
from .judging import removed_share
from .result import outcome
from .scores import Gap


def listed(modules: Iterable[str]) -> str:
    names = [name or "the outermost code" for name in modules]
    return ", ".join(names) if len(names) <= 3 else f"{', '.join(names[:3])} and {len(names) - 3} more"


def gap_removed(what: str, before: Gap, after: Gap, rounding: float) -> tuple[float, str]:
    """The share of the final gap that an experiment removes, with its description."""
    if (share := removed_share(before, after, math.inf)[0]) < limits.NO_HELP:
        return share, f"{what} does not help"
    return share, outcome(what, share, before.roundings(rounding), after.roundings(rounding), of="gap")


def best_swap(
    added: Mapping[str, Gap], experiment: Callable[[list[str]], tuple[float, str]]
) -> tuple[str, float, str]:
    """The module to name, with its experiment. A difference that another module undoes is passed over."""

    def tried(names: list[str]) -> tuple[str, float, str]:
        return names[0], *experiment(names)

    largest = max(gap.roundings() for gap in added.values())
    first = next(name for name, gap in added.items() if gap.roundings() >= largest / limits.MINOR_GAP)
    order, layers = [first, *(name for name in added if name != first)], defaultdict(list)
    for name in order:
        layers[re.sub(r"\d+", "", name)].append(name)
    choices = [*([name] for name in order[: limits.MOST_SWAPS]), *list(layers.values())[: limits.MOST_SWAPS]]
    best = tried([first])
    for names in dict.fromkeys(map(tuple, choices[1:])):
        if best[1] >= limits.ENOUGH:
            break
        other = tried(list(names))
        if other[1] >= limits.MATTERS and not other[1] < best[1] + limits.BETTER:
            best = other
    return tried(order) if best[1] < limits.MATTERS and len(order) > 1 else best
