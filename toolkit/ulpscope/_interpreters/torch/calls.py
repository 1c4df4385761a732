"""One call of an ATen or custom operator."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ulpscope._interpreters.traits import Trait, traits_of
from ulpscope._interpreters.watch import compared

from .shadows import is_dense, is_float, wide_dtype

# These traits excuse an operation from checks, so a custom operator's name is not trusted for them.
_ATEN_ONLY = Trait.BLANK | Trait.COPIES | Trait.SHAPE_ONLY | Trait.EXTRA_RESULTS | Trait.NOT_UNIQUE
_NESTED = (list, tuple, dict)
# The position of the only result that has no free signs, bases or pivots.
_UNIQUE = {"_linalg_svd": 1, "_linalg_eigh": 0, "_linalg_det": 0, "_linalg_slogdet": 1, "_linalg_solve_ex": 0}


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each leaf of some arguments. It is much faster than torch's pytrees."""
    if type(value) is dict:
        return {key: mapped(each, change) for key, each in value.items()}
    if type(value) in _NESTED:
        return type(value)([mapped(x, change) if type(x) in _NESTED else change(x) for x in value])
    return change(value)


def leaves(value: Any) -> list[Any]:
    found, waiting = [], [value]
    while waiting:
        if isinstance(each := waiting.pop(), _NESTED):
            waiting += reversed(each.values() if isinstance(each, dict) else each)
        else:
            found.append(each)
    return found


def tensors(value: Any) -> list[Any]:
    return [each for each in leaves(value) if isinstance(each, torch.Tensor)]


def all_results(returned: Any, written: list[Any]) -> list[Any]:
    """The tensors that an operator returned, then the others that it wrote to."""
    found = tensors(returned)
    return found + [each for each in written if not any(each is other for other in found)]


class OpInfo:
    """What is the same for every call of an operator."""

    def __init__(self, func: Any) -> None:
        self.func, self.name = func, func.overloadpacket.__name__
        self.op = f"{func.namespace}.{self.name}"
        self.is_custom = func.namespace not in ("aten", "prims")
        self.traits = traits_of("torch", self.name)
        if self.is_custom:
            self.traits &= ~_ATEN_ONLY
        self.is_view = func.is_view or Trait.VIEW in self.traits or torch.Tag.inplace_view in func.tags
        self.is_blank, self.is_mutable = Trait.BLANK in self.traits, func._schema.is_mutable
        self.is_seeded = torch.Tag.nondeterministic_seeded in func.tags
        self.is_random = self.is_seeded and Trait.MAY_DRAW in self.traits
        schema = func._schema.arguments
        self.parameters = [each.name for each in schema]
        written = [each.name for each in schema if each.alias_info and each.alias_info.is_write]
        self._written = [] if self.is_view else written
        self._unread = [each.name for each in schema if each.is_out]
        if self.is_blank or Trait.SHAPE_ONLY in self.traits:
            self._unread.append("self")


_info_of = functools.cache(OpInfo)


class Call(OpInfo):
    def __init__(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        vars(self).update(vars(_info_of(func)))  # reading a schema takes longer than most operations
        self.args, self.kwargs = args, kwargs
        self.results: list[Any] = []
        # Set when a custom kernel turns out to compute outside torch, where it cannot be widened.
        self.is_opaque = False

    @functools.cached_property
    def named(self) -> dict[str, Any]:
        return dict(zip(self.parameters, self.args, strict=False)) | self.kwargs

    @functools.cached_property
    def given(self) -> list[Any]:
        return tensors(self.named)

    @property
    def written_names(self) -> list[str]:
        if "batch_norm" in self.name and self.named.get("training"):  # its schema leaves them out
            return list(dict.fromkeys([*self._written, "running_mean", "running_var"]))
        return self._written

    @functools.cached_property
    def written(self) -> list[Any]:
        return tensors([self.named.get(key) for key in self.written_names])

    @functools.cached_property
    def operands(self) -> list[Any]:
        """The tensors whose values it reads."""
        return tensors([value for key, value in self.named.items() if key not in self._unread])

    @property
    def is_dense(self) -> bool:
        return all(map(is_dense, self.given + self.results))

    @property
    def judged(self) -> list[int]:
        """The positions of the results that can be held to a reference."""
        if self.name in _UNIQUE:
            return [_UNIQUE[self.name]]
        if Trait.NOT_UNIQUE in self.traits:
            return []
        places = [i for i, each in enumerate(self.results) if is_float(each)]
        return places[:1] if Trait.EXTRA_RESULTS in self.traits else places

    def run(self) -> Any:
        returned = self.func(*self.args, **self.kwargs)
        self.results = all_results(returned, self.written)
        return returned

    def split(self, named: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Arguments by name, as the positional and keyword arguments of a call like this one."""
        keywords = dict(named)
        return [keywords.pop(key) for key in self.parameters[: len(self.args)]], keywords

    def widen(self, read: Callable[[Any], Any], dtype: np.dtype, number: Any, value: Any) -> Any:
        """One argument for a float64 call of a function that works in `dtype`.

        A tensor becomes `read` of it, and a float `number` of it.
        """
        if isinstance(value, torch.Tensor):
            return read(value)
        if type(value) is float:
            return number(compared(self.name, value, dtype))
        return wide_dtype(value) if type(value) is torch.dtype else value

    def force_wide_result(self, named: dict[str, Any], narrow: Any) -> None:
        """Change arguments for which a factory or a quotient of integers falls back on the dtype `narrow`."""
        if "dtype" in self.parameters:
            named["dtype"] = wide_dtype(narrow)
        elif self.operands and not self.is_custom and not any(map(is_float, self.operands)):
            first = next(key for key, value in named.items() if isinstance(value, torch.Tensor))
            named[first] = named[first].double()
