"""The panel that `explore` returns for a failing pair."""

import dataclasses
from typing import Any

import ipywidgets as w

from ulpscope._common.errors import UlpscopeError, non_negative
from ulpscope._compare.pair import Pair
from ulpscope._compare.thumbnail import Sample
from ulpscope._ui.plots.canvas import PairPicture

from .jobs import notice
from .limits import ToleranceSlider


class PairExplorer(w.VBox):
    """How the two sides of a failed assertion differ, under the test's tolerance or another."""

    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        drawable = pair.actual.shape == pair.expected.shape and pair.expected.size
        self._canvas = (
            PairPicture(Sample.whole(pair.actual, pair.expected, pair.equal_nan), pair.max_ulp)
            if drawable
            else None
        )
        self._rtol, self._atol = ToleranceSlider("rtol", self._moved), ToleranceSlider("atol", self._moved)
        self._back = w.Button(description="Use the test's", layout={"width": "auto"})
        self._summary = w.HTML()
        self._figure = w.Image(layout={"width": "100%", "max_width": "1050px", "height": "auto"})
        controls = w.Box([self._rtol, self._atol, self._back], layout={"flex_flow": "row wrap"})
        super().__init__([self._summary, self._figure, controls] if drawable else [self._summary])
        self._back.on_click(self._reset)
        self._reset()

    def wait(self, timeout: float | None = None) -> None:
        """As the explorer's. Nothing here runs in the background."""

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return {**super()._repr_mimebundle_(**options), "text/plain": repr(self.pair)}

    def __repr__(self) -> str:
        return f"<ulpscope explorer: {self.pair.test}>"

    def _reset(self, _: Any = None) -> None:
        self._rtol.show(self.pair.rtol or 0.0)
        self._atol.show(self.pair.atol or 0.0)
        self._show(None)

    def _moved(self) -> None:
        try:
            self._show(
                (non_negative("rtol", self._rtol.box.value), non_negative("atol", self._atol.box.value))
            )
        except UlpscopeError as error:
            self._summary.value, self._figure.layout.display = notice(str(error), error=True), "none"

    def _show(self, own: tuple[float, float] | None) -> None:
        pair, message = self.pair, self.pair._message()
        lines = {} if pair.rtol is None or pair.atol is None else {"test": (pair.rtol, pair.atol)}
        if own is not None and own != lines.get("test"):
            lines["yours"] = own
            tried = dataclasses.replace(pair, rtol=own[0], atol=own[1], max_ulp=None)._compare()
            answer, rows, remarks, *_ = tried._message()
            if tried.ok:
                remarks = [*remarks, "note: this passes one pair; calibrate() measures a tolerance for all"]
            message = message._replace(answer=answer, rows=[*rows, *pair._origin()], remarks=remarks)
        self._summary.value = message.html()
        if self._canvas:
            self._figure.value, self._figure.layout.display = self._canvas.draw(lines), None
