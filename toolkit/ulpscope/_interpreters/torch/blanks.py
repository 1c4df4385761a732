"""Marks torch's uninitialized tensors, so that an element that is never written shows in the result."""

from typing import Any

from torch.overrides import TorchFunctionMode

from ulpscope._arrays.formats import Array

# Every format of 16 bits or more holds it, and hardly any computation gives it.
_MARK = -23552.0
BLANK_FUNCTIONS = ("empty", "empty_like", "new_empty", "empty_strided")


class Marking(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_blank = getattr(func, "__name__", "") in BLANK_FUNCTIONS and result.is_floating_point()
        if is_blank and result.element_size() > 1:
            result.detach().fill_(_MARK)
        return result


def still_marked(marked: Array, plain: Array) -> Array:
    """For the results of a run with `Marking`, and of one without."""
    return (marked.reshape(plain.shape) == _MARK) & (plain != _MARK)
