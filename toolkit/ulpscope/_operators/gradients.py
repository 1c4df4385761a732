"""An operator's gradient from its exact form: the exact result, a plain float version, and the noise."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpscope._arrays.formats import FLOATS, Array, Format

from .balls import at_precision, balls_of, flint, mapped
from .enclosures import as_balls, conjugate, root
from .tape import Function, Traced, adjoints, is_complex

# Recording a ball operation and going back over it takes about this many times as long as the operation.
TAPE_COST = 32
# The bits for slopes that only feed an estimate in floats.
_BITS = 128


def _is_finite(x: Array) -> Array:
    return mapped(lambda z: z.is_finite(), as_balls(x)).astype(bool)


@dataclass(frozen=True)
class Backward:
    """The vector-Jacobian product of `forward` for one input. Its methods take the inputs and then dy."""

    forward: Function
    index: int
    elementwise: bool = False
    reads_format: bool = False

    def _run(self, arrays: Any, convert: Function, dtype: Any, params: dict[str, Any]) -> Array:
        tape: list[Any] = []
        *inputs, dy = map(as_balls, arrays)
        # An elementwise form calls one input's methods on the other, so both have to be traced.
        for i in range(len(inputs)) if self.elementwise else [self.index]:
            inputs[i] = mapped(lambda z: Traced(z, tape), inputs[i])
        if self.reads_format:
            params = {"form": FLOATS["float64"], **params}
        result, x = np.asarray(self.forward(*inputs, **params), object), inputs[self.index]
        for z, seed in np.broadcast(result, conjugate(dy)):
            if type(z) is Traced:
                z.gather(convert(seed))
        # Libraries differ in how far a NaN or an infinity spreads on the way back.
        known = _is_finite(result) & _is_finite(dy)
        if self.elementwise:
            known = known & _is_finite(x)
        elif not known.all():
            return np.full(x.shape, math.nan, object)
        for z in np.broadcast_to(x, known.shape)[~known] if self.elementwise else ():
            z.adjoint = math.nan
        while tape:
            tape.pop()(convert, np.dtype(dtype))
        return conjugate(adjoints(x))

    def exact(self, *arrays: Array, **params: Any) -> Array:
        return as_balls(self._run(arrays, lambda z: z, object, params))

    def in_floats(self, *arrays: Array, **params: Any) -> Array:
        """The backward pass in the inputs' dtype, on correctly rounded slopes."""
        dtype = np.result_type(*arrays)

        def rounded(z: Any) -> Any:
            return dtype.type(complex(z) if dtype.kind == "c" else float(z.real))

        with at_precision(_BITS):
            return self._run(balls_of(arrays), rounded, dtype, params).astype(dtype)

    def noise(self, *arrays: Array, form: Format, **params: Any) -> Array:
        """One rounding of each term that the chain rule adds up, and the underflow of a stored result."""
        with at_precision(_BITS):
            sizes = root(self._run(balls_of(arrays), lambda z: abs(z) * abs(z), object, params))
        return sizes.astype(float) * form.eps + np.abs(arrays[-1]).max(initial=0) * 2.0**form.least


def like_input(gradient: Function, index: int) -> Function:
    """The gradient for a real input is real, even where the result is complex."""

    def projected(*arrays: Array, **params: Any) -> Array:
        result, x = np.asarray(gradient(*arrays, **params)), arrays[index]
        if result.dtype != object:
            return result if x.dtype.kind == "c" else result.real
        if flint().acb not in set(map(type, result.flat)) or any(map(is_complex, x.flat)):
            return result
        return mapped(lambda z: z.real, result)

    return projected


def saturation_noise(x: Array, dy: Array, form: Format, **params: Any) -> Array:
    """For a slope that libraries get as a difference of numbers near 1, as in y * (1 - y)."""
    return np.abs(dy) * form.eps
