"""A tolerance as text to paste: code, data or a paragraph."""

from __future__ import annotations

import csv
import io
import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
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


def _csv_text(value: Any) -> Any:
    """A cell that no spreadsheet runs as a formula."""
    text = "; ".join(value) if isinstance(value, list) else value
    return f"'{text}" if isinstance(text, str) and text.lstrip().startswith(("=", "+", "-", "@")) else text


def _comment(tolerances: Tolerances, extra: str = "", check: str = "") -> str:
    parts = []
    for t in tolerances:
        label = f"STOP-GAP, {t._blame()}; " if t.stopgap else ""
        facts = [f"{t._subject()} on {t._where()}", t._origin(), check or t._check(), *t.notes]
        parts.append(label + "; ".join(facts))
    return comment(f"ulpscope: {' | '.join(parts)}{extra}")


def _narrow(t: Tolerance) -> bool:
    """NumPy and torch would evaluate the tolerance in such a format, and round it."""
    return any(dtype.itemsize < 4 and not is_integer(dtype) for dtype in t._result_dtypes)


def _snippet(t: Tolerance, imports: Sequence[str], assertion: Callable[[str, str], str]) -> str:
    """One assertion for each output. `assertion` gets the code for both sides' arrays."""
    paths = [
        [path for path, x in outcome.outputs.items() if x.dtype in t._result_dtypes] or [""]
        for outcome in t._samples[0].outcomes
    ]
    extra = ""
    if len(t._gradients) == 1:
        paths = [[""], [""]]
    elif t._gradients:
        extra = "; actual and expected are dicts of the gradients by name"
    if len(paths[0]) != len(paths[1]):
        raise UlpscopeError("The sides return different numbers of arrays. Return the same from both.")
    body = [assertion(f"actual{a}", f"expected{e}") for a, e in zip(*paths, strict=True)]
    return _comment([t], extra) + "\n".join([*imports, *body, ""])


def _numpy(t: Tolerance) -> str:
    name, arguments = numpy_assertion(t)
    imports, read = [f"from numpy.testing import {name}"], "{0}"
    if stored := next(filter(is_storage_only, t._result_dtypes), None):
        # Paddle and many dumps hold these formats as integers.
        imports.insert(0, "import ml_dtypes")
        read = f'({{0}}.view("{stored}") if {{0}}.dtype.kind in "iu" else {{0}}).astype("float64")'
    elif _narrow(t):
        read = '{0}.astype("float64")'
    return _snippet(t, imports, lambda a, e: f"{name}({read.format(a)}, {read.format(e)}{arguments})")


def _torch(t: Tolerance) -> str:
    cast, dtypes = "", t._result_dtypes
    if len(dtypes) > 1 and all(map(is_integer, dtypes)):
        cast = ".long()"
    elif len(dtypes) > 1 or _narrow(t):
        cast = ".cdouble()" if any(dtype.kind == "c" for dtype in dtypes) else ".double()"
    options = f"{t._limits()}, equal_nan=True" if t._has_nan else t._limits()

    def assertion(actual: str, expected: str) -> str:
        if "torch" in (t._sides[1].backend, t._sides[1].framework):
            return f"assert_close({actual}{cast}, {expected}{cast}, {options})"
        # Takes a tensor or an array, in formats that torch cannot read from NumPy too.
        return f"assert_close({actual}{cast}, {actual}{cast}.new_tensor({expected}.tolist()), {options})"

    return _snippet(t, ["from torch.testing import assert_close"], assertion)


def _paddle(t: Tolerance) -> str:
    if not t._gradients:
        extra = "; some OpTest versions replace rtol with their own"
        return f"{_comment([t], extra)}self.check_output({t._limits()})\n"
    if t.op is None:
        raise UlpscopeError(
            "OpTest checks the gradient of an operator, not of a function. Use the numpy export, or name the "
            "operator with op=."
        )
    if t.max_relative_error is None:
        raise UlpscopeError(
            "OpTest's max_relative_error is fitted, not set by hand. Use the proposed tolerance."
        )
    limits, check = f"max_relative_error={t.max_relative_error!r}", t._relative_check
    if t.dtype == "bfloat16":
        limits, check = f"{limits}, atol={t.atol!r}", ""
    extra = "; it holds for the reference gradient and dy that were measured, not for finite differences"
    grads = "user_defined_grads=[expected], user_defined_grad_outputs=[dy]"
    call = f"self.check_grad([{t._gradients[0].capitalize()!r}], list(self.outputs), {limits}, {grads})\n"
    return _comment([t], extra + _OPTEST_FLOORS.get(t.dtype, ""), check) + call


def _opinfo(tolerances: Tolerances) -> str:
    table = {t.dtype: f"tol(atol={t.atol!r}, rtol={t.rtol!r})" for t in tolerances}
    if len(table) < len(tolerances):
        raise UlpscopeError("This format holds one tolerance per dtype, but a dtype is given twice.")
    entries = ", ".join(f"torch.{dtype}: {table[dtype]}" for dtype in sorted(table))
    return f"{_comment(tolerances)}toleranceOverride({{{entries}}})\n"


def _per_platform(tolerances: Tolerances) -> Tolerances:
    return [own for t in tolerances for own in t.platforms.values() or [t]]


def _paddle_dicts(given: Tolerances) -> str:
    tolerances, places = _per_platform(given), defaultdict(list)
    for t in tolerances:
        places[t.machine["platform"], t.machine["architecture"]].append(t)
    # Processors are told apart only where one system was measured on several.
    by_processor = len(places) > len({system for system, _ in places})

    def tables(chosen: Tolerances) -> str:
        rtol, atol = {}, {}
        for dtype in sorted({t.dtype for t in tolerances}):
            own = [t for t in chosen if t.dtype == dtype] or [t for t in tolerances if t.dtype == dtype]
            rtol[dtype], atol[dtype] = max(t.rtol for t in own), max(t.atol for t in own)
        return f"    RTOL = {rtol!r}\n    ATOL = {atol!r}\n"

    branches = []
    for system, processor in sorted(places):
        also = f" and platform.machine() == {processor!r}" if by_processor else ""
        branches.append(f"if sys.platform == {system!r}{also}:\n{tables(places[system, processor])}")
    header = _comment(tolerances, "; other platforms were not measured and get the widest values")
    imports = "import platform\nimport sys" if by_processor else "import sys"
    return f"{header}{imports}\n\n{'el'.join(branches)}else:\n{tables(tolerances)}"


def _json(tolerances: Tolerances) -> str:
    records = [t.to_dict() for t in tolerances]
    return json.dumps(records if len(records) > 1 else records[0], indent=2, allow_nan=False) + "\n"


def _csv(tolerances: Tolerances) -> str:
    rows = []
    for t in _per_platform(tolerances):
        cells = t.to_dict() | {"measured_on": t._where()}
        rows.append({name: _csv_text(value) for name, value in cells.items() if not isinstance(value, dict)})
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
        *(f"On {name} alone: {own._limits()}." for name, own in t.platforms.items()),
        f"Of the planted bugs it catches: {'; '.join(t.caught) or 'none'}.",
        f"It hides: {'; '.join(t._hides()) or 'none'}.",
        *(f"Note: {note}." for note in t.notes),
    ]
    lead = "**Stop-gap:**" if t.stopgap else "**Tolerance:**"
    return f"{lead} `{t._limits()}`. {markdown_text(' '.join(filter(None, sentences)))}\n"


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


def default_format(tolerance: Tolerance) -> str:
    """The format that works when pasted beside these sides."""
    frameworks = {side.backend or side.framework for side in tolerance._sides}
    return "torch" if "torch" in frameworks else "numpy"


def _covering(tolerances: Tolerances) -> Tolerances:
    """Each at the widest limits of its dtype."""
    peers = [[other for other in tolerances if other.dtype == t.dtype] for t in tolerances]
    return [
        t._at(max(each.rtol for each in own), max(each.atol for each in own))
        for t, own in zip(tolerances, peers, strict=True)
    ]


def export_grid(tolerances: Tolerances, left_out: Mapping[str, str], format: str) -> str:
    """One export for a shape by dtype grid. `left_out` says why each other cell has no tolerance."""
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if not tolerances:
        raise UlpscopeError("No cell has a tolerance to export.")
    if format == "json":
        cells = [t.to_dict() for t in tolerances]
        return json.dumps({"tolerances": cells, "left_out": dict(left_out)}, indent=2) + "\n"
    omitted = [f"Left out: {cell}: {why}" for cell, why in left_out.items()]
    if format == "markdown":
        return _SEVERAL[format](tolerances) + "".join(f"\n{markdown_text(line)}\n" for line in omitted)
    header = "".join(map(comment, omitted))
    if format in ("opinfo", "paddle-dicts"):
        return header + _SEVERAL[format](list({t.dtype: t for t in _covering(tolerances)}.values()))
    if format in _SEVERAL:
        return header + _SEVERAL[format](tolerances)
    if len(tolerances) == 1:
        return header + _SINGLE[format](tolerances[0])
    if format == "pytest":
        tests = (_SINGLE[format](t).replace("def test_", f"def test_{i}_") for i, t in enumerate(tolerances))
        return header + "\n\n".join(tests)
    branches = [
        f"if dtype == {t.dtype!r} and shape in {t.shapes!r}:\n{textwrap.indent(_SINGLE[format](t), '    ')}"
        for t in tolerances
    ]
    return (
        f'{header}{"el".join(branches)}else:\n    raise KeyError(f"{{dtype}} {{shape}} was not measured")\n'
    )
