"""Runs a function that is written for Apple's MPS on the CPU, since MPS has no float64."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .calls import mapped
from .interpreter import unwatched


class OnCpu(TorchFunctionMode):
    """Each tensor on MPS, such as a weight, is replaced by one copy on the CPU. The tensor itself stays."""

    def __init__(self) -> None:
        super().__init__()
        # The original is kept so that its id is not reused.
        self._copies: dict[int, tuple[Any, Any]] = {}

    def moved(self, value: Any) -> Any:
        if isinstance(value, torch.device | str):
            return "cpu" if str(value).partition(":")[0] == "mps" else value
        with unwatched():
            if not isinstance(value, torch.Tensor) or not value.is_mps:
                return value
            if id(value) not in self._copies:
                self._copies[id(value)] = value, value.detach().cpu().requires_grad_(value.requires_grad)
        return self._copies[id(value)][1]

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def on_cpu(*inputs: Any, **keywords: Any) -> Any:
            with self:
                return function(*inputs, **keywords)

        return on_cpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*mapped(args, self.moved), **mapped(kwargs or {}, self.moved))
