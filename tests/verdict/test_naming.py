"""Finding the edit of a reference that reproduces a kernel. Each kernel's bug is known by construction."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ulpscope._operators.lookup import CATALOGUE
from ulpscope._references.formula import Formula
from ulpscope._sides.detect import detect_framework
from ulpscope._sides.resolve import resolve
from ulpscope._sides.side import Inputs
from ulpscope._verdict.naming import find_edit
from ulpscope._verdict.terms import Edit


def black_box(function):
    """A kernel that takes its inputs out of torch, computes in float32 and rounds once."""

    def kernel(*tensors):
        wide = [torch.from_numpy(x.float().numpy()) if x.is_floating_point() else x for x in tensors]
        return function(*wide).to(tensors[0].dtype)

    return kernel


def edit_for(reference, kernel, *given):
    inputs = Inputs.of(given)
    sides = [detect_framework(resolve(each, None, results=True), inputs) for each in (reference, kernel)]
    value = sides[1].run(inputs).value
    return find_edit(Formula(sides[0], inputs, value), sides[1], value)


def draw(*shapes, dtype=torch.float32, scale=1.0):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(shape, generator=generator) * scale).to(dtype) for shape in shapes]


def rms_norm(x, w, eps=1e-6, terms=None, count=None):
    mean = x[:, :terms].square().sum(-1, keepdim=True) / (count or x.shape[-1])
    return x * torch.rsqrt(mean + eps) * w


def fused_rms_norm(x, w):
    return F.rms_norm(x, w.shape, w, 1e-6)


def attention(q, k, v, scale=0.25, diagonal=0):
    hidden = torch.ones(12, 12, dtype=torch.bool).triu(diagonal + 1)
    return (q @ k.mT * scale).masked_fill(hidden, -math.inf).softmax(-1) @ v


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kernel", "condition"),
    [
        (lambda x, w: rms_norm(x, w, eps=1e-5), "eps is 1e-05, not 1e-06"),
        (lambda x, w: rms_norm(x, w, terms=64), "the last 6 of 70 terms are left out"),
        (lambda x, w: rms_norm(x, w, count=69), "the divisor of the mean is 69, not 70"),
        (lambda x, w: rms_norm(x, w.roll(1)), "w is shifted by one index (roll by 1)"),
    ],
)
def test_a_bug_is_named_inside_a_fused_reference(kernel, condition, dtype):
    edit = edit_for(fused_rms_norm, black_box(kernel), *draw((8, 70), (70,), dtype=dtype, scale=0.02))
    assert (edit.condition, edit.is_narrowing) == (condition, False)


def test_the_place_is_the_line_that_holds_the_constant():
    edit = edit_for(rms_norm, black_box(lambda x, w: rms_norm(x, w, eps=1e-3)), *draw((8, 70), (70,)))
    assert edit.condition == "eps is 0.001, not 1e-06"
    assert edit.place.startswith("test_naming.py:")
    assert edit.place.endswith(": return x * torch.rsqrt(mean + eps) * w")


@pytest.mark.parametrize(
    ("bug", "condition"),
    [
        ({"diagonal": 1}, "the mask's diagonal moves by 1"),
        ({"diagonal": 12}, "the mask is left out"),
        ({"scale": 1 / 16}, "scale is 0.0625, not 0.25"),
    ],
)
def test_attention(bug, condition):
    inputs = draw(*[(1, 2, 12, 16)] * 3, dtype=torch.float16)
    assert edit_for(causal, black_box(lambda *x: attention(*x, **bug)), *inputs).condition == condition


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_sound_kernel_gets_no_edit(dtype):
    inputs = draw((8, 70), (70,), dtype=dtype)
    assert edit_for(fused_rms_norm, black_box(rms_norm), *inputs) is None
    assert edit_for(fused_rms_norm, rms_norm, *inputs) is None  # it rounds every step


def test_two_bugs_get_no_edit():
    kernel = black_box(lambda x, w: rms_norm(x, w, terms=64) + 0.1)
    assert edit_for(rms_norm, kernel, *draw((8, 70), (70,))) is None


def test_a_narrowed_operand_is_not_another_formula():
    kernel = black_box(lambda a, b: a.bfloat16().float() @ b)
    edit = edit_for(lambda a, b: a @ b, kernel, *draw((8, 40), (40, 8)))
    assert (edit.condition, edit.is_narrowing) == ("a is rounded to bfloat16", True)


def test_a_transparent_kernel_shows_a_bug_below_its_rounding():
    inputs = draw((8, 70), (70,), dtype=torch.bfloat16, scale=0.3)
    edit = edit_for(fused_rms_norm, lambda x, w: rms_norm(x, w, eps=1e-5), *inputs)
    assert edit.condition == "eps is 1e-05, not 1e-06"


def test_a_stored_result_is_named_from_its_fit_alone():
    x, w = draw((8, 70), (70,))
    assert edit_for(rms_norm, rms_norm(x, w, terms=64), x, w).condition.startswith("the last 6 of 70")
    # Any constant reproduces one number.
    assert edit_for(lambda x: (x * 2).sum(), (x * 3).sum(), x) is None


def test_a_numpy_reference():
    x = np.random.default_rng(0).standard_normal((8, 20)).astype("float32")
    assert edit_for(np.tanh, lambda x: 2 * np.tanh(x), x).condition == "the result is multiplied by 2"


def test_constants_of_numpy_and_jax_references():
    import jax.numpy as jnp

    def normalised(xp, eps):
        return lambda x: x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + eps)

    x = np.random.default_rng(0).standard_normal((8, 20)).astype("float32")
    assert edit_for(normalised(np, 1e-6), normalised(np, 1e-3), x).condition == "eps is 0.001, not 1e-06"
    edit = edit_for(normalised(jnp, 1e-6), normalised(jnp, 1e-3), jnp.asarray(x))
    assert edit.condition == "the constant in add is 0.001, not 1e-06"


@pytest.mark.parametrize(
    "reference",
    [
        lambda x, ids: x.new_ones(5, 3).index_add(0, ids, x),
        lambda x, ids: x.new_ones(5, 3).index_add_(0, ids, x),
        lambda x, ids: x.new_ones(5, 3).scatter_add(0, ids[:, None].expand(-1, 3), x),
        lambda x, ids: x.new_ones(5, 3).index_put_((ids,), x, accumulate=True),
    ],
)
def test_a_repeated_index_that_overwrites(reference):
    def kernel(x, ids):
        total = np.ones((5, 3), np.float32)
        total[ids.numpy()] += x.numpy()
        return torch.from_numpy(total)

    edit = edit_for(reference, kernel, *draw((8, 3)), torch.tensor([0, 1, 1, 4, 2, 4, 4, 3]))
    assert edit.condition == "the terms of a repeated index overwrite each other instead of adding up"


def test_a_row_stride_that_is_ignored():
    (x,) = draw((8, 48))
    edit = edit_for(torch.tanh, lambda x: x.as_strided(x.shape, (16, 1)).tanh(), x[:, :16])
    assert edit.condition == "input 0's rows were dense"


def test_a_module_names_its_weight_and_stays_as_it_was():
    layer = torch.nn.Linear(20, 6)
    before = layer.bias.clone()
    edit = edit_for(layer, lambda x: x @ layer.weight.T, *draw((8, 20)))
    assert edit.condition == "the addition of bias is left out"
    assert torch.equal(layer.bias, before)


def test_a_large_case_is_searched_in_part_and_checked_in_full():
    def with_a_spike(x, w):
        y = rms_norm(x, w, terms=480)
        y[70, 3] += 0.5
        return y

    inputs = draw((128, 500), (500,))
    edit = edit_for(fused_rms_norm, black_box(lambda x, w: rms_norm(x, w, terms=480)), *inputs)
    assert edit.condition == "the last 20 of 500 terms are left out"
    assert edit_for(fused_rms_norm, black_box(with_a_spike), *inputs) is None


def test_a_whole_model_is_given_up():
    model = torch.nn.Sequential(*(torch.nn.LayerNorm(8) for _ in range(40)))
    assert edit_for(model, lambda x: 2 * model(x), *draw((4, 8))) is None


def test_a_catalogue_operator_as_the_reference():
    inputs = Inputs.of(tuple(draw((8, 20))))
    side = detect_framework(resolve(black_box(lambda x: x.softmax(0)), None), inputs)
    value = side.run(inputs).value
    edit = find_edit(Formula(resolve("torch", CATALOGUE["softmax"]), inputs, value), side, value)
    assert edit == Edit("the reduction runs over axis 0, not 1", "", False)
