"""Bugs planted in a side's result, to see which of them a tolerance still catches."""

from collections.abc import Callable, Iterator

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import DTYPES, FLOATS, Array, format_of, is_integer, keep_bits, round_to, widen
from ulpscope._sides.side import Inputs

# A bug counts as caught if the test fails on at least this share of the draws it changes.
CAUGHT = 0.95
ZEROS = "all zeros"
# A planted error in ULPs stays below this share of the value; a larger one would show nothing.
_MOST_MOVED = 0.2
_NARROWER = {
    "float64": "float32",
    "float32": "float16",
    "float16": "bfloat16",
    "bfloat16": "float8_e4m3fn",
    "float8_e4m3fn": "float8_e5m2",
}


def _narrowed(x: Array) -> Array:
    """Keep only the narrower format's digits. The range stays, so that precision is the only fault."""
    if is_integer(x.dtype) or format_of(x.dtype).name not in _NARROWER:
        return x
    return keep_bits(x, FLOATS[_NARROWER[format_of(x.dtype).name]].precision)


def _moved(x: Array, steps: int) -> Array:
    """Each finite element, or part of one, that many representable steps towards zero."""
    parts = np.ascontiguousarray(x).view((form := format_of(x.dtype)).dtype)
    bits = parts.view(f"u{parts.itemsize}")
    size = bits & (2 ** (form.bits - form.signed) - 1)
    moved = np.where(np.isfinite(parts), bits - np.minimum(size, steps), bits)
    return moved.view(x.dtype).reshape(x.shape)


def _last_zero(x: Array) -> Array:
    x = x.copy()
    x.flat[-1:] = 0
    return x


def plant(
    value: Array, inputs: Inputs, rerun: Callable[[Inputs], Array | None], main: int = 0
) -> Iterator[tuple[str, Array]]:
    """Zeros, and each other bug that changes `value`, by name, with the result it gives.

    `main` is the position of the input to damage.
    """
    with ieee():
        results: dict[str, Array | None] = {
            "shifted by one place": np.roll(value, 1),
            "last element unwritten": _last_zero(value),
        }
        damaged = list(inputs.arrays)
        damaged[main] = _last_zero(damaged[main])
        changed = {"last input element ignored": tuple(damaged)}
        if not is_integer(value.dtype):
            form = format_of(value.dtype)
            errors = {"off by 1%": 0.01, "off by 0.1%": 0.001} if form.bits > 16 else {"off by 5%": 0.05}
            results |= {
                name: round_to(widen(value) * (1 - error), value.dtype) for name, error in errors.items()
            }
            results |= {
                f"off by {n:,} ULP": _moved(value, n)
                for n in (1000, 100, 10, 1)
                if n * form.eps < _MOST_MOVED
            }
            if form.name in _NARROWER:
                narrower = DTYPES[_NARROWER[form.name]]
                results[f"result in {narrower} precision"] = _narrowed(value)
                changed[f"inputs in {narrower} precision"] = tuple(map(_narrowed, inputs.arrays))
        elif value.dtype != bool:
            results["off by 1"] = value ^ value.dtype.type(1)
    results |= {name: rerun(inputs.replaced(arrays)) for name, arrays in changed.items()}
    yield ZEROS, np.zeros_like(value)
    for name, result in results.items():
        if result is not None and result.shape == value.shape and result.tobytes() != value.tobytes():
            yield name, result
