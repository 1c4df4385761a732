"""Rank, comparisons, unfold and grid_sample against independent oracles, and their verdicts."""

import itertools
import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers.catalogue import SETTINGS
from helpers.oracle import dtype_of, nearest, to_mp

import ulpscope as us

each_setting = pytest.mark.parametrize(
    "params", SETTINGS, ids=lambda params: "-".join(map(str, params.values()))
)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_rank_against_mpmath(dtype):
    rng = np.random.default_rng(0)
    for m, n, rank in itertools.product((1, 3, 4), (2, 4), (1, 2)):
        left, right = (
            rng.standard_normal(shape) * (1 + 1j * rng.random(shape) * ("c" in dtype))
            for shape in ((m, rank), (rank, n))
        )
        x = (left @ right if "c" in dtype else (left @ right).real).astype(dtype)
        with mpmath.workprec(400):
            values = list(mpmath.svd(mpmath.matrix(to_mp(x).tolist()), compute_uv=False))
            eps = float(np.finfo(dtype).eps)
            for params, threshold in [
                ({}, max(values) * eps * max(m, n)),
                ({"rtol": eps / 50}, max(values) * (eps / 50)),
                ({"tol": 0.7}, 0.7),
                ({"atol": 0.3, "rtol": 0.4}, max(0.3, 0.4 * max(values))),
            ]:
                assert us.exact("matrix_rank", x, **params).value == sum(s > threshold for s in values)


@pytest.mark.parametrize(
    ("x", "params", "rank"),
    [
        (np.diag([4.0, 1]), {"rtol": 0.25}, 1),
        (np.diag([4.0, np.nextafter(1, 2)]), {"rtol": 0.25}, 2),
        (np.diag([4.0, 1]), {"tol": 1}, 1),
        (np.diag([1e300, 5e-324]), {"tol": 0}, 2),
        (np.zeros((2, 2)), {}, 0),
        (np.array([[1.0, 0], [1, 1]]), {"hermitian": True}, 1),
        (np.array([[1, 0], [1j, 1]]), {"hermitian": True}, 1),
        (np.zeros((2, 0, 3)), {}, [0, 0]),
    ],
)
def test_rank_at_ties_and_extremes(x, params, rank):
    assert us.exact("matrix_rank", x, **params).value.tolist() == rank


def test_rank_verdicts():
    borderline = np.diag([1, 2.5 * 2.0**-52])
    verdict = us.diagnose(np.array(1), np.array(2), borderline, "matrix_rank")
    assert (verdict.culprit, verdict.cause) == ("neither", "ill_conditioned")
    assert us.diagnose(np.array(1), "numpy", np.diag([1, 1e-12]), "matrix_rank").culprit == "actual"
    assert (
        us.diagnose(np.array(1), np.array(1), np.full((2, 2), np.nan), "matrix_rank").culprit == "undecided"
    )
    frame = us.sweep(
        "matrix_rank",
        ["numpy", "torch"],
        dtypes=["float32", "float64"],
        distributions="near_singular",
        draws=25,
    ).frame
    assert set(frame["grade"]) == {"sound"}


@pytest.mark.parametrize(
    ("x", "rank", "culprit"),
    [
        (np.diag([1.0, 0, 0]), 3, "undecided"),
        (np.ones((20, 20)), 2, "actual"),
        (np.eye(3), True, "actual"),
        (np.diag([1.0, 0]), 1.5, "actual"),
    ],
)
def test_a_wrong_rank_is_never_cleared(x, rank, culprit):
    assert us.diagnose(np.array(rank), "exact", x, "matrix_rank").culprit == culprit


def test_a_threshold_beside_a_large_eigenvalue_blames_nobody():
    x = np.float32([[3.1947422, 0, 0], [0.10021196, -1.8331263, 0], [-0.7262696, 1.4783831, -1.1079355]])
    for rank in (1, 2):
        assert (
            us.diagnose(np.array(rank), "exact", x, "matrix_rank", tol=3.0379174, hermitian=True).culprit
            != "actual"
        )


@pytest.mark.parametrize("padding", ["zeros", "reflection"])
def test_a_coarse_format_does_not_clear_wrong_samples(padding):
    bugs = [
        lambda x, grid: torch.zeros(1, 1, 4, 4).bfloat16(),
        lambda x, grid: F.grid_sample(x, grid, padding_mode=padding, align_corners=False),
    ]
    for seed, bug in itertools.product(range(5), bugs):
        rng = np.random.default_rng(seed)
        inputs = rng.standard_normal((1, 1, 32, 32)), rng.uniform(-1, 1, (1, 4, 4, 2))
        inputs = tuple(x.astype(dtype_of("bfloat16")) for x in inputs)
        assert (
            us.diagnose(us.on("torch", bug), "exact", inputs, "grid_sample", padding_mode=padding).culprit
            != "neither"
        )


def test_comparisons_against_python():
    floats = np.array([-math.inf, -0.0, 0.0, 5e-324, 2.0**53, math.inf, math.nan])
    wholes = np.array([-(2**63), 0, 2**53, 2**53 + 1, 2**63 - 1])
    for x, y in itertools.product((floats, wholes), repeat=2):
        for op, holds in (("greater_than", lambda a, b: a > b), ("greater_equal", lambda a, b: a >= b)):
            reference = us.exact(op, x[:, None], y)
            assert reference.certified
            assert reference.value.tolist() == [[holds(a, b) for b in y.tolist()] for a in x.tolist()]


def test_a_wrong_comparison_gets_a_cause_only_with_evidence():
    x, y = np.array([2**24 + 1, 3, 1]), np.array([2**24, 3, 2])
    as_floats = us.diagnose(lambda x, y: x.astype("f4") > y.astype("f4"), "numpy", (x, y), "greater_than")
    swapped = us.diagnose(lambda x, y: y > x, "numpy", (x, y), "greater_than")
    assert (as_floats.culprit, as_floats.cause) == ("actual", "type_semantics")
    assert (swapped.culprit, swapped.cause) == ("actual", "undecided")


def test_unfold_against_loops():
    x = np.random.default_rng(0).standard_normal((2, 2, 5, 4))
    params = {"kernel_size": (2, 3), "stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (2, 2)])
    windows = [
        padded[:, :, i : i + 2, j : j + 5 : 2].reshape(2, -1) for i in range(0, 6, 2) for j in range(4)
    ]
    assert np.array_equal(us.exact("unfold", x, **params).value, np.stack(windows, -1))


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_one_ulp_in_a_copy_is_a_fault(dtype):
    x = np.random.default_rng(0).random((1, 1, 4, 4)).astype(dtype_of(dtype))
    wrong = us.exact("unfold", x).value.copy()
    wrong.view(f"u{x.itemsize}")[0, 3, 1] += 1
    verdict = us.diagnose(wrong, "torch", x, "unfold")
    assert (verdict.culprit, verdict.actual.worst) == ("actual", (0, 3, 1))
    t = us.calibrate(
        "torch", "exact", lambda rng: rng.random(x.shape).astype(x.dtype), "unfold", draws=10, fresh_draws=0
    )
    assert (t.rtol, t.atol) == (0, 0)


def sampled(image, point, mode, padding_mode, align_corners):
    def weights(g, size):
        c = (Fraction(g) + 1) / 2 * (size - 1) if align_corners else ((Fraction(g) + 1) * size - 1) / 2
        low, high = (0, size - 1) if align_corners else (Fraction(-1, 2), size - Fraction(1, 2))
        while padding_mode == "reflection" and not low <= c <= high:
            c = 2 * (low if c < low else high) - c
        c = c if padding_mode == "zeros" else min(max(c, 0), size - 1)
        return [round(c) == i if mode == "nearest" else max(1 - abs(c - i), 0) for i in range(size)]

    rows, columns = weights(point[1], len(image)), weights(point[0], len(image[0]))
    return sum(a * b * Fraction(image[i][j]) for i, a in enumerate(rows) for j, b in enumerate(columns))


@each_setting
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_grid_sample_against_fractions(params, dtype):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, 1, 3, 4)).astype(dtype)
    grid = (
        np.concatenate([rng.uniform(-4, 4, 40), rng.integers(-12, 12, 60) / 4])
        .reshape(1, 1, -1, 2)
        .astype(dtype)
    )
    wanted = [nearest(dtype, sampled(x[0, 0].tolist(), point, **params)) for point in grid[0, 0].tolist()]
    assert us.exact("grid_sample", x, grid, **params).value.ravel().tolist() == wanted
    assert us.diagnose("torch", "exact", (x, grid), "grid_sample", **params).culprit == "neither"

    def shifted(x, grid):
        return F.grid_sample(x, grid + 0.1, **params)

    assert (
        us.diagnose(us.on("torch", shifted), "exact", (x, grid), "grid_sample", **params).culprit == "actual"
    )


@pytest.mark.parametrize(
    ("position", "result", "culprit", "cause"),
    [
        (0, 30, "neither", "rounding"),
        (0, 20, "neither", "non_unique"),
        (1e-9, 20, "neither", "ill_conditioned"),
        (1e-4, 20, "actual", "undecided"),
        (0, 40, "actual", "undecided"),
        (math.nan, 20, "undecided", "undecided"),
    ],
)
def test_ties_and_jumps(position, result, culprit, cause):
    x, grid = np.array([[[[10, 20, 30, 40]]]], "f4"), np.array([[[[position, 0]]]], "f4")
    given = np.full((1, 1, 1, 1), result, "f4")
    verdict = us.diagnose(given, "exact", (x, grid), "grid_sample", mode="nearest")
    assert (verdict.culprit, verdict.cause) == (culprit, cause)


def test_the_nearest_pixel_may_be_infinite():
    x, grid = np.array([[[[np.inf, np.nan, 3]]]]), np.array([[[[-1.0, 0], [0, 0], [1, 0], [-0.5, 0]]]])
    reference = us.exact("grid_sample", x, grid, mode="nearest")
    assert reference.certified
    np.testing.assert_array_equal(reference.value.ravel(), [np.inf, np.nan, 3, np.inf])
    other = np.array([[[[np.inf, np.nan, 3, np.nan]]]])
    assert us.diagnose(other, "torch", (x, grid), "grid_sample", mode="nearest").cause == "non_unique"
    assert not us.exact("grid_sample", x, grid).certified


@pytest.mark.parametrize(
    ("op", "inputs", "params"),
    [
        ("matrix_rank", [(3,)], {}),
        ("matrix_rank", [(2, 2)], {"tol": 1, "rtol": 1}),
        ("matrix_rank", [(2, 2)], {"tol": "1"}),
        ("unfold", [(1, 1, 2, 2)], {}),
        ("unfold", [(1, 1, 4, 4)], {"stride": 0}),
        ("unfold", [(1, 1, 4, 4)], {"padding": 10**6}),
        ("grid_sample", [(1, 1, 2, 2), (1, 1, 1, 3)], {}),
        ("grid_sample", [(1, 1, 2, 2), (1, 1, 1, 2)], {"mode": "bicubic"}),
    ],
)
def test_bad_cases_are_refused(op, inputs, params):
    with pytest.raises(us.UlpscopeError):
        us.diagnose("torch", "exact", tuple(map(torch.ones, inputs)), op, **params)
