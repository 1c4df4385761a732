"""What the figures of the standalone tools mean."""

import math
from collections.abc import Iterator, Mapping

from ulpscope._common.result import figure

# dynamo prints five decimals.
_HALF_DIGIT = 5e-6


def rmse_answer(result: float, reference: float) -> str:
    both = f"RMSE {result:g} against {reference:g}"
    if not (math.isfinite(result) and math.isfinite(reference)):
        return f"a NaN or an infinity keeps the sides from being ranked ({both})"
    if result <= reference:
        return f"the printed digits do not show which side is further from float64 ({both})"
    least = (result - _HALF_DIGIT) / (reference + _HALF_DIGIT)
    # A small figure has too few digits for a ratio.
    ratio = f"{figure(result / reference)}" if reference >= 20 * _HALF_DIGIT else f"at least {figure(least)}"
    return f"the result is {ratio} times as far from float64 as the reference is ({both})"


def remarks(tool: str, seen: Mapping[str, str]) -> Iterator[str]:
    if "rmse" in seen:
        yield "the result is usually the compiled side, and the reference the eager one"
        if seen.get("declared") == "float64":
            yield "a float64 reference may be its own yardstick, and then this does not say which is wrong"
    if "from_digits" in seen:
        yield "that difference is between the printed values, so it is no finer than their last digit"
    if tool == "gradcheck" and "named_dtype" in seen and seen["named_dtype"] not in ("float64", "complex128"):
        yield "unless the inputs are float64, gradcheck's small step makes the numerical side very noisy"
    if tool == "polygraphy":
        if "printed" in seen:
            yield f"the outputs are {seen['printed']}, but an engine may use fewer bits, as with --fp16"
        if seen.get("statistic", "max") not in ("elemwise", "max"):
            yield f"the tolerance applies to the {seen['statistic']} error"
        yield "Polygraphy takes its maxima over all elements, so the worst may be one that passed"
    if tool == "ulpscope" and "max_abs" in seen:
        yield "the maxima cover all finite elements, so the worst may be one that passed"
    if "unmatched" in seen:
        yield f"a NaN or an infinity is unmatched in {seen['unmatched']} of them, which no tolerance covers"
    if "some_pairs" in seen:
        yield f"the log prints the first {seen['some_pairs']} mismatches, and the others may be worse"
