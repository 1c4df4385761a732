"""Compares two files, folders or pasted texts, for the command line and the notebook."""

import contextlib
import dataclasses
import hashlib
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ulpscope._arrays.blocks import blocks, release
from ulpscope._arrays.formats import Array
from ulpscope._common.errors import UlpscopeError, UlpscopeWarning
from ulpscope._common.result import printable
from ulpscope._common.text import Source, unreadable
from ulpscope._compare.compare import compare
from ulpscope._compare.comparison import Comparison
from ulpscope._readers import arrays
from ulpscope._readers.binary import Arrays
from ulpscope._readers.limits import Unread

from .load import saved_result


def contents_of(source: Source, dtype: Any, shape: Any) -> tuple[Arrays, dict[str, Unread]]:
    if (saved := saved_result(source)) is not None:
        cause = (
            f"it is a saved {type(saved).__name__}, not arrays. Open it with `us.explore({source.name!r})`"
        )
        raise unreadable(source.name, cause)
    return arrays.read_arrays(source, dtype, shape)


def arrays_in(source: Source, dtype: Any, shape: Any) -> Arrays:
    found, unread = contents_of(source, dtype, shape)
    arrays.warn_unread(source, unread)
    return found


def _as_written(found: Arrays) -> Arrays:
    return {key: np.asarray(x) for key, x in found.items()} if isinstance(found, dict) else np.asarray(found)


def _is_identical(own: Unread, other: Unread | None) -> bool:
    if other is None or own.content is None:
        return False
    if isinstance(own.content, Path) and isinstance(other.content, Path):
        with contextlib.suppress(OSError), own.content.open("rb") as x, other.content.open("rb") as y:
            return hashlib.file_digest(x, "sha256").digest() == hashlib.file_digest(y, "sha256").digest()
        return False
    return bool(own.content == other.content)


def _with_unread(result: Comparison, actual: dict[str, Unread], expected: dict[str, Unread]) -> Comparison:
    """What is no array counts as checked only if both sides hold the very same."""
    same = {name: None for name, x in actual.items() if _is_identical(x, expected.get(name))}
    unchecked = [
        printable(f"in {role}, {line}")
        for role, own in (("actual", actual), ("expected", expected))
        for line in arrays.described({name: x for name, x in own.items() if name not in same})
    ]
    notes, problems = list(result.notes), list(result.problems)
    if same:
        listed = ", ".join([*same][:8]) + (f" and {len(same) - 8:,} more" if len(same) > 8 else "")
        notes.append(f"not read as arrays, but identical on both sides: {listed}")
    for name in (name for name in actual if name in expected):
        a, e = actual[name].columns, expected[name].columns
        if a and e and a != e:
            text = f"{name}: {', '.join(a)!r:.80} and {', '.join(e)!r:.80}"
            if ({*a} & {*e}) - {x for x, y in zip(a, e, strict=False) if x == y}:
                problems.append(f"the columns are in different orders ({text})")
            else:
                notes.append(f"the columns have different names, and are matched by position ({text})")
    changes: dict[str, Any] = {
        "notes": tuple(notes),
        "problems": tuple(problems),
        "unchecked": tuple(unchecked),
    }
    return dataclasses.replace(result, ok=result.ok and not problems, **changes)


def _same_bits(x: Array, y: Array) -> bool:
    if x.shape != y.shape:
        return False
    for _, index in blocks(x.shape, 2**20):
        if not np.array_equal(x[index], y[index]):
            return False
        release(x[index])
        release(y[index])
    return True


def _check_bits(sources: Sequence[Source], sides: Sequence[Arrays], dtypes: Sequence[Any]) -> list[str]:
    """Refuse uint16 arrays with no dtype given, which may be bfloat16, unless their bits are equal."""
    notes = []
    for source, own, other, dtype in zip(sources, sides, sides[::-1], dtypes, strict=True):
        for name in arrays.maybe_bits(own) if dtype is None else ():
            x, y = arrays.by_name(own)[name], arrays.by_name(other).get(name)
            if y is not None and not (x.dtype == y.dtype and _same_bits(x, y)):
                raise arrays.bits_doubt(source, name)
            notes = ["uint16 may be bfloat16 bits, which the dtype bfloat16 would read as values"]
    return notes


def _hints(actual: dict[str, Array], expected: dict[str, Array]) -> list[str]:
    """Notes on the usual reasons why shapes or names do not match."""
    pairs = [(x, expected[name]) for name, x in actual.items() if name in expected]
    apart = [(a.shape, e.shape) for a, e in pairs if a.shape != e.shape and a.size == e.size]
    hints = []
    if any(len(a) == 2 and a == e[::-1] for a, e in apart):
        hints.append("a shape is the other's transpose, as a Linear weight is in Paddle and torch")
    elif apart:
        hints.append("the sizes agree; raw bits and text can be given a shape")
    for role, own, other in (("actual", actual, expected), ("expected", expected, actual)):
        for name in [name for name in own if name not in other][:20]:
            cuts = (i + 1 for i, char in enumerate(name) if char in "./")
            if cut := next((i for i in cuts if name[i:] in other and name[i:] not in own), None):
                return [*hints, f"names of {role} would match without the prefix {name[:cut]!r}"]
    return hints


def compare_files(
    sources: Sequence[Source], dtypes: Sequence[Any], shape: Any, as_written: bool = False, **limits: Any
) -> Comparison:
    """The readers' warnings become notes of the comparison, so that a report has them too.

    With `as_written`, printed digits count as exact.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UlpscopeWarning)
        contents = [
            contents_of(dataclasses.replace(source, mapped=True), dtype, shape)
            for source, dtype in zip(sources, dtypes, strict=True)
        ]
    sides = [_as_written(found) if as_written else found for found, _ in contents]
    unread = [rest for _, rest in contents]
    notes = [str(each.message).rstrip(".") for each in caught if each.category is UlpscopeWarning]
    for dtype in dict.fromkeys(dtypes):
        arrays.check_used(dtype, shape, [source.name for source in sources], sides)
    if isinstance(sides[0], dict) != isinstance(sides[1], dict):
        i = isinstance(sides[1], dict)
        named = arrays.by_name(sides[i])
        if len(named) > 1:
            raise UlpscopeError(
                f"{sources[i].name} holds {len(named):,} named arrays, but {sources[not i].name} holds one "
                "without a name."
            )
        ((name, sides[i]),) = named.items()
        unread[i] = {key.removeprefix(f"{name}/"): x for key, x in unread[i].items()}
    else:
        for own, rest, other in zip(sides, unread, unread[::-1], strict=True):
            # What the other side holds unread is not missing there.
            for name in [name for name, x in other.items() if not x.columns]:
                if isinstance(own, dict) and own.pop(name, None) is not None:
                    rest[name] = Unread("the other side's is not read as an array")
    notes += _check_bits(sources, sides, dtypes)
    notes += _hints(*map(arrays.by_name, sides))
    with warnings.catch_warnings():
        # The same remarks are among the comparison's notes.
        warnings.simplefilter("ignore", UlpscopeWarning)
        result = compare(*sides, **limits)
    result = dataclasses.replace(result, notes=(*dict.fromkeys(notes), *result.notes))
    return _with_unread(result, *unread)
