"""Whether a side's backward pass is the derivative of its own forward pass, by differences in float64."""

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, is_integer, widen
from ulpscope._common.errors import NoReference
from ulpscope._interpreters.promotion import promote
from ulpscope._interpreters.watch import Watch
from ulpscope._sides.gradients import BackwardSide
from ulpscope._sides.side import Inputs

from . import thresholds


def derivative_error(side: BackwardSide, inputs: Inputs, name: str, gradient: Array) -> float | None:
    """How far `gradient` is from the slopes along random directions, relative to them.

    It is 0 if they agree, and None if the slopes cannot tell, as at a kink or behind a raw pointer.
    """
    point, rng = widen(side.value_of(name, inputs)), np.random.default_rng(0)
    shifted, watch = side.shifted(name), Watch(side.framework, point.dtype)
    dy = np.concatenate([widen(x).ravel() for x in inputs.arrays[len(side.inputs) :]])

    def result(step: Array) -> Array:
        case = inputs.followed_by([step])
        arrays = [x if is_integer(x.dtype) else widen(x) for x in case.arrays]
        return widen(promote(shifted, case, arrays, watch)).ravel()

    with ieee():
        sizes = np.where(point == 0, np.abs(point).mean() or 1.0, np.nan_to_num(np.abs(point), posinf=0))
    try:
        base, changes = result(np.zeros_like(point)), []
        for _ in range(thresholds.DIRECTIONS):
            step = np.asarray(
                thresholds.DERIVATIVE_STEP * sizes * rng.standard_normal(point.shape), point.dtype
            )
            ahead, behind = result(step), result(-step)
            with ieee():
                changes.append(
                    [np.vdot(gradient, step), np.vdot(dy, ahead - base), np.vdot(dy, base - behind)]
                )
    except NoReference:
        return None
    with ieee():
        claimed, after, before = np.real(changes).T
        slope = (after + before) / 2
        scale = max(np.linalg.norm(slope), np.linalg.norm(claimed))
        # The two one-sided slopes part at a kink, and wherever rounding is left.
        error, doubt = np.linalg.norm(slope - claimed), np.linalg.norm(after - before)
        # A gradient that cancels to zero leaves nothing but float64's rounding of the results.
        if error <= np.finfo(float).eps * thresholds.SOUND_SCORE * np.linalg.norm(dy * base):
            return 0.0
    if error <= thresholds.DERIVATIVE_MARGIN * doubt + thresholds.FINEST_DERIVATIVE_ERROR * scale:
        return 0.0 if error <= thresholds.MOST_DERIVATIVE_DOUBT * scale else None
    return float(error / scale) if watch.thorough and np.isfinite(error) else None
