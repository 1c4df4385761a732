"""What is asked of a grid."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ulpscope._arrays.quantisation.precisions import Precision, as_precision
from ulpscope._common.errors import UlpscopeError, unknown, whole_number
from ulpscope._experiments.tolerance.calibrate import check_rate
from ulpscope._experiments.tolerance.evidence import MIN_DRAWS
from ulpscope._operators.distributions import Cell
from ulpscope._operators.operator import Operator
from ulpscope._sides.draws import Example
from ulpscope._sides.recording import Recording
from ulpscope._sides.side import Side
from ulpscope._verdict.specs import as_spec
from ulpscope._verdict.trial import Spec

MAX_DRAWS = 100_000


def is_literal(value: Any) -> bool:
    """Whether a text box can hold it."""
    if isinstance(value, tuple):
        return all(map(is_literal, value))
    return value is None or type(value) in (bool, int, float, str)


@dataclass(frozen=True, eq=False)
class Settings:
    """Creating one checks it, and loads no framework."""

    # An operator's forward pass, the function that says what is meant, or None.
    op: Any
    # Actual and expected, as the user named them.
    sides: tuple[Any, ...]
    example: Example | None
    # The operator's parameters, or the functions' keywords, that were set.
    params: Mapping[str, Any]
    grad: bool | str
    # Each entry is one shape, or a tuple with one for each input. None leaves them to a draw function.
    shapes: tuple[Any, ...] | None
    dtypes: tuple[str, ...]
    distribution: str
    scale: float
    draws: int
    fresh_draws: int
    false_alarm: float
    portable: bool
    seed: int
    precision: Precision | None = None
    recordings: tuple[Recording, ...] = ()
    # The paths of those among them that were added in the explorer.
    recording_paths: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if whole_number("draws", self.draws, MIN_DRAWS) > MAX_DRAWS:
            raise UlpscopeError(f"A cell takes up to {MAX_DRAWS:,} draws. Use sweep() for more.")
        whole_number("fresh_draws", self.fresh_draws, 1)
        whole_number("seed", self.seed)
        check_rate(self.false_alarm)
        for name in self.params.keys() - self.parameters.keys():
            raise unknown("parameter", name, self.parameters)
        # Listing the cells checks each of them.
        if not self.dtypes or not self.cells:
            raise UlpscopeError("Choose at least one dtype.")

    @functools.cached_property
    def spec(self) -> Spec:
        example = self.example
        if isinstance(self.op, Operator):
            spec = as_spec(self.op, {**self.params, "grad": self.grad})
        else:
            spec = as_spec(self._bound(self.op), {"grad": self.grad})
            if example and (options := {k: v for k, v in self.params.items() if k in self._options}):
                example = Example({**example.given, **options})
        return dataclasses.replace(spec, example=example, precision=self.precision)

    @functools.cached_property
    def cells(self) -> list[Cell]:
        shapes = None if self.shapes is None else list(self.shapes)
        return self.spec.cells(shapes, self.dtypes, self.distribution, self.scale)

    def with_precision(self, given: Any) -> "Settings":
        """For the keyword `precision`, which an operator or a function that has one keeps for itself."""
        if "precision" in self.parameters:
            return dataclasses.replace(self, params={**self.params, "precision": given})
        return dataclasses.replace(self, precision=as_precision(given))

    def resolved_sides(self) -> list[Side]:
        """This loads their frameworks."""
        return [self.spec.side(self._bound(side)) for side in self.sides]

    def measures_like(self, other: "Settings") -> bool:
        """Whether a cell that both have gets the same measurement from either."""
        names = {field.name for field in dataclasses.fields(self)} - {"shapes", "dtypes"}
        return all(getattr(self, name) is getattr(other, name) for name in names)

    @functools.cached_property
    def parameters(self) -> dict[str, list[Any]]:
        """What `params` can set, each with its defaults. Functions may have different ones."""
        if isinstance(self.op, Operator):
            return {name: [value] for name, value in self.op.params.items()}
        found = {name: [value] for name, value in self._options.items() if is_literal(value)}
        for function in (*self.sides, self.op):
            for name, default in self._keywords(function):
                if default not in found.setdefault(name, []):
                    found[name].append(default)
        return found

    @property
    def _options(self) -> Mapping[str, Any]:
        return self.example.inputs.options if self.example and not callable(self.example.given) else {}

    def _keywords(self, function: Any) -> Iterator[tuple[str, Any]]:
        """The arguments of a plain function that no input fills, with their defaults."""
        if not self.example or not (inspect.isfunction(function) or isinstance(function, functools.partial)):
            return
        inputs = self.example.inputs
        for place, (name, each) in enumerate(inspect.signature(function).parameters.items()):
            by_position = not inputs.names and place < len(inputs.arrays) and each.kind != each.KEYWORD_ONLY
            is_filled = by_position or name in inputs.names or name in inputs.options
            if not is_filled and each.kind != each.POSITIONAL_ONLY and is_literal(each.default):
                yield name, each.default

    def _bound(self, function: Any) -> Any:
        """`function` with those of `params` that it takes. An operator hands out its own."""
        names = () if isinstance(self.op, Operator) or not self.params else dict(self._keywords(function))
        if not (keywords := {name: value for name, value in self.params.items() if name in names}):
            return function
        bound = functools.partial(function, **keywords)
        vars(bound)["__name__"] = getattr(function, "__name__", "partial")
        return bound
