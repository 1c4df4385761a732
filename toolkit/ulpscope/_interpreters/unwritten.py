"""Finds results that a kernel never writes. Recycled memory may well hold the right answer by luck."""

import dataclasses
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array, is_integer
from ulpscope._sides.side import Inputs, Local, Side

from .opacity import runs_kernels_directly


def unwritten(side: Side, inputs: Inputs, value: Array) -> Array | None:
    """The elements of `value` that keep what was in a fresh torch tensor, if there are any."""
    if not isinstance(side, Local) or side.framework != "torch" or is_integer(value.dtype):
        return None
    if (function := side.function) is None or not runs_kernels_directly(side, inputs):
        return None

    from .torch.blanks import Marking, still_marked

    def marked(*arguments: Any, **keywords: Any) -> Any:
        with Marking():
            return function(*arguments, **keywords)

    again = dataclasses.replace(side, function=marked).run(inputs).value
    if again is None or again.size != value.size:
        return None
    where = np.asarray(still_marked(again, value))
    return where if where.any() else None
