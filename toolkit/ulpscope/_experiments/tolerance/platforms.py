"""Tolerances from recordings, pooled by platform."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, widen
from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import count
from ulpscope._operators.distributions import shape_text
from ulpscope._operators.operator import Operator
from ulpscope._sides.machine import platform_name
from ulpscope._sides.recording import RecordedCase, Recording
from ulpscope._sides.resolve import place, resolve
from ulpscope._sides.side import Inputs, Side
from ulpscope._verdict.terms import ROLES

from .evidence import BUG_DRAWS, MIN_DRAWS, Study, Track, culprit_by
from .fit import rate_bound
from .tolerance import Tolerance, split_bugs

# Recorded inputs count as unlike the draws below this p-value of a Kolmogorov-Smirnov test.
_UNLIKE = 1e-5

Run = tuple[Study, tuple[float, float]]


def _matches(given: Any, recording: Recording, op: Operator) -> list[str]:
    """The recorded sides that run the same code, on any device; the one of the same name first."""
    if isinstance(given, str) and given == "exact":
        return []
    side = place(given, op) if isinstance(given, str) else resolve(given, op)
    wanted = (side.backend or "numpy", side.title if side.backend else side.name)
    same = [
        name for name, about in recording.sides.items() if (about["backend"], about["function"]) == wanted
    ]
    return sorted(same, key=lambda name: (recording.sides[name]["device"] != side.device, name != side.name))


def _pairs(given: Sequence[Any], recording: Recording, op: Operator) -> Iterator[list[str | None]]:
    """Per recorded device of actual, the names of both sides. None is a side that runs here."""
    actuals, expecteds = (_matches(side, recording, op) for side in given)
    if not actuals and not expecteds:
        raise UlpscopeError(f"{recording.name} holds neither side, only {', '.join(recording.sides)}.")
    if expecteds and actuals[:1] == expecteds[:1]:
        # A recorded side that fits both roles is the one under test.
        expecteds = expecteds[1:]
    expected = expecteds[0] if expecteds else None
    others = [name for name in actuals if name != expected]
    yield from ([actual, expected] for actual in others)
    if not others:
        yield [None, expected]


def _layout(arrays: Sequence[Array]) -> str:
    return " and ".join(f"{x.dtype} {shape_text(x.shape)}" for x in arrays)


def _profiles(cases: Sequence[Sequence[Array]]) -> Array:
    """Per case and input, the values' mean size and the mean of their real parts."""
    with ieee():
        wide = [[np.nan_to_num(widen(x)) for x in arrays] for arrays in cases]
        return np.array(
            [[f(x).sum() / (x.size or 1) for x in arrays for f in (np.abs, np.real)] for arrays in wide]
        )


def _alike(cases: Sequence[RecordedCase], draws: Sequence[Sequence[Array]]) -> list[RecordedCase]:
    """The recorded cases that `draw` could have given."""
    from scipy.stats import ks_2samp

    drawn, groups, kept = defaultdict(list), defaultdict(list), []
    for arrays in draws:
        drawn[_layout(arrays)].append(arrays)
    for case in cases:
        groups[_layout(case.inputs), case.origin[0] if case.origin else None].append(case)
    for (layout, _), group in groups.items():
        if layout in drawn:
            ours, theirs = _profiles(drawn[layout]), _profiles([case.inputs for case in group])
            tests = (ks_2samp(a, b, method="asymp") for a, b in zip(ours.T, theirs.T, strict=True))
            with np.errstate(all="ignore"):
                kept += [] if any(test.pvalue < _UNLIKE for test in tests) else group
    return kept


def _kind(case: RecordedCase) -> str:
    cell = case.origin[0] if case.origin else None
    return _layout(case.inputs) + (f" {cell.distribution} at scale {cell.scale:g}" if cell else "")


def _usable(recording: Recording, op: Operator, draws: Any, dtype: np.dtype | None) -> list[RecordedCase]:
    cases = recording._of(op)
    if not cases:
        held = {
            f"{c.op}{f' with {dict(c.params)}' * bool(c.params)}": None for c in recording._cases.values()
        }
        raise UlpscopeError(
            f"{recording.name} has no {op.name} with these parameters, only {'; '.join(held):.300}."
        )
    kept = (
        _alike(cases, draws) if draws else [c for c in cases if dtype is None or c.inputs[0].dtype == dtype]
    )
    if len(kept) < MIN_DRAWS:
        kinds = dict.fromkeys(map(_kind, cases))
        raise UlpscopeError(
            f"{recording.name} has {count(len(kept), 'case')} like the draws, and {MIN_DRAWS} are needed. "
            "It holds "
            f"{'; '.join(kinds):.300}. Draw such inputs, or pass draw=None to use the recorded ones alone."
        )
    if len(dtypes := {c.inputs[0].dtype.name: None for c in kept}) > 1:
        raise UlpscopeError(f"{recording.name} holds {' and '.join(dtypes)}. Choose one with dtype=.")
    return kept


def recorded_runs(
    given: Sequence[Any],
    recording: Recording,
    op: Operator,
    draws: Sequence[Sequence[Array]],
    dtype: np.dtype | None,
    new_study: Callable[[Sequence[Side]], Study],
    rate: float,
    track: Track,
) -> Iterator[Run]:
    """Two thirds of the cases fit the tolerance, and the rest check it."""
    usable = _usable(recording, op, draws, dtype)
    for names in _pairs(given, recording, op):
        study = new_study(
            [resolve(recording[n] if n else side, op) for n, side in zip(names, given, strict=True)]
        )
        study.machine = dict(recording.machine)
        if missing := sorted({*map(_layout, draws)} - {_layout(case.inputs) for case in usable}):
            study.partial = True
            lacks = ", ".join(missing[:4]) + ", ..." * (len(missing) > 4)
            widened = "so its platform also gets the limits measured here, unchecked"
            study.note(f"{recording.name} has no {lacks} like the draws, {widened}")
        for role, name, side in zip(ROLES, names, study.sides, strict=True):
            if name is None and not side.is_exact:
                study.note(f"{role} is not in {recording.name}, so it ran here on the recorded inputs")
        held = [case for case in usable if all(name in case.results for name in names if name)]
        failed = [next((c.results[n] for n in names if n and c.results[n].value is None), None) for c in held]
        for status, n in Counter(each.status for each in failed if each).items():
            study.note(f"{count(n, 'recorded case')} gave no result ({status}), which no tolerance passes")
        cases = [case for case, failure in zip(held, failed, strict=True) if not failure]
        if len(cases) < MIN_DRAWS:
            why = next((f"; {each.status}: {each.reason}" for each in failed if each), "")
            raise UlpscopeError(
                f"{recording.name} has results for only {count(len(cases), 'such case')}{why}"
            )
        order = np.random.default_rng(study.seed).permutation(len(cases))
        inputs, fitted = [Inputs.of(cases[i].inputs) for i in order], max(MIN_DRAWS, 2 * len(cases) // 3)
        for index in track(range(fitted), fitted, recording.name):
            study.draw(inputs[index], with_bugs=index < BUG_DRAWS)
        rest = inputs[fitted:]
        yield study, study.check(lambda _, index, rest=rest: rest[index], [len(rest), 0], rate, track)  # type: ignore[misc]


def _widest(runs: Sequence[Run], rate: float) -> Tolerance:
    """One limit that passes what each run needs. Its check is the weakest among theirs."""
    rtol, atol = (max(values) for values in zip(*(limits for _, limits in runs), strict=True))
    relative = max((study.fit_relative(rate) for study, _ in runs), key=lambda value: value or 0)
    for study, _ in runs:
        study.pooled = len(runs) > 1
    reports = [study.tolerance(rtol, atol, rate, relative) for study, _ in runs]
    if len(reports) == 1:
        return reports[0]
    weakest = max(reports, key=lambda report: report.false_alarm_bound)
    faults = {role: sum(report.faults[role] for report in reports) for role in ROLES}
    check = ("fresh_draws", "fresh_failures", "false_alarm_rate", "false_alarm_bound")
    bounds = [rate_bound(study.relative_failures(relative or 0), len(study.fresh)) for study, _ in runs]
    bugs = {name: min(r.bugs.get(name, 1.0) for r in reports) for report in reports for name in report.bugs}
    caught, hidden = split_bugs(bugs)
    notes = (f"{r.actual}: {note}" for r in reports[1:] for note in r.notes if note not in reports[0].notes)
    return dataclasses.replace(
        reports[0],
        **{name: getattr(weakest, name) for name in check},
        draws=sum(report.draws for report in reports),
        judged=sum(report.judged for report in reports),
        _relative_check=reports[bounds.index(max(bounds))]._relative_check,
        bugs=bugs,
        caught=caught,
        hidden=hidden,
        faults=faults,
        stopgap=any(faults.values()),
        culprit=culprit_by(faults, all(report.culprit == "neither" for report in reports)),
        notes=tuple(itertools.chain(reports[0].notes, notes)),
        versions={key: value for report in reversed(reports) for key, value in report.versions.items()},
        _runs=tuple(reports),
    )


def pooled(runs: Sequence[Run], rate: float) -> Tolerance:
    groups = defaultdict(list)
    for run in runs:
        side = run[0].sides[0]
        groups[platform_name(run[0].host()) + " cuda" * (side.device != "cpu")].append(run)
    for group in groups.values():
        # Only a study of live draws, which comes first, can have made a recording partial.
        if any(study.partial for study, _ in group) and group[0] is not runs[0]:
            group.append(runs[0])
    platforms = {name: _widest(group, rate) for name, group in groups.items()}
    return dataclasses.replace(_widest(runs, rate), platforms=platforms)
