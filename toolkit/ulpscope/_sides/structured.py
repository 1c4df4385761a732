"""Masks and indices in another shape. Each keeps its meaning, or a ValueError says why it cannot.

A kernel may rely on the structure instead of reading the input, as a causal attention does. A mask that is
only roughly right would then make it look like another formula.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ulpscope._arrays.formats import Array, is_integer, widen
from ulpscope._operators.operator import Shape

# An additive mask holds zeros and one value this far below them, or several that are far below.
_MASKED, _FAR_BELOW = -100, -1e4
# Beside a bias, the masking value is this many times larger than any other.
_DWARFS = 1000
# A mask is a pattern if this share of its edges lie on lines. In a random one, two thirds do.
_ON_LINES = 0.9


def is_mask(x: Array) -> bool:
    if is_integer(x.dtype):
        return bool(((x == 0) | (x == 1)).all())
    values = widen(x).real
    zero, lowest = values == 0, values.min(initial=0)
    if np.isneginf(values).any() or (zero.any() and (zero | (values == 1)).all()):
        return True
    filled = (values == lowest) & (lowest <= _MASKED)
    if (zero | filled | (values <= _FAR_BELOW)).all():
        return True
    return bool(filled.sum() > 1 and (filled | (abs(values) < -lowest / _DWARFS)).all())


def _stretched(x: Array, shape: Shape) -> Array:
    return x[np.ix_(*(np.arange(m) * n // max(m, 1) for n, m in zip(x.shape, shape, strict=True)))]


def _diagonals(shape: Shape) -> Array:
    return np.arange(shape[-1]) - np.arange(shape[-2])[:, None]


def _band(shape: Shape, low: float, high: float) -> Array:
    return (low <= _diagonals(shape)) & (_diagonals(shape) <= high)


def _shift(old: Shape, new: Shape, low: float, high: float, on_scores: bool) -> int | None:
    """How far a band's diagonals move: with the top left corner, or the bottom right. None if neither."""
    extra, new_extra = old[-1] - old[-2], new[-1] - new[-2]
    if extra == new_extra or (low, high) == (-math.inf, math.inf) or (on_scores and not extra):
        return 0
    if not extra:
        raise ValueError(
            f"this square mask would become {new[-2]}x{new[-1]}, where its diagonal could start at either "
            "corner (if it should stay square, give one shape per input)"
        )
    # A causal mask or a window ends on the corner's diagonal, or is centred on it, or else ends beside it.
    for places in ((high, low, (low + high) / 2), (high + 1, low - 1)):
        if 0 in places or extra in places:
            return 0 if 0 in places else new_extra - extra
    return None


def _as_band(kept: Array, shape: Shape, on_scores: bool) -> Array | None:
    """In the new shape, if `kept` is a causal mask or a window, less any padded rows and columns."""
    reached = np.broadcast_to(_diagonals(kept.shape), kept.shape)[kept]
    for low, high in itertools.product((-math.inf, reached.min()), (math.inf, reached.max())):
        band = _band(kept.shape, low, high)
        # A row or column that lies outside the band anyway is no padding.
        rows, columns = (kept.any(axis, keepdims=True) | ~band.any(axis, keepdims=True) for axis in (-1, -2))
        if not (kept == band & rows & columns).all():
            continue
        if (shift := _shift(kept.shape, shape, low, high, on_scores)) is not None:
            return _band(shape, low + shift, high + shift) & _stretched(np.asarray(rows & columns), shape)
    return None


def _is_pattern(masked: Array) -> bool:
    """Whether its edges form diagonals, or the blocks of a square. Stretching would bend or move those."""
    edges = np.diff(masked.reshape(-1, *masked.shape[-2:]).astype(np.int8))
    around, (rows, columns) = np.pad(edges, ((0, 0), (1, 1), (1, 1))), edges.shape[1:]
    above, below, before, after = (
        (edges != 0) & (edges == around[:, i : i + rows, j : j + columns])
        for i, j in ((0, 1), (2, 1), (0, 0), (2, 2))
    )
    on_lines = (above | below | before | after).sum() > _ON_LINES * np.count_nonzero(edges)
    return bool(on_lines and ((before & after).any() or rows == columns + 1))


def _mask(x: Array, shape: Shape, on_scores: bool) -> Array:
    values, resized = np.unique(x), _stretched(x, shape)
    if not resized.size or x.shape[-2:] == shape[-2:] or len(values) < 2:
        return resized
    if x.ndim > 1 and min(x.shape[-2:]) > 1:
        # Either value may mean "attend". The one that the last query has for the first key is likelier.
        readings = sorted(
            itertools.permutations(values[:2]), key=lambda pair: pair[0] != x[..., -1, 0].flat[0]
        )
        for kept, hidden in readings if len(values) == 2 else ():
            if (band := _as_band(x == kept, shape, on_scores)) is not None:
                resized, values = np.where(band, kept, hidden), np.array([hidden])
                break
        else:
            if _is_pattern(x == values[0]):
                raise ValueError("this mask has a pattern other than a causal one, a window or padding")
    for value in values if shape[-1] > 1 else ():
        if (resized == value).all(-1).any() and not (x == value).all(-1).any():
            raise ValueError(f"a row of this mask would be all {value}, as none of the example's is")
    return resized


def _counts_rows_of(mask: Array, x: Array) -> bool:
    if not mask.ndim or mask.size != x.size * mask.shape[-1] or not is_mask(mask):
        return False
    return any(np.array_equal((mask == value).sum(-1).ravel(), x.ravel()) for value in np.unique(mask))


def _indices(x: Array, shape: Shape, arrays: Sequence[Array], shapes: Sequence[Shape]) -> Array:
    """They are taken to point into the shortest axis that holds them, and wrap around if that shrinks."""
    inputs = list(zip(arrays, shapes, strict=True))
    axes = [pair for old, new in inputs for pair in zip(old.shape, new, strict=False)]
    if x.ndim == 1 and any(m != n == x.max() and n not in x.shape for n, m in axes):
        raise ValueError(f"it holds lengths or offsets that end with an axis of {x.max()}, which changes")
    if any(old.shape[-1:] != new[-1:] and _counts_rows_of(old, x) for old, new in inputs):
        raise ValueError("it holds the lengths of a padding mask that changes")
    resized, length = _stretched(x, shape), x.shape[-1]
    if length > 3 and (np.sort(x) == np.arange(length)).all():
        # A permutation stays one.
        resized = np.argsort(np.argsort(resized, kind="stable")).astype(x.dtype)
    *_, room = min(((n in x.shape, n, m) for n, m in axes if n > x.max()), default=[0])
    wraps = 0 < room <= x.max()
    steps = np.diff(widen(x))
    rises = (steps > 0).all() or (length > 4 and (steps == 1).mean() > 0.5) if length > 2 else False
    if rises and (wraps or length != shape[-1]):
        raise ValueError("it holds rising positions or offsets")
    return np.where(resized > 0, resized % room, resized) if wraps else resized


def followed(index: int, arrays: Sequence[Array], shapes: Sequence[Shape]) -> Array:
    """The scalar, mask or indices at `index` among the example's `arrays`, for inputs of `shapes`."""
    x, shape = arrays[index], shapes[index]
    if x.shape == shape and (not x.ndim or is_mask(x)):
        return x.copy()
    if x.ndim != len(shape) or not x.size:
        raise ValueError("it is empty, or has another number of axes")
    if not is_mask(x):
        return _indices(x, shape, arrays, shapes)
    # A mask that lies over the only matrix of data is read element by element.
    data = [each.shape[-2:] for each in arrays if each.ndim > 1 and not is_mask(each)]
    return _mask(x, shape, on_scores=data == [x.shape[-2:]])
