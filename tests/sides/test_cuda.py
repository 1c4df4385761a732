"""Verdicts on real CUDA kernels."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ulpscope as us
from ulpscope._arrays.on_device import OnDevice, kept_on_device

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.tensor(np.random.default_rng(seed).standard_normal(shape)).to("cuda", dtype)


def attention(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def test_tf32_is_named(monkeypatch):
    inputs = normal(64, 256), normal(256, 64, seed=1)
    assert us.diagnose(torch.matmul, lambda x, y: x.cpu() @ y.cpu(), inputs).culprit == "neither"
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    for op in (None, "matmul"):
        verdict = us.diagnose(torch.matmul, lambda x, y: x.cpu() @ y.cpu(), inputs, op=op)
        assert (verdict.culprit, verdict.detail) == ("actual", "TF32-like inputs"), str(verdict)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_fused_attention_is_sound(dtype):
    inputs = tuple(normal(1, 2, 64, 32, dtype=dtype, seed=seed) for seed in range(3))
    for op in (None, "attention"):
        verdict = us.diagnose(F.scaled_dot_product_attention, attention, inputs, op=op)
        assert (verdict.culprit, verdict.cause) == ("neither", "rounding"), str(verdict)


def test_atomics_are_sound_but_not_deterministic():
    def total(x, index):
        return x.new_zeros(64).index_add(0, index, x)

    inputs = normal(50_000), torch.arange(50_000, device="cuda") % 64
    verdict = us.diagnose(total, lambda x, index: total(x.cpu(), index.cpu()), inputs)
    assert verdict.culprit == "neither" and "not deterministic" in str(verdict), str(verdict)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_module_on_the_device(dtype):
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).to("cuda", dtype).eval()
    us.assert_accurate(model, (normal(2, 16, 32, dtype=dtype),))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gradients_of_fused_attention_are_sound(dtype):
    inputs = tuple(normal(1, 2, 32, 16, dtype=dtype, seed=seed) for seed in range(3))
    for op, grad in ((None, True), (attention, True), ("attention", "all")):
        verdict = us.diagnose(F.scaled_dot_product_attention, attention, inputs, op=op, grad=grad)
        assert verdict.culprit == "neither" and len(verdict.outputs) == 3, str(verdict)


def test_a_large_result_is_graded_on_the_device():
    x = normal(1024, 2048, dtype=torch.bfloat16)
    assert isinstance(kept_on_device(x.double(), np.dtype(float)), OnDevice)
    for scale, culprit in ((1, "neither"), (1.1, "actual")):
        verdict = us.diagnose(
            lambda x, scale=scale: (x.float() * scale).softmax(-1).to(x),
            "exact",
            x,
            op=lambda x: x.softmax(-1),
        )
        assert verdict.culprit == culprit, str(verdict)


@pytest.fixture(scope="module")
def kernels():
    pytest.importorskip("triton")
    from helpers import triton_kernels

    return triton_kernels


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_triton_backward_is_judged(kernels, dtype):
    x = normal(16, 100, dtype=dtype)
    for centred, culprit in ((True, "neither"), (False, "actual")):
        kernel = functools.partial(kernels.softmax, centred=centred)
        verdict = us.diagnose(kernel, "exact", x, op=lambda x: x.softmax(-1), grad=True)
        assert verdict.culprit == culprit, str(verdict)


def test_a_sweep_names_the_shapes_on_which_a_triton_kernel_fails(kernels):
    kernel = functools.partial(kernels.softmax, padding=0.0)
    shapes = [(8, 64), (8, 100)]
    sweep = us.sweep(
        lambda x: x.softmax(-1), [kernel], shapes, ["float32", "float16"], inputs=normal(8, 64), draws=3
    )
    grades = sweep.frame.groupby("shape", observed=True)["grade"].agg(lambda own: "/".join(sorted(set(own))))
    assert grades.to_dict() == {"8x64": "sound", "8x100": "faulty"}
