"""Turns what users hold (tensors, lists, scalars, nested outputs) into NumPy arrays with the same values."""

import dataclasses
import numbers
import os
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ulpscope._common.errors import UlpscopeError

from .formats import (
    DTYPES,
    Array,
    as_dtype,
    bits_of,
    coarsest,
    format_of,
    is_integer,
    is_scale,
    is_storage_only,
    is_supported,
    round_to,
    widen,
)
from .frameworks.base import adapter_of

MAX_NESTING = 32


def framework_of(value: Any) -> str | None:
    """The name of the framework whose tensor this is. It is None for a NumPy array."""
    return adapter.name if (adapter := adapter_of(value)) else None


def is_array(value: Any) -> bool:
    """True for arrays, tensors and NumPy's scalars."""
    return hasattr(type(value), "__array__") or adapter_of(value) is not None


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
    # NumPy turns [2**63, 1] and [2**53 + 1, 0.5] into float64 silently.
    wholes = [int(leaf) for leaf in leaves if isinstance(leaf, numbers.Integral)]
    if array.dtype.kind in "fc" and wholes:
        if len(wholes) == array.size and min(wholes) >= 0:
            return np.array(value, np.uint64)
        if any(float(whole) != whole for whole in wholes):
            raise UlpscopeError("No one dtype holds every number of this list exactly. Pass separate arrays.")
    return array


def to_array(value: Any, dtype: np.dtype | None = None, rounded: bool = False) -> Array:
    """`value` as a native-order array of a supported dtype. `dtype` says how to read raw bits.

    A quantised tensor gives its exact values, or with `rounded` the nearest in the dtype that it declares.
    """
    if type(value) is np.ndarray:
        array = value
    elif adapter := adapter_of(value):
        try:
            value = adapter.plain(value, rounded)
            own = as_dtype(adapter.dtype_of(value))
            array = np.asarray(adapter.to_bits(value)).view(own)
        except ValueError as error:
            raise UlpscopeError(str(error)) from error
    elif isinstance(value, list | tuple):
        array = _from_sequence(value)
    elif _is_number(value) or isinstance(value, range) or hasattr(value, "__array__"):
        array = np.asarray(value)
    else:
        hint = " us.load() reads a file or a printed array." if isinstance(value, str | os.PathLike) else ""
        raise UlpscopeError(f"Expected an array, tensor, list or number, not {type(value).__name__}.{hint}")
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
    if array.dtype.kind == "V" and bits_of(array.dtype) < 8:
        _refuse_packed(array)
    return array


def _refuse_packed(array: Array) -> None:
    """A value has the low bits of a byte. The others are clear, or repeat an integer's sign."""
    codes = array.view(np.uint8)
    if not codes.max(initial=0) >> bits_of(array.dtype):
        return
    if not (is_integer(array.dtype) and np.array_equal(array.view(np.int8), array.astype(np.int8))):
        raise UlpscopeError(
            f"Some bytes hold more than one {array.dtype} value, so they look packed. Unpack them, give a "
            "raw file's shape, or view a torch tensor of FP4 as float4_e2m1fn_x2."
        )


def _read_as(array: Array, dtype: np.dtype, literal: bool) -> Array:
    if literal and array.dtype.kind in "fc" and not is_integer(dtype):
        if array.dtype.kind == "c" and dtype.kind != "c":
            raise UlpscopeError(f"Complex numbers cannot be read as {dtype}.")
        if not (form := format_of(dtype)).has_nan and not form.spans(widen(array)).all():
            raise UlpscopeError(f"Some numbers are beyond the range of {dtype}, which has no inf or NaN.")
        return round_to(array, dtype)
    if array.dtype.kind not in "iuV" or (is_supported(array.dtype) and is_storage_only(array.dtype)):
        return array
    if literal:
        raise UlpscopeError(
            f"With dtype={dtype.name!r}, Python integers could be values or raw bits. Write values as "
            f"floats, or pass bits as a uint{8 * dtype.itemsize} array."
        )
    if array.dtype.itemsize != dtype.itemsize:
        raise UlpscopeError(f"{array.dtype} cannot be read as {dtype} bits: the widths differ.")
    return array.view(dtype)


def _no_bits(dtype: np.dtype, found: str) -> UlpscopeError:
    text = f"says how to read raw bits, but {found}. Drop it, or cast the arrays first."
    return UlpscopeError(f"dtype={dtype.name!r} {text}", shell=f"--dtype {dtype.name} {text}")


def to_pair(actual: Any, expected: Any, dtype: np.dtype | None) -> tuple[Array, Array]:
    a, e = to_array(actual, dtype), to_array(expected, dtype)
    if dtype is not None and dtype not in (a.dtype, e.dtype):
        raise _no_bits(dtype, f"the sides are {a.dtype} and {e.dtype}")
    return a, e


def to_inputs(inputs: Any, dtype: np.dtype | None = None) -> tuple[Array, ...]:
    """An operator's inputs: a tuple of arrays, or one bare array."""
    items = inputs if isinstance(inputs, tuple) else (inputs,)
    if any(np.ma.is_masked(item) for item in items):
        raise UlpscopeError("Masked arrays cannot be inputs: the frameworks would ignore the mask.")
    arrays = tuple(to_array(item, dtype) for item in items)
    if dtype is not None and all(x.dtype != dtype for x in arrays):
        raise _no_bits(dtype, "no input holds any")
    return arrays


def working_dtype(inputs: tuple[Array, ...]) -> np.dtype:
    """The dtype that describes a case: its coarsest float input that is no scale, or else its first's."""
    return coarsest(*(x.dtype for x in inputs if not is_scale(x.dtype))) or inputs[0].dtype


def _is_group(value: Any) -> bool:
    return isinstance(value, list | tuple) and not all(map(_is_number, _leaves(value)))


def _is_record(value: Any) -> bool:
    """True for an object that keeps its data in attributes, such as a dataclass or a key-value cache."""
    if is_array(value) or _is_number(value) or callable(value) or hasattr(value, "shape"):
        return False
    if isinstance(value, str | list | tuple | Mapping | types.ModuleType):
        return False
    return dataclasses.is_dataclass(value) or hasattr(value, "__dict__")


def arrays_within(value: Any, path: str = "", parents: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The arrays and floats anywhere inside an object, with their paths. Sizes and flags are left out."""
    _check_depth(len(parents))
    members: dict[str, Any] = {}
    if is_array(value) or isinstance(value, float | complex):
        yield path, value
    elif isinstance(value, Mapping):
        members = {f"[{key!r}]": value[key] for key in sorted(value, key=repr)}
    elif isinstance(value, list | tuple):
        members = {f"[{index}]": item for index, item in enumerate(value)}
    elif _is_record(value):
        members = {f".{name}": item for name, item in _attributes(value).items()}
    parents = (*parents, id(value))
    for step, item in members.items():
        if id(item) not in parents:
            yield from arrays_within(item, path + step, parents)


def _attributes(record: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(record):
        return {field.name: getattr(record, field.name, None) for field in dataclasses.fields(record)}
    return dict(sorted(vars(record).items()))


def _members(value: Any) -> dict[str, Any] | None:
    """The results in a record, each by the step of its path. None for anything else."""
    if not _is_record(value):
        return None
    if dataclasses.is_dataclass(value):
        return {f".{name}": item for name, item in _attributes(value).items() if not isinstance(item, str)}
    return dict(arrays_within(value))


def _outputs(result: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    _check_depth(depth)
    if isinstance(result, Mapping):
        for key in sorted(result, key=repr):
            yield from _outputs(result[key], f"{path}[{key!r}]", depth + 1)
    elif members := _members(result):
        for step, item in members.items():
            yield from _outputs(item, path + step, depth + 1)
    elif isinstance(result, tuple) or _is_group(result):
        for index, item in enumerate(result):
            yield from _outputs(item, f"{path}[{index}]", depth + 1)
    elif result is not None:
        yield path, result


def outputs_of(result: Any) -> Iterator[tuple[str, Any]]:
    """Each array of a nested result, with its path. A list of numbers is one array, and None is none.

    Objects without arrays are left out, unless there is nothing else: reading them then raises an error.
    """
    found = list(_outputs(result, "", 0))
    return iter([item for item in found if not _is_record(item[1])] or found)


def _pairs(actual: Any, expected: Any, path: str, depth: int) -> Iterator[tuple[str, Any, Any] | str]:
    _check_depth(depth)
    where = f" at {path}" if path else ""
    mappings = [isinstance(side, Mapping) for side in (actual, expected)]
    first, second = _members(actual), _members(expected)
    if all(mappings):
        for name, own, other in (("actual", actual, expected), ("expected", expected, actual)):
            if extra := [key for key in own if key not in other]:
                yield f"only {name} has {', '.join(map(repr, extra))}{where}"
        for key in actual:
            if key in expected:
                yield from _pairs(actual[key], expected[key], f"{path}[{key!r}]", depth + 1)
    elif first is not None and second is not None and (first or second):
        for name, own, other in (("actual", first, second), ("expected", second, first)):
            if extra := [step for step in own if step not in other]:
                yield f"only {name} has {', '.join(extra)}{where}"
        for step in first:
            if step in second:
                yield from _pairs(first[step], second[step], path + step, depth + 1)
    elif any(mappings) or first or second or (actual is None) != (expected is None):
        yield f"actual is {type(actual).__name__} but expected is {type(expected).__name__}{where}"
    elif all(isinstance(side, list | tuple) for side in (actual, expected)) and (
        _is_group(actual)
        or _is_group(expected)
        or (isinstance(actual, tuple) and isinstance(expected, tuple))
    ):
        if len(actual) != len(expected):
            yield f"actual has {len(actual)} outputs but expected has {len(expected)}{where}"
        for index, (a, e) in enumerate(zip(actual, expected, strict=False)):
            yield from _pairs(a, e, f"{path}[{index}]", depth + 1)
    elif actual is not None or not path:
        yield path, actual, expected


def paired(actual: Any, expected: Any) -> Iterator[tuple[str, Any, Any] | str]:
    """Walk two nested results in step. Yields (path, actual, expected), or a sentence where they differ.

    Objects without arrays are treated as by `outputs_of`.
    """
    empty, any_found = [], False
    for item in _pairs(actual, expected, "", 0):
        if not isinstance(item, str) and _is_record(item[1]) and _is_record(item[2]):
            empty.append(item)
        else:
            any_found = True
            yield item
    if not any_found:
        yield from empty
