"""Judges two versions of a model: where they part, and whether that is a fault or another formula."""

import dataclasses
import itertools
import math
from typing import Any

import torch

from .._errors import UlpscopeError
from .._result import count, figure
from .alignment import added_gaps, between, carried_gaps, modules_of, with_swapped
from .errors import Gap, name_of
from .evidence import Evidence
from .judging import MATTERS, removed_share
from .places import is_within, uncompiled_module
from .recorder import Row
from .result import ADVICE, SIDES, Trace, outcome
from .runs import Subject, changed
from .tracing import size_of, traced


def _dtype_of(function: Any) -> Any:
    weights = function.parameters() if isinstance(function, torch.nn.Module) else ()
    return next((each.dtype for each in weights if each.is_floating_point()), None)


def _converted(subject: Subject, other: Subject) -> Subject:
    """Inputs in the other version's format are cast to this one's."""
    own, theirs = _dtype_of(subject.function), _dtype_of(other.function)
    if own is None or own == theirs:
        return subject
    given = changed((subject.args, subject.kwargs), lambda x: x.to(own) if x.dtype == theirs else x)
    return Subject(subject.function, *given)


def _names(evidence: Evidence) -> set[str]:
    """Of the modules that ran."""
    ran = {row.key[0] for row in evidence.rows}
    paths = {
        ".".join(parts[: n + 1]) for path in ran for parts in [path.split(".")] for n in range(len(parts))
    }
    return paths & modules_of(evidence).keys()


def _listed(names: list[str]) -> str:
    names = [name or "the outermost code" for name in names]
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


class _Pair:
    def __init__(self, a: Evidence, b: Evidence) -> None:
        self.a, self.b, self.coarse = a, b, max(a, b, key=lambda each: each.unit)
        self.names = _names(a) & _names(b)
        self.final = self.gap_to_b(a.outputs)
        self.carried = carried_gaps(a, b, self.names, self.coarse.dtype) | {"": self.final}
        self.added = added_gaps(a, b, self.names, self.coarse.dtype)
        if math.isinf(self.final.overall):
            self.added[""] = self.final

    def gap_to_b(self, outputs: list[Any]) -> Gap:
        if outputs[0].shape != self.b.outputs[0].shape:
            return Gap(math.inf, math.inf, math.inf)
        return between(outputs, self.b.outputs, self.coarse.dtype)

    def _owner(self, path: str) -> str:
        while path and path not in self.names:
            path = path.rpartition(".")[0]
        return path

    def rows(self, evidence: Evidence, name: str) -> list[Row]:
        """A module's own steps, with those of children that only one version has."""
        return [row for row in evidence.rows if not row.is_view and self._owner(row.key[0]) == name]

    def parted(self) -> list[str]:
        """The modules that add more than rounding of their weights, or of their result, would."""
        found, coarse = [], self.coarse
        for name, gap in self.added.items():
            if (size := size_of(gap, coarse.unit)) > (1 if coarse.unit > 2.0**-24 else coarse.limit):
                rounded = self.a.dtype != self.b.dtype and size <= coarse.fault
                if not (rounded and (not name or any(row.reads_weights for row in self.rows(coarse, name)))):
                    found.append(name)
        return found

    def _weights(self, evidence: Evidence, name: str) -> dict[str, Any]:
        module = modules_of(evidence).get(name, uncompiled_module(evidence.subject.function))
        if not isinstance(module, torch.nn.Module):
            return {}
        named = itertools.chain(module.named_parameters(name), module.named_buffers(name))
        return {key: x.detach().cpu() for key, x in named if self._owner(key.rpartition(".")[0]) == name}

    def how(self, name: str) -> tuple[str, Row | None]:
        """What differs in a module, and its first step that has no like in the second version."""
        own, theirs = (
            [row for row in self.rows(each, name) if row.key[2] != "aten._to_copy"]
            for each in (self.a, self.b)
        )
        for code in (lambda row: row.key[2], lambda row: row.key[1].partition(": ")[2]):
            for x, y in itertools.zip_longest(own, theirs):
                if x is None or y is None or code(x) != code(y):
                    return "different code", x or (own[-1] if own else None)
        ours, others = self._weights(self.a, name), self._weights(self.b, name)
        pairs = [(x, others[key]) for key, x in ours.items() if key in others]
        row = next((row for row in own if row.reads_weights), own[-1] if own else None)

        def narrow(x: Any) -> Any:
            return x.to(self.coarse.dtype) if x.is_floating_point() else x

        if not all(narrow(x).equal(narrow(y)) for x, y in pairs):
            return "different weights", row
        if any(not x.double().equal(y.double()) for x, y in pairs) and self._is_rounding(name):
            return "rounded weights", row
        return "different code", max(
            own, key=lambda row: self._apart(row, theirs[own.index(row)]) > 0, default=None
        )

    def _apart(self, row: Row, other: Row) -> bool:
        return not math.isclose(row.checksum, other.checksum, rel_tol=self.coarse.unit)

    def _is_rounding(self, name: str) -> bool:
        """Whether the module's gap goes away once the finer version's weights are rounded as the other's."""
        fine = self.b if self.coarse is self.a else self.a
        module = modules_of(fine).get(name, uncompiled_module(fine.subject.function))
        weights = [x for x in (*module.parameters(), *module.buffers()) if x.is_floating_point()]
        kept = [x.data for x in weights]
        try:
            for x in weights:
                x.data = x.data.to(self.coarse.dtype).to(x.dtype)
            gap = added_gaps(self.a, self.b, self.names, self.coarse.dtype)[name]
        finally:
            for x, data in zip(weights, kept, strict=True):
                x.data = data
        return size_of(gap, self.coarse.unit) <= self.coarse.limit


def _swap(pair: _Pair, names: list[str]) -> tuple[float, str]:
    """The share of the final gap that is gone when the first version runs the second's modules."""
    if "" in names:
        return math.nan, ""
    try:
        after = pair.gap_to_b(with_swapped(pair.a, pair.b, names))
    except Exception as error:  # the model's own, since its parts need not fit the other's
        return math.nan, f"none could be made, since the modules cannot be swapped ({type(error).__name__})"
    share, unit = removed_share(pair.final, after, math.inf)[0], pair.coarse.unit
    what = f"swapping in the second version's {_listed(names)}"
    return share, outcome(what, share, size_of(pair.final, unit), size_of(after, unit), of="gap")


def _formula(pair: _Pair, base: Trace, parted: list[str]) -> Trace | None:
    """The first module that differs, if those that differ matter to the result."""
    size = size_of(pair.final, pair.coarse.unit)
    largest = max(size_of(pair.added[name], 1) for name in parted)
    name = next(name for name in parted if size_of(pair.added[name], 1) >= largest / 30)
    if size <= pair.coarse.limit / 2:
        return None
    removed, experiment = _swap(pair, [name])
    if removed < MATTERS and len(parted) > 1:
        removed, experiment = _swap(pair, parted)
    if removed < MATTERS:
        return None
    detail, row = pair.how(name)
    assert base.against
    side, steps = ("traced", base.steps) if row else ("against", base.against.steps)
    fallback = (step for step in reversed(steps) if is_within(step.module, name))
    step = steps[row.index] if row else next(fallback, steps[-1])
    gap = size_of(pair.added[name], pair.coarse.unit)
    apart = f"{figure(gap)} roundings apart" if gap < math.inf else "apart in shape, NaN or infinities"
    others = [each for each in parted if each != name]
    return dataclasses.replace(
        base,
        culprit=dataclasses.replace(step, module=name),
        cause="precision_loss" if detail == "rounded weights" else "different_formula",
        detail=detail,
        reason=f"on the same inputs and in float64, the two versions of it are {apart}",
        advice=ADVICE[detail],
        removed=removed,
        notes=(*base.notes, *[f"they also part in {_listed(others)}"] * bool(others)),
        side=("traced" if pair.coarse is pair.a else "against") if detail == "rounded weights" else side,
        _experiment=experiment,
    )


def _own_fault(base: Trace, own: dict[str, Trace]) -> Trace | None:
    """A step at fault within one version. The larger error explains more of the gap."""
    faulty = {side: each for side, each in own.items() if each.culprit}
    if not faulty:
        return None
    side = max(
        faulty,
        key=lambda side: (
            faulty[side].final_error * float(torch.finfo(getattr(torch, faulty[side].dtype)).eps)
        ),
    )
    kept = ("culprit", "cause", "detail", "reason", "advice", "widened", "removed", "_experiment")
    notes = [f"in {SIDES[key]}, {each._headline()}" for key, each in faulty.items() if key != side]
    found = {name: getattr(faulty[side], name) for name in kept}
    return dataclasses.replace(base, **found, side=side, notes=(*base.notes, *faulty[side].notes, *notes))


def _unblamed(pair: _Pair, base: Trace, own: dict[str, Trace], parted: list[str]) -> Trace:
    cause, reason = "rounding", ""
    # A float64 version needs no clearing beside a narrower one.
    judged = {side: each for side, each in own.items() if each.dtype != "float64" or base.dtype == "float64"}
    for kind in ("ill_conditioned", "undecided"):
        if side := next((side for side, each in judged.items() if each.cause == kind), None):
            cause, reason = kind, f"in {SIDES[side]}, {own[side].reason}"
    rounding = sum(size_of(each.final, pair.coarse.unit) for each in (pair.a, pair.b))
    if cause == "rounding" and base.final_error > max(pair.coarse.limit, 4 * rounding):
        cause, reason = (
            "undecided",
            "the final gap is larger than their own rounding errors, and no module explains it",
        )
    notes = [f"{_listed(parted)} differ, but that barely shows in the result"] * bool(parted)
    slight = [name for name, gap in pair.added.items() if gap.overall > 1e-9 and name not in parted]
    if slight and pair.a.dtype == pair.b.dtype:
        notes.append(f"another formula or other weights, within rounding of the first: {_listed(slight)}")
    return dataclasses.replace(
        base, cause=cause, reason=reason, advice=ADVICE[cause], notes=(*base.notes, *notes)
    )


def lined_up(first: Subject, second: Subject) -> Trace:
    a, b = Evidence(_converted(first, second)), Evidence(_converted(second, first))
    if not (a.repeats and b.repeats):
        raise UlpscopeError(
            "A version gives another result each time it runs, so the two cannot be lined up."
        )
    own, pair = {"traced": traced(a), "against": traced(b)}, _Pair(a, b)
    unit, notes = pair.coarse.unit, []
    for side, evidence in zip(SIDES, (a, b), strict=True):
        if alone := sorted(_names(evidence) - pair.names):
            which = f"{count(len(alone), 'module')} of {SIDES[side]} only"
            notes.append(f"{which}, counted with the parent: {_listed(alone)}")
    if any(x.dtype != y.dtype for x, y in zip(a.subject.inputs, b.subject.inputs, strict=True)):
        notes.append("the inputs were cast to each version's format")
    base = dataclasses.replace(
        own["traced"],
        **dict.fromkeys(("detail", "side", "_experiment"), ""),  # type: ignore[arg-type]
        culprit=None,
        dtype=name_of(pair.coarse.dtype),
        final_error=size_of(pair.final, unit),
        widened=(),
        removed=math.nan,
        diverges=a.diverges or b.diverges,
        notes=tuple(notes),
        against=own["against"],
        _gaps={
            name: (size_of(pair.added.get(name, Gap()), unit), size_of(gap, unit))
            for name, gap in pair.carried.items()
        },
    )
    parted = pair.parted()
    formula = _formula(pair, base, parted) if parted else None
    if formula and (fault := _own_fault(base, own)):
        formula = dataclasses.replace(formula, notes=(*formula.notes, fault._headline()))
    return formula or _own_fault(base, own) or _unblamed(pair, base, own, parted)
