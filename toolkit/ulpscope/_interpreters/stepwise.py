"""Running a function as an author of eager code would write it: step by step, with every step rounded."""

import dataclasses

from ulpscope._arrays.formats import Array
from ulpscope._sides.side import Inputs, Local, Side

from .lookup import entry_point


def stepwise(side: Side, inputs: Inputs) -> Array | None:
    """The result of a transparent side. None if its framework has no fused operations to take apart."""
    if not isinstance(side, Local) or not (call := entry_point(side.framework, "call_stepwise")):
        return None
    function = side.function
    return dataclasses.replace(side, function=lambda *x, **given: call(function, x, given)).run(inputs).value
