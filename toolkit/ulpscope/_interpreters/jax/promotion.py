"""Promotes a JAX function: its equations are run with every float widened."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

from ulpscope._arrays.formats import FLOATS
from ulpscope._interpreters.watch import Watch

from .equations import bind, evaluate, wide_dtype
from .on_host import on_host

# In operations of other frameworks: the time to run one equation, and to compile one loop or branch.
_EQUATION_STEPS, _BODY_STEPS = 3, 500
# reduce_precision is a cast to the format with these bits of exponent and mantissa.
_BY_BITS = {(x.bits - x.precision, x.precision - 1): x for x in reversed(FLOATS.values()) if x.signed}


def _run(traced: Any, inputs: Sequence[Any], watch: Watch) -> list[Any]:
    def constant(value: Any, dtype: Any) -> Any:
        return jax.numpy.asarray(value, wide_dtype(dtype))

    def widened(body: Any) -> Any:
        """The body of a loop, a branch or a reduction, traced again in float64."""
        if not isinstance(body, ClosedJaxpr | Jaxpr):
            return body
        watch.steps += _BODY_STEPS
        avals = [x.aval for x in getattr(body, "jaxpr", body).invars]
        shapes = [jax.ShapeDtypeStruct(x.shape, wide_dtype(x.dtype)) for x in avals]
        wide = jax.make_jaxpr(lambda *x: _run(body, x, watch))(*shapes)
        return wide if isinstance(body, ClosedJaxpr) else wide.jaxpr

    def step(equation: Any, values: list[Any]) -> list[Any]:
        watch.names.add(equation.primitive.name)
        watch.steps += _EQUATION_STEPS
        if equation.primitive.name == "reduce_precision":
            form = _BY_BITS.get((equation.params["exponent_bits"], equation.params["mantissa_bits"]))
            return bind(equation, values) if form and watch.keeps(form.dtype) else values
        changed = {}
        for key, value in equation.params.items():
            if key in ("dtype", "new_dtype", "out_dtype", "preferred_element_type") and value is not None:
                if watch.keeps(np.dtype(value)) and key == "new_dtype":
                    return [constant(bind(equation, values)[0], value)]
                changed[key] = wide_dtype(value)
            elif "jaxpr" in key or key == "branches":
                changed[key] = jax.tree_util.tree_map(widened, value)
        results = on_host(equation, values) or bind(equation, values, **changed)
        watch.thorough &= all(x.dtype == wide_dtype(x.dtype) for x in results)
        return [constant(x, x.dtype) for x in results]

    return evaluate(traced, [constant(x, jax.numpy.result_type(x)) for x in inputs], constant, step)


def call_wide(
    function: Callable[..., Any], inputs: Sequence[Any], keywords: Mapping[str, Any], watch: Watch
) -> Any:
    try:
        known = {} if watch.traces is None else watch.traces
        if not known:
            traced, layout = jax.make_jaxpr(lambda *x: function(*x, **keywords), return_shape=True)(*inputs)
            known.update(traced=traced, layout=layout, reads_bits="bitcast" in str(traced))
        traced, layout = known["traced"], known["layout"]
        if not known["reads_bits"]:
            for x in traced.consts:
                if wide_dtype(x.dtype) != x.dtype:
                    watch.add_weight(jax.numpy.finfo(x.dtype).eps, abs(np.asarray(x).astype(complex)).sum())
            watch.thorough = True
            results = _run(traced, inputs, watch)
            return jax.tree_util.tree_unflatten(jax.tree_util.tree_structure(layout), results)
    except Exception:  # it branches on values, or an equation does not take float64
        watch.thorough = False
    return function(*inputs, **keywords)
