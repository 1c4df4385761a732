"""Discrete Fourier transforms along one axis."""

import math
from functools import partial
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._operators.balls import flint
from ulpscope._operators.enclosures import enclosing
from ulpscope._operators.operator import Operator, Shape, spelled_in
from ulpscope._operators.tape import primitive

from .reductions import ALONG, along_axis


@primitive(lambda dy, y, x: _exact_dft(dy))
def _exact_dft(x: Array) -> Array:
    rows = x.reshape(-1, x.shape[-1]).tolist()
    return np.array(list(map(flint().acb.dft, rows)), object).reshape(x.shape)


def _dft(x: Array, splits: int) -> Array:
    """Over the last axis. Floats first go through up to `splits` steps of radix 2."""
    n = x.shape[-1]
    if x.dtype == object:
        return _exact_dft(x)
    if splits == 0 or n % 2:
        import scipy.fft

        return scipy.fft.fft(x)
    even, odd = _dft(np.stack([x[..., ::2], x[..., 1::2]]), splits - 1)
    odd = odd * np.exp(-2j * np.pi * np.arange(n // 2) / n).astype(odd.dtype)
    return np.concatenate([even + odd, even - odd], -1)


def _transform(name: str, x: Array, axis: int = -1, splits: int = 0) -> Array:
    y, n = _dft(np.moveaxis(x, axis, -1), splits), x.shape[axis]
    if name == "ifft":
        y = y[..., -np.arange(n)] / n
    return np.moveaxis(y[..., : n // 2 + 1] if name == "rfft" else y, -1, axis)


def _domain(name: str, x: Array, axis: Any) -> Shape:
    shape = list(along_axis(x, axis))
    if shape[axis] == 0:
        raise ValueError("a transform needs at least one point")
    shape[axis] = shape[axis] // 2 + 1 if name == "rfft" else shape[axis]
    return tuple(shape)


def _declared(name: str) -> Operator:
    return Operator(
        name,
        exact=enclosing(partial(_transform, name)),
        spellings=spelled_in(f"fft.{name}(x, None, axis)", "numpy", "scipy", "torch", "paddle", "jax.numpy"),
        domain=partial(_domain, name),
        orders=[partial(_transform, name, splits=splits) for splits in (0, 1, 64)],
        normwise_axes=lambda x, axis: (axis,),
        gradients={"x": {"normwise_axes": lambda x, dy, axis: (axis,)}},
        cancels=True,
        complex_result=True,
        integer_result="complex128",
        complex_inputs=name != "rfft",
        work=lambda shape: math.prod(shape) * (4 + math.log2(max((2, *shape)))),
        shapes=((16,), (100,)),
        **ALONG,
    )


OPERATORS = tuple(map(_declared, ("fft", "ifft", "rfft")))
