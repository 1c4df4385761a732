"""The handler that takes fused operations apart, and rounds each part to the format of their operands."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table

from ulpscope._interpreters.traits import Trait

from .calls import Call, tensors
from .interpreter import Handler, OperationMode

_SINGLE_STEPS = Trait.KEEPS_RELATIVE_ERROR | Trait.ADDS | Trait.COPIES | Trait.CASTS | Trait.FILLS


class Stepwise(Handler):
    # The 16-bit dtype of the operands of the torch function that is running, if they have one.
    _narrow: Any = None

    def function(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        dtypes = {x.dtype for x in tensors([args, kwargs]) if x.is_floating_point()}
        self._narrow = dtypes.pop() if dtypes in ({torch.float16}, {torch.bfloat16}) else None
        return func(*args, **kwargs)

    def operation(self, call: Call) -> Any:
        if call.is_view or call.is_mutable:
            return call.run()
        is_fused = call.func in decomposition_table and not call.traits & _SINGLE_STEPS
        if is_fused and call.func.namespace == "aten" and call.operands:
            with OperationMode(self), torch._C.DisableTorchFunction():
                if (parts := decomposition_table[call.func](*call.args, **call.kwargs)) is not NotImplemented:
                    return parts
        result = call.run()
        if self._narrow and isinstance(result, torch.Tensor) and result.dtype == torch.float32:
            rounded = result.to(self._narrow).float()
            return torch.where(rounded.isfinite(), rounded, result)
        return result


def call_stepwise(function: Callable[..., Any], inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    return Stepwise().interpret(function, *inputs, **keywords)
