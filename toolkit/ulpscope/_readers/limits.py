"""What every array reader refuses, and the walks over nested lists and dictionaries that enforce it."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ulpscope._arrays.convert import MAX_NESTING
from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import printable

MAX_TEXT = 2**27
MAX_UNPACKED = 2**30
MAX_ARRAYS = 100_000


class NoNumbers(UlpscopeError):
    """A file or an entry is intact, but is no array that can be read. What lies beside it is still read."""


class Unread(NamedTuple):
    """A file, entry or line that gave no array. Readers return it in its place, and drop nothing."""

    why: str
    # The file's path, or a value that is equal only for equal content. None equals nothing.
    content: Any = None
    # The cells of a table's header, if they hold no number.
    columns: tuple[str, ...] = ()


# By name, which is "" for an array that has none.
Entries = dict[str, Any]


def attempt(read: Callable[[], Any], content: Any = None) -> Any:
    try:
        return read()
    except UlpscopeError as error:
        # The one text serves Python and the shell, so it names the option for both.
        flag = f" or {error.shell.split()[-1]}" if error.shell else ""
        return Unread((str(error).rstrip(".") + flag).rstrip("."), content)


def check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise UlpscopeError(f"it is nested more than {MAX_NESTING} deep")


def check_shape(shape: Iterable[int], itemsize: int) -> int:
    """The bytes that `shape` needs."""
    shape = tuple(shape)
    check_depth(len(shape))
    if any(n < 0 for n in shape) or math.prod(n or 1 for n in shape) >= 2**56:
        raise UlpscopeError(f"it claims the impossible shape {shape!r:.80}")
    return math.prod(shape) * itemsize


def flattened(value: Any) -> tuple[list[Any], tuple[int, ...]]:
    """The items of nested lists, and their shape."""
    level = [value]
    shape: list[int] = []
    while level and any(isinstance(item, list) for item in level):
        if not all(isinstance(item, list) and len(item) == len(level[0]) for item in level):
            raise UlpscopeError(f"its rows differ in length at depth {len(shape) + 1}, so it is no array")
        shape.append(len(level[0]))
        check_depth(len(shape))
        level = [inner for item in level for inner in item]
    return level, tuple(shape)


def collected(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for name, value in items:
        if (name := printable(name)) in found:
            raise UlpscopeError(f"it holds two arrays named {name!r:.80}")
        found[name] = value
        if len(found) > MAX_ARRAYS:
            raise UlpscopeError(f"it holds more than {MAX_ARRAYS:,} arrays")
    return found


def named(tree: Any, is_array: Callable[[Any], bool]) -> dict[str, Any]:
    """The arrays and all other leaves of nested dictionaries and lists, with dotted names."""
    visits = 0

    def walk(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        nonlocal visits
        check_depth(len(path))
        # A checkpoint can refer to one list many times over, at no cost in size.
        if (visits := visits + 1) > 10 * MAX_ARRAYS:
            raise UlpscopeError(f"it holds more than {10 * MAX_ARRAYS:,} entries")
        if is_array(value) or not isinstance(value, Mapping | list | tuple):
            yield ".".join(path), value
            return
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            parts = key if isinstance(key, tuple) else (key,)
            # The text of nested tuples could be of any length.
            yield from walk(item, (*path, *("(...)" if isinstance(x, tuple) else str(x) for x in parts)))

    return collected(walk(tree, ()))
