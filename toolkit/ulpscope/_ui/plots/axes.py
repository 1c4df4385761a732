"""Axes, titles, ticks and legends as every picture has them."""

import math
import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator
from matplotlib.transforms import ScaledTranslation

_CHARS_PER_INCH = 13
# The room under the axes for the ticks and the label, in inches.
_UNDER_LABEL = 0.5


def _without_math(text: str) -> str:
    return text.replace("$", r"\$")


def axes_for(ax: Axes | None, size: tuple[float, float] = (6.4, 3.8)) -> Axes:
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=size, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def set_title(ax: Axes, text: str, height: float = 1.0) -> None:
    width = max(24, int(ax.bbox.width / ax.figure.dpi * _CHARS_PER_INCH))
    size = 10 if len(textwrap.wrap(text, width)) < 3 else 7
    # A fixed height spares matplotlib a slow search for one.
    ax.set_title(_without_math(textwrap.fill(text, width * 10 // size)), loc="left", fontsize=size, y=height)


def set_ticks(ax: Axes, which: str, ticks: list[float]) -> None:
    axis = ax.xaxis if which == "x" else ax.yaxis
    axis.set_minor_locator(NullLocator())
    labels = [f"{tick:,.10g}" if 0.001 <= tick < 1e5 or not tick else f"{tick:.0e}" for tick in ticks]
    axis.set_ticks(ticks, labels)


def decades(low: int, high: int) -> list[float]:
    return [10.0**n for n in range(low, high + 1, math.ceil((high - low + 1) / 6))]


def log_axis(ax: Axes, which: str, values: Any, label: str) -> tuple[float, float]:
    values = np.clip(values[np.isfinite(values) & (values > 0)], 1e-305, 1e305)
    low, high = (values.min() / 1.5, values.max() * 1.5) if values.size else (0.5, 2.0)
    first, last = math.log10(low), math.log10(high)
    ticks = decades(math.ceil(first), max(math.floor(last), math.ceil(first)))
    # Long labels would run into each other.
    is_crowded = which == "x" and high > low * 15 and not 0.005 < low < high < 2000
    if high < low * 100 and not is_crowded:
        ticks = [m * 10.0**n for n in range(math.floor(first), math.ceil(last)) for m in (1, 2, 5)]
    ax.set(**{f"{which}lim": (low, high), f"{which}label": label})
    (ax.set_xscale if which == "x" else ax.set_yscale)("log")
    set_ticks(ax, which, [tick for tick in ticks if low <= tick <= high])
    return low, high


def error_axis(ax: Axes, which: str, errors: Any, label: str, power: int = 0) -> None:
    """Linear from 0 to 10**`power` and logarithmic beyond, so that an exact result has a place."""
    unit = 10.0**power
    top = max(float(np.max(errors, initial=0, where=np.isfinite(errors))), unit)
    (ax.set_xscale if which == "x" else ax.set_yscale)("symlog", linthresh=unit, linscale=0.5)
    ticks = [unit * n for n in (0.5, 1, 2, 5, 10)]
    if top >= 10 * unit:
        ticks = decades(power, min(math.ceil(math.log10(top)), 307))
    set_ticks(ax, which, [0.0, *ticks])
    ax.set(**{f"{which}lim": (-0.1 * unit, min(top * 2, 1e308)), f"{which}label": label})


def add_legend(ax: Axes, rows: int = 0, **options: Any) -> None:
    """Under the axes unless `options` place it, so that it covers no data. `rows` limits its height."""
    # Matplotlib calls a line without a label "_child0", "_child1" and so on.
    if lines := [line for line in ax.get_lines() if not str(line.get_label()).startswith("_child")]:
        room = int(ax.bbox.width / ax.figure.dpi * _CHARS_PER_INCH)
        labels = [
            textwrap.fill(_without_math(str(line.get_label())), 200 if rows else max(room, 60))
            for line in lines
        ]
        shift = ScaledTranslation(-0.4, -_UNDER_LABEL, ax.figure.dpi_scale_trans)
        columns = 2 if len(labels) > 3 or 2 * max(map(len, labels)) < room else 1
        below = {
            "loc": "upper left",
            "bbox_to_anchor": (0, 0),
            "bbox_transform": ax.transAxes + shift,
            "ncols": math.ceil(len(labels) / rows) if rows else columns,
            "columnspacing": 1,
            "labelspacing": 0.3,
            "borderpad": 0,
        }
        style: dict[str, Any] = {
            "fontsize": 8.5 if len(labels) < 7 else 7,
            "frameon": False,
            "borderaxespad": 0,
        }
        ax.legend(lines, labels, **style, **(options or below))
