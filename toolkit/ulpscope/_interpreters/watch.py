"""What a promoted run shows about a function, besides its result."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ulpscope._arrays.formats import (
    DTYPES,
    Array,
    format_of,
    is_integer,
    is_supported,
    keep_bits,
    round_to,
    widen,
)

from .traits import Trait, traits_of

# These read finfo for purposes of their own, which do not change what a function means.
_FRAMEWORKS = ("jax", "paddle", "torch", "ml_dtypes", "ulpscope")
MOST_KEYS = 8  # Each is a copy of an operand, and is tried against the result.
_MASKED = -1e30  # Below this, a value fills a mask.
_CUT_RTOL, _CUT_ATOL = 2.0**-6, 1e-37  # Cutting a value to 16 bits moves it by less than this.


def is_narrow(dtype: np.dtype) -> bool:
    return is_supported(dtype) and not is_integer(dtype) and dtype not in (np.float64, np.complex128)


def is_quantised(dtype: np.dtype) -> bool:
    """Whether the format is too coarse to compute in, so that a cast to it is a step of its own."""
    return is_narrow(dtype) and format_of(dtype).bits <= 8


def compared(name: str, value: Any, dtype: np.dtype) -> Any:
    """An argument of the operation `name`. A Python number is tested for equality in the array's format."""
    if type(value) is float and Trait.EQUALITY in traits_of("", name) and not is_integer(dtype):
        return float(round_to(np.array(value), format_of(dtype).dtype))
    return value


def unprofiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call an interpreter's own code, which a hook that reads the user's calls would only slow down."""
    if not callable(hook := sys.getprofile()):
        return function(*arguments)
    sys.setprofile(None)
    try:
        return function(*arguments)
    finally:
        sys.setprofile(hook)


@dataclass
class Watch:
    framework: str
    # The narrowest of the inputs' formats.
    dtype: np.dtype
    # With a generator, each weight is moved by this relative amount, as the inputs are.
    rng: np.random.Generator | None = None
    amount: float = 0.0
    # Casts to 8 bits are part of the formula, and stay.
    quantises: bool = False
    # No backward pass will read a weight again, so its float64 copy can go after each use.
    is_forward_only: bool = False
    # The names of the narrow formats that the function asks for, and of those that autocast does.
    formats: set[str] = field(default_factory=set)
    autocast: set[str] = field(default_factory=set)
    # Every operation was seen and widened.
    thorough: bool = False
    # How many operations ran, and their names.
    steps: int = 0
    names: set[str] = field(default_factory=set)
    # The narrow constants that the function holds, each as (eps, a checksum of its values).
    weights: set[tuple[float, float]] = field(default_factory=set)
    weight_count: int = 0
    # The operands that were ranked or decomposed.
    keys: list[Array] = field(default_factory=list)
    # If it is a list, it gets the least and the greatest magnitude in each step's result.
    sizes: list[float] | None = None
    # What the interpreter has traced, if later runs of the function on the same shapes may reuse that.
    traces: dict[str, Any] | None = None
    # The last values whose bits were read.
    _origin: Array | None = None
    _reads_calls: bool = False

    @property
    def traits(self) -> Trait:
        """Every trait of any operation that the run used."""
        found = Trait.NONE
        for name in self.names:
            found |= traits_of(self.framework, name)
        return found

    @property
    def follows_dtype(self) -> bool:
        return Trait.FOLLOWS_DTYPE in self.traits

    @property
    def is_random(self) -> bool:
        return Trait.RANDOM in self.traits

    def settings(self) -> str:
        """Everything that is asked of a run, before it starts."""
        probe = self.rng and self.rng.bit_generator.state, self.amount
        return repr((probe, self.quantises, self.sizes, self._reads_calls))

    def keeps(self, dtype: np.dtype) -> bool:
        """Note a cast to `dtype`. True if it has to round, and false if it is switched off."""
        if is_narrow(dtype):
            self.formats.add(format_of(dtype).name)
        return self.quantises and is_quantised(dtype)

    def add_weight(self, eps: Any, checksum: Any) -> None:
        """The checksum is rounded, since frameworks add in different orders."""
        self.weights.add((float(eps), float(f"{checksum:.12g}")))

    def measure(self, result: Array) -> None:
        """Add to `sizes`. Zeros and -inf are left out, since masks are made of them."""
        if self.sizes is not None and result.dtype.kind in "fc":
            sizes = np.abs(result[(result != 0) & (result.real > _MASKED)])
            self.sizes += [sizes.min(), sizes.max()] if sizes.size else []

    def reinterpreted(self, x: Array, dtype: np.dtype, half: str) -> Array:
        """`x.view(dtype)` in a promoted run, where `half` is the framework's usual 16-bit float.

        The function sees the bits of the narrow value. If it only cuts them to 16, that cast is undone.
        """
        if x.dtype == np.float64 and dtype.itemsize < 8:
            usual = DTYPES["float32" if dtype.itemsize == 4 else half]
            narrow = self.dtype if self.dtype.itemsize == dtype.itemsize else usual
            self._origin, x = x.copy(), np.asarray(round_to(x, narrow))
        if not is_narrow(dtype):
            return x.view(dtype)
        rebuilt, origin = widen(x.view(dtype)), self._origin
        if origin is not None and origin.shape == rebuilt.shape:
            is_close = np.allclose(rebuilt, origin, _CUT_RTOL, _CUT_ATOL, equal_nan=True)
            if is_close and np.array_equal(keep_bits(rebuilt, 16), rebuilt, equal_nan=True):
                return origin.copy()
        self.thorough = False
        return rebuilt

    @contextlib.contextmanager
    def reading_calls(self) -> Iterator[None]:
        """Note the Python functions that run, and whether one of the user's or NumPy's asks for finfo."""
        seen, self._reads_calls = {}, True

        def note(frame: Any, event: str, _: Any) -> None:
            if event == "call" and id(code := frame.f_code) not in seen:
                seen[id(code)], home = code, str(frame.f_globals.get("__name__"))
                if home.startswith(("numpy.", "scipy.", "jax.", "paddle.")):
                    self.names.add(code.co_name)
                if "finfo" in code.co_names and not home.startswith(_FRAMEWORKS):
                    self.names.add("finfo")

        if sys.getprofile() is not None:
            yield
            return
        sys.setprofile(note)
        try:
            yield
        finally:
            sys.setprofile(None)
