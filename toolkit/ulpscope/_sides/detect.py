"""A user's function as a side, after one trial run has shown what it takes and what it gives."""

import contextlib
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ulpscope._arrays.blocks import LARGE, same_bits
from ulpscope._arrays.convert import framework_of, outputs_of, to_array
from ulpscope._arrays.frameworks import FRAMEWORKS

from .side import Inputs, Local, Runnable, Side
from .state import rehearse

# The frameworks with tensors of their own, in the order they are tried: those with modules come first.
_TENSORS = sorted(
    (name for name, each in FRAMEWORKS.items() if each.tensor_class),
    key=lambda name: not FRAMEWORKS[name].module_class,
)


def _owner(values: Sequence[Any]) -> str:
    return next(filter(None, map(framework_of, values)), "numpy")


def _on(side: Local, backend: str, tensors: Sequence[Any] = ()) -> Local:
    """The side with its inputs converted to `backend`, on the device of the first of `tensors`."""
    adapter = FRAMEWORKS[backend]
    device = next((adapter.device_of(x) for x in tensors if adapter.owns(x)), "cpu")
    return dataclasses.replace(side, backend=backend, title=side.name, device=device)


def _as_module(side: Local, inputs: Inputs) -> Local:
    """A module gets its own framework's tensors, and so does the `apply` of an `autograd.Function`."""
    module: Any = side.function
    owner, torch = getattr(module, "__self__", None), sys.modules.get("torch")
    if torch and isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        return side if side.backend or _owner(inputs.given) == "torch" else _on(side, "torch")
    for backend, adapter in FRAMEWORKS.items():
        if adapter.is_module(module) and side.backend is None and _owner(inputs.given) != backend:
            return _on(side, backend, list(module.parameters()))
    return side


def _returning(function: Callable[..., Any], changed: tuple[int, ...]) -> Callable[..., Any]:
    def in_place(*inputs, **options):  # type: ignore[no-untyped-def]  # noqa: ANN002, ANN003, ANN202
        function(*inputs, **options)
        return inputs[changed[0]] if len(changed) == 1 else tuple(inputs[i] for i in changed)

    vars(in_place)["changed"] = changed
    return in_place


def _is_donated(x: Any) -> bool:
    return FRAMEWORKS["jax"].owns(x) and bool(x.is_deleted())


def _after_trial(side: Local, inputs: Inputs) -> Local | None:
    """The side with what one run shows, or None if that raises."""
    try:
        weights = rehearse((side.function, side.options), lambda: side.call(inputs))
        arguments = side.arguments(inputs)
        with side.keeping_state():
            result = side.apply(arguments)
            outputs = [value for _, value in outputs_of(result)]
            # A costly run is kept, so that it need not be made again.
            if weights + sum(math.prod(getattr(x, "shape", ())) for x in outputs) > LARGE:
                inputs.trial_runs[side.key] = side.read_all(result, inputs)
        after = [
            own if _is_donated(x) else to_array(x, inputs.bits)
            for x, own in zip(arguments, inputs.arrays, strict=True)
        ]
    except Exception:
        return None
    changed = tuple(i for i, x in enumerate(inputs.arrays) if not same_bits(x, after[i]))
    own = _owner([*arguments, *outputs]) if side.backend in (None, "numpy", "scipy") else str(side.backend)
    gives = _owner(outputs or arguments) if all(hasattr(x, "shape") for x in outputs) else "python"
    side = dataclasses.replace(side, framework=own, gives=gives, opacities={})
    if changed and side.function is not None and result is None and not side.keywords:
        note = "it returns nothing, so the inputs that it changes count as its result"
        return dataclasses.replace(side, function=_returning(side.function, changed), notes=(note,))
    if changed:
        which = " and ".join(inputs.names[i] if inputs.names else str(i) for i in changed)
        return dataclasses.replace(
            side, notes=(f"it changes input {which} in place; each run here gets a copy",)
        )
    return side


def detect_framework(side: Side, inputs: Inputs) -> Side:
    """The side ready for `inputs`, with their keywords bound and its framework known.

    If a plain function refuses the inputs as given, it gets the tensors of a loaded framework that it takes.
    """
    if not isinstance(side, Runnable) or side.function is None or side.source:
        return side
    if not isinstance(side, Local) or side.framework:
        return side.prepared(inputs)
    home, given = str(getattr(side.function, "__module__", "")).partition(".")[0], _owner(inputs.given)
    side = _as_module(side, inputs).prepared(inputs)
    if found := _after_trial(side, inputs):
        return found
    for backend in () if side.backend else (*_TENSORS, "numpy"):
        if backend in sys.modules and backend != given:
            other = _on(side, backend)
            with contextlib.suppress(Exception):
                rehearse((side.function, side.options), functools.partial(other.call, inputs))
                with other.keeping_state():
                    outputs = [value for _, value in outputs_of(other.call(inputs))]
                if not outputs or _owner(outputs) == backend:
                    return _after_trial(other, inputs) or side
    # A framework's own function gives a clearer error on its own tensors.
    return _on(side, home) if home in _TENSORS and not side.backend and home != given else side


def bound_to(side: Side, example: Inputs) -> Side:
    """The side with the framework and device of `example`, so that arrays drawn later reach it alike."""
    side, backend = detect_framework(side, example), _owner(example.given)
    if not isinstance(side, Local) or side.backend or backend == "numpy":
        return side
    return _on(side, backend, example.given)
