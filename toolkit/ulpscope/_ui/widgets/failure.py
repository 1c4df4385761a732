"""The panel that `investigate` returns: a log or two files, and what they show."""

import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ipywidgets as w

from ulpscope._arrays.formats import DTYPES
from ulpscope._common.errors import UlpscopeError
from ulpscope._common.files import as_path, write_text
from ulpscope._common.html import render
from ulpscope._common.result import Result
from ulpscope._common.text import Source
from ulpscope._experiments.paddleapitest import diagnose_cases
from ulpscope._readers.arrays import source_of
from ulpscope._readers.files import SUFFIXES
from ulpscope._readers.logs import Failure, triage
from ulpscope._ui.compare_files import compare_files
from ulpscope._ui.report import FORMATS, Facts, rendered, section

from .panel import Panel, error_notice, notice, wrapping_row

_LISTED = 500
_WIDE = {"width": "auto", "flex": "1 1 300px"}
_LABEL = {"description_width": "65px"}
_NEXT = (
    "Next: two results cannot say which is wrong. With the operator's inputs, "
    "us.diagnose(us.load(actual), us.load(expected), inputs, op=...) can."
)


def _nearby() -> list[str]:
    """Suggestions for the file boxes."""
    paths = itertools.islice(itertools.chain(Path().glob("*"), Path().glob("*/*")), 20 * _LISTED)
    return sorted(str(path) for path in paths if path.suffix.lower() in SUFFIXES)[:_LISTED]


class _SourceBox(w.HBox):
    """A path or pasted text in a box, or else a file uploaded from the browser's machine."""

    def __init__(self, box: Any, changed: Callable[[], None]) -> None:
        self.box, self._changed, tip = box, changed, "For a larger file, type its path"
        self.upload = w.FileUpload(description="Up to 10 MB", tooltip=tip, layout={"width": "160px"})
        self._uploaded: Source | None = None
        super().__init__([box, self.upload])
        box.observe(lambda _: changed(), "value")
        self.upload.observe(self._received, "value")

    def _received(self, _: Any) -> None:
        for file in self.upload.value:
            self._uploaded = Source(file["name"], data=bytes(file["content"]))
            self.upload.value = ()
            if self.box.value == (label := f"{file['name']} (uploaded)"):
                self._changed()
            self.box.value = label

    def given(self) -> Source | str:
        text = self.box.value
        if self._uploaded and text == f"{self._uploaded.name} (uploaded)":
            return self._uploaded
        return text if "\n" in text.strip() else text.strip()


class Investigator(Panel):
    """Two tabs, for a log and for two files. `results` holds what is shown."""

    def __init__(
        self, given: Sequence[str], limits: tuple[float, float], dtype: str | None, shape: str
    ) -> None:
        log, files = (given[0], ("", "")) if len(given) == 1 else ("", given or ("", ""))
        self.results: list[Result] = []
        self._facts: Facts = ()
        self._failures: Sequence[Failure] = ()
        entry = {"continuous_update": False, "layout": _WIDE}
        hint = "Paste a log or its path, then click outside the box"
        self._log = _SourceBox(w.Textarea(log, placeholder=hint, rows=6, **entry), self._update)
        self._choice = w.Dropdown(description="Failure", style=_LABEL, layout=_WIDE)
        self._rerun = w.Button(description="Run its case again", layout={"width": "auto"})
        self._choosing = wrapping_row(self._choice, self._rerun)
        box = {"placeholder": "A file, a folder or a printed array", "options": _nearby(), "style": _LABEL}
        self._sides = [
            _SourceBox(w.Combobox(text, description=role, **entry, **box), self._update)
            for role, text in zip(("Actual", "Expected"), files, strict=True)
        ]
        narrow = {"style": _LABEL, "layout": {"width": "210px"}}
        self._rtol = w.FloatText(limits[0], description="rtol", step=None, **narrow)
        self._atol = w.FloatText(limits[1], description="atol", step=None, **narrow)
        dtypes = [("as stored", ""), *((name, name) for name in DTYPES)]
        self._dtype = w.Dropdown(options=dtypes, value=dtype or "", description="Dtype", **narrow)
        self._shape = w.Text(shape, description="Shape", placeholder="as stored", **entry | narrow)
        options = (self._rtol, self._atol, self._dtype, self._shape)
        pages = [w.VBox([self._log, self._choosing]), w.VBox([*self._sides, wrapping_row(*options)])]
        self._tabs = w.Tab(pages, titles=["A log", "Two files"], selected_index=int(len(given) == 2))
        self._view, self._status = w.HTML(), w.HTML()
        self._name = w.Text("report.html", description="Report", style=_LABEL)
        self._save = w.Button(description="Save", tooltip="As .html with pictures, or as .md for a review")
        static_text = "The panel is interactive: run this cell in JupyterLab to give a log or two files."
        saving = wrapping_row(self._name, self._save, self._status)
        super().__init__([self._tabs, self._view, saving], static_text)
        self.add_class("ulpscope")
        for option in options:
            option.observe(lambda _: self._update(), "value")
        self._tabs.observe(lambda _: self._update(), "selected_index")
        self._choice.observe(lambda _: self._guarded(self._show_failure), "index")
        self._rerun.on_click(lambda _: self._guarded(self._run_case))
        self._save.on_click(self._write)
        self._update()

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self.results)) or "<ulpscope panel: empty>"

    def _update(self) -> None:
        self._guarded(self._read_files if self._tabs.selected_index else self._read_log)

    def _guarded(self, work: Callable[[], None]) -> None:
        self._show([], "Working...")
        try:
            work()
        except Exception as error:
            self._show([])
            self._view.value = error_notice(error)

    def _show(self, results: list[Result], note: str = "") -> None:
        self._view.value = render("results", map(section, results), after=note)
        self.results, self._status.value = results, ""
        self._save.disabled = not results

    def _read_log(self) -> None:
        self._failures, self._facts, self._choosing.layout.display = (), (), "none"
        if not (given := self._log.given()):
            return self._show([])
        if isinstance(given, str) and " " in given and not os.path.lexists(given):
            given += "\n"
        found = triage(given)
        if not found:
            return self._show([found])
        self._choice.options = [
            f"{n} of {len(found):,}: line {each.line}, {(each.test or each.case or each.tool)[:120]}"
            for n, each in enumerate(found.failures[:_LISTED], 1)
        ]
        self._choice.index = 0
        self._failures, self._choosing.layout.display = found.failures, None
        self._show_failure()

    def _show_failure(self) -> None:
        if not self._failures or self._choice.index is None:
            return
        failure = self._failures[self._choice.index]
        self._rerun.layout.display = None if failure.case else "none"
        if not (failure.actual and failure.expected):
            return self._show([failure], "The log does not print both arrays whole, so there is no picture.")
        sources = [Source.of(f"{text}\n") for text in (failure.actual, failure.expected)]
        try:
            compared = compare_files(sources, [None, None], None, rtol=failure.rtol, atol=failure.atol)
        except UlpscopeError as error:
            return self._show([failure], f"The printed arrays were not compared. {error}")
        self._show([failure, compared])

    def _run_case(self) -> None:
        failure = self._failures[self._choice.index]
        self._show([failure, diagnose_cases(failure, progress=False)[0]])

    def _read_files(self) -> None:
        if not all(given := [side.given() for side in self._sides]):
            return self._show([])
        limits: dict[str, Any] = {"rtol": self._rtol.value or None, "atol": self._atol.value or None}
        sources, shape = list(map(source_of, given)), self._shape.value.strip() or None
        compared = compare_files(sources, [self._dtype.value or None] * 2, shape, **limits)
        self._facts = [("actual", sources[0].name), ("expected", sources[1].name)]
        self._show([compared], _NEXT if compared.mismatched else "")

    def _write(self, _: Any) -> None:
        try:
            path = as_path(self._name.value.strip())
            if path.suffix.lower() not in FORMATS or os.path.lexists(path):
                raise UlpscopeError("Choose a name that ends in .html or .md, and that no file has yet.")
            write_text(path, rendered(self.results, FORMATS[path.suffix.lower()], self._facts), False)
            self._status.value = notice(f"Saved {path.absolute()}")
        except UlpscopeError as error:
            self._status.value = error_notice(error)
