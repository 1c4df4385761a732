import mpmath
import numpy as np
import pytest
import scipy.special
import torch
from helpers.catalogue import SETTINGS
from helpers.explorer import controls, use
from helpers.oracle import dtype_of, rounded, to_mp

import ulpscope as us
from ulpscope._operators.distributions import Cell
from ulpscope._operators.lookup import CATALOGUE, find
from ulpscope._sides.resolve import resolve

# Beyond each operator's defaults: broadcasting, vectors, and parameters that go together.
CASES = [
    ("matmul", [(2, 1, 3, 4), (3, 4, 2)], {}),
    ("matmul", [(4,), (2, 4, 3)], {}),
    ("matmul", [(4,), (4,)], {}),
    *((op, [(2, 1, 3), (4, 1)], {}) for op in ("add", "subtract", "multiply", "divide", "hypot")),
    ("divide", [(), ()], {}),
    ("tanh", [()], {}),
    ("sum", [(2, 3, 4)], {"axis": (0, -1)}),
    ("mean", [(2, 3)], {"axis": 1, "keepdims": True}),
    ("linear", [(3,), (3, 2), (2,)], {}),
    ("solve", [(2, 3, 3), (3,)], {}),
    ("einsum", [(3, 3)], {"equation": "ii->i"}),
    ("einsum", [(2, 3), (3, 2), (2,)], {"equation": "ij,jk,k"}),
    ("einsum", [(2,)] * 4, {"equation": "i,i,j,j->j"}),
    ("attention", [(2, 2, 3, 4), (2, 1, 5, 4), (2, 1, 5, 2), (3, 5)], {"scale": 0.3}),
    ("conv2d", [(2, 4, 4, 3), (2, 2, 2, 2), (2,)], {"groups": 2, "stride": (2, 1), "padding": 1}),
    ("unfold", [(2, 2, 5, 4)], {"kernel_size": (2, 3), "padding": 1, "stride": (2, 1)}),
    *(("grid_sample", [(2, 2, 3, 4), (2, 2, 3, 2)], params) for params in SETTINGS),
    *(("grid_sample", [(2, 2, 3, 4, 2), (2, 1, 2, 2, 3)], params) for params in SETTINGS[::3]),
]
DIFFERENTIABLE = [name for name, op in CATALOGUE.items() if op.gradients]
# Torch lacks these, or their derivative. SciPy's derivatives stand in.
NOT_IN_TORCH = {
    "bessel_j": lambda v, x: scipy.special.jvp(v, x),
    "bessel_j0": lambda x: scipy.special.jvp(0, x),
    "bessel_j1": lambda x: scipy.special.jvp(1, x),
    "bessel_y0": lambda x: scipy.special.yvp(0, x),
    "bessel_y1": lambda x: scipy.special.yvp(1, x),
    "cbrt": lambda x: x ** (-2 / 3) / 3,
    "floor_divide": lambda x, y: 0 * x,
    "gamma": lambda x: scipy.special.gamma(x) * scipy.special.psi(x),
}
IN_TORCH = [name for name in DIFFERENTIABLE if name not in NOT_IN_TORCH and name != "median"]
SWEPT = (
    *("add", "subtract", "multiply", "divide", "sum", "mean", "softmax", "matmul", "matrix_exp", "unfold"),
    *("grid_sample", "log_softmax", "attention"),
)
REAL_IN_TORCH = ("digamma", "erf", "erfc", "erfcx", "ndtr", "silu", "cholesky")


def variants_of(name):
    """Einsum's variants each need an equation of their own."""
    return CATALOGUE[name], *(() if name == "einsum" else CATALOGUE[name].variants)


def ordinary_inputs(op, dtype, rng):
    shape = op.shapes[0] if len(op.shapes[0]) > 1 else (3, 4)
    if op.name == "acosh":
        return (2 + Cell.of(shape, dtype, "uniform", 1).inputs(op, rng)[0],)
    with np.errstate(invalid="ignore"):
        restricted = op.elementwise and np.isnan(op.special(*[np.array(-1.5)] * len(op.inputs), **op.params))
    inputs = Cell.of(shape, dtype, "uniform" if restricted else "normal", 1).inputs(op, rng)
    if op.name == "cholesky_solve":
        return inputs[0], (np.triu if op.params["upper"] else np.tril)(inputs[1])
    return inputs


def assert_matches_autograd(op, inputs, rng):
    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    result = resolve("torch", op).function(*tensors)
    dy = op.gradient(op.inputs[0]).cotangent(inputs, rng)
    wanted = torch.autograd.grad(result, tensors, torch.tensor(dy))
    for name, expected in zip(op.inputs, wanted, strict=True):
        reference = us.exact(find(op, {"grad": name}).taking(len(inputs)), *inputs, dy)
        if name == "factor":
            expected = expected.triu() if op.params["upper"] else expected.tril()
        assert reference.certified
        assert reference.value.dtype == expected.resolve_conj().numpy().dtype
        np.testing.assert_allclose(reference.value, expected.resolve_conj(), rtol=1e-9, atol=1e-11)


def test_only_integer_results_lack_a_gradient():
    for op in CATALOGUE.values():
        for variant in (op, *op.variants):
            wanted = () if op.result else ("x",) if op.name == "bessel_j" else variant.inputs
            assert tuple(variant.gradients) == wanted


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("name", IN_TORCH)
def test_every_gradient_matches_autograd(name):
    rng = np.random.default_rng(0)
    for op in variants_of(name):
        assert_matches_autograd(op, ordinary_inputs(op, "float64", rng), rng)
    op = CATALOGUE[name]
    if op.complex_inputs and name not in REAL_IN_TORCH:
        assert_matches_autograd(op, ordinary_inputs(op, "complex128", rng), rng)
    for param, values in op.choices.items():
        for value in values[1:]:
            if (name, param, value) not in (("conv3d", "dilation", 2), ("vector_norm", "ord", 0)):
                changed = op.bind({param: value})
                assert_matches_autograd(changed, ordinary_inputs(changed, "float64", rng), rng)


@pytest.mark.parametrize(("name", "shapes", "params"), CASES)
def test_other_layouts_match_autograd(name, shapes, params):
    rng, op = np.random.default_rng(0), find(name, params).taking(len(shapes))
    for dtype in ("float64", "complex128") if op.complex_inputs else ("float64",):
        cell = Cell.of((), dtype, "normal", 1)
        assert_matches_autograd(op, [cell.array(rng, shape) for shape in shapes], rng)


@pytest.mark.parametrize("name", NOT_IN_TORCH)
def test_gradients_that_torch_lacks(name):
    *inputs, dy = np.random.default_rng(0).uniform(0.1, 5, (len(CATALOGUE[name].inputs) + 1, 8))
    reference = us.exact(name, *inputs, dy, grad="x")
    np.testing.assert_allclose(reference.value, NOT_IN_TORCH[name](*inputs) * dy, rtol=1e-12)


def test_the_median_shares_its_gradient_between_the_middle_elements():
    x = np.array([4.0, 1, 9, 1, 3, 7])
    assert us.exact("median", x, np.array(2.0), grad=True).value.tolist() == [1, 0, 0, 0, 1, 0]


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("name", IN_TORCH)
def test_torch_is_not_blamed(name):
    op = variants_of(name)[-1]
    # Torch's matrix_exp has no working kernel for bfloat16.
    for seed, dtype in enumerate(["float32"] if name == "matrix_exp" else ["float32", "bfloat16"]):
        inputs = ordinary_inputs(op, dtype, np.random.default_rng(seed))
        for wrt in op.gradients:
            side = us.diagnose("torch", "exact", inputs, name, grad=wrt).actual
            decidable = dtype == "float32" and wrt != "factor"
            assert side.grade == "sound" if decidable else side.grade != "faulty"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wrong_backward_pass_is_blamed(dtype):
    def without_a_term(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt().detach()

    def without_the_scale(q, k, v):
        scores = q @ k.mT
        return (scores + (scores * 0.25 - scores).detach()).softmax(-1) @ v

    q, k, v = np.random.default_rng(0).standard_normal((3, 8, 16)).astype(dtype_of(dtype))
    for bug, inputs, op in ((without_a_term, q, "layer_norm"), (without_the_scale, (q, k, v), "attention")):
        assert us.diagnose(us.on("torch", bug), "torch", inputs, op, grad=True).culprit == "actual"


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "expm1", "gelu", "silu", "elu", "mish", "sinc", "erfcx"])
def test_a_slope_that_cancels_is_not_blamed(name):
    x = np.float32([*np.linspace(-9, 20, 200), 1e-3])
    assert us.diagnose("torch", "exact", x, name, grad=True).culprit == "neither"


@pytest.mark.parametrize(
    ("name", "inputs", "unknown"),
    [
        ("relu", [[-1, 0, 1]], [0, 1, 0]),
        ("abs", [[-1, 0, 1]], [0, 1, 0]),
        ("clip", [[0, 0.5, 1]], [1, 0, 1]),
        ("maximum", [[1, 2], [1, 3]], [1, 0]),
        ("copysign", [[1, 2], [-0.0, 3]], [1, 0]),
        ("max", [[1, 1, 2, 2]], [0, 0, 1, 1]),
        ("sort", [[3, 1, 3]], [1, 0, 1]),
        ("vector_norm", [[0, 0]], [1, 1]),
        ("eigvalsh", [np.eye(2)], [[1, 1], [1, 1]]),
        ("tanh", [[np.inf, np.nan, 1]], [1, 1, 0]),
        ("cumsum", [[1, np.nan]], [1, 1]),
        *((name, [[0, 1, 2]], [0, 0, 0]) for name in ("sigmoid", "softplus", "sinc", "log_ndtr", "cumprod")),
        ("pow", [[0, -1, 2], [2, 3, 1]], [0, 0, 0]),
        ("xlogy", [[0, 1], [2, 2]], [0, 0]),
        ("logsumexp", [[-np.inf, 1, 1]], [0, 0, 0]),
    ],
)
def test_only_kinks_ties_and_infinities_are_unknown(name, inputs, unknown):
    inputs = tuple(np.array(x, float) for x in inputs)
    dy = np.ones(CATALOGUE[name].check([x.shape for x in inputs], ()))
    assert (~us.exact(name, *inputs, dy, grad=True)._decided).tolist() == unknown
    assert us.diagnose("torch", "exact", inputs, name, grad=True).actual.grade != "faulty"


def test_no_convention_for_a_symmetric_matrix_is_blamed():
    def backward(x, dy, scale=1):
        x = torch.tensor(x, requires_grad=True)
        factor = torch.linalg.cholesky(x.tril() + x.tril(-1).T)
        return scale * torch.autograd.grad(factor, x, torch.tensor(dy))[0].numpy()

    x = np.array([[2, 0.7], [0.7, 3]])
    assert us.diagnose(backward, "torch", x, "cholesky", grad=True).culprit == "undecided"
    assert (
        us.diagnose(lambda x, dy: backward(x, dy, 2), "torch", x, "cholesky", grad=True).culprit == "actual"
    )


@pytest.mark.parametrize(
    ("grad", "shapes", "options", "inputs"),
    [
        (True, [(2, 3)], {}, "x dy"),
        (True, [(2, 3), (3,)], {}, "x weight dy"),
        (True, [(2, 3), (2, 3)], {}, "x dy"),
        (True, [(3,), (3,)], {}, "x weight dy"),
        (True, [(3,), (3,)], {"dy": True}, "x dy"),
        ("weight", [(2, 3), (3,), (3,)], {}, "x weight bias dy"),
        ("weight", [(2, 3), (3,), (2, 3)], {}, "x weight dy"),
        ("bias", [(3,)] * 4, {}, "x weight bias dy"),
    ],
)
def test_the_inputs_choose_the_variant(grad, shapes, options, inputs):
    op = find("layer_norm", {"grad": grad, "eps": 0.5}).taking(len(shapes), shapes, **options)
    assert (op.inputs, op.params) == (tuple(inputs.split()), {"eps": 0.5})
    assert find(op).taking(len(op.inputs)).inputs == op.inputs
    assert find(op.name).inputs[op.wrt] == op.inputs[op.wrt]


def test_a_defined_operator_has_a_gradient_or_says_why_not():
    x, dy = np.array([-3.0, 1]), np.array([16.0, 8])
    softsign = us.define("softsign_of_mine", lambda x: x / (1 + abs(x)), elementwise=True)
    assert us.exact(softsign, x, dy, grad=True).value.tolist() == [1, 2]
    energy = us.define("energy_of_mine", lambda x, y: (x * y).sum() ** 2)
    assert us.exact(energy, x, dy, np.array(1.0), grad="y").value.tolist() == [240, -80]
    with pytest.raises(us.UlpscopeError, match=r"has no gradient.*Arb's airy_ai"):
        us.exact(us.define("airy_of_mine", lambda x: x.airy_ai(), elementwise=True), x, dy, grad=True)


@pytest.mark.parametrize("op", ["matrix_exp", "softmax"])
def test_gradients_are_correctly_rounded(op):
    x, dy = np.random.default_rng(1).standard_normal((2, 2, 2))

    def loss(values):
        if op == "softmax":
            powers = np.frompyfunc(mpmath.exp, 1, 1)(values)
            return (powers / powers.sum(-1, keepdims=True) * to_mp(dy)).sum()
        return (np.array(mpmath.expm(mpmath.matrix(values.tolist())).tolist()) * to_mp(dy)).sum()

    with mpmath.workprec(400):
        steps = [to_mp(step.reshape(2, 2)) * mpmath.mpf(2) ** -100 for step in np.eye(4)]
        slopes = [(loss(to_mp(x) + step) - loss(to_mp(x) - step)) * 2**99 for step in steps]
        assert us.exact(op, x, dy, grad=True).value.ravel().tolist() == rounded(slopes, x.dtype).tolist()


@pytest.mark.parametrize("side", ["torch", "paddle"])
@pytest.mark.parametrize(("op", "name"), [(op, name) for op in SWEPT for name in CATALOGUE[op].gradients])
def test_real_gradients_are_not_blamed(op, name, side, request):
    if side == "paddle":
        request.getfixturevalue("paddle")
    options = {"distributions": "symmetric", "draws": 3, "grad": name}
    frame = us.sweep(op, [side], CATALOGUE[op].shapes[0], ["float32", "float64"], **options).frame
    assert set(frame["status"]) == {"ok"}
    assert set(frame["grade"]) == {"sound"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_saturated_softmax_is_not_blamed_for_its_stored_result(dtype):
    x = np.array([12, 0, -1, 0.5]).astype(dtype_of(dtype))
    assert us.diagnose("torch", "exact", x, "softmax", grad=True).culprit == "neither"


def test_functions_are_differentiated_or_are_the_backward_pass():
    x = np.random.default_rng(0).standard_normal((2, 5))

    def stale(t):
        return t.exp() / t.exp().sum(-1, keepdim=True).detach()

    def backward(x, dy):
        y = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
        return y * (dy - (y * dy).sum(-1, keepdims=True))

    assert us.diagnose(us.on("torch", stale), "exact", x, "softmax").culprit == "neither"
    verdict = us.diagnose(us.on("torch", stale), backward, x, "softmax", grad=True)
    assert (verdict.culprit, verdict.cause) == ("actual", "different_formula")
    with torch.no_grad():
        assert us.diagnose(stale, "torch", torch.tensor(x), "softmax", grad=True).culprit == "actual"
    assert us.diagnose(us.on("local:torch", stale), "exact", x, "softmax", grad=True).culprit == "actual"
    verdict = us.diagnose(np.exp, "exact", x, "softmax", grad=True)
    assert (verdict.culprit, verdict.actual.status) == ("undecided", "unsupported")


def test_a_gradient_for_another_dy_is_refused_not_blamed():
    x = np.ones(3)
    with pytest.raises(us.UlpscopeError, match=r"called as \(x, dy\)"):
        us.diagnose(lambda grad_output, x: x, "exact", x, "softmax", grad=True)
    with pytest.raises(us.UlpscopeError, match="belongs to one dy"):
        us.diagnose(x, "exact", x, "softmax", grad=True)


def test_a_verdict_says_which_gradient_it_covers():
    assert "grad='y' checks the other" in repr(
        us.diagnose("torch", "exact", (np.eye(2), np.eye(2)), "matmul", grad=True)
    )


def test_a_saved_gradient_sweep_gives_back_its_inputs(tmp_path):
    us.sweep("matmul", ["torch"], [(2, 3)], draws=1, grad="y", out=tmp_path)
    assert [x.shape for x in us.load(tmp_path).inputs(0)] == [(2, 3), (3, 2), (2, 2)]


@pytest.mark.parametrize(
    ("op", "inputs", "grad"),
    [("matrix_rank", [(2, 2)], True), ("sum", [(2,)], "y"), ("sum", [(2,)], 1), ("sum", [(2,), (2,)], True)],
)
def test_bad_requests(op, inputs, grad):
    with pytest.raises(us.UlpscopeError):
        us.diagnose("torch", "exact", tuple(map(np.ones, inputs)), op, grad=grad)


def within_max_relative_error(t, actual, reference):
    """By the definition in docs/method.md."""
    passed, atol = True, t.atol if t.dtype == "bfloat16" else 0
    for a, e in zip(actual.astype(float).flat, reference.astype(float).flat, strict=True):
        size = abs(e)
        if reference.dtype == np.float64:
            size = 1e-3 if size < 1e-10 else size * (1e4 if size <= 1e-8 else 1e2 if size <= 1e-6 else 1)
        elif reference.dtype.name != "bfloat16" and size < 1e-3:
            size = 1
        passed &= abs(a - e) <= atol + t.max_relative_error * size
    return passed


@pytest.mark.parametrize(
    ("dtype", "scale"), [("float64", 1e-8), ("float32", 1e-3), ("float16", 1), ("bfloat16", 1)]
)
def test_max_relative_error_keeps_its_rate_and_catches_a_bug(dtype, scale):
    def draw(rng):
        return np.zeros((1, 1, 5, 5), dtype_of(dtype)), (rng.random((1, 9, 9)) * scale).astype(
            dtype_of(dtype)
        )

    t = us.calibrate("torch", "exact", draw, "unfold", 0.01, False, draws=150, fresh_draws=0, grad=True)
    side, rng, failures = t._sides[0], np.random.default_rng(9), 0
    for _ in range(200):
        x, dy = draw(rng)
        actual, expected = side(x, dy).double().numpy(), us.exact("unfold", x, dy, grad=True).value
        failures += not within_max_relative_error(t, actual, expected)
    assert failures <= 6
    assert not within_max_relative_error(t, actual * 1.1, expected)


def test_the_whole_test_of_a_gradient_runs(paddle):
    t = us.calibrate(
        "torch", "paddle", lambda rng: rng.random((2, 5)), "softmax", draws=30, fresh_draws=0, grad=True
    )
    exec(t.export("pytest"), names := {})
    for inputs in names["CASES"]:
        names["test_softmax_grad_float64"](inputs)
    assert len(names["CASES"][0]) == 2


def test_the_explorer_switches_pass():
    panel = us.explore("matmul", sides=["numpy", "torch"], draws=10)
    assert "this is the gradient for y" in use(panel, "pass", "gradient for y")
    assert "neither side is at fault" in use(panel, "operator", "greater_than")
    assert controls(panel)["pass"].options == ["forward"]


def test_the_gradient_for_a_scalar_operand():
    x = np.float32([1, 2])
    assert us.exact("multiply", x, np.array(2, "f4"), np.ones_like(x), grad="y").value == 3
