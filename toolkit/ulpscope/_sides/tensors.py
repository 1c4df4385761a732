"""Loading a framework, and moving values between its tensors and NumPy arrays."""

import copy
import functools
from typing import Any

import numpy as np

from ulpscope._arrays.convert import arrays_within, to_array
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array
from ulpscope._arrays.frameworks import FRAMEWORKS
from ulpscope._arrays.frameworks.base import adapter_of
from ulpscope._arrays.frameworks.bits import storage
from ulpscope._arrays.on_device import OnDevice
from ulpscope._common.errors import UlpscopeError, unknown


@functools.cache
def library(name: str) -> Any:
    """Import a backend's framework."""
    if name not in FRAMEWORKS:
        raise unknown("backend", name, FRAMEWORKS)
    adapter = FRAMEWORKS[name]
    try:
        return adapter.load()
    except ImportError as error:
        remedy = " ".join(["pip install", adapter.distributions[0], *adapter.companions])
        if adapter.own_environment:
            remedy = f"ulpscope env add {adapter.own_environment}"
        raise UlpscopeError(f"{name} cannot be imported ({error}). Run: {remedy}") from error


def _bits(x: Array) -> tuple[str, Array]:
    return x.dtype.name, x.view(storage(x.dtype.name))


def convert(x: Array, backend: str, device: str = "cpu") -> Any:
    """A contiguous copy of `x` as that framework's tensor, with the same bits. It is never cast."""
    library(backend)
    return FRAMEWORKS[backend].to_tensor(*_bits(np.array(x, order="C")), device)


def held_like(given: Any, x: Array) -> Any:
    """`x` in the same kind of container as `given`, contiguous. It may share the memory of `x`."""
    if isinstance(x, OnDevice) and FRAMEWORKS["torch"].owns(given):
        return x.tensor.to(given.device).contiguous()
    x = np.require(np.asarray(x), requirements=["C", "W"])
    if adapter := adapter_of(given):
        try:
            return adapter.like(given, *_bits(x))
        except NotImplementedError as error:
            raise UlpscopeError(f"{error}.") from error
    if type(given) is tuple and x.ndim:
        return tuple(x.tolist())
    return x.tolist() if type(given) in (list, int, float, complex, bool) else x


def copied(value: Any) -> Any:
    """A deep copy, in which each framework copies its own tensors."""
    if type(value) is np.ndarray:
        return value.copy(order="K")
    if adapter := adapter_of(value):
        return adapter.copy(value)
    tensors = {id(x): copied(x) for _, x in arrays_within(value) if adapter_of(x)}
    return copy.deepcopy(value, tensors)


def read_result(result: Any, bits: np.dtype | None) -> Array:
    if np.ma.is_masked(result):
        raise UlpscopeError("Masked elements cannot be judged. Fill the mask first.")
    with ieee():
        # The dtype of a result says how precise it claims to be.
        return to_array(result, bits, rounded=True)
