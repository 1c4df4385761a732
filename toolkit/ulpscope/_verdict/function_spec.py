"""A function as the spec: a definition, or each side's own formula."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ulpscope._arrays.blocks import LARGE, same_bits
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Array, widen
from ulpscope._common.errors import NoReference, UlpscopeError, asking_for
from ulpscope._compare.difference import gap
from ulpscope._compare.ulp import nonfinite_mismatch
from ulpscope._interpreters.opacity import repeated_trial, why_opaque
from ulpscope._interpreters.traits import Trait
from ulpscope._references.formula import Formula
from ulpscope._references.inferred import Candidates
from ulpscope._references.sample import Axes, repeating_axes
from ulpscope._sides.detect import detect_framework
from ulpscope._sides.draws import in_dtype
from ulpscope._sides.recording import Recorded
from ulpscope._sides.resolve import resolve
from ulpscope._sides.side import JOINED, Inputs, Outcome, Side

from . import advice, thresholds
from .accuracy import Accuracy, worst_of
from .choose_reference import references_for
from .decision import Advice, Culprit, Decision
from .empty import on_empty
from .judge import decide
from .nonunique import held_to, on_decomposition, on_selection
from .output import Output, References, exact_outcome, is_same_code
from .terms import ROLES, Cause
from .trial import Spec, Trial

MAX_OUTPUTS = 1000
Results = Mapping[str, Array]


class NoDefinedResult(UlpscopeError):
    """The definition itself fails on these inputs."""


@dataclass(frozen=True)
class FunctionSpec(Spec):
    # The function that says what is meant. Without one, each side is held to its own formula.
    definition: Side | None = None
    # Set by `prepared`, where a declared precision has made one of the sides the definition.
    is_assumed: bool = field(default=False, kw_only=True)

    @property
    def name(self) -> str:
        return self.definition.name if self.definition else "your functions"

    def side(self, given: Any, bits: np.dtype | None = None, results: bool = False) -> Side:
        if isinstance(side := resolve(given, None, bits, results), Recorded):
            side.check_definition(self.definition)
        return side

    def _with_definition_in(self, dtype: str) -> Spec:
        return dataclasses.replace(self, definition=self.definition and in_dtype(self.definition, dtype))

    def prepared(self, sides: Sequence[Side], example: Inputs) -> tuple[Spec, list[Side]]:
        if not self.definition and all(side.is_exact for side in sides):
            raise UlpscopeError(
                "Without the name of an operator, 'exact' needs a function as the other side."
            )
        ready = [detect_framework(side, example) for side in sides]
        if definition := self.definition:
            definition = made_for(definition, sides, ready) or detect_framework(definition, example)
        elif self.precision:
            return dataclasses.replace(
                self, definition=self._plainest(ready, example), is_assumed=True
            ), ready
        return dataclasses.replace(self, definition=definition), ready

    def _plainest(self, sides: Sequence[Side], example: Inputs) -> Side:
        """The side that the other is a quantised form of: it has the widest casts, and the fewest steps."""
        found = []
        for side in (each for each in reversed(sides) if each.reruns and not each.is_exact):
            first = next(iter(_candidates(side, example, self.run(side, example).by_path()).values()), None)
            if not first or not first.formula.is_transparent:
                continue
            seen = first.formula.observed
            # A bug in the scales of a side that quantises would become part of the definition.
            if Trait.JUMPS not in seen.traits and not first.casts_to_8_bits:
                found.append((max(FLOATS[name].eps for name in ("float32", *seen.formats)), seen.steps, side))
        if not found:
            raise asking_for(
                "A declared precision needs the plain function, without its quantisation. Give that as",
                "op",
            )
        return min(found, key=lambda each: each[:2])[-1]

    def case(self, inputs: Inputs, rng: np.random.Generator) -> Inputs:
        return inputs

    def run(self, side: Side, inputs: Inputs) -> Outcome:
        return repeated_trial(side, inputs) or dataclasses.replace(side, pick=JOINED).run(inputs)

    def exact(self, trial: Trial) -> Outcome:
        source, values = self.definition or next(side for side in trial.sides if not side.is_exact), {}
        outcome = self.run(source, trial.inputs)
        for path, own in _candidates(source, trial.inputs, outcome.by_path()).items():
            truth = None if own.formula.all_integers else own.promoted
            if (truth := truth if truth and truth.known.all() else own.certified) is None:
                return Outcome(None, "unsupported", "; ".join(own.lacks.values()) or "it has no reference")
            if (rounded := exact_outcome(truth)).value is None:
                return rounded
            values[path] = rounded.value
        return Outcome.picked(values, JOINED) if values else outcome

    def outputs(self, trial: Trial) -> dict[str, Output]:
        meant, given = self._meant(trial.inputs, trial), [run.by_path() for run in trial.runs if run]
        sides_agree = len(given) == 2 and given[0] and _line_up(*given)
        if meant and sides_agree and not _line_up(given[0], defined := _values(meant)):
            raise UlpscopeError(f"op gives {_layout(defined)}, but both sides give {_layout(given[0])}.")
        return self._paired(trial.sides, trial.runs, trial.inputs, meant)

    def expected(self, trial: Trial) -> list[Array]:
        return list(_values(self._meant(trial.inputs)).values())

    def accuracies(self, trial: Trial) -> list[Accuracy]:
        meant, given = self._meant(trial.inputs, trial), [run.by_path() for run in trial.runs if run]
        if len(trial.sides) == 2 and (not meant or all(_line_up(own, _values(meant)) for own in given)):
            return _worst_accuracies(trial.decisions.values())
        # Each side is judged alone, so that one without a result leaves the others their grades.
        exact = resolve("exact", None)
        pairs = (
            self._paired([side, exact], [run, None], trial.inputs, meant)
            for side, run in zip(trial.sides, trial.runs, strict=True)
        )
        return [_worst_accuracies(map(decide, outputs.values()))[0] for outputs in pairs]

    def repeating_axes(self, inputs: Inputs) -> tuple[tuple[int, ...], Axes]:
        if not self.definition:
            raise UlpscopeError(
                "sample= needs op=, an operator or a function that says what each result depends on.",
                shell="--sample needs --op, which says what each result depends on.",
            )
        if len(meant := list(self._meant(inputs).values())) > 1:
            raise UlpscopeError(f"A sample is of one output, and {self.name} gives {len(meant)}. Pick one.")
        if reason := why_opaque(self.definition, inputs):
            raise UlpscopeError(
                f"A sample runs {self.name} on other shapes, but it is a black box: {reason}."
            )
        try:
            return meant[0].formula.value.shape, repeating_axes(meant[0].formula)
        except NoReference as error:
            raise UlpscopeError(f"{self.name} has no reference: {error}.") from None

    def rough_result(self, inputs: Inputs) -> Array | None:
        return self.run(self.definition, inputs).value if self.definition else None

    def check_defined(self, inputs: Inputs) -> None:
        """Raise NoDefinedResult if the definition, before it is prepared, fails on these inputs."""
        definition = self.definition and detect_framework(self.definition, inputs)
        FunctionSpec(definition)._meant(inputs)

    def _meant(self, inputs: Inputs, trial: Trial | None = None) -> dict[str, Candidates]:
        """By path, each output of the definition. It is not run again if it is a side of `trial`."""
        if not self.definition:
            return {}
        runs = zip(trial.sides, trial.runs, strict=True) if trial else ()
        done = next((run for side, run in runs if is_same_code(side, self.definition)), None)
        if (outcome := done or self.run(self.definition, inputs)).value is None:
            raise NoDefinedResult(f"op gave no result; {outcome.status}: {outcome.reason}")
        return _candidates(self.definition, inputs, outcome.by_path())

    def _paired(
        self,
        sides: Sequence[Side],
        runs: Sequence[Outcome | None],
        inputs: Inputs,
        meant: dict[str, Candidates],
    ) -> dict[str, Output]:
        stand_in = Outcome.picked(_values(meant), 0) if meant else next(filter(None, runs))
        outcomes = [run or stand_in for run in runs]
        results, notes = [each.by_path() for each in outcomes], []
        if len(results[0]) > MAX_OUTPUTS:
            raise UlpscopeError(
                f"A side returns {len(results[0]):,} arrays, but only {MAX_OUTPUTS:,} are judged. Stack them."
            )
        repeats = [_repeats(self, side, own, inputs) for side, own in zip(sides, outcomes, strict=True)]
        changes = [
            max((distance(own, x) for x in more), default=0)
            for own, more in zip(results, repeats, strict=True)
        ]
        for index, more in enumerate(repeats):
            if 0 < changes[index] < np.inf:
                # One run may be right by luck, so the worst is judged.
                other = _values(meant) or results[1 - index]
                results[index] = max([results[index], *more], key=functools.partial(distance, other))
        for role, side, change in zip(ROLES, sides, changes, strict=True):
            notes += [f"{role}: {note}" for note in side.notes]
            if change:
                notes.append(
                    f"{role} is not deterministic: its results change by up to {change:.2g} between runs"
                )

        if decision := _on_whole(sides, outcomes, inputs, meant):
            outputs = {"": Output(sides, outcomes, inputs, References(decided=decision))}
        else:
            varying, outputs = [i for i, change in enumerate(changes) if change], {}
            for index, path in enumerate(results[0]):
                definition = list(meant.values())[index] if meant else None
                values = [list(own.values())[index] for own in results]
                picked = [dataclasses.replace(side, pick=index) for side in sides]
                outputs[path] = _output(self, picked, values, inputs, definition, varying)
        for output in outputs.values():
            output.note(*notes)
        return outputs


def made_for(definition: Side, sides: Sequence[Side], made: Sequence[Side]) -> Side | None:
    """What was `made` of the side that is also the definition, if one is. Its runs then serve both."""
    return next((new for old, new in zip(sides, made, strict=True) if is_same_code(old, definition)), None)


def _on_whole(
    sides: Sequence[Side], outcomes: Sequence[Outcome], inputs: Inputs, meant: dict[str, Candidates]
) -> Decision | None:
    """The decision where the outputs cannot be judged one by one."""
    results = [each.by_path() for each in outcomes]
    if len(results[0]) <= 1 and not meant and (decision := on_empty(sides, outcomes, inputs)):
        return decision
    if failed := [each.status for each in outcomes if each.value is None]:
        reasons = [
            f"{each.status}: {each.reason}" if each.value is None and not side.is_exact else ""
            for side, each in zip(sides, outcomes, strict=True)
        ]
        return _unmeasured(sides, reasons, advice.FOR_STATUS[failed[0]], [each.status for each in outcomes])
    parts = [list(_candidates(side, inputs, own).values()) for side, own in zip(sides, results, strict=True)]
    if decision := held_to(on_decomposition, parts, list(meant.values())):
        return decision
    defined = _values(meant)
    if not all(_line_up(own, defined or results[0]) for own in results):
        wanted = f", but op gives {_layout(defined)}" if meant else ""
        reasons = [
            "" if meant and _line_up(own, defined) else f"gives {_layout(own)}{wanted}" for own in results
        ]
        step = Advice("Both sides have to give the same outputs, in the same shapes and containers.")
        return _unmeasured(sides, reasons, step)
    return None


def _output(
    spec: FunctionSpec,
    sides: Sequence[Side],
    values: Sequence[Array],
    inputs: Inputs,
    definition: Candidates | None,
    varying: Sequence[int],
) -> Output:
    shape = (definition.formula.value if definition else values[1]).shape
    outcomes = [Outcome(x.reshape(shape)) for x in values]
    output = Output(sides, outcomes, inputs, definition=definition, varying=varying)
    output.precision, output.is_definition_assumed = spec.precision, spec.is_assumed
    if random := [i for i in varying if _is_random(output.candidates[i].formula)]:
        reasons = ["it is random, even in float64" if i in random else "" for i in range(2)]
        step = Advice("Switch dropout off with eval(), or pass the random numbers as an input.")
        output.references = References(decided=_unmeasured(sides, reasons, step).but(random=random))
    elif decision := held_to(
        on_selection, [[own] for own in output.candidates], [definition] if definition else []
    ):
        output.references = References(decided=decision)
    else:
        output.references = references_for(output)
    if others := {x.shape for x in values} - {shape}:
        output.reshaped = True
        output.note(f"the shapes differ, {others.pop()} against {shape}")
    return output


def _values(outputs: Mapping[str, Candidates]) -> Results:
    return {path: each.formula.value for path, each in outputs.items()}


def _candidates(side: Side, inputs: Inputs, results: Results) -> dict[str, Candidates]:
    return {
        path: Candidates(dataclasses.replace(side, pick=index), inputs, value)
        for index, (path, value) in enumerate(results.items())
    }


def names_pair_up(first: Results, second: Results) -> bool:
    """Tuples pair up by position and dicts by key. A dict and a tuple do only if their shapes tell how."""
    keyed = [any("['" in path for path in own) for own in (first, second)]
    if all(keyed):
        return list(first) == list(second)
    return not any(keyed) or len({x.squeeze().shape for x in first.values()}) == len(first)


def _line_up(first: Results, second: Results) -> bool:
    shapes = [[x.squeeze().shape for x in own.values()] for own in (first, second)]
    return shapes[0] == shapes[1] and names_pair_up(first, second)


def _layout(results: Results) -> str:
    shown = list(results.items())[:6]
    return ", ".join(f"{path} of shape {x.shape}" if path else f"shape {x.shape}" for path, x in shown)


def _unmeasured(
    sides: Sequence[Side], reasons: Sequence[str], step: Advice, statuses: Sequence[str] = ("ok", "ok")
) -> Decision:
    accuracies = [
        Accuracy(side.label, status, reason=reason)
        for side, status, reason in zip(sides, statuses, reasons, strict=True)
    ]
    return Decision(Culprit.UNDECIDED, Cause.UNDECIDED, accuracies, step)


def _worst_accuracies(decisions: Iterable[Decision]) -> list[Accuracy]:
    return list(map(worst_of, zip(*(each.final_accuracies() for each in decisions), strict=True)))


def _repeats(spec: Spec, side: Side, first: Outcome, inputs: Inputs) -> list[Results]:
    """The results of further runs, where they differ from the first."""
    if not (results := first.by_path()) or first.is_repeated or not side.reruns or side.is_exact:
        return []
    # Among many results, one that varies shows at the first repeat.
    count = 1 if sum(x.size for x in results.values()) > LARGE else thresholds.RUNS - 1
    runs = (spec.run(side, inputs).by_path() for _ in range(count))
    return [again for again in runs if distance(results, again)]


def distance(first: Results, second: Results) -> float:
    """The largest gap. It is infinite only if the outputs do not pair up."""
    if [x.size for x in first.values()] != [x.size for x in second.values()]:
        return np.inf
    largest = 0.0
    for a, b in zip(first.values(), second.values(), strict=True):
        if not same_bits(a, b := b.reshape(a.shape)):
            with ieee():
                gaps = np.where(nonfinite_mismatch(widen(a), widen(b)), np.inf, gap(a, b))
                largest = max(largest, float(np.nan_to_num(gaps).max(initial=0)))
    return largest


def _is_random(formula: Formula) -> bool:
    try:
        first, second = formula.base, formula.wide()
    except NoReference:
        return False
    with ieee():
        return bool((gap(first, second) > thresholds.RANDOM_GAP * np.abs(first).max(initial=0)).any())
