"""Arrays as JSON: the format's name, the shape, and the little-endian bits in base64."""

from __future__ import annotations

import base64
from typing import Any

import numpy as np

# NumPy has no dtype for these, so they are held as integers of the same width.
STORAGE = {"bfloat16": "int16", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}


def storage(name: str) -> Any:
    return np.dtype(STORAGE.get(name, name))


def encode(name: str, array: Any) -> dict[str, Any]:
    raw = array.view(storage(name)) if name in STORAGE else array
    data = raw.astype(raw.dtype.newbyteorder("<"), copy=False).tobytes()
    return {"dtype": name, "shape": list(array.shape), "bits": base64.b64encode(data).decode()}


def decode(item: dict[str, Any]) -> Any:
    """A new array, of the storage dtype."""
    dtype, data = storage(item["dtype"]), base64.b64decode(item["bits"], validate=True)
    return np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype).reshape(item["shape"])
