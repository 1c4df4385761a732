"""Under a declared precision, the recipe found on an early case is the first guess for the later ones."""

from collections.abc import Iterable

from ulpscope._verdict.accuracy import Accuracy
from ulpscope._verdict.output import Output
from ulpscope._verdict.precision.later import Earlier
from ulpscope._verdict.precision.recipes import FEWEST_RESULTS


class KnownRecipes:
    """By dtype and output, the kernel's grade on the first case with results enough to show a recipe."""

    def __init__(self) -> None:
        self._first: dict[tuple[object, ...], Accuracy] = {}

    def learn(self, output: Output, kernel: Accuracy) -> None:
        known = self._first.get(key := _key(output))
        if kernel._summary and output.values[0].size >= FEWEST_RESULTS and not (known and known._recipe):
            self._first[key] = kernel

    def tell(self, outputs: Iterable[Output], is_brief: bool) -> None:
        for output in outputs:
            if known := self._first.get(_key(output)):
                output.earlier = Earlier(known, is_brief)


def _key(output: Output) -> tuple[object, ...]:
    return *(x.dtype for x in output.inputs.arrays), output.gradient_for, output.sides[0].pick
