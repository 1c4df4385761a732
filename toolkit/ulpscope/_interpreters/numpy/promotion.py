"""A NumPy function in float64. A cast that makes a new array, such as `np.float32(x)`, is not seen."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ulpscope._interpreters.traits import Trait, traits_of
from ulpscope._interpreters.watch import MOST_KEYS, Watch, compared, is_narrow


def _wide(dtype: Any) -> Any:
    if dtype is None or not is_narrow(dtype := np.dtype(dtype)):
        return dtype
    return np.dtype(complex if dtype.kind == "c" else float)


def _plain(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, WideArray) else value


def _noted(name: str) -> Callable[..., Any]:
    """A method that NumPy runs without either of its protocols."""

    def method(self: "WideArray", *args: Any, **kwargs: Any) -> Any:
        self.watch.names.add(name)
        return getattr(np.asarray(self), name)(*args, **kwargs)

    return method


class WideArray(np.ndarray):
    """An array that answers every request for a narrow float with float64. Each run has its own subclass."""

    watch: Watch
    argsort, argmax, argmin = map(_noted, ("argsort", "argmax", "argmin"))

    def _wrapped(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._wrapped, value))
        is_array = type(value) is np.ndarray or isinstance(value, np.floating)
        return np.asarray(value).view(type(self)) if is_array else value

    def astype(self, dtype: Any, *rest: Any, **options: Any) -> Any:
        source = super().astype(dtype) if self.watch.keeps(np.dtype(dtype)) else self
        return np.ndarray.astype(source, _wide(dtype), *rest, **options)

    def view(self, *arguments: Any, **options: Any) -> Any:
        if options or len(arguments) != 1 or arguments[0] in (np.ndarray, type(self)):
            return super().view(*arguments, **options)
        return self._wrapped(self.watch.reinterpreted(np.asarray(self), np.dtype(arguments[0]), "float16"))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if "dtype" in options:
            options["dtype"] = _wide(options["dtype"])
        if "out" in options:
            options["out"] = tuple(map(_plain, options["out"]))
        operands = (compared(ufunc.__name__, _plain(x), self.watch.dtype) for x in inputs)
        result = getattr(ufunc, method)(*operands, **options)
        self.watch.steps += 1
        if method == "__call__":
            self.watch.names.add(ufunc.__name__)
        self.watch.measure(np.asarray(result))
        return self._wrapped(result)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if "dtype" in kwargs:
            kwargs = kwargs | {"dtype": _wide(kwargs["dtype"])}
        self.watch.names.add(func.__name__)
        if Trait.KEYED in traits_of("numpy", func.__name__) and args and len(self.watch.keys) < MOST_KEYS:
            self.watch.keys.append(np.array(args[0]))
        return self._wrapped(super().__array_function__(func, types, args, kwargs))


def call_wide(
    function: Callable[..., Any], inputs: Sequence[Any], keywords: Mapping[str, Any], watch: Watch
) -> Any:
    watched = type("WideArray", (WideArray,), {"watch": watch})
    with warnings.catch_warnings(action="ignore"):
        return function(*(x.view(watched) if isinstance(x, np.ndarray) else x for x in inputs), **keywords)
