"""Tolerances from recordings, pooled by platform."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, as_dtype, widen
from ulpscope._arrays.frameworks import FRAMEWORKS
from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import count
from ulpscope._operators.distributions import shape_text
from ulpscope._sides.machine import platform_name
from ulpscope._sides.recording import RecordedCase, Recording, keywords_of
from ulpscope._sides.resolve import place
from ulpscope._sides.side import Inputs, Side
from ulpscope._verdict.terms import ROLES
from ulpscope._verdict.trial import Spec

from .evidence import MIN_DRAWS, Study, Track
from .report import culprit_by
from .spec_facts import facts_of
from .tolerance import Tolerance, weakest_of

# Recorded inputs count as unlike the draws below this p-value of a Kolmogorov-Smirnov test.
_UNLIKE = 1e-5


def _matches(given: Any, recording: Recording, spec: Spec) -> list[str]:
    """The recorded sides that run the same code, on any device; the one of the same name first."""
    if isinstance(given, str) and given == "exact":
        return []
    # A backend is only named, since it need not be installed here.
    side = place(given, facts_of(spec).op) if isinstance(given, str) else spec.side(given)
    # A plain function is recorded on the framework of its inputs.
    function, backends = (side.title, [side.backend]) if side.backend else (side.name, list(FRAMEWORKS))
    same = [
        name
        for name, about in recording.sides.items()
        if about["function"] == function and about["backend"] in backends
    ]
    return sorted(same, key=lambda name: (recording.sides[name]["device"] != side.device, name != side.name))


def _pairs(given: Sequence[Any], recording: Recording, spec: Spec) -> list[list[str | None]]:
    """Per recorded device of actual, the names of both sides. None is a side that runs here."""
    actuals, expecteds = (_matches(side, recording, spec) for side in given)
    if not actuals and not expecteds:
        raise UlpscopeError(f"{recording.name} holds neither side, only {', '.join(recording.sides)}.")
    # A recorded side that fits both roles is the one under test.
    expected = next((name for name in expecteds if name not in actuals[:1]), None)
    return [[actual, expected] for actual in actuals if actual != expected] or [[None, expected]]


def _layout(arrays: Sequence[Array]) -> str:
    return " and ".join(f"{x.dtype} {shape_text(x.shape)}" for x in arrays)


def _profiles(cases: Sequence[Sequence[Array]]) -> Array:
    """Per case and input, the values' mean size and the mean of their real parts."""
    with ieee():
        wide = [[np.nan_to_num(widen(x)) for x in arrays] for arrays in cases]
        return np.array(
            [[f(x).sum() / (x.size or 1) for x in arrays for f in (np.abs, np.real)] for arrays in wide]
        )


def _alike(cases: Sequence[RecordedCase], draws: Sequence[Inputs]) -> list[RecordedCase]:
    """The recorded cases that `draw` could have given."""
    from scipy.stats import ks_2samp

    drawn, groups, kept = defaultdict(list), defaultdict(list), []
    for inputs in draws:
        drawn[_layout(inputs.arrays)].append(inputs.arrays)
    for case in cases:
        groups[_layout(case.inputs), case.origin[0] if case.origin else None].append(case)
    for (layout, _), group in groups.items():
        if layout in drawn:
            ours, theirs = _profiles(drawn[layout]), _profiles([case.inputs for case in group])
            tests = (ks_2samp(a, b, method="asymp") for a, b in zip(ours.T, theirs.T, strict=True))
            with np.errstate(all="ignore"):
                if not any(test.pvalue < _UNLIKE for test in tests):
                    kept += group
    return kept


def _kind(case: RecordedCase) -> str:
    cell = case.origin[0] if case.origin else None
    return _layout(case.inputs) + (f" {cell.distribution} at scale {cell.scale:g}" if cell else "")


def _usable(recording: Recording, spec: Spec, draws: Sequence[Inputs], dtype: Any) -> list[RecordedCase]:
    """The recorded cases of `spec` that are like the draws, or without draws those of `dtype`."""
    facts = facts_of(spec)
    cases = facts.recorded_cases(recording)
    if draws:
        cases = [case for case in cases if keywords_of(facts.recorded_inputs(case)) == keywords_of(draws[0])]
    if not cases:
        held = {f"{c.op} with {c.params}" if c.params else c.op: None for c in recording._cases.values()}
        raise UlpscopeError(
            f"{recording.name} has no {spec.name} with these parameters, only {'; '.join(held):.300}."
        )
    kept = cases
    if draws:
        kept = _alike(cases, draws)
    elif dtype is not None:
        kept = [case for case in cases if case.inputs[0].dtype == as_dtype(dtype)]
    if len(kept) < MIN_DRAWS:
        kinds = "; ".join(dict.fromkeys(map(_kind, cases)))
        step = "Draw such inputs, or pass draw=None to use the recorded ones alone."
        raise UlpscopeError(
            f"{recording.name} has {count(len(kept), 'case')} like the draws, and {MIN_DRAWS} are needed. "
            f"It holds {kinds:.300}. {step if draws and len(cases) >= MIN_DRAWS else 'Record more draws.'}"
        )
    if len(dtypes := {c.inputs[0].dtype.name: None for c in kept}) > 1:
        raise UlpscopeError(f"{recording.name} holds {' and '.join(dtypes)}. Choose one with dtype=.")
    return kept


def _with_results(
    study: Study, recording: Recording, names: Sequence[str], cases: Sequence[RecordedCase]
) -> list[RecordedCase]:
    """The cases on which the recorded sides gave results. The others get a note."""
    kept, failed = [], []
    for case in cases:
        if all(name in case.results for name in names):
            outcomes = [case.results[name] for name in names if case.results[name].value is None]
            failed += outcomes[:1]
            if not outcomes:
                kept.append(case)
    for status, n in Counter(each.status for each in failed).items():
        study.note(f"{count(n, 'recorded case')} gave no result ({status}), which no tolerance passes")
    if len(kept) < MIN_DRAWS:
        why = f"; {failed[0].status}: {failed[0].reason}" if failed else ""
        raise UlpscopeError(f"{recording.name} has results for only {count(len(kept), 'such case')}{why}")
    return kept


def recorded_studies(
    given: Sequence[Any],
    recording: Recording,
    spec: Spec,
    draws: Sequence[Inputs],
    dtype: Any,
    new_study: Callable[[Spec, Sequence[Side]], Study],
) -> Iterator[tuple[Study, list[Inputs]]]:
    """For each pair of recorded sides, an empty study and its cases in random order."""
    usable, facts = _usable(recording, spec, draws, dtype), facts_of(spec)
    for names in _pairs(given, recording, spec):
        sides = [
            facts.recorded_side(recording[n]) if n else spec.side(side)
            for n, side in zip(names, given, strict=True)
        ]
        study = new_study(*spec.prepared(sides, facts.recorded_inputs(usable[0])))
        study.machine = dict(recording.machine)
        if missing := sorted({_layout(x.arrays) for x in draws} - {_layout(c.inputs) for c in usable}):
            study.partial = True
            lacks = ", ".join(missing[:4]) + (", ..." if missing[4:] else "")
            widened = "so its platform also gets the limits measured here, unchecked"
            study.note(f"{recording.name} has no {lacks} like the draws, {widened}")
        for role, name, side in zip(ROLES, names, sides, strict=True):
            if name is None and not side.is_exact:
                study.note(f"{role} is not in {recording.name}, so it ran here on the recorded inputs")
        cases = _with_results(study, recording, [name for name in names if name], usable)
        order = np.random.default_rng(study.seed).permutation(len(cases))
        yield study, [facts.recorded_inputs(cases[i]) for i in order]


def run_recorded(study: Study, cases: Sequence[Inputs], rate: float, track: Track) -> Study:
    """Two thirds of the cases fit the tolerance. The rest check it, as stream 1."""
    fitted = max(MIN_DRAWS, 2 * len(cases) // 3)
    study.run(
        lambda stream, index: cases[stream * fitted + index], fitted, [len(cases) - fitted, 0], rate, track
    )
    return study


def _widest(studies: Sequence[Study], rate: float) -> Tolerance:
    """One limit that passes what each study needs. Its check is the weakest among theirs."""
    rtol, atol = map(max, zip(*(study.limits for study in studies), strict=True))
    relative = max((study.fit_relative(rate) for study in studies), key=lambda value: value or 0)
    reports = [study.tolerance(rtol, atol, rate, relative, pooled=len(studies) > 1) for study in studies]
    first, *others = reports
    if not others:
        return first
    faults = {role: sum(report.faults[role] for report in reports) for role in ROLES}
    return dataclasses.replace(
        first,
        **weakest_of(reports),
        draws=sum(report.draws for report in reports),
        judged=sum(report.judged for report in reports),
        faults=faults,
        stopgap=any(report.stopgap for report in reports),
        _unaligned=any(study.unaligned for study in studies),
        culprit=culprit_by(faults, all(report.culprit == "neither" for report in reports)),
        notes=(*first.notes, *(f"{r.actual}: {n}" for r in others for n in r.notes if n not in first.notes)),
        versions={key: value for report in reversed(reports) for key, value in report.versions.items()},
        _runs=tuple(reports),
    )


def pooled(studies: Sequence[Study], rate: float) -> Tolerance:
    groups = defaultdict(list)
    for study in studies:
        name = platform_name(study.machine)
        kind = study.sides[0].device.partition(":")[0]
        groups[name if kind == "cpu" else f"{name} {kind}"].append(study)
    for group in groups.values():
        # Only a study of live draws, which comes first, can have made a recording partial.
        if any(study.partial for study in group) and group[0] is not studies[0]:
            group.append(studies[0])
    platforms = {name: _widest(group, rate) for name, group in groups.items()}
    return dataclasses.replace(_widest(studies, rate), platforms=platforms)
