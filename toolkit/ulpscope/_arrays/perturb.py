"""Random changes of the size of one rounding."""

import numpy as np

from .formats import Array, Format, widen

# Larger arrays reuse this many random numbers.
_MANY = 65_537


def nudge(x: Array, form: Format | None, rng: np.random.Generator) -> Array:
    """A random change of one unit roundoff, root mean square. Signs alone could cancel exactly."""
    wide = widen(x)
    if form is None:
        return np.zeros_like(wide)
    if x.size > _MANY:
        # Drawing would cost more than the function itself. The period is prime, so that no axis shares it.
        size = np.resize(rng.uniform(0.5, 1.45, _MANY) * rng.choice([-1, 1], _MANY), x.shape)
    else:
        size = rng.uniform(0.5, 1.45, x.shape) * rng.choice([-1, 1], x.shape)
    turn = np.exp(2j * np.pi * rng.random(x.shape)) if x.dtype.kind == "c" else 1
    return np.where(np.isfinite(wide), wide * (form.eps / 2 * size * turn), 0)
