"""Finds a small set of modules that, kept in float32, bring a 16-bit run within a target error."""

import heapq
import inspect
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch

from ulpscope._common.errors import UlpscopeError, non_negative
from ulpscope._interpreters.torch.places import is_within
from ulpscope._interpreters.torch.runs import Stepper

from . import keep
from . import thresholds as limits
from .alignment import between
from .fix import Fix
from .recorder import INPUTS, Row
from .scores import unit
from .traced_run import TracedRun

if TYPE_CHECKING:
    from .result import Trace

Names = frozenset[str]


def _model_of(run: TracedRun) -> torch.nn.Module:
    for module, paths in run.subject.places.paths.values():
        if "" in paths and list(module.children()):
            return module
    raise UlpscopeError(
        f"{run.subject.name.capitalize()} has no modules to keep in float32. Trace one torch module that "
        "has submodules, or a function that calls one."
    )


def _is_narrow(row: Row) -> bool:
    return row.is_float and unit(row.dtype) > unit(torch.float32)


def _is_in(row: Row, names: Iterable[str]) -> bool:
    return any(is_within(row.key.module, name) for name in names)


def _held(module: torch.nn.Module, name: str) -> Iterator[tuple[str, torch.nn.Module]]:
    """A module's children under each of their paths. A mere container stands for its own."""
    for key, child in module._modules.items():
        if child is not None:
            path = f"{name}.{key}" if name else key
            is_container = getattr(child.forward, "__func__", None) is torch.nn.Module.forward
            yield from _held(child, path) if is_container else [(path, child)]


class _MixedRuns:
    """Real runs of the model with some modules in float32. `wide` is a version to take their weights from."""

    def __init__(self, run: TracedRun, wide: TracedRun | None) -> None:
        self.run, self.wide, self.model = run, wide, _model_of(run)
        self.source = _model_of(wide) if wide else self.model
        self.device = next(iter(run.outputs.values())).device.type
        # The final error of each run so far, which is NaN where the model raised.
        self.errors: dict[Names, float] = {}
        self.failure = ""
        # By module: the other paths under which its parent holds it, and which no step is named after.
        self.aliases = defaultdict[str, list[str]](list)
        self.rows = [row for row in run.rows if row.is_float and not row.is_view]
        # By module, its children included: how many values its steps read and write, weights too.
        self.traffic = defaultdict[str, int](int)
        for row in self.rows:
            size = sum(math.prod(shape) for shape in (row.shape, *(shape for _, shape in row.inputs)))
            parts = row.key.module.split(".") if row.key.module else []
            for depth in range(len(parts) + 1):
                self.traffic[".".join(parts[:depth])] += size

    def children(self, name: str) -> Names:
        """The modules right below this one that compute something. One with several paths counts once."""
        theirs, paths = dict(_held(self.source.get_submodule(name), name)), defaultdict(list)
        for path, child in _held(self.model.get_submodule(name), name):
            if path in theirs:
                paths[id(child)].append(path)
        found = set[str]()
        for same in paths.values():
            if traced := [path for path in same if path in self.traffic]:
                found.update(traced)
                self.aliases[traced[0]] = [path for path in same if path not in traced]
        return frozenset(found)

    def share(self, names: Names) -> float:
        return sum(self.traffic[name] for name in names) / self.traffic[""]

    def result_dtypes(self, names: Names) -> dict[str, torch.dtype]:
        """A module's result is rounded only if a 16-bit step reads it."""
        dtypes = {name: torch.float32 for name in self.traffic if name in names}
        for reader in (row for row in self.rows if _is_narrow(row) and not _is_in(row, names)):
            for writer in (self.run.rows[index] for index in reader.parents if index != INPUTS):
                if _is_narrow(writer):
                    dtypes |= {name: writer.dtype for name in names if _is_in(writer, [name])}
        return dtypes

    def error(self, names: Names) -> float:
        if names not in self.errors:
            self.errors[names] = self._measured(names)
        return self.errors[names]

    def _measured(self, names: Names) -> float:
        paths = [path for name in names for path in (name, *self.aliases[name])]
        modules = {path: self.model.get_submodule(path) for path in paths}
        try:
            for name, dtype in self.result_dtypes(names).items():
                keep.keep_in_float32(self.model, name, dtype, self.source, self.device, *self.aliases[name])
            outputs = self.run.subject.run_unobserved()
        except Exception as error:  # the model's own, as where a parent reads a child's weights
            self.failure = f"{type(error).__name__}: {error}"
            return math.nan
        finally:
            for name, module in modules.items():
                self.model.set_submodule(name, module)
        gap = between(outputs, self.wide.outputs, self.run.dtype) if self.wide else self.run.error_of(outputs)
        return math.inf if any(x.isnan().any() for x in outputs.values()) else gap.roundings(self.run.unit)

    def widest(self, parent: str = "") -> Names:
        """As much of the model as can run in float32."""
        names = self.children(parent)
        if not math.isnan(self.error(names)):
            return names
        parts = (self.widest(name) if math.isnan(self.error(frozenset([name]))) else {name} for name in names)
        return frozenset().union(*parts)

    def code(self, names: Names) -> str:
        source = "original" if self.wide else "model"
        lines = [inspect.getsource(keep).partition("\n\n")[2], ""]
        if self.wide:
            lines.append(
                f"# `model` is the {self.run.format} version, `original` the {self.wide.format} one."
            )
        for name, dtype in self.result_dtypes(names).items():
            rest = ", ".join(map(repr, [self.device, *self.aliases[name]]))
            lines.append(f"keep_in_float32(model, {name!r}, {dtype}, {source}, {rest})")
        return "\n".join(lines) + "\n"


def _pruned(runs: _MixedRuns, kept: Names, target: float) -> Names:
    """Hand modules back to 16 bits while the target holds, first those that cost least error for their size.

    Starting from float32 shows each module's own error. Starting from 16 bits would drown it in the others'.
    """
    waiting: list[tuple[float, str]] = []

    def without(name: str) -> Names:
        """The set without this module, or else with only its children, if either meets the target."""
        choices = (kept - {name}, kept - {name} | runs.children(name))
        return next((each for each in choices if runs.error(each) <= target), kept)

    def consider(names: Names) -> None:
        for name in sorted(names):
            if (fewer := without(name)) != kept:
                added = runs.error(fewer) ** 2 - runs.error(kept) ** 2
                heapq.heappush(waiting, (added / max(runs.traffic[name], 1), name))

    consider(kept)
    opened = []
    while waiting:
        before, kept = kept, without(name := heapq.heappop(waiting)[1])
        if kept - before:
            opened.append(name)
            consider(kept - before)
    for name in reversed(opened):
        whole = frozenset(each for each in kept if not is_within(each, name)) | {name}
        saved = limits.NAME_COST * (len(kept) - len(whole))
        if runs.share(whole) - runs.share(kept) < saved and runs.error(whole) <= target:
            kept = whole
    return kept


def _runs_of(found: "Trace") -> _MixedRuns:
    if found.cause == "different_formula":
        raise UlpscopeError(
            f"Precision is not what parts the versions ({found._headline()}). Fix that first."
        )
    versions = [each.steps[0]._run for each in (found, found.against) if each]
    if not all(isinstance(each, TracedRun) and not each.subject.places.compiles for each in versions):
        raise UlpscopeError("Only the modules of a torch model that runs eagerly can be kept in float32.")
    run, *others = sorted(versions, key=lambda each: -each.unit)
    if run.unit <= unit(torch.float32):
        raise UlpscopeError(f"The run works in {run.format}, so keeping modules in float32 gains nothing.")
    if others and others[0].unit > unit(torch.float32):
        raise UlpscopeError(
            "Both versions work in 16 bits. Trace one alone, or against its float32 original."
        )
    if not others and (doubt := run.diverges or run.outside):
        raise UlpscopeError(f"The run has no reference ({doubt}). Trace it against its float32 original.")
    if between(run.subject.run(Stepper()), run.outputs, run.dtype).roundings(run.unit) > limits.SAME:
        raise UlpscopeError("The model gives another result than when it was traced. Trace it again.")
    return _MixedRuns(run, others[0] if others else None)


def smallest_fix(found: "Trace", target: float) -> Fix:
    target, runs = non_negative("target", target), _runs_of(found)
    kept: Names = frozenset()
    notes = [f"the trace found a fault to fix first: {found._headline()}"] if found.culprit else []
    if not (before := runs.error(kept)) <= target:
        kept = runs.widest()
        if math.isnan(runs.error(kept)):
            raise UlpscopeError(f"The model cannot run with its modules in float32: {runs.failure}")
        if runs.error(kept) <= target:
            kept = _pruned(runs, kept, target)
    if not math.isclose(before, found.final_error, rel_tol=limits.SAME):
        notes.append(f"the trace's error is {found.final_error:.3g}, since observing changes some kernels")
    is_met = runs.error(kept) <= target
    return Fix(
        met=is_met,
        modules=tuple(runs.result_dtypes(kept)) if is_met else (),
        error=runs.error(kept),
        share=runs.share(kept),
        code=runs.code(kept) if is_met and kept else "",
        runs=len(runs.errors),
        notes=tuple(notes),
        _target=target,
        _before=before,
        _dtype=runs.run.format,
    )
