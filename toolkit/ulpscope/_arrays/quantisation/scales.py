"""The ways in which libraries choose a block's scale."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ulpscope._arrays.formats import FLOATS, Array

from .quantiser import Quantiser, ScaleRule, held_in, lowest

Fitted = tuple[Array, Any]
_E4M3 = FLOATS["float8_e4m3fn"]
_LEAST_E8M0 = 2.0**-127


def _fixed(own: Quantiser, low: Array, high: Array) -> Fitted:
    return np.full(low.shape, own.fixed_scale), 0.0


def _fixed_from_zero(own: Quantiser, low: Array, high: Array) -> Fitted:
    return np.full(low.shape, own.fixed_scale), lowest(own.element)


def _by_peak(beyond: float, own: Quantiser, low: Array, high: Array) -> Fitted:
    return np.maximum(-low, high) / (own.element.largest + beyond), 0.0


def _by_signed_peak(own: Quantiser, low: Array, high: Array) -> Fitted:
    return np.where(-low > high, low, high) / lowest(own.element), 0.0


def _by_each_end(own: Quantiser, low: Array, high: Array) -> Fitted:
    return np.maximum(low / lowest(own.element), high / own.element.largest), 0.0


def _by_range(rounding: Callable[[Array], Array], own: Quantiser, low: Array, high: Array) -> Fitted:
    least = lowest(own.element)
    scales = held_in(own.scale_form, (high - low) / (own.element.largest - least))
    return scales, least - rounding(low / np.where(scales == 0, 1, scales))


def _binade(x: Array) -> Array:
    return np.ldexp(0.5, np.frexp(x)[1])


def _power_of_two(rounding: str, own: Quantiser, low: Array, high: Array) -> Fitted:
    peak, largest = np.maximum(-low, high), np.array(own.element.largest)
    if rounding == "fitting":
        return np.maximum(np.exp2(np.ceil(np.log2(peak / largest))), _LEAST_E8M0), 0.0
    # A peak above this many times its binade counts for the next one.
    bound = {"down": 2.0, "up": np.nextafter(1, 2), "even": 2 - 2.0**-own.element.precision}[rounding]
    binade = np.where(peak >= bound * _binade(peak), 2, 1) * _binade(peak)
    return np.maximum(binade / _binade(largest), _LEAST_E8M0), 0.0


def _in_e4m3(has_tensor_scale: bool, own: Quantiser, low: Array, high: Array) -> Fitted:
    scales = np.maximum(-low, high) / own.element.largest
    outer = (scales.max() / _E4M3.largest or 1.0) if has_tensor_scale else 1.0
    return held_in(_E4M3, (scales / outer).clip(2.0**_E4M3.emin, _E4M3.largest)) * outer, 0.0


UNSCALED = ScaleRule("", _fixed, is_exact=True)
FIXED = ScaleRule("fixed at {:.4g}", _fixed)
FIXED_UNSIGNED = ScaleRule("fixed at {:.4g}, unsigned", _fixed_from_zero)
PEAK = ScaleRule("from the largest magnitude", partial(_by_peak, 0))
FITTING_POWER = ScaleRule("the least power of two that fits", partial(_power_of_two, "fitting"), True)
FOR_FLOATS = (PEAK, FITTING_POWER)
FOR_INTEGERS = (
    PEAK,
    ScaleRule("with a zero point", partial(_by_range, np.rint)),
    ScaleRule("with an offset", partial(_by_range, np.asarray)),
    ScaleRule("the largest magnitude half a step out of range", partial(_by_peak, 0.5)),
    ScaleRule("the largest magnitude at the lowest code", partial(_by_peak, 1)),
    ScaleRule("from the signed peak", _by_signed_peak),
    ScaleRule("from whichever end needs more", _by_each_end),
    FITTING_POWER,
)
# The first is the OCP specification's. torchao calls them floor, rceil, ceil and even.
FOR_MX = (
    ScaleRule("the exponent rounded down", partial(_power_of_two, "down"), True),
    FITTING_POWER,
    ScaleRule("the exponent rounded up", partial(_power_of_two, "up"), True),
    ScaleRule("the exponent of the rounded peak", partial(_power_of_two, "even"), True),
)
FOR_NVFP4 = (
    ScaleRule("float8 scales under a tensor scale", partial(_in_e4m3, True)),
    ScaleRule("float8 scales", partial(_in_e4m3, False)),
)
