"""Cheap routes to an exact result: two float64 for each element, and a proven bound on what they miss."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ulpscope._arrays.double_double import two_product, two_sum
from ulpscope._arrays.formats import Array

from .balls import flint
from .operator import Estimate

# A matrix is split into at most this many slices; what is left goes into the error bound.
_SLICES = 5
# Taylor polynomials have this many terms, of which the first few are summed in double-double.
_TERMS, _DOUBLED = 14, 4
# The distance between the centres of the expansions.
_SPACING = 2.0**-5
# An expansion costs as much as Arb needs for about this many elements.
_SHARING = 24


def split_balls(balls: list[Any]) -> Estimate:
    """The radius is never zero, since a remainder could have underflowed."""
    high = list(map(float, balls))
    rests = [ball - part for ball, part in zip(balls, high, strict=True)]
    total, low = two_sum(np.array(high), np.array(list(map(float, rests))))
    radius = np.array([float(rest.rad()) for rest in rests])
    return Estimate(total, low, radius * (1 + 2.0**-20) + np.abs(total) * 2.0**-100 + 2.0**-1000)


def _sliced(x: Array, axis: int, bits: int) -> tuple[list[Array], Array, Array]:
    """x / 2**exponent as a sum of slices of whole numbers, each 2**bits times finer. Also what is left."""
    exponent = np.frexp(np.abs(x).max(axis, keepdims=True))[1]
    rest, slices = x * np.ldexp(1.0, -exponent), list[Array]()
    while len(slices) < _SLICES and (not slices or rest.any()):
        rest *= 2.0**bits
        slices.append(np.rint(rest))
        rest -= slices[-1]
    return slices, exponent, rest != 0


def sliced_product(x: Array, y: Array) -> Estimate | None:
    """Of matrix stacks, by Ozaki's splitting: the slices are so short that BLAS multiplies them exactly."""
    sizes = np.abs(x), np.abs(y)
    if min(x.ndim, y.ndim) < 2 or not all(((s == 0) | (s > 1e-90) & (s < 1e90)).all() for s in sizes):
        return None
    terms = x.shape[-1]
    bits = (53 - terms.bit_length()) // 2
    (left, up, x_rest), (right, across, y_rest) = _sliced(x, -1, bits), _sliced(y, -2, bits)
    high: Any = None
    for i, j in sorted(np.ndindex(len(left), len(right)), key=sum):
        part = left[i] @ right[j] * 2.0 ** (-bits * (i + j + 2))
        if high is None:
            high, low, radius = part, np.zeros_like(part), np.zeros_like(part)
            continue
        high, carry = two_sum(high, part)
        low, lost = two_sum(low, carry)
        radius += np.abs(lost)
    if x_rest.any() or y_rest.any():
        # Scaled, each factor is below 1, and lacks less than one unit of the last slice.
        touched = x_rest.astype(float) @ (y != 0) + (x != 0).astype(float) @ y_rest
        radius += touched * 2.0 ** (-bits * _SLICES)
    high, low = two_sum(high, low)
    if (zero := high == 0).any():
        # Only a sum of nothing but -0 is -0.
        high[zero] = np.where(np.copysign(1, x) @ np.copysign(1, y) == -terms, -0.0, 0.0)[zero]
    scale = np.ldexp(1.0, up + across)
    return Estimate(high * scale, low * scale, radius * (1 + 2.0**-40) * scale)


def _coefficients(series: Callable[..., Any], point: Any, params: dict[str, Any]) -> list[Any]:
    before, flint().ctx.cap = flint().ctx.cap, _TERMS + 1
    try:
        result = series(flint().arb_series([point, 1], prec=_TERMS + 1), **params)
        assert result.prec > _TERMS
        return [result[k] for k in range(_TERMS + 1)]
    except (ValueError, ZeroDivisionError):
        return [flint().arb.nan()] * (_TERMS + 1)
    finally:
        flint().ctx.cap = before


def _expansions(
    series: Callable[..., Any], centres: Array, reaches: Array, params: dict[str, Any]
) -> tuple[Array, Array, Array]:
    """By power and centre: the coefficients' two parts, and what each power adds to the error."""
    balls = []
    for centre, reach in zip(centres.tolist(), reaches.tolist(), strict=True):
        # Lagrange's remainder is the next coefficient, somewhere between the centre and the input.
        remainder = _coefficients(series, flint().arb(centre, reach), params)[-1]
        balls += [*_coefficients(series, flint().arb(centre), params)[:-1], remainder]
    high, low, radius = (part.reshape(-1, _TERMS + 1).T.copy() for part in split_balls(balls))
    # Horner's rule rounds twice for each power in float64, and far less in double-double.
    share = np.array([2.0**-96] * _DOUBLED + [2.0**-48] * (_TERMS - _DOUBLED) + [1.0])
    return high, low, radius + np.abs(high) * share[:, None]


def taylor(series: Callable[..., Any], singular_at_zero: bool = False) -> Callable[..., Estimate | None]:
    """From a function of Arb's power series. It is expanded about each point that many inputs are near."""

    def estimate(x: Array, **params: Any) -> Estimate | None:
        flat = x.ravel()
        spacing = np.ldexp(_SPACING / 4, np.frexp(flat)[1]) if singular_at_zero else np.full(x.size, _SPACING)
        spacing = np.minimum(spacing, _SPACING)
        nearest = np.where(
            (np.abs(flat) < 1024) & (spacing > 1e-20), np.rint(flat / spacing) * spacing, np.inf
        )
        centres, which, counts = np.unique(nearest, return_inverse=True, return_counts=True)
        shared = (counts >= _SHARING) & np.isfinite(centres)
        if 2 * counts[shared].sum() < x.size:
            return None
        kept = np.flatnonzero(shared[which])
        which, h = (np.cumsum(shared) - 1)[which[kept]], flat[kept] - nearest[kept]
        reaches, size = np.zeros(shared.sum()), np.abs(h)
        np.maximum.at(reaches, which, size)
        highs, lows, errors = _expansions(series, centres[shared], reaches, params)
        high, low, radius = np.zeros(h.size), np.zeros(h.size), errors[_TERMS][which]
        for k in reversed(range(_TERMS)):
            radius = radius * size + errors[k][which]
            if k >= _DOUBLED:
                high = high * h + highs[k][which]
                continue
            product, rest = two_product(high, h)
            high, carry = two_sum(highs[k][which], product)
            low = low * h + (rest + carry + lows[k][which])
        found = Estimate(np.zeros(x.shape), np.zeros(x.shape), np.full(x.shape, math.inf))
        for part, values in zip(found, (*two_sum(high, low), radius * (1 + 2.0**-40)), strict=True):
            part.flat[kept] = values
        return found

    return estimate
