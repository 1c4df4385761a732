import ctypes
import json

import numpy as np
import pytest

import ulpscope as us

QUICK = {"draws": 10, "fresh_draws": 50, "progress": False}


def tail_dropped(x):
    return x[: len(x) // 8 * 8].sum()


def test_each_cell_has_its_own_state_and_tolerance(tmp_path):
    options = {"op": "sum", "shapes": "8, 12", "dtypes": ["float64", "float32"], "current": (1e-10, 0)}
    grid = us.calibrate_grid(tail_dropped, "exact", **options, **QUICK)
    table = grid.frame.set_index(["shape", "dtype"])
    assert list(table["state"]) == ["sound", "sound", "at fault", "at fault"]
    assert list(table["standing"]) == ["recommended"] * 2 + ["no tolerance"] * 2
    skewed = us.calibrate_grid(lambda x: x.sum() * 1.01, "exact", op="sum", shapes="8", **QUICK)
    assert "the formulas differ" in skewed.left_out["float64 8"]
    narrow, wide = (table.loc["8", dtype] for dtype in ("float32", "float64"))
    assert wide.rtol + wide.atol < 1e-13 < 1e-8 < narrow.rtol + narrow.atol < 1e-4
    assert wide.current_fails == 0 < narrow.current_fails
    assert grid.export("json", tmp_path / "t.json") == (tmp_path / "t.json").read_text()
    assert len(json.loads(json.dumps(grid.to_dict(), allow_nan=False))["frame"]) == 4
    assert "4 cells: 2 at fault, 2 sound" in us.report(grid)


def test_a_tolerance_that_passes_zeros_is_left_out():
    def forgetful(x):
        return x.sum() if len(x) == 4 else x.sum() * 0

    grid = us.calibrate_grid(forgetful, "exact", op="sum", shapes="4, 5", **QUICK)
    assert list(grid.tolerances) == ["float64 4"] and "zeros" in grid.left_out["float64 5"]
    assert "float64 5" in grid.export() and np.isnan(grid.frame["rtol"][1])
    with pytest.raises(us.UlpscopeError, match=r"No cell has a tolerance.*zeros"):
        us.calibrate_grid(forgetful, "exact", op="sum", shapes="5", **QUICK).export()


def test_a_narrow_softmax_gets_a_tolerance_that_catches_something():
    grid = us.calibrate_grid("softmax", sides=["torch", "exact"], shapes="8", dtypes="bfloat16", **QUICK)
    (t,) = grid.tolerances.values()
    assert t.rtol < 0.1 and t.fresh_draws == 50 and not t.objection


def test_a_fault_that_only_the_check_meets_changes_the_verdict():
    def rarely(x):
        return x.sum() * (1 + 1e-9 * (x[0] < 0.02))

    options = {"op": "sum", "shapes": "4", "draws": 10, "progress": False}
    states = [
        us.calibrate_grid(rarely, "exact", fresh_draws=n, **options).frame["state"][0] for n in (1, 300)
    ]
    assert states == ["sound", "at fault"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sides": ["numpy"]}, "sides is a pair"),
        ({"sides": ["numpy", "nupmy"]}, "Unknown side"),
        ({"axes": 0}, "Did you mean 'axis'"),
        ({"fresh_draws": 0}, "fresh_draws must be"),
        ({"scale": 0}, "scale must be"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(us.UlpscopeError, match=message):
        us.calibrate_grid("sum", **{"sides": ["numpy", "exact"]} | options)


@pytest.mark.parametrize("example", [None, np.arange(4, dtype="f2").reshape(2, 2)])
def test_a_black_box_only_gets_the_dtype_and_shape_that_were_asked_for(example):
    seen = set()

    def box(x):
        seen.add((x.dtype.name, x.shape))
        return np.frombuffer(ctypes.string_at(x.ctypes.data, x.nbytes)).reshape(x.shape)

    grid = us.calibrate_grid(box, np.positive, example, shapes="3x8", dtypes="float64", **QUICK)
    assert list(grid.tolerances) == ["float64 3x8"] and seen == {("float64", (3, 8))}


def test_a_side_that_relies_on_the_structure_of_the_example_is_not_blamed():
    def weighted(p):
        return (p * p).sum() / p.sum()

    def trusting(p):
        return (p * p).sum()

    def tail_ignored(p):
        return weighted(p[:4])

    example, options = np.array([0.5, 0.25, 0.1875, 0.0625]), {"op": weighted, "shapes": "6", **QUICK}
    grid = us.calibrate_grid(trusting, weighted, example, **options)
    assert list(grid.frame["state"]) == ["no result"] and "draw(rng, shape)" in grid.left_out["float64 6"]
    assert list(us.calibrate_grid(tail_ignored, weighted, example, **options).frame["state"]) == ["at fault"]


def test_inputs_of_mixed_formats_are_looked_up_by_all_their_dtypes():
    def scaled(x, w):
        return x * w.astype(x.dtype)

    x, w = np.linspace(1, 2, 4, dtype="f4"), np.linspace(2, 3, 4, dtype="f2")
    grid = us.calibrate_grid(scaled, "exact", (x, w), dtypes=["float32", "float64"], **QUICK)
    assert [t.dtype for t in grid.tolerances.values()] == ["float32", "float64"]
    exec(text := grid.export("numpy"), scope := {})
    assert "The inputs mix float32 and float16." in text
    scope["check"](x * (1 + 2e-7), x, x, w)
    with pytest.raises(AssertionError):
        scope["check"](x * (1 + 2e-7), x, x.astype("f8"), w)
    for inputs in ((x, x), (w, w)):
        with pytest.raises(KeyError):
            scope["check"](x, x, *inputs)


@pytest.mark.parametrize(
    ("inputs", "note"),
    [
        (np.full(4, 0.1), "all the same input"),
        (lambda rng: rng.random(rng.integers(2, 9)), "differ in shape"),
    ],
)
def test_the_export_says_when_draws_do_not_stand_for_their_cell(inputs, note):
    assert note in us.calibrate_grid(np.sum, np.sum, inputs, **QUICK).export()


def test_a_side_that_cannot_be_judged_is_noted_once():
    def box(x):
        return np.tanh(np.frombuffer(ctypes.string_at(x.ctypes.data, x.nbytes)))

    grid = us.calibrate_grid(lambda x: box(x) * 1.001, box, np.linspace(1, 2, 8), **QUICK)
    assert " ".join(grid._entries[0].tolerance.notes).count("actual could not be judged") == 1
