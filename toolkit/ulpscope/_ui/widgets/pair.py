"""The panel that `explore` returns for a failing pair."""

import dataclasses
import threading
from collections.abc import Mapping
from typing import Any

import ipywidgets as w

from ulpscope._common.errors import UlpscopeError
from ulpscope._common.html import render
from ulpscope._compare.pair import Pair
from ulpscope._ui.plots.png import PairPicture
from ulpscope._ui.report import section
from ulpscope._verdict.verdict import Verdict

from .judging import JudgingControls, beside, no_verdict
from .limits import ToleranceSlider, slider_values
from .panel import Panel, error_notice, notice, picture, wrapping_row
from .sources import FileWatch


class PairExplorer(Panel):
    """How the two sides of a failed assertion differ and, given the inputs, which is wrong.

    `verdict` is the one that is shown, or None.
    """

    def __init__(
        self, pair: Pair, op: Any = None, inputs: Any = None, params: Mapping[str, Any] | None = None
    ) -> None:
        self.pair = pair
        self.verdict: Verdict | None = None
        # The controls and the watch may call from different threads.
        self._lock = threading.RLock()
        self._is_own = False
        drawable = pair.actual.shape == pair.expected.shape and pair.expected.size
        self._canvas = PairPicture(pair) if drawable else None
        self._rtol, self._atol = ToleranceSlider("rtol", self._moved), ToleranceSlider("atol", self._moved)
        self._back = w.Button(description="Use the test's", layout={"width": "auto"})
        self._judging = JudgingControls(self._judge, op, inputs, params or {})
        self._answer, self._summary, self._errors = w.HTML(), w.HTML(), w.HTML()
        self._figure = picture("1050px")
        controls = wrapping_row(self._rtol, self._atol, self._back)
        parts = [self._judging, self._answer, self._summary, controls, self._figure, self._errors]
        super().__init__(parts if drawable else parts[:3], repr(pair))
        self.add_class("ulpscope")
        self._watch = FileWatch(self, self._withdraw, self._judge)
        self._back.on_click(self._reset)
        self._reset()
        self._judge()
        if self.verdict:
            self._static_text = f"{self.verdict}\n\n{pair._message()._replace(advice='').text()}"

    def __repr__(self) -> str:
        return f"<ulpscope explorer: {self.pair.test}>"

    def _withdraw(self) -> None:
        with self._lock:
            had_one, self.verdict = self.verdict is not None, None
            self._answer.value, self._errors.value = notice("Working..."), ""
            if had_one:
                self._show()

    def _judge(self) -> None:
        with self._lock:
            self._withdraw()
            self._watch.reading(self._judging.names())
            if step := self._judging.missing():
                self._answer.value = notice(step)
                return
            try:
                verdict = self._judging.verdict(self.pair.actual, self.pair.expected)
                self._errors.value = render("results", [((), section(verdict)[1])])
            except Exception as error:
                self._answer.value = no_verdict(error)
                return
            self.verdict, self._answer.value = verdict, verdict._repr_html_()
            self._show()

    def _reset(self, _: Any = None) -> None:
        self._rtol.show(self.pair.rtol or 0.0)
        self._atol.show(self.pair.atol or 0.0)
        self._is_own = False
        self._show()

    def _moved(self) -> None:
        self._is_own = True
        self._show()

    def _show(self) -> None:
        with self._lock:
            try:
                self._draw(slider_values(self._rtol, self._atol) if self._is_own else None)
            except UlpscopeError as error:
                self._summary.value, self._figure.layout.display = error_notice(error), "none"

    def _draw(self, own: tuple[float, float] | None) -> None:
        pair = self.pair
        lines = {} if pair.rtol is None or pair.atol is None else {"test": (pair.rtol, pair.atol)}
        if own is None or own == lines.get("test"):
            compared, message = pair._compare(), pair._message()
        else:
            lines["yours"] = own
            compared = dataclasses.replace(pair, rtol=own[0], atol=own[1], max_ulp=None)._compare()
            message, note = compared._message(), "note: one pair is no basis for a tolerance"
            remarks = [*message.remarks, note] if compared.ok else message.remarks
            message = message._replace(rows=[*message.rows, *pair._origin()], remarks=remarks)
        message = message._replace(advice="")
        self._summary.value = (beside(self.verdict, message, compared) if self.verdict else message).html()
        if self._canvas:
            self._figure.value, self._figure.layout.display = self._canvas.draw(lines), None
