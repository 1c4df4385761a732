"""ulpscope env."""

import json

import click

from ulpscope._arrays.frameworks.client import CASE_SECONDS
from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import Message
from ulpscope._sides import environments

from .options import pairs


@click.group()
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
    if requirements and not as_json and name not in environments.names():
        click.echo(f"Building {name} with {' '.join(requirements)} ...")
    made = environments.add(name, requirements, python, pairs("--set", variables), timeout, backend)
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
    for name in environments.names():
        try:
            found.append(environments.get(name))
        except UlpscopeError as error:
            click.echo(error, err=True)
    table = Message(
        f"Environments in {environments.home()}:", [each.row() for each in found], ["none"] * (not found)
    )
    click.echo(json.dumps([each.to_dict() for each in found]) if as_json else table.text())


@env.command()
@click.argument("name")
def remove(name: str) -> None:
    """Delete a built environment, or forget an adopted one and leave it in place."""
    environments.remove(name)
    click.echo(f"Removed {name}.")
