"""The comment that starts a code export: what was measured, and what the limits catch."""

from __future__ import annotations

import dataclasses
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from .assertions import input_dtypes
from .codegen import comment

if TYPE_CHECKING:
    from ulpscope._experiments.tolerance.tolerance import Tolerance

_WIDTH = 108
# Lines that start so come first.
_WARNINGS = ("NOT RECOMMENDED", "STOP-GAP")


def sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:]}."


def comments(lines: Iterable[str]) -> str:
    wrap = textwrap.TextWrapper(_WIDTH, subsequent_indent="  ", break_on_hyphens=False).wrap
    return "".join(comment(part) for line in lines for part in wrap(line))


def bugs_text(t: Tolerance) -> str:
    hides = f"; hides {', '.join(t._hides())}" if t.hidden else ""
    return f"catches {len(t.caught)} of {len(t.bugs)} planted bugs{hides}"


def objection(t: Tolerance) -> str:
    """What speaks against it besides being a stop-gap, which is said on its own."""
    return t._zeros() if t.stopgap else t.objection


def _facts(t: Tolerance, alone: bool, claims: Sequence[str]) -> list[str]:
    faulty = " and ".join(getattr(t, role) for role, n in t.faults.items() if n)
    # An input beyond each cell's safe range would make a grid's comment long.
    check = (t if alone else dataclasses.replace(t, _beyond=""))._check()
    lines = [
        f"NOT RECOMMENDED: {objection(t)}." if objection(t) else "",
        f"STOP-GAP: {t._blame()}." if t.stopgap else "",
        "" if t.stopgap else t._next_step(),
        f"ulpscope: {t._subject()}, on {t._where()}.",
        f"Inputs: {t._cell()}, {t._drawn()}." if alone else f"Inputs: {t._drawn()}.",
        f"The inputs mix {' and '.join(dtypes)}." if len(dtypes := input_dtypes(t)) > 1 else "",
        sentence(t._origin()),
        f"Keep {t._range()}." if t.safe_range else "",
        f"At fault on the larger inputs that were drawn: {faulty}." if t.safe_range and faulty else "",
        sentence(check) if t.fresh_draws or t.safe_range or t.stopgap or t._zeros() else "",
        *claims,
        *(f"Note: {note}." for note in t.notes),
    ]
    return list(filter(None, lines))


def claim(t: Tolerance) -> list[str]:
    return [sentence(bugs_text(t))] if t.bugs else []


def left_out_lines(left_out: Mapping[str, str]) -> list[str]:
    cells = defaultdict(list)
    for cell, why in left_out.items():
        cells[why.rstrip(".")].append(cell)
    return [f"Left out, {', '.join(own)}: {why}." for why, own in cells.items()]


def _label(some: Sequence[Tolerance], tolerances: Sequence[Tolerance]) -> str:
    """Names some of the tolerances: by dtype, if that is enough."""
    rest = [t for t in tolerances if t not in some]

    def name(t: Tolerance) -> str:
        if all(other.dtype != t.dtype for other in rest):
            return t.dtype
        if all(other._cell() != t._cell() for other in rest):
            return t._cell()
        return f"{t._cell()} ({t.actual} against {t.expected} on {t._where()})"

    return ", ".join(dict.fromkeys(map(name, some)))


def header(
    tolerances: Sequence[Tolerance], left_out: Mapping[str, str], claims: Sequence[Sequence[str]] = ()
) -> str:
    """Each fact once, with the cells that it holds for unless those are all.

    `claims` has, for each tolerance, the lines that say what the pasted code catches.
    """
    holders = defaultdict(list)
    for t, own in zip(tolerances, claims or list(map(claim, tolerances)), strict=True):
        for line in _facts(t, len(tolerances) == 1, own):
            holders[line].append(t)
    labels = {
        line: "" if len(some) == len(tolerances) else f"[{_label(some, tolerances)}] "
        for line, some in holders.items()
    }
    order = sorted(labels, key=lambda line: (not line.startswith(_WARNINGS), bool(labels[line])))
    return comments([*(labels[line] + line for line in order), *left_out_lines(left_out)])
