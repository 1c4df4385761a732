"""The verdict scorecard's low-bit kernels, each bug under its sound twin. The labels are model-labelled."""

import ml_dtypes
import numpy as np
import torch
import verdict_low_bit_tools as low
import verdict_problems as problems
from torch import Tensor
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup
from verdict_kernel_tools import Array, Kernels, keep_bits, softmax
from verdict_low_bit_tools import E2M1, E2M3, E4M3, E5M2, Quantiser, linear

KERNELS = Kernels()
sound, fault = KERNELS.low_bit, KERNELS.fault


def tf32(x: Array) -> Array:
    """Ties away from zero, as `cvt.rna` has it."""
    return keep_bits((x.view(np.uint32) + 0x1000).view(np.float32), 10)


twin = sound("tf32", "tf32", problems.LONG_LINEAR, linear(tf32, tf32))
fault("half_sums", low.ACCUMULATOR, twin, low.narrow_linear(tf32, np.float16))

bf16 = low.through(ml_dtypes.bfloat16)
twin = sound("bf16_mlp", "bfloat16", problems.MLP, low.mlp(linear(bf16, bf16), linear(bf16, bf16)))
fault("relu", low.LOGIC, twin, low.mlp(linear(bf16, bf16), linear(bf16, bf16), lambda h: h.clip(0)))

twin = sound("scaled_mm_rows", "float8_e4m3fn:row", problems.UNLIKE_ROWS, low.scaled_mm((1,)), tensors=True)
fault("previous_scale", low.NEIGHBOUR, twin, low.scaled_mm((1,), lambda scales: scales.roll(1)))

q = Quantiser(E4M3, "tensor")
twin = sound("e4m3_tensor", "float8_e4m3fn", problems.BIASED_LINEAR, linear(q, q), operator=True)
fault("misread", low.FNUZ, twin, linear(q, q.but(read_as=ml_dtypes.float8_e4m3fnuz)))
fault("chopped", low.TRUNCATION, twin, linear(low.chopped(q), low.chopped(q)))
fault("bias_twice", low.LOGIC, twin, lambda x, w, b, q=q: q(x) @ q(w).T + b + b)

q = Quantiser(E5M2, "tensor", low.ceiling_scale)
twin = sound("e5m2_attention", "float8_e5m2", problems.BLOCK_ATTENTION, low.attention(q, q))
fault("misread", low.FNUZ, twin, low.attention(q, q.but(read_as=ml_dtypes.float8_e5m2fnuz)))
fault("unscaled", low.LOGIC, twin, low.attention(q, q, lambda s: softmax(s * 8)))

q = Quantiser(E4M3, 128)
twin = sound("e4m3_blocks", "float8_e4m3fn:128", problems.LONG_LINEAR, linear(q, q))
fault("bf16_sums", low.ACCUMULATOR, twin, low.narrow_linear(q, ml_dtypes.bfloat16))

INT8_ROWS = """
    signed char codes[m + n][k];
    float scales[m + n];
    FOR(i, m + n) {
        const float *row = i < m ? x + i*k : w + (i-m)*k;
        float top = 1e-12f;
        FOR(l, k) top = fmaxf(top, fabsf(row[l]));
        scales[i] = top / 127;
        FOR(l, k) codes[i][l] = (int) roundf(row[l] / scales[i]);
    }
    FOR(i, m) FOR(j, n) {
        int sum = 0;
        FOR(l, k) sum += codes[i][l] * codes[m+j][l];
        y[i*n+j] = sum * scales[i] * scales[m+j];
    }
"""
twin = sound("int8_c", "int8:row", problems.LINEAR, INT8_ROWS)
fault("cast", low.TRUNCATION, twin, INT8_ROWS.replace("roundf", ""))
fault("short_sums", low.ACCUMULATOR, twin, INT8_ROWS.replace("int sum", "short sum"))
fault("last_tile_dropped", low.LOGIC, twin, INT8_ROWS.replace("FOR(l, k) sum", "FOR(l, k - 16) sum"))

q = Quantiser(np.int8, "row", lambda amax, top: amax / 128)
twin = sound("int8_full_range", "int8:row", problems.UNLIKE_ROWS, linear(q, q), operator=True)
fault("wraps", low.CLAMP, twin, linear(q.but(clamp=False), q.but(clamp=False)))
fault("per_tensor", low.ONE_SCALE, twin, linear(q.but(block="tensor"), q.but(block="tensor")))
fault("per_column", low.WRONG_AXIS, twin, linear(low.down_columns(q), low.down_columns(q)))

# The activations' scale comes from calibration, which saw them span 8.4.
static, q = (
    Quantiser(np.uint8, "tensor", lambda extent, top: np.float32(8.4 / top)),
    Quantiser(np.int8, "row"),
)
twin = sound("int8_static_convolution", "int8", problems.CONVOLUTION, low.convolution(static, q))
fault("zero_as_signed", low.ZERO_POINT, twin, low.convolution(static.but(read_zeros=lambda z: z - 128), q))

q = Quantiser(ml_dtypes.uint4, 32, lambda extent, top: low.through(np.float16)(extent / top))
twin = sound("int4_weights", "int4:32", problems.UNLIKE_ROWS, linear(low.same, q))
fault("zero_less_one", low.ZERO_POINT, twin, linear(low.same, q.but(read_zeros=lambda z: z - 1)))
fault("high_first", low.NIBBLES, twin, linear(low.same, low.swapped(q)))
fault("per_tensor", low.ONE_SCALE, twin, linear(low.same, q.but(block="tensor")))

w4a8 = Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4, weight_granularity=PerGroup(32))
sound("torchao_w4a8", "int4:32", problems.BIASED_LINEAR, low.quantised_module(w4a8), tensors=True)

q = Quantiser(E4M3, 32, low.floor_scale)
twin = sound("mxfp8_norm", "mxfp8", problems.BLOCK_RMS_NORM, low.rms_norm(q))
fault("overflows", low.CLAMP, twin, low.rms_norm(q.but(clamp=False)))
fault("next_scale", low.NEIGHBOUR, twin, low.rms_norm(low.next_scale(q)))

q = Quantiser(E2M3, 32, low.ceiling_scale)
twin = sound("mxfp6", "mxfp6", problems.UNLIKE_ROWS, linear(q, q))
fault("down_columns", low.WRONG_AXIS, twin, linear(low.down_columns(q), low.down_columns(q)))


def mxfp4(t: Tensor) -> MXTensor:
    return MXTensor.to_mx(t.float().contiguous(), torch.float4_e2m1fn_x2, 32)


def torchao_mxfp4(x: Tensor, w: Tensor) -> Tensor:
    return mxfp4(x).dequantize(torch.float32) @ mxfp4(w).dequantize(torch.float32).T


def torchao_mxfp4_high_first(x: Tensor, w: Tensor) -> Tensor:
    weights = mxfp4(w)
    weights.qdata.copy_(weights.qdata << 4 | weights.qdata >> 4)
    return mxfp4(x).dequantize(torch.float32) @ weights.dequantize(torch.float32).T


twin = sound("torchao_mxfp4", "mxfp4", problems.OUTLIER_CHANNELS, torchao_mxfp4, tensors=True)
fault("high_first", low.NIBBLES, twin, torchao_mxfp4_high_first)


def nvfp4(t: Tensor) -> Tensor:
    overall = per_tensor_amax_to_scale(t.float().abs().max())
    return NVFP4Tensor.to_nvfp4(t.float().contiguous(), per_tensor_scale=overall).dequantize(torch.float32)


twin = sound("torchao_nvfp4", "nvfp4", problems.UNLIKE_ROWS, lambda x, w: nvfp4(x) @ nvfp4(w).T, tensors=True)
fault("transposed", low.WRONG_AXIS, twin, lambda x, w: nvfp4(x.T).T @ nvfp4(w.T))

q = Quantiser(E2M1, 16, low.two_level_scale)
twin = sound("nvfp4", "nvfp4", problems.BIASED_LINEAR, linear(q, q))
fault("next_scale", low.NEIGHBOUR, twin, linear(q, low.next_scale(q)))
fault("high_first", low.NIBBLES, twin, linear(q, low.swapped(q)))
