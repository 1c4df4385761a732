"""Functions run in float64, and what such a run shows about them."""

import numpy as np
import pytest
import torch

import ulpscope as us
from ulpscope._common.errors import NoReference
from ulpscope._interpreters.promotion import promote
from ulpscope._interpreters.traits import Trait
from ulpscope._interpreters.watch import Watch
from ulpscope._sides.side import Inputs, Local

X = np.random.default_rng(0).uniform(1, 2, (3, 3)).astype("float32")
ASKED = Trait.RANKS | Trait.UNORDERED | Trait.RANDOM | Trait.LONG_PRODUCT | Trait.DEFINED_IF_EMPTY
ASKED |= Trait.DECOMPOSES | Trait.NORMWISE | Trait.FOLLOWS_DTYPE


def promoted(function, framework):
    inputs = Inputs.of((torch.from_numpy(X) if framework == "torch" else X,))
    watch = Watch(framework, X.dtype)
    return promote(Local("function", function=function), inputs, [X.astype(float)], watch), watch


@pytest.mark.parametrize(
    ("framework", "function", "traits"),
    [
        ("torch", torch.exp, Trait.NONE),
        ("torch", lambda x: x.topk(2).values, Trait.RANKS | Trait.UNORDERED),
        ("torch", lambda x: x + torch.rand_like(x), Trait.RANDOM),
        ("torch", lambda x: x.prod(0), Trait.LONG_PRODUCT | Trait.DEFINED_IF_EMPTY),
        ("numpy", lambda x: np.linalg.svd(x)[0], Trait.DECOMPOSES | Trait.NORMWISE),
        ("numpy", np.linalg.pinv, Trait.FOLLOWS_DTYPE),
    ],
)
def test_a_run_has_the_traits_of_its_operations(framework, function, traits):
    assert promoted(function, framework)[1].traits & ASKED == traits


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, dy):
        return (context.saved_tensors[0].half() * torch.full((3,), 2.0) / 3).float() * dy


def test_a_custom_backward_is_promoted_against_its_own_casts():
    def gradient(x):
        return torch.autograd.grad(Square.apply(x.requires_grad_()).sum(), x)[0]

    result, watch = promoted(gradient, "torch")
    assert watch.thorough
    np.testing.assert_array_equal(result, X.astype(float) * 2 / 3)


class Outside(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x / 3

    @staticmethod
    def backward(context, dy):
        return torch.from_numpy(dy.numpy().astype("float32") / 3).to(dy.dtype)


def gradient_outside(x):
    return torch.autograd.grad(Outside.apply(x.requires_grad_()).sin().sum(), x)[0]


def test_values_that_leave_torch_in_a_custom_backward_are_noticed():
    with pytest.raises(NoReference, match="black box"):
        promoted(gradient_outside, "torch")
    assert "numpy" in us.trace(gradient_outside, torch.from_numpy(X)).reason
    verdict = us.diagnose(us.on("torch", gradient_outside), "exact", X.astype(float))
    assert verdict.culprit == "undecided"
    assert "out of torch with numpy" in str(verdict)


@pytest.mark.parametrize("use", ["read", "view", "write", "tied", "gradient"])
def test_large_weights_share_buffers_only_where_no_later_step_needs_them(use):
    torch.manual_seed(0)
    first, second = (torch.nn.Linear(300, 300, bias=False) for _ in range(2))

    def function(x, a=first.weight, b=second.weight):
        kept = a.T if use == "view" else None
        if use == "write":
            with torch.no_grad():
                a.neg_()
        y = torch.nn.functional.linear(torch.nn.functional.linear(x.requires_grad_(), a).tanh(), b)
        if use == "gradient":
            return torch.autograd.grad(y.sum(), x)[0]
        return y @ kept if use == "view" else y if use == "read" else torch.nn.functional.linear(y, a)

    x, weights = torch.randn(3, 300), [each.weight.detach().double() for each in (first, second)]
    wanted = function(x.double(), *weights).detach().float()
    verdict = us.diagnose(lambda x, _=(first, second): function(x), wanted, x)
    assert verdict.culprit == "neither" and verdict.expected.max_ulp <= 0.501, str(verdict)
