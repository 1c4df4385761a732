"""The two pictures of a pair of arrays: its gaps by size, and by position."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import MaxNLocator

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import widen
from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import figure
from ulpscope._compare.comparison import Comparison
from ulpscope._compare.thumbnail import Thumbnail

from .axes import add_legend, axes_for, decades, log_axis, set_ticks, set_title

_BINS = 300
_MAP_CELLS = 96
# More error is more ink, which also holds once a dark theme has inverted the picture.
_MAP_COLOURS = colormaps["GnBu"].with_extremes(bad="#CC79A7")


def map_on(ax: Axes) -> tuple[Any, Any]:
    """The heat map on these axes and its colour bar. They are made once, and reused by a redraw."""
    if not ax.images:
        image = ax.imshow([[1]], cmap=_MAP_COLOURS, aspect="auto", interpolation="nearest")
        ax.figure.colorbar(image, ax=ax, ticks=[], pad=0.09)
    return ax.images[0], ax.images[0].colorbar


def mark_limit(bar: Any, limit: float | None, label: str = "limit") -> None:
    """A labelled line across the colour bar, in place of any earlier one."""
    for old in (*bar.ax.lines, *bar.ax.texts):
        old.remove()
    if limit is not None:
        bar.ax.axhline(limit, -0.4, 1, color="#D55E00", linewidth=2, clip_on=False)
        place = bar.ax.get_yaxis_transform()
        # A long label runs towards the middle, so that it stays beside the bar.
        anchor = "top" if bar.norm(limit) > 0.7 else "bottom" if bar.norm(limit) < 0.3 else "center"
        bar.ax.text(-0.5, limit, label, transform=place, rotation=90, ha="right", va=anchor, fontsize=8)


def fill_map(ax: Axes, grid: Any, shape: tuple[int, ...]) -> None:
    """Show `grid` for an array of `shape`. A cell takes its block's maximum, so no bad element is lost."""
    for axis, length in enumerate(grid.shape):
        grid = np.maximum.reduceat(grid, np.arange(0, length, math.ceil(length / _MAP_CELLS)), axis)
    columns = (1, *shape)[-1]
    ax.images[0].set(data=grid, extent=(-0.5, columns - 0.5, math.prod(shape) // columns - 0.5, -0.5))
    for ticked in (ax.xaxis, ax.yaxis):
        ticked.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    ax.set(xlabel="column", ylabel="row (matrices stacked)" if len(shape) > 2 else "row")


def at_index(index: list[int]) -> str:
    """With no-break spaces, so that a title does not wrap inside it. Empty for a scalar."""
    return f"at {index}".replace(" ", "\xa0") if index else ""


@ieee()
def scatter(sample: Thumbnail, lines: Mapping[str, tuple[float, float]], ax: Axes) -> Axes:
    """Each gap against |expected|, under a line for each labelled (rtol, atol)."""
    every, sizes_of_all = sample.gaps(), np.abs(widen(sample.expected.ravel()))
    finite = np.isfinite(widen(sample.actual.ravel())) & np.isfinite(sizes_of_all)
    differ = every > 0
    gaps, sizes = every[differ], sizes_of_all[differ]
    zero = "|expected|" + ("" if sizes.all() else " (0 at the left edge)")
    low, high = log_axis(ax, "x", sizes_of_all[finite], zero)
    grid = np.geomspace(low, high, 60)
    limits = [atol + rtol * grid for rtol, atol in lines.values()]
    bottom, top = log_axis(ax, "y", np.concatenate([gaps, *limits]), "|actual − expected|")
    x, y = np.clip(sizes, low, high), np.clip(gaps, bottom, top)
    # One point per spot on the page, so that no outlier is thinned away.
    column, row = (
        ((np.log(v) - math.log(a)) / (math.log(b) - math.log(a)) * _BINS).astype(int)
        for v, a, b in ((x, low, high), (y, bottom, top))
    )
    shown = np.unique(column * (_BINS + 1) + row, return_index=True)[1]
    size = 7 if shown.size < 200 else 3
    ax.plot(x[shown], y[shown], ".", ms=size, color="#777777", mew=0, clip_on=False)
    room = np.max([atol + rtol * sizes for rtol, atol in lines.values()] or [gaps], axis=0)
    if 0 < (far := shown[gaps[shown] > room[shown]]).size < min(200, shown.size):
        ax.plot(x[far], y[far], "o", ms=5, color="#D55E00", mew=0, clip_on=False, label="outside")
    for (name, (rtol, atol)), limit in zip(lines.items(), limits, strict=True):
        colour, dashes = ("#000000", "-") if name != "yours" else ("#E69F00", "--")
        ax.plot(grid, limit, dashes, color=colour, label=f"{name}: rtol={rtol:.3g}, atol={atol:.3g}")
    finding = f"{gaps.size:,} of {int(finite.sum()):,} finite values differ"
    finding += f", by\xa0up\xa0to\xa0{gaps.max():.3g}" if gaps.size else ""
    if sample.printed:
        finding = f"The printed digits show a gap in {gaps.size:,} of {int(finite.sum()):,} values"
    if others := int((~finite).sum()):
        finding += f"; {others:,} with NaN or inf {'is' if others == 1 else 'are'} not drawn"
    if not finite.any():
        finding = "Every element has NaN or inf, so none is drawn"
    if not sample.is_whole:
        finding = f"The worst element in each of {every.size:,} blocks"
    set_title(ax, finding)
    add_legend(ax)
    return ax


@ieee()
def positions(sample: Thumbnail, limit: tuple[float, float, int | None], ax: Axes) -> Axes:
    """A map of each gap over its limit, which is (rtol, atol, max_ulp)."""
    shares, in_ulp = sample.shares(*limit), not any(limit)
    image, bar = map_on(ax)
    shape, unmatched = sample.shape, np.isnan(shares)
    sizes = np.where(unmatched, 0, shares)
    worst = sizes.max()
    if in_ulp:
        top = math.ceil(math.log10(np.clip(worst, 10, 1e19)))
        image.set_norm(LogNorm(0.3, 10.0**top))
        set_ticks(bar.ax, "y", decades(0, top))
    else:
        image.set_norm(LogNorm(0.01, 100))
        bar.set_ticks([0.01, 0.1, 1, 10, 100], labels=["≤ 0.01", "0.1", "1", "10", "≥ 100"])
    mark_limit(bar, None if in_ulp else 1)
    bar.ax.set_xlabel("ULP" if in_ulp else "gap / limit", labelpad=9)
    fill_map(ax, np.clip(shares, *image.get_clim()).reshape(sample.index.shape), shape)
    for line in ax.lines:
        line.remove()
    if shares.size > 1000 and 0 < unmatched.sum() <= 20:
        # One cell among thousands would be overlooked.
        down, across = np.divmod(sample.index.ravel()[unmatched], shape[-1])
        ax.plot(across, down, "o", ms=9, mfc="none", mec=_MAP_COLOURS.get_bad(), mew=2, clip_on=False)
    index = [int(n) for n in np.unravel_index(sample.index.flat[sizes.argmax()], shape)]
    finding = f"The worst gap is {f'{figure(worst)} ULP' if in_ulp else f'{worst:.3g}× its limit'}"
    if not in_ulp and 1 < worst < 1.005:
        finding = "The worst gap is just over its limit"
    elif worst == math.inf:
        finding = "A gap is unbounded beside its limit"
    finding += f", {at_index(index)}" if index else ""
    if unmatched.any():
        finding = f"{int(unmatched.sum()):,}" if sample.is_whole else "Some blocks hold an"
        finding += " unmatched NaN or inf (pink)"
    elif not worst:
        small = "far under its limit" if any(limit[:2]) else "under one ULP"
        none = "The printed digits show no gap" if sample.printed else "No finite element differs"
        finding = f"Every gap is {small}" if sample.gaps().any() else none
    set_title(ax, finding)
    return ax


def _sample(comparison: Comparison) -> Thumbnail:
    if not isinstance(comparison, Comparison):
        raise UlpscopeError("This plot takes the result of compare().")
    if comparison._sample is None:
        raise UlpscopeError("There is nothing to draw: the arrays are empty, masked or of different shapes.")
    return comparison._sample


def gaps(comparison: Comparison, ax: Axes | None = None) -> Axes:
    """A comparison's gaps against the size of the values, under its limit. Of several arrays, the worst."""
    sample, limit = _sample(comparison), (comparison.rtol or 0.0, comparison.atol or 0.0)
    return scatter(sample, {"limit": limit} if any(limit) else {}, axes_for(ax))


def gap_map(comparison: Comparison, ax: Axes | None = None) -> Axes:
    """Where a comparison's gaps sit in the array. Of several arrays, the worst."""
    sample, limit = _sample(comparison), (comparison.rtol or 0.0, comparison.atol or 0.0)
    return positions(sample, (*limit, comparison.ulp_limit), axes_for(ax, (4.8, 3.4)))
