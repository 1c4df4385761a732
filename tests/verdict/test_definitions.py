"""Functions and modules as definitions: their gradients, samples and outputs."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ulpscope as us


class RmsNorm(torch.autograd.Function):
    """`bug` names the input whose gradient is wrong."""

    @staticmethod
    def forward(ctx, x, w, bug):
        scale = torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)
        ctx.save_for_backward(x, w, scale)
        ctx.bug = bug
        return (x.float() * scale * w.float()).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, w, scale = ctx.saved_tensors
        normed, g = x.float() * scale, dy.float() * w.float()
        dx = scale * (g if ctx.bug == "x" else g - normed * (g * normed).mean(-1, keepdim=True))
        terms = dy.float() * normed
        return dx.to(x.dtype), (terms[:-1] if ctx.bug == "w" else terms).sum(0).to(w.dtype), None


def fused(bug=""):
    return lambda x, w: RmsNorm.apply(x, w, bug)


def rms_norm(x, w):
    return (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6) * w.float()).to(x.dtype)


class Norm(torch.nn.Module):
    def __init__(self, function, name, weight):
        super().__init__()
        self.function = function
        self.register_parameter(name, torch.nn.Parameter(weight.clone()))

    def forward(self, x):
        return self.function(x, *self.parameters())


def draw(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(shape, generator=generator).to(dtype) for shape in shapes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bug", ["", "x", "w"])
@pytest.mark.parametrize(("expected", "op"), [(rms_norm, None), ("exact", rms_norm), ("exact", None)])
def test_the_faulty_gradient_is_named(dtype, bug, expected, op):
    verdict = us.diagnose(fused(bug), expected, draw((8, 32), (32,), dtype=dtype), op, grad=True)
    culprits = {name: each.culprit for name, each in verdict.outputs.items()}
    assert culprits == {name: "actual" if name == bug else "neither" for name in "xw"}, str(verdict)
    headline = str(verdict).splitlines()[0]
    assert headline.count(f"in the gradient for {bug}" if bug else "rounding") == 1


@pytest.mark.parametrize("expected", ["exact", "module"])
def test_a_parameter_is_paired_by_its_values_and_left_untouched(expected):
    x, w = draw((8, 32), (32,))
    kernel, reference = Norm(fused("w"), "gamma", w), Norm(rms_norm, "weight", w)
    verdict = us.diagnose(kernel, reference if expected == "module" else expected, x, grad=True)
    name = "weight" if expected == "module" else "gamma"
    assert {key: each.culprit for key, each in verdict.outputs.items()} == {"x": "neither", name: "actual"}
    assert kernel.gamma.grad is None and torch.equal(kernel.gamma, w)


def test_a_gradient_that_expected_stops_on_purpose_blames_no_one():
    verdict = us.diagnose(lambda x: x * x.sin(), lambda x: x * x.sin().detach(), draw((64,)), grad=True)
    assert (verdict.culprit, verdict.cause) == ("undecided", "different_formula")
    assert "expected: it is" in str(verdict)


def test_a_kink_is_undecided_and_no_fault():
    x = torch.tensor([0.0, 1.0, -2.0, 0.0, 0.5])
    assert us.diagnose(F.relu, "exact", x, grad=True).culprit == "undecided"
    us.assert_accurate(F.relu, x + 0.25, grad=True)


def test_sound_modules_pass():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 8), torch.nn.GELU(), torch.nn.LayerNorm(8))
    us.assert_accurate(model, draw((4, 16)), grad=True)
    verdict = us.diagnose(model, copy.deepcopy(model), draw((4, 16)), grad="2.bias")
    assert verdict.culprit == "neither" and not verdict.outputs


def test_paddle_and_jax():
    paddle, jax = pytest.importorskip("paddle"), pytest.importorskip("jax")
    (x,) = (each.numpy() for each in draw((4, 8)))
    us.assert_accurate(paddle.nn.Linear(8, 3), x, grad=True)
    square = jax.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, dy: (x * dy,))
    assert (
        us.diagnose(us.on("jax", square), "exact", x, us.on("jax", lambda x: x * x), grad=True).culprit
        == "actual"
    )
    assert us.diagnose(us.on("jax", square), "exact", x, grad=True).culprit != "neither"


def test_all_gradients_of_an_operator_are_judged():
    def product(x, y):
        return x @ (y / 2 + y.detach() / 2)

    inputs = draw((4, 8), (8, 3))
    us.assert_accurate(product, inputs, "matmul", grad=True)
    verdict = us.diagnose(product, "torch", inputs, "matmul", grad="all")
    assert {name: each.culprit for name, each in verdict.outputs.items()} == {"x": "neither", "y": "actual"}


@pytest.mark.parametrize("op", [None, "tanh"])
def test_a_forward_verdict_says_that_gradients_were_not_judged(op):
    (x,) = draw((8,))
    assert "forward pass" not in str(us.diagnose(torch.tanh, "exact", x, op))
    assert "only the forward pass" in str(us.diagnose(torch.tanh, "exact", x.requires_grad_(), op))
    assert "only the forward pass" not in str(us.diagnose(torch.tanh, "exact", x, op, grad=True))


def test_a_sample_of_a_function():
    inputs = draw((96, 96), (96, 96), dtype=torch.float16)
    for kernel, culprit in ((torch.matmul, "neither"), (lambda x, y: x[:, :-1] @ y[:-1], "actual")):
        verdict = us.diagnose(kernel, "exact", inputs, lambda x, y: x @ y, sample=400)
        assert (verdict.culprit, verdict.sampled) == (culprit, 400)
    with pytest.raises(us.UlpscopeError, match="no sample to judge"):
        us.diagnose(lambda x: x - x.mean(), "exact", inputs[0], lambda x: x - x.mean(), sample=400)


def test_valid_indices_of_another_selection_are_at_fault():
    (x,) = draw((16, 8))
    verdict = us.diagnose(lambda x: x.argmin(1), "exact", x, lambda x: x.argmax(1))
    assert verdict.culprit == "actual"
    assert (
        us.diagnose(lambda x: x.argmin(1), lambda x: x.argmin(1), x, lambda x: x.argmax(1)).culprit == "both"
    )


def test_outputs_share_their_promoted_runs():
    def calls_for(outputs):
        calls = []

        def function(x):
            calls.append(x.dtype)
            return tuple(x.exp() * 2**n for n in range(outputs))

        us.assert_accurate(function, draw((8,)))
        return len(calls)

    assert calls_for(12) == calls_for(2)


def test_all_gradients_cover_a_variant_and_leave_out_labels():
    x, weight, bias = draw((4, 8), (8,), (8,))
    verdict = us.diagnose("torch", "exact", (x, weight, bias), "layer_norm", grad="all")
    assert verdict.culprit == "neither" and len(verdict.outputs) == 3
    us.assert_accurate("torch", (x, torch.tensor([0, 3, 7, 1])), "cross_entropy", grad="all")


def test_a_dict_and_a_tuple_are_not_paired_by_the_alphabet():
    def named(x):
        return {"sine": x.sin(), "cosine": x.cos()}

    for kernel in (lambda x: (x.sin(), x.cos()), lambda x: (x.cos(), x.sin())):
        assert us.diagnose(kernel, "exact", draw((8,)), named).culprit == "undecided"
        with pytest.raises(us.UlpscopeError, match="same kind of container"):
            us.diagnose(kernel, "exact", draw((8,)), named, grad=True)


def test_a_hook_on_a_parameter_is_not_passed_over():
    layer = torch.nn.Linear(4, 4)
    layer.weight.register_hook(lambda gradient: 2 * gradient)
    with pytest.raises(us.UlpscopeError, match=r"weight .* has a gradient hook"):
        us.diagnose(layer, "exact", draw((2, 4)), grad=True)


def test_the_usual_backward_of_a_confident_loss_is_not_blamed():
    def loss(x, labels):
        return F.cross_entropy(x, labels)

    labels = torch.arange(8) % 4
    inputs = draw((8, 4))[0] + 10 * F.one_hot(labels), labels
    assert us.diagnose(loss, "exact", inputs, loss, grad=True).culprit == "undecided"
    assert us.diagnose(loss, F.cross_entropy, inputs, grad=True).culprit == "undecided"
    rough = us.diagnose(
        lambda x, labels: loss(x.bfloat16(), labels).float(), "exact", inputs, loss, grad=True
    )
    assert rough.culprit == "actual"


def test_gradients_under_autocast_are_not_blamed():
    def mixed(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ w

    verdict = us.diagnose(mixed, "exact", draw((8, 16), (16, 4)), lambda x, w: x @ w, grad=True)
    assert verdict.culprit == "neither" and "autocast" in str(verdict)


def test_a_result_narrower_than_the_definition_gives_is_about_types():
    verdict = us.diagnose(lambda x: x.exp().bfloat16(), "exact", draw((64,)), torch.exp)
    assert verdict.cause == "type_semantics"


def test_what_the_definition_loses_too_is_no_fault_against_exact():
    def reference(x):
        return torch.log_softmax(x, -1)

    x = torch.tensor([[-1.9277415, 4.1047158], [-1.8839892, 2.610941], [-1.869728, 3.0772340]])
    us.assert_accurate(reference, x, reference)


def test_a_dict_names_the_inputs_of_a_variant():
    x, weight, dy = draw((8,), (8,), (8,))
    with_weight = us.diagnose("torch", "exact", {"weight": weight, "x": x}, "layer_norm", grad="all")
    assert (with_weight.culprit, list(with_weight.outputs)) == ("neither", ["x", "weight"])
    assert not us.diagnose("torch", "exact", {"x": x, "dy": dy}, "layer_norm", grad="all").outputs


def test_modules_with_other_weights_or_another_dtype_are_told_apart():
    torch.manual_seed(0)
    first, second, ids = torch.nn.Embedding(8, 4), torch.nn.Embedding(8, 4), torch.arange(8)
    assert "different weights" in str(us.diagnose(first, second, ids))
    assert us.diagnose(copy.deepcopy(first).bfloat16(), first, ids).cause == "rounding"


def test_an_operators_gradient_loses_digits_against_exact():
    verdict = us.diagnose(lambda x: x.half().exp().float(), "exact", draw((64,)), "exp", grad=True)
    assert (verdict.culprit, verdict.cause) == ("actual", "precision_loss")


def test_probes_that_run_out_of_memory_blame_nobody():
    x, runs = np.random.default_rng(0).standard_normal((8, 64), np.float32), []

    def reference(x):
        if x.dtype == np.float64 and (runs.append(x) or len(runs) > 1):
            np.empty(2**60, np.uint8)
        return x.sum(-1)

    with pytest.raises(us.UlpscopeError, match="Memory ran out while probing reference"):
        us.diagnose(lambda x: x[:, ::-1].cumsum(-1)[:, -1], "exact", x, op=reference)


def test_an_autograd_function_gets_tensors_though_its_forward_takes_arrays():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x
            return x * x

        @staticmethod
        def backward(ctx, dy):
            return ctx.x * dy

    verdict = us.diagnose(
        Square.apply, "exact", np.linspace(1, 2, 20, dtype="f4"), op=torch.square, grad=True
    )
    assert verdict.culprit == "actual"
