"""Reads one call of a checker, such as assert_allclose, with gaps and limits in its own arithmetic."""

import math
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from ulpscope._arrays.convert import to_array
from ulpscope._arrays.formats import Array, widen
from ulpscope._compare.difference import gap
from ulpscope._compare.ulp import steps

MAX_SIZE = 2**22
# Other subclasses, such as arrays with units, have arithmetic of their own.
_PLAIN = (np.ndarray, np.matrix, np.memmap, np.recarray, np.ma.MaskedArray)
# Converting anything else a second time could run the user's code again.
_BUILT_IN = (list, tuple, range, int, float, complex, np.generic)


class NotMeasurable(Exception):
    """The call is only counted. The message is the reason."""


class CheckerCall(NamedTuple):
    actual: Array
    expected: Array
    rtol: Any
    atol: Any
    equal_nan: bool
    # Per element: the gap, its limit, and the gap that a zero would leave.
    terms: Callable[[], tuple[Any, Any, Any]]
    output: str = ""
    max_ulp: int | None = None
    # The checker chose the tolerance.
    default: bool = False


def _check(readable: bool, size: Callable[[], int]) -> None:
    if not readable:
        raise NotMeasurable("of an unsupported type")
    if size() > MAX_SIZE:
        raise NotMeasurable(f"above {MAX_SIZE:,} elements")


def _aligned(a: Array, e: Array, *originals: Any) -> tuple[Array, Array]:
    """Broadcast a scalar, and put zeros where either side is masked."""
    if a.shape != e.shape and not (a.ndim and e.ndim):
        a, e = np.broadcast_arrays(a, e)
    for side in originals:
        if a.shape == e.shape and np.ma.is_masked(side):
            a, e = (np.where(side.mask, np.zeros((), x.dtype), x) for x in (a, e))
    return a, e


def _numpy_call(given: tuple[Any, ...], rtol: Any, atol: Any, equal_nan: bool) -> CheckerCall:
    sides: list[Any] = [np.asarray(x) if isinstance(x, _BUILT_IN) else x for x in given]
    readable = all(type(x) in _PLAIN and np.can_cast(x.dtype, np.clongdouble) for x in sides)
    _check(readable, lambda: max(x.size for x in sides))
    x, y = map(np.asarray, sides)
    # Chosen before a scalar is broadcast, because NumPy 1 promotes scalars by their value.
    y = y.astype(np.result_type(y, 1.0), copy=False)

    def terms() -> tuple[Any, Any, Any]:
        gaps, size = abs(x - y), abs(y)
        for side in filter(np.ma.is_masked, sides):
            gaps, size = (np.where(side.mask, np.zeros((), v.dtype), v) for v in (gaps, size))
        return gaps, atol + rtol * size, size

    a, e = _aligned(x, np.asarray(sides[1]), *sides)
    return CheckerCall(a, e, rtol, atol, bool(equal_nan), terms)


def from_assert_allclose(checker: FrameType, arguments: tuple[Any, ...]) -> CheckerCall:
    given = checker.f_locals
    return _numpy_call(arguments[1:3], given["rtol"], given["atol"], given["equal_nan"])


def from_array_equal(_: FrameType, arguments: tuple[Any, ...]) -> CheckerCall:
    return _numpy_call(arguments[1:3], 0.0, 0.0, True)


def decimal_limit(decimal: float) -> float:
    """The atol that NumPy's `decimal` stands for."""
    return 1.5 * 10.0**-decimal


def from_almost_equal(checker: FrameType, arguments: tuple[Any, ...]) -> CheckerCall:
    decimal = checker.f_locals["decimal"]
    # 7 is the default of assert_almost_equal, which hands its arrays on.
    return _numpy_call(arguments[1:3], 0.0, decimal_limit(decimal), True)._replace(default=decimal in (6, 7))


def _as_allclose(call: CheckerCall) -> CheckerCall:
    """Both libraries' allclose broadcast freely, and have the same defaults."""
    _check(True, lambda: math.prod(np.broadcast_shapes(call.actual.shape, call.expected.shape)))
    a, e = np.broadcast_arrays(call.actual, call.expected)
    is_default = np.array_equal(call.rtol, 1e-5) and np.array_equal(call.atol, 1e-8)
    return call._replace(actual=a, expected=e, default=is_default)


def from_numpy_allclose(checker: FrameType, _: tuple[Any, ...]) -> CheckerCall:
    given = checker.f_locals
    return _as_allclose(
        _numpy_call((given["a"], given["b"]), given["rtol"], given["atol"], given["equal_nan"])
    )


def _exact_call(a: Array, e: Array, rtol: float, atol: float, equal_nan: bool) -> CheckerCall:
    def terms() -> tuple[Any, Any, Any]:
        x, y = np.broadcast_arrays(a, e)
        size = abs(widen(y))
        return gap(x.ravel(), y.ravel()).reshape(y.shape), atol + rtol * size, size

    return CheckerCall(a, e, rtol, atol, bool(equal_nan), terms)


def from_ulpscope(_: FrameType, arguments: tuple[Any, ...]) -> CheckerCall:
    tally, output, actual, expected, _dtype = arguments
    _check(tally.latest is not None, lambda: max(x.size for x in tally.latest))
    a, e = tally.latest
    if a.shape == e.shape:
        a, e = _aligned(a, e, actual, expected)
    rtol, atol, limit, equal_nan = tally.limit
    call = _exact_call(a, e, rtol, atol, equal_nan)._replace(output=output)
    if limit is None:
        return call

    def terms() -> tuple[Any, Any, Any]:
        x, y = a.ravel(), e.ravel()
        return steps(x, y).reshape(e.shape), float(limit), steps(np.zeros_like(x), y).reshape(e.shape)

    return call._replace(rtol=None, atol=None, max_ulp=limit, terms=terms)


def from_torch(checker: FrameType, arguments: tuple[Any, ...]) -> CheckerCall:
    pair = arguments[0]
    sides, output = (pair.actual, pair.expected), "".join(f"[{key!r}]" for key in pair.id)
    if isinstance(pair.actual, sys.modules["torch"].Tensor):
        call = _torch_call(sides, pair.rtol, pair.atol, pair.equal_nan, pair._equalize_attributes)
    else:
        a, e = map(np.asarray, sides)
        _check("O" not in (a.dtype.kind, e.dtype.kind), lambda: 1)
        call = _exact_call(a, e, pair.rtol, pair.atol, pair.equal_nan)
    return call._replace(output=output, default=checker.f_locals["rtol"] is None)


def from_torch_allclose(
    actual: Any, expected: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> CheckerCall:
    return _as_allclose(_torch_call((actual, expected), rtol, atol, equal_nan, lambda *sides: sides))


def _torch_call(
    sides: tuple[Any, Any], rtol: float, atol: float, equal_nan: bool, equalize: Callable[..., Any]
) -> CheckerCall:
    """`equalize` gives both sides the dtype in which the checker compares them."""
    torch = sys.modules["torch"]
    # A test may be counting operators or faking tensors, and must not see ours.
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        plain = all(
            type(x) in (torch.Tensor, torch.nn.Parameter)
            and x.layout == torch.strided
            and not (x.is_meta or x.is_nested or x.is_quantized)
            for x in sides
        )
        _check(plain and not torch.jit.is_tracing(), lambda: max(x.numel() for x in sides))
        # Copies, because .numpy() leaves a tensor's storage unable to resize.
        x, y = (side.detach().to("cpu", copy=True) for side in sides)
        call = _exact_call(to_array(x), to_array(y), rtol, atol, equal_nan)
        if rtol == atol == 0 or x.shape != y.shape:
            return call
        x, y = equalize(x, y)
        if not (y.is_floating_point() or y.is_complex()):
            x, y = x.to(torch.get_default_dtype()), y.to(torch.get_default_dtype())
        if y.dtype.itemsize == 1:
            return call
        gaps, limits, size = map(to_array, ((x - y).abs(), atol + (rtol * y).abs(), y.abs()))
    return call._replace(terms=lambda: (gaps, limits, size))
