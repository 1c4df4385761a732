"""What calibration has to know about a spec. Only here do operators and functions differ."""

import dataclasses
from collections.abc import Sequence

from ulpscope._arrays.formats import Array
from ulpscope._common.errors import UlpscopeError
from ulpscope._operators.operator import Operator
from ulpscope._references.enclosed import MAX_WORK
from ulpscope._references.exact import other_orders
from ulpscope._sides.recording import Recorded, RecordedCase, Recording
from ulpscope._sides.resolve import resolve
from ulpscope._sides.side import Inputs, Outcome, Side
from ulpscope._verdict.function_spec import FunctionSpec
from ulpscope._verdict.grade import measure
from ulpscope._verdict.gradient_spec import GradientSpec
from ulpscope._verdict.operator_spec import AllGradients, OperatorSpec, truth_of
from ulpscope._verdict.trial import Spec, Trial

# The ball operations that the references of the first draws may cost together: about a second.
_JUDGED_WORK = 1e6
# A function's references cost several runs and maybe a replay, so only a few draws are judged.
_JUDGED_FUNCTIONS = 3
_WORK_PER_ELEMENT = 4


@dataclasses.dataclass(frozen=True)
class SpecFacts:
    """For functions, about which nothing is known beforehand."""

    # The inputs and parameters whose gradients are compared.
    gradients: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    # Whether Paddle's OpTest can check it, by its max_relative_error.
    has_relative_limit: bool = False
    op: Operator | None = None
    # The function that says what is meant, if there is one.
    definition: Side | None = None

    def affordable_references(self, inputs: Inputs) -> int:
        """How many draws of this size can be judged in reasonable time."""
        work = _WORK_PER_ELEMENT * (sum(x.size for x in inputs.arrays) + 1)
        return min(max(int(_JUDGED_WORK // work), 1), _JUDGED_FUNCTIONS)

    def orders(self, arrays: Sequence[Array], last_only: bool = False) -> list[Array]:
        """The results of other evaluation orders."""
        return []

    def faulty_orders(self, trial: Trial) -> set[int]:
        return set()

    def is_unrounded(self, inputs: Inputs) -> bool:
        return False

    def varies_by_library(self, result: Array) -> bool:
        """Whether sound implementations may differ by more than their order of evaluation."""
        return True

    def recorded_cases(self, recording: Recording) -> list[RecordedCase]:
        if self.gradients:
            raise UlpscopeError("Recordings hold no gradients of a function, so recordings= excludes grad=.")
        if not self.definition:
            raise UlpscopeError("recordings= needs op= to say which recorded cases to use.")
        return list(recording._cases.values()) if recording._definition else []

    def recorded_inputs(self, case: RecordedCase) -> Inputs:
        return case.as_inputs()

    def recorded_side(self, side: Recorded) -> Side:
        side.check_definition(self.definition)
        return side


@dataclasses.dataclass(frozen=True, kw_only=True)
class OperatorFacts(SpecFacts):
    op: Operator = dataclasses.field()

    def affordable_references(self, inputs: Inputs) -> int:
        work = self.op.cost([x.shape for x in inputs.arrays])
        return 0 if work > MAX_WORK else max(int(_JUDGED_WORK // max(work, 1)), 1)

    def orders(self, arrays: Sequence[Array], last_only: bool = False) -> list[Array]:
        op = dataclasses.replace(self.op, orders=self.op.orders[-1:]) if last_only else self.op
        return other_orders(op, tuple(arrays))

    def faulty_orders(self, trial: Trial) -> set[int]:
        truth, orders = truth_of(trial), self.orders(trial.inputs.arrays)
        return {i for i, value in enumerate(orders) if measure("", Outcome(value), truth).grade == "faulty"}

    def is_unrounded(self, inputs: Inputs) -> bool:
        takes_modulus = self.op.real_result and any(x.dtype.kind == "c" for x in inputs.arrays)
        return self.op.is_unrounded and not takes_modulus

    def varies_by_library(self, result: Array) -> bool:
        return not (self.op.excuse or (self.op.correctly_rounded and result.dtype.kind != "c"))

    def recorded_cases(self, recording: Recording) -> list[RecordedCase]:
        return recording._of(self.op)

    def recorded_inputs(self, case: RecordedCase) -> Inputs:
        return Inputs.of(case.inputs)

    def recorded_side(self, side: Recorded) -> Side:
        return resolve(side, self.op)


def facts_of(spec: Spec) -> SpecFacts:
    if isinstance(spec, GradientSpec):
        note = f"it holds for the gradients for {', '.join(spec.wrt)} under a standard normal dy"
        return SpecFacts(spec.wrt, (f"{note}, and not for the forward pass",))
    if not isinstance(spec, OperatorSpec):
        return SpecFacts(definition=spec.definition if isinstance(spec, FunctionSpec) else None)
    op, forward = spec.op, spec.op.forward
    if forward is None or op.wrt is None:
        return OperatorFacts(op=op)
    if isinstance(spec, AllGradients):
        names = list(forward.gradients)
        why = f"Each gradient of {forward.name} needs a tolerance of its own. Give"
        raise UlpscopeError(
            f"{why} {' and then '.join(f'grad={name!r}' for name in names)}.",
            shell=f"{why} {' and then '.join(f'--grad {name}' for name in names)}.",
        )
    name = forward.inputs[op.wrt]
    others = " and ".join(other for other in forward.gradients if other != name)
    notes = (f"it holds only for the gradient for {name}, not for {others}",) if others else ()
    return OperatorFacts((name,), notes, has_relative_limit=True, op=op)
