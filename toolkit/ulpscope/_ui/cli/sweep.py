"""ulpscope sweep and ulpscope record."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import click
from click.core import ParameterSource

from ulpscope._common.errors import UlpscopeError
from ulpscope._experiments.record import record as write_script
from ulpscope._experiments.sweep import Job, cluster, processes, run_job
from ulpscope._experiments.sweep.table import sweep_file
from ulpscope._operators.lookup import find
from ulpscope._readers.arrays import by_name
from ulpscope._verdict.specs import as_spec

from . import options, output, sides


@contextlib.contextmanager
def _executor(jobs: int | None, scheduler: str | None) -> Iterator[Any]:
    if scheduler is None:
        yield None if jobs is None else processes(jobs)
        return
    if jobs is not None:
        raise UlpscopeError("Give --jobs or --scheduler, not both.")
    with cluster(scheduler) as client:
        if not client.nthreads():
            click.echo("The scheduler has no workers yet. Waiting for one.", err=True)
        yield client


def example_from(names: tuple[str, ...]) -> Any:
    """A draw function or an example from Python code, or else the arrays in these files."""
    found = [sides.side(name) for name in names]
    if len(found) == 1 and not isinstance(found[0], str) and not os.path.exists(names[0]):
        return found[0]
    return tuple(x for name in names for x in by_name(sides.arrays(name, None, None)).values()) or None


@click.command()
@click.argument("op")
@options.grid(draws=200)
@options.repeatable(
    "--inputs", "--input", help="An example's files, or MODULE:NAME of an example or a draw function."
)
@options.precision
@click.option(
    "--out",
    metavar="PATH",
    help="Save the rows as they come, to a Parquet file or a folder. The same command resumes there.",
)
@click.option("--jobs", "-j", type=int, metavar="N", help="Run on N local processes.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on a Dask cluster, such as tcp://127.0.0.1:8786.")
@output.options
def sweep(op: str, out: str | None, jobs: int | None, scheduler: str | None, **given: Any) -> None:
    """Measure each side against exact, over shapes and dtypes.

    OP is an operator, or a function that says what is meant. With --inputs, shapes, dtypes and values
    default to the example's.

    A side is a backend, an environment, a recording, or a function as MODULE:NAME or FILE.py:NAME. The exit
    status is 1 if a side is faulty, or fails to run, on some case, and 3 if one is sound on none.

    \b
    ulpscope sweep softmax --sides torch,scipy --shapes 4x64,4x4096 --dtypes float32 --draws 20
    ulpscope sweep sum --sides numpy,torch --shapes 1000 --dtypes float16,float32 --draws 20 --html sum.html
    ulpscope sweep exp --sides numpy --shapes 16 --draws 100 --jobs 2 --out exp_rows
    """
    # A file's path may hold spaces, so a lone one is not split.
    names: list[str] = []
    for item in given["sides"]:
        names += [item] if "." in item and "," not in item else options.listed((item,))
    shown = output.Destinations(
        given, sides.paths([*names, op, *given["inputs"]]), [] if out is None else [sweep_file(out)]
    )
    if out is not None and given["overwrite"] and sweep_file(out).is_file():
        again = f"--overwrite runs the sweep again, and replaces {sweep_file(out)} at the end."
        click.echo(f"{again} For a new report alone, drop it and name another file.", err=True)
    try:
        with output.quiet(), _executor(jobs, scheduler) as executor:
            meant = sides.side(op) if ":" in op else op
            declared = {"precision": given["precision"]} if given["precision"] else {}
            spec = as_spec(meant, options.keywords(given) | declared, example_from(given["inputs"]))
            source = click.get_current_context().get_parameter_source
            unset = {
                name: None for name in ("dtypes", "distributions") if source(name) is ParameterSource.DEFAULT
            }
            job = Job.of(spec, list(map(sides.side, names)), **options.axes(given) | unset)
            result = run_job(job, executor, out, given["overwrite"], progress=None)
    except KeyboardInterrupt:
        click.echo("Stopped." if out is None else "Stopped. The same command resumes the sweep.", err=True)
        sys.exit(130)
    shown.finish([result], ())
    output.leave(*result._outcome(), allowed=True)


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
