"""Hypothesis strategies for an operator's parameters, shapes, dtypes and values."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, format_of, is_integer, join_parts, round_to
from ulpscope._common.errors import UlpscopeError

from .lookup import find
from .operator import Operator, Shape
from .shapes import laid_out, letters, patterns

_LONGEST = 5
_VALUES = 16


class Drawn(NamedTuple):
    """`arrays` is None if the shapes and parameters are outside the operator's domain."""

    op: Operator
    arrays: tuple[Array, ...] | None


def _anchors(dtype: np.dtype) -> list[Any]:
    """Where formats run out of digits or of range. Those listed twice are drawn twice as often."""
    if dtype.kind == "b":
        return [1]
    if is_integer(dtype):
        top = int(np.iinfo(dtype).max)
        return [n for n in (2**24, 2**53, 2**24, 2**53, 2**31, 2**11) if n < top] + [top]
    form = format_of(dtype)
    sizes = [1.0, 2.0**24, 2.0**53, 2.0**form.precision, form.largest, 2.0**form.emin, 2.0**form.least]
    return [size for size in sizes if size <= form.largest] + [math.inf]


def _stepped(value: Any, steps: int, dtype: np.dtype) -> Any:
    """`value` in `dtype`, moved by that many representable numbers."""
    if dtype.kind == "b":
        return bool((value + steps) % 2)
    if is_integer(dtype):
        return min(max(round(value) + steps, int(np.iinfo(dtype).min)), int(np.iinfo(dtype).max))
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


@st.composite
def _shapes(draw: Any, op: Operator) -> tuple[Shape, ...]:
    lengths = {
        name: draw(st.integers(1, 2 if name in "nc" and "..." not in op.axes else _LONGEST))
        for name in letters(op)
    }
    rank = draw(st.sampled_from((0, 1, 0, 1, 2) if lengths else (1, 2, 0, 2, 3, 2)))
    batch = [draw(st.sampled_from((2, 1, 3) if lengths else (2, 3, 1, 4, _LONGEST))) for _ in range(rank)]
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
    return laid_out(op, lengths, batches)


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
