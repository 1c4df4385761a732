"""Refuses a verdict that would not fit in memory, before the work starts."""

from collections.abc import Iterable

import psutil

from ulpscope._arrays.formats import Array
from ulpscope._common.errors import UlpscopeError

# Bytes per element. An input is widened, moved and copied; a result has a reference, a noise and two errors.
_PER_INPUT, _PER_RESULT = 32, 64


def refuse_too_large(inputs: Iterable[Array], results: Iterable[Array] = ()) -> None:
    needed = _PER_INPUT * sum(x.size for x in inputs) + _PER_RESULT * sum(x.size for x in results)
    if needed > (available := psutil.virtual_memory().available):
        raise UlpscopeError(
            f"A verdict at this size needs about {needed / 1e9:,.1f} GB of memory, and "
            f"{available / 1e9:,.1f} GB is free. Use a smaller input, such as fewer rows of the same length."
        )
