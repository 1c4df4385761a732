"""How two functions respond when their inputs move a little, in the same dtypes and shapes.

Over evenly spaced inputs on a short line, a function's exact result follows a cubic. What a fitted cubic
leaves over is the function's own rounding noise.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, format_of, is_integer, join_parts, round_to, widen
from ulpscope._common.errors import NoReference
from ulpscope._compare.ulp import nonfinite_mismatch
from ulpscope._sides.side import Inputs

Run = Callable[[Inputs], Array | None]

# Runs per function and step size. A cubic uses up 4 of them, and the rest measure the noise.
RUNS = 8
_CUBIC_TERMS = 4
# Steps along a line, as 2**-bits of each input. A narrow intermediate only notices the longer ones.
_STEP_BITS = (44, 34, 25, 17, 10)
# A step is at least this many bits above one ULP, so that every rounding on the way falls anew.
_BITS_ABOVE_ULP = 4
# Past this many elements, only the shortest and the longest step are tried.
_MANY_ELEMENTS = 2**20
# Of a larger result, this many elements are followed, along with this many of the furthest apart.
_FOLLOWED, _FURTHEST = 2**17, 2**11


class Response(NamedTuple):
    """Per element, root mean squares over one set of runs. A pair has one figure for each function."""

    # How far each function's result moves.
    shifts: Sequence[Array]
    # The part of that which is not smooth. It is exactly 0 where the result stands still.
    noises: Sequence[Array]
    # The difference between the two functions, and the part of it that is not smooth.
    gap: Array
    gap_noise: Array


def are_alike(x: Array, model: Array) -> bool:
    """To half the model's digits at its scale. Rounding keeps those, and another function does not."""
    limit = format_of(model.dtype).eps ** 0.5 * np.nan_to_num(np.abs(widen(model)), posinf=0).max()
    return np.allclose(widen(x), widen(model), 0, limit, equal_nan=True)


def _moved(x: Array, seed: int, bits: int, position: int) -> Array:
    """`x` after `position` exact steps of about 2**-bits of itself, and at least one ULP.

    The step depends on the magnitude alone, so that symmetry and ties survive. Zeros and integers stay.
    """
    if is_integer(x.dtype):
        return x
    if x.dtype.kind == "c":
        real, imag = (_moved(part, seed, bits, position) for part in (x.real, x.imag))
        return join_parts(real, imag, x.dtype)
    size = np.abs(widen(x)).reshape(-1)
    hashed = size.view(np.uint64)
    for factor in np.random.default_rng(seed).integers(2**63, size=3, dtype=np.uint64):
        hashed = (hashed ^ (hashed >> 32)) * (2 * factor + 1)
    share, ulp = hashed / 2.0**64, format_of(x.dtype).ulp(size)
    step = ulp * np.ceil(size / ulp * 2.0**-bits * (0.5 + abs(share - 0.5)))
    # Past the next power of two the spacing doubles, and the steps would be rounded.
    grows = (share < 0.5) & (np.frexp(size + RUNS * step)[1] == np.frexp(size)[1])
    after = size + np.where(grows, step, -step) * position
    after = np.where(np.isfinite(size) & (size > RUNS * step), after, size)
    return np.asarray(round_to(np.copysign(after.reshape(x.shape), widen(x)), x.dtype))


def _rms(rows: Array, count: int = RUNS) -> Array:
    """0 where a run left the function's domain, since that measures nothing."""
    return np.nan_to_num(np.hypot.reduce(np.abs(rows), axis=0) / count**0.5, posinf=0)


def _followed(first: Array, second: Array) -> Array | slice:
    """Flat indices. Every run is kept, which a large result has no room for."""
    if first.size <= _FOLLOWED:
        return slice(None)
    with ieee():
        gap = np.abs(widen(first) - widen(second)).ravel()
        gap[nonfinite_mismatch(widen(first), widen(second)).ravel()] = np.inf
        measures = map(np.nan_to_num, (gap, gap / np.abs(widen(second)).ravel()))
        furthest = [np.argpartition(each, -_FURTHEST)[-_FURTHEST:] for each in measures]
    return np.union1d(np.random.default_rng(0).integers(first.size, size=_FOLLOWED), furthest)


class Neighbourhood:
    """Two functions near one input. `values` are their results at that input, flattened here."""

    def __init__(self, runs: Sequence[Run], inputs: Inputs, values: Sequence[Array]) -> None:
        self._runs, self._inputs, self._responses = runs, inputs, dict[int, Response]()
        self._size, self._kept = values[0].size, _followed(*values)
        self.values = [widen(x.ravel()[self._kept]) for x in values]
        floats = [x for x in (*inputs.arrays, *values) if not is_integer(x.dtype)]
        self.precision = min(format_of(x.dtype).precision for x in floats)
        steps = [bits for bits in _STEP_BITS if bits <= self.precision - _BITS_ABOVE_ULP] or [_STEP_BITS[-1]]
        is_large = sum(x.size for x in (*inputs.arrays, values[0])) > _MANY_ELEMENTS
        self.steps = sorted({steps[0], steps[-1]}, reverse=True) if is_large else steps

    def _changes(self, bits: int, places: Sequence[tuple[int, int]]) -> Iterator[list[Array]]:
        for seed, position in places:
            with ieee():
                moved = self._inputs.replaced([_moved(x, seed, bits, position) for x in self._inputs.arrays])
            changes = []
            for run, value in zip(self._runs, self.values, strict=True):
                if (result := run(moved)) is None or result.size != self._size:
                    raise NoReference("a function gives no such result for nearby inputs")
                with ieee():
                    changes.append(widen(result.ravel()[self._kept]) - value)
            yield changes

    def _response(self, bits: int, places: Sequence[tuple[int, int]], terms: int) -> Response:
        first, second = map(np.stack, zip(*self._changes(bits, places), strict=True))
        # These rows are orthogonal to every polynomial with that many terms.
        rough = np.linalg.qr(np.vander(np.linspace(-1, 1, RUNS), terms), "complete")[0].T[terms:]
        with ieee():
            noises = [rough @ (first - first[0]), rough @ (second - second[0])]
            return Response(
                [_rms(first), _rms(second)],
                [_rms(each, RUNS - terms) for each in noises],
                _rms(first - second + (self.values[0] - self.values[1])),
                _rms(noises[0] - noises[1], RUNS - terms),
            )

    @functools.cached_property
    def nearest(self) -> Response:
        """With every input one ULP up or down."""
        return self._response(self.precision, [(seed, 1) for seed in range(RUNS)], 1)

    def along(self, bits: int) -> Response:
        """On a line. The input itself is left out, since it may sit on a jump."""
        if bits not in self._responses:
            places = [(bits, position + 1) for position in range(RUNS)]
            self._responses[bits] = self._response(bits, places, _CUBIC_TERMS)
        return self._responses[bits]
