"""Finds the step that loses the accuracy. torch is loaded only when a trace is made."""

from typing import Any

from ulpscope._sides.tensors import library

from .result import SIDES, Trace
from .step import Step

__all__ = ["Step", "Trace", "trace"]


def trace(function: Any, inputs: Any, *, against: Any = None) -> Trace:
    """Judge each operation of a torch function or module on its own inputs, and name the one to fix.

    `inputs` is a tensor, a tuple or list of arguments, or a dict of keyword arguments. `against` is a second
    version of the model, which is lined up with the first by module name.

    The function runs again only to test a suspect. Inputs, weights, buffers and torch's random state are
    left as they were.
    """
    library("torch")
    from .traced_run import TracedRun
    from .tracing import subject_of, traced
    from .versions import lined_up

    if against is None:
        return traced(TracedRun(subject_of(function, inputs)))
    first = subject_of(function, inputs, SIDES["traced"])
    return lined_up(first, subject_of(against, inputs, SIDES["against"]))
