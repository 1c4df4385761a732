import ml_dtypes
import mpmath
import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st

import ulpscope as us
from ulpscope._experiments.tolerance.fit import Gaps, GapTable, fit, rate_bound, round_up
from ulpscope._experiments.tolerance.planted_bugs import plant
from ulpscope._sides.side import Inputs


def matrices(rng):
    return (rng.random((5, 5)),)


def normal(dtype, *shapes):
    return lambda rng: tuple(rng.standard_normal(shape).astype(dtype) for shape in shapes)


def expm(x):
    return torch.linalg.matrix_exp(torch.from_numpy(x)).numpy()


def bfloat16_softmax(x):
    return torch.from_numpy(x.astype("f4")).bfloat16().softmax(-1).float().numpy().astype(x.dtype)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(
    ("op", "actual", "expected", "draw"),
    [
        ("matrix_exp", expm, scipy.linalg.expm, matrices),
        ("matmul", lambda x, y: (x[:, :, None] * y).sum(1), np.matmul, normal("f4", (4, 64), (64, 4))),
        ("sum", lambda x: np.cumsum(x)[-1], np.sum, normal("f4", 300)),
        ("softmax", bfloat16_softmax, scipy.special.softmax, normal(ml_dtypes.bfloat16, 8)),
    ],
)
def test_at_most_half_a_percent_of_2000_fresh_draws_fail(op, actual, expected, draw, portable):
    t = us.calibrate(actual, expected, draw, op=op, portable=portable, fresh_draws=500)
    rng, failed = np.random.default_rng(99), 0
    for _ in range(2000):
        inputs = draw(rng)
        a, e = (np.asarray(side(*inputs)).astype(float) for side in (actual, expected))
        failed += not np.allclose(a, e, t.rtol, t.atol)
    assert failed <= 10
    assert "all zeros" in t.caught
    assert t.false_alarm_rate < t.false_alarm_bound < 0.02


def test_a_faulty_reference_makes_a_stopgap_and_exact_values_a_tight_fix():
    def lossy(x):
        return expm(x) * (1 + 1e-12 * (x[0, 0] - 0.5))

    stopgap = us.calibrate(expm, lossy, matrices, op="matrix_exp", fresh_draws=100)
    fix = us.calibrate(expm, "exact", matrices, op="matrix_exp", fresh_draws=100)
    assert (stopgap.stopgap, stopgap.culprit, fix.stopgap, fix.culprit) == (
        True,
        "expected",
        False,
        "neither",
    )
    assert "off by 100 ULP" in set(stopgap.hidden) & set(fix.caught)
    assert fix.rtol + fix.atol < 1e-14
    assert all(
        "STOP-GAP" in stopgap.export(name) for name in ("numpy", "torch", "opinfo", "paddle", "paddle-dicts")
    )
    assert "exact values" in stopgap.export("markdown")
    x = matrices(np.random.default_rng(5))[0]
    us.assert_close(expm(x), us.exact("matrix_exp", x), fix)
    with pytest.raises(AssertionError):
        us.assert_close(lossy(x), us.exact("matrix_exp", x), fix)


def test_portable_covers_an_order_that_was_never_measured():
    draw = normal("f4", 256)
    same, portable = (
        us.calibrate("numpy", "numpy", draw, "sum", portable=p, fresh_draws=50) for p in (False, True)
    )
    assert (same.rtol, same.atol, same.portable, portable.portable) == (0, 0, False, True)
    xs = [draw(np.random.default_rng(seed))[0] for seed in range(500)]
    assert (
        sum(
            not np.isclose(x.reshape(-1, 2).cumsum(0)[-1].sum(), x.sum(), portable.rtol, portable.atol)
            for x in xs
        )
        <= 3
    )


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize(
    ("op", "dtype", "kernel", "steps"),
    [
        ("tanh", "f4", torch.tanh, lambda x: (m := (2 * x).expm1()) / (m + 2)),
        ("softmax", "f2", lambda x: x.softmax(-1), lambda x: (p := (x - x.max()).exp()) / p.sum()),
    ],
)
def test_portable_covers_a_kernel_composed_of_rounded_steps(op, dtype, kernel, steps, named):
    draw, side = normal(dtype, 64), us.on("torch", kernel)
    t = us.calibrate(side, side, draw, op if named else None, fresh_draws=0)
    xs = [torch.from_numpy(draw(np.random.default_rng(seed))[0]) for seed in range(200)]
    assert sum(not us.compare(steps(x), kernel(x), t).ok for x in xs) <= 2
    assert t.rtol < 12 * np.finfo(dtype).eps


def test_portable_leaves_an_addition_one_step():
    t = us.calibrate("numpy", "numpy", normal("f4", 64, 64), "add", draws=50, fresh_draws=0)
    assert t.rtol + t.atol < 1.5 * np.finfo("f4").eps


def test_fresh_draws_that_refute_the_fit_widen_it():
    def rarely_worse(x):
        return x * (1 + (1e-6 if x[0] < 1.01 else 1e-12) * x[1])

    t = us.calibrate(rarely_worse, lambda x: x, lambda rng: (1 + rng.random(2),), draws=10, seed=2)
    assert t.draws > 10
    assert t.false_alarm_rate <= 0.002
    assert (t.culprit, t.portable) == ("undecided", True)


def test_the_same_seed_gives_the_same_tolerance():
    first, second = (
        us.calibrate("torch", "numpy", normal("f4", 99), "sum", draws=30, fresh_draws=30) for _ in "12"
    )
    assert first.to_dict() == second.to_dict()


@given(st.integers(0, 10**6), st.floats(0, 2), st.floats(0, 2))
def test_the_kept_elements_decide_as_all_would(seed, rtol, atol):
    pairs = np.random.default_rng(seed).standard_normal((6, 2, 9))
    evidence = GapTable([Gaps.between(a, e) for a, e in pairs])
    assert evidence.failures(rtol, atol) == sum(not np.allclose(a, e, rtol, atol) for a, e in pairs)


@pytest.mark.parametrize(("factor", "noise"), [(1, 1e-3), (0.99, 0), (0, 0), (0.99, 1e-3)])
def test_few_elements_of_a_large_draw_decide_as_all_would(factor, noise):
    expected, errors = np.random.default_rng(0).standard_normal((2, 50_000))
    actual = (factor * expected + noise * errors).astype("f4")
    evidence = GapTable([Gaps.between(actual, expected)])
    assert evidence.gaps.size < 100
    for rtol, atol in [(1, 0), (0, 1), (1, 1e-3), (1, 1)]:
        needed = (abs(actual - expected) / (atol + rtol * abs(expected))).max()
        assert evidence.needed(rtol, atol) == pytest.approx([needed], 1e-12)


@pytest.mark.parametrize(("failures", "draws"), [(0, 2000), (3, 2000), (5, 20)])
def test_the_bound_is_the_binomial_one(failures, draws):
    p = mpmath.mpf(rate_bound(failures, draws))
    chance = sum(mpmath.binomial(draws, k) * p**k * (1 - p) ** (draws - k) for k in range(failures + 1))
    assert float(chance) == pytest.approx(0.05)


def test_rounding_up_to_two_digits():
    assert [round_up(x) for x in (1.201e-7, 1.2e-7, 9.91, 0.0)] == [1.3e-7, 1.2e-7, 10, 0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"false_alarm": 0}, "false_alarm"),
        ({"draw": np.ones(3)}, "draw must be a function"),
        ({"draw": lambda: 1}, "TypeError"),
        ({"draw": lambda rng: rng.random(3).astype(rng.choice(["f4", "f8"]))}, "mix"),
        ({"actual": lambda x: x}, "shapes differ"),
        ({"actual": lambda x: np.nan}, "No tolerance passes"),
        ({"actual": lambda x: 1 / 0}, "ZeroDivisionError"),
        ({"actual": np.float64(1)}, "run on new inputs"),
    ],
)
def test_no_tolerance_is_made_up(options, cause):
    with pytest.raises(us.UlpscopeError, match=cause):
        us.calibrate(
            **{"actual": "numpy", "expected": "torch", "draw": matrices, "op": "sum", "draws": 10, **options}
        )


@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_a_rare_bug_that_only_the_fresh_draws_show_is_blamed(factor):
    def rare(x):
        return x.sum() * (factor if x[0] < 0.002 else 1)

    t = us.calibrate(rare, "numpy", lambda rng: (rng.random(16),), "sum", false_alarm=0.01, draws=10)
    assert (t.culprit, t.stopgap) == ("actual", True)


def test_a_tolerance_around_zeros_says_so():
    t = us.calibrate(np.zeros_like, "exact", normal("f8", 8), "softmax", draws=20, fresh_draws=0)
    assert (t.stopgap, "all zeros" in t.hidden) == (True, True)
    assert "pass all zeros" in t.export("numpy")


def test_a_tolerance_that_passes_zeros_leads_with_that():
    def cancelling(rng):
        x = rng.standard_normal(8)
        return (x - x.mean()).astype("f2")

    t = us.calibrate("numpy", "exact", cancelling, "sum", draws=20, fresh_draws=20)
    assert "pass all zeros" in t.objection and str(t).startswith(f"not recommended, as {t.objection}")
    assert t.export("numpy").startswith(f"# NOT RECOMMENDED: {t.objection}")
    assert t.export("markdown").startswith("**Not recommended:**")


def test_an_unchecked_fit_names_no_rate():
    t = us.calibrate("numpy", "exact", normal("f4", 8), "sum", draws=10, fresh_draws=0)
    assert t.objection == "it is not checked on fresh draws"
    assert "false alarms" not in str(t) + t.export("numpy")


def test_few_draws_fit_neither_too_tight_nor_too_wide():
    rng = np.random.default_rng(0)

    def fits(draws):
        return [fit(GapTable(draws[i : i + 15]), 1e-3) for i in range(0, 600, 15)]

    # Gaps of whole ULPs: most draws tie at one, and one in twenty has two.
    values = rng.uniform(0.5, 1, (600, 16))
    tied = [Gaps.between(y + 2.0**-24 * (1 + (rng.random() < 0.05)), y) for y in values]
    assert max(GapTable(tied).failures(*limits) for limits in fits(tied)) == 0
    # Relative errors of a few percent, whose spread over 15 draws is wide by chance.
    spread = [Gaps.between(y * (1 + rng.normal(0, 0.04)), y) for y in values**20]
    assert not any(GapTable(spread).passes_zeros(*limits) for limits in fits(spread))


def test_the_fit_prefers_a_shape_that_catches_zeros():
    sizes = 1e-10 ** np.arange(21)
    draws = [Gaps.between(sizes * [1.01, *[3] * 20], sizes)] * 100
    rtol, atol = fit(GapTable(draws), 1e-3)
    assert rtol + atol < 0.1


def test_portable_leaves_no_room_for_a_faulty_order():
    t = us.calibrate(
        "torch", "numpy", lambda rng: np.full(50_000, rng.random(), "f4"), "sum", draws=20, fresh_draws=0
    )
    assert t.rtol + t.atol / 25_000 < 2e-5
    assert "themselves faulty" in str(t)


def test_a_narrowed_result_is_named_and_keyed_by_its_inputs():
    t = us.calibrate(lambda x: x.sum().astype("f2"), "exact", normal("f4", 8), "sum", draws=20, fresh_draws=0)
    assert t.dtype == "float32"
    assert "returns float16 for float32 inputs" in t.export("opinfo")


@pytest.mark.parametrize("dtype", ["f8", "c8", "f2", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_planted_ulps_are_real_steps(dtype):
    x = np.random.default_rng(0).uniform(1, 4, 50).astype(dtype)
    planted = {name: y for name, y in plant(x, Inputs.of(x), lambda inputs: None) if name.endswith("ULP")}
    assert "off by 1 ULP" in planted
    for name, y in planted.items():
        assert set(us.ulp_distance(x, y).tolist()) == {int(name.split()[2].replace(",", ""))}


def scaled_sum(x, scale):
    return x.sum() * scale


def running_sum(x, scale):
    return x.cumsum(0)[-1] * scale


def test_a_recording_of_a_function_gets_a_tolerance(tmp_path, python):
    def draw(rng, scale=0.5):
        return {"x": rng.random(40, "f4"), "scale": scale}

    python(us.record(scaled_sum, [running_sum], tmp_path / "r.py", draw=draw, draws=30), "-o", "r.json.gz")
    options = {"recordings": tmp_path / "r.json.gz", "draws": 10, "fresh_draws": 0, "false_alarm": 0.01}
    t = us.calibrate(running_sum, scaled_sum, None, scaled_sum, **options)
    assert (t.draws, t.fresh_draws, t.culprit) == (20, 10, "neither") and "recorded" in t.actual
    us.assert_close(running_sum(**(inputs := draw(np.random.default_rng(7)))), scaled_sum(**inputs), t)
    assert us.calibrate(running_sum, "exact", draw, scaled_sum, **options).draws >= 30
    with pytest.raises(us.UlpscopeError, match="recorded for scaled_sum"):
        us.calibrate(running_sum, "exact", None, running_sum, **options)
    with pytest.raises(us.UlpscopeError, match="with these parameters"):
        us.calibrate(running_sum, "exact", lambda rng: draw(rng, 2), scaled_sum, **options)
