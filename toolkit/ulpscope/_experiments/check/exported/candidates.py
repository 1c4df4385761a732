"""The cases that a test is chosen from. Their lengths are ones that the check has seen the kernel accept."""

import math
from collections.abc import Iterator, Mapping, Sequence

from ulpscope._experiments.check.axes import takes_values
from ulpscope._experiments.check.case import Case, Space
from ulpscope._experiments.check.outcomes import SOUND, UNDECIDED, Judged
from ulpscope._experiments.check.plan import FOR_GRADIENTS
from ulpscope._experiments.check.runner import SETBACKS

# Equal values are rounded alike, which the noise does not model.
REPEATING = ("constant", "tied")
_NOT_FINITE = ("infinite", "nan")
# The inputs of the usual case, and of any case, have at most about this many elements, since they are stored.
_USUAL_ELEMENTS, _MOST_ELEMENTS = 2**11, 2**14
# An odd length above this leaves a partial tile after a whole one.
_TILE = 16


def elements(space: Space, case: Case) -> int:
    return sum(map(math.prod, space.shapes(case)))


class CandidateCases:
    """For the dtype and the pass of `like`."""

    def __init__(
        self, space: Space, judged: Mapping[Case, Judged], values: Sequence[str], like: Case
    ) -> None:
        self.space, self._families = space, [x for x in values if x not in REPEATING + _NOT_FINITE]
        self._ran = [
            case
            for case, found in judged.items()
            if (case.dtype, case.grad) == (like.dtype, like.grad)
            and (found.outcome in (SOUND, UNDECIDED) or (found.fails and found.outcome not in SETBACKS))
        ]
        sizes = {case: elements(space, case) for case in self._ran if not case.targets}
        self.most_elements = max(_MOST_ELEMENTS, 2 * min(sizes.values(), default=0))
        self._sizes = {case: n for case, n in sizes.items() if n <= self.most_elements}

    def anchors(self) -> list[Case]:
        """The case nearest to the example, and a small one with partial tiles. Every test has these."""

        def distance(case: Case) -> float:
            apart = sum(abs(math.log(n / m)) for n, m in zip(case.sizes, self.space.sizes, strict=True))
            return apart + 2 * max(math.log(self._sizes[case] / _USUAL_ELEMENTS), 0)

        def regularity(case: Case) -> tuple[int, int, int]:
            return -sum(n % 2 for n in case.sizes if n > _TILE), case.sizes.count(1), self._sizes[case]

        keys = (distance, regularity) if self._sizes else ()
        return list(dict.fromkeys(min(self._sizes, key=key) for key in keys))

    def shapes(self) -> Iterator[Case]:
        """On each axis, the shortest length above 1 and the longest."""
        for axis in range(len(self.space.axes)):
            cases = [case for case in self._sizes if min(case.sizes) > 1] or list(self._sizes)
            for sign in (1, -1):
                yield min(cases, key=lambda case: (sign * case.sizes[axis], -self._sizes[case]))

    def widened(self, case: Case, axis: int) -> Case:
        """With the shortest length above a tile that the axis has had, if the inputs can still be stored."""
        lengths = (each.sizes[axis] for each in self._sizes if each.sizes[axis] >= _TILE)
        wider = case.resized((axis,), min(lengths, default=case.sizes[axis]))
        return wider if elements(self.space, wider) <= 2 * self.most_elements else case

    def values(self, base: Case) -> Iterator[Case]:
        """Each family in the first input that takes it, and in all of them."""
        arrays = self.space.example.inputs.arrays
        for family in (x for x in self._families if not base.grad or x in FOR_GRADIENTS):
            takers = tuple(i for i, x in enumerate(arrays) if takes_values(x, family))
            yield from (base.but(values=family, targets=x) for x in dict.fromkeys([takers[:1], takers]) if x)

    def layouts(self, base: Case) -> Iterator[Case]:
        """Each in all the inputs that the kernel has taken in it."""
        for layout in dict.fromkeys(case.layout for case in self._ran if case.layout):
            takers = {i for case in self._ran if case.layout == layout for i in case.targets}
            yield base.but(layout=layout, targets=tuple(sorted(takers)))
