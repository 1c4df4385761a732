"""The order in which recipes are tried: the legitimate ones, fixed scales, and the usual mistakes."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ulpscope._arrays.formats import Array, widen
from ulpscope._arrays.quantisation import scales
from ulpscope._arrays.quantisation.mistakes import Mistake, mistakes
from ulpscope._arrays.quantisation.precisions import Precision, arithmetics
from ulpscope._arrays.quantisation.quantiser import TENSOR, Integers, Quantiser

from .recipes import Fit, Move, OperandChoice, RecipeSearch

# A fixed scale is looked for from this many times the scale that just fits, up to that many.
_FIXED_RANGE = (0.2, 10.0)
# The fixed scales that are tried lie this far apart for 8-bit integers, and for anything coarser that far.
_FIXED_STEPS = (0.006, 0.02)


def _suiting(scalings: Sequence[Quantiser], x: Array) -> list[Quantiser]:
    """Without those that are the same as an earlier one, for a last axis of that length."""
    distinct: dict[object, Quantiser] = {}
    for each in scalings:
        terms = each.block.terms if each.block.terms < x.shape[-1] else 0
        distinct.setdefault(each.but(block=each.block._replace(terms=terms)), each)
    return list(distinct.values())


def _any_of(scalings: Sequence[Quantiser], choice: OperandChoice, x: Array) -> list[OperandChoice]:
    return [*map(choice.rescaled, _suiting(scalings, x)), OperandChoice()]


def _arithmetic(choice: OperandChoice, x: Array) -> Iterator[OperandChoice]:
    if choice.sound:
        yield from (choice._replace(sound=each) for each in arithmetics(choice.sound))


class Recipes:
    """Those of one precision, for one search."""

    def __init__(self, search: RecipeSearch, precision: Precision) -> None:
        self.search, self.precision = search, precision
        self._scalings = precision.scalings(search.either_axis)
        self._fixed = Quantiser(precision.element, TENSOR, scales.FIXED)
        self._step = _FIXED_STEPS[precision.element != Integers(8)]
        finer = [each for other in precision.stand_ins() for each in other.scalings(search.either_axis)]
        self._own: list[Move] = [_arithmetic, self._ties, functools.partial(_any_of, self._scalings)]
        self._all: list[Move] = [*self._own, self._given_scales, functools.partial(_any_of, finer)]

    def _ties(self, choice: OperandChoice, x: Array) -> Iterator[OperandChoice]:
        if own := choice.sound:
            yield from (choice._replace(sound=own.but(rounding=each)) for each in self.precision.roundings)

    def _given_scales(self, choice: OperandChoice, x: Array) -> Iterator[OperandChoice]:
        """A plain cast, or a scale that the kernel gets as an input."""
        given = [abs(float(widen(each).flat[0])) for each in self.search.inputs.arrays if each.size == 1]
        for scale in (1.0, *given) if self.precision.allows_fixed_scale else ():
            for either in dict.fromkeys((scale, 1 / scale)) if 0 < scale < math.inf else ():
                yield OperandChoice(self._fixed.but(fixed_scale=either))

    def nearby_scales(self, choice: OperandChoice, x: Array) -> Iterator[OperandChoice]:
        if (own := choice.sound) and own.rule in (scales.FIXED, scales.FIXED_UNSIGNED):
            nearby = [float(f"{own.fixed_scale:.{digits}g}") for digits in (1, 2, 3)]
            factors = [2, 0.5, *(1 + sign * self._step / 3**k for k in range(1, 10) for sign in (1, -1))]
            for scale in (*nearby, *(own.fixed_scale * each for each in factors)):
                yield choice._replace(sound=own.but(fixed_scale=scale))

    def _any_scale(self, mistake: Mistake | None, choice: OperandChoice, x: Array) -> Iterator[OperandChoice]:
        fitting = np.abs(x[np.isfinite(x)]).max(initial=0) / self.precision.element.largest
        low, high, fixed = *_FIXED_RANGE, self._fixed
        if not isinstance(fixed.element, Integers):
            high = 2  # a float's codes repeat from one binade to the next
        elif x.min() >= 0:
            fitting, fixed = fitting / 2, fixed.but(rule=scales.FIXED_UNSIGNED)
        for factor in np.exp(np.arange(math.log(low), math.log(high), self._step)) if fitting else ():
            yield OperandChoice(fixed.but(fixed_scale=float(fitting * factor)), mistake or choice.mistake)

    def sound(self) -> Fit:
        """The legitimate recipe that comes closest, without a search for fixed scales."""
        return self.search.descend(self.search.descend(self.search.plain, self._own), self._all)

    def with_fixed_scales(self, fit: Fit, mistake: Mistake | None = None) -> Fit:
        """As from calibration."""
        if not self.precision.allows_fixed_scale:
            return fit
        moves: list[Move] = [self.nearby_scales, *self._all, functools.partial(self._any_scale, mistake)]
        return self.search.descend(fit, moves)

    def mistaken(self, fit: Fit) -> Fit:
        """The recipe that comes closest, if it may have one of the usual mistakes."""
        precision, legitimate = self.precision, {each.block for each in self._scalings}
        table = [each for each in mistakes(precision) if each.changes.get("block") not in legitimate]
        kinds = list({each.name: each for each in reversed(table)}.values())

        def each_mistake(choice: OperandChoice, x: Array) -> Iterator[OperandChoice]:
            is_own = choice.sound and choice.sound.element == precision.element
            return (
                OperandChoice(choice.sound if is_own else precision.usual, each) for each in (None, *table)
            )

        def rescaled(choice: OperandChoice, x: Array) -> Iterator[OperandChoice]:
            return (choice.rescaled(each, choice.mistake) for each in _suiting(self._scalings, x))

        def both(choice: OperandChoice, x: Array) -> Iterator[OperandChoice]:
            # A gross mistake hides the scaling, and with another scaling it is another mistake.
            usual = [each for each in _suiting(self._scalings, x) if each.rule in precision.rules[:2]]
            yield from (choice.rescaled(scaling, mistake) for mistake in kinds for scaling in usual)
            for mistake in (each for each in table if "block" in each.changes):
                yield from (choice.rescaled(precision.usual.but(rule=x), mistake) for x in precision.rules)

        search = self.search
        fit = search.descend(fit, [each_mistake, rescaled, *self._all, both])
        # Another operand may have absorbed part of a mistake, or have it. No single change undoes that.
        for i, j in itertools.product(range(len(fit.recipe)), repeat=2):
            near = [k for k, each in enumerate(search.operands) if each.product == search.operands[i].product]
            if j in near and fit.recipe[i].mistake and not search.reproduces(fit):
                alone = list(search.with_choice(fit, near, OperandChoice()))
                alone[j] = fit.recipe[i]
                other = search.descend(search.fit(tuple(alone), fit), [rescaled, *self._all, each_mistake])
                fit = min(fit, other, key=lambda each: each.misfit)
        return fit
