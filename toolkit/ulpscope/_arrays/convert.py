"""Turns what users hold (tensors, lists, scalars, nested outputs) into NumPy arrays with the same values."""

import numbers
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ulpscope._common.errors import UlpscopeError

from .formats import DTYPES, Array, as_dtype, coarsest, is_integer, is_storage_only, is_supported, round_to

MAX_NESTING = 32


def framework_of(value: Any) -> str | None:
    """Whose tensor this is, without importing anything."""
    for name in ("torch", "paddle"):
        if isinstance(value, getattr(sys.modules.get(name), "Tensor", ())):
            return name
    return None


def is_jax(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def _from_torch(tensor: Any) -> Array:
    torch, dtype = sys.modules["torch"], as_dtype(tensor.dtype)
    if tensor.is_meta or tensor.is_nested:
        raise UlpscopeError("A meta or nested torch tensor has no regular array of values to compare.")
    tensor = tensor.detach().cpu()
    tensor = (tensor if tensor.layout == torch.strided else tensor.to_dense()).resolve_conj().resolve_neg()
    if is_storage_only(dtype):
        return tensor.view(torch.int16 if dtype.itemsize == 2 else torch.int8).numpy().view(dtype)
    return tensor.numpy()


def _from_paddle(tensor: Any) -> Array:
    dense = tensor.to_dense() if tensor.is_sparse() else tensor
    # Paddle hands bfloat16 over as uint16 bits, and float8 as int8 bits.
    return np.asarray(dense.numpy()).view(as_dtype(tensor.dtype))


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    if not isinstance(value, list | tuple):
        yield value
        return
    _check_depth(depth)
    for item in value:
        yield from _leaves(item, depth + 1)


def _check_depth(depth: int) -> None:
    if depth >= MAX_NESTING:
        raise UlpscopeError(f"Values are nested more than {MAX_NESTING} deep, or contain themselves.")


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number | np.generic)


def _from_sequence(value: list | tuple) -> Array:
    leaves = list(_leaves(value))
    if not all(map(_is_number, leaves)):
        value = [to_array(item) for item in value]
        leaves = [number for item in value if is_integer(item.dtype) for number in item.ravel().tolist()]
    try:
        array = np.array(value)
    except (ValueError, TypeError) as error:
        raise UlpscopeError("A list is ragged or mixes incompatible types, so it is no array.") from error
    if is_storage_only(array.dtype) and len({str(getattr(leaf, "dtype", "")) for leaf in _leaves(value)}) > 1:
        array = np.array(value, np.float64)  # ml_dtypes would round the others to its format
    # NumPy turns [2**63, 1] and [2**53 + 1, 0.5] into float64 without a word.
    wholes = [int(leaf) for leaf in leaves if isinstance(leaf, numbers.Integral)]
    if array.dtype.kind in "fc" and wholes:
        if len(wholes) == array.size and min(wholes) >= 0:
            return np.array(value, np.uint64)
        if any(float(whole) != whole for whole in wholes):
            raise UlpscopeError("No one dtype holds every number of this list exactly. Pass separate arrays.")
    return array


def to_array(value: Any, dtype: np.dtype | None = None) -> Array:
    """`value` as a native-order array of a supported dtype. `dtype` says how to read raw bits."""
    if framework_of(value) == "torch":
        array = _from_torch(value)
    elif framework_of(value) == "paddle":
        array = _from_paddle(value)
    elif isinstance(value, list | tuple):
        array = _from_sequence(value)
    elif _is_number(value) or isinstance(value, range) or hasattr(value, "__array__"):
        array = np.asarray(value)
    else:
        raise UlpscopeError(f"Expected an array, tensor, list or number, not {type(value).__name__}.")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if dtype is not None and array.dtype != dtype:
        array = _read_as(array, dtype, literal=type(value) in (list, tuple, int, float, complex))
    if not is_supported(array.dtype):
        hint = {
            "V": "If these are raw bits, name their format with dtype=, as in dtype='bfloat16'.",
            "O": "It holds something that is no number, or an integer past 64 bits.",
        }.get(array.dtype.kind, f"Supported: {', '.join(DTYPES)}.")
        raise UlpscopeError(f"Cannot read an array of dtype {array.dtype}. {hint}")
    return array


def _read_as(array: Array, dtype: np.dtype, literal: bool) -> Array:
    if literal and array.dtype.kind in "fc" and not is_integer(dtype):
        if array.dtype.kind == "c" and dtype.kind != "c":
            raise UlpscopeError(f"Complex numbers cannot be read as {dtype}.")
        return round_to(array, dtype)
    if not is_integer(array.dtype) or array.dtype.kind not in "iuV":
        return array
    if literal:
        raise UlpscopeError(
            f"With dtype={dtype.name!r}, Python integers could be values or raw bits. Write values as "
            f"floats, or pass bits as a uint{8 * dtype.itemsize} array."
        )
    if array.dtype.itemsize != dtype.itemsize:
        raise UlpscopeError(f"{array.dtype} cannot be read as {dtype} bits: the widths differ.")
    return array.view(dtype)


def to_pair(actual: Any, expected: Any, dtype: np.dtype | None) -> tuple[Array, Array]:
    a, e = to_array(actual, dtype), to_array(expected, dtype)
    if dtype is not None and dtype not in (a.dtype, e.dtype):
        raise UlpscopeError(
            f"dtype={dtype.name!r} says how to read raw bits, but the sides are {a.dtype} and {e.dtype}. "
            "Drop dtype=, or cast them first."
        )
    return a, e


def to_inputs(inputs: Any, dtype: np.dtype | None = None) -> tuple[Array, ...]:
    """An operator's inputs: a tuple of arrays, or one bare array."""
    items = inputs if isinstance(inputs, tuple) else (inputs,)
    if any(np.ma.is_masked(item) for item in items):
        raise UlpscopeError("Masked arrays cannot be inputs: the frameworks would ignore the mask.")
    arrays = tuple(to_array(item, dtype) for item in items)
    if dtype is not None and all(x.dtype != dtype for x in arrays):
        raise UlpscopeError(
            f"dtype={dtype.name!r} says how to read raw bits, but no input holds any. Drop dtype=, or cast "
            "the inputs first."
        )
    return arrays


def working_dtype(inputs: tuple[Array, ...]) -> np.dtype:
    """The dtype that describes a case: its coarsest float input, or else its first input's."""
    return coarsest(*(x.dtype for x in inputs)) or inputs[0].dtype


def _is_group(value: Any) -> bool:
    return isinstance(value, list | tuple) and not all(map(_is_number, _leaves(value)))


def outputs_of(result: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each array of a nested result, with its path. A list of numbers is one array, and None is none."""
    _check_depth(depth)
    if isinstance(result, Mapping):
        for key in sorted(result, key=repr):
            yield from outputs_of(result[key], f"{path}[{key!r}]", depth + 1)
    elif isinstance(result, tuple) or _is_group(result):
        for index, item in enumerate(result):
            yield from outputs_of(item, f"{path}[{index}]", depth + 1)
    elif result is not None:
        yield path, result


def paired(
    actual: Any, expected: Any, path: str = "", depth: int = 0
) -> Iterator[tuple[str, Any, Any] | str]:
    """Walk two nested results in step. Yields (path, actual, expected), or a sentence where they part."""
    _check_depth(depth)
    where = f" at {path}" if path else ""
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        for name, own, other in (("actual", actual, expected), ("expected", expected, actual)):
            if extra := [key for key in own if key not in other]:
                yield f"only {name} has {', '.join(map(repr, extra))}{where}"
        for key in actual:
            if key in expected:
                yield from paired(actual[key], expected[key], f"{path}[{key!r}]", depth + 1)
    elif (
        isinstance(actual, Mapping) or isinstance(expected, Mapping) or (actual is None) != (expected is None)
    ):
        yield f"actual is {type(actual).__name__} but expected is {type(expected).__name__}{where}"
    elif all(isinstance(side, list | tuple) for side in (actual, expected)) and (
        _is_group(actual)
        or _is_group(expected)
        or (isinstance(actual, tuple) and isinstance(expected, tuple))
    ):
        if len(actual) != len(expected):
            yield f"actual has {len(actual)} outputs but expected has {len(expected)}{where}"
        for index, (a, e) in enumerate(zip(actual, expected, strict=False)):
            yield from paired(a, e, f"{path}[{index}]", depth + 1)
    elif actual is not None or not path:
        yield path, actual, expected
