"""Which gradients a check judges, and when an error in one proves nothing.

A check takes hundreds of verdicts, some on axes of 1 or 2. So it asks more of a blame than one verdict does.
"""

import contextlib
import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Array, Format, is_integer, widen
from ulpscope._common.errors import NoReference, UlpscopeError
from ulpscope._interpreters.recording import record
from ulpscope._sides.draws import is_constant
from ulpscope._sides.gradients import BackwardSide, differentiable, input_names
from ulpscope._sides.side import Inputs, Local, Outcome, Side
from ulpscope._verdict.accuracy import Accuracy
from ulpscope._verdict.edit_evidence import Evidence
from ulpscope._verdict.gradient_spec import GradientSpec
from ulpscope._verdict.output import Output

# Fused backward passes, torch's own among them, round what they save. That costs a few ULP of the largest
# gradient in every element, however small.
SLIGHT_ULP = 8
# They also save statistics, such as a logsumexp, in float32 or wider. On large inputs an exponential
# magnifies that rounding, and saturates, so that the gradient is far smaller than its terms.
_USUAL_PRODUCT, _MOST_MAGNIFIED = 8, 1024
# The gradient has a kink if inputs that move by the first share of their size move it by the second.
_NUDGE, _JUMP = 1e-10, 1e-3
# It cancels if it is this many times smaller than the result and dy suggest.
_CANCELS = 64
# Unless it saturates, the reference's steps must then lose this many ULP of the largest gradient,
# and the kernel may lose this many times as much as they do.
_CANCELLED_ULP, _MORE_LOST = 4, 64
# It saturates if inputs that are the first of these times smaller make it the second times larger.
_SHRUNK, _GROWS = 4, 16
# A reference whose steps have more elements is not run with simulated roundings.
_MOST_SIMULATED = 3e6
# How frameworks say that an operation has no backward pass.
_FORWARD_ONLY = re.compile(r"no grad_fn|not ?implemented|no autograd formula|must implement", re.I)


def _has_backward(
    side: Side, reference: Side, inputs: Inputs, name: str, needs_nonzero: bool = False
) -> bool:
    """Whether the result carries this gradient. It does if the backward pass starts and then raises."""
    returned, function = [], cast(Any, side.function)

    def watched(*values: Any, **keywords: Any) -> Any:
        result = function(*values, **keywords)
        returned.append(True)
        return result

    def run(side: Side) -> Outcome:
        spec, (backward,) = GradientSpec(reference, (name,)).prepared([side], inputs)
        case = spec.case(inputs, np.random.default_rng(0))
        returned.clear()
        return spec.run(backward, case)

    with contextlib.suppress(UlpscopeError):
        if (outcome := run(side)).value is not None:
            return not needs_nonzero or bool(widen(outcome.value).any())
        if side is not reference and isinstance(side, Local) and not _FORWARD_ONLY.search(outcome.reason):
            run(dataclasses.replace(side, function=watched))
            return bool(returned)
    return False


def carried(
    kernel: Side, reference: Side, inputs: Inputs, example: Inputs
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Of the reference's gradients, the names of those that the kernel's result carries, and of the rest."""
    # Where the example says which inputs require gradients, the others are constants.
    flags = [getattr(x, "requires_grad", False) for x in example.given]
    named = zip(input_names(reference, inputs), example.arrays, flags, strict=True)
    plain = {name: x for name, x, flag in named if not flag and (any(flags) or is_constant(x))}
    # A scalar, or a tensor of one value, may be a mask or a fresh weight. The kernel's gradient shows which.
    doubtful = [name for name, x in plain.items() if not any(flags) and (x.flat[:1] == x.ravel()).all()]
    constants = plain.keys() - doubtful
    try:
        names = [name for name in differentiable(reference, inputs) if name not in constants]
    except UlpscopeError:
        return (), ()
    names = [name for name in names if _has_backward(reference, reference, inputs, name)]
    found = tuple(name for name in names if _has_backward(kernel, reference, inputs, name, name in doubtful))
    return found, tuple(name for name in names if name not in found)


def has_kink(output: Output) -> bool:
    """At a tie in a maximum, or at the 0 of a ReLU, more than one gradient is right."""
    assert output.definition
    formula, rng = output.definition.formula, np.random.default_rng(0)
    with ieee(), contextlib.suppress(NoReference):
        sizes = [0 if is_constant(x) else _NUDGE * np.abs(widen(x)).max() for x in output.inputs.arrays]
        nudges = [
            size * rng.standard_normal(x.shape) for size, x in zip(sizes, output.inputs.arrays, strict=True)
        ]
        jump = np.abs(formula.wide(nudges) - formula.wide([-each for each in nudges])).max()
        return bool(jump > _JUMP * np.abs(formula.base).max() > 0)
    return False


def _magnification(inputs: Sequence[Array], eps: float) -> float:
    """Of an error in ULPs of `eps`, if the argument of an exponential is a product of two of the inputs."""
    floats = (x for x in inputs if not (is_integer(x.dtype) or is_constant(x)))
    with ieee():
        sizes = sorted(float(np.abs(widen(x)).max(initial=1)) for x in floats)
    factor = min(math.prod(sizes[-2:]) / _USUAL_PRODUCT, _MOST_MAGNIFIED)
    return max(factor * min(FLOATS["float32"].eps / eps, 1), 1)


def _saturates(output: Output, count: int) -> bool:
    """A backward pass such as y·(1 - y) cancels there, even if the reference's does not."""
    assert output.definition
    formula, arrays = output.definition.formula, output.inputs.arrays
    nudges = [
        widen(x) * (1 / _SHRUNK - 1) if i < count and not is_constant(x) else np.zeros(x.shape)
        for i, x in enumerate(arrays)
    ]
    with contextlib.suppress(NoReference):
        return bool(np.abs(formula.wide(nudges)).max() > _GROWS * np.abs(formula.base).max())
    return False


def _lost_by_reference(output: Output, form: Format) -> float:
    """The largest error of the definition if each step is rounded, or else as it runs."""
    assert output.definition
    formula = output.definition.formula
    with contextlib.suppress(NoReference), np.errstate(all="ignore"):
        if formula.is_transparent:
            tape = record(formula.side, output.inputs, form, needs_steps=True)
            if tape.elements <= _MOST_SIMULATED:
                return float(Evidence(tape, output.inputs, formula.value, form, None).unedited_noise.max())
    truth = output.references.truths[0].with_probes(0)
    error = output.definition_accuracy(truth).max_abs
    # A gradient that is all lost, or exactly 0, does not show how large its terms are.
    return error if 2 * error < np.abs(truth.values()).max() else math.inf


def is_slight(output: Output, accuracy: Accuracy, results: Sequence[Array]) -> bool:
    """Whether the error is small beside the largest gradient or, if all cancel, beside their terms.

    `results` are those of the forward pass. The sum of x·dx is typically of the size of that of y·dy.
    """
    side, floats = output.sides[1], [y for y in results if not is_integer(y.dtype)]
    if accuracy.nonfinite_mismatches or not accuracy._format or not isinstance(side, BackwardSide):
        return False
    eps = FLOATS[accuracy._format].eps
    magnified = _magnification(output.inputs.arrays[: -len(floats)], eps)
    if accuracy.scale_ulp <= SLIGHT_ULP * magnified:
        return True
    with ieee():
        x, dx = (
            np.abs(widen(each)).ravel()
            for each in (side.value_of(output.gradient_for, output.inputs), output.values[1])
        )
        dys = output.inputs.arrays[-len(floats) :]
        terms = sum(np.abs(widen(y) * widen(dy)).sum() for y, dy in zip(floats, dys, strict=True))
        terms *= magnified
        error = np.abs(widen(output.values[0]) - widen(output.values[1])).ravel()
        if not (_CANCELS * (x @ dx) < terms and x @ error <= SLIGHT_ULP * eps * terms):
            return False
        if _saturates(output, len(output.inputs.arrays) - len(floats)):
            return True
        # That also holds where nothing cancels and x is merely small, as a bias is.
        lost = _lost_by_reference(output, FLOATS[accuracy._format])
        return bool(lost >= _CANCELLED_ULP * eps * dx.max() and error.max() <= _MORE_LOST * magnified * lost)
