"""Random inputs in PaddleAPITest's ranges, which depend on the API's full name and on the dtype."""

import math
from typing import Any

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import DTYPES, Array, format_of, is_integer, round_to
from ulpscope._operators.operator import Shape

from .arguments import Arguments

Range = tuple[float, float]
_WHOLE = 65535
_NOT_ZERO = {
    *(f"Tensor.__{side}{name}__" for side in ("", "r") for name in ("div", "floordiv", "mod", "truediv")),
    *(f"{home}{name}" for home in ("", "Tensor.") for name in ("divide", "floor_divide", "floor_mod", "mod")),
    "nn.functional.kl_div",
}
_POWERS = ("pow", "__pow__", "__rpow__")


def _largest(dtype: np.dtype) -> float:
    """The tool draws bfloat16 as float32, and 8-bit floats as float16."""
    name = "float16" if dtype.itemsize == 1 else dtype.name.replace("bfloat16", "float32")
    return _WHOLE if is_integer(dtype) else format_of(DTYPES[name]).largest


def _power_range(is_base: bool, other: Any, largest: float) -> Range:
    """The tool's rule against overflow, which gives a base the bound for an exponent, and the reverse."""
    if not isinstance(other, int | float) or not math.isfinite(other):
        return (0, 10) if is_base else (-5, 5)
    if is_base:
        rate = abs(math.log(other)) if other > 0 else 0
        top = math.log(largest / max(rate, 1)) / rate if rate else 10
    else:
        top = (largest / other) ** (1 / other) if other > 2 else 5
    top = math.floor(top) if isinstance(other, int) else top
    return (0 if is_base and other % 1 else -top), top


def fills_format(api: str, name: str) -> bool:
    """Whether the tool draws this argument from half of all that its dtype holds."""
    if api.endswith(".cholesky_solve"):
        return name == "y"
    return api in ("paddle.clip", "paddle.Tensor.clip", "paddle.nn.functional.softmax")


def _range(a: Arguments, name: str, dtype: np.dtype) -> Range:
    api, short, whole = a.api.removeprefix("paddle."), a.api.rpartition(".")[2], dtype.kind in "iu"
    if api in _NOT_ZERO:
        return (1, 256 if dtype.itemsize == 1 else _WHOLE) if whole else (0.5, 1.5)
    if short in _POWERS:
        other = None if is_integer(dtype) else a.raw("y" if name == "x" else "x")
        return _power_range((name == "x") != (short == "__rpow__"), other, _largest(dtype))
    if short in ("sqrt", "rsqrt"):
        return (1e-7 if short == "rsqrt" else 0), 1000
    if short == "cross_entropy" and name == "label":
        return (0, 1) if a.raw("soft_label") else (0, a.tensors["input"].shape[-1])
    if whole:
        if short == "remainder" and name == "y" and dtype.itemsize >= 4:
            return 1, _WHOLE
        top = {"dot": 127, "topk": 10, "Tensor.topk": 10}.get(api, _WHOLE)
        return -top, top
    if fills_format(a.api, name):
        return -_largest(dtype) / 2, _largest(dtype) / 2
    if api in ("linalg.det", "linalg.slogdet"):
        return 0.5, 1
    if api in ("multiply", "linalg.cholesky", "linalg.eigvalsh"):
        return 0, 1
    return (1, 2) if api == "atan2" else (-0.6, 0.6)


def _shaped(a: Arguments, name: str, x: Array, rng: np.random.Generator) -> Array:
    """The tool's rules beyond a range."""
    api = a.api.removeprefix("paddle.")
    diagonal = {"linalg.cholesky": 1e4, "linalg.eigvalsh": 1e-6, "linalg.det": 1, "linalg.slogdet": 1}
    if api in diagonal:
        adjoint = x.conj().swapaxes(-1, -2)
        hermitian = x + adjoint if api == "linalg.eigvalsh" and x.dtype.kind == "c" else x @ adjoint
        return (hermitian + hermitian.conj().swapaxes(-1, -2)) / 2 + diagonal[api] * np.eye(x.shape[-1])
    if api.endswith("cholesky_solve") and name == "y":
        return np.triu(x) if a.raw("upper") else np.tril(x)
    if api.endswith("topk") and a.tensors[name].dtype == "float16":
        return 1e-3 * rng.standard_normal(x.shape)
    if api.endswith(".cross_entropy") and name == "label":
        return x / x.sum(min(1, x.ndim - 1), keepdims=True) if a.raw("soft_label") else np.floor(x)
    return x


def _tensor(a: Arguments, name: str, rng: np.random.Generator) -> Array:
    shape, dtype = a.tensors[name].shape, DTYPES[a.tensors[name].dtype]
    low, high = _range(a, name, dtype)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(int(low), max(int(high), int(low) + 1), shape)).astype(dtype)
    x = np.asarray(rng.uniform(low, high, shape))
    if dtype.kind == "b":
        return x.astype(bool)
    if dtype.kind == "c" and a.api != "paddle.linalg.cholesky":
        x = np.asarray(x + 1j * rng.uniform(low, high, shape))
    return np.asarray(round_to(np.asarray(_shaped(a, name, x, rng)), dtype))


def draw(a: Arguments, rng: np.random.Generator) -> tuple[Array, ...]:
    with ieee():
        return tuple(_tensor(a, name, rng) for name in a.tensors)


def cotangent(shape: Shape, dtype: np.dtype, rng: np.random.Generator) -> Array:
    """The result's gradient. The tool leaves the imaginary part of a complex one at 0."""
    with ieee():
        x = np.asarray(rng.uniform(-0.5, 0.5, shape), complex if dtype.kind == "c" else float)
        return np.asarray(round_to(x, dtype))
