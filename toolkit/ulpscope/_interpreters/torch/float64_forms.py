"""Float64 forms of the fused kernels that torch has only in narrower formats."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch

_ATTENTION = re.compile(r"_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?$")


class Unmeasured(Exception):
    """The operation has no float64 form. The message says why."""


def _attention(named: dict[str, Any]) -> Any:
    """Fused kernels on a GPU have no float64 form, so torch is left to choose one that has."""
    query, key, value = named["query"], named["key"], named["value"]
    if named.get("dropout_p"):
        raise Unmeasured("it draws random numbers")
    if (groups := query.shape[-3] // key.shape[-3]) > 1:
        key, value = key.repeat_interleave(groups, -3), value.repeat_interleave(groups, -3)
    mask = named.get("attn_mask", named.get("attn_bias"))
    if causal := named.get("is_causal", False) and mask is not None:
        future = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=key.device).triu(1)
        mask = torch.where(future, -math.inf, mask)
    options = {"is_causal": named.get("is_causal", False) and not causal, "scale": named.get("scale")}
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, **options)


def _lstm(named: dict[str, Any]) -> Any:
    """One direction of one layer, which is what oneDNN's kernel runs."""
    x, state = named["input"], [named[key].reshape(1, -1, named["hidden_size"]) for key in ("hx_", "cx_")]
    weights = [named[f"weight{i}"] for i in range(4 if named["has_biases"] else 2)]
    axes = [0] * named["reverse"]
    y, h, c = torch.lstm(x.flip(axes), state, weights, named["has_biases"], 1, 0.0, False, False, False)
    return y.flip(axes), h.reshape(named["hx_"].shape), c.reshape(named["cx_"].shape)


def _grouped(named: dict[str, Any]) -> Any:
    """Each expert's rows times its matrix."""
    x, matrices, ends = named["self"], named["mat2"], named.get("offs")
    if (
        ends is None
        or (x.ndim, matrices.ndim) != (2, 3)
        or ends[-1] != len(x)
        or named.get("bias") is not None
    ):
        raise Unmeasured("it has no float64 form")
    return torch.cat([*map(torch.mm, x.tensor_split(ends[:-1].tolist()), matrices)])


def form_of(name: str) -> Callable[[dict[str, Any]], Any] | None:
    """It takes the operator's arguments by name."""
    return (
        _attention
        if _ATTENTION.match(name)
        else {"mkldnn_rnn_layer": _lstm, "_grouped_mm": _grouped}.get(name)
    )
