"""The interpreter for JAX. A function is traced, and its equations are run with every float widened."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .watch import Watch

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
        primitive, params = equation.primitive, dict(equation.params)
        values = list(map(read, equation.invars))
        if primitive.name in _INLINED:
            inner: Any = params.get("jaxpr") or params["call_jaxpr"]
            results = _run(getattr(inner, "jaxpr", inner), getattr(inner, "consts", ()), values, watch)
        else:
            watch.names.add(primitive.name)
            watch.steps += 3  # an equation takes about as long as three operations elsewhere
            watch.thorough &= not any("jaxpr" in key or key == "branches" for key in params)
            for key in {"dtype", "new_dtype", "preferred_element_type"} & params.keys():
                params[key] = params[key] if params[key] is None else _wide(params[key])
            results = primitive.bind(*values, **params)
            results = results if primitive.multiple_results else [results]
        known |= zip(equation.outvars, results, strict=True)
    return list(map(read, jaxpr.outvars))


def call_wide(
    function: Callable[..., Any], inputs: Sequence[Any], keywords: Mapping[str, Any], watch: Watch
) -> Any:
    try:
        traced, layout = jax.make_jaxpr(lambda *x: function(*x, **keywords), return_shape=True)(*inputs)
        if "bitcast" not in str(traced):
            for x in traced.consts:
                if _wide(x.dtype) != x.dtype:
                    watch.add_weight(jax.numpy.finfo(x.dtype).eps, abs(np.asarray(x).astype(complex)).sum())
            watch.thorough = True
            results = _run(traced.jaxpr, traced.consts, inputs, watch)
            return jax.tree_util.tree_unflatten(jax.tree_util.tree_structure(layout), results)
    except Exception:  # it branches on values, or a loop's body keeps a narrow type
        watch.thorough = False
    return function(*inputs, **keywords)
