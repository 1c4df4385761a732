"""From two sides and their inputs to a verdict."""

from typing import Any

import numpy as np

from ulpscope._arrays.convert import outputs_of
from ulpscope._arrays.printed import refuse_printed
from ulpscope._common import progress
from ulpscope._common.errors import UlpscopeError, whole_number
from ulpscope._interpreters.spares import reusing_memory
from ulpscope._operators.lookup import find
from ulpscope._sides.resolve import FromFile, told_apart
from ulpscope._sides.side import Inputs
from ulpscope._sides.state import keeping_random_state

from .memory import refuse_too_large
from .sampled import sample_of
from .specs import as_spec
from .trial import Trial
from .verdict import Verdict


def _sample_size(op: Any, params: dict[str, Any]) -> int | None:
    """Takes `sample` out of `params`, unless a user's operator has a parameter of that name."""
    if "sample" not in params or (op is not None and not callable(op) and "sample" in find(op).params):
        return None
    size = params.pop("sample")
    return None if size is None else whole_number("sample", size, least=1)


@keeping_random_state()
def diagnose(
    actual: Any, expected: Any, inputs: Any, op: Any = None, *, dtype: Any = None, **params: Any
) -> Verdict:
    """Say which side is wrong on `inputs`, and why, by measuring both against a reference.

    A side is a function or module, `on(backend, fn)`, a result computed elsewhere, "exact", or with
    `op` a backend's name. Without `op`, the reference is what each function computes in high precision.
    `op` is a name from the catalogue, an operator from `define`, or a function that says what is meant.
    `inputs` is a tuple, or a dict of keyword arguments.

    `dtype` says how to read raw bits. `grad=True` judges a function's gradients for every float input and
    parameter, and an operator's for its first input; `grad="all"` judges all, and a name that one.
    `sample=N` judges about N of the results, where all would take too long. `precision` names the coarsest
    arithmetic that a side may use for its operands, such as "tf32", "float8_e4m3fn", "int4:32" or "mxfp4".
    Other keywords are the operator's parameters.
    """
    size = _sample_size(op, params)
    spec, given = as_spec(op, params), Inputs.of(inputs, dtype)
    if size and spec.precision:
        raise UlpscopeError("A scale depends on values outside a sample, so a precision excludes sampling.")
    if not size:
        refuse_too_large(given.arrays)
    sides = [spec.side(side, given.bits, results=True) for side in (actual, expected)]
    spec, sides = spec.prepared(sides, given)
    case = spec.case(given, np.random.default_rng(0))
    if any(side.result is not None for side in sides):
        if len(case.arrays) > len(given.arrays) + len(given.options):
            raise UlpscopeError(
                "A finished gradient belongs to one dy. Give that after the inputs, as in (x, dy)."
            )
        # Sides that run here get the very inputs that the reference gets, printed or not.
        for what, values in (("actual", actual), ("expected", expected), ("An input", given.given)):
            for _, value in outputs_of(values.result if isinstance(values, FromFile) else values):
                refuse_printed(value, what)
    trial = Trial(spec, told_apart(sides), case)
    with progress.working("diagnose"), reusing_memory():
        if size:
            return sample_of(trial, size).verdict
        refuse_too_large(case.arrays, [run.value for run in trial.runs if run and run.value is not None][:1])
        return trial.verdict


def assert_accurate(fn: Any, inputs: Any, op: Any = None, *, dtype: Any = None, **params: Any) -> None:
    """Raise AssertionError, with the verdict as its message, unless rounding explains all of `fn`'s error.

    Without `op`, `fn` is held to its own formula, so a wrong formula passes. An undecided verdict fails.
    The arguments are those of `diagnose`.
    """
    __tracebackhide__ = True
    verdict = diagnose(fn, "exact", inputs, op, dtype=dtype, **params)
    if verdict.culprit != "neither" or verdict._shape_mismatch:
        raise AssertionError(str(verdict))
