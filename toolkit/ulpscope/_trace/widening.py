"""A rerun in which chosen steps work in float64.

The function still sees its own dtypes, so it takes the same path. A widened step hands its unrounded result
to the next widened one through the twins, and the rounded result to everything else.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ulpscope._interpreters.key import Key
from ulpscope._interpreters.torch.bits import Bits
from ulpscope._interpreters.torch.calls import Call
from ulpscope._interpreters.torch.float64_forms import Unmeasured
from ulpscope._interpreters.torch.runs import Run, Stop
from ulpscope._interpreters.torch.shadows import is_dense, is_float, put, real_dtype, whole, widened

from .scores import shaken, unit

# A larger tensor is shaken anew at each use, to spare a second copy of the weights.
_KEPT = 2**20


class Shake(NamedTuple):
    """Moves what the widened steps read from elsewhere by the relative `amount`, or less if it is finer."""

    amount: float
    seed: int
    is_fine: Callable[[Key], bool]
    # Without autocast, an input or a weight in a wider format is as good as that format.
    autocast: bool


class Widened(Run):
    """`seen` gets the unrounded results: those of the step `until`, where the run then ends, or the last."""

    def __init__(
        self, chosen: Callable[[Key], bool], shake: Shake | None = None, until: Key | None = None
    ) -> None:
        super().__init__()
        self.chosen, self.shake, self.until = chosen, shake, until
        self.bits, self.rng = Bits(self.twins), np.random.default_rng(shake.seed if shake else 0)
        self._fine: weakref.WeakSet[Any] = weakref.WeakSet()
        self.path: list[Key] = []
        self.seen: list[Any] = []
        self.shown: Any = None

    def _read(self, tensor: Any) -> Any:
        if not self.shake or not is_float(tensor) or self.twins.has(tensor):
            return self.twins.read(tensor)
        storage, amount = tensor.untyped_storage(), self.shake.amount
        amount = min(amount, unit(torch.float32)) if storage in self._fine else amount
        if storage not in self.made and not self.shake.autocast:
            amount = min(amount, unit(tensor.dtype))
        if storage.nbytes() > _KEPT * tensor.element_size():
            return shaken(widened(tensor), amount, np.random.default_rng([self.shake.seed, tensor.numel()]))
        self.twins.keep(tensor, shaken(widened(whole(tensor, real_dtype(tensor))), amount, self.rng))
        return self.twins.read(tensor)

    def step(self, call: Call, key: Key) -> Any:
        self.path.append(key)
        chosen = self.chosen(key) and call.is_dense
        active = chosen and not (call.is_view or call.is_blank or call.is_random)
        active = active and (any(map(is_float, call.given)) or not call.is_copy)
        with torch.no_grad():
            given = {id(x): self._read(x) for x in call.given} if active else {}
        result = call.run()
        with torch.no_grad():
            results = [call.results[i] for i in call.judged] or call.results[:1]
            if call.is_dense and (rebuilt := self.bits.rebuilt(call)):
                results = [rebuilt.tensor]
                self._store(results, [rebuilt.twin] if chosen and rebuilt.origin is not None else [])
            elif not call.is_view:
                returned, wide = self._wide(call, given) if active else (None, [])
                self._store(call.results, wide)
                if self.shake and call.is_dense:
                    mark = self._fine.update if self.shake.is_fine(key) else self._fine.difference_update
                    mark([x.untyped_storage() for x in call.results])
                result = result if call.results or returned is None else returned
            if key == self.until:
                self.seen = [self.twins.read(x).clone() for x in results]
                self.shown = next(iter(results), None)
                raise Stop
        return result

    @staticmethod
    def _wide(call: Call, given: dict[int, Any]) -> tuple[Any, list[Any]]:
        if call.results and not any(map(is_float, call.given + call.results)):
            return None, []
        try:
            returned, wide = call.wide(lambda x: given[id(x)])
        except Unmeasured:
            return None, []
        shown = call.judged or [0][: len(call.results)]
        return returned, wide if all(call.results[i].shape == wide[i].shape for i in shown) else []

    def _store(self, results: list[Any], wide: list[Any]) -> None:
        for place, tensor in enumerate(results):
            if place < len(wide) and is_dense(tensor) and wide[place].shape == tensor.shape:
                put(tensor, wide[place])
                if is_float(tensor):
                    self.twins.write(tensor, wide[place])
            elif self.twins.has(tensor):
                self.twins.write(tensor, widened(tensor))

    def leaves(self, name: str, tensor: Any) -> Any:
        if name == "tolist":
            return self.twins.read(tensor)
        self.twins.expose(tensor)
        return tensor

    def outputs(self, results: list[Any]) -> list[Any]:
        self.seen = [self.twins.read(x.detach()).clone() for x in results]
        return super().outputs(results)
