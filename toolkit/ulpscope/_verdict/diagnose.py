"""From two sides and their inputs to a verdict, with or without an operator."""

import math
from typing import Any

import numpy as np

from ulpscope._arrays.convert import outputs_of
from ulpscope._arrays.printed import refuse_printed
from ulpscope._common.errors import UlpscopeError, whole_number
from ulpscope._operators.lookup import find
from ulpscope._operators.operator import Operator
from ulpscope._references.truth import Truth
from ulpscope._sides.detect import fitted
from ulpscope._sides.resolve import resolve
from ulpscope._sides.side import Inputs

from .bias import examine
from .outputs import judge_functions
from .sampled import judge_sample
from .verdict import MISSHAPEN, Verdict, judge, run


def operator_for(op: Any, params: dict[str, Any]) -> Operator | None:
    if op is not None and not callable(op):
        return find(op, params)
    if params:
        raise UlpscopeError(
            f"Unknown argument {next(iter(params))!r}. Keywords, grad= among them, need op= to name an "
            "operator of the catalogue. Bind your own function's with functools.partial."
        )
    return None


def _sample_size(op: Any, params: dict[str, Any]) -> int | None:
    """Takes `sample` out of `params`, unless a user's operator has a parameter of that name."""
    named = op is not None and not callable(op)
    if "sample" not in params or (named and "sample" in find(op).params):
        return None
    if (size := params.pop("sample")) is not None and not named:
        raise UlpscopeError("sample= needs op= to name an operator, which says what each result depends on.")
    return None if size is None else whole_number("sample", size, least=1)


def diagnose(
    actual: Any, expected: Any, inputs: Any, op: Any = None, *, dtype: Any = None, **params: Any
) -> Verdict:
    """Say which side is wrong on `inputs`, and why, by measuring both against a reference.

    A side is a function or module, `on(backend, fn)`, a result computed elsewhere, "exact", or with
    `op` a backend's name. Without `op`, the reference is what each function computes in high precision.
    `op` is a name from the catalogue, an operator from `define`, or a function that says what is meant.

    `dtype` says how to read raw bits. `grad=True`, or an input's name, judges the gradient; its dy may
    follow the inputs. `sample=N` judges about N of an operator's results, where all would take too long.
    Other keywords are the operator's parameters.
    """
    size = _sample_size(op, params)
    operator, case = operator_for(op, params), Inputs.of(inputs, dtype)
    operator = operator and operator.taking(len(case.arrays))
    sides = [resolve(side, operator, case.bits, results=True) for side in (actual, expected)]
    if any(side.result is not None for side in sides):
        # Sides that run here get the very inputs that the reference gets, printed or not.
        for what, values in (("actual", actual), ("expected", expected), ("An input", case.given)):
            for _, value in outputs_of(values):
                refuse_printed(value, what)
    if operator is None:
        return judge_functions(sides, case, None if op is None else resolve(op, None))
    given, case = case, case.completed(operator, np.random.default_rng(0))
    if case is not given and any(side.result is not None for side in sides):
        raise UlpscopeError(
            "A finished gradient belongs to one dy. Give that after the inputs, as in (x, dy)."
        )
    if size and size < math.prod(operator.check([x.shape for x in case.arrays], ())):
        return judge_sample([fitted(side, case) for side in sides], case, operator, size)
    truth, sides = Truth(operator, case.arrays), [fitted(side, case) for side in sides]
    outcomes = [run(side, case, truth) for side in sides]
    accuracies = [examine(side, got, case, truth) for side, got in zip(sides, outcomes, strict=True)]
    return judge(sides, outcomes, accuracies, case, truth)


def assert_accurate(fn: Any, inputs: Any, op: Any = None, *, dtype: Any = None, **params: Any) -> None:
    """Raise AssertionError, with the verdict as its message, unless rounding explains all of `fn`'s error.

    Without `op`, `fn` is held to its own formula, so a wrong formula passes. An undecided verdict fails.
    The arguments are those of `diagnose`.
    """
    __tracebackhide__ = True
    verdict = diagnose(fn, "exact", inputs, op, dtype=dtype, **params)
    if verdict.culprit != "neither" or verdict.advice == MISSHAPEN:
        raise AssertionError(str(verdict))
