"""Running a function in float64, against its own casts as far as its framework allows."""

import copy
import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._common.errors import NoReference
from ulpscope._sides.side import Inputs, Side

from .numpy.promotion import Wide
from .watch import Watch


def _promoted_side(side: Side, inputs: Inputs, watch: Watch) -> Side:
    def calling(wrapper: Any) -> Side:
        assert side.function
        inner = side.function
        return dataclasses.replace(side, function=lambda *x, **given: wrapper(inner, x, given, watch))

    if side.build or side.backend == "onnxruntime":
        return side
    if watch.framework == "torch":
        from .torch.promotion import call_wide

        return calling(call_wide)
    if watch.framework == "jax":
        from .jax.promotion import call_wide as call_jaxpr

        return calling(call_jaxpr)
    layer: Any = side.function
    if issubclass(type(layer), getattr(sys.modules.get("paddle.nn"), "Layer", ())):
        return dataclasses.replace(side, function=copy.deepcopy(layer).to(dtype="float64"))
    return calling(Wide.call) if watch.framework == "numpy" else side


def promote(side: Side, inputs: Inputs, arrays: Sequence[Array], watch: Watch) -> Array:
    """The side's result on `arrays`, the inputs once widened. `watch` is told what happens on the way."""
    wide = dataclasses.replace(inputs, bits=None).replaced([np.asarray(x) for x in arrays])
    outcome = _promoted_side(side, wide, watch).run(wide)
    if outcome.value is None:
        raise NoReference(f"it does not run in float64 ({outcome.reason})")
    return outcome.value
