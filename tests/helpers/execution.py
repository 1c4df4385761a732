"""Executes and checks notebooks. Run as a script, it also refreshes the outputs stored in them."""

import sys
from importlib.util import find_spec
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# It runs once, under the browser test.
IN_THE_BROWSER = "01_matrix_exp.ipynb"
WIDGET = "application/vnd.jupyter.widget-view+json"


def execute(path):
    notebook = nbformat.read(path, as_version=4)
    options = {"record_timing": False, "store_widget_state": False, "timeout": 600}
    return NotebookClient(notebook, resources={"metadata": {"path": str(path.parent)}}, **options).execute()


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


def check(notebook, name):
    found, text = outputs(notebook), str(outputs(notebook))
    noise = [each for each in found if each.get("name") == "stderr" or each.output_type == "error"]
    assert noise == [], noise
    assert pictures(notebook) == pictures(nbformat.read(ROOT / "notebooks" / name, as_version=4)) > 0
    assert "unrecorded" not in text
    if name.startswith("01"):
        assert any(
            f"real fix, {n} of {n} cases pass. With the stop-gap, {n} of {n}" in text for n in (16, 18)
        )
    if name.startswith("05"):
        assert "recorded on x86_64" in text
    if name.startswith("09"):
        shown = [output.get("data", {}).get("text/plain", "") for output in found]
        assert sum(each.startswith("neither side is at fault") for each in shown) == 2
        assert "(narrow accumulator)" in text and "(blocks along the wrong axis)" in text
        assert "the kernel fails none of its 3 stored cases" in text
    if name.startswith("08"):
        shown = [output.get("data", {}).get("text/plain", "") for output in found]
        assert sum(each.startswith("no step is at fault") for each in shown) == 2
        assert sum(each.startswith("aten._to_copy in transformer.h.3.attn.c_attn") for each in shown) == 3
        for needs, headline in (
            ("onnxruntime", "mlp.act: different code"),
            ("paddle", "attn.c_proj: different"),
        ):
            assert (f"the versions part in {headline}" in text) == bool(find_spec(needs))


def refresh(path):
    """A widget is dead without its kernel, so only the explorer's stand-in text is kept."""
    notebook = execute(path)
    for cell in notebook.cells:
        for output in list(cell.get("outputs", ())):
            is_widget = output.get("data", {}).pop(WIDGET, None)
            # A progress bar that has ended leaves an empty output.
            if output.get("data") == {} or (is_widget and "interactive" not in output.data["text/plain"]):
                cell.outputs.remove(output)
    nbformat.write(notebook, path)
    check(notebook, path.name)


if __name__ == "__main__":
    for each in [Path(name).absolute() for name in sys.argv[1:]] or NOTEBOOKS:
        print(each.name, flush=True)
        refresh(each)
