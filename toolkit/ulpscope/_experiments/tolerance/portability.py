"""The room that a portable tolerance leaves for other sound implementations."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, Format, coarsest, format_of, is_integer, round_to, widen
from ulpscope._arrays.perturb import nudge
from ulpscope._compare.difference import gap
from ulpscope._references.noise import count_terms
from ulpscope._references.thresholds import MOST_SOUND_SCORE
from ulpscope._sides.side import Inputs, Side
from ulpscope._verdict.trial import Spec

from .fit import Gaps
from .spec_facts import facts_of

# The root mean square of a rounding error, in unit roundoffs.
_ROUNDING = 0.42
# The roundings in a narrow kernel composed of eager steps, each stored in the result's format.
_STEPS = 8
# In float32 and float64, vectorised functions and other algorithms are a few ULP off, as if from this many.
_LIBRARY = 16


class OtherImplementations:
    """On the next machine either side may be another sound implementation, and round one step away."""

    def __init__(self, spec: Spec, sides: Sequence[Side]) -> None:
        self.spec, self.sides, self.facts = spec, sides, facts_of(spec)
        live = [i for i, side in enumerate(sides) if side.reruns and not side.is_exact]
        # The position of the side that is run on perturbed inputs, where no other order is known.
        self.emulated = live[-1] if live else None
        self.rng = np.random.default_rng(0)
        # By the inputs' shapes, how many terms a result sums.
        self.terms: dict[tuple[tuple[int, ...], ...], float] = {}
        # They get no room.
        self.faulty_orders: set[int] = set()
        # Set once a draw had no other evaluation order.
        self.lacks_orders = False

    @property
    def are_unknown(self) -> bool:
        return self.lacks_orders and self.emulated is None

    def notes(self) -> list[str]:
        notes = []
        if self.faulty_orders:
            notes.append("plain evaluation orders that are themselves faulty here get no room")
        if self.are_unknown:
            notes.append("no other evaluation order is known, so this covers only the measured builds")
        elif self.lacks_orders:
            notes.append("other implementations are emulated, by rounding inputs and result again")
        return notes

    def widened(
        self, measured: Gaps, inputs: Inputs, results: Sequence[Array], dtypes: set[np.dtype]
    ) -> Gaps:
        expected = results[1]
        if (dtype := coarsest(*dtypes)) is None or self.facts.is_unrounded(inputs):
            return measured
        orders = enumerate(self.facts.orders(inputs.arrays))
        others = [y for i, y in orders if y.shape == expected.shape and i not in self.faulty_orders]
        self.lacks_orders |= not others
        with ieee():
            sizes = np.abs(widen(expected.ravel()))
        gaps = np.maximum(_one_step(sizes, dtype), self._between_orders(results, others))
        if others or self.emulated is not None:
            value = others[-1] if others else results[self.emulated or 0]
            if self.facts.varies_by_library(value):
                gaps = np.maximum(gaps, self._emulate(inputs, value, format_of(dtype), bool(others)))
        with ieee():
            optest_dtype = expected.dtype if self.facts.has_relative_limit else None
            return Gaps.of(gaps, sizes, measured.hopeless, optest_dtype)

    def _between_orders(self, results: Sequence[Array], others: Sequence[Array]) -> Array:
        """Per element, the largest gap if either side were one of `others`."""
        lefts, rights = (
            [value] if side.is_exact else [value, *others]
            for side, value in zip(self.sides, results, strict=True)
        )
        gaps = np.zeros(results[0].size)
        with ieee():
            for left, right in itertools.product(lefts, rights):
                gaps = np.maximum(gaps, np.nan_to_num(gap(left.ravel(), right.ravel()), posinf=0))
        return gaps

    def _run(self, inputs: Inputs, steps: Sequence[Array], by_order: bool) -> Array | None:
        with ieee():
            arrays = tuple(
                x if is_integer(x.dtype) else np.asarray(round_to(widen(x) + step, x.dtype))
                for x, step in zip(inputs.arrays, steps, strict=True)
            )
        if by_order:
            return next(iter(self.facts.orders(arrays, last_only=True)), None)
        return self.spec.run(self.sides[self.emulated or 0], inputs.replaced(arrays)).value

    def _emulate(self, inputs: Inputs, value: Array, form: Format, by_order: bool) -> Array:
        """One random gap per element, as if inputs and result were rounded a few more times.

        An operator's orders cannot show that: they share NumPy's functions, and round a narrow result only
        once. `value` is the last order's result if `by_order`, or else the emulated side's.
        """

        def change(steps: Sequence[Array]) -> Array:
            if (again := self._run(inputs, steps, by_order)) is None or again.shape != value.shape:
                return np.zeros(value.shape)
            with ieee():
                return np.nan_to_num(np.abs(widen(again) - widen(value)), posinf=0)

        # The step has to stand out from the side's own rounding, and is scaled back after.
        factor = 2 ** (form.precision / 3)
        with ieee():
            steps = [
                factor * nudge(x, None if is_integer(x.dtype) else form, self.rng) for x in inputs.arrays
            ]
        # Orders measure what a long sum loses. Narrow formats add up in float32, so it costs them nothing.
        is_wide = form.bits >= 32
        if (shapes := tuple(x.shape for x in inputs.arrays)) not in self.terms:
            self.terms[shapes] = count_terms(inputs.arrays, change) if is_wide and not by_order else 0
        # A left-to-right sum rounds once per term.
        roundings = max(self.terms[shapes], _LIBRARY if is_wide else _STEPS)
        spread = _ROUNDING * min(math.sqrt(roundings), MOST_SOUND_SCORE / 2)
        moved = change(steps) / factor
        with ieee():
            sizes = np.nan_to_num(np.abs(widen(value)), posinf=0)
            own = np.maximum(sizes * (form.eps / 2), _one_step(sizes, form.dtype) / 2)
            return np.ravel(spread * np.hypot(moved, own * self.rng.standard_normal(value.shape)))


def _one_step(sizes: Array, dtype: np.dtype) -> Array:
    with ieee():
        return np.where(sizes > 0, format_of(dtype).ulp(sizes), 0.0)
