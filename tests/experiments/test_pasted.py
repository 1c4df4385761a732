"""What an export's comment says is what its code does, once pasted beside real results."""

import csv
import functools
import io
import itertools
import json
import re
import textwrap

import numpy as np
import pytest
import torch
from helpers.oracle import dtype_of

import ulpscope as us
from ulpscope._experiments.export.harnesses import TORCH_DEFAULTS
from ulpscope._experiments.export.snippets import FORMATS, default_format, export_grid
from ulpscope._experiments.tolerance.planted_bugs import plant
from ulpscope._sides.side import Inputs

QUICK = {"draws": 20, "fresh_draws": 20, "false_alarm": 0.01}
SNIPPETS = ["numpy", "torch", "paddle", "opinfo", "paddle-dicts"]


def tensor(x):
    x = np.asarray(x)
    return torch.tensor(x.astype("f4")).bfloat16() if x.dtype.name == "bfloat16" else torch.tensor(x)


def bits(x):
    return x.view("u2") if x.dtype.name == "bfloat16" else x


def softmax(x):
    return tensor(x).softmax(-1).double().numpy().astype(x.dtype)


def drawer(dtype, shape):
    return lambda rng: (rng.standard_normal(shape).astype(dtype_of(dtype)),)


@functools.cache
def measured(dtype, shape=(2, 4)):
    return us.calibrate("torch", "exact", drawer(dtype, shape), "softmax", **QUICK)


class Results:
    """Takes the place of `self` in a method of Paddle's OpTest, which is not in Paddle's wheel.

    It compares nothing. It hands given results to the pasted code, by OpTest's methods for that.
    """

    op_type, _assert_is_close = "any", None

    def __init__(self, actual, expected, inputs):
        self.actual, self.outputs = bits(np.asarray(actual)), {"Out": bits(np.asarray(expected))}
        self.inputs = dict(enumerate(map(bits, inputs)))

    def _get_places(self):
        return ["cpu"]

    def calc_output(self, place):
        return [self.actual]

    def check_output_customized(self, checker):
        checker(sorted([self.actual], key=len))

    def check_grad(self, names, outputs, user_defined_grads, user_defined_grad_outputs):
        self._assert_is_close(user_defined_grads, [self.actual], names, 0.005, "on the CPU", atol=1e-5)


def in_a_torch_test(override, dtype):
    """Returns assertEqual as a real device test with that decorator runs it."""
    from torch.testing._internal import common_device_type as generic
    from torch.testing._internal.common_utils import TestCase

    class TestPasted(TestCase):
        @eval(override, {"torch": torch, **vars(generic)})
        @generic.dtypes(getattr(torch, dtype))
        def test_it(self, device, dtype):
            self.assertEqual(*self.pair)

    generic.instantiate_device_type_tests(TestPasted, scope := {"TestPasted": TestPasted}, only_for="cpu")
    case = scope["TestPastedCPU"](f"test_it_cpu_{dtype}")

    def run(actual, expected):
        case.pair = tensor(actual), tensor(expected)
        getattr(case, case._testMethodName)()

    return run


def pasted(text, name, dtype):
    """The export as a function of both results and the inputs, which are arrays."""
    if name == "opinfo":
        run = in_a_torch_test(text, dtype)
        return lambda actual, expected, *inputs: run(actual, expected)
    if name == "explicit":
        text = "\n".join(re.findall(r"(?m)^#     (.*)", text))

    def check(actual, expected, *inputs):
        scope = {"self": Results(actual, expected, inputs), "torch": torch, "dtype": getattr(torch, dtype)}
        if name in ("torch", "explicit"):
            actual, expected, *inputs = map(tensor, (actual, expected, *inputs))
        exec(text, scope := scope | {"actual": actual, "expected": expected})
        if name == "paddle-dicts":
            wide = (x.astype("f8") for x in (actual, expected))
            np.testing.assert_allclose(*wide, scope["RTOL"].get(dtype), scope["ATOL"].get(dtype))
        elif name != "paddle" and "check" in scope:
            scope["check"](actual, expected, *inputs)

    return check


def fails(check, *arguments):
    try:
        check(*arguments)
    except AssertionError:
        return True
    return False


def comment(text):
    return " ".join(re.findall(r"(?m)^# +(.*)", text))


def said_hidden(text, names, after=""):
    """The names in the first claim that follows `after`."""
    claim = re.search(rf"{after}.*?atches \d+ of \d+ planted bugs(.*?)\.( |$)", comment(text))[1]
    listed = re.sub(r" \(caught on .*?\)", "", claim).removeprefix("; hides ").split(", ")
    return set(listed) & set(names)


def bugs_on(inputs):
    return plant(softmax(*inputs), Inputs.of(inputs), lambda changed: softmax(*changed.arrays))


def really_hidden(check, draw):
    """On the draws that `calibrate` planted its bugs in."""
    outcomes = {}
    for index in range(QUICK["draws"]):
        inputs = draw(np.random.default_rng([0, 0, index]))
        expected = us.exact("softmax", *inputs).value
        assert not fails(check, softmax(*inputs), expected, *inputs)
        for name, result in bugs_on(inputs):
            outcomes.setdefault(name, []).append(fails(check, result, expected, *inputs))
    return {name for name, failed in outcomes.items() if np.mean(failed) < 0.95}


@pytest.mark.parametrize(
    ("name", "dtype"), [*itertools.product(SNIPPETS, ["float64", "bfloat16"]), ("explicit", "float64")]
)
def test_the_code_catches_the_bugs_that_its_comment_says(name, dtype):
    t = measured(dtype)
    text = t.export("opinfo" if name == "explicit" else name)
    hidden = really_hidden(pasted(text, name, dtype), drawer(dtype, (2, 4)))
    assert hidden == said_hidden(text, t.bugs, "assertion below" if name == "explicit" else "")
    if dtype == "float64":
        assert ("result in float32 precision" in hidden) == (name == "opinfo")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_whole_test_catches_the_bugs_that_its_comment_says(dtype):
    exec(text := measured(dtype).export("pytest"), scope := {})
    caught = set()
    for inputs, expected in scope["CASES"]:
        scope[f"test_softmax_{dtype}"](inputs, expected)
    for inputs, expected in scope["CASES"]:
        for name, result in bugs_on(tuple(inputs)):
            scope["run_actual"] = lambda x, result=result: tensor(result)
            if fails(scope[f"test_softmax_{dtype}"], inputs, expected):
                caught.add(name)
    assert set(measured(dtype).bugs) - caught == said_hidden(text, measured(dtype).bugs)


def test_torchs_defaults_are_as_listed():
    from torch.testing._comparison import default_tolerances

    assert {name: default_tolerances(getattr(torch, name)) for name in TORCH_DEFAULTS} == TORCH_DEFAULTS


def test_the_paddle_export_says_what_optest_alone_would_enforce():
    said = comment(measured("float64").export("paddle"))
    assert re.search(r"check_output would enforce rtol=1e-05, atol=0.0, which also hides .*100 ULP", said)


def test_the_paddle_export_of_a_gradient_applies_its_limits():
    def draw(rng):
        return rng.random((2, 4)), rng.random((2, 4))

    t = us.calibrate("torch", "exact", draw, "softmax", grad=True, **QUICK)
    x, dy = draw(np.random.default_rng(5))
    actual, expected = t._sides[0](x, dy).numpy(), us.exact("softmax", x, dy, grad=True).value
    for factor in (1, 1 + 1e-10):
        scope = {"self": Results(actual * factor, expected, [x]), "expected": expected, "dy": dy}
        assert fails(exec, t.export("paddle"), scope) == (factor != 1)
    assert f"max_relative_error={t.max_relative_error!r}, and uses 1e-07" in comment(t.export("paddle"))


def maker_of(framework):
    library = pytest.importorskip({"jax": "jax.numpy"}.get(framework, framework))
    return getattr(library, "to_tensor", None) or library.asarray


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "frameworks", ["torch torch", "numpy torch", "jax jax", "paddle numpy", "torch paddle"]
)
def test_the_default_format_works_inside_a_test_beside_those_functions(frameworks, dtype):
    def side(framework):
        make = maker_of(framework)

        def squares(x, gain=1.0):
            y = make(np.square(np.asarray(x, "f4")) * np.float32(gain))
            if framework == "torch":
                return y.to(getattr(torch, dtype)).requires_grad_(), y[0].to(getattr(torch, dtype))
            return tuple(each.astype(dtype) for each in (y, y[0]))

        return squares

    first, second = map(side, frameworks.split())
    t = us.calibrate(first, second, drawer(dtype, (2, 4)), draws=10, fresh_draws=0)
    body = textwrap.indent(t.export(default_format(t)), "    ")
    exec(f"def test(actual, expected):\n    np.ones, torch.ones\n{body}", scope := {"np": np, "torch": torch})
    (x,) = drawer(dtype, (2, 4))(np.random.default_rng(3))
    scope["test"](first(x), second(x))
    assert fails(scope["test"], first(x, 1.3), second(x))
    assert fails(scope["test"], (first(x)[0], first(x, 1.3)[1]), second(x))


def narrow_mean(x):
    """Sums in float32, and cuts the fraction."""
    return (x.astype("f4").sum() / np.float32(x.size)).astype("i4")


@functools.cache
def integer_mean():
    return us.calibrate(
        narrow_mean, "exact", lambda rng: rng.integers(2**26, size=16, dtype="i4"), "mean", **QUICK
    )


@pytest.mark.parametrize("name", ["numpy", "torch", "paddle", "opinfo", "paddle-dicts"])
def test_integer_results_get_the_safe_range_and_an_exact_test(name):
    t = integer_mean()
    assert (t.rtol, t.atol, t.safe_range, t.objection) == (0, 0, {"16": 2**20}, "")
    text = t.export(name)
    assert "Keep |input| <= 1,048,576 for shape 16" in text
    if name == "paddle-dicts":
        text, name = "\n".join(re.findall(r"(?m)^#     (.*)", text)), "numpy"
    check = pasted(text, "explicit" if name == "opinfo" else name, "int32")
    for sign in (1, -1):
        x = sign * np.arange(2**20 - 15, 2**20 + 1, dtype="i4")
        right, expected = np.asarray(narrow_mean(x)), us.exact("mean", x).value
        check(right, expected, x)
        assert all(
            fails(check, wrong, expected, x) for wrong in (right + sign, right.astype("i8"), right[None])
        )


def test_the_whole_test_of_integers_stays_at_the_edge_of_the_range():
    exec(integer_mean().export("pytest"), scope := {})
    assert {int(abs(inputs[0]).max()) for inputs, _ in scope["CASES"]} <= {*range(2**19, 2**20 + 1)}
    for case in scope["CASES"]:
        scope["test_mean_int32"](*case)
    scope["run_actual"] = lambda x: np.rint(x.mean()).astype("i4")
    assert any(fails(scope["test_mean_int32"], *case) for case in scope["CASES"])


def test_integers_that_differ_get_no_limit_and_no_recommendation():
    t = us.calibrate(lambda x: x.argmax() + (x[0] > 1), lambda x: x.argmax(), drawer("f8", 9), **QUICK)
    assert (t.rtol, t.atol, t.exact) == (0, 0, True)
    assert re.match(r"the sides differ on \d+ of 40 draws", t.objection)
    assert re.match("# (NOT RECOMMENDED|STOP-GAP)", t.export("numpy"))


@pytest.mark.parametrize("name", ["numpy", "torch", "paddle", "explicit"])
@pytest.mark.parametrize(("op", "shape"), [("softmax", (0, 4)), ("max", (2, 4))])
def test_exact_and_empty_results_get_a_check_of_shape_and_dtype(op, shape, name):
    t = us.calibrate("torch", "exact", drawer("f4", shape), op, draws=10, fresh_draws=5)
    check = pasted(t.export("opinfo" if name == "explicit" else name), name, "float32")
    right = np.asarray(us.exact(op, *drawer("f4", shape)(np.random.default_rng(0))).value)
    check(right, right)
    assert t.exact and not t.objection
    assert fails(check, right.astype("f8"), right) and fails(check, right[None], right)


GRID = [("float64", (2, 4)), ("float64", (2, 64)), ("bfloat16", (2, 4)), ("float64", (0, 4))]
LEFT_OUT = {"int8 2x4": "torch has no kernel\nraise SystemExit"}


@pytest.mark.parametrize("name", ["numpy", "torch", "paddle"])
def test_a_grid_looks_up_each_cell_and_refuses_others(name):
    text = export_grid([measured(*cell) for cell in GRID], LEFT_OUT, name)
    for dtype, shape in GRID:
        (x,), t = drawer(dtype, shape)(np.random.default_rng(7)), measured(dtype, shape)
        check, right = pasted(text, name, dtype), softmax(x)
        check(right, right, x)
        wrong = (right.astype("f8") + 2 * (t.atol + t.rtol * right.astype("f8"))).astype(x.dtype)
        assert fails(check, wrong if x.size else right.astype("f4"), right, x)
    for x in (np.ones((2, 5)), np.ones((2, 4), "f4")):
        with pytest.raises(KeyError, match="No tolerance was measured for float"):
            pasted(text, name, "float64")(x, x, x)


def test_one_limit_per_dtype_covers_its_shapes_and_says_what_that_catches():
    def lossy(x):
        return softmax(x) * (1 + 1e-13 * np.tanh(x))

    tight, loose = measured("float64"), us.calibrate(lossy, "exact", drawer("f8", (2, 5)), "softmax", **QUICK)
    text = export_grid([tight, loose], {}, "paddle-dicts")
    hidden = really_hidden(pasted(text, "paddle-dicts", "float64"), drawer("f8", (2, 4)))
    assert "off by 100 ULP" in hidden & set(tight.caught)
    assert hidden == said_hidden(text, tight.bugs)


def test_a_grid_as_a_whole_test_names_what_it_cannot_hold():
    table = np.ones(3)
    unwritable = us.calibrate(lambda x: x * table, lambda x: x, drawer("f4", 3), draws=10, fresh_draws=0)
    text = export_grid([unwritable, *(measured(*cell) for cell in GRID)], {}, "pytest")
    assert "Left out, float32 3: Cannot write" in text
    exec(text, scope := {})
    tests = [value for name, value in scope.items() if name.startswith("test_")]
    assert len(tests) == len(GRID)
    for test in tests:
        for case in test.pytestmark[0].args[1]:
            test(*case)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_names_the_cells_left_out(name):
    text = export_grid([measured(*cell) for cell in GRID], LEFT_OUT, name)
    if name == "json":
        assert json.loads(text)["left_out"] == LEFT_OUT and len(json.loads(text)["tolerances"]) == len(GRID)
    elif name == "csv":
        *rows, last = csv.DictReader(io.StringIO(text))
        assert {last["left_out"]: last["objection"]} == LEFT_OUT and rows[0]["params"] == "axis=-1"
    else:
        assert "Left out, int8 2x4: torch has no kernel raise SystemExit" in text


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(2, 4), (0, 4)])
def test_the_numpy_export_reads_the_tensors_that_were_measured(dtype, shape):
    t, (x,) = measured(dtype, shape), drawer(dtype, shape)(np.random.default_rng(7))
    actual, right = tensor(x).requires_grad_().softmax(-1), softmax(x)
    exec(t.export("numpy"), {"actual": actual, "expected": right})
    with pytest.raises(AssertionError):
        exec(t.export("numpy"), {"actual": actual * 1.5 if x.size else actual.double(), "expected": right})


def test_raw_bits_are_looked_up_as_they_were_given():
    def drawn(n):
        return lambda rng: bits(*drawer("bfloat16", n)(rng))

    first, second = (us.calibrate(np.flip, np.flip, drawn(n), dtype="bfloat16", **QUICK) for n in (2, 3))
    exec(first.export("numpy", also=second), scope := {})
    x = drawn(3)(np.random.default_rng(0))
    scope["check"](x, x, x)
    assert fails(scope["check"], x ^ 64, x, x)


def test_a_keyword_that_differs_between_draws_is_not_recorded_as_a_parameter():
    def total(x, axis, factor):
        return x.sum(axis) * factor

    def draw(rng):
        return {"x": rng.random((3, 3)), "axis": int(rng.integers(2)), "factor": 2}

    t = us.calibrate(total, total, draw, **QUICK)
    assert t.params == {"factor": 2} and "axis differs between draws" in t.export("numpy")


def test_a_whole_test_does_not_stack_outputs_of_different_dtypes():
    def largest(x):
        return x.max(-1), x.argmax(-1)

    with pytest.raises(us.UlpscopeError, match="several outputs"):
        us.calibrate(largest, largest, drawer("f4", (2, 4)), **QUICK).export("pytest")


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.numpy])
@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_a_function_of_tensors_need_not_return_one(read, name):
    def total(x):
        return read(x.sum())

    t = us.calibrate(total, torch.sum, lambda rng: torch.tensor(rng.random(4)), **QUICK)
    x = torch.arange(4.0).double()
    exec(t.export(name), {"actual": total(x), "expected": x.sum()})
    with pytest.raises(AssertionError):
        exec(t.export(name), {"actual": total(x + 1e-12), "expected": x.sum()})
