"""An operator of the catalogue, or one from `define`, as the spec."""

import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array, is_integer
from ulpscope._common.errors import UlpscopeError
from ulpscope._operators.distributions import Cell, per_input
from ulpscope._operators.operator import Operator
from ulpscope._operators.parts import divisible
from ulpscope._references.exact import OperatorTruth
from ulpscope._references.sample import Axes
from ulpscope._sides.detect import detect_framework
from ulpscope._sides.resolve import resolve
from ulpscope._sides.side import JOINED, Inputs, Outcome, Side

from .accuracy import Accuracy, worst_of
from .libraries import with_conventions
from .output import Output, References, exact_outcome
from .trial import FLOAT64, UNIFORM, Spec, Trial


@dataclass(frozen=True)
class OperatorSpec(Spec):
    op: Operator
    # False where the sides round a constant, which moves all results one way as a truncating store does.
    checks_drift: bool = True

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def operator_name(self) -> str:
        return self.name

    def side(self, given: Any, bits: np.dtype | None = None, results: bool = False) -> Side:
        return resolve(given, self.op, bits, results)

    def cells(
        self, shapes: Any = None, dtypes: Any = None, distributions: Any = None, scales: Any = None
    ) -> list[Cell]:
        if self.example:
            return super().cells(shapes, dtypes, distributions, scales)
        return self._grid(
            list(self.op.shapes) if shapes is None else shapes,
            FLOAT64 if dtypes is None else dtypes,
            UNIFORM if distributions is None else distributions,
            scales,
        )

    def _by_position(self, shapes: dict[str, Any]) -> Any:
        if self.example:
            return super()._by_position(shapes)
        if shapes.keys() != set(names := (self.op.forward or self.op).inputs):
            raise UlpscopeError(f"A dict of shapes names each input of {self.name}: {', '.join(names)}.")
        return per_input([shapes[name] for name in names])

    def forward_inputs(self, cell: Cell, rng: np.random.Generator, as_given: bool = False) -> Inputs:
        """Without an example, a gradient's dy is drawn with the rest."""
        if self.example:
            return super().forward_inputs(cell, rng, as_given)
        return Inputs.of(cell.inputs(self.op, rng))

    def ready(self, sides: Sequence[Side], cell: Cell) -> tuple[Spec, list[Side]]:
        if self.example:
            return super().ready(sides, cell)
        # Its own draws need no variant, and their dy could be mistaken for a variant's input.
        first = self.forward_inputs(cell, cell.rng(0, 0))
        return self, [detect_framework(side, first) for side in sides]

    def taking(self, inputs: Inputs) -> "OperatorSpec":
        """With the variant of the operator that takes these inputs, such as one with a bias."""
        shapes = [x.shape for x in inputs.for_operator(self.op).arrays]
        return dataclasses.replace(self, op=self.op.taking(len(shapes), shapes, dy="dy" in inputs.names))

    def prepared(self, sides: Sequence[Side], example: Inputs) -> tuple[Spec, list[Side]]:
        spec = self.taking(example)
        if spec.op is not self.op:
            sides = [spec.side(side) for side in sides]
        case = spec.case(example, np.random.default_rng(0))
        return spec, [detect_framework(side, case) for side in sides]

    def case(self, inputs: Inputs, rng: np.random.Generator) -> Inputs:
        inputs = inputs.completed(self.op, rng)
        self.op.check([x.shape for x in inputs.arrays], [x.dtype for x in inputs.arrays])
        return inputs

    def run(self, side: Side, inputs: Inputs) -> Outcome:
        return side.run(inputs)

    def exact(self, trial: Trial) -> Outcome:
        return exact_outcome(truth_of(trial))

    def outputs(self, trial: Trial) -> dict[str, Output]:
        truth, name, notes = OperatorTruth(self.op, trial.inputs.arrays), "", []
        if (forward := self.op.forward) and self.op.wrt is not None:
            name = forward.inputs[self.op.wrt]
            others = " and ".join(f"grad={other!r}" for other in forward.gradients if other != name)
            notes.append(
                f"this is the gradient for {name}" + (f"; {others} checks the other" if others else "")
            )
        references = References([truth] * len(trial.sides), notes=tuple(notes))
        outcomes = [run or Outcome(None) for run in trial.runs]
        output = Output(trial.sides, outcomes, trial.inputs, references, checks_drift=self.checks_drift)
        output.gradient_for, output.precision = name, self.precision
        output.reshaped = any(x.shape != truth.shape for x in output.values)
        return {"": output}

    def expected(self, trial: Trial) -> list[Array]:
        truths = (output.references.truths[0] for output in trial.outputs.values())
        return [truth.rounded(truth.float_dtype).value for truth in truths]

    def accuracies(self, trial: Trial) -> list[Accuracy]:
        # Only a convention changes a grade that an operator's exact result gave, so no cause is looked for.
        graded = map(with_conventions, trial.outputs.values())
        return list(map(worst_of, zip(*graded, strict=True)))

    def repeating_axes(self, inputs: Inputs) -> tuple[tuple[int, ...], Axes]:
        shapes = [x.shape for x in inputs.arrays]
        return self.op.check(shapes, ()), divisible(self.op, shapes)

    def rough_result(self, inputs: Inputs) -> Array | None:
        arrays = tuple(x if is_integer(x.dtype) or x.itemsize >= 4 else x.astype("f4") for x in inputs.arrays)
        for name in ("numpy", "scipy", *(each for each in ("torch", "jax", "paddle") if each in sys.modules)):
            with contextlib.suppress(UlpscopeError):
                if (value := self.side(name).run(Inputs.of(arrays)).value) is not None:
                    return value
        return None


@dataclass(frozen=True)
class AllGradients(OperatorSpec):
    """`op` is one gradient of an operator. Each of its gradients is an output."""

    @property
    def name(self) -> str:
        return f"{(self.op.forward or self.op).name}_grad"

    def _each(self, inputs: Inputs) -> dict[str, OperatorSpec]:
        """Beside floats, an integer input such as a label has no gradient."""
        forward = self.op.forward
        assert forward
        floats = [
            name for name, x in zip(forward.inputs, inputs.arrays, strict=False) if not is_integer(x.dtype)
        ]
        names = [name for name in forward.gradients if name in floats] or forward.gradients
        return {name: OperatorSpec(forward.gradient(name), precision=self.precision) for name in names}

    def side(self, given: Any, bits: np.dtype | None = None, results: bool = False) -> Side:
        side = super().side(given, bits, results)
        if not side.is_exact and side.wrt is None:
            raise UlpscopeError(
                f"For all gradients, give forward functions as sides. {side.name} gives one gradient, so "
                "name its input instead."
            )
        return side

    def run(self, side: Side, inputs: Inputs) -> Outcome:
        return _joined({name: spec.side(side).run(inputs) for name, spec in self._each(inputs).items()})

    def exact(self, trial: Trial) -> Outcome:
        return _joined(
            {name: exact_outcome(each.references.truths[0]) for name, each in trial.outputs.items()}
        )

    def outputs(self, trial: Trial) -> dict[str, Output]:
        outputs = {}
        for name, spec in self._each(trial.inputs).items():
            known = {
                i: run if run.value is None else Outcome(run.outputs[name])
                for i, run in enumerate(trial.runs)
                if run
            }
            sides = list(map(spec.side, trial.sides))
            outputs[name] = output = Trial(spec, sides, trial.inputs, known).outputs[""]
            output.references = References(output.references.truths)
        return outputs

    def repeating_axes(self, inputs: Inputs) -> tuple[tuple[int, ...], Axes]:
        raise UlpscopeError("A sample is of one gradient. Name its input.")


def truth_of(trial: Trial) -> OperatorTruth:
    """The exact result in a trial of an operator."""
    truth = trial.outputs[""].references.truths[0]
    assert isinstance(truth, OperatorTruth)
    return truth


def _joined(outcomes: dict[str, Outcome]) -> Outcome:
    values = {name: each.value for name, each in outcomes.items() if each.value is not None}
    failed = (each for each in outcomes.values() if each.value is None)
    return next(failed, None) or Outcome.picked(values, JOINED)
