"""Why a faulty side is wrong, found by rerunning it on changed inputs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ._accuracy import Accuracy
from ._arrays import working_dtype
from ._backends import Inputs, Side
from ._formats import FLOATS, Array, format_of, is_integer, keep_bits, round_to, widen
from ._ieee import ieee
from ._noise import signed_error
from ._references import Truth

# The largest relative error that a cast to a narrower format explains, on a well-conditioned input.
_NARROWING = 0.02


@dataclass(frozen=True)
class _Run:
    """One run's inputs, and its results at the elements that were first found faulty."""

    arrays: tuple[Array, ...]
    where: Array
    value: Array
    exact: Array
    error: Array

    @classmethod
    def of(cls, value: Array | None, truth: Truth, where: Array) -> "_Run | None":
        if value is None or value.size != np.prod(truth.shape):
            return None
        with ieee():
            value, reference = widen(value.reshape(truth.shape)), truth.rounded(truth.float_dtype)
            exact = widen(reference.value)
            parts = [np.asarray(x)[where] for x in (value, exact, signed_error(value, reference))]
            return cls(tuple(truth.inputs), where, *parts) if np.isfinite(parts).all() else None

    @property
    def worst(self) -> float:
        return float(np.abs(self.error).max())

    def change(self, other: "_Run") -> float:
        """How much the error differs in another run, as a share of this one's."""
        return float(np.abs(other.error - self.error).max()) / self.worst


def _by_experiment(side: Side, inputs: Inputs, truth: Truth, base: _Run, size: float, gain: float) -> str:
    """Rounding errors depend on the precision and on the inputs' low bits; a formula's error does not.

    `size` is the error relative to the result, and `gain` how much the input amplifies a change.
    """
    rng = np.random.default_rng(0)

    def rerun(change: Callable[[Array], Array]) -> _Run | None:
        with ieee():
            arrays = tuple(map(change, base.arrays))
        return _Run.of(side.run(inputs.replaced(arrays)).value, Truth(truth.op, arrays), base.where)

    def shaken(amount: float, low: float) -> _Run | None:
        def shake(x: Array) -> Array:
            return (
                x
                if is_integer(x.dtype)
                else round_to(widen(x) * (1 + amount * rng.uniform(low, 1, x.shape)), x.dtype)
            )

        return rerun(shake)

    if any(x.dtype not in (np.float64, np.complex128) for x in base.arrays):
        if wide := rerun(widen):
            if wide.worst < base.worst / 4:
                return "precision_loss"
            base = wide
    elif size < 1e-6:
        return "precision_loss"
    if is_integer(dtype := working_dtype(base.arrays)):
        return "undecided"
    eps = format_of(dtype).eps

    # bfloat16, float16 and TF32 all hold these inputs exactly.
    coarse = rerun(lambda x: keep_bits(x, 8))
    if coarse and coarse.worst < base.worst / 100 and size < _NARROWING:
        return "precision_loss"
    if near := shaken(256 * eps, 0) if 256 * eps * gain < 1e-3 else None:
        # A result that ignores so small a change has been rounded inside.
        moved = np.abs(near.exact - base.exact) > 8 * eps * np.abs(base.exact)
        if (near.value == base.value)[moved].sum() > moved.sum() / 2:
            return "precision_loss" if size < _NARROWING * gain and base.value.any() else "undecided"
        if not moved.any() and base.exact.any():
            return "undecided"
        if (change := base.change(near)) > 0.03:
            return "precision_loss" if change > 0.1 else "undecided"
    amount = min(size, 2.0**-7) / gain
    if amount < eps or (again := shaken(amount, -1)) is None:
        return "precision_loss" if size < 1e-4 else "undecided"
    if base.change(again) < 0.25:
        return "different_formula"
    return "precision_loss" if near is None and size < _NARROWING else "undecided"


def _follows_a_cast(value: Array, truth: Truth) -> bool:
    """Whether `value` is the exact result of the inputs once they are cast to one other dtype."""
    if any(x.dtype.kind == "c" for x in truth.inputs):
        return False
    for dtype in dict.fromkeys([*(x.dtype for x in truth.inputs), *map(np.dtype, ("f8", "f4", "f2", "i4"))]):
        with ieee():
            cast = Truth(truth.op, [x.astype(dtype) for x in truth.inputs])
        # Cutting floats to integers changes so much that a match would be chance.
        plausible = not is_integer(dtype) or all(is_integer(x.dtype) for x in truth.inputs)
        if plausible and cast.integers() == value.ravel().tolist():
            return True
    return False


def fault_cause(side: Side, value: Array, accuracy: Accuracy, inputs: Inputs, truth: Truth) -> str:
    if any(x.size == 0 for x in inputs.arrays):
        return "empty_input"
    if accuracy._kind:
        return accuracy._kind
    if not accuracy._format:
        return "type_semantics" if _follows_a_cast(value, truth) else "undecided"
    form = FLOATS[accuracy._format]
    size = min(accuracy.scale_ulp * form.eps, accuracy.max_rel)
    assert accuracy._decisive is not None
    if side.reruns and (base := _Run.of(value, truth, accuracy._decisive)) and base.worst:
        if not truth.op.normwise_axes:
            size = min(base.worst / (float(np.abs(base.exact).max()) or base.worst), 1.0)
        return _by_experiment(side, inputs, truth, base, size, max(accuracy.amplification, 1.0))
    # Without a rerun, only an error confined to the low digits can be put down to precision.
    small = 1e-7 if form.precision == 53 else min(max(1e-3, 64 * form.eps), 0.1)
    return "precision_loss" if size < small else "undecided"
