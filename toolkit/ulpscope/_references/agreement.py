"""Whether two references, each for one side's own formula, are the same function here."""

import contextlib
from dataclasses import dataclass

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Array, format_of, is_integer, widen
from ulpscope._common.errors import NoReference
from ulpscope._compare.ulp import nonfinite_mismatch

from .inferred import Inferred, Promoted, Replayed
from .noise import SOUND_SCORE, Noise
from .truth import Truth

# In a format of 16 bits or fewer, formulas count as different from this share of its rounding noise.
_FINEST = 1 / 64


@dataclass(frozen=True)
class Split:
    """`kind` is "formula"; "tie" if any nearby input ends it; or "noise" if it is itself rounding."""

    kind: str
    where: Array
    values: tuple[Array, Array]
    # In a tie, the values at a nearby input.
    nearby: Array | None = None

    @property
    def largest(self) -> float:
        with ieee():
            gaps = np.abs(self.values[0] - self.values[1])[self.where]
        return float(np.where(np.isnan(gaps), np.inf, gaps).max())


def known(truth: Truth) -> Array:
    return truth.rounded(truth.float_dtype)._decided


def _weights(truth: Truth) -> set[tuple[float, float]]:
    if not isinstance(truth, Inferred):
        return set()
    with contextlib.suppress(NoReference):
        _ = truth.meaning.base
    return truth.meaning.watch.weights


def _bar(one: Truth, other: Truth, dtype: np.dtype) -> float:
    """In roundings of `dtype`. Constants may be rounded to float32, and weights to their own format."""
    form = format_of(dtype)
    limit = min(SOUND_SCORE, 2 ** (form.precision / 4))
    weights = max((eps for eps, _ in _weights(one) ^ _weights(other)), default=0) / form.eps
    # A replay keeps constants as the function rounds them.
    replayed = any(isinstance(truth, Replayed) for truth in (one, other)) and not isinstance(one, Promoted)
    constants = 1 if replayed else min(4 * FLOATS["float32"].eps / form.eps, 1)
    return max(limit * max(constants, weights), _FINEST)


def _shaken(truth: Truth, amount: float, zeros: bool) -> list[Array]:
    rng, whole = np.random.default_rng(0), all(is_integer(x.dtype) for x in truth.inputs)
    steps = []
    for x in truth.inputs:
        wide = np.where(np.isfinite(widen(x)), widen(x), 0)
        sizes = np.where(wide == 0, float(np.abs(wide).max(initial=0)) or 1.0, wide) if zeros else wide
        steps.append(
            np.asarray(sizes * amount * rng.uniform(-1, 1, x.shape) * (whole or not is_integer(x.dtype)))
        )
    return steps


def _gaps(a: Array, b: Array) -> Array:
    return np.where(nonfinite_mismatch(a, b), np.inf, np.nan_to_num(np.abs(a - b), nan=0, posinf=np.inf))


def split_of(one: Truth, other: Truth, dtype: np.dtype | None) -> Split | None:
    """None if they agree wherever both are known. `dtype` is the format in which the sides compute."""
    with ieee():
        a, b = one.values(), other.values()
        gaps = np.where(known(one) & known(other), _gaps(a, b), 0)
        whole = dtype is None or (is_integer(one.dtype) and is_integer(other.dtype))
        form = format_of(np.dtype(float) if dtype is None else dtype)
        bar = 0.0 if whole else _bar(one, other, form.dtype)
        size = np.nan_to_num(np.minimum(np.abs(a), np.abs(b)), posinf=0)
        rounding = np.maximum(size * form.eps / 2, 2.0**form.least)
        if not (where := np.asarray(gaps > bar * rounding)).any():
            return None
        steps = _shaken(one, 2.0**-44, zeros=True)
    near = one.moved(steps), other.moved(steps)
    with ieee():
        if (np.isfinite(near[0]) & (_gaps(*near) < np.minimum(gaps, 1e300) / 64))[where].all():
            scale = max(float(size.max()), 1.0)
            if (gaps[where] > scale * 2.0**-10).all():
                return Split("tie", where, (a, b), near[0])
        gain = 1.0
        if not whole:
            reference = one.rounded(
                np.dtype("c16" if form.precision == 53 else "c8") if one.dtype.kind == "c" else form.dtype
            )
            level = np.fmax(Noise(one, reference, one.probes[0]).level, rounding)
            if not (where := np.asarray(where & ((gaps > bar * level) | np.isinf(gaps)))).any():
                return None
            gain = float(np.median((level / rounding)[where]))
        if not any(isinstance(truth, Promoted) for truth in (one, other)) or np.isinf(gaps).any():
            return Split("formula", where, (a, b))
        # Rounding that a promoted run has kept changes with the inputs' low bits; a formula's gap does not.
        relative = float(np.median((gaps / np.maximum(size, gaps))[where]))
        steps = _shaken(one, float(np.clip(8 * relative / gain, 2.0**-20, 2.0**-7)), zeros=False)
    again = one.moved(steps) - other.moved(steps)
    with ieee():
        stays = np.median((np.abs(again - (a - b)) / gaps)[where]) < 0.25
    return Split("formula" if stays else "noise", where, (a, b))
