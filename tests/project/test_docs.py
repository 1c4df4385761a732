import contextlib
import io
import re
import shlex
import shutil

import click
import numpy as np
import pytest
from helpers.execution import ROOT

import ulpscope as us
from ulpscope._ui.cli import main

README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, *MANUAL, *sorted((ROOT / "docs" / "tables").glob("*.md"))]
# A Python block, and the output that is shown right below it, if any.
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.S)


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.relative_to(ROOT).as_posix())


def text_of(page):
    return page.read_text(encoding="utf-8")


def anchors(page):
    titles = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", text_of(page), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def findings(output):
    """The headlines without their figures, which depend on the machine, and the shapes that a sweep names."""
    lines = output.splitlines()
    headlines = [re.sub(r"\d[\d.,]*(e[-+]\d+)?", "N", line) for line in lines if line[:1].strip()]
    return headlines, [line for line in lines if " on shape" in line]


@each_of([*PAGES, ROOT / "data" / "README.md", *sorted(ROOT.glob("notebooks/0*.ipynb"))])
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


def test_the_readme_lists_every_page():
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in text_of(README)] == []


def test_the_index_of_calls_is_complete():
    calls = [name for name in us.__all__ if name.islower() and name[0] != "_" and name != "plots"]
    assert [name for name in calls if f"`{name}`" not in text_of(ROOT / "docs" / "interface.md")] == []


def test_the_architecture_shows_the_packages_in_the_order_of_their_imports():
    layers = re.findall(r'^    "(_[a-z]+)",$', text_of(ROOT / "pyproject.toml"), re.M)
    assert re.findall(r"^(_[a-z]+)  ", text_of(ROOT / "docs" / "architecture.md"), re.M) == layers
    assert len(layers) == 12


@each_of(PAGES)
def test_the_source_files_named_exist(page):
    for path in re.findall(r"`(?:python )?((?:_[a-z]+|toolkit|tests|benchmarks)/[\w./]*)", text_of(page)):
        assert (ROOT / path).exists() or (ROOT / "toolkit" / "ulpscope" / path).exists(), path


@each_of([page for page in PAGES if "```sh" in text_of(page)])
def test_commands_take_the_options_shown(page):
    shell = "".join(re.findall(r"```sh\n(.*?)```", text_of(page), re.S))
    for line in re.findall(r"(?:^|\| )ulpscope (.*)", shell, re.M):
        command, words = main, shlex.split(line, comments=True)
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        assert command.make_context(command.name, words).params


@each_of([page for page in PAGES if EXAMPLE.search(text_of(page))])
def test_examples_print_what_is_shown(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "data", "data")
    names = {"__name__": "example"}
    for number, (code, shown) in enumerate(EXAMPLE.findall(text_of(page))):
        # An export or a recording reads a function's source, so each example needs a file.
        (path := tmp_path / f"example_{number}.py").write_text(code, encoding="utf-8")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, path, "exec"), names)
        assert findings(printed.getvalue()) == findings(shown)


def test_the_example_of_a_new_operator_works():
    page, names = text_of(ROOT / "docs" / "extending.md"), {}
    exec(next(code for code, _ in EXAMPLE.findall(page) if "OPERATORS" in code), names)
    (op,) = names["OPERATORS"]
    assert us.diagnose("torch", "exact", (np.float32([-3, 0.1, 7]),), op).culprit == "neither"
    assert us.exact(op, np.float32([3, -np.inf])).value.tolist() == [0.75, -1]
