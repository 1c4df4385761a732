"""One run of a kernel, and how closely an edited reference reproduces it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ulpscope._arrays.blocks import blockwise, pieces
from ulpscope._arrays.formats import FLOATS, Array, Format, format_of, is_integer, widen
from ulpscope._interpreters.edits import Change, overflowing, terms_in
from ulpscope._interpreters.tape import Tape, TapeStep, rounded
from ulpscope._references.sample import Part
from ulpscope._sides.side import Inputs

UNEDITED = Change("")
# Runs with random roundings per estimate of the noise. Floors from the other elements make up for so few.
_NOISY_RUNS = 3
# In units of noise, the error of a NaN or an infinity on one side only.
NO_MATCH = 1e30
# In units of noise, the root mean square and the worst error allowed: other formulas round otherwise.
SOUND_RMS, SOUND_WORST = 2.0, 12.0
# A float input with at most this many distinct values is a mask or a constant.
_MASK_VALUES = 2
# A whole number among the inputs is taken as exact if its ULP is below this.
_WHOLE_ULP = 1 / 16


def _is_mask(x: Array, are_all_tiny: bool = False) -> bool:
    has_few_values = len(np.unique(widen(x.flat[:: x.size // 997 + 1]))) <= _MASK_VALUES
    has_minus_infinity = any((widen(part) == -np.inf).any() for (part,) in pieces(x))
    return has_minus_infinity or (has_few_values and not are_all_tiny)


def dithered(inputs: Inputs, amount: float, rng: np.random.Generator) -> Inputs:
    """With noise on each float input, about `amount` times its size. Signs, zeros and masks stay."""
    arrays = list(inputs.arrays)
    for i, x in enumerate(arrays):
        if not is_integer(x.dtype) and x.itemsize > 1 and not _is_mask(wide := widen(x)):
            sizes = np.abs(wide)
            moved = np.abs(sizes + amount * (sizes + sizes.mean()) / 2 * rng.standard_normal(x.shape))
            arrays[i] = (np.sign(wide) * np.minimum(moved, sizes.max())).astype(x.dtype)
    return inputs.replaced(arrays, force_layout=True)


def _scaled(factor: float, x: Array) -> Array:
    largest, wide = format_of(x.dtype).largest, x.astype(np.result_type(x.dtype, np.float32))
    return np.asarray((wide * factor).clip(-largest, largest)).astype(x.dtype)


def fresh_inputs(inputs: Inputs, scale: float, others: float, rng: np.random.Generator) -> Inputs:
    """The first float input rotated and times `scale`, and the later ones times `others`.

    Signs, zeros and each later input's structure stay. So do masks, indices and scalar options.
    """
    arrays, is_first = list(inputs.arrays), True
    are_all_tiny = all(x.size <= _MASK_VALUES for x in arrays)
    for i, x in enumerate(arrays):
        if is_integer(x.dtype) or (not is_first and others == 1):
            continue
        if _is_mask(x, are_all_tiny):
            continue
        moved = np.roll(x, rng.integers(1, max(x.size, 2))) if is_first else x
        factor = functools.partial(_scaled, scale if is_first else others)
        arrays[i], is_first = np.asarray(blockwise(factor, moved)), False
    return inputs.replaced(arrays, force_layout=True)


def errors(value: Array, predicted: Array, noise: Any) -> Array:
    """Signed, in units of `noise`. A kernel may give 0 where a row without terms makes the reference NaN."""
    found = np.asarray((value - predicted) / noise)
    if np.isfinite(found).all():
        return found.clip(-NO_MATCH, NO_MATCH)
    is_same = (value == predicted) | (np.isnan(predicted) & (np.isnan(value) | (value == 0)))
    return np.where(is_same, 0, np.nan_to_num(found, nan=NO_MATCH).clip(-NO_MATCH, NO_MATCH))


def is_noise(scores: Array, slack: float = 1) -> bool:
    """Whether rounding explains errors of these sizes, which are in units of noise."""
    limit = SOUND_RMS + SOUND_WORST / scores.size
    rms, worst = math.sqrt(np.mean(np.square(scores))), np.abs(scores).max()
    return bool(rms <= slack * limit and worst <= slack * SOUND_WORST)


class Evidence:
    """The kernel's result on `inputs`, or a part of it, computed with the roundings of `form`."""

    def __init__(self, tape: Tape, inputs: Inputs, value: Array, form: Format, part: Part | None) -> None:
        self.tape, self.inputs, self.form, self.part = tape, inputs, form, part
        self.arrays = part.inputs(inputs.arrays) if part else inputs.arrays
        self.value = widen(part.result(value) if part else value)
        self.known = tape.run(self.arrays, {})

    def predicted(self, change: Change, after: Any = None) -> Array:
        arrays: Sequence[Array] = self.arrays
        known = () if after else self.known
        try:
            if change.read:
                arrays, known = change.read(self.inputs), ()
                arrays = self.part.inputs(arrays) if self.part else arrays
            result = self.tape.run(arrays, change.steps, known, after)[self.tape.result]
        except Exception:  # the edit does not suit these shapes or values
            result = None
        if np.shape(result) != self.value.shape or result is None:
            return np.full(self.value.shape, NO_MATCH)
        if change.unwritten:
            where, fill = change.unwritten
            result = np.where(self.part.result(where) if self.part else where, fill, result)
        return overflowing(self.tape.form.largest, result)

    def noise(self, change: Change) -> Array:
        """Each element's typical error in a sound kernel that rounds every step of the edited reference."""
        exact, rng = self.predicted(change), np.random.default_rng(0)
        squares = sum(np.square(self.noisy(change, rng) - exact) for _ in range(_NOISY_RUNS))
        own, size = (np.nan_to_num(x, posinf=0) for x in (np.sqrt(squares / _NOISY_RUNS), np.abs(exact)))
        relative = np.median(own[size > 0] / size[size > 0]) if size.any() else 0
        in_row = np.median(own, axis=-1, keepdims=True) if own.ndim else own
        floors = relative * size, in_row, self.form.ulp(size) / 3, np.array(np.finfo(float).tiny)
        return functools.reduce(np.maximum, floors, own)

    def noisy(self, change: Change, rng: np.random.Generator) -> Array:
        """The edited reference with a random rounding error in every step."""
        return self.predicted(change, functools.partial(self._jittered, rng))

    def _jittered(self, rng: np.random.Generator, step: TapeStep, args: list[Any], x: Any) -> Any:
        if step.moves or step.is_exact or step.name == "cast" or getattr(x, "dtype", None) != np.float64:
            return x
        form = self.form if step.varies or not step.operands else FLOATS["float64"]
        if self.form is self.tape.form or not step.varies:
            form = min(form, step.form, key=lambda each: each.precision)
        size = np.nan_to_num(np.abs(x), posinf=0)
        spread = form.ulp(size)
        if step.name in ("sum", "matmul", "cumsum"):  # added in order, in float32 at least
            eps = min(form.eps, FLOATS["float32"].eps)
            terms = max(x.shape, default=1) if step.name == "cumsum" else terms_in(step, args[0])
            spread = spread + eps * math.sqrt(terms) * (size + size.mean()) / 2
        is_exact = x == (0 if step.varies and step.operands else np.rint(x))
        if step.varies and not step.operands:  # a large input is a whole number by chance
            is_exact = is_exact & (spread < _WHOLE_ULP)
        return x + np.where(is_exact, 0, spread * (rng.random(x.shape) - 0.5))

    @functools.cached_property
    def unedited_noise(self) -> Array:
        return self.noise(UNEDITED)

    @functools.cached_property
    def _unit(self) -> Array:
        return np.maximum(
            self.unedited_noise, self.form.ulp(np.nan_to_num(self.value, posinf=0, neginf=0)) / 3
        )

    def residual(self, change: Change) -> Array:
        """In a unit that is the same for all edits, so that they can be ranked."""
        return errors(self.value, self.predicted(change), self._unit).ravel()

    def mismatches(self, change: Change) -> int:
        """How many elements differ from the edited reference, rounded once."""
        return int(np.count_nonzero(errors(self.value, rounded(self.predicted(change), self.form), 1)))
