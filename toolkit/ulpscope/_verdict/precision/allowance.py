"""What a result may differ by from the closest recipe, where no recipe reproduces it."""

import functools
import math

import numpy as np

from ulpscope._arrays.formats import FLOATS, Array, widen
from ulpscope._arrays.quantisation.precisions import Precision
from ulpscope._interpreters.operands import with_steps
from ulpscope._interpreters.tape import TapeStep
from ulpscope._sides.side import Side
from ulpscope._verdict.edit_evidence import dithered, errors

from .recipes import CHANCE_GAIN, Fit, OperandChoice, RecipeSearch
from .statistics import SIGMAS, as_table, beside_slope, finite, norm, over_chance, smoothed

# An operand's quantiser is known if the result surely holds its whole effect, to within this share.
_KNOWN_SHARE = 0.4
# For a single element, chance goes as far as this many standard deviations.
_ELEMENT_SIGMAS = 7.0
# Room for other formulas that round otherwise, and for recipes a little worse than the worst known one.
_ROUNDING_ROOM, _FORMAT_ROOM = 1.5, 1.15
# A quotient within this many roundings of a tie may round either way.
_TIE_ROUNDINGS = 2
# Noisy runs are made until they have this many results together, within these bounds.
_NOISY_RESULTS, _NOISY_RUNS = 4096, (2, 32)
# Inputs are dithered by this many times the format's error, and enough to round 16-bit values anew.
_DITHER, _LEAST_DITHER = 2.0, 4 * FLOATS["bfloat16"].eps
# Clipping normal values at two standard deviations shrinks them by this share of the noise that it adds.
_SHRINKAGE = 0.5


def _typically(codes: Array) -> Array:
    """In place of a rounding, its typical error. An outlier that happens to be a code still has that."""
    return codes - codes.clip(-(12**-0.5), 12**-0.5)


def flips(search: RecipeSearch, fit: Fit) -> Array:
    """The effect of the codes that could round either way. One flip moves a whole row or column."""
    ends = []
    for sign in (1, -1):
        recipe = []
        for each, choice in zip(search.operands, fit.recipe, strict=True):
            if (own := choice.sound) and not (each.is_stored and own.rule.is_exact):
                form = (
                    FLOATS["float32"]
                    if each.is_stored
                    else max(search.form, own.value_form, key=lambda x: x.eps)
                )
                choice = choice._replace(sound=own.but(nudge=sign * _TIE_ROUNDINGS * form.eps / 2))
            recipe.append(choice)
        ends.append(search.fit(tuple(recipe), fit).predicted)
    squares = np.square(finite(ends[0] - ends[1]))
    table = as_table(squares)
    spread = (table.mean(1, keepdims=True) + table.mean(0)) / 2
    return np.sqrt(np.maximum(spread.reshape(squares.shape), squares / SIGMAS**2))


class Allowance:
    """`fit` keeps only the quantisers that the result proves. The other operands are `open`."""

    def __init__(self, search: RecipeSearch, fit: Fit, precision: Precision) -> None:
        self.search, self.precision = search, precision
        self._unexplained = np.zeros(search.value.shape)
        self._runs = int(np.clip(_NOISY_RESULTS / search.value.size, *_NOISY_RUNS))
        for i in reversed(range(len(fit.recipe))):
            fit = self._if_proven(fit, i) if fit.recipe[i].sound else fit
        pairs = zip(search.operands, fit.recipe, strict=True)
        self.fit, self.open = fit, [each for each, x in pairs if not (x.sound or each.is_quantised)]
        self.residual = errors(search.value, fit.predicted, 1.0)

    def _if_proven(self, fit: Fit, i: int) -> Fit:
        search = self.search
        without = search.fit(search.with_choice(fit, [i], OperandChoice()), fit)
        effect = finite(fit.predicted - without.predicted)
        own, rest = effect / search.size, errors(search.value, fit.predicted, search.size)
        share = 1 + np.sum(own * rest) / np.sum(own * own)
        # The search chose it for what it leaves, so that is less than the noise.
        variance = np.sum(rest * rest) / (rest.size - CHANCE_GAIN) if rest.size > CHANCE_GAIN else math.inf
        chance = SIGMAS * math.sqrt(variance / np.sum(own * own))
        if not abs(share - 1) + chance < _KNOWN_SHARE:
            return without
        # A quantiser that is nearly right rounds some elements the other way.
        if share + chance < 1:
            self._unexplained += 2 * (1 - share + chance) * np.square(smoothed(np.square(effect)))
        return fit

    @functools.cached_property
    def rounding(self) -> Array:
        """Per element, what a kernel with the very same codes may add."""
        search = self.search
        # A side that may use 16 bits or fewer for its operands may hold other values in 16 bits too.
        half = (
            FLOATS["bfloat16"] if self.precision.is_scaled else FLOATS.get(self.precision.name, search.form)
        )
        return _ROUNDING_ROOM * (search.rounding_in(half) if half.eps > search.form.eps else search.rounding)

    @functools.cached_property
    def same_recipe(self) -> Array:
        """Per element, what a kernel with this recipe may add."""
        return np.hypot(self.rounding, flips(self.search, self.fit))

    @functools.cached_property
    def closed(self) -> Array:
        """Per element, what a sound kernel may add if it quantises no open operand."""
        return np.hypot(self.same_recipe, np.sqrt(self._unexplained))

    @functools.cached_property
    def _open_errors(self) -> tuple[dict[int, Array], float, float]:
        """By step, each element's error under the worst recipe; the best one's share of it; and the bias."""
        sizes, least, bias, blocks = {}, 1.0, 0.0, self.precision.blocks
        ends = blocks[0], min(blocks, key=lambda block: block.rows * block.terms or math.inf)
        for operand in self.open:
            x = finite(self.fit.values[operand.source])
            squares, norms, shrinks = np.zeros(x.shape), [], []
            for scaling in (each for each in self.precision.scalings() if each.block in ends):
                error = finite(operand.quantised(scaling, x) - x)
                squares += np.square(finite(operand.quantised(scaling.but(rounding=_typically), x) - x))
                norms.append(norm(error))
                shrinks.append(abs(np.vdot(error, x)))
            if max(norms) > 0:
                sizes[operand.step] = size = np.sqrt(squares / squares.sum()) * max(norms)
                least = min(least, min(norms) / max(norms))
                # Clipping, and values that round to zero, shrink an operand.
                bias += (max(shrinks) + SIGMAS * norm(size * x)) / np.vdot(x, x)
        return sizes, least, bias

    @functools.cached_property
    def of_format(self) -> Array:
        """Per element, the typical error if each open operand is quantised by the worst legitimate recipe."""
        search, rng, sizes = self.search, np.random.default_rng(0), self._open_errors[0]
        steps = search.steps(self.fit.recipe)

        def noisy(i: int) -> TapeStep:
            return TapeStep("noise", lambda x: x + sizes[i] * rng.choice((-1, 1), x.shape), steps[i].args)

        tape, squares, runs = with_steps(search.tape, steps), np.zeros(search.value.shape), self._runs
        for _ in range(runs):
            values = tape.run(search.inputs.arrays, {i: noisy(i) for i in sizes}, self.fit.values)
            squares += np.square(finite(values[tape.result] - self.fit.predicted))
        return np.maximum(smoothed(squares / runs), np.sqrt(squares / runs) / 2)

    @functools.cached_property
    def whole(self) -> Array:
        return np.hypot(self.closed, _FORMAT_ROOM * self.of_format)

    def excess(self, allowed: Array) -> tuple[float, str]:
        """The residual over what is `allowed`, at most 1 for a sound kernel; and where it is largest."""
        scores = np.square(self.residual / allowed)
        table = as_table(scores)
        worst = np.unravel_index(scores.argmax(), scores.shape)
        found = [(over_chance(table.reshape(1, -1))[0], "")]
        if min(table.shape) > 1:
            for noun, ratios in (("row", over_chance(table)), ("column", over_chance(table.T))):
                found.append((ratios.max(), f" in {noun} {ratios.argmax()}"))
        found.append((math.sqrt(scores[worst]) / _ELEMENT_SIGMAS, f" at {list(map(int, worst))}"))
        ratio, place = max(found, key=lambda each: each[0])
        return float(ratio), place

    @property
    def most_noise(self) -> float:
        """In norm, more than the typical noise of which the residual could be one draw."""
        return norm(self.residual) * (2 + SIGMAS / math.sqrt(self.residual.size))

    @property
    def is_below_format(self) -> bool:
        """Whether the residual is too small to come from quantising any open operand."""
        if self.excess(self.closed)[0] <= 1:
            return False
        least = self._open_errors[1] * norm(self.of_format) / math.sqrt(max(len(self.open), 1))
        return self.most_noise < least

    def slope(self, with_open: bool) -> tuple[float, float]:
        """By what share the result is larger than predicted, and the most that a sound one shows."""
        search = self.search
        allowed, bias = (self.whole, self._open_errors[2]) if with_open else (self.rounding, 0)
        predicted = finite(self.fit.predicted / search.size)
        energy, noise = np.vdot(predicted, predicted) or 1.0, allowed / search.size
        chance = SIGMAS * norm(noise * predicted) / energy + np.vdot(noise, noise) / energy
        # A common scale may be rounded once.
        last = FLOATS["bfloat16"] if self.precision.is_scaled else search.form
        limit = 2 * bias + chance + last.eps / 2
        return float(np.vdot(self.residual / search.size, predicted) / energy), float(limit)

    def lasting_share(self, side: Side) -> float | None:
        """The share of the squared residual that surely stays when the inputs move by about one code.

        Quantisation noise is drawn anew by that, and a wrong formula is not. None if there is no such run.
        """
        search, values, rng = self.search, self.fit.values, np.random.default_rng(0)
        # The codes of a better recipe than the worst lie closer, and a wider move would blur a fault too.
        finer = min(1, self.most_noise / (norm(self.of_format) or 1))
        sizes = {x.step: norm(values[x.step] - values[x.source]) for x in search.operands}
        sizes |= {i: finer * norm(x) for i, x in self._open_errors[0].items()}
        amount = _DITHER * max(sizes[x.step] / (norm(values[x.source]) or 1) for x in search.operands)
        tape, runs = (
            with_steps(search.tape, search.steps(self.fit.recipe)),
            [self._beside_clipping(search.value, self.fit.predicted)],
        )
        for _ in range(self._runs):
            inputs = dithered(search.inputs, max(amount, _LEAST_DITHER), rng)
            again = side.run(inputs).value if side.reruns else None
            if again is None or again.size != search.value.size:
                return None
            predicted = tape.result_on(inputs.arrays, {})
            runs.append(self._beside_clipping(widen(again).reshape(predicted.shape), predicted))
        # Summed over all pairs of runs: the products of their residuals, and the squares of those.
        products, squares = (np.sum(sum(x) ** 2 - sum(y * y for y in x)) / 2 for x in (runs, np.square(runs)))
        pairs = math.comb(len(runs), 2)
        return float(products - SIGMAS * math.sqrt(max(squares, 0))) / pairs

    def _beside_clipping(self, value: Array, predicted: Array) -> Array:
        """The residual, scaled to norm 1. Clipping may shrink a result, but not without adding noise."""
        residual, result = errors(value, predicted, self.search.size), predicted / self.search.size
        noise = norm(beside_slope(residual, result)) / (norm(result) or 1)
        rest = beside_slope(residual, result, -_SHRINKAGE * noise, 0)
        return rest / (norm(rest) or 1)
