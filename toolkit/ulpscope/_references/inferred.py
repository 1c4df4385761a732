"""What a function computes, found without op=: its promoted result, or its replayed, certified one."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ulpscope._arrays.convert import working_dtype
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Array, Format, coarsest, format_of, is_integer, round_to, widen
from ulpscope._common.errors import NoReference
from ulpscope._interpreters.exact_arithmetic import Budget, finished
from ulpscope._interpreters.promotion import promote
from ulpscope._interpreters.replay import replay
from ulpscope._interpreters.watch import Watch
from ulpscope._operators.balls import balls_of
from ulpscope._operators.operator import Operator
from ulpscope._sides.side import Inputs, Side

from .invariants import RANKS
from .noise import count_terms
from .reference import Reference
from .truth import Truth

# Above this much work, a replay's sensitivity comes from differences in float64.
_QUICK_REPLAY = 1e5
_PROBED_ELEMENTS = 4e7


def _undeclared(*inputs: Any) -> Any:
    raise NotImplementedError("only its sides say what this operator computes")


def inferred(name: str, count: int, **fields: Any) -> Operator:
    """The operator that stands for functions of `count` inputs."""
    inputs = tuple(f"x{i}" for i in range(count))
    return Operator(name, _undeclared, {}, _undeclared, inputs, inferred=True, **fields)


class Meaning:
    """One output of one side, at one input. Where a reference cannot be had, `lacks` says why."""

    def __init__(self, side: Side, inputs: Inputs, value: Array) -> None:
        self.side, self.inputs, self.value = side, inputs, value
        self.lacks: dict[str, str] = {}
        self._counts = all(is_integer(x.dtype) for x in inputs.arrays)
        self.watch = Watch(side.framework, working_dtype(inputs.arrays))
        # Float64 is no reference for itself.
        self.dtype = coarsest(value.dtype, *(x.dtype for x in inputs.arrays))
        self.is_narrow = self.dtype is not None and format_of(self.dtype).precision < 53

    @functools.cached_property
    def all_integers(self) -> bool:
        """Whether the inputs are all integers, and numbers to compute with, not indices into weights."""
        if not self._counts or not self.side.reruns or self.side.is_exact:
            return self._counts
        watch = Watch(self.watch.framework, self.watch.dtype)
        try:
            promote(self.side, self.inputs, list(map(widen, self.inputs.arrays)), watch)
        except NoReference:
            with contextlib.suppress(NoReference):
                promote(self.side, self.inputs, self.inputs.arrays, watch)
            return is_integer(self.value.dtype) and not watch.weights
        return True

    @property
    def cost(self) -> float:
        """Of one promoted run, in elements."""
        return sum(x.size for x in self.inputs.arrays) + self.value.size + 2000 * self.watch.steps + 1

    def at(self, arrays: Sequence[Array]) -> "Meaning":
        inputs = self.inputs.replaced(arrays)
        if (value := self.side.run(inputs).value) is None:
            raise NoReference("it does not run on other inputs")
        return Meaning(self.side, inputs, value)

    def wide(self, nudges: Sequence[Array] | None = None, watch: Watch | None = None) -> Array:
        """The promoted result, for inputs moved by `nudges`."""
        arrays, exact = list(self.inputs.arrays), []
        with ieee():
            for i, x in enumerate(arrays):
                # Beside floats, integers may be indices or sizes.
                keep = is_integer(x.dtype) and (not self.all_integers or type(self.inputs.given[i]) is int)
                exact.append(x if keep else widen(x) if nudges is None else widen(x) + nudges[i])
        watch = watch or Watch(self.watch.framework, self.watch.dtype)
        if (result := promote(self.side, self.inputs, exact, watch)).size != self.value.size:
            raise NoReference("its result has another shape in float64")
        return result.reshape(self.value.shape)

    @functools.cached_property
    def base(self) -> Array:
        with self.watch.reading_calls():
            return self.wide(watch=self.watch)

    @functools.cached_property
    def sizes(self) -> list[float]:
        """The least and the greatest size in each step's result, where the steps can be seen."""
        watch = Watch(self.watch.framework, self.watch.dtype, sizes=[])
        with contextlib.suppress(NoReference):
            self.wide(watch=watch)
        self.watch.names |= watch.names
        return watch.sizes or []

    def leaves(self, form: Format) -> bool:
        """Whether some step's result lies outside the normal range of `form`."""
        if any(not 2.0**form.emin <= size <= form.largest for size in self.sizes):
            return True
        return (
            bool(self.watch.names & {"prod", "cumprod", "det", "linalg_det"}) and not widen(self.value).all()
        )

    @functools.cached_property
    def by_rule(self) -> Array:
        """The promoted result where it is finite or stays as it is for inputs near 1, and elsewhere 1.

        A NaN or infinity that goes away there may be an overflow on the way, which proves nothing.
        """
        base, rng = widen(self.base), np.random.default_rng(0)
        if np.isfinite(base).all():
            return base
        with ieee():
            tame = [
                x
                if is_integer(x.dtype)
                else np.where(
                    np.isfinite(x) & (x != 0),
                    widen(x) / np.abs(widen(x)) * rng.uniform(0.5, 1, x.shape),
                    widen(x),
                )
                for x in self.inputs.arrays
            ]
        again = widen(promote(self.side, self.inputs, tame, Watch(self.watch.framework, self.watch.dtype)))
        same = again.shape == base.shape and (base == again) | (np.isnan(base) & np.isnan(again))
        return np.where(np.isfinite(base) | same, base, 1)

    def _attempt(self, kind: Any) -> Any:
        try:
            if not self.side.reruns or self.side.is_exact:
                raise NoReference("it cannot be run again")
            return kind(self)
        except NoReference as error:
            self.lacks[kind.__name__] = str(error)
            return None

    @functools.cached_property
    def promoted(self) -> "Promoted | None":
        return self._attempt(Promoted) if self.is_narrow or is_integer(self.value.dtype) else None

    @functools.cached_property
    def certified(self) -> "Replayed | None":
        return self._attempt(Replayed)


class Inferred(Truth):
    def __init__(self, meaning: Meaning) -> None:
        self.meaning, value, arrays = meaning, meaning.value, meaning.inputs.arrays
        op = inferred(meaning.side.name, len(arrays), truncates=True)
        self._jumps: list[Array] = []
        whole = np.dtype("uint64" if value.dtype == np.uint64 else "int64")
        self._start(op, arrays, whole if is_integer(value.dtype) and value.dtype != bool else value.dtype)
        self.shape = value.shape
        if not meaning.all_integers and all(is_integer(x.dtype) for x in arrays):
            # Only the weights are rounded.
            with contextlib.suppress(NoReference):
                _ = meaning.base
            eps = max((eps for eps, _ in meaning.watch.weights), default=0)
            self.form = next((form for form in FLOATS.values() if form.eps == eps), self.form)

    def nudges(self, seed: int) -> list[Array]:
        pairs = zip(self.inputs, super().nudges(seed), strict=True)
        return [
            0 * step if is_integer(x.dtype) and not self.meaning.all_integers else step for x, step in pairs
        ]

    def loosened(self) -> "Inferred":
        """With each element allowed the noise of the largest, or if all are 0, that of the largest step."""
        op = dataclasses.replace(self.op, normwise_axes=max(len(self.shape), 1))
        if not self.values().any():
            with ieee():
                sizes = [*self.meaning.sizes, *(np.abs(widen(x)).max(initial=0) for x in self.inputs)]
            floor = max(filter(math.isfinite, sizes), default=1.0) / 2
            op = dataclasses.replace(op, noise=lambda *inputs, form: np.asarray(floor * form.eps))
        twin = copy.copy(self)
        twin.op = op
        return twin

    def _affordable(self) -> int:
        """How many probes a search for jumps may take."""
        return int(min(_PROBED_ELEMENTS / 8 / self.meaning.cost, 32))

    def jumps_to(self, value: Array, suspect: Array) -> Array:
        beyond = np.zeros(self.shape, bool)
        if self.meaning.all_integers or not suspect.any():
            return beyond
        while (seed := len(self._jumps)) < self._affordable():
            self._jumps.append(self.change([3 * step for step in self.nudges(seed)], seed))
        errors = widen(value) - self.values()
        if is_integer(value.dtype) and self._jumps:
            # An index may jump anywhere, but any other integer only about as far as a probe moves it.
            reach = np.abs(self._jumps).max(axis=0)
            ranks = any(map(RANKS.search, self.meaning.watch.names))
            return suspect & (reach > 0) & (ranks | (np.abs(errors) <= 2 * reach))
        # Where the result is smooth, most probes move it about as far as any does.
        usual = np.quantile(np.abs(self._jumps), 0.25, axis=0) if self._jumps else 0
        for change in self._jumps:
            beyond |= (
                suspect & (np.abs(errors - change) < np.abs(errors) / 16) & (np.abs(change) > 64 * usual)
            )
        return beyond

    def _difference(self, nudges: Sequence[Array], seed: int | None, amount: float) -> Array:
        meaning = self.meaning
        watch = Watch(meaning.watch.framework, meaning.watch.dtype, amount=amount)
        watch.rng = None if seed is None else np.random.default_rng([1, seed])
        try:
            base, moved = meaning.base, meaning.wide(nudges, watch)
        except NoReference:
            return np.full(self.shape, np.nan)
        with ieee():
            return np.asarray(np.where(moved == base, 0, widen(moved) - widen(base)))

    @functools.cached_property
    def terms(self) -> float:
        return count_terms(self.inputs, lambda steps: self._difference(steps, None, 0))


class Promoted(Inferred):
    """The function's own result in float64. It shares the function's formula, but hardly its rounding."""

    def __init__(self, meaning: Meaning) -> None:
        super().__init__(meaning)
        base, _ = meaning.base, meaning.by_rule
        if meaning.watch.is_random:
            raise NoReference("it draws random numbers, which are others in float64; pass them as an input")
        self.probes = (
            4,
            int(np.clip(_PROBED_ELEMENTS / meaning.cost, 8 if meaning.value.size > 1 else 4, 32)),
        )
        self._squares: tuple[Array, Array, int] = (np.zeros(self.shape), np.zeros(self.shape), 0)
        self._spreads: dict[int, Array] = {}
        if meaning.dtype and not is_integer(base.dtype):
            form = format_of(meaning.dtype)
            if format_of(base.dtype).precision <= form.precision and meaning.is_narrow:
                raise NoReference(f"it returns {base.dtype} for float64 inputs too")
            if not meaning.watch.thorough and not meaning.all_integers and self._is_stuck():
                raise NoReference("it rounds inside even for float64 inputs")

    def _has_cancelled(self) -> bool:
        """Whether all of the result may be float64's own rounding, or lost in it."""
        if is_integer(self.meaning.value.dtype) or not self.meaning.value.size:
            return False
        size, error = np.abs(self.values()).max(), np.abs(widen(self.meaning.value) - self.values()).max()
        return bool(size == 0 or size < 2.0**-20 * error < math.inf)

    def _is_stuck(self) -> bool:
        """Whether the results ignore a small change of the inputs, though not a larger one."""
        small, large = (
            self._difference([step * factor for step in self.nudges(0)], None, 0) != 0
            for factor in (2.0**-8, 2.0**-5 / self.form.eps)
        )
        return bool((large & ~small).sum() > large.sum() / 2)

    @property
    def method(self) -> str:
        return "promoted (float64)"

    def at(self, inputs: Sequence[Array]) -> Truth:
        return Promoted(self.meaning.at(inputs))

    def values(self) -> Array:
        return widen(self.meaning.base)

    def integers(self) -> list[int | None]:
        base = self.meaning.base.ravel()
        if is_integer(base.dtype):
            return [int(n) for n in base.tolist()]
        return [
            int(x) if isinstance(x, float) and abs(x) < 2**53 and x == int(x) else None
            for x in widen(base).tolist()
        ]

    def _round(self, dtype: np.dtype) -> Reference:
        base, form = np.asarray(self.values()), format_of(dtype)
        value = np.asarray(round_to(base, dtype))
        finite = np.isfinite(widen(value))
        size = np.where(finite, np.maximum(np.abs(base.real), np.abs(base.imag)), 1.0)
        unit = np.asarray(form.ulp(size))
        offset = np.where(finite, (base - widen(value)) / unit, 0.0)
        known = np.isfinite(base) | ~np.isfinite(self.meaning.by_rule)
        if self._has_cancelled():
            known = known & False
        if is_integer(self.dtype) and not is_integer(self.meaning.base.dtype):
            known = known & (np.abs(base) < 2**53)
        return Reference(self.op.name, value, False, 53, int((~known).sum()), unit, offset, np.asarray(known))

    def moved(self, nudges: Sequence[Array]) -> Array:
        try:
            return widen(self.meaning.wide(nudges))
        except NoReference:
            return np.full(self.shape, np.nan)

    def change(self, nudges: Sequence[Array], seed: int) -> Array:
        return self._difference(nudges, seed, self.form.eps / 2)

    def sensitivity(self, probes: int) -> Array:
        """Only sums are kept, since the result may be large. Squares of narrow numbers fit float64."""
        if probes not in self._spreads:
            total, tries, done = self._squares
            for seed in range(done, probes):
                change = np.abs(self.change(self.nudges(seed), seed))
                with ieee():
                    # A probe may step out of the function's domain.
                    total, tries = (
                        total + np.nan_to_num(change, posinf=np.inf) ** 2,
                        tries + ~np.isnan(change),
                    )
            self._squares = total, tries, max(probes, done)
            with ieee():
                self._spreads[probes] = np.sqrt(total / np.maximum(tries, 1))
        return self._spreads[probes]


class Replayed(Inferred):
    """The function's operations on Arb balls."""

    def __init__(self, meaning: Meaning) -> None:
        super().__init__(meaning)
        self._work = 0.0
        Budget().spend(6 * sum(x.size for x in self.inputs))
        with ieee():
            self._balls = [Budget().constant(x) for x in self.inputs]
        self.op = dataclasses.replace(self.op, special=self._by_float64)
        reference = self.rounded(self.float_dtype)
        if reference.undecided and not reference._decided.any():
            raise NoReference("Arb cannot settle its result, as at a singularity or an exact tie")

    def _by_float64(self, *_: Array) -> Array:
        try:
            return self.meaning.by_rule
        except NoReference:
            return np.ones(self.shape)

    def _affordable(self) -> int:
        return int(min(10 * _QUICK_REPLAY / (self._work + 1), 32)) * (self._work <= _QUICK_REPLAY)

    def _cost(self) -> float:
        return 5 * self._work

    @property
    def method(self) -> str:
        return super().method.replace("certified (", "certified (replayed in ")

    def at(self, inputs: Sequence[Array]) -> Truth:
        return Replayed(self.meaning.at(inputs))

    def _evaluate(self, balls: Sequence[Array], seed: int | None = None) -> Array:
        meaning, budget = (
            self.meaning,
            Budget(None if seed is None else np.random.default_rng([1, seed]), self.form),
        )
        try:
            result = replay(meaning.side, meaning.inputs, meaning.watch.framework, balls, budget)
        except NoReference:
            if not self._results:
                raise
            result = None
        self._work = max(self._work, budget.spent)
        if result is None or result.size != math.prod(self.shape):
            return balls_of([np.full(self.shape, np.nan)])[0]
        return finished(result.reshape(self.shape))

    def change(self, nudges: Sequence[Array], seed: int) -> Array:
        if self._work > _QUICK_REPLAY and not self.meaning.all_integers:
            factor = max(2.0**-26 / self.form.eps, 1)
            with contextlib.suppress(ValueError):
                moved = self._difference([step * factor for step in nudges], seed, factor * self.form.eps / 2)
                if (
                    format_of(self.meaning.base.dtype).precision == 53
                    and np.isfinite(moved).all()
                    and moved.any()
                ):
                    return moved / factor
        return super().change(nudges, seed)
