"""Records a NumPy function on a tape. One that takes its values out, as `np.asarray` does, raises."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ulpscope._arrays.formats import FLOATS
from ulpscope._common.errors import NoReference
from ulpscope._interpreters.tape import ARITHMETIC, Tape, TapeSlot, constant_names, user_line

_NAMES = {run.__name__: name for name, run in ARITHMETIC.items()} | {"amax": "max", "amin": "min"}
_MOVES = ("getitem", "reshape", "transpose", "swapaxes", "expand_dims", "squeeze", "concatenate", "copy")


class TapedArray(np.lib.mixins.NDArrayOperatorsMixin):
    """An array that adds a step to the tape for whatever is done with it."""

    def __init__(self, tape: Tape, slot: TapeSlot, value: Any) -> None:
        self.tape, self.slot, self.value = tape, slot, value
        self.shape, self.ndim, self.size, self.dtype = value.shape, value.ndim, value.size, value.dtype

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise NoReference("it takes values out of its arrays")

    __bool__ = __array__

    def __len__(self) -> int:
        return len(self.value)

    def __getitem__(self, index: Any) -> Any:
        return self._call(operator.getitem, self, index)

    def __getattr__(self, name: str) -> Any:
        if name == "T":
            return self._call(np.transpose, self)
        return partial(self._call, getattr(np.ndarray, name), self)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._call(func, *args, **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        operands = [np.asarray(x) if type(x) in (list, tuple) else x for x in args]
        result = self._call(ufunc if method == "__call__" else getattr(ufunc, method), *operands, **kwargs)
        if out and out[0].value.base is not None:
            raise NoReference("it writes into a view")
        if out:
            vars(out[0]).update(vars(result))
        return result

    def _argument(self, x: Any) -> Any:
        if type(x) in (list, tuple) and any(type(each) is TapedArray for each in x):
            return self.tape.add("list", lambda *items: type(x)(items), *map(self._argument, x), moves=True)
        if isinstance(x, np.ndarray):
            return self.tape.constant(x)
        return x.slot if type(x) is TapedArray else x.item() if isinstance(x, np.generic) else x

    def _call(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        value = np.asarray(func(*_values(args), **kwargs))
        tape, name, form = self.tape, _NAMES.get(func.__name__, func.__name__), FLOATS.get(value.dtype.name)
        place, variables = user_line()
        tape.context = {"place": place, "names": constant_names(variables), "form": form or FLOATS["float64"]}
        tape.elements += value.size
        slots = list(map(self._argument, args))
        if form:
            kwargs.pop("dtype", None)
            if isinstance(func, np.ufunc):
                slots = [float(x) if type(x) is int else x for x in slots]
        if form and name == "astype":
            slot = tape.cast(slots[0], form)
        elif form and name in ("sum", "mean", "var", "std", "max", "min"):
            axes, keepdims = args[1] if args[1:] else kwargs.get("axis"), kwargs.get("keepdims", False)
            slot = tape.reduce(name, slots[0], args[0].shape, axes, keepdims, kwargs.get("ddof", 0))
        elif form and name == "dot" and all(0 < np.ndim(x) <= 2 for x in _values(args)):
            slot = tape.arithmetic("matmul", *slots)
        else:
            run = partial(func, **kwargs)
            slot = tape.add(name, lambda *x: np.asarray(run(*x)), *slots, moves=name in _MOVES)
        return TapedArray(tape, slot, value)


def _values(x: Any) -> Any:
    return type(x)(map(_values, x)) if type(x) in (list, tuple) else x.value if type(x) is TapedArray else x


def call_recorded(function: Callable[[Sequence[Any]], Any], arguments: Sequence[Any], tape: Tape) -> TapeSlot:
    """Add the steps of `function(arguments)` to the tape, and return the slot of its result."""
    arrays = [
        TapedArray(tape, TapeSlot(i), x) if type(x) is np.ndarray else x for i, x in enumerate(arguments)
    ]
    return TapeSlot(function(arrays).slot)
