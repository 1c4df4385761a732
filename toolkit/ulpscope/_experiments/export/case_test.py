"""Cases and their mathematical answers as a parametrized pytest file."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, is_integer, widen
from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import count
from ulpscope._references.exact import OperatorTruth
from ulpscope._sides.side import Outcome, Side
from ulpscope._verdict.expectation import Expectation, at_a_jump, expectation, keeps_integers, usual_cut

from . import codegen as code


class Example(NamedTuple):
    """One side on one case. `truth` is None outside the operator's domain."""

    title: str
    side: Side
    truth: OperatorTruth | None
    outcome: Outcome


def meets(value: Array | None, expected: Expectation) -> bool:
    """What the generated `check` decides."""
    if value is None or value.shape != expected.value.shape:
        return False
    if expected.limit is None and is_integer(expected.value.dtype):
        return bool(value.tolist() == expected.value.tolist())
    with ieee():
        limit = 0 if expected.limit is None else expected.limit
        return bool(np.isclose(widen(value), widen(expected.value), 0, limit, equal_nan=True).all())


def parametrized_test(examples: Sequence[Example], preface: str = "", strict: bool = False) -> str:
    """`strict` demands the correctly rounded value even of a float result."""
    side = examples[0].side
    if side.is_exact:
        raise UlpscopeError("A test runs its side, so that cannot be 'exact'.")
    results = [(e.truth, e.outcome.value) for e in examples if e.truth and e.outcome.value is not None]
    rule, returns = usual_cut(results), {truth.inputs[0].dtype: value.dtype for truth, value in results}
    script, functions, rows, arrays, passing = code.new_script(), dict[str, str](), [], list[Array](), 0
    for title, own, truth, outcome in examples:
        if not truth or not (expected := expectation(truth, returns.get(truth.inputs[0].dtype), rule)):
            continue
        if at_a_jump(truth):
            continue
        expected = Expectation(expected.value) if strict else expected
        if (key := f"{own.source} {getattr(own, 'keywords', {})}") not in functions:
            functions[key] = f"run_{len(functions)}"
            script.add(functions[key], own)
        inputs = code.arguments(map(code.literal, truth.inputs), "[]")
        parts = [functions[key], inputs, *code.expected_arguments(expected), f"id={title!r}"]
        rows.append(f"pytest.param{code.arguments(parts)}")
        arrays += [*truth.inputs, expected.value]
        passing += meets(outcome.value, expected)
        op = truth.op
    if not rows:
        raise UlpscopeError("None of these cases has one right answer, so there is nothing to test.")
    facts = [f"{side.label} passes {passing:,} of these {count(len(rows), 'case')}"]
    if any(keeps_integers(truth, value.dtype) for truth, value in results):
        facts.append(f"integer results are the exact value {rule}")
    if left_out := len(examples) - len(rows):
        facts.append(f"{left_out:,} without one right answer are left out")
    test = [
        '@pytest.mark.parametrize("run, inputs, expected, limit", CASES)',
        f"def test_{op.name}(run, inputs, expected, limit):",
        "    actual = call(run, inputs)",
        "    check(actual, expected, limit)",
        *["    assert actual.dtype == expected.dtype"] * bool(op.result),
    ]
    body = [f"CASES = {code.arguments(rows, '[]')}", "\n".join(test)]
    return (
        code.comment(f"ulpscope: {'; '.join(facts)}")
        + preface
        + code.module(script, side, arrays, body, True)
    )
