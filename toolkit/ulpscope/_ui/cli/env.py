"""ulpscope env."""

import json
from typing import Any

import click

from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import Message
from ulpscope._sides import environments
from ulpscope._sides.worker.client import CASE_SECONDS

from .options import pairs, repeatable


@click.group()
def env() -> None:
    """Name other interpreters, to use them as sides."""


@env.command()
@click.argument("name")
@click.argument("requirements", nargs=-1)
@click.option("--python", metavar="PATH", help="The interpreter to build from or, without packages, adopt.")
@repeatable("--set", "variables", metavar="NAME=VALUE", help="An environment variable for it.")
@click.option("--backend", help="What NAME alone runs, if it has several frameworks.")
@click.option("--timeout", default=CASE_SECONDS, show_default=True, help="Seconds before a case is hung.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def add(name: str, requirements: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Build an isolated environment, or adopt an interpreter as it is.

    \b
    ulpscope env add old scipy==1.14.1
    ulpscope env add mine --python ~/pytorch/venv/bin/python
    ulpscope env add plain --python python --backend torch --set ATEN_CPU_CAPABILITY=default
    """
    if requirements and not as_json and name not in environments.names():
        click.echo(f"Building {name} with {' '.join(requirements)} ...")
    python, variables = given["python"], pairs("--set", given["variables"])
    made = environments.add(name, requirements, python, variables, given["timeout"], given["backend"])
    first, *rest = made.backends
    others = f"; {', '.join(repr(f'{name}:{each}') for each in rest)} picks another" if rest else ""
    text = f"{made}\nThe side {name!r} runs {first} there{others}."
    click.echo(json.dumps(made.to_dict()) if as_json else text)


@env.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_(as_json: bool) -> None:
    """Show the environments."""
    found = []
    for name in environments.names():
        try:
            found.append(environments.get(name))
        except UlpscopeError as error:
            click.echo(error.shell or error, err=True)
    rows = [each.row() for each in found]
    table = Message(f"Environments in {environments.home()}:", rows, [] if found else ["none"])
    click.echo(json.dumps([each.to_dict() for each in found]) if as_json else table.text())


@env.command()
@click.argument("name")
def remove(name: str) -> None:
    """Delete a built environment, or forget an adopted one and leave it in place."""
    environments.remove(name)
    click.echo(f"Removed {name}.")
