"""Hands each operation of a torch function to a handler."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ulpscope._interpreters.traits import Trait, traits_of
from ulpscope._sides.writes import eagerly

from .calls import Call, tensors
from .shadows import Shadows

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_BACKWARD_PASSES = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)
BACKWARD_NAMES = {each.__name__ for each in _BACKWARD_PASSES}


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For a handler's own arithmetic, which is no part of the function."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


class Handler:
    """Runs a function as it is. A subclass overrides what it wants to observe or change."""

    def __init__(self) -> None:
        self.shadows = Shadows()

    def function(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The function calls torch's Python API, which leads to any number of operations."""
        return func(*args, **kwargs)

    def operation(self, call: Call) -> Any:
        return call.run()

    def escape(self, name: str, tensor: Any, exposed: bool) -> Any:
        """The tensor's values are about to leave torch through `name`. Return the tensor to take them from.

        If it is `exposed`, other code can write to its memory from now on.
        """
        return tensor

    def interpret(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with eagerly(), _FunctionMode(self), OperationMode(self):
            return function(*args, **kwargs)


class _FunctionMode(TorchFunctionMode):
    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self.handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        traits = traits_of("torch", name)
        if (exposed := Trait.EXPOSES in traits) or name == "tolist":
            with unwatched():
                args = (self.handler.escape(name, args[0], exposed), *args[1:])
        elif Trait.COPIES_OUT in traits:
            copied = args[:1] if name == "__deepcopy__" else [x for x in args if isinstance(x, list | tuple)]
            with unwatched():
                for tensor in tensors(copied):
                    self.handler.escape(name, tensor, False)
        elif func in _BACKWARD_PASSES:
            with self._in_custom_backwards(tensors(args[0])):
                return self.handler.function(name, func, args, kwargs or {})
        return self.handler.function(name, func, args, kwargs or {})

    @contextlib.contextmanager
    def _in_custom_backwards(self, outputs: list[Any]) -> Iterator[None]:
        """torch switches a function mode off for a whole backward pass, including the user's code in it."""

        def switch_on(_: Any) -> None:
            self.__enter__()  # autograd restores the modes after each node

        waiting, seen = [x.grad_fn for x in outputs], {None}
        with contextlib.ExitStack() as hooks:
            while waiting:
                if (node := waiting.pop()) not in seen:
                    seen.add(node)
                    waiting += [parent for parent, _ in node.next_functions]
                    if isinstance(node, torch.autograd.function.BackwardCFunction):
                        hooks.enter_context(node.register_prehook(switch_on))
            yield


@functools.cache
def _is_composite(func: Any) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return func.namespace == "aten" and bool(has_kernel(func.name(), _COMPOSITE))


class OperationMode(TorchDispatchMode):
    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self.handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Skipping torch's compiler would import it, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode and in decompositions, a composite operator arrives whole. Handle its parts.
        if _is_composite(func):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if func.namespace in ("profiler", "prim"):
            return func(*args, **kwargs)
        return self.handler.operation(Call(func, args, kwargs))
