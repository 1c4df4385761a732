"""Tries the suspects by experiment, and concludes what the final error is due to."""

import math
from dataclasses import dataclass, field

from ulpscope._common.result import count, figure, percent
from ulpscope._interpreters.torch.shadows import is_float
from ulpscope._interpreters.traits import Trait
from ulpscope._verdict.thresholds import FAULT_FACTOR

from . import thresholds as limits
from .scores import Gap, Scores, is_finite, unit
from .suspects import Part, Parts, Suspect, Suspects
from .traced_run import TracedRun

# The details whose cause is "range".
_RANGES = ("overflow", "NaN", "infinity", "underflow")


@dataclass
class Experiment:
    """A rerun with a suspect's steps widened."""

    suspect: Suspect
    parts: Parts
    # The final error in that rerun, and the share that went away. None and NaN if no rerun repeats.
    after: Gap | None
    removed: float = math.nan
    measure: str = "overall"
    # How many times the limit for sound algorithms the part scores.
    excess: float = math.inf

    @property
    def steps(self) -> Part:
        return frozenset().union(*self.parts)


@dataclass
class Conclusion:
    cause: str = "rounding"
    # What the culprit does, why it is undecided, or what makes it ill-conditioned.
    reason: str = ""
    notes: list[str] = field(default_factory=list)
    # The experiment on the culprit, if there is one.
    blamed: Experiment | None = None


def removed_share(before: Gap, after: Gap, sound_error: float) -> tuple[float, str]:
    """The share of the error that is gone, and the field of `Gap` that it was measured in."""
    if before.unmatched or after.unmatched:
        return (max(1 - after.unmatched / before.unmatched, 0.0) if before.unmatched else 0.0), "unmatched"
    measure = before.measure(sound_error)
    was, now = getattr(before, measure), getattr(after, measure)
    return (max(1 - now / was, 0.0) if was and now < math.inf else 0.0), measure


def _widen(run: TracedRun, suspect: Suspect, parts: Parts) -> Experiment:
    if (after := run.with_widened(frozenset().union(*parts))) is None:
        return Experiment(suspect, parts, None)
    if suspect.proven and suspect.row.makes and not run.final.unmatched:
        return Experiment(suspect, parts, after, 0.0)  # the promoted run has the same NaN or infinity
    return Experiment(suspect, parts, after, *removed_share(run.final, after, run.sound_error))


def _tried(run: TracedRun, suspect: Suspect) -> Experiment:
    """The experiment on the smallest part that removes about as much as any, with that part's score."""
    best = _widen(run, suspect, suspect.choices[0])
    for parts in suspect.choices[1:]:
        if not best.removed < limits.ENOUGH:
            break
        if (other := _widen(run, suspect, parts)).removed > best.removed + limits.BETTER:
            best = other

    def excess(scores: Scores) -> float:
        score = max(scores.at_scale, scores.typical) if best.measure == "typical" else scores.at_scale
        return score / max(run.limit, suspect.limit)

    if not suspect.proven and best.removed >= limits.MATTERS:
        best.excess = suspect.excess
        if math.isnan(best.excess):
            best.excess = excess(run.scores_of(best.parts[0], lambda scores: excess(scores) <= 1))
        if suspect.row.in_tail:
            # Common kernels lose digits there, so it is held only to what it does to the result.
            best.excess = min(best.excess, best.removed * run.final.size / run.sound_error)
    return best


def _is_guilty(run: TracedRun, tried: Experiment) -> bool:
    if tried.suspect.proven:
        return tried.suspect.detail in _RANGES or tried.after != run.final or run.flips > 0
    return tried.removed >= limits.MATTERS and tried.excess > FAULT_FACTOR


def _is_within(error: Gap, bound: float) -> bool:
    return not error.unmatched and error.overall <= bound and error.typical <= limits.TYPICAL * bound


def _experiments(run: TracedRun, suspects: Suspects) -> list[Experiment]:
    def explains(tried: Experiment) -> bool:
        return tried.removed >= limits.ENOUGH and _is_guilty(run, tried)

    local = sorted([*suspects.casts(), *suspects.operations()], key=lambda each: -each.row.added.overall)
    done = [_tried(run, suspect) for suspect in [*local[: limits.MOST_LOCAL], *suspects.ranges()]]
    # A NaN or an infinity may itself come from an error that an earlier step amplified.
    explained = any(explains(each) for each in done if each.suspect.detail not in ("NaN", "infinity"))
    if explained or _is_within(run.final, limits.LEAST_ERROR * run.unit):
        return done
    # A part that held a known fault would take the credit for it.
    barred = {step for suspect in local if suspect.proven for part in suspect.choices[0] for step in part}
    for suspect in [*suspects.amplifiers(barred), *suspects.loops(barred)]:
        done.append(_tried(run, suspect))
        if explains(done[-1]):
            break
    return done


def _unseen_work(run: TracedRun) -> str:
    if run.outside:
        return f"{run.outside}, and what is computed outside it is not seen"
    if blind := [row for row in run.rows if row.blind and row.index in run.reaching]:
        others = f", nor {count(len(blind) - 1, 'other step')}" if len(blind) > 1 else ""
        return f"{blind[0].place} could not be judged{others}: {blind[0].blind}"
    return ""


def _blind_spot(run: TracedRun) -> str:
    """Why the absence of a suspect does not clear the run."""
    if run.diverges:
        return "control flow diverges, so later steps have no promoted run to be held to"
    if unseen := _unseen_work(run):
        return unseen
    if run.format == "float64":
        return "the run works in float64, and there is no wider format to hold it to"
    if math.isinf(run.final.roundings()):
        return "no step explains why the result differs from the promoted run's in shape, NaN or infinities"
    if run.holds_nan:
        return "the result holds NaN that came in with the inputs or the weights"
    if not any(x.numel() and (is_finite(x) or x.isfinite().any()) for x in run.outputs.values()):
        return "the result holds no finite value"
    return ""


def _doubt(run: TracedRun, done: list[Experiment]) -> str:
    """Why the run cannot be cleared, however small its final error."""
    for tried in done:
        place = tried.suspect.row.place
        if tried.after is None:
            return f"{place} is suspect, but cannot be tried because {run.obstacle}"
        if tried.removed >= limits.MATTERS and tried.excess > 1:
            return (
                f"{place} loses more than sound algorithms do, but too little to prove a fault. Widening it "
                f"removes {percent(tried.removed)} of the final error"
            )
    if run.flips > (limits.TIES if any(map(is_float, run.outputs.values())) else 0):
        return f"{percent(run.flips)} of the result's integers differ in the promoted run, perhaps at ties"
    return ""


def _unblamed(run: TracedRun, suspects: Suspects, done: list[Experiment]) -> Conclusion:
    if reason := _blind_spot(run) or _doubt(run, done):
        return Conclusion("undecided", reason)
    if _is_within(run.final, run.sound_error):
        return Conclusion()
    if free := next((row for row in suspects.rows if Trait.NOT_UNIQUE in row.traits), None):
        return Conclusion("undecided", f"{free.place} may have several right results")
    if void := next(filter(suspects.is_void, suspects.rows), None):
        reason = f"the exact result of {void.place} is about 0, so any error is large beside it"
        return Conclusion("undecided", reason)
    if not run.repeats or run.skips(run.reaching):
        return Conclusion("undecided", f"the final error is large, and {run.obstacle}")
    score, gain = run.conditioning()
    if score > run.limit:
        reason = f"the final error is {figure(score)} times what rounding the inputs explains"
        if steepest := max(suspects.rows, key=suspects.growth, default=None):
            reason += f". It grows fastest at {steepest.place}"
        return Conclusion("undecided", reason)
    if gain > run.fault:
        reason = f"one rounding of the inputs and weights moves the result by {figure(gain)} roundings"
        notes = [
            f"for inputs that are exact, widening {tried.suspect.row.place} and the steps before it removes "
            f"{percent(tried.removed)} of the final error"
            for tried in done
            if tried.removed >= limits.ENOUGH
        ]
        return Conclusion("ill_conditioned", reason, notes[:1])
    return Conclusion(notes=["one rounding of the inputs and weights explains a final error of this size"])


def _blamed(run: TracedRun, guilty: list[Experiment]) -> Conclusion:
    """NaN in the result comes first, then the largest share. Among equals the earliest step is the cause."""
    most = max((tried.removed for tried in guilty if tried.removed > 0), default=0.0)
    leading = [tried for tried in guilty if not tried.removed < most - limits.SAME]
    spoiling = [tried for tried in guilty if tried.suspect.proven and tried.suspect.detail in _RANGES]
    if spoiling and not (most and run.final.unmatched):
        leading = spoiling
    blamed = min(leading, key=lambda tried: tried.suspect.row.index)
    cause = "range" if blamed.suspect.detail in _RANGES else "precision_loss"
    others = [each.suspect for each in guilty if each is not blamed]
    others = [each for each in others if each.row.index not in blamed.steps]
    notes = [f"also at fault: {each.row.place}: {each.detail}" for each in others[:3]]
    if blamed.removed < limits.SLIGHT and cause == "precision_loss":
        notes.append(
            "the step itself proves the fault, which barely shows in the final error on these inputs"
        )
    if unseen := _unseen_work(run):
        notes.append(unseen)
    return Conclusion(cause, blamed.suspect.reason, notes, blamed)


def judge(run: TracedRun) -> Conclusion:
    suspects = Suspects(run)
    done = _experiments(run, suspects)
    guilty = [tried for tried in done if _is_guilty(run, tried)]
    conclusion = _blamed(run, guilty) if guilty else _unblamed(run, suspects, done)
    note = conclusion.notes.append
    if run.fork is not None and not run.diverges:
        note(f"`carried` leaves out the error of a value that it cannot follow past {run.fork}")
    integers = (row for row in run.rows if row.index in run.reaching and row.dtype and not row.is_float)
    if not guilty and (flip := next((row for row in integers if row.carried.overall), None)):
        note(f"{percent(flip.carried.overall)} of the results of {flip.place} differ in the promoted run")
    if not guilty and run.final.worst > run.fault * run.unit:
        note("judged at each tensor's scale; small elements are further off, as diagnose() can show")
    if conclusion.cause == "rounding" and (maker := next((row for row in run.rows if row.makes), None)):
        note(f"{maker.place} {maker.event}, but the result does not suffer from it")
    given = [x.dtype for x in run.subject.inputs if x.is_floating_point()]
    if given and all(unit(each) < run.unit for each in given):
        note(f"rounding to {run.format} counts as ordinary: the result, weights or autocast use it")
    return conclusion
