"""What `exact` returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._common.result import Message, Result, count


@dataclass(frozen=True, repr=False, eq=False)
class Reference(Result):
    """The result of `exact`. If `certified`, every element of `value` is proven correctly rounded."""

    op: str
    value: Array
    certified: bool
    bits: int
    undecided: int
    # Per element: the ULP at the exact value, exact - value in those ULPs, and whether both are proven.
    _unit: Array
    _offset: Array
    _decided: Array
    # How many elements a bounded estimate settled without Arb.
    _estimated: int = 0
    # A function's operations were run on Arb's balls.
    _replayed: bool = False

    @property
    def method(self) -> str:
        how, rest = f"Arb, {self.bits} bits", self.value.size - self._estimated
        if self._replayed:
            how = f"replayed in {how}"
        elif self._estimated:
            estimate = "double-double with an error bound"
            how = f"{estimate}; for {count(rest, 'element')} {how}" if rest else estimate
        if self.certified:
            return f"certified ({how})"
        return f"not certified for {self.undecided:,} of {self.value.size:,} elements ({how})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.value, dtype)

    def _message(self) -> Message:
        answer = f"{self.op}, shape {self.value.shape}, rounded once to {self.value.dtype}: {self.method}"
        return Message(answer, remarks=np.array2string(self.value, threshold=60).splitlines())
