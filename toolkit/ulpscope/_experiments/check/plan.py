"""Which cases a check tries. The outcomes so far choose the next ones, and nothing else does."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ulpscope._arrays.formats import DTYPES, Array, bits_of
from ulpscope._arrays.frameworks.base import adapter_of
from ulpscope._operators.families import LEAST_AXES, LENGTHS
from ulpscope._sides.draws import is_constant, main_input

from .axes import structure_of, takes_values
from .case import Case
from .outcomes import SKIPPED, SOUND, Judged
from .runner import SETBACKS, Runner

# The most precise dtype gets every length. The others, and the gradients, get these.
_ALL_LENGTHS = tuple(n for n in LENGTHS if n != 1024)
_FEW_LENGTHS = (1, 2, 7, 32, 33, 129, 1025)
# Axes that a kernel takes apart get only these together. A path for whole, square tiles needs 128.
_JOINT_LENGTHS = (1, 2, 7, 32, 33, 128, 129)
# By whether gradients are judged, all the lengths for a framework that compiles for each shape.
_COMPILED_LENGTHS = {False: (1, 3, 32, 33, 129, 1025), True: (1, 33, 1025)}
# Where the example itself fails, these look for a shape that passes.
_ROUND_LENGTHS = (1, 2, 8, 16, 17, 32, 33, 48, 64, 128)
_TILED_AXES = 3
# Above this many elements in an input, the axes that are not being varied are shortened.
_ELEMENTS = 2**12
# Unless sizes= asks for it, or the example is as large, no input has more.
_MOST_ELEMENTS = 2**22 + 2**12
# Cases in which every axis has another length.
_MIXED, _MIXED_LENGTHS = 4, (3, 7, 17, 33, 65)
# Two axes at once get the longest lengths that pass, up to this, unless an input then has more elements.
_CORNER, _CORNER_ELEMENTS = 257, 2**19
# Zeros in a tile's padding, a maximum that changes in a late tile, and a long sum that grows.
_VALUES_AT = {"negative": 33, "spike": 129, "positive": 1025}
_FOR_EVERY_INPUT = ("tiny", "large", "sparse", "spike")
# At a tie or a zero, a gradient may have more than one right value.
FOR_GRADIENTS = ("tiny", "large", "offset")
# The lengths of one axis, the layouts and the values each stop after crashes and hangs of this weight.
_MOST_SETBACKS = 3

Topic = tuple[int, ...] | str


@dataclass(frozen=True)
class CheckPlan:
    runner: Runner
    # By the position of an axis, the only lengths that it may have besides the example's.
    chosen: Mapping[int, Sequence[int]]
    values: Sequence[str]
    layouts: Sequence[str]
    # Each new shape costs a compilation, as in JAX.
    compiles: bool = False
    # What each case was tried for: the positions of some axes, or "mixed", "layout" or "values".
    topics: dict[Case, Topic] = field(default_factory=dict)

    @property
    def moves(self) -> list[tuple[int, ...]]:
        """Each axis alone. Those of one length in the example also move together, as a kernel may require."""
        axes = self.runner.space.axes
        alike = (tuple(i for i, b in enumerate(axes) if b.length == a.length > 1 and b.slots) for a in axes)
        return list(dict.fromkeys([*((i,) for i in range(len(axes))), *filter(None, alike)]))

    def lengths(self, move: tuple[int, ...], usual: Sequence[int]) -> list[int]:
        chosen = [set(self.chosen[i]) for i in move if i in self.chosen]
        return sorted(set.intersection(*chosen) if chosen else usual)

    def passing(self, move: tuple[int, ...], like: Case) -> list[int]:
        """The lengths that these axes have had in a sound case."""
        judged = self.runner.judged.items()
        sound = [case for case, found in judged if found.outcome == SOUND and case.dtype == like.dtype]
        sizes = ({case.sizes[i] for i in move} for case in sound)
        return sorted({min(each) for each in sizes if len(each) == 1})

    def _fitted(self, case: Case, kept: tuple[int, ...] = ()) -> Case:
        """Quick to judge: other axes, the leading ones first, get short lengths that have passed."""
        for move in sorted(self.moves, key=lambda each: (-len(each), each)):
            shorter = [n for n in self.passing(move, case) if 1 < n < min(case.sizes[i] for i in move)]
            while shorter and not set(move) & set(kept) and self.runner.space.elements(case) > _ELEMENTS:
                case = case.resized(move, shorter.pop())
        return case

    def _visit(self, case: Case, topic: Topic) -> None:
        judged = self.runner.judged
        if case.grad and judged.get(case.but(grad=False), Judged(SOUND)).fails:
            return
        earlier = (judged[each].outcome for each, own in self.topics.items() if own == topic)
        if sum(SETBACKS.get(outcome, 0) for outcome in earlier) >= _MOST_SETBACKS:
            judged.setdefault(case, Judged(SKIPPED, "after crashes on similar cases"))
        self.runner.visit(case)
        self.topics.setdefault(case, topic)

    def run(self, start: Case, is_full: bool) -> Case | None:
        """Varies `start` in every way. Gives a sound case with ordinary values, if there is one."""
        fails = self.runner.visit(start).fails
        few = _COMPILED_LENGTHS[start.grad] if self.compiles else _FEW_LENGTHS
        takes_all = is_full and not start.grad and not self.compiles
        usual = _ROUND_LENGTHS if fails else _ALL_LENGTHS if takes_all else few
        # Tiles lie along the last axes, so with many axes the leading ones get fewer lengths.
        steps = sorted(
            (n, move)
            for move in self.moves
            for n in self.lengths(move, usual if fails or move[-1] >= len(start.sizes) - _TILED_AXES else few)
        )
        for length, move in steps:
            case = self._fitted(start.resized(move, length), move)
            if set(move) & self.chosen.keys():
                self._visit(case, move)
            elif self._is_affordable(case, move, start):
                self._visit(case, move)
                # A kernel that takes only round lengths still has to be tried on long ones.
                found = self.runner.judged.get(case, Judged(SOUND))
                if length - 1 in LENGTHS[1:] and found.outcome != SOUND and not found.is_slight:
                    self._visit(case.resized(move, length - 1), move)
        if not (base := self._sound_case(start)):
            return None
        mixed = itertools.chain(self._mixed(base), self._corners(base) if is_full else ())
        for case in () if self.compiles and start.grad else mixed:
            self._visit(case, "mixed")
        for case in self._laid_out(base, is_full):
            self._visit(case, "layout")
        for case in self._revalued(base, is_full):
            self._visit(case, "values")
        return base

    def _is_affordable(self, case: Case, move: tuple[int, ...], start: Case) -> bool:
        """Several axes get many or long lengths together only if the kernel does not take them apart."""
        space = self.runner.space
        alone = (
            c
            for c, topic in self.topics.items()
            if topic == move[:1] and c.sizes[move[0]] != c.sizes[move[-1]]
        )
        is_repeat = len(move) > 1 and any(self.runner.judged[c].outcome == SOUND for c in alone)
        if is_repeat and case.sizes[move[0]] not in _JOINT_LENGTHS:
            return False
        most = 4 * _ELEMENTS if is_repeat else _MOST_ELEMENTS
        return space.elements(case) <= max(most, space.elements(start))

    def _sound_case(self, start: Case) -> Case | None:
        """The sound case that is nearest the example, made small."""
        judged = self.runner.judged.items()
        sound = [c for c, found in judged if found.outcome == SOUND and c.but(sizes=start.sizes) == start]
        if not (nearest := min(sound, key=self.runner.space.distance, default=None)):
            return None
        small = self._fitted(nearest)
        return small if self.runner.visit(small).outcome == SOUND else nearest

    def _mixed(self, base: Case) -> Iterator[Case]:
        rng, axes = np.random.default_rng(base.seed), range(len(base.sizes))
        count = 1 if self.compiles else _MIXED
        for usual in [(1,), *[_MIXED_LENGTHS] * count] if len(axes) > 1 else ():
            case = base
            for axis in map(int, rng.permutation(axes)):
                lengths = self.lengths((axis,), usual) or [case.sizes[axis]]
                other = case.resized((axis,), int(rng.choice(lengths)))
                case = other if self.runner.space.elements(other) <= 4 * _ELEMENTS else case
            yield case

    def _corners(self, base: Case) -> Iterator[Case]:
        """Two of the axes along which tiles lie span several tiles at once."""
        space = self.runner.space
        ranks = [x.ndim for x in space.example.inputs.arrays]
        longest = {
            i: max((n for n in self.passing((i,), base) if n <= _CORNER), default=base.sizes[i])
            for i, axis in enumerate(space.axes)
            if not axis.slots or any(index >= ranks[position] - 2 for position, index in axis.slots)
        }
        for i, j in itertools.combinations(longest, 2):
            case = self._fitted(base.resized((i,), longest[i]).resized((j,), longest[j]), (i, j))
            if space.elements(case) <= _CORNER_ELEMENTS:
                yield case

    def _laid_out(self, base: Case, is_full: bool) -> Iterator[Case]:
        inputs = self.runner.space.ordinary(base)
        takers = [i for i, given in enumerate(inputs.given) if _has_views(given, inputs.arrays[i])]
        if not is_full:
            takers = [i for i in takers if i == main_input(inputs)]
        for layout in self.layouts:
            for i in takers:
                x = inputs.arrays[i]
                # A broadcast changes the values, and makes ties.
                is_valid = layout != "broadcast" or not (is_constant(x) or structure_of(x) or base.grad)
                if x.ndim >= LEAST_AXES.get(layout, 1) and x.size > 1 and is_valid:
                    yield base.but(layout=layout, targets=(i,))
            if base.grad and takers and layout != "permuted":
                yield base.but(layout=layout, targets=(len(inputs.arrays),))

    def _revalued(self, base: Case, is_full: bool) -> Iterator[Case]:
        example = self.runner.space.example.inputs
        free = [i for i in range(len(example.arrays)) if i not in example.quantised]
        for family in self.values:
            takers = tuple(i for i in free if takes_values(example.arrays[i], family))
            if base.grad and family == "positive" and bits_of(DTYPES[base.dtype]) <= 16:
                # In 16 bits, a narrow sum of terms with random signs loses only a few ULP.
                targets = (*takers, len(example.arrays))
                long = (case for case in self._lengthened(base, family) if not self.runner.visit(case).fails)
                yield from (case.but(values=family, targets=targets) for case in long)
            if not takers or (base.grad and family not in FOR_GRADIENTS):
                continue
            for i in takers if is_full and family in _FOR_EVERY_INPUT and not base.grad else takers[:1]:
                yield base.but(values=family, targets=(i,))
            if family in ("large", "far"):
                yield base.but(values=family, targets=takers)
            for case in self._lengthened(base, family):
                if self.runner.visit(case).outcome == SOUND:
                    yield case.but(values=family, targets=takers)

    def _lengthened(self, base: Case, family: str) -> Iterator[Case]:
        """On each axis the longest length that passes, up to the one at which these values tell most."""
        for move in self.moves if family in _VALUES_AT else ():
            if lengths := [n for n in self.passing(move, base) if n <= _VALUES_AT[family]]:
                yield self._fitted(base.resized(move, lengths[-1]), move)


def _has_views(given: object, x: Array) -> bool:
    if adapter := adapter_of(given):
        return adapter.has_views and not adapter.is_encoded(given)
    return type(given) is np.ndarray and bits_of(x.dtype) >= 8
