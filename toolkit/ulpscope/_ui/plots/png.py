"""The pictures that go with a result, as captioned PNG."""

from collections.abc import Iterator
from typing import Any

from ulpscope._compare.comparison import Comparison
from ulpscope._compare.pair import Pair
from ulpscope._experiments.paddleapitest import Case
from ulpscope._experiments.sweep import Sweep
from ulpscope._experiments.tolerance.tolerance import Tolerance
from ulpscope._trace import Trace
from ulpscope._verdict.verdict import ROLES, Verdict

from . import results as plots
from .axes import add_legend
from .canvas import Limits, RunPicture, _Canvas

Picture = tuple[str, bytes]


def _comparison(result: Comparison) -> Iterator[Picture]:
    if (sample := result._sample) is None:
        return
    canvas = _Canvas(10.5, 2, left=0.075, right=0.95)
    plots.gaps(result, canvas.axes[0])
    plots.gap_map(result, canvas.axes[1])
    gaps = "The least gaps that the printed digits allow" if result.printed else "The gaps"
    caption = f"{gaps}{f' in {sample.name}' * bool(sample.name)}, by size and by position"
    yield caption, canvas.png()


def _verdict(result: Verdict) -> Iterator[Picture]:
    canvas = _Canvas(10.5, 2, left=0.075, right=0.95)
    for role, ax in zip(ROLES, canvas.axes, strict=True):
        plots.error_map(result, role, ax)
    yield "Where actual (left) and expected (right) differ from the reference", canvas.png()


def _sweep(result: Sweep) -> Iterator[Picture]:
    for dtype, rows in result.frame.groupby("dtype", sort=False):
        canvas = _Canvas(10.5, 2, left=0.075, right=0.97)
        add_legend(plots.error_distribution(rows, canvas.axes[0]))
        against = next((name for name in ("size", "scale") if rows[name].nunique() > 1), "norm")
        if legend := plots.error_against(rows, against, canvas.axes[1]).get_legend():
            legend.remove()
        yield f"Each side's error in {dtype}, and its trend", canvas.png()


def _trace(result: Trace) -> Iterator[Picture]:
    caption = "The gap between the versions, module by module" if result.against else "Error along the run"
    yield caption, RunPicture().draw(result)


def pictures(result: Any) -> list[Picture]:
    if isinstance(result, Case):
        return pictures(result.verdict) + pictures(result.tolerance)
    if isinstance(result, Pair):
        result = result._compare()
    if isinstance(result, Tolerance):
        return [("The measured gaps under the tolerance", Limits().draw(result, {}))]
    if isinstance(result, Comparison):
        return list(_comparison(result))
    if isinstance(result, Trace):
        return list(_trace(result))
    if isinstance(result, Verdict):
        return list(_verdict(result))
    return list(_sweep(result)) if isinstance(result, Sweep) else []
