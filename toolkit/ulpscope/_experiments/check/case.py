"""A case as a small description, and the inputs that follow from it."""

import contextlib
import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import round_to, widen
from ulpscope._common.errors import UlpscopeError
from ulpscope._operators.distributions import LIKE_EXAMPLE, Cell, per_input, shape_text
from ulpscope._operators.families import LAYOUTS, LEAST_AXES, VALUES
from ulpscope._operators.operator import Shape
from ulpscope._sides.draws import Example
from ulpscope._sides.layout import layouts_of
from ulpscope._sides.side import Inputs
from ulpscope._sides.state import seeded

# The position of an input, and one of its axes.
Slot = tuple[int, int]


@dataclass(frozen=True)
class Axis:
    """A length that can vary: tied axes of the example, or an argument of a function of sizes."""

    name: str
    length: int
    slots: tuple[Slot, ...] = ()
    # The positions of inputs that index it. Where it grows, their last entry is its length less `margin`.
    indices: tuple[int, ...] = ()
    margin: int = 1


@dataclass(frozen=True)
class Case:
    dtype: str
    # The length of each axis of the `Space`.
    sizes: tuple[int, ...]
    # A name from VALUES and one from LAYOUTS, or "" for values like the example's and for its layout.
    values: str = ""
    layout: str = ""
    # The positions of the inputs that get those values or that layout. After the last input comes dy.
    targets: tuple[int, ...] = ()
    seed: int = 0
    grad: bool = False

    def but(self, **changes: object) -> "Case":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def resized(self, axes: tuple[int, ...], length: int) -> "Case":
        return self.but(sizes=tuple(length if i in axes else n for i, n in enumerate(self.sizes)))


@dataclass(frozen=True)
class Space:
    """The inputs that an example, or a function of sizes, can be varied into. Drawing runs neither side."""

    example: Example
    # Of the inputs.
    names: tuple[str, ...]
    axes: tuple[Axis, ...] = ()

    @property
    def sizes(self) -> tuple[int, ...]:
        """The example's own."""
        return tuple(axis.length for axis in self.axes)

    def name_of(self, position: int) -> str:
        return self.names[position] if position < len(self.names) else "dy"

    def shapes(self, case: Case) -> tuple[Shape, ...]:
        if callable(self.example.given):
            return tuple(x.shape for x in self.ordinary(case).arrays)
        shapes = [list(x.shape) for x in self.example.inputs.arrays]
        for axis, length in zip(self.axes, case.sizes, strict=True):
            for position, index in axis.slots:
                shapes[position][index] = length
        return tuple(map(tuple, shapes))

    def distance(self, case: Case) -> float:
        """How far its sizes are from the example's."""
        return sum(abs(math.log(n / own)) for n, own in zip(case.sizes, self.sizes, strict=True))

    def elements(self, case: Case) -> int:
        """Of its largest input, or 0 if the function of sizes refuses the case."""
        with contextlib.suppress(UlpscopeError):
            return max(map(math.prod, self.shapes(case)))
        return 0

    def ordinary(self, case: Case) -> Inputs:
        """In the case's dtype and sizes, before its values and layout. The example is one of these."""
        rng, is_function = np.random.default_rng([case.seed, *case.sizes]), callable(self.example.given)
        if not is_function:
            cell = Cell(per_input(self.shapes(case)), case.dtype, LIKE_EXAMPLE, 1.0)
            return self._reaching(self.example.draw(cell, rng, True), case)
        # The named sizes come first, and then the axes of the function's `shape`.
        sizes = dict(zip(self.example.sizes, case.sizes, strict=False))
        cell = Cell(case.sizes[len(sizes) :], case.dtype, LIKE_EXAMPLE, 1.0)
        with seeded(case.seed):
            return self.example.draw(cell, rng, **sizes)

    def _reaching(self, inputs: Inputs, case: Case) -> Inputs:
        """With indices that reach the end of an axis that has grown."""
        for axis, length in zip(self.axes, case.sizes, strict=True):
            for i in axis.indices if length > axis.length else ():
                arrays = [x.copy() for x in inputs.arrays]
                arrays[i].flat[-1] = min(length - axis.margin, np.iinfo(arrays[i].dtype).max)
                inputs = inputs.replaced(arrays)
        return inputs

    def inputs(self, case: Case) -> Inputs:
        """Raises UlpscopeError if a mask, an index or the function of sizes cannot follow the case."""
        return _laid_out(_revalued(self.ordinary(case), case), case)


def with_dy_varied(inputs: Inputs, case: Case, count: int) -> Inputs:
    """`inputs` are the case's `count` own and then the dys. The first dy may be one of its targets."""
    return _laid_out(_revalued(inputs, case.but(targets=(count,))), case) if count in case.targets else inputs


def _revalued(inputs: Inputs, case: Case) -> Inputs:
    if not case.values:
        return inputs
    arrays, rng = list(inputs.arrays), np.random.default_rng(case.seed)
    for i in (i for i in case.targets if i < len(arrays)):
        with ieee():
            arrays[i] = np.asarray(round_to(VALUES[case.values](widen(arrays[i]), rng), arrays[i].dtype))
    return inputs.replaced(arrays)


def _laid_out(inputs: Inputs, case: Case) -> Inputs:
    """With the case's layout on those of its targets that have enough axes."""
    arrays = [x.copy() for x in inputs.arrays]
    least = LEAST_AXES.get(case.layout, 1)
    targets = [i for i, x in enumerate(arrays) if i in case.targets and x.ndim >= least]
    if not (case.layout and targets):
        return inputs
    for i in targets:
        arrays[i] = LAYOUTS[case.layout](arrays[i])
    return dataclasses.replace(inputs, layouts=layouts_of(arrays, arrays)).replaced(arrays)


def twist_of(space: Space, case: Case) -> str:
    names = " and ".join(map(space.name_of, case.targets))
    return f"{names} {case.values or case.layout}" if case.targets else ""


def shape_of(space: Space, case: Case) -> str:
    try:
        return shape_text(per_input(space.shapes(case)))
    except UlpscopeError:  # the function of sizes refuses these
        return ""


def case_text(space: Space, case: Case) -> str:
    parts = [shape_of(space, case), case.dtype, twist_of(space, case), "backward" if case.grad else ""]
    return " ".join(filter(None, parts))
