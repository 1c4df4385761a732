"""What a study shows about any rtol and atol, as a `Tolerance`."""

import json
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ulpscope._common.result import count, figure, plain
from ulpscope._sides.machine import versions
from ulpscope._verdict.decision import Culprit
from ulpscope._verdict.terms import ROLES

from .fit import GapTable, rate_bound
from .tolerance import Tolerance, notes_on_outputs, split_bugs

if TYPE_CHECKING:
    from .evidence import Study

# A tolerance that is this many times the largest gap gets a note.
_LOOSE = 30


def culprit_by(faults: Mapping[str, int], cleared: bool) -> str:
    """From each role's faulty draws, and whether every judged draw was sound."""
    if blamed := [role for role in ROLES if faults[role]]:
        return str(Culprit.among(blamed))
    return "neither" if cleared else "undecided"


def _remarks(
    study: "Study", rtol: float, atol: float, false_alarm: float | None, culprit: str, pooled: bool
) -> list[str]:
    notes, fresh = [*study.notes, *study.others.notes(), *study.quantiser.notes()], GapTable(study.fresh)
    first = study.samples[0]
    notes += notes_on_outputs(first.outcomes[1].outputs, study.facts.gradients)
    actual, expected = (each.value.dtype for each in first.outcomes if each.value is not None)
    if study.exact and actual != expected and not study.cut:
        notes.append(f"actual gives {actual} and expected {expected}; the test demands {actual}")
    if culprit == "undecided" and study.grades and not study.unaligned:
        unclear = sum("unclear" in grades for grades in study.grades)
        judged = count(len(study.grades), "judged draw")
        notes.append(f"no side is blamed, but {unclear} of {judged} cleared no one either")
    if hopeless := int(fresh.hopeless.sum()):
        notes.append(f"{count(hopeless, 'fresh draw')} had an unmatched NaN or infinity")
    if study.exact:
        return notes
    used = float(GapTable([*study.seen, *study.fresh]).needed(rtol, atol).max(initial=0))
    if false_alarm and 0 < used < 1 / _LOOSE and not pooled:
        notes.append(
            f"it is {figure(1 / used)} times the largest gap measured; more draws or portable=False "
            "may tighten it"
        )
    return notes


def report(
    study: "Study", rtol: float, atol: float, false_alarm: float | None, relative: float | None, pooled: bool
) -> Tolerance:
    if study.exact:
        rtol = atol = 0.0
    bugs = {name: GapTable(draws).failures(rtol, atol) / len(draws) for name, draws in study.planted.items()}
    caught, hidden = split_bugs(bugs)
    faults = {role: sum(grades[i] == "faulty" for grades in study.grades) for i, role in enumerate(ROLES)}
    culprit = culprit_by(faults, cleared=set(study.grades) == {("sound", "sound")})
    seen, fresh = GapTable(study.seen), GapTable(study.fresh)
    failures = fresh.failures(rtol, atol)
    # Keyword inputs may be any objects, and JSON has to hold them.
    fixed = {name: x for name, x in study.samples[0].inputs.options.items() if name not in study.varied}
    options = json.loads(json.dumps(plain(fixed), default=repr))
    if study.facts.has_relative_limit and "bfloat16" in study.dtypes:
        relative = rtol  # there OpTest passes it to assert_allclose as rtol
    elif relative is None and false_alarm is not None:
        relative = study.fit_relative(false_alarm)
    return Tolerance(
        rtol=rtol,
        atol=atol,
        op=study.spec.operator_name,
        actual=study.sides[0].label,
        expected=study.sides[1].label,
        dtype=next(iter(study.dtypes)),
        shapes=tuple(study.shapes),
        portable=study.portable and not study.others.are_unknown and false_alarm is not None,
        false_alarm=false_alarm,
        draws=len(study.seen),
        fresh_draws=fresh.count,
        fresh_failures=failures,
        false_alarm_rate=failures / fresh.count if fresh.count else math.nan,
        false_alarm_bound=rate_bound(failures, fresh.count),
        bugs=bugs,
        caught=caught,
        hidden=hidden,
        culprit=culprit,
        judged=len(study.grades),
        faults=faults,
        stopgap=(any(faults.values()) or study.unaligned) and not study.range.limits,
        _unaligned=study.unaligned,
        notes=tuple(_remarks(study, rtol, atol, false_alarm, culprit, pooled)),
        seed=study.seed,
        machine=study.machine,
        versions=versions(study.sides),
        params=dict(study.facts.op.params) if study.facts.op else options,
        distributions=tuple(dict.fromkeys(cell.distribution for cell in study.cells)),
        scales=tuple(dict.fromkeys(cell.drawn_scale for cell in study.cells)),
        _evidence=seen,
        _planted={name: GapTable(draws) for name, draws in study.planted.items()},
        _fresh=fresh,
        _sides=study.sides,
        _samples=tuple(study.samples),
        _gradients=study.facts.gradients,
        _result_dtypes=frozenset(study.result_dtypes),
        _has_nan=study.has_nan,
        max_relative_error=relative,
        exact=study.exact,
        safe_range=dict(study.range.limits),
        _beyond=study.range.beyond,
        _cut=study.cut,
        _span=study.span,
        _sample_bugs=tuple(study.sample_bugs),
        precision=study.spec.precision.name if study.spec.precision else None,
        recipe=study.quantiser.words,
        _pinned=study.quantiser.pinned,
        _mistakes=frozenset(study.quantiser.names),
    )
