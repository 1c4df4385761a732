"""The figures of single steps, against runs that know nothing of the tracer, and what is made from a step."""

import copy
import gc
import math
import re
import runpy
import subprocess
import sys
import weakref
from fractions import Fraction

import pytest
import torch
from helpers import transformer
from helpers.tensors import DTYPES, normal, variance
from torch import nn

import ulpscope as us
from ulpscope import plots
from ulpscope._trace.result import ADVICE


def roundings(got, want):
    return ((got - want).norm() / want.norm()).item() / (torch.finfo(got.dtype).eps / 2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_added_error_is_that_of_rational_arithmetic(dtype):
    a, b = normal(50, dtype=dtype), normal(50, dtype=dtype, seed=1)
    step = us.trace(lambda a, b: a.exp() / b, (a, b)).steps[-1]
    given, eps = a.exp(), Fraction(torch.finfo(dtype).eps)
    exact = [Fraction(x) / Fraction(y) for x, y in zip(given.tolist(), b.tolist(), strict=True)]
    errors = [(abs(Fraction(x) - y), y) for x, y in zip((given / b).tolist(), exact, strict=True)]
    assert step.added == pytest.approx(
        float(max(error / abs(y) for error, y in errors) / (eps / 2)), rel=1e-6
    )
    ulps = (error / eps / 2 ** (math.frexp(y)[1] - 1) for error, y in errors)
    assert step.max_ulp == pytest.approx(float(max(ulps)), rel=1e-6)
    assert (step.op, step.input_shapes, step.shape) == ("aten.div", ((50,), (50,)), (50,))
    assert step.input_dtypes == (step.dtype,) * 2 == (str(dtype)[6:],) * 2


def test_carried_error_is_that_of_a_float64_copy():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.LayerNorm(16), nn.Linear(16, 4)).bfloat16()
    x, wide = normal(8, 16, dtype=torch.bfloat16), copy.deepcopy(model).double()
    expected = [roundings(model[: n + 1](x), wide[: n + 1](x.double())) for n in range(4)]
    assert list(us.trace(model, x).modules.carried) == pytest.approx(expected)


def through_views(x):
    y = x.exp()
    y[:, ::2].mul_(x[:, 1::2])
    y.t()[0] = y[:, 3].sin()
    y.diagonal().add_(y[0, :4].clone())
    torch.add(y[0], y[1], out=y[2])
    return y.unfold(1, 2, 1) / 3


def into_the_input(x):
    x[1:].div_(7)
    x.index_add_(0, torch.tensor([0, 0]), x[2:].cos())
    return x.view(-1).cumsum_(0)


def conjugated(x):
    z = torch.view_as_complex(x.exp().view(4, 3, 2))
    z.conj().mul_(z.sin())
    z.imag.div_(3)
    return torch.view_as_real((z.conj() * z[0]).resolve_conj())


def differentiated(x):
    return torch.autograd.grad((x.sin() * x).softmax(-1)[:, 0].sum(), x)[0]


@pytest.mark.parametrize("function", [through_views, into_the_input, conjugated, differentiated])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode], ids=["plain", "inference"])
def test_views_and_writes_reach_the_promoted_run(function, mode):
    x = normal(4, 6).requires_grad_(function is differentiated)
    before, expected = x.clone(), roundings(function(x.clone()), function(x.double()))
    with mode():
        found = us.trace(function, x)
    assert found.final_error == pytest.approx(expected, rel=1e-5)
    assert found.culprit is None
    assert x.equal(before)


def test_a_model_in_training_is_left_as_it_was():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert us.trace(model, normal(16, 8)).cause == "rounding"
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.get_rng_state().equal(random)


def test_no_tensor_outlives_its_step():
    def alive(steps):
        seen = []

        def chain(x):
            for _ in range(steps):
                x = x.sin()
            gc.collect()
            seen.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))
            return x

        us.trace(chain, normal(64, dtype=torch.float64).float())
        return seen[0]

    assert alive(3) >= alive(200) - 3


def test_a_step_is_compared_with_its_rounded_reference():
    x = 100 + normal(8, 64)
    found = us.trace(variance, x)
    assert found.steps[found.culprit.index].compare().ok
    assert found.culprit.compare().max_ulp == us.compare(variance(x), variance(x.double()).float()).max_ulp


def test_a_changed_model_is_not_passed_off_as_the_traced_one():
    layer = nn.Linear(8, 8)
    found = us.trace(layer, normal(4, 8))
    layer.weight.data *= 2
    with pytest.raises(us.UlpscopeError, match="changed since the trace"):
        found.steps[-1].compare()


def reproduces(step, path, capsys):
    step.export(path, overwrite=True)
    runpy.run_path(str(path))
    here, traced = (line.split(None, 1)[1] for line in capsys.readouterr().out.splitlines())
    return here == traced


@pytest.mark.parametrize("fault", transformer.FAULTS, ids=lambda fault: fault.__name__)
def test_each_culprit_is_reproduced(fault, tmp_path, capsys):
    assert reproduces(us.trace(*transformer.planted(fault)).culprit, tmp_path / "step.py", capsys)


def test_every_step_is_reproduced(tmp_path, capsys):
    traces = [us.trace(*transformer.build(torch.bfloat16, layers=1))]
    traces += [us.trace(each, normal(4, 6)) for each in (through_views, into_the_input, conjugated)]
    steps = [step for each in traces for step in each.steps]
    assert [step for step in steps if not reproduces(step, tmp_path / "step.py", capsys)] == []


def test_a_reproducer_runs_without_ulpscope(tmp_path):
    found = us.trace(variance, 100 + normal(8, 64))
    assert not re.search("(import|from) ulpscope", found.culprit.export(tmp_path / "step.py"))
    printed = subprocess.check_output([sys.executable, tmp_path / "step.py"], text=True, cwd="/")
    assert float(printed.split()[1]) == pytest.approx(found.final_error * 2**-24, rel=0.01)
    with pytest.raises(us.UlpscopeError, match="exists"):
        found.culprit.export(tmp_path / "step.py")


def test_module_names_stay_text(tmp_path):
    name = "<b>$x^$\nraise SystemExit"
    model = nn.Sequential()
    model.add_module(name, nn.Softmax(-1))
    model[0].forward = torch.sqrt
    found = us.trace(model, normal(8))
    assert found.culprit.module == name
    assert "<b>$" not in us.report(found, format="html") + found._repr_html_()
    found.culprit.export(tmp_path / "step.py")
    assert "saved" in runpy.run_path(str(tmp_path / "step.py"))


def test_the_picture_shows_both_errors_and_the_culprit():
    found = us.trace(*transformer.planted(transformer.one_pass_variance))
    ax = plots.error_along(found)
    lines = {line.get_label(): line for line in ax.get_lines()}
    assert list(lines["culprit"].get_xdata()) == [found.culprit.index]
    assert lines["carried so far"].get_ydata()[-1] == found.final_error
    assert max(lines["added by the step"].get_ydata()) == found.frame.added_at_scale.max()
    assert "blocks.1.norm1" in ax.get_title("left")


def test_the_widget_goes_from_module_to_step_to_comparison(tmp_path):
    found = us.trace(*transformer.planted(transformer.stray_cast))
    panel = us.explore(found)
    assert (panel._module.value, panel._step.value) == ("blocks.1.mlp", found.culprit.index)
    before = panel._figure.value
    panel._module.value = "head"
    panel.wait()
    assert found.steps[panel._step.value].op == "aten.addmm"
    assert f"{found.steps[panel._step.value].compare().mismatched:,} of " in panel._comparison.value
    assert panel._figure.value != before
    saving = panel._saving
    saving.file.value = str(tmp_path / "head.py")
    (tmp_path / "head.py").write_text("")
    saving.button.click()
    assert "tick Overwrite" in saving.status.value
    saving.overwrite.value = True
    saving.button.click()
    assert "aten.addmm" in (tmp_path / "head.py").read_text()


@pytest.mark.parametrize(
    ("function", "note", "remark"),
    [(torch.exp, "it overflows", "too large for float16"), (torch.log, "it makes NaN", "in float64 too")],
)
def test_the_widget_does_not_call_an_overflow_close(function, note, remark):
    panel = us.explore(us.trace(function, torch.tensor([20, -1, 2], dtype=torch.float16)))
    panel.wait()
    assert note in panel._about.value and remark in panel._comparison.value
    assert "close" not in re.sub("<[^>]*>", "", panel._comparison.value)


def test_the_advice_to_export_runs_as_printed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = us.trace(lambda x: x.half().float() * 3, normal(50, dtype=torch.float32))
    (code,) = re.findall("`(.*?)`", ADVICE["faulty operation"])
    assert eval(f"found{code}", {"found": found}) == (tmp_path / "reproducer.py").read_text()


def test_a_rerun_frees_its_tensors_without_the_garbage_collector():
    made = []

    def function(x):
        made.append(weakref.ref(y := x + 1))
        return y

    found = us.trace(function, normal(8, dtype=torch.float32))
    gc.disable()
    try:
        found.steps[0]._run.with_widened([0])
        assert made[-1]() is None
    finally:
        gc.enable()
