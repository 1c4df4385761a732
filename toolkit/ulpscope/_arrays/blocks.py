"""Walks arrays in pieces, and maps large files, so that memory does not grow with their size."""

import math
import mmap
import weakref
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from .formats import Array
from .on_device import OnDevice, beside

# Smaller files are read, and so are any past this number: each map holds its file open.
LEAST_MAPPED, _MOST_MAPS = 2**22, 120
# A mapped array is copied this many bytes at a time, and pages may be read in runs of a huge page.
_SLAB_BYTES, _HUGE_PAGE = 2**24, 2**21
# The temporaries of a block of this many elements stay in the cache.
CACHED = 2**15
# On a GPU, a block of this many is worth the launch of its kernels.
_LAUNCHED = 2**22
# Past this many elements, an array is worth keeping compact, and worth skipping a check for.
LARGE = 2**20
_MAPS: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


def blocks(shape: tuple[int, ...], most: int) -> Iterator[tuple[int, Any]]:
    """Each block's first flat index, and the index that selects it. Blocks are runs in C order."""
    if math.prod(shape) <= most:
        yield 0, ...
        return
    axis = next(n for n in range(len(shape)) if math.prod(shape[n + 1 :]) <= most)
    inner = math.prod(shape[axis + 1 :])
    for outer in range(math.prod(shape[:axis])):
        place = np.unravel_index(outer, shape[:axis])
        for first in range(0, shape[axis], most // inner):
            yield (outer * shape[axis] + first) * inner, (*place, slice(first, first + most // inner))


def block_size(*arrays: Array) -> int:
    return _LAUNCHED if any(isinstance(x, OnDevice) for x in arrays) else CACHED


def pieces(*arrays: Array) -> Iterator[list[Array]]:
    """Matching views of arrays of one shape, each small enough for the cache."""
    for _, index in blocks(arrays[0].shape, block_size(*arrays)):
        yield [x[index] for x in arrays]


def blockwise(function: Callable[..., Any], *arrays: Array) -> Any:
    """An elementwise `function` of arrays of one shape, without large temporaries. It may give a tuple.

    If one of them is on a device, it runs there.
    """
    if held := [x for x in arrays if isinstance(x, OnDevice)]:
        arrays = tuple(beside(held[0], x) for x in arrays)
    if arrays[0].size <= (most := block_size(*arrays)):
        return function(*arrays)
    wholes: list[Array] = []
    for _, index in blocks(shape := arrays[0].shape, most):
        result = function(*(x[index] for x in arrays))
        parts = result if isinstance(result, tuple) else (result,)
        wholes = wholes or [np.empty_like(part, order="C", shape=shape) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[index] = part
    return tuple(wholes) if isinstance(result, tuple) else wholes[0]


def same_bits(a: Array, b: Array) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return a is b or all(x.tobytes() == y.tobytes() for x, y in pieces(a, b))


def aligned(*arrays: Array) -> list[Array]:
    """Views of arrays of one shape, flat if that copies none of them."""
    return [x.reshape(-1) for x in arrays] if all(x.flags.c_contiguous for x in arrays) else list(arrays)


def mapped(stream: IO[bytes]) -> Array | None:
    """A large file's bytes, read-only and still on disk. None if it has to be read."""
    try:
        if len(_MAPS) >= _MOST_MAPS:
            return None
        pages = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):
        return None
    if len(pages) < LEAST_MAPPED:
        return None
    _MAPS.add(pages)
    return np.frombuffer(pages, np.uint8)


def map_of(x: Array) -> mmap.mmap | None:
    """The read-only file map that holds `x`, if one does."""
    owner: Any = x
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, mmap.mmap) and memoryview(owner).readonly else None


def fetched(x: Array) -> Array:
    """`x` as a flat array. A mapped file that is not in C order is copied a few pages at a time."""
    if x.flags.c_contiguous or map_of(x) is None:
        return x.ravel()
    axis = int(np.argmax(np.where(np.array(x.shape) > 1, np.abs(x.strides), 0)))
    if (stride := abs(x.strides[axis])) * x.shape[axis] <= _SLAB_BYTES:
        return x.ravel()
    copy, step = np.empty(x.shape, x.dtype), max(_SLAB_BYTES // stride, 1)
    for first in range(0, x.shape[axis], step):
        slab = (*[slice(None)] * axis, slice(first, first + step))
        copy[slab] = x[slab]
        release(x[slab])
    return copy.ravel()


def release(x: Array) -> None:
    """Free the pages under `x` if it maps a read-only file, so that they do not count as memory in use."""
    if (pages := map_of(x)) is None or not hasattr(mmap, "MADV_DONTNEED") or not x.size:
        return
    reaches = [(n - 1) * stride for n, stride in zip(x.shape, x.strides, strict=True)]
    first = x.ctypes.data - np.frombuffer(pages, np.uint8).ctypes.data
    # Reading one page can bring in those around it, which an earlier block had freed.
    low = max(first + sum(min(reach, 0) for reach in reaches), 0) // _HUGE_PAGE * _HUGE_PAGE
    pages.madvise(mmap.MADV_DONTNEED, low, first + sum(max(reach, 0) for reach in reaches) + x.itemsize - low)
