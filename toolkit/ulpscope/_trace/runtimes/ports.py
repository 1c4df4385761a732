"""Tells a port to Paddle or JAX from a torch function."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from ulpscope._arrays.convert import framework_of, outputs_of, to_array
from ulpscope._interpreters.torch.runs import changed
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


def port_of(function: Any, inputs: Any) -> str | None:
    """The framework of the models that the function reaches, or else of what a trial run returns."""
    if len(makers := _makers()) == 1 or not callable(function):
        return None
    if owners := {adapter.name for adapter, _ in stateful(function)}:
        return "paddle" if owners == {"paddle"} else None
    subject = subject_of(function, inputs)
    for make in makers.values():
        with contextlib.suppress(Exception), keeping_random_state():
            args, kwargs = changed((subject.args, subject.kwargs), make)
            owners = {framework_of(x) or "" for _, x in outputs_of(function(*args, **kwargs))}
            return next((name for name in PORTS if name in owners), None)
    return None
