"""The two pictures of a pair of arrays: its gaps by size, and by position."""

import math
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import MaxNLocator

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import widen
from ulpscope._common.result import figure
from ulpscope._compare.thumbnail import Sample

from .axes import MAP_COLOURS, add_legend, decades, log_axis, pooled, set_ticks, set_title

_BINS = 300


@ieee()
def scatter(sample: Sample, lines: Mapping[str, tuple[float, float]], ax: Axes) -> Axes:
    """`lines` are labelled (rtol, atol)."""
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
    if not sample.is_whole:
        finding = f"The worst element in each of {every.size:,} blocks"
    set_title(ax, finding)
    add_legend(ax)
    return ax


@ieee()
def positions(sample: Sample, limit: tuple[float, float, int | None], ax: Axes) -> Axes:
    """Drawing on the same axes again replaces the map, and keeps its colour bar."""
    shares, in_ulp = sample.shares(*limit), not any(limit)
    style = {"cmap": MAP_COLOURS, "norm": LogNorm(0.01, 100), "aspect": "auto", "interpolation": "nearest"}
    image = ax.images[0] if ax.images else ax.imshow([[1]], **style)  # type: ignore[arg-type]
    bar = image.colorbar or ax.figure.colorbar(image, ax=ax)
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
    bar.ax.set_xlabel("ULP" if in_ulp else "gap / limit", labelpad=9)
    grid = np.clip(shares, *image.get_clim()).reshape(sample.index.shape)
    columns = (1, *shape)[-1]
    image.set_data(pooled(grid))
    image.set_extent((-0.5, columns - 0.5, math.prod(shape) // columns - 0.5, -0.5))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    for line in ax.lines:
        line.remove()
    if shares.size > 1000 and 0 < unmatched.sum() <= 20:
        # One cell among thousands would be overlooked.
        down, across = np.divmod(sample.index.ravel()[unmatched], columns)
        ax.plot(across, down, "o", ms=9, mfc="none", mec=MAP_COLOURS.get_bad(), mew=2, clip_on=False)
    ax.set(xlabel="column", ylabel="row (matrices stacked)" if len(shape) > 2 else "row")
    index = [int(n) for n in np.unravel_index(sample.index.flat[sizes.argmax()], shape)]
    finding = f"The worst gap is {f'{figure(worst)} ULP' if in_ulp else f'{worst:.3g}× its limit'}"
    finding = finding if worst < math.inf else "A gap has no room at all"
    finding += (", " + f"at {index}".replace(" ", "\xa0")) * bool(index)
    if unmatched.any():
        finding = f"{int(unmatched.sum()):,}" if sample.is_whole else "Some blocks hold an"
        finding += " unmatched NaN or inf (pink)"
    elif not worst:
        finding = "Every gap is under one ULP" if sample.gaps().any() else "No finite element differs"
    set_title(ax, finding)
    return ax
