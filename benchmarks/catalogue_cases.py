"""The cases on which `catalogue.py` tries each operator, and the results that ulpscope blames."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ulpscope._arrays.formats import DTYPES, Array, is_integer, round_to, widen
from ulpscope._common.errors import UlpscopeError
from ulpscope._operators.distributions import Cell, input_shapes
from ulpscope._operators.families import VALUES
from ulpscope._operators.operator import Operator
from ulpscope._sides.resolve import IN_PROCESS, runnable
from ulpscope._sides.side import Inputs
from ulpscope._verdict.accuracy import Accuracy
from ulpscope._verdict.operator_spec import OperatorSpec, truth_of
from ulpscope._verdict.trial import Trial

FORMATS = ("float64", "float32", "float16", "bfloat16")
FAMILIES = ("tiny", "large", "far", "constant", "sparse")
LONG = 1025


class Blame(NamedTuple):
    op: str
    backend: str
    dtype: str
    case: str
    inputs: tuple[Array, ...]
    value: Array
    accuracy: Accuracy


def cases(op: Operator, dtype: str) -> Iterator[tuple[str, tuple[Array, ...]]]:
    """Each family of values at the operator's usual shape, then a batch of it, and then a long row."""
    usual = (65,) if op.elementwise else op.shapes[-1]
    found = [("uniform", usual, ""), ("normal", usual, ""), *((name, usual, name) for name in FAMILIES)]
    if not op.elementwise and op.axes.startswith("..."):
        found.append(("batched", (2, 3, *(min(n, 17) for n in usual[-2:])), ""))
    if op.axes.partition(",")[0] in ("...", "...d", "...k", "...mk", "mk") and not op.elementwise:
        found.append(("long", (*(min(n, 2) for n in usual[:-1]), LONG), "positive"))
    for name, shape, family in found:
        cell = Cell.of(shape, "float64", "uniform" if name == "uniform" else "normal", 1)
        rng = cell.rng(0, 0)
        arrays = [cell.array(rng, each) for each in input_shapes(op, shape)]
        arrays[0] = VALUES[family](arrays[0], rng) if family else arrays[0]
        arrays = list(map(np.asarray, op.prepare(*arrays))) if op.prepare else arrays
        rounded = tuple(x if is_integer(x.dtype) else round_to(x, DTYPES[dtype]) for x in arrays)
        if all(np.isfinite(widen(x)).all() for x in rounded):
            yield name, rounded


def survey(op: Operator) -> tuple[Counter[tuple[str, str]], list[Blame]]:
    """The number of results by backend and grade, and the faulty ones."""
    spec, grades, blames = OperatorSpec(op), Counter[tuple[str, str]](), []
    sides = [spec.side(name) for name in runnable(op) if name in IN_PROCESS]
    for dtype in FORMATS:
        for name, arrays in cases(op, dtype):
            try:
                trial = Trial(spec, sides, spec.case(Inputs.of(arrays), np.random.default_rng(0)))
            except UlpscopeError:  # the operator is not defined for this shape
                continue
            for side, outcome, accuracy in zip(sides, trial.outcomes, trial.accuracies, strict=True):
                if (value := outcome.value) is None:
                    continue
                grade = "faulty" if value.shape != truth_of(trial).shape else accuracy.grade
                grades[side.name, grade] += 1
                if grade == "faulty":
                    blames.append(Blame(op.name, side.name, dtype, name, arrays, value, accuracy))
    return grades, blames
