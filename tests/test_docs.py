import re

import numpy as np
import pytest
from execution import ROOT

import ulpscope as us

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_readme_example_runs(capsys):
    for block in re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.S):
        exec(block, {})
    printed = capsys.readouterr().out
    assert printed.startswith("actual (variance) is at fault: precision loss")
    assert "aten.sub is the step to fix: cancellation" in printed
    assert "assert_allclose(actual, expected, rtol=" in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_examples_for_functions_run():
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/functions.md").read_text(), re.S):
        exec(block, names)
    assert names["verdict"].culprit == "neither"


def test_the_examples_for_traces_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/trace.md").read_text(), re.S):
        exec(block, names)
    printed = capsys.readouterr().out
    assert printed.startswith("aten.sub is the step to fix: cancellation")
    assert "the versions differ by ordinary bfloat16 rounding" in printed
    assert printed.endswith("1 different code\n")
    assert (tmp_path / "cancellation.safetensors").exists()


def test_the_example_for_files_runs(capsys):
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/files.md").read_text(), re.S)[1], {})
    assert capsys.readouterr().out.startswith("undecided")


def test_the_edge_case_examples_run(tmp_path, monkeypatch, paddle):
    monkeypatch.chdir(tmp_path)
    names = {"np": np, "us": us}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/edge-cases.md").read_text(), re.S):
        exec(block, names)
    assert (tmp_path / "test_rank.py").exists()
    assert names["found"].skipped["known ties"] > 0
