"""How two results differ, and whether that is within a tolerance."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from ulpscope._arrays.convert import paired
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import as_dtype
from ulpscope._common.errors import UlpscopeError, UlpscopeWarning, non_negative, whole_number

from .comparison import Comparison
from .statistics import Limit, Tally, merged
from .thumbnail import Thumbnail


def _limits(tolerance: Any, rtol: Any, atol: Any, max_ulp: Any) -> tuple[float, float, int | None]:
    if sum((tolerance is not None, rtol is not None or atol is not None, max_ulp is not None)) > 1:
        text = "Give one kind of limit: rtol and atol, max_ulp, or a Tolerance."
        raise UlpscopeError(text, shell="Give one kind of limit: --rtol and --atol, or --max-ulp.")
    if tolerance is not None:
        if not (hasattr(tolerance, "rtol") and hasattr(tolerance, "atol")):
            raise UlpscopeError("The third argument is a Tolerance from calibrate(); for numbers use rtol=.")
        rtol, atol = tolerance.rtol, tolerance.atol
    return (
        0.0 if rtol is None else non_negative("rtol", rtol),
        0.0 if atol is None else non_negative("atol", atol),
        None if max_ulp is None else whole_number("max_ulp", max_ulp),
    )


def _compare(
    actual: Any, expected: Any, limits: tuple[Any, ...], dtype: Any, equal_nan: bool, drawable: bool = False
) -> Comparison | None:
    """Unless `drawable`, return None for a single array that clearly passes, without measuring it."""
    keys = actual if isinstance(actual, Mapping) else ()
    names = {f"[{key!r}]": key for key in keys if isinstance(key, str)}
    parts, outputs, problems = {}, {}, []
    worst: tuple[Any, Thumbnail] | None = None
    with ieee():
        limit, bits = Limit(*_limits(*limits), bool(equal_nan)), None if dtype is None else as_dtype(dtype)
        for item in paired(actual, expected):
            if isinstance(item, str):
                problems.append(item)
                continue
            part = parts[item[0]] = Tally(limit, drawable)
            part.add(*item, bits)
            if part.plainly_close and not part.problems:
                return None
            name = names.get(item[0], item[0])
            outputs[name] = part.result()
            if part.sample and (worst is None or outputs[name]._badness() > worst[0]):
                sample = dataclasses.replace(part.sample, name=name, printed=part.printed)
                worst = outputs[name]._badness(), sample
            part.latest = part.sample = None
    tally = merged(parts.values(), limit, problems)
    if tally.found.outside and all(each is None for each in limits):
        tally.note("", "no tolerance was given, so any difference counts")
    if not (tally.problems or tally.total or tally.notes):
        tally.note("", "there was nothing to compare")
    for alarm in tally.alarms:
        warnings.warn(alarm, UlpscopeWarning, stacklevel=3)
    ranked = sorted(outputs.items(), key=lambda item: item[1]._badness(), reverse=True)
    return tally.result(outputs={} if "" in parts else dict(ranked), _sample=worst and worst[1])


def compare(
    actual: Any,
    expected: Any,
    tolerance: Any = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    max_ulp: int | None = None,
    dtype: Any = None,
    equal_nan: bool = True,
) -> Comparison:
    """Compare two arrays, tensors, lists or scalars, or nested tuples and dicts of them.

    An element passes if |actual - expected| <= atol + rtol * |expected|, decided exactly, or if it
    is at most `max_ulp` steps away. With no limit given, the values must be equal. `dtype` says
    how to read raw bits, such as Paddle's uint16 for bfloat16.
    """
    comparison = _compare(actual, expected, (tolerance, rtol, atol, max_ulp), dtype, equal_nan, drawable=True)
    assert comparison is not None
    return comparison


def assert_close(
    actual: Any,
    expected: Any,
    tolerance: Any = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    max_ulp: int | None = None,
    dtype: Any = None,
    equal_nan: bool = True,
) -> None:
    """Like `compare`, but raises AssertionError with the comparison as its message."""
    __tracebackhide__ = True
    comparison = _compare(actual, expected, (tolerance, rtol, atol, max_ulp), dtype, equal_nan)
    if comparison is None:
        return
    if not comparison.ok:
        raise AssertionError(str(comparison))
    if comparison.undecided:
        warnings.warn(comparison._message().answer, UlpscopeWarning, stacklevel=2)
