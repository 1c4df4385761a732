"""ATen's operations in terms of the exact forms. Arguments have ATen's names, with `x` for the first.

An output that is None has no form, which matters only if it is used. `real` is the true result.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ulpscope._arrays.formats import Array
from ulpscope._interpreters.exact_arithmetic import (
    apply,
    as_balls,
    clip,
    each,
    exact,
    least_squares,
    pseudoinverse,
    ranked,
    stored,
    wholes,
)

from .calls import mapped, tensors

Form = Callable[..., Any]


def _axes(x: Array, dim: Any) -> Any:
    if x.ndim == 0 or dim is None or dim == []:
        return None
    return tuple(dim) if isinstance(dim, list) else dim


def _reduction(name: str) -> Form:
    return lambda x, dim=None, keepdim=False, **rest: exact(
        name, x, axis=_axes(x, dim), keepdims=keepdim, **rest
    )


def _along(name: str) -> Form:
    return lambda x, dim, half_to_float=False: exact(name, np.atleast_1d(x), axis=dim).reshape(x.shape)


def _variance(name: str) -> Form:
    def form(x: Array, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Array:
        return _reduction(name)(x, dim, keepdim, ddof=1 if correction is None else correction)

    return form


def _plus(x: Any, y: Any, factor: Any = 1) -> Array:
    return exact("add", x, y if factor == 1 else exact("multiply", y, factor))


def _divide(x: Any, other: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return exact("floor_divide", x, other)
    quotient = apply("div", x, other)
    return exact("trunc", quotient) if rounding_mode else quotient


def _product_plus(x: Array, *, beta: Any = 1, alpha: Any = 1, **factors: Array) -> Array:
    product = exact("multiply", exact("matmul", *factors.values()), alpha)
    return product if beta == 0 else _plus(product, x, beta)


def _picked(x: Array, dim: int, order: Array, real: Array) -> tuple[Array, Array]:
    """Values and indices. Among equal values, torch's own choice is kept."""
    real, balls = real.reshape(order.shape), as_balls(x)
    ours, theirs = (np.take_along_axis(balls, indices, dim) for indices in (order, real))
    same = each(lambda a, b: a is b or a == b, ours, theirs).astype(bool).all()
    return ours, as_balls(real if same else order)


def _top(x: Array, k: int, real: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if not sorted:
        raise TypeError("its order is not specified")
    return _picked(x, dim, ranked(x, dim, largest).take(range(k), dim), real[1])


def _extreme(name: str) -> Form:
    def form(x: Array, real: Any, dim: Any = None, keepdim: bool = False) -> Any:
        return _reduction(name)(x) if dim is None else _top(x, 1, real, dim, name == "max")

    return form


def _position(largest: bool) -> Form:
    def form(x: Array, real: Array, dim: Any = None, keepdim: bool = False) -> Any:
        return _top(x.ravel() if dim is None else x, 1, (None, real), dim or 0, largest)[1]

    return form


def _median(x: Array, real: Any, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None:
        return exact("sort", x.ravel())[(x.size - 1) // 2]
    return _picked(x, dim, ranked(x, dim).take([(x.shape[dim] - 1) // 2], dim), real[1])


def _affine(y: Array, weight: Any, bias: Any) -> Array:
    y = y if weight is None else exact("multiply", y, weight)
    return y if bias is None else _plus(y, bias)


def _layer_norm(x: Array, normalized_shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    rows = x.reshape(*x.shape[: x.ndim - len(normalized_shape)], -1)
    y = exact("layer_norm", rows, eps=eps).reshape(x.shape)
    scale = exact("rsqrt", _plus(exact("var", rows, axis=-1), eps))
    return _affine(y, weight, bias), exact("mean", rows, axis=-1), scale


def _batch_norm(x: Array, weight: Any, bias: Any, training: bool, eps: float, **running: Any) -> Any:
    if training:
        y = np.moveaxis(exact("batch_norm", x, eps=eps), 1, -1)
    else:
        centred = _plus(np.moveaxis(x, 1, -1), running["running_mean"], -1)
        y = exact("multiply", centred, exact("rsqrt", _plus(running["running_var"], eps)))
    return np.moveaxis(_affine(y, weight, bias), -1, 1), None, None


def _attention(
    x: Array,
    key: Array,
    value: Array,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Any = None,
    scale: Any = None,
) -> Any:
    if dropout_p or key.shape[:-2] != x.shape[:-2]:
        raise TypeError("it drops out, or shares heads")
    mask = [] if attn_mask is None else [attn_mask]
    return exact("attention", x, key, value, *mask, causal=is_causal, scale=scale), None


def _convolution(
    x: Array, weight: Array, bias: Any, transposed: bool, output_padding: Any, groups: int, **steps: Any
) -> Array:
    if transposed or x.ndim not in (3, 4):
        raise TypeError("it is transposed, or has three dimensions")
    steps = {name: tuple(value) if len(value) > 1 else value[0] for name, value in steps.items()}
    operands = (x, weight) if bias is None else (x, weight, bias)
    return exact(f"conv{x.ndim - 2}d", *operands, groups=groups, **steps)


def _fourier(
    x: Array, real: Array, dim: Any, normalization: int, forward: bool = True, onesided: bool = False
) -> Array:
    size = math.prod(x.shape[axis] for axis in dim)
    for axis in dim:
        x = exact("fft" if forward else "ifft", x, axis=axis)
    x = x if forward else x * size
    divisor = (1, exact("sqrt", size), size)[normalization]
    return x[tuple(map(slice, real.shape))] / divisor


def _accumulate(x: Array, dim: int, index: Array, src: Array) -> Array:
    total = as_balls(x).copy()
    places: list[Any] = list(np.indices(index.shape))
    terms = as_balls(src)[tuple(places)]
    places[dim] = wholes(index)
    np.add.at(total, tuple(places), terms)
    return total


def _index_add(x: Array, dim: int, index: Array, source: Array, alpha: Any = 1) -> Array:
    spread = np.moveaxis(np.broadcast_to(index, np.moveaxis(source, dim, -1).shape), -1, dim)
    return _accumulate(x, dim, spread, exact("multiply", source, alpha))


def _softplus(x: Array, beta: Any = 1, threshold: Any = 20) -> Array:
    linear = wholes(apply("gt", exact("multiply", x, beta), threshold)).astype(bool)
    return np.where(linear, x, exact("softplus", x, beta=beta))


def _cholesky(x: Array, upper: bool = False, check_errors: bool = False) -> Any:
    def adjoint(m: Array) -> Array:
        return apply("conjugate", m.swapaxes(-1, -2)) if upper else m

    return adjoint(exact("cholesky", adjoint(x))), None


def _solve(x: Array, B: Array, left: bool = True, check_errors: bool = False) -> Any:
    if not left:
        raise TypeError("it solves from the right")
    vectors = B.ndim == 1 or B.shape == x.shape[:-1]
    return exact("solve", x, B[..., None] if vectors else B), None, None, None


def _matmul(x: Array, **other: Array) -> Array:
    return exact("matmul", x, *other.values())


def _truth(name: str) -> Form:
    return lambda x, dim=None, keepdim=False: (
        x if dim == [] else _reduction(name)(apply("ne", x, 0), dim, keepdim)
    )


FORMS: dict[str, Form] = {
    "add": lambda x, other, alpha=1: _plus(x, other, alpha),
    "sub": lambda x, other, alpha=1: apply("sub", x, other) if alpha == 1 else _plus(x, other, -alpha),
    "rsub": lambda x, other, alpha=1: _plus(other, x, -alpha),
    "div": _divide,
    "clamp": lambda x, min=None, max=None: clip(x, min, max),
    "clamp_min": lambda x, min: clip(x, min),
    "clamp_max": lambda x, max: clip(x, None, max),
    "gelu": lambda x, approximate="none": exact("gelu", x, approximate=approximate),
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: (exact("log_sigmoid", x), None),
    "polygamma": lambda x, self: exact("polygamma", self, n=x),
    "complex": lambda x, imag: stored(x, True) + stored(imag, True) * 1j,
    **{name: _reduction(name) for name in ("sum", "mean", "prod", "logsumexp")},
    **{name: _variance(name) for name in ("var", "std")},
    **{name: _extreme(name) for name in ("max", "min")},
    **{name: _along(name) for name in ("cumsum", "cumprod", "logcumsumexp")},
    "prims.sum": lambda x, dims, output_dtype=None: _reduction("sum")(x, dims) if dims else x,
    "prims.var": lambda x, dims, correction=1, output_dtype=None: _variance("var")(x, dims, correction),
    "trace": lambda x: exact("sum", x.diagonal()),
    "_logcumsumexp": _along("logcumsumexp"),
    "amax": _reduction("max"),
    "amin": _reduction("min"),
    "any": _truth("max"),
    "all": _truth("min"),
    "argmax": _position(True),
    "argmin": _position(False),
    "median": _median,
    "topk": _top,
    "sort": lambda x, real, dim=-1, descending=False, stable=False: _top(
        x, x.shape[dim], real, dim, descending
    ),
    "linalg_vector_norm": lambda x, ord=2, dim=None, keepdim=False: _reduction("vector_norm")(
        x, dim, keepdim, ord=ord
    ),
    "_softmax": _along("softmax"),
    "_safe_softmax": _along("softmax"),
    "_log_softmax": _along("log_softmax"),
    "native_layer_norm": _layer_norm,
    "native_batch_norm": _batch_norm,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _matmul),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), _product_plus),
    "convolution": _convolution,
    "_euclidean_dist": lambda x, x2: exact("cdist", x, x2),
    "_cdist_forward": lambda x, x2, p, compute_mode: exact("cdist", x, x2, p=p),
    "_fft_c2c": _fourier,
    "_fft_r2c": _fourier,
    "scatter_add": _accumulate,
    "index_add": _index_add,
    "linalg_matrix_exp": lambda x: exact("matrix_exp", x),
    "_linalg_solve_ex": _solve,
    "linalg_inv_ex": lambda x, check_errors=False: (exact("inv", x), None),
    "_linalg_det": lambda x: (exact("det", x), None, None),
    "_linalg_slogdet": lambda x: (exact("sign", exact("det", x)), exact("logdet", x), None, None),
    "linalg_pinv": lambda x, atol=None, rtol=None, hermitian=False: (
        None if atol is not None or rtol is not None or hermitian else pseudoinverse(x)
    ),
    "linalg_lstsq": lambda x, b, rcond=None: (least_squares(x, b, rcond), None, None, None),
    "linalg_cholesky_ex": _cholesky,
    "_linalg_eigh": lambda x, UPLO="L", compute_v=True: (
        exact("eigvalsh", x if UPLO == "L" else x.swapaxes(-1, -2)),
        None,
    ),
    "_linalg_svd": lambda x, full_matrices=False, compute_uv=True: (None, exact("svdvals", x), None),
}
# These only move or pick elements.
_MOVES = """
cat stack clone index index_select gather embedding flip roll repeat constant_pad_nd tril triu diag_embed
masked_fill masked_select masked_scatter where index_put index_fill index_copy scatter slice_scatter
select_scatter diagonal_scatter take fill zero im2col pixel_shuffle reflection_pad1d reflection_pad2d
replication_pad1d replication_pad2d upsample_nearest1d upsample_nearest2d select_backward slice_backward
"""
MOVES = frozenset(_MOVES.split())


def moved(func: Any, named: dict[str, Any], balls: dict[str, Any]) -> Array | None:
    """The form of the MOVES. Running one on the elements' serial numbers shows what goes where."""
    if named.get("accumulate") or named.get("reduce"):
        return None
    pool: list[Any] = [0]

    def numbered(value: Any) -> Any:
        start = len(pool)
        pool.extend(np.ravel(np.asarray(value, object)).tolist())
        numbers = torch.arange(start, len(pool), dtype=torch.float64)
        return numbers.reshape(value.shape) if isinstance(value, np.ndarray) else start

    def index(value: Any, real: Any) -> Any:
        if isinstance(real, list | tuple):
            return list(map(index, value, real))
        return None if real is None else torch.from_numpy(wholes(value)).to(real.dtype)

    given = dict(balls)
    for key, value in balls.items():
        if key in ("index", "indices", "mask", "condition"):
            given[key] = index(value, named[key])
        elif key in ("value", "other", "self") or tensors(named[key]):
            given[key] = mapped(value, numbered)
    places = func(*given.values()) if len(given) == 1 else func(**given)
    return np.fromiter(pool, object, len(pool))[places.long().numpy()]
