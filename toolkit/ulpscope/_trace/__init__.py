"""Finds the step that loses the accuracy. torch is loaded only when a trace is made."""

from collections.abc import Callable
from typing import Any

from ulpscope._common.errors import UlpscopeError
from ulpscope._sides.tensors import library

from .result import SIDES, Trace
from .step import Step

__all__ = ["Step", "Trace", "trace"]


def trace(function: Any, inputs: Any, *, against: Any = None) -> Trace:
    """Judge each operation of a torch function or module on its own inputs, and name the one to fix.

    `inputs` is a tensor, a tuple or list of arguments, or a dict of keyword arguments. `against` is a second
    version of the model, which is lined up with the first by module name. One of the two may run
    elsewhere, as `on("onnxruntime", "model.onnx")` does, or be a port: a Paddle layer or a JAX function.

    The function runs again only to test a suspect. Inputs, weights, buffers and torch's random state are
    left as they were.
    """
    library("torch")
    from .runtimes import runtime_of
    from .runtimes.ports import port_by_trial

    versions = {"traced": (function, against), "against": (against, function)}
    if found := _across_runtimes(versions, inputs, runtime_of):
        return found
    try:
        return _in_torch(versions, inputs)
    except UlpscopeError:
        # Only a call tells a plain JAX function from torch's. It comes last, since it may fill a cache.
        if found := _across_runtimes(versions, inputs, lambda version: port_by_trial(version, inputs)):
            return found
        raise


def _across_runtimes(
    versions: dict[str, tuple[Any, Any]], inputs: Any, runtime_of: Callable[[Any], str | None]
) -> Trace | None:
    from .runtimes import version_of
    from .tracing import subject_of

    for side, (version, model) in versions.items():
        if runtime := runtime_of(version):
            if model is None or runtime_of(model):
                raise UlpscopeError(
                    f"A version in {runtime} is traced beside its torch model: against=model."
                )
            from .runtimes.tracing import across

            subject = subject_of(model, inputs, "the torch model")
            return across(version_of(runtime, version, subject), subject, side)
    return None


def _in_torch(versions: dict[str, tuple[Any, Any]], inputs: Any) -> Trace:
    from .traced_run import TracedRun
    from .tracing import subject_of, traced
    from .versions import lined_up

    function, against = versions["traced"]
    if against is None:
        subjects = [subject_of(function, inputs)]
    else:
        subjects = [subject_of(version, inputs, SIDES[side]) for side, (version, _) in versions.items()]
    found = traced(TracedRun(*subjects)) if against is None else lined_up(*subjects)
    if not any(each.steps[0]._run.subject.places.compiles for each in (found, found.against) if each):
        return found
    from .compiled.tracing import as_compiled

    return as_compiled(found)
