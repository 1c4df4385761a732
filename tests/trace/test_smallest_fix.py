"""Modules to keep in float32."""

import copy
import html
import math

import pytest
import torch
from helpers import transformer
from torch import nn

import ulpscope as us

ROUNDING = 2.0**-8


def pasted(fix, model, original=None):
    names = {"model": copy.deepcopy(model), "original": original}
    exec(fix.code, names)
    return names["model"]


def error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item() / ROUNDING


class Offset(nn.Module):
    """Sound, but it spends some of its digits on an offset."""

    def forward(self, x):
        return (x + 6) - 6


@pytest.fixture(scope="module")
def traced():
    model, tokens = transformer.build(torch.bfloat16)
    return model, tokens, us.trace(model, tokens)


@pytest.mark.parametrize("part", [0.9, 0.5])
def test_the_pasted_code_gives_the_confirmed_error(traced, part):
    model, tokens, found = traced
    modules, before = [*model.modules()], model(tokens)
    fix = found.smallest_fix(part * found.final_error)
    assert fix.met and fix.error <= part * found.final_error and fix.runs < len(modules)
    exact = copy.deepcopy(model).double()(tokens)
    assert error(pasted(fix, model)(tokens), exact) == pytest.approx(fix.error, rel=1e-3)
    assert [*model.modules()] == modules and model(tokens).equal(before)


def test_only_the_modules_that_lose_most_are_kept():
    model, tokens = transformer.build(torch.bfloat16)
    model.blocks[1].mlp.act = nn.Sequential(nn.GELU(), Offset(), Offset())
    model.blocks[1].mlp.down.weight.data *= 8
    fix = us.trace(model, tokens).smallest_fix(2)
    assert fix.modules == ("blocks.1.mlp.act.1", "blocks.1.mlp.act.2") and fix.share < 0.25
    assert str(fix).startswith("keep 2 modules in float32")


@pytest.mark.parametrize("order", [1, -1])
def test_tied_weights_come_from_the_float32_version(order):
    original, tokens = transformer.build(torch.float32)
    original.head.weight = original.words.weight
    model = copy.deepcopy(original).bfloat16()
    first, second = (model, original)[::order]
    found = us.trace(first, tokens, against=second)
    fix = found.smallest_fix(0.7 * found.final_error)
    assert "head" in fix.modules and model.head.weight is model.words.weight
    assert error(pasted(fix, model, original)(tokens), original(tokens)) == pytest.approx(fix.error, rel=1e-3)


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(16, 16), Offset())
        self.rest = nn.ModuleList([nn.Tanh(), self.first, self.first])

    def forward(self, x):
        return self.rest[2](self.rest[1](self.rest[0](self.first(x))))


@pytest.mark.parametrize("build", [Shared, lambda: nn.Sequential(*[Shared().first] * 3)])
@pytest.mark.parametrize("part", [0.5, 0.001])
def test_a_module_with_several_paths_is_kept_under_all(build, part):
    torch.manual_seed(0)
    model, x = build().bfloat16(), torch.randn(32, 16).bfloat16()
    found, modules = us.trace(model, x), [*model.named_modules(remove_duplicate=False)]
    fix = found.smallest_fix(part * found.final_error)
    exact = copy.deepcopy(model).double()(x.double())
    assert fix.met and error(pasted(fix, model)(x), exact) == pytest.approx(fix.error, rel=1e-3)
    assert [*model.named_modules(remove_duplicate=False)] == modules


def test_a_report_holds_the_code():
    model = nn.Sequential()
    model.add_module("<b>", Offset())
    fix = us.trace(model, torch.randn(32, 16).bfloat16()).smallest_fix(1)
    assert "'<b>'" in fix.code and f"```python\n{fix.code}```" in us.report(fix)
    page = us.report(fix, format="html")
    assert f"<pre>{fix.code}</pre>" in html.unescape(page) and "'<b>'" not in page and ";<b>" not in page


def test_autocast_is_switched_off_in_a_kept_module():
    model, tokens = transformer.build(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        found = us.trace(lambda tokens: model(tokens)[:, -1], tokens)
    fix = found.smallest_fix(found.final_error / 2)
    with torch.autocast("cpu", torch.bfloat16):
        got = pasted(fix, model)(tokens)[:, -1]
    assert error(got, model.double()(tokens)[:, -1]) == pytest.approx(fix.error, rel=1e-3)


def test_an_overflow_is_mended_in_its_module():
    found = us.trace(*transformer.planted(transformer.unshifted_softmax))
    fix = found.smallest_fix(3)
    assert found.final_error == math.inf and fix.modules == ("blocks.1.attention",)
    assert "overflow" in fix.notes[0]


def test_a_target_that_needs_nothing_or_that_nothing_meets(traced):
    easy, hopeless = traced[2].smallest_fix(10), traced[2].smallest_fix(1e-9)
    assert (easy.met, easy.modules, easy.code, easy.runs) == (True, (), "", 1)
    assert (hopeless.met, hopeless.modules, hopeless.code) == (False, (), "")
    assert str(hopeless).startswith("no set of modules") and 1e-9 < hopeless.error < 0.01


def test_a_module_that_cannot_run_in_float32_is_left_out():
    model, tokens = transformer.build(torch.bfloat16)
    model.blocks[0].mlp.act.register_forward_hook(lambda module, args, y: y.bfloat16())
    found = us.trace(model, tokens)
    fix = found.smallest_fix(0.8 * found.final_error)
    assert fix.met and not {"blocks.0", "blocks.0.mlp"} & set(fix.modules)


def test_refusals(traced):
    x = torch.randn(4, 8).bfloat16()
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU()).bfloat16()
    stale = us.trace(model, x)
    model[0].bias.data += 1
    other = nn.Sequential(model[0], nn.ReLU())
    for found, target, why in [
        (traced[2], -1, "target"),
        (us.trace(torch.exp, x), 0.1, "has no modules"),
        (us.trace(copy.deepcopy(model).float(), x.float()), 0.1, "works in float32"),
        (us.trace(model, x, against=other), 0.1, "Fix that first"),
        (us.trace(model, x, against=copy.deepcopy(model)), 0.1, "Both versions"),
        (stale, 0.1, "Trace it again"),
    ]:
        with pytest.raises(us.UlpscopeError, match=why):
            found.smallest_fix(target)
