"""Parses numbers as programs print them."""

import contextlib
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from fractions import Fraction

import numpy as np

from ulpscope._arrays import formats
from ulpscope._arrays.formats import (
    DTYPES,
    Array,
    format_of,
    integer_range,
    is_integer,
    join_parts,
    round_to,
    widen,
)
from ulpscope._arrays.printed import printed
from ulpscope._common.errors import UlpscopeError, asking_for

from .limits import Entries, Unread
from .precision import check_holds, printing_in

# A float64 written out in full takes 1,077.
MAX_LENGTH = 1200
_DECIMAL = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[ed][+-]?[0-9]{1,4})?"
_HEX = r"0x(?:[0-9a-f]+(?:\.[0-9a-f]*)?|\.[0-9a-f]+)(?:p[+-]?[0-9]{1,5})?"
_NAN = r"(?:[qs]|\.|np\.|math\.)?nan[qs.]?(?:\(\w{0,20}\))?|1\.#(?:[qs]nan|ind)0*(?:e\+0+)?"
_INF = r"(?:\.|np\.|math\.)?inf(?:inity|\.)?|∞|1\.#inf0*(?:e\+0+)?"
_REAL = rf"(?:{_DECIMAL}f?|{_HEX}|{_NAN}|{_INF})"
_NUMBER = re.compile(rf"[+-]?{_REAL}|true|false", re.I | re.ASCII)
_COMPLEX = re.compile(rf"\(?(?:([+-]?{_REAL}) *\+?(?=[+-]))?([+-]?) *({_REAL})[ji]\)?", re.I | re.ASCII)
_WHOLE = re.compile(r"[+-]?(?:[0-9]+|0x[0-9a-f]+)|true|false")
# A digit that is no part of a name such as conv1, a value in hex, or a word that stands for a value.
_ANY_NUMBER = re.compile(r"(?<!\w)\d|\b(?:(?:[0-9a-f]{4})+|nan|inf|infinity|true|false)\b|∞", re.I)


def tidy(text: str) -> str:
    """Restore the ASCII digits, spaces and minus signs that a word processor or a chat has replaced."""
    if text.isascii():
        return text
    # NFKC would also turn an exponent's superscript into digits.
    plain = {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)} | {0x2212: "-", 0x2013: "-"}
    spaces = {ord(char): " " for char in set(text) if unicodedata.category(char) == "Zs"}
    return text.translate(plain | spaces | {0xFEFF: "", 0x200B: ""})


def is_number(token: str) -> bool:
    return len(token) <= MAX_LENGTH and bool(_NUMBER.fullmatch(token) or _COMPLEX.fullmatch(token))


def skipped(lines: Iterable[tuple[int, str]], why: str) -> Entries:
    """Those of the numbered lines that hold a number."""
    found = ((n, text.strip()) for n, text in lines if _ANY_NUMBER.search(text))
    return {f"line {n}": Unread(f"{text!r:.60} {why}", text) for n, text in found}


def stated_dtype(name: str) -> np.dtype:
    bare = name.removesuffix("_").removeprefix("np.").removeprefix("jnp.")
    # NumPy reads far more as a dtype, and warns about some of it.
    if re.fullmatch(r"[<>=|]?[biufc][0-9]{1,2}", bare) or bare.rpartition(".")[2] in DTYPES:
        with contextlib.suppress(UlpscopeError):
            return formats.as_dtype(bare)
    raise UlpscopeError(f"its dtype {name} is not supported")


def _spelled(token: str) -> str:
    """A real number in lower case, as `float` or `float.fromhex` reads it."""
    if "nan" in token or "ind" in token:
        return "nan"
    if "inf" in token or "∞" in token:
        return "-inf" if token[0] == "-" else "inf"
    if token in ("true", "false"):
        return str(int(token == "true"))
    return token if "x" in token else token.removesuffix("f").replace("d", "e")


def _float(token: str) -> float:
    try:
        return float.fromhex(token) if "x" in token else float(token)
    except OverflowError:
        return math.inf


def _parts(token: str) -> tuple[str, str]:
    match = _COMPLEX.fullmatch(token)
    return (match[1] or "0", match[2] + match[3]) if match else (token, "0")


def _rounded(tokens: list[str], dtype: np.dtype) -> Array:
    form, wide = format_of(dtype), np.fromiter(map(_float, tokens), np.float64, len(tokens))
    values = widen(form.round(wide))
    if form.precision < 53:
        # The float64 is a tie only because it was rounded itself, so the decimal decides.
        for i in np.flatnonzero(np.abs(wide) / form.ulp(wide) % 1 == 0.5):
            if "x" not in tokens[i]:
                size = form.round_ratio(*Fraction(tokens[i]).as_integer_ratio())[0]
                values[i] = math.copysign(size, wide[i])
    for i in np.flatnonzero(~(np.isfinite(values) if form.has_inf else form.spans(wide))):
        if tokens[i] != str(values[i]):
            raise UlpscopeError(f"{tokens[i]:.40} is beyond the range of {form.name}")
    return values


def _integers(tokens: Sequence[str], dtype: np.dtype | None) -> Array:
    values = [int(token, 16 if "x" in token else 10) for token in tokens]
    low, high = min(values, default=0), max(values, default=0)
    dtype = dtype or np.dtype(np.uint64 if high >= 2**63 else np.int64)
    least, most = integer_range(dtype)
    if low < least or high > most:
        raise UlpscopeError(f"the integer {low if low < least else high!s:.40} does not fit {dtype}")
    return np.array(values, dtype)


def to_values(
    tokens: Sequence[str], style: str, stated: np.dtype | None, asked: np.dtype | None, columns: int = 1
) -> Array:
    """A flat array from tokens that pass `is_number`. The `stated` dtype wins over the `asked` one."""
    tokens, dtype = [token.lower() for token in tokens], stated or asked
    if tokens and all(map(_WHOLE.fullmatch, tokens)):
        if dtype is None and {*tokens} <= {"true", "false"}:
            dtype = DTYPES["bool"]
        if dtype is None or is_integer(dtype):
            return _integers(list(map(_spelled, tokens)), dtype)
        if all("x" in token for token in tokens) and dtype.itemsize <= 8 and dtype.kind != "c":
            return _integers(tokens, np.dtype(f"u{dtype.itemsize}")).view(dtype)
        if stated is None and formats.is_storage_only(dtype):
            raise UlpscopeError(
                f"its integers could be {dtype} values or their bits. Write values with a point, bits in hex"
            )
    elif dtype is not None and is_integer(dtype):
        if wrong := next((each for each in tokens if not _WHOLE.fullmatch(re.sub(r"\.0*$", "", each))), None):
            raise UlpscopeError(f"{wrong:.40} is no integer, so it cannot be read as {dtype}")
        return _integers([_spelled(token.partition(".")[0]) for token in tokens], dtype)
    is_complex = any(token.endswith(("j", "i", "j)", "i)")) for token in tokens)
    if is_complex and dtype is not None and dtype.kind != "c":
        raise UlpscopeError(f"its complex numbers cannot be read as {dtype}")
    typed, dtype = dtype is not None, dtype or DTYPES["complex128" if is_complex else "float64"]
    if dtype.kind == "c":
        tokens = [part for token in tokens for part in _parts(token)]
    tokens = [
        token if token[-1].isdigit() and "d" not in token and "#" not in token else _spelled(token)
        for token in tokens
    ]
    values = _rounded(tokens, dtype)
    for i in np.flatnonzero(np.abs(values) >= 2.0**53) if not typed else ():
        if tokens[i].lstrip("+-").isdigit() and int(tokens[i]) != int(values[i]):
            cause = f"it mixes fractions with the integer {tokens[i]:.40}, which no float64 holds"
            raise asking_for(f"{cause}. If all are floats, say so with", "dtype")
    array = join_parts(values[::2], values[1::2], dtype) if dtype.kind == "c" else round_to(values, dtype)
    if stated is None and typed:
        check_holds(tokens, values, dtype)
    printing = printing_in(tokens, style, typed, dtype.kind == "c", columns)
    return array if printing is None else printed(array, printing)
