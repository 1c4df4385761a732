"""Runs a function step by step, as often as a trace needs, without changing any state."""

import contextlib
import dataclasses
import functools
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from ulpscope._common.errors import UlpscopeError

from .bits import Bits
from .calls import Call
from .interpreter import Handler
from .places import Places, StepKey
from .shadows import is_dense, whole, widened

_MAX_DEPTH = 32
# One model must not run twice at once, as it could from a widget.
_LOCK = threading.RLock()


def _check_depth(depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise UlpscopeError(f"The inputs or the result nest more than {_MAX_DEPTH} deep.")


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping | list | tuple):
        return dict(value.items() if isinstance(value, Mapping) else enumerate(value))
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)} if is_record else {}


def labelled(value: Any, numbers: bool = False, label: str = "", depth: int = 0) -> dict[str, Any]:
    """The tensors of a nested value, by labels such as `[0]['logits']`. A cache object is passed over."""
    _check_depth(depth)
    if isinstance(value, torch.Tensor):
        return {label: value}
    if numbers and isinstance(value, int | float | complex | np.generic | np.ndarray):
        # Within a result, a plain integer is a count or a flag.
        counts = (array := np.array(value)).dtype.kind in ("fc" if depth and not array.ndim else "biufc")
        return {label: torch.as_tensor(array)} if counts else {}
    parts = (labelled(each, numbers, f"{label}[{key!r}]", depth + 1) for key, each in _items(value).items())
    return {key: x for part in parts for key, x in part.items()}


def changed(value: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """`value` with `change` applied to its tensors and arrays."""
    _check_depth(depth)
    if isinstance(value, torch.Tensor | np.ndarray):
        return change(value)
    if isinstance(value, list | tuple):
        items = [changed(each, change, depth + 1) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        named = {key: changed(each, change, depth + 1) for key, each in value.items()}
        if isinstance(value, defaultdict):
            return defaultdict(value.default_factory, named)
        return type(value)(**named) if dataclasses.is_dataclass(value) else named
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and labelled(value):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init}
        return dataclasses.replace(value, **changed(fields, change, depth))
    return value


@contextlib.contextmanager
def standing_in(original: Any, copy: Any) -> Iterator[None]:
    """What is stored in the containers of a `changed` copy, as in a cache, then reaches the original's."""

    def pairs(old: Any, new: Any) -> Iterator[tuple[Any, Any, dict[Any, Any]]]:
        if old is not new:
            yield old, new, (items := _items(new))
            for each in zip(_items(old).values(), items.values(), strict=False):
                yield from pairs(*each)

    copies = [*pairs(original, copy)]
    originals = {id(new): old for old, new, _ in copies}
    yield
    for old, new, before in copies:
        after = _items(new)
        if after.keys() == before.keys() and all(after[key] is before[key] for key in after):
            continue
        after = {key: originals.get(id(each), each) for key, each in after.items()}
        if isinstance(old, list):
            old[:] = after.values()
        elif isinstance(old, MutableMapping):
            old.clear()
            old.update(after)
        else:
            for key, each in after.items():
                setattr(old, key, each)


class EndRun(BaseException):
    """Ends a run that has shown what it was for. The function's own `except` clauses must not catch it."""


class Stepper(Handler):
    """The base of a trace's handlers. It gives each operation a key, and saves what the run overwrites."""

    def __init__(self) -> None:
        super().__init__()
        self.bits, self._turns = Bits(self.shadows), Counter[tuple[str, str, str]]()
        # By storage: its bytes, and a copy of them from before the run.
        self.overwritten: dict[Any, tuple[Any, Any]] = {}
        self.here: Callable[[], tuple[str, str]] = lambda: ("", "")
        # The float64 shadows of the function's results, by label.
        self.unrounded: dict[str, Any] = {}

    def operation(self, call: Call) -> Any:
        with torch._C.DisableTorchFunction():
            for tensor in filter(is_dense, call.written):
                if not self.shadows.of(tensor).made and tensor.untyped_storage() not in self.overwritten:
                    row = whole(tensor, torch.uint8)
                    self.overwritten[tensor.untyped_storage()] = row, row.clone()
            place = (*self.here(), call.op)
            self._turns[place] += 1
            returned = self.step(call, StepKey(*place, self._turns[place]))
            if not call.is_view or call.name == "lift_fresh":
                for x in call.results:
                    self.shadows.of(x).made |= not any(x is each for each in call.written)
            return returned

    def step(self, call: Call, key: StepKey) -> Any:
        return call.run()

    def finish(self, results: dict[str, Any]) -> None:
        self.unrounded = {label: self.shadows.read(x).clone() for label, x in results.items()}


class _Unobserved(Stepper):
    def __init__(self, has_grad: bool, infers: bool) -> None:
        super().__init__()
        self.has_grad, self.infers = has_grad, infers

    def interpret(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with torch.inference_mode(self.infers), torch.set_grad_enabled(self.has_grad):
            return function(*args, **kwargs)

    def finish(self, results: dict[str, Any]) -> None:
        """There are no shadows to read."""


def autocasts() -> dict[str, Any]:
    """The dtype that autocast has on each device where it is on."""
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return {device: torch.get_autocast_dtype(device) for device in devices}


class Subject:
    """A function with its inputs, and the random state and autocast setting that it was given under."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> None:
        self.function, self.args, self.kwargs, self.name = function, args, kwargs, name
        self.places, self.autocast = Places(function), autocasts()
        self.inputs = list(labelled((args, kwargs)).values())
        # A graph for the backward pass keeps every step's result alive, so it is built only on demand.
        self.differentiates = any(each.requires_grad for each in self.inputs)
        # The caller's modes choose between fused kernels, and between compiled graphs.
        self.has_grad, self._infers = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        # What observed runs have overwritten, as bytes by storage.
        self._written: dict[Any, Any] = {}
        self._gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
        self._states = torch.get_rng_state(), [torch.cuda.get_rng_state(each) for each in self._gpus]

    @contextlib.contextmanager
    def _setting(self) -> Iterator[None]:
        with (
            _LOCK,
            torch.random.fork_rng(self._gpus),
            torch.inference_mode(False),
            torch.set_grad_enabled(self.differentiates),
            contextlib.ExitStack() as stack,
        ):
            for module, _ in self.places.paths.values():
                for weight in module.parameters(recurse=False):
                    stack.callback(setattr, weight, "grad", weight.grad)
            for device in {*self.autocast, *autocasts()}:
                dtype = self.autocast.get(device)
                stack.enter_context(torch.autocast(device, dtype, dtype is not None, cache_enabled=False))
            torch.set_rng_state(self._states[0])
            torch.cuda.set_rng_state_all(self._states[1])
            yield

    def run(self, stepper: Stepper) -> dict[str, Any]:
        """The function's results by label, widened. A run that ends early has none."""
        # A local name for this frame would be a cycle, which keeps the run's tensors until a collection.
        stepper.here = functools.partial(self.places.here, sys._getframe())
        try:
            with self._setting():
                # Aliases keep the caller's shapes and gradients out of the function's reach.
                args, kwargs = changed((self.args, self.kwargs), _alias)
                returned = stepper.interpret(self.function, *args, **kwargs)
            results = {label: _dense(x.detach()) for label, x in labelled(returned, numbers=True).items()}
            stepper.finish(results)
            return {label: widened(x) for label, x in results.items()}
        except EndRun:
            return {}
        finally:
            stepper.here = lambda: ("", "")
            with torch.inference_mode():
                while stepper.overwritten:
                    storage, (row, saved) = stepper.overwritten.popitem()
                    self._written[storage] = row.copy_(saved)

    def run_unobserved(self) -> dict[str, Any]:
        """The results with fused and compiled code switched on. An observed run has to come first."""
        stepper = _Unobserved(self.has_grad, self._infers)
        inputs = {x.untyped_storage(): whole(x, torch.uint8) for x in filter(is_dense, self.inputs)}
        stepper.overwritten = {key: (row, row.clone()) for key, row in (self._written | inputs).items()}
        return self.run(stepper)


def _alias(tensor: Any) -> Any:
    if tensor.requires_grad and not tensor.is_leaf:
        return tensor.detach().requires_grad_().clone()
    return tensor.detach().requires_grad_(tensor.requires_grad and not tensor.is_inference())


def _dense(tensor: Any) -> Any:
    if is_dense(tensor):
        return tensor
    if tensor.is_nested:
        return tensor.to_padded_tensor(0)
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
