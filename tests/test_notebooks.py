import nbformat
import pytest
from execution import NOTEBOOKS, execute, outputs

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


def fetch_the_model():
    transformers = pytest.importorskip("transformers")
    try:
        for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
            kind.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")


@pytest.mark.notebook
@each_notebook
def test_runs_cleanly(path):
    if path.stem == "08_whole_model":
        fetch_the_model()
    notebook = execute(path)
    assert [output.text for output in outputs(notebook) if output.get("name") == "stderr"] == []
    assert pictures(notebook) == pictures(nbformat.read(path, as_version=4)) > 0
    assert "unrecorded" not in str(outputs(notebook))
    if path.stem == "05_greater_grid_sampler":
        assert "recorded on x86_64" in str(outputs(notebook))
    if path.stem == "08_whole_model":
        shown = [output.get("data", {}).get("text/plain", "") for output in outputs(notebook)]
        assert sum(text.startswith("no step is at fault") for text in shown) == 2
        assert sum(text.startswith("aten._to_copy in transformer.h.3.attn.c_attn") for text in shown) == 3
    if path.stem == "01_matrix_exp":
        text = str(outputs(notebook))
        assert any(
            f"real fix, {n} of {n} cases pass. With the stop-gap, {n} of {n}" in text for n in (16, 18)
        )
