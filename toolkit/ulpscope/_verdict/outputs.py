"""The verdict on two functions: run them, pair up their outputs, and judge each."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array
from ulpscope._common.errors import NoReference, UlpscopeError
from ulpscope._compare.difference import gap
from ulpscope._references.agreement import known
from ulpscope._references.inferred import Meaning
from ulpscope._references.truth import Truth
from ulpscope._sides.detect import check_some_function, fitted
from ulpscope._sides.side import JOINED, Inputs, Outcome, Side

from .accuracy import Accuracy
from .empty import on_empty
from .inquiry import inquire
from .measuring import Sides
from .nonunique import decomposition, selection
from .verdict import MISSHAPEN, NO_RESULT, ROLES, Verdict, advice_for, run

MAX_OUTPUTS = 64
_RUNS = 3
_CULPRITS = ("neither", "undecided", "expected", "actual", "both")


def _unmeasured(
    sides: Sequence[Side], reasons: Sequence[str], advice: str, statuses: Sequence[str] = ("ok", "ok")
) -> Verdict:
    actual, expected = (
        Accuracy(side.label, status, reason=reason)
        for side, status, reason in zip(sides, statuses, reasons, strict=True)
    )
    return Verdict("undecided", "undecided", advice, None, actual, expected, "none", ())


def _layout(outputs: dict[str, Array]) -> str:
    return ", ".join(f"{path} of " * bool(path) + f"shape {x.shape}" for path, x in list(outputs.items())[:6])


def _lined_up(outputs: Sequence[dict[str, Array]]) -> bool:
    """Tuples pair up by position, and dictionaries by key."""
    first, second = outputs
    keyed = all(any("['" in path for path in own) for own in outputs)
    shapes = [[x.squeeze().shape for x in own.values()] for own in outputs]
    return shapes[0] == shapes[1] and (not keyed or list(first) == list(second))


def _variation(side: Side, outcome: Outcome, inputs: Inputs) -> float:
    """The largest change of a result between runs."""
    largest = 0.0
    for _ in range(_RUNS - 1) if side.reruns and not side.is_exact else ():
        again = side.run(inputs).outputs
        for path, x in outcome.outputs.items():
            if path not in again or again[path].shape != x.shape:
                return np.inf
            if again[path].tobytes() != x.tobytes():
                with ieee():
                    largest = max(largest, float(np.nan_to_num(gap(again[path], x)).max()))
    return largest


def _is_random(meaning: Meaning) -> bool:
    """Whether it still varies in float64, where another order of additions hardly would."""
    try:
        first, second = meaning.base, meaning.wide()
    except NoReference:
        return False
    with ieee():
        return bool((gap(first, second) > 1e-6 * np.abs(first).max(initial=0)).any())


def _held_to(checks: Sequence[Verdict | None], verdict: Verdict) -> Verdict:
    """`checks` compare each side's decomposition with that of the definition."""
    wrong = [
        role for role, check in zip(ROLES, checks, strict=True) if not check or check.culprit != "neither"
    ]
    if len(wrong) != 1:
        return verdict
    return dataclasses.replace(verdict, culprit=wrong[0], advice=advice_for("different_formula"))


def _worst(verdicts: dict[str, Verdict]) -> Verdict:
    def rank(path: str) -> tuple[int, bool, bool, float]:
        each = verdicts[path]
        scores = np.nan_to_num([each.actual.score, each.expected.score])
        return (
            _CULPRITS.index(each.culprit),
            each.cause != "undecided",
            each.cause != "rounding",
            scores.max(),
        )

    if len(verdicts) == 1:
        return next(iter(verdicts.values()))
    worst = verdicts[path := max(verdicts, key=rank)]
    both = set(ROLES) <= {each.culprit for each in verdicts.values()}
    others = [f"output {name}: {each._headline()}" for name, each in verdicts.items() if name != path]
    notes = (f"the figures are for output {path}", *worst.notes, *others[:8])
    return dataclasses.replace(
        worst, culprit="both" if both else worst.culprit, notes=notes, outputs=verdicts
    )


def judge_functions(sides: Sequence[Side], inputs: Inputs, definition: Side | None) -> Verdict:
    """`definition` is a third function that says what both are meant to compute."""
    check_some_function(sides)
    every = [
        dataclasses.replace(fitted(side, inputs), pick=0) for side in (*sides, *filter(None, [definition]))
    ]
    sides, ran = every[:2], [None if side.is_exact else side.run(inputs) for side in every]
    outcomes = [outcome or ran[1 - i] or Outcome(None) for i, outcome in enumerate(ran[:2])]
    if definition and ran[2] and ran[2].value is None:
        raise UlpscopeError(f"op gave no result; {ran[2].status}: {ran[2].reason}")
    if len(outcomes[0].outputs) <= 1 and not definition and (verdict := on_empty(sides, outcomes, inputs)):
        return verdict
    if failed := [outcome.status for outcome in outcomes if outcome.value is None]:
        reasons = [
            f"{each.status}: {each.reason}" * (each is own and each.value is None)
            for each, own in zip(outcomes, ran, strict=False)
        ]
        return _unmeasured(sides, reasons, NO_RESULT[failed[0]], [each.status for each in outcomes])
    outputs = [dict(outcome.outputs) for outcome in outcomes]
    if len(outputs[0]) > MAX_OUTPUTS:
        raise UlpscopeError(
            f"A side returns {len(outputs[0]):,} arrays, and up to {MAX_OUTPUTS} are judged. Stack them."
        )
    if ran[-1] and definition and not _lined_up([dict(ran[-1].outputs), outputs[0]]):
        raise UlpscopeError(
            f"op gives {_layout(dict(ran[-1].outputs))}, but actual gives {_layout(outputs[0])}."
        )

    notes = [f"{role}: {note}" for role, side in zip(ROLES, sides, strict=True) for note in side.notes]
    first = [
        Meaning(side, inputs, next(iter(own.values()))) for side, own in zip(sides, outputs, strict=True)
    ]
    varying = []
    for role, side, outcome in zip(ROLES, sides, outcomes, strict=True):
        if change := _variation(side, outcome, inputs):
            varying.append(role)
            notes.append(
                f"{role} is not deterministic: its results change by up to {change:.2g} between runs"
            )

    verdicts, misshapen = {}, False
    if whole := decomposition(first, [list(own.values()) for own in outputs]):
        verdicts[""] = whole
        if (
            definition
            and ran[2]
            and (meant := list(ran[2].outputs.values()))
            and whole.cause == "different_formula"
        ):
            model, pairs = Meaning(every[2], inputs, meant[0]), zip(first, outputs, strict=True)
            verdicts[""] = _held_to(
                [decomposition([own, model], [list(got.values()), meant]) for own, got in pairs], whole
            )
    elif not _lined_up(outputs):
        advice = "Both sides have to give the same outputs, in the same shapes."
        verdicts[""] = _unmeasured(sides, [f"gives {_layout(own)}" for own in outputs], advice)
    for index, path in enumerate(() if verdicts else outputs[0]):
        picked = [dataclasses.replace(side, pick=index) for side in every]
        values = [list(own.values())[index] for own in outputs]
        third = (
            Meaning(picked[2], inputs, list(ran[2].outputs.values())[index])
            if definition and ran[2]
            else None
        )
        shape = (third.value if third else values[1]).shape
        if wrong := {x.shape for x in values} - {shape}:
            misshapen = True
            notes.append(f"the shapes differ, {wrong.pop()} against {shape}")
        pair = Sides(picked[:2], [Outcome(x.reshape(shape)) for x in values], inputs, third)
        meanings = dict(zip(ROLES, pair.meanings, strict=True))
        if random := [role for role in varying if _is_random(meanings[role])]:
            reasons = ["it is random, even in float64" * (role in random) for role in ROLES]
            verdicts[path] = _unmeasured(
                sides, reasons, "Switch dropout off with eval(), or pass the random numbers as an input."
            )
            continue
        verdict = selection(pair.meanings) or inquire(pair)
        if verdict.culprit in (*varying, *["both"] * bool(varying)) and not all(
            meanings[role].promoted for role in varying
        ):
            verdict = pair.withdrawn(
                verdict, "", "Make that side deterministic, so that chance can be told from error."
            )
        verdicts[path] = verdict
    verdict = _worst(verdicts)
    if misshapen and verdict.culprit == "neither":
        verdict = dataclasses.replace(verdict, advice=MISSHAPEN)
    return dataclasses.replace(verdict, notes=(*verdict.notes, *notes))


def reference_of(side: Side, inputs: Inputs) -> Outcome:
    """What "exact" stands for beside a function: that function's own reference, rounded once."""
    outcome, values = dataclasses.replace(side, pick=0).run(inputs), {}
    for index, (path, value) in enumerate(outcome.outputs.items()):
        meaning = Meaning(dataclasses.replace(side, pick=index), inputs, value)
        truth: Truth | None = None if meaning.all_integers else meaning.promoted
        if (truth := truth if truth and known(truth).all() else meaning.certified) is None:
            return Outcome(None, "unsupported", "; ".join(meaning.lacks.values()) or "it has no reference")
        if (own := run(Side("exact"), inputs, truth)).value is None:
            return own
        values[path] = own.value
    return Outcome.picked(values, JOINED) if values else outcome
