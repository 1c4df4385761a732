"""The script that records results on another machine."""

import base64
import dataclasses
import gzip
import itertools
import json
import math
import pprint
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ulpscope._common.errors import UlpscopeError, several, whole_number
from ulpscope._common.files import as_path, check_free, write_text
from ulpscope._common.result import count
from ulpscope._operators.lookup import find
from ulpscope._operators.operator import Operator
from ulpscope._references.exact import check_work
from ulpscope._sides.recording import MAX_BYTES, case_entry
from ulpscope._sides.resolve import place, resolve, spelled
from ulpscope._sides.side import Inputs, Local, Side
from ulpscope._sides.source import standalone
from ulpscope._sides.worker import program

from .export.codegen import comment
from .sweep import check_cells, grid, side_names
from .tolerance.calibrate import drawn

MAX_CASES = 100_000


def _portable(side: Any, op: Operator) -> Side:
    """The framework need not be installed here."""
    if isinstance(side, str) and side != "exact":
        side = spelled(place(side, op), op)
    elif isinstance(side, str):
        raise UlpscopeError("The exact result is computed here when the recording is read. Leave it out.")
    elif isinstance(side := resolve(side, op), Local) and side.backend is None:
        side = dataclasses.replace(side, backend="numpy", title=side.name)
    if side.build:
        raise UlpscopeError(
            f"{side.name} exists only here. Name the backend, and run the script with that Python."
        )
    return side


def _within_limit(op: Operator, cases: Iterator[tuple[Inputs, Any]], sides: int) -> Iterator[dict[str, Any]]:
    total = 0.0
    for inputs, cell in cases:
        shapes = [x.shape for x in inputs.arrays]
        check_work(op, shapes, [x.dtype for x in inputs.arrays])
        results = math.prod(op.check(shapes, ())) * max(inputs.arrays[0].itemsize, 8) + 300
        total += 1.4 * (sum(x.nbytes + 100 for x in inputs.arrays) + sides * results)
        if total > MAX_BYTES:
            raise UlpscopeError(
                f"A recording holds up to {MAX_CASES:,} cases and {MAX_BYTES // 2**20} MiB. Use fewer draws."
            )
        yield case_entry(op, inputs.arrays) | ({"cell": cell} if cell else {})


def record(
    op: str,
    sides: Sequence[Any],
    path: Any,
    shapes: Any = None,
    dtypes: Any = "float64",
    *,
    distributions: Any = "uniform",
    scales: Any = 1.0,
    draw: Callable[[np.random.Generator], Any] | None = None,
    draws: int = 300,
    seed: int = 0,
    inputs: Sequence[Any] = (),
    overwrite: bool = False,
    **params: Any,
) -> Path:
    """Write a script that runs `sides` on another machine and saves one file, which `load` opens.

    The cases are those of `sweep` with the same arguments, or else come from `draw(rng)`. `inputs` is a
    list of further cases, such as the one that fails. The script holds all of them as bits.
    """
    operator, target = find(op, params), as_path(path)
    running = [_portable(side, operator) for side in several("sides", sides)]
    draws, seed = whole_number("draws", draws), whole_number("seed", seed)
    if not isinstance(inputs, list | tuple) or (
        isinstance(inputs, tuple) and inputs and not isinstance(inputs[0], tuple)
    ):
        raise UlpscopeError("inputs is a list of cases, such as [(x,), (y,)].")
    if draw is not None and shapes is not None:
        raise UlpscopeError("Give either shapes or draw.")
    cells = [] if draw is not None else grid(operator, shapes, dtypes, distributions, scales)
    if (total := (len(cells) or 1) * draws + len(inputs)) > MAX_CASES or not total:
        raise UlpscopeError(f"A recording holds from 1 to {MAX_CASES:,} cases, not {total:,}.")
    check_cells(operator, cells)
    check_free(target, overwrite)

    def cases() -> Iterator[tuple[Inputs, Any]]:
        for given in inputs:
            yield Inputs.of(given).completed(operator, np.random.default_rng(0)), None
        for index in range(draws) if draw is not None else ():
            yield drawn(draw, operator, np.random.default_rng([seed, 0, index])), None
        for index, cell in itertools.product(range(draws), cells):
            origin = dataclasses.asdict(cell) | {"seed": seed, "draw": index}
            yield Inputs.of(cell.inputs(operator, cell.rng(seed, index))), origin

    payload = gzip.compress(
        json.dumps(list(_within_limit(operator, cases(), len(running)))).encode(), mtime=0
    )
    table = {
        name: {"backend": side.backend, "device": side.device, "function": side.title}
        | {"source": standalone(side).splitlines()}
        for name, side in zip(side_names(running), running, strict=True)
    }
    needs = " and ".join(dict.fromkeys(["numpy", *(str(side.backend) for side in running)]))
    header = [
        f"Records {operator.name} on this machine for ulpscope, on {count(total, 'stored case')}.",
        f"Run it with Python 3.8 or newer, with {needs} installed, and send back the file it writes.",
        "It uses no network. The file holds the results, library versions and the processor's name.",
        "The code under test is in SIDES, at the end.",
    ]
    ending = [
        f"SIDES = {pprint.pformat(table, width=110, sort_dicts=False)}",
        f'CASES = """\n{base64.encodebytes(payload).decode()}"""',
        textwrap.dedent("""\
            if __name__ == "__main__":
                # The script's own folder goes last, so that a source checkout hides no installed build.
                sys.path.append(sys.path.pop(0))
                main(SIDES, CASES)
            """),
    ]
    runner = program("client", "recorder")
    write_text(target, "".join(map(comment, header)) + "\n\n".join([runner, *ending]), overwrite)
    return target
