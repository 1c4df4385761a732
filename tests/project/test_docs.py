import re
import shlex
import shutil

import click
import numpy as np
import pytest
from helpers.execution import ROOT

import ulpscope as us
from ulpscope._ui.cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a page's Python examples in an empty folder. Gives their variables and what they print."""
    monkeypatch.chdir(tmp_path)

    def run(page):
        names = {}
        for block in blocks(page):
            exec(block, names)
        return names, capsys.readouterr().out

    return run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_every_python_example_has_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert [page.name for page in PAGES if blocks(page) and f'{page.name}"' not in tests] == []


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.name)
def test_commands_take_the_options_shown(page):
    for line in re.findall(r"(?:^|\| )ulpscope (.*)", "".join(blocks(page, "sh")), re.M):
        command, words = main, shlex.split(line, comments=True)
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        assert command.make_context(command.name, words).params


def test_the_readme(run):
    printed = run("README.md")[1]
    assert printed.startswith("actual (variance) is at fault: precision loss")
    assert "aten.sub is the step to fix: cancellation" in printed
    assert "assert_allclose(actual, expected, rtol=" in printed


def test_functions(run):
    assert run("docs/functions.md")[0]["verdict"].culprit == "neither"


def test_traces(run, tmp_path):
    printed = run("docs/trace.md")[1]
    assert printed.startswith("aten.sub is the step to fix: cancellation")
    assert "the versions differ by ordinary bfloat16 rounding" in printed
    assert printed.endswith("1 different code\n")
    assert (tmp_path / "cancellation.safetensors").exists()


def test_files(run):
    assert run("docs/files.md")[1].startswith("undecided")


def test_the_interface(run):
    assert run("docs/interface.md")[1].startswith("neither side is at fault: rounding (on a sample of 2,500")


def test_edge_cases(run, tmp_path, paddle):
    assert run("docs/edge-cases.md")[0]["found"].skipped["known ties"] > 0
    assert (tmp_path / "test_rank.py").exists()


def test_machines(run, tmp_path, paddle):
    shutil.copytree(ROOT / "data", tmp_path / "data")
    printed = run("docs/machines.md")[1]
    assert printed.startswith("expected (scipy 1.17.1 (recorded on emulated aarch64)) is at fault")
    assert "RTOL" in printed


def test_extending(run):
    names, printed = run("docs/extending.md")
    assert printed.startswith("actual (ported) is at fault: precision loss")
    (op,) = names["OPERATORS"]
    x = np.float32([-3, 0.1, 7])
    assert us.diagnose("torch", "onnxruntime", (x,), op).culprit == "neither"
    assert us.exact(op, np.float32([3, -np.inf])).value.tolist() == [0.75, -1]
