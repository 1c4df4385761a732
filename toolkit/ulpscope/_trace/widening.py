"""A rerun in which chosen steps work in float64.

The function still sees its own dtypes, so it takes the same path. A widened step hands its unrounded result
to the next widened one through the shadows, and the rounded result to everything else.
"""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np
import torch

from ulpscope._interpreters.torch.calls import Call
from ulpscope._interpreters.torch.float64 import NoFloat64Form, in_float64, is_repeatable
from ulpscope._interpreters.torch.places import StepKey
from ulpscope._interpreters.torch.runs import EndRun, Stepper
from ulpscope._interpreters.torch.shadows import is_dense, is_float, put, whole, widened
from ulpscope._interpreters.traits import Trait

from .scores import perturbed, unit

# A larger tensor is perturbed anew at each use, to spare a second copy of the weights.
_KEPT = 2**20


class Perturbation(NamedTuple):
    """Moves what the widened steps read from elsewhere by the relative `amount`."""

    amount: float
    seed: int
    # The results of these steps move by no more than a float32 rounding.
    fine: Container[StepKey]
    # Without autocast, an input or a weight in a wider format is as accurate as that format.
    autocast: bool


class Widened(Stepper):
    """With `until`, the run ends at that step. `last` then has its result, and `last_wide` the shadow."""

    def __init__(
        self,
        widens: Callable[[StepKey], bool] = lambda key: False,
        noise: Perturbation | None = None,
        until: StepKey | None = None,
    ) -> None:
        super().__init__()
        self.widens, self.noise, self.until = widens, noise, until
        self.rng = np.random.default_rng(noise.seed if noise else 0)
        self.path: list[StepKey] = []
        self.last: Any = None
        self.last_wide: Any = None

    def _read(self, tensor: Any) -> Any:
        if not self.noise or not is_float(tensor) or self.shadows.has(tensor):
            return self.shadows.read(tensor)
        shadow, dtype = self.shadows.of(tensor), tensor.dtype.to_real()
        amount = min(self.noise.amount, unit(torch.float32)) if shadow.fine else self.noise.amount
        if not shadow.made and not self.noise.autocast:
            amount = min(amount, unit(dtype))
        if tensor.untyped_storage().nbytes() > _KEPT * tensor.element_size():
            rng = np.random.default_rng([self.noise.seed, tensor.numel()])
            return perturbed(widened(tensor), amount, rng)
        shadow.rows = {dtype: perturbed(widened(whole(tensor, dtype)), amount, self.rng)}
        return self.shadows.read(tensor)

    def step(self, call: Call, key: StepKey) -> Any:
        self.path.append(key)
        chosen = self.widens(key) and call.is_dense
        active = chosen and not (call.is_view or call.is_blank) and is_repeatable(call)
        active = active and (any(map(is_float, call.given)) or Trait.COPIES not in call.traits)
        with torch.no_grad():
            given = {id(x): self._read(x) for x in call.given} if active else {}
        returned = call.run()
        with torch.no_grad():
            results = [call.results[i] for i in call.judged] or call.results
            if call.is_dense and (rebuilt := self.bits.rebuilt(call)):
                results = [rebuilt.tensor]
                self._store(results, [rebuilt.shadow] if chosen and rebuilt.origin is not None else [])
            elif not call.is_view:
                number, wide = _in_float64(call, given) if active else (None, [])
                self._store(call.results, wide)
                returned = returned if call.results or number is None else number
                if self.noise and call.is_dense:
                    for x in call.results:
                        self.shadows.of(x).fine = key in self.noise.fine
            if key == self.until:
                if results:
                    self.last, self.last_wide = results[0], self.shadows.read(results[0]).clone()
                raise EndRun
        return returned

    def _store(self, results: list[Any], wide: list[Any]) -> None:
        for place, tensor in enumerate(results):
            if place < len(wide) and is_dense(tensor) and wide[place].shape == tensor.shape:
                put(tensor, wide[place])
                if is_float(tensor):
                    self.shadows.write(tensor, wide[place])
            else:
                self.shadows.reset(tensor)

    def escape(self, name: str, tensor: Any, exposed: bool) -> Any:
        if exposed:
            self.shadows.expose(tensor)
        return self.shadows.read(tensor) if not exposed and self.shadows.has(tensor) else tensor


def _in_float64(call: Call, given: dict[int, Any]) -> tuple[Any, list[Any]]:
    """Like `in_float64`, but with no results where the real ones have to stand."""
    if call.results and not any(map(is_float, call.given + call.results)):
        return None, []
    try:
        returned, wide = in_float64(call, given)
    except NoFloat64Form:
        return None, []
    judged = call.judged or [0][: len(call.results)]
    return returned, wide if all(call.results[i].shape == wide[i].shape for i in judged) else []
