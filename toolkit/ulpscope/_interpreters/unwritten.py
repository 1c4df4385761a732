"""Finds results that a kernel never writes. Recycled memory may well hold the right answer by luck."""

import dataclasses
import sys
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array, is_integer
from ulpscope._sides.side import Inputs, Local, Side

from .opacity import runs_kernels_directly

# Every format of 16 bits or more holds it, and hardly any computation gives it.
_MARK = -23552.0
_BLANK = ("empty", "empty_like", "new_empty", "empty_strided")


def _marking() -> Any:
    """A context in which torch's uninitialized float tensors are filled with the mark."""
    torch = sys.modules["torch"]

    class Marking(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined]
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            is_blank = getattr(func, "__name__", "") in _BLANK and result.is_floating_point()
            if is_blank and result.element_size() > 1:
                result.detach().fill_(_MARK)
            return result

    return Marking()


def unwritten(side: Side, inputs: Inputs, value: Array) -> Array | None:
    """The elements of `value` that keep what was in a fresh torch tensor, if there are any."""
    if not isinstance(side, Local) or side.framework != "torch" or is_integer(value.dtype):
        return None
    if (function := side.function) is None or not runs_kernels_directly(side, inputs):
        return None

    def marked(*arguments: Any, **keywords: Any) -> Any:
        with _marking():
            return function(*arguments, **keywords)

    again = dataclasses.replace(side, function=marked).run(inputs).value
    if again is None or again.size != value.size:
        return None
    where = np.asarray((again.reshape(value.shape) == _MARK) & (value != _MARK))
    return where if where.any() else None
