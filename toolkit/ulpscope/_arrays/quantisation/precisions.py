"""What `precision=` can name, and the variants of each that are legitimate."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpscope._arrays.formats import FLOATS, Array, Format
from ulpscope._common.errors import UlpscopeError, unknown

from . import scales
from .quantiser import (
    COLUMN,
    MATRIX,
    ROW,
    TENSOR,
    Element,
    Integers,
    Quantiser,
    ScaleBlock,
    ScaleRule,
    ties_away,
    ties_to_zero,
    ties_up,
)

_TIES = (np.rint, ties_away, ties_up, ties_to_zero)
_GROUPS = tuple(ScaleBlock(1, n) for n in (256, 128, 64, 32, 16))
ANY_BLOCKS = (TENSOR, ROW, *_GROUPS, *(ScaleBlock(n, n) for n in (128, 64, 32)), MATRIX, COLUMN)
_HALVES = (FLOATS["bfloat16"], FLOATS["float16"])


@dataclass(frozen=True)
class Precision:
    name: str
    element: Element
    blocks: tuple[ScaleBlock, ...] = (TENSOR,)
    rules: tuple[ScaleRule, ...] = (scales.UNSCALED,)
    roundings: tuple[Callable[[Array], Array], ...] = _TIES
    # The precisions with other elements that go by this name too.
    siblings: tuple[str, ...] = ()

    @property
    def usual(self) -> Quantiser:
        return Quantiser(self.element, self.blocks[0], self.rules[0])

    @property
    def is_scaled(self) -> bool:
        return self.rules != (scales.UNSCALED,)

    @property
    def allows_fixed_scale(self) -> bool:
        return self.is_scaled and TENSOR in self.blocks

    @property
    def is_standard(self) -> bool:
        """Whether a specification fixes its blocks and scales, so that all its variants are known."""
        return self.rules in (scales.FOR_MX, scales.FOR_NVFP4)

    def scalings(self, either_axis: bool = False) -> list[Quantiser]:
        """Each legitimate choice of blocks and of the rule for their scales."""
        blocks = [*self.blocks, *(map(across, self.blocks) if either_axis else ())]
        roundings = [np.rint, *(each for each in self.roundings if each not in _TIES)]
        choices = itertools.product(roundings, self.rules, dict.fromkeys(blocks))
        return [Quantiser(self.element, block, rule, rounding=rounding) for rounding, rule, block in choices]

    def stand_ins(self) -> list["Precision"]:
        """Its siblings, and the usual formats with more digits. A side may use any of them instead."""
        finer = [x for x in _STAND_INS if PRECISIONS[x].element.precision > self.element.precision]
        return [PRECISIONS[name] for name in dict.fromkeys([*self.siblings, *finer])]


def across(block: ScaleBlock) -> ScaleBlock:
    return block._replace(rows=block.terms, terms=block.rows)


def arithmetics(own: Quantiser) -> Iterator[Quantiser]:
    """The same scaling, computed in other formats or by another formula. That moves only near ties."""
    single, double = FLOATS["float32"], FLOATS["float64"]
    yield from (own.but(value_form=form) for form in (single, *_HALVES))
    if own.rule.is_exact:
        return
    yield from (own.but(read_form=form) for form in (None, *_HALVES))
    forms = [(single, single), (double, double), *((x, y) for x in _HALVES for y in (single, x))]
    formulas = ("scale", "1 / scale", "largest / peak", "before rounding")
    for (scale_form, quotient_form), formula in itertools.product(forms, formulas):
        yield own.but(scale_form=scale_form, quotient_form=quotient_form, formula=formula)


def _mx(name: str, element: str, *siblings: str) -> Precision:
    return Precision(name, FLOATS[element], (ScaleBlock(1, 32),), scales.FOR_MX, siblings=siblings)


def _scaled(element: Element) -> Precision:
    rules = scales.FOR_INTEGERS if isinstance(element, Integers) else scales.FOR_FLOATS
    return Precision(element.name, element, ANY_BLOCKS, rules)


_TF32 = Format("tf32", 11, FLOATS["float32"].emin, FLOATS["float32"].largest, 19)
# The likelier come first, for naming the precision that a kernel uses.
PRECISIONS = {
    each.name: each
    for each in (
        Precision("float32", FLOATS["float32"]),
        # Tensor cores may simply ignore the low bits.
        Precision("tf32", _TF32, roundings=(*_TIES, np.trunc)),
        *(Precision(form.name, form) for form in _HALVES),
        *(_scaled(FLOATS[name]) for name in ("float8_e4m3fn", "float8_e5m2")),
        *(_scaled(Integers(bits)) for bits in (8, 4)),
        _mx("mxfp8", "float8_e4m3fn", "mxfp8_e5m2"),
        _mx("mxfp8_e5m2", "float8_e5m2"),
        _mx("mxfp6", "float6_e3m2fn", "mxfp6_e2m3"),
        _mx("mxfp6_e2m3", "float6_e2m3fn"),
        _mx("mxfp4", "float4_e2m1fn"),
        Precision(
            "nvfp4", FLOATS["float4_e2m1fn"], (ScaleBlock(1, 16), ScaleBlock(16, 16)), scales.FOR_NVFP4
        ),
    )
}
LIKELY = tuple(PRECISIONS.values())
PRECISIONS["mxfp8_e4m3"] = _mx("mxfp8_e4m3", "float8_e4m3fn")
PRECISIONS |= {
    form.name: _scaled(form)
    for form in FLOATS.values()
    if form.signed and form.bits <= 8 and form.name not in PRECISIONS
}
_STAND_INS = ("tf32", "bfloat16", "float16", "float8_e4m3fn", "int8", "mxfp8", "mxfp6_e2m3", "mxfp6")
_SYNONYMS = {
    "fp8": "float8_e4m3fn",
    "mxfp6_e3m2": "mxfp6",
    "uint8": "int8",
    "uint4": "int4",
    "float4_e2m1fn_x2": "float4_e2m1fn",
}


def _block(text: str) -> ScaleBlock:
    if text in ("tensor", "row"):
        return TENSOR if text == "tensor" else ROW
    if not (found := re.fullmatch(r"(?:([1-9]\d{0,5})x)?([1-9]\d{0,5})", text)):
        raise UlpscopeError(
            f"After the colon comes tensor, row, or a block such as 128 or 128x128; not {text!r}."
        )
    return ScaleBlock(int(found[1] or 1), int(found[2]))


def _is_within(block: ScaleBlock, other: ScaleBlock) -> bool:
    return all(0 < own <= most or not most for own, most in zip(block[:2], other[:2], strict=True))


def as_precision(given: Any) -> Precision | None:
    """From a name or a dtype. "int8:row" and "int4:32" also name the most elements that may share a scale."""
    if given is None or isinstance(given, Precision):
        return given
    text = getattr(given, "__name__", str(given)).removeprefix("torch.").lower()
    name, colon, size = text.partition(":")
    if not (precision := PRECISIONS.get(_SYNONYMS.get(name, name))):
        raise unknown("precision", name, PRECISIONS)
    if not colon:
        return precision
    if precision.blocks != ANY_BLOCKS:
        raise UlpscopeError(f"{name} has no choice of blocks, so write precision={name!r}.")
    block = _block(size)
    blocks = dict.fromkeys([block, *(each for each in ANY_BLOCKS if _is_within(each, block))])
    return dataclasses.replace(precision, name=f"{precision.name}:{size}", blocks=tuple(blocks))
