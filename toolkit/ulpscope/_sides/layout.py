"""Where an input lies in memory. A kernel that ignores a stride is only wrong if it is given that stride."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ulpscope._arrays.blocks import same_bits
from ulpscope._arrays.convert import to_array
from ulpscope._arrays.formats import Array, bits_of
from ulpscope._arrays.frameworks.base import adapter_of, strided

# Of a larger storage, such as a whole data set, at least this many elements are kept on each side of a view.
_LEAST_MARGIN = 2**16
# A storage is cut only at a multiple of this many elements, so that views keep their alignment.
_PAGE = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """A view of the flat array or tensor `memory`, counted in elements. Aliases share one `memory`."""

    memory: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def view(self) -> Any:
        return strided(self.memory, self.shape, self.strides, self.offset)

    def ends(self) -> tuple[int, int]:
        """The positions of its first and its last element in memory."""
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return self.offset + sum(min(r, 0) for r in reaches), self.offset + sum(max(r, 0) for r in reaches)


# One for each input. None stands for an input that is contiguous and has its memory to itself.
Layouts = Sequence[Layout | None]


def _numpy_storage(x: Array) -> tuple[Any, Array, tuple[int, ...], int] | None:
    """As `Framework.storage_of`."""
    owner, base = x, x.base
    while base is not None:
        if isinstance(base, np.ndarray) and base.itemsize == x.itemsize:
            owner = base
        base = getattr(base, "base", None)
    backwards = tuple(axis for axis, stride in enumerate(owner.strides) if stride < 0)
    first = np.flip(np.atleast_1d(owner), backwards)
    start, size = first.ctypes.data, x.itemsize
    if not x.dtype.isnative or any(n % size for n in (*x.strides, x.ctypes.data - start)):
        return None
    length = sum((n - 1) * stride for n, stride in zip(first.shape, first.strides, strict=True)) // size + 1
    memory = as_strided(np.asarray(first).view(f"V{size}"), (length,), (size,)).view(x.dtype)
    return start, memory, tuple(stride // size for stride in x.strides), (x.ctypes.data - start) // size


def layouts_of(given: Sequence[Any], arrays: Sequence[Array]) -> Layouts:
    """Of inputs as the user holds them. `arrays` are their values."""
    owners = {id(x) for x in given if type(x) is np.ndarray and x.base is None and x.flags.c_contiguous}
    if len(owners) == len(given):
        return ()
    layouts: list[Layout | None] = [None] * len(given)
    groups: dict[Any, dict[int, Layout]] = {}
    for i, (value, x) in enumerate(zip(given, arrays, strict=True)):
        adapter = adapter_of(value)
        if not x.size or bits_of(x.dtype) < 8 or not (adapter or type(value) is np.ndarray):
            continue
        if found := adapter.storage_of(value) if adapter else _numpy_storage(value):
            address, memory, strides, offset = found
            group = groups.setdefault((address, memory.dtype, len(memory)), {})
            group[i] = Layout(memory, x.shape, strides, offset)
    for group in groups.values():
        (i, first), *aliases = group.items()
        if not aliases and arrays[i].size == len(first.memory) and _is_contiguous(first):
            continue
        margin = max(_LEAST_MARGIN, *(arrays[i].size for i in group))
        ends = [end for layout in group.values() for end in layout.ends()]
        start = max(min(ends) - margin, 0) // _PAGE * _PAGE
        memory = first.memory[start : max(ends) + 1 + margin]
        for i, layout in group.items():
            layouts[i] = dataclasses.replace(layout, memory=memory, offset=layout.offset - start)
    return layouts


def _is_contiguous(layout: Layout) -> bool:
    step = 1
    for n, stride in zip(reversed(layout.shape), reversed(layout.strides), strict=True):
        if n > 1 and stride != step:
            return False
        step *= n
    return True


def in_memory(layouts: Layouts, change: Callable[[Any], Any]) -> Layouts:
    """The same layouts in `change` of each memory."""
    memories = {id(each.memory): each.memory for each in layouts if each}
    changed = {key: change(memory) for key, memory in memories.items()}
    return [each and dataclasses.replace(each, memory=changed[id(each.memory)]) for each in layouts]


def views_of(layouts: Layouts) -> list[Any]:
    """None where there is no layout. An input that was given twice is one object, as attention checks."""
    made: dict[Any, Any] = {}
    keys = [each and (id(each.memory), each.shape, each.strides, each.offset) for each in layouts]
    return [each and made.setdefault(key, each.view()) for key, each in zip(keys, layouts, strict=True)]


def refilled(layouts: Layouts, old: Sequence[Array], new: Sequence[Array], force: bool) -> Layouts:
    """The layouts in fresh NumPy memory that holds `new` in place of `old`, with the rest cast alike.

    Elements that shared a place, by aliasing or broadcasting, may now differ. With `force`, the last one
    counts. Otherwise an alias gets memory of its own, and a broadcast input loses its layout.
    """
    found: list[Layout | None] = [None] * len(layouts)
    kept, groups = {i: each for i, each in enumerate(layouts) if each}, dict[Any, list[int]]()
    for i, layout in kept.items():
        if new[i].shape == layout.shape and (new[i].dtype.kind == "c" or old[i].dtype.kind != "c"):
            groups.setdefault((id(layout.memory), new[i].dtype), []).append(i)
    waiting = list(groups.values())
    while waiting:
        members = waiting.pop()
        first = members[0]
        with np.errstate(all="ignore"):
            memory = to_array(kept[first].memory).view(old[first].dtype).astype(new[first].dtype)
        moved = {i: dataclasses.replace(kept[i], memory=memory) for i in members}
        for i in members:
            moved[i].view()[...] = new[i]
        if force or all(same_bits(moved[i].view(), new[i]) for i in members):
            for i in members:
                found[i] = moved[i]
        elif len(members) > 1:
            waiting += [[i] for i in members]
    return found
