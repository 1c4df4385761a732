"""The notebooks, run from the copy that `ulpscope lab` makes."""

import re
from importlib import util

import nbformat
import pytest
from helpers.execution import IN_THE_BROWSER, NOTEBOOKS, ROOT, check, execute, outputs

from ulpscope._ui.cli import main

# The others need no extra.
NEEDS = {"01": "torch", "04": "torch", "06": "torch", "08": "torch transformers", "09": "torch transformers"}
# These do the same with frameworks and without, so they run only without.
PLAIN = ("00", "07")
# This one runs whole without frameworks. With them, only its first cell and those that they change run again.
MOSTLY_PLAIN, CHANGED_BY_FRAMEWORKS = "05", r"\bsides\b|find_spec"


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def fetch_the_model():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")


@pytest.mark.notebook
@each(
    [
        path
        for path in NOTEBOOKS
        if path.name != IN_THE_BROWSER and path.name[:2] not in (*PLAIN, MOSTLY_PLAIN)
    ]
)
def test_runs_cleanly(path, tmp_path):
    if missing := [name for name in NEEDS.get(path.name[:2], "").split() if not util.find_spec(name)]:
        pytest.skip(f"it needs {' and '.join(missing)}")
    if "transformers" in NEEDS.get(path.name[:2], ""):
        fetch_the_model()
    main(["lab", str(tmp_path), "--no-open"], standalone_mode=False)
    check(execute(tmp_path / "notebooks" / path.name), path.name)


@pytest.mark.notebook
def test_the_cells_that_frameworks_change_run_cleanly(tmp_path):
    main(["lab", str(tmp_path), "--no-open"], standalone_mode=False)
    (path,) = tmp_path.glob(f"notebooks/{MOSTLY_PLAIN}_*.ipynb")
    notebook = nbformat.read(path, as_version=4)
    first, *others = (cell for cell in notebook.cells if cell.cell_type == "code")
    notebook.cells = [first, *(cell for cell in others if re.search(CHANGED_BY_FRAMEWORKS, cell.source))]
    nbformat.write(notebook, path)
    found = outputs(execute(path))
    assert [output for output in found if output.get("name") == "stderr"] == []
    assert "unrecorded" not in str(found)
    assert ("torch 2" in str(found)) == bool(util.find_spec("torch"))


@pytest.mark.notebook
@each([path for path in NOTEBOOKS if path.name[:2] in (*PLAIN, MOSTLY_PLAIN)])
def test_runs_without_a_framework(path, python, core_python, tmp_path):
    python("-m", "ulpscope", "lab", ".", "--no-open", interpreter=core_python)
    done = python(ROOT / "tests/helpers/execution.py", f"notebooks/{path.name}", interpreter=core_python)
    assert done.returncode == 0, done.stderr
    assert "torch 2" not in (tmp_path / "notebooks" / path.name).read_text()


@each([path for path in NOTEBOOKS if path.name[:2] in NEEDS])
def test_the_first_cell_says_what_to_install(path, python, core_python):
    first = next(cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code")
    errors = python("-c", first.source, interpreter=core_python).stderr
    assert f"`%pip install {NEEDS[path.name[:2]]}`" in errors.splitlines()[-1]
    assert "ModuleNotFoundError" not in errors
