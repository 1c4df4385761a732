"""What one output of a function computes, as runs in float64 show it."""

import contextlib
import functools
from collections.abc import Sequence

import numpy as np

from ulpscope._arrays.blocks import blockwise
from ulpscope._arrays.convert import working_dtype
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Array, Format, coarsest, format_of, is_integer, widen
from ulpscope._arrays.on_device import as_array
from ulpscope._common import progress
from ulpscope._common.errors import NoReference
from ulpscope._interpreters.opacity import why_opaque
from ulpscope._interpreters.promotion import promote
from ulpscope._interpreters.stepwise import stepwise
from ulpscope._interpreters.traits import Trait
from ulpscope._interpreters.watch import Watch
from ulpscope._sides.side import Inputs, Side

# Interpreting one operation costs about as much as computing this many elements.
_ELEMENTS_PER_STEP = 2000


class Formula:
    """One output of one side, at one input."""

    def __init__(self, side: Side, inputs: Inputs, value: Array, quantises: bool = False) -> None:
        self.side, self.inputs, self.value = side, inputs, value
        # Its casts to 8 bits are meant, and are not switched off.
        self.quantises = quantises
        self._integer_inputs = all(is_integer(x.dtype) for x in inputs.arrays)
        self.watch = self.new_watch()
        # Those of the base run, for the probes.
        self.watch.traces = {}
        # Float64 is no reference for itself.
        self.dtype = coarsest(value.dtype, *(x.dtype for x in inputs.arrays))
        self.is_narrow = self.dtype is not None and format_of(self.dtype) is not FLOATS["float64"]
        self.is_promotable = self.is_narrow or is_integer(value.dtype)

    def new_watch(self) -> Watch:
        return Watch(self.side.framework, working_dtype(self.inputs.arrays), quantises=self.quantises)

    @functools.cached_property
    def is_transparent(self) -> bool:
        """Whether every operation of the side can be seen, so that its formula is what really runs."""
        return self.side.reruns and not self.side.is_exact and not why_opaque(self.side, self.inputs)

    @functools.cached_property
    def stepwise(self) -> Array | None:
        """The result with fused operations taken apart and every step rounded, where that can be had."""
        return stepwise(self.side, self.inputs) if self.is_transparent else None

    @functools.cached_property
    def all_integers(self) -> bool:
        """Whether the inputs are all integers, and numbers to compute with, not indices into weights."""
        if not self._integer_inputs or not self.side.reruns or self.side.is_exact:
            return self._integer_inputs
        watch = self.new_watch()
        try:
            promote(self.side, self.inputs, list(map(widen, self.inputs.arrays)), watch)
        except NoReference:
            if not is_integer(self.value.dtype):
                return False
            with contextlib.suppress(NoReference):
                promote(self.side, self.inputs, self.inputs.arrays, watch)
            return not watch.weights
        return True

    @property
    def cost(self) -> float:
        """Of one promoted run, in elements."""
        return (
            sum(x.size for x in self.inputs.arrays)
            + self.value.size
            + self.watch.weight_count
            + _ELEMENTS_PER_STEP * self.watch.steps
            + 1
        )

    def at(self, arrays: Sequence[Array]) -> "Formula":
        inputs = self.inputs.replaced(arrays)
        if (value := self.side.run(inputs).value) is None:
            raise NoReference("it does not run on other inputs")
        return Formula(self.side, inputs, value, self.quantises)

    def wide(self, nudges: Sequence[Array] | None = None, watch: Watch | None = None) -> Array:
        """The promoted result, for inputs moved by `nudges`."""
        arrays, exact = self.inputs.resident, []
        with ieee():
            for i, x in enumerate(arrays):
                # Beside floats, integers may be indices or sizes.
                keep = is_integer(x.dtype) and (not self.all_integers or type(self.inputs.given[i]) is int)
                if keep or nudges is None:
                    exact.append(x if keep else widen(x))
                else:
                    exact.append(blockwise(lambda part, step: widen(part) + step, x, as_array(nudges[i])))
        watch = watch or self.new_watch()
        progress.step("runs in float64")
        if (result := promote(self.side, self.inputs, exact, watch)).size != self.value.size:
            raise NoReference("its result has another shape in float64")
        return result.reshape(self.value.shape)

    @functools.cached_property
    def base(self) -> Array:
        """The promoted result."""
        with self.watch.reading_calls():
            return self.wide(watch=self.watch)

    @functools.cached_property
    def observed(self) -> Watch:
        """What a promoted run showed, as far as it got."""
        if self.side.reruns and not self.side.is_exact:
            with contextlib.suppress(NoReference):
                _ = self.base
        return self.watch

    @functools.cached_property
    def sizes(self) -> list[float]:
        """The least and the greatest size in each step's result, where the steps can be seen."""
        watch = self.new_watch()
        watch.sizes = []
        with contextlib.suppress(NoReference):
            self.wide(watch=watch)
        self.watch.names |= watch.names
        return watch.sizes or []

    def leaves(self, form: Format) -> bool:
        """Whether some step's result lies outside the normal range of `form`."""
        if any(not 2.0**form.emin <= size <= form.largest for size in self.sizes):
            return True
        return Trait.LONG_PRODUCT in self.watch.traits and not widen(self.value).all()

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
        again = widen(promote(self.side, self.inputs, tame, self.new_watch()))
        same = again.shape == base.shape and (base == again) | (np.isnan(base) & np.isnan(again))
        return np.where(np.isfinite(base) | same, base, 1)
