"""The parts of the verdict scorecard's low-bit kernels: quantisers, their bugs, and layers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torchao.quantization import quantize_
from verdict_kernel_tools import Array, Rounding, keep_bits, row_max, row_mean, scores, sigmoid, softmax

# The kinds of bug: a label, and a pattern that a right name contains.
NEIGHBOUR = ("logic", "neighbo")
WRONG_AXIS = ("precision", "(wrong|other) axis")
ONE_SCALE = ("precision", "(one|single) scale")
NIBBLES = ("logic", "nibble")
FNUZ = ("logic", "fnuz")
TRUNCATION = ("precision", "truncat")
CLAMP = ("precision", "clamp")
ZERO_POINT = ("logic", "zero.point")
ACCUMULATOR = ("precision", "accumulat")
LOGIC = ("logic", "")

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
E2M3, E2M1 = ml_dtypes.float6_e2m3fn, ml_dtypes.float4_e2m1fn
Body = Callable[..., Array]


def same(x: Array) -> Array:
    return x


def through(dtype: Any) -> Rounding:
    return lambda x: np.asarray(x).astype(dtype).astype(np.float32)


def ties_away(x: Array) -> Array:
    return np.copysign(np.floor(np.abs(x) + 0.5), x)


def floor_scale(amax: Array, top: float) -> Array:
    """The OCP's rule, as an E8M0 byte. A block's largest values can saturate."""
    exponent = (amax.view(np.uint32) >> 23).astype(int) - int(np.log2(top))
    return exponent.clip(0, 254).astype(np.uint8).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)


def ceiling_scale(amax: Array, top: float) -> Array:
    return np.exp2(np.ceil(np.log2(amax / top)))


def two_level_scale(amax: Array, top: float) -> Array:
    """NVFP4's: an E4M3 scale for each block, under a float32 one for the tensor."""
    overall = amax.max() / (top * 448)
    return through(E4M3)((amax / top / overall).clip(2**-6, 448)) * overall


def pack(codes: Array) -> Array:
    nibbles = codes.view(np.uint8) & 15
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def unpack(packed: Array, shifts: tuple[int, int]) -> Array:
    return np.stack([packed >> shift & 15 for shift in shifts], -1).reshape(*packed.shape[:-1], -1)


@dataclass(frozen=True)
class Quantiser:
    """Encodes an array in blocks along its last axis, and decodes it again."""

    # The type of the codes. An unsigned one has a zero point.
    dtype: Any
    # A length, "row" or "tensor".
    block: int | str
    # From a block's extent and the largest code to its scale.
    scale: Callable[[Array, float], Array] = np.divide
    # Rounds for an integer type. A float's cast rounds what this leaves.
    rounding: Rounding | None = None
    # The rest are for bugs.
    clamp: bool = True
    shifts: tuple[int, int] = (0, 4)
    read_as: Any = None
    read_scales: Callable[[Array], Array] = same
    read_zeros: Callable[[Array], Array] = same

    def but(self, **changes: Any) -> "Quantiser":
        return replace(self, **changes)

    def __call__(self, x: Array) -> Array:
        is_integer = "int" in np.dtype(self.dtype).name
        info = (ml_dtypes.iinfo if is_integer else ml_dtypes.finfo)(self.dtype)
        low, top = float(info.min), float(info.max)
        length = {"row": x.shape[-1], "tensor": x.size}.get(self.block, self.block)
        blocks = x.reshape(-1, length)
        least = np.minimum(-row_max(-blocks), 0)
        extent = np.maximum(row_max(blocks), 0) - least if low == 0 else row_max(np.abs(blocks))
        scales = self.scale(np.maximum(extent, 1e-12), top)
        zeros = np.rint(-least / scales) if low == 0 else np.float32(0)
        values = (self.rounding or (np.rint if is_integer else same))(blocks / scales) + zeros
        if self.clamp:
            values = values.clip(low, top)
        codes = (values.astype(np.int32) if is_integer else values).astype(self.dtype)
        if info.bits == 4:
            codes = unpack(pack(codes), self.shifts)
        values = codes.view(self.read_as or self.dtype).astype(np.float32)
        return ((values - self.read_zeros(zeros)) * self.read_scales(scales)).reshape(x.shape)


def next_scale(quantiser: Quantiser) -> Quantiser:
    return quantiser.but(read_scales=lambda scales: np.roll(scales, -1))


def swapped(quantiser: Quantiser) -> Quantiser:
    return quantiser.but(shifts=(4, 0))


def chopped(quantiser: Quantiser) -> Quantiser:
    """Masks off the bits of mantissa that a float code has no room for."""
    return quantiser.but(rounding=lambda x: keep_bits(x, ml_dtypes.finfo(quantiser.dtype).nmant))


def down_columns(quantiser: Quantiser) -> Rounding:
    return lambda x: quantiser(x.swapaxes(-1, -2)).swapaxes(-1, -2)


def linear(activations: Rounding, weights: Rounding) -> Body:
    return lambda x, w, b=0: activations(x) @ weights(w).T + b


def narrow_linear(operands: Rounding, accumulator: Any) -> Body:
    def body(x: Array, w: Array) -> Array:
        total, rounded = np.float32(0), through(accumulator)
        for left, right in zip(operands(x).T, operands(w).T, strict=True):
            total = rounded(total + np.outer(left, right))
        return total

    return body


def mlp(first: Body, second: Body, activation: Rounding = lambda h: h * sigmoid(h)) -> Body:
    return lambda x, up, down: second(activation(first(x, up)), down)


def attention(operands: Rounding, values: Rounding, weigh: Rounding = softmax) -> Body:
    return lambda q, k, v: operands(weigh(scores(operands(q), operands(k)))) @ values(v)


def convolution(activations: Rounding, weights: Rounding, padding: str = "constant") -> Body:
    def body(x: Array, w: Array) -> Array:
        padded = np.pad(activations(x), [(0, 0), (0, 0), (1, 1), (1, 1)], padding)
        filters = weights(w.reshape(len(w), -1)).reshape(w.shape)
        return np.einsum("nchwij,ocij->nohw", sliding_window_view(padded, (3, 3), (2, 3)), filters)

    return body


def rms_norm(result: Rounding) -> Body:
    return lambda x, w: result(x / np.sqrt(row_mean(x * x) + 1e-6) * w)


def quantised_module(config: Any) -> Callable[..., Tensor]:
    def body(x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
        module = torch.nn.Linear(w.shape[1], len(w), bias=False, device="meta")
        module.weight = torch.nn.Parameter(w.detach().clone(), requires_grad=False)
        module.bias = None if b is None else torch.nn.Parameter(b.detach(), requires_grad=False)
        quantize_(module, config)
        return module(x)

    return body


def scaled_mm(dims: tuple[int, ...], read_scales: Callable[[Tensor], Tensor] = same) -> Callable[..., Tensor]:
    """E4M3 operands, with a scale for each maximum over `dims`."""

    def encode(t: Tensor) -> tuple[Tensor, Tensor]:
        scales = t.float().abs().amax(dims, keepdim=True).clamp(min=1e-12) / 448
        return (t.float() / scales).clamp(-448, 448).to(torch.float8_e4m3fn), scales

    def body(x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
        (x8, x_scales), (w8, w_scales) = encode(x), encode(w)
        return torch._scaled_mm(x8, w8.T, x_scales, read_scales(w_scales).T, bias=b, out_dtype=x.dtype)

    return body
