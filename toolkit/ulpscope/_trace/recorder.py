"""The traced run: each operation is run for real, in float64 on the same inputs, and on their twins."""

import math
import re
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ulpscope._interpreters.key import Key
from ulpscope._interpreters.torch.bits import Bits
from ulpscope._interpreters.torch.calls import Call, leaves
from ulpscope._interpreters.torch.float64_forms import Unmeasured
from ulpscope._interpreters.torch.runs import Run, Subject, autocasts, unwatched
from ulpscope._interpreters.torch.shadows import is_dense, is_float, widened
from ulpscope._verdict.thresholds import FAULT_FACTOR

from .scores import (
    Gap,
    Scores,
    Yardstick,
    cut_off,
    gap,
    is_finite,
    largest_ulp,
    settled,
    shaken,
    sound_score,
    unit,
    worst_of,
)

# As a parent, the function's own inputs.
INPUTS = -1
_JUMPS = re.compile(r"(floor|ceil|round|trunc|sign|sgn|frac|remainder|fmod|floor_divide|heaviside)_?$|fake_q")
_CASTS = {"_to_copy", "copy_", "arange"}
_UNMEASURED = Scores(math.nan, math.nan, math.nan)


class Fork(NamedTuple):
    """A line past which the twins are not the promoted run, and how a shape differs there, if one does."""

    source: str
    reshaped: str = ""


@dataclass(slots=True)
class Row:
    """What is kept of a step. It holds no tensor."""

    index: int
    key: Key
    inputs: tuple[tuple[Any, tuple[int, ...]], ...]
    parents: tuple[int, ...]
    # It depends on floating-point inputs or weights, as a table or a mask does not.
    varies: bool
    is_view: bool
    # It reads a weight, or a constant that was rounded before the run saw it.
    reads_weights: bool = False
    dtype: Any = None
    shape: tuple[int, ...] = ()
    scores: Scores = Scores()  # noqa: RUF009
    limit: float = math.inf
    max_ulp: float = 0.0
    added: Gap = Gap()  # noqa: RUF009
    carried: Gap = Gap()  # noqa: RUF009
    checksum: float = 0.0
    # The evidence of a truncating store.
    cut: str = ""
    # "overflow", "NaN" or "infinity", if it makes one from inputs that hold none.
    born: str = ""
    # Its result holds NaN or infinity.
    broken: bool = False
    # The promoted result is too large or too small for its dtype, wholly or in part.
    unfit: bool = False
    underflows: bool = False
    # It casts whole numbers to floats; it makes floats from bits; its result jumps; it has one right result.
    from_integers: bool = False
    from_bits: bool = False
    jumps: bool = False
    is_unique: bool = True
    # Why an error made here would go unseen.
    blind: str = ""

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and (self.dtype.is_floating_point or self.dtype.is_complex)


def checksum(tensor: Any) -> float:
    """It follows the signs too, and never cancels."""
    values = tensor.to(torch.promote_types(tensor.dtype, torch.float64))
    return float(values.abs().add_(values.real, alpha=0.5).nan_to_num_(0, 0, 0).sum())


class Recorder(Run):
    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.rows: list[Row] = []
        self.bits, self.rng = Bits(self.twins), np.random.default_rng(0)
        # The step that last wrote to each storage.
        self._writers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._weights: weakref.WeakSet[Any] = weakref.WeakSet()
        self._blanks: weakref.WeakSet[Any] = weakref.WeakSet()
        for tensor in filter(is_dense, subject.inputs):
            if is_float(tensor):
                self._writers[tensor.untyped_storage()] = INPUTS
        # How many elements of each dtype the weights have, and the autocast settings that modules ran under.
        self.weights: dict[Any, int] = {}
        self.autocasts: set[Any] = set()
        self._autocast = None
        # The steps whose values reach the result, or Python.
        self.ends: list[int] = []
        self.exits: set[int] = set()
        self.fork: Fork | None = None
        self.escape = ""
        self.dtypes: list[Any] = []
        self.promoted: list[Any] = []

    def called(self) -> None:
        self._autocast = next(iter(autocasts().values()), None)

    def _parents(self, tensors: list[Any]) -> tuple[tuple[int, ...], bool]:
        parents, varies = set(), False
        for tensor in filter(is_dense, tensors):
            if (storage := tensor.untyped_storage()) in self._writers:
                parents.add(writer := self._writers[storage])
                varies |= writer == INPUTS or self.rows[writer].varies
            elif is_float(tensor) and storage not in self.made:
                varies = True
                if storage not in self._weights:
                    self._weights.add(storage)
                    size = storage.nbytes() // tensor.element_size()
                    self.weights[tensor.dtype] = self.weights.get(tensor.dtype, 0) + size
        return tuple(sorted(parents)), varies

    def step(self, call: Call, key: Key) -> Any:
        inputs = tuple((x.dtype, () if x.is_nested else tuple(x.shape)) for x in call.operands)
        # Writing to a part of a storage leaves the rest as its last writer made it.
        read = [] if call.name == "lift_fresh" else call.operands + call.written
        row = Row(len(self.rows), key, inputs, *self._parents(read), call.is_view, is_unique=call.is_unique)
        floats = (x for x in call.operands if is_float(x) and is_dense(x))
        row.reads_weights = any(x.untyped_storage() not in self._writers for x in floats)
        passive = call.is_view or call.is_blank or not call.is_dense
        exact = not any(map(self.twins.has, call.operands))
        with torch.no_grad():
            skipped = passive or (exact and call.is_copy and not call.written)
            given = {} if skipped else {id(x): widened(x) for x in call.given}
        result = call.run()
        if key[0] and not passive:
            self.autocasts.add(self._autocast)
        with torch.no_grad():
            if call.results:
                self._describe(row, call.results[next(iter(call.judged), 0)])
            self._follow(call, row, given, result, exact)
        self.rows.append(row)
        if not row.is_view:
            self._writers.update({x.untyped_storage(): row.index for x in filter(is_dense, call.results)})
        return result

    @staticmethod
    def _describe(row: Row, tensor: Any) -> None:
        row.dtype, row.shape = tensor.dtype, () if tensor.is_nested else tuple(tensor.shape)

    def _follow(self, call: Call, row: Row, given: dict[int, Any], result: Any, exact: bool) -> None:
        if not call.is_dense:
            row.scores, row.blind = _UNMEASURED, "it works on sparse, nested, quantized or subclassed tensors"
            self._unfollowed(call, row)
            return
        self._watch_blanks(call, row)
        if rebuilt := self.bits.rebuilt(call):
            self._describe(row, rebuilt.tensor)
            row.is_view = False
            self._writers[rebuilt.tensor.untyped_storage()] = row.index
            if rebuilt.origin is None:
                row.scores, row.blind = _UNMEASURED, "it builds floats from bits" * row.varies
                return
            row.from_bits = True
            self._score(row, None, [(rebuilt.tensor, rebuilt.origin)], given)
            self._carry(row, [rebuilt.tensor], [rebuilt.twin], [0])
        elif call.is_view:
            self._viewed(call, row)
        elif call.is_random:
            self._unfollowed(call, row)
            self._taken(call)
        elif not call.is_blank and (given or not call.given):
            try:
                self._measure(call, row, given, result, exact)
            except Unmeasured as why:
                row.scores, row.blind = _UNMEASURED, str(why)
                self._unfollowed(call, row)
                self._taken(call)
        if not call.is_view and not call.is_blank:
            row.broken = not all(map(is_finite, call.results[:1]))

    def _watch_blanks(self, call: Call, row: Row) -> None:
        """A kernel of the user's own writes to an empty tensor without torch's knowledge."""
        if call.is_blank:
            self._blanks.update(x.untyped_storage() for x in call.results if is_float(x) and x.numel())
        elif not call.is_view:
            self._blanks.difference_update([x.untyped_storage() for x in call.written])
            if any(x.untyped_storage() in self._blanks for x in call.operands) and "norm" not in call.name:
                row.blind = "it reads a tensor that no torch operation has filled"

    def _unfollowed(self, call: Call, row: Row) -> None:
        """The twins end here, so only a promoted rerun can show what becomes of their error."""
        if any(map(self.twins.has, call.operands)):
            self._forked(row.key[1])

    def _taken(self, call: Call) -> None:
        """The real results are taken as exact."""
        for tensor in filter(self.twins.has, call.results):
            self.twins.write(tensor, widened(tensor))

    def _viewed(self, call: Call, row: Row) -> None:
        if not call.results or not self.twins.has(view := call.results[0]):
            return
        writer = self.rows[row.parents[-1]] if row.parents and row.parents[-1] != INPUTS else None
        if writer and math.prod(writer.shape) == view.numel():
            row.carried = writer.carried
        else:
            row.carried = gap(widened(view), self.twins.read(view), view.dtype)

    def _measure(self, call: Call, row: Row, given: dict[int, Any], result: Any, exact: bool) -> None:
        if exact and not any(map(is_float, call.given + call.results)):
            self._taken(call)
            return
        returned, local = call.wide(lambda x: given[id(x)])
        if all(x.shape == y.shape for x, y in zip(call.results, local, strict=False)):
            self._score(row, call, [(call.results[i], local[i]) for i in call.judged], given)
        promoted = local
        if not exact:
            try:
                returned, promoted = call.wide(
                    lambda x: self.twins.read(x) if self.twins.has(x) else given[id(x)]
                )
            except Unmeasured:
                self._forked(row.key[1])
        if any(x.shape != y.shape for x, y in zip(call.results, promoted, strict=False)):
            self._forked(row.key[1], f"{row.key[2]} gives another shape in the promoted run")
            self._taken(call)
            return
        if not call.results:
            self.exits.update(row.parents)
            if returned != result and result == result:
                self._forked(row.key[1])
        self._carry(row, call.results, promoted, call.judged or [0][: len(call.results)])
        row.jumps = bool(_JUMPS.match(call.name) or call.named.get("rounding_mode")) or not row.is_float
        if not call.thorough and not row.blind:
            row.blind = "its kernel works outside torch, where a narrow step cannot be widened"
        row.from_integers = call.name in _CASTS and not any(map(is_float, call.operands))

    def _forked(self, source: str, reshaped: str = "") -> None:
        if not self.fork or (reshaped and not self.fork.reshaped):
            self.fork = Fork(source, reshaped)

    def _score(
        self, row: Row, call: Call | None, pairs: list[tuple[Any, Any]], given: dict[int, Any]
    ) -> None:
        """Of the results and their references on the same inputs."""
        for place, (tensor, want) in enumerate(pairs):
            got, dtype = widened(tensor), tensor.dtype
            row.born = row.born or _born(call, got, want, given)
            if dtype == want.dtype and not row.from_bits and not (call and call.is_custom):
                row.scores, row.max_ulp = _UNMEASURED, math.nan
                continue
            if got.equal(want):
                continue
            stick = Yardstick(got, want, dtype, unit(dtype))
            row.limit = sound_score(dtype, call.terms if call else 1)
            if call and "upsample" in call.name:  # its positions are rounded to float32
                row.limit += max(call.operands[0].shape[2:]) * 4 * unit(torch.float32) / unit(dtype)
            scores = stick.scores()
            if call and scores.strict > 1:
                scores = self._probed(call, call.judged[place], stick, given, row.limit)
            row.scores = Scores(*map(max, row.scores, scores))
            row.max_ulp = max(row.max_ulp, ulps := largest_ulp(stick, dtype))
            row.added = worst_of([row.added, gap(got, want, dtype)])
            row.cut = row.cut or (cut_off(got, want, dtype) if 0.75 < ulps < 4 else "")
            if stick.sizes.numel() and stick.sizes.min() < (tiny := torch.finfo(dtype).tiny):
                coarse = stick.errors > stick.sizes * (FAULT_FACTOR * row.limit * unit(dtype))
                row.underflows |= bool((coarse & (stick.sizes < tiny) & (stick.sizes > 0)).any())

    def _probed(
        self, call: Call, place: int, stick: Yardstick, given: dict[int, Any], limit: float
    ) -> Scores:
        if (spread := call.product_spread(lambda x: given[id(x)])) is not None:
            stick.add(spread * unit(call.results[place].dtype))
            return stick.scores()
        amount = unit(call.results[place].dtype)

        def number(x: float) -> float:
            return x if x.is_integer() else x * (1 + amount * self.rng.uniform(-1, 1))

        def probe() -> Any:
            moved = {key: shaken(x, amount, self.rng) for key, x in given.items()}
            return call.wide(lambda x: moved[id(x)], number)[1][place]

        # Probes steady the estimate where many values meet. A pointwise result needs few.
        most = 4 if torch.Tag.pointwise in call.func.tags and len(call.operands) == 1 else 16
        return settled(
            stick,
            probe,
            lambda scores: scores.strict <= 1 or (stick.probes > 0 and scores.strict <= limit / 2),
            most,
        )

    def _carry(self, row: Row, results: list[Any], promoted: list[Any], shown: list[int]) -> None:
        gaps = []
        for place, (tensor, twin) in enumerate(zip(results, promoted, strict=False)):
            if tensor.shape != twin.shape:
                continue
            got = widened(tensor)
            differs = not got.equal(twin.to(got.dtype))
            if differs or self.twins.has(tensor):
                self.twins.write(tensor, twin)
            if place in shown[:1]:
                row.checksum = checksum(got)
            if differs and place in shown:
                gaps.append(gap(got, twin, tensor.dtype))
                if is_float(tensor):
                    info, peak = torch.finfo(tensor.dtype), float(twin.abs().nan_to_num_(0, 0).max())
                    row.unfit |= peak > info.max or 0 < peak < info.tiny
        row.carried = worst_of(gaps)

    def leaves(self, name: str, tensor: Any) -> Any:
        parents, varies = self._parents([tensor])
        self.exits.update(parents)
        if self.twins.has(tensor) and not self.twins.read(tensor).equal(widened(tensor)):
            self._forked(self.here()[1])
        if name != "tolist":
            self.twins.expose(tensor)
            if varies and is_float(tensor):
                self.escape = self.escape or f"values leave torch through {name}() at {self.here()[1]}"
        return tensor

    def outputs(self, results: list[Any]) -> list[Any]:
        with unwatched():
            self.ends = [each for x in results for each in self._parents([x])[0] if each != INPUTS]
            if any(x.untyped_storage() in self._blanks for x in results):
                self.escape = self.escape or "no torch operation has filled the result"
            self.dtypes = [x.dtype for x in results]
            self.promoted = [self.twins.read(x.detach()).clone() for x in results]
        return super().outputs(results)


def _born(call: Call | None, got: Any, want: Any, given: dict[int, Any]) -> str:
    if is_finite(got):
        return ""
    if (fresh := ~got.isfinite() & want.isfinite()).any():
        return "overflow" if got[fresh].isinf().any() else "NaN"
    if call is None:
        return ""
    numbers = [
        torch.tensor(x, dtype=torch.float64) for x in leaves([*call.named.values()]) if type(x) is float
    ]
    before = [given[id(x)] for x in call.operands] + numbers
    if got.isnan().any() and not any(x.isnan().any() for x in before):
        return "NaN"
    makes_mask = call.name.startswith("log") and all(((x == 0) | (x == 1)).all() for x in before)
    return "infinity" if all(map(is_finite, before)) and not makes_mask else ""
