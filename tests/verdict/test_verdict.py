import json

import ml_dtypes
import mpmath
import numpy as np
import pytest
import scipy
import scipy.linalg
import torch
from helpers.oracle import to_mp

import ulpscope as us

RNG = np.random.default_rng


def answer(*arguments, **options):
    verdict = us.diagnose(*arguments, **options)
    return verdict.culprit, verdict.cause


@pytest.mark.skipif(not scipy.__version__.startswith("1.17"), reason="this is a fault of SciPy 1.17")
def test_scipy_is_blamed_on_the_original_input(original, paddle):
    assert answer("paddle", "scipy", (original,), op="matrix_exp") == ("expected", "precision_loss")
    assert answer("scipy", "torch", (original,), op="matrix_exp") == ("actual", "precision_loss")
    assert answer("scipy", "scipy", (original,), op="matrix_exp")[0] == "both"
    assert answer(scipy.linalg.expm(original), "exact", (original,), op="matrix_exp") == (
        "actual",
        "precision_loss",
    )


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="this is a fault of torch 2.13")
def test_torch_is_blamed_on_the_small_rotation():
    verdict = us.diagnose("torch", "scipy", (np.array([[0, 0.01], [-0.01, 0]]),), op="matrix_exp")
    assert (verdict.culprit, verdict.cause) == ("actual", "precision_loss")
    assert verdict.actual.max_abs == pytest.approx(8.1e-14, rel=0.02)


def test_the_measured_error_matches_mpmath(original):
    result = scipy.linalg.expm(original)
    with mpmath.workprec(300):
        truth = np.array(mpmath.expm(mpmath.matrix(original.tolist())).tolist(), object)
        ulps = (abs(to_mp(result) - truth) / np.spacing(truth.astype(float))).astype(float)
    measured = us.diagnose(result, "exact", (original,), op="matrix_exp").actual
    assert measured.max_ulp == pytest.approx(ulps.max(), abs=1e-6)
    assert measured.misrounded == np.mean(ulps > 0.5)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("distribution", ["uniform", "normal", "wide"])
@pytest.mark.parametrize(
    ("op", "shape"), [("matmul", (6, 200)), ("sum", (3000,)), ("mean", (40, 9)), ("softmax", (4, 50))]
)
def test_sound_sides_are_cleared(op, shape, distribution, dtype, paddle):
    sweep = us.sweep(op, ["numpy", "torch", "paddle"], [shape], dtype, distributions=distribution, draws=3)
    assert set(sweep.frame["grade"]) == {"sound"}


def test_nobody_is_blamed_where_both_are_sound(original, paddle):
    assert answer("paddle", "torch", (original,), op="matrix_exp") == ("neither", "rounding")


@pytest.mark.parametrize(("ulps", "culprit"), [(3, "neither"), (14, "undecided"), (2000, "actual")])
def test_the_verdict_follows_the_size_of_the_error(ulps, culprit):
    x = np.linspace(1, 2, 10)

    assert answer(np.sum(x) + ulps * np.spacing(15.0), "numpy", (x,), op="sum")[0] == culprit


def test_a_plain_loop_is_not_blamed_for_a_moderate_length():
    for seed in range(5):
        x = RNG(seed).random(20_000, dtype=np.float32)
        assert answer(lambda x: np.cumsum(x)[-1], "numpy", (x,), op="sum")[0] in ("neither", "undecided")


def test_a_narrow_accumulator_is_precision_loss():
    x = RNG(0).random((6000, 2)).astype(np.float16)
    assert answer("torch", "numpy", (x,), op="sum", axis=0) == ("expected", "precision_loss")


def test_a_stray_cast_is_precision_loss_not_another_formula():
    x = RNG(0).standard_normal((4, 30)).astype(np.float32)
    side = us.on("torch", lambda t: t.bfloat16().softmax(-1).to(t.dtype))
    assert answer(side, "scipy", (x,), op="softmax") == ("actual", "precision_loss")


def test_another_formula(original):
    assert answer(np.exp, "torch", (original,), op="matrix_exp") == ("actual", "different_formula")
    assert answer(np.exp(original), "torch", (original,), op="matrix_exp") == ("actual", "undecided")
    x = RNG(0).random(500, dtype=np.float32)
    assert answer("numpy", lambda x: x.sum() / (x.size - 1), (x,), op="mean") == (
        "expected",
        "different_formula",
    )


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_zeros_are_not_sound_in_narrow_formats(dtype):
    x = RNG(0).uniform(1, 2, 50).astype(dtype)
    assert answer(np.zeros((), dtype), "exact", (x,), op="mean")[0] == "actual"


def test_overflow_on_the_way():
    x = np.float32([100, 101, 99])
    assert answer(lambda x: np.exp(x) / np.exp(x).sum(), "torch", (x,), op="softmax") == ("actual", "range")


def test_cancellation_is_ill_conditioned():
    x = RNG(0).standard_normal(1000)
    x = np.append(x, -x.sum())
    assert answer(lambda x: np.cumsum(x)[-1], "numpy", (x,), op="sum") == ("neither", "ill_conditioned")


def test_integer_conventions():
    x = np.int32([2**31 - 1, 2])
    assert answer(lambda x: x.sum(dtype=np.int32), "numpy", (x,), op="sum") == ("neither", "type_semantics")
    assert answer(np.int64(2**31), "numpy", (x,), op="sum") == ("actual", "type_semantics")


@pytest.mark.parametrize(
    ("sides", "options", "why"),
    [
        ((scipy.linalg.sinm, scipy.linalg.sinm), {}, "scipy.linalg.sinm has no exact form"),
        ((lambda x: 1 / 0, "numpy"), {"op": "sum"}, "ZeroDivisionError"),
        ((lambda x: x.sum(0), "numpy"), {"op": "sum"}, "has shape (5,)"),
        ((lambda x: None, "numpy"), {"op": "sum"}, "not one array"),
    ],
)
def test_missing_evidence_is_undecided_with_a_reason(sides, options, why, original):
    verdict = us.diagnose(*sides, (original,), **options)
    assert (verdict.culprit, verdict.cause) == ("undecided", "undecided")
    assert why in str(verdict)


def test_a_missing_kernel_is_undecided(paddle):
    verdict = us.diagnose("paddle", "torch", (torch.ones(4).bfloat16(),), op="softmax")
    assert (verdict.culprit, verdict.actual.status) == ("undecided", "unsupported")


def test_no_one_is_blamed_where_the_exact_result_overflows():
    verdict = us.diagnose(np.full((2, 2), np.nan), "exact", (np.full((2, 2), 1e3),), op="matrix_exp")
    assert verdict.culprit == "undecided"
    assert "out of range" in str(verdict)


def test_functions_get_copies_of_the_inputs_as_given():
    x = torch.arange(4.0)
    assert answer(lambda t: t.cumsum_(0)[-1], torch.sum, (x,), op="sum") == ("neither", "rounding")
    assert x.tolist() == [0, 1, 2, 3]


def test_raw_bits():
    x = RNG(0).random(64).astype(ml_dtypes.bfloat16)
    result = us.exact("sum", x).value.view(np.uint16)
    assert answer(result, "torch", (x.view(np.uint16),), op="sum", dtype="bfloat16") == (
        "neither",
        "rounding",
    )


def test_paddle_left_in_static_mode(original, paddle):
    paddle.enable_static()
    try:
        assert answer("paddle", "exact", (original,), op="matrix_exp")[0] == "neither"
        assert not paddle.in_dynamic_mode()
    finally:
        paddle.disable_static()


@pytest.mark.parametrize(
    ("side", "op", "cause"),
    [
        ("numpy", "matrix_exp", "numpy has no matrix_exp"),
        ("pytorch", "sum", "Did you mean 'torch'"),
        ("torch", None, "needs op="),
    ],
)
def test_bad_sides_name_their_cause(side, op, cause, original):
    with pytest.raises(us.UlpscopeError, match=cause):
        us.diagnose(side, "scipy", (original,), op=op)


def test_forms_of_the_verdict(original):
    def side(x):
        raise ValueError("<script>")

    verdict = us.diagnose(side, "torch", (original,), op="matrix_exp")
    assert "<script>" not in verdict._repr_html_()
    assert json.loads(json.dumps(verdict.to_dict(), allow_nan=False))["expected"]["grade"] == "sound"


def truncated(x):
    return (x.astype("f4").view("u4") & 0xFFFFE000).view("f4").astype(x.dtype)


def one_short(x):
    return x.sum() / (x.size - 1)


def taylor(x):
    return sum(np.linalg.matrix_power(x, k) / float(scipy.special.factorial(k)) for k in range(150))


UNIFORM = RNG(0).random(5000, dtype=np.float32)


@pytest.mark.parametrize(
    ("op", "side", "inputs", "cause"),
    [
        ("mean", one_short, [np.arange(10)], "different_formula"),
        ("mean", one_short, [UNIFORM[:10].astype(float) * 1e60], "different_formula"),
        ("mean", one_short, [np.array([1, -1, 0.003])], "different_formula"),
        ("mean", us.on("torch", lambda x: x @ (torch.ones(10) / 9)), [UNIFORM[:10]], "different_formula"),
        ("matrix_exp", np.exp, [np.array([[1, 2], [3, 4]])], "different_formula"),
        (
            "softmax",
            lambda x: scipy.special.softmax(x / 2),
            [np.array([100.0, 101, 102])],
            "different_formula",
        ),
        (
            "softmax",
            lambda x: scipy.special.softmax(x, 0),
            [RNG(0).normal(50, 1, (4, 4))],
            "different_formula",
        ),
        ("sum", lambda x: x[:-1].sum(), [UNIFORM[:100]], "different_formula"),
        (
            "matmul",
            lambda x, y: truncated(x) @ truncated(y),
            [UNIFORM.reshape(10, -1), UNIFORM.reshape(-1, 10)],
            "precision_loss",
        ),
        ("sum", lambda x: truncated(x).sum(), [UNIFORM], "precision_loss"),
        ("matrix_exp", taylor, [np.array([[-30.0, 1], [2, -25]]) / 1.7], "precision_loss"),
        (
            "mean",
            lambda x: np.cumsum(x.astype("f2"))[-1].astype(x.dtype) / x.size,
            [UNIFORM],
            "precision_loss",
        ),
        ("sum", lambda x: x.astype("f2").sum().astype(x.dtype), [UNIFORM * 1e-12], "range"),
        ("softmax", lambda x: np.ones(x.shape, int), [UNIFORM[:4]], "type_semantics"),
        ("mean", lambda x: 5, [np.array([4, 4, 4, 5])], "type_semantics"),
    ],
)
def test_causes_come_from_reruns(op, side, inputs, cause):
    assert answer(side, "exact", tuple(inputs), op=op) == ("actual", cause)


@pytest.mark.parametrize(
    ("op", "side", "x"),
    [
        ("softmax", np.zeros_like, np.full(8, -1e9, "f4")),
        ("softmax", np.zeros_like, np.array([300, 302, 304], ml_dtypes.bfloat16)),
        (
            "softmax",
            torch.tensor([20, 21, 22]).bfloat16().softmax(-1) * 1.1,
            torch.tensor([20, 21, 22]).bfloat16(),
        ),
        ("matrix_exp", "scipy", np.full((1, 1), 1e3)),
        ("matrix_exp", lambda x: np.diag([np.exp(40), -5]), np.diag([40.0, 1])),
        (
            "matrix_exp",
            lambda x: us.exact("matrix_exp", x).value.T,
            (RNG(2).normal(size=(4, 4)) * 10).astype("f2"),
        ),
    ],
)
def test_a_wide_allowance_clears_no_impossible_result(op, side, x):
    assert answer(side, "exact", (x,), op=op)[0] in ("undecided", "actual")


def test_integer_inputs_may_be_computed_in_float32():
    side = us.on("torch", lambda x: torch.matrix_exp(x.float()))
    assert answer(side, "exact", (np.array([[-49, 24], [-64, 31]]),), op="matrix_exp")[0] == "neither"


def test_ulps_of_different_formats_are_labelled():
    text = str(us.diagnose(lambda x: x.astype("f2").sum(), "numpy", (UNIFORM[:9],), op="sum"))
    assert "float16 ULP from exact" in text
    assert "float32 ULP from exact" in text


@pytest.mark.parametrize("dtype", ["f8", "f4", "c16"])
@pytest.mark.parametrize(
    ("op", "sides", "inputs"),
    [
        ("sum", ("numpy", "torch"), [[10.1, 20.2, -10.1, -20.2]]),
        ("sum", ("numpy", "torch"), [np.linspace(-1, 1, 400)]),
        ("matmul", ("numpy", "torch"), [[[10.1, 30.3], [1, 2]], [[30.3, 1], [-10.1, 2]]]),
        (
            "matrix_exp",
            (lambda x: us.exact("matrix_exp", x).value + np.finfo(x.dtype).eps, "exact"),
            [[[1, 0], [30, 2]]],
        ),
    ],
)
def test_an_exact_zero_blames_nobody(op, sides, inputs, dtype):
    verdict = us.diagnose(*sides, tuple(np.array(x, dtype) for x in inputs), op=op)
    assert verdict.culprit == "neither"
    assert "inf" not in str(verdict)


def test_the_cause_is_read_from_the_faulty_elements():
    def clamped(x):
        powers = np.exp(np.maximum(x - x.max(), -64))
        return powers / powers.sum()

    for dtype in ("f4", "f8"):
        assert answer(clamped, "torch", (np.array([0, 1, -np.inf], dtype),), op="softmax") == (
            "actual",
            "different_formula",
        )


def test_wrong_answers_that_are_no_loss_of_range_or_precision():
    assert answer(np.zeros_like, "exact", (np.zeros(32, "f2"),), op="softmax")[1] != "range"
    causes = {answer(np.median, "exact", (RNG(seed).random(36),), op="mean")[1] for seed in range(30)}
    assert causes <= {"different_formula", "undecided"}
    assert answer(np.int64(7), "exact", (np.full(2, 1.7e308),), op="sum")[0] == "actual"


def test_a_long_plain_sum_is_blamed_with_a_word_on_why():
    verdict = us.diagnose("numpy", "torch", (np.full((5000, 2), 0.1),), op="sum", axis=0)
    assert (verdict.culprit, verdict.cause) == ("actual", "precision_loss")
    assert "left-to-right" in str(verdict)


def test_a_finished_result_is_noted_for_its_short_values_and_for_faults_beside_a_nan():
    x, y = np.random.default_rng(0).standard_normal((2, 12, 12), np.float32)
    short = (x @ y).astype(np.float16).astype(np.float32)
    assert "all its values fit float16" in str(us.diagnose(short, "exact", (x, y), "matmul"))
    wrong = x @ y
    wrong[0, 0], wrong[4:6, 4:6] = np.nan, 0
    assert "faulty at 4 finite elements" in str(us.diagnose(wrong, "exact", (x, y), "matmul"))
