"""JAX's primitives in terms of the exact forms. A result that is None has no form."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._interpreters import exact_arithmetic as forms
from ulpscope._interpreters.exact_arithmetic import Budget, apply, exact, ranked, transposed, wholes
from ulpscope._interpreters.generic_forms import bilinear, linear, moved, selected

from .equations import bind

# The elementwise forms' names, where JAX has another.
RENAMED = {
    **{"add_any": "add", "max": "maximum", "min": "minimum", "rem": "fmod", "logistic": "sigmoid"},
    **{"erf_inv": "erfinv", "bessel_i0e": "i0e", "bessel_i1e": "i1e", "is_finite": "isfinite"},
    "conj": "conjugate",
}
# These only move elements, or only compare them. Any operand but _INDICES holds elements.
_MOVES = """
broadcast_in_dim reshape squeeze transpose rev concatenate stack unstack split tile pad slice dynamic_slice
dynamic_update_slice gather scatter select_n
"""
_SELECTIONS = "cummax cummin reduce_window_max reduce_window_min lt_to le_to"
_INDICES = {
    **dict.fromkeys(("gather", "scatter", "scatter-add"), slice(1, 2)),
    **{"select_n": slice(1), "dynamic_slice": slice(1, None), "dynamic_update_slice": slice(2, None)},
}


def _reduction(name: str) -> Callable[..., Array]:
    return lambda x, axes, **_: exact(name, x, axis=tuple(map(int, axes))) if axes else x


def _scan(name: str) -> Callable[..., Array]:
    return lambda x, axis, reverse: (
        np.flip(exact(name, np.flip(x, axis), axis=axis), axis) if reverse else exact(name, x, axis=axis)
    )


def _product(x: Array, y: Array, dimension_numbers: Any, **_: Any) -> Array:
    def matrices(z: Array, summed: Any, batch: Any) -> Array:
        free = [axis for axis in range(z.ndim) if axis not in (*summed, *batch)]
        sizes = [math.prod(z.shape[axis] for axis in axes) for axes in (batch, free, summed)]
        return z.transpose(*batch, *free, *summed).reshape(sizes)

    left, right = map(matrices, (x, y), *dimension_numbers)
    return exact("matmul", left, transposed(right))


def _sort(*operands: Array, dimension: int, num_keys: int, is_stable: bool) -> Any:
    order = ranked(operands[0], dimension)
    return [np.take_along_axis(x, order, dimension) for x in operands] if num_keys == 1 else None


def _top(x: Array, k: int, axis: int = -1) -> Any:
    order = ranked(x, axis, descending=True).take(range(k), axis)
    return np.take_along_axis(x, order, axis), order


def _round(x: Array, rounding_method: Any) -> Array:
    is_even = rounding_method.name == "TO_NEAREST_EVEN"
    return exact("round", x) if is_even else exact("trunc", x + exact("sign", x) / 2)


def _fourier(x: Array, fft_type: Any, fft_lengths: Any) -> Array:
    axes = range(-len(fft_lengths), 0)
    if fft_type.name == "IRFFT":
        return forms.real_inverse_fourier(x, axes, fft_lengths[-1])
    for axis in axes:
        x = exact("ifft" if fft_type.name == "IFFT" else "fft", x, axis=axis)
    return x[..., : fft_lengths[-1] // 2 + 1] if fft_type.name == "RFFT" else x


def _triangular_solve(
    a: Array,
    b: Array,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    a = forms.triangle(apply("conjugate", a) if conjugate_a else a, not lower, unit_diagonal)
    return forms.solve(transposed(a) if transpose_a else a, b, left_side)


FORMS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("copy", "stop_gradient", "reduce_precision", "name", "stage"), lambda x, **_: x),
    **dict.fromkeys(("device_put", "optimization_barrier"), lambda *x, **_: x),
    **{f"reduce_{name}": _reduction(name) for name in ("sum", "prod", "max", "min")},
    "reduce_or": _reduction("max"),
    "reduce_and": _reduction("min"),
    "cumsum": _scan("cumsum"),
    "cumprod": _scan("cumprod"),
    "cumlogsumexp": _scan("logcumsumexp"),
    "integer_pow": lambda x, y: exact("pow", x, y),
    "clamp": lambda low, x, high: forms.clip(x, low, high),
    "round": _round,
    "real": lambda z: forms.each(lambda x: x.real, z),
    "imag": lambda z: forms.each(lambda x: x.imag, z),
    "complex": lambda x, y: forms.stored(x, True) + forms.stored(y, True) * 1j,
    "argmax": lambda x, axes, **_: _top(x, 1, *axes)[1],
    "argmin": lambda x, axes, **_: ranked(x, *axes).take(0, *axes),
    "sort": _sort,
    "top_k": _top,
    "dot_general": _product,
    "fft": _fourier,
    "triangular_solve": _triangular_solve,
    "lu": forms.lu,
    "cholesky": lambda x: exact("cholesky", x),
    "eigh": lambda x, lower, **_: (None, exact("eigvalsh", x if lower else transposed(x))),
    "svd": lambda x, **_: [exact("svdvals", x)],
}


def by_class(equation: Any, balls: list[Array], budget: Budget) -> Any:
    """The form of a primitive that only moves or compares elements, or is linear. None for any other."""
    name, positions = equation.primitive.name, range(len(balls))
    indices = {
        i: wholes(balls[i]).astype(equation.invars[i].aval.dtype)
        for i in positions[_INDICES.get(name, slice(0))]
    }
    operands = [balls[i] for i in positions if i not in indices]

    def run(*numbers: Array, **changed: Any) -> list[Any]:
        given = iter(numbers)
        return bind(equation, [indices[i] if i in indices else next(given) for i in positions], **changed)

    if name == "gather" and (fill := equation.params["fill_value"]) is not None:
        return moved(lambda x, serial: run(x, fill_value=float(serial)), [*operands, np.asarray(fill)])
    if name in _MOVES.split():
        return moved(run, operands)
    if name in _SELECTIONS.split():
        return selected(lambda *x: map(np.asarray, run(*x)), operands)
    if name == "scatter-add":
        adding = jax.make_jaxpr(jax.lax.add)(np.zeros(()), np.zeros(())).jaxpr  # its own may be in float32
        return linear(lambda *x: run(*x, update_jaxpr=adding)[0], operands, budget)
    if name == "reduce_window_sum":
        return linear(lambda x: run(x)[0], operands, budget)
    if name == "conv_general_dilated":
        return bilinear(lambda x, y: run(x, y, preferred_element_type=None)[0], balls[0], balls[1], budget)
    return None
