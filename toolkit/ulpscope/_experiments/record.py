"""The script that records results on another machine."""

import base64
import dataclasses
import gzip
import itertools
import json
import math
import pprint
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ulpscope._arrays.formats import DTYPES
from ulpscope._common.errors import UlpscopeError, several, whole_number
from ulpscope._common.files import as_path, check_free, write_text
from ulpscope._common.result import count
from ulpscope._operators.distributions import Cell, input_shapes, is_per_input
from ulpscope._references.exact import check_work
from ulpscope._sides.detect import detect_framework
from ulpscope._sides.draws import Example
from ulpscope._sides.recording import MAX_BYTES, case_entry, function_entry
from ulpscope._sides.resolve import place, spelled
from ulpscope._sides.side import Inputs, Local, Side
from ulpscope._sides.source import definition_source, standalone
from ulpscope._sides.worker import program
from ulpscope._verdict.function_spec import FunctionSpec
from ulpscope._verdict.gradient_spec import GradientSpec
from ulpscope._verdict.operator_spec import OperatorSpec
from ulpscope._verdict.trial import FLOAT64, UNIFORM, Spec

from .cases import defined_spec
from .export.case_test import standing_alone
from .export.codegen import comment
from .sweep import side_names

MAX_CASES = 100_000
_ENDING = """\
if __name__ == "__main__":
    # The script's own folder goes last, so that a source checkout hides no installed build.
    sys.path.append(sys.path.pop(0))
    main(SIDES, CASES, DEFINITION)
"""


def _example_and_cases(op: Any, inputs: Any) -> tuple[Any, list[Any]]:
    """A list holds further cases, and for a function its first is the example too."""
    if isinstance(inputs, list) or (isinstance(inputs, tuple) and all(isinstance(x, tuple) for x in inputs)):
        return (inputs[0] if inputs and callable(op) else None), list(inputs)
    return inputs, [] if inputs is None or callable(inputs) else [inputs]


def _portable(given: Any, spec: Spec, example: Inputs | None, dtype: str = "") -> Side:
    """The framework need not be installed here. With `dtype`, a module is cast to that."""
    if isinstance(given, str) and given == "exact":
        raise UlpscopeError("The exact result is computed here when the recording is read. Leave it out.")
    if isinstance(given, str) and isinstance(spec, OperatorSpec):
        side: Side = spelled(place(given, spec.op), spec.op)
    else:
        side = spec.side(given)
    if side.build:
        raise UlpscopeError(
            f"{side.name} exists only here. Name the backend, and run the script with that Python."
        )
    if example and not side.source:
        side = spec.cast([side], dtype)[1][0] if dtype else side
        side = standing_alone(side, example.for_operator(side.op))
    if isinstance(side, Local) and side.backend is None:
        side = dataclasses.replace(side, backend="numpy", title=side.name)
    return side


def _definition(spec: FunctionSpec, example: Inputs, dtypes: Sequence[str]) -> dict[str, Any]:
    """Its name, and its source as given and cast to each of `dtypes`, the first of which is the example's."""
    assert spec.definition
    ready, (definition,) = spec.cast([spec.definition], dtypes[0]) if dtypes else (spec, [spec.definition])
    if (outcome := ready.run(detect_framework(definition, example), example)).value is None:
        raise UlpscopeError(f"{spec.name} fails on the first case: {outcome.reason}")
    if list(outcome.by_path()) != [""]:
        raise UlpscopeError(
            f"A recording holds one array per case. Let {spec.name} and the sides return one."
        )
    casts = (spec.cast([spec.definition], dtype)[1][0] for dtype in dtypes)
    sources = dict.fromkeys(map(definition_source, (spec.definition, *casts)))
    return {"name": spec.name, "sources": [source.splitlines() for source in sources]}


def _entry(spec: Spec, inputs: Inputs) -> tuple[dict[str, Any], int]:
    """The case as the script holds it, and about how many elements its result has."""
    shapes = [x.shape for x in inputs.arrays]
    if isinstance(spec, OperatorSpec):
        check_work(spec.op, shapes, [x.dtype for x in inputs.arrays])
        return case_entry(spec.op, inputs.arrays), math.prod(spec.op.check(shapes, ()))
    return function_entry(spec.name, inputs), max(map(math.prod, shapes))


def _payload(spec: Spec, cases: Iterable[tuple[Inputs, dict[str, Any]]], sides: int) -> str:
    total, entries = 0.0, []
    for inputs, extra in cases:
        entry, elements = _entry(spec, inputs)
        # In base64, with room for each array's header.
        result_bytes = elements * max(inputs.arrays[0].itemsize, 8) + 300
        total += 1.4 * (sum(x.nbytes + 100 for x in inputs.arrays) + sides * result_bytes)
        if total > MAX_BYTES:
            raise UlpscopeError(
                f"A recording holds up to {MAX_CASES:,} cases and {MAX_BYTES // 2**20} MiB. Use fewer draws."
            )
        entries.append(entry | extra)
        if entry["params"] != entries[0]["params"]:
            raise UlpscopeError(
                "All cases of a recording need the same keywords, and may differ only in arrays."
            )
    return base64.encodebytes(gzip.compress(json.dumps(entries).encode(), mtime=0)).decode()


def _origin(spec: Spec, cell: Cell, seed: int, index: int) -> dict[str, Any]:
    """Format version 1 has no place for an example, or for one shape per input."""
    if isinstance(spec, OperatorSpec) and (spec.example or is_per_input(cell.shape)):
        return {}
    kind = {name: getattr(cell, name) for name in ("shape", "dtype", "distribution", "scale")}
    return {"cell": kind | {"seed": seed, "draw": index}}


def record(
    op: Any,
    sides: Sequence[Any],
    path: Any,
    shapes: Any = None,
    dtypes: Any = FLOAT64,
    *,
    distributions: Any = UNIFORM,
    scales: Any = 1.0,
    draw: Callable[[np.random.Generator], Any] | None = None,
    draws: int = 300,
    seed: int = 0,
    inputs: Any = (),
    overwrite: bool = False,
    **params: Any,
) -> Path:
    """Write a script that runs `sides` on another machine and saves one file, which `load` opens.

    `op` is an operator's name, or a function or torch module that says what is meant. The cases are those
    of `sweep` with the same arguments, or else come from `draw(rng)`. `inputs` is an example, a draw
    function, or a list of further cases, such as the one that fails; for a function, the first of those is
    the example. The script holds all cases, and a module's weights, as bits.
    """
    example, further = _example_and_cases(op, inputs)
    spec, target = (
        defined_spec(op, params, draw if example is None and callable(op) else example),
        as_path(path),
    )
    if isinstance(spec, GradientSpec):
        raise UlpscopeError(
            "A function's gradients are not recorded. Record one that takes dy and returns a gradient."
        )
    if isinstance(spec, OperatorSpec) and spec.example:
        spec = spec.taking(spec.example.inputs)
    draws, seed, sides = whole_number("draws", draws), whole_number("seed", seed), several("sides", sides)
    if draw is not None and (shapes is not None or not callable(draw)):
        raise UlpscopeError("Give either shapes, or as draw a function of a NumPy generator.")
    cells = [] if draw is not None else spec.cells(shapes, dtypes, distributions, scales)
    if (total := (len(cells) or 1) * draws + len(further)) > MAX_CASES or not total:
        raise UlpscopeError(f"A recording holds from 1 to {MAX_CASES:,} cases, not {total:,}.")
    for cell in cells:
        if isinstance(spec, OperatorSpec) and not spec.example:
            check_work(spec.op, input_shapes(spec.op, cell.shape), [DTYPES[cell.dtype]])
    check_free(target, overwrite)

    def cases() -> Iterator[tuple[Inputs, dict[str, Any]]]:
        for given in further:
            yield spec.case(Inputs.of(given), np.random.default_rng(0)), {}
        for index in range(draws) if draw is not None else ():
            rng = np.random.default_rng([seed, 0, index])
            yield spec.case(Example(draw).call(rng, {}), rng), {}
        for index, cell in itertools.product(range(draws), cells):
            yield spec.draw(cell, cell.rng(seed, index)), _origin(spec, cell, seed, index)

    casts = list(dict.fromkeys(cell.dtype for cell in cells)) if isinstance(spec, FunctionSpec) else []
    first = None
    if spec.example or isinstance(spec, FunctionSpec):
        first = spec.forward_inputs(cells[0], cells[0].rng(seed, 0)) if cells else next(cases())[0]
    running, table = [_portable(side, spec, first) for side in sides], {}
    for name, given, side in zip(side_names(running), sides, running, strict=True):
        source = standalone(side).splitlines()
        cast = {dtype: standalone(_portable(given, spec, first, dtype)).splitlines() for dtype in casts}
        cast = {dtype: own for dtype, own in cast.items() if own != source}
        table[name] = dict(
            backend=side.backend, device=side.device, function=side.title, source=source, cast=cast
        )
    definition = _definition(spec, first, casts) if first and isinstance(spec, FunctionSpec) else None
    needs = " and ".join(dict.fromkeys(["numpy", *(str(side.backend) for side in running)]))
    header = [
        f"Records {spec.name} on this machine for ulpscope, on {count(total, 'stored case')}.",
        f"Run it with Python 3.8 or newer, with {needs} installed, and send back the file it writes.",
        "It uses no network. The file holds the results, library versions and the processor's name.",
        "The code under test is in SIDES, at the end.",
    ]
    parts = [
        program("client", "recorder"),
        f"SIDES = {pprint.pformat(table, width=110, sort_dicts=False)}",
        f"DEFINITION = {pprint.pformat(definition, width=110)}",
        f'CASES = """\n{_payload(spec, cases(), len(running))}"""',
        _ENDING,
    ]
    write_text(target, "".join(map(comment, header)) + "\n\n".join(parts), overwrite)
    return target
