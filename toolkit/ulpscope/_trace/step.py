"""One operation of a traced run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ulpscope._common.result import Message, Result, figure
from ulpscope._compare.compare import compare
from ulpscope._compare.comparison import Comparison

if TYPE_CHECKING:
    from .traced_run import TracedRun


def roundings(x: float) -> str:
    return "not measured" if math.isnan(x) else figure(x)


@dataclass(frozen=True, repr=False, eq=False)
class Step(Result):
    """Both errors are counted in roundings. A figure that was not measured is NaN."""

    index: int
    op: str
    module: str
    source: str
    dtype: str
    shape: tuple[int, ...]
    input_dtypes: tuple[str, ...]
    input_shapes: tuple[tuple[int, ...], ...]
    added: float
    added_at_scale: float
    max_ulp: float
    carried: float
    note: str
    _run: "TracedRun" = field(kw_only=True)
    # The steps that `compare` and `export` take together. For a culprit, they are those that were widened.
    _part: tuple[int, ...] = field(kw_only=True)
    # Where two versions part, gives what each makes of the same inputs.
    _versions: Callable[[], list[Any]] | None = field(default=None, kw_only=True)

    def compare(self) -> Comparison:
        """Its result against the correctly rounded reference on the same inputs. The function runs again.

        Where two versions part, it is the first version's result against the second's.
        """
        from .reproducer import comparison

        return compare(*self._versions()) if self._versions else comparison(self._run, self._part)

    def export(self, path: Any, *, overwrite: bool = False) -> str:
        """Save and return a script that needs only torch and safetensors. Its inputs go beside it."""
        from .reproducer import export

        caveat = " (held to its own formula, not to the other version)" if self._versions else ""
        return export(self._run, self._part, self._title() + caveat, path, overwrite)

    def _title(self) -> str:
        return f"{self.op} in {self.module}" if self.module else self.op

    def _rows(self) -> list[tuple[str, str]]:
        given = zip(self.input_dtypes, self.input_shapes, strict=True)
        inputs = [f"{dtype}{list(shape)}" for dtype, shape in given]
        listed = ", ".join(inputs if len(inputs) <= 4 else [*inputs[:4], "..."])
        step = (f"step {self.index}", f"{listed} -> {self.dtype}{list(self.shape)}".strip())
        return [("source", self.source), step] if self.source else [step]

    def _message(self) -> Message:
        added = roundings(self.added)
        if self.added > 2 * max(self.added_at_scale, 1):
            added += f" in its worst element, {figure(self.added_at_scale)} at the tensor's scale"
        rows = [*self._rows(), ("added", added), ("carried", roundings(self.carried))]
        remarks = [f"note: {self.note}"] if self.note else []
        return Message(self._title(), rows, [*remarks, f"errors are in roundings of {self._run.format}"])
