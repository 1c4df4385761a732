"""Pairs of functions that have no reference, judged by perturbing their inputs."""

import mpmath
import numpy as np
import pytest
from scipy import interpolate, linalg, signal, special

import ulpscope as us
from ulpscope._arrays.formats import DTYPES, widen
from ulpscope._references.perturbation import RUNS, _moved

RNG = np.random.default_rng(0)
NOISE, GRID, PLACES = RNG.standard_normal(400), np.linspace(0, 1, 12), np.linspace(0.05, 0.95, 30)
SECTIONS = signal.butter(6, 0.01, output="sos")
POLYNOMIALS = signal.sos2tf(SECTIONS)


def direct_form(x):
    return signal.lfilter(*POLYNOMIALS, x)


def in_sections(x):
    return signal.sosfilt(SECTIONS, x)


def by_qr(a, b):
    q, r = linalg.qr(a)
    return linalg.solve_triangular(r, q.T @ b)


def by_lu(a, b):
    return linalg.lu_solve(linalg.lu_factor(a), b)


def spline(ends):
    return lambda y: interpolate.CubicSpline(GRID, y, bc_type=ends)(PLACES)


def answer(*arguments, **keywords):
    verdict = us.diagnose(*arguments, **keywords)
    return verdict.culprit, verdict.cause


def test_the_noisy_filter_is_blamed_even_as_the_definition():
    with mpmath.workdps(40):
        y = list(map(mpmath.mpf, NOISE))
        for b0, b1, b2, _, a1, a2 in SECTIONS.tolist():
            x, y = [0, 0, *y], [0, 0]
            for n in range(2, len(x)):
                y.append(b0 * x[n] + b1 * x[n - 1] + b2 * x[n - 2] - a1 * y[-1] - a2 * y[-2])
            y = y[2:]
    errors = [np.abs(each(NOISE) - np.array(y, float)).max() for each in (direct_form, in_sections)]
    assert errors[0] > 1e5 * errors[1]
    for op in (None, in_sections, direct_form):
        assert answer(direct_form, in_sections, NOISE, op=op) == ("actual", "precision_loss")
    verdict = us.diagnose(in_sections, direct_form, NOISE)
    assert verdict.culprit == "expected"
    assert "perturbed inputs" in verdict.reference
    assert "rounding noise is" in verdict.expected.reason


def test_two_stable_solvers_on_a_hilbert_matrix_are_cleared():
    assert answer(by_lu, by_qr, (linalg.hilbert(10), NOISE[:10])) == ("neither", "ill_conditioned")


def test_a_solver_is_not_blamed_beside_a_regularized_one():
    def ridge(a, b):
        return by_lu(a + 1e-8 * np.eye(11), b)

    assert answer(ridge, by_lu, (linalg.hilbert(11), linalg.hilbert(11).sum(1)))[0] == "undecided"


def test_a_gap_that_stays_put_is_another_formula():
    natural, meant = spline("natural"), spline("not-a-knot")
    assert answer(natural, meant, NOISE[:12]) == ("undecided", "different_formula")
    assert answer(meant, natural, NOISE[:12], op=meant) == ("expected", "different_formula")


def test_a_result_too_coarse_for_short_steps_loses_digits():
    def from_the_other_tail(x):
        return 1 - special.gammainc(2.5, x)

    x = RNG.uniform(15, 30, 50)
    assert answer(from_the_other_tail, lambda x: special.gammaincc(2.5, x), x) == ("actual", "precision_loss")


def test_two_unstable_sides_are_not_cleared():
    numerator, denominator = POLYNOMIALS

    def poles_first(x):
        return signal.lfilter(numerator, [1.0], signal.lfilter([1.0], denominator, x))

    assert answer(direct_form, poles_first, NOISE)[0] == "undecided"
    assert answer(direct_form, lambda x: direct_form(x) / 3 * 3, NOISE)[0] == "undecided"


@pytest.mark.parametrize("other", [in_sections, "exact", direct_form(NOISE)], ids=["same", "exact", "stored"])
def test_without_a_second_function_nothing_is_decided(other):
    verdict = us.diagnose(in_sections, other, NOISE)
    assert (verdict.culprit, verdict.cause) == ("undecided", "undecided")
    assert any("perturbing the inputs cannot tell" in note for note in verdict.notes)


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_steps_are_exact_and_keep_symmetry(dtype):
    x = RNG.standard_normal((30, 30))
    x = (x + x.T).astype(DTYPES[dtype])
    line = np.array([widen(_moved(x, 0, 10, position)) for position in range(RUNS + 1)])
    assert (line[0] == widen(x)).all()
    assert (line[1] != line[0]).all()
    assert not np.diff(line, 2, axis=0).any()
    assert (line == line.swapaxes(1, 2)).all()
