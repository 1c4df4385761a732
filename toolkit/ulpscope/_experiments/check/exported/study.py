"""Measures the cases of one dtype and pass: how clearly each shows each mutant, and the limits it needs."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ulpscope._arrays.formats import FLOATS, Array, coarsest, format_of
from ulpscope._common.errors import NoReference, UlpscopeError
from ulpscope._experiments.check.case import Case
from ulpscope._experiments.check.outcomes import SOUND
from ulpscope._experiments.check.runner import Runner
from ulpscope._experiments.sweep.child import Died
from ulpscope._interpreters.edits import Change
from ulpscope._interpreters.recording import as_one_step, record
from ulpscope._interpreters.stepwise import stepwise
from ulpscope._interpreters.tape import Tape
from ulpscope._sides.side import Inputs

from .candidates import REPEATING
from .limits import ExpectedOutput, Sizes
from .mutants import Key, Mutants
from .sides import FunctionPass, run_kernel

FIT_DRAWS, FRESH_DRAWS, _ROUNDS = 4, 12, 3
# A case whose steps have more elements than this, and than the usual case's, is too slow to mutate.
_MOST_STEP_ELEMENTS = 5e5
Outputs = dict[str, ExpectedOutput]
# By output, the errors of each sound result on one draw.
Seen = dict[str, list[Sizes]]


@dataclass(frozen=True)
class Entry:
    """A case of the test. The rest of the dicts are by output."""

    case: Case
    inputs: Inputs
    outputs: Outputs
    limits: dict[str, Sizes]
    # How many fresh draws checked the limits, and on how many a sound result exceeded them.
    fresh_draws: int
    fresh_failures: int
    # The limits leave room only for the reference and for kernels that round once.
    is_strict: bool


class OutputToStore(NamedTuple):
    """An output as the file holds it, with the sides that are held to it."""

    path: str
    output: ExpectedOutput
    limits: Sizes
    roles: tuple[str, ...] = ("kernel", "reference")


class MutationStudy:
    def __init__(self, runner: Runner, first: Case) -> None:
        """`first` is a case with ordinary values."""
        self.runner, self.wrt = runner, runner.wrt[first.dtype] if first.grad else ()
        self.reference = FunctionPass.of(runner.process.job, runner.space, first, self.wrt, is_kernel=False)
        meant = self.reference.results(self.reference.inputs(first))
        self.kernel_form, (given,) = self.kernel_results(first, [0])
        has_own_dtypes = len(given) == len(meant) and runner.visit(first).outcome != "narrowed"
        pairs = zip(meant, (given if has_own_dtypes else meant).values(), strict=True)
        self.dtypes, self.mutants = {path: x.dtype for path, x in pairs}, Mutants()
        # The kernel's path for each of the reference's outputs.
        self.kernel_paths = dict(zip(meant, given if len(given) == len(meant) else meant, strict=True))
        self._shapes: dict[tuple[int, ...], tuple[dict[str, Tape], dict[Key, Change]]] = {}
        self._most_elements = max(_MOST_STEP_ELEMENTS, self._step_elements(first))

    def kernel_results(
        self, case: Case, draws: Sequence[int]
    ) -> tuple[dict[str, Any], list[dict[str, Array]]]:
        """As `run_kernel`, with empty dicts if the kernel raises or dies."""
        if self.runner.visit(case).outcome not in ("crashed", "hung"):
            space = dataclasses.replace(self.runner.space, example=None)  # type: ignore[arg-type]
            try:
                return self.runner.process.call(run_kernel, space, case, self.wrt, draws)
            except (Died, UlpscopeError):
                self.runner.restart()
        return {}, [{} for _ in draws]

    def title(self, path: str) -> str:
        return f"the gradient for {path[2:-2]}" if self.wrt else f"output {path}" if path else "the result"

    def is_plain(self, output: ExpectedOutput) -> bool:
        """Whether the reference as it runs gives it."""
        return True

    def stored(self, entry: Entry) -> Iterator[OutputToStore]:
        return (OutputToStore(path, output, entry.limits[path]) for path, output in entry.outputs.items())

    def notes(self, title: str) -> Iterator[str]:
        return iter(())

    def _sides(self) -> Iterator[tuple[str, Any]]:
        return (
            (path, dataclasses.replace(self.reference.side, pick=i)) for i, path in enumerate(self.dtypes)
        )

    def _recorded(self, inputs: Inputs) -> dict[str, Tape]:
        tapes = {}
        for path, side in self._sides():
            dtype = coarsest(self.dtypes[path]) or coarsest(*(x.dtype for x in inputs.arrays))
            form = format_of(dtype) if dtype else FLOATS["float64"]
            try:
                tapes[path] = record(side, inputs, form)
            except NoReference:
                tapes[path] = as_one_step(side, inputs, form)
        return tapes

    def _of_shape(self, case: Case) -> tuple[dict[str, Tape], dict[Key, Change]]:
        """The tapes and the mutants of their formulas, from ordinary values."""
        if case.sizes not in self._shapes:
            inputs = self.reference.inputs(case.but(values="", layout="", targets=()))
            tapes, mutants = self._recorded(inputs), dict[Key, Change]()
            for path, tape in tapes.items():
                mutants |= self.mutants.of_formula(path, tape, inputs)
            self._shapes[case.sizes] = tapes, mutants
        return self._shapes[case.sizes]

    def _step_elements(self, case: Case) -> int:
        return max(tape.elements for tape in self._of_shape(case)[0].values())

    def _outputs(self, tapes: dict[str, Tape], inputs: Inputs) -> Outputs:
        return {path: ExpectedOutput(tape, inputs, self.dtypes[path]) for path, tape in tapes.items()}

    def unfitted(self, case: Case) -> Entry | None:
        """With the usual limits. None if the case is too slow, or leaves the domain or the format's range."""
        try:
            if self._step_elements(case) > self._most_elements:
                return None
            inputs = self.reference.inputs(case)
            outputs = self._outputs(self._of_shape(case)[0], inputs)
        except (NoReference, UlpscopeError):
            return None
        if case.values and not all(each.stays_in_range for each in outputs.values()):
            return None
        return Entry(
            case, inputs, outputs, {path: each.limits() for path, each in outputs.items()}, 0, 0, False
        )

    def margins(self, entry: Entry, known: Collection[Key]) -> dict[Key, float]:
        """The error over the limit, for each mutant that is not `known` and changes the result."""
        (tapes, of_formula), found = self._of_shape(entry.case), {}
        mutants = {key: x for key, x in of_formula.items() if entry.outputs[key[0]].tape is tapes[key[0]]}
        for path, tape in tapes.items():
            mutants |= self.mutants.of_indexing(path, tape, entry.inputs)
        for key, change in mutants.items():
            output = entry.outputs[key[0]]
            if key not in known and (value := output.result(change)) is not None:
                found[key] = output.sizes(value).over(entry.limits[key[0]])
        return found

    def _seen(self, entry: Entry, draws: range) -> list[Seen]:
        """On each draw that the reference is defined on, the errors of the results that count as sound."""
        case, tapes = entry.case, {path: each.tape for path, each in entry.outputs.items()}
        is_sound = self.runner.visit(case).outcome == SOUND
        found = []
        for draw, kernel in zip(
            draws, self.kernel_results(case, draws)[1] if is_sound else [{}] * len(draws), strict=True
        ):
            try:
                inputs = self.reference.inputs(case, draw)
                outputs = self._outputs(tapes, inputs) if draw else entry.outputs
            except (NoReference, UlpscopeError):
                continue
            if not (native := self.reference.results(inputs)):
                continue
            # In float64 the stored result is the reference's own, whose error only an exact one shows.
            is_double = any(tape.form is FLOATS["float64"] for tape in tapes.values())
            exact = self.reference.exact(inputs) if is_double and not draw else {}
            seen: Seen = {}
            for path, side in self._sides():
                output, others = outputs[path], [outputs[path].rounded_once()]
                is_plain = self.is_plain(output)
                if not entry.is_strict:
                    others += output.simulated(case.values in REPEATING)
                    if (
                        is_plain
                        and output.tape.form.bits < 32
                        and (value := stepwise(side, inputs)) is not None
                    ):
                        others.append(value)
                own = (
                    kernel.get(self.kernel_paths[path]),
                    *((native[path], exact.get(path)) if is_plain else ()),
                )
                others += [x for x in own if x is not None]
                # A result that overflows where the exact one does not is no sound result.
                seen[path] = [x for x in map(output.sizes, others) if np.isfinite(x).all()]
            found.append(seen)
        return found

    def fitted(self, case: Case, is_strict: bool = False) -> Entry:
        """Limits from a few draws, tried on fresh ones. Draws that refute them join the next fit."""
        inputs = self.reference.inputs(case)
        outputs, own = (self._outputs(x, inputs) for x in (self._of_shape(case)[0], self._recorded(inputs)))
        for path, output in own.items():
            if not np.array_equal(output.expected, outputs[path].expected, equal_nan=True):
                outputs[path] = output  # the reference's steps depend on the values
        entry = Entry(case, inputs, outputs, {}, 0, 0, is_strict)
        seen, fresh = self._seen(entry, range(FIT_DRAWS)), list[Seen]()
        for start in range(FIT_DRAWS, FIT_DRAWS + _ROUNDS * FRESH_DRAWS, FRESH_DRAWS):
            seen, fresh = seen + fresh, self._seen(entry, range(start, start + FRESH_DRAWS))
            limits = {
                path: output.limits((x for draw in seen for x in draw[path]), is_strict)
                for path, output in outputs.items()
            }
            failures = sum(
                any(x.over(limits[path]) > 1 for path in draw for x in draw[path]) for draw in fresh
            )
            if not failures:
                break
        return dataclasses.replace(entry, limits=limits, fresh_draws=len(fresh), fresh_failures=failures)

    def kernel_margin(self, entry: Entry) -> float:
        """The kernel's error over the limit."""
        (results,) = self.kernel_results(entry.case, [0])[1]
        return max(
            entry.outputs[path].sizes(results[own]).over(entry.limits[path]) if own in results else math.inf
            for path, own in self.kernel_paths.items()
        )

    def catches_kernel(self, entry: Entry) -> bool:
        return self.kernel_margin(entry) > 1
