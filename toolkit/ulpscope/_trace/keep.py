"""Runs one module in float32. The search calls this very code, and the user gets a copy of it to paste."""

import copy
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def keep_in_float32(
    model: Any, name: str, result_dtype: Any, source: Any, device: str, *aliases: str
) -> None:
    def cast(value: Any, dtype: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, value)

    def forward(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device, enabled=False):
            return cast(plain(*cast(args, torch.float32), **cast(kwargs, torch.float32)), result_dtype)

    module = copy.deepcopy(source.get_submodule(name)).float()  # a copy, since weights may be tied
    plain, module.forward = module.forward, forward
    for path in (name, *aliases):
        model.set_submodule(path, module)
