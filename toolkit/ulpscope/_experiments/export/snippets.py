"""A tolerance as text to paste: code, data or a paragraph."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ulpscope._arrays.formats import is_integer, is_storage_only
from ulpscope._common.errors import UlpscopeError, unknown
from ulpscope._common.files import write_text
from ulpscope._common.result import printable

from .codegen import comment
from .tolerance_test import numpy_assertion, whole_test

if TYPE_CHECKING:
    from ulpscope._experiments.tolerance.tolerance import Tolerance

    Tolerances = Sequence[Tolerance]
_OPTEST_FLOORS = {
    "float64": "; OpTest uses 1e-7 instead for most float64 operators",
    "float16": "; OpTest raises a limit under 0.001 to that",
    "bfloat16": "; OpTest raises either limit to 0.01 or more, and its older versions ignore atol",
}


def markdown_text(text: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(
        r":(?=//)|(?<=www)\.|[\\`*\[\]<>|~$&@#!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])",
        r"\\\g<0>",
        printable(text),
    )


def csv_text(value: Any) -> Any:
    """A cell that no spreadsheet runs as a formula."""
    return (
        f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
    )


def _comment(tolerances: Tolerances, extra: str = "", check: str = "") -> str:
    parts = []
    for t in tolerances:
        label = f"STOP-GAP, {t._blame()}; " if t.stopgap else ""
        parts.append(f"{label}{t._subject()} on {t._where()}; {t._origin()}; {check or t._check()}")
        parts[-1] += "".join(f"; {note}" for note in t.notes)
    return comment(f"ulpscope: {' | '.join(parts)}{extra}")


def _limits(t: Tolerance) -> str:
    return f"rtol={t.rtol!r}, atol={t.atol!r}"


def _narrow(t: Tolerance) -> bool:
    """NumPy and torch would evaluate the tolerance in such a format, and round it."""
    return any(dtype.itemsize < 4 and not is_integer(dtype) for dtype in t._result_dtypes)


def _snippet(t: Tolerance, imports: Sequence[str], body: Sequence[str]) -> str:
    if any(t._samples[0].outcomes[0].outputs):
        body = [
            "for actual, expected in zip(actual, expected, strict=True):",
            *(f"    {line}" for line in body),
        ]
    return _comment([t]) + "".join(f"{line}\n" for line in (*imports, *body))


def _numpy(t: Tolerance) -> str:
    name, arguments = numpy_assertion(t)
    lines, sides = [f"from numpy.testing import {name}"], "actual, expected"
    if stored := next(filter(is_storage_only, t._result_dtypes), None):
        # Paddle and many dumps hold these formats as integers.
        read = f'(x.view("{stored}") if x.dtype.kind in "iu" else x).astype("float64")'
        lines, sides = (
            ["import ml_dtypes", *lines, f"values = [{read} for x in (actual, expected)]"],
            "*values",
        )
    elif _narrow(t):
        sides = 'actual.astype("float64"), expected.astype("float64")'
    imports = [line for line in lines if "import " in line]
    return _snippet(t, imports, [*lines[len(imports) :], f"{name}({sides}{arguments})"])


def _torch(t: Tolerance) -> str:
    actual, expected = "actual", "expected"
    if _narrow(t) or (len(t._result_dtypes) > 1 and not all(map(is_integer, t._result_dtypes))):
        cast = ".cdouble()" if any(dtype.kind == "c" for dtype in t._result_dtypes) else ".double()"
        actual, expected = actual + cast, expected + cast
    elif len(t._result_dtypes) > 1:
        actual, expected = "actual.long()", "expected.long()"
    if "torch" not in (t._sides[1].backend, t._sides[1].framework):
        # Takes a tensor or an array, in formats that torch cannot read from NumPy too.
        expected = f"{actual}.new_tensor(expected.tolist())"
    call = f"assert_close({actual}, {expected}, {_limits(t)}{', equal_nan=True' * t._has_nan})"
    return _snippet(t, ["from torch.testing import assert_close"], [call])


def _paddle_gradient(t: Tolerance, name: str) -> str:
    if t.max_relative_error is None:
        raise UlpscopeError(
            "OpTest's max_relative_error is fitted, not set by hand. Use the proposed tolerance."
        )
    limits, check = f"max_relative_error={t.max_relative_error!r}", t._relative_check
    if t.dtype == "bfloat16":
        limits, check = f"{limits}, atol={t.atol!r}", ""
    extra = "; it holds for the reference gradient and dy that were measured, not for finite differences"
    grads = "user_defined_grads=[expected], user_defined_grad_outputs=[dy]"
    return (
        _comment([t], extra + _OPTEST_FLOORS.get(t.dtype, ""), check)
        + f"self.check_grad([{name.capitalize()!r}], list(self.outputs), {limits}, {grads})\n"
    )


def _paddle(t: Tolerance) -> str:
    if (op := next((side.op for side in t._sides if side.op), None)) and op.wrt is not None:
        return _paddle_gradient(t, op.inputs[op.wrt])
    return (
        _comment([t], "; some OpTest versions replace rtol with their own")
        + f"self.check_output({_limits(t)})\n"
    )


def _by_dtype(tolerances: Tolerances) -> dict[str, Tolerance]:
    table = {t.dtype: t for t in tolerances}
    if len(table) < len(tolerances):
        raise UlpscopeError("This format holds one tolerance per dtype, but a dtype is given twice.")
    return dict(sorted(table.items()))


def _opinfo(tolerances: Tolerances) -> str:
    entries = (
        f"torch.{dtype}: tol(atol={t.atol!r}, rtol={t.rtol!r})" for dtype, t in _by_dtype(tolerances).items()
    )
    return f"{_comment(tolerances)}toleranceOverride({{{', '.join(entries)}}})\n"


def _paddle_dicts(tolerances: Tolerances) -> str:
    tolerances = [own for t in tolerances for own in t.platforms.values() or [t]]
    places = sorted({(t.machine["platform"], t.machine["architecture"]) for t in tolerances})
    # Processors are told apart only where one system was measured on several.
    by_processor = len(places) > len({system for system, _ in places})

    def branch(chosen: Tolerances) -> str:
        lines = []
        for name in ("rtol", "atol"):
            table = {}
            for dtype in sorted({t.dtype for t in tolerances}):
                own = [t for t in chosen if t.dtype == dtype] or [t for t in tolerances if t.dtype == dtype]
                table[dtype] = max(getattr(t, name) for t in own)
            lines.append(f"    {name.upper()} = {table!r}\n")
        return "".join(lines)

    branches = [
        f"if sys.platform == {system!r}{f' and platform.machine() == {processor!r}' * by_processor}:\n"
        + branch(
            [
                t
                for t in tolerances
                if (t.machine["platform"], t.machine["architecture"]) == (system, processor)
            ]
        )
        for system, processor in places
    ]
    header = _comment(tolerances, "; other platforms were not measured and get the widest values")
    imports = "import platform\n" * by_processor + "import sys\n"
    return f"{header}{imports}\n{'el'.join(branches)}else:\n{branch(tolerances)}"


def _json(tolerances: Tolerances) -> str:
    records = [t.to_dict() for t in tolerances]
    return json.dumps(records if len(records) > 1 else records[0], indent=2, allow_nan=False) + "\n"


def _csv(tolerances: Tolerances) -> str:
    rows = []
    for t in (own for each in tolerances for own in each.platforms.values() or [each]):
        row = {name: value for name, value in t.to_dict().items() if not isinstance(value, dict)}
        row = {name: "; ".join(value) if isinstance(value, list) else value for name, value in row.items()}
        rows.append({name: csv_text(value) for name, value in (row | {"measured_on": t._where()}).items()})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _paragraph(t: Tolerance) -> str:
    sentences = [
        f"Measured with ulpscope for {t._subject()} on {t._where()}: {t._origin()}; {t._check()}.",
        f"Against the exact result, {t._blame()}." if t.judged else "",
        t._fix() if t.stopgap else "",
        *(f"On {name} alone: {_limits(own)}." for name, own in t.platforms.items()),
        f"Of the planted bugs it catches: {'; '.join(t.caught) or 'none'}.",
        f"It hides: {'; '.join(t._hides()) or 'none'}.",
        *(f"Note: {note}." for note in t.notes),
    ]
    lead = "**Stop-gap:**" if t.stopgap else "**Tolerance:**"
    return f"{lead} `{_limits(t)}`. {markdown_text(' '.join(filter(None, sentences)))}\n"


_SINGLE: dict[str, Callable[[Tolerance], str]] = {
    "numpy": _numpy,
    "torch": _torch,
    "paddle": _paddle,
    "pytest": lambda t: _comment([t]) + whole_test(t),
}
_SEVERAL: dict[str, Callable[[Tolerances], str]] = {
    "opinfo": _opinfo,
    "paddle-dicts": _paddle_dicts,
    "json": _json,
    "csv": _csv,
    "markdown": lambda tolerances: "\n".join(map(_paragraph, tolerances)),
}
FORMATS = (*_SINGLE, *_SEVERAL)
HOLD_SEVERAL = tuple(_SEVERAL)


def export(tolerance: Tolerance, format: str, path: Any, also: Any, overwrite: bool) -> str:
    others = list(also) if isinstance(also, list | tuple) else [also]
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if not all(isinstance(other, type(tolerance)) for other in others):
        raise UlpscopeError("also= takes tolerances from calibrate().")
    if others and format in _SINGLE:
        raise UlpscopeError(
            f"The {format} format holds one tolerance. These hold several: {', '.join(_SEVERAL)}."
        )
    text = _SINGLE[format](tolerance) if format in _SINGLE else _SEVERAL[format]([tolerance, *others])
    return write_text(path, text, overwrite)
