"""grid_sample: an image or a volume read at the positions that a grid gives, from -1 to 1 across it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ulpscope._arrays.formats import Array, Format
from ulpscope._operators.balls import flint, rational
from ulpscope._operators.enclosures import unknown_where_nan
from ulpscope._operators.operator import Operator, Shape

_CHOICES = {
    "mode": ("bilinear", "nearest"),
    "padding_mode": ("zeros", "border", "reflection"),
    "align_corners": (True, False),
}
# Computing a position in pixels takes up to this many roundings.
_ROUNDINGS = 8
# Beyond this drift, those roundings add up to half a pixel, and a reflected position could be anywhere.
_LOST_DRIFT = 1 / 16


def _floor(c: Array) -> Array:
    return np.frompyfunc(lambda q: q.floor() + 0 * q, 1, 1)(c) if c.dtype == object else np.floor(c)


def _rationals(g: Array) -> Array:
    """Balls or floats as rationals; what is not finite becomes 0."""
    balls = map(flint().arb, g.ravel().tolist())
    values = [rational(ball) if ball.is_finite() else flint().fmpq(0) for ball in balls]
    return np.array(values, object).reshape(g.shape)


def _position(g: Array, size: int, align_corners: bool) -> Array:
    """In pixels, with pixel centres at whole numbers."""
    return (g + 1) * (size - 1) / 2 if align_corners else ((g + 1) * size - 1) / 2


def _padded(c: Array, size: int, padding_mode: str, align_corners: bool) -> tuple[Array, Array]:
    """The position once the padding rule has moved it, and the derivative of that move."""
    sign = np.ones(c.shape, int)
    if padding_mode == "zeros":
        return c, sign
    if padding_mode == "reflection" and size > 1:
        # In half pixels from the first mirror.
        start, span = (0, 2 * size - 2) if align_corners else (1, 2 * size)
        turn = 2 * c + start
        turn = turn - _floor(turn / (2 * span)) * (2 * span)
        sign = np.where(turn > span, -1, 1)
        c = (np.where(turn > span, 2 * span - turn, turn) - start) / 2
    low, high = c <= 0, c >= size - 1
    return np.where(low, 0 * c, np.where(high, 0 * c + (size - 1), c)), np.where(low | high, 0, sign)


class _Tap(NamedTuple):
    """Along one axis, per grid point: a pixel (`size` if outside), its weight, and that weight's slope."""

    pixel: Array
    weight: Array
    slope: Array


def _pixel(whole: Array, size: int) -> Array:
    return np.where((whole >= 0) & (whole < size), whole, size).astype(int)


def _taps(g: Array, size: int, mode: str, padding_mode: str, align_corners: bool) -> list[_Tap]:
    exact = g.dtype == object
    g = _rationals(g) if exact else np.nan_to_num(g, posinf=0, neginf=0)
    c, sign = _padded(_position(g, size, align_corners), size, padding_mode, align_corners)
    low = _floor(c)
    part, slope = c - low, (0 * c + (size - 1 if align_corners else size)) / 2 * sign.astype(c.dtype)
    if mode == "nearest":
        up = (2 * part > 1) | ((2 * part == 1) & (_floor(low / 2) * 2 != low))
        taps = [(np.where(up, low + 1, low), 0 * c + 1, 0 * c)]
    else:
        taps = [(low, 1 - part, -slope), (low + 1, part, slope)]
    if exact:
        ball = np.frompyfunc(flint().arb, 1, 1)
        return [_Tap(_pixel(whole, size), ball(weight), ball(slope)) for whole, weight, slope in taps]
    return [_Tap(_pixel(whole, size), weight, slope) for whole, weight, slope in taps]


def _sizes(x: Array, grid: Array) -> list[tuple[Array, int]]:
    """Per axis of the image, its positions and its length. The grid lists them from the last axis."""
    return [(grid[..., -1 - axis], size) for axis, size in enumerate(x.shape[2:])]


def _corners(x: Array, grid: Array, **params: Any) -> Iterator[tuple[_Tap, ...]]:
    return itertools.product(*(_taps(g, size, **params) for g, size in _sizes(x, grid)))


def _framed(x: Array) -> Array:
    """Channels last, with a row and a column of zeros for whatever lies outside."""
    framed = np.zeros((len(x), *(size + 1 for size in x.shape[2:]), x.shape[1]), x.dtype)
    _inside(framed)[...] = x
    return framed


def _inside(framed: Array) -> Array:
    return np.moveaxis(framed[(slice(None), *[slice(-1)] * (framed.ndim - 2))], -1, 1)


def _space(x: Array) -> Shape:
    """The axes between batch and channel, where channels come last."""
    return tuple(range(1, x.ndim - 1))


def _at(*pixels: Array) -> tuple[Array, ...]:
    return np.arange(len(pixels[0])).reshape(-1, *[1] * len(pixels)), *pixels


def _place(taps: Sequence[_Tap]) -> tuple[Array, ...]:
    return _at(*(tap.pixel for tap in taps))


def _weight(taps: Sequence[_Tap]) -> Array:
    return np.asarray(math.prod(tap.weight for tap in taps))[..., None]


def _not_finite(grid: Array) -> Array:
    """The grid points that are not finite. No library defines a result for them."""
    finite = np.frompyfunc(lambda g: g.is_finite(), 1, 1)(grid) if grid.dtype == object else np.isfinite(grid)
    return np.asarray(~finite.astype(bool).all(-1, keepdims=True))


def _sample(x: Array, grid: Array, **params: Any) -> Array:
    framed = _framed(x)
    terms = (framed[_place(taps)] * _weight(taps) for taps in _corners(x, grid, **params))
    return np.moveaxis(np.where(_not_finite(grid), np.nan, sum(terms)), -1, 1)


def _special(x: Array, grid: Array, **params: Any) -> Array:
    """Only the nearest pixel carries an infinity or NaN by rule. A finite value here decides nothing."""
    taps = next(_corners(x, grid.astype(object), **params))
    ruled = ~_not_finite(grid) & (params["mode"] == "nearest")
    return np.moveaxis(np.where(ruled, _framed(x)[_place(taps)], 1.0), -1, 1)


def _gradient_x(x: Array, grid: Array, dy: Array, **params: Any) -> Array:
    total = np.zeros_like(_framed(x))
    for taps in _corners(x, grid, **params):
        np.add.at(total, _place(taps), np.moveaxis(dy, 1, -1) * _weight(taps))
    return np.where(_not_finite(grid).any(_space(x), keepdims=True), np.nan, _inside(total))


def _gradient_grid(x: Array, grid: Array, dy: Array, **params: Any) -> Array:
    framed, total = _framed(x), np.zeros(grid.shape, dy.dtype)
    for taps in _corners(x, grid, **params):
        pull = (framed[_place(taps)] * np.moveaxis(dy, 1, -1)).sum(-1)
        factors = ([tap.slope if tap is own else tap.weight for tap in taps] for own in taps[::-1])
        total += np.stack([math.prod(each, start=pull) for each in factors], -1)
    return np.where(_not_finite(grid), np.nan, total)


def _drift(g: Any, size: int, form: Format) -> Any:
    """In pixels, what one rounding does to a position."""
    return form.eps / 4 * size * (1 + abs(g))


def _nearby(x: Array, grid: Array, form: Format, mode: str, **params: Any) -> tuple[list[Any], Array]:
    """The pixels that a rounded position could touch, and how far one rounding moves the weights."""
    axes, drifts = [], []
    for g, size in _sizes(x, grid):
        g = np.clip(np.nan_to_num(g), -1e30, 1e30)
        drifts.append(_drift(g, size, form))
        reach = np.maximum(_ROUNDINGS * drifts[-1], 1e-9 * size * (1 + abs(g)))
        ends = [
            _padded(_position(g, size, params["align_corners"]) + way * reach, size, **params)[0]
            for way in (-1, 1)
        ]
        axes.append([_pixel(np.floor(end) + step, size) for end in ends for step in (0, 1)])
    return list(itertools.starmap(_at, itertools.product(*axes))), np.minimum(sum(drifts), 1)[..., None]


def _spread(x: Array, grid: Array, form: Format, **params: Any) -> tuple[Array, Array, Array]:
    """Per grid point and channel, the range and the size of the pixels nearby; and the drift."""
    places, drift = _nearby(x, grid, form, **params)
    framed = _framed(x)
    values = np.array([framed[place] for place in places])
    spread, size = np.ptp(values, axis=0), np.abs(values).max(0)
    if params["padding_mode"] == "reflection":
        # Far enough out, rounding can land on any pixel.
        anywhere = 2 * np.abs(framed).max(_space(x), keepdims=True)
        spread, size = (np.where(drift > _LOST_DRIFT, anywhere, each) for each in (spread, size))
    return spread, size, drift


def _noise(x: Array, grid: Array, form: Format, **params: Any) -> Array:
    spread, size, drift = _spread(x, grid, form, **params)
    return np.moveaxis(spread * drift + size * form.eps / 2, -1, 1)


def _noise_x(x: Array, grid: Array, dy: Array, form: Format, **params: Any) -> Array:
    places, drift = _nearby(x, grid, form, **params)
    drift = drift if params["mode"] == "bilinear" else 0 * drift
    total, terms = np.zeros_like(_framed(x)), np.abs(np.moveaxis(dy, 1, -1)) * (drift + form.eps / 2)
    for place in places:
        np.add.at(total, place, terms / 2 ** (x.ndim - 2))
    if params["padding_mode"] == "reflection":
        total += np.where(drift > _LOST_DRIFT, terms, 0).sum(_space(x), keepdims=True)
    return _inside(total)


def _noise_grid(x: Array, grid: Array, dy: Array, form: Format, **params: Any) -> Array:
    spread, size, drift = _spread(x, grid, form, **params)
    pull = (np.abs(np.moveaxis(dy, 1, -1)) * (spread * drift + size * form.eps)).sum(-1, keepdims=True)
    return pull * np.array(x.shape[:1:-1]) * (0.5 if params["mode"] == "bilinear" else 0)


def _candidates(g: Any, size: int, form: Format, exactly: bool, mode: str, **params: Any) -> set[int]:
    """The pixels that are nearest to the position, as it is or as rounding may leave it."""
    c = _position(_rationals(np.array([g])), size, params["align_corners"])
    reach = _rationals(np.array([0.0 if exactly else min(_ROUNDINGS * _drift(float(g), size, form), 1e300)]))[
        0
    ]
    if reach > 2 * size:
        inside = params["padding_mode"] == "reflection" or abs(c[0]) < reach + size
        if inside:
            return set(range(size + 1 if params["padding_mode"] == "zeros" else size))
        reach *= 0
    steps = int(reach.ceil()) + 1
    c = _padded(np.concatenate([c + reach * k / steps for k in range(-steps, steps + 1)]), size, **params)[0]
    return {*_pixel(_floor((2 * c + 1) / 2), size).tolist(), *_pixel(-_floor((1 - 2 * c) / 2), size).tolist()}


def _choices_at(point: Array, x: Array, form: Format, exactly: bool, **params: Any) -> list[list[int]]:
    axes = zip(point[::-1], x.shape[2:], strict=True)
    return [sorted(_candidates(g, size, form, exactly, **params)) for g, size in axes]


def _excuse(index: Shape, got: Any, x: Array, grid: Array, form: Format, **params: Any) -> str:
    """Halfway between two pixels either is nearest, and beside that, rounding picks."""
    batch, channel, *point = index
    if params["mode"] == "nearest":
        image = np.pad(x[batch, channel], (0, 1))
        for cause, exactly in (("non_unique", True), ("ill_conditioned", False)):
            values = image[np.ix_(*_choices_at(grid[(batch, *point)], x, form, exactly, **params))]
            if (
                np.unique(values).size > 1
                if got is None
                else np.isclose(values, got, 0, 0, equal_nan=True).any()
            ):
                return cause
    return ""


def _excuse_x(index: Shape, got: Any, x: Array, grid: Array, dy: Array, form: Format, **params: Any) -> str:
    for point in grid[index[0]].reshape(-1, x.ndim - 2) if params["mode"] == "nearest" else ():
        choices = _choices_at(point, x, form, False, **params)
        if max(map(len, choices)) > 1 and all(map(list.__contains__, choices, index[2:])):
            return "undecided"
    return ""


def _excuse_grid(
    index: Shape, got: Any, x: Array, grid: Array, dy: Array, form: Format, **params: Any
) -> str:
    """The derivative jumps at each pixel's centre."""
    size, g = x.shape[-1 - index[-1]], np.array([grid[index]], float)
    c, reach = _position(g, size, params["align_corners"])[0], _ROUNDINGS * _drift(g[0], size, form)
    within = params["padding_mode"] == "reflection" or -1 - reach <= c <= size + reach
    return "undecided" if params["mode"] == "bilinear" and within and abs(c - np.rint(c)) <= reach else ""


def _domain(x: Array, grid: Array, **params: Any) -> Shape:
    for name, allowed in _CHOICES.items():
        if repr(params[name]) not in map(repr, allowed):
            raise ValueError(f"{name} must be {' or '.join(map(repr, allowed))}")
    if x.ndim not in (4, 5) or grid.ndim != x.ndim or grid.shape[-1] != x.ndim - 2 or len(grid) != len(x):
        raise ValueError("x must be (n, c, h, w) and grid (n, i, j, 2), or a volume and (n, i, j, k, 3)")
    if 0 in x.shape[2:]:
        raise ValueError("an image without pixels cannot be sampled")
    return *x.shape[:2], *grid.shape[1:-1]


def _aims(x: Shape, grid: Shape, align_corners: bool, **params: Any) -> dict[str, list[float]]:
    """Pixel centres, the ties between them and the borders, out to the second reflection."""
    values = {0.0, -1.0, 1.0}
    for size in x[2:]:
        if span := size - 1 if align_corners else size:
            values |= {
                (halves if align_corners else halves + 1) / span - 1
                for halves in range(-2 * size - 2, 4 * size + 2)
            }
    return {"grid": sorted(values, key=lambda value: (abs(value), value))}


def _onnx(mode: str, padding_mode: str, align_corners: bool) -> str:
    settings = f'mode="{"linear" if mode == "bilinear" else mode}", padding_mode="{padding_mode}"'
    return f"out = GridSample<{settings}, align_corners={int(align_corners)}>(x, grid)"


_CALL = "nn.functional.grid_sample(x, grid, mode, padding_mode, align_corners)"
OPERATORS = (
    Operator(
        "grid_sample",
        inputs=("x", "grid"),
        exact=unknown_where_nan(_sample),
        spellings={"torch": f"torch.{_CALL}", "paddle": f"paddle.{_CALL}", "onnxruntime": _onnx},
        params={name: allowed[0] for name, allowed in _CHOICES.items()},
        choices=_CHOICES,
        aims=_aims,
        axes="nchw,nij2",
        repeats="nij",
        domain=_domain,
        special=_special,
        orders=[_sample],
        unrounded=lambda mode, **params: mode == "nearest",
        noise=_noise,
        excuse=_excuse,
        cancels=True,
        complex_inputs=False,
        gradients={
            "x": {
                "exact": unknown_where_nan(_gradient_x),
                "orders": [_gradient_x],
                "noise": _noise_x,
                "excuse": _excuse_x,
            },
            "grid": {
                "exact": unknown_where_nan(_gradient_grid),
                "orders": [_gradient_grid],
                "noise": _noise_grid,
                "excuse": _excuse_grid,
            },
        },
        input_shapes=lambda shape: (shape, (*shape[:1], *shape[2:], len(shape[2:]))),
        work=lambda x, grid: math.prod(x) + math.prod(grid) * (30 + 5 * x[1]),
        shapes=((1, 1, 4, 4),),
    ),
)
