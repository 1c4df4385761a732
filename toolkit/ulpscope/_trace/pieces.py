"""Finds where one version's calls of a module lie within the other's, as a token does within its sequence.

A pass is one round of calls, such as a step of decoding. Within it, an axis of a given length always starts
at the same offset. That is found from the values, by a vote of the first few tensors that have such an axis.
"""

import itertools
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from . import thresholds as limits
from .traced_run import Tensors

# A module's path, which call of it this is, and "in" for its inputs or "out" for its outputs.
Crossing = tuple[str, int, str]
Records = dict[Crossing, Tensors]
# An axis's length in the piece and in the whole.
Cut = tuple[int, int]


class Window(NamedTuple):
    """The whole version's crossing, and for each label of the piece's, its own label and the slices."""

    crossing: Crossing
    tensors: dict[str, tuple[str, tuple[slice, ...]]]
    # Where the first tensor lies, in words. It is empty if that is all of the whole.
    place: str


def matched(these: Tensors, those: Tensors) -> dict[str, str]:
    """Map our labels to theirs: by name, or by position if they share none, as a tuple and a dict do."""
    return {label: label for label in these if label in those} or dict(zip(these, those, strict=False))


class _TensorPair:
    def __init__(self, piece: Any, whole: Any) -> None:
        self.piece, self.whole = piece, whole
        shape = (1,) * (whole.ndim - piece.ndim) + piece.shape
        self.axes: list[Cut] = list(zip(shape, whole.shape, strict=False))
        self.cuts = {(own, full) for own, full in self.axes if own != full}
        self.fits = piece.ndim <= whole.ndim and all(0 < own <= full for own, full in self.axes)

    def slices(self, starts: dict[Cut, int]) -> tuple[slice, ...]:
        return tuple(slice(starts.get(cut, 0), starts.get(cut, 0) + cut[0]) for cut in self.axes)

    def place(self, starts: dict[Cut, int]) -> str:
        parts = zip(self.slices(starts), self.axes, strict=True)
        ranges = [f"{part.start}:{part.stop}" if cut in self.cuts else ":" for part, cut in parts]
        return f"[{', '.join(ranges)}] of {list(self.whole.shape)}" if self.cuts else ""

    def distance(self, starts: dict[Cut, int]) -> float:
        """From 0 for the same values to 1 for unrelated ones."""
        x, y = self.piece, self.whole[self.slices(starts)].to(self.piece.device)
        if not x.is_floating_point():
            return float((x != y).any())
        x, y = (each.float().nan_to_num(0, 0, 0).double() for each in (x, y))
        return min(float(((x - y).norm() / y.norm()).nan_to_num(0)), 1)


def _vote(voters: list[_TensorPair], known: dict[Cut, int], expected: dict[Cut, int]) -> dict[Cut, int]:
    """The offsets of the axes in `expected`, if some voter matches there. Earlier voters count for more."""
    costs: dict[tuple[int, ...], float] = {}
    anywhere = itertools.product(*(range(full - own + 1) for own, full in expected))
    usual = tuple(min(start, full - own) for (own, full), start in expected.items())
    for starts in itertools.chain([usual], anywhere):
        tried = known | dict(zip(expected, starts, strict=True))
        distances = [voter.distance(tried) for voter in voters]
        if min(distances) <= limits.SAME_PIECE:
            # A piece that follows on from the one before keeps its place against a chance match.
            weight = 0.5 if starts == usual and any(usual) else 1
            costs[starts] = weight * sum(each / rank for rank, each in enumerate(distances, 1))
        if max(distances) <= limits.SLIGHT_PIECE:
            break
    return dict(zip(expected, min(costs, key=costs.__getitem__), strict=True)) if costs else {}


def _offsets(pairs: list[_TensorPair], ends: dict[tuple[int, int], int]) -> dict[Cut, int]:
    """The offsets in one pass. `ends` has where the last pass ended, by an axis's place and full length."""
    starts, tried = dict[Cut, int](), list[set[Cut]]()
    for pair in pairs:
        if (new := pair.cuts - starts.keys()) and new not in tried:
            tried.append(new)
            voters = [each for each in pairs if each.cuts - starts.keys() == new][: limits.VOTERS]
            axes = {cut: (pair.axes.index(cut), cut[1]) for cut in new}
            found = _vote(voters, starts, {cut: ends.get(axis, 0) for cut, axis in axes.items()})
            ends |= {axes[cut]: start + cut[0] for cut, start in found.items()}
            starts |= found
    return starts


def windows_in(pieces: Records, whole: Records) -> dict[Crossing, Window]:
    """A window for each crossing whose first tensor was found. Of the inputs, only the first has slices."""
    own, theirs = (Counter(name for name, _, kind in each if kind == "in") for each in (pieces, whole))
    passes = defaultdict[int, list[Any]](list)
    for (name, turn, kind), tensors in pieces.items():
        if not theirs[name] or own[name] % theirs[name]:
            continue
        number, place = divmod(turn - 1, theirs[name])
        others = whole.get(other := (name, place + 1, kind), {})
        labels = zip(tensors, others, strict=False) if kind == "in" else matched(tensors, others).items()
        pairs = {
            (x, y): _TensorPair(tensors[x], others[y]) for x, y in [*labels][: 1 if kind == "in" else None]
        }
        # What keeps its shape from pass to pass is a state, such as a cache, and no part of the whole.
        is_once = own[name] == theirs[name]
        fitting = {key: pair for key, pair in pairs.items() if pair.fits and (pair.cuts or is_once)}
        if next(iter(pairs), None) in fitting:
            passes[number].append(((name, turn, kind), other, fitting))
    windows, ends = {}, dict[tuple[int, int], int]()
    for crossings in passes.values():
        starts = _offsets([next(iter(pairs.values())) for _, _, pairs in crossings], ends)
        for key, other, pairs in crossings:
            if (first := next(iter(pairs.values()))).cuts <= starts.keys():
                known = ((x, y, pair) for (x, y), pair in pairs.items() if pair.cuts <= starts.keys())
                slices = {x: (y, pair.slices(starts)) for x, y, pair in known}
                windows[key] = Window(other, slices, first.place(starts))
    return windows
