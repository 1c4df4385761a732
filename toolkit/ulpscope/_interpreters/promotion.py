"""Promotion: running a function in float64, with its own casts switched off as far as they can be seen."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array, is_code
from ulpscope._arrays.on_device import OnDevice
from ulpscope._common.errors import NoReference
from ulpscope._sides.outcome import JOINED
from ulpscope._sides.side import Inputs, Local, Side

from .devices import with_float64
from .lookup import entry_point
from .opacity import is_forward_only, refuse_black_box
from .watch import Watch

# The elements of promoted results that one case may keep for its other outputs.
_MOST_KEPT = 3e7


def _digest(x: Array) -> object:
    return x.checksum() if isinstance(x, OnDevice) else hashlib.sha256(np.ravel(x).view("u1").data).digest()


def _decoder(side: Local, inputs: Inputs) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Turns the widened arguments into ones that the function can decode as it does its own."""
    if side.framework != "torch" or not (inputs.quantised or any(is_code(x.dtype) for x in inputs.arrays)):
        return lambda wide: wide
    from .torch.quantised import standing_for

    return lambda wide: list(map(standing_for, side.arguments(inputs), wide))


def promote(side: Side, inputs: Inputs, arrays: Sequence[Array], watch: Watch) -> Array:
    """The side's result on `arrays`, which are the widened inputs. `watch` records what the run does.

    A run with several outputs is kept with `inputs`, since each of those outputs will ask for the same run.
    """
    refuse_black_box(side, inputs)
    watch.is_forward_only = is_forward_only(side, inputs)
    function, settings, kept = side.function, watch.settings(), inputs.promoted_runs

    def key() -> tuple[object, ...]:
        return id(function), side.backend, side.device, settings, *map(_digest, arrays)

    if kept and side.pick not in (None, JOINED) and (run := kept.get(key())):
        results, seen, _ = run
        if isinstance(results, NoReference):
            raise results
        vars(watch).update(vars(seen), names=watch.names | seen.names)
        return results[side.pick]
    wide, inputs = with_float64(side, inputs)
    if isinstance(wide, Local) and (call_wide := entry_point(watch.framework, "call_wide")):
        moved, decode = wide.function, _decoder(wide, inputs)
        wide = dataclasses.replace(
            wide, function=lambda *x, **given: call_wide(moved, decode(x), given, watch), is_promoted=True
        )
    outcome = wide.run(dataclasses.replace(inputs.dequantised(), bits=None).replaced(arrays))
    if outcome.value is None:
        failure = NoReference(f"it does not run in float64 ({outcome.reason})")
        kept[key()] = failure, watch, function
        raise failure
    results = list(outcome.outputs.values())
    if len(results) > 1 and (len(kept) + 1) * sum(x.size for x in results) <= _MOST_KEPT:
        kept[key()] = results, watch, function  # the function stays alive, so that its id stays its own
    return outcome.value
