"""The gradients of functions as the spec. Each side becomes its backward pass, with one output each."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ulpscope._common.errors import UlpscopeError
from ulpscope._sides.gradients import backward, cotangents, differentiable
from ulpscope._sides.side import Inputs, Side

from .function_spec import FunctionSpec, made_for, names_pair_up
from .output import Output
from .trial import Spec, Trial


@dataclass(frozen=True)
class GradientSpec(FunctionSpec):
    # The inputs and parameters whose gradients are judged. With none, `prepared` takes all.
    wrt: tuple[str, ...] = ()
    # Set by `prepared`: the forward pass that gives the names, and the shapes of dy.
    forward: Side | None = None
    # Set by `prepared`: the keyword inputs that are not arrays, around which each backward pass is built.
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def name(self) -> str:
        return f"gradients of {super().name}"

    def prepared(self, sides: Sequence[Side], example: Inputs) -> tuple[Spec, list[Side]]:
        spec, sides = super().prepared(sides, example)
        assert isinstance(spec, GradientSpec)
        lead = spec.definition or next(side for side in reversed(sides) if not side.is_exact)
        meant = self.run(lead, example).outputs
        for side in sides:
            if (own := self.run(side, example).outputs) and meant and not names_pair_up(own, meant):
                raise UlpscopeError(
                    f"{side.name} gives {', '.join(own)}, but {lead.name} gives {', '.join(meant)}. "
                    "Return the same kind of container, so that each output gets the same dy."
                )
        wrt = self.wrt or tuple(differentiable(lead, example))
        passes = [backward(side, example, wrt, lead) for side in sides]
        if definition := spec.definition:
            definition = made_for(definition, sides, passes) or backward(definition, example, wrt, lead)
        spec = dataclasses.replace(
            spec, definition=definition, wrt=wrt, forward=lead, options=example.options
        )
        return spec, passes

    def case(self, inputs: Inputs, rng: np.random.Generator) -> Inputs:
        assert self.forward
        if not inputs.has_options(self.options):
            raise UlpscopeError(
                "With grad=, the keyword inputs that are not arrays must be the same in every draw. "
                "Measure each setting on its own."
            )
        return inputs.followed_by(cotangents(self.forward, inputs, rng))

    def outputs(self, trial: Trial) -> dict[str, Output]:
        names = {f"[{name!r}]": name for name in self.wrt}
        outputs = super().outputs(trial)
        for path, output in outputs.items():
            output.gradient_for = names.get(path, ", ".join(self.wrt))
            if len(outputs) == 1:
                output.note(f"this is the gradient for {output.gradient_for}")
            output.note("the forward pass was not judged; leave out grad= for that")
        return {output.gradient_for: output for output in outputs.values()}
