"""Tolerances for gradients, and their exports, against what autograd gives on new draws."""

import functools

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import ulpscope as us

QUICK = {"draws": 30, "fresh_draws": 20, "false_alarm": 0.01}


def draw(rng, rows=64):
    x, weight = (torch.from_numpy(rng.standard_normal(shape, "f4")) for shape in ((rows, 8), 8))
    return {"x": x, "weight": weight / 8, "eps": 1e-5}


def reference(x, weight, eps):
    return F.rms_norm(x, weight.shape, weight, eps)


def kernel(x, weight, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def wrong_backward(x, weight, eps):
    """Its forward pass has the bits of `kernel`."""
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt().detach() * weight


def gradients(function, seed):
    inputs = draw(rng := np.random.default_rng(seed))
    leaves = [inputs[name].requires_grad_() for name in ("x", "weight")]
    found = torch.autograd.grad(
        function(**inputs), leaves, torch.from_numpy(rng.standard_normal((64, 8), "f4"))
    )
    return dict(zip(("x", "weight"), found, strict=True))


@functools.cache
def tolerance(grad=True):
    return us.calibrate(kernel, reference, draw, grad=grad, **QUICK)


def test_one_tolerance_for_all_gradients_says_that_their_scales_differ():
    both, small = tolerance(), tolerance("x")
    assert (both.culprit, both.stopgap, small.culprit) == ("neither", False, "neither")
    assert "differ in scale" in str(both) and "differ in scale" not in str(small)
    assert small.rtol < both.rtol / 4


@pytest.mark.parametrize("grad", [True, "weight"])
@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_the_pasted_assertions_check_each_gradient(name, grad):
    def run(actual, expected):
        sides = {"actual": actual, "expected": expected}
        for role, found in sides.items():
            found = {key: x.numpy() if name == "numpy" else x for key, x in found.items()}
            sides[role] = found if grad is True else found[grad]
        exec(tolerance(grad).export(name), sides)

    for seed in range(5):
        run(good := gradients(kernel, seed), expected := gradients(reference, seed))
    for key in good if grad is True else [grad]:
        with pytest.raises(AssertionError):
            run(good | {key: good[key] * 1.001}, expected)


def test_exports_that_would_check_the_forward_pass_are_refused():
    for name in ("paddle", "pytest"):
        with pytest.raises(us.UlpscopeError, match=r"function.*numpy"):
            tolerance().export(name)
    for name in ("opinfo", "paddle-dicts", "json", "csv", "markdown"):
        assert "not for the forward pass" in tolerance().export(name)


def test_a_wrong_backward_pass_is_a_stop_gap():
    draw_few = functools.partial(draw, rows=2)
    assert not us.calibrate(wrong_backward, reference, draw_few, **QUICK).stopgap
    t = us.calibrate(wrong_backward, reference, draw_few, op=reference, grad=True, **QUICK)
    assert (t.culprit, t.stopgap) == ("actual", True)
    assert us.calibrate(wrong_backward, reference, draw_few, grad="x", **QUICK).stopgap


def test_a_modules_parameter_against_exact():
    torch.manual_seed(0)
    layer, rng = torch.nn.Linear(8, 4), np.random.default_rng(1)
    t = us.calibrate(layer, "exact", lambda rng: rng.standard_normal((32, 8), "f4"), grad="weight", **QUICK)
    x, dy = (torch.from_numpy(rng.standard_normal((32, n), "f4")) for n in (8, 4))
    (found,) = torch.autograd.grad(layer(x), layer.weight, dy)
    us.assert_close(found, (dy.double().T @ x.double()).float(), t)
    assert t.culprit == "neither" and "off by 0.1%" in t.caught and layer.weight.grad is None


def test_gradients_of_two_dtypes_leave_room_for_the_coarser():
    def scale(x, weight):
        return (x.float() * weight).to(x.dtype)

    def mixed(rng):
        return draw(rng)["x"].bfloat16(), draw(rng)["weight"]

    t = us.calibrate(scale, scale, mixed, grad=True, **QUICK)
    assert t.rtol >= 2**-8 or t.atol >= 2**-8
    assert ".double()" in t.export("torch")


def test_keywords_that_change_between_draws_are_refused():
    with pytest.raises(us.UlpscopeError, match="same in every draw"):
        us.calibrate(kernel, reference, lambda rng: draw(rng) | {"eps": rng.random()}, grad=True)


def test_an_operator_never_passes_one_gradient_off_as_all():
    def matrices(rng):
        return rng.random((2, 3)), rng.random((3, 2))

    with pytest.raises(us.UlpscopeError, match="grad='x' and then grad='y'"):
        us.calibrate("torch", "exact", matrices, "matmul", grad="all")
    first = us.calibrate("torch", "exact", matrices, "matmul", grad=True, **QUICK)
    assert "only for the gradient for x, not for y" in first.export("torch")


def test_outputs_in_a_dict_are_asserted_by_key():
    def moments(x):
        return {"mean": x.mean(0), "top": x.argmax(0), "spread": (x.std(0),)}

    t = us.calibrate(moments, moments, lambda rng: rng.random((9, 3)), **QUICK)
    good = moments(np.random.default_rng(0).random((9, 3)))
    exec(t.export("numpy"), {"actual": good, "expected": good})
    with pytest.raises(AssertionError):
        exec(t.export("numpy"), {"actual": good, "expected": good | {"spread": (good["spread"][0] * 1.01,)}})
