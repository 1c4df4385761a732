"""A result as one self-contained HTML page, or as Markdown for a review."""

import base64
import html
import importlib.metadata
from collections.abc import Sequence
from typing import Any

from ulpscope._common.errors import UlpscopeError, several, unknown
from ulpscope._common.files import as_path, write_text
from ulpscope._common.result import Message, Result, printable
from ulpscope._experiments.export.snippets import markdown_text
from ulpscope._experiments.sweep import Sweep

FORMATS = {".html": "html", ".htm": "html", ".md": "markdown", ".markdown": "markdown"}
_PAGE = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
:root {{color-scheme: light dark}}
body {{font: 15px system-ui, sans-serif; max-width: 1050px; margin: 2em auto; padding: 0 1em}}
section, figure {{margin: 0 0 1.5em; overflow-x: auto}} img {{max-width: 100%}}
figcaption, footer {{opacity: .75; font-size: 13px; line-height: 1.6}}
</style></head><body>
{body}
</body></html>
"""

Facts = Sequence[tuple[str, str]]


def _facts(results: Sequence[Result]) -> Facts:
    """What it takes to repeat a sweep, which its message leaves out."""
    found = []
    for result in results:
        if isinstance(result, Sweep):
            for name in ("plan", "machine", "versions"):
                found.append(
                    (
                        name,
                        "; ".join(f"{key} {value}" for key, value in getattr(result, name).items() if value),
                    )
                )
    return [*found, ("written by", f"ulpscope {importlib.metadata.version('ulpscope')}")]


def figures(result: Result) -> list[str]:
    from .plots.png import pictures

    return [
        f'<figure style="margin-inline:0"><img style="max-width:100%" alt="{text}" '
        f'src="data:image/png;base64,{base64.b64encode(png).decode()}"><figcaption>{text}</figcaption></figure>'
        for caption, png in pictures(result)
        for text in [html.escape(caption)]
    ]


def _html(results: Sequence[Result], facts: Facts) -> str:
    parts = []
    for result in results:
        parts += [f"<section>{message.html()}</section>" for message in result._messages()] + figures(result)
    lines = (html.escape(printable(f"{name}: {text}")) for name, text in facts)
    parts.append(f"<footer>{'<br>'.join(lines)}</footer>")
    return _PAGE.format(title=html.escape(results[0]._message().answer[:200]), body="\n".join(parts))


def _line(text: str) -> str:
    """Also keeps text from starting a list or a code block."""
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
    ]


def rendered(results: Sequence[Result], format: str, facts: Facts = ()) -> str:
    facts = [*facts, *_facts(results)]
    if format == "html":
        text = _html(results, facts)
    else:
        blocks = [block for each in results for message in each._messages() for block in _markdown(message)]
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
    if (wrong := next((type(each) for each in results if not isinstance(each, Result)), None)) is not None:
        raise UlpscopeError(f"report() takes results, such as that of compare(), not {wrong.__name__}.")
    if (
        format is None
        and (format := "markdown" if path is None else FORMATS.get(as_path(path).suffix.lower())) is None
    ):
        raise UlpscopeError("End the file's name in .html or .md, or give format=.")
    if format not in FORMATS.values():
        raise unknown("format", format, ("html", "markdown"))
    return write_text(path, rendered(results, format), overwrite)
