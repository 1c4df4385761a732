"""Ports to Paddle and JAX, against their torch model."""

import importlib

import pytest
import torch
from helpers import ports
from helpers.tensors import normal
from torch import nn

import ulpscope as us


@pytest.fixture
def paddle_port(paddle):
    return importlib.import_module("helpers.paddle_port")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Dropout(), nn.Linear(8, 4)).eval()


def in_paddle(paddle, model, *middle, first=()):
    ends = paddle.nn.Linear(8, 8), paddle.nn.Linear(8, 4)
    port = paddle.nn.Sequential(*first, ends[0], *middle, ends[1])
    for ours, theirs in zip(port.parameters(), model.parameters(), strict=True):
        ours.set_value(theirs.detach().numpy().T.copy())
    port.eval()
    return port


@pytest.mark.parametrize("model", ports.MODELS)
def test_a_sound_paddle_port_is_cleared(paddle_port, model):
    port, x, original = ports.sound(paddle_port, model)
    found = us.trace(original, x, against=port)
    assert (found.culprit, found.cause, found.top1_agreement) == (None, "rounding", 1)
    assert not any(layer._forward_pre_hooks or layer._forward_post_hooks for layer in port.sublayers())


@pytest.mark.parametrize(
    "title",
    [
        "another layer's weights",
        "eps of 1e-6",
        "tanh GELU in every layer",
        "softmax over the queries",
        "statistics not loaded",
        "kernel's axes swapped",
        "nearest upsampling",
        "flattened with channels last",
    ],
)
def test_a_paddle_fault_is_placed_and_named(paddle_port, title):
    port, x, model = ports.planted(paddle_port, fault := ports.FAULTS[title])
    found = us.trace(port, x, against=model)
    assert found.culprit.module == fault.module
    assert fault.named in found.reason
    assert found.removed > 0.5


def test_a_slight_difference_is_found_without_names(paddle, paddle_port):
    port, x, model = ports.planted(paddle_port, fault := ports.FAULTS["eps of 1e-6"])
    assert us.trace(paddle.nn.Sequential(port), x, against=model).culprit.module == fault.module


def test_numbers_in_another_list_are_no_names(paddle):
    model = perceptron()
    port = in_paddle(paddle, model, paddle.nn.GELU(True), first=[paddle.nn.Identity()])
    found = us.trace(model, paddle.to_tensor(normal(4, 8).numpy()), against=lambda x: port(x))
    assert (found.culprit.module, found.side) == ("1", "against")


@pytest.mark.filterwarnings("ignore:When training")
def test_a_paddle_model_left_in_training_mode(paddle):
    model = perceptron()
    port = in_paddle(paddle, model, paddle.nn.GELU(), paddle.nn.Dropout())
    port.train()
    found = us.trace(port, normal(4, 8), against=model)
    assert found.culprit.module == "2"
    assert "training mode" in found.reason
    port = paddle.nn.BatchNorm1D(8)
    assert "training" in us.trace(port, normal(4, 8), against=nn.BatchNorm1d(8).eval()).reason
    assert not port._mean.numpy().any()


@pytest.mark.parametrize(("padding", "module"), [([(1, 1)] * 2, None), ("SAME", "1")], ids=["sound", "same"])
def test_a_jax_port_with_channels_last(jax, padding, module):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Tanh(), nn.Conv2d(2, 4, 3, 2, 1, bias=False), nn.Tanh())
    kernel, layout = model[1].weight.detach().numpy().transpose(2, 3, 1, 0), ("NHWC", "HWIO", "NHWC")

    @jax.jit
    def port(x):
        y = jax.lax.conv_general_dilated(jax.numpy.tanh(x), kernel, (2, 2), padding, dimension_numbers=layout)
        return jax.numpy.tanh(y)

    x = normal(2, 8, 8, 2)  # the result is 4 long in its channels too
    found = us.trace(lambda x: model(x.movedim(3, 1)).movedim(1, 3), x, against=port)
    assert (found.culprit and found.culprit.module) == module
    if module:
        assert "is 'SAME'" in found.reason
        assert "y = jax.lax.conv" in found.culprit.source
    else:
        assert found.cause == "rounding"


def test_a_jax_loop_is_seen_turn_by_turn(jax):
    torch.manual_seed(0)
    model = nn.Sequential(*(each for _ in range(3) for each in (nn.Linear(8, 8, bias=False), nn.Tanh())))
    weights = torch.stack([model[0].weight.T, model[2].weight, model[4].weight.T]).detach().numpy()

    def port(x):
        return jax.lax.scan(lambda x, weight: (jax.numpy.tanh(x @ weight), None), x, weights)[0]

    found = us.trace(port, normal(4, 8), against=model)
    assert (found.culprit.module, found.detail) == ("2", "different weights")


def test_a_jax_function_that_cannot_be_observed_is_refused(jax):
    with pytest.raises(us.UlpscopeError, match="must not branch on values"):
        us.trace(lambda x: jax.nn.relu(x) if x.sum() > 0 else jax.nn.gelu(x), normal(4, 8), against=nn.GELU())
    with pytest.raises(us.UlpscopeError, match="the JAX function raised TypeError"):
        us.trace(lambda x: jax.numpy.dot(x, x), normal(4, 8), against=nn.GELU())


def test_a_difference_that_a_large_bias_dilutes_is_placed_where_it_arises(paddle):
    model = perceptron().append(nn.Identity())
    model[3].bias.data += 10
    port = paddle.nn.Sequential(in_paddle(paddle, model, paddle.nn.GELU(True)))
    found = us.trace(port, normal(4, 8), against=model)
    assert (found.culprit.module, found.notes[0].startswith("its steps have no names")) == ("1", True)


def test_a_torch_function_is_not_called_to_tell_it_from_jax(jax):
    calls = []

    def function(x):
        calls.append(x)
        return x + x if len(calls) == 1 else x * 2

    assert us.trace(function, normal(8)).steps[0].op == "aten.add"


def test_a_constant_among_a_ports_results_is_compared():
    jnp = pytest.importorskip("jax.numpy")
    found = us.trace(lambda x: (jnp.tanh(x), 4.0), torch.linspace(0, 1, 8), against=lambda x: (x.tanh(), 3.0))
    assert found.final_error == pytest.approx(2**24 / 3) and found.cause != "rounding"
