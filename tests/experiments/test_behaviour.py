import itertools
import json

import numpy as np
import pytest
import torch
from helpers.catalogue import REPRESENTATIVE
from helpers.moody import moody
from helpers.oracle import dtype_of
from helpers.rms_kernels import Block, ForgetsMean, drops_tail, fused_rms_norm, rms_norm, small_eps

import ulpscope as us
from ulpscope._operators.lookup import CATALOGUE

# One operator per kind of layout and of result. The whole catalogue would take minutes.


def failing(text):
    """The ids of the exported cases that fail."""
    exec(text, names := {})
    (test,) = (value for name, value in names.items() if name.startswith("test_"))
    failed = []
    for case in names["CASES"]:
        try:
            test(*case.values)
        except (AssertionError, ValueError):
            failed.append(case.id)
    return failed


def through_float32(x):
    return (np.cumsum(x.astype("float32"))[-1] / np.float32(x.size)).astype(x.dtype)


def test_every_position_of_a_zero():
    frame = us.behaviour("matrix_rank", ["torch"]).frame
    found = dict(zip(frame["case"].str.removeprefix("float32 "), frame["exact"], strict=True))
    shapes = [
        s
        for s in (*itertools.product((0, 3), repeat=2), *itertools.product((0, 2), (0, 3), (0, 3)))
        if 0 in s
    ]
    assert found.keys() == {"x".join(map(str, shape)) for shape in shapes}
    assert [found[shape] for shape in ("0x3", "2x3x0", "0x3x3")] == ["0", "[0, 0]", "empty (0)"]
    assert set(frame["outcome"]) == {"right"}


@pytest.mark.parametrize(
    ("op", "grad"),
    [(op, grad) for op in REPRESENTATIVE for grad in (False, *CATALOGUE[op].gradients)],
)
def test_the_zero_size_grid_works_for_any_operator(op, grad):
    grid = us.behaviour(op, ["torch", "exact"], grad=grad)
    assert "right" in set(grid.frame["outcome"])
    assert "wrong" not in set(grid.frame["outcome"])
    assert json.dumps(grid.to_dict(), allow_nan=False)


def test_outcomes():
    sides = [through_float32, lambda x: x.mean(keepdims=True), "numpy"]
    cases = {"whole": np.array([2, 4]), "half": np.array([-1, -2]), "large": np.full(2, 2**24 + 1)}
    frame = us.behaviour("mean", sides, cases).frame
    assert list(frame["exact"][::3]) == ["3", "-3/2", "16777217"]
    assert list(frame["outcome"][::3]) == ["right", "convention", "wrong"]
    assert set(frame["outcome"][1::3]) == {"wrong"}
    assert set(frame["outcome"][2::3]) == {"right"}


def test_a_crash_is_a_cell(bare):
    grid = us.behaviour("sum", [us.on(bare, moody)], [np.ones(3), np.ones(8)])
    assert list(grid.frame["outcome"]) == ["crashed", "right"]
    assert "SIGSEGV" in grid._repr_html_()


def test_the_export_fails_exactly_where_the_side_does():
    cases = {"half": np.array([-1, -2]), "large": np.full(2, 2**24 + 1), "<b>'\n": np.array([1, 1])}
    grid = us.behaviour("mean", [through_float32], cases)
    assert failing(grid.export()) == ["large"]
    assert "passes 2 of these 3" in grid.export()
    assert "<b>'" not in grid._repr_html_()
    grid = us.behaviour("softmax", ["numpy", "torch"])
    assert failing(grid.export("torch")) == []
    assert failing(grid.export("numpy")) == list(grid.frame.query("outcome == 'raised'")["case"])


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_exported_float_cases_leave_room_for_rounding_only(dtype):
    cases = [np.random.default_rng(n).random(9).astype(dtype_of(dtype)) for n in range(3)]
    grid = us.behaviour("softmax", ["torch", us.on("torch", lambda t: t.softmax(0) * 1.1)], cases)
    assert (len(failing(grid.export("torch"))), len(failing(grid.export("lambda")))) == (0, 3)


def test_the_grid_under_pytest(tmp_path, python):
    us.behaviour("matrix_rank", ["torch"], settings=[{}, {"rtol": 0.1}]).export(
        path=tmp_path / "test_rank.py"
    )
    assert "20 passed" in python("-m", "pytest").stdout


def test_the_safe_range_of_a_float32_detour():
    found = us.safe_range("mean", through_float32, [(2,), (64,), (100,)], "int32")
    assert found.limits == {"2": 2**23, "64": 2**18, "100": 2**17}
    assert all(found.counterexamples.values())
    assert failing(found.export()) == []
    x = np.random.default_rng(0).integers(2**16, 2**17, (2000, 100), "int32", endpoint=True)
    assert [through_float32(row) for row in x] == list(x.sum(1) // 100)


def test_the_safe_range_of_an_overflow_by_exhaustion():
    def narrow(x):
        return x.sum(dtype="int8") // np.int8(2)

    found = us.safe_range("mean", narrow, [(2,)], "int8")
    wrong = [
        max(map(abs, pair))
        for pair in itertools.product(range(-128, 128), repeat=2)
        if not -128 <= sum(pair) < 128
    ]
    assert found.limits["2"] < min(wrong) <= 2 * found.limits["2"]
    assert "rounded down" in found.convention
    assert us.safe_range("mean", "numpy", [(3,)], "int16").limits == {"3": 2**15 - 1}


@pytest.mark.parametrize(
    ("op", "side", "shape", "dtype", "limit"),
    [
        ("greater_than", lambda x, y: x.astype("f4") > y.astype("f4"), (1,), "int64", 2**24),
        ("greater_than", lambda x, y: x != x, (1,), "int32", 0),
        ("greater_than", lambda x, y: x - y > 0, (8,), "int32", 2**29),
        (
            "mean",
            lambda x: np.trunc(x.mean() + np.sign(x.mean()) / 2).astype(x.dtype),
            (2,),
            "int16",
            2**15 - 1,
        ),
    ],
)
def test_safe_ranges_of_known_functions(op, side, shape, dtype, limit):
    assert list(us.safe_range(op, side, [shape], dtype).limits.values()) == [limit]


def test_cases_without_one_right_answer_are_left_out():
    image, tie, clear = np.array([[[[1.0, 2]]]]), np.zeros((1, 1, 1, 2)), np.ones((1, 1, 1, 2))
    hundreds = np.full((1, 2), 100, "int8")
    for grid in (
        us.behaviour("grid_sample", ["torch"], [(image, tie), (image, clear)], mode="nearest"),
        us.behaviour("matrix_rank", ["numpy"], [np.diag([1, 0.5]), np.eye(2)], tol=0.5),
        us.behaviour("matmul", ["numpy"], [(hundreds, hundreds.T), (hundreds // 50, hundreds.T // 50)]),
    ):
        assert "passes 1 of these 1 case; 1 without one right answer" in grid.export()


def test_an_integer_tolerance_says_that_none_is_right():
    t = us.calibrate(
        through_float32, "exact", lambda rng: rng.integers(0, 2**28, 8), "mean", draws=10, fresh_draws=0
    )
    assert t.rtol == t.atol == 0 and str(t).startswith("test for equality, with |input| <=")


@pytest.mark.parametrize(
    "call",
    [
        lambda: us.behaviour("sum", []),
        lambda: us.behaviour("sum", ["numpy"], []),
        lambda: us.behaviour("sum", ["numpy"], np.ones(3)),
        lambda: us.behaviour("sum", ["numpy"], settings=["axis"]),
        lambda: us.behaviour("matmul", ["numpy"], [np.ones(3)]),
        lambda: us.behaviour("sum", ["numpy"]).export("torch"),
        lambda: us.safe_range("mean", "numpy", [(3,)], "float32"),
        lambda: us.safe_range("mean", "torch", [(3,)], "int32"),
        lambda: us.safe_range(np.mean, np.mean, [(3,)], "int32"),
        lambda: us.behaviour("matmul", ["torch"], grad="all"),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(us.UlpscopeError):
        call()


X, W = torch.linspace(-1, 2, 12).reshape(3, 4), torch.linspace(1, 2, 4)


def test_the_zero_size_grid_follows_an_example():
    def first_row(x, w):
        return rms_norm(x, w) + 0 * x[0]

    grid = us.behaviour(rms_norm, [fused_rms_norm, first_row], inputs=(X, W))
    assert list(grid.frame["case"][::2]) == [f"float32 {s}" for s in ("0x4 and 4", "3x0 and 0", "0x0 and 0")]
    assert list(grid.frame["outcome"]) == ["right", "raised", "right", "right", "right", "raised"]
    assert failing(grid.export()) == []


def test_settings_are_keywords_of_the_functions():
    cases = {"small": {"x": X / 100, "w": W}, "misfit": {"x": X, "w": W[:3]}}
    grid = us.behaviour(rms_norm, [fused_rms_norm, small_eps], cases, [{"eps": 1e-3}, {"eps": 0.0}])
    assert list(grid.frame["outcome"]) == ["right", "wrong", "right", "right", *["raised"] * 4]
    assert grid.frame["exact"][4].startswith("undefined")
    assert (failing(grid.export()), failing(grid.export("small_eps"))) == ([], ["small, eps=0.001"])
    with pytest.raises(us.UlpscopeError, match="drops_tail got an unexpected keyword"):
        us.behaviour(rms_norm, [drops_tail], cases, [{"eps": 0.1}])


def test_each_gradient_and_each_output_is_exported():
    grid = us.behaviour(Block(), [Block(fused_rms_norm), Block(ForgetsMean.apply)], {"a": X}, grad=True)
    assert list(grid.frame["outcome"]) == ["right", "wrong"]
    assert (failing(grid.export()), failing(grid.export("Block 2"))) == ([], ["a, linear.weight", "a, x"])
    grid = us.behaviour(lambda x: (x.sum(), x.max()), [lambda x: (x.sum(), x.min())], {"a": X.numpy()})
    assert failing(grid.export()) == ["a, [1]"]


@pytest.mark.parametrize("op", ["exp", torch.exp])
def test_a_truncating_store_is_wrong(op):
    def truncating(x):
        return (x.float().exp().view(torch.int32) & -65536).view(torch.float32).bfloat16()

    grid = us.behaviour(op, [truncating, torch.exp], [torch.linspace(-3, 3, 400).bfloat16()])
    assert list(grid.frame["outcome"]) == ["wrong", "right"]
    assert "still wrong" in grid.export()
