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
    assert list(table["standing"]["8"]) == ["recommended"] * 2 and "recommended" not in {
        *table["standing"]["12"]
    }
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
