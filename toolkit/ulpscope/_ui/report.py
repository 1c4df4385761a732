"""A result as one self-contained HTML page, or as Markdown for a review."""

import base64
import importlib.metadata
from collections.abc import Sequence
from typing import Any

from ulpscope._common.errors import UlpscopeError, several, unknown
from ulpscope._common.files import as_path, write_text
from ulpscope._common.html import render
from ulpscope._common.result import Message, Result, printable
from ulpscope._experiments.export.snippets import markdown_text
from ulpscope._experiments.sweep import Sweep
from ulpscope._trace.fix import Fix

FORMATS = {".html": "html", ".htm": "html", ".md": "markdown", ".markdown": "markdown"}

Facts = Sequence[tuple[str, str]]


def _facts(results: Sequence[Result]) -> Facts:
    """The footer: ulpscope's version, and the settings that it takes to repeat a sweep."""
    found = []
    for result in results:
        if isinstance(result, Sweep):
            for name in ("plan", "machine", "versions"):
                entries = (f"{key} {value}" for key, value in getattr(result, name).items() if value)
                found.append((name, "; ".join(entries)))
    return [*found, ("written by", f"ulpscope {importlib.metadata.version('ulpscope')}")]


def _messages(result: Result) -> Sequence[Message]:
    """A reader of a report has no fix to take the code from, so the report holds it."""
    if isinstance(result, Fix) and result.code:
        advice = "Paste this code after the model is built."
        return [result._message()._replace(advice=advice, code=result.code)]
    return result._messages()


def section(result: Result) -> tuple[Sequence[Message], list[tuple[str, str]]]:
    """A result's messages and pictures, as the `results` and `page` templates take them."""
    from .plots.png import pictures

    return _messages(result), [(text, base64.b64encode(png).decode()) for text, png in pictures(result)]


def _line(text: str) -> str:
    """Escape a line for Markdown, so that it cannot start a list or a code block either."""
    text = markdown_text(text).strip()
    digits = len(text) - len(text.lstrip("0123456789"))
    marker = text[digits : digits + 2] in ((". ", ") ") if digits else ("- ", "+ ", "--"))
    return f"{text[:digits]}\\{text[digits:]}" if marker else text


def _markdown(message: Message) -> list[str]:
    rows = [[markdown_text(cell) for cell in row] for row in message.rows]
    if rows:
        names = rows.pop(0) if message.header else [""] * len(rows[0])
        rows = [names, ["---"] * len(names), *rows]
    return [
        f"**{_line(message.answer)}**",
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        "\n".join(f"- {_line(text)}" for text in message.remarks),
        _line(message.advice),
        # Python's repr keeps a module's name on its line, so no name can close the fence.
        f"```python\n{message.code}```" if message.code else "",
    ]


def rendered(results: Sequence[Result], format: str, facts: Facts = ()) -> str:
    facts = [*facts, *_facts(results)]
    if format == "html":
        footer = [printable(f"{name}: {text}") for name, text in facts]
        text = render("page", results[0]._message().answer[:200], map(section, results), footer)
    else:
        blocks = [block for each in results for message in _messages(each) for block in _markdown(message)]
        blocks.append("  \n".join(f"*{name}:* {markdown_text(text)}" for name, text in facts))
        text = "\n\n".join(filter(None, blocks)) + "\n"
    # A file name can hold bytes that are no UTF-8.
    return text.encode(errors="replace").decode()


def report(result: Any, path: Any = None, *, format: str | None = None, overwrite: bool = False) -> str:
    """A result, or a list of them, as "markdown" for a review or as one "html" page with its pictures.

    With `path` it is also saved, and the ending chooses the format. An existing file is left alone
    unless `overwrite` is set.
    """
    results = several("result", result)
    for each in results:
        if not isinstance(each, Result):
            raise UlpscopeError(f"report() takes results, such as compare()'s, not {type(each).__name__}.")
    if format is None:
        format = "markdown" if path is None else FORMATS.get(as_path(path).suffix.lower())
    if format is None:
        raise UlpscopeError("End the file's name in .html or .md, or give format=.")
    if format not in FORMATS.values():
        raise unknown("format", format, ("html", "markdown"))
    return write_text(path, rendered(results, format), overwrite)
