"""Under a declared precision, a test is against the reference quantised by the kernel's own recipe."""

import functools
from collections.abc import Iterator

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, keep_bits, round_to
from ulpscope._experiments.check.case import Case
from ulpscope._experiments.check.runner import Runner
from ulpscope._experiments.quantised import QuantisedReference
from ulpscope._interpreters.edits import Change
from ulpscope._interpreters.tape import Tape
from ulpscope._sides.side import Inputs
from ulpscope._verdict.accuracy import Accuracy

from .limits import ExpectedOutput
from .mutants import Key
from .study import Entry, MutationStudy, Outputs, OutputToStore

# A recipe is looked for on this many cases, those nearest to the example.
_SEARCHED = 3


class QuantisedOutput(ExpectedOutput):
    def __init__(self, tape: Tape, inputs: Inputs, dtype: np.dtype, reference: QuantisedReference) -> None:
        super().__init__(tape, inputs, dtype)
        self._flips = reference.flips

    @functools.cached_property
    def noise(self) -> Array:
        with ieee():
            return keep_bits(np.hypot(super().noise, self._flips), 4)


class QuantisedStudy(MutationStudy):
    """An output without a known recipe is tested against the plain reference."""

    def __init__(self, runner: Runner, first: Case) -> None:
        assert runner.process.job.spec.precision
        self._precision, self._grades = runner.process.job.spec.precision, _grades(runner, first)
        # For each quantised tape, the plain one and the usual mistakes.
        self._plain: dict[Tape, Tape] = {}
        self._mistakes: dict[Tape, dict[Key, Change]] = {}
        super().__init__(runner, first)

    def _grade(self, path: str) -> Accuracy | None:
        return self._grades.get(list(self.dtypes).index(path))

    def _quantised(self, path: str, plain: Tape, inputs: Inputs) -> QuantisedReference | None:
        if not ((grade := self._grade(path)) and grade._recipe):
            return None
        with ieee():
            value = round_to(plain.result_on(inputs.arrays, {}), self.dtypes[path])
        return QuantisedReference(plain, inputs, value, grade._recipe, self._precision)

    def _recorded(self, inputs: Inputs) -> dict[str, Tape]:
        tapes = super()._recorded(inputs)
        for path, plain in tapes.items():
            if found := self._quantised(path, plain, inputs):
                tapes[path], self._plain[found.tape] = found.tape, plain
                self._mistakes[found.tape] = {
                    (path, (name,), str(operand), n): x for (name, operand, n), x in found.mistakes()
                }
        return tapes

    def _of_shape(self, case: Case) -> tuple[dict[str, Tape], dict[Key, Change]]:
        tapes, mutants = super()._of_shape(case)
        planted = {key: x for tape in tapes.values() for key, x in self._mistakes.get(tape, {}).items()}
        self.mutants.described |= {key: change.condition for key, change in planted.items()}
        return tapes, mutants | planted

    def _outputs(self, tapes: dict[str, Tape], inputs: Inputs) -> Outputs:
        outputs = super()._outputs({path: x for path, x in tapes.items() if x not in self._plain}, inputs)
        for path, tape in tapes.items():
            if path not in outputs and (found := self._quantised(path, self._plain[tape], inputs)):
                outputs[path] = QuantisedOutput(tape, inputs, self.dtypes[path], found)
        return {path: outputs[path] for path in tapes}

    def is_plain(self, output: ExpectedOutput) -> bool:
        return output.tape not in self._plain

    def stored(self, entry: Entry) -> Iterator[OutputToStore]:
        """The reference itself is held to its plain result, so that a change of the definition shows."""
        native = self.reference.results(entry.inputs)
        for each in super().stored(entry):
            if self.is_plain(each.output):
                yield each
                continue
            plain = ExpectedOutput(self._plain[each.output.tape], entry.inputs, native[each.path].dtype)
            yield each._replace(roles=("kernel",))
            yield OutputToStore(
                each.path, plain, plain.limits([plain.sizes(native[each.path])]), ("reference",)
            )

    def notes(self, title: str) -> Iterator[str]:
        for path in self.dtypes:
            if (grade := self._grade(path)) and grade._recipe:
                yield (
                    f"In {title}, {self.title(path)} is tested against the quantised reference, since limits "
                    f"with room for what {self._precision.name} costs can also pass a quantiser's mistakes. "
                    f"That pins this recipe: {grade.recipe}. Export it again if the kernel gets another."
                )
            elif grade:
                yield (
                    f"NOT GUARDED: in {title}, no known recipe of {self._precision.name} gives "
                    f"{self.title(path)}. It is tested against the plain reference, so a quantiser's "
                    "mistakes may pass, and a mended kernel may fail."
                )


def _grades(runner: Runner, like: Case) -> dict[int, Accuracy]:
    """By the position of each quantised output, the kernel's grade on a case that shows its recipe."""
    cases = [
        case
        for case, found in runner.judged.items()
        if case.but(sizes=like.sizes) == like and found.outcome in ("sound", "faulty")
    ]
    grades: dict[int, Accuracy] = {}
    for case in sorted(cases, key=runner.space.distance)[:_SEARCHED]:
        if verdict := runner.verdict(case):
            for i, each in enumerate(verdict.outputs.values() or [verdict]):
                if each.actual._summary and not (i in grades and grades[i]._recipe):
                    grades[i] = each.actual
            if all(each._recipe for each in grades.values()):
                break
    return grades
