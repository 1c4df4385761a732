"""Two versions of a model, lined up."""

import copy

import pytest
import torch
from helpers import transformer
from helpers.tensors import DTYPES, normal
from torch import nn
from torch.nn import functional as F

import ulpscope as us


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8), nn.Dropout()
    ).eval()


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_two_formats_differ_by_rounding(dtype):
    model, tokens = transformer.build(torch.float32)
    narrow = copy.deepcopy(model).to(dtype)
    found = us.trace(model, tokens, against=narrow)
    assert (found.culprit, found.cause, found.dtype) == (None, "rounding", str(dtype)[6:])
    a, b = model(tokens).double(), narrow(tokens).double()
    gap = ((a - b).norm() / b.norm()).item() / (torch.finfo(dtype).eps / 2)
    assert found.final_error == found.modules.carried_gap["head"] == pytest.approx(gap)


def test_a_fault_of_the_second_version_is_its_own():
    faulty, tokens = transformer.planted(transformer.unshifted_softmax)
    sound = copy.deepcopy(faulty).float()
    found = us.trace(sound, tokens, against=faulty)
    assert (found.side, found.culprit.module, found.detail) == (
        "against",
        "blocks.1.attention",
        "overflow",
    )


@pytest.mark.parametrize(
    ("name", "patch", "detail"),
    [
        ("blocks.1.mlp.act", lambda module: setattr(module, "approximate", "tanh"), "different code"),
        ("blocks.0.norm2", lambda module: setattr(module, "eps", 1e-3), "different code"),
        ("blocks.0.mlp.act", lambda module: setattr(module, "forward", F.relu), "different code"),
        (
            "blocks.1.attention.out",
            lambda module: module.weight.data.copy_(module.weight.T.clone()),
            "different weights",
        ),
    ],
    ids=["tanh", "eps", "relu", "transposed"],
)
def test_a_patch_is_found_in_its_module_alone(name, patch, detail):
    model, tokens = transformer.build(torch.float32)
    patched = copy.deepcopy(model)
    patch(patched.get_submodule(name))
    found = us.trace(patched, tokens, against=model)
    assert (found.culprit.module, found.cause, found.detail) == (name, "different_formula", detail)
    assert found.removed > 0.99
    assert list(found.modules.query("added_gap > 1").index) == [name]


def test_a_model_does_not_differ_from_itself():
    model, tokens = transformer.build(torch.bfloat16)
    found = us.trace(model, tokens, against=model)
    assert (found.cause, found.final_error) == ("rounding", 0)
    assert not any("_call_impl" in vars(each) for each in model.modules())


def without_its_last_row(x):
    y = x.repeat(1024, 1)
    y[-1] = 0
    return y


@pytest.mark.parametrize(
    ("a", "b", "cause"),
    [
        (lambda x: {"a": x * 2, "b": x + 1}, lambda x: {"b": x + 1, "a": x * 2}, "rounding"),
        (lambda x: {"a": x * 2, "b": x + 1}, lambda x: (x * 2, x + 1), "rounding"),
        (lambda x: {"a": x * 2, "b": x + 1}, lambda x: {"b": x * 2, "a": x + 1}, "different_formula"),
        (lambda x: (x * 2, x.argmax(1)), lambda x: (x * 2, x.argmin(1)), "different_formula"),
        (lambda x: (x * 2, x.sum(0)), lambda x: (x * 2, x.sum(1)), "different_formula"),
        (lambda x: (x * 2, x + 1), lambda x: (x * 2,), "undecided"),
        (
            lambda x: (x * 2).masked_fill(x > 1, -1e9),
            lambda x: x.masked_fill(x > 1, -1e9),
            "different_formula",
        ),
        (without_its_last_row, lambda x: x.repeat(1024, 1), "different_formula"),
    ],
    ids=["key order", "tuple", "keys swapped", "indices", "shape", "missing", "mask", "one row"],
)
def test_every_result_is_compared(a, b, cause):
    assert us.trace(a, normal(128, 4, dtype=torch.bfloat16), against=b).cause == cause


def test_the_step_that_only_one_version_has_is_named():
    def short(x):
        y = x.exp()
        return y + 1

    def long(x):
        y = x.exp()
        y = y + x
        return y + 1

    for a, b, side in ((short, long, "against"), (long, short, "traced")):
        found = us.trace(a, normal(8), against=b)
        assert (found.side, found.culprit.source.split(": ")[1]) == (side, "y = y + x")


def test_a_difference_that_another_module_undoes_is_passed_over():
    model, patched, x = perceptron(), perceptron(), normal(8, 64)
    for weight, factor in ((patched[2].weight, 2), (patched[2].bias, 2), (patched[4].weight, 0.5)):
        weight.data *= factor
    assert us.trace(patched, x, against=model).culprit is None
    patched[1].approximate = "tanh"
    culprit = us.trace(patched, x, against=model).culprit
    assert culprit.module == "1"
    given = model[0].double()(x.double())
    expected = (F.gelu(given, approximate="tanh").float() - F.gelu(given).float()).abs().max().item()
    model.float()
    assert culprit.compare().max_abs == pytest.approx(expected)


def test_training_mode_and_rounded_weights_are_named():
    found = us.trace(perceptron().train(), normal(8, 64), against=perceptron())
    assert found.culprit.module == "5"
    assert "first version is in training mode" in found.reason
    found = us.trace(perceptron(), normal(8, 64), against=perceptron().bfloat16().float())
    assert (found.detail, found.side) == ("rounded weights", "against")


def test_logits_get_their_agreement_and_divergence():
    x = normal(16, 5)
    x[:, 0] = -torch.inf
    found = us.trace(lambda x: {"h": x + 1, "logits": x.roll(1, 0)}, x, against=lambda x: (x + 1, x))
    ours, theirs = (torch.distributions.Categorical(logits=each.double()) for each in (x.roll(1, 0), x))
    assert found.kl_divergence == pytest.approx(torch.distributions.kl_divergence(theirs, ours).mean().item())
    assert found.top1_agreement == (ours.mode == theirs.mode).double().mean().item()
    assert "top-1 agreement" in str(found)


@pytest.mark.parametrize(
    ("layers", "shape", "are_logits"),
    [
        (lambda: [nn.Linear(8, 5)], (2, 3, 8), True),
        (lambda: [nn.Linear(8, 5), nn.LogSoftmax(-1)], (2, 8), True),
        (lambda: [nn.Linear(8, 5), nn.LayerNorm(5)], (2, 3, 8), False),
        (lambda: [nn.Linear(8, 32), nn.Linear(32, 8)], (2, 3, 8), False),
        (lambda: [nn.Conv2d(3, 3, 3)], (3, 8, 8), False),
    ],
)
def test_only_what_looks_like_logits_is_printed_as_logits(layers, shape, are_logits):
    rest = layers()
    found = us.trace(
        nn.Sequential(nn.GELU("tanh"), *rest), normal(*shape), against=nn.Sequential(nn.GELU(), *rest)
    )
    assert ("as logits" in str(found)) == are_logits and found.kl_divergence > 0
