"""Finds the step that loses the accuracy. torch is loaded only when a trace is made."""

from typing import Any

from ulpscope._sides.side import library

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
    from .evidence import Evidence
    from .tracing import subject_of, traced
    from .versions import lined_up

    if against is None:
        return traced(Evidence(subject_of(function, inputs)))
    return lined_up(
        subject_of(function, inputs, SIDES["traced"]), subject_of(against, inputs, SIDES["against"])
    )
