"""The handler that records a torch function on a tape, with its fused operations taken apart.

The function runs once, in its own dtypes. Only the tape is run in float64.
"""

import functools
import math
import operator
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table

from ulpscope._arrays.convert import to_array
from ulpscope._arrays.formats import FLOATS
from ulpscope._common.errors import NoReference
from ulpscope._interpreters.tape import ARITHMETIC, Tape, TapeSlot, as_wide, constant_names, user_line
from ulpscope._interpreters.traits import Trait

from .calls import Call, leaves, mapped, tensors
from .interpreter import Handler, OperationMode, unwatched
from .shadows import wide_dtype

_FUSED = re.compile(
    r"_norm|softmax|loss|entropy|logsumexp|_backward|masked_index_put"
    r"|^(add(mm|mv|cmul|cdiv)|baddbmm|gelu|silu|glu|softplus)$"
)
_RENAMED = {"mm": "matmul", "bmm": "matmul", "mv": "matmul", "dot": "matmul", "amax": "max", "amin": "min"}
# For each operator that adds at indices, the one that stores there, and its number of further arguments.
_STORES: dict[str, tuple[Any, int]] = {
    "index_put": (torch.ops.aten.index_put, 2),
    "index_add": (torch.index_copy, 3),
    "scatter_add": (torch.scatter, 3),
}


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float,
    enable_gqa: bool = False,
) -> Any:
    """torch's own decomposition splits `scale` into two roots, and no edit of one would be a kernel's bug."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * scale
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None:
        scores = scores + attn_mask if attn_mask.is_floating_point() else scores.where(attn_mask, -math.inf)
    return torch.dropout(scores.softmax(-1), dropout_p, True).to(value.dtype) @ value


def _without_sizes(named: dict[str, Any]) -> dict[str, Any]:
    """The arguments that may name a constant or a weight."""
    return {key: x for key, x in named.items() if type(x) is not int and key != "self"}


def _in_float64(func: Any, arguments: Any, *values: Any) -> Any:
    """Call `func` on the CPU, with `values` for the tensors and floats among the recorded `arguments`."""
    waiting = iter(values)

    def filled(x: Any) -> Any:
        if type(x) in (TapeSlot, float):
            value = next(waiting)
            return torch.from_numpy(np.asarray(value)) if type(x) is TapeSlot else value
        return wide_dtype(x) if type(x) is torch.dtype else "cpu" if type(x) is torch.device else x

    args, kwargs = mapped(arguments, filled)
    result = func(*args, **kwargs)
    arrays = [as_wide(x.numpy()) for x in tensors(result)]
    return arrays[0] if torch.is_tensor(result) else arrays


def _overwriting(call: Call) -> Callable[..., Any] | None:
    """For an operator that adds terms at indices, one in which only an index's last term counts."""
    name = call.name.strip("_").removeprefix("unsafe_")
    if name not in _STORES or (name == "index_put" and not call.named.get("accumulate")):
        return None
    store, count = _STORES[name]

    def run(base: Any, *rest: Any, alpha: float = 1) -> Any:
        total = base + alpha * store(torch.zeros_like(base), *rest[:count])
        return base.copy_(total) if call.is_mutable else total

    return run


class TapeRecorder(Handler):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape
        # For each storage, the slot of each view of it. Autograd and `.data` make new objects for one view.
        self._slots: weakref.WeakKeyDictionary[Any, dict[Any, TapeSlot]] = weakref.WeakKeyDictionary()
        # The variables in the user's line, then the arguments of its call and of each fused operation.
        self._scopes: list[dict[str, Any]] = [{}]

    def _views(self, x: Any) -> tuple[dict[Any, TapeSlot], Any]:
        return self._slots.setdefault(x.untyped_storage(), {}), (x.storage_offset(), x.shape, x.stride())

    def bind(self, x: Any, slot: TapeSlot) -> None:
        views, key = self._views(x)
        views[key] = slot

    def slot(self, x: Any) -> Any:
        """A tensor that no step made is a constant, such as a weight. Other values stay as they are."""
        if not torch.is_tensor(x):
            return x
        views, key = self._views(x)
        if key not in views:
            names = [name for scope in self._scopes for name, value in scope.items() if value is x]
            with unwatched():
                views[key] = self.tape.constant(to_array(x), *names[:1])
        return views[key]

    def function(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.tape.context["place"], variables = user_line()
        if name == "scaled_dot_product_attention":
            func = _attention
            if kwargs.get("scale") is None:
                kwargs = kwargs | {"scale": tensors([args, kwargs])[0].shape[-1] ** -0.5}
        named = kwargs
        if name == "rms_norm":  # it is composite, so no operation has its arguments
            named = dict(zip(("weight", "eps"), args[2:], strict=False)) | kwargs
            if named.get("eps") is None:
                named["eps"] = torch.finfo(torch.promote_types(args[0].dtype, torch.float32)).eps
        self._scopes = [variables, _without_sizes(named)]
        return func(*args, **kwargs)

    def operation(self, call: Call) -> Any:
        if call.is_random or call.is_custom or call.func is torch.ops.aten.view.dtype:
            raise NoReference(f"{call.op} cannot be run again in float64")
        if (parts := self._parts(call)) is not None:
            self._scopes.append(_without_sizes(call.named) if _FUSED.search(call.name) else {})
            with OperationMode(self):
                result = parts()
            self._scopes.pop()
            if result is not NotImplemented:
                return result
        # torch leaves out an argument that has its default, such as leaky_relu's slope.
        defaults = {x.name: x.default_value for x in call.func._schema.arguments}
        options = {key: call.named.get(key, x) for key, x in defaults.items() if type(x) is float}
        omitted = {key: x for key, x in options.items() if key not in call.named}
        args, kwargs = mapped((call.args, omitted | call.kwargs), self.slot)
        result = call.run()
        if call.results:
            form = FLOATS.get(str(call.results[0].dtype).removeprefix("torch."), FLOATS["float64"])
            self.tape.context |= {"form": form, "names": constant_names(options, *self._scopes)}
            for x, slot in zip(call.results, self._recorded(call, args, kwargs), strict=True):
                self.bind(x, slot)
                self.tape.elements += 0 if call.is_view else x.numel()
        return result

    def _parts(self, call: Call) -> Callable[[], Any] | None:
        """A function that does the operation's work in simpler operations, if there are any."""
        args, kwargs, named = call.args, call.kwargs, call.named
        if re.search("[^_]_$", call.name) and torch.Tag.pointwise in call.func.tags:
            return lambda: args[0].copy_(getattr(torch.ops.aten, call.name[:-1])(*args, **kwargs))
        if call.name in ("add", "sub") and named.get("alpha", 1) != 1:
            return lambda: call.func(args[0], args[1] * named["alpha"])
        if call.name == "rsub" and "alpha" not in named:
            return lambda: torch.ops.aten.sub(args[1], args[0])
        if call.name == "lerp":
            return lambda: args[0] + (args[1] - args[0]) * args[2]
        if call.name == "var_mean":
            axes, keepdim = named.get("dim"), named.get("keepdim", False)
            return lambda: (torch.var(*args, **kwargs), args[0].mean(axes, keepdim))
        if call.name in ("tril", "triu") and args[0].is_floating_point():
            return lambda: args[0].where(call.func(torch.ones_like(args[0], dtype=torch.bool), *args[1:]), 0)
        if _FUSED.search(call.name) and call.func in decomposition_table:
            return lambda: decomposition_table[call.func](*args, **kwargs)
        return None

    def _recorded(self, call: Call, args: Any, kwargs: dict[str, Any]) -> Sequence[TapeSlot]:
        tape, func, result, name = self.tape, call.func, call.results[0], _RENAMED.get(call.name, call.name)
        named, is_float = call.named, result.is_floating_point()
        if is_float and torch.Tag.pointwise in func.tags:
            args = [float(x) if type(x) is int else x for x in args]
        is_alone = len(self._views(result)[0]) == 1  # so no other view can see a write
        if is_float and name == "copy_" and is_alone and call.args[1].shape == result.shape:
            name, args = "_to_copy", args[1:]
        if is_float and name == "_to_copy":
            return [tape.cast(args[0], tape.context["form"])]
        if name == "mul" and args[1] == 1.0 and type(args[1]) is float and len(self._scopes) > 2:
            return [tape.cast(args[0], tape.form)]  # such as addmm's alpha, which the user did not write
        if is_float and name in ARITHMETIC and not named.get("rounding_mode"):
            return [tape.arithmetic(name, *args[:2])]
        if is_float and name in ("sum", "mean", "var", "std", "max", "min") and len(call.results) == 1:
            correction = 0 if name == "mean" else named.get("correction", 1)
            shape, axes, keepdim = call.args[0].shape, named.get("dim") or None, named.get("keepdim", False)
            return [tape.reduce(name, args[0], shape, axes, keepdim, correction)]
        if name == "as_strided":  # decompositions reshape with it; a tape keeps no other layout
            if not (result.is_contiguous() and call.args[0].is_contiguous()):
                raise NoReference("it depends on the layout of a tensor")
            name = "view"
        if name in ("view", "_unsafe_view"):
            return [tape.add("reshape", np.reshape, args[0], tuple(result.shape), moves=True)]
        tape.writes |= call.is_mutable
        moves = call.is_view or call.is_mutable or bool(call.traits & (Trait.COPIES | Trait.FILLS))
        values = [x for x in leaves([args, kwargs]) if type(x) in (TapeSlot, float)]
        run, overwriting = functools.partial(_in_float64, func, (args, kwargs)), _overwriting(call)
        if overwriting:
            overwriting = functools.partial(_in_float64, overwriting, (args, kwargs))
        slot = tape.add(name, run, *values, moves=moves, overwriting=overwriting)
        if len(call.results) == 1 and not str(func._schema.returns[0].type).startswith("List"):
            return [slot]
        return [tape.add("item", operator.getitem, slot, i, moves=True) for i in range(len(call.results))]


def call_recorded(function: Callable[[Sequence[Any]], Any], arguments: Sequence[Any], tape: Tape) -> TapeSlot:
    """Add the steps of `function(arguments)` to the tape, and return the slot of its result."""
    recorder = TapeRecorder(tape)
    for i, x in enumerate(arguments):
        if torch.is_tensor(x):
            recorder.bind(x, TapeSlot(i))
    return recorder.slot(recorder.interpret(function, arguments))
