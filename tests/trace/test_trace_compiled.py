"""Versions under torch.compile. One test uses Inductor, and the rest quick backends of their own."""

import copy
import runpy

import pytest
import torch
import torch._inductor.config
from helpers import backends, convnet
from helpers.backends import editing
from helpers.tensors import normal
from torch import nn
from torch.nn import functional as F

import ulpscope as us
from ulpscope._common.result import figure

ROUNDING = 2.0**-24
TANH = editing(F.gelu, "", backends.tanh_gelu)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Layer(nn.Module):
    def __init__(self, act, breaks=False):
        super().__init__()
        self.linear, self.act, self.breaks = nn.Linear(16, 16), act, breaks

    def forward(self, x):
        y = self.linear(x)
        if self.breaks:
            torch._dynamo.graph_break()
        y += self.act(y * 2)
        return y


def layers(breaks=False):
    torch.manual_seed(0)
    return nn.Sequential(Layer(nn.Tanh()), Layer(nn.GELU(), breaks)), torch.randn(4, 16)


def gap(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item() / ROUNDING


def activation(x):
    return F.gelu(x * 2) + 1


def whole(model):
    return torch.compile(model, backend=TANH)


def in_place(model):
    model.compile(backend=TANH)
    return model


def one_layer(model):
    model[1] = torch.compile(model[1], backend=TANH)
    return model


def in_a_lambda(model):
    compiled = torch.compile(model, backend=TANH, dynamic=True)
    return lambda x: compiled(x)


@pytest.mark.parametrize(
    ("wrap", "breaks"),
    [(whole, False), (whole, True), (in_place, False), (one_layer, True), (in_a_lambda, False)],
)
def test_the_miscompiled_module_is_named(wrap, breaks):
    model, x = layers(breaks)
    compiled = wrap(copy.deepcopy(model))
    found = us.trace(compiled, x, against=model)
    assert (found.culprit.module, found.culprit.op, found.detail) == ("1.act", "gelu", "miscompiled")
    assert "y += self.act(y * 2)" in found.culprit.source and found.removed == 1
    assert found.final_error == pytest.approx(gap(compiled(x), model(x)))
    assert found.modules.added_gap["1.act"] > 100


def test_either_order_and_alone():
    compiled, x = torch.compile(activation, backend=TANH), normal(64)
    second, alone = us.trace(activation, x, against=compiled), us.trace(compiled, x)
    assert (second.side, second.culprit.op, alone.culprit.op) == ("against", "gelu", "gelu")
    assert second.against.culprit.op == "gelu"
    assert f"adds {figure(alone.culprit.added_at_scale)}" in us.explore(alone)._step.label
    assert (
        second.against.final_error
        == alone.final_error
        == pytest.approx(gap(compiled(x), activation(x.double())))
    )
    assert alone.culprit.compare().max_ulp > 100


def test_the_users_compiled_code_is_left_as_it_was():
    compiled, x = torch.compile(activation, backend=TANH), normal(64)
    before = compiled(x)
    with torch._dynamo.config.patch(recompile_limit=2):
        assert us.trace(compiled, x).culprit and us.trace(compiled, x).culprit
        with torch.compiler.set_stance("fail_on_recompile"):
            assert compiled(x).equal(before)
        assert not compiled(x.double()).equal(activation(x.double()))  # the limit has room for it


def test_a_fault_that_needs_two_nodes_fused():
    torch.manual_seed(0)
    model, x = convnet.Residual(2).eval(), torch.randn(1, 2, 4, 4)
    model.norm2.running_mean += 1
    backend = editing(F.batch_norm, "", backends.folding_without_mean)
    found = us.trace(torch.compile(model, backend=backend), x, against=model)
    assert (found.culprit.module, found.removed) == ("norm2", 1)
    assert "conv2d in conv2, batch_norm" in str(found) and "keeps the backend from fusing" in str(found)


def test_writes_to_inputs_are_followed_and_undone():
    def cached(x, cache):
        cache[:2] += x
        return F.gelu(cache[1:])

    inputs = normal(2, 16), torch.zeros(3, 16)
    found = us.trace(torch.compile(cached, backend=TANH), inputs, against=cached)
    assert (found.culprit.op, found.removed) == ("gelu", 1) and not inputs[1].any()


def test_a_change_of_the_graphs_results():
    found = us.trace(torch.compile(activation, backend=backends.scaling_results), normal(64))
    assert found.removed == 1 and "changes as the graph returns it" in str(found)


def test_the_reproducer_makes_the_fault_again(tmp_path, capsys, monkeypatch):
    from torch._inductor.decomposition import decompositions

    library = torch.library.custom_op(
        "library::same", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    monkeypatch.setitem(decompositions, library._opoverload, lambda x: x)
    graphs = []

    def logging(graph, inputs):
        graphs.append(graph)
        return TANH(graph, inputs)

    us.trace(torch.compile(activation, backend=logging), normal(64)).culprit.export(tmp_path / "fault.py")
    runpy.run_path(tmp_path / "fault.py")
    eager, here, traced = (float(line.split()[1]) for line in capsys.readouterr().out.splitlines())
    assert here == traced > 100 * eager


def test_a_sound_backend_is_cleared_and_another_formula_is_still_found():
    model, x = layers()
    other = copy.deepcopy(model)
    other[0].act = nn.Sigmoid()
    compiled = torch.compile(model, backend="eager")
    same, differing = us.trace(compiled, x, against=model), us.trace(compiled, x, against=other)
    assert (same.cause, same.final_error) == ("rounding", 0)
    assert (differing.culprit.module, differing.detail) == ("0.act", "different code")


def other_when_compiled(x):
    return x.sin() if torch.compiler.is_compiling() else x.cos()


def reseeding(graph, inputs):
    return lambda *args: (torch.rand(1), graph(*args))[1]


def closed(graph, inputs):
    if any("ulpscope" in str(node.target) for node in graph.graph.nodes):
        raise NotImplementedError("no custom operators")
    return TANH(graph, inputs)


@pytest.mark.parametrize(
    ("function", "backend", "why"),
    [
        (other_when_compiled, "eager", "no backend is to blame"),
        (lambda x: F.dropout(x), reseeding, "random numbers"),
        (activation, closed, "cannot be observed"),
    ],
)
def test_what_cannot_be_narrowed_is_undecided(function, backend, why):
    found = us.trace(torch.compile(function, backend=backend), normal(64), against=function)
    assert found.cause == "undecided" and why in found.reason and found.final_error > 100


def test_a_backend_that_fails_is_an_error():
    with pytest.raises(us.UlpscopeError, match="runs only uncompiled"):
        us.trace(torch.compile(activation, backend=lambda graph, inputs: 1 / 0), normal(64))


@pytest.mark.filterwarnings("ignore:Error detected in")
def test_the_callers_grad_mode_is_used_if_it_compiles():
    def only_in_training(graph, inputs):
        return TANH(graph, inputs) if torch.is_grad_enabled() else graph

    model, x = layers()
    assert us.trace(torch.compile(model, backend=only_in_training), x).culprit
    with torch.no_grad():
        assert us.trace(torch.compile(model, backend=only_in_training), x).cause == "rounding"
    no_backward = torch.compile(lambda x: model(x).exp().add_(1), backend="aot_eager")
    assert "under no_grad" in str(us.trace(no_backward, x))


# Probing for vector instructions and precompiling their headers would take most of the time.
@torch._inductor.config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False})
def test_inductor_is_only_more_accurate_until_a_pass_breaks_it():
    def absorbed(x):
        return (x.erf() + 100) - 100

    x = normal(64).bfloat16()
    found = us.trace(torch.compile(absorbed), x, against=absorbed)
    assert (found.culprit, found.detail) == (None, "more accurate") and found.final_error > 10
    broken = torch.compile(absorbed, options={"post_grad_custom_post_pass": backends.tanh_for_erf})
    assert us.trace(broken, x.float(), against=absorbed).culprit.op == "erf"


def test_other_weights_that_make_most_of_the_gap_come_before_a_miscompiled_node():
    model, x = layers()
    other = copy.deepcopy(model)
    other[1].linear.bias.data.zero_()
    other[1].compile(backend=TANH)
    found = us.trace(other, x, against=model)
    assert (found.culprit.module, found.detail) == ("1.linear", "different weights")
    assert found.notes[-1].endswith("1.act is miscompiled too") and "version only" not in str(found)


def test_a_model_that_was_built_in_inference_mode():
    with torch.inference_mode():
        model, x = layers()
        assert us.trace(whole(model), x, against=model).culprit.module == "1.act"


def test_a_fault_that_shows_only_in_a_few_integers_is_the_backends():
    def backend(graph, inputs):
        for node in graph.graph.find_nodes(op="call_function", target=torch.sin):
            node.target = torch.tanh
        graph.recompile()
        return graph.forward

    def function(x):
        return x * 2, torch.sin(x) > 0.5

    found = us.trace(torch.compile(function, backend=backend), torch.linspace(0, 1, 200), against=function)
    assert (found.detail, found.culprit.op, found.removed) == ("miscompiled", "sin", 1)
