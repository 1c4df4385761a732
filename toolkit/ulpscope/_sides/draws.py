"""New inputs from a user's example or draw function, in other shapes and dtypes."""

import copy
import dataclasses
import functools
import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import DTYPES, Array, format_of, is_integer, is_scale, round_to, widen
from ulpscope._arrays.frameworks import FRAMEWORKS
from ulpscope._common.errors import UlpscopeError
from ulpscope._operators.distributions import DISTRIBUTIONS, Cell, is_per_input, shape_text
from ulpscope._operators.families import VALUES
from ulpscope._operators.operator import Shape

from .side import Inputs, Local, Side, signature_of
from .state import seeded
from .structured import followed, is_mask
from .tensors import library

# A larger input would not fit in memory in float64, beside its reference.
_MAX_ELEMENTS = 10**9


@dataclass(frozen=True, eq=False)
class Example:
    """What `inputs=` gave: one set of inputs, or a function draw(rng) that may take `shape` and `dtype`.

    Its other arguments with a whole number as their default are sizes, and with those `rng` is optional.
    """

    given: Any
    # How to read raw bits.
    bits: Any = None
    # The first shape and dtype that were asked for, for a draw function that has no default for them.
    asked: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        signature = signature_of(self.given) if callable(self.given) else None
        return signature.parameters if signature else {}

    @functools.cached_property
    def takes(self) -> dict[str, inspect.Parameter]:
        """Which of `shape` and `dtype` the draw function has as parameters."""
        return {name: each for name, each in self._parameters.items() if name in ("shape", "dtype")}

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """The draw function's named sizes, with their defaults."""
        defaults = {name: each.default for name, each in self._parameters.items()}
        return {name: n for name, n in defaults.items() if type(n) is int and n > 0 and name != "seed"}

    @functools.cached_property
    def inputs(self) -> Inputs:
        """The example, or the first draw."""
        if not callable(self.given):
            return Inputs.of(self.given, self.bits).copy()
        return self.call(
            np.random.default_rng(0),
            {name: self.asked[name] if name in self.asked else self.default(name) for name in self.takes},
        )

    @functools.cached_property
    def _main(self) -> int:
        return main_input(self.inputs)

    def default(self, name: str) -> Any:
        """The "shape" or "dtype" where none is asked for."""
        if name not in self.takes:
            return getattr(self.inputs.arrays[self._main], name)
        if (parameter := self.takes[name]).default is parameter.empty:
            raise UlpscopeError(
                f"The draw function takes {name}, so give {name}s= too.",
                shell=f"The draw function takes {name}, so give --{name}s too.",
            )
        return parameter.default

    def has_dtype(self, dtype: str) -> bool:
        """Whether that is the dtype that the user's modules were given for."""
        return "dtype" not in self.takes and self.default("dtype").name == dtype

    @property
    def _takes_rng_first(self) -> bool:
        """It does unless its first parameter is a size, its shape or dtype, or a name such as a device's."""
        if (first := next(iter(self._parameters.values()), None)) is None:
            return True
        return not (first.name in self.sizes or first.name in self.takes or isinstance(first.default, str))

    def call(self, rng: np.random.Generator, keywords: Mapping[str, Any]) -> Inputs:
        try:
            if self._takes_rng_first:
                given = self.given(rng, **keywords)
            else:
                with seeded(int(rng.integers(2**32))):
                    given = self.given(**keywords, **({"rng": rng} if "rng" in self._parameters else {}))
        except Exception as error:
            first = ["rng"] if self._takes_rng_first else []
            shown = ", ".join([*first, *(f"{name}={value!r}" for name, value in keywords.items())])
            raise UlpscopeError(f"draw({shown}) raised {type(error).__name__}: {error}") from error
        return Inputs.of(given, self.bits)

    def shapes(self, wanted: Any) -> tuple[Shape, ...]:
        """Every input's shape, from that of the first float input, or from some by name."""
        arrays, names = self.inputs.arrays, self.inputs.names
        if isinstance(wanted, Mapping):
            if strange := [name for name in wanted if name not in names]:
                known = f"The example has {', '.join(names)}." if names else "Give the example as a dict."
                raise UlpscopeError(f"shapes names the input {strange[0]!r}, which is unknown. {known}")
            given = {names.index(name): shape for name, shape in wanted.items()}
        else:
            given = dict(enumerate(wanted)) if is_per_input(wanted) else {self._main: wanted}
            if is_per_input(wanted) and len(wanted) != len(arrays):
                raise UlpscopeError(f"The example has {len(arrays)} inputs, unlike {shape_text(wanted)}.")
        if max(map(math.prod, given.values()), default=0) > _MAX_ELEMENTS:
            raise UlpscopeError(f"An input may have at most {_MAX_ELEMENTS:,} elements.")
        changes = [(arrays[i].shape, shape) for i, shape in given.items()]
        return tuple(given[i] if i in given else _following(x.shape, changes) for i, x in enumerate(arrays))

    def draw(self, cell: Cell, rng: np.random.Generator, as_given: bool = False, /, **sizes: int) -> Inputs:
        """With `as_given`, an input that has the example's shape keeps the example's values."""
        if callable(self.given):
            inputs = self.call(rng, {name: getattr(cell, name) for name in self.takes} | sizes)
            values = list(inputs.arrays)
        else:
            inputs, shapes = self.inputs, self.shapes(cell.shape)
            with ieee():
                values = [self._values(i, shapes, cell, rng, as_given) for i in range(len(shapes))]
        position = main_input(inputs) if callable(self.given) else self._main
        main, dtype = inputs.arrays[position].dtype, DTYPES[cell.dtype]
        if is_integer(dtype) and dtype != main:
            raise UlpscopeError(f"The inputs are {main}, which cannot be rounded to {dtype}.")
        if "dtype" in self.takes and any(x.dtype == dtype for x in inputs.arrays):
            main = dtype
        for i, (old, x) in enumerate(zip(inputs.arrays, values, strict=True)):
            if not is_integer(old.dtype) and not isinstance(inputs.given[i], float | complex):
                target = dtype if old.dtype == main else old.dtype
                with ieee():
                    scaled = widen(x) if is_constant(old) else np.asarray(widen(x) * cell.scale)
                    if old.ndim and scaled.dtype.kind == "f" and is_mask(old):
                        # A finite mask stays finite: -1e9 would be infinity in float16, and NaN in float8.
                        lowest = -format_of(target).largest
                        scaled = np.where(np.isfinite(scaled), np.maximum(scaled, lowest), scaled)
                    values[i] = np.asarray(round_to(scaled, target))
        return inputs.replaced(values, force_layout=True)

    def _values(
        self, index: int, shapes: tuple[Shape, ...], cell: Cell, rng: np.random.Generator, as_given: bool
    ) -> Array:
        x, shape, is_main = self.inputs.arrays[index], shapes[index], index == self._main
        if index in self.inputs.quantised:
            if is_main and not as_given:
                kind = type(self.inputs.given[index]).__name__
                raise UlpscopeError(
                    f"No other {kind} can be drawn from an example. Give a function draw(rng)."
                )
            return x if x.shape == shape else np.zeros(shape)  # which `replaced` refuses
        if is_constant(x) and not is_main:
            name = self.inputs.names[index] if self.inputs.names else index
            try:
                return followed(index, self.inputs.arrays, shapes)
            except ValueError as error:
                problem = f"Input {name} cannot follow shape {shape_text(cell.shape)}: {error}."
                raise UlpscopeError(f"{problem} Make it in a function draw(rng, shape).") from None
        if as_given and x.shape == shape:
            return x.copy()
        if not x.size:
            raise UlpscopeError("An empty example has no values to draw others from.")
        if is_integer(x.dtype):
            return np.asarray(rng.choice(x.ravel(), shape))
        values = widen(x).ravel()
        if cell.distribution in DISTRIBUTIONS:
            unit, values = Cell(shape, values.dtype.name, cell.distribution, 1.0), values[np.isfinite(values)]
            return np.asarray(values.mean() + values.std() * unit.array(rng, shape))
        # Values between the example's neighbouring ones keep its range, such as that of a probability.
        places, values = rng.random(shape) * (values.size - 1), np.sort(values)
        between = np.interp(places, np.arange(values.size), values)
        drawn = np.where(np.isfinite(between), between, values[np.rint(places).astype(int)])
        is_family = is_main and cell.distribution in VALUES and drawn.size and drawn.ndim
        return VALUES[cell.distribution](drawn, rng) if is_family else drawn


def main_input(inputs: Inputs) -> int:
    """The position of the input that a cell's shape and dtype describe."""
    kept = inputs.quantised
    ranks = [
        (is_constant(x), i in kept, is_scale(x.dtype), not x.ndim, is_integer(x.dtype))
        for i, x in enumerate(inputs.arrays)
    ]
    return ranks.index(min(ranks))


def is_constant(x: Array) -> bool:
    """Scalars, indices and masks would lose their meaning if they were drawn or scaled."""
    return not x.ndim or is_integer(x.dtype) or is_mask(x)


def _following(shape: Shape, changes: list[tuple[Shape, Shape]]) -> Shape:
    """An axis follows one of equal length: the one in its place from the end, or else the only one."""
    if same := [new for old, new in changes if old == shape]:
        return same[0]
    if shape and any(len(old) != len(new) for old, new in changes):
        raise UlpscopeError("Keep the example's number of axes in each shape, or give one shape per input.")
    found = []
    for axis, n in enumerate(shape, -len(shape)):
        in_place = {new[axis] for old, new in changes if -axis <= len(old) and old[axis] == n}
        anywhere = {m for old, new in changes for k, m in zip(old, new, strict=True) if k == n != 1}
        if len(lengths := in_place or anywhere or {n}) > 1:
            raise UlpscopeError(
                f"In the example's input of shape {shape_text(shape)}, the length {n} could become "
                f"{' or '.join(map(str, sorted(lengths)))}. Give one shape per input, or an example whose "
                "lengths differ."
            )
        found.append(lengths.pop())
    return tuple(found)


def in_dtype(side: Side, dtype: str) -> Side:
    """If the side is a module or one of its methods, a copy with its float parameters in that dtype."""
    for name, adapter in FRAMEWORKS.items() if isinstance(side, Local) else ():
        if adapter.is_module(getattr(side.function, "__self__", side.function)):
            try:
                function: Any = copy.deepcopy(side.function)
                getattr(function, "__self__", function).to(dtype=getattr(library(name), dtype))
            except Exception as error:
                raise UlpscopeError(f"Cannot cast a copy of {side.name} to {dtype}: {error}") from error
            return dataclasses.replace(side, function=function)  # type: ignore[call-arg]
    return side
