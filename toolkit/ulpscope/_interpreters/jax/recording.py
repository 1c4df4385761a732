"""Records a JAX function on a tape, one equation to a step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from ulpscope._arrays.formats import FLOATS
from ulpscope._arrays.frameworks import FRAMEWORKS
from ulpscope._interpreters.tape import ARITHMETIC, Tape, TapeSlot, as_wide

from .equations import bind, evaluate

_MOVES = (
    "copy",
    "broadcast_in_dim",
    "reshape",
    "transpose",
    "squeeze",
    "slice",
    "concatenate",
    "stop_gradient",
)


def _in_float64(equation: Any, position: int, *values: Any) -> Any:
    changed = {"preferred_element_type": None} if equation.primitive.name == "dot_general" else {}
    with FRAMEWORKS["jax"].settings(True, True):
        return as_wide(np.array(bind(equation, list(map(np.asarray, values)), **changed)[position]))


def call_recorded(function: Callable[[Sequence[Any]], Any], arguments: Sequence[Any], tape: Tape) -> TapeSlot:
    """Add the steps of `function(arguments)` to the tape, and return the slot of its result."""

    def constant(value: Any, dtype: Any) -> Any:
        value = np.asarray(value, dtype)
        return float(value) if dtype.name in FLOATS and not value.ndim else tape.constant(value)

    def step(equation: Any, args: list[Any]) -> list[Any]:
        name, first, result = equation.primitive.name, equation.invars[:1], equation.outvars[0].aval
        form = FLOATS.get(result.dtype.name)
        tape.context["form"] = form or FLOATS["float64"]
        tape.elements += result.size
        if form and name == "convert_element_type":
            return [tape.cast(args[0], form) if type(args[0]) is TapeSlot else args[0]]
        if form and name in ("reduce_sum", "reduce_max", "reduce_min"):
            axes = equation.params["axes"]
            return [tape.reduce(name.removeprefix("reduce_"), args[0], first[0].aval.shape, axes, False)]
        if name == "dot_general" and equation.params["dimension_numbers"] == (((1,), (0,)), ((), ())):
            name = "matmul" if all(x.aval.ndim == 2 for x in equation.invars) else name
        if form and name in ARITHMETIC:
            return [tape.arithmetic(name, *args)]
        name = {"max": "maximum", "min": "minimum"}.get(name, name)  # on a tape, those are reductions
        runs = [partial(_in_float64, equation, i) for i in range(len(equation.outvars))]
        return [tape.add(name, run, *args, moves=name in _MOVES) for run in runs]

    inputs = list(map(TapeSlot, range(len(arguments))))
    with FRAMEWORKS["jax"].settings(True, tape.form.bits == 64):
        return TapeSlot(evaluate(jax.make_jaxpr(function)(list(arguments)), inputs, constant, step)[0])
