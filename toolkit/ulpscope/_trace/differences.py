"""Two versions of a model: in which modules they part, and what differs there."""

import difflib
import itertools
import math
from typing import Any, NamedTuple

import torch

from ulpscope._common.result import percent
from ulpscope._interpreters.torch.places import uncompiled_module
from ulpscope._interpreters.torch.shadows import is_float
from ulpscope._interpreters.traits import Trait

from . import thresholds as limits
from .alignment import Alignment, between, corresponds, modules_of
from .pieces import matched
from .recorder import Row
from .scores import MISMATCH, Gap, name_of, unit
from .traced_run import Tensors, TracedRun


class Difference(NamedTuple):
    detail: str
    # The step that shows it, and the version that it is in.
    side: str
    row: Row | None


def _rounded(x: Any, dtype: Any) -> Any:
    return x.to(dtype).double() if x.is_floating_point() else x


def _is_copy(x: Any, original: Any, dtype: Any) -> bool:
    return bool(x.equal(original) or x.double().equal(_rounded(original, dtype)))


def _module(version: TracedRun, name: str) -> Any:
    return modules_of(version).get(name, uncompiled_module(version.subject.function))


class VersionPair:
    def __init__(self, a: TracedRun, b: TracedRun) -> None:
        self.a, self.b, self.coarse = a, b, max(a, b, key=lambda each: each.unit)
        self.alignment = Alignment(a, b, self.coarse.dtype)
        self.names = self.alignment.names
        # How the results differ in shape or kind, and why else they cannot be said to agree.
        self.misfit = self.doubt = ""
        self._match_results()
        self.final = self.gap_to_b(a.outputs)
        self.carried = self.alignment.carried_gaps() | {"": self.final}
        self.added = self.alignment.added_gaps()
        if self.misfit:
            self.added[""] = self.final

    def _match_results(self) -> None:
        own, theirs = self.a.outputs, self.b.outputs
        labels = matched(own, theirs)
        for label, other in labels.items():
            if not corresponds(x := own[label], y := theirs[other]):
                ours, others = (
                    f"{name_of(each.dtypes[[*each.outputs].index(key)])}{list(value.shape)}"
                    for each, key, value in ((self.a, label, x), (self.b, other, y))
                )
                self.misfit = f"result{label} is {ours} in the first version and {others} in the second"
            elif not is_float(x) and (share := between({"": x}, {"": y}, self.coarse.dtype).overall):
                self.doubt = f"{percent(share)} of the integers in result{label} differ, perhaps at ties"
        if alone := [*(k for k in own if k not in labels), *(k for k in theirs if k not in labels.values())]:
            self.doubt = f"only one version gives result{alone[0]}, so it could not be compared"

    def gap_to_b(self, outputs: Tensors) -> Gap:
        return MISMATCH if self.misfit else between(outputs, self.b.outputs, self.coarse.dtype)

    def shares(self, name: str) -> bool:
        """Whether both versions call the very same module."""
        return _module(self.a, name) is _module(self.b, name)

    def _stands_out(self, gap: Gap) -> bool:
        """Whether a gap between promoted runs is more than rounding the result would make."""
        coarse, local = self.coarse, max(gap.peak, gap.typical / limits.TYPICAL)
        allowed = 1 if coarse.unit > unit(torch.float32) else coarse.limit
        return gap.roundings(coarse.unit) > allowed or local > coarse.fault * coarse.unit

    @property
    def shows(self) -> bool:
        """Whether the results differ by more than rounding."""
        if self.a.dtype != self.b.dtype:
            return self.final.size > self.coarse.sound_error / 2
        promoted = between(self.a.promoted, self.b.promoted, self.coarse.dtype)
        return bool(self.misfit) or self._stands_out(promoted)

    @property
    def is_unexplained(self) -> bool:
        """Whether the final gap is far more than the versions' own rounding errors."""
        rounding = sum(each.final.roundings(self.coarse.unit) for each in (self.a, self.b))
        return self.final.roundings(self.coarse.unit) > max(self.coarse.limit, limits.UNEXPLAINED * rounding)

    def _owner(self, path: str) -> str:
        while path and path not in self.names:
            path = path.rpartition(".")[0]
        return path

    def _rows(self, version: TracedRun, name: str) -> list[Row]:
        """A module's own steps, with those of children that only one version has."""
        return [row for row in version.rows if not row.is_view and self._owner(row.key.module) == name]

    def parted(self) -> list[str]:
        """The modules that add more than rounding of their weights, or of their result, would."""

        def is_rounding(name: str, gap: Gap) -> bool:
            size = max(gap.roundings(), gap.peak / 2) / self.coarse.unit
            if self.a.dtype == self.b.dtype or size > self.coarse.fault or self._other_weights(name):
                return False
            return not name or any(row.reads_weights for row in self._rows(self.coarse, name))

        return [key for key, gap in self.added.items() if self._stands_out(gap) and not is_rounding(key, gap)]

    def _weights(self, name: str) -> list[tuple[Any, Any]]:
        """Both versions of each of a module's own weights and buffers."""
        found = []
        for module in (_module(self.a, name), _module(self.b, name)):
            if not isinstance(module, torch.nn.Module):
                return []
            named = itertools.chain(module.named_parameters(name), module.named_buffers(name))
            found.append({k: x.detach().cpu() for k, x in named if self._owner(k.rpartition(".")[0]) == name})
        return [(x, found[1][key]) for key, x in found[0].items() if key in found[1]]

    def _other_weights(self, name: str) -> bool:
        dtype = self.coarse.dtype
        return not all(_rounded(x, dtype).equal(_rounded(y, dtype)) for x, y in self._weights(name))

    def trains(self, name: str) -> str:
        """The version whose module alone is in training mode, if there is one."""
        own, theirs = (getattr(_module(each, name), "training", None) for each in (self.a, self.b))
        return "" if own == theirs or None in (own, theirs) else "traced" if own else "against"

    def uses_training_mode(self, name: str) -> bool:
        """Whether a module normalizes over the batch, or drops values, because it is in training mode."""
        ops = " ".join(row.key.op for row in self._rows(self.a, name))
        is_training = getattr(_module(self.a, name), "training", False)
        return is_training and any(each in ops for each in ("batch_norm", "dropout", "bernoulli"))

    def how_called(self, name: str) -> Difference:
        """Both run the same code, so the step is the module's attention, or else the last of its own."""
        rows = self._rows(self.a, name)
        attention = [row for row in rows if Trait.ATTENTION in row.traits]
        return Difference("different calls", "traced", next(reversed(attention or rows), None))

    def how(self, name: str) -> Difference:
        """What differs in a module: its code, its weights, or only their rounding."""

        def steps(version: TracedRun) -> list[Row]:
            rows = [row for row in self._rows(version, name) if row.key.op != "aten._to_copy"]
            return [row for row in rows if row.index in version.reaching]

        own, theirs = steps(self.a), steps(self.b)
        if found := _first_change(own, theirs):
            return found
        weights = self._weights(name)
        ours, others = (next((row for row in rows if row.reads_weights), None) for rows in (own, theirs))
        if self._other_weights(name):
            for dtype in (torch.float16, torch.bfloat16):
                if all(_is_copy(x, y, dtype) for x, y in weights):
                    return Difference("rounded weights", "traced", ours)
                if all(_is_copy(y, x, dtype) for x, y in weights):
                    return Difference("rounded weights", "against", others)
            return Difference("different weights", "traced", ours)
        if any(not x.double().equal(y.double()) for x, y in weights) and self._is_rounding(name):
            side, row = ("traced", ours) if self.coarse is self.a else ("against", others)
            return Difference("rounded weights", side, row)
        pairs, rounding = zip(own, theirs, strict=True), self.coarse.unit
        apart = (x for x, y in pairs if not math.isclose(x.checksum, y.checksum, rel_tol=rounding))
        return Difference("different code", "traced", next(apart, own[0] if own else None))

    def _is_rounding(self, name: str) -> bool:
        """Whether the module's gap goes away once the finer version's weights are rounded as the other's."""
        module = _module(self.b if self.coarse is self.a else self.a, name)
        weights = [x for x in (*module.parameters(), *module.buffers()) if x.is_floating_point()]
        kept = [x.data for x in weights]
        try:
            for x in weights:
                x.data = x.data.to(self.coarse.dtype).to(x.dtype)
            gap = self.alignment.added_gaps()[name]
        finally:
            for x, data in zip(weights, kept, strict=True):
                x.data = data
        return gap.roundings(self.coarse.unit) <= self.coarse.limit


def _first_change(own: list[Row], theirs: list[Row]) -> Difference | None:
    """The first step that one version has and the other lacks, or else the first on a line that differs."""
    lines = [[(row.key.op, row.key.source.partition(": ")[2]) for row in rows] for rows in (own, theirs)]
    ops = [[op for op, _ in each] for each in lines]
    # Where most lines are shared, they tell which of two like operations is the new one.
    by_line = ops[0] == ops[1] or 2 * len(set(lines[0]) & set(lines[1])) >= min(map(len, lines))
    ours, others = lines if by_line else ops
    for kind, i, _, j, _ in difflib.SequenceMatcher(None, ours, others).get_opcodes():
        if kind == "insert":
            return Difference("different code", "against", theirs[j])
        if kind != "equal":
            return Difference("different code", "traced", own[i])
    return None
