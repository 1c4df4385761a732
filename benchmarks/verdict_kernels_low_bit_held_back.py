"""The verdict scorecard's held-back low-bit kernels. The labels are model-labelled.

Do not tune the verdict on them.
"""

import ml_dtypes
import numpy as np
import torch
import verdict_low_bit_tools as low
import verdict_problems as problems
from torch import Tensor
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.quantization import Int8DynamicActivationInt8WeightConfig
from verdict_kernel_tools import Kernels
from verdict_low_bit_tools import E2M1, E4M3, Quantiser, linear

KERNELS = Kernels()
sound, fault = KERNELS.low_bit, KERNELS.fault

sound("scaled_mm_tensor", "float8_e4m3fn", problems.OUTLIER_CHANNELS, low.scaled_mm((0, 1)), tensors=True)

w8a8 = low.quantised_module(Int8DynamicActivationInt8WeightConfig())
twin = sound("torchao_w8a8", "int8:row", problems.BIASED_LINEAR, w8a8, tensors=True)
fault("no_bias", low.LOGIC, twin, lambda x, w, b: w8a8(x, w))

INT4_GROUPS = """
    FOR(j, n) FOR(g, k / 64) {
        const float *group = w + j*k + g*64;
        unsigned char packed[32] = {0};
        float top = 1e-12f;
        FOR(l, 64) top = fmaxf(top, fabsf(group[l]));
        float scale = top / 7.5f;
        FOR(l, 64) {
            int code = fminf(15, floorf(group[l] / scale + 8.5f));
            packed[l/2] |= (code & 15) << (l % 2 * 4);
        }
        FOR(i, m) FOR(l, 64) y[i*n+j] += x[i*k+g*64+l] * scale * ((packed[l/2] >> (l & 1) * 4 & 15) - 8);
    }
"""
twin = sound("int4_c", "int4:64", problems.LINEAR, INT4_GROUPS)
fault("high_first", low.NIBBLES, twin, INT4_GROUPS.replace("(l & 1)", "(~l & 1)"))
fault("offset_seven", low.ZERO_POINT, twin, INT4_GROUPS.replace("- 8)", "- 7)"))
fault("wraps", low.CLAMP, twin, INT4_GROUPS.replace("fminf(15, ", "("))

q = Quantiser(E4M3, "row")
twin = sound("e4m3_convolution", "float8_e4m3fn", problems.CONVOLUTION, low.convolution(q, q), operator=True)
fault("misread", low.FNUZ, twin, low.convolution(q.but(read_as=ml_dtypes.float8_e4m3fnuz), q))
fault("edge_padding", low.LOGIC, twin, low.convolution(q, q, "edge"))

q = Quantiser(np.int8, 64, rounding=low.ties_away)
twin = sound("int8_blocks", "int8:64", problems.LONG_LINEAR, linear(q, q))
fault("half_sums", low.ACCUMULATOR, twin, low.narrow_linear(q, np.float16))

q = Quantiser(E2M1, 32, low.ceiling_scale)
twin = sound("mxfp4", "mxfp4", problems.UNLIKE_ROWS, linear(q, q))
fault("per_tensor", low.ONE_SCALE, twin, linear(q.but(block="tensor"), q.but(block="tensor")))
fault("down_columns", low.WRONG_AXIS, twin, linear(low.down_columns(q), low.down_columns(q)))

q = Quantiser(E4M3, 32, low.ceiling_scale)
layer, chopped = linear(q, q), linear(low.chopped(q), low.chopped(q))
twin = sound("mxfp8_mlp", "mxfp8", problems.MLP, low.mlp(layer, layer))
fault("chopped", low.TRUNCATION, twin, low.mlp(chopped, chopped))
fault("next_scale", low.NEIGHBOUR, twin, low.mlp(layer, linear(low.next_scale(q), q)))


def mxfp6(t: Tensor, shift: int = 0) -> Tensor:
    encoded = MXTensor.to_mx(t.float().contiguous(), "fp6_e3m2", 32, ScaleCalculationMode.EVEN)
    scales = encoded.scale.view(torch.uint8)
    scales.copy_(scales.roll(shift, 0))
    return encoded.dequantize(torch.float32)


twin = sound("torchao_mxfp6", "mxfp6", problems.LINEAR, lambda x, w: mxfp6(x) @ mxfp6(w).T, tensors=True)
fault("row_above", low.NEIGHBOUR, twin, lambda x, w: mxfp6(x) @ mxfp6(w, 1).T)
