"""The notebooks, run from the copy that `ulpscope lab` makes."""

from importlib import util

import nbformat
import pytest
from execution import IN_THE_BROWSER, NOTEBOOKS, check, execute

from ulpscope._cli import main

# The others need no extra.
NEEDS = {"01": "torch", "04": "torch", "06": "torch", "08": "torch transformers"}


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def fetch_the_model():
    import transformers

    try:
        for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
            kind.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")


@pytest.mark.notebook
@each([path for path in NOTEBOOKS if path.name != IN_THE_BROWSER])
def test_runs_cleanly(path, tmp_path):
    if missing := [name for name in NEEDS.get(path.name[:2], "").split() if not util.find_spec(name)]:
        pytest.skip(f"it needs {' and '.join(missing)}")
    if path.stem == "08_whole_model":
        fetch_the_model()
    main(["lab", str(tmp_path), "--no-open"], standalone_mode=False)
    check(execute(tmp_path / "notebooks" / path.name), path.name)


@each([path for path in NOTEBOOKS if path.name[:2] in NEEDS])
def test_the_first_cell_says_what_to_install(path, python, core_python):
    first = next(cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code")
    errors = python("-c", first.source, interpreter=core_python).stderr
    assert f"`%pip install {NEEDS[path.name[:2]]}`" in errors.splitlines()[-1]
    assert "ModuleNotFoundError" not in errors
