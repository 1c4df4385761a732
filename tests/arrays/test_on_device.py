"""Arrays that stay on a device give NumPy's answers. Without a GPU, torch's CPU tensors take its place."""

import pickle

import numpy as np
import pytest
import torch

import ulpscope as us
from ulpscope._arrays import blocks, on_device
from ulpscope._arrays.formats import DTYPES, FLOATS, round_to
from ulpscope._arrays.on_device import OnDevice
from ulpscope._verdict import thresholds

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 5e-324, 1e-40, 1e300, 0.5, 1.5, 2.5, 65520.0]
A = np.concatenate([SPECIAL, np.random.default_rng(0).standard_normal(48)]).reshape(6, 10)
B = np.random.default_rng(1).permuted(A.ravel()).reshape(A.shape)
EXPRESSIONS = {
    "arithmetic": lambda a, b: (a + b) * 3 - -a / b,
    "a weak scalar": lambda a, b: 1e-3 / a.astype("f4") + 1e300,
    "mixed dtypes": lambda a, b: a.astype("f4") * b + (a > 0),
    "selections": lambda a, b: np.maximum(np.rint(a), np.minimum(np.abs(b), np.copysign(2, a))).clip(-1, 9),
    "masks": lambda a, b: np.isfinite(a) & ~np.isnan(b) | np.isinf(a) & (a != b) | (a <= b),
    "where": lambda a, b: np.where(a >= b, a.astype("f4"), 0),
    "a broadcast": lambda a, b: a * np.broadcast_to(B[0], a.shape),
    "slices": lambda a, b: np.concatenate([a[1:5:2], b[..., :3, :]]).transpose().reshape(-1),
    "indices": lambda a, b: a[np.ix_([5, 0], [1, 1, 2])],
    "a mask as index": lambda a, b: a[b > 0],
    "repeats": lambda a, b: np.resize(a, (7, 11)),
    "sums": lambda a, b: (a > 0).sum(0, keepdims=True) + (b < 0).sum(),
    **{
        name: lambda a, b, name=name: round_to(a, DTYPES[name]) for name in ("float32", "float16", "bfloat16")
    },
    "ULPs": lambda a, b: FLOATS["bfloat16"].ulp(a),
}
NUMBERS = {
    "max": lambda a, b: [
        a.max(),
        a[2:].max(initial=9),
        a.max(initial=0, where=np.isfinite(a)),
        a[2:].argmax(),
    ],
    "without NaN": lambda a, b: [np.fmax.reduce(np.minimum(a, 7), None, initial=0), a[1, 2]],
    "counts": lambda a, b: [np.count_nonzero(a), (a > 0).any(), (a > 0).all()],
    "left to the host": lambda a, b: [np.median(a[2:]), a[::-1][0, 0], np.sign(a).flat[4], a.min(0)[7]],
}


def held(x, device):
    return OnDevice(torch.tensor(x, device=device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [*EXPRESSIONS, *NUMBERS])
def test_the_answers_are_numpys(name, device):
    function = (EXPRESSIONS | NUMBERS)[name]
    with np.errstate(all="ignore"):
        wanted = np.asarray(function(A, B))
        if name == "a weak scalar" and wanted.dtype != np.float32:
            pytest.skip("NumPy 1 promotes by value")
        for found in (function(held(A, device), held(B, device)), function(held(A, device), B)):
            assert isinstance(found, OnDevice) == (name in EXPRESSIONS)
            found = np.asarray(found)
            assert found.dtype == wanted.dtype
            np.testing.assert_array_equal(found.astype(float), wanted.astype(float), strict=True)


@pytest.mark.parametrize("device", DEVICES)
def test_no_write_is_lost(device):
    found, wanted = held(A, device), A.copy()
    for x in (found, wanted):
        x[B > 1] = 7
        x[::-2] = B[:3]
        row = x[2]
        row *= B[4]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(found)), wanted)
    with pytest.raises(ValueError, match="read-only"):
        found.flat[0] = 1


def test_a_checksum_tells_signs_and_orders_apart():
    x = A[2:]
    variants = [x, -x, x[::-1].copy(), np.nextafter(x, 9), x * np.where(np.arange(10) < 2, -1, 1)]
    assert len({held(each, "cpu").checksum() for each in [*variants, x.copy()]}) == len(variants)


def rms_norm(x, w):
    return (x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype) * w


def compiled(x, w, terms=None):
    h, scale = (each.float().cpu().numpy() for each in (x, w))
    y = h / np.sqrt(np.square(h[:, :terms]).sum(-1, keepdims=True) / h.shape[1] + 1e-6) * scale
    return torch.tensor(y).to(x)


CASES = {
    "sound": (compiled, {}, "neither"),
    "transparent": (lambda x, w: torch.rms_norm(x, w.shape, w, 1e-6), {}, "neither"),
    "tail": (lambda x, w: compiled(x, w, 448), {}, "actual"),
    "NaN": (lambda x, w: compiled(x, w).masked_fill(x > 4, torch.nan), {}, "actual"),
    "gradients": (lambda x, w: rms_norm(x.float(), w.float()).to(x.dtype), {"grad": True}, "neither"),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", CASES)
def test_a_verdict_on_the_device_is_the_one_on_the_host(name, dtype, device, monkeypatch):
    (kernel, options, culprit), fetch, fetched = CASES[name], OnDevice.__array__, []
    generator = torch.Generator().manual_seed(0)
    inputs = tuple(
        torch.randn(shape, generator=generator).to(device, dtype) for shape in [(300, 500), (500,)]
    )
    monkeypatch.setattr(thresholds, "MOST_DRIFTING", 10_000)
    wanted = us.diagnose(kernel, rms_norm, inputs, op=rms_norm, **options)

    monkeypatch.setattr(on_device, "_stays", lambda tensor: tensor.numel() > 1000)
    monkeypatch.setattr(blocks, "_LAUNCHED", 40_000)
    monkeypatch.setattr(
        OnDevice, "__array__", lambda x, *rest, **more: fetched.append(x.size) or fetch(x, *rest)
    )
    found = us.diagnose(kernel, rms_norm, inputs, op=rms_norm, **options)
    assert found.culprit == culprit and str(found) == str(wanted)
    if culprit == "neither":  # only each side's errors come back whole
        assert 1 <= fetched.count(inputs[0].numel()) <= 3
