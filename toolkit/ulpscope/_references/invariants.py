"""What defines a result that is not unique: a decomposition, or indices that sort or select."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ulpscope._arrays.formats import FLOATS, Array, coarsest, format_of, is_integer, widen

from . import thresholds

_MOST_ROWS = 2048
# Each eigenvalue without a vector takes an SVD to check.
_MOST_LONE_EIGENVALUES = 64


class Reading(NamedTuple):
    """One way to take a result. `residual` is relative, and `invariant` is what all valid results share."""

    name: str
    residual: float
    invariant: Array
    # For indices: they select the right values, in whatever order.
    unordered: bool = False


def _adjoint(x: Array) -> Array:
    return x.conj().swapaxes(-1, -2)


def _size(x: Array) -> Array:
    return np.abs(x).max((-2, -1), keepdims=True, initial=0)


def _off(x: Array, scale: Array | float = 1.0) -> float:
    return float(np.nan_to_num(np.abs(x) / np.where(scale == 0, 1, scale), nan=math.inf).max(initial=0))


def _skew(v: Array) -> float:
    return _off(_adjoint(v) @ v - np.eye(v.shape[-1]))


def _eigen(name: str, a: Array, v: Array, w: Array | None = None, gram: bool = False) -> Iterator[Reading]:
    """A `gram` matrix is Hermitian even where rounding hides it, so its vectors are orthonormal."""
    if a.shape[-1] != a.shape[-2] or v.shape[:-1] != a.shape[:-1] or v.shape[-1] > a.shape[-1]:
        return
    norm = np.linalg.norm(a, axis=(-2, -1), keepdims=True)
    image, lengths = a @ v, np.linalg.norm(v, axis=-2)
    w = (v.conj() * image).sum(-2) / lengths**2 if w is None else w
    basis = _skew(v) if gram or _off(a - _adjoint(a), norm) == 0 else _off(lengths - 1)
    yield Reading(
        name, max(_off(image - v * w[..., None, :], norm), basis), w / np.where(norm == 0, 1, norm)[..., 0]
    )


def _of_one(a: Array, x: Array) -> Iterator[Reading]:
    none = np.zeros(0)
    if x.shape == a.shape[:-1] and a.shape[-1] == a.shape[-2] <= _MOST_LONE_EIGENVALUES:
        shifted = a[..., None, :, :] - x[..., None, None] * np.eye(a.shape[-1])
        gaps = np.linalg.svd(shifted, compute_uv=False)[..., -1:] if np.isfinite(x).all() else np.inf
        norm = np.linalg.norm(a, axis=(-2, -1), keepdims=True)
        total = (x.sum(-1) - np.trace(a, axis1=-2, axis2=-1))[..., None, None]
        yield Reading("eigenvalues", max(_off(np.asarray(gaps), norm), _off(total, norm)), none)
    if x.ndim != a.ndim or x.shape[:-2] != a.shape[:-2]:
        return
    yield from _eigen("eigenvectors", a, x)
    if x.shape[-2] == a.shape[-2] and x.shape[-1] >= min(a.shape[-2:]):
        upper = _adjoint(x) @ a
        yield Reading(
            "the Q of a QR",
            max(_skew(x), _off(np.tril(upper, -1), _size(a)), _off(x @ upper - a, _size(a))),
            none,
        )
    gram = _adjoint(a) @ a
    if x.shape[-1] == a.shape[-1]:
        yield Reading(
            "the R of a QR",
            max(_off(np.tril(x, -1), _size(a)), _off(_adjoint(x) @ x - gram, _size(gram))),
            none,
        )
    yield from _eigen("left singular vectors", a @ _adjoint(a), x, gram=True)
    yield from _eigen("right singular vectors as rows", gram, _adjoint(x), gram=True)
    yield from _eigen("right singular vectors as columns", gram, x, gram=True)


def _of_several(a: Array, parts: Sequence[Array]) -> Iterator[Reading]:
    ranks, none = [x.ndim - a.ndim for x in parts], np.zeros(0)
    if ranks == [-1, 0] and parts[0].shape == (*a.shape[:-2], parts[1].shape[-1]):
        yield from _eigen("eigenvalues and eigenvectors", a, parts[1], parts[0])
    if ranks == [0, 0] and (*parts[0].shape[:-1], parts[1].shape[-1]) == a.shape:
        q, r = parts
        if q.shape[-1] == r.shape[-2] and r.shape[:-2] == a.shape[:-2]:
            yield Reading(
                "a QR", max(_skew(q), _off(np.tril(r, -1), _size(a)), _off(q @ r - a, _size(a))), none
            )
    if ranks == [0, -1, 0] and parts[1].shape == (*a.shape[:-2], k := min(a.shape[-2:])):
        u, s = parts[:2]
        for name, v in (("an SVD with V's rows", _adjoint(parts[2])), ("an SVD with V's columns", parts[2])):
            if (
                u.shape[:-1] == a.shape[:-1]
                and v.shape[:-1] == _adjoint(a).shape[:-1]
                and min(u.shape[-1], v.shape[-1]) >= k
            ):
                rebuilt = (u[..., :k] * s[..., None, :]) @ _adjoint(v[..., :k])
                signs = _off((s - np.abs(s))[..., None], _size(a))
                yield Reading(name, max(_skew(u), _skew(v), signs, _off(rebuilt - a, _size(a))), none)


def as_decomposition(matrix: Array, outputs: Sequence[Array]) -> dict[str, Reading]:
    """Every reading that the shapes allow."""
    a = widen(matrix)
    if a.ndim < 2 or not 2 <= min(a.shape[-2:]) <= max(a.shape[-2:]) <= _MOST_ROWS or not a.size:
        return {}
    if not np.isfinite(a).all() or any(is_integer(x.dtype) or not x.size for x in outputs):
        return {}
    parts = list(map(widen, outputs))
    return {each.name: each for each in (_of_one(a, parts[0]) if len(parts) == 1 else _of_several(a, parts))}


def sound_residual(matrix: Array, outputs: Sequence[Array]) -> float:
    """The largest residual of a sound decomposition. Narrow formats only store the result."""
    eps = format_of(coarsest(matrix.dtype, *(x.dtype for x in outputs)) or np.dtype(float)).eps
    n = max(matrix.shape[-2:])
    return thresholds.RESIDUAL_ROUNDINGS * n * min(eps, FLOATS["float32"].eps) + 2 * eps * math.sqrt(n)


def looks_decomposed(outputs: Sequence[Array]) -> bool:
    """A quick first test: some output has columns or rows of length 1, or is triangular."""
    for matrix in (x for x in outputs if x.ndim >= 2 and min(x.shape[-2:]) >= 1 and x.size > 1):
        # The first row and column rule out most large results at once.
        row, column = widen(matrix[..., 0, :]), widen(matrix[..., 0])
        off_unit = min(_off(np.linalg.norm(x, axis=-1) - 1) for x in (row, column))
        if off_unit >= thresholds.UNIT_LENGTH_ERROR and column[..., 1:].any():
            continue
        x = widen(matrix)
        from_unit = min(_off(np.linalg.norm(x, axis=axis) - 1) for axis in (-1, -2))
        if from_unit < thresholds.UNIT_LENGTH_ERROR or not np.tril(x, -1).any():
            return True
    return False


def same_set(a: Array, b: Array, limit: float) -> bool:
    """Whether the last axes hold the same numbers in any order."""
    if a.shape != b.shape:
        return False
    if a.dtype.kind != "c" and b.dtype.kind != "c":
        return _off(np.sort(a) - np.sort(b)) <= limit
    gaps = np.abs(a[..., None] - b[..., None, :])
    return max(_off(gaps.min(-1)), _off(gaps.min(-2))) <= limit


def is_reordered(a: Array, b: Array) -> bool:
    """Whether they hold the same values along an axis, and at least one of them is not sorted."""
    for axis in range(a.ndim) if a.dtype.kind != "c" and b.dtype.kind != "c" else ():
        ordered = all(
            (np.diff(x, axis=axis) >= 0).all() or (np.diff(x, axis=axis) <= 0).all() for x in (a, b)
        )
        if not ordered and np.allclose(np.sort(a, axis), np.sort(b, axis), thresholds.SAME_IN_FLOAT64, 0):
            return True
    return False


def as_selection(key: Array, indices: Array) -> dict[str, Reading]:
    """Every axis that `indices` may point along, with the share that is wrong for each rule of selection."""
    key = key if is_integer(key.dtype) else widen(key)
    views = [(axis, key, indices) for axis in range(key.ndim) if indices.ndim == key.ndim]
    views += [
        (axis, key, np.expand_dims(indices, axis)) for axis in range(key.ndim) if indices.ndim == key.ndim - 1
    ]
    if key.ndim > 1 and indices.ndim <= 1:
        views.append((0, key.ravel(), indices.ravel()))
    readings = {}
    for axis, x, chosen in views if key.dtype.kind != "c" and indices.size else ():
        x, chosen = np.moveaxis(x, axis, -1), np.moveaxis(chosen, axis, -1).astype(np.int64)
        n, k = x.shape[-1], chosen.shape[-1]
        if x.shape[:-1] != chosen.shape[:-1] or k > n or n < 2 or chosen.min() < 0 or chosen.max() >= n:
            continue
        got, ordered = np.take_along_axis(x, chosen, -1), np.sort(x)
        repeats = float((np.diff(np.sort(chosen)) == 0).sum() / chosen.size)
        rules = [
            ("the smallest", ordered[..., :k], False),
            ("the largest", ordered[..., ::-1][..., :k], False),
        ]
        if k == 1:
            rules.append(("the median", ordered[..., (n - 1) // 2, None], False))
        elif k < n:
            rules.append(("the smallest in any order", ordered[..., :k], True))
            rules.append(("the largest in any order", ordered[..., n - k :], True))
        for rule, wanted, unordered in rules:
            name = f"the indices of {rule} along axis {axis}" if x.ndim > 1 else f"the indices of {rule}"
            found = np.sort(got) if unordered else got
            wrong = (found != wanted) & ~((found != found) & (wanted != wanted))
            readings[name] = Reading(name, max(float(wrong.mean()), repeats), got, unordered)
    return readings
