"""Whom a trace blames, and when it blames no one."""

import copy
import json
import math

import numpy as np
import pytest
import torch
import transformer
from torch import nn
from torch.nn import functional as F

import ulpscope as us

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def variance(x):
    return (x * x).mean(-1) - x.mean(-1) ** 2


@pytest.mark.parametrize("fault", transformer.FAULTS, ids=lambda fault: fault.__name__)
def test_a_planted_fault_is_found_in_its_module(fault):
    found = us.trace(*transformer.planted(fault))
    assert (found.culprit.module, found.culprit.op, found.detail) == transformer.FAULTS[fault][1:]
    assert found.culprit.source.startswith("transformer.py:")
    assert found.culprit.index in found.widened


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_sound_model_has_no_culprit(dtype):
    traces = [us.trace(*transformer.build(dtype, seed)) for seed in range(20)]
    assert [(each.culprit, each.cause) for each in traces] == [(None, "rounding")] * 20


def test_a_cancellation_is_confirmed_by_widening():
    x = 100 + normal(8, 64)
    found = us.trace(variance, x)
    assert (found.culprit.op, found.cause, found.detail) == ("aten.sub", "precision_loss", "cancellation")
    assert found.culprit.source.endswith("return (x * x).mean(-1) - x.mean(-1) ** 2")
    assert found.culprit.added <= 1 < 1000 < found.culprit.carried
    exact = variance(x.double())
    before, after = ((each - exact).norm().item() for each in (variance(x), exact.float()))
    assert found.removed == pytest.approx(1 - after / before, abs=1e-6)


def test_the_same_formula_is_cleared_where_nothing_cancels():
    assert us.trace(variance, normal(8, 64)).cause == "rounding"


def test_subtracting_exact_inputs_is_no_fault():
    x = 100 + normal(64)
    assert us.trace(lambda a, b: (a - b) * 3, (x, x + 1e-3)).cause == "rounding"


def test_a_cast_that_does_not_reach_the_result_is_no_fault():
    assert us.trace(lambda x: (x.half(), x.exp())[1], normal(64)).culprit is None


def test_an_overflow_that_does_no_harm_gets_a_note():
    found = us.trace(lambda x: (x**3).tanh(), normal(64, dtype=torch.float16) * 50)
    assert found.cause == "rounding"
    assert "aten.pow" in found.notes[-1]


def test_the_first_nan_is_blamed_and_not_the_steps_that_pass_it_on():
    found = us.trace(lambda x: (x.sqrt() + 1).log().sum(), normal(16))
    assert (found.culprit.op, found.detail, found.final_error) == ("aten.sqrt", "NaN", math.inf)


def test_autocast_around_the_whole_model_is_a_choice():
    model, tokens = transformer.build(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        found = us.trace(model, tokens)
    assert (found.culprit, found.dtype) == (None, "bfloat16")


def test_a_fault_in_a_hook_belongs_to_its_module():
    model, tokens = transformer.build(torch.float32)
    model.blocks[1].mlp.up.register_forward_hook(lambda module, given, y: y.bfloat16().float())
    assert us.trace(model, tokens).culprit.module == "blocks.1.mlp.up"


def test_a_second_fault_is_named():
    def twice(x):
        y = x.bfloat16().float().exp()
        return y.half().float()

    found = us.trace(twice, normal(256))
    assert "bfloat16" in found.culprit.source
    assert "also at fault" in found.notes[0]


def test_an_ill_conditioned_problem_blames_no_step():
    u, _, v = torch.linalg.svd(normal(8, 8, dtype=torch.float64))
    a = (u * torch.logspace(0, -5, 8) @ v).float()
    found = us.trace(torch.linalg.solve, (a, normal(8, seed=1)))
    assert (found.culprit, found.cause) == (None, "ill_conditioned")


def branching(x):
    if (x[0] + 1e-9) - x[0] > 0:
        return x.sin()
    return x.cos()


def test_diverging_control_flow_is_reported():
    found = us.trace(branching, torch.ones(4))
    assert "aten.cos" in found.diverges
    assert "aten.sin" in found.diverges
    assert found.cause != "rounding"
    assert "diverges" in str(found)


def test_a_branch_that_both_runs_take_is_no_divergence():
    found = us.trace(lambda x: x.sin() if x.exp().sum().item() > 0 else x.cos(), normal(8))
    assert (found.diverges, found.cause) == ("", "rounding")


@pytest.mark.parametrize(
    ("function", "x", "why"),
    [
        (torch.exp, normal(8, dtype=torch.float64), "float64"),
        (lambda x: torch.from_numpy(np.exp(x.sin().numpy())) * 2, normal(8), "numpy"),
        (lambda x: (x.to_sparse() * 3).to_dense(), normal(8), "sparse"),
        (lambda x: x + 1, torch.tensor([1, math.nan]), "came in with the inputs"),
    ],
    ids=["float64", "numpy", "sparse", "nan"],
)
def test_what_cannot_be_seen_is_undecided(function, x, why):
    found = us.trace(function, x)
    assert (found.culprit, found.cause) == (None, "undecided")
    assert why in found.reason


def test_a_stray_cast_is_found_in_float64():
    assert (
        us.trace(lambda x: x.float().double().exp(), normal(8, dtype=torch.float64) / 3).detail
        == "stray cast"
    )


def test_stock_layers_have_no_culprit():
    torch.manual_seed(0)
    convolutions = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2))
    for model, shape in [
        (convolutions, (2, 3, 12, 12)),
        (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (2, 6, 16)),
        (nn.GRU(8, 8), (5, 2, 8)),
        (nn.LSTM(8, 8), (5, 2, 8)),
        (nn.LSTM(8, 4, 2, bias=False, batch_first=True, bidirectional=True), (2, 5, 8)),
    ]:
        for dtype in (torch.float32, torch.bfloat16):
            found = us.trace(copy.deepcopy(model).to(dtype), normal(*shape, dtype=dtype))
            assert found.cause == "rounding", found


def test_a_trace_is_strict_json():
    data = json.loads(json.dumps(us.trace(torch.sqrt, normal(8)).to_dict(), allow_nan=False))
    assert (data["culprit"]["op"], data["final_error"]) == ("aten.sqrt", "inf")


@pytest.mark.parametrize(
    ("function", "inputs", "message"),
    [
        ("matmul", normal(2), "takes a torch function or module"),
        (nn.Linear, normal(2), "takes a torch function or module"),
        (torch.mm, (normal(2, 3), normal(2, 3)), "raised RuntimeError"),
        (lambda x: None, normal(2), "returns no tensor"),
        (lambda x: x + 1, torch.arange(3), "no floating-point torch operation"),
        (torch.exp, torch.empty(2, device="meta"), "meta device"),
    ],
    ids=["name", "class", "raises", "nothing", "integers", "meta"],
)
def test_bad_input_names_its_cause(function, inputs, message):
    with pytest.raises(us.UlpscopeError, match=message):
        us.trace(function, inputs)


class TestTwoVersions:
    @pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
    def test_two_formats_differ_by_rounding(self, dtype):
        model, tokens = transformer.build(torch.float32)
        narrow = copy.deepcopy(model).to(dtype)
        found = us.trace(model, tokens, against=narrow)
        assert (found.culprit, found.cause, found.dtype) == (None, "rounding", str(dtype)[6:])
        a, b = model(tokens).double(), narrow(tokens).double()
        gap = ((a - b).norm() / b.norm()).item() / (torch.finfo(dtype).eps / 2)
        assert found.final_error == found.modules.carried_gap["head"] == pytest.approx(gap)

    def test_a_fault_of_the_second_version_is_its_own(self):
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
    def test_a_patch_is_found_in_its_module_alone(self, name, patch, detail):
        model, tokens = transformer.build(torch.float32)
        patched = copy.deepcopy(model)
        patch(patched.get_submodule(name))
        found = us.trace(patched, tokens, against=model)
        assert (found.culprit.module, found.cause, found.detail) == (name, "different_formula", detail)
        assert found.removed > 0.99
        assert list(found.modules.query("added_gap > 1").index) == [name]

    def test_a_model_does_not_differ_from_itself(self):
        model, tokens = transformer.build(torch.bfloat16)
        found = us.trace(model, tokens, against=model)
        assert (found.cause, found.final_error) == ("rounding", 0)
        assert not any("_call_impl" in vars(each) for each in model.modules())
