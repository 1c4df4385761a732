"""The right answer at one input, in any format, and how far rounding the inputs moves it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Array, Format, coarsest, format_of, is_integer
from ulpscope._arrays.perturb import nudge
from ulpscope._common.errors import UlpscopeError

from .reference import Reference

# An exact sum of float64 products can span 4,200 bits; the last step leaves room for that.
PRECISIONS = (128, 320, 1280, 5120)


class Truth(ABC):
    """The reference for one output. An operator declares the traits below; a function has the defaults."""

    shape: tuple[int, ...]
    # A few probes settle a clear case; one near a limit gets the full number.
    probes = (3, 8)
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

    def __init__(self, name: str, inputs: Sequence[Array], dtype: np.dtype) -> None:
        self.name, self.inputs, self.dtype = name, inputs, dtype
        self.float_dtype = FLOATS["float64"].dtype if is_integer(dtype) else dtype
        self.form = format_of(coarsest(*(x.dtype for x in inputs)) or np.dtype(float))
        self._references: dict[np.dtype, Reference] = {}
        self._moves: list[Array] = []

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
        low, high = (0, 1) if dtype == np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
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
