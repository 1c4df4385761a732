"""ulpscope sweep and ulpscope record."""

import sys
from typing import Any

import click

from .._backends import Inputs
from .._functions import fitted
from .._operators import Operator, find
from .._record import record as write_script
from .._sides import resolve
from .._store import sweep_file
from .._sweep import check_cells, grid
from .._sweep import sweep as run_sweep
from . import options, output, sides


def _on_its_tensors(side: Any, op: Operator, axes: dict[str, Any]) -> Any:
    """The shell has no on(), so a function is tried on the first case to see which tensors it takes."""
    if not callable(side):
        return side
    cell = grid(op, *(axes[name] for name in ("shapes", "dtypes", "distributions", "scales")))[0]
    check_cells(op, [cell])
    return fitted(resolve(side, op), Inputs.of(cell.inputs(op, cell.rng(0, 0))))


@click.command()
@click.argument("op")
@options.grid(draws=200)
@click.option("--out", metavar="PATH", help="Save the rows to a Parquet file or a folder, for ulpscope.load.")
@output.options
def sweep(op: str, out: str | None, **given: Any) -> None:
    """Measure each side against exact, over shapes and dtypes.

    A side is a backend, an environment, a recording, or a function as MODULE:NAME or FILE.py:NAME. The exit
    status is 1 if a side is faulty, or fails to run, on some case.

    \b
    ulpscope sweep softmax --sides torch,scipy --shapes 4x64,4x4096 --dtypes float32 --draws 20
    ulpscope sweep sum --sides numpy,torch --shapes 1000 --dtypes float16,float32 --draws 20 --html sum.html
    """
    names = [
        name
        for item in given["sides"]
        for name in ([item] if "." in item and "," not in item else options.listed((item,)))
    ]
    shown = output.Output(given, sides.paths(names), [] if out is None else [sweep_file(out)])
    with output.quiet():
        operator: Any = find(op, options.keywords(given))
        axes = options.axes(given)
        result = run_sweep(
            operator,
            [_on_its_tensors(sides.side(name), operator, axes) for name in names],
            **axes,
            progress=output.progress(),
        )
    if out is not None:
        result.save(out, overwrite=given["overwrite"])
    shown.finish([result], ())
    failed = (result.frame["grade"] == "faulty") | result.frame["status"].isin(
        ("raised", "crashed", "timed_out")
    )
    sys.exit(int(failed.any()))


@click.command()
@click.argument("op")
@options.grid(draws=300)
@click.option("-o", "--output", "path", metavar="FILE", help="[default: record_OP.py]")
@click.option("--overwrite", is_flag=True, help="Replace FILE if it exists.")
def record(op: str, path: str | None, overwrite: bool, **given: Any) -> None:
    """Write a script that records OP on another machine.

    It needs only NumPy and the frameworks under test. Its owner runs it and sends back one file, for
    ulpscope.load, explore and calibrate.

    \b
    ulpscope record matrix_exp --sides paddle,scipy --shapes 5x5
    ulpscope record unfold --sides torch:cuda --dtypes bfloat16 --grad x --param stride=2
    """
    operator: Any = find(op, options.keywords(given))
    script = write_script(
        operator,
        options.listed(given["sides"]),
        path or f"record_{op}.py",
        **options.axes(given),
        overwrite=overwrite,
    )
    click.echo(f"Wrote {script}. On the other machine, run: python {script.name}")
