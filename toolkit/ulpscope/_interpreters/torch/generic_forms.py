"""Which of ATen's operations only move elements, only compare them, or are linear, and how to run those."""

import re
from typing import Any

import numpy as np
import torch

from ulpscope._arrays.formats import Array
from ulpscope._interpreters.exact_arithmetic import Budget, wholes
from ulpscope._interpreters.generic_forms import bilinear, linear, moved, selected

from .calls import Call, mapped, tensors
from .shadows import is_float

_MOVES = """
cat stack clone index index_select gather embedding flip roll repeat constant_pad_nd tril triu diag_embed
masked_fill masked_select masked_scatter where index_put index_fill index_copy scatter slice_scatter put
select_scatter diagonal_scatter take fill zero im2col pixel_shuffle select_backward slice_backward
(reflection|replication)_pad.d _?upsample_nearest(_exact)?.d _unsafe_index_put
"""
_SELECTIONS = "kthvalue mode cumm(ax|in) nanmedian _?unique.* fm(ax|in) adaptive_max_pool.d"
_SUMS = r"(_adaptive_)?avg_pool.d.* _?upsample_.* \w+_pad.d_backward _embedding_bag(_forward_only)? index_add"
# These accumulate in the way that their argument `reduce` or `accumulate` says.
_SCATTERS = "(scatter|index|segment)_reduce scatter put (_unsafe_)?index_put"
_INDICES = ("index", "indices", "mask", "condition", "offsets", "lengths")
# Python numbers under these names are elements too.
_ELEMENTS = ("value", "other", "self", "initial")
_BAG_MAXIMUM = 2  # ATen's code for embedding_bag's mode="max".


def _is_among(name: str, patterns: str) -> bool:
    return bool(re.fullmatch("|".join(patterns.split()), name))


def by_class(call: Call, named: dict[str, Any], balls: dict[str, Any], budget: Budget) -> Any:
    """The balls of the call's results. None if the operation is of no such class."""
    name, how = call.name.rstrip("_"), named.get("reduce") or named.get("accumulate")
    if not _is_among(name, f"{_MOVES} {_SELECTIONS} {_SUMS} {_SCATTERS} convolution.*"):
        return None
    given = dict(named)
    operands: list[Any] = []

    def index(value: Any, real: Any) -> Any:
        if isinstance(real, list | tuple):
            return list(map(index, value, real))
        return None if real is None else torch.from_numpy(wholes(value)).to(real.dtype)

    keys = [key for key, x in named.items() if tensors(x) or (key in _ELEMENTS and x is not None)]
    for key in keys:
        if key in _INDICES:
            given[key] = index(balls[key], named[key])
        else:
            mapped(balls[key], operands.append)

    def run(*numbers: Array, **changed: Any) -> list[Array]:
        rest = iter(numbers)

        def number(real: Any) -> Any:
            return torch.tensor(next(rest)) if isinstance(real, torch.Tensor) else float(next(rest))

        arguments = given | {key: mapped(named[key], number) for key in keys if key not in _INDICES} | changed
        return [x.numpy() for x in tensors(call.func(**arguments))]

    if name == "convolution":
        x, weight, *bias = operands
        zeros = [np.zeros(each.shape) for each in bias]
        y = bilinear(lambda a, b: run(a, b, *zeros)[0], x, weight, budget)
        return y + bias[0].reshape(-1, *[1] * (y.ndim - 2)) if bias else y
    if name == "convolution_backward":
        dy, x, weight = operands
        zeros, every = [np.zeros(x.shape), np.zeros(weight.shape)], {"output_mask": [True, True, False]}
        parts = (
            lambda: bilinear(lambda a, b: run(a, zeros[0], b, **every)[0], dy, weight, budget),
            lambda: bilinear(lambda a, b: run(a, b, zeros[1], **every)[1], dy, x, budget),
            lambda: dy.sum((0, *range(2, dy.ndim))),
        )
        return [part() for part, wanted in zip(parts, named["output_mask"], strict=True) if wanted]
    if name.startswith("_embedding_bag") and named.get("mode") == _BAG_MAXIMUM:
        return selected(run, operands)[:1]
    if named.get("per_sample_weights") is not None and operands[0].size >= operands[1].size:
        return bilinear(lambda *x: run(*x)[0], operands[0], operands[1], budget)
    if _is_among(name, _SELECTIONS) or how in ("amax", "amin", "max", "min"):
        return selected(run, operands)
    if not how and _is_among(name, _MOVES):
        return moved(run, operands)
    if how in ("prod", "multiply"):
        # The same operation that adds shows the factors of each result.
        adding = "add" if how == "multiply" else "mean"
        return linear(lambda *x: run(*x, reduce=adding)[0], operands, budget, as_product=True)
    if (how == "mean" or _is_among(name, _SUMS)) and not is_float(call.results[0]):
        return None  # each rounds an integer quotient in its own way
    if spatial := re.fullmatch(r".*(avg_pool|upsample_[a-z]+)(\d)d(_aa)?", name):
        batch = operands[0].shape[: -int(spatial[2])]
        return linear(lambda plane: run(plane[None, None])[0][0, 0], operands, budget, batch=batch)
    return linear(lambda *x: run(*x)[0], operands, budget)
