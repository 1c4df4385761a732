import mpmath
import numpy as np
import pytest
import torch
from helpers.catalogue import SETTINGS
from helpers.oracle import dtype_of, rounded, to_mp

import ulpscope as us
from ulpscope._operators.lookup import CATALOGUE, find
from ulpscope._sides.resolve import resolve

CASES = [
    ("matrix_exp", [(2, 3, 3)], {}),
    ("matmul", [(2, 1, 3, 4), (3, 4, 2)], {}),
    ("matmul", [(4,), (2, 4, 3)], {}),
    ("matmul", [(4,), (4,)], {}),
    *((op, [(2, 1, 3), (4, 1)], {}) for op in ("add", "subtract", "multiply", "divide")),
    ("divide", [(), ()], {}),
    ("sum", [(2, 3, 4)], {"axis": (0, -1)}),
    ("mean", [(2, 3)], {"axis": 1, "keepdims": True}),
    ("softmax", [(3, 4)], {"axis": 0}),
    ("unfold", [(2, 2, 5, 4)], {"kernel_size": (2, 3), "padding": 1, "stride": (2, 1)}),
    *(("grid_sample", [(2, 2, 3, 4), (2, 2, 3, 2)], params) for params in SETTINGS),
    *(("grid_sample", [(2, 2, 3, 4, 2), (2, 1, 2, 2, 3)], params) for params in SETTINGS[::3]),
]
EVERY = [(op, name) for op, declared in CATALOGUE.items() for name in declared.gradients]


def test_every_declared_gradient_is_covered():
    assert {op for op, _ in EVERY} == {op for op, _, _ in CASES}


@pytest.mark.parametrize(("op", "shapes", "params"), CASES)
def test_exact_gradients_match_autograd(op, shapes, params):
    rng, forward = np.random.default_rng(0), resolve("torch", find(op, params)).function
    for unit in (0, 1j) if CATALOGUE[op].complex_inputs else (0,):

        def draw(shape, unit=unit):
            return np.asarray(rng.standard_normal(shape) + unit * rng.standard_normal(shape))

        inputs = list(map(draw, shapes))
        tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
        dy = draw(tuple((result := forward(*tensors)).shape))
        for name, wanted in zip(
            CATALOGUE[op].inputs, torch.autograd.grad(result, tensors, torch.tensor(dy)), strict=True
        ):
            reference = us.exact(op, *inputs, dy, grad=name, **params)
            assert reference.certified
            np.testing.assert_allclose(reference.value, wanted.resolve_conj(), rtol=1e-12, atol=1e-12)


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
@pytest.mark.parametrize(("op", "name"), EVERY)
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


class Harness:
    """Applies check_grad's arguments by the definition in docs/method.md."""

    outputs = ("Y",)

    def __init__(self, actual):
        self.actual = actual

    def check_grad(
        self, names, outputs, max_relative_error, user_defined_grads, user_defined_grad_outputs, atol=0
    ):
        (reference,), passed = user_defined_grads, True
        for a, e in zip(self.actual.astype(float).flat, reference.astype(float).flat, strict=True):
            size = abs(e)
            if reference.dtype == np.float64:
                size = 1e-3 if size < 1e-10 else size * (1e4 if size <= 1e-8 else 1e2 if size <= 1e-6 else 1)
            elif reference.dtype.name != "bfloat16" and size < 1e-3:
                size = 1
            passed &= abs(a - e) <= atol + max_relative_error * size
        self.passed = passed


@pytest.mark.parametrize(
    ("dtype", "scale"), [("float64", 1e-8), ("float32", 1e-3), ("float16", 1), ("bfloat16", 1)]
)
def test_max_relative_error_keeps_its_rate_and_catches_a_bug(dtype, scale):
    def draw(rng):
        return np.zeros((1, 1, 5, 5), dtype_of(dtype)), (rng.random((1, 9, 9)) * scale).astype(
            dtype_of(dtype)
        )

    t = us.calibrate("torch", "exact", draw, "unfold", 0.01, False, draws=150, fresh_draws=0, grad=True)
    code, rng, failures = compile(t.export("paddle"), "export", "exec"), np.random.default_rng(9), 0
    side = t._sides[0]

    def passes(actual, expected, dy):
        exec(code, {"self": (harness := Harness(actual)), "expected": expected, "dy": dy})
        return harness.passed

    for _ in range(200):
        x, dy = draw(rng)
        actual, expected = side(x, dy).double().numpy(), us.exact("unfold", x, dy, grad=True).value
        failures += not passes(actual, expected, dy)
    assert failures <= 6
    assert not passes(actual * 1.1, expected, dy)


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
    panel._pass.value = "y"
    panel.wait()
    assert "gradient for y" in panel._verdict.value
    panel._operator.value = "greater_than"
    panel.wait()
    assert (panel._pass.value, panel._jobs.message.value) == ("", "")


def test_the_gradient_for_a_scalar_operand():
    x = np.float32([1, 2])
    assert us.exact("multiply", x, np.array(2, "f4"), np.ones_like(x), grad="y").value == 3
