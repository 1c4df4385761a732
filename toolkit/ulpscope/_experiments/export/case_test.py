"""Cases and their right answers as generated code: a parametrized pytest file, or a script for one case."""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ulpscope._arrays.convert import framework_of, is_array
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, coarsest, is_integer, widen
from ulpscope._arrays.frameworks import FRAMEWORKS
from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import count
from ulpscope._experiments.cases import Prepared, by_definition
from ulpscope._references.exact import OperatorTruth
from ulpscope._references.inferred import Inferred
from ulpscope._references.noise import Noise
from ulpscope._sides.detect import bound_to
from ulpscope._sides.side import Inputs, Side
from ulpscope._verdict.expectation import Expectation, at_a_jump, expectation, keeps_integers, usual_cut
from ulpscope._verdict.gradient_spec import GradientSpec
from ulpscope._verdict.operator_spec import OperatorSpec, truth_of
from ulpscope._verdict.trial import Trial

from . import codegen as code


class SideCase(NamedTuple):
    """The side at `position` in one trial, which is None outside the domain."""

    title: str
    prepared: Prepared
    position: int
    trial: Trial | None


class Demand(NamedTuple):
    """One output of a side: how code computes it, what it gave, and the right answer if there is just one."""

    name: str
    # The arguments of `Script.add`.
    side: Side
    output: str
    parameter: str
    value: Array | None
    expected: Expectation | None

    @property
    def is_met(self) -> bool:
        return self.expected is not None and meets(self.value, self.expected)


def meets(value: Array | None, expected: Expectation) -> bool:
    """What the generated `check` decides."""
    if value is None or value.shape != expected.value.shape:
        return False
    if expected.limit is None and is_integer(expected.value.dtype):
        return bool(value.tolist() == expected.value.tolist())
    with ieee():
        limit = 0 if expected.limit is None else expected.limit
        return bool(np.isclose(widen(value), widen(expected.value), 0, limit, equal_nan=True).all())


def standing_alone(side: Side, inputs: Inputs) -> Side:
    """The side as generated code calls it, which makes every input an array or a tensor."""
    inputs.refuse_encoded()
    if not all(map(is_array, inputs.given)):
        raise UlpscopeError(
            "Generated code stores positional inputs as arrays. Give numbers and lists by keyword, with all "
            "inputs in one dict."
        )
    return bound_to(side, inputs)


def _from_reference(truth: Inferred, value: Array | None) -> Expectation | None:
    """As `expectation`, for the reference of a function."""
    if is_integer(truth.dtype) or not math.prod(truth.shape):
        return None if truth.rounded().undecided else Expectation(truth.rounded().value)
    given = coarsest(*(x.dtype for x in (*truth.inputs, value) if x is not None))
    reference = truth.rounded(given if given and truth.dtype.kind != "c" else truth.dtype)
    if reference.undecided:
        return None
    with ieee():
        noise = Noise(truth, reference, truth.probes[-1])
        limit = (noise.limit(math.inf) + 1) * noise.level
    return Expectation(reference.value, np.where(np.isfinite(limit + widen(reference.value)), limit, 0.0))


def _function_demands(case: SideCase, trial: Trial) -> Iterator[Demand]:
    spec, meant = trial.spec, by_definition(trial)
    example = case.prepared.example if isinstance(spec, GradientSpec) else trial.inputs
    forward = standing_alone(case.prepared.forward[case.position], example)
    given, paths = trial.outcomes[case.position].by_path(), list(meant.outcomes[0].by_path())
    is_right = trial.accuracies[case.position].grade != "faulty"
    for index, (name, output) in enumerate(meant.outputs.items()):
        # A side that lacks the output is asked for it under the definition's path.
        path, value = list(given.items())[index] if len(given) == len(paths) else (paths[index], None)
        demand = Demand(name, forward, path, "", value, None)
        if isinstance(spec, GradientSpec):
            demand = for_gradient(demand, case.prepared.names, len(trial.inputs.arrays))
        if output.references.truths and isinstance(truth := output.references.truths[0], Inferred):
            # Sound algorithms may be accurate only in norm. The strict limit is for a fault that this hides.
            demand = demand._replace(expected=_from_reference(truth.loosened(), value))
            if not is_right and len(paths) == 1 and demand.is_met:
                demand = demand._replace(expected=_from_reference(truth, value))
            elif is_right and value is not None and value.shape == truth.shape and not demand.is_met:
                demand = demand._replace(expected=None)  # excused by a jump, or too close to call
        yield demand


def for_gradient(forward: Demand, names: Sequence[str], arrays: int) -> Demand:
    if arrays > len(names) + 1:
        raise UlpscopeError("Generated code differentiates one output. Let the functions return just one.")
    if (name := forward.name) in names:
        return forward._replace(side=dataclasses.replace(forward.side, wrt=names.index(name)), output="")  # type: ignore[call-arg]
    if not FRAMEWORKS["torch"].is_module(forward.side.function):
        raise UlpscopeError(f"To export the gradient for {name}, give the torch module itself as the side.")
    return forward._replace(output="", parameter=name)


def demands(case: SideCase, rule: str, returns: np.dtype | None) -> list[Demand]:
    """For an operator, `rule` is how the side drops fractions, and `returns` its result's dtype."""
    if not (trial := case.trial):
        return []
    trial.inputs.refuse_encoded()
    if not trial.inputs.is_dense:
        dense = Trial(trial.spec, trial.sides, trial.inputs.dense())
        if dense.accuracies[case.position].grade != trial.accuracies[case.position].grade:
            raise UlpscopeError(
                "Generated code stores contiguous inputs, but this result depends on the example's strides. "
                "Call assert_accurate on the strided inputs in your test instead."
            )
    if not isinstance(trial.spec, OperatorSpec):
        return list(_function_demands(case, trial))
    side, value = trial.sides[case.position], trial.outcomes[case.position].value
    if any(map(framework_of, trial.inputs.given)):
        side = bound_to(side, trial.inputs)
    return [Demand("", side, "", "", value, expectation(truth_of(trial), returns, rule))]


def operator_results(cases: Sequence[SideCase]) -> list[tuple[OperatorTruth, Array]]:
    return [
        (truth_of(trial), value)
        for _, _, position, trial in cases
        if trial and isinstance(trial.spec, OperatorSpec)
        if (value := trial.outcomes[position].value) is not None
    ]


def parametrized_test(cases: Sequence[SideCase], preface: str = "", strict: bool = False) -> str:
    """`strict` demands the correctly rounded value even of a float result."""
    spec, side = cases[0].prepared.spec, cases[0].prepared.sides[cases[0].position]
    if side.is_exact:
        raise UlpscopeError("A test runs its side, so that cannot be 'exact'.")
    given = operator_results(cases)
    rule, returns = usual_cut(given), {truth.inputs[0].dtype: value.dtype for truth, value in given}
    script, functions, rows, arrays = code.new_script(), dict[object, str](), [], list[Array]()
    passing = left_out = unseen = 0
    for case in cases:
        if not (trial := case.trial) or (isinstance(spec, OperatorSpec) and at_a_jump(truth_of(trial))):
            left_out += 1
            continue
        met = []
        for demand in (found := demands(case, rule, returns.get(trial.inputs.arrays[0].dtype))):
            if not demand.expected:
                left_out += 1
                continue
            side, expected = demand.side, Expectation(demand.expected.value) if strict else demand.expected
            if (key := (id(case.prepared), demand.name, demand.output)) not in functions:
                functions[key] = f"run_{len(functions)}"
                script.add(functions[key], side, demand.output, demand.parameter)
            title = f"{case.title}, {demand.name}" if len(found) > 1 else case.title
            inputs = code.arguments(map(code.literal, trial.inputs.arrays), "[]")
            parts = [functions[key], inputs, *code.expected_arguments(expected), f"id={title!r}"]
            rows.append(f"pytest.param{code.arguments(parts)}")
            arrays += [*trial.inputs.arrays, expected.value]
            met.append(meets(demand.value, expected))
        passing += sum(met)
        if met and all(met) and not strict and trial.accuracies[case.position].grade == "faulty":
            unseen += 1
    if not rows:
        raise UlpscopeError("None of these cases has one right answer, so there is nothing to test.")
    facts = [f"{side.label} passes {passing:,} of these {count(len(rows), 'case')}"]
    if any(keeps_integers(truth, value.dtype) for truth, value in given):
        facts.append(f"integer results are the exact value {rule}")
    if left_out:
        facts.append(f"{left_out:,} without one right answer are left out")
    if unseen:
        facts.append(
            f"in {unseen:,} that it passes it is still wrong, by less than a limit per element can show"
        )
    name = re.sub(r"\W", "_", spec.name)
    test = [
        '@pytest.mark.parametrize("run, inputs, expected, limit", CASES)',
        f"def test_{name}(run, inputs, expected, limit):",
        "    actual = call(run, inputs)",
        "    check(actual, expected, limit)",
    ]
    if isinstance(spec, OperatorSpec) and spec.op.result:
        test.append("    assert actual.dtype == expected.dtype")
    body = [f"CASES = {code.arguments(rows, '[]')}", "\n".join(test)]
    header = code.comment(f"ulpscope: {'; '.join(facts)}") + preface
    return header + code.module(script, side, arrays, body, pytest=True)


def reproducer(demand: Demand, inputs: Sequence[Array], source: str) -> str:
    """A script that fails for as long as the side does. `source` says where the expected value comes from."""
    script, arrays = code.new_script(), list(inputs)
    script.add("run", demand.side, demand.output, demand.parameter)
    steps = [f"inputs = {code.arguments(map(code.literal, inputs), '[]')}", "actual = call(run, inputs)"]
    if demand.expected:
        value, limit = code.expected_arguments(demand.expected)
        steps += [code.comment(source).rstrip(), f"expected = {value}", f"limit = {limit}"]
        steps.append("check(actual, expected, limit)")
        arrays.append(demand.expected.value)
    steps.append('print("It does not reproduce here:", actual.tolist())')
    return code.module(script, demand.side, arrays, ["\n".join(steps)], pytest=False)
