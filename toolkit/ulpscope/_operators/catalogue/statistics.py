"""Reductions other than sums: products, extremes, spreads and norms."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array, Format
from ulpscope._operators.balls import mapped
from ulpscope._operators.enclosures import (
    as_balls,
    by_signs,
    divided,
    enclosing,
    factors,
    from_formula,
    in_orders,
    log,
    monotone,
    peaks,
    power,
    root,
    squares,
    summed,
)
from ulpscope._operators.operator import Operator, Shape, spelled_in
from ulpscope._operators.tape import ball

from .reductions import REDUCING, onnx_reduction, reduced, reduction_spellings, terms_of


def _prod(x: Array, axis: Any = None, keepdims: bool = False, order: str = "forward") -> Array:
    terms = terms_of(x, axis, keepdims)
    if order == "pairwise":
        return terms[..., ::2].prod(-1) * terms[..., 1::2].prod(-1)
    return (terms if order == "forward" else terms[..., ::-1]).prod(-1)


def _extreme(pick: Callable[..., Any], x: Array, axis: Any = None, keepdims: bool = False) -> Array:
    return monotone(partial(pick, axis=-1), terms_of(x, axis, keepdims))


def _median(x: Array, axis: Any = None, halve_first: bool = False) -> Array:
    terms = terms_of(x, axis, False)
    ranked, n = monotone(np.sort, terms), terms.shape[-1]
    low, high = ranked[..., (n - 1) // 2], ranked[..., n // 2]
    return divided(low, 2) + divided(high, 2) if halve_first else divided(low + high, 2)


def _nonempty_domain(x: Array, axis: Any, keepdims: bool = False) -> Shape:
    if terms_of(x, axis, keepdims).shape[-1] == 0:
        raise ValueError("it needs at least one element along the axis")
    return reduced(x, axis, keepdims)


def logsumexp(x: Array, axis: Any = None, keepdims: bool = False, order: str = "pairwise") -> Array:
    terms = terms_of(x, axis, keepdims)
    shift = peaks(terms)
    shift = np.where(np.abs(shift) < math.inf, shift, 0)
    return shift[..., 0] + log(summed(np.exp(terms - shift), order))


def log_sum_noise(x: Array, form: Format, axis: Any, keepdims: bool = True) -> Array:
    """The shifted exponentials add up to at least 1, and that sum is rounded before the logarithm."""
    terms = np.sort(terms_of(x, axis, keepdims))
    return np.fmin(np.exp(terms[..., :-1] - terms[..., -1:]).sum(-1), form.eps / 2)


def _var(x: Array, axis: Any = None, keepdims: bool = False, ddof: int = 0, order: str = "pairwise") -> Array:
    terms = terms_of(x, axis, keepdims)
    if (n := terms.shape[-1]) == 0:
        return np.full(terms.shape[:-1], np.nan)
    if x.dtype == object:
        # With the only division last, a result that is a tie between two floats stays exact.
        return squares(terms * n - terms.sum(-1, keepdims=True)).sum(-1) / (n * n * (n - ddof))
    if order == "forward":
        # Welford's updates, from the running means.
        counts = np.arange(1, n, dtype=terms.real.dtype)
        steps = terms[..., 1:] - np.cumsum(terms[..., :-1], -1) / counts
        return divided(summed(squares(steps) * (counts / (counts + 1)), order), n - ddof)
    return divided(summed(squares(terms - summed(terms, order)[..., None] / n), order), n - ddof)


def _std(x: Array, *args: Any, **params: Any) -> Array:
    return root(_var(x, *args, **params))


def _spread_domain(x: Array, axis: Any, keepdims: bool, ddof: Any) -> Shape:
    if type(ddof) is not int or ddof < 0 or 0 < terms_of(x, axis, keepdims).shape[-1] <= ddof:
        raise ValueError("ddof must be a whole number below the number of elements")
    return reduced(x, axis, keepdims)


def vector_norm(
    x: Array, ord: Any = 2, axis: Any = None, keepdims: bool = False, order: str = "pairwise"
) -> Array:
    terms, p = terms_of(x, axis, keepdims), float(ord)
    if p == 2:
        return root(summed(squares(terms), order))
    sizes = np.abs(terms)
    if p == 0 and x.dtype == object:
        return mapped(lambda z: 1 if z > 0 else 0 if z.is_zero() else ball(0).union(1), sizes).sum(-1)
    if p == 0:
        return (sizes != 0).sum(-1).astype(sizes.dtype)
    if p == 1 or terms.shape[-1] == 0:
        return summed(sizes, order)
    if math.isinf(p):
        return _extreme(np.max if p > 0 else np.min, sizes, -1)
    return power(summed(power(sizes, p), order), 1 / (as_balls(p).item() if x.dtype == object else p))


def norm_domain(x: Array, ord: Any, axis: Any, keepdims: bool) -> Shape:
    if type(ord) not in (int, float) and ord not in ("inf", "-inf"):
        raise ValueError('the order of a norm must be a number, "inf" or "-inf"')
    return (_nonempty_domain if float(ord) < 0 else reduced)(x, axis, keepdims)


def _onnx_norm(ord: Any, axis: Any, keepdims: bool) -> str | None:
    return onnx_reduction(f"ReduceL{ord:.0f}", axis, keepdims) if ord in (1, 2) else None


def _extremum(name: str, pick: Callable[..., Any]) -> Operator:
    plain = partial(_extreme, pick)
    return Operator(
        name,
        exact=enclosing(plain),
        spellings=reduction_spellings(name)
        | {"torch": f"torch.a{name}(x, () if axis is None else axis, keepdims)"},
        domain=_nonempty_domain,
        special=plain,
        orders=[plain],
        unrounded=True,
        gradients={"x": {"unrounded": True}},
        integer_result="int",
        complex_inputs=False,
        work=lambda shape: 5 * math.prod(shape),
        **REDUCING,
    )


def _spread(name: str, function: Callable[..., Array]) -> Operator:
    def paddle(ddof: int, **params: Any) -> str | None:
        return f"paddle.{name}(x, axis, unbiased={ddof == 1}, keepdim=keepdims)" if ddof in (0, 1) else None

    return Operator(
        name,
        spellings={
            "numpy": f"numpy.{name}(x, axis, ddof=ddof, keepdims=keepdims)",
            "jax": f"jax.numpy.{name}(x, axis, ddof=ddof, keepdims=keepdims)",
            "torch": f"torch.{name}(x, axis, correction=ddof, keepdim=keepdims)",
            "paddle": paddle,
        },
        params=REDUCING["params"] | {"ddof": 0},
        repeats="axis",
        choices=REDUCING["choices"] | {"ddof": (0, 1)},
        domain=_spread_domain,
        **from_formula(function),
        real_result=True,
        work=lambda shape: 8 * math.prod(shape),
    )


def _torch_prod(axis: Any, keepdims: bool) -> str:
    if axis is None:
        return "torch.prod(x).reshape([1] * x.ndim)" if keepdims else "torch.prod(x)"
    if isinstance(axis, tuple):
        return "x" + "".join(f".prod({n}, True)" for n in axis) + ("" if keepdims else ".squeeze(axis)")
    return "torch.prod(x, axis, keepdims)"


OPERATORS = (
    Operator(
        "prod",
        exact=enclosing(_prod),
        spellings=reduction_spellings("prod") | {"torch": _torch_prod},
        domain=reduced,
        special=lambda x, **params: _prod(factors(x), **params),
        orders=in_orders(_prod),
        integer_result="int",
        **REDUCING,
    ),
    _extremum("max", np.max),
    _extremum("min", np.min),
    Operator(
        "logsumexp",
        spellings={
            "scipy": "scipy.special.logsumexp(x, axis, keepdims=keepdims)",
            "jax": "jax.nn.logsumexp(x, axis, keepdims=keepdims)",
            "torch": "torch.logsumexp(x, tuple(range(x.ndim)) if axis is None else axis, keepdims)",
            "paddle": "paddle.logsumexp(x, axis, keepdims)",
            "onnxruntime": partial(onnx_reduction, "ReduceLogSumExp"),
        },
        domain=reduced,
        **from_formula(logsumexp),
        noise=log_sum_noise,
        cancels=True,
        complex_inputs=False,
        work=lambda shape: 4 * math.prod(shape),
        **REDUCING,
    ),
    _spread("var", _var),
    _spread("std", _std),
    Operator(
        "vector_norm",
        spellings={
            "numpy": "numpy.linalg.vector_norm(x, ord=float(ord), axis=axis, keepdims=keepdims)",
            "jax": "jax.numpy.linalg.vector_norm(x, ord=float(ord), axis=axis, keepdims=keepdims)",
            "torch": "torch.linalg.vector_norm(x, float(ord), axis, keepdims)",
            "paddle": "paddle.linalg.vector_norm(x, float(ord), axis, keepdims)",
            "onnxruntime": _onnx_norm,
        },
        params={"ord": 2} | REDUCING["params"],
        repeats="axis",
        choices={"ord": (2, 1, "inf", 0, 3, -1)} | REDUCING["choices"],
        domain=norm_domain,
        **from_formula(vector_norm, infinities=False),
        real_result=True,
        work=lambda shape: 6 * math.prod(shape),
    ),
    Operator(
        "median",
        exact=enclosing(_median),
        spellings=spelled_in("median(x, axis)", "numpy", "paddle", "jax.numpy"),
        params={"axis": None},
        repeats="axis",
        choices={"axis": (None, 0, -1, 1)},
        domain=_nonempty_domain,
        special=by_signs(np.median),
        orders=[_median, partial(_median, halve_first=True)],
        complex_inputs=False,
        work=lambda shape: 20 * math.prod(shape),
    ),
)
