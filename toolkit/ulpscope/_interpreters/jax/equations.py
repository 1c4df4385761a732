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


def wrapped(equation: Any) -> Any:
    """The jaxpr that the equation only calls, or None."""
    params = equation.params
    return params.get("jaxpr") or params["call_jaxpr"] if equation.primitive.name in _CALLS else None


def evaluate(
    traced: Any,
    inputs: Sequence[Any],
    constant: Callable[[Any, Any], Any],
    step: Callable[[Any, list[Any]], Sequence[Any]],
    inlines: bool = True,
) -> list[Any]:
    """`constant(value, dtype)` reads a literal or captured array, and `step` gives an equation's results.

    Unless it `inlines` them, `step` also gets the equations that only wrap a jaxpr.
    """
    jaxpr = getattr(traced, "jaxpr", traced)
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, value in zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True):
        known[variable] = constant(value, variable.aval.dtype)

    def read(variable: Any) -> Any:
        return constant(variable.val, variable.aval.dtype) if hasattr(variable, "val") else known[variable]

    for equation in jaxpr.eqns:
        values = list(map(read, equation.invars))
        if inlines and (inner := wrapped(equation)):
            known |= zip(equation.outvars, evaluate(inner, values, constant, step), strict=True)
        else:
            known |= zip(equation.outvars, step(equation, values), strict=True)
    return list(map(read, jaxpr.outvars))


def scanned(params: Any, values: list[Any], run: Callable[[Any, list[Any]], list[Any]]) -> list[Any]:
    """The results of a `scan`, whose turns are each left to `run(body, inputs)`."""
    fixed, carried = params["num_consts"], params["num_carry"]
    carry, made = values[fixed : fixed + carried], {}
    for i in sorted(range(params["length"]), reverse=params["reverse"]):
        results = run(params["jaxpr"], [*values[:fixed], *carry, *(x[i] for x in values[fixed + carried :])])
        carry, made[i] = results[:carried], results[carried:]
    return carry + [jax.numpy.stack(rows) for rows in zip(*(made[i] for i in sorted(made)), strict=True)]
