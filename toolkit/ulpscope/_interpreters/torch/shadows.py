"""What a handler knows about the tensors of a run, including their values in higher precision.

A shadow belongs to a storage. Views and in-place operations therefore need no rules of their own, and the
shadow is freed with the storage.
"""

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch


def is_float(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def is_dense(tensor: Any) -> bool:
    """Whether its values lie in a storage of its own."""
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return plain and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


@functools.cache
def wide_dtype(dtype: Any) -> Any:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def widened(tensor: Any) -> Any:
    """A copy in float64 or complex128. Integers stay as they are."""
    return tensor.to(wide_dtype(tensor.dtype), copy=True)


def whole(tensor: Any, dtype: Any) -> Any:
    """All of the tensor's storage, as one row of `dtype`."""
    storage = tensor.untyped_storage()
    empty = torch.empty(0, dtype=dtype, device=tensor.device)
    return empty.set_(storage, 0, (storage.nbytes() // dtype.itemsize,))


def span(x: Any) -> int:
    """How many elements of its storage lie from the tensor's first to its last, inclusive."""
    return int(sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) + 1)


def put(target: Any, values: Any) -> None:
    # An expanded tensor holds each value once.
    once = tuple(slice(None if stride else 1) for stride in target.stride())
    target[once].copy_(values[once])


def _resolved(tensor: Any, values: Any) -> Any:
    """Apply the conjugate or the sign that the tensor has pending."""
    values = values.conj_physical() if tensor.is_conj() else values
    return -values if tensor.is_neg() else values


def _view_like(tensor: Any, row: Any) -> Any:
    row = row[: len(row) // 2 * 2].view(torch.complex128) if tensor.is_complex() else row
    return row.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@dataclass(slots=True)
class Shadow:
    # The storage's values in float64 or as balls, by the dtype in which it is read.
    rows: dict[Any, Any] = field(default_factory=dict)
    # The function made it, unlike an input or a weight.
    made: bool = False
    # It depends on the inputs, unlike a table or a mask.
    varies: bool = False
    # Its bytes when last seen, if code outside torch can write to it.
    exposed: Any = None
    # In a replay: the operation without an exact form that wrote it.
    missing: str = ""
    # In a trace: the step that last wrote it, whether it is still uninitialized, and whether its values
    # have never been in the working format.
    writer: int | None = None
    blank: bool = False
    fine: bool = False


class Shadows:
    """`of` gives a tensor's shadow. The other methods read and write its float64 values."""

    def __init__(self) -> None:
        self._by_storage: weakref.WeakKeyDictionary[Any, Shadow] = weakref.WeakKeyDictionary()

    def of(self, tensor: Any) -> Shadow:
        """Nothing is remembered about a tensor that is not dense."""
        if not is_dense(tensor):
            return Shadow()
        storage = tensor.untyped_storage()
        return self._by_storage.get(storage) or self._by_storage.setdefault(storage, Shadow())

    def expose(self, tensor: Any) -> None:
        """From now on, drop the float64 values whenever code outside torch has changed the tensor."""
        if is_dense(tensor):
            self.of(tensor).exposed = whole(tensor, torch.uint8).clone()

    def _row(self, tensor: Any) -> Any:
        shadow, dtype = self.of(tensor), tensor.dtype.to_real()
        if shadow.exposed is not None and not shadow.exposed.equal(whole(tensor, torch.uint8)):
            shadow.rows.clear()
            self.expose(tensor)
        row = shadow.rows.get(dtype)
        if row is not None and len(row) * dtype.itemsize < tensor.untyped_storage().nbytes():  # resized
            row = shadow.rows[dtype] = torch.cat([row, widened(whole(tensor, dtype)[len(row) :])])
        return row

    def has(self, tensor: Any) -> bool:
        return self._row(tensor) is not None

    def read(self, tensor: Any) -> Any:
        """The float64 values, which must not be written to. A tensor without any is taken as exact."""
        row = self._row(tensor)
        return widened(tensor) if row is None else _resolved(tensor, _view_like(tensor, row))

    def write(self, tensor: Any, values: Any) -> None:
        if (row := self._row(tensor)) is None:
            row = widened(whole(tensor, dtype := tensor.dtype.to_real()))
            self.of(tensor).rows = {dtype: row}
        put(_view_like(tensor, row), _resolved(tensor, values))

    def reset(self, tensor: Any) -> None:
        """Take the tensor's real values as exact."""
        if self.has(tensor):
            self.write(tensor, widened(tensor))
