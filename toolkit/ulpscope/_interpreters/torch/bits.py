"""Floats that are taken apart into bits and put together again, as hand-written casts do."""

from typing import Any, NamedTuple

import torch

from .calls import Call
from .shadows import Twins, is_float, widened


class Rebuilt(NamedTuple):
    tensor: Any
    # The values that it was cut from and their twins, or None if it is something else than a cast.
    origin: Any
    twin: Any


class Bits:
    def __init__(self, twins: Twins) -> None:
        self.twins = twins
        self._last: Rebuilt | None = None

    def rebuilt(self, call: Call) -> Rebuilt | None:
        """The floats that this finished call made from bits, if it did."""
        last, tensor = self._last, None
        if call.func is torch.ops.aten.view.dtype and call.args[0].dtype != call.args[1]:
            source, result = call.args[0], call.results[0]
            if is_float(result):
                tensor = result
            elif is_float(source):
                self._last = Rebuilt(source, widened(source), self.twins.read(source).clone())
        elif last and not any(map(is_float, call.written)):
            storage = last.tensor.untyped_storage()
            tensor = last.tensor if any(x.untyped_storage() is storage for x in call.written) else None
        if tensor is None:
            return None
        if last and last.origin.shape == tensor.shape and last.tensor.is_complex() == tensor.is_complex():
            tiny = torch.finfo(tensor.dtype).tiny
            if torch.allclose(widened(tensor), last.origin, 0.25, tiny, equal_nan=True):
                return last._replace(tensor=tensor)
        self.twins.drop(tensor)
        return Rebuilt(tensor, None, None)
