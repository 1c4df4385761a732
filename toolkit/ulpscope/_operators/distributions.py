"""Random inputs that follow from a case's description alone."""

import hashlib
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import (
    DTYPES,
    Array,
    as_dtype,
    format_of,
    integer_range,
    is_integer,
    round_to,
    widen,
)
from ulpscope._common.errors import UlpscopeError, unknown, whole_number

from .families import VALUES
from .operator import Operator, Shape

MAX_AXES = 8
# In place of a distribution: the values of the user's example or draw function.
LIKE_EXAMPLE = "example"


def _near_singular(rng: np.random.Generator, shape: Shape) -> Array:
    """Singular values of 1, and a last one from 2**-60 to 1. It avoids LAPACK, whose bits vary by machine."""
    if len(shape) < 2:
        raise UlpscopeError("The near_singular distribution needs a shape of at least two axes.")
    x, last = np.broadcast_to(np.eye(shape[-2], shape[-1]), shape).copy(), min(shape[-2:]) - 1
    if x.size:
        x[..., last, last] = np.ldexp(0.5 + rng.random(shape[:-2]) / 2, rng.integers(-59, 1, shape[:-2]))
    for axis in (-1, -2) * 3 if x.size else ():
        v = np.expand_dims(2 * rng.random((*shape[:-2], shape[axis])) - 1, -3 - axis)
        x = x - v * (2 * (v * x).sum(axis, keepdims=True) / (v * v).sum(axis, keepdims=True))
    return x


DISTRIBUTIONS: dict[str, Callable[[np.random.Generator, Shape], Any]] = {
    "uniform": lambda rng, shape: rng.random(shape),
    "symmetric": lambda rng, shape: 2 * rng.random(shape) - 1,
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "wide": lambda rng, shape: np.ldexp(2 * rng.random(shape) - 1, rng.integers(-19, 1, shape)),
    "near_singular": _near_singular,
}
# The size that hardly any value of a distribution exceeds, where that is not 1.
_REACH = {"normal": 4}
_SHAPE = re.compile(r"(\+ ?)?(?:(\w+)=)?(?:[(\[]([^()\[\]]*)[)\]]|([^\s,;+()\[\]]+)|([^\s,;]))")


def parse_shapes(text: str) -> list[Any]:
    """Read "5x5, 2x5x5" or "(5, 5), (2, 5, 5)". "()" is a scalar. "4x8+8" and "x=4x8+w=8" are per input."""
    entries: list[list[tuple[str, Shape]]] = []
    text = re.sub(r"(?<=[0-9])\s*[xX×*]\s*(?=[0-9])", "x", re.sub(r"\s+", " ", text))
    for joined, name, bracketed, bare, stray in _SHAPE.findall(text):
        lengths = bare.split("x") if bare else re.findall(r"[^\s,x]+", bracketed)
        if stray or not all(re.fullmatch(r"[0-9]{1,9}", length) for length in lengths):
            wrong = stray or bare or bracketed
            raise UlpscopeError(
                f"Cannot read {wrong!r:.60} as a shape. Write shapes like 5x5, 2x5x5 or (2, 5, 5)."
            )
        if not (joined and entries):
            entries.append([])
        entries[-1].append((name, tuple(map(int, lengths))))
    if not entries:
        raise UlpscopeError("Give at least one shape, such as 5x5.")
    return [dict(each) if any(dict(each)) else per_input([shape for _, shape in each]) for each in entries]


def per_input(shapes: Sequence[Shape]) -> Any:
    return shapes[0] if len(shapes) == 1 else tuple(shapes)


def is_per_input(shape: Any) -> bool:
    return bool(shape) and all(isinstance(each, list | tuple) for each in shape)


def _checked(shape: Any) -> Shape:
    if not isinstance(shape, list | tuple):
        raise UlpscopeError(f"shapes must be a list of tuples, such as [(5, 5)], but has {shape!r:.60}.")
    if len(shape) > MAX_AXES:
        raise UlpscopeError(f"A shape may have at most {MAX_AXES} axes.")
    return tuple(whole_number("A length", n) for n in shape)


def _entries(shapes: Any) -> Sequence[Any]:
    if isinstance(shapes, str):
        return parse_shapes(shapes)
    if isinstance(shapes, Mapping) or (
        isinstance(shapes, tuple) and all(isinstance(n, int | np.integer) for n in shapes)
    ):
        return [shapes]
    if not isinstance(shapes, list | tuple) or not shapes:
        raise UlpscopeError(f"shapes must be a list of tuples, such as [(5, 5)], not {shapes!r:.60}.")
    return shapes


def as_shapes(shapes: Any) -> list[Shape]:
    """Shapes from text or from a list of tuples. A bare tuple of integers is one shape."""
    return list(dict.fromkeys(map(_checked, _entries(shapes))))


def as_input_shapes(shapes: Any) -> Iterator[Any]:
    """As `as_shapes`, but an entry may also be a tuple of one shape per input, or a dict by input name."""
    for entry in _entries(shapes):
        if isinstance(entry, Mapping):
            yield {name: _checked(shape) for name, shape in entry.items()}
        elif isinstance(entry, list | tuple) and is_per_input(entry):
            yield per_input(list(map(_checked, entry)))
        else:
            yield _checked(entry)


def shape_text(shape: Any) -> str:
    return "+".join(map(shape_text, shape)) if is_per_input(shape) else "x".join(map(str, shape)) or "()"


def input_shapes(op: Operator, shape: Any) -> tuple[Shape, ...]:
    if is_per_input(shape):
        return op.with_dy(shape)
    return op.with_dy(
        op.input_shapes(shape) if op.input_shapes else (shape,) * len((op.forward or op).inputs)
    )


@dataclass(frozen=True)
class Cell:
    """One kind of input: everything about a case but its random draw."""

    # One shape, or a tuple with one for each input.
    shape: tuple[Any, ...]
    dtype: str
    distribution: str
    scale: float
    # Integers are clipped to their dtype instead of fitted to it, as in a sweep whose plan lacks "integers".
    clips: bool = False

    @classmethod
    def of(cls, shape: Shape, dtype: Any, distribution: Any, scale: Any) -> "Cell":
        if not isinstance(distribution, str) or distribution not in (*DISTRIBUTIONS, LIKE_EXAMPLE, *VALUES):
            raise unknown("distribution", distribution, DISTRIBUTIONS)
        if (
            isinstance(scale, bool)
            or not isinstance(scale, int | float | np.number)
            or not 0 < float(scale) < math.inf
        ):
            raise UlpscopeError(f"A scale must be a finite number above 0, not {scale!r:.60}.")
        return cls(shape, as_dtype(dtype).name, distribution, float(scale))

    @property
    def size(self) -> int:
        """The number of elements of its largest shape."""
        return max(map(math.prod, self.shape if is_per_input(self.shape) else [self.shape]))

    @property
    def drawn_scale(self) -> float:
        """The scale, but no more than an integer dtype has room for."""
        if not is_integer(dtype := DTYPES[self.dtype]) or dtype.kind == "b" or self.clips:
            return self.scale
        return min(self.scale, (integer_range(dtype)[1] + 1) / _REACH.get(self.distribution, 1))

    @property
    def is_refitted(self) -> bool:
        """Whether its values are scaled down or made positive to fit an integer dtype."""
        is_folded = self.dtype.startswith("uint") and self.distribution != "uniform"
        return is_folded or self.drawn_scale != self.scale

    def rng(self, seed: int, draw: int) -> np.random.Generator:
        """A stream of its own per case, so that adding a shape or a draw changes no other row."""
        key = f"{shape_text(self.shape)} {self.distribution} {seed} {draw}"
        return np.random.default_rng(int.from_bytes(hashlib.sha256(key.encode()).digest()[:16], "big"))

    def inputs(self, op: Operator, rng: np.random.Generator) -> tuple[Array, ...]:
        with ieee():
            shapes, dtype = input_shapes(op, self.shape), DTYPES[self.dtype]
            arrays = tuple(self.array(rng, shape) for shape in shapes)
            if op.forward and (op.forward.complex_result or op.forward.real_result):
                # Unlike the inputs, dy is complex or real as the result is.
                arrays = (*arrays[:-1], op.cotangent(arrays[:-1], rng))
            if not op.prepare or is_integer(dtype):
                return arrays
            op.check(shapes, [dtype])
            return tuple(round_to(np.asarray(x), dtype) for x in op.prepare(*map(widen, arrays)))

    def array(self, rng: np.random.Generator, shape: Shape) -> Array:
        if self.distribution not in DISTRIBUTIONS:
            raise UlpscopeError("These inputs come from an example or a draw function, and none was given.")
        dtype, sample = DTYPES[self.dtype], DISTRIBUTIONS[self.distribution]
        if dtype.kind == "b":
            return np.asarray(rng.random(shape) < 0.5)
        values = np.asarray(sample(rng, shape) * self.drawn_scale)
        if dtype.kind == "c":
            values = np.asarray(values + 1j * (sample(rng, shape) * self.scale))
        if not is_integer(dtype):
            return round_to(values if format_of(dtype).signed else np.asarray(np.abs(values)), dtype)
        least, most = integer_range(dtype)
        values = values if least or self.clips else np.abs(values)
        return np.asarray(np.clip(np.rint(values), least, np.nextafter(most + 1.0, 0))).astype(dtype)
