"""What JSON and printed arrays share: nested lists, and a dtype by name."""

import contextlib
import re
from typing import Any

import numpy as np

from ulpscope._arrays.formats import DTYPES, as_dtype
from ulpscope._common.errors import UlpscopeError

from .limits import check_depth


def flattened(value: Any) -> tuple[list[Any], tuple[int, ...]]:
    level = [value]
    shape: list[int] = []
    while level and any(isinstance(item, list) for item in level):
        if not all(isinstance(item, list) and len(item) == len(level[0]) for item in level):
            raise UlpscopeError(f"its rows differ in length at depth {len(shape) + 1}, so it is no array")
        shape.append(len(level[0]))
        check_depth(len(shape))
        level = [inner for item in level for inner in item]
    return level, tuple(shape)


def stated_dtype(name: str) -> np.dtype:
    bare = name.removesuffix("_").removeprefix("np.").removeprefix("jnp.")
    # NumPy reads far more as a dtype, and warns about some of it.
    if re.fullmatch(r"[<>=|]?[biufc][0-9]{1,2}", bare) or bare.rpartition(".")[2] in DTYPES:
        with contextlib.suppress(UlpscopeError):
            return as_dtype(bare)
    raise UlpscopeError(f"its dtype {name} is not supported")
