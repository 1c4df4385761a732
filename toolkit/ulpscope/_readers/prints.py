"""Arrays as NumPy, torch, Paddle and JAX print them."""

import re
from typing import Any

import numpy as np

from ulpscope._arrays.formats import DTYPES
from ulpscope._common.errors import UlpscopeError

from .limits import Entries, check_depth, check_shape, flattened
from .numbers import is_number, skipped, stated_dtype, to_values

_CALL = re.compile(
    r"(?<![\w])(?:(array|tensor|Tensor|Array|DeviceArray|matrix)|(?:np|numpy)\.(\w{3,12}))"
    r"\(\s{0,200}(?=\[|shape=|[-+.(]?[\d.]+(?:[eE][-+]?\d+)?(?:[-+][\d.e+-]+j\)?)?[,)]|-?nan|-?inf|True|False)"
)
_MARGIN = re.compile(r"^(?:E(?= )|>+(?= )|(?:\d+|(?:Out)?\[(?:rank)?\d+\]):(?=\s))", re.M)
_TOKEN = re.compile(r"[\[\]]|[^\s,\[\]]+")
_DTYPE = re.compile(r"dtype=(?:dtype\()?['\"]?([\w.<>|=]{1,40})")
_SHAPE = re.compile(r"(?:shape|size)=[(\[]([\d, ]{0,400})[)\]]")
_KNOWN = re.compile(r"\b(?:dtype|device|place|shape|size|requires_grad|weak_type)=(?:\w*[(\[][^)\]]*|[^,]*)")
_INDEXED = re.compile(r"\s*(\w{1,99})((?:\[\d{1,18}\])+) *= *([^\s;]+);?\s*")
_WHOLE = re.compile(r"-?\d+|True|False")
_ELIDED = (
    "the print leaves elements out ('...'). Save the array with np.save, or print all of it after "
    "np.set_printoptions(threshold=sys.maxsize) or torch.set_printoptions(profile='full')"
)


def is_printed(text: str) -> bool:
    is_list = re.match(r"\s*(?:\[rank\d+\]:\s*)?\[\s*(?:[\[\]\d.+(-]|nan|inf|true|false)", text, re.I)
    return bool(is_list or ("(" in text and (_CALL.search(text) or "masked_array(" in text)))


def indexed(text: str, dtype: np.dtype | None) -> Entries | None:
    """Lines such as `out[0][1] = 0.5`, as a loop in C prints them. None for other text."""
    if not _INDEXED.match(text):
        return None
    lines = [_INDEXED.fullmatch(line) for line in text.split("\n") if line.strip()]
    found = [each for each in lines if each and is_number(each[3])]
    indices = [tuple(map(int, re.findall(r"\d+", each[2]))) for each in found]
    shape = tuple(n + 1 for n in indices[-1]) if indices else ()
    is_whole = len({each[1] for each in found}) == 1 and len(lines) == len(found) == check_shape(shape, 1)
    if not is_whole or indices != list(np.ndindex(shape)):
        raise UlpscopeError("its lines are not one array's NAME[INDEX] = NUMBER, with every index in order")
    return {"": to_values([each[3] for each in found], "table", None, dtype).reshape(shape)}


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
                line = text.count("\n", 0, match.start()) + 1
                raise UlpscopeError(f"{token!r:.40} on line {line} of the array is no number")
            stack[-1].append(token)
    if len(stack) > 1:
        raise UlpscopeError("it is truncated: a bracket is never closed")
    return stack[0], end


def pasted(text: str, dtype: np.dtype | None) -> Entries:
    if "masked_array(" in text:
        raise UlpscopeError("it is a masked array, whose print hides values. Save its data and its mask")
    text = _MARGIN.sub("", text)
    if "j" in text:
        # NumPy pads between the parts of a complex number.
        text = re.sub(r"(?<=[\d.nf]) +(?=[+-][^\s,\[\]]{1,60}j)", "", text)
    call = None if text.lstrip().startswith("[") else _CALL.search(text)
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
    tokens, shape = flattened(tree)
    stated = None
    if name := (found[1] if (found := _DTYPE.search(options)) else call and call[2]):
        stated = stated_dtype(name)
    elif call and dtype is None and not all(map(_WHOLE.fullmatch, tokens or ".")):
        # Each library leaves out only its default.
        real, complex_ = ("float32", "complex64") if call[1] == "tensor" else ("float64", "complex128")
        stated = DTYPES[complex_ if any("j" in token for token in tokens) else real]
    if claimed := _SHAPE.search(options):
        shape = tuple(map(int, re.findall(r"\d+", claimed[1])))
        if check_shape(shape, 1) != len(tokens):
            raise UlpscopeError(f"it claims the shape {shape}, but prints {len(tokens):,} values")
    # The array's own text is blanked, so that the lines keep their numbers.
    start, stop = call.start() if call else 0, len(text) - len(rest)
    inside = len(options) - len(head)
    around = (
        text[:start] + "\n" * text.count("\n", start, stop) + _KNOWN.sub("", rest[:inside]) + rest[inside:]
    )
    others = skipped(enumerate(around.split("\n"), 1), "stands beside the printed array")
    return {"": to_values(tokens, "pasted", stated, dtype).reshape(shape)} | others
