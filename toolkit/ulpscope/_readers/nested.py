"""Bracketed text: JSON, and arrays as NumPy, torch, Paddle and JAX print them."""

import json
import math
import re
from typing import Any

import numpy as np

from .._errors import UlpscopeError
from .._formats import DTYPES, Array, as_dtype
from .limits import check_depth, check_shape, named
from .numbers import is_number, to_values

_CALL = re.compile(
    r"(?<![\w])(?:(array|tensor|Tensor|Array|DeviceArray|matrix)|(?:np|numpy)\.(\w{3,12}))"
    r"\(\s{0,200}(?=\[|shape=|[-+.(]?[\d.]+(?:[eE][-+]?\d+)?(?:[-+][\d.e+-]+j\)?)?[,)]|-?nan|-?inf|True|False)"
)
_MARGIN = re.compile(r"^(?:E(?= )|>+(?= )|\d+:(?= ))", re.M)
_TOKEN = re.compile(r"[\[\]]|[^\s,\[\]]+")
_DTYPE = re.compile(r"dtype=(?:dtype\()?['\"]?([\w.<>|=]{1,40})")
_SHAPE = re.compile(r"(?:shape|size)=[(\[]([\d, ]{0,400})[)\]]")
_ELIDED = (
    "the print leaves elements out ('...'). Save the array with np.save, or print all of it after "
    "np.set_printoptions(threshold=sys.maxsize) or torch.set_printoptions(profile='full')"
)


class _Number(str):
    """A JSON number as it was written."""


def _flat(value: Any) -> tuple[list[Any], tuple[int, ...]]:
    level = [value]
    shape: list[int] = []
    while level and any(isinstance(item, list) for item in level):
        if not all(isinstance(item, list) and len(item) == len(level[0]) for item in level):
            raise UlpscopeError(f"its rows differ in length at depth {len(shape) + 1}, so it is no array")
        shape.append(len(level[0]))
        check_depth(len(shape))
        level = [inner for item in level for inner in item]
    return level, tuple(shape)


def is_printed(text: str) -> bool:
    return bool(_CALL.search(text) or re.match(r"\s*\[\s*(?:[\[\]\d.+(-]|nan|inf|true|false)", text, re.I))


def _brackets(text: str) -> tuple[list[Any], int]:
    """The lists at the start of `text`, and where they end."""
    stack: list[list[Any]] = [[]]
    end = 0
    for match in _TOKEN.finditer(text):
        if (token := match[0]) == "[":
            stack[-1].append([])
            stack.append(stack[-1][-1])
            check_depth(len(stack) - 1)
        elif len(stack) == 1:
            break
        elif token == "]":
            stack.pop()
            end = match.end()
        elif "..." in token or "…" in token:
            raise UlpscopeError(_ELIDED)
        else:
            scalar = re.fullmatch(r"np\.\w+\((.+)\)", token) if token.startswith("np.") else None
            if not is_number(token := scalar[1] if scalar else token):
                raise UlpscopeError(
                    f"{token!r:.40} on line {text.count(chr(10), 0, match.start()) + 1} of the array is no "
                    "number"
                )
            stack[-1].append(token)
    if len(stack) > 1:
        raise UlpscopeError("it is truncated: a bracket is never closed")
    return stack[0], end


def _stated(name: str) -> np.dtype:
    try:
        return as_dtype(name.removesuffix("_").removeprefix("np.").removeprefix("jnp."))
    except UlpscopeError:
        raise UlpscopeError(f"its dtype {name} is not supported") from None


def pasted(text: str, dtype: np.dtype | None) -> Array:
    text = _MARGIN.sub("", text)
    if "j" in text:
        # NumPy pads between the parts of a complex number.
        text = re.sub(r"(?<=[\d.nf]) +(?=[+-][^\s,\[\]]{1,60}j)", "", text)
    call = (
        None if text.lstrip().startswith("[") and not re.match(r"\s*\[\d+\]:", text) else _CALL.search(text)
    )
    head, body = "", text[call.end() if call else 0 :].lstrip()
    if call and body.startswith("shape="):
        paddle = re.match(r".{0,600}?stop_gradient=\w+,\s*", body, re.S)
        head, body = body[: paddle.end() if paddle else 0], body[paddle.end() if paddle else 0 :]
    if body.startswith("["):
        lists, end = _brackets(body)
        tree = lists[0] if len(lists) == 1 else lists
    else:
        scalar = re.match(r"\([^()]{1,200}\)|[^,()\s]{1,200}", body)
        if not (call and scalar and is_number(scalar[0])):
            raise UlpscopeError("it is truncated, or no printed array")
        tree, end = scalar[0], scalar.end()
    rest = body[end:]
    if _CALL.search(rest):
        raise UlpscopeError("it holds several printed arrays. Give each on its own")
    # Without its end, a print may have lost the dtype.
    if call and not (closed := re.match(r"(?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)", rest[:600])):
        raise UlpscopeError("it is truncated: a parenthesis is never closed")
    if not call and rest.strip(", \t\n"):
        raise UlpscopeError(f"{rest.strip()!r:.40} follows its last bracket")
    options = head + (closed[0] if call and closed else "")
    tokens, shape = _flat(tree)
    stated = None
    if name := (found[1] if (found := _DTYPE.search(options)) else call and call[2]):
        stated = _stated(name)
    elif (
        call
        and dtype is None
        and not all(re.fullmatch(r"-?\d+|True|False", token) for token in tokens or ".")
    ):
        # Each library leaves out only its default.
        single, is_complex = call[1] == "tensor", any("j" in token for token in tokens)
        stated = DTYPES[("float64", "float32", "complex128", "complex64")[single + 2 * is_complex]]
    if claimed := _SHAPE.search(options):
        shape = tuple(map(int, re.findall(r"\d+", claimed[1])))
        if check_shape(shape, 1) != len(tokens):
            raise UlpscopeError(f"it claims the shape {shape}, but prints {len(tokens):,} values")
    return to_values(tokens, "pasted", stated, dtype).reshape(shape)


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
    """For {"dtype": ..., "shape": ..., "data": ...}."""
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
        items, shape = _flat(value[key] if key else value)
        if None in items:
            raise UlpscopeError(
                'null could be NaN, an infinity or a missing value. Write "nan", "inf" or "-inf"'
            )
        tokens = [str(item) if isinstance(item, str | bool) else "{...}" for item in items]
        if (wrong := next((token for token in tokens if not is_number(token)), None)) is not None:
            raise UlpscopeError(f"{wrong!r:.40} is no number")
        if (claimed := about.get("shape")) is not None:
            lengths = claimed if isinstance(claimed, list) else [claimed]
            if not all(isinstance(n, str) and re.fullmatch(r"[0-9]{1,18}", n) for n in lengths):
                raise UlpscopeError("its shape is no list of lengths")
            if check_shape(shape := tuple(map(int, lengths)), 1) != len(tokens):
                raise UlpscopeError(f"it claims {math.prod(shape):,} values, but holds {len(tokens):,}")
        stated = _stated(about["dtype"][:40]) if isinstance(about.get("dtype"), str) else None
        # Among named arrays, a float dtype is not meant for the counters and indices.
        whole = name and all(
            token.lstrip("-").isdigit() or (token.isalpha() and token[0] in "TF") for token in tokens
        )
        return to_values(tokens, "json", stated, None if whole else dtype).reshape(shape)
    except UlpscopeError as error:
        raise UlpscopeError(f"in {name!r:.80}, {error}" if name else str(error)) from error


def from_json(tree: Any, dtype: np.dtype | None) -> Array | dict[str, Array]:
    if _is_array(tree):
        return _json_array("", tree, dtype)
    return {name: _json_array(name, value, dtype) for name, value in named(tree, _is_array).items()}
