import nbformat
import pytest
from execution import NOTEBOOKS, execute, outputs

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@pytest.mark.notebook
@each_notebook
def test_runs_cleanly(path):
    notebook = execute(path)
    assert [output.text for output in outputs(notebook) if output.get("name") == "stderr"] == []
    assert pictures(notebook) == pictures(nbformat.read(path, as_version=4)) > 0
    assert "unrecorded" not in str(outputs(notebook))
    if path.stem == "05_greater_grid_sampler":
        assert "recorded on x86_64" in str(outputs(notebook))
    if path.stem == "01_matrix_exp":
        text = str(outputs(notebook))
        assert any(
            f"real fix, {n} of {n} cases pass. With the stop-gap, {n} of {n}" in text for n in (16, 18)
        )
