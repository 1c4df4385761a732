"""Under a declared precision, the usual mistakes of a quantiser, planted in the recipe of actual."""

import contextlib
from collections.abc import Callable

from ulpscope._arrays.formats import Array
from ulpscope._common.errors import NoReference
from ulpscope._experiments.quantised import PinnedRecipe
from ulpscope._sides.side import Inputs
from ulpscope._verdict.trial import Trial

from .fit import Gaps

# Each mistake costs a run of the reference, so they are planted until its steps have had this many elements.
_MOST_ELEMENTS = 2e7


class PlantedMistakes:
    def __init__(self) -> None:
        self.pinned: PinnedRecipe | None = None
        # The recipe in words, and the names of the mistakes that changed a result.
        self.words, self.names = "", set[str]()
        self._obstacle, self._elements = "", 0

    def learn(self, trial: Trial) -> None:
        """From the first judged draw on which a recipe reproduces actual."""
        accuracy, precision = trial.accuracies[0], trial.spec.precision
        if (
            self.pinned
            or not precision
            or all(x.grade == "sound" and not x._summary for x in trial.accuracies)
        ):
            return
        output, *others = trial.outputs.values()
        if others:
            self._obstacle = "actual has several outputs"
        elif accuracy.grade == "sound" and not accuracy._summary:
            self._obstacle = "actual quantises nothing; give the kernel as actual"
        elif accuracy._recipe and (reference := output._editable(0)):
            self.pinned = PinnedRecipe(reference.side, accuracy._recipe, precision)
            self.words = accuracy.recipe
        else:
            self._obstacle = f"no known recipe of {precision.name} reproduces actual"

    def planted(self, inputs: Inputs, actual: Array, gaps_of: Callable[[Array], Gaps]) -> dict[str, Gaps]:
        """By name, the gaps under that kind of the mistake which is hardest to see."""
        found: dict[str, Gaps] = {}
        if self.pinned and self._elements < _MOST_ELEMENTS:
            with contextlib.suppress(NoReference):  # the recipe does not suit this draw's shapes
                reference = self.pinned.on(inputs, actual)
                self._elements += reference.tape.elements
                for (name, *_), value in reference.mistaken_results():
                    gaps = gaps_of(value.reshape(actual.shape))
                    found[name] = min(found.get(name, gaps), gaps, key=lambda each: each.severity)
        self.names.update(found)
        return found

    def notes(self) -> list[str]:
        if self.names or not (self.pinned or self._obstacle):
            return []
        why = "its recipe was found only on a later draw" if self.pinned else self._obstacle
        return [f"the usual mistakes of a quantiser were not planted, and may pass, since {why}"]
