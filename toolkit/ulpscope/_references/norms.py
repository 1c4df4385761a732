"""Errors taken together. Their 2-norm varies far less than their maximum, and so shows a smaller fault."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ulpscope._arrays.blocks import block_size, blockwise
from ulpscope._arrays.formats import Array, widen
from ulpscope._arrays.on_device import as_array

from . import thresholds
from .noise import Noise, NoiseBlock

# Squares are kept in float32.
_HUGE = 1e24
_MOST_TILE_ROWS = 4096


class Norms(NamedTuple):
    """One result's errors. A ratio is their 2-norm over that of a plain, sound implementation."""

    ratio: float = 0.0
    # Their 2-norm over that of the exact result rounded once.
    over_best: float = 0.0
    # In the whole result or in the part that stands out most: the ratio, and how much of that may be chance.
    worst_ratio: float = 0.0
    chance: float = 1.0
    # That part: "row", "column" or "tile", and an index into the result's rows and columns.
    kind: str = ""
    part: tuple[slice, slice] = (slice(None), slice(None))

    @property
    def excess(self) -> float:
        return self.worst_ratio / self.chance

    def place(self, indices: Sequence[Sequence[int]]) -> str:
        """That part in words. `indices` are those that the result holds along each axis."""
        row = np.unravel_index(self.part[0].start, tuple(map(len, indices[:-1]))) if len(indices) > 1 else ()
        *lead, column = (int(own[i]) for own, i in zip(indices, (*row, self.part[1].start), strict=True))
        if self.kind == "row":
            return f"row {lead[0] if len(lead) == 1 else lead}"
        return f"column {column}" if self.kind == "column" else f"the tile from {[*lead, column]}"

    def mask(self, shape: tuple[int, ...]) -> Array:
        mask = np.zeros(shape, bool)
        _as_rows(mask)[self.part] = True
        return mask


def _as_rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1] if x.ndim else 1)


class _Sums(NamedTuple):
    """Along the first axis: the squared errors, those of a plain implementation, and the squares of those."""

    rows: Array
    columns: Array
    tiles: Array
    # The squared errors of rounding once, over all elements.
    once: float


def _in_groups(x: Array, size: int) -> Array:
    """The sum of each `size` rows, and then of the rest."""
    whole = len(x) // size * size
    sums = x[:whole].reshape(whole // size, size, x.shape[1]).sum(1)
    return np.concatenate([sums, x[whole:].sum(0, keepdims=True)]) if whole < len(x) else sums


def _summed(value: Array, noise: Noise, scale: float, height: int) -> _Sums:
    """In bands of whole tiles, so that no array of the result's size is made."""

    def squares(y: Array, *parts: Array) -> tuple[Array, ...]:
        block = NoiseBlock(noise, *parts)
        rounding = np.square(block.rounding / scale)
        plain = np.square(block.spread / scale) + thresholds.PLAIN_ROUNDINGS * rounding
        own = np.square(np.abs(block.errors(y)[0]) / (scale * thresholds.TYPICAL_ROUNDING)).clip(0, _HUGE)
        if not block.judged.all():
            rounding, plain, own = (np.where(block.judged, x, 0) for x in (rounding, plain, own))
        return tuple(
            as_array(x).astype(np.float32, copy=False) for x in (own, plain, np.square(plain), rounding)
        )

    arrays = [_as_rows(x) for x in (value, *noise.parts)]
    length, width = arrays[0].shape
    band = height * max(block_size(*arrays) // (height * width), 1)
    rows, tiles, columns, once = [], [], np.zeros((3, width)), 0.0
    for first in range(0, length, band):
        *parts, rounding = blockwise(squares, *(x[first : first + band] for x in arrays))
        once += float(rounding.sum())
        strips = [widen(_in_groups(x, height)) for x in parts]
        rows.append(np.array([x.sum(1) for x in parts]))
        tiles.append(np.array([_in_groups(x.transpose(), thresholds.TILE).transpose() for x in strips]))
        columns += np.array([x.sum(0) for x in strips])
    return _Sums(widen(np.concatenate(rows, 1))[..., None], columns[:, None], np.concatenate(tiles, 1), once)


def norms_of(value: Array, noise: Noise, scale: float) -> Norms:
    """`scale` is the largest noise. Nothing is found where errors need not follow each element's noise."""
    if noise.unrounded or noise.truth.normwise_axes is not None or not scale:
        return Norms()
    rows, columns = _as_rows(value).shape
    # A tall result gets taller tiles, and no more of them than can be gone through quickly.
    tile = max(thresholds.TILE, rows // _MOST_TILE_ROWS), thresholds.TILE
    sums = _summed(value, noise, scale, tile[0])
    own, plain, fourth = map(float, sums.rows.sum((1, 2)))
    ratio = math.sqrt(own / plain)
    shared = thresholds.SHARED_ROUNDING / math.sqrt(rows)
    chance = 1 + shared + thresholds.FEW_ELEMENTS * math.sqrt(fourth) / plain
    found = Norms(ratio, math.sqrt(own / sums.once) if sums.once else math.inf, ratio, chance)

    parts = {"row": (sums.rows, 1, columns), "column": (sums.columns, rows, 1), "tile": (sums.tiles, *tile)}
    for kind, ((error, usual, weights), height, width) in parts.items():
        if not 1 < min(height, rows) * min(width, columns) < value.size:
            continue
        # A part whose results cancel is still made of numbers like the others.
        ratios = np.sqrt(error / (usual + usual.mean() * thresholds.PART_FLOOR))
        chances = thresholds.PART_CHANCE + thresholds.FEW_ELEMENTS * np.nan_to_num(np.sqrt(weights) / usual)
        i, j = map(int, np.unravel_index((ratios / chances).argmax(), ratios.shape))
        if ratios[i, j] / chances[i, j] > found.excess:
            found = found._replace(
                worst_ratio=float(ratios[i, j]),
                chance=float(chances[i, j]),
                kind=kind,
                part=(slice(i * height, (i + 1) * height), slice(j * width, (j + 1) * width)),
            )
    return found
