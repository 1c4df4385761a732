"""A tape with a step before each operand that a low-precision kernel may quantise."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._arrays.quantisation.quantiser import Quantiser

from .tape import Tape, TapeSlot, TapeStep

# For each kind of product, the axis of each factor that is summed over. None stands for all but the first.
_FACTORS: dict[str, tuple[int | None, ...]] = {"matmul": (-1, -2), "convolution": (None, None)}
# A smaller input is a scale or an option.
_LEAST_OPERAND = 2


@dataclass(frozen=True)
class Operand:
    # The position of its own step, and of the one that it reads.
    step: int
    source: int
    label: str
    axis: int | None
    # The position of the product that it is a factor of, or 0 if there is none.
    product: int
    # It is an input or a weight, and no rounding comes before its quantisation.
    is_stored: bool
    # It is made from an input of 8 bits or fewer, and so is quantised already.
    is_quantised: bool

    def as_rows(self, x: Array) -> Array:
        """With the summed axis last."""
        if x.ndim < 2 or self.axis is None:
            return x.reshape(len(x) if x.ndim > 1 else 1, -1)
        return x.swapaxes(self.axis, -1)

    def quantised(self, quantiser: Quantiser | None, x: Array) -> Array:
        if quantiser is None or not x.size:
            return x
        rows = quantiser(self.as_rows(x))
        return rows.reshape(x.shape) if x.ndim < 2 or self.axis is None else rows.swapaxes(self.axis, -1)


def ancestors(steps: Sequence[TapeStep], ends: Iterable[int]) -> set[int]:
    """`ends`, and every step that they depend on."""
    found = set(ends)
    for i in reversed(range(len(steps))):
        if i in found:
            found.update(steps[i].operands)
    return found


def _places(tape: Tape, values: Sequence[Any], with_result: bool) -> tuple[list[int], list[int]]:
    """The products whose factors are operands, and the steps whose results are."""
    used = sorted(ancestors(tape.steps, [tape.result]))
    floats = [i for i in used if getattr(values[i], "dtype", None) == np.float64]
    if products := [i for i in floats if tape.steps[i].name in _FACTORS]:
        return products, [tape.result] if with_result else []
    leaves = [i for i in floats if not tape.steps[i].operands and values[i].size >= _LEAST_OPERAND]
    is_seen = tape.steps[tape.result].name != "the function"
    return [], [*leaves, tape.result] if is_seen and tape.result not in leaves else leaves


def with_operands(tape: Tape, arrays: Sequence[Array], with_result: bool) -> tuple[Tape, list[Operand]]:
    """The new steps change nothing yet. The function's own casts are switched off."""
    products, results = _places(tape, tape.run(arrays, {}), with_result)
    steps, operands, moved = list[TapeStep](), list[Operand](), dict[int, TapeSlot]()
    narrow = {i for i, x in enumerate(arrays) if x.itemsize == 1 and x.dtype != bool}

    def add_operand(source: int, axis: int | None, product: int, label: str) -> TapeSlot:
        before = ancestors(steps, [source])
        is_stored = all(steps[i].moves or not steps[i].operands for i in before)
        is_quantised = bool(before & narrow) and not (with_result and not product)
        operands.append(Operand(len(steps), source, label, axis, product, is_stored, is_quantised))
        place = steps[source].place
        steps.append(TapeStep("quantise", np.asarray, (TapeSlot(source),), label, place=place, varies=True))
        return TapeSlot(len(steps) - 1)

    # The inputs have to stay the first steps.
    for i, step in enumerate(tape.steps):
        args = [moved[x] if type(x) is TapeSlot else x for x in step.args]
        if i in products:
            axes = _FACTORS[step.name]
            product = len(steps) + len(axes)
            for k, axis in enumerate(axes):
                args[k] = add_operand(args[k], axis, product, steps[args[k]].label)
        if step.name == "cast":
            step, args = replace(step, run=np.array, moves=True), [args[0], float]
        steps.append(replace(step, args=tuple(args)))
        moved[i] = TapeSlot(len(steps) - 1)
        for due in (x for x in results if max(x, len(arrays) - 1) == i):
            label = "the result" if due == tape.result and tape.steps[due].operands else tape.steps[due].label
            moved[due] = add_operand(moved[due], -1, 0, label)
    wider = copy.copy(tape)
    wider.steps, wider.result = steps, moved[tape.result]
    return wider, operands


def with_steps(tape: Tape, replaced: dict[int, TapeStep]) -> Tape:
    changed = copy.copy(tape)
    changed.steps = [replaced.get(i, step) for i, step in enumerate(tape.steps)]
    return changed
