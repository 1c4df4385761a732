"""The verdict scorecard's held-back kernels. The labels are model-labelled.

They are every third of the sound kernels and every third of the faulty ones, in the order of writing. Do not
tune the verdict on them.
"""

import numpy as np
import verdict_problems as problems
from scipy.special import erf
from verdict_kernel_tools import (
    LOG2_E,
    Array,
    Kernels,
    Rounding,
    angles,
    causal,
    keep_bits,
    pad_to,
    pick,
    rotate,
    row_max,
    row_mean,
    row_sum,
    running_sums,
    scores,
    sigmoid,
    softmax,
    tiles,
)

KERNELS = Kernels()


@KERNELS.numpy("sound", problems.RMS_NORM_OF_A_SLICE, operator=True)
def rms_norm_wide(x: Array, w: Array) -> Array:
    x = x.astype(np.float64)
    return x / np.sqrt(row_mean(x * x) + 1e-6) * w


@KERNELS.numpy("sound", problems.LAYER_NORM_OFF_CENTRE, operator=True)
def layer_norm_two_passes(x: Array, w: Array, b: Array) -> Array:
    d = x - row_mean(x)
    return d / np.sqrt(row_mean(d * d) + 1e-5) * w + b


KERNELS.c(
    "softmax_online",
    "sound",
    problems.SOFTMAX,
    """
    FOR(i, m) {
        float top = -INFINITY, s = 0;
        FOR(j, n) { float t = fmaxf(top, x[i*n+j]); s = s * expf(top - t) + expf(x[i*n+j] - t); top = t; }
        FOR(j, n) y[i*n+j] = expf(x[i*n+j] - top) / s;
    }
    """,
)


KERNELS.c(
    "log_softmax_three_passes",
    "sound",
    problems.LOG_SOFTMAX,
    """
    FOR(i, m) {
        float top = -INFINITY, s = 0;
        FOR(j, n) top = fmaxf(top, x[i*n+j]);
        FOR(j, n) s += expf(x[i*n+j] - top);
        FOR(j, n) y[i*n+j] = x[i*n+j] - (top + logf(s));
    }
    """,
)


@KERNELS.numpy("sound", problems.MATMUL_OF_A_TRANSPOSE)
def matmul_wide(a: Array, b: Array) -> Array:
    return a.astype(np.float64) @ b.astype(np.float64)


@KERNELS.numpy("sound", problems.CAUSAL_ATTENTION, operator=True)
def flash_attention(q: Array, k: Array, v: Array, store: Rounding) -> Array:
    s = causal(scores(q, k)) * LOG2_E
    top, total, out = -np.inf, 0, 0
    for tile in tiles(k.shape[-2], 16):
        new_top = np.maximum(top, row_max(s[..., tile]))
        p, rescale = np.exp2(s[..., tile] - new_top), np.exp2(top - new_top)
        top, total, out = new_top, total * rescale + row_sum(p), out * rescale + store(p) @ v[..., tile, :]
    return out / total


@KERNELS.numpy("sound", problems.WINDOW_ATTENTION, operator=True)
def window_attention_p_rounded(q: Array, k: Array, v: Array, store: Rounding) -> Array:
    s = causal(scores(q, k))
    return store(softmax(np.where(np.tri(s.shape[-1], k=-16, dtype=bool), -np.inf, s))) @ v


@KERNELS.numpy("sound", problems.GELU)
def gelu_polynomial_erf(x: Array) -> Array:
    # Abramowitz and Stegun's 7.1.26, whose error is under 1.5e-7.
    z = np.abs(x) * 0.7071067811865476
    t = 1 / (1 + 0.3275911 * z)
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return 0.5 * x * (1 + np.sign(x) * (1 - series * np.exp(-z * z)))


@KERNELS.numpy("sound", problems.SWIGLU, operator=True)
def swiglu_every_step_rounded(gate: Array, up: Array, store: Rounding) -> Array:
    return store(gate * store(sigmoid(gate))) * up


@KERNELS.numpy("sound", problems.ROPE_FROM_POSITIONS)
def rope_float32_angles(x: Array) -> Array:
    return rotate(x, angles(x))


@KERNELS.numpy("sound", problems.CUMSUM, operator=True)
def cumsum_by_doubling(x: Array) -> Array:
    y, shift = x.copy(), 1
    while shift < x.shape[-1]:
        y[:, shift:] = y[:, shift:] + y[:, :-shift]
        shift *= 2
    return y


KERNELS.c(
    "nesterov_fused",
    "sound",
    problems.NESTEROV,
    """
    FOR(i, n) y[i] = fmaf(-0.1f, fmaf(0.9f, fmaf(0.9f, velocity[i], g[i]), g[i]), p[i]);
    """,
)


@KERNELS.numpy("sound", problems.GROUPED_INT4)
def int4_scaled_per_group(x: Array, codes: Array, scales: Array) -> Array:
    return sum(x[:, tile] @ (codes[tile] - 8) * scales[i] for i, tile in enumerate(tiles(len(codes), 32)))


@KERNELS.numpy("logic", problems.RMS_NORM, edit=r"320|pad")
def rms_norm_padded_mean(x: Array, w: Array) -> Array:
    return x / np.sqrt(row_mean(pad_to(x, 64) ** 2) + 1e-6) * w


@KERNELS.numpy("logic", problems.RMS_NORM, operator=True)
def rms_norm_one_plus_weight(x: Array, w: Array) -> Array:
    return x / np.sqrt(row_mean(x * x) + 1e-6) * (1 + w)


@KERNELS.numpy("precision", problems.RMS_NORM)
def rms_norm_half_accumulator(x: Array, w: Array, half: Rounding) -> Array:
    return x / np.sqrt(running_sums(x * x, half)[:, -1:] / x.shape[-1] + 1e-6) * w


@KERNELS.numpy("logic", problems.LAYER_NORM)
def layer_norm_padding_in_variance(x: Array, w: Array, b: Array) -> Array:
    mean = row_mean(x)
    variance = row_sum((pad_to(x, 128) - mean) ** 2) / x.shape[-1]
    return (x - mean) / np.sqrt(variance + 1e-5) * w + b


@KERNELS.numpy("precision", problems.LAYER_NORM_OFF_CENTRE, operator=True)
def layer_norm_half_statistics(x: Array, w: Array, b: Array, half: Rounding) -> Array:
    mean = half(row_mean(x))
    return (x - mean) * half(1 / np.sqrt(x.var(-1, keepdims=True) + 1e-5)) * w + b


@KERNELS.numpy("logic", problems.GROUP_NORM, edit=r"\b149\b|n ?- ?1|correction|unbiased", operator=True)
def group_norm_unbiased(x: Array, w: Array, b: Array) -> Array:
    groups = x.reshape(len(x), 4, -1)
    groups = (groups - row_mean(groups)) / np.sqrt(groups.var(-1, ddof=1, keepdims=True) + 1e-5)
    return groups.reshape(x.shape) * w[:, None] + b[:, None]


KERNELS.c(
    "softmax_online_without_rescale",
    "logic",
    problems.SOFTMAX,
    """
    FOR(i, m) {
        float top = -INFINITY, s = 0;
        FOR(j, n) { top = fmaxf(top, x[i*n+j]); s += expf(x[i*n+j] - top); }
        FOR(j, n) y[i*n+j] = expf(x[i*n+j] - top) / s;
    }
    """,
)


@KERNELS.numpy("precision", problems.SOFTMAX, operator=True)
def softmax_truncating_store(x: Array) -> Array:
    return keep_bits(softmax(x), 7)


@KERNELS.numpy("logic", problems.LOG_SOFTMAX)
def log_softmax_with_eps(x: Array) -> Array:
    return np.log(softmax(x) + 1e-8)


@KERNELS.numpy("precision", problems.MATMUL)
def matmul_half_accumulator(a: Array, b: Array, half: Rounding) -> Array:
    total = 0
    for tile in tiles(len(b), 4):
        total = half(total + a[:, tile] @ b[tile])
    return total


@KERNELS.numpy("logic", problems.MATMUL)
def matmul_one_tile_loses_a_step(a: Array, b: Array) -> Array:
    y = a @ b
    y[16:, 16:] = a[16:, 32:] @ b[32:, 16:]
    return y


KERNELS.c(
    "linear_gelu_is_relu",
    "logic",
    problems.LINEAR_GELU,
    """
    FOR(i, m) FOR(j, n) {
        float s = b[j];
        FOR(l, k) s += x[i*k+l] * w[j*k+l];
        y[i*n+j] = fmaxf(s, 0);
    }
    """,
    edit=r"relu",
)


@KERNELS.numpy("logic", problems.LINEAR_GELU, edit=r"twice|\b2\b")
def linear_gelu_bias_per_split(x: Array, w: Array, b: Array) -> Array:
    h = sum(x[:, part] @ w[:, part].T + b for part in tiles(x.shape[-1], 64))
    return 0.5 * h * (1 + erf(h * 0.5**0.5))


@KERNELS.numpy("logic", problems.SCALED_RESIDUAL)
def residual_last_rows_unwritten(x: Array, w: Array, residual: Array) -> Array:
    y, whole = residual.copy(), len(x) // 16 * 16
    y[:whole] += 0.5 * (x[:whole] @ w)
    return y


@KERNELS.numpy("logic", problems.ATTENTION, edit=r"0\.125|\b8\b|\b64\b")
def attention_scale_of_padded_width(q: Array, k: Array, v: Array) -> Array:
    return softmax(scores(pad_to(q, 64), pad_to(k, 64))) @ v


@KERNELS.numpy("logic", problems.CAUSAL_ATTENTION)
def flash_attention_without_rescale(q: Array, k: Array, v: Array) -> Array:
    s = causal(scores(q, k))
    top, total, out = -np.inf, 0, 0
    for tile in tiles(k.shape[-2], 32):
        new_top = np.maximum(top, row_max(s[..., tile]))
        p = np.exp(s[..., tile] - new_top)
        top, total, out = new_top, total * np.exp(top - new_top) + row_sum(p), out + p @ v[..., tile, :]
    return out / total


@KERNELS.numpy("logic", problems.WINDOW_ATTENTION, edit=r"\b17\b|diagonal")
def attention_window_one_wider(q: Array, k: Array, v: Array) -> Array:
    s = causal(scores(q, k))
    return softmax(np.where(np.tri(s.shape[-1], k=-17, dtype=bool), -np.inf, s)) @ v


KERNELS.c(
    "cross_entropy_drops_tail",
    "logic",
    problems.CROSS_ENTROPY,
    """
    FOR(i, n) {
        const float *x = logits + i*k;
        float top = -INFINITY, s = 0;
        FOR(j, k) top = fmaxf(top, x[j]);
        FOR(j, k / 64 * 64) s += expf(x[j] - top);
        y[i] = top + logf(s) - x[(int)labels[i]];
    }
    """,
    edit=r"last 11\b",
)


@KERNELS.numpy("precision", problems.CROSS_ENTROPY)
def cross_entropy_float16_probabilities(logits: Array, labels: Array) -> Array:
    return -np.log(pick(softmax(logits).astype(np.float16), labels).astype(np.float32))


KERNELS.c(
    "gelu_tanh_mistyped_constant",
    "logic",
    problems.GELU_TANH,
    """
    FOR(i, m*n) y[i] = 0.5f * x[i] * (1 + tanhf(0.79788456f * (x[i] + 0.44715f * x[i] * x[i] * x[i])));
    """,
    edit=r"0\.447",
)


@KERNELS.numpy("logic", problems.SWIGLU, edit=r"swap|exchang", operator=True)
def swiglu_swapped(gate: Array, up: Array) -> Array:
    return up * sigmoid(up) * gate


@KERNELS.numpy("precision", problems.SOFTCAP)
def softcap_half_exponential(x: Array, half: Rounding) -> Array:
    e = half(np.exp(x / 15))
    return 30 * (e - 1) / (e + 1)


@KERNELS.numpy("logic", problems.ROPE, edit=r"neg|sign")
def rope_missing_sign(x: Array, cos: Array, sin: Array) -> Array:
    return x * cos + np.roll(x, x.shape[-1] // 2, -1) * sin


KERNELS.c(
    "sum_skips_last_term",
    "logic",
    problems.ROW_SUM,
    """
    FOR(i, n) FOR(j, k - 1) y[i] += x[i*k+j];
    """,
    edit=r"last (1 |term|of)",
)


KERNELS.c(
    "variance_one_pass",
    "precision",
    problems.ROW_VARIANCE,
    """
    FOR(i, n) {
        float s = 0, squares = 0;
        FOR(j, k) { s += x[i*k+j]; squares += x[i*k+j] * x[i*k+j]; }
        y[i] = (squares - s * s / k) / (k - 1);
    }
    """,
)


@KERNELS.numpy("precision", problems.CUMSUM, operator=True)
def cumsum_half_accumulator(x: Array, half: Rounding) -> Array:
    return running_sums(x, half)


@KERNELS.numpy("logic", problems.ADAMW)
def adamw_coupled_decay(p: Array, g: Array, m: Array, v: Array) -> Array:
    g = g + 0.1 * p
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return p - 0.01 * m / (1 - 0.9**10) / (np.sqrt(v / (1 - 0.999**10)) + 1e-8)


KERNELS.c(
    "int8_product_drops_tail",
    "logic",
    problems.INT8_PRODUCT,
    """
    FOR(i, m) FOR(j, n) {
        int s = 0;
        FOR(l, k / 32 * 32) s += (int)a[i*k+l] * (int)b[l*n+j];
        y[i*n+j] = s * a_scale[i] * b_scale[j] + bias[j];
    }
    """,
    edit=r"last 8\b",
)


@KERNELS.numpy("precision", problems.FP8_PRODUCT)
def fp8_product_short_accumulator(a: Array, b: Array, a_scale: Array, b_scale: Array, bias: Array) -> Array:
    total = 0
    for tile in tiles(len(b), 8):
        total = keep_bits(total + a[:, tile] @ b[tile], 9)
    return total * a_scale * b_scale + bias
