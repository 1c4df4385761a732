"""Values that were read from decimal text, and the range of values that each could stand for."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpscope._common.errors import UlpscopeError

from .formats import DTYPES, Array, format_of, is_integer, join_parts, round_to, widen

Bounds = tuple[Array, Array]


@dataclass(frozen=True)
class Printing:
    """The printer kept at least `digits` significant digits, or at least `decimals` places."""

    # Both are None for short numbers that show no sign of rounding.
    digits: int | None
    decimals: int | None
    # Whether the text or the reader named the dtype. If not, the values are held as float64.
    typed: bool

    def __str__(self) -> str:
        if self.digits is None:
            return "is decimal text with no dtype, and may stand for its nearest values in another format"
        # With many more decimals than digits, the limit on decimals says nothing new.
        places = f" or {self.decimals} decimals" if 0 < (self.decimals or 0) <= self.digits + 3 else ""
        return f"was printed with {self.digits} digits{places} and has lost the rest"

    def bounds(self, x: Array, dtype: np.dtype) -> Bounds:
        """The least and greatest values of `dtype` that could have been printed as each float64 of `x`."""
        if self.digits is None or self.decimals is None:
            return x, x
        form = format_of(dtype)
        # Rounding to the format can put 0.01 just below its decade.
        decade = np.floor(np.log10(np.abs(x) + form.ulp(x)) + 1e-12)
        slack = np.maximum(
            np.where(x == 0, 0, 10 ** (decade + 1 - self.digits)), np.float64(10) ** -self.decimals
        )
        reach = slack / 2 + np.minimum(slack, form.ulp(x)) / 2
        low, high = (np.clip(end, -form.largest, form.largest) for end in (x - reach, x + reach))
        low, high = (
            snap(end / form.ulp(end)) * form.ulp(end) for snap, end in ((np.ceil, low), (np.floor, high))
        )
        return np.where(np.isfinite(x), low, x), np.where(np.isfinite(x), high, x)


class Printed(np.ndarray):
    """An array that remembers its printing through indexing and reshaping. Arithmetic forgets it."""

    printing: Printing | None

    def __array_finalize__(self, source: Any) -> None:
        self.printing = getattr(source, "printing", None)

    def __array_wrap__(self, result: Any, context: Any = None, return_scalar: bool = False) -> Any:
        plain = np.asarray(result)
        return plain if plain.ndim else plain[()]


def printed(x: Array, printing: Printing) -> Array:
    """`x`, marked unless the printed digits pin down every value."""
    if printing.typed and all(
        (low == high)[np.isfinite(low)].all() for low, high in _bounds(x, printing, x.dtype)
    ):
        return x
    marked = x.view(Printed)
    marked.printing = printing
    return marked


def printing_of(value: Any) -> Printing | None:
    return value.printing if isinstance(value, Printed) and not is_integer(value.dtype) else None


def refuse_printed(value: Any, what: str) -> None:
    if printing := printing_of(value):
        raise UlpscopeError(
            f"{what} {printing}, and that loss would count as error. Save it as .npy, name its dtype when "
            "loading it, or pass np.asarray of it to take the digits as exact."
        )


def _bounds(x: Array, printing: Printing | None, other: np.dtype) -> list[Bounds]:
    """For the real and the imaginary part."""
    found: list[Bounds] = []
    for part in (widen(x).real, widen(x).imag)[: 2 if "c" in (x.dtype.kind, other.kind) else 1]:
        low, high = (
            printing.bounds(part, x.dtype)
            if printing and (not found or x.dtype.kind == "c")
            else (part, part)
        )
        if printing and not printing.typed and not is_integer(other):
            # "0.1" is also the shortest spelling of a float32, which is further off than its last digit.
            narrow = widen(format_of(other).round(part))
            narrow = np.where(np.isfinite(narrow), narrow, part)
            low, high = np.minimum(low, narrow), np.maximum(high, narrow)
        found.append((low, high))
    return found


def _rebuilt(like: Array, printing: Printing | None, parts: list[Array]) -> Array:
    if printing is None:
        return like
    wide = join_parts(parts[0], parts[1], DTYPES["complex128"]) if like.dtype.kind == "c" else parts[0]
    return round_to(wide, like.dtype)


def _towards(x: Array, printing: Printing | None, bounds: list[Bounds], target: Array) -> Array:
    parts = zip(
        (widen(x).real, widen(x).imag), (widen(target).real, widen(target).imag), bounds, strict=False
    )
    return _rebuilt(
        x, printing, [np.where(np.isfinite(to), np.clip(to, *ends), own) for own, to, ends in parts]
    )


def nearest(a: Array, e: Array, of_a: Printing | None, of_e: Printing | None) -> tuple[Array, Array]:
    """The closest pair that could have been printed as `a` and `e`."""
    around_a, around_e = _bounds(a, of_a, e.dtype), _bounds(e, of_e, a.dtype)
    y = _towards(e, of_e, around_e, a)
    x = _towards(a, of_a, around_a, y)
    y = _towards(e, of_e, around_e, x)
    if of_a == of_e and a.dtype == e.dtype and a.dtype.kind != "c":
        # One printer cannot give two texts for one value.
        x = np.where(
            (x == y) & (a != e), np.nextafter(y, np.where(a < e, -np.inf, np.inf).astype(a.dtype)), x
        )
    return x, y


def farthest(a: Array, e: Array, of_a: Printing | None, of_e: Printing | None) -> list[tuple[Array, Array]]:
    """The pairs at opposite ends of what could have been printed as `a` and `e`."""
    around_a, around_e = _bounds(a, of_a, e.dtype), _bounds(e, of_e, a.dtype)
    return [
        (
            _rebuilt(a, of_a, [ends[end] for ends, end in zip(around_a, corner, strict=True)]),
            _rebuilt(e, of_e, [ends[1 - end] for ends, end in zip(around_e, corner, strict=True)]),
        )
        for corner in np.ndindex((2,) * len(around_a))
    ]
