"""Plain functions and modules of every framework, in diagnose, assert_accurate, calibrate and explore."""

import copy
import json

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from helpers.draws import T, attention, bf16, gram_schmidt, normal, qkv, whole
from helpers.explorer import shown, use
from torch import nn

import ulpscope as us

X = normal(8, 16)


def answer(*arguments, **options):
    verdict = us.diagnose(*arguments, **options)
    return verdict.culprit, verdict.cause


def block():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(16, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Linear(32, 16), nn.LayerNorm(16)
    )


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_plain_functions_get_inputs_that_they_take(dtype, paddle):
    for function in (torch.exp, paddle.exp, jnp.exp, us.on("onnxruntime", lambda x: "out = Exp(x)")):
        for x in (X.astype(dtype), torch.tensor(X.astype(dtype))):
            verdict = us.diagnose(function, lambda x: np.exp(x.copy()), (x,))
            assert (verdict.culprit, verdict.actual.dtype) == ("neither", dtype), str(verdict)
            is_black_box = getattr(function, "backend", "") == "onnxruntime"
            assert is_black_box or verdict.reference.startswith(
                "certified" if dtype == "float64" else "promoted"
            )
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_modules_are_judged_and_left_as_they_were(dtype):
    model = block().to(dtype)
    before = copy.deepcopy(model.state_dict())
    us.assert_accurate(model, (torch.tensor(X).to(dtype),))
    assert us.compare(model.state_dict(), before).ok


def test_a_model_against_its_narrow_copy(paddle):
    model = block().eval()
    narrow = copy.deepcopy(model).bfloat16()
    assert answer(narrow, lambda x: model(x.float()), (torch.tensor(X).bfloat16(),)) == (
        "neither",
        "rounding",
    )
    assert answer(lambda x: narrow(x.bfloat16()).float(), model, (torch.tensor(X),)) == (
        "actual",
        "precision_loss",
    )
    layer = paddle.nn.Linear(16, 4)
    us.assert_accurate(layer, (X,))
    assert layer.weight.dtype == paddle.float32


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_transformer_with_token_inputs(dtype):
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(32, 4, 64, batch_first=True) for _ in range(3)]
    model = nn.Sequential(nn.Embedding(50, 32), *layers).to(dtype).eval()
    verdict = us.diagnose(model, "exact", (torch.tensor(whole(0, 50, 2, 24)),))
    assert (verdict.culprit, verdict.cause) == ("neither", "rounding"), str(verdict)


def test_several_outputs():
    def good(x):
        return {"mean": x.mean(1), "spread": (x.var(1), x.argmax(1)), "none": None}

    def bad(x):
        return good(x) | {"spread": ((x * x).mean(1) - x.mean(1) ** 2, x.argmax(1))}

    verdict = us.diagnose(bad, good, (X + 1000,))
    assert (verdict.culprit, verdict.cause) == ("actual", "precision_loss")
    assert [each.culprit for each in verdict.outputs.values()] == ["neither", "actual", "neither"]
    assert "output ['spread'][0]" in str(verdict)
    assert json.dumps(verdict.to_dict(), allow_nan=False)
    assert answer(good(X), good, (X,)) == ("neither", "rounding")
    assert "same outputs" in str(us.diagnose(good, lambda x: x.mean(1), (X,)))


def test_functions_that_change_their_input():
    def kernel(x, out):
        out.copy_(x.mul_(2).exp())

    inputs = torch.tensor(X), torch.zeros(8, 16)
    assert answer(kernel, lambda x, out: (2 * x, (2 * x).exp()), inputs) == ("neither", "rounding")
    assert "changes input 0" in str(us.diagnose(lambda x: x.relu_(), F.relu, inputs[:1]))
    assert np.array_equal(inputs[0], X) and not inputs[1].any()


def test_sides_that_are_not_deterministic():
    rng = np.random.default_rng(0)
    verdict = us.diagnose(lambda x: np.cumsum(x[rng.permutation(len(x))], 0)[-1], lambda x: x.sum(0), (X,))
    assert verdict.culprit == "neither" and "not deterministic" in str(verdict)
    for dtype in ("f4", "f8"):
        verdict = us.diagnose(nn.Dropout(0.1), lambda x: x, (X.astype(dtype),))
        assert verdict.culprit == "undecided" and "random" in str(verdict)


def test_seeded_random_numbers_blame_nobody():
    def noisy(x):
        torch.manual_seed(0)
        return x + torch.randn_like(x)

    for side in (noisy, lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)):
        verdict = us.diagnose(side, "exact", (X,))
        assert verdict.culprit == "undecided" and "random" in str(verdict)


def test_inputs_that_are_no_arrays():
    us.assert_accurate(F.layer_norm, (torch.tensor(X), (16,)))
    with pytest.warns(us.UlpscopeWarning, match="tuple"):
        us.diagnose(np.exp, np.exp, [X])
    for other in (None, "tanh", jax.random.key(0)):
        with pytest.raises(us.UlpscopeError, match=r"input 1.*partial"):
            us.diagnose(np.exp, np.exp, (X, other))


@pytest.mark.parametrize("op", ["sum", lambda x: x.sum()])
def test_a_wrong_shape_is_not_accurate(op):
    with pytest.raises(AssertionError, match="shape"):
        us.assert_accurate(lambda x: x.sum(keepdims=True), (X,), op=op)


def test_the_explorer_begins_with_the_example():
    panel = us.explore(
        lambda x: (x * x).mean(1) - x.mean(1) ** 2,
        lambda x: x.var(1, correction=0),
        (torch.tensor(X + 100),),
        draws=10,
    )
    text = shown(panel)
    assert "is at fault: precision loss" in text and "actual (lambda on torch" in text
    assert "faulty on 10" in text


def test_an_exported_jax_test_keeps_float64():
    t = us.calibrate(lambda x: jnp.tanh(x), np.tanh, lambda rng: rng.random(4), draws=10, fresh_draws=0)
    assert 'jax.config.update("jax_enable_x64", True)' in t.export("pytest")


def test_a_function_as_the_definition():
    unscaled, inputs = T(lambda q, k, v: attention(q * 1.01, k, v)), tuple(qkv(bf16, 2, 32, 16))
    assert answer(unscaled, T(attention), inputs) == ("undecided", "different_formula")
    assert answer(unscaled, T(attention), inputs, op=T(attention)) == ("actual", "different_formula")
    assert answer(unscaled, "torch", inputs, op="attention") == ("actual", "different_formula")
    with pytest.raises(us.UlpscopeError, match="op gives shape"):
        us.diagnose(np.exp, np.exp, (X,), op=np.sum)


def test_broken_decompositions_and_selections_are_blamed():
    a, vectors = normal(6, 6, dtype="f8"), lambda a: np.linalg.eigh(a + a.T)[1]
    assert answer(lambda a: gram_schmidt(a) + 1e-9, lambda a: np.linalg.qr(a)[0], (a,))[0] == "actual"
    assert answer(lambda a: np.linalg.eigh(a + a.T)[1].T, vectors, (a,), op=vectors)[0] == "actual"
    assert (
        answer(lambda x: np.argsort(-x[:-9])[:8], T(lambda x: x.topk(8).indices), (np.arange(30.0) % 25,))[0]
        == "actual"
    )
    for function in (torch.linalg.eigh, torch.linalg.svd, torch.linalg.qr, torch.sort):
        us.assert_accurate(function, (torch.tensor(a + a.T),))


def test_assert_accurate_fails_with_the_verdict():
    side, x = (lambda x: np.exp(x) - 1), X * np.float32(1e-6)
    with pytest.raises(AssertionError) as caught:
        us.assert_accurate(side, (x,))
    assert str(caught.value) == str(us.diagnose(side, "exact", (x,)))
    with pytest.raises(AssertionError, match="undecided"):
        us.assert_accurate(torch.special.airy_ai, (torch.tensor(X).double(),))
    us.assert_accurate("torch", (X, X[0], X[1]), op="layer_norm")


def test_a_saved_onnx_model(tmp_path):
    pytest.importorskip("onnxruntime")
    text = (
        '<ir_version: 10, opset_import: ["": 21]> g (float[8, 16] x) => (float[8, 16] y) { y = Softmax(x) }'
    )
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    assert answer(us.on("onnxruntime", tmp_path / "m.onnx"), T(lambda x: x.softmax(-1)), (X,)) == (
        "neither",
        "rounding",
    )


def draw(rng):
    return tuple(torch.tensor(rng.standard_normal((16, 8))).bfloat16() for _ in range(3))


QUICK = {"draws": 60, "fresh_draws": 100, "false_alarm": 0.01}


def test_calibrate_judges_functions_and_leaves_room():
    t = us.calibrate(F.scaled_dot_product_attention, "exact", draw, **QUICK)
    assert (t.culprit, t.stopgap, t.portable) == ("neither", False, True)
    assert "all zeros" in t.caught
    inputs = draw(np.random.default_rng(1))
    us.assert_close(attention(*inputs), attention(*(x.double() for x in inputs)).bfloat16(), t)


def test_a_tolerance_around_another_formula_is_a_stop_gap():
    t = us.calibrate(lambda q, k, v: attention(q * 1.01, k, v), attention, draw, **QUICK)
    assert t.stopgap and "different formulas" in str(t) and "STOP-GAP" in t.export("torch")


def test_one_tolerance_for_several_outputs():
    def stats(x):
        return x.sum(0), x.exp().mean(), x.argmax(0)

    t = us.calibrate(
        T(stats),
        lambda x: (x.sum(0), np.exp(x).mean(), x.argmax(0)),
        lambda rng: rng.random((50, 3), "f4"),
        **QUICK,
    )
    assert t.culprit == "neither" and 0 < t.rtol < 1e-5
    assert "integer outputs are left out" in str(t)
    outputs = stats(torch.rand(50, 3))
    for form in ("numpy", "torch"):
        exec(t.export(form), {"actual": outputs, "expected": outputs})
        with pytest.raises(AssertionError):
            exec(t.export(form), {"actual": outputs, "expected": [outputs[0], outputs[1] * 1.01, outputs[2]]})


@pytest.mark.parametrize("inputs", [None, tuple(qkv("f4", 2, 8, 4)), draw], ids=["none", "example", "draw"])
def test_the_explorer_takes_functions(inputs):
    panel = us.explore(
        F.scaled_dot_product_attention if inputs else lambda q, k, v: attention(q, k, v),
        attention,
        inputs,
        draws=10,
    )
    assert "neither side is at fault" in shown(panel) and panel._errors
    use(panel, "dtypes", ["float16"])
    assert panel._state.selected.tolerance.dtype == "float16"
