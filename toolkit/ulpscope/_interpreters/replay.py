"""Running a torch or NumPy function on Arb balls, one operation at a time, through the exact forms."""

from collections.abc import Sequence

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._common.errors import NoReference
from ulpscope._sides.side import Inputs, Side

from .exact_arithmetic import Budget, Unsettled
from .numpy import replay as ndarrays


def replay(
    side: Side, inputs: Inputs, framework: str, balls: Sequence[Array], budget: Budget
) -> Array | None:
    """The side's picked output, where its inputs are `balls`. None if they are too wide to follow it."""
    if side.build or framework not in ("torch", "numpy"):
        what = "a side in another process" if side.build else f"a {framework} function"
        raise NoReference(f"{what} cannot be replayed exactly")
    try:
        if framework == "numpy":
            return np.asarray(ndarrays.replay(side, inputs, balls, budget), object)
        from .torch import replay as tensors

        return np.asarray(tensors.replay(side, inputs, balls, budget), object)
    except Unsettled:
        return None
    except NoReference:
        raise
    except Exception as error:
        raise NoReference(f"its replay raised {type(error).__name__}: {str(error)[:120]}") from error
