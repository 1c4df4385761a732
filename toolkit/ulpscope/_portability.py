"""The room that a portable tolerance leaves for other sound implementations."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ._backends import Inputs, Side
from ._difference import gap
from ._formats import Array, Format, format_of, is_integer, round_to, widen
from ._ieee import ieee
from ._noise import MOST_SOUND_SCORE, count_terms
from ._references import nudge

# The root mean square of a rounding error, in unit roundoffs.
_ROUNDING = 0.42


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
    """Where no other order is known: a sound implementation errs about as if it rounded its inputs."""

    def __init__(self, side: Side) -> None:
        self.side, self.rng = side, np.random.default_rng(0)
        self.terms: dict[tuple[tuple[int, ...], ...], float] = {}

    def _change(self, inputs: Inputs, value: Array, steps: Sequence[Array]) -> Array:
        with ieee():
            pairs = zip(inputs.arrays, steps, strict=True)
            arrays = [
                x if is_integer(x.dtype) else np.asarray(round_to(widen(x) + step, x.dtype))
                for x, step in pairs
            ]
        again = self.side.run(inputs.replaced(arrays)).value
        if again is None or again.shape != value.shape:
            return np.zeros(value.shape)
        with ieee():
            return np.nan_to_num(np.abs(widen(again) - widen(value)), posinf=0)

    def gaps(self, inputs: Inputs, value: Array, form: Format) -> Array:
        """One random gap per element between two such implementations. `value` is the side's result."""
        # The step has to stand out from the side's own rounding, and is scaled back after.
        factor = 2 ** (form.precision / 3)
        with ieee():
            steps = [
                factor * nudge(x, None if is_integer(x.dtype) else form, self.rng) for x in inputs.arrays
            ]
        change, shapes = self._change(inputs, value, steps) / factor, tuple(x.shape for x in inputs.arrays)
        if shapes not in self.terms:
            # Narrow formats add up in float32, so that the length of a sum costs them nothing.
            wide = form.precision >= 24
            self.terms[shapes] = (
                count_terms(inputs.arrays, lambda s: self._change(inputs, value, s)) if wide else 0
            )
        roundings = min(max(math.sqrt(self.terms[shapes]) / 2, math.sqrt(2)), MOST_SOUND_SCORE / 2)
        with ieee():
            own = (
                np.nan_to_num(np.abs(widen(value)), posinf=0)
                * form.eps
                / 2
                * np.abs(self.rng.standard_normal(value.shape))
            )
            return np.ravel(_ROUNDING * roundings * np.hypot(change, own))


def one_step(sizes: Array, dtype: np.dtype) -> Array:
    with ieee():
        return np.where(sizes > 0, format_of(dtype).ulp(sizes), 0.0)
