"""Trials on cases that may lie outside a spec's domain, as `behaviour` and `search` run and show them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array, is_integer
from ulpscope._common.errors import UlpscopeError
from ulpscope._operators.distributions import Cell, shape_text
from ulpscope._sides.gradients import input_names
from ulpscope._sides.side import Inputs, Outcome, Side
from ulpscope._verdict.function_spec import FunctionSpec, NoDefinedResult
from ulpscope._verdict.gradient_spec import GradientSpec
from ulpscope._verdict.operator_spec import AllGradients, OperatorSpec, truth_of
from ulpscope._verdict.specs import as_spec
from ulpscope._verdict.trial import Spec, Trial

_SHOWN = 9


def defined_spec(op: Any, params: Mapping[str, Any], inputs: Any = None) -> Spec:
    """As `as_spec`, for the features that need to be told what is meant, and keep one result per operator."""
    if op is None:
        raise UlpscopeError("Give an operator's name first, or a function that says what is meant.")
    if isinstance(spec := as_spec(op, params, inputs), AllGradients):
        names = ", ".join((spec.op.forward or spec.op).gradients)
        raise UlpscopeError(f"Here an operator's gradients are taken one at a time. Name one of {names}.")
    return spec


def example_cells(spec: Spec, dtypes: Any = None) -> list[Cell]:
    """The example's own shape in each of `dtypes`."""
    shape = spec.example.takes.get("shape") if spec.example else None
    if shape and shape.default is shape.empty:
        raise UlpscopeError("Give the draw function a shape to start from, as in draw(rng, shape=(4, 8)).")
    return spec.cells(dtypes=dtypes)


@dataclass(frozen=True)
class Prepared:
    """A spec and its sides, ready for cases like `example`."""

    spec: Spec
    sides: Sequence[Side]
    example: Inputs
    # The sides before they were turned into backward passes.
    forward: Sequence[Side]

    @classmethod
    def of(cls, spec: Spec, given: Sequence[Any], example: Inputs, dtype: str = "") -> "Prepared":
        """With `dtype`, the user's modules are cast to it."""
        spec = spec.taking(example) if isinstance(spec, OperatorSpec) else spec
        forward = [spec.side(side) for side in given]
        if dtype:
            spec, forward = spec.cast(forward, dtype)
        # An operator's sides are not tried on the example, which may be outside its domain.
        spec, sides = (spec, forward) if isinstance(spec, OperatorSpec) else spec.prepared(forward, example)
        return cls(spec, sides, example, forward)

    @property
    def names(self) -> Sequence[str]:
        """Of the inputs, which a function's dy follows."""
        if isinstance(spec := self.spec, OperatorSpec):
            return spec.op.inputs
        return input_names(self._definition, self.example)

    @property
    def _definition(self) -> Side:
        """A function's forward pass."""
        spec = self.spec
        assert isinstance(spec, FunctionSpec)
        assert spec.definition
        return spec.forward if isinstance(spec, GradientSpec) and spec.forward else spec.definition

    def trial(self, inputs: Inputs) -> Trial:
        """Raises NoDefinedResult, with the reason, for inputs outside the domain. No side is run."""
        spec = self.spec
        if isinstance(spec, FunctionSpec) and (outcome := spec.run(self._definition, inputs)).value is None:
            raise NoDefinedResult(outcome.reason)
        try:
            trial = Trial(spec, self.sides, spec.case(inputs, np.random.default_rng(0)))
        except UlpscopeError as error:
            raise NoDefinedResult(str(error).rstrip(".")) from None
        backward = spec.definition if isinstance(spec, GradientSpec) else None
        if backward and (outcome := spec.run(backward, trial.inputs)).value is None:
            raise NoDefinedResult(outcome.reason)
        return trial


def by_definition(trial: Trial) -> Trial:
    """The same case, with the function that says what is meant as the side under test."""
    spec = trial.spec
    assert isinstance(spec, FunctionSpec)
    assert spec.definition
    return Trial(spec, [spec.definition, spec.side("exact")], trial.inputs)


def is_misshapen(trial: Trial, index: int) -> bool:
    """Whether that side gives a result, but not in the shapes that are meant."""
    if trial.sides[index].is_exact or not (given := trial.outcomes[index].by_path()):
        return False
    if isinstance(trial.spec, OperatorSpec):
        meant = [truth_of(trial).shape]
    else:
        meant = [x.shape for x in trial.spec.expected(trial)]
    return [x.shape for x in given.values()] != meant


def _values_text(items: Sequence[Any], shape: tuple[int, ...]) -> str:
    if not len(items):
        return f"empty ({shape_text(shape)})"
    if not shape:
        return str(items[0])
    if len(items) > _SHOWN and all(str(item) == str(items[0]) for item in items):
        return f"all {items[0]!s} ({shape_text(shape)})"
    listed = f"[{', '.join(map(str, items[:_SHOWN]))}{', ...' if len(items) > _SHOWN else ''}]"
    return listed if len(shape) == 1 and len(items) <= _SHOWN else f"{listed} ({shape_text(shape)})"


def array_text(x: Array) -> str:
    return _values_text(list(x.ravel()), x.shape)


def outcome_text(outcome: Outcome) -> str:
    return "; ".join(f"{path} {array_text(x)}".lstrip() for path, x in outcome.by_path().items())


def exact_text(trial: Trial) -> str:
    if not isinstance(trial.spec, OperatorSpec):
        return outcome_text(trial.spec.exact(trial)) or "not known"
    truth = truth_of(trial)
    if truth.op.truncates and all(is_integer(x.dtype) for x in truth.inputs):
        return _values_text(["nan" if each is None else each for each in truth.fractions()], truth.shape)
    if is_integer(truth.dtype) and not truth.op.result:
        return _values_text(truth.integers(), truth.shape)
    reference = truth.rounded()
    return array_text(reference.value) if reference.certified else "not known"
