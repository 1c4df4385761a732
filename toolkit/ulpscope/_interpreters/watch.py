"""What a promoted run shows about a function, besides its result."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array, format_of, is_integer, keep_bits, round_to

from .traits import Trait, traits_of

_FRAMEWORKS = ("jax", "paddle", "torch", "ml_dtypes", "ulpscope")


def compared(name: str, value: Any, dtype: np.dtype) -> Any:
    """A Python number is tested for equality in the array's own format."""
    if type(value) is float and Trait.EQUALITY in traits_of("", name) and not is_integer(dtype):
        return float(round_to(np.array(value), format_of(dtype).dtype))
    return value


@dataclass
class Watch:
    framework: str
    # The narrowest of the inputs' formats.
    dtype: np.dtype
    # With a generator, each weight is moved by this relative amount, as the inputs are.
    rng: np.random.Generator | None = None
    amount: float = 0.0
    # Every operation was seen and widened.
    thorough: bool = False
    steps: int = 0
    names: set[str] = field(default_factory=set)
    # The narrow constants that the function holds, each as (eps, a checksum of its values).
    weights: set[tuple[float, float]] = field(default_factory=set)
    # What was ranked or decomposed.
    keys: list[Array] = field(default_factory=list)
    # If it is a list, it gets the least and the greatest size in each step's result.
    sizes: list[float] | None = None
    # The last values that were taken apart into bits.
    origin: Array | None = None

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

    @property
    def normwise(self) -> bool:
        return Trait.NORMWISE in self.traits

    def measure(self, result: Array) -> None:
        """Zeros and -inf are left out, since masks are made of them."""
        if self.sizes is not None and result.dtype.kind in "fc":
            sizes = np.abs(result[(result != 0) & (result.real > -1e30)])
            self.sizes += [sizes.min(), sizes.max()] if sizes.size else []

    def is_a_cast(self, back: Array) -> bool:
        """Whether `back`, made from bits, is just the last values taken apart, cut to a narrow format."""
        if self.origin is None or self.origin.shape != back.shape:
            return False
        close = np.isclose(back, self.origin, rtol=2.0**-6, atol=1e-37, equal_nan=True).all()
        return bool(close) and np.array_equal(keep_bits(back, 16), back, equal_nan=True)

    @contextlib.contextmanager
    def reading_calls(self) -> Iterator[None]:
        """Note the Python functions that run, and whether one of the user's or NumPy's asks for finfo."""

        def note(frame: Any, event: str, _: Any) -> None:
            if event == "call":
                code, home = frame.f_code, str(frame.f_globals.get("__name__"))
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
