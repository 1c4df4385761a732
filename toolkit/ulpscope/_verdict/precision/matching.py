"""Whether a recipe explains a result, and which precision does where none is declared."""

from collections.abc import Iterable, Sequence

import numpy as np

from ulpscope._arrays.quantisation.precisions import LIKELY, Precision

from .allowance import Allowance
from .moves import Recipes
from .recipes import Fit, OperandChoice, RecipeSearch
from .statistics import norm

# An explanation has to leave at most this share of the squared residual that there is without it.
_NAMED_GAIN = 0.25
# Among all precisions and their variants, one could fit fewer results than this by chance.
_FEWEST_RESULTS = 128
# A precision is tried if its usual recipe costs from this many times the observed error to that many.
_PLAUSIBLE = (0.4, 8.0)
# Quantisation keeps most of a result. A recipe that loses more than this share of it can imitate anything.
_MOST_LOST = 0.5


def listed(names: Iterable[str]) -> str:
    return " and ".join(dict.fromkeys(names))


def recipe_words(search: RecipeSearch, fit: Fit) -> str:
    by_words: dict[str, list[str]] = {}
    for operand, choice in zip(search.operands, fit.recipe, strict=True):
        if choice.sound:
            by_words.setdefault(choice.sound.words, []).append(operand.label)
    return "; ".join(f"{listed(names)} in {words}" for words, names in by_words.items())


def explains_better(search: RecipeSearch, fit: Fit, precision: Precision, *rivals: Fit) -> bool:
    """Whether it is far closer than the rivals, and leaves only rounding and codes that may go either way."""
    if not fit.misfit < _NAMED_GAIN * min(each.misfit for each in rivals):
        return False
    if search.reproduces(fit):
        return True
    allowance = Allowance(search, fit, precision)
    return allowance.fit.recipe == fit.recipe and allowance.excess(allowance.closed)[0] <= 1


def precision_used(search: RecipeSearch, among: Sequence[Precision] = LIKELY) -> tuple[Precision, Fit] | None:
    """The precision with which a sound kernel would give this result."""
    errors = np.abs(search.value - search.exact)
    # Quantisation moves nearly every result.
    if errors.size < _FEWEST_RESULTS or np.mean(errors > search.rounding) < 0.25 or np.isnan(errors).any():
        return None
    found, part = [], search.corner or search
    if (error := norm(part.value - part.exact)) > _MOST_LOST * norm(part.exact):
        return None
    for precision in among:
        usual = part.fit((OperandChoice(precision.usual),) * len(part.operands), part.plain)
        if _PLAUSIBLE[0] * error <= norm(usual.predicted - part.exact) <= _PLAUSIBLE[1] * error:
            fit = Recipes(search, precision).sound()
            is_used = any(x.sound and x.sound.element == precision.element for x in fit.recipe)
            if is_used and explains_better(search, fit, precision, search.plain):
                found.append((precision, fit))
    # MXFP8 is also float8 in blocks. The format with fewer variants says more.
    closest = [each for each in found if search.reproduces(each[1])] or found
    return min(closest, key=lambda each: len(each[0].scalings()), default=None)
