"""Sliders for a tolerance."""

import math
from collections.abc import Callable
from typing import Any

import ipywidgets as w

from ulpscope._common.errors import non_negative

from .panel import Controls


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
