"""The lower half of the explorer: sliders for the tolerance, their effect, and the export."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as w

from ulpscope._common.errors import UlpscopeError, non_negative
from ulpscope._common.files import as_path, write_text
from ulpscope._common.html import render
from ulpscope._common.result import Message, count, percent
from ulpscope._experiments.exploration import Exploration
from ulpscope._experiments.export.snippets import FORMATS, HOLD_SEVERAL
from ulpscope._experiments.tolerance.calibrate import FRESH_DRAWS
from ulpscope._ui.plots.png import TolerancePicture

from .panel import Controls, error_notice, notice, picture, wrapping_row

_FILES = {
    "pytest": "test_tolerance.py",
    "json": "tolerance.json",
    "csv": "tolerance.csv",
    "markdown": "tolerance.md",
}


class ToleranceSlider(Controls, w.HBox):
    """A logarithmic slider whose left end is zero, beside a box that holds the value."""

    def __init__(self, name: str, changed: Callable[[], None]) -> None:
        style = {"description_width": "40px"}
        # The range never changes: a browser would clamp a new value to the old range, and send that back.
        self.slider = w.FloatLogSlider(description=name, min=-19, max=2, step=0.1, readout=False, style=style)
        # A browser sends back the value that it first draws, unless it holds that exactly, as at the end.
        # Arriving after a proposal, that message would count as the user's move.
        self.slider.value = 10.0**self.slider.max
        self.box = w.FloatText(step=None, layout={"width": "110px"})
        super().__init__([self.slider, self.box])
        self._changed = changed
        self.slider.observe(self._slid, "value")
        self.box.observe(self._typed, "value")

    def show(self, value: float) -> None:
        with self._setting_controls():
            # The browser moves the handle to the nearest step in range, and reports that as a move.
            position = round(math.log10(value), 1) if 0 < value < math.inf else self.slider.min
            self.slider.value = 10.0 ** min(position, self.slider.max)
            self.box.value = value

    def _slid(self, change: Any) -> None:
        if not self._quiet and not math.isclose(change.new, change.old, rel_tol=0.01):
            at_left_end = math.log10(change.new) < self.slider.min + self.slider.step / 2
            with self._setting_controls():
                self.box.value = 0.0 if at_left_end else float(f"{change.new:.2g}")
            self._changed()

    def _typed(self, change: Any) -> None:
        if not self._quiet:
            self.show(change.new)
            self._changed()


def slider_values(rtol: ToleranceSlider, atol: ToleranceSlider) -> tuple[float, float]:
    return non_negative("rtol", rtol.box.value), non_negative("atol", atol.box.value)


class LimitsPane(w.VBox):
    def __init__(self, current: tuple[float, float] | None) -> None:
        self.current = current
        self._shown: Exploration | None = None
        self._all: Sequence[Exploration] = ()
        self._lock, self._canvas = threading.RLock(), TolerancePicture()
        self.rtol, self.atol = ToleranceSlider("rtol", self._moved), ToleranceSlider("atol", self._moved)
        self.reset = w.Button(description="Use proposed", layout={"width": "auto"})
        self.check = w.Button(description=f"Check on {FRESH_DRAWS:,} fresh draws", layout={"width": "auto"})
        self.check.button_style = "primary"
        self.effect, self.picture = w.HTML(), picture()
        self.format = w.Dropdown(description="Export as", options=FORMATS, layout={"width": "230px"})
        self.text = w.Textarea(rows=5, layout={"width": "99%"})
        self.file = w.Text("tolerance.py", description="File", layout={"width": "280px"})
        self.save = w.Button(description="Save", layout={"width": "80px"})
        self.overwrite = w.Checkbox(description="Overwrite", indent=False, layout={"width": "110px"})
        self.saved = w.HTML()
        half, buttons = {"flex": "1 1 420px"}, w.HBox([self.check, self.reset])
        left = w.VBox([self.rtol, self.atol, buttons, self.effect], layout=half)
        right = w.Box([self.picture], layout={**half, "max_width": "560px", "align_items": "flex-start"})
        row = wrapping_row(self.format, w.HTML(render("copy_button")), self.file, self.save, self.overwrite)
        export = w.VBox([row, self.text, self.saved]).add_class("ulpscope-export")
        super().__init__([wrapping_row(left, right), export])
        self.reset.on_click(self._reset)
        self.save.on_click(self._save)
        self.format.observe(self._reformat, "value")

    def show(self, shown: Exploration | None, explorations: Sequence[Exploration] = ()) -> None:
        with self._lock:
            self._shown, self._all = shown if shown and shown.chosen else None, explorations
            self.layout.display = None if self._shown else "none"
            if not self._shown:
                self.text.value = ""
                return
            assert self._shown.chosen
            for limit, value in zip((self.rtol, self.atol), self._shown.chosen, strict=True):
                limit.show(value)
            self._redraw()

    def _reset(self, _: Any) -> None:
        if self._shown:
            self._shown.chosen = self._shown.proposed
            self.show(self._shown, self._all)

    def _moved(self) -> None:
        with self._lock:
            if not self._shown:
                return
            try:
                self._shown.chosen = slider_values(self.rtol, self.atol)
            except UlpscopeError as error:
                self.effect.value, self.text.value = error_notice(error), ""
                return
            self._redraw()

    def _redraw(self) -> None:
        assert self._shown
        t = self._shown.tolerance()
        failed, total = t._evidence.failures(t.rtol, t.atol), t._evidence.count
        rows = [
            ("slips\xa0through", "; ".join(t._hides()) or "none of the planted bugs"),
            ("caught", f"{len(t.caught)} of {count(len(t.bugs), 'planted bug')}"),
            ("evidence", f"{t._origin()}; {t._check()}"),
        ]
        answer = f"{percent(failed / total)} of draws fail ({failed:,} of {total:,})"
        remarks = [f"note: {note}" for note in t.notes]
        advice = f"This is only a stop-gap. {t._fix()}" if t.stopgap else ""
        advice += " Choose exact as Expected." if t.culprit == "expected" else ""
        self.effect.value = Message(answer, rows, remarks, advice).html()
        self._export()
        others = {"current": self.current} if self.current else {}
        if self._shown.chosen != self._shown.proposed:
            others["yours"] = (t.rtol, t.atol)
        self.picture.value = self._canvas.draw(self._shown.tolerance(proposed=True), others)

    def _reformat(self, change: Any) -> None:
        if self.file.value == _FILES.get(change.old, "tolerance.py"):
            self.file.value = _FILES.get(change.new, "tolerance.py")
        self._export()

    def _export(self) -> None:
        if not self._shown:
            return
        others = [each for each in self._all if each is not self._shown and each.chosen]
        also = [each.tolerance() for each in others] if self.format.value in HOLD_SEVERAL else []
        try:
            self.text.value = self._shown.tolerance().export(self.format.value, also=also)
            self.saved.value = ""
        except UlpscopeError as error:
            self.text.value, self.saved.value = "", error_notice(error)
        self.text.rows = min(max(self.text.value.count("\n") + 3, 5), 14)

    def _save(self, _: Any) -> None:
        try:
            if not self.text.value:
                raise UlpscopeError("There is nothing to save.")
            write_text(self.file.value.strip(), self.text.value, self.overwrite.value)
            self.saved.value = notice(f"Saved {as_path(self.file.value.strip()).absolute()}")
            self.overwrite.value = False
        except UlpscopeError as error:
            self.saved.value = error_notice(error)
