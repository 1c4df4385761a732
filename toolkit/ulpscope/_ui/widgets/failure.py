"""The panel that `investigate` returns: a log or two files, and what they show."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ipywidgets as w

from ulpscope._arrays.formats import DTYPES
from ulpscope._common.errors import UlpscopeError
from ulpscope._common.files import as_path, write_text
from ulpscope._common.html import render
from ulpscope._common.result import Message, Result
from ulpscope._common.text import Source
from ulpscope._compare.comparison import Comparison
from ulpscope._experiments.paddleapitest import diagnose_cases
from ulpscope._readers.arrays import source_of
from ulpscope._readers.logs import Failure, triage
from ulpscope._sides.resolve import named_by_files
from ulpscope._ui.compare_files import compare_files
from ulpscope._ui.report import FORMATS, Facts, rendered, section
from ulpscope._verdict.verdict import Verdict

from .judging import JudgingControls, beside, no_verdict, values_in
from .panel import Panel, error_notice, notice, wrapping_row
from .saving import SaveRow
from .sources import ENTRY, LABEL, FileWatch, SourceBox, Uploading, arrived, nearby_files

_LISTED = 500
_RERUN = "Run its case again"


def _printed_arrays(failure: Failure) -> Comparison | str:
    """Their comparison if it shows what the log reports, or else why there is no picture."""
    if not (failure.actual and failure.expected):
        return "The log does not print both arrays whole, so there is no picture."
    sources = [Source.of(f"{text}\n") for text in (failure.actual, failure.expected)]
    try:
        found = compare_files(sources, [None, None], None, rtol=failure.rtol, atol=failure.atol)
    except UlpscopeError as error:
        return f"The printed arrays were not compared. {error}"
    if found.ok:
        return "The printed digits do not show this difference, so there is no picture."
    counted = failure.mismatched or found.mismatched
    if "order" in failure._seen or not found.mismatched <= counted <= found.mismatched + found.undecided:
        return "The printed digits do not show which elements failed this check, so there is no picture."
    return found


def _without_advice(result: Result) -> list[Message]:
    return [message._replace(advice="") for message in result._messages()]


class Investigator(Panel):
    """Two tabs, for a log and for two files. `results` holds what is shown.

    Any change empties the answer first, so that it never stands beside settings that it is not for.
    """

    def __init__(
        self,
        given: Sequence[str],
        limits: tuple[float, float],
        dtype: str | None,
        shape: str,
        op: Any,
        inputs: Any,
        params: Mapping[str, Any],
    ) -> None:
        log, files = (given[0], ("", "")) if len(given) == 1 else ("", given or ("", ""))
        self.results: list[Result] = []
        self._facts: Facts = ()
        self._failures: Sequence[Failure] = ()
        # The controls and the watch may call from different threads.
        self._lock = threading.RLock()
        hint = "Paste a log or its path, then click outside the box"
        self._log = SourceBox(w.Textarea(log, placeholder=hint, rows=6, **ENTRY), self._update)
        self._choice = w.Dropdown(description="Failure", style=LABEL, layout=ENTRY["layout"])
        self._rerun = w.Button(description=_RERUN, layout={"width": "auto"})
        self._choosing = wrapping_row(self._choice, self._rerun)
        box = {"placeholder": "A file, a folder or a printed array", "options": nearby_files(), **ENTRY}
        self._sides = [
            SourceBox(w.Combobox(text, description=role, **box), self._update)
            for role, text in zip(("Actual", "Expected"), files, strict=True)
        ]
        narrow = {"style": LABEL, "layout": {"width": "210px"}}
        self._rtol = w.FloatText(limits[0], description="rtol", step=None, **narrow)
        self._atol = w.FloatText(limits[1], description="atol", step=None, **narrow)
        dtypes = [("as stored", ""), *((name, name) for name in DTYPES)]
        self._dtype = w.Dropdown(options=dtypes, value=dtype or "", description="Dtype", **narrow)
        self._shape = w.Text(shape, description="Shape", placeholder="as stored", **ENTRY | narrow)
        options = (self._rtol, self._atol, self._dtype, self._shape)
        self._judging = JudgingControls(self._update, op, inputs, params)
        pages = [
            w.VBox([wrapping_row(self._log), self._choosing]),
            w.VBox([wrapping_row(*self._sides), wrapping_row(*options), self._judging]),
        ]
        has_files = len(given) == 2 or op is not None or inputs is not None or bool(params)
        self._tabs = w.Tab(pages, titles=["A log", "Two files"], selected_index=int(has_files))
        self._view, self._saving = w.HTML(), SaveRow("Save report", "report.html", self._write)
        static_text = "The panel is interactive: run this cell in JupyterLab to give a log or two files."
        super().__init__([self._tabs, self._view, self._saving], static_text)
        self.add_class("ulpscope")
        self._watch = FileWatch(self, lambda: self._guarded(self._await_change), self._update)
        for option in (self._dtype, self._shape):
            option.observe(lambda _: self._update(), "value")
        for option in (self._rtol, self._atol):
            option.observe(lambda _: self._limit_changed(), "value")
        self._tabs.observe(lambda _: self._update(), "selected_index")
        self._choice.observe(self._chosen, "index")
        self._rerun.on_click(lambda _: self._guarded(self._run_case))
        self._update()

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self.results)) or "<ulpscope panel: empty>"

    def _update(self) -> None:
        self._guarded(self._read_files if self._tabs.selected_index else self._read_log)

    def _limit_changed(self) -> None:
        """A verdict does not depend on the limit, and may have taken long."""
        with self._lock:
            self._watch.look()
            verdict = next((each for each in self.results if isinstance(each, Verdict)), None)
            self._guarded(
                lambda: self._read_files(verdict) if self._tabs.selected_index else self._read_log()
            )

    def _guarded(self, work: Callable[[], None]) -> None:
        with self._lock:
            self._show([], after=notice("Working..."))
            try:
                work()
            except Exception as error:
                self._show(
                    [], after=notice(str(error)) if isinstance(error, Uploading) else error_notice(error)
                )

    def _await_change(self) -> None:
        self._show([], after=notice("A file or a variable has changed, and is read again..."))

    def _show(self, results: list[Result], messages: Sequence[Message] = (), after: str = "") -> None:
        """The messages, a notice in HTML, and then the results' pictures."""
        pictures = [picture for result in results for picture in section(result)[1]]
        text = render("messages", messages)
        self._view.value = text + after + render("results", [((), pictures)])
        self.results, self._saving.status.value = results, ""
        self._saving.button.disabled = not results

    def _read_log(self) -> None:
        self._failures, self._facts, self._choosing.layout.display = (), (), "none"
        self._watch.reading([given := self._log.given()])
        if not arrived(given):
            return self._show([])
        if isinstance(given, str) and " " in given and not os.path.lexists(given):
            given += "\n"
        found = triage(given)
        if not found:
            return self._show([found], found._messages())
        with self._setting_controls():
            self._choice.options = [
                f"{n} of {len(found):,}: line {each.line}, {(each.test or each.case or each.tool)[:120]}"
                for n, each in enumerate(found.failures[:_LISTED], 1)
            ]
            self._choice.index = 0
        self._failures, self._choosing.layout.display = found.failures, None
        self._show_failure()

    def _chosen(self, _: Any) -> None:
        if not self._quiet and self._failures and self._choice.index is not None:
            self._guarded(self._show_failure)

    def _show_failure(self) -> None:
        failure = self._failures[self._choice.index]
        self._rerun.layout.display = None if failure.case else "none"
        message = failure._message()
        if failure.case:
            message = message._replace(advice=f'Press "{_RERUN}" to try it here.')
        elif failure.problem not in ("shape", "dtype") and not failure.backward:
            step = 'To see which side is wrong, give both results and the inputs under "Two files".'
            message = message._replace(advice=step)
        if isinstance(printed := _printed_arrays(failure), str):
            return self._show([failure], [message], notice(printed))
        (compared,) = _without_advice(printed)
        # The log has decided the elements that the digits leave open.
        rows = [row for row in compared.rows if row[0] != "undecided"]
        compared = compared._replace(answer=f"by their printed digits, {compared.answer}", rows=rows)
        self._show([failure, printed], [message, compared])

    def _run_case(self) -> None:
        failure = self._failures[self._choice.index]
        case = diagnose_cases(failure, progress=False)[0]
        first, *others = case._messages()
        again = first._replace(answer=f"run again on new inputs, {first.answer}")
        self._show([failure, case], [*_without_advice(failure), again, *others])

    def _read_files(self, verdict: Verdict | None = None) -> None:
        given = [side.given() for side in self._sides]
        self._watch.reading([*given, *self._judging.names()])
        if not all([arrived(each) for each in given]):
            return self._show([])
        limits: dict[str, Any] = {"rtol": self._rtol.value or None, "atol": self._atol.value or None}
        sources = list(map(source_of, given))
        dtype, shape = self._dtype.value or None, self._shape.value.strip() or None
        compared = compare_files(sources, [dtype] * 2, shape, **limits)
        self._facts = [("actual", sources[0].name), ("expected", sources[1].name)]
        if step := self._judging.missing():
            is_judgeable = compared.mismatched and not (compared.problems or compared.printed)
            if not is_judgeable and not self._judging.is_begun():
                return self._show([compared], compared._messages())
            return self._show([compared], _without_advice(compared), notice(step))
        first, *others = _without_advice(compared)
        try:
            if verdict is None:
                values = [values_in(source, dtype, shape) for source in sources]
                actual, expected = named_by_files(values, [source.name for source in sources])
                verdict = self._judging.verdict(actual, expected, dtype)
        except UlpscopeError as error:
            return self._show([compared], [first, *others], no_verdict(error))
        first = beside(verdict, first, compared)
        self._show([compared, verdict], [verdict._message(), first, *others])

    def _write(self, name: str, overwrite: bool) -> str:
        path = as_path(name)
        if path.suffix.lower() not in FORMATS:
            raise UlpscopeError("End the name in .html for a page with pictures, or in .md for a review.")
        with self._lock:
            if not self.results:
                raise UlpscopeError("There is nothing to save.")
            write_text(path, rendered(self.results, FORMATS[path.suffix.lower()], self._facts), overwrite)
        return f"Saved {path.absolute()}"
