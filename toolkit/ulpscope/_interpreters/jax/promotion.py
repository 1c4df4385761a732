"""A JAX function in float64: it is traced, and its equations are run with every float widened."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ulpscope._interpreters.watch import Watch

_INLINED = {"jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat", "checkpoint"}


def _wide(dtype: Any) -> Any:
    if jax.numpy.issubdtype(dtype, np.complexfloating):
        return np.dtype(complex)
    return np.dtype(float) if jax.numpy.issubdtype(dtype, np.floating) else dtype


def _run(jaxpr: Any, constants: Sequence[Any], inputs: Sequence[Any], watch: Watch) -> list[Any]:
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(variable: Any) -> Any:
        value = variable.val if hasattr(variable, "val") else known[variable]
        return jax.numpy.asarray(value, _wide(variable.aval.dtype))

    for equation in jaxpr.eqns:
        name, params, values = (
            equation.primitive.name,
            dict(equation.params),
            list(map(read, equation.invars)),
        )
        if name in _INLINED:
            inner: Any = params.get("jaxpr") or params["call_jaxpr"]
            results = _run(getattr(inner, "jaxpr", inner), getattr(inner, "consts", ()), values, watch)
        else:
            watch.names.add(name)
            watch.steps += 3
            watch.thorough &= not any("jaxpr" in key or key == "branches" for key in params)
            for key in {"dtype", "new_dtype", "preferred_element_type"} & params.keys():
                params[key] = params[key] if params[key] is None else _wide(params[key])
            results = equation.primitive.bind(*values, **params)
            results = results if equation.primitive.multiple_results else [results]
        known |= zip(equation.outvars, results, strict=True)
    return list(map(read, jaxpr.outvars))


def call_wide(
    function: Callable[..., Any], inputs: Sequence[Any], given: Mapping[str, Any], watch: Watch
) -> Any:
    def forward(*values: Any) -> Any:
        return function(*values, **given)

    try:
        traced, layout = jax.make_jaxpr(forward, return_shape=True)(*inputs)
        if "bitcast" not in str(traced):
            for x in traced.consts:
                if _wide(x.dtype) != x.dtype:
                    total = np.abs(np.asarray(x).astype(complex)).sum()
                    watch.weights.add((float(jax.numpy.finfo(x.dtype).eps), float(f"{total:.12g}")))
            watch.thorough = True
            results = _run(traced.jaxpr, traced.consts, inputs, watch)
            return jax.tree_util.tree_unflatten(jax.tree_util.tree_structure(layout), results)
    except Exception:  # it branches on values, or a loop's body keeps a narrow type
        watch.thorough = False
    return forward(*inputs)
