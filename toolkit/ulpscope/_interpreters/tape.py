"""A function as a list of steps on NumPy arrays, which can be run in float64 with some steps replaced."""

import functools
import linecache
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ulpscope._arrays.formats import FLOATS, Array, Format, is_integer, widen
from ulpscope._common.errors import NoReference

# A longer function is a whole model, which has too many places to edit.
MOST_STEPS = 300
ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "matmul": np.matmul}
REDUCTIONS = {"sum": np.sum, "max": np.max, "min": np.min}
_LABELS = {"sum": "the sum", "max": "the maximum", "min": "the minimum", "matmul": "the matrix product"}
_LIBRARIES = ("torch", "numpy", "scipy", "ulpscope")
COUNT = "the number of terms"


class TapeSlot(int):
    """As an argument of a step, the result of the step at this position."""


@dataclass(frozen=True)
class TapeStep:
    name: str
    run: Callable[..., Any]
    args: tuple[Any, ...] = ()
    # What messages call its result and its constants, and the user's line.
    label: str = ""
    names: Mapping[float, str] = field(default_factory=dict)
    place: str = ""
    # The format in which the function itself computes it.
    form: Format = FLOATS["float64"]
    # It depends on a float input, unlike a table or a mask.
    varies: bool = False
    # It only moves elements, as a view or a copy does.
    moves: bool = False
    # A run with simulated rounding errors gives it none.
    is_exact: bool = False
    # If it adds terms at indices, a `run` in which the terms of a repeated index overwrite each other.
    overwriting: Callable[..., Any] | None = None

    @functools.cached_property
    def operands(self) -> list[TapeSlot]:
        return [x for x in self.args if type(x) is TapeSlot]


def as_wide(x: Any) -> Array:
    x = np.asarray(x)
    return x if is_integer(x.dtype) else widen(x)


def rounded(x: Array, form: Format) -> Array:
    return widen(np.asarray(x).astype(form.dtype))


def _reduced(name: str, x: Array, axes: tuple[int, ...], keepdims: bool) -> Any:
    return REDUCTIONS[name](x, axis=axes, keepdims=keepdims)  # type: ignore[operator]


class Tape:
    """The first steps stand for the inputs. A framework's `call_recorded` adds the others."""

    def __init__(self, arrays: Sequence[Array], labels: Sequence[str], form: Format) -> None:
        self.steps = [
            TapeStep("input", as_wide, label=label, varies=not is_integer(x.dtype))
            for x, label in zip(arrays, labels, strict=True)
        ]
        self.form, self.result = form, TapeSlot(0)
        # Some step writes into an earlier result.
        self.writes = False
        # How many elements the inputs, the constants and the steps' results have.
        self.elements = sum(x.size for x in arrays)
        # The fields of the steps that are being added.
        self.context: dict[str, Any] = {}

    def add(self, name: str, run: Callable[..., Any], *args: Any, **fields: Any) -> TapeSlot:
        if len(self.steps) >= MOST_STEPS:
            raise NoReference(f"it has more than {MOST_STEPS} steps")
        operands = [self.steps[x] for x in args if type(x) is TapeSlot]
        label = _LABELS.get(name, f"the result of {name}")
        if fields.get("moves") and len(operands) == 1:
            label = operands[0].label
        step = TapeStep(name, run, args, label, varies=any(x.varies for x in operands))
        self.steps.append(replace(step, **self.context | fields))
        return TapeSlot(len(self.steps) - 1)

    def constant(self, x: Array, label: str = "") -> TapeSlot:
        self.elements += x.size
        x = x.copy()  # the function may write to it, and so may a run of the tape
        return self.add("constant", lambda: as_wide(x.copy()), label=label or f"a tensor of shape {x.shape}")

    def arithmetic(self, name: str, a: Any, b: Any, **fields: Any) -> TapeSlot:
        return self.add(name, ARITHMETIC[name], a, b, **fields)

    def cast(self, x: TapeSlot, form: Format) -> TapeSlot:
        """A cast below the result's precision is part of the formula, as in quantisation."""
        if form.precision < self.form.precision:
            return self.add("cast", rounded, x, form, label=self.steps[x].label)
        return self.add("cast", np.array, x, float, moves=True)

    def reduce(
        self, name: str, x: TapeSlot, shape: Sequence[int], axes: Any, keepdims: bool, correction: float = 0
    ) -> TapeSlot:
        """One of REDUCTIONS, or "mean", "var" or "std" as the sums that they are made of."""
        axes = range(len(shape)) if axes is None else np.atleast_1d(axes).tolist()
        axes = tuple(sorted(axis % len(shape) for axis in axes))
        if name in REDUCTIONS:
            return self.add(name, functools.partial(_reduced, name), x, axes, keepdims)
        if name == "std":
            return self.add("sqrt", np.sqrt, self.reduce("var", x, shape, axes, keepdims, correction))
        if name == "var":
            centred = self.arithmetic("sub", x, self.reduce("mean", x, shape, axes, True))
            x = self.add("square", np.square, centred)
        count = float(math.prod(shape[axis] for axis in axes) - correction)
        total, label = self.reduce("sum", x, shape, axes, keepdims), "variance" if name == "var" else name
        return self.arithmetic("div", total, count, names={count: COUNT}, label=f"the {label}")

    def run(
        self,
        arrays: Sequence[Array],
        replaced: Mapping[int, TapeStep],
        known: Sequence[Any] = (),
        after: Callable[[TapeStep, list[Any], Any], Any] | None = None,
        keep: bool = True,
    ) -> list[Any]:
        """Each step's result, or without `keep` only the last needed. `after` may change each new result.

        `known` holds the results of the unedited run, which are used where no replaced step affects them.
        """
        steps = [replaced.get(i, step) for i, step in enumerate(self.steps)]
        last_use = {} if keep else {x: i for i, step in enumerate(steps) for x in step.operands}
        values: list[Any] = []
        for i, step in enumerate(steps):
            is_known = known and not self.writes and i not in replaced
            if is_known and all(values[x] is known[x] for x in step.operands):
                values.append(known[i])
                continue
            args = [values[x] if type(x) is TapeSlot else x for x in step.args]
            if i < len(arrays):
                args = [arrays[i].copy() if self.writes else arrays[i]]
            try:
                value = step.run(*args)
            except Exception as error:
                raise NoReference(f"{step.name} does not run in float64 ({error})") from error
            values.append(after(step, args, value) if after else value)
            for x in step.operands:
                if last_use.get(x) == i and x != self.result:
                    values[x] = None
        return values

    def result_on(self, arrays: Sequence[Array], replaced: Mapping[int, TapeStep]) -> Array:
        """The result alone, in as little memory as its steps need."""
        return np.asarray(self.run(arrays, replaced, keep=False)[self.result])


def user_line() -> tuple[str, dict[str, Any]]:
    """The running line of the user's function, or else of a library's layer, and the variables in both."""
    frame: Any = sys._getframe(1)
    place, found = "", dict[str, Any]()
    while frame and frame.f_code.co_name != "call_recorded":
        is_own = str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES
        if is_own or (frame.f_code.co_name == "forward" and not place):
            place = source_line(frame.f_code.co_filename, frame.f_lineno)
            found.update(_variables(frame, place.partition(": ")[2]))
        if is_own:
            break
        frame = frame.f_back
    return place, found


def _variables(frame: Any, code: str) -> Iterator[tuple[str, Any]]:
    for path in re.findall(r"(?<![\w.])[A-Za-z_][\w.]*", code):
        first, *attributes = path.split(".")
        value = frame.f_locals.get(first, frame.f_globals.get(first))
        for attribute in attributes:  # no property is run; a module keeps its weights in `_parameters`
            own = getattr(value, "__dict__", {})
            value = own.get(attribute, own.get("_parameters", {}).get(attribute))
        yield path.removeprefix("self."), value


def source_line(file: str, line: int) -> str:
    is_cell = "ipykernel_" in file or file.startswith("<ipython")
    place, code = f"{'cell' if is_cell else os.path.basename(file)}:{line}", linecache.getline(file, line)
    return f"{place}: {code.strip()[:200]}" if code.strip() else ""


def constant_names(*scopes: Mapping[str, Any]) -> dict[float, str]:
    """The name of each number that has just one in a scope, also as float32. Later scopes take precedence."""
    names: dict[float, str] = {}
    for scope in scopes:
        numbers = [(value, name) for name, value in scope.items() if type(value) in (int, float)]
        values = [value for value, _ in numbers]
        names |= {float(value): name for value, name in numbers if values.count(value) == 1}
    return {float(np.float32(value)): name for value, name in names.items()} | names
