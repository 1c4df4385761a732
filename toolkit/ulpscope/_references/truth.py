"""The truth: an operator's exact result, enclosed by a bounded estimate or by Arb, and rounded once."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ulpscope._arrays.convert import to_inputs
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import (
    FLOATS,
    Array,
    Format,
    as_dtype,
    coarsest,
    format_of,
    is_integer,
    join_parts,
    widen,
)
from ulpscope._arrays.perturb import nudge
from ulpscope._common.errors import UlpscopeError
from ulpscope._operators.balls import at_precision, balls_of, is_ruled, signed_balls
from ulpscope._operators.lookup import find
from ulpscope._operators.operator import Estimate, Operator, Shape
from ulpscope._operators.parts import elements_of

from .reference import Reference
from .rounding import GUARD_BITS, dyadic, round_balls, round_estimate
from .slow_warning import announce, sampling_hint

# An exact sum of float64 products can span 4,200 bits; the last step leaves room for that.
PRECISIONS = (128, 320, 1280, 5120)
MAX_WORK = 3e7
# Smaller results go straight to Arb.
LEAST_ESTIMATED = 1024


class Truth:
    """One operator at one input: its exact result in any format, and how that moves with the input."""

    # A few probes settle a clear case; one near a limit gets the full number.
    probes = (3, 8)
    # Set where the result is a sample of a larger one, so that places in it mean nothing.
    is_sample = False
    # For a sample too small to show what other evaluation orders lose, the inputs behind each result.
    least_terms = 0
    _estimate: Estimate | None = None

    def __init__(self, op: Operator, inputs: Sequence[Array], estimated: bool = True) -> None:
        self.shape, work = check_work(op, [x.shape for x in inputs], [x.dtype for x in inputs])
        if op.real_result and any(x.dtype.kind == "c" for x in inputs):
            op = dataclasses.replace(op, unrounded=False)
        if op.elementwise and all(is_integer(x.dtype) for x in inputs):
            # No rounding takes integers across a jump, but even abs can wrap around.
            op = dataclasses.replace(op, excuse=None, unrounded=False)
        self._start(op, inputs, op.result_dtype([x.dtype for x in inputs]))
        if op.estimate and estimated and math.prod(self.shape) >= LEAST_ESTIMATED:
            real = all(not is_integer(x.dtype) and x.dtype.kind != "c" for x in inputs)
            self._estimate = self._estimated(inputs) if real else None
        if self._estimate is None:
            announce(
                op, inputs, work, lambda small: Truth(op, small, estimated=False).rounded(self.float_dtype)
            )
            self.shape = self._at(PRECISIONS[0]).shape

    def _estimated(self, arrays: Sequence[Array]) -> Estimate | None:
        assert self.op.estimate
        with at_precision(PRECISIONS[0]), ieee():
            return self.op.estimate(*map(widen, arrays), **self.op.params)

    @functools.cached_property
    def _balls(self) -> list[Array]:
        with ieee():
            return signed_balls(self.inputs) if self.op.elementwise else balls_of(self.inputs)

    def _only(self, chosen: Array) -> "Truth | None":
        """Arb for these flat elements alone, unless it would be quicker for all."""
        each = (
            1 / math.prod(self.shape) if self.op.elementwise else 2 * self.inputs[0].shape[-1] / self._cost()
        )
        if chosen.size * each > 0.75 or any(isinstance(value, tuple) for value in self.op.params.values()):
            return None
        return Truth(self.op, elements_of(self.op, self.inputs, self.shape, chosen), estimated=False)

    def _start(self, op: Operator, inputs: Sequence[Array], dtype: np.dtype) -> None:
        self.op, self.inputs, self.dtype = op, inputs, dtype
        self.float_dtype = FLOATS["float64"].dtype if is_integer(self.dtype) else self.dtype
        self.form = format_of(coarsest(*(x.dtype for x in inputs)) or np.dtype(float))
        self._results: dict[int, Array] = {}
        self._references: dict[np.dtype, Reference] = {}
        self._moves: list[Array] = []

    @property
    def method(self) -> str:
        whole = is_integer(self.dtype) and None not in self.integers()
        return "exact integers" if whole else self.rounded().method

    @property
    def terms(self) -> float:
        """About how many inputs meet in one result, where no other evaluation order is known."""
        return 0

    def jumps_to(self, value: Array, suspect: Array) -> Array:
        """Which suspect elements are the result for an input within rounding, beyond a jump."""
        return np.zeros(self.shape, bool)

    def at(self, inputs: Sequence[Array]) -> "Truth":
        return Truth(self.op, inputs)

    def values(self) -> Array:
        return self.rounded(np.dtype(complex if self.dtype.kind == "c" else float)).value

    def _evaluate(self, balls: Sequence[Array], seed: int | None = None) -> Array:
        form = {"form": self.form} if self.op.reads_format else {}
        return np.asarray(self.op.exact(*balls, **form, **self.op.params), object)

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

    def _cost(self) -> float:
        return self.op.cost([x.shape for x in self.inputs])

    def _special(self) -> Array:
        assert self.op.special
        values = np.asarray(self.op.special(*map(widen, self.inputs), **self.op.params))
        return values.astype(np.complex128 if self.dtype.kind == "c" else np.float64).ravel().view(np.float64)

    def integers(self) -> list[int | None]:
        """The exact result as Python integers, flat; None for an element that is not provably one."""
        wholes = (ball.unique_fmpz() if ball.is_exact() else None for ball in self._parts(PRECISIONS[1]))
        return [None if whole is None else int(whole) for whole in wholes]

    def fractions(self) -> list[Fraction | None]:
        """For an operator that `truncates`, the exact result of integer inputs, flat; None for a NaN."""
        # Its denominator is a count of elements, and 320 bits tell apart all fractions that simple.
        middles = (Fraction(*dyadic(b.mid())) if b.is_finite() else None for b in self._parts(PRECISIONS[1]))
        return [None if middle is None else middle.limit_denominator(2**64) for middle in middles]

    def rounded(self, dtype: np.dtype | None = None) -> Reference:
        dtype = self.dtype if dtype is None else dtype
        if dtype not in self._references:
            with ieee():
                self._references[dtype] = self._whole(dtype) if is_integer(dtype) else self._round(dtype)
        return self._references[dtype]

    def _whole(self, dtype: np.dtype) -> Reference:
        wholes = self.integers()
        low, high = (0, 1) if dtype == np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        for whole in wholes:
            if whole is not None and not low <= whole <= high:
                raise UlpscopeError(f"The exact {self.op.name}, {whole}, does not fit {dtype}.")
        value, ones = (
            np.array([whole or 0 for whole in wholes], dtype).reshape(self.shape),
            np.ones(self.shape),
        )
        known = np.array([whole is not None for whole in wholes], bool).reshape(self.shape)
        missing = wholes.count(None)
        return Reference(self.op.name, value, not missing, PRECISIONS[1], missing, ones, 0 * ones, known)

    def _settled(self, table: Array, form: Format) -> int:
        """Hands the open rows to Arb, and returns its precision; 0 if it had better take them all."""
        if (rest := self._only(todo := np.flatnonzero(table[:, 3] == 0))) is None:
            return 0
        table[todo], bits = rest._by_arb(form)
        return bits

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
            if self.op.elementwise:
                signless = [i for i in todo[value[todo] == 0] if parts[i].contains(0)]
                if signless:
                    signs = self._special()[signless]
                    value[signless] = np.where(signs == 0, signs, 0.0)
            elif bits == PRECISIONS[0] and self.op.special and (np.isnan(value) | (value == 0)).any():
                special = self._special()
                exactly_zero = np.array([part.is_zero() for part in parts], bool)
                value[exactly_zero & (special == 0)] = special[exactly_zero & (special == 0)]
                if not all(x.size and np.isfinite(widen(x)).all() for x in self.inputs):
                    # More bits cannot help an element that a NaN or infinity has reached.
                    hopeless = np.isnan(value) & (decided == 0)
                    ruled = hopeless & (~np.isfinite(special) | (special == 0))
                    value[ruled], unit[ruled], decided[ruled] = special[ruled], form.least, 1
            if ((decided == 1) | hopeless).all() or self._cost() * bits / PRECISIONS[0] > MAX_WORK:
                break
            if self.op.elementwise and self.dtype.kind != "c" and len(table) >= LEAST_ESTIMATED:
                real = all(x.dtype.kind != "c" for x in self.inputs)
                if real and (more := self._settled(table, form)):
                    return table, more
        return table, bits

    def _table(self, form: Format) -> tuple[Array, int, int]:
        """Also how many rows the estimate settled."""
        if self._estimate is not None:
            table = round_estimate(self._estimate, form)
            if (estimated := int(table[:, 3].sum())) == len(table):
                return table, 2 * FLOATS["float64"].precision, estimated
            if bits := self._settled(table, form):
                return table, bits, estimated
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
        return Reference(self.op.name, rounded, not missing, bits, missing, unit, offset, proven, estimated)

    def _nudged(self, nudges: Sequence[Array], seed: int | None) -> Array:
        pairs = zip(self._balls, nudges, strict=True)
        return self._evaluate(
            [np.where(step == 0, x, np.asarray(x + balls_of([step])[0], object)) for x, step in pairs], seed
        )

    def moved(self, nudges: Sequence[Array]) -> Array:
        """The result in float64, once `nudges` are added to the inputs."""
        with at_precision(PRECISIONS[0]), ieee():
            return self._nudged(nudges, None).astype(complex if self.dtype.kind == "c" else float)

    def _estimated_change(self, nudges: Sequence[Array], seed: int) -> Array | None:
        # Float64 cannot hold one of its own roundings, so that is magnified. The result is as linear there.
        gain = 2.0**20 if self.form.precision == 53 else 1.0
        with ieee():
            moved = self._estimated(
                [widen(x) + gain * step for x, step in zip(self.inputs, nudges, strict=True)]
            )
            if (base := self._estimate) is None or moved is None:
                return None
            change = ((moved.high - base.high) + (moved.low - base.low)) / gain
            scale = np.abs(change) + np.abs(base.high) * self.form.eps
            known = np.isfinite(change) & (moved.radius + base.radius <= gain * scale * 2.0**-GUARD_BITS)
        if (todo := np.flatnonzero(~known)).size:
            if (rest := self._only(todo)) is None:
                return None
            change.flat[todo] = rest.change(elements_of(self.op, nudges, self.shape, todo), seed).ravel()
        return change

    def change(self, nudges: Sequence[Array], seed: int) -> Array:
        """How the result moves in one probe. `seed` moves a module's weights too."""
        if self._estimate is not None and (quick := self._estimated_change(nudges, seed)) is not None:
            return quick
        base = self._at(PRECISIONS[0])
        with at_precision(PRECISIONS[0]), ieee():
            results = self._nudged(nudges, seed)
            change = np.asarray(results - base, object).astype(complex if self.dtype.kind == "c" else float)
            if self.op.inferred:
                return np.where(np.isnan(change), 0, change)
            if not self.op.elementwise or not (left := is_ruled(results) & ~is_ruled(base)).any():
                return change
            # A probe that leaves the domain, as beside acos(1), says nothing about the result. One input
            # may have to stay put, as the exponent of a negative base does.
            change, moving = np.where(left, 0, change), [i for i, step in enumerate(nudges) if step.any()]
            for i in moving if len(moving) > 1 else ():
                alone = self.change([step * (n == i) for n, step in enumerate(nudges)], seed)
                change = np.where(left & (np.abs(alone) > np.abs(change)), alone, change)
            return change

    def nudges(self, seed: int) -> list[Array]:
        """One rounding of each input. Integers beside floats are exact."""
        forms = [None if is_integer(x.dtype) else format_of(x.dtype) for x in self.inputs]
        if all(form is None for form in forms):
            forms = [FLOATS["float64"]] * len(forms)
        rng = np.random.default_rng(seed)
        with ieee():
            return [nudge(x, form, rng) for x, form in zip(self.inputs, forms, strict=True)]

    def sensitivity(self, probes: int) -> Array:
        """How far one rounding of the inputs moves each element: the root mean square over `probes` tries."""
        while (seed := len(self._moves)) < probes:
            self._moves.append(np.abs(self.change(self.nudges(seed), seed)))
        with ieee():
            moves = np.array(self._moves[:probes])
            peak = moves.max(axis=0)
            return np.where(peak > 0, peak * np.sqrt(np.mean((moves / peak) ** 2, axis=0)), peak)


def check_work(
    op: Operator, shapes: Sequence[Shape], dtypes: Sequence[np.dtype], limit: float = MAX_WORK
) -> tuple[Shape, float]:
    """The result's shape and cost. Refuses inputs outside the domain, or too large for an exact result."""
    shape = op.check(shapes, dtypes)
    if (work := op.cost(shapes)) > limit:
        raise UlpscopeError(
            f"An exact {op.name} of shape {', '.join(map(str, shapes))} is {work / limit:,.1f} times the "
            "limit on work here. Use a smaller input." + sampling_hint(op, shapes) * (limit == MAX_WORK)
        )
    return shape, work


def exact(op: str, *inputs: Any, dtype: Any = None, **params: Any) -> Reference:
    """The exact result of `op` on `inputs` as they are stored, correctly rounded to their format.

    `dtype` says how to read raw bits. Other keywords are the operator's parameters, such as `axis`.
    """
    if len(inputs) == 1 and isinstance(inputs[0], tuple) and all(hasattr(x, "shape") for x in inputs[0]):
        inputs = inputs[0]
    with ieee():
        arrays = to_inputs(inputs, None if dtype is None else as_dtype(dtype))
    operator = find(op, params).taking(len(arrays))
    if operator.forward and len(arrays) == len(operator.forward.inputs):
        raise UlpscopeError("An exact gradient needs dy, the gradient of the result, after the inputs.")
    return Truth(operator, arrays).rounded()
