"""Sums and products of float64 together with their rounding errors, on arrays and on numbers alike."""

from typing import Any

# Between these magnitudes, a product and its error neither overflow nor underflow.
SMALL, LARGE = 2.0**-450, 2.0**450


def two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """The rounded sum, and its exact rounding error."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def halves(a: Any) -> tuple[Any, Any]:
    """Two numbers of 26 bits that add up to `a`."""
    spread = a * (2.0**27 + 1)
    high = spread - (spread - a)
    return high, a - high


def two_product(a: Any, b: Any) -> tuple[Any, Any]:
    """The rounded product, and its exact rounding error."""
    product, (a1, a2), (b1, b2) = a * b, halves(a), halves(b)
    return product, a2 * b2 - (((product - a1 * b1) - a2 * b1) - a1 * b2)


def is_moderate(size: Any) -> Any:
    return (size == 0) | ((size >= SMALL) & (size <= LARGE))


def beyond(a: Any, e: Any, rtol: float, atol: float) -> Any:
    """Whether |a - e| > atol + rtol * |e| in exact arithmetic, where all four are moderate."""
    high, low = two_sum(a, -e)
    product, rest = two_product(rtol, abs(e))
    # Each term is carried up through the parts so far. The parts never overlap, and so the largest
    # one that is not zero has the sign of the whole.
    # Signs are selected by arithmetic, as this runs both on arrays and on numbers in compiled loops.
    carry, p0 = two_sum(-atol, low * (1 - 2 * (high < 0)))
    p2, p1 = two_sum(carry, abs(high))
    carry, p0 = two_sum(-product, p0)
    carry, p1 = two_sum(carry, p1)
    p3, p2 = two_sum(carry, p2)
    carry, p0 = two_sum(-rest, p0)
    carry, p1 = two_sum(carry, p1)
    carry, p2 = two_sum(carry, p2)
    top, p3 = two_sum(carry, p3)
    for part in (p3, p2, p1, p0):
        top = top + (top == 0) * part
    return top > 0
