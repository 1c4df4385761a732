"""A function's gradients as a side, against derivatives worked out by hand."""

import copy
import dataclasses
import functools

import numpy as np
import pytest
import torch

import ulpscope as us
from ulpscope._interpreters.promotion import promote
from ulpscope._interpreters.watch import Watch
from ulpscope._sides.gradients import backward, cotangents, differentiable, wants_gradients
from ulpscope._sides.resolve import resolve
from ulpscope._sides.side import Inputs

X, W = np.random.default_rng(0).uniform(1, 2, (2, 4, 4)).astype("f4")
LAYER = torch.nn.Linear(4, 4, bias=False)
LAYER.weight.data = torch.tensor(W)


def prepared(function, given):
    """The backward side for everything that is differentiable, and its inputs."""
    side, inputs = resolve(function, None), Inputs.of(given)
    dys = cotangents(side, inputs, np.random.default_rng(1))
    return backward(side, inputs, differentiable(side, inputs), side), inputs.followed_by(dys)


def gradients(side, inputs):
    outcome = dataclasses.replace(side, pick=0).run(inputs)
    assert outcome.status == "ok", outcome.reason
    return {path[2:-2]: value for path, value in outcome.outputs.items()}


def promoted(side, inputs, pick):
    arrays = [x.astype("f8") if x.dtype.kind == "f" else x for x in inputs.arrays]
    return promote(dataclasses.replace(side, pick=pick), inputs, arrays, Watch(side.framework, X.dtype))


def product(a, index, b, unused, scale=1):
    return a * b * scale, index, a + a


@pytest.mark.parametrize("backend", ["torch", "paddle", "jax"])
def test_every_float_input_and_output(backend, request):
    request.getfixturevalue("paddle") if backend == "paddle" else pytest.importorskip(backend)
    given = {"b": W, "a": X, "index": np.arange(3, dtype="i4"), "unused": X, "scale": 2}
    side, inputs = prepared(us.on(backend, product), given)
    first, second = (dy.astype("f8") for dy in inputs.arrays[4:])
    found = gradients(side, inputs)
    assert found.keys() == {"a", "b", "unused"} and not found["unused"].any()
    np.testing.assert_allclose(found["b"], 2 * first * X, rtol=1e-6)
    np.testing.assert_allclose(promoted(side, inputs, 0), 2 * first * W + 2 * second, rtol=1e-14)


def through_a_global(x):
    return LAYER(x)


def closing_over(layer):
    return lambda x: layer(x)


@pytest.mark.parametrize(
    "function",
    [
        LAYER,
        LAYER.forward,
        through_a_global,
        lambda x: through_a_global(x),
        closing_over(LAYER),
        functools.partial(lambda x, layer: layer(x), layer=LAYER),
    ],
)
def test_parameters_are_found_and_left_alone(function):
    weight = LAYER.weight
    with torch.no_grad():
        side, inputs = prepared(function, torch.tensor(X))
        found = gradients(side, inputs)
    dy = inputs.arrays[1].astype("f8")
    assert len(found) == 2 and not side.notes
    np.testing.assert_allclose(found["weight"], dy.T @ X, atol=1e-5)
    np.testing.assert_allclose(promoted(side, inputs, list(found).index("weight")), dy.T @ X, atol=1e-14)
    assert LAYER.weight is weight and weight.grad is None


def test_a_paddle_layer(paddle):
    layer = paddle.nn.Linear(4, 4, bias_attr=False)
    side, inputs = prepared(layer, X)
    found, wanted = gradients(side, inputs), X.T @ inputs.arrays[1].astype("f8")
    np.testing.assert_allclose(found["weight"], wanted, atol=1e-5)
    np.testing.assert_allclose(promoted(side, inputs, list(found).index("weight")), wanted, atol=1e-14)
    assert layer.weight.grad is None and layer.weight.dtype == paddle.float32


def test_a_tied_parameter_is_one_gradient():
    side, inputs = prepared(torch.nn.Sequential(LAYER, LAYER), X)
    dy, found = inputs.arrays[1].astype("f8"), gradients(side, inputs)
    assert found.keys() == {"input", "0.weight"}
    np.testing.assert_allclose(found["0.weight"], dy.T @ (X @ W.T) + (dy @ W).T @ X, atol=1e-4)


def test_two_layer_norms_are_cleared():
    layer = torch.nn.LayerNorm(4)
    (first, inputs), (second, _) = (prepared(each, torch.tensor(X)) for each in (layer, copy.deepcopy(layer)))
    verdict = us.diagnose(first, second, inputs.given)
    assert verdict.culprit == "neither" and len(verdict.outputs) == 3


def test_a_trainable_tensor_outside_any_module_is_not_passed_over():
    alone, alias = torch.ones(4, requires_grad=True), LAYER.weight
    assert (
        "not judged for 1 other trainable tensor"
        in prepared(lambda x: x * alone, torch.tensor(X))[0].notes[0]
    )
    with pytest.raises(us.UlpscopeError, match="parameter weight apart from its module"):
        prepared(lambda x: LAYER(x) + alias, torch.tensor(X))


def test_a_detached_result_has_no_gradient():
    side, inputs = prepared(lambda x: x.detach() * 2, torch.tensor(X))
    assert "no grad_fn" in side.run(inputs).reason


@pytest.mark.parametrize(
    ("function", "given", "message"),
    [
        (np.sin, X, "it is a numpy function"),
        (lambda x: torch.tensor(x), X, "it is given NumPy arrays"),
        (lambda x: x.argmax(), torch.tensor(X), "returns no float tensor"),
        (lambda x: x.missing, torch.tensor(X), "forward pass fails with AttributeError"),
        (lambda x: x * 0.5, torch.arange(3), "has no float input"),
    ],
)
def test_what_cannot_be_differentiated(function, given, message):
    with pytest.raises(us.UlpscopeError, match=message):
        prepared(function, given)


def test_inputs_that_want_gradients():
    assert wants_gradients(Inputs.of({"x": X, "w": torch.tensor(W, requires_grad=True)}))
    assert not wants_gradients(Inputs.of((X, torch.tensor(W))))
