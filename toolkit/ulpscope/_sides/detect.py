"""A user's function as a side, after one trial run has shown what it takes and what it gives."""

import contextlib
import copy
import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ulpscope._arrays.convert import framework_of, is_jax, outputs_of, to_array
from ulpscope._common.errors import UlpscopeError

from .side import JOINED, Inputs, Side

_TENSORS = ("torch", "paddle", "jax")


def _whose(values: Sequence[Any]) -> str:
    return next(filter(None, (framework_of(x) or "jax" * is_jax(x) for x in values)), "")


def _on(side: Side, backend: str, device: str = "cpu") -> Side:
    return dataclasses.replace(side, backend=backend, title=side.name, device=device)


def _as_module(side: Side, inputs: Inputs) -> Side:
    """A module gets its own framework's tensors. One that updates its statistics is run as a copy."""
    module: Any = side.function
    for backend, home, kind in (("torch", "torch.nn", "Module"), ("paddle", "paddle.nn", "Layer")):
        if issubclass(type(module), getattr(sys.modules.get(home), kind, ())):
            if module.training and list(module.buffers()):
                with contextlib.suppress(RuntimeError):
                    side = dataclasses.replace(side, function=copy.deepcopy(module))
            if side.backend is None and _whose(inputs.given) != backend:
                device = next((str(x.device) for x in module.parameters() if backend == "torch"), "cpu")
                return _on(side, backend, device)
    return side


def _returning(function: Callable[..., Any], changed: tuple[int, ...]) -> Callable[..., Any]:
    def in_place(*inputs):  # type: ignore[no-untyped-def]  # noqa: ANN002, ANN202
        function(*inputs)
        return inputs[changed[0]] if len(changed) == 1 else tuple(inputs[i] for i in changed)

    return in_place


def _tried(side: Side, inputs: Inputs) -> Side | None:
    try:
        arguments = side.arguments(inputs)
        result = side.apply(arguments)
        outputs = [value for _, value in outputs_of(result)]
        after = [to_array(x, inputs.bits) for x in arguments]
    except Exception:
        return None
    changed = tuple(i for i, x in enumerate(inputs.arrays) if x.tobytes() != after[i].tobytes())
    own = side.backend if side.backend not in (None, "numpy", "scipy") else _whose([*arguments, *outputs])
    side = dataclasses.replace(side, framework=own or "numpy")
    if changed and side.function and result is None and not side.keywords:
        note = "it returns nothing, so the inputs that it changes count as its result"
        return dataclasses.replace(side, function=_returning(side.function, changed), notes=(note,))
    if changed:
        note = f"it changes input {' and '.join(map(str, changed))} in place; each run here gets a copy"
        return dataclasses.replace(side, notes=(note,))
    return side


def check_some_function(sides: Sequence[Side]) -> None:
    if all(side.is_exact for side in sides):
        raise UlpscopeError("Without the name of an operator, 'exact' needs a function as the other side.")


def fitted(side: Side, inputs: Inputs) -> Side:
    """If a plain function refuses the inputs as given, it gets those of a loaded framework that it takes."""
    if side.function is None or side.source or side.build or side.framework:
        return side
    side = _as_module(side, inputs)
    if found := _tried(side, inputs):
        return found
    for backend in () if side.backend else (*_TENSORS, "numpy"):
        if backend in sys.modules and backend != (_whose(inputs.given) or "numpy"):
            other = _on(side, backend)
            with contextlib.suppress(Exception):
                outputs = [value for _, value in outputs_of(other.call(inputs))]
                if not outputs or (_whose(outputs) or "numpy") == backend:
                    return _tried(other, inputs) or side
    # A framework's own function has the more telling error on its own tensors.
    home = str(getattr(side.function, "__module__", "")).partition(".")[0]
    return _on(side, home) if home in _TENSORS and not side.backend and home != _whose(inputs.given) else side


def joining(side: Side, inputs: Inputs) -> Side:
    """With several outputs, the side gives them as one array, so that one tolerance covers all."""
    joined = dataclasses.replace(side, pick=JOINED)
    if side.is_exact or not side.reruns:
        return side
    try:
        result = side.call(inputs) if side.build is None else None
    except Exception:
        return side
    return joined if isinstance(result, tuple | Mapping) or len(list(outputs_of(result))) > 1 else side


def bound_to(side: Side, example: Inputs) -> Side:
    """The side with the framework and device of `example`, so that arrays drawn later reach it alike."""
    side, backend = fitted(side, example), _whose(example.given)
    if side.backend or side.function is None or not backend:
        return side
    devices = (str(x.device) for x in example.given if framework_of(x) == "torch")
    return _on(side, backend, next(devices, "cpu"))
