"""Quantised tensors in a promoted run, where their dequantised values count as exact."""

import functools
from typing import Any

import torch

from ulpscope._arrays.formats import DTYPES, is_code
from ulpscope._arrays.frameworks.torch_codes import can_dequantise, dequantised


class Dequantised(torch.Tensor):
    """Float64 values in place of a quantised tensor."""

    def dequantize(self, *_: Any, **__: Any) -> Any:
        return self.as_subclass(torch.Tensor)


@functools.cache
def is_code_dtype(dtype: Any) -> bool:
    """Whether its tensors keep their bits, which the function decodes."""
    name = str(dtype).removeprefix("torch.").removesuffix("_x2")
    return name in DTYPES and is_code(DTYPES[name])


def _refuse_scaled_activations(tensor: Any) -> None:
    if getattr(tensor, "act_pre_scale", None) is not None:
        raise NotImplementedError(f"its {type(tensor).__name__} also scales the activations")


def wide_values(tensor: Any) -> Any:
    _refuse_scaled_activations(tensor)
    return dequantised(tensor).double()


def standing_for(own: Any, wide: Any) -> Any:
    """What a promoted run gets in place of the argument `own`, whose values `wide` has in float64."""
    if not isinstance(own, torch.Tensor):
        return wide
    if not can_dequantise(own):
        return own if is_code_dtype(own.dtype) else wide
    _refuse_scaled_activations(own)
    values = wide.as_subclass(Dequantised)
    vars(values).update(vars(own))  # its codes, scales and block size
    return values
