"""A NumPy function in float64. Casts through a new array, such as `np.float32(x)`, get past this."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ulpscope._arrays.formats import is_integer, is_supported, round_to, widen
from ulpscope._interpreters.watch import Watch, compared


def _wide(dtype: Any) -> Any:
    if dtype is None or not is_supported(dtype := np.dtype(dtype)) or is_integer(dtype):
        return dtype
    return np.dtype(complex if dtype.kind == "c" else float)


class Wide(np.ndarray):
    """An array that answers every request for a narrow float with float64."""

    watch: Watch | None = None

    @classmethod
    def call(
        cls, function: Callable[..., Any], inputs: Sequence[Any], given: Mapping[str, Any], watch: Watch
    ) -> Any:
        own = type("Wide", (cls,), {"watch": watch})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return function(*(x.view(own) if isinstance(x, np.ndarray) else x for x in inputs), **given)

    def _own(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._own, value))
        is_array = type(value) is np.ndarray or isinstance(value, np.floating)
        return np.asarray(value).view(type(self)) if is_array else value

    def astype(self, dtype: Any, *rest: Any, **options: Any) -> Any:
        return super().astype(_wide(dtype), *rest, **options)

    def argsort(self, *rest: Any, **options: Any) -> Any:
        return self._ranked("argsort", rest, options)

    def argmax(self, *rest: Any, **options: Any) -> Any:
        return self._ranked("argmax", rest, options)

    def argmin(self, *rest: Any, **options: Any) -> Any:
        return self._ranked("argmin", rest, options)

    def _ranked(self, name: str, rest: Any, options: Any) -> Any:
        if self.watch:
            self.watch.names.add(name)
        return getattr(np.asarray(self), name)(*rest, **options)

    def view(self, *arguments: Any, **options: Any) -> Any:
        """As for torch: bits are those of the narrow value, and cutting them is a cast."""
        if options or len(arguments) != 1 or self.watch is None or arguments[0] in (np.ndarray, type(self)):
            return super().view(*arguments, **options)
        dtype, plain, watch = np.dtype(arguments[0]), np.asarray(self), self.watch
        if plain.dtype == np.float64 and dtype.itemsize < 8:
            narrow = (
                watch.dtype
                if watch.dtype.itemsize == dtype.itemsize
                else np.dtype(f"f{max(dtype.itemsize, 2)}")
            )
            watch.origin, plain = plain.copy(), np.asarray(round_to(plain, narrow))
        if _wide(dtype) == dtype:
            return self._own(plain.view(dtype))
        back = widen(plain.view(dtype))
        return self._own(watch.origin if watch.is_a_cast(back) else back)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        def plain(x: Any) -> Any:
            return np.asarray(x) if isinstance(x, Wide) else x

        if "dtype" in options:
            options["dtype"] = _wide(options["dtype"])
        if "out" in options:
            options["out"] = tuple(map(plain, options["out"]))
        inputs = (
            tuple(compared(ufunc.__name__, x, self.watch.dtype) for x in inputs) if self.watch else inputs
        )
        result = getattr(ufunc, method)(*map(plain, inputs), **options)
        if self.watch:
            self.watch.steps += 1
            self.watch.measure(np.asarray(result))
        return self._own(result)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if "dtype" in kwargs:
            kwargs = kwargs | {"dtype": _wide(kwargs["dtype"])}
        if self.watch:
            self.watch.names.add(name := func.__name__)
            if name.startswith(("arg", "eig", "svd", "qr")) and args and len(self.watch.keys) < 8:
                self.watch.keys.append(np.array(args[0]))
        return self._own(super().__array_function__(func, types, args, kwargs))
