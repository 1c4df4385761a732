"""Repeats a finished call in float64. Fused kernels that torch has only in narrower formats get a form."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

from ulpscope._arrays.formats import as_dtype
from ulpscope._interpreters.watch import Watch

from .calls import Call, all_results, mapped, tensors
from .promotion import call_wide
from .shadows import is_float, span, wide_dtype


class NoFloat64Form(Exception):
    """The call cannot be repeated in float64. The message says why."""


def _attention(call: Call, named: dict[str, Any]) -> Any:
    """Fused kernels on a GPU have no float64 form, so torch is left to choose one that has."""
    query, key, value = named["query"], named["key"], named["value"]
    if named.get("dropout_p"):
        raise NoFloat64Form("it draws random numbers")
    if (groups := query.shape[-3] // key.shape[-3]) > 1:
        key, value = key.repeat_interleave(groups, -3), value.repeat_interleave(groups, -3)
    mask, causal = named.get("attn_mask", named.get("attn_bias")), named.get("is_causal", False)
    if causal and mask is not None:
        future = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=key.device).triu(1)
        mask, causal = torch.where(future, -math.inf, mask), False
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(query, key, value, mask, is_causal=causal, scale=named.get("scale"))


def _lstm(call: Call, named: dict[str, Any]) -> Any:
    """One direction of one layer, which is what oneDNN's kernel runs."""
    x, state = named["input"], [named[key].reshape(1, -1, named["hidden_size"]) for key in ("hx_", "cx_")]
    weights = [named[f"weight{i}"] for i in range(4 if named["has_biases"] else 2)]
    axes = [0] if named["reverse"] else []
    y, h, c = torch.lstm(x.flip(axes), state, weights, named["has_biases"], 1, 0.0, False, False, False)
    return y.flip(axes), h.reshape(named["hx_"].shape), c.reshape(named["cx_"].shape)


def _grouped_product(call: Call, named: dict[str, Any]) -> Any:
    """Each expert's rows times its matrix."""
    x, matrices, ends = named["self"], named["mat2"], named.get("offs")
    is_by_rows = ends is not None and (x.ndim, matrices.ndim) == (2, 3) and ends[-1] == len(x)
    if not is_by_rows or named.get("bias") is not None:
        raise NoFloat64Form("it has no float64 form")
    return torch.cat([*map(torch.mm, x.tensor_split(named["offs"][:-1].tolist()), matrices)])


def _dropout(call: Call, named: dict[str, Any]) -> Any:
    """With the mask that the real call drew."""
    kept = 1 - named["p"] if named["train"] is not False else 1
    return named["input"] * call.results[1] / (kept or 1)


def _nan_to_num(call: Call, named: dict[str, Any]) -> Any:
    """With the limits of the real call's format."""
    info = torch.finfo(call.operands[0].dtype)
    limits = {"nan": 0.0, "posinf": info.max, "neginf": info.min}
    given = {key: named[key] for key in limits if named.get(key) is not None}
    return named["self"].nan_to_num(**limits | given)


_KERNELS = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
_FORMS = {f"_scaled_dot_product_{kernel}": _attention for kernel in _KERNELS} | {
    "mkldnn_rnn_layer": _lstm,
    "_grouped_mm": _grouped_product,
    "native_dropout": _dropout,
    "nan_to_num": _nan_to_num,
}


def is_repeatable(call: Call) -> bool:
    return not call.is_random or call.name in _FORMS


def _format_of(call: Call, default: Any) -> Any:
    dtype = next((each.dtype for each in call.operands if each.is_floating_point()), default)
    return as_dtype(dtype if dtype.itemsize > 1 else torch.bfloat16)


def _overlap(written: list[Any]) -> bool:
    spans = sorted((x.data_ptr(), x.data_ptr() + span(x) * x.element_size()) for x in written if x.numel())
    return any(first[1] > second[0] for first, second in itertools.pairwise(spans))


def _promoted_kernel(call: Call, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Enter a custom kernel, so that the casts within it are widened too."""
    device = torch._C._dispatch_key_for_device(call.given[0].device.type)
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, device))
    watch = Watch("torch", _format_of(call, torch.float32))
    with torch._C._EnableTorchFunction():
        result = call_wide(functools.partial(call.func.redispatch, keys), args, kwargs, watch)
    if watch.is_random:
        raise NoFloat64Form("it draws random numbers")
    call.is_opaque |= not watch.thorough
    return result


def _evaluate(call: Call, named: dict[str, Any]) -> Any:
    if form := _FORMS.get(call.name.rstrip("_")):
        return form(call, named)
    if "half_to_float" in named:
        named["half_to_float"] = False
    if call.results and is_float(call.results[0]) and not any(map(is_float, call.operands)):
        call.force_wide_result(named, call.results[0].dtype)
    args, kwargs = call.split(named)
    if call.is_custom and call.given:
        return _promoted_kernel(call, args, kwargs)
    try:
        return call.func(*args, **kwargs)
    except RuntimeError:
        if call.func not in decomposition_table:
            raise
        return decomposition_table[call.func](*args, **kwargs)


def in_float64(
    call: Call, values: dict[int, Any], number: Callable[[float], float] = float
) -> tuple[Any, list[Any]]:
    """What the call returns, and the counterparts of its `results`, for these `values` by tensor id."""
    if len(call.written) > 1 and _overlap(call.written):
        raise NoFloat64Form("it writes to tensors that overlap")
    widen = functools.partial(call.widen, lambda x: values[id(x)], _format_of(call, torch.float64), number)
    named = mapped(call.named, widen)
    for key in call.written_names:
        named[key] = mapped(named.get(key), lambda x: None if x is None else x.clone())
    try:
        returned = _evaluate(call, named)
    except NoFloat64Form:
        raise
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise NoFloat64Form(f"it fails in float64: {first_line[:120]}") from None
    found = all_results(returned, tensors([named[key] for key in call.written_names]))
    if any(i >= len(found) or found[i].dtype != wide_dtype(found[i].dtype) for i in call.judged):
        raise NoFloat64Form("it gives no float64 result for float64 inputs")
    return returned, found
