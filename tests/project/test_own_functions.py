"""Notebook 06 with a reader's cell of functions in place of its own."""

import matplotlib.pyplot as plt
import nbformat
import pytest
from helpers.execution import ROOT
from helpers.explorer import shown

FAULTY_NUMPY = """
def reference(x, w):
    return x * w, x.sum(-1)

def mine(x, w):
    return x * w, x[:, :-1].sum(-1)

def draw(rng):
    return {"x": rng.standard_normal((3, 5), np.float32), "w": rng.standard_normal(5, np.float32)}

kernels = [mine, lambda x, w: x[99]]
"""
SOUND_TORCH = """
def reference(x):
    return np.tanh(x.astype(np.float32)).astype(x.dtype)

def draw(rng):
    return torch.tensor(rng.standard_normal(7)).half()

kernels = [torch.nn.Tanh()]
"""


@pytest.mark.notebook
@pytest.mark.parametrize(
    ("functions", "answer", "printed"),
    [
        (FAULTY_NUMPY, "actual (mine) is at fault", ["No kernel was found sound", "mine fails"]),
        (SOUND_TORCH, "neither side is at fault", ["these builds only", "Tanh passes"]),
    ],
    ids=["faulty NumPy", "sound torch"],
)
def test_it_runs_to_its_end_and_speaks_of_them(functions, answer, printed, capsys):
    pytest.importorskip("torch")
    cells, names = nbformat.read(ROOT / "notebooks/06_your_own_kernel.ipynb", as_version=4).cells, {}
    (place,) = (i for i, cell in enumerate(cells) if "functions" in cell.metadata.get("tags", ()))
    cells[place].source = functions
    for cell in (cell for cell in cells if cell.cell_type == "code"):
        if cell.source.startswith("us.explore("):
            assert "Unexpected" not in shown(eval(cell.source, names))
        else:
            exec(cell.source, names)
    plt.close("all")
    text = capsys.readouterr().out
    assert answer in names["lines"][0] and "Use **rtol" in names["lines"][-1]
    assert all(each in text for each in printed), text
    assert names["table"].calibrated.iloc[0] == ("passes" if names["cleared"] else "fails")
    prose = " ".join(cell.source for cell in cells[place:] if cell.cell_type == "markdown")
    assert not any(word in prose for word in ("`sound`", "`wrong`", "bfloat16", "127", "two kernels"))
