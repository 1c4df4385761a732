"""The room that a portable tolerance leaves for other sound implementations."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, Format, format_of, is_integer, round_to, widen
from ulpscope._arrays.perturb import nudge
from ulpscope._compare.difference import gap
from ulpscope._operators.operator import Operator
from ulpscope._references.exact import other_orders
from ulpscope._references.noise import count_terms
from ulpscope._references.thresholds import MOST_SOUND_SCORE
from ulpscope._sides.side import Inputs, Side

# The root mean square of a rounding error, in unit roundoffs.
_ROUNDING = 0.42
# The roundings in a narrow kernel composed of eager steps, each stored in the result's format.
_STEPS = 8
# In float32 and float64, vectorised functions and other algorithms are a few ULP off, as if from this many.
_LIBRARY = 16


def between_orders(sides: Sequence[Side], results: Sequence[Array], others: Sequence[Array]) -> Array:
    """Per element, the largest gap if either side were one of `others`."""
    lefts, rights = (
        [value.ravel(), *(() if side.is_exact else (other.ravel() for other in others))]
        for side, value in zip(sides, results, strict=True)
    )
    gaps = np.zeros(results[0].size)
    with ieee():
        for left, right in itertools.product(lefts, rights):
            gaps = np.maximum(gaps, np.nan_to_num(gap(left, right), posinf=0))
    return gaps


class Emulation:
    """A sound implementation errs about as if it rounded its inputs and its result a few times.

    An operator's orders cannot show that: they share NumPy's functions, and round a narrow result only once.
    """

    def __init__(self, op: Operator | None, side: Side | None) -> None:
        self.op, self.side, self.rng = op, side, np.random.default_rng(0)
        self.terms: dict[tuple[tuple[int, ...], ...], float] = {}

    def _run(self, inputs: Inputs, steps: Sequence[Array], ordered: bool) -> Array | None:
        with ieee():
            pairs = zip(inputs.arrays, steps, strict=True)
            arrays = tuple(
                x if is_integer(x.dtype) else np.asarray(round_to(widen(x) + step, x.dtype))
                for x, step in pairs
            )
        if self.op and ordered:
            return next(iter(other_orders(replace(self.op, orders=self.op.orders[-1:]), arrays)), None)
        return self.side.run(inputs.replaced(arrays)).value if self.side else None

    def gaps(self, inputs: Inputs, value: Array, form: Format, ordered: bool) -> Array:
        """One random gap per element. `value` is the last order's result if `ordered`, or else the side's."""
        op, wide = self.op, form.precision >= 24
        if op and (op.excuse or (op.correctly_rounded and value.dtype.kind != "c")):
            return np.zeros(value.size)

        def change(steps: Sequence[Array]) -> Array:
            if (again := self._run(inputs, steps, ordered)) is None or again.shape != value.shape:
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
        if (shapes := tuple(x.shape for x in inputs.arrays)) not in self.terms:
            self.terms[shapes] = count_terms(inputs.arrays, change) if wide and not ordered else 0
        # A left-to-right sum rounds once per term.
        roundings = max(self.terms[shapes], _LIBRARY if wide else _STEPS)
        spread = _ROUNDING * min(math.sqrt(roundings), MOST_SOUND_SCORE / 2)
        moved = change(steps) / factor
        with ieee():
            sizes = np.nan_to_num(np.abs(widen(value)), posinf=0)
            own = np.maximum(sizes * (form.eps / 2), one_step(sizes, form.dtype) / 2)
            return np.ravel(spread * np.hypot(moved, own * self.rng.standard_normal(value.shape)))


def one_step(sizes: Array, dtype: np.dtype) -> Array:
    with ieee():
        return np.where(sizes > 0, format_of(dtype).ulp(sizes), 0.0)
