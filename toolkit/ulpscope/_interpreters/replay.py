"""Replay: running a function on Arb balls, with each of its operations replaced by an exact form."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ulpscope._arrays.convert import outputs_of
from ulpscope._arrays.formats import Array
from ulpscope._common.errors import NoReference
from ulpscope._sides.side import Inputs, Local, Side

from .devices import with_float64
from .exact_arithmetic import Budget, Unsettled
from .lookup import entry_point
from .opacity import refuse_black_box


def replay(
    side: Side, inputs: Inputs, framework: str, balls: Sequence[Array], budget: Budget
) -> Array | None:
    """The side's picked output for the inputs `balls`. None if they are too wide to decide a comparison."""
    if not isinstance(side, Local):
        raise NoReference("a side in another process cannot be replayed exactly")
    refuse_black_box(side, inputs)
    if not (call_exact := entry_point(framework, "call_exact")):
        raise NoReference(f"a {framework} function cannot be replayed exactly")
    moved, given = with_float64(side, inputs)

    def output(arguments: Sequence[Any]) -> Any:
        return list(outputs_of(moved.apply(arguments)))[side.pick or 0][1]

    try:
        with side.keeping_state():
            result = call_exact(output, moved.arguments(given), inputs.arrays, balls, budget)
        return np.asarray(result, object)
    except Unsettled:
        return None
    except NoReference:
        raise
    except Exception as error:
        raise NoReference(f"its replay raised {type(error).__name__}: {str(error)[:120]}") from error
