"""Finds by experiment how a kernel quantises each operand of its reference."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ulpscope._arrays.formats import FLOATS, Array, Format, format_of, widen
from ulpscope._arrays.quantisation.mistakes import Mistake
from ulpscope._arrays.quantisation.quantiser import Quantiser, held_in
from ulpscope._common import progress
from ulpscope._common.errors import NoReference
from ulpscope._interpreters.operands import ancestors, with_operands, with_steps
from ulpscope._interpreters.tape import Tape, TapeSlot, TapeStep
from ulpscope._sides.side import Inputs
from ulpscope._verdict.edit_evidence import UNEDITED, Evidence, errors, is_noise

from .statistics import SIGMAS, beside_slope, finite, norm, repeats, typical_size

# In units of the result's size, no element counts for more than this, and neither does a NaN.
_GROSS = 100.0
# A common factor counts for little, or a kernel's wrong factor would pick the recipe that best absorbs it.
_SLOPE_WEIGHT = 0.02
# After a gain of this factor in the squared residual, refining that choice beats trying its rivals.
_BREAKTHROUGH = 3.0
# In units of the rounding noise, the mean squared residual of the right recipe, and its room for chance.
_REPRODUCED, _CHANCE = 1.0, 6.0
# Chance lowers the sum of squared residuals by up to this many typical squares.
CHANCE_GAIN = 12.0
# With fewer results than this, a mistake could fit by chance; and so could a recipe, unless the odds
# against any one fitting are as long as that.
FEWEST_RESULTS, _ODDS = 24, 1e7
# Relative to its size, a step that keeps what follows a product linear.
SMALL_STEP = 1e-6
# Of a larger product, so many rows and columns are searched. The largest blocks have as many.
_CORNER = 128
# The elements that the steps of all recipes tried may have: about a minute's work.
_MOST_WORK = 4e9


class OperandChoice(NamedTuple):
    """For one operand. Without a quantiser it stays as it is."""

    sound: Quantiser | None = None
    mistake: Mistake | None = None

    @property
    def quantiser(self) -> Quantiser | None:
        return self.sound.but(**self.mistake.changes) if self.sound and self.mistake else self.sound

    def rescaled(self, scaling: Quantiser, mistake: Mistake | None = None) -> "OperandChoice":
        """What was learnt about its ties stays."""
        if self.sound and self.sound.element == scaling.element and scaling.rounding is np.rint:
            scaling = scaling.but(rounding=self.sound.rounding, value_form=self.sound.value_form)
        return OperandChoice(scaling, mistake)


Recipe = tuple[OperandChoice, ...]
# From an operand's choice so far and its values, the choices to try next.
Move = Callable[[OperandChoice, Array], Iterable[OperandChoice]]


@dataclass(frozen=True, eq=False)
class Fit:
    recipe: Recipe
    # The result of each step, and of the function.
    values: Sequence[Any]
    predicted: Array
    misfit: float


def _working_format(value: Array) -> Format:
    """That of the result, or the 16-bit one that it was widened from. Nothing computes in fewer bits."""
    own, wide = format_of(value.dtype), widen(value)
    if own.bits <= 16:
        return own if own.bits == 16 else FLOATS["bfloat16"]
    halves = (FLOATS[name] for name in ("bfloat16", "float16"))
    return next((x for x in halves if np.array_equal(held_in(x, wide), wide, equal_nan=True)), own)


class RecipeSearch:
    """`value` is a kernel's result on `inputs`, and `tape` is its reference."""

    def __init__(
        self, tape: Tape, inputs: Inputs, value: Array, either_axis: bool = False, with_result: bool = False
    ) -> None:
        self._reference = tape
        self.tape, self.operands = with_operands(tape, inputs.arrays, with_result)
        if not self.operands:
            raise NoReference("the reference has no float operand")
        self.inputs, self.given, self.value, self.form = inputs, value, widen(value), _working_format(value)
        # Without a product in view, nothing says along which axis the blocks belong.
        self.either_axis = either_axis or not any(each.product for each in self.operands)
        stored = {i: replace(x, is_exact=True) for i, x in enumerate(self.tape.steps) if not x.operands}
        self._run = Evidence(with_steps(self.tape, stored), inputs, value, self.form, None)
        self.exact = np.asarray(self._run.known[self.tape.result])
        self.size = typical_size(self.exact)
        self.rounding = self.rounding_in(self.form)
        self.plain = self._scored((OperandChoice(),) * len(self.operands), self._run.known)
        self._misfits, self._work = {self.plain.recipe: self.plain.misfit}, 0

    def rounding_in(self, form: Format) -> Array:
        """What a sound kernel adds to a recipe's result, by rounding every step to `form`, and the result."""
        run = copy.copy(self._run)
        run.form = form
        last = format_of(self.given.dtype).ulp(finite(self.value)) / 3
        return np.maximum(run.noise(UNEDITED), last)

    def _scored(self, recipe: Recipe, values: Sequence[Any]) -> Fit:
        predicted = np.asarray(values[self.tape.result])
        is_beyond = np.isinf(self.value) & (np.abs(predicted) > self.tape.form.largest)
        predicted = np.where(is_beyond, predicted * np.inf, predicted)
        residual = errors(self.value, predicted, self.size).clip(-_GROSS, _GROSS)
        rest = beside_slope(residual, np.isfinite(self.value) * predicted / self.size)
        misfit = np.mean(np.square(rest)) + _SLOPE_WEIGHT * np.mean(np.square(residual))
        return Fit(recipe, values, predicted, float(misfit))

    def steps(self, recipe: Recipe) -> dict[int, TapeStep]:
        return {
            each.step: replace(self.tape.steps[each.step], run=functools.partial(each.quantised, x.quantiser))
            for each, x in zip(self.operands, recipe, strict=True)
        }

    def fit(self, recipe: Recipe, near: Fit) -> Fit:
        """Only the steps in which `recipe` differs from that of `near` are computed."""
        progress.step("trying quantisers")
        self._work += self.tape.elements
        if self._work > _MOST_WORK:
            raise NoReference("it is too large to find its recipe; judge one layer, or fewer rows")
        steps, pairs = self.steps(recipe), zip(self.operands, recipe, near.recipe, strict=True)
        changed = {each.step: steps[each.step] for each, new, old in pairs if new != old}
        return self._scored(
            recipe, with_steps(self.tape, steps).run(self.inputs.arrays, changed, near.values)
        )

    def result_with(self, fit: Fit, at: int, value: Array) -> Array:
        """The result under a recipe, if the step `at` gave `value`."""
        tape, replaced = with_steps(self.tape, self.steps(fit.recipe)), {at: TapeStep("given", lambda: value)}
        return np.asarray(tape.run(self.inputs.arrays, replaced, fit.values)[tape.result])

    def with_choice(self, fit: Fit, group: Sequence[int], choice: OperandChoice) -> Recipe:
        return tuple(choice if i in group else old for i, old in enumerate(fit.recipe))

    def quantised_tape(self, fit: Fit) -> Tape:
        """For the search for an edit. Noise before a quantiser would only flip its codes, so it gets none."""
        tape = with_steps(self.tape, self.steps(fit.recipe))
        sources = [each.source for each, x in zip(self.operands, fit.recipe, strict=True) if x.sound]
        return with_steps(
            tape, {i: replace(tape.steps[i], is_exact=True) for i in ancestors(tape.steps, sources)}
        )

    def reproduces(self, fit: Fit) -> bool:
        scores = errors(self.value, fit.predicted, self.rounding)
        if not (is_noise(scores) and np.mean(np.square(scores)) <= _REPRODUCED + _CHANCE / scores.size**0.5):
            return False
        # The noise of a result in 8 bits can hide a wrong factor from that test.
        result = finite(fit.predicted / self.rounding)
        return bool(
            abs(np.vdot(scores, result)) <= norm(result) * (_CHANCE + self.form.eps / 2 * norm(result))
        )

    @property
    def may_fit_by_chance(self) -> bool:
        """Whether the results are so few that one of all recipes could reproduce any others as well."""
        ratio = max(norm(self.value - self.exact) / norm(self.rounding), 1)
        return self.value.size < FEWEST_RESULTS and ratio < _ODDS ** (1 / self.value.size)

    def requantised(self, fit: Fit) -> "RecipeSearch | None":
        """With the result as one more operand, if it has far fewer distinct values than `fit` gives."""
        seen, usual = repeats(self.value), repeats(held_in(self.form, fit.predicted))
        is_coded = (seen > usual + 2 * SIGMAS * np.sqrt(usual + 1)).any()
        if not is_coded or self.given.itemsize == 1 or not all(each.product for each in self.operands):
            return None
        return RecipeSearch(self._reference, self.inputs, self.given, self.either_axis, with_result=True)

    def suiting(self, recipe: Recipe) -> "RecipeSearch | None":
        """This search, or that with the result as an operand, for a recipe from other inputs."""
        search = self
        if len(recipe) > len(self.operands):
            search = RecipeSearch(
                self._reference, self.inputs, self.given, self.either_axis, with_result=True
            )
        return search if len(search.operands) == len(recipe) else None

    def _groups(self) -> list[tuple[int, ...]]:
        """The operands that are changed together: all, each alone, and the factors of each product."""
        every = tuple(range(len(self.operands)))
        products = [tuple(i for i in every if self.operands[i].product == x.product) for x in self.operands]
        return list(dict.fromkeys([every, *zip(every), *products]))

    def _improved(self, fit: Fit, moves: Sequence[Move]) -> Fit:
        """By the best change of the first move that helps, or by the first change that helps greatly."""
        best, gain = fit, min(1 + CHANCE_GAIN / self.value.size, _BREAKTHROUGH / 2)
        for move in moves:
            for group in self._groups():
                first = self.operands[group[0]]
                for choice in move(fit.recipe[group[0]], first.as_rows(fit.values[first.source])):
                    recipe = self.with_choice(fit, group, choice)
                    if self._misfits.get(recipe, 0) * gain >= best.misfit:
                        continue
                    self._misfits[recipe] = (tried := self.fit(recipe, fit)).misfit
                    if tried.misfit * gain < best.misfit:
                        best = tried
                    if best.misfit * _BREAKTHROUGH < fit.misfit:
                        return best
            if best is not fit:
                break
        return best

    @functools.cached_property
    def corner(self) -> "RecipeSearch | None":
        """The same search on the first rows and columns of a lone product, if what follows is elementwise."""
        values, at = self.plain.values, self.operands[0].product
        if len(self.operands) != 2 or self.tape.steps[at].name != "matmul" or values[at].ndim != 2:
            return None
        if max(shape := values[at].shape) <= 2 * _CORNER or values[at].size != self.value.size:
            return None
        corner = np.s_[: min(_CORNER, shape[0]), : min(_CORNER, shape[1])]
        step = np.zeros(shape)
        step[corner] = SMALL_STEP * np.abs(values[at]).mean()
        moved = (self.result_with(self.plain, at, values[at] + step) - self.exact).reshape(shape)
        if np.count_nonzero(moved) != np.count_nonzero(moved[corner]):
            return None
        slope, exact = moved[corner] / step[corner], self.exact.reshape(shape)[corner]
        factors = [each.as_rows(values[each.source]) for each in self.operands]
        # Two more rows keep the range of each column, and so that of the tensor.
        arrays = [np.vstack([x[:_CORNER], x.min(0), x.max(0)]) if len(x) > _CORNER else x for x in factors]
        tape = Tape(arrays, [each.label for each in self.operands], self.tape.form)
        product = tape.arithmetic(
            "matmul", TapeSlot(0), tape.add("transpose", np.transpose, TapeSlot(1), moves=True)
        )
        tape.result = tape.add("rest", lambda x: exact + slope * (x[corner] - values[at][corner]), product)
        return RecipeSearch(
            tape, Inputs.of(tuple(arrays)), self.given.reshape(shape)[corner], self.either_axis
        )

    def descend(self, fit: Fit, moves: Sequence[Move]) -> Fit:
        """Change one thing at a time, until the result is reproduced or nothing helps."""
        if (corner := self.corner) and not self.reproduces(fit):
            found = self.fit(corner.descend(corner.fit(fit.recipe, corner.plain), moves).recipe, fit)
            return min(fit, found, key=lambda each: each.misfit)
        while not self.reproduces(fit) and (better := self._improved(fit, moves)) is not fit:
            fit = better
        idle = [
            i
            for i, x in enumerate(self.operands)
            if fit.recipe[i].sound and np.array_equal(fit.values[x.step], fit.values[x.source])
        ]
        return replace(fit, recipe=self.with_choice(fit, idle, OperandChoice())) if idle else fit
