"""Parts of a result that need only part of the inputs, and so make a smaller case of the same operator."""

from collections.abc import Sequence

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._common.errors import UlpscopeError

from .operator import Operator, Shape

# An input's position, and one of its axes.
Spot = tuple[int, int]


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


def elements_of(op: Operator, inputs: Sequence[Array], shape: Shape, chosen: Array) -> list[Array]:
    """Inputs whose result is the `chosen` flat elements, for an elementwise operator or a matrix product."""
    index = np.unravel_index(chosen, shape)
    if op.elementwise:
        return [np.broadcast_to(x, shape)[index] for x in inputs]
    x, y = (np.broadcast_to(side, shape[:-2] + side.shape[-2:]) for side in inputs)
    return [x[index[:-1]][:, None, :], y.swapaxes(-1, -2)[(*index[:-2], index[-1])][:, :, None]]
