"""An operator's exact result, enclosed by a bounded estimate or by Arb, and rounded once."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ulpscope._arrays.convert import to_inputs
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Array, Format, as_dtype, is_integer, round_to, widen
from ulpscope._common.errors import UlpscopeError
from ulpscope._operators.balls import at_precision, balls_of, is_ruled, signed_balls
from ulpscope._operators.lookup import find
from ulpscope._operators.operator import Estimate, Operator, Shape
from ulpscope._operators.parts import divisible, elements_of

from . import thresholds
from .enclosed import MAX_WORK, Enclosed
from .reference import Reference
from .rounding import GUARD_BITS, round_estimate
from .slow_warning import warn_if_slow
from .truth import PRECISIONS

# Smaller results go straight to Arb.
LEAST_ESTIMATED = 1024
# Past this share of the whole work, picking out elements for Arb saves nothing.
_MOST_PICKED = 0.75


class OperatorTruth(Enclosed):
    def __init__(self, op: Operator, inputs: Sequence[Array], estimated: bool = True) -> None:
        self.shape, work = check_work(op, [x.shape for x in inputs], [x.dtype for x in inputs])
        super().__init__(op.name, inputs, op.result_dtype([x.dtype for x in inputs]))
        self.op, self._has_special = op, op.special is not None
        self.is_elementwise, self.cancels = op.elementwise, op.cancels
        self.truncates, self.fixed_dtype = op.truncates, op.result

        is_complex = any(x.dtype.kind == "c" for x in inputs)
        # No rounding takes integers across a jump, but even abs can wrap around.
        on_integers = op.elementwise and all(is_integer(x.dtype) for x in inputs)
        self.is_unrounded = op.is_unrounded and not on_integers and not (op.real_result and is_complex)
        self.declares_jumps = op.excuse is not None and not on_integers

        self._estimate: Estimate | None = None
        real_floats = not is_complex and not any(is_integer(x.dtype) for x in inputs)
        if op.estimate and estimated and real_floats and math.prod(self.shape) >= LEAST_ESTIMATED:
            self._estimate = self._estimated(inputs)
        if self._estimate is None:
            warn_if_slow(
                op, inputs, work, lambda part: OperatorTruth(op, part, False).rounded(self.float_dtype)
            )
            self.shape = self._at(PRECISIONS[0]).shape
        if callable(axes := op.normwise_axes):
            self.normwise_axes = axes(*inputs, **op.params)
        elif axes:
            self.normwise_axes = tuple(range(len(self.shape)))[-axes:]

    @property
    def cost(self) -> float:
        return self.op.cost([x.shape for x in self.inputs])

    def at(self, inputs: Sequence[Array]) -> "OperatorTruth":
        return OperatorTruth(self.op, inputs)

    def other_orders(self, dtype: np.dtype) -> list[Array]:
        return other_orders(self.op, tuple(self.inputs), dtype)

    def inner_noise(self, form: Format) -> Array | float:
        return self.op.noise(*self._widened, form=form, **self.op.params) if self.op.noise else 0.0

    def excuse(self, index: tuple[int, ...], got: complex | None, form: Format) -> str:
        assert self.op.excuse
        return self.op.excuse(index, got, *self._widened, form=form, **self.op.params)

    @functools.cached_property
    def _widened(self) -> list[Array]:
        return list(map(widen, self.inputs))

    @functools.cached_property
    def _balls(self) -> list[Array]:
        with ieee():
            return signed_balls(self.inputs) if self.is_elementwise else balls_of(self.inputs)

    def _evaluate(self, balls: Sequence[Array], seed: int | None = None) -> Array:
        form = {"form": self.form} if self.op.reads_format else {}
        return np.asarray(self.op.exact(*balls, **form, **self.op.params), object)

    def _special(self) -> Array:
        assert self.op.special
        return self.op.special(*self._widened, **self.op.params)

    def _estimated(self, arrays: Sequence[Array]) -> Estimate | None:
        assert self.op.estimate
        with at_precision(PRECISIONS[0]), ieee():
            return self.op.estimate(*map(widen, arrays), **self.op.params)

    def _only(self, chosen: Array) -> "OperatorTruth | None":
        """Arb for these flat elements alone, unless it would be quicker for all."""
        share = 1 / math.prod(self.shape) if self.is_elementwise else 2 * self.inputs[0].shape[-1] / self.cost
        if chosen.size * share > _MOST_PICKED or any(isinstance(x, tuple) for x in self.op.params.values()):
            return None
        return OperatorTruth(self.op, elements_of(self.op, self.inputs, self.shape, chosen), estimated=False)

    def _settle_rest(self, table: Array, form: Format) -> int:
        is_complex = self.dtype.kind == "c" or any(x.dtype.kind == "c" for x in self.inputs)
        if is_complex or len(table) < LEAST_ESTIMATED:
            return 0
        if (rest := self._only(todo := np.flatnonzero(table[:, 3] == 0))) is None:
            return 0
        table[todo], bits = rest._by_arb(form)
        return bits

    def _table(self, form: Format) -> tuple[Array, int, int]:
        if self._estimate is not None:
            table = round_estimate(self._estimate, form)
            if (estimated := int(table[:, 3].sum())) == len(table):
                return table, 2 * FLOATS["float64"].precision, estimated
            if bits := self._settle_rest(table, form):
                return table, bits, estimated
        return super()._table(form)

    def _estimated_change(self, nudges: Sequence[Array], seed: int) -> Array | None:
        gain = thresholds.PROBE_GAIN if self.form is FLOATS["float64"] else 1.0
        with ieee():
            moved = self._estimated(
                [widen(x) + gain * step for x, step in zip(self.inputs, nudges, strict=True)]
            )
            if (base := self._estimate) is None or moved is None:
                return None
            change = ((moved.high - base.high) + (moved.low - base.low)) / gain
            scale = np.abs(change) + np.abs(base.high) * self.form.eps
            known = np.isfinite(change) & (moved.radius + base.radius <= gain * scale * 2.0**-GUARD_BITS)
        if (todo := np.flatnonzero(~known)).size:
            if (rest := self._only(todo)) is None:
                return None
            change.flat[todo] = rest.change(elements_of(self.op, nudges, self.shape, todo), seed).ravel()
        return change

    def change(self, nudges: Sequence[Array], seed: int) -> Array:
        if self._estimate is not None and (quick := self._estimated_change(nudges, seed)) is not None:
            return quick
        change, results = self._ball_change(nudges, seed)
        if not self.is_elementwise:
            return change
        with ieee():
            if not (outside := is_ruled(results) & ~is_ruled(self._at(PRECISIONS[0]))).any():
                return change
            # A probe that leaves the domain, as beside acos(1), says nothing about the result. One input
            # may have to stay put, as the exponent of a negative base does.
            change, moving = np.where(outside, 0, change), [i for i, step in enumerate(nudges) if step.any()]
            for i in moving if len(moving) > 1 else ():
                steps = [step if n == i else np.zeros_like(step) for n, step in enumerate(nudges)]
                alone = self.change(steps, seed)
                change = np.where(outside & (np.abs(alone) > np.abs(change)), alone, change)
            return change


def other_orders(op: Operator, inputs: tuple[Array, ...], dtype: np.dtype | None = None) -> list[Array]:
    """The operator's plain NumPy implementations. Narrow formats accumulate in float32, as kernels do."""
    dtype = op.result_dtype([x.dtype for x in inputs]) if dtype is None else dtype
    if is_integer(dtype):
        return []
    inner = dtype if dtype.itemsize >= 4 else np.dtype(np.float32)
    with ieee():
        kinds = [np.result_type(inner, np.complex64) if x.dtype.kind == "c" else inner for x in inputs]
        try:
            results = [
                np.asarray(order(*map(np.ndarray.astype, inputs, kinds), **op.params)) for order in op.orders
            ]
        except np.linalg.LinAlgError:
            return []
        return [result if result.dtype == dtype else round_to(result, dtype) for result in results]


def check_work(
    op: Operator, shapes: Sequence[Shape], dtypes: Sequence[np.dtype], limit: float = MAX_WORK
) -> tuple[Shape, float]:
    """The result's shape and cost. Refuses inputs outside the domain, or too large for an exact result."""
    shape = op.check(shapes, dtypes)
    if (work := op.cost(shapes)) > limit:
        text = (
            f"An exact {op.name} of shape {', '.join(map(str, shapes))} is {work / limit:,.1f} times the "
            "limit on work here. Use a smaller input."
        )
        if limit == MAX_WORK and divisible(op, shapes):
            hint = "judges a labelled sample of the result instead."
            raise UlpscopeError(f"{text} sample=10000 {hint}", shell=f"{text} --sample 10000 {hint}")
        raise UlpscopeError(text)
    return shape, work


def exact(op: str, *inputs: Any, dtype: Any = None, **params: Any) -> Reference:
    """The exact result of `op` on `inputs` as they are stored, correctly rounded to their format.

    `dtype` says how to read raw bits. Other keywords are the operator's parameters, such as `axis`.
    """
    if len(inputs) == 1 and isinstance(inputs[0], tuple) and all(hasattr(x, "shape") for x in inputs[0]):
        inputs = inputs[0]
    with ieee():
        arrays = to_inputs(inputs, None if dtype is None else as_dtype(dtype))
    operator = find(op, params).taking(len(arrays), dy=True)
    if operator.forward and len(arrays) == len(operator.forward.inputs):
        raise UlpscopeError("An exact gradient needs dy, the gradient of the result, after the inputs.")
    return OperatorTruth(operator, arrays).rounded()
