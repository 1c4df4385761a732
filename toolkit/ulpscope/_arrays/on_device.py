"""Large tensors that stay on a GPU, and that the NumPy code of references and grades works on as they are.

The operations listed here run in torch, in the dtypes that NumPy would choose. Any other gets a copy on
the host, so leaving one out costs time and changes no answer.
"""

import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .frameworks import FRAMEWORKS
from .frameworks.bits import storage

# A smaller tensor is quicker to copy than to launch kernels for.
_LEAST_ELEMENTS = 2**20
# A device needs this many free bytes for each element, so that grading leaves room for further runs.
_ROOM = 128
# A multiplier whose bits have no pattern.
_ODD = 0x2545F4914F6CDD1D
_COMPUTED = ("float64", "float32", "int64", "bool")
_HELD = (*_COMPUTED, "float16", "bfloat16")
_RENAMED = {"rint": "round", "equal": "eq", "invert": "bitwise_not", "conjugate": "conj"}
_UFUNCS = """
add subtract multiply divide negative absolute square sqrt copysign maximum minimum rint conjugate
less less_equal greater greater_equal equal not_equal isfinite isinf isnan bitwise_and bitwise_or invert
""".split()  # noqa: SIM905


def _stays(tensor: Any) -> bool:
    if not tensor.is_cuda or tensor.numel() <= _LEAST_ELEMENTS:
        return False
    free, _ = sys.modules["torch"].cuda.mem_get_info(tensor.device)
    return bool(free >= _ROOM * tensor.numel())


def kept_on_device(value: Any, dtype: np.dtype) -> Any:
    """`value` as an `OnDevice` if it is a large tensor of that dtype on a GPU, or else None."""
    torch = FRAMEWORKS["torch"]
    if not (torch.owns(value) and _stays(value) and torch.storage_of(value)):
        return None
    if torch.dtype_of(value) != dtype.name or dtype.name not in _HELD:
        return None
    return OnDevice(value.detach().as_subclass(torch.load().Tensor))


def as_array(x: Any) -> Any:
    """As `np.asarray`, but an array on a device stays there."""
    return x if isinstance(x, OnDevice) else np.asarray(x)


def beside(other: Any, x: Any) -> Any:
    """`x` on the device of `other`, if that is on one."""
    return OnDevice(other.operand(x)) if isinstance(other, OnDevice) and x.dtype.name in _HELD else x


def _fetched(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_fetched, value))
    return np.asarray(value) if isinstance(value, OnDevice) else value


def _on_host(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    return function(*_fetched(args), **{name: _fetched(each) for name, each in keywords.items()})


def _result(tensor: Any) -> Any:
    """A single number comes back, as NumPy's scalar."""
    return OnDevice(tensor) if tensor.ndim else np.asarray(OnDevice(tensor))[()]


def _torch_dtype(dtype: Any) -> Any:
    return getattr(sys.modules["torch"], np.dtype(dtype).name)


class OnDevice(NDArrayOperatorsMixin):
    def __init__(self, tensor: Any) -> None:
        self.tensor, self.dtype = tensor, np.dtype(FRAMEWORKS["torch"].dtype_of(tensor))
        self.shape, self.ndim, self.size = tuple(tensor.shape), tensor.ndim, tensor.numel()
        self.itemsize = self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        bits = FRAMEWORKS["torch"].to_bits(self.tensor.to("cpu", copy=True))
        return np.asarray(bits.view(self.dtype), dtype)

    def __reduce__(self) -> Any:
        return np.asarray, (np.asarray(self),)

    def __getattr__(self, name: str) -> Any:
        """The copy is read-only, since a write to it would be lost."""
        if name.startswith("_"):
            raise AttributeError(name)
        (host := np.asarray(self)).flags.writeable = False
        return getattr(host, name)

    def operand(self, x: Any, dtype: Any = None) -> Any:
        """An array or a number as a tensor on this device. An axis that is broadcast is sent once."""
        if isinstance(x, OnDevice):
            return x.tensor.to(self.tensor.device, _torch_dtype(x.dtype if dtype is None else dtype))
        x = np.asarray(x)
        once = np.array(x[tuple(slice(None if stride else 1) for stride in x.strides)], dtype, order="C")
        bits = once.view(storage(once.dtype.name))
        return FRAMEWORKS["torch"].like(self.tensor, once.dtype.name, bits).expand(x.shape)

    def checksum(self) -> int:
        """Of its values and their order. Each is scrambled with its position, as in a hash table."""
        torch = sys.modules["torch"]
        mixed = torch.arange(self.size, device=self.tensor.device) * _ODD
        mixed ^= self.tensor.double().ravel().view(torch.int64)
        for _ in range(2):
            mixed = (mixed ^ (mixed >> 31)) * _ODD
        return int(mixed.sum())

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = (), **keywords: Any) -> Any:
        is_whole = keywords.keys() == {"axis", "initial"} and keywords["axis"] is None
        if method == "__call__" and ufunc.__name__ in _UFUNCS and not keywords:
            found = self._elementwise(ufunc, inputs)
        elif ufunc is np.fmax and method == "reduce" and is_whole:
            found = self.max(initial=keywords["initial"], where=~np.isnan(self))
        else:
            found = _on_host(getattr(ufunc, method), *inputs, **keywords)
        if not out:
            return found
        out[0][...] = found
        return out[0]

    def _elementwise(self, ufunc: Any, inputs: tuple[Any, ...]) -> Any:
        kinds = [type(x) if type(x) in (int, float) else as_array(x).dtype for x in inputs]
        *dtypes, _ = ufunc.resolve_dtypes((*kinds, None))
        if any(dtype.name not in _COMPUTED for dtype in dtypes):
            return _on_host(ufunc, *inputs)
        function = getattr(sys.modules["torch"], _RENAMED.get(ufunc.__name__, ufunc.__name__))
        return _result(function(*map(self.operand, inputs, dtypes)))

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        if (form := _FUNCTIONS.get(function)) and (found := form(self, *args, **keywords)) is not None:
            return found
        return _on_host(function, *args, **keywords)

    def _index(self, index: Any) -> Any:
        """As torch takes it, or None for one that torch lacks or may read otherwise."""
        if getattr(index, "shape", None) == self.shape and self.ndim and index.dtype == bool:
            return self.operand(index)
        parts = index if isinstance(index, tuple) else (index,)
        if all(type(part) is np.ndarray and part.ndim and part.dtype == np.int64 for part in parts):
            return tuple(map(self.operand, parts))
        parts = tuple(int(part) if isinstance(part, np.integer) else part for part in parts)
        is_plain = ((x.step or 1) > 0 if isinstance(x, slice) else x is ... or type(x) is int for x in parts)
        return parts if all(is_plain) else None

    def __getitem__(self, index: Any) -> Any:
        if (own := self._index(index)) is None:
            return _on_host(operator.getitem, self, index)
        return _result(self.tensor[own])

    def __setitem__(self, index: Any, values: Any) -> None:
        if (own := self._index(index)) is None:
            (host := np.asarray(self))[_fetched(index)] = _fetched(values)
            own, values = ..., host
        self.tensor[own] = self.operand(values, self.dtype)

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        dtype = np.dtype(dtype)
        # torch takes float64 to 16 bits through float32, and so rounds twice.
        casts = ("float64", "float32", *(("float16", "bfloat16") if self.dtype == np.float32 else ()))
        if dtype.name not in casts:
            return np.asarray(self).astype(dtype)
        return OnDevice(self.tensor.to(_torch_dtype(dtype), copy=copy))

    def view(self, dtype: Any) -> Any:
        if np.dtype(dtype).name not in _COMPUTED or np.dtype(dtype).itemsize != self.itemsize:
            return np.asarray(self).view(dtype)
        return OnDevice(self.tensor.view(_torch_dtype(dtype)))

    def copy(self) -> Any:
        return OnDevice(self.tensor.clone(memory_format=sys.modules["torch"].contiguous_format))

    def reshape(self, *shape: Any) -> Any:
        return OnDevice(self.tensor.reshape(*shape))

    def ravel(self) -> Any:
        return self.reshape(-1)

    def transpose(self) -> Any:
        return OnDevice(self.tensor.permute(tuple(reversed(range(self.ndim)))))

    def conj(self) -> Any:
        return self

    @property
    def real(self) -> Any:
        return self

    def clip(self, low: Any, high: Any) -> Any:
        return np.minimum(np.maximum(self, low), high)

    def all(self, axis: Any = None) -> Any:
        return _result(self.tensor.all()) if axis is None else np.asarray(self).all(axis)

    def any(self, axis: Any = None) -> Any:
        return _result(self.tensor.any()) if axis is None else np.asarray(self).any(axis)

    def argmax(self) -> Any:
        return _result(self.tensor.argmax()) if self.dtype.kind == "f" else np.asarray(self).argmax()

    def sum(self, axis: Any = None, keepdims: bool = False) -> Any:
        if self.dtype.name not in _COMPUTED or not isinstance(axis, int | None):
            return np.asarray(self).sum(axis, keepdims=keepdims)
        return _result(self.tensor.sum(axis, keepdim=keepdims))

    def max(self, axis: Any = None, **keywords: Any) -> Any:
        is_whole = axis is None and self.size and "keepdims" not in keywords
        if not is_whole or self.dtype.name not in ("float32", "float64"):
            return _on_host(np.max, self, axis, **keywords)
        counted = np.where(keywords["where"], self, -np.inf) if "where" in keywords else self
        return np.maximum(_result(self.operand(counted).amax()), keywords.get("initial", -np.inf))


def _where(x: OnDevice, condition: Any, *values: Any) -> Any:
    dtype = np.result_type(*(getattr(each, "dtype", each) for each in values)) if values else None
    if dtype is None or dtype.name not in _COMPUTED:
        return None
    chosen = (x.operand(each, dtype) for each in values)
    return _result(sys.modules["torch"].where(x.operand(condition, bool), *chosen))


def _concatenate(x: OnDevice, arrays: Any, axis: int = 0) -> Any:
    if any(each.dtype != x.dtype for each in arrays):
        return None
    return OnDevice(sys.modules["torch"].cat(list(map(x.operand, arrays)), axis))


def _resize(x: OnDevice, _: Any, shape: tuple[int, ...]) -> Any:
    size = int(np.prod(shape))
    return OnDevice(x.tensor.ravel().repeat(-(-size // x.size))[:size].reshape(shape)) if x.size else None


# Each takes the array that NumPy has asked, and then the function's arguments. None leaves it to the host.
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: _where,
    np.concatenate: _concatenate,
    np.resize: _resize,
    np.clip: lambda x, values, low, high: np.minimum(np.maximum(values, low), high),
    np.count_nonzero: lambda x, _, axis=None: int(x.tensor.count_nonzero()) if axis is None else None,
    np.empty_like: lambda x, _, order=None, shape=None: OnDevice(x.tensor.new_empty(shape or x.shape)),
}
