"""A faulty result, with what the experiments on it need."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ulpscope._arrays.blocks import same_bits
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Array, Format, is_integer, widen
from ulpscope._common import progress
from ulpscope._common.errors import UlpscopeError
from ulpscope._references.inferred import Candidates, Inferred
from ulpscope._references.truth import Truth
from ulpscope._sides.remote import Remote
from ulpscope._sides.side import Inputs, Local, Outcome, Side

from . import thresholds
from .accuracy import Accuracy


@dataclass(frozen=True)
class Fault:
    side: Side
    # In the shape of the truth.
    value: Array
    accuracy: Accuracy
    inputs: Inputs
    truth: Truth
    # The result is a sample of a larger one, so that places in it mean nothing.
    is_sample: bool
    # The references that the side's own function offers.
    own: Candidates
    # The other side is faulty too, so that the loss may be the formula's.
    is_shared: bool
    # An edit of the formula reproduces the result, so that no rerun has to look for the cause.
    is_explained: bool

    @property
    def form(self) -> Format:
        return FLOATS[self.accuracy._format]

    @property
    def where(self) -> Array:
        """The faulty elements of a floating-point result."""
        assert self.accuracy._decisive is not None
        return self.accuracy._decisive

    @property
    def against_itself(self) -> bool:
        """Whether the truth is the side's own formula, against which it can only have lost something."""
        is_own = isinstance(self.truth, Inferred) and self.truth.formula is self.own.formula
        return is_own and (self.own.formula.is_transparent or not isinstance(self.side, Local))

    @property
    def takes_other_layouts(self) -> bool:
        """Whether other dtypes and shapes are safe. Code behind a pointer may run past its buffer."""
        return self.side.reruns and (self.own.formula.is_transparent or isinstance(self.side, Remote))

    def rerun(self, arrays: Sequence[Array]) -> Outcome:
        progress.step("looking for the cause")
        return self.side.run(self.inputs.replaced(arrays))

    def is_right_for(self, arrays: Sequence[Array]) -> bool:
        """Whether the result is sound for these slightly different inputs."""
        if all(map(same_bits, arrays, self.truth.inputs)):
            return False
        try:
            other = self.truth.at(arrays)
        except UlpscopeError:
            return False
        if is_integer(self.value.dtype):
            return other.integers() == self.value.ravel().tolist()
        with ieee():
            got, exact = widen(self.value), other.values()
            errors, before = np.abs(got - exact), np.abs(got - self.truth.values())
            closer = (
                np.median(errors[self.where]) <= np.median(before[self.where]) / thresholds.EXPLAINED_SHRINK
            )
            return bool(
                closer and ((errors <= self.accuracy._allowed) | (got == exact) | np.isnan(exact)).all()
            )
