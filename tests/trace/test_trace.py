"""Whom a trace blames, and when it blames no one."""

import copy
import functools
import json
import math

import numpy as np
import pytest
import torch
from helpers import transformer
from helpers.tensors import DTYPES, normal, variance
from torch import nn
from torch.nn import functional as F

import ulpscope as us


@pytest.mark.parametrize("fault", transformer.FAULTS, ids=lambda fault: fault.__name__)
def test_a_planted_fault_is_found_in_its_module(fault):
    found = us.trace(*transformer.planted(fault))
    assert (found.culprit.module, found.culprit.op, found.detail) == transformer.FAULTS[fault][1:]
    assert found.culprit.source.startswith("transformer.py:")
    assert found.culprit.index in found.widened
    assert ("barely shows" in str(found)) == (found.removed < 0.1 and found.cause != "range")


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


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this torch is too old for it")
def test_a_grouped_product_is_held_to_each_experts_matrix():
    x, experts = normal(16, 16, dtype=torch.bfloat16), normal(2, 16, 16, dtype=torch.bfloat16, seed=1)
    found = us.trace(F.grouped_mm, {"mat_a": x, "mat_b": experts, "offs": torch.tensor([6, 16]).int()})
    assert found.cause == "rounding"
    assert 0 < found.final_error < 1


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


def test_a_shape_that_differs_in_the_promoted_run_is_reported():
    found = us.trace(lambda x: x[(x + 1e-9) - x > 0].sum(), torch.ones(4))
    assert found.diverges.startswith("aten.index gives another shape in the promoted run, at test_trace.py:")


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


def filled(x):
    return variance(x).masked_fill(torch.arange(len(x)) > 1, -1e9)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.tensor([variance(row) for row in x]),
        lambda x: copy.deepcopy(variance(x)),
        lambda x: torch.normal(variance(x), 1e-9),
        lambda x: (x * 2, variance(x[0]).item()),
        filled,
    ],
    ids=["list", "deepcopy", "random", "number", "mask"],
)
def test_a_loss_is_followed_to_the_result(function):
    found = us.trace(function, 300 + normal(8, 64))
    assert found.detail == "cancellation"
    assert found.final_error > 1e4


def test_a_cast_that_changes_only_indices_is_found():
    assert us.trace(lambda x: (x * 2, (x + 300).bfloat16().argmax(-1)), normal(32, 64)).detail == "stray cast"


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_angles_that_are_cast_too_early(dtype):
    frequencies, x = 1e4 ** -torch.linspace(0, 1, 64), normal(32, 64, dtype=dtype)

    def early(x):
        angles = torch.outer(torch.arange(1000, 1032).float(), frequencies).to(dtype)
        return x * angles.cos() + x.flip(-1) * angles.sin()

    def late(x):
        return x * torch.outer(torch.arange(1000, 1032).float(), frequencies).cos().to(dtype)

    found = us.trace(early, x)
    assert (found.culprit.op, found.detail, found.removed > 0.95) == ("aten._to_copy", "stray cast", True)
    assert us.trace(late, x).cause == "rounding"


def test_a_table_that_is_cached_on_the_first_call_cannot_be_tried():
    table = functools.cache(lambda: torch.arange(600).bfloat16().cos())
    found = us.trace(lambda x: x * table(), normal(600, dtype=torch.bfloat16))
    assert found.cause == "undecided"
    assert "cache" in found.reason


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x + (x > 0).float().log()).log_softmax(-1),
        lambda x: torch.cat([x.abs(), x], 1).log()[:, :3],
        lambda x: F.interpolate(x.view(1, 1, 8, -1), size=(9, 333), mode="bilinear"),
        lambda x: torch._foreach_mul_([y := x / 3, y], 1.1) and y,
        lambda x: torch.linalg.eigh(x[:, :16].T @ x[:, :16])[1],
    ],
    ids=["log of a mask", "NaN cut away", "resize", "overlap", "eigenvectors"],
)
def test_sound_code_is_not_blamed(function):
    assert us.trace(function, normal(32, 64)).culprit is None


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_result_that_should_be_zero_has_no_culprit(dtype):
    assert us.trace(lambda x: (x - x.mean()).mean(), normal(32, 64, dtype=dtype)).culprit is None


def test_the_step_that_loses_small_results_is_named_and_not_the_one_that_picks_them():
    labels = torch.arange(32)
    found = us.trace(F.cross_entropy, (normal(32, 64) + 16 * F.one_hot(labels, 64), labels))
    assert found.culprit.op == "aten._log_softmax"


def test_adam_in_float16_loses_its_second_moment():
    def step(gradient):
        weight = torch.zeros_like(gradient).requires_grad_()
        weight.grad = gradient
        torch.optim.Adam([weight], lr=0.1, eps=1e-4).step()
        return weight.detach()

    found = us.trace(step, normal(32, 64, dtype=torch.float16))
    assert (found.culprit.op, found.detail) == ("aten.addcmul_", "underflow")


def test_widening_gets_no_credit_while_nan_stays():
    found = us.trace(
        lambda x: x.masked_fill(torch.arange(8)[:, None] < 1, -math.inf).softmax(-1), normal(8, 64)
    )
    assert (found.detail, found.removed) == ("NaN", 0)


def test_weights_get_gradients_on_demand_and_do_not_keep_them():
    layer = nn.Linear(8, 8)

    def gradient(x):
        layer(x).tanh().sum().backward()
        return layer.weight.grad

    assert "aten.tanh_backward" in set(us.trace(gradient, normal(4, 8)).frame.op)
    assert layer.weight.grad is None


def test_a_trace_is_strict_json():
    data = json.loads(json.dumps(us.trace(torch.sqrt, normal(8)).to_dict(), allow_nan=False))
    assert (data["culprit"]["op"], data["final_error"]) == ("aten.sqrt", "inf")


@pytest.mark.parametrize(
    ("function", "inputs", "message"),
    [
        ("matmul", normal(2), "takes a torch function or module"),
        (nn.Linear, normal(2), "takes a torch function or module"),
        (torch.mm, (normal(2, 3), normal(2, 3)), "raised RuntimeError"),
        (lambda batch: batch, [normal(2), normal(2)], "passes it whole"),
        (lambda x: None, normal(2), "returns no tensor"),
        (lambda x: x + 1, torch.arange(3), "no floating-point torch operation"),
        (torch.exp, torch.empty(2, device="meta"), "meta device"),
    ],
    ids=["name", "class", "raises", "list", "nothing", "integers", "meta"],
)
def test_bad_input_names_its_cause(function, inputs, message):
    with pytest.raises(us.UlpscopeError, match=message):
        us.trace(function, inputs)


def test_the_tail_of_torchs_gelu_is_blamed_only_where_it_spoils_the_result():
    x = torch.linspace(-5, -4, 256)
    assert us.trace(lambda x: F.gelu(x) + x / 4, x).cause == "rounding"
    alone, exact = us.trace(F.gelu, x), x.double() * torch.special.erfc(-x.double() / 2**0.5) / 2
    error = float((F.gelu(x) - exact).norm() / exact.norm()) * 2**24
    assert (alone.detail == "faulty operation") == (error > 40)
