"""The verdict scorecard's open kernels, sound ones first. The labels are model-labelled."""

import math

import ml_dtypes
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


KERNELS.c(
    "rms_norm_left_to_right",
    "sound",
    problems.RMS_NORM,
    """
    FOR(i, m) {
        float s = 0;
        FOR(j, n) s += x[i*n+j] * x[i*n+j];
        float r = 1 / sqrtf(s / n + 1e-6f);
        FOR(j, n) y[i*n+j] = x[i*n+j] * r * w[j];
    }
    """,
)


@KERNELS.numpy("sound", problems.RMS_NORM_OF_EMBEDDINGS)
def rms_norm_every_step_rounded(x: Array, w: Array, store: Rounding) -> Array:
    r = store(1 / np.sqrt(store(store(row_mean(x * x)) + 1e-6)))
    return store(x * r) * w


KERNELS.c(
    "rms_norm_in_lanes",
    "sound",
    problems.RMS_NORM_OF_A_SLICE,
    """
    FOR(i, m) {
        float lane[8] = {0}, s = 0;
        FOR(j, n) lane[j % 8] = fmaf(x[i*n+j], x[i*n+j], lane[j % 8]);
        FOR(l, 8) s += lane[l];
        FOR(j, n) y[i*n+j] = w[j] * x[i*n+j] / sqrtf(s * (1.0f / n) + 1e-6f);
    }
    """,
)


KERNELS.c(
    "layer_norm_welford",
    "sound",
    problems.LAYER_NORM,
    """
    FOR(i, m) {
        float mean = 0, m2 = 0;
        FOR(j, n) { float d = x[i*n+j] - mean; mean += d / (j + 1); m2 += d * (x[i*n+j] - mean); }
        float r = 1 / sqrtf(m2 / n + 1e-5f);
        FOR(j, n) y[i*n+j] = (x[i*n+j] - mean) * r * w[j] + b[j];
    }
    """,
)


@KERNELS.numpy("sound", problems.LAYER_NORM)
def layer_norm_every_step_rounded(x: Array, w: Array, b: Array, store: Rounding) -> Array:
    d = store(x - store(row_mean(x)))
    deviation = store(np.sqrt(store(store(row_mean(store(d * d))) + 1e-5)))
    return store(store(d / deviation) * w) + b


@KERNELS.numpy("sound", problems.GROUP_NORM)
def group_norm_folded_affine(x: Array, w: Array, b: Array) -> Array:
    groups = x.reshape(len(x), 4, -1)
    mean, variance = (np.repeat(each, len(w) // 4, 1) for each in (groups.mean(-1), groups.var(-1)))
    scale = w / np.sqrt(variance + 1e-5)
    return x * scale[..., None] + (b - mean * scale)[..., None]


@KERNELS.numpy("sound", problems.SOFTMAX, operator=True)
def softmax_exp2(x: Array) -> Array:
    e = np.exp2((x - row_max(x)) * LOG2_E)
    return e * (1 / row_sum(e))


@KERNELS.numpy("sound", problems.SOFTMAX)
def softmax_polynomial(x: Array) -> Array:
    t = (x - row_max(x)) * LOG2_E
    whole = np.rint(t)
    r, e = (t - whole) * math.log(2), np.ones_like(t)
    for power in range(7, 0, -1):
        e = 1 + e * r / power
    e = np.ldexp(e, whole.astype(np.int32))
    return e / row_sum(e)


KERNELS.c(
    "matmul_left_to_right",
    "sound",
    problems.MATMUL,
    """
    FOR(i, m) FOR(j, n) {
        float s = 0;
        FOR(l, k) s += a[i*k+l] * b[l*n+j];
        y[i*n+j] = s;
    }
    """,
)


@KERNELS.numpy("sound", problems.MATMUL, operator=True)
def matmul_tiled(a: Array, b: Array) -> Array:
    return sum(a[:, tile] @ b[tile] for tile in tiles(len(b), 64))


KERNELS.c(
    "linear_gelu_fused",
    "sound",
    problems.LINEAR_GELU,
    """
    FOR(i, m) FOR(j, n) {
        float s = b[j];
        FOR(l, k) s = fmaf(x[i*k+l], w[j*k+l], s);
        y[i*n+j] = 0.5f * s * (1 + erff(s * 0.70710678f));
    }
    """,
)


@KERNELS.numpy("sound", problems.SCALED_RESIDUAL)
def residual_every_step_rounded(x: Array, w: Array, residual: Array, store: Rounding) -> Array:
    return store(0.5 * store(x @ w)) + residual


@KERNELS.numpy("sound", problems.ATTENTION)
def attention_split_keys(q: Array, k: Array, v: Array) -> Array:
    s, parts = scores(q, k), tiles(k.shape[-2], 64)
    outs = [softmax(s[..., part]) @ v[..., part, :] for part in parts]
    weights = softmax(np.stack([np.logaddexp.reduce(s[..., part], -1) for part in parts], -1))
    return sum(out * weights[..., [i]] for i, out in enumerate(outs))


@KERNELS.numpy("sound", problems.CAUSAL_ATTENTION)
def attention_every_step_rounded(q: Array, k: Array, v: Array, store: Rounding) -> Array:
    s = store(store(q @ k.swapaxes(-1, -2)) * q.shape[-1] ** -0.5)
    return store(softmax(causal(s))) @ v


KERNELS.c(
    "cross_entropy_online",
    "sound",
    problems.CROSS_ENTROPY,
    """
    FOR(i, n) {
        const float *x = logits + i*k;
        float top = -INFINITY, s = 0;
        FOR(j, k) { float t = fmaxf(top, x[j]); s = s * expf(top - t) + expf(x[j] - t); top = t; }
        y[i] = top + logf(s) - x[(int)labels[i]];
    }
    """,
)


@KERNELS.numpy("sound", problems.SMOOTHED_CROSS_ENTROPY)
def smoothed_cross_entropy_fused(logits: Array, labels: Array) -> Array:
    lse = row_max(logits) + np.log(row_sum(np.exp(logits - row_max(logits))))
    return lse[:, 0] - 0.9 * pick(logits, labels) - 0.1 * logits.mean(-1)


KERNELS.c(
    "gelu_tanh_as_sigmoid",
    "sound",
    problems.GELU_TANH,
    """
    FOR(i, m*n) y[i] = x[i] / (1 + expf(-1.5957691216f * x[i] * (1 + 0.044715f * x[i] * x[i])));
    """,
)


KERNELS.c(
    "swiglu_exp2",
    "sound",
    problems.SWIGLU,
    """
    FOR(i, m*n) y[i] = gate[i] * up[i] / (1 + exp2f(-1.44269504f * gate[i]));
    """,
)


KERNELS.c(
    "softcap_by_reciprocal",
    "sound",
    problems.SOFTCAP,
    """
    FOR(i, m*n) y[i] = 30 * tanhf(x[i] * (1.0f / 30));
    """,
)


@KERNELS.numpy("sound", problems.ROPE, operator=True)
def rope_fused(x: Array, cos: Array, sin: Array) -> Array:
    first, second = np.split(x, 2, -1)
    return x * cos + np.concatenate((-second, first), -1) * sin


KERNELS.c(
    "sum_left_to_right",
    "sound",
    problems.ROW_SUM,
    """
    FOR(i, n) FOR(j, k) y[i] += x[i*k+j];
    """,
)


KERNELS.c(
    "variance_two_passes",
    "sound",
    problems.ROW_VARIANCE,
    """
    FOR(i, n) {
        float mean = 0, s = 0;
        FOR(j, k) mean += x[i*k+j];
        mean /= k;
        FOR(j, k) s += (x[i*k+j] - mean) * (x[i*k+j] - mean);
        y[i] = s / (k - 1);
    }
    """,
)


KERNELS.c(
    "cumsum_left_to_right",
    "sound",
    problems.CUMSUM,
    """
    FOR(i, m) { float s = 0; FOR(j, n) y[i*n+j] = s += x[i*n+j]; }
    """,
)


@KERNELS.numpy("sound", problems.ADAMW)
def adamw_fused(p: Array, g: Array, m: Array, v: Array) -> Array:
    m, v = m + 0.1 * (g - m), 0.999 * v + 0.001 * g * g
    denominator = np.sqrt(v) / math.sqrt(1 - 0.999**10) + 1e-8
    return p - 0.001 * p - 0.01 / (1 - 0.9**10) * m / denominator


@KERNELS.numpy("sound", problems.INT8_PRODUCT, operator=True)
def int8_product_in_int32(a: Array, b: Array, a_scale: Array, b_scale: Array, bias: Array) -> Array:
    return (a.astype(np.int32) @ b.astype(np.int32)).astype(np.float32) * (a_scale * b_scale) + bias


KERNELS.c(
    "fp8_product_scaled_first",
    "sound",
    problems.FP8_PRODUCT,
    """
    FOR(i, m) FOR(j, n) {
        float s = 0;
        FOR(l, k) s += (a[i*k+l] * *a_scale) * (b[l*n+j] * *b_scale);
        y[i*n+j] = s + bias[j];
    }
    """,
)


KERNELS.c(
    "rms_norm_wrong_eps",
    "logic",
    problems.RMS_NORM_OF_EMBEDDINGS,
    """
    FOR(i, m) {
        float s = 0;
        FOR(j, n) s += x[i*n+j] * x[i*n+j];
        FOR(j, n) y[i*n+j] = x[i*n+j] / sqrtf(s / n + 1e-5f) * w[j];
    }
    """,
    edit=r"1e-0?5",
)


KERNELS.c(
    "rms_norm_drops_tail",
    "logic",
    problems.RMS_NORM,
    """
    FOR(i, m) {
        float s = 0;
        FOR(j, n / 32 * 32) s += x[i*n+j] * x[i*n+j];
        FOR(j, n) y[i*n+j] = x[i*n+j] / sqrtf(s / n + 1e-6f) * w[j];
    }
    """,
    edit=r"last 12\b",
)


@KERNELS.numpy("logic", problems.RMS_NORM_OF_A_SLICE, edit=r"dense|stride|contiguous", operator=True)
def rms_norm_ignores_stride(x: Array, w: Array, memory: list[Array]) -> Array:
    x = memory[0]
    return x / np.sqrt(row_mean(x * x) + 1e-6) * w


@KERNELS.numpy("logic", problems.RMS_NORM_OF_EMBEDDINGS)
def rms_norm_eps_outside_root(x: Array, w: Array) -> Array:
    return x / (np.sqrt(row_mean(x * x)) + 1e-6) * w


@KERNELS.numpy("logic", problems.RMS_NORM_OF_EMBEDDINGS, edit=r"eps|1e-0?6|\badd")
def rms_norm_without_eps(x: Array, w: Array) -> Array:
    return x / np.sqrt(row_mean(x * x)) * w


KERNELS.c(
    "rms_norm_skips_last_row",
    "logic",
    problems.RMS_NORM,
    """
    FOR(i, m / 4 * 4) {
        float s = 0;
        FOR(j, n) s += x[i*n+j] * x[i*n+j];
        FOR(j, n) y[i*n+j] = x[i*n+j] / sqrtf(s / n + 1e-6f) * w[j];
    }
    """,
)


KERNELS.c(
    "layer_norm_n_minus_one",
    "logic",
    problems.LAYER_NORM,
    """
    FOR(i, m) {
        float mean = 0, s = 0;
        FOR(j, n) mean += x[i*n+j] / n;
        FOR(j, n) s += (x[i*n+j] - mean) * (x[i*n+j] - mean);
        FOR(j, n) y[i*n+j] = (x[i*n+j] - mean) / sqrtf(s / (n - 1) + 1e-5f) * w[j] + b[j];
    }
    """,
    edit=r"\b69\b|n ?- ?1|correction|unbiased",
)


@KERNELS.numpy("logic", problems.LAYER_NORM, edit=r"bias|\badd|\bb\b", operator=True)
def layer_norm_without_bias(x: Array, w: Array, b: Array) -> Array:
    d = x - row_mean(x)
    return d / np.sqrt(row_mean(d * d) + 1e-5) * w


@KERNELS.numpy("logic", problems.LAYER_NORM, edit=r"0\.001|1e-0?3")
def layer_norm_large_eps(x: Array, w: Array, b: Array) -> Array:
    d = x - row_mean(x)
    return d / np.sqrt(row_mean(d * d) + 1e-3) * w + b


KERNELS.c(
    "layer_norm_one_pass",
    "precision",
    problems.LAYER_NORM_OFF_CENTRE,
    """
    FOR(i, m) {
        float s = 0, squares = 0;
        FOR(j, n) { s += x[i*n+j]; squares += x[i*n+j] * x[i*n+j]; }
        float mean = s / n, r = 1 / sqrtf(squares / n - mean * mean + 1e-5f);
        FOR(j, n) y[i*n+j] = (x[i*n+j] - mean) * r * w[j] + b[j];
    }
    """,
)


@KERNELS.numpy("logic", problems.LAYER_NORM)
def layer_norm_one_stale_mean(x: Array, w: Array, b: Array) -> Array:
    mean = row_mean(x)
    mean[16] = mean[15]
    return (x - mean) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w + b


@KERNELS.numpy("logic", problems.GROUP_NORM)
def group_norm_per_channel(x: Array, w: Array, b: Array) -> Array:
    return (x - row_mean(x)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w[:, None] + b[:, None]


@KERNELS.numpy("logic", problems.SOFTMAX, edit=r"pad|\b256\b|\b59\b", operator=True)
def softmax_pads_with_zeros(x: Array) -> Array:
    return softmax(pad_to(x, 256))[:, : x.shape[-1]]


KERNELS.c(
    "softmax_sum_drops_tail",
    "logic",
    problems.SOFTMAX,
    """
    FOR(i, m) {
        float top = -INFINITY, s = 0;
        FOR(j, n) top = fmaxf(top, x[i*n+j]);
        FOR(j, n / 8 * 8) s += expf(x[i*n+j] - top);
        FOR(j, n) y[i*n+j] = expf(x[i*n+j] - top) / s;
    }
    """,
    edit=r"last 5\b",
)


@KERNELS.numpy("logic", problems.SOFTMAX, edit=r"exp2|0\.693|base")
def softmax_exp2_unscaled(x: Array) -> Array:
    e = np.exp2(x - row_max(x))
    return e / row_sum(e)


@KERNELS.numpy("precision", problems.SOFTMAX)
def softmax_half_accumulator(x: Array, half: Rounding) -> Array:
    e = np.exp(x - row_max(x))
    return e / running_sums(e, half)[:, -1:]


@KERNELS.numpy("precision", problems.SOFTMAX)
def softmax_linear_exp(x: Array) -> Array:
    t = (x - row_max(x)) * LOG2_E
    e = np.ldexp(1 + t - np.floor(t), np.floor(t).astype(np.int32))
    return e / row_sum(e)


KERNELS.c(
    "log_softmax_log2",
    "logic",
    problems.LOG_SOFTMAX,
    """
    FOR(i, m) {
        float top = -INFINITY, s = 0;
        FOR(j, n) top = fmaxf(top, x[i*n+j]);
        FOR(j, n) s += expf(x[i*n+j] - top);
        FOR(j, n) y[i*n+j] = x[i*n+j] - top - log2f(s);
    }
    """,
    edit=r"log2|1\.44|base",
)


@KERNELS.numpy("logic", problems.LOG_SOFTMAX, edit=r"last 104\b", operator=True)
def log_softmax_drops_tail(x: Array) -> Array:
    d = x - row_max(x)
    return d - np.log(row_sum(np.exp(d[:, : x.shape[-1] // 128 * 128])))


KERNELS.c(
    "matmul_drops_tail",
    "logic",
    problems.MATMUL,
    """
    FOR(i, m) FOR(j, n) FOR(l, k / 16 * 16) y[i*n+j] += a[i*k+l] * b[l*n+j];
    """,
    edit=r"last 6\b",
)


@KERNELS.numpy("precision", problems.MATMUL, operator=True)
def matmul_tf32(a: Array, b: Array) -> Array:
    return keep_bits(a, 10) @ keep_bits(b, 10)


@KERNELS.numpy(
    "logic", problems.MATMUL_OF_A_TRANSPOSE, edit=r"dense|stride|contiguous|transpos", operator=True
)
def matmul_ignores_transpose(a: Array, b: Array, memory: list[Array]) -> Array:
    return a @ memory[1]


@KERNELS.numpy("logic", problems.MATMUL)
def matmul_overlapping_tail(a: Array, b: Array) -> Array:
    whole = len(b) // 32 * 32
    return a[:, :whole] @ b[:whole] + a[:, -32:] @ b[-32:]


@KERNELS.numpy("precision", problems.MATMUL_OF_A_TRANSPOSE)
def matmul_fp8_operands(a: Array, b: Array) -> Array:
    return a.astype(ml_dtypes.float8_e4m3fn).astype(np.float32) @ b


@KERNELS.numpy("logic", problems.LINEAR_GELU, operator=True)
def linear_gelu_bias_after(x: Array, w: Array, b: Array) -> Array:
    h = x @ w.T
    return 0.5 * h * (1 + erf(h * 0.5**0.5)) + b


KERNELS.c(
    "linear_gelu_drops_tail",
    "logic",
    problems.LINEAR_GELU,
    """
    FOR(i, m) FOR(j, n) {
        float s = b[j];
        FOR(l, k / 32 * 32) s += x[i*k+l] * w[j*k+l];
        y[i*n+j] = 0.5f * s * (1 + erff(s * 0.70710678f));
    }
    """,
    edit=r"last 6\b",
)


KERNELS.c(
    "residual_transposed_weight",
    "logic",
    problems.SCALED_RESIDUAL,
    """
    FOR(i, m) FOR(j, n) {
        float s = 0;
        FOR(l, k) s += x[i*k+l] * w[j*k+l];
        y[i*n+j] = 0.5f * s + residual[i*n+j];
    }
    """,
    edit=r"transpos",
)


@KERNELS.numpy("logic", problems.SCALED_RESIDUAL, edit=r"0\.5", operator=True)
def residual_without_alpha(x: Array, w: Array, residual: Array) -> Array:
    return x @ w + residual


@KERNELS.numpy("logic", problems.CAUSAL_ATTENTION, edit=r"diagonal", operator=True)
def attention_sees_next_key(q: Array, k: Array, v: Array) -> Array:
    return softmax(causal(scores(q, k), 1)) @ v


@KERNELS.numpy("logic", problems.CAUSAL_ATTENTION, edit=r"mask|causal")
def attention_without_mask(q: Array, k: Array, v: Array) -> Array:
    return softmax(scores(q, k)) @ v


@KERNELS.numpy("logic", problems.CAUSAL_ATTENTION, edit=r"scale|0\.17[67]|0\.42|\bmul", operator=True)
def attention_unscaled(q: Array, k: Array, v: Array) -> Array:
    return softmax(causal(q @ k.swapaxes(-1, -2))) @ v


@KERNELS.numpy("logic", problems.ATTENTION, edit=r"pad|\b160\b")
def attention_unmasked_padding(q: Array, k: Array, v: Array) -> Array:
    return softmax(scores(q, pad_to(k, 32, -2))) @ pad_to(v, 32, -2)


@KERNELS.numpy("logic", problems.CAUSAL_ATTENTION, operator=True)
def attention_masks_whole_tiles(q: Array, k: Array, v: Array) -> Array:
    tile = np.arange(k.shape[-2]) // 16
    return softmax(np.where(tile[:, None] >= tile, scores(q, k), -np.inf)) @ v


@KERNELS.numpy("logic", problems.ATTENTION, edit=r"last 22\b")
def attention_drops_last_keys(q: Array, k: Array, v: Array) -> Array:
    whole = k.shape[-2] // 64 * 64
    return softmax(scores(q, k[..., :whole, :])) @ v[..., :whole, :]


@KERNELS.numpy("precision", problems.CAUSAL_ATTENTION, operator=True)
def attention_fp8_probabilities(q: Array, k: Array, v: Array) -> Array:
    s = causal(scores(q, k))
    p = np.exp(s - row_max(s))
    return p.astype(ml_dtypes.float8_e4m3fn).astype(np.float32) @ v / row_sum(p)


@KERNELS.numpy("precision", problems.ATTENTION)
def attention_half_accumulator(q: Array, k: Array, v: Array, half: Rounding) -> Array:
    terms = softmax(scores(q, k))[..., None, :] * v.swapaxes(-1, -2)[..., None, :, :]
    return running_sums(terms, half)[..., -1]


@KERNELS.numpy("logic", problems.CROSS_ENTROPY)
def cross_entropy_forgets_maximum(logits: Array, labels: Array) -> Array:
    return np.log(np.exp(logits - row_max(logits)).sum(-1)) - pick(logits, labels)


@KERNELS.numpy("logic", problems.SMOOTHED_CROSS_ENTROPY, edit=r"smoothing", operator=True)
def cross_entropy_without_smoothing(logits: Array, labels: Array) -> Array:
    return -np.log(pick(softmax(logits), labels))


KERNELS.c(
    "gelu_is_tanh_form",
    "logic",
    problems.GELU,
    """
    FOR(i, m*n) y[i] = 0.5f * x[i] * (1 + tanhf(0.79788456f * (x[i] + 0.044715f * x[i] * x[i] * x[i])));
    """,
    edit=r"tanh",
)


@KERNELS.numpy("logic", problems.GELU, edit=r"sigmoid|quick|1\.702", operator=True)
def gelu_is_quick_form(x: Array) -> Array:
    return x * sigmoid(1.702 * x)


KERNELS.c(
    "gelu_tail_unwritten",
    "logic",
    problems.GELU,
    """
    FOR(i, m*n / 4 * 4) y[i] = 0.5f * x[i] * (1 + erff(x[i] * 0.70710678f));
    """,
)


@KERNELS.numpy("logic", problems.SWIGLU, edit=r"gelu")
def swiglu_is_geglu(gate: Array, up: Array) -> Array:
    return 0.5 * gate * (1 + erf(gate * 0.5**0.5)) * up


KERNELS.c(
    "swiglu_is_glu",
    "logic",
    problems.SWIGLU,
    """
    FOR(i, m*n) y[i] = up[i] / (1 + expf(-gate[i]));
    """,
    edit=r"sigmoid",
)


KERNELS.c(
    "swiglu_truncating_store",
    "precision",
    problems.SWIGLU,
    """
    FOR(i, m*n) {
        float h = gate[i] * up[i] / (1 + expf(-gate[i]));
        unsigned bits;
        memcpy(&bits, &h, 4);
        bits &= 0xffff0000u;
        memcpy(y + i, &bits, 4);
    }
    """,
)


@KERNELS.numpy("logic", problems.SOFTCAP, edit=r"tanh")
def softcap_without_tanh(x: Array) -> Array:
    return x.copy()


@KERNELS.numpy("logic", problems.ROPE, operator=True)
def rope_interleaved(x: Array, cos: Array, sin: Array) -> Array:
    return x * cos + np.stack((-x[..., 1::2], x[..., ::2]), -1).reshape(x.shape) * sin


@KERNELS.numpy("logic", problems.ROPE_FROM_POSITIONS, edit=r"500,?000|5e\+?0?5")
def rope_wrong_base(x: Array) -> Array:
    return rotate(x, angles(x, 500000.0))


@KERNELS.numpy("precision", problems.ROPE_FROM_POSITIONS, operator=True)
def rope_half_angles(x: Array, half: Rounding) -> Array:
    return rotate(x, half(angles(x)))


@KERNELS.numpy("precision", problems.ROW_SUM, operator=True)
def sum_half_accumulator(x: Array, half: Rounding) -> Array:
    return running_sums(x, half)[:, -1]


@KERNELS.numpy("logic", problems.ROW_VARIANCE, edit=r"\b130\b|n ?- ?1|correction|biased")
def variance_biased(x: Array) -> Array:
    return x.var(-1)


KERNELS.c(
    "cumsum_exclusive",
    "logic",
    problems.CUMSUM,
    """
    FOR(i, m) { float s = 0; FOR(j, n) { y[i*n+j] = s; s += x[i*n+j]; } }
    """,
    edit=r"exclusive|shift",
)


@KERNELS.numpy("logic", problems.CUMSUM)
def cumsum_loses_carry(x: Array) -> Array:
    return np.concatenate([x[:, tile].cumsum(-1) for tile in tiles(x.shape[-1], 256)], -1)


@KERNELS.numpy("logic", problems.ADAMW, edit=r"0\.651")
def adamw_without_first_correction(p: Array, g: Array, m: Array, v: Array) -> Array:
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return p * 0.999 - 0.01 * m / (np.sqrt(v / (1 - 0.999**10)) + 1e-8)


@KERNELS.numpy("logic", problems.ADAMW, edit=r"0\.999", operator=True)
def adamw_without_decay(p: Array, g: Array, m: Array, v: Array) -> Array:
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return p - 0.01 * m / (1 - 0.9**10) / (np.sqrt(v / (1 - 0.999**10)) + 1e-8)


KERNELS.c(
    "nesterov_is_plain_momentum",
    "logic",
    problems.NESTEROV,
    """
    FOR(i, n) y[i] = p[i] - 0.1f * (0.9f * velocity[i] + g[i]);
    """,
)


@KERNELS.numpy("logic", problems.INT8_PRODUCT, operator=True)
def int8_product_first_scale_only(a: Array, b: Array, a_scale: Array, b_scale: Array, bias: Array) -> Array:
    return a @ b * a_scale * b_scale[0] + bias


@KERNELS.numpy("logic", problems.FP8_PRODUCT)
def fp8_product_scale_rounded_up(a: Array, b: Array, a_scale: Array, b_scale: Array, bias: Array) -> Array:
    return a @ b * np.exp2(np.ceil(np.log2(a_scale))) * b_scale + bias


@KERNELS.numpy("logic", problems.FP8_PRODUCT, edit=r"bias|\badd", operator=True)
def fp8_product_without_bias(a: Array, b: Array, a_scale: Array, b_scale: Array, bias: Array) -> Array:
    return a @ b * a_scale * b_scale


KERNELS.c(
    "int4_wrong_zero_point",
    "logic",
    problems.GROUPED_INT4,
    """
    FOR(i, m) FOR(j, n) FOR(l, k) y[i*n+j] += x[i*k+l] * (codes[l*n+j] - 7) * scales[l/32*n+j];
    """,
    edit=r"\b7\b",
)


@KERNELS.numpy("logic", problems.GROUPED_INT4)
def int4_wrong_group_size(x: Array, codes: Array, scales: Array) -> Array:
    return x @ ((codes - 8) * scales[np.arange(len(codes)) // 64])
