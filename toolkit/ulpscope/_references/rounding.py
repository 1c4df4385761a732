"""Rounds an enclosure once, and says whether every number in it rounds alike."""

import math
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array, Format
from ulpscope._operators.estimates import split_balls
from ulpscope._operators.operator import Estimate

# An enclosure decides an element once it is this many bits narrower than the element's ULP.
GUARD_BITS = 12
# From this many balls on, rounding them together is quicker.
_MANY = 32


def dyadic(number: Any) -> tuple[int, int]:
    """An exact Arb number as a ratio. Past any format's range it is pulled in, to keep the integers short."""
    mantissa, exponent = map(int, number.man_exp())
    if abs(size := mantissa.bit_length() + exponent) > 1200:
        mantissa, exponent = (1 if mantissa > 0 else -1), (1200 if size > 0 else -1200)
    return mantissa << max(exponent, 0), 1 << max(-exponent, 0)


def _round_ball(ball: Any, form: Format) -> tuple[float, int, float, bool]:
    """As `Format.round_ratio`, and whether every number in the ball rounds alike."""
    if not ball.is_finite():
        return math.nan, 0, 0.0, False
    value, unit, offset = form.round_ratio(*dyadic(ball.mid()))
    if ball.is_exact():
        return value, unit, offset, True
    mantissa, exponent = ball.rad().man_exp()
    narrow = int(mantissa).bit_length() + int(exponent) <= unit - GUARD_BITS
    if narrow and abs(offset) < 0.499 and math.isfinite(value):
        decided = True
    else:
        ends = (form.round_ratio(*dyadic(end))[0] for end in (ball.lower(), ball.upper()))
        decided = all(end == value for end in ends) and (narrow or math.isinf(value))
    return (0.0 if value == 0 and ball.contains(0) else value), unit, offset, decided


def round_estimate(estimate: Estimate, form: Format) -> Array:
    """One row for each element, as from `_round_ball`. Overflow stays open, as does an unknown side
    of a tie or of a power of two."""
    high, low, radius = (part.ravel() for part in estimate)
    fraction, binade = np.frexp(high)
    # Just below a power of two, the exact value lies in the binade beneath.
    binade -= (np.abs(fraction) == 0.5) & (np.sign(low) == -np.sign(high))
    unit = np.where(high == 0, form.least, np.maximum(binade - form.precision, form.least))
    scaled = np.ldexp(high, -unit)
    steps = np.rint(scaled)
    past_tie = scaled - steps == np.sign(low) / 2
    steps = np.copysign(steps + past_tie * np.sign(low), high)
    offset, value = (scaled - steps) + np.ldexp(low, -unit), np.ldexp(steps, unit)
    reach = np.ldexp(radius, -unit)
    narrow = (
        (reach <= 2.0**-GUARD_BITS) & (np.abs(offset) + reach < 0.5 - 2.0**-40) & (np.abs(high) > 2 * radius)
    )
    narrow &= (np.abs(fraction) != 0.5) | (np.abs(low) > radius)
    decided = ((radius == 0) | narrow) & (np.abs(value) <= form.largest)
    return np.stack([value, unit, offset, decided], axis=1)


def round_balls(balls: list[Any], form: Format) -> Array:
    table = round_estimate(split_balls(balls), form) if len(balls) >= _MANY else np.zeros((len(balls), 4))
    rest = np.flatnonzero(table[:, 3] == 0)
    table[rest] = np.reshape([_round_ball(balls[i], form) for i in rest], (-1, 4))
    return table
