"""The original cases on the old builds. `make test-builds` adds those and runs this file."""

import numpy as np
import pytest
from helpers.execution import ROOT

import ulpscope as us
from ulpscope._operators.lookup import find
from ulpscope._sides import environments
from ulpscope._sides.resolve import resolve
from ulpscope._sides.side import Inputs

pytestmark = pytest.mark.builds
PADDLES = ["paddle262", "paddle300", "paddle331"]


@pytest.mark.parametrize("path", sorted((ROOT / "data").glob("*.json.gz")), ids=lambda path: path.name)
def test_recordings_are_what_the_builds_give(path):
    """Bit for bit where nothing is rounded. Elsewhere the processor may differ from the recorded one."""
    recording = us.load(path)
    cases = list(recording._cases.values())
    for case in cases[:: len(cases) // 40 + 1]:
        if case.op.startswith("greater") and case.inputs[0].shape != case.inputs[1].shape:
            continue  # Paddle-Lite can crash on these, so its wrong answers need not repeat
        op = find(case.op, dict(case.params))
        for name, recorded in case.results.items():
            live = resolve(f"{recording.name}:{name}", op).run(Inputs.of(case.inputs))
            assert live.status == recorded.status
            if live.value is not None:
                assert live.value.dtype == recorded.value.dtype
                rtol = {"matrix_exp": 1e-12, "softmax": 1e-6}.get(case.op, 0)
                us.assert_close(live.value, recorded.value, rtol=rtol)


@pytest.mark.parametrize(
    ("actual", "expected", "culprit"),
    [
        ("paddle331", "scipy114", "neither"),
        ("paddle331", "scipy117", "expected"),
        ("arm114:paddle", "arm114:scipy", "neither"),
        ("arm117:paddle", "arm117:scipy", "expected"),
    ],
)
def test_scipys_version_decides(original, actual, expected, culprit):
    verdict = us.diagnose(actual, expected, original, "matrix_exp")
    assert verdict.culprit == culprit
    assert ("emulated aarch64" in verdict.actual.side) == actual.startswith("arm")


def test_a_release_without_the_operator_is_unsupported(original):
    assert us.diagnose("paddle262", "exact", original, "matrix_exp").actual.status == "unsupported"


def test_vector_instructions_change_results():
    frames = [
        us.sweep("softmax", [side], [(64,)], "float32", draws=20).frame for side in ("torch", "torch_default")
    ]
    assert list(frames[0]["max_ulp"]) != list(frames[1]["max_ulp"])


def test_integer_means():
    cases = [np.full(3, 2**24 + 1, "int32"), np.full(2, 2**31 - 1, "int32"), np.full(2, 2**53 + 1)]
    values = us.behaviour("mean", PADDLES, cases).frame["value"].astype(int).to_numpy().reshape(3, 3)
    assert values.T.tolist() == [[2**24 + 1, -1, 2**53 + 1]] * 2 + [[2**24, -(2**31), 2**53]]


def test_the_rank_grid_tells_the_releases_apart():
    grid = us.behaviour("matrix_rank", PADDLES)
    assert list((grid.frame["outcome"] == "right").groupby(grid.frame["side"]).sum()) == [0, 1, 10]


def test_paddle_has_no_half_precision_unfold():
    assert set(us.sweep("unfold", PADDLES, dtypes=["float16", "bfloat16"], draws=1).frame["status"]) == {
        "unsupported"
    }


def test_lite_gives_every_element_of_a_bool_result():
    x, y = np.array([3, 1, 2**24 + 1], "int32"), np.array([2, 2, 2**24], "int32")
    assert us.diagnose("lite", "exact", (x, y), "greater_than").culprit == "neither"
    assert us.diagnose("lite", "exact", (x / 2, y / 2), "greater_than").actual.status == "unsupported"


def test_a_script_reproduces_a_finding_in_lite(tmp_path, python):
    found = us.search("greater_than", "lite", valid=lambda case: 0 < case.x.ndim < case.y.ndim, examples=40)
    assert found.found == "fault"
    found.export(tmp_path / "repro.py")
    assert "AssertionError: got" in python("repro.py", interpreter=environments.get("lite").python).stderr


def test_a_script_records_on_python_3_10(tmp_path, python):
    script = us.record("softmax", ["paddlelite", "paddle"], tmp_path / "r.py", dtypes="float32", draws=2)
    assert python(script, "-o", "r.gz", interpreter=environments.get("lite").python).returncode == 0
    recording = us.load(tmp_path / "r.gz")
    frame = us.sweep(
        "softmax", [recording["paddlelite"], recording["paddle"]], dtypes="float32", draws=2
    ).frame
    assert set(frame["grade"]) == {"sound"}
