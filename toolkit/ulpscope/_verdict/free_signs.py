"""The rule for results that are computed from a decomposition, whose signs and bases are free."""

import contextlib
import dataclasses
import itertools

import numpy as np

from ulpscope._arrays.formats import Array, is_integer, round_to, widen
from ulpscope._common.errors import NoReference
from ulpscope._interpreters.factors import SIGN_PATTERNS, Factors
from ulpscope._interpreters.opacity import why_opaque
from ulpscope._interpreters.traits import Trait
from ulpscope._references.formula import Formula
from ulpscope._references.inferred import Candidates
from ulpscope._references.perturbation import are_alike
from ulpscope._sides.outcome import JOINED
from ulpscope._sides.side import Inputs

from .decision import Advice, Culprit, Decision
from .output import Output
from .stability import Finding, compared, decided
from .terms import Cause

_FIX_SIGNS = Advice("Fix the signs on both sides, or compare an invariant.")
_REFERENCE = "the functions themselves on perturbed inputs, with the same signs in their decompositions"


def _decomposes(formula: Formula) -> bool:
    return Trait.DECOMPOSES in formula.observed.traits


def _run(formula: Formula, inputs: Inputs, factors: Factors, wide: bool = False) -> Array:
    with factors.applied() if _decomposes(formula) else contextlib.nullcontext():
        if wide:
            return round_to(Formula(formula.side, inputs, formula.value).wide(), formula.value.dtype)
        value = formula.side.run(inputs).value
    if value is None or value.size != formula.value.size:
        raise NoReference("it gives no such result with other signs")
    return value.reshape(formula.value.shape)


def _aligned(x: Array, model: Array, axis: int | None) -> Array:
    """With each vector along `axis` in the direction of the model's."""
    if axis is None:
        return x
    return np.where((widen(x).conj() * widen(model)).sum(axis, keepdims=True).real < 0, -x, x)


def _distance(a: Array, b: Array) -> float:
    return float(np.nan_to_num(np.abs(widen(a) - widen(b))).sum())


class _Freedom:
    """How a function's result changes with the choices that its decompositions leave open."""

    def __init__(self, formula: Formula) -> None:
        value, choices = formula.value, list(map(Factors, SIGN_PATTERNS)) if _decomposes(formula) else []
        results = [_run(formula, formula.inputs, each) for each in choices]
        # JAX's and Paddle's decompositions are seen, but cannot be changed.
        is_unknown = not all(each.was_used for each in choices) and formula.side.framework in (
            "jax",
            "paddle",
        )
        self.is_free = is_unknown or not all(are_alike(x, value) for x in results)
        self.keeps_sizes = not is_unknown and all(are_alike(np.abs(x), np.abs(value)) for x in results)
        # The axes whose vectors just change sign.
        self.axes = [
            axis
            for axis in range(value.ndim)
            if self.is_free and all(are_alike(_aligned(x, value, axis), value) for x in results)
        ]


def _matching_factors(own: Formula, standard: Formula) -> tuple[Factors, Factors, bool]:
    """The choices that bring all outputs of two functions closest, and whether there are several outputs."""
    options, results = [Factors(), Factors(by_left=True)], []
    for formula in (own, standard):
        side = dataclasses.replace(formula.side, pick=JOINED)
        if (joined := side.run(formula.inputs).value) is None:
            raise NoReference("it does not run again")
        whole = Formula(side, formula.inputs, joined)
        results.append([_run(whole, formula.inputs, each).ravel() for each in options])
    i, j = min(
        itertools.product((0, 1), repeat=2), key=lambda k: _distance(results[0][k[0]], results[1][k[1]])
    )
    return options[i], options[j], results[0][0].size > own.value.size


def _compared(
    output: Output, own: Formula, standard: Candidates, axes: list[int], is_strict: bool
) -> Finding:
    """`is_strict` says that no choice of signs changes the size of the standard's elements."""
    factors, standard_factors, has_several = _matching_factors(own, standard.formula)

    def run_standard(inputs: Inputs) -> Array:
        return _run(standard.formula, inputs, standard_factors, wide=standard.promoted is not None)

    model, value = run_standard(output.inputs), _run(own, output.inputs, factors)
    # A side may also flip vectors itself, or use a solver that cannot be changed.
    axis = min([None, *axes], key=lambda each: _distance(_aligned(value, model, each), model))
    value = _aligned(value, model, axis)
    runs = [lambda inputs: _aligned(_run(own, inputs, factors), model, axis), run_standard]
    has_same_sizes = are_alike(np.abs(value), np.abs(model))
    if own.side.reruns and standard.formula.side.reruns:
        finding = compared(output, runs, [value, model])
    elif has_same_sizes:
        raise NoReference("a result was computed elsewhere")
    else:
        finding = Finding(Cause.DIFFERENT_FORMULA, ["the elements differ in size"] * 2)
    if finding.cause is Cause.DIFFERENT_FORMULA:
        if not is_strict or (has_same_sizes and not axes):
            raise NoReference("other signs or bases might close the gap")
    elif axis is not None and has_several:
        raise NoReference("the signs of several outputs may have to agree with each other")
    return finding._replace(reasons=[f"with the same signs, {each}" for each in finding.reasons])


def _if_hidden(output: Output, decision: Decision, standard: Formula) -> Decision | None:
    """A black box may hold a decomposition. Its mark is that some whole vectors are flipped, but not all."""
    if decision.cause is not Cause.DIFFERENT_FORMULA or (model := standard.value).ndim < 2:
        return None
    if not why_opaque(standard.side, output.inputs):
        return None
    for axis in (-1, -2):
        are_flipped = all(are_alike(_aligned(x, model, axis), model) for x in output.values)
        if are_flipped and any(not are_alike(x, model) and not are_alike(-x, model) for x in output.values):
            note = "they differ by the signs of whole vectors, which a decomposition inside would leave open"
            return decision.withdrawn(note, _FIX_SIGNS).but(split=None)
    return None


def signs_are_left_open(output: Output, decision: Decision) -> Decision | None:
    """Judge again, with one choice of signs and bases in every decomposition."""
    is_one_output = all(side.pick is not None for side in output.sides) and len(output.values) == 2
    is_cleared = decision.culprit is Culprit.NEITHER and not decision.split
    if not is_one_output or output.varying or (is_cleared and decision.cause is not Cause.ILL_CONDITIONED):
        return None
    if any(is_integer(x.dtype) or not x.size for x in output.values):
        return None
    sides = [each for each in output.candidates if not each.formula.side.is_exact]
    standard = output.definition or sides[-1]
    formulas = [each.formula for each in (*sides, standard)]
    if not any(map(_decomposes, formulas)):
        return _if_hidden(output, decision, standard.formula)
    note = "the result depends on the signs or bases that a decomposition leaves open"
    try:
        *_, meant = freedoms = list(map(_Freedom, formulas))
        if not any(each.is_free for each in freedoms):
            return None
        if not standard.promoted and all(_distance(x, standard.formula.value) == 0 for x in output.values):
            return None
        axes = sorted({axis for each in freedoms for axis in each.axes})
        is_strict = meant.keeps_sizes and standard.formula.side.reruns
        findings = [
            _compared(output, each.formula, standard, axes, is_strict)
            if each in sides and (standard.promoted or _distance(each.formula.value, standard.formula.value))
            else None
            for each in output.candidates
        ]
    except NoReference as error:
        return None if is_cleared else decision.withdrawn(f"{note}, and {error}", _FIX_SIGNS).but(split=None)
    again = decided(output, findings, _REFERENCE)
    if is_cleared and again.cause is not Cause.DIFFERENT_FORMULA:
        return None
    if again.culprit is not Culprit.NEITHER:
        return again.but(f"{note}, so one choice of them was used")
    if output.definition and not meant.is_free:
        return again.withdrawn(f"{note}, which op fixes", _FIX_SIGNS, Cause.NON_UNIQUE)
    return again.but(note, cause=Cause.NON_UNIQUE, advice=_FIX_SIGNS)
