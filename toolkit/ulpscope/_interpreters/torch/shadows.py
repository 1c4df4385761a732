"""The float64 twins of a run's tensors.

A twin belongs to a storage, so views and in-place operations need no rules of their own, and it is freed with
that storage.
"""

import weakref
from typing import Any

import torch

from .promotion import wide_dtype


def is_float(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def is_dense(tensor: Any) -> bool:
    """Whether its values lie in a storage of its own."""
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return plain and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def widened(tensor: Any) -> Any:
    """A copy in float64 or complex128. Integers stay as they are."""
    return tensor.to(wide_dtype(tensor.dtype), copy=True)


def real_dtype(tensor: Any) -> Any:
    return tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype


def whole(tensor: Any, dtype: Any) -> Any:
    """All of the tensor's storage, as one row of `dtype`."""
    storage = tensor.untyped_storage()
    empty = torch.empty(0, dtype=dtype, device=tensor.device)
    return empty.set_(storage, 0, (storage.nbytes() // dtype.itemsize,))


def _flagged(tensor: Any, values: Any) -> Any:
    """Applies the conjugate or the sign that the tensor has pending."""
    values = values.conj_physical() if tensor.is_conj() else values
    return -values if tensor.is_neg() else values


def _placed(tensor: Any, row: Any) -> Any:
    row = row[: len(row) // 2 * 2].view(torch.complex128) if tensor.is_complex() else row
    return row.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def put(target: Any, values: Any) -> None:
    # An expanded tensor holds each value once.
    once = tuple(slice(None if stride else 1) for stride in target.stride())
    target[once].copy_(values[once])


class Twins:
    def __init__(self) -> None:
        self._rows: weakref.WeakKeyDictionary[Any, tuple[Any, Any]] = weakref.WeakKeyDictionary()
        self._exposed: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def expose(self, tensor: Any) -> None:
        """Code outside torch can now write to it, which would leave the twin stale."""
        self._exposed[tensor.untyped_storage()] = whole(tensor, torch.uint8).clone()

    def _row(self, tensor: Any) -> Any:
        seen = self._exposed.get(tensor.untyped_storage())
        if seen is not None and not seen.equal(whole(tensor, torch.uint8)):
            self.drop(tensor)
            self.expose(tensor)
        dtype, row = self._rows.get(tensor.untyped_storage(), (None, None))
        if dtype != real_dtype(tensor):
            return None
        if len(row) * dtype.itemsize < tensor.untyped_storage().nbytes():  # it was resized
            row = torch.cat([row, widened(whole(tensor, dtype)[len(row) :])])
            self._rows[tensor.untyped_storage()] = dtype, row
        return row

    def has(self, tensor: Any) -> bool:
        return is_dense(tensor) and self._row(tensor) is not None

    def read(self, tensor: Any) -> Any:
        """The twin, which must not be written to. A tensor without one is taken as exact."""
        if not self.has(tensor):
            return widened(tensor)
        return _flagged(tensor, _placed(tensor, self._row(tensor)))

    def write(self, tensor: Any, values: Any) -> None:
        if not self.has(tensor):
            self.keep(tensor, widened(whole(tensor, real_dtype(tensor))))
        put(_placed(tensor, self._row(tensor)), _flagged(tensor, values))

    def keep(self, tensor: Any, row: Any) -> None:
        """`row` is the twin of the tensor's whole storage."""
        self._rows[tensor.untyped_storage()] = real_dtype(tensor), row

    def drop(self, tensor: Any) -> None:
        self._rows.pop(tensor.untyped_storage(), None)
