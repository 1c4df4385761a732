"""The pictures of sweeps, verdicts and tolerances."""

import math
import zlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import SymLogNorm

from ulpscope._common.errors import UlpscopeError, unknown
from ulpscope._common.result import figure, percent
from ulpscope._experiments.tolerance.fit import GapTable
from ulpscope._experiments.tolerance.tolerance import Tolerance
from ulpscope._verdict.accuracy import Accuracy
from ulpscope._verdict.edit_evidence import NO_MATCH
from ulpscope._verdict.terms import ROLES
from ulpscope._verdict.verdict import Verdict

from .axes import add_legend, axes_for, decades, error_axis, log_axis, set_ticks, set_title
from .comparison import at_index, fill_map, map_on, mark_limit

if TYPE_CHECKING:
    import pandas as pd


# From Okabe and Ito's and Paul Tol's palettes, both made for colour blindness.
_COLOURS = {
    "paddle": "#0072B2",
    "torch": "#D55E00",
    "scipy": "#009E73",
    "numpy": "#AA4499",
    "exact": "#000000",
}
_SPARE = ("#E69F00", "#56B4E9", "#882255", "#999933", "#332288", "#777777")
_METRICS = {
    "scale_ulp": "error (ULP at the output's scale)",
    "max_ulp": "largest error (ULP)",
    "max_abs": "largest absolute error",
}
_AXES = {
    "size": "input size (elements)",
    "norm": "input 1-norm",
    "magnitude": "largest |exact result|",
    "scale": "input scale",
}
_MAX_POINTS = 4000
# Titles call errors alike within this factor, and count any error below correct rounding as that.
_NOTABLE_RATIO, _HALF_ULP = 2, 0.5


def _colours(sides: Iterable[str]) -> dict[str, str]:
    chosen: dict[str, str] = {}
    for side in sides:
        start = zlib.crc32(side.encode())
        spare = [_SPARE[(start + n) % len(_SPARE)] for n in range(len(_SPARE))]
        chosen[side] = _COLOURS.get(side) or next((c for c in spare if c not in chosen.values()), spare[0])
    return chosen


def _by_side(frame: "pd.DataFrame", metric: str) -> list[tuple[str, str, "pd.DataFrame"]]:
    """Each measured side's label, colour and rows."""
    if metric not in _METRICS:
        raise unknown("metric", metric, _METRICS)
    if not {"side", "build", metric} <= set(getattr(frame, "columns", ())):
        raise UlpscopeError("This plot takes a sweep's table, as in sweep(...).frame.")
    groups = list(frame[frame[metric].notna()].groupby(["side", "build"], sort=False))
    builds = [build for (_, build), _ in groups]
    sides = [side for (side, _), _ in groups]
    # A side's first build gets its usual colour.
    keys = [side if sides.index(side) == i else builds[i] for i, side in enumerate(sides)]
    colours = _colours(keys)
    return [
        (build if builds.count(build) == 1 else side, colours[key], rows)
        for key, ((side, build), rows) in zip(keys, groups, strict=True)
    ]


def _thinned(size: int) -> Any:
    """Evenly spaced ranks, and all of the highest: the tail is what the picture is for."""
    if size <= _MAX_POINTS:
        return np.arange(size)
    tail = size - _MAX_POINTS // 8
    return np.append(np.linspace(0, tail - 1, _MAX_POINTS - size + tail, dtype=int), np.arange(tail, size))


def _ranking(worst: dict[str, float], unit: str) -> str:
    if not worst:
        return "No side gave a result"
    high, low = max(worst, key=worst.__getitem__), min(worst, key=worst.__getitem__)
    if math.isinf(worst[high]):
        return f"{high} has unmatched NaN or infinity"
    alike = worst[high] < _NOTABLE_RATIO * worst[low]
    if alike or worst[low] <= _HALF_ULP:
        who = "Every side" if alike and len(worst) > 1 else high
        return f"{who} stays within {figure(worst[high])} {unit}"
    return f"At worst, {high} errs {figure(worst[high] / worst[low])}× as much as {low}"


def error_distribution(frame: "pd.DataFrame", ax: Axes | None = None, metric: str = "scale_ulp") -> Axes:
    """Per side, the share of a sweep's cases whose error is at most each value."""
    sides, worst = _by_side(frame, metric), {}
    ax = axes_for(ax)
    for i, (label, colour, rows) in enumerate(sides):
        errors = np.sort(rows[metric].to_numpy())
        broken = int((rows["nonfinite_mismatches"] > 0).sum())
        worst[label] = math.inf if broken else min(float(errors[-1]), 1e308)
        label += f", NaN or inf in {broken:,}" if broken else f", median {figure(np.median(errors))}"
        ranks = _thinned(errors.size)
        x, y = [errors[0], *errors[ranks]], [0, *(ranks + 1) * 100 / errors.size]
        # Builds of one library can coincide, so later curves let earlier ones show through.
        dashes = "--" if len(sides) > 3 and i >= len(sides) / 2 else "-"
        ax.step(x, y, where="post", color=colour, linestyle=dashes, label=label)
    error_axis(ax, "x", frame[metric].to_numpy(), _METRICS[metric])
    # The explorer reuses axes, which another picture may have left logarithmic.
    ax.set_yscale("linear")
    ax.set(ylabel="cases within it (%)", ylim=(-2, 102))
    unit = {"max_ulp": "ULP", "max_abs": "of exact"}.get(metric, "ULP at the output's scale")
    set_title(ax, _ranking(worst, unit))
    add_legend(ax)
    return ax


def _trend(sides: list[tuple[str, str, "pd.DataFrame"]], x: str, metric: str) -> str:
    """The steepest change in median error between the lowest and the highest quarter of `x`."""
    changes = {}
    for label, _, rows in sides:
        rows = rows[np.isfinite(rows[x]) & np.isfinite(rows[metric])]
        low, high = rows[x].quantile([0.25, 0.75])
        if low < high:
            top, bottom = (rows[metric][part].median() for part in (rows[x] >= high, rows[x] <= low))
            changes[label] = max(top, _HALF_ULP) / max(bottom, _HALF_ULP)
    if not changes:
        return f"Too little spread in {x} to show a trend"
    label, ratio = max(changes.items(), key=lambda item: abs(math.log(item[1])))
    if 1 / _NOTABLE_RATIO < ratio < _NOTABLE_RATIO:
        return f"Typical error changes less than {_NOTABLE_RATIO}× with {x}"
    change = f"grows {figure(ratio)}" if ratio > 1 else f"falls {figure(1 / ratio)}"
    return f"{label}: typical error {change}× from low to high {x}"


def error_against(frame: "pd.DataFrame", x: str, ax: Axes | None = None, metric: str = "scale_ulp") -> Axes:
    """Each case's error against its "size", "norm", "magnitude" or "scale"."""
    if x not in _AXES:
        raise unknown("axis", x, _AXES)
    sides = _by_side(frame, metric)
    ax = axes_for(ax)
    log_axis(ax, "x", frame[x].to_numpy(float), _AXES[x])
    error_axis(ax, "y", frame[metric].to_numpy(), _METRICS[metric])
    for i, (label, colour, rows) in enumerate(sides):
        if len(rows) > _MAX_POINTS:
            rows = rows.iloc[np.argsort(rows[metric].to_numpy())[_thinned(len(rows))]]
        # Sizes and scales repeat, so the sides stand next to each other.
        dodge = 1.06 ** (i - (len(sides) - 1) / 2) if x in ("size", "scale") else 1
        marker = "o^sDv"[i % 5]
        ax.plot(rows[x] * dodge, rows[metric], marker, ms=4, alpha=0.65, mew=0, color=colour, label=label)
    set_title(ax, _trend(sides, x, metric))
    add_legend(ax)
    return ax


def _span(shares: Any) -> str:
    return " to ".join(dict.fromkeys(percent(each) for each in (shares.min(), shares.max())))


def error_split(frame: "pd.DataFrame", x: str | None, ax: Axes) -> Axes:
    """Under a declared precision, the two parts of each case's error: against `x`, or case by case."""
    frame, ax, findings = frame[frame["format_sqnr"].notna()], axes_for(ax), []
    shares = 10 ** (-frame[["format_sqnr", "added_sqnr"]] / 20)
    for label, colour, rows in _by_side(frame, "scale_ulp"):
        cost, added = (shares.loc[rows.index, part] for part in shares)
        places = rows[x] if x else np.arange(len(rows))
        ax.plot(places, 100 * cost, "o", ms=4, mfc="none", c=colour, label=f"{label}: what the format costs")
        ax.plot(places, 100 * added, "^", ms=5, mew=0, c=colour, label=f"{label}: what the kernel adds")
        findings.append(f"The format costs {_span(cost)}, and {rows['side'].iloc[0]} adds {_span(added)}")
    if x:
        log_axis(ax, "x", frame[x].to_numpy(float), _AXES[x])
    else:
        count = frame["side"].value_counts().max()
        ax.set(xscale="linear", xlim=(-1, count), xlabel="judged draw")
        set_ticks(ax, "x", list(range(0, count, math.ceil(count / 6))))
    errors = 100 * shares.to_numpy()
    power = math.floor(math.log10(errors.min(initial=1, where=errors > 0)))
    error_axis(ax, "y", errors, "error (% of the result, in norm)", power)
    set_title(ax, ". ".join(findings))
    return ax


def _added_map(accuracy: Accuracy, ax: Axes) -> Axes:
    """No count of ULPs decides under a declared precision, and the format's own error would hide the rest."""
    assert accuracy._added is not None
    (image, bar), added = map_on(ax), np.where(accuracy._added < NO_MATCH, 100 * accuracy._added, np.nan)
    largest = added.max(initial=0, where=np.isfinite(added))
    # The scale reaches the whole error, beside which mere rounding is pale.
    power = math.ceil(max(math.log10(largest or 1e-20), min(2 - accuracy.sqnr / 20, 2)))
    image.set_norm(SymLogNorm(10.0 ** (power - 2), 0.5, vmin=0, vmax=10.0**power))
    fill_map(ax, added.reshape(-1, (1, *added.shape)[-1]), added.shape)
    finding = f"up to {percent(largest / 100)} from {'a sound recipe' if accuracy.recipe else 'exact'}"
    if not np.isfinite(added).all():
        finding = "NaN or inf (pink)"
    set_title(ax, f"{accuracy.side}: {finding}")
    bar.ax.set_xlabel("% of RMS")
    set_ticks(bar.ax, "y", [0.0, *decades(power - 2, power)])
    mark_limit(bar, None)
    return ax


def error_map(verdict: Verdict, side: str, ax: Axes | None = None) -> Axes:
    """Where the errors of "actual" or "expected" sit in the result. Both sides share one scale of ULPs.

    For a side that is judged by a declared precision, it shows what the kernel adds to its recipe's result.
    """
    if side not in ROLES:
        raise unknown("side", side, ROLES)
    ax, accuracy = axes_for(ax, (4.4, 3.4)), getattr(verdict, side)
    image, bar = map_on(ax)
    empty = accuracy._ulps is None or not accuracy._ulps.size
    for part in (image, bar.ax, ax.xaxis, ax.yaxis):
        part.set_visible(not empty)
    if empty:
        set_title(ax, f"{accuracy.side}: nothing to map")
        return ax
    if accuracy._added is not None:
        return _added_map(accuracy, ax)
    grid = accuracy._ulps.reshape(-1, (1, *accuracy._ulps.shape)[-1])
    largest = (each.max_ulp for each in (verdict.actual, verdict.expected) if each._added is None)
    top = min(max([10.0, *filter(math.isfinite, largest)]), 1e300)
    image.set_norm(SymLogNorm(1, 0.5, vmin=0, vmax=top))
    fill_map(ax, grid, accuracy._ulps.shape)
    where = list(map(int, np.unravel_index(accuracy._ulps.argmax(), accuracy._ulps.shape)))
    if accuracy._places:
        where = [int(kept[i]) for kept, i in zip(accuracy._places, where, strict=True)]
        ax.set(xlabel="sampled column", ylabel=f"sampled {ax.get_ylabel()}")
    finding = f"{figure(accuracy.max_ulp)} ULP {at_index(where)}" if grid.any() else "exact everywhere"
    if accuracy.nonfinite_mismatches:
        finding = f"{accuracy.nonfinite_mismatches:,} NaN or inf (pink)"
    set_title(ax, f"{accuracy.side}: {finding}")
    bar.ax.set_xlabel("ULP")
    set_ticks(bar.ax, "y", [0.0, *decades(0, math.floor(math.log10(top)))])
    # Each element has a limit of its own, and only the worst one's is known.
    limit = accuracy.sound_ulp if 0 < accuracy.sound_ulp <= top else None
    mark_limit(bar, limit, f"sound {at_index(list(accuracy.worst or ()))}".strip())
    return ax


def tolerance_lines(
    tolerance: Tolerance, others: Mapping[str, tuple[float, float]] | None = None, ax: Axes | None = None
) -> Axes:
    """The gaps behind a tolerance, under its limit. `others` adds labelled (rtol, atol) pairs."""
    lines = {"proposed": (tolerance.rtol, tolerance.atol), **(others or {})}
    return gaps_under(tolerance._evidence, lines, axes_for(ax, (7.4, 4)))


def gaps_under(evidence: GapTable, lines: Mapping[str, tuple[float, float]], ax: Axes) -> Axes:
    low, high = log_axis(ax, "x", np.concatenate([evidence.sizes, evidence.sample]), "|expected|")
    sizes = np.geomspace(low, high, 60)
    with np.errstate(over="ignore"):
        limits = {name: atol + rtol * sizes for name, (rtol, atol) in lines.items()}
    log_axis(ax, "y", np.concatenate([evidence.gaps, *limits.values()]), "|actual − expected|")
    shown = np.argsort(evidence.gaps)[::-1][:: math.ceil(evidence.gaps.size / _MAX_POINTS) or 1]
    size, alpha = (7, 0.9) if shown.size < 200 else (4, 0.6)
    points = np.maximum(evidence.sizes[shown], sizes[0]), evidence.gaps[shown]
    ax.plot(*points, ".", ms=size, color="#777777", alpha=alpha, mew=0, label="largest gaps")
    findings = []
    for i, (name, (rtol, atol)) in enumerate(lines.items()):
        findings.append(f"{name} fails {percent(evidence.failures(rtol, atol) / evidence.count)}")
        colour, dashes = ("#000000", *_SPARE)[i % 7], ("-", "--", "-.", ":")[i % 4]
        ax.plot(sizes, limits[name], dashes, color=colour, label=f"{name}: rtol={rtol:.2g}, atol={atol:.2g}")
    set_title(ax, f"Of {evidence.count:,} draws, {', '.join(findings)}")
    add_legend(ax)
    return ax
