"""Hypothesis strategies for parameters, shapes, dtypes and values: an operator's, or like an example."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import DTYPES, Array, format_of, integer_range, is_integer, join_parts, round_to
from ulpscope._common.errors import UlpscopeError

from .distributions import Cell
from .families import FINITE, LENGTHS, deep
from .lookup import find
from .operator import Operator, Shape
from .shapes import laid_out, letters, patterns

# An operator's axes are short, except that one in every few cases is stretched, up to this many elements.
_SHORT, _STRETCHED_ELEMENTS = 5, 600
_VALUES = 16
_LENGTHS = sorted({*range(1, 10), *LENGTHS})
# Keeps a case quick to judge. An example with a longer axis gets two rows of that.
_MOST_ELEMENTS = 2**12
# Small inputs show an eps, and large ones an exponential that overflows.
_SCALES = (1.0, 1.0, 1.0, 2.0**-10, 2.0**7, 2.0**-20)
# Another family would change what every seed draws, and scales and edge values reach far below 0 already.
_FAMILIES = [each.__name__ for each in FINITE if each is not deep]


class Drawn(NamedTuple):
    """`arrays` is None if the shapes and parameters are outside the operator's domain."""

    op: Operator
    arrays: tuple[Array, ...] | None

    @property
    def layout(self) -> Any:
        return self.op.params, [(x.shape, x.dtype) for x in self.arrays or ()]


class Recipe(NamedTuple):
    """How to draw a case like an example. `edges`, if given, replaces the input that the cell describes."""

    cell: Cell
    seed: int
    edges: Array | None

    @property
    def layout(self) -> Any:
        return self.cell, self.seed


def _anchors(dtype: np.dtype) -> list[Any]:
    """Where formats run out of digits or of range. Those listed twice are drawn twice as often."""
    if dtype.kind == "b":
        return [1]
    if is_integer(dtype):
        top = integer_range(dtype)[1]
        return [n for n in (2**24, 2**53, 2**24, 2**53, 2**31, 2**11) if n < top] + [top]
    form = format_of(dtype)
    sizes = [1.0, 2.0**24, 2.0**53, 2.0**form.precision, form.largest, 2.0**form.emin, 2.0**form.least]
    return [size for size in sizes if size <= form.largest] + [math.inf]


def _stepped(value: Any, steps: int, dtype: np.dtype) -> Any:
    """`value` in `dtype`, moved by that many representable numbers."""
    if dtype.kind == "b":
        return bool((value + steps) % 2)
    if is_integer(dtype):
        least, most = integer_range(dtype)
        return int(min(max(round(value) + steps, least), most))
    if math.isinf(value):
        return math.nan if abs(steps) > 1 else value
    form = format_of(dtype)
    near = form.round(np.array(float(value)))
    for _ in range(abs(steps)):
        near = np.nextafter(near, np.array(math.copysign(form.largest, steps), form.dtype))
    return float(near)


@functools.lru_cache(256)
def _number(dtype: np.dtype, anchor: Any, aims: tuple[float, ...]) -> Any:
    """Mostly an aim or a number beside the anchor, where there is one. Simple numbers come first."""
    reach, rng = 2 if aims else 8, np.random.default_rng(0)
    wholes = sorted(range(-reach, reach + 1), key=lambda n: (abs(n), n < 0))
    ordinary = [(value, 0) for value in (*wholes, *rng.uniform(-reach, reach, 100 - len(wholes)).round(3))]
    aimed = [(aim, step) for step in (0, 0, 0, 1, -1) for aim in aims]
    edges = [(anchor * sign, step) for sign in (1, 1, -1) for step in (0, 1, -1, 2, -2) if anchor is not None]
    pool = []
    for part, share in ((aimed, 300), (ordinary, 100), (edges, 100 if aims else 400)):
        pool += [_stepped(value, step, dtype) for value, step in part] * max(share // (len(part) or 1), 1)
    return st.sampled_from(pool)


@st.composite
def _array(draw: Any, shape: Shape, dtype: np.dtype, anchor: Any, aims: Sequence[float]) -> Array:
    if dtype.kind == "c":
        part = _array(shape, format_of(dtype).dtype, anchor, aims)
        return join_parts(draw(part), draw(part), dtype)
    if not aims and anchor is None and dtype.kind != "b" and draw(st.booleans()):
        # Distinct values show which element went where.
        values: Any = np.arange(math.prod(shape)) % 100 + 1
    else:
        most = min(math.prod(shape), _VALUES)
        values = draw(st.lists(_number(dtype, anchor, tuple(aims)), min_size=min(most, 2), max_size=most))
    if is_integer(dtype):
        return np.resize(np.array(values, dtype), shape)
    return np.asarray(round_to(np.resize(np.array(values, float), shape), dtype))


def _stretched(
    op: Operator, lengths: dict[str, int], batches: Sequence[Shape], axis: str | int
) -> Iterator[tuple[Shape, ...]]:
    """With each longer length on one axis: a named one, or a batch axis counted from the end."""
    for n in (each for each in LENGTHS if each > _SHORT):
        if isinstance(axis, str):
            shapes = laid_out(op, lengths | {axis: n}, batches)
        else:
            # An input that is broadcast along the axis stays so.
            longest = max((own[axis] for own in batches if len(own) >= -axis), default=0)
            places = [enumerate(own, -len(own)) for own in batches]
            longer = [tuple(n if (i, m) == (axis, longest) else m for i, m in own) for own in places]
            shapes = laid_out(op, lengths, longer)
        if max(map(math.prod, shapes)) <= _STRETCHED_ELEMENTS:
            yield shapes


@st.composite
def _shapes(draw: Any, op: Operator) -> tuple[Shape, ...]:
    lengths = {
        name: draw(st.integers(1, 2 if name in "nc" and "..." not in op.axes else _SHORT))
        for name in letters(op)
    }
    rank = draw(st.sampled_from((0, 1, 0, 1, 2) if lengths else (1, 2, 0, 2, 3, 2)))
    batch = [draw(st.sampled_from((2, 1, 3) if lengths else (2, 3, 1, 4, _SHORT))) for _ in range(rank)]
    batches = [tuple(batch)] * len(patterns(op))
    if len(batches) > 1 and "..." in op.axes and draw(st.integers(0, 3)):
        # Inputs mostly take turns at having length 1, as a row against a column does.
        first = draw(st.integers(0, 1))
        thin = [draw(st.sampled_from(((first + axis) % 2,) * 3 + (None, first))) for axis in range(rank)]
        batches = [
            tuple(1 if who == i else n for n, who in zip(batch, thin, strict=True))
            for i in range(len(batches))
        ]
        batches = [own[draw(st.sampled_from((0, 0, 0, 1, rank))) :] for own in batches]
    shapes = laid_out(op, lengths, batches)
    if (axes := [*lengths, *range(-rank, 0)]) and draw(st.integers(0, 3)) == 3:
        longer = _stretched(op, lengths, batches, draw(st.sampled_from(axes)))
        return draw(st.sampled_from([shapes, *longer]))
    return shapes


@st.composite
def cases(draw: Any, op: Operator, dtypes: Sequence[np.dtype], pinned: Sequence[str]) -> Drawn:
    free = {name: draw(st.sampled_from(values)) for name, values in op.choices.items() if name not in pinned}
    op, dtype = find(op, free), draw(st.sampled_from(dtypes))
    forward = draw(_shapes(op))
    try:
        shapes = op.with_dy(forward)
        op.check(shapes, [dtype])
    except UlpscopeError:
        return Drawn(op, None)
    anchor = draw(st.sampled_from(_anchors(dtype))) if draw(st.integers(0, 2)) else None
    aims = op.aims(*forward, **op.params) if op.aims else {}
    with ieee():
        named = zip(op.inputs, shapes, strict=True)
        return Drawn(
            op, tuple(draw(_array(shape, dtype, anchor, aims.get(name, ()))) for name, shape in named)
        )


@st.composite
def recipes(draw: Any, cells: Sequence[Cell], reshape: bool, revalue: bool) -> Recipe:
    """`cells` hold the example's shape in each dtype. The flags say whether shapes and values may change."""
    cell, shape = draw(st.sampled_from(cells)), list[int]()
    if reshape:
        room = max(_MOST_ELEMENTS, 2 * max(cell.shape, default=0))
        for own in reversed(cell.shape):
            # A module's weights fix some lengths, so the example's own is drawn often.
            shape.insert(0, draw(st.sampled_from([n for n in (*_LENGTHS, *[own] * 9) if 0 < n <= room])))
            room //= shape[0]
        cell = dataclasses.replace(cell, shape=tuple(shape))
    dtype, edges = DTYPES[cell.dtype], None
    if revalue and draw(st.integers(0, 2)):
        family = draw(st.sampled_from([cell.distribution] * len(_FAMILIES) + _FAMILIES))
        scale = draw(st.sampled_from(_SCALES)) if family == cell.distribution else 1.0
        cell = dataclasses.replace(cell, distribution=family, scale=scale)
    elif revalue:
        with ieee():
            edges = draw(_array(cell.shape, dtype, draw(st.sampled_from([None, *_anchors(dtype)])), ()))
    return Recipe(cell, draw(st.integers(0, 2**20)), edges)
