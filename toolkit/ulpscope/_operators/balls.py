"""Arrays as Arb balls, and Arb's working precision. A ball is a midpoint with a proven error radius."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array, is_integer, widen

# Arb's working precision is one global.
_LOCK = threading.RLock()


@functools.cache
def flint() -> Any:
    """python-flint, imported at first use."""
    import flint

    return flint


def pi() -> Any:
    return flint().arb.pi()


@contextlib.contextmanager
def at_precision(bits: int) -> Iterator[None]:
    context = flint().ctx
    with _LOCK:
        before, context.prec = context.prec, bits
        try:
            yield
        finally:
            context.prec = before


def mapped(function: Callable[..., Any], *arrays: Any) -> Array:
    """An object array of `function` at each element."""
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _balls(x: Array) -> Array:
    ball = flint().acb if x.dtype.kind == "c" else flint().arb
    numbers = x.astype(np.uint8) if x.dtype == bool else x if is_integer(x.dtype) else widen(x)
    return np.fromiter(map(ball, numbers.ravel().tolist()), object, x.size).reshape(x.shape)


def balls_of(inputs: Sequence[Array]) -> list[Array]:
    return list(map(_balls, inputs))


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
    """Where an exact form gave a Python float: an infinity or NaN by definition, as at a pole."""
    return mapped(lambda y: isinstance(y, float), results).astype(bool)


def rational(ball: Any) -> Any:
    """The midpoint of a finite real ball."""
    mantissa, exponent = ball.mid().man_exp()
    return flint().fmpq(mantissa) * flint().fmpq(2) ** int(exponent)
