"""Grades one of many results of a kernel. Its recipe on an earlier one is the first guess."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ulpscope._arrays.quantisation.precisions import Precision
from ulpscope._arrays.quantisation.scales import FIXED, FIXED_UNSIGNED
from ulpscope._sides.side import Side
from ulpscope._verdict.accuracy import Accuracy
from ulpscope._verdict.edit_evidence import errors, is_noise

from .allowance import Allowance, flips
from .declared import Declared
from .recipes import FEWEST_RESULTS, Fit, OperandChoice, Recipe, RecipeSearch

# In dB, how much more a kernel may add to its recipe than on the result that was searched for faults.
_MORE_ADDED = 6.0


class Earlier(NamedTuple):
    """The kernel's grade on other inputs."""

    accuracy: Accuracy
    # A gross fault gets a name only if it is the earlier mistake, since the search for one is slow.
    is_brief: bool


def _has_fixed_scale(recipe: Recipe) -> bool:
    return any(each.sound and each.sound.rule in (FIXED, FIXED_UNSIGNED) for each in recipe)


class Later(Declared):
    def __init__(
        self, search: RecipeSearch, precision: Precision, side: Side, measured: Accuracy, earlier: Earlier
    ) -> None:
        self.earlier, self.is_brief = earlier
        super().__init__(search.suiting(self.earlier._recipe) or search, precision, side, measured)

    def graded(self) -> Accuracy:
        search, earlier = self.search, self.earlier
        if len(recipe := earlier._recipe) != len(search.operands):
            if search.may_fit_by_chance or not self.is_brief:
                return super().graded()
            fit = self._recipes.sound()
            return self._reproduced(fit) if search.reproduces(fit) else self._by_size(self._allowance(fit))
        fit = search.fit(tuple(OperandChoice(each.sound) for each in recipe), search.plain)
        if not search.reproduces(fit) and search.reproduces(search.fit(recipe, fit)):
            mistaken = self._accuracy("faulty", fit, symptom=earlier._symptom)
            return dataclasses.replace(mistaken, _edit=earlier._edit, _recipe=recipe)
        if _has_fixed_scale(recipe):
            fit = search.descend(fit, [self._recipes.nearby_scales])  # the scale is known only roughly
        if search.reproduces(fit) or (earlier.grade == "sound" and self._is_as_close(fit)):
            return self._accuracy("sound", fit)
        other = fit if search.may_fit_by_chance else self._recipes.sound()
        return self._reproduced(other) if search.reproduces(other) else self._unreproduced(fit, other)

    def _reproduced(self, fit: Fit) -> Accuracy:
        """A fixed scale that suits the earlier inputs is not blamed for others."""
        if self.earlier.grade == "sound" and _has_fixed_scale(self.earlier._recipe):
            return self._accuracy("sound", fit)
        return super()._reproduced(fit)

    def _allowance(self, fit: Fit) -> Allowance:
        return Allowance(self.search, fit, self.precision)

    def _is_as_close(self, fit: Fit) -> bool:
        """Only codes that could round either way differ, or no more roundings show than did before."""
        search = self.search
        either = flips(search, fit)
        if either.any() and is_noise(errors(search.value, fit.predicted, np.hypot(search.rounding, either))):
            return True
        same = self._same_codes(self._allowance(fit))
        return same is not None and same.added_sqnr > self.earlier.added_sqnr - _MORE_ADDED

    def _unreproduced(self, fit: Fit, other: Fit) -> Accuracy:
        """An error of the format's size clears no kernel whose recipe is known."""
        is_tiny = self.search.value.size < FEWEST_RESULTS
        found = self._by_size(self._allowance(fit if is_tiny or fit.misfit < other.misfit else other))
        if not (is_tiny or (self.is_brief and found.grade == "faulty")):
            found = self._edit(fit) or super().graded()
        if found.grade == "faulty" or (found._recipe and self.earlier.grade == "sound"):
            return found
        reason = "neither the recipe that it has on other inputs nor another known one gives its result"
        return dataclasses.replace(found, grade="unclear", reason=reason)
