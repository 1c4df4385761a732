"""The rule for a side that follows its library's documented convention. Operators declare those."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, format_of, is_integer, widen
from ulpscope._common.errors import UlpscopeError
from ulpscope._operators.lookup import CATALOGUE
from ulpscope._operators.operator import Convention, Operator
from ulpscope._references.exact import OperatorTruth
from ulpscope._references.perturbation import are_alike
from ulpscope._sides.side import Outcome, Side

from .accuracy import Accuracy
from .decision import Advice, Culprit, Decision
from .grade import measure
from .output import Output, exact_outcome
from .terms import ROLES, Cause

_ALIGN = Advice(
    "The library means this. Follow its convention on both sides, or avoid the inputs it affects."
)


def _follows(side: Side, convention: Convention) -> bool:
    return (side.backend or side.framework) in convention.libraries


def _candidates(output: Output) -> Iterator[tuple[Operator, Convention]]:
    """The operator that is meant, or each that a function may be, with a convention of a library in use."""
    truth, arrays = next(iter(output.references.truths), None), output.inputs.arrays
    sides = [*output.sides, output.definition.formula.side] if output.definition else output.sides
    for declared, convention in [(op, each) for op in CATALOGUE.values() for each in op.conventions]:
        if not any(_follows(side, convention) for side in sides):
            continue
        if isinstance(truth, OperatorTruth):
            if any((truth.op.forward or truth.op).exact is op.exact for op in (declared, *declared.variants)):
                yield truth.op, convention
            continue
        options = {**declared.choices, **convention.choices}
        tried = {name: options[name] for name in declared.params if name in options}
        for values in itertools.product(*tried.values()):
            op = declared.taking(len(arrays)).bind(dict(zip(tried, values, strict=True)))
            with contextlib.suppress(UlpscopeError):
                if op.check([x.shape for x in arrays], [x.dtype for x in arrays]) == output.values[0].shape:
                    yield op, convention


def _in_float64(op: Operator, arrays: Sequence[Array]) -> Array:
    with ieee():
        return np.asarray(op.orders[0](*map(widen, arrays), **op.params))


def _if_built_in(output: Output, decision: Decision, op: Operator, convention: Convention) -> Decision | None:
    """The operator follows the convention itself, so only a function can be at odds with it."""
    assert convention.avoided
    arrays = output.inputs.arrays[: len((op.forward or op).inputs)]
    avoided = convention.avoided(*arrays)
    if all(x is y or np.array_equal(x, y) for x, y in zip(arrays, avoided, strict=True)):
        return None
    if output.sides[0].pick is None:
        return decision.but(convention.note)
    own = _in_float64(op, arrays)
    followers = [
        role
        for role, side, x in zip(ROLES, output.sides, output.values, strict=True)
        if _follows(side, convention) and are_alike(own, x)
    ]
    if not followers:
        return None
    if output.definition and decision.culprit in followers:
        meant = output.definition.formula
        if measure("", Outcome(meant.value), OperatorTruth(op, output.inputs.arrays)).grade == "sound":
            return None  # the definition follows it too
        elsewhere = meant.side.run(output.inputs.replaced(avoided)).value
        is_operator = elsewhere is not None and are_alike(_in_float64(op, avoided), elsewhere)
        if is_operator and decision.cause is Cause.DIFFERENT_FORMULA:
            return decision.withdrawn(f"{convention.note}; op does not", _ALIGN, decision.cause)
    return decision.but(convention.note)


def _if_followed(output: Output, decision: Decision, op: Operator, convention: Convention) -> Decision | None:
    """Each function is measured against the plain operator, or else against its library's form of it."""
    arrays, followed = output.inputs.arrays, op.following(convention)
    # Float64 shows quickly that most functions are something else, or are not affected.
    rough = _in_float64(followed, arrays)
    if not any(x.shape == rough.shape and are_alike(rough, x) for x in output.values):
        return None
    if not (np.abs(rough - _in_float64(op, arrays)) > format_of(output.values[0].dtype).ulp(rough)).any():
        return None
    try:
        truths = [OperatorTruth(each, arrays) for each in (op, followed)]
    except UlpscopeError:  # too large for an exact result
        return decision.withdrawn(f"{convention.note}, which may explain the gap", _ALIGN)

    def graded(side: Side, value: Array | None) -> tuple[Accuracy, bool]:
        """And whether it takes the convention to make it sound."""
        if side.is_exact:
            return measure(side.label, exact_outcome(truths[0]), truths[0]), False
        plain = measure(side.label, Outcome(value), truths[0])
        if plain.grade == "sound" or not _follows(side, convention):
            return plain, False
        own = measure(side.label, Outcome(value), truths[1])
        return (own, True) if own.grade == "sound" else (plain, False)

    accuracies, follow = zip(*map(graded, output.sides, [x.value for x in output.outcomes]), strict=True)
    if meant := output.definition and output.definition.formula:
        accuracy, op_follows = graded(meant.side, meant.value)
        if op_follows and all(each.grade == "sound" for each in accuracies):
            return decision.withdrawn(f"op follows a convention: {convention.note}", _ALIGN)
        if op_follows or accuracy.grade != "sound":
            return None
    if not (followers := [role for role, follows in zip(ROLES, follow, strict=True) if follows]):
        return None
    note = f"{convention.note}, so that is what {' and '.join(followers)} is measured against"
    if all(each.grade == "sound" for each in accuracies):
        return Decision(
            Culprit.NEITHER, Cause.DIFFERENT_FORMULA, accuracies, _ALIGN, truths[0].method, (note,)
        )
    blamed = [role for role in decision.culprit.roles if role not in followers]
    if not blamed:
        return decision.withdrawn(convention.note, _ALIGN)
    return decision.but(note, culprit=Culprit.among(blamed), accuracies=accuracies)


def library_follows_its_convention(output: Output, decision: Decision) -> Decision | None:
    if not output.values or any(is_integer(x.dtype) or not x.size for x in output.values):
        return None
    for op, convention in _candidates(output):
        if convention.avoided or decision.culprit is not Culprit.NEITHER or decision.split:
            judge = _if_built_in if convention.avoided else _if_followed
            decision = judge(output, decision, op, convention) or decision
    return decision


def with_conventions(output: Output) -> list[Accuracy]:
    """The grades of any number of sides against an operator. A library is held to its own form of that."""
    accuracies = list(output.accuracies(output.references.truths))
    for index, (side, outcome) in enumerate(zip(output.sides, output.outcomes, strict=True)):
        for op, convention in _candidates(output) if accuracies[index].grade != "sound" else ():
            if _follows(side, convention) and not convention.avoided:
                own = measure(
                    side.label, outcome, OperatorTruth(op.following(convention), output.inputs.arrays)
                )
                accuracies[index] = own if own.grade == "sound" else accuracies[index]
    return accuracies
