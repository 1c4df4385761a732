"""Compares two files, folders or pasted texts, for the command line and the notebook."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ulpscope._arrays.blocks import blocks, release
from ulpscope._arrays.formats import Array
from ulpscope._common.errors import UlpscopeError, UlpscopeWarning
from ulpscope._common.text import Source, unreadable
from ulpscope._compare.compare import compare
from ulpscope._compare.comparison import Comparison
from ulpscope._readers import arrays
from ulpscope._readers.binary import Arrays

from .load import saved_result


def arrays_in(source: Source, dtype: Any, shape: Any, as_written: bool = False) -> Arrays:
    """With `as_written`, printed digits count as exact."""
    if (saved := saved_result(source)) is not None:
        cause = (
            f"it is a saved {type(saved).__name__}, not arrays. Open it with `us.explore({source.name!r})`"
        )
        raise unreadable(source.name, cause)
    found = arrays.read_arrays(source, dtype, shape)
    if not as_written:
        return found
    return {key: np.asarray(x) for key, x in found.items()} if isinstance(found, dict) else np.asarray(found)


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
    """The readers' warnings become notes of the comparison, so that a report has them too."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UlpscopeWarning)
        sides = [
            arrays_in(dataclasses.replace(source, mapped=True), dtype, shape, as_written)
            for source, dtype in zip(sources, dtypes, strict=True)
        ]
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
        (sides[i],) = named.values()
    notes += _check_bits(sources, sides, dtypes)
    notes += _hints(*map(arrays.by_name, sides))
    with warnings.catch_warnings():
        # The same remarks are among the comparison's notes.
        warnings.simplefilter("ignore", UlpscopeWarning)
        result = compare(*sides, **limits)
    return dataclasses.replace(result, notes=(*notes, *result.notes))
