"""Elementwise choices between an input and a constant."""

import math
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array, Format
from ulpscope._operators.balls import mapped
from ulpscope._operators.elementwise import elementwise, is_minus_zero
from ulpscope._operators.operator import Operator, Shape, spelled_in
from ulpscope._operators.tape import ball


def _numbers(x: Array, **params: Any) -> Shape:
    if any(type(value) not in (int, float, type(None)) for value in params.values()):
        raise ValueError(f"{', '.join(params)} must be numbers or None")
    return x.shape


def _clip_domain(x: Array, min: Any, max: Any) -> Shape:
    _numbers(x, min=min, max=max)
    if (min is None and max is None) or (None not in (min, max) and min > max):
        raise ValueError("it needs min, max or both, in that order")
    return x.shape


def _clip(x: Any, min: Any, max: Any) -> Any:
    if min is not None and not x >= min:
        x = ball(min) if x < min else x.max(min)
    if max is not None and not x <= max:
        x = ball(max) if x > max else x.min(max)
    return x


def _nan_to_num(x: Array, form: Format, nan: Any, posinf: Any, neginf: Any) -> Array:
    def element(z: Any) -> Any:
        if isinstance(z, float):
            return ball((nan or 0) if math.isnan(z) else z)
        if z.is_finite() or not z.is_exact():
            return z
        given, end = (posinf, form.largest) if z > 0 else (neginf, -form.largest)
        return ball(end if given is None else given)

    return mapped(element, x)


def _replaced(x: Array, nan: Any, **ends: Any) -> Array:
    return np.nan_to_num(x, nan=nan or 0, **ends)


def _copysign(x: Any, y: Any) -> Any:
    size = abs(ball(x))
    return -size if y < 0 or is_minus_zero(y) else size if y >= 0 else size.union(-size)


OPERATORS = (
    elementwise(
        "clip",
        _clip,
        lambda x, min, max: np.clip(x, min, max),
        spelled_in("clip(x, min, max)"),
        "",
        params={"min": 0, "max": 1},
        choices={"min": (0, -0.5, None), "max": (1, 0.25)},
        domain=_clip_domain,
        definable=True,
        unrounded=True,
        truncates=True,
    ),
    Operator(
        "nan_to_num",
        exact=_nan_to_num,
        spellings=spelled_in("nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf)"),
        params={"nan": 0.0, "posinf": None, "neginf": None},
        choices={"nan": (0.0, 2.0), "posinf": (None, 3.0), "neginf": (None, -3.0)},
        domain=_numbers,
        definable=True,
        special=_replaced,
        orders=[_replaced],
        unrounded=True,
        reads_format=True,
        elementwise=True,
        integer_result="int",
        complex_inputs=False,
    ),
    elementwise(
        "copysign",
        _copysign,
        np.copysign,
        spelled_in("copysign(x, y)"),
        "",
        inputs=("x", "y"),
        cut="zeros",
        definable=True,
        unrounded=True,
    ),
)
