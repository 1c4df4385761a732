"""From one line to an ApiCall, in one pass. Nothing in the line is evaluated or looked up."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._common import text
from ulpscope._common.errors import UlpscopeError

MAX_LINE = 100_000
MAX_DEPTH = 32
MAX_DIGITS = 40

_SPACE = re.compile(r"\s+")
_NAME = re.compile(r"[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*", re.A)
_KEYWORD = re.compile(r"([A-Za-z_]\w*)\s*=", re.A)
_NUMBER = re.compile(r"[-+]?(?:(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|(?:math\.|numpy\.|np\.)?(inf|nan)\b)", re.A)
_STRING = re.compile(r""""((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'""", re.S)
_WORD = re.compile(r"[\w.:]+", re.A)
_SCALAR = re.compile(r"(?:numpy\.|np\.)(float(?:16|32|64)|u?int(?:8|16|32|64)|bool_?)|(float)")
_CONSTANTS = {"True": True, "False": False, "None": None, "Ellipsis": ...}
_CONSTANTS |= {f"{home}.{truth}_": truth for home in ("np", "numpy") for truth in (True, False)}
_LABELLED = ("Dtype", "VarType", "Place", "type")
_TENSOR = ("shape", "dtype", "place", "is_contiguous", "strides")


@dataclass(frozen=True)
class Symbol:
    """Dtype(float16), VarType(int32), Place(gpu:0) or type(numpy.int32); paddle.float32 has no `kind`."""

    kind: str
    name: str


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: str
    place: Any = None
    is_contiguous: Any = True
    strides: Any = None


@dataclass(frozen=True)
class ApiCall:
    """A parsed line. It prints in the format's own spelling."""

    api: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def __str__(self) -> str:
        parts = [*map(written, self.args), *(f"{key}={written(each)}" for key, each in self.kwargs.items())]
        return f"{self.api}({''.join(f'{part}, ' for part in parts)})"


def written(value: Any) -> str:
    if isinstance(value, Tensor):
        rest = (name for name in _TENSOR[2:] if getattr(value, name) is not getattr(Tensor, name))
        extra = "".join(f",{name}={written(getattr(value, name))}" for name in rest)
        return f"Tensor({list(value.shape)},{written(value.dtype)}{extra})"
    if isinstance(value, Symbol):
        return f"{value.kind}({value.name})" if value.kind else value.name
    if isinstance(value, list | tuple):
        items = "".join(f"{written(item)}," for item in value)
        return f"list[{items}]" if isinstance(value, list) else f"tuple({items})"
    if isinstance(value, slice):
        return f"slice({written(value.start)},{written(value.stop)},{written(value.step)})"
    if isinstance(value, complex):
        return f"complex({written(value.real)},{written(value.imag)})"
    if isinstance(value, str):
        return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return repr(value).replace("inf", "math.inf")


def dtype_name(value: Any) -> str | None:
    if isinstance(value, Symbol):
        return value.name.rpartition(".")[2]
    return value if isinstance(value, str) else None


class Unparsed(UlpscopeError):
    def __init__(self, column: int, cause: str) -> None:
        super().__init__(f"Column {column}: {cause}.")
        self.reason = f"column {column}: {cause}"


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


class _Reader:
    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0

    def error(self, cause: str, at: int | None = None) -> UlpscopeError:
        return Unparsed((self.at if at is None else at) + 1, cause)

    def expected(self, what: str) -> UlpscopeError:
        found = self.text[self.at : self.at + 12]
        return self.error(f"expected {what}, but {f'found {found!r}' if found else 'the line ends'}")

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Every step also passes the spaces after it."""
        if found := pattern.match(self.text, self.at):
            self.skip(found.end())
        return found

    def skip(self, to: int) -> None:
        self.at = spaces.end() if (spaces := _SPACE.match(self.text, to)) else to

    def take(self, mark: str) -> bool:
        if found := self.text.startswith(mark, self.at):
            self.skip(self.at + len(mark))
        return found

    def items(self, end: str, depth: int, keywords: bool = False) -> tuple[list[Any], dict[str, Any]]:
        if depth > MAX_DEPTH:
            raise self.error(f"brackets nest more than {MAX_DEPTH} deep")
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        while not self.take(end):
            if not (keywords and (key := self.match(_KEYWORD))):
                args.append(self.value(depth))
                # The tool writes a NumPy array as numbers between spaces, and reads each as an argument.
                after_space = self.text[self.at - 1] == " "
                if _is_number(args[-1]) and after_space and _NUMBER.match(self.text, self.at):
                    continue
            elif key[1] in kwargs:
                raise self.error(f"{key[1]:.40} is given twice", key.start())
            else:
                kwargs[key[1]] = self.value(depth)
            if not (self.take(",") or self.text.startswith(end, self.at)):
                raise self.expected(f"',' or {end!r}")
        return args, kwargs

    def value(self, depth: int) -> Any:
        start = self.at
        if found := self.match(_NUMBER):
            if found[3] == "nan":
                return math.nan
            if found[3] == "inf":
                return -math.inf if found[0].startswith("-") else math.inf
            if found[2] or "." in found[1]:
                return float(found[0])
            if len(found[1]) > MAX_DIGITS:
                raise self.error(f"an integer has more than {MAX_DIGITS} digits", start)
            return int(found[0])
        if found := self.match(_STRING):
            # The tool writes strings as they are, so any other backslash is an ordinary character.
            return re.sub(r"""\\(["'\\])""", r"\1", found[0][1:-1])
        if self.text.startswith(("'", '"'), start):
            raise self.error("this string never ends")
        if self.take("..."):
            return ...
        name = found[0] if (found := self.match(_NAME)) else ""
        if name in ("", "list") and self.take("["):
            return self.items("]", depth + 1)[0]
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if self.take("("):
            return self.symbol(name) if name in _LABELLED else self.built(name, depth + 1, start)
        if name.startswith(("paddle.", "numpy.")):
            return Symbol("", name)
        self.at = start
        raise self.expected("a value")

    def symbol(self, kind: str) -> Symbol:
        if not (word := self.match(_WORD) or self.match(_STRING)):
            raise self.expected("a name")
        if not self.take(")"):
            raise self.expected("')'")
        if not _WORD.fullmatch(name := word[0].strip("'\"")):
            raise self.error("expected a name", word.start())
        return Symbol(kind, name)

    def built(self, name: str, depth: int, start: int) -> Any:
        args, kwargs = self.items(")", depth, keywords=name == "Tensor")
        if name in ("", "tuple"):
            return tuple(args)
        if name == "Tensor":
            return self.tensor(args, kwargs, start)
        if name == "slice" and 1 <= len(args) <= 3:
            return slice(*args)
        if name == "complex" and len(args) <= 2 and all(map(_is_number, args)):
            return complex(*args)
        if name == "paddle.Size" and len(args) == 1 and isinstance(args[0], list):
            return args[0]
        if (scalar := _SCALAR.fullmatch(name)) and len(args) == 1:
            number = float(args[0]) if args[0] in ("inf", "-inf", "nan") else args[0]
            if _is_number(number) and "float" in name:
                with ieee():
                    return np.array(float(number)).astype(scalar[1] or float).item()
            if isinstance(number, int):
                return bool(number) if "bool" in name else int(number)
        known = scalar or name in ("slice", "complex", "paddle.Size")
        cause = "cannot take these arguments" if known else "is not part of the format"
        raise self.error(f"{name:.40}(...) {cause}", start)

    def tensor(self, args: list[Any], kwargs: dict[str, Any], start: int) -> Tensor:
        fields = dict(zip(_TENSOR, args, strict=False)) | kwargs
        if len(fields) < len(args) + len(kwargs) or not {*fields} <= {*_TENSOR}:
            raise self.error(f"a Tensor takes {', '.join(_TENSOR)}, each at most once", start)
        shape, dtype = fields.pop("shape", None), dtype_name(fields.pop("dtype", None))
        if not isinstance(shape, list | tuple) or any(type(n) is not int for n in shape) or dtype is None:
            raise self.error('a Tensor needs a list of lengths and a dtype, as in [2, 3],"float32"', start)
        return Tensor(tuple(shape), dtype, **fields)


def parse(text: str) -> ApiCall:
    """The call on one line. Unparsed names the column and the cause."""
    reader = _Reader(text)
    if len(text) > MAX_LINE:
        raise reader.error(f"the line is longer than {MAX_LINE:,} characters", MAX_LINE)
    reader.skip(0)
    if not (api := reader.match(_NAME)):
        raise reader.expected("a name such as paddle.abs")
    if not reader.take("("):
        raise reader.expected("'('")
    args, kwargs = reader.items(")", 1, keywords=True)
    if reader.at < len(text):
        raise reader.expected("the end of the line")
    return ApiCall(api[0], tuple(args), kwargs)


def case_lines(source: text.Source) -> Iterator[tuple[int, str]]:
    """Each line that is neither blank nor a comment, with its number. `parse` refuses one that was cut."""
    found = False
    with text.reading(source.name), source.open() as stream:
        for number, (line, _) in enumerate(text.lines(text.decoded(stream), MAX_LINE + 1), 1):
            # Files that were joined keep a byte order mark at each seam.
            case = line if len(line) > MAX_LINE else line.lstrip("\ufeff").strip()
            if case and not case.lstrip().startswith("#"):
                found = True
                yield number, case
        if not found:
            raise UlpscopeError("it holds no case, only blank lines and comments")
