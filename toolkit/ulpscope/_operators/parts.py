"""Parts of a result that need only part of the inputs, and so make a smaller case of the same operator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._common.errors import UlpscopeError

from .operator import Operator, Shape

# An input's position, and one of its axes.
Spot = tuple[int, int]
# No machine holds a result with more elements.
_MOST_ELEMENTS = 2**36


def _candidates(op: Operator, shapes: Sequence[Shape]) -> list[list[Spot]]:
    """Groups of input axes that are batch axes, whose slices do not affect each other."""
    if op.forward:
        # A gradient sums over what was broadcast.
        if not op.forward.elementwise or len(set(shapes)) > 1:
            return []
        return [[(i, n) for i in range(len(shapes))] for n in range(len(shapes[0]))]
    rank, groups = max(map(len, shapes)), dict[int | str, list[Spot]]()
    if op.elementwise or (op.repeats == "axis" and op.params["axis"] is not None):
        used = [] if op.elementwise else np.atleast_1d(op.params["axis"]).tolist()
        if used == [] and not op.elementwise:
            return []
        names: list[Sequence[int | str]] = [range(-len(shape), 0) for shape in shapes]
        free = {n - rank for n in range(rank)} - {n % max(rank, 1) - rank for n in used}
    else:
        names = []
        if len(patterns := op.axes.split(",")) != len(shapes) or op.repeats == "axis":
            return []
        for pattern, shape in zip(patterns, shapes, strict=True):
            core = pattern.removeprefix("...")
            if (spare := len(shape) - len(core)) < 0:
                return []
            names.append([*range(-spare, 0), *core])
        free = {*range(-rank, 0)} if "..." in op.repeats else set()
    for i, own in enumerate(names):
        for n, name in enumerate(own):
            if shapes[i][n] > 1 and (name in free or (isinstance(name, str) and name in op.repeats)):
                groups.setdefault(name, []).append((i, n))
    return list(groups.values())


@dataclass(frozen=True)
class Part:
    """For each input and for the result, the indices that are kept along each axis."""

    of_inputs: list[list[Array]]
    of_result: list[Array]

    @property
    def size(self) -> int:
        return math.prod(map(len, self.of_result))

    def inputs(self, arrays: Sequence[Array]) -> list[Array]:
        return [np.asarray(x[np.ix_(*kept)]) for x, kept in zip(arrays, self.of_inputs, strict=True)]


def divisible(op: Operator, shapes: Sequence[Shape]) -> dict[int, list[Spot]]:
    """The axes of the result that a part may thin out, each with the inputs' axes behind it."""
    result, axes = op.check(shapes, ()), dict[int, list[Spot]]()
    for group in _candidates(op, shapes):
        longer = [
            tuple(n + 1 if (i, axis) in group else n for axis, n in enumerate(shape))
            for i, shape in enumerate(shapes)
        ]
        try:
            grown = np.subtract(op.check(longer, ()), result)
        except UlpscopeError:
            continue
        if np.abs(grown).sum() == 1:
            axes[int(grown.argmax())] = group
    return axes


def part_of(op: Operator, shapes: Sequence[Shape], size: int, wanted: Sequence[Shape] = ()) -> Part:
    """About `size` results, among them those `wanted`. If there is room, each axis keeps its two ends."""
    result, axes = op.check(shapes, ()), divisible(op, shapes)
    if math.prod(result) > _MOST_ELEMENTS:
        raise UlpscopeError(f"A {op.name} of shape {result} does not fit in memory.")
    of_inputs, of_result = [[np.arange(n) for n in shape] for shape in shapes], list(map(np.arange, result))
    room = size // max(math.prod(n for axis, n in enumerate(result) if axis not in axes), 1)
    rng = np.random.default_rng(0)
    for done, axis in enumerate(sorted(axes, key=result.__getitem__)):
        length = result[axis]
        count = min(max(int(room ** (1 / (len(axes) - done)) + 1e-9), 1), length)
        if count < length:
            needed = [index[axis] for index in wanted]
            order = dict.fromkeys(
                [*needed, length - 1, 0, *rng.choice(length, count, replace=False).tolist()]
            )
            of_result[axis] = np.sort(list(order)[: max(count, len(set(needed)))])
            for i, n in axes[axis]:
                of_inputs[i][n] = of_result[axis]
        room //= max(count, 1)
    return Part(of_inputs, of_result)


def elements_of(op: Operator, inputs: Sequence[Array], shape: Shape, chosen: Array) -> list[Array]:
    """Inputs whose result is the `chosen` flat elements, for an elementwise operator or a matrix product."""
    index = np.unravel_index(chosen, shape)
    if op.elementwise:
        return [np.broadcast_to(x, shape)[index] for x in inputs]
    x, y = (np.broadcast_to(side, shape[:-2] + side.shape[-2:]) for side in inputs)
    return [x[index[:-1]][:, None, :], y.swapaxes(-1, -2)[(*index[:-2], index[-1])][:, :, None]]
