"""A part of a large result that needs only a part of the inputs, and so has a cheap reference."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, widen
from ulpscope._common.errors import NoReference, UlpscopeError
from ulpscope._operators.operator import Shape
from ulpscope._operators.parts import Spot

from . import thresholds
from .formula import Formula

# Per axis of the result that can be thinned out, the axes of the inputs behind it.
Axes = Mapping[int, Sequence[Spot]]
_MOST_ELEMENTS = 2**36
# An axis of a function's result is tried on this many of its indices, and with this many sets of input axes.
_TRIED_INDICES, _MOST_TRIES = 5, 64


@dataclass(frozen=True)
class Part:
    """For each input and for the result, the indices that are kept along each axis."""

    of_inputs: list[list[Array]]
    of_result: list[Array]

    @classmethod
    def keeping(cls, shapes: Sequence[Shape], result: Shape, axes: Axes, kept: Mapping[int, Array]) -> "Part":
        of_inputs = [[np.arange(n) for n in shape] for shape in shapes]
        for axis, indices in kept.items():
            for i, n in axes[axis]:
                of_inputs[i][n] = indices
        return cls(of_inputs, [kept.get(axis, np.arange(n)) for axis, n in enumerate(result)])

    @property
    def size(self) -> int:
        return math.prod(map(len, self.of_result))

    def inputs(self, arrays: Sequence[Array]) -> list[Array]:
        return [np.asarray(x[np.ix_(*kept)]) for x, kept in zip(arrays, self.of_inputs, strict=True)]

    def result(self, whole: Array) -> Array:
        return np.asarray(whole[np.ix_(*self.of_result)])


def _some_indices(length: int, count: int, needed: Sequence[int], rng: np.random.Generator) -> Array:
    order = dict.fromkeys([*needed, length - 1, 0, *rng.choice(length, count, replace=False).tolist()])
    return np.sort(list(order)[: max(count, len(set(needed)))])


def part_of(
    shapes: Sequence[Shape], result: Shape, axes: Axes, size: int, wanted: Sequence[Shape] = ()
) -> Part:
    """About `size` results, among them those `wanted`. If there is room, each axis keeps its two ends."""
    if math.prod(result) > _MOST_ELEMENTS:
        raise UlpscopeError(f"A result of shape {result} does not fit in memory.")
    room = size // max(math.prod(n for axis, n in enumerate(result) if axis not in axes), 1)
    rng, kept = np.random.default_rng(0), {}
    for done, axis in enumerate(sorted(axes, key=result.__getitem__)):
        count = min(max(int(room ** (1 / (len(axes) - done)) + 1e-9), 1), result[axis])
        if count < result[axis]:
            kept[axis] = _some_indices(result[axis], count, [index[axis] for index in wanted], rng)
        room //= max(count, 1)
    return Part.keeping(shapes, result, axes, kept)


def gives_part(formula: Formula, part: Part) -> bool:
    """Whether, in float64, the function gives that part of its result from that part of its inputs."""
    whole = widen(part.result(formula.base))
    try:
        alone = widen(formula.at(part.inputs(formula.inputs.arrays)).wide())
    except NoReference:
        return False
    with ieee():
        bound = thresholds.SAME_IN_FLOAT64 * np.abs(whole).max(initial=0, where=np.isfinite(whole))
        return alone.shape == whole.shape and np.allclose(alone, whole, 0, bound, equal_nan=True)


def _groups(shapes: Sequence[Shape], length: int, taken: set[Spot]) -> Iterator[list[Spot]]:
    """Each way to pick at most one axis of that length per input."""
    choices = [
        [*((i, n) for n, own in enumerate(shape) if own == length and (i, n) not in taken), None]
        for i, shape in enumerate(shapes)
    ]
    return filter(None, ([spot for spot in spots if spot] for spots in itertools.product(*choices)))


def repeating_axes(formula: Formula) -> Axes:
    """The axes along which a function only repeats itself, found by running it on a few of their indices."""
    shapes, result = [x.shape for x in formula.inputs.arrays], formula.value.shape
    rng, axes, kept = np.random.default_rng(0), dict[int, list[Spot]](), dict[int, Array]()
    for axis, length in enumerate(result):
        if length <= _TRIED_INDICES:
            continue
        indices = {axis: _some_indices(length, _TRIED_INDICES, (), rng)}
        taken = {spot for group in axes.values() for spot in group}
        for group in itertools.islice(_groups(shapes, length, taken), _MOST_TRIES):
            if gives_part(formula, Part.keeping(shapes, result, axes | {axis: group}, kept | indices)):
                axes[axis] = group
                kept |= indices
                break
    return axes
