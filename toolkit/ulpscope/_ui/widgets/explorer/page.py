"""A State as HTML."""

import math
from collections.abc import Mapping

from ulpscope._common.html import render
from ulpscope._common.result import Message, count, percent
from ulpscope._experiments.export.snippets import FORMATS
from ulpscope._experiments.grid.table import BY_HAND, SOUND, UNMEASURED, name_of
from ulpscope._experiments.tolerance.tolerance import Tolerance
from ulpscope._operators.distributions import shape_text

from .state import LIMITS, Remark, State

# A slider's ends, as powers of ten. The left one stands for zero.
_LOWEST, _HIGHEST = -19, 2
_VIEWS = {
    "against": ("Error against", ("size", "norm", "magnitude")),
    "mapped": ("Map of", ("worse side", "actual", "expected")),
}


def _effect(t: Tolerance) -> Message:
    failed, total = t._evidence.failures(t.rtol, t.atol), t._evidence.count
    rows = [("method", t._origin()), ("checked", t._check())]
    if t.bugs:
        rows.append(("catches", f"{len(t.caught)} of {count(len(t.bugs), 'planted bug')}"))
        rows.append(("hides", "; ".join(t._hides()) or "none of them"))
    answer = f"{percent(failed / total)} of the first {total:,} draws fail"
    if t.safe_range and failed:
        answer += ", as they lie beyond the safe range"
    return Message(answer, rows, [f"note: {note}" for note in t.notes])


def _advice(state: State) -> str:
    """The next step, in terms of the panel where it has a control for it."""
    found, t = state.measurement, state.selected.tolerance
    if t and t._unseparated() and state.selected.state == SOUND:
        how = "Export as pytest" if state.selected.exported else 'Use calibrate(...).export("pytest")'
        return f"No rtol and atol can guard it. {how}, which tests against the quantised reference."
    if not found or not (verdict := found.verdict) or verdict.cause == "rounding":
        return ""
    if verdict.culprit == "expected" and t and "exact" not in state.settings.sides:
        return f"{verdict.advice} Here, choose exact as Expected."
    if verdict.culprit == "undecided" and verdict.cause == "different_formula" and state.settings.op is None:
        return "No tolerance should cover this. Choose a Definition to say what is meant."
    if f"precision={verdict.detail!r}" in verdict.advice:
        return f"{verdict.advice} Here, enter {verdict.detail} as Precision."
    return verdict.advice


def _held(state: State) -> Remark:
    """What Copy takes. The open cell may be sound while another's limit covers for a fault."""
    if len(state.entries) == 1:
        return Remark()
    exported = [each for each in state.entries if each.exported]
    text = f"{len(exported)} of {len(state.entries)} cells"
    doubtful = sum(bool(each.reason) for each in exported)
    return Remark(f"{text}, {doubtful} not recommended", True) if doubtful else Remark(text)


def _position(value: float) -> float:
    return min(max(round(math.log10(value), 1), _LOWEST + 0.1), _HIGHEST) if value else _LOWEST


def page(state: State, pictures: Mapping[str, str]) -> str:
    """`pictures` holds the key of each picture that belongs on it."""
    entry, found, t = state.selected, state.measurement, state.selected.tolerance
    rows: dict[str, list] = {}
    for each in state.entries:
        rows.setdefault(shape_text(each.cell.shape), []).append((name_of(each.cell), each))
    if state.saved:
        evidence = state.saved.messages
    else:
        evidence = [found.message()._replace(answer="", advice="")] if found and found.verdict else []
    return render(
        "explorer.panel",
        state=state,
        entry=entry,
        name=name_of(entry.cell),
        is_measuring=entry.state == UNMEASURED and state.job is not None,
        is_by_hand=entry.standing == BY_HAND,
        rows=rows,
        advice=_advice(state),
        held=_held(state),
        evidence=evidence,
        effect=_effect(t) if t else None,
        sliders=[(name, getattr(t, name), _position(getattr(t, name))) for name in LIMITS]
        if t and not t.exact
        else [],
        ends=(_LOWEST, _HIGHEST),
        formats=FORMATS,
        views=_VIEWS,
        pictures=pictures,
        id=f"ulpscope {id(state.origin)} ",
    )
