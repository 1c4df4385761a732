import itertools
import math

import flint
import mpmath as mp
import numpy as np
import pytest
from helpers.oracle import rounded, to_mp

import ulpscope as us
from ulpscope._operators.balls import at_precision
from ulpscope._operators.distributions import Cell
from ulpscope._operators.lookup import CATALOGUE, find
from ulpscope._references.exact import OperatorTruth, other_orders
from ulpscope._sides.inputs import Inputs
from ulpscope._sides.resolve import IN_PROCESS, resolve
from ulpscope._sides.side import Outcome
from ulpscope._verdict.grade import measure

pytestmark = pytest.mark.filterwarnings("ignore:reduction", "ignore:When training")
INF, NAN = math.inf, math.nan


def rows(function):
    return lambda x: [function(row) for row in x]


def lse(v):
    return mp.log(sum(map(mp.exp, v)))


def norm(v):
    return mp.sqrt(sum(abs(z) ** 2 for z in v))


def var(x):
    return norm(x.ravel() - x.mean()) ** 2 / x.size


def standard(x):
    return (x - x.mean()) / mp.sqrt(var(x) + 1e-5)


def dft(v, sign=-1):
    return [
        sum(z * mp.expjpi(mp.mpf(2 * sign * j * k) / len(v)) for j, z in enumerate(v)) for k in range(len(v))
    ]


def matrix(x):
    return mp.matrix(x.tolist())


def hermitian(x):
    low = np.tril(x, -1)
    return matrix(low + low.T.conj() + np.diag([mp.re(z) for z in x.diagonal()]))


def attend(q, k, v):
    return [np.array([mp.exp(s - lse(row)) for s in row]) @ v for row in q @ k.T / mp.sqrt(q.shape[1])]


def conv(x, w):
    steps = [n - m + 1 for n, m in zip(x.shape[2:], w.shape[2:], strict=True)]
    y = np.zeros((len(x), len(w), *steps), object)
    for n, o, *at in np.ndindex(y.shape):
        y[(n, o, *at)] = (x[(n, ..., *map(slice, at, np.add(at, w.shape[2:])))] * w[o]).sum()
    return y


def each(function):
    return lambda x, target: np.frompyfunc(function, 2, 1)(x, target).mean()


# Per operator, a shape and the definition on mpmath numbers.
ORACLES = {
    "prod": ((2, 3), np.prod),
    "max": ((2, 3), np.max),
    "min": ((2, 3), np.min),
    "logsumexp": ((2, 3), lambda x: lse(x.ravel())),
    "var": ((2, 3), var),
    "std": ((2, 3), lambda x: mp.sqrt(var(x))),
    "vector_norm": ((2, 3), lambda x: norm(x.ravel())),
    "median": ((2, 3), lambda x: sum(sorted(x.ravel())[2:4]) / 2),
    "cumsum": ((2, 11), rows(lambda v: list(itertools.accumulate(v)))),
    "cumprod": ((2, 11), rows(lambda v: [mp.fprod(v[: n + 1]) for n in range(11)])),
    "logcumsumexp": ((2, 11), rows(lambda v: [lse(v[: n + 1]) for n in range(11)])),
    "sort": ((2, 5), rows(sorted)),
    "topk": ((3, 5), rows(lambda v: [max(v)])),
    "log_softmax": ((2, 5), rows(lambda v: v - lse(v))),
    "layer_norm": ((2, 5), rows(standard)),
    "rms_norm": ((2, 5), rows(lambda v: v / mp.sqrt(norm(v) ** 2 / 5 + 1e-5))),
    "group_norm": ((2, 4, 3), rows(standard)),
    "batch_norm": ((2, 4, 3), lambda x: np.stack([standard(x[:, c]) for c in range(4)], 1)),
    "normalize": ((2, 5), rows(lambda v: v / norm(v))),
    "attention": ((3, 5), attend),
    "conv1d": ((2, 2, 6), conv),
    "conv2d": ((1, 2, 5, 6), conv),
    "conv3d": ((1, 1, 5, 5, 5), conv),
    "linear": ((2, 3), np.matmul),
    "avg_pool2d": ((1, 1, 4, 5), lambda x: x[..., :4].reshape(1, 1, 2, 2, 2, 2).sum((3, 5)) / 4),
    "cdist": ((3, 4), lambda x, y: [[norm(a - b) for b in y] for a in x]),
    "cosine_similarity": (
        (3, 4),
        lambda x, y: [a @ b / norm(a) / norm(b) for a, b in zip(x, y, strict=True)],
    ),
    "mse_loss": ((3, 4), each(lambda x, t: (x - t) ** 2)),
    "cross_entropy": ((3, 4), lambda x, t: sum(b @ (lse(a) - a) for a, b in zip(x, t, strict=True)) / 3),
    "binary_cross_entropy_with_logits": (
        (3, 4),
        each(lambda x, t: -t * mp.log(mp.sigmoid(x)) - (1 - t) * mp.log(1 - mp.sigmoid(x))),
    ),
    "kl_div": ((3, 4), each(lambda x, t: t * mp.log(t / mp.exp(x)))),
    "fft": ((3, 5), rows(dft)),
    "ifft": ((3, 5), rows(lambda v: dft(v / 5, 1))),
    "rfft": ((3, 7), rows(lambda v: dft(v)[:4])),
    "solve": ((3, 3), lambda a, b: (matrix(a) ** -1 * matrix(b)).tolist()),
    "inv": ((3, 3), lambda x: (matrix(x) ** -1).tolist()),
    "det": ((3, 3), lambda x: mp.det(matrix(x))),
    "logdet": ((3, 3), lambda x: mp.log(abs(mp.det(matrix(x))))),
    "cholesky": ((3, 3), lambda x: mp.cholesky(hermitian(x)).tolist()),
    "cholesky_solve": (
        (3, 3),
        lambda b, factor: ((matrix(np.tril(factor)) * matrix(np.tril(factor)).H) ** -1 * matrix(b)).tolist(),
    ),
    "pinv": ((4, 2), lambda x: ((matrix(x).H * matrix(x)) ** -1 * matrix(x).H).tolist()),
    "diff": ((3, 5), lambda x: x[:, 1:] - x[:, :-1]),
    "unfold_axis": ((3, 5), rows(lambda v: list(itertools.pairwise(v)))),
    "matrix_power": ((3, 3), lambda x: x @ x),
    "eigvalsh": ((4, 4), lambda x: list(mp.eigh(hermitian(x), eigvals_only=True))),
    "svdvals": ((4, 3), lambda x: list(mp.svd(matrix(x), compute_uv=False))),
}


def drawn(op, dtype="float64", seed=0):
    return Cell(ORACLES[op.name][0], dtype, "normal", 1.0).inputs(op, np.random.default_rng(seed))


def forms(name):
    return CATALOGUE[name], *CATALOGUE[name].variants


def grade(op, backend, inputs, **params):
    accuracy = us.diagnose(backend, "exact", inputs, op.name, **params).actual
    return accuracy.grade if accuracy.status == "ok" else accuracy.reason


@pytest.mark.parametrize("name", ORACLES)
def test_exact_forms_match_their_definitions_and_other_orders_are_sound(name):
    op = CATALOGUE[name]
    for dtype in ("float64", "float32", *["complex128", "complex64"] * op.complex_inputs):
        truth = OperatorTruth(op, inputs := drawn(op, dtype))
        with mp.workprec(300):
            expected = rounded(ORACLES[name][1](*map(to_mp, inputs)), truth.dtype)
        assert truth.rounded().certified
        np.testing.assert_allclose(truth.rounded().value, expected, rtol=0, atol=1e-70, err_msg=dtype)
        for order in op.orders:
            assert order(*inputs, **op.params).dtype == truth.dtype
        assert {measure("", Outcome(y), truth).grade for y in other_orders(op, inputs)} == {"sound"}


@pytest.mark.parametrize("name", ORACLES)
def test_parameters_and_variants_mean_what_the_libraries_mean(name):
    backend = "numpy" if name == "median" else "torch"
    for op in forms(name):
        settings = [{key: value} for key, values in op.choices.items() for value in values[1:]]
        for params in ({}, *settings, {key: values[-1] for key, values in op.choices.items()}):
            if op.bind(params).spelling(backend) and not (params.get("causal") and "mask" in op.inputs):
                assert grade(op, backend, drawn(op), **params) == "sound", params


@pytest.mark.parametrize("backend", sorted(set(IN_PROCESS) - {"torch"}))
def test_every_spelling_is_sound(backend):
    pytest.importorskip(backend)
    ops = [op for name in ORACLES for op in forms(name) if op.spelling(backend)]
    if backend == "numpy" and np.__version__.startswith("1."):
        ops = [op for op in ops if op.name not in ("pinv", "svdvals", "vector_norm")]
    grades = {(op.name, op.inputs): grade(op, backend, drawn(op, "float32")) for op in ops}
    assert {key: found for key, found in grades.items() if found != "sound"} == {}


@pytest.mark.parametrize("name", [*ORACLES, "softmax"])
def test_wide_balls_enclose_every_result(name):
    rng, op = np.random.default_rng(1), CATALOGUE[name]
    inputs = drawn(CATALOGUE["sort"] if name == "softmax" else op)
    delicate = name in (
        "solve",
        "inv",
        "logdet",
        "cholesky",
        "cholesky_solve",
        "pinv",
        "kl_div",
    ) or name.endswith(("_norm", "lize"))
    radius = 2.0**-9 if delicate else 0.25
    ball = np.frompyfunc(flint.arb, 2, 1)
    with at_precision(128):
        wide = op.exact(*(ball(x, radius) for x in inputs))
        for _ in range(4):
            points = op.exact(*(ball(x + rng.choice([-0.99, 0.99], x.shape) * radius, 0) for x in inputs))
            for outer, inner in zip(wide.flat, points.flat, strict=True):
                assert flint.acb(outer).is_finite()
                assert flint.acb(outer).contains(flint.acb(inner))


@pytest.mark.parametrize("backend", ["numpy", "scipy", "torch", "paddle"])
def test_every_operator_runs_at_its_default_shapes(backend):
    pytest.importorskip(backend)
    if backend == "numpy" and np.__version__.startswith("1."):
        pytest.skip("NumPy 1 lacks some of the operators")
    for op in (op for op in CATALOGUE.values() if op.spelling(backend) and not op.elementwise):
        for shape in op.shapes:
            inputs = Cell(shape, "float32", "uniform", 1.0).inputs(op, np.random.default_rng(0))
            run = resolve(backend, op).run(Inputs.of(inputs))
            assert run.status == "ok", (op.name, shape, run.reason)
            assert run.value.shape == op.check([x.shape for x in inputs], ()), (op.name, shape)


def test_a_wide_ball_below_the_largest_middle_can_still_be_the_largest():
    x = np.array([flint.arb(1), flint.arb(0, 5)])
    assert CATALOGUE["max"].exact(x).item().contains(5)
    assert find("vector_norm").exact(x, ord=INF).item().contains(5)
    assert all(find("vector_norm").exact(x, ord=0).item().contains(n) for n in (1, 2))
    assert CATALOGUE["softmax"].exact(np.array([flint.arb(0), -INF]), axis=-1).tolist() == [1, 0]


def test_special_values():
    masked = [0.0, -INF]
    for name, inputs, params, expected in [
        ("softmax", [masked], {}, [1, 0]),
        ("log_softmax", [masked], {}, masked),
        ("log_softmax", [[-INF, -INF]], {}, [NAN, NAN]),
        ("logsumexp", [[masked, [-INF, -INF], [INF, 1], [NAN, 1]]], {"axis": 1}, [0, -INF, INF, NAN]),
        ("logsumexp", [[1e300, 1e300]], {}, 1e300),
        ("logsumexp", [[]], {}, -INF),
        ("logcumsumexp", [[-INF, -INF, 2.0, INF, 1.0]], {}, [-INF, -INF, 2, INF, INF]),
        ("max", [[masked, [-INF, -INF], [NAN, 1]]], {"axis": 1}, [0, -INF, NAN]),
        ("max", [[2**62 + 1, 2**62]], {}, 2**62 + 1),
        ("sort", [[INF, 1.0, -INF]], {}, [-INF, 1, INF]),
        ("median", [[[INF, 1, 2], [NAN, 1, 2]]], {"axis": 1}, [2, NAN]),
        ("prod", [[[INF, -2], [INF, 0]]], {"axis": 1}, [-INF, NAN]),
        ("cumprod", [[3**19, 3**19]], {}, [3**19, 3**38]),
        ("cumsum", [[1.0, INF, -INF]], {}, [1, INF, NAN]),
        ("var", [[[0.1, 0.1, 0.1], [INF, 1, 1]]], {"axis": 1}, [0, NAN]),
        ("vector_norm", [[3e300, 0.0]], {}, 3e300),
        ("vector_norm", [[3.0, 0.0]], {"ord": -1.5}, 0),
        ("vector_norm", [[3.0, -INF]], {"ord": 2.5}, INF),
        ("normalize", [[0.0, 0.0]], {}, [0, 0]),
        ("attention", [[[0.3] * 3] * 2] * 2 + [[[2.0], [4.0]], [masked, [0.0, 0.0]]], {}, [[2], [3]]),
        ("cross_entropy", [[masked, masked], [0, 1]], {"reduction": "none"}, [0, INF]),
        ("kl_div", [[-1.0, -2.0], [0.0, 1.0]], {"reduction": "none"}, [0, 2]),
        ("logdet", [np.arange(25.0).reshape(5, 5)], {}, -INF),
        ("logdet", [np.arange(25.0).reshape(5, 5) * (1 + 3j)], {}, -INF),
        ("det", [np.zeros((0, 0))], {}, 1),
        ("pinv", [[[2.0, 0, 0], [0, 4, 0]]], {}, [[0.5, 0], [0, 0.25], [0, 0]]),
        ("diff", [[1.0], [4.0, 9.0], [16.0]], {"n": 2}, [2, 2]),
        ("clip", [[NAN, INF, -INF, 0.3, 2]], {"min": -0.1, "max": 0.7}, [NAN, 0.7, -0.1, 0.3, 0.7]),
        ("clip", [[INF, -1]], {"min": 0, "max": None}, [INF, 0]),
        ("nan_to_num", [np.float16([NAN, INF, -INF, 3])], {"nan": 2, "neginf": -1}, [2, 65504, -1, 3]),
        ("copysign", [[1.5, -2, INF, 3], [-0.0, 0.0, -1, -INF]], {}, [-1.5, 2, -INF, -3]),
        ("equal", [[NAN, INF, 0.0, 1], [NAN, INF, -0.0, 2]], {}, [False, True, True, False]),
        ("equal", [[1 + 1j, 1 + 2j], [1 + 1j]], {}, [True, False]),
        ("eigvalsh", [np.ones((6, 6)) + np.eye(6)], {}, [1, 1, 1, 1, 1, 7]),
        ("eigvalsh", [np.zeros((3, 3))], {}, [0, 0, 0]),
        ("svdvals", [np.ones((4, 9))], {}, [6, 0, 0, 0]),
        ("matrix_power", [[[1, 1], [1, 0]]], {"n": 2}, [[2, 1], [1, 1]]),
    ]:
        reference = us.exact(name, *map(np.array, inputs), **params)
        assert reference.certified, (name, inputs)
        np.testing.assert_array_equal(reference.value, expected, name)


def test_what_has_no_result_is_not_certified():
    for name, *inputs in [
        ("inv", np.ones((3, 3))),
        ("cholesky", -np.eye(2)),
        ("pinv", np.ones((3, 2))),
        ("pinv", np.diag([1, 1e-16])),
        ("eigvalsh", np.full((2, 2), NAN)),
        ("svdvals", np.full((2, 2), INF)),
        ("cross_entropy", np.ones((2, 2)), np.array([0, -7])),
    ]:
        assert not us.exact(name, *inputs).certified, name


def test_zeros_for_a_fully_masked_row_are_not_blamed():
    inputs = (*[np.ones((2, 2))] * 3, np.array([[0, -INF], [-INF, -INF]]))
    assert us.diagnose(np.array([[1.0, 1], [0, 0]]), "exact", inputs, "attention").culprit == "undecided"


def test_fill_in_excuses_a_sparse_determinant_but_not_a_wrong_one():
    rng = np.random.default_rng(0)
    for dtype in ("float64", "float32") * 75:
        x = rng.standard_normal((5, 5)) * (rng.random((5, 5)) < 0.45) * 10.0 ** rng.integers(-3, 1, (5, 5))
        assert grade(CATALOGUE["det"], "torch", x.astype(dtype)) == "sound"
    x = rng.standard_normal((5, 5))
    assert us.diagnose(np.linalg.det(x) * (1 + 1e-12), "exact", x, "det").culprit == "actual"


def test_groups_labels_and_stacks():
    normal = np.random.default_rng(2).standard_normal
    for name, inputs, params in [
        ("conv2d", (normal((2, 4, 5, 5)), normal((6, 2, 2, 3)), normal(6)), {"groups": 2, "stride": (2, 1)}),
        ("cross_entropy", (normal((3, 4)) * 30, np.array([3, 0, 1])), {"reduction": "none"}),
        ("attention", (normal((2, 3, 4)), normal((2, 5, 4)), normal((2, 5, 2))), {"causal": True}),
        ("solve", (normal((2, 3, 3)), normal(3)), {}),
        ("svdvals", (normal((2, 2, 4)),), {}),
    ]:
        assert grade(CATALOGUE[name], "torch", inputs, **params) == "sound", name


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,ij->j", [(3, 2), (1, 2)]),
        ("b h i, ...i -> ...h b", [(2, 3, 4), (2, 1, 4)]),
        ("jii", [(2, 3, 3)]),
        ("bA,Ac,", [(2, 3), (3, 2), ()]),
        ("...ab,...ba,a,b", [(2, 2, 3), (3, 2), (2,), (3,)]),
        ("ij,jk", [(2, 0), (0, 3)]),
    ],
)
def test_einsum_is_numpys_on_whole_numbers(equation, shapes):
    inputs = [np.asarray(np.random.default_rng(5).integers(-99, 99, shape)) for shape in shapes]
    reference = us.exact("einsum", *inputs, equation=equation)
    assert reference.certified
    np.testing.assert_array_equal(reference.value, np.einsum(equation, *inputs), strict=True)


def test_a_volume_is_sampled_with_trilinear_weights():
    x, grid = np.random.default_rng(6).random((1, 1, 2, 2, 2)), np.array([0.1, -0.7, 0.4])
    with mp.workprec(300):
        w, h, d = ([(1 - g) / 2, (1 + g) / 2] for g in to_mp(grid))
        value = sum(to_mp(x)[0, 0, i, j, k] * d[i] * h[j] * w[k] for i, j, k in np.ndindex(2, 2, 2))
        assert us.exact("grid_sample", x, grid.reshape(1, 1, 1, 1, 3)).value == rounded([value], x.dtype)


def test_a_small_transform_is_not_excused_by_a_large_one_beside_it():
    x = np.random.default_rng(3).random((8, 2)) * [1, 1e-12]
    y = np.fft.fft(x, axis=0) * [1, 1 + 1e-9]
    assert us.diagnose(y, "exact", x, "fft", axis=0).culprit == "actual"


def test_distances_through_a_matrix_product_are_at_fault():
    x, y = np.random.default_rng(4).random((2, 26, 2)) + 100
    assert us.diagnose("torch", "scipy", (x, y), "cdist").culprit == "actual"


def test_an_unknown_reference_is_not_taken_for_nan():
    x = np.array([[1.0, 2], [2, 4], [3, 6]])
    assert "unknown for 6 elements of expected, so this is undecided" in str(
        us.compare(np.linalg.pinv(x), us.exact("pinv", x))
    )
    assert "ULP from exact" not in str(us.diagnose("numpy", "exact", (x,), op="pinv"))
    with pytest.raises(us.UlpscopeError, match="truth values"):
        us.exact("diff", np.array([True, False]))
