"""The right answer at one input, in any format, and how far rounding the inputs moves it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ulpscope._arrays.blocks import pieces
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Array, Format, coarsest, format_of, integer_range, is_integer
from ulpscope._arrays.on_device import as_array, beside
from ulpscope._arrays.perturb import nudge
from ulpscope._common.errors import UlpscopeError

from . import thresholds
from .reference import Reference

# An exact sum of float64 products can span 4,200 bits; the last step leaves room for that.
PRECISIONS = (128, 320, 1280, 5120)


def judged_dtype(result: np.dtype, inputs: Sequence[Array]) -> np.dtype:
    """A float result is judged in its own format, but nobody expects float64 steps for narrower inputs."""
    given = coarsest(*(x.dtype for x in inputs))
    if given is None or format_of(given) is FLOATS["float64"]:
        return result
    return coarsest(result, FLOATS["float32"].dtype) or result


def _root_of_squares(a: Array, b: Array) -> Array:
    return as_array(np.sqrt(a * a + b * b))


class Truth(ABC):
    """The reference for one output. An operator declares the traits below; a function has the defaults."""

    shape: tuple[int, ...]
    # A few probes settle a clear case; one near a limit gets the full number.
    probes: tuple[int, ...] = (3, 8)
    # The most probes that a search for jumps may take.
    jump_probes = thresholds.MOST_PROBES
    # It comes from `with_probes`.
    is_quick = False
    # It was found by running a function, and is not the declared form of an operator.
    is_inferred = False
    # The result is copied, counted or compared, so that any error is a fault.
    is_unrounded = False
    is_elementwise = False
    # Terms can cancel, so that some sound order loses as much as rounding the inputs does.
    cancels = False
    # An integer result may have dropped a fraction.
    truncates = True
    # The result's dtype, if that is the same for all inputs.
    fixed_dtype = ""
    # `excuse` knows where the result jumps.
    declares_jumps = False
    # Over these axes, sound algorithms are accurate only relative to the largest element.
    normwise_axes: tuple[int, ...] | None = None
    # For a sample too small to show what other evaluation orders lose, the inputs behind each result.
    least_terms = 0
    # A format that the sides are meant to compute in, though their results have a finer one.
    arithmetic: Format | None = None

    def __init__(self, name: str, inputs: Sequence[Array], dtype: np.dtype) -> None:
        self.name, self.inputs, self.dtype = name, inputs, dtype
        self.float_dtype = FLOATS["float64"].dtype if is_integer(dtype) else dtype
        self.form = format_of(coarsest(*(x.dtype for x in inputs)) or np.dtype(float))
        self._references: dict[np.dtype, Reference] = {}
        self._sensitivities: dict[int, Array] = {}
        self._finer: dict[Format, Self] = {}

    def dtype_for(self, result: np.dtype) -> np.dtype:
        """The dtype in whose ULPs a float result is judged."""
        form = format_of(judged_dtype(result, self.inputs))
        if self.arithmetic and self.arithmetic.precision < form.precision:
            form = self.arithmetic
        if self.dtype.kind == "c":
            return np.result_type(form.dtype if form.bits >= 32 else np.float32, np.complex64)
        return form.dtype

    def computing_in(self, form: Format) -> Self:
        """For sides that are meant to compute in `form`."""
        coarser = copy.copy(self)
        coarser.arithmetic = form
        return coarser

    def with_probes(self, probes: int) -> Self:
        """For a quick grade, which takes this many probes of the noise, and no more for jumps."""
        quick = copy.copy(self)
        quick.probes, quick.jump_probes, quick.is_quick = (probes,), probes, True
        return quick

    def probed_in(self, form: Format) -> Self:
        """With probes that move no input by more than a rounding of `form`. Stored inputs are exact."""
        if form.precision <= self.form.precision:
            return self
        if form not in self._finer:
            finer = self._finer[form] = copy.copy(self)
            finer.form, finer._sensitivities, finer._finer = form, {}, {}
        return self._finer[form]

    @abstractmethod
    def at(self, inputs: Sequence[Array]) -> "Truth":
        """The same reference at other inputs."""

    @abstractmethod
    def integers(self) -> list[int | None]:
        """The exact result as Python integers, flat; None for an element that is not provably one."""

    @abstractmethod
    def moved(self, nudges: Sequence[Array]) -> Array:
        """The result in float64, once `nudges` are added to the inputs."""

    @abstractmethod
    def change(self, nudges: Sequence[Array], seed: int) -> Array:
        """How the result moves in one probe. `seed` moves a module's weights too."""

    @abstractmethod
    def _round(self, dtype: np.dtype) -> Reference: ...

    @property
    def method(self) -> str:
        whole = is_integer(self.dtype) and None not in self.integers()
        return "exact integers" if whole else self.rounded().method

    @property
    def known(self) -> Array:
        """The elements whose right answer it gives."""
        return self.rounded(self.float_dtype)._decided

    @property
    def terms(self) -> float:
        """About how many inputs meet in one result, where no other evaluation order is known."""
        return 0

    def other_orders(self, dtype: np.dtype) -> list[Array]:
        """The results of sound implementations in other evaluation orders."""
        return []

    def inner_noise(self, form: Format) -> Array | float:
        """Per element, the effect of the roundings that every algorithm makes on the way."""
        return 0.0

    def excuse(self, index: tuple[int, ...], got: complex | None, form: Format) -> str:
        """The cause that makes `got` a sound result at a jump, or "undecided", or "" for none."""
        return ""

    def jumps_to(self, value: Array, suspect: Array) -> Array:
        """Which suspect elements are the result for an input within rounding, beyond a jump."""
        return np.zeros(self.shape, bool)

    def values(self) -> Array:
        return self.rounded(np.dtype(complex if self.dtype.kind == "c" else float)).value

    def rounded(self, dtype: np.dtype | None = None) -> Reference:
        dtype = self.dtype if dtype is None else dtype
        if dtype not in self._references:
            with ieee():
                self._references[dtype] = self._whole(dtype) if is_integer(dtype) else self._round(dtype)
        return self._references[dtype]

    def _whole(self, dtype: np.dtype) -> Reference:
        wholes = self.integers()
        low, high = integer_range(dtype)
        for whole in wholes:
            if whole is not None and not low <= whole <= high:
                raise UlpscopeError(f"The exact {self.name}, {whole}, does not fit {dtype}.")
        value, ones = (
            np.array([whole or 0 for whole in wholes], dtype).reshape(self.shape),
            np.ones(self.shape),
        )
        known = np.array([whole is not None for whole in wholes], bool).reshape(self.shape)
        missing = wholes.count(None)
        return Reference(self.name, value, not missing, PRECISIONS[1], missing, ones, 0 * ones, known)

    @property
    def resident_inputs(self) -> Sequence[Array]:
        """`inputs`, on the device where the probes run."""
        return self.inputs

    def nudges(self, seed: int) -> list[Array]:
        """One rounding of each input. Integers beside floats are exact."""
        forms = [
            None if is_integer(x.dtype) else min(format_of(x.dtype), self.form, key=lambda form: form.eps)
            for x in self.inputs
        ]
        if all(form is None for form in forms):
            forms = [FLOATS["float64"]] * len(forms)
        rng = np.random.default_rng(seed)
        with ieee():
            return [nudge(x, form, rng) for x, form in zip(self.resident_inputs, forms, strict=True)]

    def sensitivity(self, probes: int) -> Array:
        """How far one rounding of the inputs moves each element: the root mean square over `probes` tries."""
        if probes not in self._sensitivities:
            done = max((count for count in self._sensitivities if count < probes), default=0)
            # Only a running sum is kept. The squares of a float64 result's changes could leave the range.
            add: Any = np.hypot if format_of(self.float_dtype) is FLOATS["float64"] else _root_of_squares
            total = self._sensitivities[done] * done**0.5 if done else np.broadcast_to(0.0, self.shape)
            for seed in range(done, probes):
                change = as_array(self.change(self.nudges(seed), seed))
                total = total if seed else beside(change, total).copy()
                with ieee():
                    for norm, move in pieces(total := as_array(total), change):
                        norm[...] = add(norm, np.abs(move))
            total /= probes**0.5
            self._sensitivities[probes] = total
        return self._sensitivities[probes]
