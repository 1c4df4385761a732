"""The reference with its operands quantised as a kernel does it, so that the format costs nothing."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, format_of, round_to
from ulpscope._arrays.quantisation.mistakes import mistakes
from ulpscope._arrays.quantisation.precisions import Precision
from ulpscope._common.errors import NoReference
from ulpscope._interpreters.edits import Change
from ulpscope._interpreters.recording import record
from ulpscope._interpreters.tape import Tape
from ulpscope._sides.side import Inputs, Side
from ulpscope._verdict.precision.allowance import flips
from ulpscope._verdict.precision.recipes import OperandChoice, Recipe, RecipeSearch

# A mistake's name, the position of its operand, and its own among that one's mistakes.
Planted = tuple[str, int, int]


class QuantisedReference:
    """On one input, and with any mistake in `recipe` mended. `value` is a result in the kernel's format."""

    def __init__(
        self, plain: Tape, inputs: Inputs, value: Array, recipe: Recipe, precision: Precision
    ) -> None:
        with ieee():
            if not (search := RecipeSearch(plain, inputs, value).suiting(recipe)):
                raise NoReference("the reference has other operands on these inputs")
            self._fit = search.fit(tuple(OperandChoice(each.sound) for each in recipe), search.plain)
        search.value = self._fit.predicted  # a faulty kernel's result must not widen the noise
        self.tape, self.expected = search.quantised_tape(self._fit), self._fit.predicted
        self._search, self._precision = search, precision

    @functools.cached_property
    def flips(self) -> Array:
        """Per element, the effect of the codes that could round either way."""
        with ieee():
            return flips(self._search, self._fit)

    @functools.cached_property
    def noise(self) -> Array:
        """Per element, the typical error of a sound kernel with this recipe."""
        with ieee():
            return np.hypot(self._search.rounding_in(self._search.form), self.flips)

    def mistakes(self) -> Iterator[tuple[Planted, Change]]:
        """Each usual mistake in each quantised operand, as an edit of `tape`."""
        search, known = self._search, [self._precision, *self._precision.stand_ins()]
        for i, (operand, (own, _)) in enumerate(zip(search.operands, self._fit.recipe, strict=True)):
            precision = next((x for x in known if own and x.element == own.element), None)
            for number, mistake in enumerate(mistakes(precision) if precision else ()):
                step = search.steps(search.with_choice(self._fit, [i], OperandChoice(own, mistake)))[
                    operand.step
                ]
                text = mistake.condition.format(operand.label)
                yield (mistake.name, i, number), Change(text, {operand.step: step})

    def mistaken_results(self) -> Iterator[tuple[Planted, Array]]:
        """What a kernel gives under each mistake that changes more than its rounding."""
        search, noise = self._search, self.noise
        for key, change in self.mistakes():
            with ieee():
                value = self.tape.run(search.inputs.arrays, change.steps, self._fit.values)[self.tape.result]
                is_same = np.isclose(value, self.expected, rtol=0, atol=noise / 64, equal_nan=True).all()
                result = round_to(value, search.given.dtype)
            if not is_same:
                yield key, result


class PinnedRecipe(NamedTuple):
    """A recipe that reproduces a kernel on one input, for use on others."""

    reference: Side
    recipe: Recipe
    precision: Precision

    def on(self, inputs: Inputs, value: Array) -> QuantisedReference:
        plain = record(self.reference, inputs, format_of(value.dtype))
        return QuantisedReference(plain, inputs, value, self.recipe, self.precision)
