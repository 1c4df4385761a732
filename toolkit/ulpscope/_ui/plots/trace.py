"""The picture of a trace."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import percent
from ulpscope._trace import Step, Trace

from .axes import add_legend, axes_for, error_axis, set_title

_ADDED, _CARRIED, _CULPRIT, _BROKEN = "#E69F00", "#0072B2", "#000000", "#CC79A7"
_MOST_BANDS = 16
# Submodules replace their parents as labels only if they cover this share of the same steps.
_LEAST_KEPT = 0.8


def _bands(paths: list[str]) -> list[tuple[str, int, int]]:
    """Stretches of the run with their module, at the finest level that leaves room for the names."""
    found: list[tuple[str, int, int]] = []
    labelled = 0
    for depth in range(1, max(path.count(".") for path in paths) + 2):
        names = [".".join(path.split(".")[:depth]) for path in paths]
        groups = [(name, list(at)) for name, at in itertools.groupby(range(len(names)), names.__getitem__)]
        wide = [(name, at) for name, at in groups if name and len(at) >= len(paths) / _MOST_BANDS]
        if (covered := sum(len(at) for _, at in wide)) < _LEAST_KEPT * labelled:
            break
        found, labelled = [(name, at[0], at[-1]) for name, at in wide], covered
    return found


def _label_bands(ax: Axes, paths: list[str]) -> None:
    for n, (name, first, last) in enumerate(_bands(paths)):
        room = int(ax.bbox.width / ax.figure.dpi * 15 * (last - first + 1) / len(paths))
        while len(name) > room and "." in name:
            name = name.partition(".")[2]
        ax.axvspan(first - 0.5, last + 0.5, color="#888888", alpha=0.05 if n % 2 else 0.11, lw=0)
        label = ax.text((first + last) / 2, 0.985, name[:room], transform=ax.get_xaxis_transform())
        label.set(fontsize=8, color="#444444", ha="center", va="top", parse_math=False)


def _place(trace: Trace, step: Step) -> int:
    """A step's x coordinate. With two versions, that of the nearest module that both have."""
    if not trace.against:
        return step.index
    path = step.module
    while path not in trace._gaps:
        path = path.rpartition(".")[0]
    return list(trace._gaps).index(path)


def error_along(trace: Trace, ax: Axes | None = None) -> Axes:
    """The error that each step adds and the error carried so far. Of two versions, their gap by module."""
    if not isinstance(trace, Trace):
        raise UlpscopeError(f"error_along() takes the result of trace(), not {type(trace).__name__}.")
    ax = axes_for(ax, (10.5, 3.9))
    if trace.against:
        paths, (added, carried) = list(trace._gaps), np.array([*trace._gaps.values()]).T
        labels, unit = ("gap that the module's formula adds", "gap at its output"), "module, as each finishes"
    else:
        paths = [step.module for step in trace.steps]
        added, carried = np.array([(step.added_at_scale, step.carried) for step in trace.steps]).T
        labels, unit = ("added by the step", "carried so far"), "step"
    places, both = np.arange(len(paths)), np.concatenate([added, carried])
    error_axis(ax, "y", np.minimum(both[np.isfinite(both)], 1e30), f"roundings of {trace.dtype}")
    top = ax.get_ylim()[1]
    ax.set_ylim(-0.1, top * max(top, 4) ** 0.22)  # with room for the modules' names
    ax.set(xlim=(-0.5 - len(paths) / 200, len(paths) * 1.005 - 0.5), xlabel=unit)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    _label_bands(ax, paths)
    # Weights and constants carry nothing, and would pull the line down between the steps that do.
    shown = np.isfinite(carried) & ((carried > 0) | (np.cumsum(carried > 0) == 0))
    if shown.any():
        ax.plot(places[shown], np.minimum(carried[shown], top), color=_CARRIED, lw=1.3, label=labels[1])
    size = 4 if len(paths) < 1000 else 2
    adding = np.isfinite(added) & (added > 0)
    ax.plot(places[adding], added[adding].clip(max=top), "o", color=_ADDED, ms=size, mew=0, label=labels[0])
    if (broken := np.isinf(added) | np.isinf(carried)).any():
        ax.plot(places[broken], np.full(broken.sum(), top), "x", color=_BROKEN, ms=5, label="NaN or infinity")
    title = trace._headline()
    if trace.culprit:
        at = _place(trace, trace.culprit)
        height = min(np.nan_to_num([added[at], carried[at]], posinf=top).max(), top)
        ax.plot([at], [height], "o", mfc="none", mec=_CULPRIT, ms=13, mew=1.4, label="culprit")
        if trace.widened and trace.removed:
            title += f". Widening removes {percent(trace.removed)} of the final error"
    set_title(ax, title, 1.08)
    add_legend(ax, loc="lower left", bbox_to_anchor=(0, 1), ncols=4)
    return ax


def shade(trace: Trace, chosen: Sequence[Step], step: Step | None, ax: Any) -> None:
    if chosen and len(chosen) < len(trace.steps):
        places = [_place(trace, each) for each in chosen]
        ax.axvspan(min(places) - 0.5, max(places) + 0.5, color=_CARRIED, alpha=0.15, lw=0)
    if step:
        ax.axvline(_place(trace, step), color=_CULPRIT, lw=0.8, ls=":")
