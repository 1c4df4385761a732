"""The declaration of an operator."""

import ast
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._errors import UlpscopeError, unknown
from .._formats import Array, coarsest

Shape = tuple[int, ...]


def _elements(*shapes: Shape) -> float:
    return sum(map(math.prod, shapes))


def _as_literal(name: str, value: Any) -> Any:
    """Parameters are written into generated code, so they must be plain literals."""
    if isinstance(value, list | tuple):
        return tuple(_as_literal(name, item) for item in value)
    try:
        return ast.literal_eval(repr(value.item() if isinstance(value, np.generic) else value))
    except (ValueError, SyntaxError):
        raise UlpscopeError(f"{name} must be a number, string, None or tuple of them.") from None


@dataclass(frozen=True)
class Operator:
    """Every callable but `input_shapes` and `work` takes the inputs, then the parameters by name."""

    name: str
    # On object arrays of Arb balls, at the current working precision.
    exact: Callable[..., Any]
    # A Python expression per backend, in terms of `inputs` and `params`.
    spellings: Mapping[str, str]
    inputs: tuple[str, ...] = ("x",)
    params: Mapping[str, Any] = field(default_factory=dict)
    # Raises ValueError outside the domain. It is given arrays of the right shape, not the values.
    domain: Callable[..., Any] | None = None
    # What IEEE 754 gives where Arb has no answer (infinities, NaN, the sign of zero), in float64.
    special: Callable[..., Array] | None = None
    # Sound NumPy implementations in other evaluation orders, for float32 and wider.
    orders: Sequence[Callable[..., Array]] = ()
    # Known algorithms are accurate only relative to the largest element over this many last axes.
    normwise_axes: int = 0
    # Its terms can cancel, so that some sound order loses as much as rounding the inputs does.
    cancels: bool = False
    # The result dtype for integer inputs. "int" is int64, or uint64 for unsigned inputs.
    integer_result: str = "float64"
    # Some libraries keep the dtype of integer inputs, and drop the fraction of the result.
    truncates: bool = False
    complex_inputs: bool = True
    # One shape in a sweep stands for these input shapes.
    input_shapes: Callable[[Shape], tuple[Shape, ...]] | None = None
    # The cost of one exact evaluation for these input shapes, in units of one ball operation.
    work: Callable[..., float] = _elements
    shapes: tuple[Shape, ...] = ((16,), (256,))

    def bind(self, params: Mapping[str, Any]) -> "Operator":
        for name in params:
            if name not in self.params:
                raise unknown(f"{self.name} parameter", name, self.params)
        given = {name: _as_literal(name, value) for name, value in params.items()}
        return dataclasses.replace(self, params={**self.params, **given}) if given else self

    def check(self, shapes: Sequence[Shape], dtypes: Sequence[np.dtype]) -> None:
        """Refuse inputs outside the domain."""
        if len(shapes) != len(self.inputs):
            raise UlpscopeError(
                f"{self.name} takes {len(self.inputs)} input(s), ({', '.join(self.inputs)}), but got "
                f"{len(shapes)}. Give several inputs as a tuple."
            )
        if not self.complex_inputs and any(dtype.kind == "c" for dtype in dtypes):
            raise UlpscopeError(f"{self.name} is not defined for complex inputs.")
        if self.domain:
            try:
                self.domain(*(np.broadcast_to(0.0, shape) for shape in shapes), **self.params)
            except (ValueError, TypeError) as error:
                given = ", ".join(map(str, shapes))
                raise UlpscopeError(f"{self.name} cannot take shape {given}: {error}.") from None

    def result_dtype(self, dtypes: Sequence[np.dtype]) -> np.dtype:
        """The widest float among the inputs."""
        floats = {dtype for dtype in dtypes if coarsest(dtype)}
        if len(floats) > 1:
            return np.result_type(*(np.float32 if dtype.itemsize < 4 else dtype for dtype in floats))
        if floats:
            return floats.pop()
        if self.integer_result == "int":
            return np.dtype("uint64" if all(dtype.kind == "u" for dtype in dtypes) else "int64")
        return np.dtype(self.integer_result)


def signs_only(x: Array) -> Array:
    """Finite values as -1, 0 or 1, so that only the infinities among the inputs can give one."""
    if x.dtype.kind == "c":
        return signs_only(np.ascontiguousarray(x).view(np.float64)).view(np.complex128).reshape(x.shape)
    return np.where(np.isfinite(x) & (x != 0), np.sign(x), x)


def summed(terms: Array, order: str) -> Array:
    """The sum over the last axis, in the dtype of `terms`: "forward", "backward" or "pairwise"."""
    if order == "pairwise" or terms.shape[-1] == 0:
        return np.ascontiguousarray(terms).sum(axis=-1)
    return np.cumsum(terms if order == "forward" else terms[..., ::-1], axis=-1)[..., -1]


ORDERS = ("forward", "backward", "pairwise")
