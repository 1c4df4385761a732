"""Kernels that declare a precision: the format's cost is no fault, and the usual bugs are named."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from helpers.low_bit import (
    E4M3,
    asymmetric,
    fp8,
    integers,
    linear,
    mxfp4,
    operands,
    product_of,
    summed_in,
    unchanged,
)

import ulpscope as us
from ulpscope._verdict.precision.statistics import typical_size


def swapped_pairs(codes):
    return codes.view(-1, 2).flip(1).view(codes.shape)


def as_fnuz(codes):
    return codes.view(torch.float8_e4m3fnuz).float()


SOUND = {
    "one scale per tensor": ("float8_e4m3fn", product_of(fp8)),
    "one scale per row": ("float8_e4m3fn:row", product_of(partial(fp8, block=0))),
    "w in float8_e4m3fn (blocks of 32": (E4M3, product_of(unchanged, partial(fp8, block=32))),
    "fixed at 0.0437": ("int8", product_of(partial(integers, scale=0.0437), integers)),
    "with a zero point": ("int4:32", product_of(integers, asymmetric)),
    "the exponent rounded down": ("mxfp4", product_of(mxfp4)),
}
FAULTY = {
    "a neighbour's scale": ("mxfp4", product_of(mxfp4, partial(mxfp4, on_scales=lambda s: s.roll(1)))),
    "blocks along the wrong axis": ("mxfp4", product_of(mxfp4, lambda w: mxfp4(w.T.contiguous()).T)),
    "one scale for all": ("float8_e4m3fn:row", product_of(fp8)),
    "swapped nibbles": ("mxfp4", product_of(mxfp4, partial(mxfp4, on_codes=swapped_pairs))),
    "fn and fnuz mixed up": ("float8_e4m3fn", product_of(fp8, partial(fp8, decode=as_fnuz))),
    "truncation": ("int8", product_of(partial(integers, rounding=torch.trunc))),
    "a missing clamp": ("int8", product_of(partial(integers, scale=0.02, clamp=False), integers)),
    "a wrong zero point": ("int4", product_of(unchanged, partial(asymmetric, slip=1))),
    "narrow accumulator": ("float8_e4m3fn", product_of(fp8, product=summed_in(torch.bfloat16, 4))),
    "a coarser format": ("float8_e4m3fn", product_of(mxfp4)),
}


def decibels(signal, noise):
    return 20 * math.log10(signal.norm() / noise.norm())


@pytest.mark.parametrize("recipe", SOUND)
def test_a_sound_kernel_is_cleared_with_its_recipe(recipe):
    precision, kernel = SOUND[recipe]
    verdict = us.diagnose(kernel, linear, operands(torch.bfloat16), precision=precision)
    assert (verdict.culprit, verdict.cause, verdict.edit) == ("neither", "rounding", "")
    assert recipe in verdict.actual.recipe


@pytest.mark.parametrize("detail", FAULTY)
def test_the_usual_bugs_are_named(detail):
    precision, kernel = FAULTY[detail]
    verdict = us.diagnose(kernel, linear, operands(columns=32), precision=precision)
    assert (verdict.culprit, verdict.detail) == ("actual", detail)


def test_blocks_of_no_known_kind_are_not_cleared_as_a_standard_format():
    precision, kernel = FAULTY["blocks along the wrong axis"]
    verdict = us.diagnose(kernel, linear, operands(columns=24), precision=precision)
    assert verdict.culprit == "undecided"
    assert "no variant of mxfp4" in str(verdict)


def test_the_error_is_split_between_the_format_and_the_kernel():
    (x, w), kernel = operands(torch.bfloat16), product_of(fp8)
    exact, ideal = linear(x.double(), w.double()), linear(fp8(x.float()).double(), fp8(w.float()).double())
    own = us.diagnose(kernel, linear, (x, w), precision="float8_e4m3fn").actual
    assert own.sqnr == pytest.approx(decibels(exact, kernel(x, w) - exact), abs=0.01)
    assert own.format_sqnr == pytest.approx(decibels(exact, ideal - exact), abs=0.01)
    assert own.added_sqnr == pytest.approx(decibels(exact, kernel(x, w) - ideal), abs=0.01)


def test_either_side_may_be_the_quantised_one():
    def truncating(x, w):
        return linear(integers(x, rounding=torch.trunc), w)

    verdict = us.diagnose(linear, truncating, operands(), precision="int8")
    assert (verdict.culprit, verdict.detail) == ("expected", "truncation")
    assert "of x are truncated" in verdict.edit


def test_a_logic_bug_is_found_under_the_quantisation():
    kernel = product_of(fp8, product=lambda a, b: 1.01 * linear(a, b))
    meant, open_question = (
        us.diagnose(kernel, linear, operands(), op=op, precision="float8_e4m3fn") for op in (linear, None)
    )
    assert (meant.culprit, open_question.culprit) == ("actual", "undecided")
    assert "multiplied by 1.01" in meant.edit
    assert open_question.edit == meant.edit


def test_an_unknown_recipe_is_cleared_only_if_its_error_is_noise():
    unusual = partial(fp8, block=8)
    verdict = us.diagnose(product_of(unusual), linear, operands(), precision="float8_e4m3fn")
    assert verdict.culprit == "neither"
    assert "could hide" in str(verdict)

    def leaking(a, b):
        return linear(a, b) + 0.03 * linear(a.flip(0, 1), b)

    fine = product_of(partial(integers, bits=7, block=8), product=leaking)
    verdict = us.diagnose(fine, linear, operands(), op=linear, precision="float8_e4m3fn")
    assert verdict.culprit == "undecided"
    assert "stays when the inputs are dithered" in str(verdict)


@pytest.mark.parametrize("factor", [1, 1.02])
def test_a_wrong_factor_does_not_hide_behind_the_worst_recipe(factor):
    def smoothed(x, w):
        scales = (x.abs().amax(0) / w.abs().amax(0)).sqrt()
        return factor * product_of(integers)(x / scales, w * scales)

    x, w = operands()
    x[:, 3] *= 40
    verdict = us.diagnose(smoothed, linear, (x, w), op=linear, precision="int8")
    assert verdict.culprit == ("neither" if factor == 1 else "undecided")
    assert math.isnan(verdict.actual.added_sqnr)


def test_noise_that_a_rotation_moves_between_results_is_not_blamed():
    x, w = operands()
    x[:, 3] *= 100
    rotation = torch.linalg.qr(operands(rows=128)[0]).Q
    kernel = product_of(lambda t: fp8(t @ rotation))
    assert us.diagnose(kernel, linear, (x, w), op=linear, precision="fp8").culprit == "undecided"


def test_the_noise_of_an_unknown_recipe_is_not_taken_for_an_accumulator():
    def attention(q, k, v):
        return (linear(q, k) / 8).softmax(-1) @ v

    def unnormalised(q, k, v):
        scores = linear(q.bfloat16().float(), k.bfloat16().float()) / 8
        p = (scores - scores.amax(-1, keepdim=True)).exp()
        return p.bfloat16().float() @ v.bfloat16().float() / p.sum(-1, keepdim=True)

    inputs = operands(rows=192, terms=64)[0].chunk(3)
    assert us.diagnose(unnormalised, attention, inputs, precision="bfloat16").culprit == "neither"

    def rectified(x, w):
        return linear(x, w).relu()

    kernel = product_of(partial(fp8, block=8), product=rectified)
    assert us.diagnose(kernel, rectified, operands(rows=32, columns=64), precision="fp8").culprit == "neither"


def test_a_fault_that_follows_the_running_sum_is_not_taken_for_an_accumulator():
    kernel = product_of(fp8, product=lambda a, b: linear(a, b) + 0.02 * linear(a[:, :64], b[:, :64]))
    verdict = us.diagnose(kernel, linear, operands(rows=64, columns=64), op=linear, precision="fp8")
    assert (verdict.culprit, verdict.detail) == ("actual", "beyond float8_e4m3fn")


def test_a_fault_as_small_as_16_bit_rounding_is_not_cleared_in_float32():
    shifted = product_of(fp8, product=lambda a, b: linear(a, b) + 0.001 * (torch.arange(len(b)) % 2))
    rounded = product_of(fp8, lambda w: fp8(w).bfloat16().float())
    answers = [us.diagnose(x, linear, operands(), precision="fp8").culprit for x in (shifted, rounded)]
    assert answers == ["undecided", "neither"]


def test_a_product_may_quantise_its_result_too():
    def requantised(rounding):
        return product_of(integers, product=lambda a, b: integers(linear(a, b), block=384, rounding=rounding))

    sound, faulty = (
        us.diagnose(requantised(each), linear, operands(), precision="int8")
        for each in (torch.round, torch.trunc)
    )
    assert sound.culprit == "neither"
    assert "the result in int8 (one scale per tensor" in sound.actual.recipe
    assert (faulty.culprit, faulty.edit) == ("actual", "the codes of the result are truncated, not rounded")


@pytest.mark.parametrize("factor", [1, 1.012])
def test_a_result_in_float8_does_not_hide_a_wrong_factor(factor):
    def kernel(x, w):
        return (factor * product_of(fp8)(x, w)).to(E4M3)

    verdict = us.diagnose(kernel, linear, operands(rows=64, columns=64), op=linear, precision="fp8")
    assert (verdict.culprit == "neither") == (factor == 1)


def test_a_mistake_is_found_in_a_result_that_its_own_format_would_clear():
    inputs = operands(torch.bfloat16)
    kernel = product_of(unchanged, product=summed_in(torch.bfloat16, 4))
    assert us.diagnose(kernel, linear, inputs, op=linear).culprit == "neither"
    assert us.diagnose(kernel, linear, inputs, op=linear, precision="tf32").detail == "narrow accumulator"


def test_a_recipe_is_not_fitted_to_a_single_result():
    kernel = product_of(partial(fp8, block=8))
    assert not us.diagnose(kernel, linear, operands(rows=1, columns=1), precision="fp8").actual.recipe


def test_in_a_single_row_a_result_near_zero_does_not_outweigh_the_others():
    assert typical_size(np.array([[1e-6, 1, -1, 4]])).ravel() == pytest.approx([1, 1, 1, 4])


def test_the_nans_of_a_zero_row_do_not_choose_the_recipe():
    x, w = operands()
    x[3] = 0
    verdict = us.diagnose(product_of(partial(fp8, block=0)), linear, (x, w), precision="fp8")
    assert (verdict.culprit, verdict.cause) == ("actual", "range")
    assert verdict.actual.format_sqnr == pytest.approx(verdict.actual.sqnr, abs=1.5)


def test_a_stored_result_of_an_unknown_recipe_is_undecided():
    inputs = operands()
    known, unknown = (product_of(partial(fp8, block=n))(*inputs) for n in (32, 8))
    answers = [us.diagnose(x, linear, inputs, precision="float8_e4m3fn").culprit for x in (known, unknown)]
    assert answers == ["neither", "undecided"]


@pytest.mark.parametrize("recipe", ["one scale per tensor", "with a zero point", "the exponent rounded down"])
def test_without_a_precision_the_verdict_names_one_that_clears_the_kernel(recipe):
    precision, kernel = SOUND[recipe]
    verdict = us.diagnose(kernel, linear, operands(torch.bfloat16))
    assert (verdict.culprit, verdict.cause) == ("actual", "precision_loss")
    assert verdict.detail == precision.partition(":")[0]
    assert f"precision={verdict.detail!r}" in verdict.advice
    us.assert_accurate(kernel, operands(torch.bfloat16), op=linear, precision=verdict.detail)


def test_an_operator_and_numpy_take_a_precision_too():
    def tf32(a, b):
        return np.matmul(*((x.view(np.uint32) & 0xFFFFE000).view(np.float32) for x in (a, b)))

    x, w = (each.numpy() for each in operands())
    us.assert_accurate(tf32, (x, w.T.copy()), op="matmul", precision="tf32")
    with pytest.raises(AssertionError, match="is at fault"):
        us.assert_accurate(tf32, (x, w.T.copy()), op="matmul", precision="float32")


def test_a_large_layer_is_searched_on_a_corner_and_judged_whole():
    def spoilt(a, b):
        result = linear(a, b)
        result[-1, -1] += 0.2
        return result

    inputs = operands(torch.bfloat16, rows=4, terms=64, columns=300)
    assert us.diagnose(product_of(fp8), linear, inputs, precision="fp8").culprit == "neither"
    assert us.diagnose(product_of(fp8, product=spoilt), linear, inputs, precision="fp8").culprit == "actual"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"precision": "mxfp5"}, "Unknown precision 'mxfp5'"),
        ({"precision": "mxfp4:16"}, "no choice of blocks"),
        ({"precision": "int8:rows"}, "After the colon"),
        ({"precision": "int8", "op": linear, "sample": 5}, "excludes sampling"),
        ({"precision": "int8"}, "needs the plain function"),
    ],
)
def test_a_precision_that_cannot_be_used_is_refused(arguments, message):
    with pytest.raises(us.UlpscopeError, match=message):
        us.assert_accurate(product_of(integers), operands(), **arguments)


def test_codes_that_are_inputs_are_exact_and_their_misreading_is_named():
    def unpacked(packed, high_first=False):
        halves = [packed & 15, packed >> 4]
        return torch.stack(halves[::-1] if high_first else halves, -1).flatten(1).float() - 8

    def reference(x, packed, scales):
        return linear(x, unpacked(packed) * scales)

    def kernel(x, packed, scales):
        return linear(torch.from_numpy(x.numpy()), unpacked(packed, high_first=True) * scales)

    x, w = operands()
    packed = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (len(w), 64), np.uint8))
    for precision in (None, "int4"):
        verdict = us.diagnose(
            kernel, reference, (x, packed, w[:, :1].abs()), op=reference, precision=precision
        )
        assert (verdict.culprit, verdict.detail or "swapped nibbles") == ("actual", "swapped nibbles")
        assert "nibbles of" in verdict.edit


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize("role", ["actual", "expected"])
def test_a_readable_integer_kernel_is_told_from_its_reference(library, role):
    def kernel(x, w):
        scales = library.amax(abs(w), axis=-1, keepdims=True) / 7
        return linear(x, library.round(w / scales) * scales)

    inputs = operands() if library is torch else tuple(x.numpy() for x in operands())
    sides = (kernel, linear) if role == "actual" else (linear, kernel)
    verdict = us.diagnose(*sides, inputs)
    assert (verdict.culprit, verdict.detail) == (role, "int4")
    verdict = us.diagnose(*sides, inputs, precision="int4")
    assert verdict.culprit == "neither"
    assert getattr(verdict, role).recipe.startswith("w in int4")


@pytest.mark.parametrize("other", [product_of(unchanged), "exact"])
def test_a_side_that_quantises_is_not_taken_as_the_definition(other):
    def halved(x, w):
        return linear(x, fp8(w, decode=lambda codes: codes.float() / 2))

    with pytest.raises(us.UlpscopeError, match="needs the plain function"):
        us.diagnose(halved, other, operands(), precision="float8_e4m3fn")


@pytest.mark.parametrize(
    ("shift", "hint"), [(0, "pass precision='float8_e4m3fn'"), (1, "precision= judges it")]
)
def test_a_float8_kernel_without_a_precision_is_told_of_it(shift, hint):
    def kernel(x, w):
        scales = w.abs().amax(-1, keepdim=True) / 448
        x = fp8(x, block=0)
        return (x @ (w / scales).to(torch.float8_e4m3fn).float().T * scales.roll(shift).T).bfloat16()

    torch.manual_seed(0)
    assert hint in us.diagnose(kernel, linear, (torch.randn(32, 256), torch.randn(64, 256)), op=linear).advice
