"""The first run of a trace. Each operation runs for real, in float64 on its own inputs, and on shadows."""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ulpscope._interpreters.torch.calls import Call, leaves
from ulpscope._interpreters.torch.float64 import NoFloat64Form, in_float64, is_repeatable
from ulpscope._interpreters.torch.places import StepKey
from ulpscope._interpreters.torch.runs import Stepper, Subject, autocasts
from ulpscope._interpreters.torch.shadows import is_dense, is_float, widened
from ulpscope._interpreters.traits import Trait
from ulpscope._verdict.thresholds import FAULT_FACTOR

from . import scores as scoring
from . import thresholds as limits
from .scores import Gap, Scores, Yardstick, gap, is_finite, unit, worst_of

# As a parent, the function's own inputs.
INPUTS = -1
_UNMEASURED = Scores(math.nan, math.nan, math.nan)


@dataclass(slots=True)
class Row:
    """What is kept of a step. It holds no tensor."""

    index: int
    key: StepKey
    traits: Trait
    inputs: tuple[tuple[Any, tuple[int, ...]], ...]
    parents: tuple[int, ...]
    # It depends on floating-point inputs or weights, as a table or a mask does not.
    varies: bool
    is_view: bool
    # It reads a weight, or a constant that was rounded before the run saw it.
    reads_weights: bool = False
    dtype: Any = None
    shape: tuple[int, ...] = ()
    # Its error on its own inputs, and the score that a sound kernel stays within.
    scores: Scores = Scores()  # noqa: RUF009
    limit: float = math.inf
    # It exceeds the limit only because its results are small beside its operands, as in the tail of a GELU.
    in_tail: bool = False
    max_ulp: float = 0.0
    added: Gap = Gap()  # noqa: RUF009
    # Its error against the promoted run.
    carried: Gap = Gap()  # noqa: RUF009
    checksum: float = 0.0
    # The evidence of a truncating store.
    truncation: str = ""
    # "overflow", "NaN" or "infinity", if it makes one from inputs that hold none.
    makes: str = ""
    # Its result holds NaN or infinity.
    nonfinite: bool = False
    # The promoted result is too large or too small for its dtype, wholly or in part.
    unfit: bool = False
    underflows: bool = False
    from_integers: bool = False
    from_bits: bool = False
    jumps: bool = False
    # Why an error made here would go unseen.
    blind: str = ""
    # Why another runtime may rightly give another result.
    latitude: str = ""

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and (self.dtype.is_floating_point or self.dtype.is_complex)

    @property
    def place(self) -> str:
        module, source, op, _ = self.key
        where = f"step {self.index}, {source}" if source else f"step {self.index}"
        return f"{op} in {module} ({where})" if module else f"{op} ({where})"

    @property
    def event(self) -> str:
        return "overflows" if self.makes == "overflow" else f"makes {self.makes}"


def checksum(tensor: Any) -> float:
    """A sum that depends on the signs too, and never cancels."""
    values = tensor.to(torch.promote_types(tensor.dtype, torch.float64))
    return float(values.abs().add_(values.real, alpha=0.5).nan_to_num_(0, 0, 0).sum())


def _describe(tensor: Any) -> tuple[Any, tuple[int, ...]]:
    return tensor.dtype, () if tensor.is_nested else tuple(tensor.shape)


class Recorder(Stepper):
    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.rows: list[Row] = []
        self.rng = np.random.default_rng(0)
        for shadow in map(self.shadows.of, filter(is_float, subject.inputs)):
            shadow.writer, shadow.varies = INPUTS, True
        # How many elements of each dtype the weights have, and the autocast dtypes that modules ran under.
        self.weights = Counter[Any]()
        self.autocasts: set[Any] = set()
        self._autocast = None
        # The steps whose values reach the result, and those whose values reach Python.
        self.ends: list[int] = []
        self.exits: set[int] = set()
        # The line past which the shadows are not the promoted run, and the operator if a shape differs there.
        self.fork: str | None = None
        self.reshaped = ""
        # How values are computed outside torch, if they are.
        self.outside = ""
        self.dtypes: list[Any] = []

    def function(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._autocast = next(iter(autocasts().values()), None)
        return func(*args, **kwargs)

    def _parents(self, tensors: list[Any]) -> tuple[tuple[int, ...], bool]:
        """The steps that wrote these tensors, and whether any of them varies. New weights are counted."""
        parents, varies = set(), False
        for tensor in filter(is_dense, tensors):
            if (shadow := self.shadows.of(tensor)).writer is not None:
                parents.add(shadow.writer)
            elif is_float(tensor) and not (shadow.made or shadow.varies):
                shadow.varies = True
                self.weights[tensor.dtype] += tensor.untyped_storage().nbytes() // tensor.element_size()
            varies |= shadow.varies
        return tuple(sorted(parents)), varies

    def _written_by(self, row: Row, tensors: list[Any]) -> None:
        for shadow in map(self.shadows.of, tensors):
            shadow.writer, shadow.varies = row.index, row.varies

    def step(self, call: Call, key: StepKey) -> Any:
        inputs = tuple(map(_describe, call.operands))
        # Writing to a part of a storage leaves the rest as its last writer made it.
        read = [] if call.name == "lift_fresh" else call.operands + call.written
        row = Row(len(self.rows), key, call.traits, inputs, *self._parents(read), call.is_view)
        floats = (x for x in call.operands if is_float(x) and is_dense(x))
        row.reads_weights = any(self.shadows.of(x).writer is None for x in floats)
        passive = call.is_view or call.is_blank or not call.is_dense
        exact = not any(map(self.shadows.has, call.operands))
        with torch.no_grad():
            skipped = passive or (exact and Trait.COPIES in call.traits and not call.written)
            given = {} if skipped else {id(x): widened(x) for x in call.given}
        returned = call.run()
        if key.module and not passive:
            self.autocasts.add(self._autocast)
        if call.results:
            row.dtype, row.shape = _describe(call.results[next(iter(call.judged), 0)])
        with torch.no_grad():
            self._follow(call, row, given, returned, exact)
        self.rows.append(row)
        if not row.is_view:
            self._written_by(row, call.results)
        return returned

    def _follow(self, call: Call, row: Row, given: dict[int, Any], returned: Any, exact: bool) -> None:
        """`given` has the real operands in float64. If they are `exact`, the promoted run has the same."""
        if not call.is_dense:
            row.scores, row.blind = _UNMEASURED, "it works on sparse, nested, quantized or subclassed tensors"
            if not exact:
                self._forked(row.key.source)
            return
        self._watch_blanks(call, row)
        row.latitude = _latitude(call)
        if rebuilt := self.bits.rebuilt(call):
            (row.dtype, row.shape), row.is_view = _describe(rebuilt.tensor), False
            self._written_by(row, [rebuilt.tensor])
            if rebuilt.origin is None:
                row.scores, row.blind = _UNMEASURED, "it builds floats from bits" if row.varies else ""
                return
            row.from_bits = True
            self._score(row, None, [(rebuilt.tensor, rebuilt.origin)], given)
            self._carry(row, [rebuilt.tensor], [rebuilt.shadow], [0])
        elif call.is_view:
            self._viewed(call, row)
        elif not is_repeatable(call):
            self._restart(call, row, exact)
        elif not call.is_blank and (given or not call.given):
            try:
                self._measure(call, row, given, returned, exact)
            except NoFloat64Form as why:
                row.scores, row.blind = _UNMEASURED, str(why)
                self._restart(call, row, exact)
        if not call.is_view and not call.is_blank:
            row.nonfinite = not all(map(is_finite, call.results[:1]))

    def _watch_blanks(self, call: Call, row: Row) -> None:
        """A kernel of the user's own writes to an empty tensor without torch's knowledge."""
        if call.is_blank:
            for x in call.results:
                self.shadows.of(x).blank |= is_float(x) and x.numel() > 0
        elif not call.is_view:
            for x in call.written:
                self.shadows.of(x).blank = False
            # Normalizations are handed empty statistics that they do not read.
            if any(self.shadows.of(x).blank for x in call.operands) and "norm" not in call.name:
                row.blind = "it reads a tensor that no torch operation has filled"

    def _restart(self, call: Call, row: Row, exact: bool) -> None:
        """Take the real results as exact. Only a promoted rerun shows what becomes of an operand's error."""
        if not exact:
            self._forked(row.key.source)
        for tensor in call.results:
            self.shadows.reset(tensor)

    def _forked(self, source: str) -> None:
        self.fork = source if self.fork is None else self.fork

    def _viewed(self, call: Call, row: Row) -> None:
        if not call.results or not self.shadows.has(view := call.results[0]):
            return
        writer = self.rows[row.parents[-1]] if row.parents and row.parents[-1] != INPUTS else None
        if writer and math.prod(writer.shape) == view.numel():
            row.carried = writer.carried
        else:
            row.carried = gap(widened(view), self.shadows.read(view), view.dtype)

    def _measure(self, call: Call, row: Row, given: dict[int, Any], real: Any, exact: bool) -> None:
        if exact and not any(map(is_float, call.given + call.results)):
            return self._restart(call, row, exact)
        returned, promoted = in_float64(call, given)
        if all(x.shape == y.shape for x, y in zip(call.results, promoted, strict=False)):
            self._score(row, call, [(call.results[i], promoted[i]) for i in call.judged], given)
        if not exact:
            shadows = {id(x): self.shadows.read(x) for x in call.given if self.shadows.has(x)}
            try:
                returned, promoted = in_float64(call, given | shadows)
            except NoFloat64Form:
                self._forked(row.key.source)
        if any(x.shape != y.shape for x, y in zip(call.results, promoted, strict=False)):
            if not self.reshaped:
                self.fork, self.reshaped = row.key.source, row.key.op
            return self._restart(call, row, exact)
        if not call.results:
            self.exits.update(row.parents)
            if returned != real and real == real:
                self._forked(row.key.source)
        self._carry(row, call.results, promoted, call.judged or [0])
        row.jumps = Trait.JUMPS in call.traits or bool(call.named.get("rounding_mode")) or not row.is_float
        if call.is_opaque and not row.blind:
            row.blind = "its kernel works outside torch, where a narrow step cannot be widened"
        row.from_integers = Trait.CASTS in call.traits and not any(map(is_float, call.operands))

    def _score(self, row: Row, call: Call | None, pairs: list[Any], given: dict[int, Any]) -> None:
        """Fill in the error that the step adds. `pairs` has each result with its float64 reference."""
        for place, (tensor, want) in enumerate(pairs):
            got, dtype = widened(tensor), tensor.dtype
            row.makes = row.makes or _nonfinite_made(call, got, want, given)
            if dtype == want.dtype and call and not call.is_custom:
                row.scores, row.max_ulp = _UNMEASURED, math.nan
                continue
            if got.equal(want):
                continue
            stick = Yardstick(got, want, dtype, unit(dtype))
            row.limit = scoring.sound_score(dtype, scoring.terms_of(call) if call else 1)
            if call and Trait.INTERPOLATES in call.traits:
                longest = max(call.operands[0].shape[2:])
                row.limit += longest * limits.POSITION_ROUNDINGS * unit(torch.float32) / unit(dtype)
            scores = stick.scores()
            if call and scores.strict > 1:
                scores = self._probed(call, call.judged[place], stick, given, row.limit)
            if call and scores.at_scale > row.limit:
                row.in_tail = _is_right_beside_operands(call, got - want, given, row.limit)
            row.scores = Scores(*map(max, row.scores, scores))
            row.max_ulp = max(row.max_ulp, ulps := stick.largest_ulp())
            row.added = worst_of([row.added, gap(got, want, dtype)])
            if limits.TRUNCATED_ULPS[0] < ulps < limits.TRUNCATED_ULPS[1]:
                row.truncation = row.truncation or scoring.truncation_in(got, want, dtype)
            if stick.sizes.numel() and stick.sizes.min() < stick.info.tiny:
                coarse = stick.errors > stick.sizes * (FAULT_FACTOR * row.limit * unit(dtype))
                row.underflows |= bool((coarse & (stick.sizes < stick.info.tiny) & (stick.sizes > 0)).any())

    def _probed(self, call: Call, place: int, stick: Yardstick, given: Any, limit: float) -> Scores:
        """The scores of one result, allowing for what a rounding of the operands does to it."""
        amount = unit(call.results[place].dtype)
        if Trait.PLAIN_MATMUL in call.traits and not call.is_custom and not call.results[0].is_complex():
            stick.add(scoring.product_spread(call, given) * amount)
            return stick.scores()

        def number(x: float) -> float:
            return x if x.is_integer() else x * (1 + amount * self.rng.uniform(-1, 1))

        def probe() -> Any:
            moved = {key: scoring.perturbed(x, amount, self.rng) for key, x in given.items()}
            return in_float64(call, moved, number)[1][place]

        def enough(scores: Scores) -> bool:
            return scores.strict <= 1 or (stick.probes > 0 and scores.strict <= limit / 2)

        is_unary = torch.Tag.pointwise in call.func.tags and len(call.operands) == 1
        return stick.settled(probe, enough, limits.POINTWISE_PROBES if is_unary else limits.PROBES)

    def _carry(self, row: Row, results: list[Any], promoted: list[Any], judged: list[int]) -> None:
        """Store the promoted results as shadows, and fill in the error that the step carries."""
        gaps = []
        for place, (tensor, want) in enumerate(zip(results, promoted, strict=False)):
            got = widened(tensor)
            differs = not got.equal(want.to(got.dtype))
            if differs or self.shadows.has(tensor):
                self.shadows.write(tensor, want)
            if place == judged[0]:
                row.checksum = checksum(got)
            if differs and place in judged:
                gaps.append(gap(got, want, tensor.dtype))
                if is_float(tensor):
                    info, peak = torch.finfo(tensor.dtype), float(want.abs().nan_to_num_(0, 0).max())
                    row.unfit |= peak > info.max or 0 < peak < info.tiny
        row.carried = worst_of(gaps)

    def escape(self, name: str, tensor: Any, exposed: bool) -> Any:
        parents, varies = self._parents([tensor])
        self.exits.update(parents)
        if self.shadows.has(tensor) and not self.shadows.read(tensor).equal(widened(tensor)):
            self._forked(self.here()[1])
        if exposed:
            self.shadows.expose(tensor)
            if varies and is_float(tensor):
                self.outside = self.outside or f"values leave torch through {name}() at {self.here()[1]}"
        return tensor

    def finish(self, results: dict[str, Any]) -> None:
        self.ends = [each for each in self._parents([*results.values()])[0] if each != INPUTS]
        if any(self.shadows.of(x).blank for x in results.values()):
            self.outside = self.outside or "no torch operation has filled the result"
        self.dtypes = [x.dtype for x in results.values()]
        super().finish(results)


def _is_right_beside_operands(call: Call, errors: Any, given: dict[int, Any], limit: float) -> bool:
    """Whether an elementwise kernel is within `limit` float32 roundings of each element's largest operand."""
    if torch.Tag.pointwise not in call.func.tags or not call.operands:
        return False
    sizes = functools.reduce(torch.maximum, (given[id(x)].abs().double() for x in call.operands))
    return bool((errors.abs() <= limit * unit(torch.float32) * sizes).all())


def _latitude(call: Call) -> str:
    if call.name in ("sort", "topk") and call.operands[0].ndim:
        dim = call.named.get("dim", -1)
        return (
            "orders equal values"
            if (widened(call.operands[0]).sort(dim).values.diff(dim=dim) == 0).any()
            else ""
        )
    if Trait.NOT_UNIQUE in call.traits:
        return "has several right results"
    return "draws random numbers" if call.is_random else ""


def _nonfinite_made(call: Call | None, got: Any, want: Any, given: dict[int, Any]) -> str:
    if is_finite(got):
        return ""
    if (fresh := ~got.isfinite() & want.isfinite()).any():
        return "overflow" if got[fresh].isinf().any() else "NaN"
    if call is None:
        return ""
    numbers = [torch.tensor(x, dtype=torch.float64) for x in leaves(call.named) if type(x) is float]
    before = [given[id(x)] for x in call.operands] + numbers
    if got.isnan().any() and not any(x.isnan().any() for x in before):
        return "NaN"
    makes_mask = call.name.startswith("log") and all(((x == 0) | (x == 1)).all() for x in before)
    return "infinity" if all(map(is_finite, before)) and not makes_mask else ""
