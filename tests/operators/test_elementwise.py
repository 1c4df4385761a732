import math
import runpy
from pathlib import Path

import mpmath as mp
import numpy as np
import pytest
import scipy.special
import torch
from flint import acb, arb
from helpers.oracle import dtype_of, nearest, rounded, to_mp
from helpers.oracle import fraction as as_fraction

import ulpscope as us
from ulpscope._arrays.formats import round_to
from ulpscope._operators.balls import at_precision
from ulpscope._operators.lookup import FAMILIES, find
from ulpscope._sides.side import library

INF, NAN = math.inf, math.nan
NAMES = [
    op.name for family in ("arithmetic", "elementary", "special", "activations") for op in FAMILIES[family]
]
SETTINGS = [(name, {}) for name in NAMES] + [
    ("polygamma", {"n": 0}),
    ("polygamma", {"n": 2}),
    ("softplus", {"beta": 2.5}),
    ("gelu", {"approximate": "tanh"}),
    ("elu", {"alpha": 0.3}),
]


def trunc(x):
    return mp.sign(x) * mp.floor(abs(x))


def gelu(x, approximate):
    if approximate == "none":
        return x * mp.ncdf(x)
    return x / (1 + mp.exp(-2 * mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3)))


# The others have the same name in mpmath.
ORACLES = {
    "add": lambda x, y: x + y,
    "subtract": lambda x, y: x - y,
    "multiply": lambda x, y: x * y,
    "divide": lambda x, y: x / y,
    "pow": mp.power,
    "fmod": lambda x, y: x - trunc(x / y) * y,
    "remainder": lambda x, y: x - mp.floor(x / y) * y,
    "floor_divide": lambda x, y: mp.floor(x / y),
    "maximum": max,
    "minimum": min,
    "negative": lambda x: -x,
    "abs": abs,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / mp.sqrt(x),
    "cbrt": lambda x: mp.sign(x) * mp.cbrt(abs(x)),
    "trunc": trunc,
    "round": mp.nint,
    "angle": mp.arg,
    "exp2": lambda x: mp.power(2, x),
    "log2": lambda x: mp.log(x, 2),
    "logaddexp": lambda x, y: mp.log(mp.exp(x) + mp.exp(y)),
    "xlogy": lambda x, y: x * mp.log(y),
    "sinc": mp.sincpi,
    "erfcx": lambda x: mp.exp(x * x) * mp.erfc(x),
    "erfinv": lambda x: mp.erfinv(x) if abs(x) < 1 else 1j,
    "ndtr": lambda x: mp.erfc(-x / mp.sqrt(2)) / 2,
    "log_ndtr": lambda x: mp.log1p(-mp.ncdf(-x)) if x > 0 else mp.log(mp.ncdf(x)),
    "ndtri": lambda x: mp.sqrt(2) * mp.erfinv(2 * x - 1) if 0 < x < 1 else 1j,
    "lgamma": lambda x: mp.log(abs(mp.gamma(x))),
    "polygamma": lambda x, n: mp.psi(n, x),
    "i0": lambda x: mp.besseli(0, x),
    "i0e": lambda x: mp.besseli(0, x) / mp.exp(abs(x)),
    "i1": lambda x: mp.besseli(1, x),
    "i1e": lambda x: mp.besseli(1, x) / mp.exp(abs(x)),
    "bessel_j0": mp.j0,
    "bessel_j1": mp.j1,
    "bessel_y0": lambda x: mp.bessely(0, x) if x > 0 else 1j,
    "bessel_y1": lambda x: mp.bessely(1, x) if x > 0 else 1j,
    "bessel_j": mp.besselj,
    "logit": lambda x: mp.log(x / (1 - x)),
    "log_sigmoid": lambda x: -mp.log1p(mp.exp(-x)),
    "softplus": lambda x, beta: mp.log1p(mp.exp(beta * x)) / beta,
    "silu": lambda x: x * mp.sigmoid(x),
    "gelu": gelu,
    "mish": lambda x: x * mp.tanh(mp.log1p(mp.exp(x))),
    "elu": lambda x, alpha: x if x > 0 else alpha * mp.expm1(x),
    "relu": lambda x: max(x, 0),
}


@pytest.fixture(autouse=True)
def precise():
    with mp.workprec(200), np.errstate(all="ignore"):
        yield


def oracle(op, *numbers):
    return mp.mpmathify((ORACLES.get(op.name) or getattr(mp, op.name))(*numbers, **op.params))


def same(a, b):
    """Equal, in the sign of zero too."""
    a, b = (np.ascontiguousarray(x, complex).view(float) for x in (a, b))
    return bool(((a == b) & (np.signbit(a) == np.signbit(b)) | np.isnan(a) & np.isnan(b)).all())


def balls(*items):
    return np.array([arb(x) if isinstance(x, int | float) else x for x in items], object)


def exact(name, *items, **params):
    op = find(name, params)
    with at_precision(128):
        return op.exact(*map(balls, items), **op.params)[0]


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128", "complex64"])
def test_exact_results_are_mpmaths(dtype):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    scales = np.array([1e-6, -1e-3, 1, 1, -1, 4, -4, 25, -25, 70, -70][: 7 if dtype.kind == "c" else None])
    for name, params in SETTINGS:
        op = find(name, params)
        if dtype.kind == "c" and not op.complex_inputs:
            with pytest.raises(us.UlpscopeError, match="not defined for complex"):
                us.exact(name, *[np.ones(1, dtype)] * len(op.inputs))
            continue
        turn = np.exp(2j * np.pi * rng.random(scales.size)) if dtype.kind == "c" else 1
        inputs = [(rng.permutation(scales) * rng.random(scales.size) * turn).astype(dtype) for _ in op.inputs]
        found = us.exact(name, *inputs, **params)
        values = [oracle(op, *point) for point in zip(*map(to_mp, inputs), strict=True)]
        outside = [dtype.kind != "c" and value.imag != 0 for value in values]
        assert found.certified, name
        assert found.value.dtype == (np.finfo(dtype).dtype if name in ("abs", "angle") else dtype)
        expected = np.where(outside, NAN, rounded(values, found.value.dtype))
        np.testing.assert_array_equal(found.value, expected, name)


@pytest.mark.parametrize("form", ["float16", "bfloat16"])
def test_narrow_formats_densely(form):
    every = np.arange(2**16, dtype=np.uint16).view(dtype_of(form))
    for name, ufunc in {"round": np.rint, "trunc": np.trunc, "sqrt": np.sqrt, "square": np.square}.items():
        # float64 is wide enough that these round twice without harm.
        x = every[::7]
        assert same(us.exact(name, x).value, round_to(ufunc(x.astype(float)), x.dtype)), name
    x = every[::331]
    x = x[np.isfinite(x.astype(float)) & (np.abs(x.astype(float)) < 200) & (x != 0)]
    for name in ("exp", "tanh", "erfc", "gelu", "softplus"):
        expected = [nearest(form, as_fraction(oracle(find(name), v))) for v in to_mp(x)]
        np.testing.assert_array_equal(us.exact(name, x).value.astype(float), expected, name)


EDGES = np.array([0.0, -0.0, 1, -1, 0.5, -2.5, 3, -4, 1e300, -1e300, INF, -INF, NAN])


def test_edges_follow_ieee_754():
    for op in (*FAMILIES["arithmetic"], *FAMILIES["elementary"]):
        ufunc = next((getattr(np, each) for each in op.aliases if each != "sinc" and hasattr(np, each)), None)
        if ufunc:
            inputs = (EDGES,) if len(op.inputs) == 1 else (EDGES[:, None], EDGES)
            found, expected = us.exact(op.name, *inputs), ufunc(*inputs)
            assert found.certified, op.name
            np.testing.assert_allclose(found.value, expected, 1e-14, err_msg=op.name)
            assert same(found.value[expected == 0], expected[expected == 0]), op.name


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("rsqrt", [0.0, -0.0, -1, INF], [INF, -INF, NAN, 0.0]),
        ("sinc", [0.0, 3, 1e300, INF], [1, 0, 0, 0]),
        ("erfc", [1e10, 1e300, -INF], [0, 0, 2]),
        ("erfcx", [-1e300, INF], [INF, 0]),
        ("erfinv", [-0.0, 1, -1, 1.5], [-0.0, INF, -INF, NAN]),
        ("log_ndtr", [-1e300, -(2.0**100), 50], [-INF, -(2.0**199), -0.0]),
        ("ndtri", [0.0, 0.5, 1, -0.5], [-INF, 0, INF, NAN]),
        ("gamma", [0.0, -0.0, -3, -INF, 5, 1e300], [INF, -INF, NAN, NAN, 24, INF]),
        ("lgamma", [0.0, 1, 2, -3, -INF], [INF, 0, 0, INF, INF]),
        ("digamma", [0.0, -0.0, -3, INF], [-INF, INF, NAN, INF]),
        ("polygamma", [0.0, -3, INF, -(2.0**51) - 0.5], [INF, INF, 0, 9.869604401089358]),
        ("i1", [-0.0, -1e300, -INF], [-0.0, -INF, -INF]),
        ("bessel_y0", [0.0, -1, INF], [-INF, NAN, 0]),
        ("logit", [0.0, 0.5, 1, 2], [-INF, 0, INF, NAN]),
        ("sigmoid", [-INF, -1e300, 1e300, NAN], [0, 0, 1, NAN]),
        ("softplus", [-INF, 1e300, INF], [0, 1e300, INF]),
        ("silu", [-INF, -1e300, -0.0, 5e-324], [-0.0, -0.0, -0.0, 5e-324]),
        ("gelu", [-INF, -1e300, 1e300], [-0.0, -0.0, 1e300]),
        ("elu", [-INF, -0.0, INF], [-1, -0.0, INF]),
        ("relu", [-INF, NAN, INF], [0, NAN, INF]),
    ],
)
def test_poles_and_limits(name, x, expected):
    found = us.exact(name, np.array(x, float))
    assert found.certified
    assert same(found.value, expected), found.value


def test_a_zero_picks_the_side_of_a_branch_cut():
    parts = [(a, zero) for a in (-2.0, -0.5, 0.5, 2.0) for zero in (0.0, -0.0)]
    z = np.array([complex(*pair[::order]) for pair in parts for order in (1, -1)])
    beside = [mp.mpc(*(p or math.copysign(1e-40, p) for p in (each.real, each.imag))) for each in z]
    for name in "sqrt rsqrt log log2 log10 log1p asin acos atan asinh acosh atanh angle pow".split():  # noqa: SIM905
        more = [0.5 + 0.25j] * (name == "pow")
        found = us.exact(name, z, *map(np.array, more))
        assert found.certified, name
        expected = [complex(oracle(find(name), each, *more)) for each in beside]
        np.testing.assert_allclose(found.value, expected, 1e-15, 1e-38, err_msg=name)
    assert not us.exact("log", np.array([0j, complex(INF, 1)]))._decided.any()


def encloses(ball, value):
    if isinstance(ball, float):
        return math.isnan(ball) and value.imag != 0
    parts = [
        arb((int(f.numerator), 1 - f.denominator.bit_length()))
        for f in map(as_fraction, (value.real, value.imag))
    ]
    slack = arb(0, 2.0**-150) * (1 + abs(parts[0]) + abs(parts[1]))
    return not ball.is_finite() or acb(ball).overlaps(acb(parts[0] + slack, parts[1] + slack))


def test_wide_balls_are_enclosed():
    rng = np.random.default_rng(1)
    middles, radii = (
        [0.0, 0.5, 0.5, 1.0, -1.0, 2.5, -3.25, 33.25],
        [2**-3, 2**-30, 0.25, 2**-9, 0.5, 2**-20, 2**-6, 2**-40],
    )
    for name, params in SETTINGS:
        op, informative = find(name, params), 0
        for first in range(len(middles)):
            picks = [first, rng.integers(len(middles))][: len(op.inputs)]
            ball = exact(name, *(arb(middles[i], radii[i]) for i in picks), **params)
            informative += not isinstance(ball, float) and ball.is_finite()
            for end in (-1, 1):
                point = [mp.mpf(middles[i]) + end * (-1) ** n * radii[i] for n, i in enumerate(picks)]
                assert encloses(ball, oracle(op, *point)), (name, point, ball)
        assert informative, name
        if op.complex_inputs:
            for a, b in ((-2, 0), (2, 0), (0, 2), (0, -2)):
                ball = exact(name, *[acb(arb(a, 2**-9), arb(b, 2**-9))] * len(op.inputs))
                for step in (2**-9 * (1 + 1j), -(2**-9) * (1 + 1j)):
                    assert encloses(ball, oracle(op, *[mp.mpc(a, b) + step] * len(op.inputs))), (name, a, b)


def test_forms_chain():
    rough, unknown = arb(1.5, 2.0), arb(NAN)
    assert exact("add", -INF, rough) == exact("multiply", INF, arb(-3, 1)) == exact("log", 0) == -INF
    assert exact("exp", -INF).is_zero()
    assert exact("maximum", -INF, rough).contains(rough)
    assert exact("logaddexp", rough, -INF).contains(rough)
    assert exact("elu", -INF, alpha=0.5) == -0.5
    assert exact("pow", rough, 2).contains(12.25)
    assert math.isnan(exact("subtract", INF, INF))
    assert exact("multiply", 2, acb(1, 1)) == acb(2, 2)
    # What is not known must never become a rule, nor a number.
    undecided = [("multiply", INF, rough), ("divide", 1, rough), ("log", rough), ("pow", -INF, arb(3, 0.5))]
    for name, *items in undecided + [(name, *[unknown] * len(find(name).inputs)) for name in NAMES]:
        found = exact(name, *items)
        assert isinstance(found, arb), name
        assert found.is_nan(), name
    assert list(find("exp").exact(np.array([-INF, INF], object))) == [0, INF]
    for op in map(find, NAMES):
        for shape in ((), (0, 2)):
            found = op.exact(*[np.full(shape, arb(0.5), object)] * len(op.inputs), **op.params)
            assert (found.shape, found.dtype) == (shape, object)


def test_integers_stay_exact():
    x, y = np.array([2**53 + 1, -(2**60) - 1, -7, 7]), np.array([3, 5, 2, -2])
    for name in "add subtract multiply fmod remainder floor_divide maximum minimum".split():  # noqa: SIM905
        found = us.exact(name, x, y)
        assert found.certified
        assert found.value.tolist() == getattr(np, name)(x, y).tolist(), name
    for name in ("abs", "negative", "sign", "floor", "ceil", "trunc", "round", "relu"):
        assert exact(name, 2**100 + 1).is_exact()
        assert us.exact(name, x).value.dtype == np.int64
    assert exact("pow", 7, 200) == 7**200
    assert exact("cbrt", -27) == -3
    assert us.diagnose("numpy", "torch", (np.int8([-128]),), op="abs").cause == "type_semantics"
    for base, exponent, culprit in ((7, 200, "neither"), (2, 10**18, "undecided")):
        inputs = (np.array([base]), np.array([exponent]))
        assert us.diagnose("numpy", "torch", inputs, op="pow").culprit == culprit


def test_aliases_name_that_function():
    rng, seen = np.random.default_rng(2), set()
    for op in map(find, NAMES):
        inputs = [rng.standard_normal(12) * 2 for _ in op.inputs]
        inputs[0][:3] = 0.5, 2.5, 0.25
        expected = us.exact(op.name, *inputs).value
        assert seen.isdisjoint(op.aliases)
        seen |= set(op.aliases)
        for alias in op.aliases:
            results = [getattr(home, alias)(*inputs) for home in (np, scipy.special) if hasattr(home, alias)]
            if hasattr(torch.ops.aten, alias) and alias not in ("fabs", "gamma"):
                result = getattr(torch.ops.aten, alias)(*map(torch.tensor, inputs))
                results.append(result[0] if alias == "log_sigmoid_forward" else result)
            assert results, alias
            for result in results:
                np.testing.assert_allclose(result, expected, 1e-5, 1e-6, err_msg=alias)


@pytest.mark.parametrize("backend", ["numpy", "scipy", "torch", "paddle", "jax", "onnxruntime"])
def test_spellings_are_sound_on_ordinary_inputs(backend):
    try:
        library(backend)
    except us.UlpscopeError as error:
        pytest.skip(str(error))
    x, y = np.float32([[0.3, 0.55, 0.7, 0.45], [0.65, 0.4, 0.25, 0.6]])
    for name, params in SETTINGS:
        op = find(name, params)
        too_old = (backend, name) == ("scipy", "softplus") and not hasattr(scipy.special, name)
        if op.spelling(backend) and not too_old:
            inputs = (x + (name == "acosh"), y)[: len(op.inputs)]
            verdict = us.diagnose(backend, "exact", inputs, op=name, **params)
            # JAX's lgamma loses digits where the result is small.
            is_rough = (backend, name) == ("jax", "lgamma") and verdict.actual.grade == "unclear"
            assert verdict.actual.grade == "sound" or is_rough, f"{name}: {verdict}"


def judged(name, side, *inputs):
    verdict = us.diagnose(side, "exact", tuple(map(np.array, inputs)), op=name)
    return verdict.culprit, verdict.cause


def test_a_rounded_quotient_may_cross_a_jump():
    assert judged("floor_divide", lambda x, y: np.floor(x / y), [1.0], [0.1]) == (
        "neither",
        "ill_conditioned",
    )
    assert judged("floor_divide", lambda x, y: np.trunc(x / y), [-1.0], [0.3])[0] == "actual"
    assert judged("floor_divide", lambda x, y: x // y + 2, [1.0], [0.1])[0] == "actual"
    assert judged("remainder", lambda x, y: x - np.floor(x / y) * y, [1.0], [0.1])[0] != "actual"
    assert judged("floor_divide", lambda x, y: (x / y).astype(int), [2**53 + 1], [1])[0] == "actual"
    assert judged("remainder", np.fmod, [-1.0], [0.3])[0] == "actual"
    assert judged("round", lambda x: np.floor(x + 0.5), [2.5])[0] == "actual"


def test_verdicts_at_the_end_of_a_domain():
    assert judged("acos", "numpy", [1.0, -1.0, 2.0])[0] == "neither"
    assert judged("pow", lambda x, y: np.exp(y * np.log(-x)), [-1.7], [700.0])[0] != "actual"
    assert judged("pow", lambda x, y: x**y * (1 + 1e-9), [-1.7], [700.0])[0] == "actual"
    assert judged("sin", np.zeros_like, [1e300])[0] == "undecided"
    assert judged("log1p", lambda x: np.log(1 + x), [1e-9]) == ("actual", "precision_loss")
    assert judged("abs", lambda z: np.nextafter(abs(z), 2), [1 + 1j])[0] == "neither"
    assert judged("abs", lambda x: np.nextafter(abs(x), 2), [-1.0])[0] == "actual"


@pytest.mark.parametrize(
    ("name", "params"), [("polygamma", {"n": -1}), ("gelu", {"approximate": True}), ("softplus", {"beta": 0})]
)
def test_bad_parameters_are_refused(name, params):
    with pytest.raises(us.UlpscopeError, match="must be"):
        us.exact(name, np.ones(2), **params)


def test_the_support_page_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "support.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "Run python benchmarks/support.py"
