"""A call's arguments by name. One that the translation never reads must have its default."""

import ast
import functools
from collections.abc import Mapping
from typing import Any

from ulpscope._arrays.formats import DTYPES
from ulpscope._common.errors import UlpscopeError

from .grammar import ApiCall, Tensor, dtype_name, written

_MOST_AXES = 9


def _plain(value: Any) -> Any:
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def _is_literal(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_literal, value))
    return value is None or isinstance(value, int | float | complex | str)


@functools.cache
def _parameters(signature: str) -> tuple[list[str], dict[str, Any]]:
    """The positional names, and the defaults. Names after "*" are keywords only."""
    positional = [part.partition("=")[0] for part in signature.partition("*")[0].split()]
    pairs = (part.split("=") for part in f"name=None out=None {signature}".split() if "=" in part)
    return positional, {name: ast.literal_eval(text) for name, text in pairs}


class Arguments:
    """`signature` is Paddle's, as in "x axis=None * dtype=None"."""

    def __init__(self, call: ApiCall, signature: str, changes: Mapping[str, Any]) -> None:
        positional, self.defaults = _parameters(signature)
        # Paddle's functions end with `name`, which only labels the result.
        positional = list(dict.fromkeys([*positional, "name"]))
        if len(call.args) > len(positional):
            known = len(positional)
            raise UlpscopeError(f"it has {len(call.args)} positional arguments, and {known} are known")
        self.api, self.positional, self.read = call.api, positional[: len(call.args)], {"name"}
        self.given = dict(zip(positional, call.args, strict=False))
        for name, value in call.kwargs.items():
            if name in self.given:
                raise UlpscopeError(f"{name:.40}= is given twice")
            if name not in (*positional, *self.defaults):
                raise UlpscopeError(f"{name:.40}= is not understood")
            self.given[name] = value
        if missing := [name for name in positional if name not in self.given | self.defaults]:
            raise UlpscopeError(f"the argument {missing[0]} is missing")
        self.given |= changes
        if not isinstance(self.given.get("name"), str | None):
            raise self.refusal("name")

    def refusal(self, name: str, why: str = "") -> UlpscopeError:
        text = f"{name}={written(self.raw(name)):.60} is not covered"
        return UlpscopeError(f"{text}: {why}" if why else text)

    def raw(self, name: str) -> Any:
        return self.given.get(name, self.defaults.get(name))

    def __getitem__(self, name: str) -> Any:
        """A number, string, None or tuple of them."""
        self.read.add(name)
        if not _is_literal(value := self.raw(name)):
            raise self.refusal(name)
        return _plain(value)

    def among(self, name: str, *allowed: Any) -> Any:
        if (value := self[name]) not in allowed:
            raise self.refusal(name)
        return allowed[allowed.index(value)]

    def flag(self, name: str) -> bool:
        return self.among(name, False, True)

    def number(self, name: str, low: float, high: float) -> Any:
        if not isinstance(value := self[name], int | float) or not low <= value <= high:
            raise self.refusal(name)
        return value

    def present(self, *names: str) -> list[str]:
        return [name for name in names if self.raw(name) is not None]

    def tensor(self, name: str) -> Tensor:
        self.read.add(name)
        if not isinstance(value := self.raw(name), Tensor):
            raise self.refusal(name, "it has to be a tensor")
        if value.dtype not in DTYPES:
            raise UlpscopeError(f"the dtype {value.dtype!r:.40} of {name} is not known")
        if value.is_contiguous is not True or value.strides is not None:
            raise UlpscopeError(f"{name} has strides of its own, and only contiguous tensors are run")
        if len(value.shape) > _MOST_AXES or not all(0 <= n < 2**63 for n in value.shape):
            raise UlpscopeError(f"{name} has a shape that no Paddle tensor has")
        return value

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.given.items() if isinstance(value, Tensor)}

    def finish(self) -> None:
        for name, value in self.given.items():
            is_default = name in self.defaults and _plain(value) == self.defaults[name]
            keeps_dtype = name == "dtype" and {dtype_name(value)} == {x.dtype for x in self.tensors.values()}
            if not (name in self.read or is_default or keeps_dtype):
                raise self.refusal(name)
