"""One box of shapes for each input. The boxes line up: a row of the grid takes one shape from each."""

import contextlib
import dataclasses
from typing import Any

from ulpscope._common.errors import UlpscopeError
from ulpscope._experiments.grid.settings import Settings
from ulpscope._operators.distributions import (
    as_input_shapes,
    as_shapes,
    is_per_input,
    parse_shapes,
    per_input,
    shape_text,
)
from ulpscope._operators.operator import Shape
from ulpscope._sides.draws import main_input
from ulpscope._sides.side import signature_of


def _names(s: Settings) -> dict[int, str]:
    """The inputs' names by position, beginning with the one whose shape the others follow."""
    if not s.example:
        return dict(enumerate(s.op.inputs))
    if callable(s.example.given):
        return {0: "the draws"}
    inputs, signatures = s.example.inputs, [signature_of(side) for side in s.sides if callable(side)]
    names = inputs.names or [name for each in filter(None, signatures[:1]) for name in each.parameters]
    order = dict.fromkeys([main_input(inputs), *range(len(inputs.arrays))])
    return {i: names[i] if len(names) >= len(order) else f"input {i}" for i in order}


def _each_shape(s: Settings, entry: Any) -> tuple[Shape, ...]:
    """The shapes of all inputs in one row. Where they cannot follow, the row's cells say so."""
    count = len(_names(s))
    if count > 1 and is_per_input(entry) and len(entry) == count:
        return tuple(entry)
    with contextlib.suppress(ValueError, TypeError, IndexError):
        if count > 1 and s.example:
            return s.example.shapes(entry)
        if count > 1 and s.op.input_shapes:
            return tuple(s.op.input_shapes(entry))
    return (entry,) * count


def _leading(s: Settings, entry: Any) -> Any:
    """What the first box shows for a row."""
    return _each_shape(s, entry)[next(iter(_names(s)))] if is_per_input(entry) else entry


def shape_boxes(s: Settings) -> dict[str, str]:
    """The text of each box, by its input's name."""
    if s.shapes is None:
        return {}
    (_, first), *others = _names(s).items()
    boxes = {first: [_leading(s, entry) for entry in s.shapes]}
    boxes |= {name: [_each_shape(s, entry)[i] for entry in s.shapes] for i, name in others}
    return {name: ", ".join(map(shape_text, shapes)) for name, shapes in boxes.items()}


def with_shapes(s: Settings, box: int, text: str) -> Settings:
    """The first box sets the rows. In a new row, the other inputs follow it until they are set."""
    assert s.shapes is not None
    rows = list(s.shapes)
    if not box:
        old, rows = rows, []
        for entry in as_input_shapes(text):
            kept = next((each for each in old if _leading(s, each) == entry and each not in rows), entry)
            rows.append(kept)
    else:
        position, name = list(_names(s).items())[box]
        following = [_each_shape(s, _leading(s, entry))[position] for entry in rows]
        given = [as_shapes([each])[0] for each in parse_shapes(text)] if text.strip() else following
        if len(given) not in (1, len(rows)):
            raise UlpscopeError(
                f"Give {name} one shape, or one for each row of the grid, which has {len(rows)}."
            )
        for i, entry in enumerate(rows):
            shapes = list(_each_shape(s, entry))
            shapes[position] = given[i % len(given)]
            is_default = tuple(shapes) == _each_shape(s, leading := _leading(s, entry))
            rows[i] = leading if is_default else per_input(shapes)
    # This reads shapes by name, and drops repeated rows.
    cells = dataclasses.replace(s, shapes=tuple(rows)).cells
    return dataclasses.replace(s, shapes=tuple(dict.fromkeys(cell.shape for cell in cells)))
