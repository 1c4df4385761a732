"""The panel that `explore` returns for a failing pair."""

import dataclasses
from typing import Any

import ipywidgets as w

from ulpscope._common.errors import UlpscopeError
from ulpscope._compare.pair import Pair
from ulpscope._ui.plots.png import PairPicture

from .limits import ToleranceSlider, slider_values
from .panel import Panel, error_notice, picture, wrapping_row


class PairExplorer(Panel):
    """How the two sides of a failed assertion differ, under the test's tolerance or another."""

    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        drawable = pair.actual.shape == pair.expected.shape and pair.expected.size
        self._canvas = PairPicture(pair) if drawable else None
        self._rtol, self._atol = ToleranceSlider("rtol", self._moved), ToleranceSlider("atol", self._moved)
        self._back = w.Button(description="Use the test's", layout={"width": "auto"})
        self._summary = w.HTML()
        self._figure = picture("1050px")
        controls = wrapping_row(self._rtol, self._atol, self._back)
        super().__init__([self._summary, self._figure, controls] if drawable else [self._summary], repr(pair))
        self._back.on_click(self._reset)
        self._reset()

    def __repr__(self) -> str:
        return f"<ulpscope explorer: {self.pair.test}>"

    def _reset(self, _: Any = None) -> None:
        self._rtol.show(self.pair.rtol or 0.0)
        self._atol.show(self.pair.atol or 0.0)
        self._show(None)

    def _moved(self) -> None:
        try:
            self._show(slider_values(self._rtol, self._atol))
        except UlpscopeError as error:
            self._summary.value, self._figure.layout.display = error_notice(error), "none"

    def _show(self, own: tuple[float, float] | None) -> None:
        pair, message = self.pair, self.pair._message()
        lines = {} if pair.rtol is None or pair.atol is None else {"test": (pair.rtol, pair.atol)}
        if own is not None and own != lines.get("test"):
            lines["yours"] = own
            tried = dataclasses.replace(pair, rtol=own[0], atol=own[1], max_ulp=None)._compare()
            new, note = tried._message(), "note: this passes one pair; calibrate() finds a tolerance for all"
            remarks = [*new.remarks, note] if tried.ok else new.remarks
            message = message._replace(answer=new.answer, rows=[*new.rows, *pair._origin()], remarks=remarks)
        self._summary.value = message.html()
        if self._canvas:
            self._figure.value, self._figure.layout.display = self._canvas.draw(lines), None
