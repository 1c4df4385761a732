"""One way to quantise a tensor and read it back. Blocks that share a scale run along the last axis."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from ulpscope._arrays.blocks import blockwise
from ulpscope._arrays.formats import FLOATS, Array, Format

_FLOAT32 = FLOATS["float32"]


@dataclass(frozen=True)
class Integers:
    """Signed integers as the elements of a quantised tensor. Unsigned ones differ only by a zero point."""

    bits: int

    @property
    def name(self) -> str:
        return f"int{self.bits}"

    @property
    def precision(self) -> int:
        return self.bits - 1

    @property
    def largest(self) -> float:
        return 2.0**self.precision - 1

    def ulp(self, x: Array) -> Any:
        return 1.0


Element = Format | Integers


class ScaleBlock(NamedTuple):
    """The elements that share a scale: so many rows, by so many terms of each. 0 stands for all."""

    rows: int
    terms: int
    # Whether the matrices of a batch share it too.
    spans_batch: bool = False

    @property
    def words(self) -> str:
        if self in _BLOCK_NAMES:
            return f"one scale per {_BLOCK_NAMES[self]}"
        if self.terms == 1:
            return f"blocks of {self.rows} across the rows"
        return f"blocks of {self.terms}" if self.rows == 1 else f"blocks of {self.rows}x{self.terms}"


TENSOR, MATRIX, ROW, COLUMN = ScaleBlock(0, 0, True), ScaleBlock(0, 0), ScaleBlock(1, 0), ScaleBlock(0, 1)
_BLOCK_NAMES = {TENSOR: "tensor", MATRIX: "matrix", ROW: "row", COLUMN: "column"}


class ScaleRule(NamedTuple):
    """From the quantiser and each block's least and greatest value, `fit` gives scales and zero points."""

    words: str
    fit: Callable[["Quantiser", Array, Array], tuple[Array, Any]]
    # Its scales are powers of two, so that dividing by them rounds nothing.
    is_exact: bool = False


class Codes(NamedTuple):
    """A quantised tensor. The axes are batch, block of rows, row, block of terms, and term."""

    values: Array
    scales: Array
    zeros: Any


def lowest(element: Element) -> float:
    return -element.largest - 1 if isinstance(element, Integers) else -element.largest


def held_in(form: Format, x: Any) -> Array:
    return np.asarray(x).astype(form.dtype).astype(float)


def saturated(element: Element, x: Array) -> Array:
    return x.clip(lowest(element), element.largest)


def ties_away(x: Array) -> Array:
    return np.trunc(x + np.copysign(0.5, x))


def ties_up(x: Array) -> Array:
    return np.floor(x + 0.5)


def ties_to_zero(x: Array) -> Array:
    return np.copysign(np.ceil(np.abs(x) - 0.5), x)


@dataclass(frozen=True)
class Quantiser:
    element: Element
    block: ScaleBlock
    rule: ScaleRule
    # For a rule whose scale does not follow the values.
    fixed_scale: float = 1.0
    # The formats in which the values, the scales and their quotients are held on the way.
    value_form: Format = _FLOAT32
    scale_form: Format = _FLOAT32
    quotient_form: Format = _FLOAT32
    # That in which they are held once they are read back, if it is narrow.
    read_form: Format | None = None
    # What the values are divided by: the scale, or else "1 / scale" or "largest / peak" as a factor, or the
    # scale "before rounding".
    formula: str = "scale"
    rounding: Callable[[Array], Array] = np.rint
    overflow: Callable[[Element, Array], Array] = saturated
    # What goes wrong between storing the codes and using them.
    misread: Callable[[Element, Codes], Codes] | None = None
    # A relative change of each quotient, to find those that could round either way.
    nudge: float = 0.0

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def words(self) -> str:
        if not self.rule.words:
            return self.element.name
        return f"{self.element.name} ({self.block.words}, {self.rule.words.format(self.fixed_scale)})"

    def __call__(self, x: Array) -> Array:
        """The values that a matrix, or a batch of them, has after quantisation."""
        codes = self.codes(x)
        values, scales, zeros = self.misread(self.element, codes) if self.misread else codes
        batch, row_blocks, rows, _, _ = values.shape
        whole = ((values - zeros) * scales).reshape(batch, row_blocks * rows, -1)
        whole = held_in(self.read_form, whole) if self.read_form else whole
        return whole[:, : x.shape[-2], : x.shape[-1]].reshape(x.shape)

    def codes(self, x: Array) -> Codes:
        blocks = self._in_blocks(held_in(self.value_form, x))
        axes = (0, 2, 4) if self.block.spans_batch else (2, 4)
        # An infinity, as in a mask, has no say in the scale.
        finite = blocks if np.isfinite(blocks).all() else np.nan_to_num(blocks, posinf=0, neginf=0)
        low, high = finite.min(axes, keepdims=True, initial=0), finite.max(axes, keepdims=True, initial=0)
        exact, zeros = self.rule.fit(self, low, high)
        exact = np.where(exact == 0, 1.0, exact)
        divisors = scales = exact if self.rule.is_exact else held_in(self.scale_form, exact)
        if self.formula == "before rounding":
            divisors = exact
        elif self.formula != "scale":
            divisors = 1 / held_in(self.scale_form, 1 / (scales if self.formula == "1 / scale" else exact))
        values = blockwise(self._rounded, *np.broadcast_arrays(blocks, divisors, zeros))
        return Codes(values, scales, zeros)

    def _in_blocks(self, x: Array) -> Array:
        x = x.reshape(-1, *x.shape[-2:])
        rows, terms = (min(size or n, n) for size, n in zip(self.block[:2], x.shape[1:], strict=True))
        if any(padding := (0, -x.shape[1] % rows, -x.shape[2] % terms)):
            x = np.pad(x, [(0, n) for n in padding])
        return x.reshape(len(x), -1, rows, x.shape[2] // terms, terms)

    def _rounded(self, x: Array, divisors: Array, zeros: Array) -> Array:
        quotients = held_in(self.quotient_form, x / divisors) * (1 + self.nudge)
        if isinstance(self.element, Integers):
            whole = np.rint(zeros)  # a whole zero point is added after rounding
            return self.overflow(self.element, self.rounding(quotients + (zeros - whole)) + whole)
        step = self.element.ulp(quotients)
        return self.overflow(self.element, self.rounding(quotients / step) * step)
