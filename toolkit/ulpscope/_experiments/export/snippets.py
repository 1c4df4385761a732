"""Tolerances as text to paste: code, data or a paragraph. One alone is a grid of one cell."""

from __future__ import annotations

import csv
import functools
import io
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ulpscope._common.errors import UlpscopeError, unknown
from ulpscope._common.files import write_text
from ulpscope._common.result import printable

from . import assertions, harnesses
from .header import comments, header, left_out_lines, objection, sentence
from .tolerance_test import whole_test

if TYPE_CHECKING:
    from ulpscope._experiments.tolerance.tolerance import Tolerance

    Tolerances = Sequence[Tolerance]


def markdown_text(text: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(
        r":(?=//)|(?<=www)\.|[\\`*\[\]<>|~$&@#!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])",
        r"\\\g<0>",
        printable(text),
    )


def _csv_text(value: Any) -> Any:
    """A cell that no spreadsheet runs as a formula."""
    if isinstance(value, dict):
        value = [f"{key}={own}" for key, own in value.items()]
    text = "; ".join(map(str, value)) if isinstance(value, list) else value
    return f"'{text}" if isinstance(text, str) and text.lstrip().startswith(("=", "+", "-", "@")) else text


def _assertions(
    library: str, write: assertions.Writer, tolerances: Tolerances, left_out: Mapping[str, str]
) -> str:
    first = tolerances[0]
    if len(tolerances) == 1 and not left_out:
        blocks = [*assertions.range_table(tolerances), "\n".join(write(first, first._limits()))]
    else:
        blocks = assertions.lookup(tolerances, write)
    by_name = ["actual and expected are dicts of the gradients by name."] if len(first._gradients) > 1 else []
    return header(tolerances, left_out) + comments(by_name) + assertions.snippet(blocks, library)


def _json(tolerances: Tolerances, left_out: Mapping[str, str]) -> str:
    return _dumped({"tolerances": [t.to_dict() for t in tolerances], "left_out": dict(left_out)})


def _dumped(data: Any) -> str:
    return json.dumps(data, indent=2, allow_nan=False) + "\n"


def _csv(tolerances: Tolerances, left_out: Mapping[str, str]) -> str:
    rows = []
    for t in harnesses.per_platform(tolerances):
        cells = {name: value for name, value in t.to_dict().items() if not isinstance(value, dict)}
        rows.append(
            cells | {"measured_on": t._where(), "params": dict(t.params), "safe_range": dict(t.safe_range)}
        )
    rows += [{"left_out": cell, "objection": why} for cell, why in left_out.items()]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0] | rows[-1]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _csv_text(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _paragraph(t: Tolerance) -> str:
    sentences = [
        sentence(objection(t)) if objection(t) else "",
        f"Keep {t._range()}." if t.safe_range else "",
        f"Measured with ulpscope for {t._subject()} on {t._where()}, with inputs {t._cell()}, {t._drawn()}:",
        f"{t._origin()}; {t._check()}.",
        f"Against the exact result, {t._blame()}." if t.judged else "",
        t._next_step(),
        *(f"On {name} alone: {own._limits()}." for name, own in t.platforms.items()),
        f"Of the planted bugs it catches: {'; '.join(t.caught) or 'none'}.",
        f"It hides: {'; '.join(t._hides()) or 'none'}.",
        *(f"Note: {note}." for note in t.notes),
    ]
    lead = "Stop-gap" if t.stopgap else "Not recommended" if t.objection else "Tolerance"
    return f"**{lead}:** `{t._limits()}`. {markdown_text(' '.join(filter(None, sentences)))}\n"


def _markdown(tolerances: Tolerances, left_out: Mapping[str, str]) -> str:
    omitted = (f"{markdown_text(line)}\n" for line in left_out_lines(left_out))
    return "\n".join([*map(_paragraph, tolerances), *omitted])


_WRITERS: dict[str, Callable[[Tolerances, Mapping[str, str]], str]] = {
    "numpy": functools.partial(_assertions, "numpy", assertions.numpy_lines),
    "torch": functools.partial(_assertions, "torch", assertions.torch_lines),
    "paddle": harnesses.paddle,
    "pytest": whole_test,
    "opinfo": harnesses.opinfo,
    "paddle-dicts": harnesses.paddle_dicts,
    "json": _json,
    "csv": _csv,
    "markdown": _markdown,
}
FORMATS = tuple(_WRITERS)


def default_format(tolerance: Tolerance) -> str:
    """The format that works when pasted beside these sides. NumPy reads the arrays of JAX and Paddle."""
    return "torch" if any(assertions.gives_tensors(tolerance)) else "numpy"


def export_grid(tolerances: Tolerances, left_out: Mapping[str, str], format: str) -> str:
    """One export for a shape by dtype grid. `left_out` says why each other cell has no tolerance."""
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if not tolerances:
        raise UlpscopeError(" ".join(["No cell has a tolerance to export.", *left_out_lines(left_out)]))
    return _WRITERS[format](tolerances, left_out)


def export(tolerance: Tolerance, format: str, path: Any, also: Any, overwrite: bool) -> str:
    others = list(also) if isinstance(also, list | tuple) else [also]
    if not all(isinstance(other, type(tolerance)) for other in others):
        raise UlpscopeError("also= takes tolerances from calibrate().")
    if format == "json":
        text = _dumped([t.to_dict() for t in (tolerance, *others)] if others else tolerance.to_dict())
    else:
        text = export_grid([tolerance, *others], {}, format)
    return write_text(path, text, overwrite)
