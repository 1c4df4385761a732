"""A reference that Arb encloses in balls, at rising precision, until every element rounds one way."""

import functools
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, Format, format_of, join_parts, widen
from ulpscope._operators.balls import at_precision, balls_of

from .reference import Reference
from .rounding import dyadic, round_balls
from .truth import PRECISIONS, Truth

# In ball operations.
MAX_WORK = 3e7


class Enclosed(Truth):
    _has_special = True

    @property
    @abstractmethod
    def cost(self) -> float:
        """Of one evaluation, in ball operations."""

    @abstractmethod
    def _evaluate(self, balls: Sequence[Array], seed: int | None = None) -> Array: ...

    @abstractmethod
    def _special(self) -> Array:
        """What IEEE 754 gives where Arb has no answer: infinities, NaN and the sign of zero."""

    @functools.cached_property
    def _balls(self) -> list[Array]:
        with ieee():
            return balls_of(self.inputs)

    @functools.cached_property
    def _results(self) -> dict[int, Array]:
        """By precision."""
        return {}

    def _at(self, bits: int) -> Array:
        if bits not in self._results:
            with at_precision(bits), ieee():
                self._results[bits] = self._evaluate(self._balls)
        return self._results[bits]

    def _parts(self, bits: int) -> list[Any]:
        """The result as real balls; a complex element gives two in a row."""
        import flint

        results = self._at(bits).ravel().tolist()
        if self.dtype.kind == "c":
            return [part for z in map(flint.acb, results) for part in (z.real, z.imag)]
        return list(map(flint.arb, results))

    def _ruled(self) -> Iterator[tuple[int, float]]:
        """The real parts that the exact form declares infinite or NaN."""
        for place, item in enumerate(self._at(PRECISIONS[0]).ravel().tolist()):
            if isinstance(item, float) and not math.isfinite(item) and self.dtype.kind != "c":
                yield place, item

    def _special_parts(self) -> Array:
        values = np.asarray(self._special())
        return values.astype(np.complex128 if self.dtype.kind == "c" else np.float64).ravel().view(np.float64)

    def integers(self) -> list[int | None]:
        wholes = (ball.unique_fmpz() if ball.is_exact() else None for ball in self._parts(PRECISIONS[1]))
        return [None if whole is None else int(whole) for whole in wholes]

    def fractions(self) -> list[Fraction | None]:
        """For an operator that `truncates`, the exact result of integer inputs, flat; None for a NaN."""
        # Its denominator is a count of elements, and 320 bits tell apart all fractions that simple.
        middles = (Fraction(*dyadic(b.mid())) if b.is_finite() else None for b in self._parts(PRECISIONS[1]))
        return [None if middle is None else middle.limit_denominator(2**64) for middle in middles]

    def _settle_rest(self, table: Array, form: Format) -> int:
        """Fill the open rows alone, and return the precision that took; 0 if all had better be redone."""
        return 0

    def _by_arb(self, form: Format) -> tuple[Array, int]:
        """For each real part: the rounded value, its ULP's exponent, the offset, and whether it is proven."""
        table = np.zeros((math.prod(self.shape) * (2 if self.dtype.kind == "c" else 1), 4))
        value, unit, _, decided = table.T
        hopeless = np.zeros(len(table), bool)
        for place, rule in self._ruled():
            table[place] = rule, form.least, 0, 1
        for bits in PRECISIONS:
            todo, parts = np.flatnonzero((decided == 0) & ~hopeless), self._parts(bits)
            with at_precision(bits):
                table[todo] = round_balls([parts[i] for i in todo], form)
            if self.is_elementwise:
                signless = [i for i in todo[value[todo] == 0] if parts[i].contains(0)]
                if signless:
                    signs = self._special_parts()[signless]
                    value[signless] = np.where(signs == 0, signs, 0.0)
            elif bits == PRECISIONS[0] and self._has_special and (np.isnan(value) | (value == 0)).any():
                special = self._special_parts()
                exactly_zero = np.array([part.is_zero() for part in parts], bool)
                value[exactly_zero & (special == 0)] = special[exactly_zero & (special == 0)]
                if not all(x.size and np.isfinite(widen(x)).all() for x in self.inputs):
                    # More bits cannot help an element that a NaN or infinity has reached.
                    hopeless = np.isnan(value) & (decided == 0)
                    ruled = hopeless & (~np.isfinite(special) | (special == 0))
                    value[ruled], unit[ruled], decided[ruled] = special[ruled], form.least, 1
            if ((decided == 1) | hopeless).all() or self.cost * bits / PRECISIONS[0] > MAX_WORK:
                break
            if self.is_elementwise and (more := self._settle_rest(table, form)):
                return table, more
        return table, bits

    def _table(self, form: Format) -> tuple[Array, int, int]:
        """As `_by_arb`, and how many rows were settled without Arb."""
        return *self._by_arb(form), 0

    def _round(self, dtype: np.dtype) -> Reference:
        table, bits, estimated = self._table(format_of(dtype))
        value, unit, offset, decided = table.T
        value, unit, proven = value.copy(), np.ldexp(1.0, unit.astype(int)), decided == 1
        if self.dtype.kind == "c":
            # Both parts are measured in the ULP of the larger.
            larger = np.maximum(unit[::2], unit[1::2])
            offset = (offset * (unit / np.repeat(larger, 2))).view(np.complex128)
            value, unit, proven = (
                join_parts(value[::2], value[1::2], dtype),
                larger,
                proven[::2] & proven[1::2],
            )
        rounded, unit, offset, proven = (
            x.reshape(self.shape) for x in (value.astype(dtype), unit, offset, proven)
        )
        missing = int((~proven).sum())
        return Reference(self.name, rounded, not missing, bits, missing, unit, offset, proven, estimated)

    def _nudged(self, nudges: Sequence[Array], seed: int | None) -> Array:
        pairs = zip(self._balls, nudges, strict=True)
        return self._evaluate(
            [np.where(step == 0, x, np.asarray(x + balls_of([step])[0], object)) for x, step in pairs], seed
        )

    def moved(self, nudges: Sequence[Array]) -> Array:
        with at_precision(PRECISIONS[0]), ieee():
            return self._nudged(nudges, None).astype(complex if self.dtype.kind == "c" else float)

    def _ball_change(self, nudges: Sequence[Array], seed: int) -> tuple[Array, Array]:
        """How the result moves in one probe, and the moved result as balls."""
        base = self._at(PRECISIONS[0])
        with at_precision(PRECISIONS[0]), ieee():
            results = self._nudged(nudges, seed)
            change = np.asarray(results - base, object).astype(complex if self.dtype.kind == "c" else float)
        return change, results
