"""The panel that `explore` returns for a check: every case as a cell, in the explorer's page and styles."""

from typing import Any, NamedTuple

import anywidget
import traitlets

from ulpscope._common.html import render
from ulpscope._common.result import Message, count, figure
from ulpscope._experiments.check.case import Case, case_text
from ulpscope._experiments.check.outcomes import LOST, SOUND, UNDECIDED
from ulpscope._experiments.check.result import Check

from .explorer.widget import Explorer

# By outcome, the explorer's state of that colour. A failure is "at fault", and the rest is grey.
_STATES = {SOUND: "sound", UNDECIDED: "undecided", LOST: "undecided"}
# So that colour is not the only sign.
_MARKS = {"at fault": "✗ ", "undecided": "? ", "not judged": "· ", "sound": ""}


class Chip(NamedTuple):
    """One case in the grid. `number` is its row in the check's frame."""

    number: int
    label: str
    state: str
    title: str


def _place(found: Check, case: Case) -> tuple[str, str]:
    """The name of a case's row, and its label there."""
    space, topic = found._space, found._topics.get(case)
    if case.sizes == space.sizes and not case.targets:
        return "the example", "as given"
    if isinstance(topic, tuple):
        return " and ".join(space.axes[i].name for i in topic), str(case.sizes[topic[0]])
    sizes, twist = "x".join(map(str, case.sizes)), case.layout or case.values
    if not twist:
        return "other sizes", sizes
    row = f"{'layout' if case.layout else 'values'} of {' and '.join(map(space.name_of, case.targets))}"
    return row, twist if case.sizes == space.sizes else f"{twist} {sizes}"


def _title(case: Case) -> str:
    return f"{case.dtype}{', backward' if case.grad else ''}"


def _grids(found: Check) -> dict[str, dict[str, list[Chip]]]:
    """One for each dtype and pass. Those of the failures' smallest cases come first, to be in view."""
    grids: dict[str, dict[str, list[Chip]]] = {_title(each._case): {} for each in found.failures}
    for number, (case, judged) in enumerate(found._judged.items()):
        state = "at fault" if judged.fails else _STATES.get(judged.outcome, "not judged")
        row, label = _place(found, case)
        chip = Chip(number, _MARKS[state] + label, state, f"{found.frame['shape'][number]}: {judged.outcome}")
        grids.setdefault(_title(case), {}).setdefault(row, []).append(chip)
    for chips in (each for rows in grids.values() for each in rows.values()):
        chips.sort(key=lambda chip: int(last) if (last := chip.label.split()[-1]).isdigit() else 0)
    return grids


class CheckExplorer(anywidget.AnyWidget):
    """The faults, then the grid, then the chosen case."""

    _esm, _css = Explorer._esm, Explorer._css
    _page = traitlets.Unicode().tag(sync=True)
    _progress = traitlets.Tuple(("", 0)).tag(sync=True)

    def __init__(self, found: Check) -> None:
        self.check, self._cases, self._grids = found, list(found._judged), _grids(found)
        super().__init__()
        self.on_msg(lambda _, event, buffers: self._show(int(event["value"]), event["event"]))
        self._show(self._cases.index(found.failures[0]._case) if found.failures else 0, "")

    def __repr__(self) -> str:
        return f"<ulpscope explorer: a check of {count(len(self._cases), 'case')}>"

    def _repr_mimebundle_(self, **options: Any) -> Any:
        data, metadata = super()._repr_mimebundle_(**options) or ({}, {})
        return {
            **data,
            "text/plain": "The grid of cases is interactive: it needs a running kernel.",
        }, metadata

    def wait(self, timeout: float | None = None) -> None:
        """A check has no work left to wait for."""

    def _show(self, number: int, event: str) -> None:
        found, case = self.check, self._cases[number]
        judged, failure = found._judged[case], next((f for f in found.failures if case in f._cases), None)
        remarks = [
            judged.reason or f"its largest error is {figure(judged.max_ulp)} ULP, which rounding explains"
        ]
        if failure:
            remarks.append(f"one of {count(failure.cases, 'case')} of this fault: {failure.pattern}")
        messages = [Message(f"{case_text(found._space, case)}: {judged.outcome}", (), remarks)]
        if failure and failure.verdict and case == failure._case and failure.kind != "overwrites":
            messages.append(failure.verdict._message())
        if failure and failure._cause and messages[-1].answer not in failure._cause:
            remarks.append(failure._cause)
        state = "at fault" if found.failures else "sound" if found.ok else "undecided"
        self._page = render("check.panel", found._message(), state, self._grids, number, messages, event)
