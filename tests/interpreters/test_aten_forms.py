"""Replays of ATen's operations, against definitions in mpmath and SciPy."""

import mpmath
import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import torch
import torch.nn.functional as F
from helpers.oracle import to_mp

from ulpscope._common.errors import NoReference
from ulpscope._interpreters.exact_arithmetic import Budget
from ulpscope._interpreters.generic_forms import linear
from ulpscope._interpreters.torch import call_exact
from ulpscope._operators.balls import at_precision, balls_of

X, Y = np.random.default_rng(1).standard_normal((2, 4, 4))
INDEX = torch.tensor([2, 0, 2, 2])
S = torch.special


def replayed(function, *arrays):
    with at_precision(200):
        tensors = [torch.tensor(x) for x in arrays]
        return call_exact(lambda x: function(*x), tensors, arrays, balls_of(arrays), Budget()).astype(float)


def each(function):
    return np.vectorize(function, otypes=[object])


def full_convolution(x, y):
    out = np.zeros((7, 7), object)
    for (i, j), value in np.ndenumerate(x):
        out[i : i + 4, j : j + 4] += value * y
    return out


# The function, and its definition on arrays of mpmath numbers.
DEFINED = {
    "avg_pool": (lambda x, y: F.avg_pool1d(x, 3, 1), lambda x, y: (x[:, :2] + x[:, 1:3] + x[:, 2:]) / 3),
    "interpolate": (
        lambda x, y: F.interpolate(x[None, :, :2], 4, mode="linear", align_corners=True)[0],
        lambda x, y: x[:, :1] + (x[:, 1:2] - x[:, :1]) * np.arange(4) / 3,
    ),
    "conv_transpose": (
        lambda x, y: F.conv_transpose2d(x[None], y[None, None], y[0, :1])[0],
        lambda x, y: full_convolution(x, y) + y[0, 0],
    ),
    "scatter_prod": (
        lambda x, y: x[0].scatter_reduce(0, INDEX, y[0], "prod"),
        lambda x, y: x[0] * [y[0, 1], 1, y[0, 0] * y[0, 2] * y[0, 3], 1],
    ),
    "cummax": (lambda x, y: (x / y).cummax(1).values, lambda x, y: np.maximum.accumulate(x / y, 1)),
    "leaky_relu_": (lambda x, y: F.leaky_relu_(x / y), lambda x, y: np.maximum(x / y, x / y * 0.01)),
    "rad2deg": (lambda x, y: x.rad2deg(), lambda x, y: each(mpmath.degrees)(x)),
    "logaddexp2": (torch.logaddexp2, each(lambda x, y: mpmath.log(2**x + 2**y, 2))),
    "igamma": (
        lambda x, y: torch.igamma(x.abs(), y.abs()),
        each(lambda x, y: mpmath.gammainc(abs(x), 0, abs(y), regularized=True)),
    ),
    "bessel_k": (
        lambda x, y: S.scaled_modified_bessel_k1(x[0].abs()),
        lambda x, y: [mpmath.besselk(1, z) * mpmath.exp(z) for z in abs(x[0])],
    ),
    "polynomials": (
        lambda x, y: S.hermite_polynomial_he(x, 4) + S.shifted_chebyshev_polynomial_v(y, 2),
        lambda x, y: x**4 - 6 * x**2 + 3 + 16 * y**2 - 20 * y + 5,
    ),
}


@pytest.mark.parametrize("name", DEFINED)
def test_a_form_is_correctly_rounded(name):
    function, definition = DEFINED[name]
    with mpmath.workprec(200):
        wanted = np.array(definition(to_mp(X), to_mp(Y)), float)
    np.testing.assert_array_equal(replayed(function, X, Y), wanted)


def convolution_gradients(x, y):
    x, y = x[None].requires_grad_(), y[None, None, :3, :3].requires_grad_()
    dx, dy = torch.autograd.grad(F.conv2d(x, y).square().sum() / 2, (x, y))
    return torch.cat([dx.ravel(), dy.ravel()])


def gradients_by_scipy(x, y):
    out = scipy.signal.correlate(x, y[:3, :3], "valid")
    return np.append(scipy.signal.convolve(out, y[:3, :3]), scipy.signal.correlate(x, out, "valid"))


AS_IN_SCIPY = {
    "lu": (lambda x, y: torch.stack(torch.linalg.lu(x)), lambda x, y: scipy.linalg.lu(x)),
    "lu_solve": (
        lambda x, y: torch.linalg.lu_solve(*torch.linalg.lu_factor(x), y, left=False, adjoint=True),
        lambda x, y: y @ np.linalg.inv(x.T),
    ),
    "solve_triangular": (
        lambda x, y: torch.linalg.solve_triangular(x, y, upper=True, unitriangular=True),
        lambda x, y: scipy.linalg.solve_triangular(x, y, unit_diagonal=True),
    ),
    "cholesky_solve": (
        lambda x, y: y.cholesky_solve(x, upper=True),
        lambda x, y: scipy.linalg.cho_solve((x, False), y),
    ),
    "irfft": (
        lambda x, y: torch.fft.irfft2(torch.complex(x, y), (4, 7), norm="ortho"),
        lambda x, y: np.fft.irfft2(x + 1j * y, (4, 7), norm="ortho"),
    ),
    "convolution_backward": (convolution_gradients, gradients_by_scipy),
}


@pytest.mark.parametrize("name", AS_IN_SCIPY)
def test_a_form_agrees_with_scipy(name):
    function, oracle = AS_IN_SCIPY[name]
    np.testing.assert_allclose(replayed(function, X, Y), oracle(X, Y), rtol=1e-11, atol=1e-13)


def test_a_step_without_a_form_matters_only_if_it_is_used():
    assert np.array_equal(replayed(lambda x: [S.airy_ai(x).exp(), -x][1], X), -X)
    for used in (lambda x: S.airy_ai(x).exp() + x, lambda x: x * len((S.airy_ai(x) > 0).nonzero())):
        with pytest.raises(NoReference, match="special_airy_ai has no exact form"):
            replayed(used, X)


@pytest.mark.parametrize("run", [np.max, lambda x: x.sum() + 1, lambda x: x * np.e])
def test_only_sums_with_simple_fractions_pass_for_linear(run):
    with pytest.raises(TypeError):
        linear(run, balls_of([X]), Budget())
