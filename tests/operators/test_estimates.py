"""The cheap routes to an exact result against fractions and mpmath, and verdicts on a sample."""

import dataclasses
import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from helpers.oracle import dtype_of
from hypothesis import given
from hypothesis import strategies as st

import ulpscope as us
from ulpscope._arrays.double_double import two_sum
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS
from ulpscope._operators.catalogue.linalg import plain_product
from ulpscope._operators.distributions import Cell
from ulpscope._operators.estimates import sliced_product
from ulpscope._operators.lookup import CATALOGUE, find
from ulpscope._operators.operator import Estimate
from ulpscope._operators.parts import divisible
from ulpscope._references import slow_warning as pace
from ulpscope._references.exact import OperatorTruth
from ulpscope._references.rounding import round_estimate
from ulpscope._references.sample import part_of
from ulpscope._ui.cli import main

NAMED = "exp expm1 log log1p log10 sin cos tan atan sinh cosh tanh erf erfc sigmoid"
ORACLES = {
    **{name: getattr(mpmath, name) for name in NAMED.split()},
    "log2": lambda x: mpmath.log(x, 2),
    "silu": lambda x: x * mpmath.sigmoid(x),
    "gelu": lambda x: x * mpmath.ncdf(x),
}


def same(quick, slow):
    assert quick._estimated and not slow._estimated
    assert (quick.value.tobytes(), quick.undecided) == (slow.value.tobytes(), slow.undecided)
    assert (quick._unit == slow._unit).all()
    np.testing.assert_allclose(quick._offset, slow._offset, rtol=0, atol=2.0**-12)


@given(
    st.sampled_from(list(FLOATS.values())),
    st.integers(-(2**12), 2**12),
    st.integers(-170, 130),
    st.sampled_from([0, 2.0**-53, -(2.0**-53), -(2.0**-54), 2.0**-30, -(2.0**-80), 2.0**-300, 2.0**-24]),
)
def test_a_pair_rounds_as_its_exact_sum_does(form, whole, exponent, share):
    high, low = two_sum(math.ldexp(whole, exponent), math.ldexp(share, exponent + whole.bit_length() - 1))
    with ieee():
        ((*found, decided),) = round_estimate(Estimate(*np.array([[high], [low], [0.0]])), form)
    wanted = form.round_ratio(*(Fraction(high) + Fraction(low)).as_integer_ratio())
    assert decided == math.isfinite(wanted[0])
    assert not decided or (found[:2], found[2]) == (list(wanted[:2]), pytest.approx(wanted[2], abs=1e-15))


def test_every_expansion_has_an_oracle():
    assert {name for name, op in CATALOGUE.items() if op.estimate} == {*ORACLES, "matmul"}


@pytest.mark.parametrize("name", ORACLES)
def test_the_bound_of_an_expansion_holds(name):
    rng = np.random.default_rng(0)
    centres = np.array([0, 1 / 32, 0.5, 1, 1.5625, 3.125, 7, 30, -0.5, -0.96875, -3, -20])
    x = (centres[:, None] + rng.uniform(-1, 1, (12, 100)) ** 5 / 64).ravel()
    x = np.abs(x) if name in ("log", "log2", "log10") else x
    x[:6] = np.nan, np.inf, -0.0, 0.0, 5e-324, 1e-200
    truth, slow = (OperatorTruth(find(name), [x], estimated=choice) for choice in (True, False))
    with mpmath.workprec(300):
        for point, high, low, radius in list(zip(x, *truth._estimate, strict=True))[::4]:
            if math.isfinite(radius):
                assert abs(ORACLES[name](mpmath.mpf(point)) - high - low) <= radius, point
    for form in FLOATS.values():
        same(truth.rounded(form.dtype), slow.rounded(form.dtype))
    assert truth.rounded()._estimated > x.size / 2
    moves = [each.sensitivity(2) for each in (truth, slow)]
    floor = np.nan_to_num(truth.rounded()._unit)
    np.testing.assert_allclose(moves[0] + floor, moves[1] + floor, rtol=1e-3)


def products(rng):
    x, y = rng.standard_normal((2, 34, 34))
    yield x, y
    yield x * 10.0 ** rng.integers(-4, 5, x.shape), y * 2.0 ** rng.integers(-100, 1, y.shape)
    yield np.triu(-np.abs(x)) * np.sign(y[:, :1]), np.triu(np.abs(y))
    yield -np.abs(x) * (y[:, :1] > 0), np.abs(y)
    yield np.round(x * 30), np.round(y * 30)
    yield np.hstack([x, -x]), np.vstack([y, y])
    yield rng.standard_normal((3, 1, 20, 5)), rng.standard_normal((2, 5, 10))


@pytest.mark.parametrize("name", ["float64", "float32", "float16", "bfloat16"])
def test_products_are_those_of_arb(name):
    with ieee():
        cases = [
            [side.astype(dtype_of(name)) for side in pair] for pair in products(np.random.default_rng(1))
        ]
    for pair in (pair for pair in cases if all(np.isfinite(x).all() for x in pair)):
        truth, slow = (OperatorTruth(find("matmul"), pair, estimated=choice) for choice in (True, False))
        same(truth.rounded(), slow.rounded())
        floor = truth.rounded()._unit
        np.testing.assert_allclose(truth.sensitivity(1) + floor, slow.sensitivity(1) + floor, rtol=0.01)


def test_the_bound_of_a_product_holds():
    exactly = np.frompyfunc(Fraction, 1, 1)
    for x, y in products(np.random.default_rng(2)):
        high, low, radius = map(exactly, sliced_product(x[..., :4, :], y[..., :4]))
        assert (abs(exactly(x[..., :4, :]) @ exactly(y[..., :4]) - high - low) <= radius).all()


def test_arb_takes_what_slices_lose():
    x, y = np.random.default_rng(3).standard_normal((2, 40, 40))
    x[0], y[:3, 0] = 0, 1
    x[0, :3] = 1, -1, 2.0**-200
    reference = us.exact("matmul", x, y)
    assert (reference.value[0, 0], reference.certified) == (2.0**-200, True)
    assert "double-double with an error bound; for " in reference.method and reference._estimated >= 39 * 40
    x[1, 1] = np.inf
    assert np.isinf(us.exact("matmul", x, y).value[1]).all()


def test_flushing_does_not_reach_the_estimate(flush_to_zero):
    x = np.full((32, 32), 2.0**-70, np.float32)
    flush_to_zero()
    assert (us.exact("matmul", x, x).value.view(np.uint32) == 2**14).all()


def settings(op):
    yield op
    for name, values in op.choices.items():
        yield from (op.bind({name: value}) for value in values if value != op.params[name])


@pytest.mark.parametrize("name", [name for name, op in CATALOGUE.items() if op.repeats] + ["add", "pow"])
def test_a_part_of_the_inputs_gives_that_part_of_the_result(name):
    smaller = 0
    for op in settings(find(name)):
        for variant in (op, *(op.taking(len(each.inputs)) for each in op.variants)):
            rank = len(op.axes.split(",")[0].removeprefix("..."))
            shape = (3,) * ({"...": 3}.get(op.axes) or rank + 2 * op.axes.startswith("..."))
            try:
                inputs = (cell := Cell.of(shape, "float32", "uniform", 1.0)).inputs(variant, cell.rng(0, 0))
                whole = OperatorTruth(variant, inputs).rounded().value
            except us.UlpscopeError:
                continue
            shapes = [x.shape for x in inputs]
            part = part_of(shapes, whole.shape, divisible(variant, shapes), max(whole.size // 2, 1))
            found = OperatorTruth(variant, part.inputs(inputs)).rounded().value
            np.testing.assert_array_equal(found, whole[np.ix_(*part.of_result)])
            smaller += found.size < whole.size
    assert smaller


def test_a_sample_is_labelled_and_keeps_its_places():
    x, y = np.random.default_rng(4).standard_normal((2, 300, 300)).astype(np.float32)
    verdict = us.diagnose("torch", "numpy", (x, y), "matmul", sample=400)
    assert (verdict.culprit, verdict.to_dict()["sampled"]) == ("neither", 400)
    assert "(on a sample of 400 results)" in str(verdict) and "only 400 of 90,000" in str(verdict)
    wrong = x @ y
    wrong[-1, -1] += 1
    verdict = us.diagnose(wrong, "exact", (x, y), "matmul", sample=400)
    assert (verdict.culprit, verdict.actual.worst) == ("actual", (299, 299))
    assert "at [299, 299]" in str(verdict)
    assert us.plots.error_map(verdict, "actual").get_title("left").endswith("[299,\xa0299]")
    assert us.diagnose("torch", "numpy", (x[:9], y[:, :9]), "matmul", sample=400).sampled == 0


def test_sides_of_a_sample_run_at_full_size():
    def kernel(x):
        assert x.shape == (2000, 64)
        return torch.softmax(x.half(), -1).to(x.dtype)

    x = torch.randn(2000, 64, generator=torch.Generator().manual_seed(0))
    verdict = us.diagnose(kernel, "torch", (x,), "softmax", sample=1000)
    assert (verdict.culprit, verdict.cause, verdict.sampled) == ("actual", "precision_loss", 960)
    assert us.diagnose(kernel, "exact", (x.half(),), "softmax", sample=1000).culprit == "neither"
    assert "has shape (64, 2000)" in str(us.diagnose(x.T, "exact", (x,), "softmax", sample=1000))


@pytest.mark.parametrize(
    ("op", "options", "cause"),
    [
        ("cumsum", {"sample": 5}, "no sample to judge"),
        ("exp", {"sample": 0}, "whole number"),
        (None, {"sample": 5}, "needs op="),
    ],
)
def test_what_cannot_be_sampled_says_so(op, options, cause):
    with pytest.raises(us.UlpscopeError, match=cause):
        us.diagnose(np.exp, "exact", (np.ones(50),), op, **options)


def test_the_shell_samples_what_it_would_refuse():
    command = ["diagnose", "numpy", "--op", "negative", "--shape", "6000x6000", "--dtype", "float32"]
    refused = CliRunner().invoke(main, command)
    assert refused.exit_code == 2 and "--sample" in refused.output
    small = CliRunner().invoke(main, [*command[:5], "300x300", "--sample", "100"])
    assert small.exit_code == 0 and "on a sample of 100 results" in small.output


def test_long_work_is_announced_first(monkeypatch, capsys):
    monkeypatch.setattr(pace, "LONG_SECONDS", 0)
    monkeypatch.setattr(pace, "_told", set())
    op, before = find("negative"), []

    def exact(x):
        before.append((x.size, capsys.readouterr().err))
        return op.exact(x)

    for _ in range(2):
        OperatorTruth(dataclasses.replace(op, exact=exact), [np.ones(50_000)])
    *_, (_, quiet), (size, notice), (_, again) = before
    assert (quiet, size, again) == ("", 50_000, "")
    assert "an exact negative of shape (50000,) takes roughly" in notice and "sample=10000" in notice


@pytest.mark.parametrize("order", ["forward", "backward"])
def test_a_large_product_keeps_its_order(order):
    x, y = np.random.default_rng(5).standard_normal((2, 70, 70), np.float32)
    assert (plain_product(x, y, order=order)[:3] == plain_product(x[:3], y, order=order)).all()


def test_one_lucky_row_does_not_blame_a_plain_sum():
    def from_the_middle(x):
        return np.cumsum(np.roll(x, x.shape[-1] // 2, -1), -1)[:, -1]

    x = np.random.default_rng(1527).random((4, 30000)).astype("f4")
    assert us.diagnose(from_the_middle, "exact", (x,), "sum", axis=-1, sample=1).culprit == "neither"


def test_a_sample_names_neither_a_wrong_cause_nor_a_wrong_status():
    x, y = np.random.default_rng(6).standard_normal((2, 40, 40), np.float32)
    wrong = x @ y
    wrong[-1] = np.nan
    verdict = us.diagnose(wrong, "exact", (x, y), "matmul", sample=64)
    assert (verdict.culprit, verdict.cause) == ("actual", "undecided") and "partial block" in verdict.advice
    kept = us.diagnose(x.sum(-1, keepdims=True), "exact", (x,), "sum", axis=-1, sample=16)
    assert kept.culprit == "neither" and "a shape is not the operator's" in kept.advice
    other = us.diagnose(x, "exact", (x,), "sum", axis=-1, sample=16)
    assert (other.culprit, other.actual.reason) == ("undecided", "its result has shape (40, 40), not (40,)")


@pytest.mark.parametrize("value", [np.nan, np.inf, 0])
@pytest.mark.parametrize("expected", ["exact", "numpy"])
def test_a_sample_holds_what_stands_out(value, expected):
    x, y = np.random.default_rng(7).standard_normal((2, 200, 200), np.float32)
    wrong = x @ y
    wrong[123, 45] = value
    verdict = us.diagnose(wrong, expected, (x, y), "matmul", sample=25)
    assert (verdict.culprit, verdict.actual.worst) == ("actual", (123, 45))
