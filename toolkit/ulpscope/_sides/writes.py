"""Finds out which large torch tensors a run writes to, without copying the others."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def eagerly() -> Any:
    """A context in which torch.compile is switched off, since compiled code hides its operations."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()


def _storage(value: Any) -> Any:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return value.untyped_storage() if is_plain else None


class _CopyOnWrite(TorchDispatchMode):
    def __init__(self, tensors: Sequence[Any]) -> None:
        super().__init__()
        self.written: list[Any] = []
        self.copies: list[tuple[Any, Any]] = []
        self._by_storage = defaultdict(list)
        for tensor in tensors:
            self._by_storage[_storage(tensor)].append(tensor)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Skipping torch's compiler would import it, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for i, parameter in enumerate(func._schema.arguments if func._schema.is_mutable else ()):
            if parameter.alias_info and parameter.alias_info.is_write:
                given = args[i] if i < len(args) else (kwargs or {}).get(parameter.name)
                for storage in map(_storage, tree_leaves(given)):
                    if storage is not None and storage in self._by_storage:
                        self.written += self._by_storage.pop(storage)
                        self.copies.append((storage, storage.clone()))
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def undoing_writes(tensors: Sequence[Any]) -> Iterator[list[Any]]:
    """Gives a list, which gains those of `tensors` that are written to. Their values are put back."""
    mode = _CopyOnWrite(tensors)
    try:
        with eagerly(), mode:
            yield mode.written
    finally:
        for storage, copy in mode.copies:
            storage.copy_(copy)
