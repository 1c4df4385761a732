"""Promotion: running a function in float64, with its own casts switched off as far as they can be seen."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._common.errors import NoReference
from ulpscope._sides.side import Inputs, Local, Side

from .lookup import entry_point
from .watch import Watch


def promote(side: Side, inputs: Inputs, arrays: Sequence[Array], watch: Watch) -> Array:
    """The side's result on `arrays`, which are the widened inputs. `watch` records what the run does."""
    if isinstance(side, Local) and (call_wide := entry_point(watch.framework, "call_wide")):
        function = side.function
        side = dataclasses.replace(side, function=lambda *x, **given: call_wide(function, x, given, watch))
    wide = dataclasses.replace(inputs, bits=None).replaced([np.asarray(x) for x in arrays])
    outcome = side.run(wide)
    if outcome.value is None:
        raise NoReference(f"it does not run in float64 ({outcome.reason})")
    return outcome.value
