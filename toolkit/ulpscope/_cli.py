"""The command line. Exit status 2 means bad input."""

import ast
import json
from typing import Any

import click

from . import _environments
from ._errors import UlpscopeError
from ._operators import find
from ._portable.client import CASE_SECONDS
from ._record import record as write_script
from ._result import Message


class _BadInput(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UlpscopeError as error:
            raise _BadInput(str(error)) from error


def _pairs(option: str, items: tuple[str, ...]) -> dict[str, str]:
    for item in items:
        if not item.partition("=")[0].isidentifier() or "=" not in item:
            raise UlpscopeError(f"{option} takes NAME=VALUE, not {item!r:.60}.")
    return dict(item.split("=", 1) for item in items)


def _value(text: str) -> Any:
    """A Python literal if it is one, and otherwise the text."""
    try:
        return ast.literal_eval({"true": "True", "false": "False", "none": "None"}.get(text, text[:1000]))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def _listed(items: tuple[str, ...]) -> list[str]:
    return [part for item in items for part in item.replace(",", " ").split()]


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ulpscope")
def main() -> None:
    """Find out which side of a failing numerical test is wrong."""


@main.group()
def env() -> None:
    """Name other interpreters, to use them as sides."""


@env.command()
@click.argument("name")
@click.argument("requirements", nargs=-1)
@click.option(
    "--python", metavar="PATH", help="The interpreter to build from, or with no requirements, to adopt."
)
@click.option(
    "--set", "variables", multiple=True, metavar="NAME=VALUE", help="An environment variable for it."
)
@click.option("--backend", help="What NAME alone runs, if it has several frameworks.")
@click.option(
    "--timeout", default=CASE_SECONDS, show_default=True, help="Seconds before a case counts as hung."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def add(
    name: str,
    requirements: tuple[str, ...],
    python: str | None,
    variables: tuple[str, ...],
    backend: str | None,
    timeout: float,
    as_json: bool,
) -> None:
    """Build an isolated environment, or adopt an interpreter as it is.

    \b
    ulpscope env add old scipy==1.14.1
    ulpscope env add mine --python ~/pytorch/venv/bin/python
    ulpscope env add plain --python python --backend torch --set ATEN_CPU_CAPABILITY=default
    """
    if requirements and not as_json and name not in _environments.names():
        click.echo(f"Building {name} with {' '.join(requirements)} ...")
    made = _environments.add(name, requirements, python, _pairs("--set", variables), timeout, backend)
    first, *rest = made.backends
    others = f"; {', '.join(repr(f'{name}:{each}') for each in rest)} picks another" * bool(rest)
    click.echo(
        json.dumps(made.to_dict()) if as_json else f"{made}\nThe side {name!r} runs {first} there{others}."
    )


@env.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_(as_json: bool) -> None:
    """Show the environments."""
    found = []
    for name in _environments.names():
        try:
            found.append(_environments.get(name))
        except UlpscopeError as error:
            click.echo(error, err=True)
    table = Message(
        f"Environments in {_environments.home()}:", [each.row() for each in found], ["none"] * (not found)
    )
    click.echo(json.dumps([each.to_dict() for each in found]) if as_json else table.text())


@env.command()
@click.argument("name")
def remove(name: str) -> None:
    """Delete a built environment, or forget an adopted one and leave it in place."""
    _environments.remove(name)
    click.echo(f"Removed {name}.")


@main.command()
@click.argument("op")
@click.option(
    "--sides", "--side", multiple=True, required=True, help="Backends, such as paddle,scipy or torch:cuda."
)
@click.option("--shapes", "--shape", multiple=True, help="Such as 5x5,2x5x5.  [default: the operator's]")
@click.option("--dtypes", "--dtype", multiple=True, default=["float64"], show_default=True)
@click.option("--distributions", "--distribution", multiple=True, default=["uniform"], show_default=True)
@click.option("--scales", "--scale", multiple=True, default=["1"], show_default=True)
@click.option("--draws", default=300, show_default=True, help="Inputs per combination.")
@click.option("--seed", default=0, show_default=True)
@click.option("--param", "params", multiple=True, metavar="NAME=VALUE", help="A parameter of the operator.")
@click.option("--grad", metavar="INPUT", help="Record the gradient for this input, such as x.")
@click.option("-o", "--output", metavar="FILE", help="[default: record_OP.py]")
@click.option("--overwrite", is_flag=True, help="Replace FILE if it exists.")
def record(
    op: str, output: str | None, overwrite: bool, draws: int, seed: int, grad: str | None, **given: Any
) -> None:
    """Write a script that records OP on another machine.

    It needs only NumPy and the frameworks under test. Its owner runs it and sends back one file, for
    ulpscope.load, explore and calibrate.

    \b
    ulpscope record matrix_exp --sides paddle,scipy --shapes 5x5
    ulpscope record unfold --sides torch:cuda --dtypes bfloat16 --grad x --param stride=2
    """
    params = {name: _value(text) for name, text in _pairs("--param", given["params"]).items()}
    path = write_script(
        find(op, params | ({"grad": grad} if grad else {})),  # type: ignore[arg-type]
        _listed(given["sides"]),
        output or f"record_{op}.py",
        ",".join(given["shapes"]) or None,
        _listed(given["dtypes"]),
        distributions=_listed(given["distributions"]),
        scales=list(map(_value, _listed(given["scales"]))),
        draws=draws,
        seed=seed,
        overwrite=overwrite,
    )
    click.echo(f"Wrote {path}. On the other machine, run: python {path.name}")
