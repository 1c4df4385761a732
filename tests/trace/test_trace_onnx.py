"""A saved ONNX model, traced against its torch model."""

import copy
import weakref

import numpy as np
import pytest

import ulpscope as us

torch = pytest.importorskip("torch")
pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from helpers import convnet, exports, transformer  # noqa: E402
from torch import nn  # noqa: E402


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "model.onnx")


def perceptron(layers=1):
    torch.manual_seed(0)
    pairs = [each for _ in range(layers) for each in (nn.Linear(8, 8), nn.GELU())]
    return nn.Sequential(*pairs, nn.Linear(8, 4)).eval(), torch.randn(2, 5, 8)


def edited(model, fault, *names):
    model = copy.deepcopy(model)
    for name in names:
        fault(model.get_submodule(name))
    return model


@pytest.mark.parametrize(
    ("fault", "exporter", "phrase"),
    [
        (exports.slightly_other_eps, "torchscript", "1e-12"),
        (exports.transposed_weight, "nameless", "its weight is transposed"),
        (exports.shifted_mask, "torchscript", "the mask's diagonal moves by 1"),
        (exports.missing_activation, "nameless", "gelu is left out"),
        (exports.clipped_output, "torchscript", "clamped to [-1, 1]"),
        (exports.uncounted_padding, "torchscript", "count_include_pad"),
        (exports.folded_eps, "torchscript", "is 0.001"),
        (exports.folded_eps, "nameless", "is 0.001"),
        (exports.flipped_kernel, "dynamo", "its weight is flipped"),
    ],
    ids=lambda each: getattr(each, "__name__", each)[:20],
)
def test_a_wrong_export_is_placed_and_named(fault, exporter, phrase, path):
    version, inputs, model = exports.planted(fault, path, exporter)
    found = us.trace(version, inputs, against=model)
    assert (found.culprit.module, found.cause) == (exports.FAULTS[fault][1], "different_formula")
    assert phrase in found.reason and found.removed > 0.9
    assert ("convnet.py:" in found.culprit.source) == (exporter == "dynamo")


@pytest.mark.parametrize("exporter", ["torchscript", "nameless"])
def test_a_sound_export_is_cleared_though_its_batch_norms_are_folded(exporter, path):
    model, x = convnet.build()
    model.blocks[0].norm1.reset_parameters()  # then it changes its input by only 80 roundings
    found = us.trace(exports.exported(model, x, path, exporter), x, against=model)
    assert (found.culprit, found.cause, found.notes) == (None, "rounding", ())
    assert found.modules.added_gap.max() < 16 and found.frame.added_at_scale.max() < 16
    assert found.frame.module[found.frame.op == "AveragePool"].tolist() == ["pool"]


def test_a_fault_in_every_layer_is_found_without_names(path):
    model, tokens = transformer.build(torch.float32)
    faulty = edited(model, exports.tanh_gelu, "blocks.0.mlp.act", "blocks.1.mlp.act")
    found = us.trace(exports.exported(faulty, tokens, path, "nameless"), tokens, against=model)
    assert (found.culprit.module, found.culprit.op) == ("blocks.0.mlp.act", "Gelu") and found.removed > 0.9
    assert "they also part in blocks.1.mlp.act" in found.notes


def test_either_order_gives_the_real_gap_and_the_same_culprit(path, tmp_path):
    model, x = perceptron()
    version = exports.exported(edited(model, exports.tanh_gelu, "1"), x, path)
    want = model(x).detach().double().numpy()
    real = np.linalg.norm(version(x.numpy()) - want) / np.linalg.norm(want) * 2**24
    for side, found in (
        ("traced", us.trace(version, x, against=model)),
        ("against", us.trace(model, {"input": x}, against=version)),
    ):
        assert (found.side, found.culprit.module, found.culprit.op) == (side, "1", "Gelu")
        assert found.final_error == pytest.approx(real) and found.modules.added_gap.idxmax() == "1"
    hidden = model[0](x).detach()
    apart = (nn.GELU("tanh")(hidden) - model[1](hidden)).abs().max()
    assert found.culprit.compare().max_abs == pytest.approx(float(apart), rel=0.01)
    assert "Gelu" in us.report(found)
    panel = us.explore(found)
    panel.wait()
    assert "differ from" in panel._comparison.value
    with pytest.raises(us.UlpscopeError, match="one of another runtime"):
        found.culprit.export(tmp_path / "reproducer.py")


@pytest.mark.parametrize(
    ("function", "detail", "op"),
    [
        (exports.small_elu, "faulty kernel", "Elu"),
        (exports.fourth_power_norm, "graph optimisation", "LayerNormalization"),
    ],
)
def test_the_runtimes_own_faults_are_told_from_the_exports(function, detail, op, path):
    version, x, model = exports.runtime_fault(function, path, "nameless")
    if np.allclose(version(x.numpy()), model(x).detach(), rtol=0, atol=1e-5):
        pytest.skip("this release of ONNX Runtime gets it right")
    found = us.trace(version, x, against=model)
    assert (found.culprit.module, found.culprit.op, found.detail) == ("middle", op, detail)
    assert found.removed > 0.9 and not found.culprit.compare().ok
    assert any("observing" in note for note in found.notes) == (detail == "graph optimisation")


def test_a_fault_of_the_torch_model_is_its_own(path):
    model, x = perceptron()
    faulty = copy.deepcopy(model)
    exports.runs(faulty[1], lambda self, x: nn.functional.gelu(x).half().float())
    found = us.trace(exports.exported(model, x, path), x, against=faulty)
    assert (found.side, found.culprit.module, found.detail) == ("against", "1", "stray cast")


def test_a_float16_export_is_held_to_its_own_rounding(path):
    model, x = perceptron()
    found = us.trace(exports.exported(copy.deepcopy(model).half(), x.half(), path), x, against=model)
    assert (found.cause, found.dtype) == ("rounding", "float16")


def test_a_result_that_the_export_drops_is_no_difference(path):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 6)

        def forward(self, x):
            return self.lstm(x)[1][0]

    model, x = Recurrent().eval(), torch.randn(3, 1, 4)
    found = us.trace(exports.exported(model, x, path), x, against=model)
    assert (found.cause, found.notes) == ("rounding", ())


def test_a_quantised_graph_is_traced(path, tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    model, x = perceptron()
    exports.exported(model, x, path)
    quantize_dynamic(path, small := tmp_path / "small.onnx", nodes_to_exclude=["/0/MatMul"])
    found = us.trace(us.on("onnxruntime", small), x, against=model)
    assert found.culprit.module == "2" and found.removed > 0.9


def test_a_node_keeps_no_value_past_its_last_reader(path):
    from ulpscope._interpreters.onnxruntime.graph import Graph
    from ulpscope._trace.runtimes.observation import Observation

    x, alive, most = torch.randn(8, 8), [], 0
    exports.exported(nn.Sequential(*[nn.Tanh()] * 20), x, path)

    def count(seen, index, part):
        nonlocal most
        alive.append(weakref.ref(part.value))
        most = max(most, sum(each() is not None for each in alive))

    assert len(Observation(Graph(path, [x.numpy()], {}, []), count).parts) == 21 and most <= 3


def test_what_cannot_be_observed_is_refused(path, tmp_path):
    model, x = perceptron()
    version = exports.exported(model, x, path)
    (damaged := tmp_path / "damaged.onnx").write_text("no model")
    (empty := tmp_path / "empty.onnx").write_text("")
    for message, given, inputs, against in (
        ("beside its torch model", version, x, None),
        ("beside its torch model", version, x, version),
        (r"on\('onnxruntime', path\)", path, x, model),
        (r"on\('onnxruntime', path\)", onnxruntime.InferenceSession(path), x, model),
        (r"on\('onnxruntime', path\)", us.on("onnxruntime", lambda x: x), x, model),
        ("cannot be read as an ONNX model", us.on("onnxruntime", damaged), x, model),
        ("holds no graph", us.on("onnxruntime", empty), x, model),
        ("cannot run the model on these inputs", version, x[:1], model),
        ("the tensors given are 2 in order", version, (x, x), lambda x, y: model(x + y)),
    ):
        with pytest.raises(us.UlpscopeError, match=message):
            us.trace(given, inputs, against=against)


def test_a_module_that_the_export_lacks_is_named(path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)).eval(), torch.randn(4, 8)
    version = exports.exported(nn.Sequential(nn.Identity(), model[1]), x, path)
    found = us.trace(version, x, against=model)
    assert found.culprit.module == "0" and found.reason.endswith("layernorm is left out")


def test_of_folded_modules_that_no_edit_tells_apart_the_parent_is_named(path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Sequential(nn.Conv1d(2, 2, 3), nn.BatchNorm1d(2)), nn.Tanh()).eval()
    faulty, x = edited(model, lambda norm: norm.running_mean.add_(0.3), "0.1"), torch.randn(2, 2, 8)
    found = us.trace(exports.exported(faulty, x, path), x, against=model)
    assert found.culprit.module == "0" and "between 0.0, 0.1" in found.notes[0]


class Branching(nn.ModuleList):
    def forward(self, x):
        return self[0](x) if x.sum() > 0 else self[1](x)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_branch_that_the_export_fixed_is_the_callers_fault(path):
    model, x = Branching([perceptron()[0][0], nn.Linear(8, 8)]), torch.rand(4, 8)
    assert us.trace(exports.exported(model, -x, path), x, against=model).culprit.module == ""


class Joined(nn.ModuleList):
    def forward(self, x):
        return torch.cat([1e3 * self[0](x), self[1](x).sigmoid()], -1)


def test_small_results_beside_large_ones_are_not_cleared(path):
    model, x = Joined([perceptron()[0][0], nn.Linear(8, 8)]), torch.randn(4, 8)
    faulty = edited(model, lambda linear: linear.bias.data.add_(1e-3), "1")
    assert us.trace(exports.exported(faulty, x, path, "nameless"), x, against=model).cause != "rounding"


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.randn_like(x)


class Ranked(nn.Linear):
    def forward(self, x):
        return x.gather(1, super().forward(x).relu().topk(32).indices)


@pytest.mark.parametrize(("kind", "why"), [(Noisy, "draws random numbers"), (Ranked, "orders equal values")])
def test_a_step_that_each_runtime_may_do_in_its_own_way_is_not_blamed(kind, why, path):
    torch.manual_seed(0)
    model, x = nn.Sequential(kind(32, 32), nn.Linear(32, 4)), torch.randn(4, 32)
    found = us.trace(exports.exported(model, x, path), x, against=model)
    assert found.cause == "undecided" and why in found.reason and found.notes[-1] == "they part in 0"


class Gate(nn.Linear):
    def forward(self, x, y):
        return super().forward(x) * y


class Gated(nn.ModuleList):
    def forward(self, x):
        return self[1](x, self[0](x))


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: Gated([nn.Linear(8, 8), Gate(8, 8)]), "1"),
        (lambda: nn.Sequential(*[nn.Sequential(nn.Linear(8, 8), nn.Tanh())] * 3), "0.0"),
    ],
    ids=["an input beside a node", "one module again and again"],
)
def test_a_value_without_a_name_does_not_take_anothers(build, name, path):
    torch.manual_seed(0)
    model, x = build(), torch.randn(4, 8)
    assert us.trace(exports.exported(model, x, path), x, against=model).notes == ()
    found = us.trace(exports.exported(edited(model, exports.stale_weight, name), x, path), x, against=model)
    assert (found.culprit.module, found.notes) == (name, ()) and found.removed > 0.9
