"""An operator that stands for two functions in the explorer, and says how to draw their inputs."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import DTYPES, Array, is_integer, round_to, widen
from ulpscope._common.errors import UlpscopeError
from ulpscope._operators.distributions import Cell
from ulpscope._operators.operator import Operator
from ulpscope._sides.detect import bound_to, check_some_function
from ulpscope._sides.resolve import resolve
from ulpscope._sides.side import Inputs

from .tolerance.calibrate import drawn


def _undeclared(*inputs: Any) -> Any:
    raise NotImplementedError("only its sides say what this operator computes")


def inferred(name: str, count: int, **fields: Any) -> Operator:
    """The operator that stands for functions of `count` inputs."""
    inputs = tuple(f"x{i}" for i in range(count))
    return Operator(name, _undeclared, {}, _undeclared, inputs, inferred=True, **fields)


def _count(function: Any) -> int:
    try:
        arguments = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):
        return int(getattr(function, "nin", 1))
    return (
        sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in arguments) or 1
    )


def _main(arrays: Sequence[Array]) -> Array:
    return next((x for x in arrays if not is_integer(x.dtype)), arrays[0])


def _like(x: Array, cell: Cell, shape: tuple[int, ...], rng: np.random.Generator | None) -> Array:
    """Without a generator, the example itself. Otherwise the cell's values, at its mean and spread."""
    values = widen(x)
    if rng is not None or x.shape != shape:
        fresh = dataclasses.replace(cell, dtype=values.dtype.name, scale=1.0).array(
            rng or np.random.default_rng(0), shape
        )
        values = values.mean() + values.std() * fresh
    return np.asarray(values * cell.scale)


def stand_in(sides: Sequence[Any], inputs: Any) -> tuple[Operator, Cell, Sequence[Any]]:
    """The operator, the kind of case to begin with, and the sides."""
    check_some_function(resolved := [resolve(side, None) for side in sides])
    functions = [each.function for each in resolved if each.function]
    if inputs is None:
        return (
            inferred("your functions", max(map(_count, functions), default=1)),
            Cell((16, 16), "float32", "normal", 1.0),
            sides,
        )
    given = drawn(inputs, None, np.random.default_rng(0)) if callable(inputs) else Inputs.of(inputs)
    example = given.arrays
    sides = [side if isinstance(side, str) else bound_to(resolve(side, None), given) for side in sides]
    main = _main(example)

    def from_draw(cell: Cell, rng: np.random.Generator | None) -> tuple[Array, ...]:
        arrays, dtype = drawn(inputs, None, rng or np.random.default_rng(0)).arrays, DTYPES[cell.dtype]
        if is_integer(dtype) != is_integer(main.dtype):
            raise UlpscopeError(f"draw(rng) gives {main.dtype}, which cannot be rounded to {dtype}.")
        with ieee():
            return tuple(
                x
                if is_integer(x.dtype) or x.dtype != main.dtype
                else np.asarray(round_to(widen(x) * cell.scale, dtype))
                for x in arrays
            )

    def like_example(cell: Cell, rng: np.random.Generator | None) -> tuple[Array, ...]:
        """A length that changes in the first input changes wherever it stands. Masks and indices are kept."""
        if len(cell.shape) != main.ndim and len(example) > 1:
            raise UlpscopeError(
                f"The example's first input has {main.ndim} axes. Keep that many in each shape."
            )
        ends, arrays = dict(zip(range(-main.ndim, 0), cell.shape, strict=False)), []
        lengths = dict(zip(main.shape, cell.shape, strict=False))
        for x in example:
            shape = (
                cell.shape
                if x is main
                else tuple(
                    ends[axis] if axis in ends and main.shape[axis] == n else lengths.get(n, n)
                    for axis, n in zip(range(-x.ndim, 0), x.shape, strict=True)
                )
            )
            with ieee():
                kept = x is not main and (is_integer(x.dtype) or not x.ndim or np.isinf(widen(x)).any())
                fresh = np.resize(x, shape) if kept else _like(x, cell, shape, rng)
                arrays.append(
                    fresh.astype(DTYPES[cell.dtype]) if x.dtype == main.dtype else fresh.astype(x.dtype)
                )
        return tuple(arrays)

    sample, axes = (from_draw, "") if callable(inputs) else (like_example, "...")
    return (
        inferred("your functions", len(example), sample=sample, axes=axes),
        Cell(main.shape, main.dtype.name, "normal", 1.0),
        sides,
    )
