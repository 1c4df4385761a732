import base64
from html.parser import HTMLParser

import numpy as np
import pytest
from markdown_it import MarkdownIt

import ulpscope as us
from ulpscope._common.result import Message
from ulpscope._compare.thumbnail import Thumbnail

NAME = "<script>alert(1)</script> | *x* `y` [a](b) ![c](d) $z$ &amp; www.a.org _w_ \\"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text, self.links = set(), "", []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def results():
    x = np.float32([[1, 2], [3, 4]])
    yield us.compare({NAME: x, "b": x}, {NAME: x + 1, "b": x}, rtol=1e-3), 1
    yield us.diagnose("numpy", "exact", (x,), op="exp"), 1
    yield us.sweep("exp", ["numpy"], [(3,)], ["float16", "float32"], draws=3), 2
    yield us.compare([1.0], [1.0, 2.0]), 0


def test_a_page_stands_alone(tmp_path):
    for i, (result, pictures) in enumerate(results()):
        us.report(result, tmp_path / f"{i}.html")
        page = Page((tmp_path / f"{i}.html").read_text("utf-8"))
        assert str(result).split("\n")[0] in page.text and "script" not in page.tags
        assert len(page.links) == pictures
        for link in page.links:
            assert base64.b64decode(link.removeprefix("data:image/png;base64,")).startswith(b"\x89PNG")
    assert Page((tmp_path / "0.html").read_text("utf-8")).text.count(NAME) >= 2


@pytest.mark.parametrize("name", [NAME, "1. x", "- x", "# x", "a\nb"])
def test_names_stay_text_in_markdown(name):
    result = us.compare({name: np.zeros(0), "b": [1]}, {name: np.zeros(0), "b": [2]})
    page = Page(MarkdownIt("commonmark", {"html": True}).enable("table").render(us.report(result)))
    assert name.replace("\n", " ") in page.text
    assert page.tags <= {"p", "strong", "em", "table", "thead", "tbody", "tr", "th", "td", "ul", "li"}


def test_names_cannot_drive_the_terminal():
    assert "\x1b" not in str(us.compare({"\x1b[2J": [1], "b": [1]}, {"\x1b[2J": [2], "b": [1]}))


def test_nothing_is_overwritten_or_guessed(tmp_path):
    result = us.compare(1.0, 2.0)
    text = us.report(result, tmp_path / "r.md")
    for arguments, cause in (
        ((result, tmp_path / "r.md"), "exists"),
        ((result, tmp_path / "r.pdf"), "format="),
        (([1],), "takes results"),
    ):
        with pytest.raises(us.UlpscopeError, match=cause):
            us.report(*arguments)
    assert (tmp_path / "r.md").read_text() == text and text.startswith("**not close")


@pytest.mark.parametrize("shape", [(100_003,), (100_003, 1), (3, 401, 99), (2, 50_001)])
def test_a_large_picture_keeps_the_worst_elements(shape):
    e = np.ones(shape, np.float32)
    a = e.copy()
    a.flat[[7, e.size // 2, -1]] = 2, np.nan, 5
    sample = us.compare(a, e, atol=0.1)._sample
    a[...] = 0
    assert sample.index.size < 10_000 and {7, e.size // 2, e.size - 1} <= set(sample.index.flat)
    assert np.nanmax(sample.shares(0, 0.1)) == 40 and Thumbnail.whole(a, e, True).is_whole


def test_a_command_in_the_advice_is_set_as_code():
    assert "run <code>f(a &lt; b)</code>." in Message("answer", advice="run `f(a < b)`.").html()
    assert "a ` alone" in Message("answer", advice="a ` alone").html()
