"""A case's inputs and functions, built alike here and in the child process, which alone runs the kernel."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._common.errors import UlpscopeError
from ulpscope._experiments.check.axes import structure_of
from ulpscope._experiments.check.case import Case, Space, with_dy_varied
from ulpscope._experiments.sweep.job import Job
from ulpscope._operators.distributions import LIKE_EXAMPLE, Cell, per_input
from ulpscope._sides.detect import bound_to
from ulpscope._sides.draws import in_dtype
from ulpscope._sides.side import Inputs, Side
from ulpscope._verdict.function_spec import FunctionSpec
from ulpscope._verdict.gradient_spec import GradientSpec
from ulpscope._verdict.trial import Trial


class _Redrawn(Space):
    """Inputs that have the example's shape get fresh values too."""

    def ordinary(self, case: Case) -> Inputs:
        inputs = super().ordinary(case)
        if callable(self.example.given):
            return inputs
        cell = Cell(per_input(self.shapes(case)), case.dtype, LIKE_EXAMPLE, 1.0)
        pairs = zip(inputs.arrays, self.example.draw(cell, cell.rng(case.seed, 0)).arrays, strict=True)
        return inputs.replaced([old if structure_of(old) else new for old, new in pairs], force_layout=True)


class FunctionPass(NamedTuple):
    """The forward or the backward pass of one function, in one dtype."""

    space: Space
    spec: FunctionSpec
    side: Side
    forward: Side

    @classmethod
    def of(cls, job: Job, space: Space, case: Case, wrt: tuple[str, ...], is_kernel: bool) -> "FunctionPass":
        """This runs the function on the case."""
        assert isinstance(job.spec, FunctionSpec)
        assert job.spec.definition
        inputs = space.inputs(case)
        given = [job.spec.definition, job.sides[0]] if is_kernel else [job.spec.definition]
        sides = [bound_to(cast(side, space, case.dtype), inputs) for side in given]
        spec, (side,) = (GradientSpec(sides[0], wrt) if wrt else FunctionSpec(sides[0])).prepared(
            sides[-1:], inputs
        )
        assert isinstance(spec, FunctionSpec)
        return cls(space, spec, side, sides[-1])

    def inputs(self, case: Case, draw: int = 0) -> Inputs:
        """Draw 0 is the case itself, and the others are like it. A backward pass also gets dy."""
        space = _Redrawn(self.space.example, self.space.names, self.space.axes) if draw else self.space
        inputs = self.spec.case(space.inputs(case.but(seed=case.seed + draw)), np.random.default_rng(draw))
        return with_dy_varied(inputs, case, len(space.names))

    def results(self, inputs: Inputs) -> dict[str, Array]:
        """By path. It is empty if the function raises."""
        return dict(self.spec.run(self.side, inputs).by_path())

    def exact(self, inputs: Inputs) -> dict[str, Array]:
        """As `results`, correctly rounded. It is empty if those cannot be found."""
        return dict(self.spec.exact(Trial(self.spec, [self.side], inputs)).by_path())


def cast(side: Side, space: Space, dtype: str) -> Side:
    return side if space.example.has_dtype(dtype) else in_dtype(side, dtype)


def form_of(side: Side) -> dict[str, Any]:
    """How it takes its inputs, and which of them count as its result if it returns nothing."""
    form = {name: getattr(side, name) for name in ("backend", "device", "framework")}
    return form | {"changed": getattr(side.function, "changed", ())}


def run_kernel(
    job: Job, space: Space, case: Case, wrt: tuple[str, ...], draws: Sequence[int]
) -> tuple[dict[str, Any], list[dict[str, Array]]]:
    """For the child process: the kernel's `form_of`, and its results on those draws of a case."""
    assert job.spec.example
    kernel = FunctionPass.of(
        job, dataclasses.replace(space, example=job.spec.example), case, wrt, is_kernel=True
    )
    results = []
    for draw in draws:
        try:
            results.append(kernel.results(kernel.inputs(case, draw)))
        except UlpscopeError:  # a mask or an index cannot follow this draw
            results.append({})
    return form_of(kernel.forward), results


def run_exported(job: Job, source: str, name: str, role: str) -> str:
    """For the child process: why that side fails that case of the exported file, or ""."""
    if source not in _loaded:
        exec(source, _loaded.setdefault(source, {"__name__": "exported"}))
    try:
        _loaded[source]["verify"](name, role)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""


_loaded: dict[str, dict[str, Any]] = {}
