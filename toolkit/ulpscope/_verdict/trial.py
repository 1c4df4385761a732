"""A spec says what is meant. A trial runs sides on one case of it, and every feature consumes trials."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ulpscope._arrays.formats import DTYPES, Array, is_integer
from ulpscope._arrays.quantisation.precisions import Precision
from ulpscope._common.errors import UlpscopeError, several
from ulpscope._operators.distributions import LIKE_EXAMPLE, Cell, as_input_shapes, per_input
from ulpscope._references.sample import Axes
from ulpscope._sides.draws import Example, in_dtype
from ulpscope._sides.side import Inputs, Outcome, Side

from .accuracy import Accuracy
from .decision import Decision
from .judge import decide
from .output import Output
from .verdict import Verdict, verdict_of


class Default(str):
    """An argument's default for an operator. With an example, it stands for the example's own."""


FLOAT64, UNIFORM = Default("float64"), Default("uniform")


@dataclass(frozen=True)
class Spec(ABC):
    """An operator of the catalogue, a function that serves as the definition, or the sides' own formulas."""

    # What new inputs are drawn from. An operator can do without.
    example: Example | None = field(default=None, kw_only=True)
    # The coarsest arithmetic that a side may use for its operands.
    precision: Precision | None = field(default=None, kw_only=True)

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def operator_name(self) -> str | None:
        """The `op` of a result: None unless it is an operator."""
        return None

    def cells(
        self, shapes: Any = None, dtypes: Any = None, distributions: Any = None, scales: Any = None
    ) -> list[Cell]:
        """Every combination. None stands for the example's own, or else the operator's default."""
        example = self._example()
        dtypes, distributions = (None if isinstance(x, Default) else x for x in (dtypes, distributions))
        if callable(example.given) and shapes is not None and "shape" not in example.takes:
            raise UlpscopeError(
                "The draw function decides the shapes. To choose them, write it as draw(rng, shape)."
            )
        distributions = several("distributions", LIKE_EXAMPLE if distributions is None else distributions)
        if callable(example.given) and list(distributions) != [LIKE_EXAMPLE]:
            raise UlpscopeError("The draw function decides the values, so it takes no distribution.")
        shapes = list(as_input_shapes([example.default("shape")] if shapes is None else shapes))
        if callable(example.given) and any(isinstance(each, dict) for each in shapes):
            raise UlpscopeError("A draw function takes one shape, or a tuple of shapes, but not a dict.")
        example.asked.setdefault("shape", shapes[0])
        cells = self._grid(
            shapes, example.default("dtype") if dtypes is None else dtypes, distributions, scales
        )
        example.asked.setdefault("dtype", cells[0].dtype)
        return cells

    def _grid(self, shapes: Any, dtypes: Any, distributions: Any, scales: Any) -> list[Cell]:
        axes = (
            [self._by_position(each) if isinstance(each, dict) else each for each in as_input_shapes(shapes)],
            several("dtypes", dtypes),
            several("distributions", distributions),
            several("scales", 1.0 if scales is None else scales),
        )
        return list(dict.fromkeys(itertools.starmap(Cell.of, itertools.product(*axes))))

    def _by_position(self, shapes: dict[str, Any]) -> Any:
        return per_input(self._example().shapes(shapes))

    def _example(self) -> Example:
        if self.example is None:
            raise UlpscopeError(
                "Functions need inputs=, an example or a function draw(rng), to say what they take.",
                shell="Functions need --inputs, an example or a function draw(rng), to say what they take.",
            )
        return self.example

    def forward_inputs(self, cell: Cell, rng: np.random.Generator, as_given: bool = False) -> Inputs:
        """A draw as the user would give it. `as_given` keeps the example's values where the shape allows."""
        return self._example().draw(cell, rng, as_given)

    def draw(self, cell: Cell, rng: np.random.Generator, as_given: bool = False) -> Inputs:
        """A case for a trial. Call it on the spec that `ready` gave."""
        return self.case(self.forward_inputs(cell, rng, as_given), rng)

    def cast(self, sides: Sequence[Side], dtype: str) -> tuple["Spec", list[Side]]:
        """With copies of the user's modules in `dtype`, unless the example has that dtype."""
        if self.example is None or is_integer(DTYPES[dtype]) or self.example.has_dtype(dtype):
            return self, list(sides)
        spec, cast = self._with_definition_in(dtype), [in_dtype(side, dtype) for side in sides]
        has_module = spec != self or any(new is not old for new, old in zip(cast, sides, strict=True))
        if not has_module and all(is_integer(x.dtype) for x in self.example.inputs.arrays):
            raise UlpscopeError(f"There is no float input and no module to cast to {dtype}.")
        return spec, cast

    def _with_definition_in(self, dtype: str) -> "Spec":
        return self

    def ready(self, sides: Sequence[Side], cell: Cell) -> tuple["Spec", list[Side]]:
        """The spec and the sides, cast and prepared for draws in the dtype of `cell`."""
        spec, sides = self.cast(sides, cell.dtype)
        return spec.prepared(sides, self.forward_inputs(cell, cell.rng(0, 0), as_given=True))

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
    def expected(self, trial: "Trial") -> list[Array]:
        """Each output that is meant, for its shape and size. Empty if nothing says what is meant."""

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
