"""Plain float64 primitives in NumPy. XLA compiles each for every new shape, which takes far longer."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ulpscope._arrays.formats import Array


def _broadcast(x: Array, shape: Any, broadcast_dimensions: Any, **_: Any) -> Array:
    lengths = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = x.transpose(np.argsort(broadcast_dimensions))
    return np.broadcast_to(x.reshape([lengths.get(axis, 1) for axis in range(len(shape))]), shape)


def _pad(x: Array, fill: Array, padding_config: Any) -> Array | None:
    if any(min(low, high) < 0 or between for low, high, between in padding_config):
        return None
    return np.pad(x, [(low, high) for low, high, _ in padding_config], constant_values=fill) if x.ndim else x


def _slice(x: Array, start_indices: Any, limit_indices: Any, strides: Any) -> Array:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _cumsum(x: Array, axis: int, reverse: bool) -> Array:
    return np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)


# Each takes the primitive's operands and parameters, and gives None where it does not apply.
_FORMS: dict[str, Callable[..., Array | None]] = {
    **dict.fromkeys(("convert_element_type", "copy", "stop_gradient"), lambda x, **_: x),
    **dict.fromkeys(("add", "add_any"), lambda x, y: x + y),
    "sub": lambda x, y: x - y,
    "mul": lambda x, y, **_: x * y,
    "div": lambda x, y: x / y,
    "neg": lambda x: -x,
    "square": lambda x: x * x,
    "integer_pow": lambda x, y: x**y,
    "abs": np.abs,
    "max": np.maximum,
    "min": np.minimum,
    "tanh": lambda x, **_: np.tanh(x),
    "sqrt": lambda x, **_: np.sqrt(x),
    "rsqrt": lambda x, **_: 1 / np.sqrt(x),
    "exp": lambda x, **_: np.exp(x),
    "log": lambda x, **_: np.log(x),
    "reduce_sum": lambda x, axes, **_: x.sum(tuple(axes)),
    "reduce_max": lambda x, axes, **_: x.max(tuple(axes), initial=-np.inf),
    "cumsum": _cumsum,
    "broadcast_in_dim": _broadcast,
    "reshape": lambda x, new_sizes, dimensions, **_: None if dimensions else x.reshape(new_sizes),
    "squeeze": lambda x, dimensions: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "concatenate": lambda *x, dimension: np.concatenate(x, dimension),
    "pad": _pad,
    "slice": _slice,
}


def _is_float64_on_host(x: Any) -> bool:
    """A tracer, as in the body of a loop, has no values."""
    if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array) or x.dtype != np.float64:
        return False
    return all(device.platform == "cpu" for device in x.devices())


def on_host(equation: Any, values: Sequence[Any]) -> list[Array] | None:
    """The equation's float64 results, or None if it is left to XLA."""
    if not (form := _FORMS.get(equation.primitive.name)) or not all(map(_is_float64_on_host, values)):
        return None
    if not jax.numpy.issubdtype(equation.outvars[0].aval.dtype, np.floating):
        return None
    found = form(*map(np.asarray, values), **equation.params)
    return None if found is None else [np.array(found, order="C")]
