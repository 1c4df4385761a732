"""The picture of two arrays' gaps, as PNG."""

import math
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import MaxNLocator

from . import plots
from ._canvas import _Canvas
from ._difference import gap
from ._formats import Array, widen
from ._ieee import ieee
from ._result import figure
from ._sample import Sample

_BINS = 300


class PairPicture(_Canvas):
    """The gaps under each tolerance, and where they sit."""

    def __init__(self, sample: Sample, max_ulp: int | None) -> None:
        super().__init__(10.5, 2, left=0.075, right=0.95)
        self._sample, self._max_ulp, (a, e) = (
            sample,
            max_ulp,
            (sample.actual.ravel(), sample.expected.ravel()),
        )
        with ieee():
            self._sizes = np.abs(widen(e))
            self._finite = np.isfinite(widen(a)) & np.isfinite(widen(e))
            self._gaps = np.where(self._finite, gap(a, e), 0)
        self._image = self.axes[1].imshow(
            [[1]], cmap=plots._MAP_COLOURS, norm=LogNorm(0.01, 100), aspect="auto", interpolation="nearest"
        )
        self._bar = self.figure.colorbar(self._image, ax=self.axes[1])

    def draw(self, lines: Mapping[str, tuple[float, float]]) -> bytes:
        """The map follows the last of the labelled (rtol, atol), or the test's max_ulp if there is none."""
        with self.lock, ieee():
            self.wipe()
            limit = (*[*lines.values()][-1], None) if lines else (0.0, 0.0, self._max_ulp)
            self._scatter(plots._axes(self.axes[0]), lines)
            self._map(self.axes[1], self._sample.shares(*limit), in_ulp=not any(limit))
            return self.png()

    def _scatter(self, ax: Axes, lines: Mapping[str, tuple[float, float]]) -> None:
        differ = self._gaps > 0
        gaps, sizes = self._gaps[differ], self._sizes[differ]
        zero = "|expected|" + ("" if sizes.all() else " (0 at the left edge)")
        low, high = plots._log_axis(ax, "x", self._sizes[self._finite], zero)
        grid = np.geomspace(low, high, 60)
        limits = [atol + rtol * grid for rtol, atol in lines.values()]
        bottom, top = plots._log_axis(ax, "y", np.concatenate([gaps, *limits]), "|actual − expected|")
        x, y = np.clip(sizes, low, high), np.clip(gaps, bottom, top)
        # One point per spot on the page, so that no outlier is thinned away.
        column, row = (
            ((np.log(v) - math.log(a)) / (math.log(b) - math.log(a)) * _BINS).astype(int)
            for v, a, b in ((x, low, high), (y, bottom, top))
        )
        shown = np.unique(column * (_BINS + 1) + row, return_index=True)[1]
        size = 7 if shown.size < 200 else 3
        ax.plot(x[shown], y[shown], ".", ms=size, color="#777777", mew=0, clip_on=False)
        for (name, (rtol, atol)), limit in zip(lines.items(), limits, strict=True):
            colour, dashes = ("#000000", "-") if name != "yours" else ("#E69F00", "--")
            ax.plot(grid, limit, dashes, color=colour, label=f"{name}: rtol={rtol:.3g}, atol={atol:.3g}")
        finding = f"{gaps.size:,} of {int(self._finite.sum()):,} finite values differ"
        finding += f", by\xa0up\xa0to\xa0{gaps.max():.3g}" if gaps.size else ""
        if not self._sample.is_whole:
            finding = f"The worst element in each of {self._gaps.size:,} blocks"
        plots._title(ax, finding)
        plots._legend(ax)

    def _map(self, ax: Axes, shares: Array, in_ulp: bool) -> None:
        shape, unmatched = self._sample.shape, np.isnan(shares)
        sizes = np.where(unmatched, 0, shares)
        worst = sizes.max()
        if in_ulp:
            decades = math.ceil(math.log10(np.clip(worst, 10, 1e19)))
            self._image.set_norm(LogNorm(0.3, 10.0**decades))
            plots._ticks(self._bar.ax, "y", plots._decades(0, decades))
        else:
            self._image.set_norm(LogNorm(0.01, 100))
            self._bar.set_ticks([0.01, 0.1, 1, 10, 100], labels=["≤ 0.01", "0.1", "1", "10", "≥ 100"])
        self._bar.ax.set_xlabel("ULP" if in_ulp else "gap / limit")
        grid = np.clip(shares, *self._image.get_clim()).reshape(self._sample.index.shape)
        columns = (1, *shape)[-1]
        self._image.set_data(plots._pooled(grid))
        self._image.set_extent((-0.5, columns - 0.5, math.prod(shape) // columns - 0.5, -0.5))
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        ax.set(xlabel="column", ylabel="row (matrices stacked)" if len(shape) > 2 else "row")
        index = [int(n) for n in np.unravel_index(self._sample.index.flat[sizes.argmax()], shape)]
        finding = f"The worst gap is {f'{figure(worst)} ULP' if in_ulp else f'{worst:.3g}× its limit'}"
        finding = finding if worst < math.inf else "A gap has no room at all"
        finding += (", " + f"at {index}".replace(" ", "\xa0")) * bool(index)
        if unmatched.any():
            finding = f"{int(unmatched.sum()):,} " * self._sample.is_whole + "unmatched NaN or inf (pink)"
        elif not worst:
            finding = "Every gap is under one ULP" if self._gaps.any() else "No finite element differs"
        plots._title(ax, finding)
