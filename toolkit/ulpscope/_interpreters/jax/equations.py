"""Runs a jaxpr one equation at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

# These only wrap a jaxpr.
_CALLS = {"jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"}


def wide_dtype(dtype: Any) -> Any:
    if jax.numpy.issubdtype(dtype, np.complexfloating):
        return np.dtype(complex)
    return np.dtype(float) if jax.numpy.issubdtype(dtype, np.floating) else dtype


def bind(equation: Any, values: Sequence[Any], **changed: Any) -> list[Any]:
    """The equation's results on other values, and with some parameters changed."""
    results = equation.primitive.bind(*values, **equation.params | changed)
    return list(results) if equation.primitive.multiple_results else [results]


def evaluate(
    traced: Any,
    inputs: Sequence[Any],
    constant: Callable[[Any, Any], Any],
    step: Callable[[Any, list[Any]], Sequence[Any]],
) -> list[Any]:
    """`constant(value, dtype)` reads a literal or captured array, and `step` gives an equation's results."""
    jaxpr = getattr(traced, "jaxpr", traced)
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, value in zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True):
        known[variable] = constant(value, variable.aval.dtype)

    def read(variable: Any) -> Any:
        return constant(variable.val, variable.aval.dtype) if hasattr(variable, "val") else known[variable]

    for equation in jaxpr.eqns:
        values = list(map(read, equation.invars))
        if equation.primitive.name in _CALLS:
            inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            known |= zip(equation.outvars, evaluate(inner, values, constant, step), strict=True)
        else:
            known |= zip(equation.outvars, step(equation, values), strict=True)
    return list(map(read, jaxpr.outvars))
