"""ATen's operations in terms of the exact forms. Arguments have ATen's names, with `x` for the first.

An output that is None has no form, which matters only if it is used. `real` is the true result.
"""

import math
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._interpreters.exact_arithmetic import (
    adjoint,
    apply,
    as_balls,
    clip,
    each,
    exact,
    least_squares,
    lu,
    pseudoinverse,
    ranked,
    real_inverse_fourier,
    solve,
    stored,
    transposed,
    triangle,
    wholes,
)

from .special_forms import SPECIAL, Form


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
    rows = x.reshape(*x.shape[: x.ndim - len(normalized_shape)], math.prod(normalized_shape))
    y = exact("layer_norm", rows, eps=eps).reshape(x.shape)
    scale = exact("rsqrt", _plus(exact("var", rows, axis=-1), eps))
    return _affine(y, weight, bias), exact("mean", rows, axis=-1), scale


def _batch_norm(x: Array, weight: Any, bias: Any, eps: float, training: bool = True, **running: Any) -> Any:
    channels = np.moveaxis(x, 1, -1)
    if training:
        mean, var = (exact(name, channels, axis=tuple(range(x.ndim - 1))) for name in ("mean", "var"))
    else:
        mean, var = running["running_mean"], running["running_var"]
    scale = exact("rsqrt", _plus(var, eps))
    y = exact("multiply", _plus(channels, mean, -1), scale)
    return np.moveaxis(_affine(y, weight, bias), -1, 1), mean, scale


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
    if transposed:
        raise TypeError("it is transposed")
    steps = {name: tuple(value) if len(value) > 1 else value[0] for name, value in steps.items()}
    operands = (x, weight) if bias is None else (x, weight, bias)
    return exact(f"conv{x.ndim - 2}d", *operands, groups=groups, **steps)


def _grid_sample(x: Array, grid: Array, interpolation_mode: int, padding_mode: int, **corners: bool) -> Array:
    mode, padding = (
        ("bilinear", "nearest")[interpolation_mode],
        ("zeros", "border", "reflection")[padding_mode],
    )
    return exact("grid_sample", x, grid, mode=mode, padding_mode=padding, **corners)


def _fourier(
    x: Array, real: Array, dim: Any, normalization: int, forward: bool = True, onesided: bool = False
) -> Array:
    size = math.prod(x.shape[axis] for axis in dim)
    for axis in dim:
        x = exact("fft" if forward else "ifft", x, axis=axis)
    x = x if forward else x * size
    divisor = (1, exact("sqrt", size), size)[normalization]
    return x[tuple(map(slice, real.shape))] / divisor


def _real_fourier(x: Array, dim: Any, normalization: int, last_dim_size: int) -> Array:
    size = math.prod(x.shape[axis] for axis in dim[:-1]) * last_dim_size
    return real_inverse_fourier(x, dim, last_dim_size) * (size, exact("sqrt", size), 1)[normalization]


def _trilinear(x: Array, i2: Array, i3: Array, sumdim: Any, unroll_dim: int = 1, **expand: Any) -> Array:
    first, second, third = map(np.expand_dims, map(as_balls, (x, i2, i3)), expand.values())
    return exact("sum", first * second * third, axis=tuple(sumdim))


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
    return adjoint(exact("cholesky", adjoint(x))) if upper else exact("cholesky", x), None


def _cholesky_solve(x: Array, input2: Array, upper: bool = False) -> Array:
    lower = np.tril(adjoint(input2) if upper else input2)
    return solve(adjoint(lower), solve(lower, x))


def _solve(x: Array, B: Array, left: bool = True, check_errors: bool = False) -> Any:
    vectors = B.ndim == 1 or B.shape == x.shape[:-1]
    return solve(x, B[..., None] if vectors else B, left), None, None, None


def _triangular_solve(
    x: Array, A: Array, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Any:
    a = triangle(A, upper, unitriangular)
    return solve(transposed(a) if transpose else a, x), A


def _permutation(swaps: Array, size: int) -> Array:
    """The P of A = P L U, from the row that was swapped in at each step."""
    matrices = np.tile(np.eye(size, dtype=int), (*swaps.shape[:-1], 1, 1))
    for (*batch, step), row in np.ndenumerate(swaps):
        columns = matrices[tuple(batch)].T
        columns[[step, row]] = columns[[row, step]]
    return matrices


def _unpacked(x: Array, swaps: Array) -> tuple[Array, Array, Array]:
    steps = min(x.shape[-2:])
    return _permutation(swaps, x.shape[-2]), triangle(x[..., :steps], False, True), np.triu(x[..., :steps, :])


def _lu_solve(x: Array, pivots: Array, B: Array, left: bool = True, **options: bool) -> Array:
    order, lower, upper = _unpacked(x, wholes(pivots) - 1)
    a = exact("matmul", order, exact("matmul", lower, upper))
    return solve(adjoint(a) if options.get("adjoint") else a, B, left)


def _pinv(x: Array, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Array:
    return pseudoinverse(np.tril(x) + adjoint(np.tril(x, -1)) if hermitian else x, rtol, atol)


def _least_squares(x: Array, b: Array, real: Any, rcond: Any = None) -> Any:
    solution = least_squares(x, b, rcond)
    gaps = exact("matmul", x, solution) - b.reshape(*b.shape[: x.ndim - 1], -1)
    residuals = exact("vector_norm", gaps, axis=-2) ** 2
    return solution, residuals, np.full(real[2].shape, min(x.shape[-2:])), exact("svdvals", x)


def _matmul(x: Array, **other: Array) -> Array:
    return exact("matmul", x, *other.values())


def _truth(name: str) -> Form:
    return lambda x, dim=None, keepdim=False: (
        x if dim == [] else _reduction(name)(apply("ne", x, 0), dim, keepdim)
    )


FORMS: dict[str, Form] = {
    **SPECIAL,
    "add": lambda x, other, alpha=1: _plus(x, other, alpha),
    "sub": lambda x, other, alpha=1: apply("sub", x, other) if alpha == 1 else _plus(x, other, -alpha),
    "rsub": lambda x, other, alpha=1: _plus(other, x, -alpha),
    "div": _divide,
    "clamp": lambda x, min=None, max=None: clip(x, min, max),
    "clamp_min": lambda x, min: clip(x, min),
    "clamp_max": lambda x, max: clip(x, None, max),
    "gelu": lambda x, approximate="none": exact("gelu", x, approximate=approximate),
    "softplus": _softplus,
    "elu": lambda x, alpha=1, scale=1, input_scale=1: exact(
        "multiply", np.where(wholes(apply("gt", x, 0)), x, exact("expm1", x * input_scale) * alpha), scale
    ),
    "round": lambda x, decimals=0: exact("round", x * (ten := exact("pow", 10, decimals))) / ten,
    "polar": lambda x, angle: exact("exp", stored(angle, True) * 1j) * x,
    "nan_to_num": lambda x, real, **_: np.where(wholes(apply("isfinite", x)), x, as_balls(real)),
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
    **dict.fromkeys(
        ("native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"), _batch_norm
    ),
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _matmul),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), _product_plus),
    "addbmm": lambda x, batch1, batch2, **factors: _product_plus(
        x, a=np.concatenate(batch1, 1), b=np.concatenate(batch2), **factors
    ),
    "_trilinear": _trilinear,
    "convolution": _convolution,
    "_pdist_forward": lambda x, p=2: exact("cdist", x, x, p=p)[np.triu_indices(len(x), 1)],
    **dict.fromkeys(("grid_sampler_2d", "grid_sampler_3d"), _grid_sample),
    "_fft_c2r": _real_fourier,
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
    "linalg_pinv": _pinv,
    "linalg_lstsq": _least_squares,
    "linalg_solve_triangular": lambda x, B, upper, left=True, unitriangular=False: solve(
        triangle(x, upper, unitriangular), B, left
    ),
    "triangular_solve": _triangular_solve,
    "linalg_lu_factor_ex": lambda x, check_errors=False: ((found := lu(x))[0], found[1] + 1, 0),
    "linalg_lu": lambda x: _unpacked(*lu(x)[:2]),
    "lu_unpack": lambda x, LU_pivots, **_: _unpacked(x, wholes(LU_pivots) - 1),
    "linalg_lu_solve": _lu_solve,
    "cholesky": _cholesky,
    "cholesky_solve": _cholesky_solve,
    "cholesky_inverse": lambda x, upper=False: _cholesky_solve(np.eye(x.shape[-1]), x, upper),
    "linalg_cholesky_ex": _cholesky,
    "_linalg_eigh": lambda x, UPLO="L", compute_v=True: (
        exact("eigvalsh", x if UPLO == "L" else x.swapaxes(-1, -2)),
        None,
    ),
    "_linalg_svd": lambda x, full_matrices=False, compute_uv=True: (None, exact("svdvals", x), None),
}
