"""The usual bugs of quantised kernels, each as a change to a sound quantiser."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ulpscope._arrays.formats import FLOATS, Array, Format

from .precisions import ANY_BLOCKS, Precision, across
from .quantiser import COLUMN, ROW, TENSOR, Codes, Element, Integers, held_in, lowest


@dataclass(frozen=True, eq=False)
class Mistake:
    name: str
    # It completes "actual matches expected if ...", with the operand's name for {}.
    condition: str
    advice: str
    changes: dict[str, Any]
    # Made in both factors of a product, it changes nothing.
    cancels_in_pairs: bool = False


def _moved_scales(axis: int, shift: int, wraps: bool, _: Element, codes: Codes) -> Codes:
    """Along the terms, the rows, or with axis 0 through memory."""
    scales = codes.scales if axis else codes.scales.ravel()
    indices = np.arange(scales.shape[axis]) + shift
    moved = scales.take(indices, axis, mode="wrap" if wraps else "clip")
    return codes._replace(scales=moved.reshape(codes.scales.shape))


def _first_scale(axes: tuple[int, ...], _: Element, codes: Codes) -> Codes:
    return codes._replace(scales=codes.scales[tuple(slice(1 if n in axes else None) for n in range(5))])


def _transposed_scales(is_stored_so: bool, _: Element, codes: Codes) -> Codes:
    batch, rows, _, terms, _ = shape = codes.scales.shape
    grid = codes.scales.reshape((batch, rows, terms) if is_stored_so else (batch, terms, rows))
    return codes._replace(scales=grid.swapaxes(1, 2).reshape(shape))


def _scaled_by(factor: float, _: Element, codes: Codes) -> Codes:
    return codes._replace(scales=codes.scales * factor)


def _inverted_scales(_: Element, codes: Codes) -> Codes:
    return codes._replace(scales=1 / codes.scales)


def _without_scales(_: Element, codes: Codes) -> Codes:
    return codes._replace(scales=np.ones_like(codes.scales))


def _swapped_pairs(_: Element, codes: Codes) -> Codes:
    count = codes.values.shape[-1]
    return codes._replace(values=codes.values[..., np.minimum(np.arange(count) ^ 1, count - 1)])


def _read_as(other: Format, element: Any, codes: Codes) -> Codes:
    return codes._replace(values=codes.values.astype(element.dtype).view(other.dtype).astype(float))


def _zero_point(factor: float, added: float, _: Element, codes: Codes) -> Codes:
    return codes._replace(zeros=codes.zeros * factor + added)


def _unclamped(element: Element, x: Array) -> Array:
    if isinstance(element, Integers):
        return (x - lowest(element)) % 2**element.bits + lowest(element)
    return held_in(element, x)


def _on_scales(precision: Precision) -> Iterator[Mistake]:
    step = "Check the index and the strides with which the scales are loaded."
    for axis, unit in ((3, "block's scale"), (1, "row's scale"), (0, "scale in memory")):
        for shift, wraps in ((1, True), (-1, True), (1, False), (-1, False)):
            text = f"each block of {{}} takes the {'next' if shift > 0 else 'previous'} {unit}"
            yield Mistake(
                "a neighbour's scale", text, step, {"misread": partial(_moved_scales, axis, shift, wraps)}
            )
    for axes, text in (
        ((0, 1, 3), "all of {} takes its first scale"),
        ((3,), "each row of {} takes its first block's scale"),
        ((1,), "all rows of {} take the first row's scales"),
    ):
        yield Mistake("one scale for all", text, step, {"misread": partial(_first_scale, axes)})
    for is_stored_so in (True, False):
        misread = partial(_transposed_scales, is_stored_so)
        yield Mistake(
            "blocks along the wrong axis", "the scales of {} are transposed", step, {"misread": misread}
        )
    step = "Multiply by each scale once, when the codes are read back."
    yield Mistake("a missing scale", "the scales of {} are left out", step, {"misread": _without_scales})
    yield Mistake("an inverted scale", "the scales of {} are inverted", step, {"misread": _inverted_scales})
    step = f"Give a scale to each block that {precision.name} has, along the axis that is summed."
    for block in dict.fromkeys([*map(across, precision.blocks), TENSOR, ROW, *ANY_BLOCKS]):
        if block not in precision.blocks:
            is_across = block == COLUMN or across(block) in precision.blocks
            name = "one scale for all" if 0 in block[:2] else "a wrong block size"
            name = "blocks along the wrong axis" if is_across else name
            yield Mistake(name, f"the quantiser of {{}} has {block.words}", step, {"block": block})


def twin_of(form: Format) -> Format | None:
    """The float8 format with the same fields and another bias: in fnuz, the same bits mean half the value."""
    stem = form.name.removesuffix("uz").removesuffix("fn")
    twins = (FLOATS[name] for name in (f"{stem}fn", stem, f"{stem}fnuz") if name in FLOATS)
    return next((each for each in twins if each.emin != form.emin), None)


def _on_encoding(element: Format) -> Iterator[Mistake]:
    if other := twin_of(element):
        factor = 2.0 ** (other.emin - element.emin)
        text = f"the {element.name} bits of {{}} are read as {other.name}"
        step = "Convert between the two: the scale changes by a factor of 2, and the bits 0x80 are no zero."
        yield Mistake("fn and fnuz mixed up", text, step, {"misread": partial(_read_as, other)})
        text += f", which is a factor of {factor:g}"
        yield Mistake("fn and fnuz mixed up", text, step, {"misread": partial(_scaled_by, factor)})


def _on_zero_points(element: Integers) -> Iterator[Mistake]:
    half, step = 2**element.precision, "Subtract the zero point that was added, in the same signedness."
    for text, factor, added in (
        ("is 1 too large", 1, 1),
        ("is 1 too small", 1, -1),
        ("is left out", 0, 0),
        ("is left out", 0, -half),
        ("is added, not subtracted", -1, 0),
        ("is added, not subtracted", -1, -2 * half),
        (f"is {half} too large, as for unsigned codes", 1, half),
        (f"is {half} too small, as for signed codes", 1, -half),
    ):
        misread = partial(_zero_point, factor, added)
        yield Mistake("a wrong zero point", f"the zero point of {{}} {text}", step, {"misread": misread})


def mistakes(precision: Precision) -> Iterator[Mistake]:
    """Of two with the same effect, the earlier has the better description."""
    element, step = precision.element, "Round to the nearest code."
    if np.trunc not in precision.roundings:
        yield Mistake(
            "truncation", "the codes of {} are truncated, not rounded", step, {"rounding": np.trunc}
        )
        yield Mistake("truncation", "the codes of {} are rounded down", step, {"rounding": np.floor})
    if not precision.is_scaled:
        return
    step = f"Clamp to the range of {element.name} before the cast."
    yield Mistake("a missing clamp", "the codes of {} are not clamped", step, {"overflow": _unclamped})
    if element.bits == 4:
        step = "Unpack the two halves of each byte in the order in which they were packed."
        swap = {"misread": _swapped_pairs}
        yield Mistake("swapped nibbles", "the nibbles of {} are swapped", step, swap, cancels_in_pairs=True)
    yield from _on_zero_points(element) if isinstance(element, Integers) else _on_encoding(element)
    yield from _on_scales(precision)
