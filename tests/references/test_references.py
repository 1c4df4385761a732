import ml_dtypes
import mpmath
import numpy as np
import pytest
from helpers.oracle import LAYOUTS, dtype_of, rounded, to_mp

import ulpscope as us

INF, NAN = np.inf, np.nan


@pytest.fixture(autouse=True)
def precision():
    with mpmath.workprec(500):
        yield


def sample(shape, name, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if "complex" in name else 0)
    return x.astype(dtype_of(name))


def check(reference, truth, dtype):
    assert reference.certified
    assert (reference.value.dtype, reference.value.shape) == (dtype, np.shape(truth))
    want = rounded(truth, dtype)
    np.testing.assert_array_equal(reference.value.astype(want.dtype), want)


ALL = [*LAYOUTS, "complex64", "complex128"]


@pytest.mark.parametrize("name", ALL)
def test_matrix_exp(name):
    x = sample((2, 2, 3, 3), name)
    truth = [[mpmath.expm(mpmath.matrix(m.tolist())).tolist() for m in row] for row in to_mp(x)]
    check(us.exact("matrix_exp", x), truth, x.dtype)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize(
    "shapes", [((3, 7), (7, 2)), ((7,), (7,)), ((2, 1, 2, 3), (2, 3, 2)), ((3,), (2, 3, 2))]
)
def test_matmul(name, shapes):
    x, y = (sample(shape, name, seed) for seed, shape in enumerate(shapes))
    check(us.exact("matmul", x, y), to_mp(x) @ to_mp(y), x.dtype)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2)])
@pytest.mark.parametrize("keepdims", [False, True])
def test_sum_and_mean(name, axis, keepdims):
    x = sample((3, 2, 3), name)
    total = to_mp(x).sum(axis, keepdims=keepdims)
    check(us.exact("sum", x, axis=axis, keepdims=keepdims), total, x.dtype)
    check(us.exact("mean", x, axis=axis, keepdims=keepdims), total / (x.size // np.size(total)), x.dtype)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("axis", [0, -1])
def test_softmax(name, axis):
    x = (sample((3, 6), "float64") * 30).astype(dtype_of(name))
    powers = np.vectorize(mpmath.exp)(to_mp(x))
    check(us.exact("softmax", x, axis=axis), powers / powers.sum(axis, keepdims=True), x.dtype)


def test_rounds_once_where_float64_would_round_twice():
    assert us.exact("sum", np.float32([1, 2**-24, 2**-100])).value == np.float32(1 + 2**-23)
    assert us.exact("sum", np.array([1, 2**-8, 2**-100], ml_dtypes.bfloat16)).value == 1 + 2**-7


def test_precision_rises_until_the_rounding_is_decided():
    cancelling = us.exact("sum", np.array([1e308, 5e-324, -1e308]))
    assert (cancelling.value, cancelling.certified) == (5e-324, True)
    assert us.exact("matmul", np.array([1e300, 1.0, 1e300]), np.array([1e300, 3.0, -1e300])).value == 3
    zero = us.exact("matrix_exp", np.array([[1.0, -1], [1, -1]]))
    assert (zero.value.tolist(), zero.certified) == ([[2, -1], [1, 0]], True)


@pytest.mark.parametrize(
    ("op", "x", "want"),
    [
        ("sum", [INF, 1e308, -1e308], INF),
        ("sum", [-1e308, -1e308, INF], INF),
        ("sum", [INF, -INF], NAN),
        ("sum", [1e308, 1e308], INF),
        ("sum", [-0.0, -0.0], -0.0),
        ("sum", [-1.0, 1.0], 0.0),
        ("sum", [], 0.0),
        ("mean", [], NAN),
        ("mean", [1e308, 1e308], 1e308),
        ("mean", [-5e-324, 0, 0], -0.0),
        ("softmax", [-INF, 0, 0], [0, 0.5, 0.5]),
        ("softmax", [-1e308, 1e308], [0.0, 1.0]),
        ("softmax", [-INF, -INF], [NAN, NAN]),
        ("softmax", [NAN, 0], [NAN, NAN]),
        ("matrix_exp", [[-INF]], [[0.0]]),
        ("matrix_exp", 0.0, 1.0),
        ("matrix_exp", [[1000, 0], [0, -1000]], [[INF, 0], [0, 0]]),
        ("matrix_exp", np.zeros((0, 3, 3)), np.zeros((0, 3, 3))),
    ],
)
def test_special_values(op, x, want):
    reference, want = us.exact(op, np.array(x, float)), np.array(want, float)
    assert reference.certified
    np.testing.assert_array_equal(reference.value, want, strict=True)
    assert (np.signbit(reference.value) == np.signbit(want))[~np.isnan(want)].all()


def test_an_infinity_reaches_only_its_own_row():
    reference = us.exact("matmul", np.array([[INF, 1], [2, 3]]), np.array([[1.0, 0], [1, 1]]))
    assert reference.certified
    np.testing.assert_array_equal(reference.value, [[INF, NAN], [5, 3]])


def test_what_cannot_be_proven_is_not_certified():
    reference = us.exact("matrix_exp", np.array([[INF, 1], [1, 1]]))
    assert (reference.certified, reference.undecided) == (False, 4)
    assert "not certified" in str(reference)


def test_integers():
    assert int(us.exact("sum", np.array([2**53, 1])).value) == 2**53 + 1
    assert us.exact("mean", np.int32([2**31 - 1] * 2)).value == 2**31 - 1
    with pytest.raises(us.UlpscopeError, match="does not fit int64"):
        us.exact("sum", np.array([2**62, 2**62]))


@pytest.mark.parametrize(
    ("arguments", "params", "cause"),
    [
        (("matrix_ex", np.eye(2)), {}, "Did you mean 'matrix_exp'"),
        (("matrix_exp", np.ones((2, 3))), {}, "same length"),
        (("matmul", np.eye(2)), {}, "takes 2"),
        (("matmul", np.eye(2), np.eye(3)), {}, "inner lengths"),
        (("sum", np.eye(2)), {"axis": 2}, "no axis"),
        (("sum", np.eye(2)), {"dim": 0}, "Unknown sum parameter"),
        (("softmax", np.ones(2, complex)), {}, "complex"),
        (("matrix_exp", np.eye(2000)), {}, "limit"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, params, cause):
    with pytest.raises(us.UlpscopeError, match=cause):
        us.exact(*arguments, **params)
