"""Pictures as PNG, for the widgets and for reports."""

import io
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from ulpscope._compare.comparison import Comparison
from ulpscope._compare.pair import Pair
from ulpscope._compare.thumbnail import Thumbnail
from ulpscope._experiments.check.result import Check
from ulpscope._experiments.paddleapitest import ApiCase
from ulpscope._experiments.sweep import Sweep
from ulpscope._experiments.tolerance.tolerance import Tolerance
from ulpscope._trace import Step, Trace
from ulpscope._verdict.terms import ROLES
from ulpscope._verdict.verdict import Verdict

from . import comparison
from . import results as plots
from . import trace as trace_plots
from .axes import add_legend, axes_for


class _Canvas:
    """Axes that are drawn on again and again. Building axes and ticks anew would double a redraw."""

    def __init__(self, width: float = 10.5, count: int = 2, left: float = 0.075, right: float = 0.95) -> None:
        self.figure = Figure((width, 3.7), dpi=100)
        self.figure.subplots_adjust(left=left, right=right, bottom=0.28, top=0.88, wspace=0.3)
        self.canvas = FigureCanvasAgg(self.figure)
        self.axes = self.figure.subplots(1, count, squeeze=False)[0]
        self.lock = threading.Lock()

    def wipe(self) -> None:
        for ax in self.axes:
            for artist in filter(None, (*ax.lines, ax.get_legend())):
                artist.remove()

    def errors_and_trend(self, frame: Any, trend: Any, against: str) -> None:
        """Draw two tables like a sweep's on the first two axes, with one legend."""
        add_legend(plots.error_distribution(frame, self.axes[0]), rows=3)
        if legend := plots.error_against(trend, against, self.axes[1]).get_legend():
            legend.remove()

    def png(self) -> bytes:
        for ax in self.figure.axes:
            # Placing a label by hand spares matplotlib measuring every tick label twice.
            width, height = ax.bbox.size
            ax.xaxis.set_label_coords(0.5, -26 / height)
            ax.yaxis.set_label_coords(-60 / width, 0.5)
        data = io.BytesIO()
        with np.errstate(all="ignore"):  # values at the ends of the range overflow in the axes' transforms
            self.canvas.print_png(data, pil_kwargs={"compress_level": 1})
        return data.getvalue()


class Overview(_Canvas):
    """Each side's errors, their trend and, given a verdict, the map of one side."""

    def __init__(self) -> None:
        super().__init__(11.5, 3, left=0.065, right=0.97)

    def draw(self, frame: Any, trend: Any, against: str, verdict: Verdict | None, side: str = "") -> bytes:
        """`frame` holds the rows of one shape, and `trend` those of all shapes."""
        with self.lock:
            self.wipe()
            if "format_sqnr" in frame and frame["format_sqnr"].notna().any():
                add_legend(plots.error_split(frame, None, self.axes[0]), rows=3)
                plots.error_split(trend, against, self.axes[1])
            else:
                self.errors_and_trend(frame, trend, against)
            self.axes[1].set_xlabel(f"{self.axes[1].get_xlabel()}, in all shapes")
            for ax in self.figure.axes[2:]:
                ax.set_visible(verdict is not None)
            if verdict:
                if side not in ROLES:
                    side = "expected" if verdict.expected.score > verdict.actual.score else "actual"
                plots.error_map(verdict, side, self.axes[2]).set_xlabel("column, in the worst draw")
            return self.png()


class TolerancePicture(_Canvas):
    """The gaps between the sides, under each tolerance."""

    def __init__(self) -> None:
        super().__init__(5.6, 1, left=0.135, right=0.98)

    def draw(self, tolerance: Tolerance, lines: Mapping[str, tuple[float, float]]) -> bytes:
        with self.lock:
            self.wipe()
            plots.gaps_under(tolerance._evidence, lines, axes_for(self.axes[0]))
            return self.png()


class PairPicture(_Canvas):
    """The gaps of two arrays under each tolerance, and where they sit."""

    def __init__(self, pair: Pair) -> None:
        super().__init__()
        self._sample = Thumbnail.whole(pair.actual, pair.expected, pair.equal_nan)
        self._max_ulp = pair.max_ulp

    def draw(self, lines: Mapping[str, tuple[float, float]]) -> bytes:
        """The map follows the last of the labelled (rtol, atol), or max_ulp if there is none."""
        with self.lock:
            self.wipe()
            comparison.scatter(self._sample, lines, axes_for(self.axes[0]))
            limit = (*[*lines.values()][-1], None) if lines else (0.0, 0.0, self._max_ulp)
            comparison.positions(self._sample, limit, self.axes[1])
            return self.png()


class RunPicture(_Canvas):
    """Added and carried error along a traced run, with the chosen steps shaded."""

    def __init__(self) -> None:
        super().__init__(count=1, right=0.98)
        self.figure.set_figheight(3.9)
        self.figure.subplots_adjust(bottom=0.13, top=0.8)

    def draw(self, trace: Trace, chosen: Sequence[Step] = (), step: Step | None = None) -> bytes:
        with self.lock:
            (ax := self.axes[0]).clear()
            trace_plots.error_along(trace, ax)
            trace_plots.shade(trace, chosen, step, ax)
            return self.png()


def pictures(result: Any) -> Iterator[tuple[str, bytes]]:
    """The pictures that go with a result in a report, each with its caption."""
    if isinstance(result, ApiCase):
        yield from (*pictures(result.verdict), *pictures(result.tolerance))
    elif isinstance(result, Check):
        yield from (each for failure in result.failures for each in pictures(failure.verdict))
    elif isinstance(result, Pair):
        yield from pictures(result._compare())
    elif isinstance(result, Tolerance):
        lines = {"proposed": (result.rtol, result.atol)}
        yield "The measured gaps under the tolerance", TolerancePicture().draw(result, lines)
    elif isinstance(result, Trace):
        caption = "The versions' gap, module by module" if result.against else "Error along the run"
        yield caption, RunPicture().draw(result)
    elif isinstance(result, Comparison) and (sample := result._sample):
        canvas = _Canvas()
        comparison.gaps(result, canvas.axes[0])
        comparison.gap_map(result, canvas.axes[1])
        gaps = "The least gaps that the printed digits allow" if result.printed else "The gaps"
        where = f" in {sample.name}" if sample.name else ""
        yield f"{gaps}{where}, by size and by position", canvas.png()
    elif isinstance(result, Verdict):
        canvas = _Canvas()
        for role, ax in zip(ROLES, canvas.axes, strict=True):
            plots.error_map(result, role, ax)
        yield "Where actual (left) and expected (right) differ from the reference", canvas.png()
    elif isinstance(result, Sweep):
        for dtype, rows in result.frame.groupby("dtype", sort=False):
            canvas = _Canvas(right=0.97)
            against = next((name for name in ("size", "scale") if rows[name].nunique() > 1), "norm")
            canvas.errors_and_trend(rows, rows, against)
            yield f"Each side's error in {dtype}, and its trend", canvas.png()
