"""Tells a port to Paddle or JAX from a torch function."""

import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch

from ulpscope._arrays.convert import framework_of, outputs_of, to_array
from ulpscope._interpreters.torch.runs import changed
from ulpscope._sides.side import Local
from ulpscope._sides.state import keeping_random_state, stateful
from ulpscope._sides.tensors import convert
from ulpscope._trace.tracing import subject_of

PORTS = ("paddle", "jax")


def _makers() -> dict[str, Callable[[Any], Any]]:
    """For each framework that is loaded, how a torch tensor becomes one of its own."""
    makers: dict[str, Callable[[Any], Any]] = {
        "torch": torch.clone,
        "paddle": lambda x: convert(to_array(x), "paddle"),
        "jax": lambda x: sys.modules["jax"].numpy.array(to_array(x)),
    }
    return {name: make for name, make in makers.items() if name in sys.modules}


def unwrapped(function: Any) -> Any:
    """The function of `on("jax", function)` or `on("paddle", function)`, or else the argument."""
    is_port = isinstance(function, Local) and function.backend in PORTS and not function.source
    return function.function if is_port else function


def port_of(function: Any, inputs: Any) -> str | None:
    """The framework of the models that the function reaches, or else the one whose tensors it works on."""
    if unwrapped(function) is not function:
        return str(function.backend)
    if len(makers := _makers()) == 1 or not callable(function) or isinstance(function, type):
        return None
    if owners := {adapter.name for adapter, _ in stateful(function)}:
        return "paddle" if owners == {"paddle"} else None
    subject, failures = subject_of(function, inputs), []
    for name, make in makers.items():
        try:
            with keeping_random_state():
                args, kwargs = changed((subject.args, subject.kwargs), make)
                owners = {framework_of(x) or "" for _, x in outputs_of(function(*args, **kwargs))}
        except Exception:  # the function's own
            failures.append(traceback.format_exc())
        else:
            return next((each for each in PORTS if each in owners), name if name in PORTS else None)
    # It fails on all. The framework that refused torch's tensors has the more telling error.
    return next(
        (name for name in PORTS if name in makers and re.search(rf"\W{name}(lib)?\W", failures[0])), None
    )
