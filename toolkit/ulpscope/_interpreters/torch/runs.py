"""Runs a function under watch, as often as needed, from the same state and leaving that state as it was."""

import contextlib
import dataclasses
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ulpscope._common.errors import UlpscopeError
from ulpscope._interpreters.key import Key

from .calls import Call
from .places import Places
from .promotion import ESCAPES, Mode, in_parts, is_composite, uncompiled
from .shadows import Twins, is_dense, whole, widened

_MAX_DEPTH = 32
# They copy the values of tensors, or of lists of them, without an operation that could be followed.
_COPYING = {"tensor", "as_tensor", "asarray", "new_tensor", "__deepcopy__"}
# One model must not run twice at once, as it could from a widget.
_LOCK = threading.RLock()


def labelled(value: Any, numbers: bool = False, label: str = "", depth: int = 0) -> dict[str, Any]:
    """The tensors of a nested value, by labels such as `[0]['logits']`. A cache object is passed over."""
    if depth > _MAX_DEPTH:
        raise UlpscopeError(f"The inputs or the result nest more than {_MAX_DEPTH} deep.")
    if isinstance(value, torch.Tensor):
        return {label: value}
    if numbers and isinstance(value, int | float | complex | np.generic | np.ndarray):
        # Within a result, a plain integer is a count or a flag.
        counts = (array := np.array(value)).dtype.kind in ("fc" if depth and not array.ndim else "biufc")
        return {label: torch.as_tensor(array)} if counts else {}
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = ((each.name, getattr(value, each.name)) for each in dataclasses.fields(value))
    parts = (labelled(each, numbers, f"{label}[{key!r}]", depth + 1) for key, each in items)
    return {key: x for part in parts for key, x in part.items()}


def changed(value: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """`value` with `change` applied to its tensors and arrays."""
    if depth > _MAX_DEPTH:
        raise UlpscopeError(f"The inputs or the result nest more than {_MAX_DEPTH} deep.")
    if isinstance(value, torch.Tensor | np.ndarray):
        return change(value)
    if isinstance(value, list | tuple):
        items = [changed(each, change, depth + 1) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        named = {key: changed(each, change, depth + 1) for key, each in value.items()}
        return type(value)(**named) if dataclasses.is_dataclass(value) else named
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and labelled(value):
        fields = (each.name for each in dataclasses.fields(value) if each.init)
        return dataclasses.replace(
            value, **{k: changed(getattr(value, k), change, depth + 1) for k in fields}
        )
    return value


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For arithmetic of our own within a run."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


class Stop(BaseException):
    """Ends a run that has shown what it was for. The function's own handlers must not catch it."""


class Run(Mode):
    """Names each operation, and undoes its writes to tensors that existed before."""

    def __init__(self) -> None:
        super().__init__()
        self.twins, self.counts = Twins(), Counter[tuple[str, str, str]]()
        self.made: weakref.WeakSet[Any] = weakref.WeakSet()
        self._saved: dict[Any, tuple[Any, Any]] = {}
        self.labels: list[str] = []
        self.here: Callable[[], tuple[str, str]] = lambda: ("", "")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_composite(func):
            return in_parts(self, func, args, kwargs or {})
        if func.namespace in ("profiler", "prim"):
            return func(*args, **kwargs or {})
        with torch._C.DisableTorchFunction():
            call = Call(func, args, kwargs or {})
            for tensor in filter(is_dense, call.written):
                if (storage := tensor.untyped_storage()) not in self.made and storage not in self._saved:
                    self._saved[storage] = (row := whole(tensor, torch.uint8)), row.clone()
            place = (*self.here(), call.op)
            self.counts[place] += 1
            result = self.step(call, (*place, self.counts[place]))
            if not call.is_view or call.name == "lift_fresh":
                fresh = (x for x in call.results if not any(x is each for each in call.written))
                self.made.update(x.untyped_storage() for x in fresh if is_dense(x))
            return result

    def step(self, call: Call, key: Key) -> Any:
        return call.run()

    def leaves(self, name: str, tensor: Any) -> Any:
        """Values are about to leave torch through the method `name`. Returns the tensor to take them from."""
        return tensor

    def called(self) -> None:
        """The function calls into torch."""

    def outputs(self, results: list[Any]) -> list[Any]:
        return [widened(each.detach()) for each in results]

    def restore(self) -> None:
        for row, saved in self._saved.values():
            row.copy_(saved)
        self._saved.clear()


class _Escapes(TorchFunctionMode):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.run.called()
        if ((name := getattr(func, "__name__", "")) in ESCAPES or name == "tolist") and is_dense(args[0]):
            with unwatched():
                args = (self.run.leaves(name, args[0]), *args[1:])
        elif name in _COPYING:
            with unwatched():
                given = [x for x in args if isinstance(x, list | tuple) or name == "__deepcopy__"]
                for tensor in filter(is_dense, labelled(given).values()):
                    self.run.leaves("tolist", tensor)
        return func(*args, **kwargs or {})


def autocasts() -> dict[str, Any]:
    """The dtype that autocast has on each device where it is on."""
    if not torch._C._is_any_autocast_enabled():
        return {}
    return {
        each: torch.get_autocast_dtype(each) for each in ("cpu", "cuda") if torch.is_autocast_enabled(each)
    }


class Subject:
    """A function with its inputs, and the random state and autocast setting that it was given under."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> None:
        self.function, self.args, self.kwargs, self.name = function, args, kwargs, name
        self.places, self.autocast = Places(function), autocasts()
        self.inputs = list(labelled((args, kwargs)).values())
        # A graph for the backward pass keeps every step's result alive, so it is built only on demand.
        self.differentiates = any(each.requires_grad for each in self.inputs)
        self._gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
        self._states = torch.get_rng_state(), [torch.cuda.get_rng_state(each) for each in self._gpus]

    @contextlib.contextmanager
    def _setting(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for context in (
                _LOCK,
                uncompiled(),
                torch.random.fork_rng(self._gpus),
                torch.inference_mode(False),
            ):
                stack.enter_context(context)
            stack.enter_context(torch.set_grad_enabled(self.differentiates))
            for module, _ in self.places.paths.values():
                for weight in module.parameters(recurse=False):
                    stack.callback(setattr, weight, "grad", weight.grad)
            for device in {*self.autocast, *autocasts()}:
                dtype = self.autocast.get(device)
                stack.enter_context(torch.autocast(device, dtype, dtype is not None, cache_enabled=False))
            torch.set_rng_state(self._states[0])
            torch.cuda.set_rng_state_all(self._states[1])
            yield

    def run(self, run: Run) -> list[Any]:
        """The function's results as `run.outputs` reads them. A run that stops early has none."""
        top = sys._getframe()
        run.here = lambda: self.places.here(top)
        try:
            with self._setting():
                # Aliases keep the caller's shapes and gradients out of the function's reach.
                args, kwargs = changed((self.args, self.kwargs), _alias)
                with _Escapes(run), run:
                    result = self.function(*args, **kwargs)
            results = labelled(result, numbers=True)
            run.labels = list(results)
            with torch.no_grad():
                return run.outputs([x if is_dense(x) else _dense(x) for x in results.values()])
        except Stop:
            return []
        finally:
            run.here = lambda: ("", "")
            with torch.inference_mode():
                run.restore()


def _alias(tensor: Any) -> Any:
    if tensor.requires_grad and not tensor.is_leaf:
        return tensor.detach().requires_grad_().clone()
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _dense(tensor: Any) -> Any:
    if tensor.is_nested:
        return tensor.to_padded_tensor(0)
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
