"""Where a running call stands in its source file."""

import ast
import functools
import hashlib
import itertools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType, FrameType

# The line and the UTF-8 column where a call ends. No two calls share them, as they may share a start.
End = tuple[int | None, int | None]


@functools.lru_cache(maxsize=1024)
def _end(code: CodeType, offset: int) -> End:
    _, line, _, column = next(itertools.islice(code.co_positions(), offset // 2, None))
    return line, column


def call_end(frame: FrameType) -> End:
    """The end of the call that `frame` is making."""
    return _end(frame.f_code, frame.f_lasti)


def _is_call_of(node: ast.Call, *names: str) -> bool:
    return bool(node.args) and getattr(node.func, "attr", getattr(node.func, "id", "")) in names


def _required(test: ast.expr) -> Iterator[ast.Call]:
    """The calls that must return true if `test` is to be true."""
    match test:
        case ast.BoolOp(op=ast.And(), values=parts):
            for part in parts:
                yield from _required(part)
        case ast.Call(args=[ast.GeneratorExp(elt=each) | ast.ListComp(elt=each)]) if _is_call_of(test, "all"):
            yield from _required(each)
        case ast.Call():
            yield test


def parsed(file: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse("".join(linecache.getlines(file)))


def digest(file: str) -> str:
    """A hash of the file's text, whatever its line ends."""
    return hashlib.sha256(ascii(linecache.getlines(file)).encode()).hexdigest()[:16]


@functools.cache
def _assertions(file: str) -> dict[End, range]:
    found: dict[End, range] = {}
    for node in ast.walk(parsed(file)):
        if isinstance(node, ast.Assert):
            test = node.test
        elif isinstance(node, ast.Call) and _is_call_of(node, "assertTrue", "assert_"):
            test = node.args[0]
        else:
            continue
        for call in _required(test):
            found[call.end_lineno, call.end_col_offset] = range(node.lineno, (node.end_lineno or 0) + 1)
    return found


def asserting_lines(frame: FrameType) -> range | None:
    """The lines of the assertion that fails if the call that `frame` is making returns false.

    There is none for `assert not allclose(...)` or `if allclose(...)`, where false is no failure.
    """
    return _assertions(frame.f_code.co_filename).get(call_end(frame))
