"""Files that earlier releases wrote. A sample is never remade: a new format version adds one."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers.execution import ROOT

import ulpscope as us
from ulpscope._ui.cli import main

STORED = Path(__file__).parents[1] / "stored"


def fields(value, path=""):
    """The path and type of every value in a JSON document. A list is known by its first item."""
    if isinstance(value, dict):
        return {field for key, item in value.items() for field in fields(item, f"{path}/{key}")}
    return fields(value[0], f"{path}[]") if isinstance(value, list) and value else {(path, type(value))}


@pytest.mark.parametrize("sample", sorted(path.name for path in STORED.glob("*_v*")))
def test_some_test_opens_the_sample(sample):
    assert any(sample in path.read_text() for path in STORED.parent.glob("*/test_*.py"))


def test_a_lab_manifest_still_tells_untouched_files_from_edited_ones(tmp_path):
    untouched, edited = "notebooks/00_start_here.ipynb", "notebooks/02_mean_int.ipynb"
    shutil.copy(STORED / "lab_v1.json", tmp_path / ".ulpscope-lab.json")
    (tmp_path / "notebooks").mkdir()
    (tmp_path / untouched).write_text("old")
    (tmp_path / edited).write_text("mine")
    main(["lab", str(tmp_path), "--no-open"], standalone_mode=False)
    assert (tmp_path / untouched).read_bytes() == (ROOT / untouched).read_bytes()
    assert (tmp_path / edited).read_text() == "mine"


def test_a_reproducers_inputs_open():
    saved = us.load(STORED / "reproducer_v1.safetensors")
    x = saved["x0"].view(np.float32).reshape(2, 8)
    assert x[0, 0] == np.float32(100.12573)
    np.testing.assert_allclose(saved["reference"], x.astype(np.float64).var(-1), rtol=1e-9)
    assert saved["traced"].tolist() == [0.310546875, 0.4716796875]


def test_a_reproducer_runs(capsys):
    runpy.run_path(str(STORED / "reproducer_v1.py"))
    here, traced = capsys.readouterr().out.splitlines()
    assert traced == "traced: 0.00141 relative error"
    assert 1e-5 < float(here.split()[1]) < 1e-2


# Other programs read the next two, so a later release may add to them and take nothing away.


def test_a_tolerance_keeps_its_fields():
    found = us.calibrate(
        "numpy", "exact", lambda rng: (rng.random(8, np.float32),), "sum", draws=50, fresh_draws=50
    )
    stored = json.loads((STORED / "tolerance_v1.json").read_text())
    assert fields(stored) <= fields(json.loads(found.export("json")))


def test_the_pytest_report_keeps_its_fields(python, tmp_path):
    check = "np.testing.assert_allclose(np.float32([1, 2]), np.float32([1, 2.0000002]), rtol=0.1)"
    (tmp_path / "test_sample.py").write_text(f"import numpy as np\n\n\ndef test_loose():\n    {check}\n")
    python("-m", "pytest", "--ulpscope", "--ulpscope-json=report.json")
    stored = json.loads((STORED / "pytest_report_v1.json").read_text())
    assert fields(stored) <= fields(json.loads((tmp_path / "report.json").read_text()))
