import dataclasses
import importlib

import numpy as np
import pytest
from helpers.execution import ROOT


@pytest.fixture
def scorecard(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("scorecard")


def test_there_are_40_cells_and_100_bugs(scorecard):
    assert len({cell.name for cell in scorecard.CELLS}) >= 40
    assert sum(len(scorecard.BUGS[op]) for op in {cell.family.op for cell in scorecard.CELLS}) >= 100


def test_one_cell_is_counted_rightly(scorecard):
    cell = next(cell for cell in scorecard.CELLS if cell.name == "sum float32")
    results = scorecard.run(cell, 0, 40, ["numpy"])
    tolerances = [scorecard.calibrated(cell, 0, p, draws=30, fresh_draws=0) for p in (True, False)]
    assert (list(results.others), results.blamed) == (["baseline", "numpy"], [])
    portable = scorecard.scored(cell, results, tolerances).scores[scorecard.OURS[0]]
    assert (portable.fresh, portable.bugs["dropped block"]) == (0, 1)

    def spoiled(draws, value=1e3):
        y = results.expected.copy()
        y[:draws, 0] = value
        return y

    bugs = {"on 38": spoiled(38), "on 37": spoiled(37), "NaN": spoiled(40, np.nan)}
    known = dataclasses.replace(results, actual=spoiled(1), others={"other": spoiled(2)}, bugs=bugs)
    row = scorecard.scored(cell, known, tolerances)
    assert [(s.fresh, s.worst_other, s.caught) for s in row.scores.values()] == [(1 / 40, 2 / 40, 2)] * 6
    assert scorecard.targets([row]).count("not met") == 5
    assert "| 2.50% | 2.50% | 1 of 1 | 5.00% | 1 of 1 | 2 of 3 |" in scorecard.summary([row])


def test_an_exported_test_is_scored_on_one_cell(scorecard):
    tests = importlib.import_module("scorecard_tests")
    row = tests.scored(next(cell for cell in scorecard.CELLS if cell.name == "tanh float16"), ["numpy"])
    ours = row.scores[tests.OURS]
    assert (any(ours.fresh), ours.alarms) == (False, {})
    assert "short rational form" in ours.caught
    assert "interpolated table" in row.within_rounding
    assert f"| {len(ours.caught)} of {len(row.bugs)} " in tests.summary([row])
