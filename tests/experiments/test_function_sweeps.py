"""Sweeps of a kernel against a function, and what their summary says."""

import os
import signal
import sys
import types
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import ulpscope as us
from ulpscope._experiments.sweep import processes
from ulpscope._ui.cli import main

X = np.random.default_rng(0).standard_normal((3, 8)).astype("float32")


def total(x):
    return x.sum(-1)


def uneven(x):
    """It drops the tail of a row, raises on 5 columns, and squeezes a batch of one."""
    if x.shape[-1] == 5:
        raise ValueError("five")
    return x[:, : x.shape[-1] // 4 * 4].sum(-1).squeeze()


@pytest.mark.parametrize("saved", [False, True])
def test_the_summary_names_the_shapes(saved, tmp_path):
    out = tmp_path / "rows" if saved else None
    found = us.sweep(total, [uneven, total], "3x8, 3x7, 3x5, 1x8, 2x4", inputs=X, draws=2, out=out)
    assert [line.strip() for line in str(found).splitlines()[4:]] == [
        "uneven in float32: faulty on shape 3x7 (2 of 2)",
        "uneven in float32: raised an error on shape 3x5 (2 of 2); first: ValueError: five",
        "uneven in float32: wrong result shape on shape 1x8 (2 of 2); "
        "first: its result has shape (), not (1,)",
        "uneven in float32: passes on shapes 3x8, 2x4",
    ]
    assert ("frame" in vars(found)) != saved
    assert (found.inputs(0)[0] == X).all()
    assert us.plots.error_against(found.frame, "size").get_legend()


def test_a_shape_that_the_definition_refuses_does_not_pass():
    found = us.sweep(np.matmul, [np.dot], [(4, 4), (2, 3), ((2, 3), (3, 5))], inputs=(X[:, :3],) * 2, draws=1)
    assert found.frame["status"].tolist() == ["ok", "undefined", "ok"] and found._outcome()[0]
    assert "as the reference fails on shape 2x3 (1 of 1)" in str(found)
    assert [x.shape for x in found.inputs(2)] == [(2, 3), (3, 5)]


def test_a_dtype_that_nothing_would_have_is_refused():
    with pytest.raises(us.UlpscopeError, match="no float input and no module"):
        us.sweep(total, [total], dtypes="float16", inputs=np.array([3, 1, 2]))


def test_an_example_chooses_an_operators_variant():
    inputs = {"x": X, "weight": X.T, "bias": X[0, :3]}
    found = us.sweep("linear", [lambda x, w, b: x @ w + b], "2x5", inputs=inputs, draws=1)
    assert found.frame["grade"].tolist() == ["sound"] and found.inputs(0)["weight"].shape == (5, 2)


def truncating_exp(x):
    y = np.exp(x.astype("float32"))
    return (y.view("uint32") & 0xFFFF0000).view("float32").astype(x.dtype)


@pytest.mark.parametrize("op", ["exp", np.exp])
def test_a_truncating_store_is_faulty_where_diagnose_blames_it(op):
    example = X[0].astype(ml_dtypes.bfloat16)
    found = us.sweep(op, [truncating_exp], "4, 512", inputs=example, distributions="normal", draws=2)
    blamed = [us.diagnose(truncating_exp, "exact", found.inputs(i), op).culprit == "actual" for i in range(4)]
    assert (found.frame["grade"] == "faulty").tolist() == blamed == [False, False, True, True]


def test_gradients_of_a_module_with_several_outputs():
    torch = pytest.importorskip("torch")

    class Norm(torch.nn.Module):
        def __init__(self, detached):
            super().__init__()
            self.gain, self.detached = torch.nn.Parameter(torch.tensor(1.5)), detached

        def forward(self, x, eps):
            assert not self.detached or x.shape[-1] > 1
            size = (x * x).mean(-1, keepdim=True) + eps
            return self.gain * x / (size.detach() if self.detached and x.shape[-1] % 2 else size), size

    inputs, kernel = {"x": torch.tensor(X), "eps": 0.1}, Norm(True)
    found = us.sweep(
        Norm(False), [kernel], "3x4, 3x5, 3x1", ["float32", "float64"], inputs=inputs, grad=True, draws=1
    )
    assert found.frame["grade"].tolist()[:4] == ["sound", "sound", "faulty", "faulty"]
    assert found.frame["status"].tolist()[4:] == ["raised", "raised"]
    assert found.frame["result_dtype"].tolist()[:2] == ["float32", "float64"]
    assert kernel.gain.dtype == torch.float32 and kernel.gain.grad is None
    verdict = us.diagnose(kernel, "exact", found.inputs(2), Norm(False), grad=True)
    assert verdict.culprit == "actual" and found.versions["torch"]


def test_all_gradients_of_an_operator(tmp_path):
    def lazy(x, y):
        return x @ y.detach() + 0 * y.sum()

    sides = ["torch", us.on("torch", lazy)]
    found = us.sweep("matmul", sides, [((2, 3), (3, 4))], grad="all", draws=1, out=tmp_path)
    assert found.frame["grade"].tolist() == ["sound", "faulty"]
    assert [x.shape for x in us.load(tmp_path).inputs(0)] == [(2, 3), (3, 4), (2, 4)]


def test_only_the_same_definition_and_inputs_resume(tmp_path):
    def total(x):
        return x.sum(-1)

    def run(op=total, inputs=X, out="a"):
        return us.sweep(op, [uneven], inputs=inputs, draws=1, out=tmp_path / out)

    run(), run(inputs=lambda rng: rng.random((3, 8)), out="b")
    assert (run(inputs=X.copy()).inputs(0)[0] == X).all()
    for change, what in (
        ({"op": lambda x: x.sum(1)}, "op"),
        ({"op": types.FunctionType(uneven.__code__, globals(), "total")}, "the definition"),
        ({"inputs": X + 1}, "the example"),
        ({"inputs": lambda rng: 2 * rng.random((3, 8)), "out": "b"}, "the draw function"),
    ):
        with pytest.raises(us.UlpscopeError, match=f"different sweep.*{what}"):
            run(**change)
    with pytest.raises(us.UlpscopeError, match="Repeat the call"):
        us.load(tmp_path / "a").inputs(0)


def test_every_crash_is_a_row():
    def reference(x):
        if x.shape[-1] == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return x.sum(-1)

    def kernel(x):
        if x.shape[-1] == 7 or (x.shape[-1] == 6 and x.dtype == "float64"):
            os.kill(os.getpid(), signal.SIGKILL)
        return x.sum(-1)

    options = {"inputs": X.astype("float16"), "draws": 1}
    found = us.sweep(reference, [kernel], "3x7, 3x8, 3x6, 3x2", executor=processes(1), **options)
    assert found.frame["status"].tolist() == ["crashed", "ok", "ok", "undefined"]
    assert found.frame["grade"].tolist() == ["unclear", "sound", "unclear", "unclear"]
    assert "crashed on shape 3x7 (1 of 1)" in str(found)
    pd.testing.assert_series_equal(
        found.frame.iloc[1], us.sweep(reference, [kernel], **options).frame.iloc[0], check_names=False
    )


def test_the_shell_sweeps_a_function(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    np.save("x.npy", X)
    Path("k.py").write_text(
        "def ref(x): return x.sum(-1)\ndef fast(x): return x[:, :8].sum(-1)\n"
        "def draw(rng, shape): return rng.random(shape, 'f4')\n"
    )
    for inputs in ("x.npy", "k.py:draw"):
        line = f"sweep k.py:ref --sides k.py:fast --inputs {inputs} --shapes 2x8,2x9 --draws 1"
        done = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert done.exit_code == 1 and "fast in float32: faulty on shape 2x9" in done.output, done.output
