"""Why a faulty side is wrong, found by rerunning it on changed inputs."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ulpscope._arrays.convert import working_dtype
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import (
    FLOATS,
    Array,
    coarsest,
    format_of,
    is_integer,
    keep_bits,
    round_to,
    widen,
)
from ulpscope._common.errors import NoReference, UlpscopeError
from ulpscope._references.inferred import Inferred, Promoted
from ulpscope._references.noise import signed_error
from ulpscope._references.truth import Truth
from ulpscope._sides.side import Inputs, Side

from .accuracy import Accuracy, measure
from .symptoms import explains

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
        try:
            return _Run.of(side.run(inputs.replaced(arrays)).value, truth.at(arrays), base.where)
        except NoReference:
            return None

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
    # Given narrower inputs, a kernel may well compute in float32 whatever it gets.
    narrow = coarsest(*(x.dtype for x in inputs.arrays))
    eps = max(format_of(dtype).eps, min(format_of(narrow or dtype).eps, FLOATS["float32"].eps))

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


def _is_about_types(side: Side, value: Array, accuracy: Accuracy, inputs: Inputs, truth: Truth) -> bool:
    """Whether `value` is right for the inputs cast to one other dtype, or wider integers put it right."""
    dtypes = dict.fromkeys(x.dtype for x in truth.inputs)
    whole = all(map(is_integer, dtypes))
    if any(dtype.kind == "c" for dtype in dtypes) or not (
        whole or len(dtypes) > 1 or is_integer(value.dtype)
    ):
        return False
    others = ("f8", "f4", "f2", "i4") if is_integer(value.dtype) else (value.dtype,)
    for dtype in dict.fromkeys([*dtypes, *map(np.dtype, others)]):
        with ieee():
            cast = [x.astype(dtype) for x in truth.inputs]
            same = all(
                np.array_equal(x.astype(y.dtype), y) and np.array_equal(x, y)
                for x, y in zip(cast, truth.inputs, strict=True)
            )
        # Cutting floats to integers changes so much that a match would be chance.
        if (whole or not is_integer(dtype)) and not same and explains(value, accuracy, truth, cast):
            return True
    wider = [x.astype(np.int64) if is_integer(x.dtype) and x.itemsize < 8 else x for x in truth.inputs]
    if not side.reruns or all(x is y for x, y in zip(wider, truth.inputs, strict=True)):
        return False
    again = side.run(inputs.replaced(wider))
    widened = again.value is not None and again.value.dtype != value.dtype and not is_integer(value.dtype)
    return not widened and measure("", again, truth).grade == "sound"


def _is_about_range(side: Side, value: Array, accuracy: Accuracy, inputs: Inputs, truth: Truth) -> bool:
    """For a finite but wrong result: whether a step on the way overflows or underflows."""
    form, where = FLOATS[accuracy._format], accuracy._decisive
    with ieee():
        exact, got = truth.values(), widen(value).reshape(truth.shape)
        lost = np.median((np.abs(got - exact) / np.abs(exact))[where]) > 0.25
        peak = max(float(np.abs(widen(x)).max(initial=0, where=np.isfinite(widen(x)))) for x in truth.inputs)
    if lost and isinstance(truth, Inferred) and truth.meaning.side is side and truth.meaning.leaves(form):
        return True
    # A power of two changes no rounding. If it only scales the exact result, it only moves the range.
    shift = -math.frexp(peak)[1]
    if not side.reruns or abs(shift) < min(-form.emin / 8, 6):
        return False
    with contextlib.suppress(UlpscopeError):
        with ieee():
            half = 2.0 ** (shift // 2)
            arrays = [
                x if is_integer(x.dtype) else round_to(widen(x) * half * 2.0 ** (shift - shift // 2), x.dtype)
                for x in truth.inputs
            ]
        scaled = truth.at(arrays)
        with ieee():
            powers = (np.log2(np.abs(scaled.values())) - np.log2(np.abs(exact)))[where] / shift * 2
            only_scales = np.abs(powers - np.rint(np.median(powers))).max() * abs(shift) < 1e-2
        again = measure("", side.run(inputs.replaced(arrays)), scaled)
        return bool(only_scales and again.grade == "sound")
    return False


def fault_cause(side: Side, value: Array, accuracy: Accuracy, inputs: Inputs, truth: Truth) -> str:
    if (all if truth.op.inferred else any)(x.size == 0 for x in inputs.arrays):
        return "empty_input"
    if accuracy._kind:
        return accuracy._kind
    # Against its own formula, a side can only have lost something.
    own = isinstance(truth, Inferred) and truth.meaning.side is side
    if _is_about_types(side, value, accuracy, inputs, truth):
        return "type_semantics"
    if not accuracy._format:
        whole = all(is_integer(x.dtype) for x in inputs.arrays)
        return "undecided" if not own else "type_semantics" if whole else "precision_loss"
    if _is_about_range(side, value, accuracy, inputs, truth):
        return "range"
    if own and isinstance(truth, Promoted):
        return "precision_loss"
    form = FLOATS[accuracy._format]
    size = min(accuracy.scale_ulp * form.eps, accuracy.max_rel)
    assert accuracy._decisive is not None
    if side.reruns and (base := _Run.of(value, truth, accuracy._decisive)) and base.worst:
        if not truth.op.normwise_axes:
            size = min(base.worst / (float(np.abs(base.exact).max()) or base.worst), 1.0)
        cause = _by_experiment(side, inputs, truth, base, size, max(accuracy.amplification, 1.0))
        # A kernel that approximates an operation too coarsely has lost digits, not changed its meaning.
        lost = cause == "undecided" or size < 1e-3 or not base.value.any()
        return "precision_loss" if own and lost else cause
    # Without a rerun, only an error confined to the low digits can be put down to precision.
    small = 1e-7 if form.precision == 53 else min(max(1e-3, 64 * form.eps), 0.1)
    return "precision_loss" if size < small or own else "undecided"
