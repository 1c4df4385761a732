"""The picture of a failing pair, as PNG."""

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
from ._pair import Pair
from ._ulp import nonfinite_mismatch, steps

_BINS = 300


class PairPicture(_Canvas):
    """The gaps under each tolerance, and where they sit."""

    def __init__(self, pair: Pair) -> None:
        super().__init__(10.5, 2, left=0.075, right=0.95)
        self._pair, (a, e) = pair, (pair.actual.ravel(), pair.expected.ravel())
        with ieee():
            self._sizes = np.abs(widen(e))
            self._finite = np.isfinite(widen(a)) & np.isfinite(widen(e))
            self._gaps = np.where(self._finite, gap(a, e), 0)
            self._unmatched = nonfinite_mismatch(widen(a), widen(e))
            self._unmatched |= np.isnan(self._sizes) & (not pair.equal_nan)
            self._steps = None if pair.max_ulp is None else steps(a, e)
        self._image = self.axes[1].imshow(
            [[1]], cmap=plots._MAP_COLOURS, norm=LogNorm(0.01, 100), aspect="auto", interpolation="nearest"
        )
        bar = self.figure.colorbar(self._image, ax=self.axes[1])
        bar.set_ticks([0.01, 0.1, 1, 10, 100], labels=["≤ 0.01", "0.1", "1", "10", "≥ 100"])
        bar.ax.set_xlabel("gap / limit")

    def draw(self, lines: Mapping[str, tuple[float, float]]) -> bytes:
        """The map follows the last of the labelled (rtol, atol), or the test's max_ulp if there is none."""
        with self.lock, ieee():
            self.wipe()
            if lines or self._steps is None:
                rtol, atol = [(0.0, 0.0), *lines.values()][-1]
                shares = self._gaps / (atol + rtol * self._sizes)
            else:
                shares = self._steps / np.float64(self._pair.max_ulp)
            shares = np.where(self._gaps == 0, 0, np.nan_to_num(shares, nan=np.inf, posinf=np.inf))
            self._scatter(plots._axes(self.axes[0]), lines)
            self._map(self.axes[1], shares)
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
            colour, dashes = ("#000000", "-") if name == "test" else ("#E69F00", "--")
            ax.plot(grid, limit, dashes, color=colour, label=f"{name}: rtol={rtol:.3g}, atol={atol:.3g}")
        finding = f"{gaps.size:,} of {int(self._finite.sum()):,} finite values differ"
        plots._title(ax, finding + (f", by\xa0up\xa0to\xa0{gaps.max():.3g}" if gaps.size else ""))
        plots._legend(ax)

    def _map(self, ax: Axes, shares: Array) -> None:
        shape = self._pair.expected.shape
        grid = np.where(self._unmatched, np.nan, np.clip(shares, 0.01, 100)).reshape(-1, (1, *shape)[-1])
        self._image.set_data(plots._pooled(grid))
        self._image.set_extent((-0.5, grid.shape[1] - 0.5, grid.shape[0] - 0.5, -0.5))
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        ax.set(xlabel="column", ylabel="row (matrices stacked)" if len(shape) > 2 else "row")
        worst, index = shares.max(), [int(n) for n in np.unravel_index(shares.argmax(), shape)]
        finding = (
            f"The worst gap is {worst:.3g}× its limit" if worst < math.inf else "A gap has no room at all"
        )
        finding = (
            finding + (", " + f"at {index}".replace(" ", "\xa0")) * bool(index)
            if worst
            else "No finite element differs"
        )
        if self._unmatched.any():
            finding = f"{int(self._unmatched.sum()):,} unmatched NaN or inf (pink)"
        plots._title(ax, finding)
