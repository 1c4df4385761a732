"""Executes notebooks. Run as a script, it refreshes the outputs stored in them."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
WIDGET = "application/vnd.jupyter.widget-view+json"


def execute(path):
    notebook = nbformat.read(path, as_version=4)
    options = {"record_timing": False, "store_widget_state": False, "timeout": 600}
    return NotebookClient(notebook, resources={"metadata": {"path": str(path.parent)}}, **options).execute()


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def refresh(path):
    """A widget is dead without its kernel, so only the explorer's stand-in text is kept."""
    notebook = execute(path)
    for cell in notebook.cells:
        for output in list(cell.get("outputs", ())):
            if output.get("data", {}).pop(WIDGET, None) and "interactive" not in output.data["text/plain"]:
                cell.outputs.remove(output)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for each in [Path(name).absolute() for name in sys.argv[1:]] or NOTEBOOKS:
        print(each.name, flush=True)
        refresh(each)
