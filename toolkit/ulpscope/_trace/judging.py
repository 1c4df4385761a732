"""Tries the suspects by experiment, and finds what the final error is due to."""

import math
from dataclasses import dataclass, field

from ulpscope._common.result import count, figure, percent
from ulpscope._interpreters.torch.shadows import is_float
from ulpscope._verdict.thresholds import FAULT_FACTOR

from .evidence import Evidence
from .scores import TIES, Gap, is_finite, unit
from .suspects import Part, Suspect, Suspects

# The share of the final error that widening must remove, unless the rows alone prove a fault.
MATTERS = 0.25
ENOUGH = 0.8
_SLIGHT = 0.1
# In roundings, a final error too small to search for what amplified it.
_LEAST = 1.5
RANGES = ("overflow", "NaN", "infinity", "underflow")


@dataclass(frozen=True)
class Trial:
    suspect: Suspect
    parts: tuple[Part, ...]
    # The final error with the parts widened, and the share that went away. None and NaN if no rerun repeats.
    after: Gap | None
    removed: float
    measure: str = "overall"
    # How many times the limit for sound algorithms the part scores.
    excess: float = math.inf

    @property
    def steps(self) -> Part:
        return frozenset().union(*self.parts)


@dataclass
class Finding:
    cause: str = "rounding"
    trial: Trial | None = None
    # Why it is undecided, or what makes it ill-conditioned.
    reason: str = ""
    notes: list[str] = field(default_factory=list)


def removed_share(before: Gap, after: Gap, bar: float) -> tuple[float, str]:
    """The share of the error that is gone, and the measure that it was taken in."""
    if before.unmatched or after.unmatched:
        return max(1 - after.unmatched / max(before.unmatched, 1e-9), 0.0), "unmatched"
    measure = "typical" if before.typical > max(bar, 8 * before.overall) else "overall"
    was, now = getattr(before, measure), getattr(after, measure)
    return (max(1 - now / was, 0.0) if was and now < math.inf else 0.0), measure


def _tried(evidence: Evidence, suspect: Suspect) -> Trial:
    """With the smallest part that removes about as much as any."""
    best = None
    for parts in suspect.parts:
        if (after := evidence.with_widened(frozenset().union(*parts))) is None:
            trial = Trial(suspect, parts, None, math.nan)
        elif suspect.proven and evidence.rows[suspect.step].born and not evidence.final.unmatched:
            trial = Trial(suspect, parts, after, 0.0)  # the promoted run has the same NaN or infinity
        else:
            trial = Trial(
                suspect, parts, after, *removed_share(evidence.final, after, evidence.limit * evidence.unit)
            )
        if best is None or trial.removed > best.removed + 0.1:
            best = trial
        if not best.removed < ENOUGH:
            break
    assert best
    return best


def _scored(evidence: Evidence, suspect: Suspect) -> Trial:
    trial = _tried(evidence, suspect)
    if suspect.proven or not trial.removed >= MATTERS:
        return trial
    excess = suspect.excess
    if math.isnan(excess):
        limit, typical = max(evidence.limit, suspect.limit), trial.measure == "typical"

        def score(scores: tuple[float, ...]) -> float:
            return max(scores[1 : 2 + typical]) / limit

        excess = score(evidence.verdict_on(trial.parts[0], lambda scores: score(scores) <= 1))
    return Trial(suspect, trial.parts, trial.after, trial.removed, trial.measure, excess)


def _is_guilty(evidence: Evidence, trial: Trial) -> bool:
    if trial.suspect.proven:
        return trial.suspect.detail in RANGES or trial.after != evidence.final or evidence.flips > 0
    return trial.removed >= MATTERS and trial.excess > FAULT_FACTOR


def _trials(evidence: Evidence, suspects: Suspects) -> list[Trial]:
    local = [*suspects.casts(), *suspects.operations()]
    local.sort(key=lambda suspect: -evidence.rows[suspect.step].added.overall)
    trials = [_scored(evidence, suspect) for suspect in [*local[:6], *suspects.ranges()]]
    if any(
        trial.removed >= ENOUGH
        and trial.suspect.detail not in ("NaN", "infinity")
        and _is_guilty(evidence, trial)
        for trial in trials
    ):
        return trials
    final = evidence.final
    if (
        not final.unmatched
        and final.overall <= _LEAST * evidence.unit
        and final.typical <= 8 * _LEAST * evidence.unit
    ):
        return trials
    # A part that held a known fault would take the credit for it.
    barred = {step for suspect in local if suspect.proven for part in suspect.parts[0] for step in part}
    for suspect in [*suspects.amplifiers(barred), *suspects.loops(barred)]:
        trials.append(trial := _scored(evidence, suspect))
        if trial.removed >= ENOUGH and _is_guilty(evidence, trial):
            break
    return trials


def place(evidence: Evidence, index: int) -> str:
    module, source, op, _ = evidence.rows[index].key
    return f"{op}{f' in {module}' * bool(module)} (step {index}{f', {source}' * bool(source)})"


def _blind_spot(evidence: Evidence) -> str:
    """Why the absence of a suspect does not clear the run."""
    if evidence.diverges:
        return "control flow diverges, so later steps have no promoted run to be held to"
    if evidence.escape:
        return f"{evidence.escape}, and what is computed outside it is not seen"
    rows = [row for row in evidence.rows if row.index in evidence.reaching]
    if blind := [row for row in rows if row.blind]:
        others = f", nor {count(len(blind) - 1, 'other step')}" * (len(blind) > 1)
        return f"{place(evidence, blind[0].index)} could not be judged{others}: {blind[0].blind}"
    if evidence.unit < 2.0**-24:
        return "the run works in float64, and there is no wider format to hold it to"
    if evidence.final.unmatched or math.isinf(evidence.final.overall):
        return "no step explains why the result differs from the promoted run's in shape, NaN or infinities"
    if evidence.holds_nan:
        return "the result holds NaN that came in with the inputs or the weights"
    if not any(x.numel() and (is_finite(x) or x.isfinite().any()) for x in evidence.outputs):
        return "the result holds no finite value"
    return ""


def _unblamed(evidence: Evidence, suspects: Suspects, trials: list[Trial]) -> Finding:
    if reason := _blind_spot(evidence):
        return Finding("undecided", reason=reason)
    for trial in trials:
        where = place(evidence, trial.suspect.step)
        if trial.after is None:
            reason = f"{where} is suspect, but cannot be tried because {evidence.obstacle}"
            return Finding("undecided", reason=reason)
        if trial.removed >= MATTERS and trial.excess > 1:
            reason = (
                f"{where} loses more than sound algorithms do, but too little to prove a fault. Widening it "
                f"removes {percent(trial.removed)} of the final error"
            )
            return Finding("undecided", reason=reason)
    final, bar = evidence.final, evidence.limit * evidence.unit
    if evidence.flips > TIES * any(map(is_float, evidence.outputs)):
        reason = (
            f"{percent(evidence.flips)} of the result's integers differ in the promoted run, perhaps at ties"
        )
        return Finding("undecided", reason=reason)
    if final.overall <= bar and final.typical <= 8 * bar:
        return Finding()
    if free := next((row for row in suspects.rows if not row.is_unique), None):
        return Finding("undecided", reason=f"{place(evidence, free.index)} may have several right results")
    if void := next(filter(suspects.is_void, suspects.rows), None):
        reason = (
            f"the exact result of {place(evidence, void.index)} is about 0, so any error is large beside it"
        )
        return Finding("undecided", reason=reason)
    if not evidence.repeats or evidence.skips(evidence.reaching):
        return Finding("undecided", reason=f"the final error is large, and {evidence.obstacle}")
    score, amplification = evidence.conditioning()
    if score > evidence.limit:
        reason = f"the final error is {figure(score)} times what rounding the inputs explains"
        if steepest := max(suspects.rows, key=suspects.growth, default=None):
            reason += f". It grows fastest at {place(evidence, steepest.index)}"
        return Finding("undecided", reason=reason)
    if amplification > evidence.fault:
        reason = (
            f"one rounding of the inputs and weights moves the result by {figure(amplification)} roundings"
        )
        notes = [
            f"for inputs that are exact, widening {place(evidence, trial.suspect.step)} and the steps before "
            f"it removes {percent(trial.removed)} of the final error"
            for trial in trials
            if trial.removed >= ENOUGH
        ]
        return Finding("ill_conditioned", reason=reason, notes=notes[:1])
    return Finding(notes=["one rounding of the inputs and weights explains a final error of this size"])


def _notes(evidence: Evidence, finding: Finding, guilty: list[Trial]) -> list[str]:
    notes = [
        f"also at fault: {place(evidence, trial.suspect.step)}: {trial.suspect.detail}"
        for trial in guilty
        if finding.trial and trial is not finding.trial and trial.suspect.step not in finding.trial.steps
    ][:3]
    if finding.trial and finding.trial.removed < _SLIGHT and finding.cause == "precision_loss":
        notes.append(
            "the step itself proves the fault, which barely shows in the final error on these inputs"
        )
    if finding.trial and (blind := _blind_spot(evidence)) and (evidence.escape or "judged" in blind):
        notes.append(blind)
    if evidence.fork and not evidence.diverges:
        notes.append(
            f"`carried` leaves out the error of a value that it cannot follow past {evidence.fork.source}"
        )
    rows = (row for row in evidence.rows if row.index in evidence.reaching and row.dtype and not row.is_float)
    if not finding.trial and (flip := next((row for row in rows if row.carried.overall), None)):
        share = percent(flip.carried.overall)
        notes.append(f"{share} of the results of {place(evidence, flip.index)} differ in the promoted run")
    if not finding.trial and evidence.final.worst > evidence.fault * evidence.unit:
        notes.append("judged at each tensor's scale; small elements are further off, as diagnose() can show")
    if finding.cause == "rounding" and (born := next((row for row in evidence.rows if row.born), None)):
        what = "overflows" if born.born == "overflow" else f"makes {born.born}"
        notes.append(f"{place(evidence, born.index)} {what}, but the result does not suffer from it")
    given = [x.dtype for x in evidence.subject.inputs if x.is_floating_point()]
    if given and all(unit(each) < evidence.unit for each in given):
        notes.append(
            f"rounding to {evidence.format} counts as ordinary: the result, weights or autocast use it"
        )
    return notes


def judge(evidence: Evidence) -> Finding:
    suspects = Suspects(evidence)
    trials = _trials(evidence, suspects)
    guilty = [trial for trial in trials if _is_guilty(evidence, trial)]
    if guilty:
        # NaN in the result comes first, then the largest share. Among equals the earliest step is the cause.
        most = max((trial.removed for trial in guilty if trial.removed > 0), default=0.0)
        spoiling = [trial for trial in guilty if trial.suspect.proven and trial.suspect.detail in RANGES]
        leading = [trial for trial in guilty if not trial.removed < most - 0.02]
        if spoiling and not (most and evidence.final.unmatched):
            leading = spoiling
        chosen = min(leading, key=lambda trial: trial.suspect.step)
        finding = Finding("range" if chosen.suspect.detail in RANGES else "precision_loss", chosen)
    else:
        finding = _unblamed(evidence, suspects, trials)
    finding.notes += _notes(evidence, finding, guilty)
    return finding
