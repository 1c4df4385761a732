"""Tells a port to Paddle or JAX from a torch function."""

import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch

from ulpscope._arrays.convert import framework_of, outputs_of, to_array
from ulpscope._interpreters.torch.runs import Stepper, Subject, changed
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


def _result_owners(function: Any, args: Any, kwargs: Any) -> set[str]:
    """The frameworks of a trial's results. What it writes to torch's tensors is undone."""
    results: list[Any] = []
    with keeping_random_state():
        Subject(lambda: results.append(function(*args, **kwargs)), (), {}, "").run(Stepper())
    return {framework_of(x) or "" for _, x in outputs_of(results[0])}


def port_of(function: Any) -> str | None:
    """The framework that a function belongs to, where that shows without a call."""
    if unwrapped(function) is not function:
        return str(function.backend)
    return "paddle" if {adapter.name for adapter, _ in stateful(function)} == {"paddle"} else None


def port_by_trial(function: Any, inputs: Any) -> str | None:
    """The framework whose tensors a function without modules works on, unless that is torch."""
    makers = _makers()
    if len(makers) == 1 or not callable(function) or isinstance(function, type) or any(stateful(function)):
        return None
    subject, failures = subject_of(function, inputs), []
    for name, make in makers.items():
        try:
            owners = _result_owners(function, *changed((subject.args, subject.kwargs), make))
        except Exception:  # the function's own
            failures.append(traceback.format_exc())
        else:
            return next((each for each in PORTS if each in owners), name if name in PORTS else None)
    # It fails on all. The framework that refused torch's tensors has the more telling error.
    return next(
        (name for name in PORTS if name in makers and re.search(rf"\W{name}(lib)?\W", failures[0])), None
    )
