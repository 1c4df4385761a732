"""ulpscope check."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

import click

from ulpscope._common.errors import UlpscopeError
from ulpscope._common.files import as_path, check_free
from ulpscope._experiments.check.check import check as run_check
from ulpscope._sides import environments

from . import options, output, sides
from .sweep import example_from


def _sizes(items: tuple[str, ...]) -> Any:
    """From "32,33" for every axis, or from entries such as "x.1=32,33"."""
    entries = {name: options.listed((text,)) for name, _, text in (item.rpartition("=") for item in items)}
    if "" in entries and len(items) > 1:
        raise UlpscopeError("Give --sizes once for every axis, as in 32,33, or by name, as in x.1=32,33.")
    sizes = {name: list(map(options.value, lengths)) for name, lengths in entries.items()}
    return sizes.get("", sizes) if items else None


def _families(items: tuple[str, ...]) -> list[str] | None:
    return [name for name in options.listed(items) if name != "none"] if items else None


def _by_module(text: str) -> str:
    """FILE.py:NAME as MODULE:NAME, if that is the same file. It then runs once, and a test can import it."""
    where, _, name = text.rpartition(":")
    path = Path(where).absolute()
    taken = (*sys.modules, environments.LOCAL, *environments.names())
    if path.suffix != ".py" or not path.stem.isidentifier() or path.stem in taken:
        return text
    sys.path.append(str(path.parent))
    found = importlib.util.find_spec(path.stem)
    return f"{path.stem}:{name}" if found and found.origin and Path(found.origin) == path else text


@click.command()
@click.argument("kernel")
@click.argument("reference")
@options.repeatable(
    "--inputs",
    "--input",
    required=True,
    help="An example's files, or FILE.py:NAME of an example or a function of sizes.",
)
@options.repeatable("--dtypes", "--dtype", help="Such as bfloat16,float32.  [default: the example's]")
@options.repeatable("--sizes", help="Lengths for every axis, as in 32,33, or for one, as in x.1=32,4096.")
@options.repeatable("--values", help="Families of values, such as tiny,spike,nan, or none.")
@options.repeatable("--layouts", help="Such as sliced,transposed, or none.")
@click.option("--no-grad", is_flag=True, help="Leave out the gradients.")
@options.precision
@click.option("--seed", default=0, show_default=True)
@click.option("--timeout", type=float, metavar="SECONDS", help="A case that takes longer counts as a hang.")
@click.option("--pytest", "test", metavar="FILE", help="Save a test that imports the kernel and guards it.")
@output.options
def check(kernel: str, reference: str, test: str | None, **given: Any) -> None:
    """Find the shapes, layouts and values that break a kernel.

    KERNEL and REFERENCE are functions or modules, as MODULE:NAME or FILE.py:NAME. The exit status is 1 on a
    fault, and 3 if too little could be judged.

    \b
    ulpscope check kernels.py:mine kernels.py:reference --inputs kernels.py:example --dtypes float32
    """
    named, tests = [kernel, reference, *given["inputs"]], [] if test is None else [as_path(test)]
    shown = output.Destinations(given, sides.paths(named), tests)
    for path in tests:
        check_free(path, given["overwrite"])
    kernel, reference, *inputs = [_by_module(text) for text in named]
    with output.quiet():
        found = run_check(
            sides.side(kernel),
            sides.side(reference),
            example_from(tuple(inputs)),
            dtypes=options.listed(given["dtypes"]) or None,
            sizes=_sizes(given["sizes"]),
            values=_families(given["values"]),
            layouts=_families(given["layouts"]),
            grad=not given["no_grad"],
            precision=given["precision"],
            seed=given["seed"],
            timeout=given["timeout"],
        )
    shown.finish([found], ())
    for path in tests:
        with output.quiet():
            text = found.export("pytest", path, overwrite=given["overwrite"])
        click.echo(f"\nSaved {path}, which starts:\n{text!r}", err=True)
    output.leave(bool(found.failures), found.ok, found.doubt)
