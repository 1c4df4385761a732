"""The cases of a list or of a log, each run in turn."""

import dataclasses
import sys
from collections.abc import Iterable
from typing import Any

from ulpscope._common.errors import UlpscopeError
from ulpscope._common.progress import tracked
from ulpscope._common.text import Source, unreadable
from ulpscope._readers.logs import Failure, Triage, failures

from .grammar import case_lines
from .results import Cases
from .running import DRAWS, check_options, run_case

_MAX_PIPED = 2**27
# The line's number, its text, and whether the gradients are meant.
Item = tuple[int, str, bool]


def _named(found: Iterable[Failure]) -> list[Item] | None:
    """Each case once. None if there is no failure at all."""
    lines: dict[tuple[str | None, bool], int] = {}
    for failure in found:
        lines.setdefault((failure.case, failure.backward), failure.line)
    return [(line, case, backward) for (case, backward), line in lines.items() if case] if lines else None


def _items(cases: Any) -> list[Item]:
    if isinstance(cases, Triage | Failure):
        if not (items := _named(cases if isinstance(cases, Triage) else [cases])):
            raise UlpscopeError("No failure names a PaddleAPITest case, so there is nothing to run again.")
        return items
    if isinstance(cases, list | tuple) and all(isinstance(line, str) for line in cases):
        cases = "".join(f"{line.rstrip()}\n" for line in cases) or "\n"
    source = Source.of(
        cases, one_line=isinstance(cases, str) and "paddle." in cases and "(" in cases and ")" in cases[-3:]
    )
    if source.path is None and source.data is None:
        # It is read twice: as a log, and as a list.
        source = dataclasses.replace(source, data=sys.stdin.buffer.read(_MAX_PIPED + 1))
        if len(source.data or b"") > _MAX_PIPED:
            raise unreadable(source.name, f"a pipe may carry {_MAX_PIPED // 2**20} MiB. Save it to a file")
    if (items := _named(failures(source))) == []:
        raise unreadable(source.name, "it is a log, but none of its failures names a PaddleAPITest case")
    return items or [(line, text, False) for line, text in case_lines(source)]


def diagnose_cases(
    cases: Any, *, seed: int = 0, draws: int = DRAWS, device: str = "cpu", progress: bool | None = None
) -> Cases:
    """Run PaddleAPITest's cases on Paddle against torch and exact: a verdict and a tolerance for each line.

    `cases` is a list of cases or a log whose failures name theirs, as a path or as text, or what `triage`
    found. Each tolerance is fitted on `draws` inputs in that tool's ranges, and checked on twice as many.
    Shapes too large for an exact result are shrunk, and marked so.
    """
    check_options(seed, draws, device)
    bar: Any = tracked(items := _items(cases), len(items), "cases", progress)
    bar.unit = "case"
    options: dict[str, Any] = {"seed": seed, "draws": draws, "device": device}
    return Cases(tuple(run_case(text, line, backward=backward, **options) for line, text, backward in bar))
