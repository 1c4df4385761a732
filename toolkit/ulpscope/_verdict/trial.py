"""A spec says what is meant. A trial runs sides on one case of it, and every feature consumes trials."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._references.sample import Axes
from ulpscope._sides.side import Inputs, Outcome, Side

from .accuracy import Accuracy
from .decision import Decision
from .judge import decide
from .output import Output
from .verdict import Verdict, verdict_of


class Spec(ABC):
    """An operator of the catalogue, a function that serves as the definition, or the sides' own formulas."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def operator_name(self) -> str | None:
        """The `op` of a result: None unless it is an operator."""
        return None

    @abstractmethod
    def side(self, given: Any, bits: np.dtype | None = None, results: bool = False) -> Side:
        """Any way of naming a side, as a Side. `results` allows one that was computed elsewhere."""

    @abstractmethod
    def prepared(self, sides: Sequence[Side], example: Inputs) -> tuple["Spec", list[Side]]:
        """The spec and the sides, ready for inputs like `example`. Each function is run once."""

    @abstractmethod
    def case(self, inputs: Inputs, rng: np.random.Generator) -> Inputs:
        """The user's inputs as a trial takes them: checked, and for a gradient followed by dy."""

    @abstractmethod
    def run(self, side: Side, inputs: Inputs) -> Outcome:
        """Of any side but "exact". Several outputs are joined in `value`."""

    @abstractmethod
    def exact(self, trial: "Trial") -> Outcome:
        """What the side "exact" gives."""

    @abstractmethod
    def outputs(self, trial: "Trial") -> dict[str, Output]:
        """The sides' results, paired by path, each with its references."""

    @abstractmethod
    def accuracies(self, trial: "Trial") -> list[Accuracy]:
        """For each side, its worst output."""

    @abstractmethod
    def repeating_axes(self, inputs: Inputs) -> tuple[tuple[int, ...], Axes]:
        """The result's shape, and the axes along which a sample of it can be judged."""

    @abstractmethod
    def rough_result(self, inputs: Inputs) -> Array | None:
        """A quick result that shows where a lone side is worth sampling. It has no say in the verdict."""


@dataclass(frozen=True, eq=False)
class Trial:
    """Some sides on one case. Each part is computed when it is first asked for."""

    spec: Spec
    sides: Sequence[Side]
    inputs: Inputs
    # By position, the outcomes of sides that have been run already.
    known: Mapping[int, Outcome] = field(default_factory=dict)

    @functools.cached_property
    def runs(self) -> list[Outcome | None]:
        """What each side gave, with None for "exact". This needs no reference."""
        return [
            None if side.is_exact else self.known.get(i) or self.spec.run(side, self.inputs)
            for i, side in enumerate(self.sides)
        ]

    @functools.cached_property
    def outcomes(self) -> list[Outcome]:
        return [run or self.spec.exact(self) for run in self.runs]

    @functools.cached_property
    def outputs(self) -> dict[str, Output]:
        return self.spec.outputs(self)

    @functools.cached_property
    def accuracies(self) -> list[Accuracy]:
        """For any number of sides, the grades that a verdict rests on."""
        return self.spec.accuracies(self)

    @functools.cached_property
    def decisions(self) -> dict[str, Decision]:
        """For two sides."""
        return {path: decide(output) for path, output in self.outputs.items()}

    @functools.cached_property
    def verdict(self) -> Verdict:
        """For two sides."""
        return verdict_of(self.spec.operator_name, self.outputs, self.decisions)
