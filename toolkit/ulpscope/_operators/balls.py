"""Arrays as Arb balls, and Arb's working precision."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array, is_integer, widen

from .operator import Shape

# Arb's working precision is one global.
_LOCK = threading.RLock()


@contextlib.contextmanager
def at_precision(bits: int) -> Iterator[None]:
    import flint

    with _LOCK:
        before, flint.ctx.prec = flint.ctx.prec, bits
        try:
            yield
        finally:
            flint.ctx.prec = before


def _objects(items: Sequence[Any], shape: Shape) -> Array:
    return np.fromiter(items, object, len(items)).reshape(shape)


def balls_of(inputs: Sequence[Array]) -> list[Array]:
    import flint

    ball = flint.acb if any(x.dtype.kind == "c" for x in inputs) else flint.arb
    numbers = (
        x.astype(np.uint8) if x.dtype == bool else x if is_integer(x.dtype) else widen(x) for x in inputs
    )
    return [_objects(list(map(ball, x.ravel().tolist())), x.shape) for x in numbers]


def signed_balls(inputs: Sequence[Array]) -> list[Array]:
    """As `balls_of`, but NaN and negative zeros stay Python numbers, which elementwise forms take."""
    arrays = balls_of(inputs)
    for x, balls in zip(inputs, arrays, strict=True):
        if not is_integer(x.dtype):
            wide = widen(x)
            parts = np.array([wide.real, wide.imag])
            kept = (np.isnan(parts) | (parts == 0) & np.signbit(parts)).any(axis=0)
            balls[kept] = wide[kept].astype(object)
    return arrays


def is_ruled(results: Array) -> Array:
    return np.asarray(np.frompyfunc(lambda y: isinstance(y, float), 1, 1)(results), bool)
