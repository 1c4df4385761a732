"""Axes, titles, ticks and legends as every picture has them."""

import math
import textwrap
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

_MAP_CELLS = 96
MAP_COLOURS = colormaps["cividis"].with_extremes(bad="#CC79A7")


def _plain(text: str) -> str:
    return text.replace("$", r"\$")


def axes_for(ax: Axes | None, size: tuple[float, float] = (6.4, 3.4)) -> Axes:
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=size, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def set_title(ax: Axes, text: str, height: float = 1.0) -> None:
    width = max(24, int(ax.bbox.width / ax.figure.dpi * 13))
    size = 10 if len(textwrap.wrap(text, width)) < 3 else 7
    # A fixed height spares matplotlib a slow search for one.
    ax.set_title(_plain(textwrap.fill(text, width * 10 // size)), loc="left", fontsize=size, y=height)


def set_ticks(ax: Axes, which: str, ticks: list[float]) -> None:
    axis = ax.xaxis if which == "x" else ax.yaxis
    axis.set_minor_locator(NullLocator())
    axis.set_ticks(
        ticks, [f"{tick:,.10g}" if 0.001 <= tick < 1e5 or not tick else f"{tick:.0e}" for tick in ticks]
    )


def decades(low: int, high: int) -> list[float]:
    return [10.0**n for n in range(low, high + 1, math.ceil((high - low + 1) / 6))]


def log_axis(ax: Axes, which: str, values: Any, label: str) -> tuple[float, float]:
    values = np.clip(values[np.isfinite(values) & (values > 0)], 1e-305, 1e305)
    low, high = (values.min() / 1.5, values.max() * 1.5) if values.size else (0.5, 2.0)
    ticks = decades(math.ceil(math.log10(low)), max(math.floor(math.log10(high)), math.ceil(math.log10(low))))
    if high < low * 100:
        ticks = [
            m * 10.0**n
            for n in range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
            for m in (1, 2, 5)
        ]
    ax.set(**{f"{which}lim": (low, high), f"{which}label": label})
    (ax.set_xscale if which == "x" else ax.set_yscale)("log")
    set_ticks(ax, which, [tick for tick in ticks if low <= tick <= high])
    return low, high


def error_axis(ax: Axes, which: str, errors: Any, label: str) -> None:
    """Linear from 0 to 1 and logarithmic beyond, so that an exact result has a place."""
    top = max(float(np.max(errors, initial=0, where=np.isfinite(errors))), 1.0)
    (ax.set_xscale if which == "x" else ax.set_yscale)("symlog", linthresh=1, linscale=0.5)
    ticks = [0.5, 1, 2, 5, 10] if top < 10 else decades(0, min(math.ceil(math.log10(top)), 307))
    set_ticks(ax, which, [0.0, *ticks])
    ax.set(**{f"{which}lim": (-0.1, min(top * 2, 1e308)), f"{which}label": label})


def add_legend(ax: Axes, place: Any = "best", **options: Any) -> None:
    handles = [*ax.get_lines()]
    if handles := [line for line in handles if not str(line.get_label()).startswith("_child")]:
        labels = [_plain(str(line.get_label())) for line in handles]
        # Labels of recorded and emulated builds are long.
        room = int(ax.bbox.width / ax.figure.dpi * 13)
        labels = [textwrap.fill(label, max(room, 36)) for label in labels]
        ax.legend(
            handles,
            labels,
            loc=place,
            fontsize=8.5 if len(labels) < 4 or room > 50 else 7,
            framealpha=0.7,
            edgecolor="none",
            **options,
        )


def pooled(grid: Any) -> Any:
    """At most `_MAP_CELLS` a side. Each cell shows its block's largest value, so no bad element is lost."""
    for axis, length in enumerate(grid.shape):
        grid = np.maximum.reduceat(grid, np.arange(0, length, math.ceil(length / _MAP_CELLS)), axis)
    return grid
