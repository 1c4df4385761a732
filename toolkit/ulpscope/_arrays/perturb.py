"""Random changes of the size of one rounding."""

import numpy as np

from .blocks import pieces
from .formats import Array, Format, widen
from .on_device import as_array, beside

# Larger arrays reuse this many random numbers, since drawing would cost more than most functions.
# It is prime, so that no axis shares it.
PERIOD = 65_537


def random_steps(count: int, rng: np.random.Generator) -> Array:
    """Numbers of either sign whose root mean square is 1. Signs alone could cancel exactly.

    At most PERIOD are drawn, and the caller repeats them.
    """
    count = min(count, PERIOD)
    return np.asarray(rng.uniform(0.5, 1.45, count) * rng.choice([-1, 1], count))


def nudge(x: Array, form: Format | None, rng: np.random.Generator) -> Array:
    """A random change of one unit roundoff, root mean square."""
    if form is None:
        return np.zeros(x.shape, complex if x.dtype.kind == "c" else float)
    steps = np.resize(beside(x, form.eps / 2 * random_steps(x.size, rng)), x.shape)
    if x.dtype.kind == "c":
        steps = steps * np.exp(2j * np.pi * rng.random(x.shape))
    for step, part in pieces(steps := as_array(steps), x):
        step *= np.where(np.isfinite(wide := widen(part)), wide, 0)
    return steps
