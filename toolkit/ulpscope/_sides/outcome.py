"""What one run of a side gave."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ulpscope._arrays.formats import DTYPES, Array, is_integer
from ulpscope._arrays.frameworks.bits import decode
from ulpscope._common.errors import unknown

from .worker.failures import one_line

# As a side's `pick`: all outputs as one array.
JOINED = -1
STATUSES = ("ok", "unsupported", "raised", "crashed", "timed_out", "unrecorded")


def read_array(item: Mapping[str, Any]) -> Array:
    """An array from a worker or a recording."""
    if item["dtype"] not in DTYPES:
        raise unknown("dtype", item["dtype"], DTYPES)
    if not all(type(n) is int and n >= 0 for n in item["shape"]):
        raise TypeError("a shape holds whole numbers")
    return decode(dict(item)).view(DTYPES[item["dtype"]])


def _joined(values: Sequence[Array]) -> Array:
    """Several outputs as one array. Integers beside floats are left out, as no tolerance applies."""
    kept = [x for x in values if not is_integer(x.dtype)] or list(values)
    if len(kept) == 1:
        return kept[0]
    mixed = len({x.dtype for x in kept}) > 1 and not is_integer(kept[0].dtype)
    return np.concatenate([(x.astype(np.float32) if mixed and x.itemsize < 4 else x).ravel() for x in kept])


@dataclass(frozen=True)
class Outcome:
    """What a side gave: status "ok" with a value, or another of `STATUSES` with a reason."""

    value: Array | None
    status: str = "ok"
    reason: str = ""
    # For a side with a `pick`, every output by its path.
    outputs: Mapping[str, Array] = field(default_factory=dict)
    # A second run has given the same bits.
    is_repeated: bool = False

    def by_path(self) -> Mapping[str, Array]:
        """Each output, also of a side without a `pick`."""
        return self.outputs or ({} if self.value is None else {"": self.value})

    @classmethod
    def picked(cls, outputs: Mapping[str, Array], pick: int) -> "Outcome":
        values = list(outputs.values())
        if len(values) <= max(pick, 0):
            return cls(None, "raised", "it returns no array here" if values else "it returns no array")
        return cls(_joined(values) if pick == JOINED else values[pick], outputs=outputs)

    @classmethod
    def read(cls, reply: Mapping[str, Any]) -> "Outcome":
        """From a worker's reply."""
        if reply["status"] != "ok":
            return cls(None, reply["status"], one_line(reply["reason"]))
        if reply["value"]["dtype"] not in DTYPES:
            return cls(None, "raised", one_line(f"its result has dtype {reply['value']['dtype']}"))
        value = read_array(reply["value"])
        return cls(value, outputs={"": value})
