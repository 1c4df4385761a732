"""Which lengths of the inputs can vary, and which have to vary together."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array, is_integer, widen
from ulpscope._common.errors import UlpscopeError, unknown, whole_number
from ulpscope._operators.distributions import is_per_input
from ulpscope._sides.draws import Example, is_constant, main_input

from .case import Axis, Slot, Space

# Of the subsets of the axes that share a length, at most this many are tried.
_MOST_SUBSETS = 130
_MAX_LENGTH = 2**24

# Whether the reference takes any of some lengths on these axes.
Takes = Callable[[Sequence[Slot], Sequence[int]], bool]


def structure_of(x: Array) -> str:
    """What a float input is, if values that are drawn independently would not be that."""
    if is_constant(x) or x.size < 4:
        return ""
    values = widen(x)
    if x.ndim > 1 and min(x.shape[-2:]) > 2 and np.ptp(values.real):
        if not (np.triu(values, 1).any() and np.tril(values, -1).any()):
            return "triangular"
        if x.shape[-1] == x.shape[-2] and np.allclose(values, values.swapaxes(-1, -2).conj(), atol=0):
            return "symmetric"
    totals = [
        abs(values).sum(-1),
        np.linalg.norm(values, axis=-1),
        abs(np.exp(np.minimum(values, 1))).sum(-1),
    ]
    if x.shape[-1] > 2 and x.size > x.shape[-1] and any(np.allclose(each, 1, atol=0.01) for each in totals):
        return "normalised"
    return "sorted" if x.shape[-1] > 7 and (np.diff(values.real) > 0).all() else ""


def _slot_name(space: Space, slot: Slot) -> str:
    return f"axis {slot[1]} of {space.names[slot[0]]}"


def _of_function(example: Example) -> list[Axis]:
    axes = [Axis(name, length) for name, length in example.sizes.items()]
    shape = example.default("shape") if "shape" in example.takes else ()
    if is_per_input(shape):
        raise UlpscopeError("check varies named sizes, as in draw(rng, m=4, k=8), or one shape, not several.")
    return axes + [Axis(f"axis {i} of shape", length) for i, length in enumerate(shape)]


def _subsets(slots: Sequence[Slot]) -> Iterator[tuple[Slot, ...]]:
    """The smallest first."""
    every = (each for n in range(1, len(slots)) for each in itertools.combinations(slots, n))
    return itertools.islice(every, _MOST_SUBSETS)


def _tied(slots: list[Slot], length: int, takes: Takes) -> list[tuple[Slot, ...]]:
    """The smallest groups of axes, all of one length, that the reference lets vary.

    A slice or a gather takes a longer input and not a shorter one, so an axis is free only if it can be both.
    """
    groups: list[tuple[Slot, ...]] = []
    longer, shorter = (length + 1, 2 * length), (length - 1, length // 2)
    for subset in _subsets(slots):
        if set(subset) <= set(slots).difference(*groups) and takes(subset, longer) and takes(subset, shorter):
            groups.append(subset)
    rest = tuple(slot for slot in slots if not any(slot in group for group in groups))
    return [*groups, rest] if rest and takes(rest, longer) else groups


def _of_length_one(arrays: Sequence[Array], slots: list[Slot], main: int) -> Iterator[list[list[Slot]]]:
    """For each such axis of the main input, the ways to vary it. A broadcast is not brought in."""
    for index in (index for position, index in slots if position == main):
        alike = [
            (i, index) for i, x in enumerate(arrays) if (i, index) in slots and x.ndim == arrays[main].ndim
        ]
        data = [slot for slot in alike if slot[0] == main or not is_constant(arrays[slot[0]])]
        yield [data, alike, [slot for slot in slots if slot[1] == index]]


def _with_indices(space: Space, axis: Axis, is_defined: Callable[[Space, int], bool]) -> Axis:
    """Integers index an axis if the reference takes its last position among them, and refuses the next."""

    def takes(position: int, margin: int) -> bool:
        probe = dataclasses.replace(axis, indices=(position,), margin=margin)
        return is_defined(dataclasses.replace(space, axes=(probe,)), 2 * axis.length)

    arrays = enumerate(space.example.inputs.arrays)
    integers = [
        i for i, x in arrays if x.dtype.kind in "iu" and x.ndim and 1 < x.max(initial=0) < axis.length
    ]
    return dataclasses.replace(axis, indices=tuple(i for i in integers if takes(i, 1) and not takes(i, 0)))


def learn_axes(space: Space, is_defined: Callable[[Space, int], bool]) -> Space:
    """`is_defined` says whether the reference has a result when the only axis of a space has that length."""
    if callable(space.example.given):
        return dataclasses.replace(space, axes=tuple(_of_function(space.example)))
    arrays, main = space.example.inputs.arrays, main_input(space.example.inputs)
    by_length: dict[int, list[Slot]] = {}
    for position in sorted(range(len(arrays)), key=lambda i: i != main):
        for index, length in enumerate(arrays[position].shape):
            by_length.setdefault(length, []).append((position, index))

    def takes(group: Sequence[Slot], lengths: Sequence[int]) -> bool:
        probe = dataclasses.replace(space, axes=(Axis("", 0, tuple(group)),))
        is_free = not any(structure_of(arrays[i]) for i, _ in group)
        return is_free and any(is_defined(probe, length) for length in lengths)

    axes = []
    for length, slots in by_length.items():
        if length == 1:
            ways = _of_length_one(arrays, slots, main)
            found = (next((group for group in each if takes(group, [2])), ()) for each in ways)
            groups = [tuple(group) for group in found if group]
        else:
            groups = _tied(slots, length, takes)
        axes += [Axis(_slot_name(space, group[0]), length, group) for group in groups]
    axes.sort(key=lambda axis: (axis.slots[0][0] != main, axis.slots))
    return dataclasses.replace(space, axes=tuple(_with_indices(space, axis, is_defined) for axis in axes))


def fixed_axes(space: Space) -> list[str]:
    """The names of the example's axes that no case changes, one for each length."""
    if callable(space.example.given):
        return []
    varied, found = {slot for axis in space.axes for slot in axis.slots}, dict[int, str]()
    for position, x in enumerate(space.example.inputs.arrays):
        for index, length in enumerate(x.shape):
            if (position, index) not in varied and length > 1:
                found.setdefault(length, _slot_name(space, (position, index)))
    return list(found.values())


def _lengths(given: Any) -> tuple[int, ...]:
    listed = given if isinstance(given, list | tuple | range | np.ndarray) else [given]
    if len(listed) > 10_000 or any(whole_number("A size", n, least=1) > _MAX_LENGTH for n in listed):
        raise UlpscopeError(f"sizes takes up to 10,000 lengths for an axis, each at most {_MAX_LENGTH:,}.")
    return tuple(sorted(set(map(int, listed))))


def chosen_lengths(space: Space, sizes: Any) -> dict[int, tuple[int, ...]]:
    """What `sizes=` asks for, by the position of the axis. An example's axes have names such as "x.1"."""
    if sizes is None:
        return {}
    if not isinstance(sizes, Mapping):
        return dict.fromkeys(range(len(space.axes)), _lengths(sizes))
    known: dict[str, int] = {}
    for i, axis in enumerate(space.axes):
        labels = [f"{space.names[position]}.{index}" for position, index in axis.slots]
        known |= dict.fromkeys(labels or [axis.name.replace(" of shape", "").replace("axis ", "shape.")], i)
    for name in sizes.keys() - known.keys():
        raise unknown("or fixed axis", name, known)
    return {known[name]: _lengths(lengths) for name, lengths in sizes.items()}


def takes_values(x: Array, family: str) -> bool:
    """Whether an input keeps its meaning with these values. One of a single sign may be a variance."""
    if is_constant(x) or is_integer(x.dtype) or structure_of(x) or x.dtype.kind == "c":
        return False
    values = widen(x)
    if values.min() < 0 < values.max():
        return True
    is_probability = values.min() >= 0 and values.max() <= 1
    grows = family in ("large", "offset", "far", "spike", "infinite")
    changes_signs = family in ("positive", "negative", "deep", "sparse")
    return not (changes_signs or (grows and (is_probability or values.max() <= 0)))
