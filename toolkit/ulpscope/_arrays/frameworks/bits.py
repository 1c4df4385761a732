"""Arrays as JSON: the format's name, the shape, and the little-endian bits in base64."""

from __future__ import annotations

import base64
import math
from typing import Any

import numpy as np


def is_held_as_bits(name: str) -> bool:
    """True for the formats that NumPy lacks: bfloat16, 4-bit integers, and those named like float8_e5m2."""
    return name in ("bfloat16", "int4", "uint4") or (name.startswith("float") and "_" in name)


def storage(name: str) -> Any:
    """The dtype itself, or an integer of the same width if NumPy lacks it."""
    if is_held_as_bits(name):
        return np.dtype("int16" if name == "bfloat16" else "int8")
    return np.dtype(name)


def unpacked(data: Any, width: int) -> Any:
    """Codes of `width` bits, one a byte, from bytes that hold them along the last axis, low bits first."""
    size, count = width // math.gcd(width, 8), 8 // math.gcd(width, 8)
    data = np.pad(data, [(0, 0)] * (data.ndim - 1) + [(0, -data.shape[-1] % size)])
    codes = np.empty((*data.shape[:-1], data.shape[-1] // size * count), np.uint8)
    for i in range(count):
        byte, shift = divmod(i * width, 8)
        code = data[..., byte::size] >> shift
        if shift + width > 8:
            code |= data[..., byte + 1 :: size] << (8 - shift)
        codes[..., i::count] = code & (2**width - 1)
    return codes


def encode(name: str, array: Any) -> dict[str, Any]:
    raw = array.view(storage(name)) if is_held_as_bits(name) else array
    data = raw.astype(raw.dtype.newbyteorder("<"), copy=False).tobytes()
    return {"dtype": name, "shape": list(array.shape), "bits": base64.b64encode(data).decode()}


def decode(item: dict[str, Any]) -> Any:
    """A new array, of the storage dtype."""
    dtype, data = storage(item["dtype"]), base64.b64decode(item["bits"], validate=True)
    return np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype).reshape(item["shape"])
