"""An operator's input shapes, from the letters of its `axes`."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from ulpscope._arrays.formats import Array

from .operator import Operator, Shape


def patterns(op: Operator) -> list[str]:
    return op.axes.split(",")


def letters(op: Operator) -> list[str]:
    return list(dict.fromkeys(filter(str.isalpha, op.axes)))


def laid_out(op: Operator, lengths: Mapping[str, int], batches: Sequence[Shape]) -> tuple[Shape, ...]:
    """The forward inputs' shapes, given each letter's length and what "..." stands for in each input."""
    shapes = []
    for pattern, batch in zip(patterns(op), batches, strict=True):
        named = (int(axis) if axis.isdigit() else lengths[axis] for axis in pattern.lstrip("."))
        shapes.append((*(batch if pattern.startswith("...") else ()), *named))
    return tuple(shapes)


def trimmed(arrays: Sequence[Array]) -> Iterator[tuple[Array, ...]]:
    """Smaller cases, some outside the domain: one slice kept or dropped, along up to three axes at once."""
    axes = [(i, axis) for i, x in enumerate(arrays) for axis in range(x.ndim)]
    for how_many in (1, 2, 3):
        for chosen in itertools.combinations(axes, how_many):
            if len(lengths := {arrays[i].shape[axis] for i, axis in chosen}) > 1 or lengths == {1}:
                continue
            every = range(lengths.pop())
            for kept in dict.fromkeys(
                [*((n,) for n in every), *(tuple(m for m in every if m != n) for n in every)]
            ):
                cut = list(arrays)
                for i, axis in chosen:
                    cut[i] = cut[i].take(kept, axis)
                yield tuple(cut)
    for i, x in enumerate(arrays):
        if x.shape[:1] == (1,):
            yield (*arrays[:i], x.reshape(x.shape[1:]), *arrays[i + 1 :])


def emptied(shape: Shape) -> Iterator[Shape]:
    """The shape with every choice of its axes made empty."""
    for how_many in range(1, len(shape) + 1):
        for empty in itertools.combinations(range(len(shape)), how_many):
            yield tuple(0 if axis in empty else n for axis, n in enumerate(shape))


def with_zeros(op: Operator) -> list[tuple[Shape, ...]]:
    """Every choice of axes to make empty, without and with a batch. The others have length 3, a batch 2."""
    names = letters(op)
    batches: list[Shape] = (
        [()] if "..." not in op.axes else [(), (2,)] if names else [(3,), (2, 3), (2, 3, 3)]
    )
    found = []
    for batch in batches:
        for sizes in emptied((*batch, *[3] * len(names))):
            lengths = dict(zip(names, sizes[len(batch) :], strict=True))
            found.append(laid_out(op, lengths, [sizes[: len(batch)]] * len(patterns(op))))
    return found
