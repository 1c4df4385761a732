"""Arrays in JSON."""

import json
import math
import re
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._common.errors import UlpscopeError

from .limits import check_depth, check_shape, flattened, named
from .numbers import is_number, stated_dtype, to_values


class _Number(str):
    """A JSON number as it was written."""


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise UlpscopeError("an object in it has the same key twice")
    return found


def parse_json(text: str) -> Any:
    """Raises json.JSONDecodeError for other text."""
    try:
        return json.loads(
            text, parse_float=_Number, parse_int=_Number, parse_constant=_Number, object_pairs_hook=_unique
        )
    except RecursionError:
        check_depth(2**30)


def _is_numeric(item: Any) -> bool:
    # Writers quote what strict JSON or JavaScript cannot hold: NaN, infinities and large integers.
    return isinstance(item, bool) or (isinstance(item, str) and is_number(item))


def _data_key(value: Any) -> str | None:
    """The key of the values, if this is an object like {"dtype": ..., "shape": ..., "data": ...}."""
    keys = set(value) - {"dtype", "shape"} if isinstance(value, dict) else set()
    described = len(keys) == 1 and len(value) > 1 and keys <= {"data", "values"}
    return keys.pop() if described else None


def _is_array(value: Any) -> bool:
    if not isinstance(value, list):
        # A lone quoted number is more likely a version or a name.
        label = type(value) is str and not re.search("nan|inf", value[:20], re.I)
        return (_is_numeric(value) and not label) or bool(_data_key(value))
    level = value
    for depth in range(1, 2**30):
        check_depth(depth)
        if any(isinstance(item, dict) for item in level):
            return False
        if not level or any(map(_is_numeric, level)):
            return True
        if not any(isinstance(item, list) for item in level):
            break
        level = [inner for item in level if isinstance(item, list) for inner in item]
    return not any(level)


def _json_array(name: str, value: Any, dtype: np.dtype | None) -> Array:
    about, key = (value, key) if (key := _data_key(value)) else ({}, None)
    try:
        items, shape = flattened(value[key] if key else value)
        if None in items:
            raise UlpscopeError('null could be NaN, infinite or missing. Write "nan", "inf" or "-inf"')
        tokens = [str(item) if isinstance(item, str | bool) else "{...}" for item in items]
        if (wrong := next((token for token in tokens if not is_number(token)), None)) is not None:
            raise UlpscopeError(f"{wrong!r:.40} is no number")
        if (claimed := about.get("shape")) is not None:
            lengths = claimed if isinstance(claimed, list) else [claimed]
            if not all(isinstance(n, str) and re.fullmatch(r"[0-9]{1,18}", n) for n in lengths):
                raise UlpscopeError("its shape is no list of lengths")
            if check_shape(shape := tuple(map(int, lengths)), 1) != len(tokens):
                raise UlpscopeError(f"it claims {math.prod(shape):,} values, but holds {len(tokens):,}")
        stated = stated_dtype(about["dtype"][:40]) if isinstance(about.get("dtype"), str) else None
        # Among named arrays, a float dtype is not meant for the counters and indices.
        whole = name and all(x.lstrip("-").isdigit() or (x.isalpha() and x[0] in "TF") for x in tokens)
        return to_values(tokens, "json", stated, None if whole else dtype).reshape(shape)
    except UlpscopeError as error:
        raise error.reworded(lambda text: f"in {name!r:.80}, {text}" if name else text) from error


def from_json(tree: Any, dtype: np.dtype | None) -> Array | dict[str, Array]:
    if _is_array(tree):
        return _json_array("", tree, dtype)
    return {name: _json_array(name, value, dtype) for name, value in named(tree, _is_array).items()}
