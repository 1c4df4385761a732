"""Both sides as source text. Names come from the table of APIs, and the line only supplies literals."""

import dataclasses
import math
from typing import Any

from ulpscope._common.errors import UlpscopeError
from ulpscope._operators.operator import Operator
from ulpscope._sides.resolve import isolated
from ulpscope._sides.side import Side

from .arguments import Arguments
from .grammar import Symbol, Tensor, dtype_name
from .plan import Plan, View

# torch's functions take a number in few places, and its operators in all.
_MARKS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "pow": "**", "remainder": "%"}
_MARKS |= {"floor_divide": "//", "greater_than": ">", "greater_equal": ">=", "equal": "=="}


def _literal(value: Any) -> str:
    if isinstance(value, list | tuple):
        items = "".join(f"{_literal(item)}, " for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if isinstance(value, complex):
        return f"complex({_literal(value.real)}, {_literal(value.imag)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    return repr(dtype_name(value) if isinstance(value, Symbol) else value)


def _paddle(plan: Plan, a: Arguments) -> str:
    parts = []
    for name, value in a.given.items():
        code = name if isinstance(value, Tensor) else _literal(value)
        parts.append(code if name in a.positional else f"{name}={code}")
    return f"return {a.api}({', '.join(parts)})" + (f"[{plan.pick[0]}]" if plan.pick else "")


def _viewed(text: str, view: View) -> str:
    text += "" if view.order is None else f".permute({view.order})"
    return text + ("" if view.shape is None else f".reshape({view.shape})")


def _torch(plan: Plan) -> str:
    op, spelling = plan.op, plan.op.spelling("torch")
    if op.name in _MARKS and not all(isinstance(x, View) for x in plan.operands):
        spelling = f"(x {_MARKS[op.name]} y)"
    elif op.name == "median":
        # torch.median gives the lower of two middle values.
        spelling = "torch.quantile(x, 0.5, axis)"
    if spelling is None:
        raise UlpscopeError(f"torch has no {op.name} with these arguments")
    values = (_viewed(x.name, x) if isinstance(x, View) else _literal(x) for x in plan.operands)
    bound = dict(zip(op.inputs, values, strict=True))
    bound |= {name: _literal(value) for name, value in op.params.items()}
    return f"{', '.join(bound)} = {', '.join(bound.values())}\n    return {_viewed(spelling, plan.result)}"


def side_of(backend: str, device: str, plan: Plan, a: Arguments, op: Operator) -> Side:
    """The side in a process of its own, where it may crash or print."""
    body = _paddle(plan, a) if backend == "paddle" else _torch(plan)
    source = f"def run({', '.join(a.tensors)}):\n    {body}\n"
    return dataclasses.replace(isolated(f"{backend}:{device}"), source=source, op=op, wrt=op.wrt)
