"""What a call means in the catalogue's terms, and that as an operator on the call's own tensors."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import DTYPES, Array, is_integer, round_to, widen
from ulpscope._common.errors import UlpscopeError
from ulpscope._operators.catalogue.contractions import Labels
from ulpscope._operators.operator import Operator, Shape

from .arguments import Arguments
from .grammar import Tensor

Number = int | float | complex
FIXED = "X"


@dataclass(frozen=True)
class View:
    """The tensor `name`, or the result, transposed and then reshaped."""

    name: str = ""
    order: Shape | None = None
    shape: Shape | None = None

    def __call__(self, x: Any) -> Array:
        x = np.asarray(x) if self.order is None else np.transpose(x, self.order)
        return x if self.shape is None else x.reshape(self.shape)


@dataclass(frozen=True)
class Plan:
    op: Operator
    operands: Sequence[View | Number]
    # Per tensor, a label for each axis; equal labels shrink together. A capital marks a length that the
    # rounding error grows with, FIXED one that has to stay, and an integer a batch axis.
    axes: Mapping[str, Labels]
    result: View = field(default_factory=View)
    # The shortest that a label may become, where that is not 2.
    least: Mapping[str, int] = field(default_factory=dict)
    # From the tensors once they are shrunk, the arguments that name one of their lengths.
    named: Callable[[Mapping[str, Tensor]], Mapping[str, Any]] = lambda tensors: {}
    # Where Paddle gives several outputs, the one that is judged, and a note that says so.
    pick: tuple[int, str] | None = None


def held(number: Number, dtype: np.dtype) -> Any:
    """A Python number as a kernel for `dtype` may store it."""
    if is_integer(dtype):
        return number if isinstance(number, int) else held(number, DTYPES["float32"])
    with ieee():
        value = widen(round_to(np.array(number, complex if dtype.kind == "c" else float), dtype)).item()
    return value if isinstance(number, complex) else value.real


def _like(number: Number, x: Array) -> Array:
    if x.dtype != object:
        return np.asarray(number, np.result_type(x.dtype, np.float32, number))
    import flint

    if isinstance(number, complex):
        return np.array(flint.acb(number), object)
    return np.array(number if repr(number) in ("nan", "-0.0") else flint.arb(number), object)


def _adapted(op: Operator, operands: Sequence[View | Number], result: View, names: Sequence[str]) -> Operator:
    """`op` on the tensors `names`. A number among the operands counts with all its digits."""

    def arranged(arrays: Sequence[Array]) -> list[Array]:
        given = dict(zip(names, arrays, strict=True))
        return [x(given[x.name]) if isinstance(x, View) else _like(x, arrays[0]) for x in operands]

    def through(function: Any, last: Callable[[Any], Any] = result) -> Any:
        return function and (lambda *arrays, **params: last(function(*arranged(arrays), **params)))

    def excuse(index: Shape, value: Any, *arrays: Array, **params: Any) -> str:
        return op.excuse(index, value, *arranged(arrays), **params) if op.excuse else ""

    return dataclasses.replace(
        op,
        inputs=tuple(names),
        exact=through(op.exact),
        special=through(op.special),
        noise=through(op.noise),
        orders=list(map(through, op.orders)),
        domain=through(op.domain, lambda shape: result(np.broadcast_to(0.0, shape)).shape),
        normwise_axes=through(op.normwise_axes, tuple) if callable(op.normwise_axes) else op.normwise_axes,
        excuse=op.excuse and excuse,
        work=lambda *shapes: op.cost([x.shape for x in arranged([np.broadcast_to(0.0, s) for s in shapes])]),
        more_work=None,
        variants=(),
        gradients={},
        spellings={},
    )


def _either_way(op: Operator, stored: Operator) -> Operator:
    """`op`, where it is as sound to round the number to the tensor's dtype first, as `stored` does."""

    def moved(*arrays: Array, form: Any, **params: Any) -> Array:
        gap = np.abs(stored.orders[0](*arrays, **params) - op.orders[0](*arrays, **params))
        return np.nan_to_num(gap, posinf=0)

    def excuse(index: Shape, value: Any, x: Array, form: Any, **params: Any) -> str:
        if value == (stored.special or stored.exact)(np.asarray(x[index]), **params):
            return "ill_conditioned"
        return op.excuse(index, value, x, form=form, **params) if op.excuse else ""

    jumps = op.is_unrounded or op.excuse
    return dataclasses.replace(op, noise=None if op.is_unrounded else moved, excuse=excuse if jumps else None)


def operator_of(plan: Plan, a: Arguments, wrt: str | None = None) -> Operator:
    """The plan as an operator on the call's tensors, or its gradient for the tensor `wrt`."""
    op, operands, result, names = plan.op, [*plan.operands], plan.result, [*a.tensors]
    shapes, dtype = [x.shape for x in a.tensors.values()], DTYPES[a.tensors[names[0]].dtype]
    numbers = [x for x in operands if not isinstance(x, View)]
    if dtype.kind != "c" and any(isinstance(x, complex) for x in numbers):
        raise UlpscopeError("a complex number beside a real tensor is not covered")
    if is_integer(dtype) and any(isinstance(x, float) for x in numbers):
        if (op.is_unrounded or op.excuse) and any(held(x, dtype) != x for x in numbers):
            raise UlpscopeError(
                "the result jumps, so it depends on a float dtype that the line does not name"
            )
        op = dataclasses.replace(op, integer_result="float64")
    extra: dict[str, Any] = {}
    if wrt is not None:
        forward = operator_of(plan, a)
        index, view = next((i, x) for i, x in enumerate(operands) if isinstance(x, View) and x.name == wrt)
        if op.inputs[index] not in op.gradients:
            raise UlpscopeError(f"the catalogue has no exact gradient of {op.name}")
        own = _adapted(op, operands, View(), names).check(shapes, ())
        # Operators with gradients are given views that transpose or reshape, never both.
        result = View("", view.order and tuple(np.argsort(view.order).tolist()), a.tensors[wrt].shape)
        op, extra = op.gradient(op.inputs[index]), {"forward": forward, "wrt": names.index(wrt)}
        back = plan.result.order and tuple(np.argsort(plan.result.order).tolist())
        operands, names = [*operands, View("dy", back, own)], [*names, "dy"]
    found = _adapted(op, operands, result, names)
    stored = [x if isinstance(x, View) else held(x, dtype) for x in operands]
    # A number that the dtype turns into zero or infinity has been lost, not rounded.
    if stored != operands and all(0 < abs(held(x, dtype)) < math.inf for x in numbers):
        found = _either_way(found, _adapted(op, stored, result, names))
    return dataclasses.replace(found, **extra)


def cost(plan: Plan, a: Arguments) -> float:
    """In ball operations. An empty tensor counts its other lengths, as indices may be made for them."""
    shapes = [x.shape for x in a.tensors.values()]
    op = operator_of(plan, a)
    op.check(shapes, [DTYPES[x.dtype] for x in a.tensors.values()])
    return max(op.cost(shapes), sum(math.prod(n or 1 for n in shape) for shape in shapes))
