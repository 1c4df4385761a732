"""Follows floats that a traced function takes apart into bits and rebuilds, as hand-written casts do."""

from typing import Any, NamedTuple

import torch

from .calls import Call
from .shadows import Shadows, is_float, widened

_CAST_RTOL = 0.25  # A cast that keeps only two bits of the fraction moves a value by less than this.


class Rebuilt(NamedTuple):
    tensor: Any
    # The values that it was cut from, and their shadow. Both are None if it is not a cast.
    origin: Any = None
    shadow: Any = None


class Bits:
    def __init__(self, shadows: Shadows) -> None:
        self.shadows = shadows
        self._last: Rebuilt | None = None

    def rebuilt(self, call: Call) -> Rebuilt | None:
        """The floats that this finished call made from bits, if it did."""
        last, tensor = self._last, None
        if call.func is torch.ops.aten.view.dtype and call.args[0].dtype != call.args[1]:
            source, result = call.args[0], call.results[0]
            if is_float(result):
                tensor = result
            elif is_float(source):
                self._last = Rebuilt(source, widened(source), self.shadows.read(source).clone())
        elif last and not any(map(is_float, call.written)):
            storage = last.tensor.untyped_storage()
            tensor = last.tensor if any(x.untyped_storage() is storage for x in call.written) else None
        if tensor is None:
            return None
        if last and last.origin.shape == tensor.shape and last.tensor.is_complex() == tensor.is_complex():
            tiny = torch.finfo(tensor.dtype).tiny
            if torch.allclose(widened(tensor), last.origin, _CAST_RTOL, tiny, equal_nan=True):
                return last._replace(tensor=tensor)
        self.shadows.of(tensor).rows.clear()
        return Rebuilt(tensor)
