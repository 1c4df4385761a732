"""References for a function: its promoted result, or its replayed, certified one."""

import contextlib
import copy
import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from typing import Self

import numpy as np

from ulpscope._arrays.blocks import LARGE, blockwise, pieces
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Array, Format, format_of, is_integer, round_to, widen
from ulpscope._arrays.on_device import as_array, beside
from ulpscope._common.errors import NoReference, UlpscopeError
from ulpscope._interpreters.exact_arithmetic import Budget, finished
from ulpscope._interpreters.opacity import refuse_black_box
from ulpscope._interpreters.replay import replay
from ulpscope._interpreters.traits import Trait
from ulpscope._interpreters.watch import is_quantised
from ulpscope._operators.balls import balls_of
from ulpscope._sides.side import Inputs, Side

from . import thresholds
from .enclosed import Enclosed
from .formula import Formula
from .noise import count_terms
from .reference import Reference
from .truth import Truth

# Above this much work, a replay's sensitivity comes from differences in float64.
_QUICK_REPLAY = 1e5
# The elements that all probes of one promoted result may compute.
_PROBED_ELEMENTS = 4e7
# Where that allows fewer probes than the last of these, they are made in such steps, as far as needed.
_FEW_PROBES = (0, 2, 8)
# How Python and the frameworks say it.
_OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|allocate memory", re.I)


class Inferred(Truth):
    is_inferred = True
    # If the result is all zeros, the size of the numbers that cancelled.
    _cancelled_size = 0.0

    def __init__(self, formula: Formula) -> None:
        self.formula, value, arrays = formula, formula.value, formula.inputs.arrays
        self._jumps: list[Array] = []
        whole = np.dtype("uint64" if value.dtype == np.uint64 else "int64")
        dtype = whole if is_integer(value.dtype) and value.dtype != bool else value.dtype
        super().__init__(formula.side.name, arrays, dtype)
        self.shape = value.shape
        if not formula.all_integers and all(is_integer(x.dtype) for x in arrays):
            # Only the weights are rounded.
            eps = max((eps for eps, _ in formula.observed.weights), default=0)
            self.form = next((form for form in FLOATS.values() if form.eps == eps), self.form)

    @property
    def resident_inputs(self) -> Sequence[Array]:
        return self.formula.inputs.resident

    def at(self, inputs: Sequence[Array]) -> Truth:
        other = type(self)(self.formula.at(inputs))
        return other.with_probes(*self.probes) if self.is_quick else other

    def nudges(self, seed: int) -> list[Array]:
        pairs = zip(self.inputs, super().nudges(seed), strict=True)
        return [
            0 * step if is_integer(x.dtype) and not self.formula.all_integers else step for x, step in pairs
        ]

    def loosened(self) -> "Inferred":
        """With each element allowed the noise of the largest, or if all are 0, that of the largest step."""
        loose = copy.copy(self)
        loose.normwise_axes = tuple(range(len(self.shape)))
        if not self.probes[0]:
            loose.probes = (max(self._sensitivities, default=self.probes[1]),)
        if not self.values().any():
            with ieee():
                sizes = [*self.formula.sizes, *(np.abs(widen(x)).max(initial=0) for x in self.inputs)]
            loose._cancelled_size = max(filter(math.isfinite, sizes), default=1.0)
        return loose

    def inner_noise(self, form: Format) -> float:
        return self._cancelled_size * form.eps / 2

    def _affordable(self) -> int:
        """How many probes a search for jumps may take."""
        return int(min(_PROBED_ELEMENTS / 8 / self.formula.cost, self.jump_probes))

    def jumps_to(self, value: Array, suspect: Array) -> Array:
        beyond = np.zeros(self.shape, bool)
        if self.formula.all_integers or not suspect.any():
            return beyond
        while (seed := len(self._jumps)) < self._affordable():
            steps = [thresholds.JUMP_ROUNDINGS * step for step in self.nudges(seed)]
            self._jumps.append(self.change(steps, seed))
        errors = widen(beside(self.values(), value)) - self.values()
        if is_integer(value.dtype) and self._jumps:
            # An index may jump anywhere, but any other integer only about as far as a probe moves it.
            reach = np.abs(self._jumps).max(axis=0)
            ranks = Trait.RANKS in self.formula.watch.traits
            return suspect & (reach > 0) & (ranks | (np.abs(errors) <= thresholds.INTEGER_JUMP_REACH * reach))
        # Where the result is smooth, most probes move it about as far as any does.
        usual = np.quantile(np.abs(self._jumps), 0.25, axis=0) if self._jumps else 0
        for change in self._jumps:
            matches = np.abs(errors - change) < np.abs(errors) / thresholds.JUMP_MATCH
            beyond |= suspect & matches & (np.abs(change) > thresholds.JUMP_SIZE * usual)
        return beyond

    def _difference(self, nudges: Sequence[Array], seed: int | None, amount: float) -> Array:
        watch = self.formula.new_watch()
        watch.traces = self.formula.watch.traces
        watch.amount, watch.rng = amount, None if seed is None else np.random.default_rng([1, seed])
        try:
            base, moved = self.formula.base, self.formula.wide(nudges, watch)
        except NoReference as error:
            # Without its probes, rounding would seem to explain less than it does.
            if _OUT_OF_MEMORY.search(str(error)):
                raise UlpscopeError(
                    f"Memory ran out while probing {self.name}. Use a smaller input."
                ) from error
            return np.full(self.shape, np.nan)
        with ieee():
            return as_array(blockwise(lambda a, b: np.where(a == b, 0, widen(a) - widen(b)), moved, base))

    @functools.cached_property
    def terms(self) -> float:
        return count_terms(self.inputs, lambda steps: self._difference(steps, None, 0))


class Promoted(Inferred):
    """The function's own result in float64. It shares the function's formula, but hardly its rounding."""

    def __init__(self, formula: Formula) -> None:
        super().__init__(formula)
        base, _ = formula.base, formula.by_rule
        if formula.watch.is_random:
            raise NoReference("it draws random numbers, which are others in float64; pass them as an input")
        affordable = min(int(_PROBED_ELEMENTS / formula.cost), thresholds.MOST_PROBES)
        self.probes = (4, affordable) if affordable >= _FEW_PROBES[-1] else _FEW_PROBES
        if formula.dtype and not is_integer(base.dtype):
            form = format_of(formula.dtype)
            if format_of(base.dtype).precision <= form.precision and formula.is_narrow:
                raise NoReference(f"it returns {base.dtype} for float64 inputs too")
            if not formula.watch.thorough and not formula.all_integers and self._is_stuck():
                raise NoReference("it rounds inside even for float64 inputs")

    @functools.cached_property
    def _size_and_error(self) -> tuple[float, float]:
        """The largest result, and the function's own largest error."""
        if is_integer(self.formula.value.dtype) or not self.formula.value.size:
            return math.inf, 0.0
        parts = pieces(self.values(), beside(self.values(), self.formula.value))
        with ieee():
            size, error = np.max([(np.abs(x).max(), np.abs(widen(y) - x).max()) for x, y in parts], axis=0)
        return float(size), float(error)

    @property
    def has_lost_digits(self) -> bool:
        """Whether the function loses all its digits, and so many of float64's too."""
        size, error = self._size_and_error
        return not error < size

    def share_work(self, other: Self) -> None:
        """For two that are the same function, and costly to probe and to round."""
        if self.probes[0] or self.form is not other.form:
            return
        self._sensitivities, self._finer = other._sensitivities, other._finer
        pairs = pieces(self.values(), other.values())
        with ieee():
            # Only where nothing but float64's own rounding lies between them.
            are_same = ((np.abs(a - b) <= np.abs(a) * thresholds.PROMOTED_FLOOR).all() for a, b in pairs)
            if not is_integer(self.dtype) and all(are_same):
                self._references = other._references

    def _has_cancelled(self) -> bool:
        """Whether all of the result may be float64's own rounding, or lost in it."""
        size, error = self._size_and_error
        return size == 0 or size < thresholds.CANCELLED * error < math.inf

    def _is_stuck(self) -> bool:
        """Whether the results ignore a small change of the inputs, though not a larger one."""
        small, large = (
            self._difference([step * factor for step in self.nudges(0)], None, 0) != 0
            for factor in (thresholds.IGNORED_STEP, thresholds.NOTICED_STEP / self.form.eps)
        )
        return bool((large & ~small).sum() > large.sum() / 2)

    @property
    def method(self) -> str:
        return "promoted (float64)"

    def values(self) -> Array:
        return widen(self.formula.base)

    def integers(self) -> list[int | None]:
        base = self.formula.base.ravel()
        if is_integer(base.dtype):
            return [int(n) for n in base.tolist()]
        return [
            int(x) if isinstance(x, float) and abs(x) < 2**53 and x == int(x) else None
            for x in widen(base).tolist()
        ]

    def _round(self, dtype: np.dtype) -> Reference:
        base, form = as_array(self.values()), format_of(dtype)
        # Float32 holds the errors and ULPs of a large result in half the memory, and is quicker to work in.
        is_compact = form.bits <= 32 and base.size > LARGE and base.dtype.kind != "c"

        def rounded(exact: Array) -> tuple[Array, ...]:
            value = as_array(round_to(exact, dtype))
            finite = np.isfinite(wide := widen(value))
            size = np.maximum(np.abs(exact.real), np.abs(exact.imag)) if exact.dtype.kind == "c" else exact
            unit = form.ulp(size if finite.all() else np.where(finite, size, 1.0))
            offset = as_array((exact - wide) / unit)
            offset[~finite] = 0
            return (value, unit.astype("f4"), offset.astype("f4")) if is_compact else (value, unit, offset)

        value, unit, offset = blockwise(rounded, base)
        unknown = self.known.size - np.count_nonzero(self.known)
        return Reference(self.name, value, False, 53, int(unknown), unit, offset, self.known)

    @functools.cached_property
    def known(self) -> Array:
        """The elements that float64 can be trusted with."""
        if self._has_cancelled():
            return np.zeros(self.shape, bool)
        if not (known := np.isfinite(base := self.values())).all():
            known = known | ~np.isfinite(self.formula.by_rule)
        if is_integer(self.dtype) and not is_integer(self.formula.base.dtype):
            known = known & (np.abs(base) < 2**53)
        return as_array(known)

    def moved(self, nudges: Sequence[Array]) -> Array:
        try:
            return widen(self.formula.wide(nudges))
        except NoReference:
            return np.full(self.shape, np.nan)

    def change(self, nudges: Sequence[Array], seed: int) -> Array:
        change = self._difference(nudges, seed, self.form.eps / 2)
        change[np.isnan(change)] = 0  # a probe may step out of the function's domain
        return change


class Replayed(Inferred, Enclosed):
    """The function's operations on Arb balls."""

    def __init__(self, formula: Formula) -> None:
        super().__init__(formula)
        self._work = 0.0
        refuse_black_box(formula.side, formula.inputs)
        Budget().spend(6 * sum(x.size for x in self.inputs))
        with ieee():
            self._balls = [Budget().constant(x) for x in self.inputs]
        reference = self.rounded(self.float_dtype)
        if reference.undecided and not reference._decided.any():
            raise NoReference("Arb cannot settle its result, as at a singularity or an exact tie")

    def _special(self) -> Array:
        try:
            return self.formula.by_rule
        except NoReference:
            return np.ones(self.shape)

    def _affordable(self) -> int:
        if self._work > _QUICK_REPLAY:
            return 0
        return int(min(10 * _QUICK_REPLAY / (self._work + 1), self.jump_probes))

    @property
    def cost(self) -> float:
        return 5 * self._work

    def _round(self, dtype: np.dtype) -> Reference:
        return dataclasses.replace(super()._round(dtype), _replayed=True)

    def _evaluate(self, balls: Sequence[Array], seed: int | None = None) -> Array:
        formula, budget = (
            self.formula,
            Budget(None if seed is None else np.random.default_rng([1, seed]), self.form),
        )
        try:
            result = replay(formula.side, formula.inputs, formula.watch.framework, balls, budget)
        except NoReference:
            if not self._results:
                raise
            result = None
        self._work = max(self._work, budget.spent)
        if result is None or result.size != math.prod(self.shape):
            return balls_of([np.full(self.shape, np.nan)])[0]
        return finished(result.reshape(self.shape))

    def change(self, nudges: Sequence[Array], seed: int) -> Array:
        if self._work > _QUICK_REPLAY and not self.formula.all_integers:
            factor = max(thresholds.LEAST_FLOAT64_STEP / self.form.eps, 1)
            with contextlib.suppress(ValueError):
                moved = self._difference([step * factor for step in nudges], seed, factor * self.form.eps / 2)
                is_wide = format_of(self.formula.base.dtype) is FLOATS["float64"]
                if is_wide and np.isfinite(moved).all() and moved.any():
                    return moved / factor
        change, _ = self._ball_change(nudges, seed)
        return np.where(np.isnan(change), 0, change)


class Candidates:
    """The references that one output of a function offers, each made when it is first asked for."""

    def __init__(self, side: Side, inputs: Inputs, value: Array, quantises: bool = False) -> None:
        self.formula = Formula(side, inputs, value, quantises)
        # Why a kind of reference cannot be had.
        self.lacks: dict[type, str] = {}

    def _attempt(self, kind: type[Promoted | Replayed]) -> Inferred | None:
        try:
            if not self.formula.side.reruns or self.formula.side.is_exact:
                raise NoReference("it cannot be run again")
            return kind(self.formula)
        except NoReference as error:
            self.lacks[kind] = str(error)
            return None

    @functools.cached_property
    def promoted(self) -> Inferred | None:
        return self._attempt(Promoted) if self.formula.is_promotable else None

    @functools.cached_property
    def certified(self) -> Inferred | None:
        if self.formula.quantises:
            self.lacks[Replayed] = "a replay would leave out its quantisation"
            return None
        return self._attempt(Replayed)

    @property
    def casts_to_8_bits(self) -> bool:
        """Whether it does so on the way to a result in more bits."""
        formula = self.formula
        if is_integer(formula.value.dtype) or is_quantised(formula.value.dtype):
            return False
        return any(is_quantised(FLOATS[name].dtype) for name in formula.observed.formats)

    def with_quantisation(self) -> "Candidates":
        """With its casts to 8 bits as part of the formula, if it has any."""
        if not self.casts_to_8_bits:
            return self
        return Candidates(self.formula.side, self.formula.inputs, self.formula.value, quantises=True)


def traits_of_all(functions: Sequence[Candidates]) -> Trait:
    """Of every operation that any of them uses."""
    return functools.reduce(Trait.__or__, (each.formula.observed.traits for each in functions))
