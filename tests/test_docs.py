import re

import pytest
from execution import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_readme_example_runs(capsys):
    for block in re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.S):
        exec(block, {})
    assert "assert_allclose(actual, expected, rtol=" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
