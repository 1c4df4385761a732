"""torchao's tensor subclasses as results, inputs and weights."""

import ctypes
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers.tensors import normal

import ulpscope as us
from ulpscope._sides.inputs import Inputs

ao = pytest.importorskip("torchao.quantization")
mx = pytest.importorskip("torchao.prototype.mx_formats")
MXTensor = mx.mx_tensor.MXTensor
X, W = normal(8, 64, dtype=torch.bfloat16), normal(32, 64, dtype=torch.bfloat16, seed=1)
CONFIGS = {
    "float8": ao.Float8WeightOnlyConfig(),
    "int8": ao.Int8WeightOnlyConfig(),
    "int4": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), mapping_type=ao.MappingType.ASYMMETRIC),
    "nvfp4": mx.NVFP4WeightOnlyConfig(),
}
LIBC = ctypes.CDLL(None)
ELEMENTS = {"mxfp8": torch.float8_e4m3fn, "mxfp6": "fp6_e2m3", "mxfp4": torch.float4_e2m1fn_x2}


@functools.cache
def layer(name):
    found = torch.nn.Sequential(torch.nn.Linear(64, 32, bias=False, dtype=torch.bfloat16))
    found[0].weight.data = W.clone()
    ao.quantize_(found, CONFIGS[name])
    return found


def weight(name):
    return layer(name)[0].weight if name in CONFIGS else MXTensor.to_mx(W, ELEMENTS[name], 32)


def reference(x, w):
    return x @ w.dequantize().T


def kernel(x, w):
    return (x.float() @ w.dequantize().float().T).to(x.dtype)


@pytest.mark.parametrize("name", ["float8", "int8", "int4"])
def test_the_values_are_codes_times_scales_without_rounding(name):
    w = weight(name)
    zero = w.zero_point.double()[..., None] if name != "float8" else 0
    exact = ((w.qdata.double().view(*w.scale.shape, -1) - zero) * w.scale.double()[..., None]).flatten(1)
    assert us.compare(w, exact).ok and not us.compare(w, w.dequantize()).ok


def test_nvfp4_has_two_scales():
    w = mx.nvfp4_tensor.NVFP4Tensor.to_nvfp4(W, per_tensor_scale=torch.tensor(0.0017))
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = np.stack([w.qdata.numpy() & 15, w.qdata.numpy() >> 4], -1).reshape(32, 4, 16)
    exact = np.append(sizes, -sizes)[codes] * w.scale.double().numpy()[..., None] * w.per_tensor_scale.item()
    us.assert_close(w, exact.reshape(32, 64))


@pytest.mark.parametrize("name", ELEMENTS)
def test_mx_values_fit_their_own_dtype(name):
    w = weight(name)
    for tensor in (w, w.t()):
        found = us.compare(tensor, tensor.dequantize())
        assert found.ok and not found.notes


@pytest.mark.parametrize("name", [*CONFIGS, *ELEMENTS])
def test_as_an_input(name):
    w, kinds = weight(name), set()
    before = w.dequantize()

    def watched(x, w):
        if x.dtype == torch.bfloat16:
            kinds.add(type(w))
        return kernel(x, w)

    us.assert_accurate(watched, (X, w), op=reference)
    assert (
        us.diagnose(lambda x, w: watched(x, w).roll(1, 1), "exact", (X, w), op=reference).culprit == "actual"
    )
    assert kinds == {type(w)} and before.equal(w.dequantize())


def test_an_input_counts_as_exact():
    w = weight("int8")
    exact = w.qdata.double() * w.scale.double()
    assert (
        us.diagnose(exact.sum(1).float(), "exact", (w,), op=lambda w: w.dequantize().sum(1)).actual.max_ulp
        <= 0.5
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_as_a_weight(name):
    module = layer(name)
    assert us.diagnose(module, lambda x: reference(x, module[0].weight), (X,)).culprit == "neither"
    assert us.diagnose(lambda x: module(x) * 1.1, "exact", (X,), op=module).culprit == "actual"


def test_a_result_is_judged_in_the_dtype_that_it_declares():
    w = weight("int8")
    assert us.diagnose(w, "exact", (w.dequantize(),), op=lambda x: x * 1).culprit == "neither"
    assert us.diagnose(weight("mxfp4"), "exact", (W,), op=lambda x: x * 1).culprit == "actual"


def test_calibrate_takes_a_draw_function():
    def draw(rng):
        return normal(8, 64, dtype=X.dtype, seed=int(rng.integers(2**31))), weight("float8")

    tolerance = us.calibrate(F.linear, reference, draw, draws=10, fresh_draws=10)
    assert tolerance.fresh_failures == 0 and "shifted by one place" in tolerance.caught
    with pytest.raises(us.UlpscopeError, match="cannot store a quantised"):
        tolerance.export("pytest")


def test_check_varies_the_other_inputs():
    # A C library cannot be pickled, so this is checked in a fork, which has torchao loaded already.
    def faulty(x, w, libc=LIBC):
        assert x.dtype != torch.bfloat16 or type(w) is MXTensor
        return kernel(x, w) * (2 if libc.abs(len(x)) > 32 else 1)

    found = us.check(faulty, reference, (X, weight("mxfp4")), sizes=[32, 33], values=["large"])
    assert "at least 33" in str(found) and "w is quantised" in str(found) and "refused" not in found.outcomes
    with pytest.raises(us.UlpscopeError, match="cannot store a quantised"):
        found.export("pytest")


def test_what_cannot_be_done_is_said():
    with pytest.raises(us.UlpscopeError, match=r"NF4Tensor, .* plain tensor"):
        us.compare(ao.to_nf4(normal(128, 128, dtype=X.dtype)), torch.zeros(128, 128))
    broken = weight("mxfp8")
    broken.scale = broken.scale[:3]
    with pytest.raises(us.UlpscopeError, match=r"MXTensor: its dequantize\(\) raised"):
        us.compare(broken, W)
    outcome = us.on("local:torch", reference).run(Inputs.of((X, weight("int8"))))
    assert outcome.status == "unsupported" and "another process" in outcome.reason
