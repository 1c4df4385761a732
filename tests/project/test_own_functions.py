"""Notebook 06 with a reader's cell of functions in place of its own."""

import matplotlib.pyplot as plt
import nbformat
import pytest
from helpers.execution import ROOT

FAULTY_NUMPY = """
def reference(x, w):
    return x * w, x.sum()

def mine(x, w):
    return x * w, x[:-1].sum()

example = {"x": np.float32([0.3, -1.2, 0.7]), "w": np.float32(2)}
kernels, dtypes = [mine, lambda x, w: x[99, 0]], None
"""
SOUND_TORCH = """
def reference(x):
    return np.tanh(x.astype(np.float32)).astype(x.dtype)

kernels, example, dtypes = [torch.nn.Tanh()], torch.tensor([0.3, -1.2, 0.7]).half(), None
"""


@pytest.mark.notebook
@pytest.mark.parametrize(
    ("functions", "answer", "oks"),
    [
        (FAULTY_NUMPY, "`mine` is **faulty** on the example", [False, False]),
        (SOUND_TORCH, "`Tanh` is **sound** on the example, and fails on 0 of", [True]),
    ],
    ids=["faulty NumPy", "sound torch"],
)
def test_it_runs_to_its_end_and_speaks_of_them(functions, answer, oks):
    pytest.importorskip("torch")
    cells, names = nbformat.read(ROOT / "notebooks/06_your_own_kernel.ipynb", as_version=4).cells, {}
    (place,) = (i for i, cell in enumerate(cells) if "functions" in cell.metadata.get("tags", ()))
    cells[place].source = functions
    for cell in (cell for cell in cells if cell.cell_type == "code"):
        exec(cell.source, names)
    plt.close("all")
    assert answer in names["lines"][0] and [found.ok for found in names["checks"]] == oks
    prose = " ".join(cell.source for cell in cells[place:] if cell.cell_type == "markdown")
    assert not any(word in prose for word in ("first_try", "repaired", "softmax", "bfloat16", "two kernels"))
