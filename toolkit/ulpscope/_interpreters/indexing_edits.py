"""The edits that need no steps of the reference: inputs that are read wrongly, and results not written."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ulpscope._arrays.convert import to_array
from ulpscope._arrays.formats import FLOATS, Array
from ulpscope._arrays.quantisation.mistakes import twin_of
from ulpscope._sides.side import Inputs

from .edits import Change, misreadings


def _misread_codes(x: Array, label: str) -> Iterator[tuple[str, Callable[[Array], Array]]]:
    """The ways to decode an input of 8 bits or fewer wrongly."""
    name, swapped = x.dtype.name, f"the nibbles of {label} are swapped"
    if name in ("uint8", "int8"):
        yield swapped, lambda x: (x.view(np.uint8) << 4 | x.view(np.uint8) >> 4).view(x.dtype)
        if name == "uint8":
            yield f"{label} is read as signed", lambda x: x.view(np.int8)
    elif name in ("int4", "uint4", "float4_e2m1fn") and x.ndim and x.shape[-1] % 2 == 0:
        yield swapped, lambda x: x[..., np.arange(x.shape[-1]) ^ 1]
    elif name in FLOATS and (other := twin_of(FLOATS[name])):
        yield f"the {name} bits of {label} are read as {other.name}", lambda x: x.view(other.dtype)


def wrong_reads(inputs: Inputs, names: Sequence[str]) -> Iterator[Change]:
    def change(condition: str, reads: dict[int, Callable[[Inputs], Array]]) -> Change:
        def read(own: Inputs) -> list[Array]:
            return [reads[i](own) if i in reads else x for i, x in enumerate(own.arrays)]

        return Change(condition, read=read)

    def misread(i: int, how: Callable[[Array], Array], own: Inputs) -> Array:
        return how(own.arrays[i])

    def as_dense(i: int, own: Any) -> Array:
        memory, x = own.layouts[i].memory[own.layouts[i].offset :], own.arrays[i]
        return to_array(memory[: x.size], own.bits).reshape(x.shape)

    def from_start(i: int, own: Any) -> Array:
        layout = own.layouts[i]
        return to_array(replace(layout, offset=layout.offset - layout.ends()[0]).view(), own.bits)

    for i, layout in enumerate(inputs.layouts):
        if layout:
            what = "rows" if len(layout.shape) > 1 else "elements"
            yield change(f"{names[i]}'s {what} were dense", {i: partial(as_dense, i)})
            yield change(f"{names[i]}'s storage offset is ignored", {i: partial(from_start, i)})
    for i, x in enumerate(inputs.arrays):
        for text, how in itertools.chain(misreadings(x, names[i]), _misread_codes(x, names[i])):
            yield change(text, {i: partial(misread, i, how)})
    for (i, a), (j, b) in itertools.combinations(enumerate(inputs.arrays), 2):
        if (a.shape, a.dtype) == (b.shape, b.dtype):
            swapped: Any = {i: partial(misread, j, np.asarray), j: partial(misread, i, np.asarray)}
            yield change(f"{names[i]} and {names[j]} are swapped", swapped)


def unwritten_ends(value: Array) -> Iterator[Change]:
    """A result that ends in one repeated value may not have been written there."""
    fill = float(value.flat[-1])
    is_filled = np.isnan(value) if math.isnan(fill) else value == value.flat[-1]
    for axis, n in (*enumerate(value.shape), (None, value.size)):
        slabs: Any = (
            is_filled.ravel() if axis is None else np.moveaxis(is_filled, axis, 0).reshape(n, -1).all(1)
        )
        if (count := int(slabs[::-1].argmin())) and (count > 1 or n < value.size or fill == 0):
            shape = [n if each == axis else 1 for each in range(value.ndim)]
            tail = (np.arange(n) >= n - count).reshape(value.shape if axis is None else shape)
            what = "elements" if axis is None or value.ndim == 1 else f"indices along axis {axis}"
            text = f"the result's last {count} of {n} {what} are not written, and hold {fill:g}"
            yield Change(text, unwritten=(np.broadcast_to(tail, value.shape), fill))
