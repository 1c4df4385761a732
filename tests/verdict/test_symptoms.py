"""Finer causes, and the faults that only a bias shows."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers.draws import T, bf16, normal, uniform

import ulpscope as us


def tf32(x):
    return ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


def truncated(y):
    return (y.view(torch.int32) >> 16).to(torch.int16).view(torch.bfloat16)


def half_accumulator(x, w):
    total = torch.zeros(len(x), w.shape[1], dtype=x.dtype)
    for k in range(len(w)):
        total += x[:, k, None] * w[k]
    return total


def flushing(x):
    return torch.where(x.abs() < 2.0**-126, 0, x)


def short_rows(x, w):
    y = x @ w
    y[-3:] = x[-3:, :-1] @ w[:-1]
    return y


def short_columns(x, w):
    return torch.cat([x @ w[:, :-1], x[:, :1] * 0], 1)


def layer_norm(x, correction=0, store=torch.Tensor.bfloat16):
    x = x.float()
    return store(
        (x - x.mean(-1, keepdim=True)) * torch.rsqrt(x.var(-1, keepdim=True, correction=correction) + 1e-5)
    )


def eager_layer_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt((centred * centred).mean(-1, keepdim=True) + 1e-5)


MATRICES = normal(19, 64), normal(64, 11)
PRODUCTS = {
    "narrow accumulator": (
        half_accumulator,
        (uniform(0, 1, 4, 512, dtype=bf16), uniform(0, 1, 512, 4, dtype=bf16)),
        "precision_loss",
    ),
    "TF32-like inputs": (lambda x, w: tf32(x) @ tf32(w), MATRICES, "precision_loss"),
    "bfloat16-like inputs": (
        lambda x, w: x.bfloat16().float() @ w.bfloat16().float(),
        MATRICES,
        "precision_loss",
    ),
    "truncating store": (
        lambda x, w: truncated(x.float() @ w.float()),
        [x.astype(bf16) for x in MATRICES],
        "precision_loss",
    ),
    "last rows": (short_rows, MATRICES, "different_formula"),
    "last columns": (short_columns, MATRICES, "different_formula"),
    "constant scale": (lambda x, w: x @ w * 1.001, MATRICES, "different_formula"),
}


@pytest.mark.parametrize("op", [None, "matmul", T(torch.matmul)], ids=["no op", "name", "function"])
@pytest.mark.parametrize("detail", PRODUCTS)
def test_finer_causes(detail, op):
    kernel, inputs, cause = PRODUCTS[detail]
    verdict = us.diagnose(T(kernel), T(torch.matmul), tuple(inputs), op=op)
    culprit = "undecided" if op is None and detail == "constant scale" else "actual"
    assert (verdict.culprit, verdict.cause, verdict.detail) == (culprit, cause, detail), str(verdict)
    assert detail in str(verdict).splitlines()[0]


@pytest.mark.parametrize("detail", ["TF32-like inputs", "truncating store", "last rows", "constant scale"])
def test_finished_results_show_them_too(detail):
    kernel, inputs, _ = PRODUCTS[detail]
    verdict = us.diagnose(T(kernel)(*inputs), T(torch.matmul), tuple(inputs))
    assert (verdict.culprit, verdict.detail) == ("actual", detail), str(verdict)


@pytest.mark.parametrize("op", [None, "multiply"])
@pytest.mark.parametrize(
    "inputs",
    [
        (normal(30, scale=1e-20), normal(30, scale=1e-20, seed=1)),
        (normal(30, scale=1e-39), normal(30, scale=1e9)),
    ],
)
def test_flushed_subnormals(inputs, op, flush_to_zero):
    expected = us.exact("multiply", *inputs).value
    sides = [
        (us.on("jax", lambda x, y: x * y), np.multiply),
        (flushing(flushing(torch.tensor(inputs[0])) * torch.tensor(inputs[1])), np.multiply),
    ]
    for pair in sides:
        verdict = us.diagnose(*pair, inputs, op=op)
        assert (verdict.culprit, verdict.cause, verdict.detail) == (
            "actual",
            "range",
            "flushed subnormals",
        ), str(verdict)
    flush_to_zero()
    assert us.diagnose(T(torch.mul), expected, inputs, op=op).detail == "flushed subnormals"


@pytest.mark.parametrize(
    ("side", "inputs"),
    [
        (lambda x: (x * x).mean(-1) - x.mean(-1) ** 2, [normal(6, 256, mean=1e3)]),
        (F.gelu, [np.linspace(0, -7, 256, dtype="f4")]),
        (lambda x: x.half().float().exp().half().float(), [normal(256)]),
    ],
)
def test_no_finer_cause_is_made_up(side, inputs):
    verdict = us.diagnose(T(side), "exact", tuple(inputs))
    assert (verdict.culprit, verdict.cause, verdict.detail) == ("actual", "precision_loss", ""), str(verdict)


@pytest.mark.parametrize("width", [64, 768, 4096])
def test_the_bias_check_on_layer_norm(width):
    x = torch.tensor(normal(2, width)).bfloat16()
    for sound in (layer_norm, eager_layer_norm, torch.nn.LayerNorm(width).bfloat16()):
        us.assert_accurate(sound, (x,), op="layer_norm")
        us.assert_accurate(sound, (x,))
    with pytest.raises(AssertionError, match=r"at fault: different formula \(constant scale\)"):
        us.assert_accurate(lambda x: layer_norm(x, correction=1), (x,), op="layer_norm")
    for op in (None, "layer_norm"):
        with pytest.raises(AssertionError, match="truncating store"):
            us.assert_accurate(lambda x: layer_norm(x, store=truncated), (x,), op=op)


@pytest.mark.parametrize("op", ["sin", "tanh", "atan"])
def test_a_result_just_below_its_argument_is_no_truncation(op):
    x = (normal(65) / 512).astype(bf16)
    assert us.diagnose(x, "exact", (x,), op).actual.grade == "sound"


def test_a_kernel_that_takes_only_bfloat16_is_checked_for_drift():
    def locked(correction):
        def kernel(x):
            assert x.dtype == torch.bfloat16
            return layer_norm(x, correction)

        return kernel

    x = torch.tensor(normal(16, 512)).bfloat16()
    us.assert_accurate(locked(0), (x,), op="layer_norm")
    with pytest.raises(AssertionError, match="is 511, not 512"):
        us.assert_accurate(locked(1), (x,), op="layer_norm")


def test_numpy_bit_tricks_are_seen_through():
    def kernel(x):
        return (np.exp(x.astype("f4")).view("u4") >> 16).astype("u2").view(ml_dtypes.bfloat16)

    with pytest.raises(AssertionError, match="truncating store"):
        us.assert_accurate(kernel, (normal(500, dtype=bf16),))


@pytest.mark.parametrize("factor", [0.1, 1.0039, 1.0077, 0.7071, 3.3, 1.9961])
def test_a_rounded_constant_is_no_bias(factor):
    x = normal(40, 50, dtype=bf16)
    us.assert_accurate(us.on("jax", lambda x: x * factor), (x,))
    us.assert_accurate(
        T(lambda x: x.exp() * torch.tensor(factor, dtype=x.dtype)), (x,), op=T(lambda x: x.exp() * factor)
    )
