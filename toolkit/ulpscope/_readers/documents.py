"""Arrays in JSON."""

import functools
import json
import math
import re
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._common.errors import UlpscopeError

from .limits import Entries, attempt, check_depth, check_shape, flattened, named
from .numbers import is_number, stated_dtype, to_values


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise UlpscopeError("an object in it has the same key twice")
    return found


def _data_key(value: Any) -> str | None:
    """The key of the values, if this is an object like {"dtype": ..., "shape": ..., "data": ...}."""
    keys = set(value) - {"dtype", "shape"} if isinstance(value, dict) else set()
    described = len(keys) == 1 and len(value) > 1 and keys <= {"data", "values"}
    return keys.pop() if described else None


def _is_array(value: Any) -> bool:
    """Whether it is read as one: any list without an object in it is."""
    level, depth = [value], 0
    while lists := [item for item in level if isinstance(item, list)]:
        check_depth(depth := depth + 1)
        level = [inner for item in lists for inner in item]
        if any(isinstance(item, dict) for item in level):
            return False
    return isinstance(value, list) or bool(_data_key(value))


def _json_array(name: str, value: Any, dtype: np.dtype | None) -> Array:
    about, key = (value, key) if (key := _data_key(value)) else ({}, None)
    items, shape = flattened(value[key] if key else value)
    if None in items:
        raise UlpscopeError('null could be NaN, infinite or missing. Write "nan", "inf" or "-inf"')
    # Writers quote what strict JSON or JavaScript cannot hold: NaN, infinities and large integers.
    tokens = [str(item) if isinstance(item, str | bool) else "{...}" for item in items]
    if (wrong := next((token for token in tokens if not is_number(token)), None)) is not None:
        raise UlpscopeError(f"{wrong!r:.40} is no number")
    if (claimed := about.get("shape")) is not None:
        lengths = claimed if isinstance(claimed, list) else [claimed]
        if not all(isinstance(n, str) and re.fullmatch(r"[0-9]{1,18}", n) for n in lengths):
            raise UlpscopeError("its shape is no list of lengths")
        if check_shape(shape := tuple(map(int, lengths)), 1) != len(tokens):
            raise UlpscopeError(f"it claims {math.prod(shape):,} values, but holds {len(tokens):,}")
    stated = None if about.get("dtype") is None else stated_dtype(str(about["dtype"])[:40])
    # Among named arrays, a float dtype is not meant for the counters and indices.
    whole = name and all(x.lstrip("-").isdigit() or (x.isalpha() and x[0] in "TF") for x in tokens)
    return to_values(tokens, "json", stated, None if whole else dtype).reshape(shape)


def from_json(text: str, dtype: np.dtype | None) -> Entries:
    """Raises json.JSONDecodeError for other text."""
    try:
        tree = json.loads(text, parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=_unique)
    except RecursionError:
        check_depth(2**30)
    if _is_array(tree):
        return {"": _json_array("", tree, dtype)}
    entries = named(tree, _is_array).items()
    return {name: attempt(functools.partial(_json_array, name, x, dtype), [x]) for name, x in entries}
