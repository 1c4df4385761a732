"""Options that several commands share."""

import ast
import functools
from collections.abc import Callable
from typing import Any

import click

from ulpscope._common.errors import UlpscopeError

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
repeatable = functools.partial(click.option, multiple=True, show_default=True)


def pairs(option: str, items: tuple[str, ...]) -> dict[str, str]:
    for item in items:
        if not item.partition("=")[0].isidentifier() or "=" not in item:
            raise UlpscopeError(f"{option} takes NAME=VALUE, not {item!r:.60}.")
    return dict(item.split("=", 1) for item in items)


def value(text: str) -> Any:
    """A Python literal if it is one, and otherwise the text."""
    try:
        return ast.literal_eval({"true": "True", "false": "False", "none": "None"}.get(text, text[:1000]))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def listed(items: tuple[str, ...]) -> list[str]:
    return [part for item in items for part in item.replace(",", " ").split()]


def together(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


parameters = together(
    repeatable("--param", "params", metavar="NAME=VALUE", help="A parameter of the operator."),
    click.option("--grad", metavar="INPUT", help="Judge this input's gradient. diagnose also takes all."),
)


precision = click.option(
    "--precision", help="The coarsest format of a side's operands, such as float8_e4m3fn, mxfp4 or int4:32."
)


def keywords(given: dict[str, Any]) -> dict[str, Any]:
    """The operator's keywords from `parameters`."""
    params = {name: value(text) for name, text in pairs("--param", given["params"]).items()}
    return params | ({"grad": given["grad"]} if given["grad"] else {})


def grid(draws: int) -> Decorator:
    return together(
        repeatable("--sides", "--side", required=True, help="Backends, such as paddle,scipy or torch:cuda."),
        repeatable("--shapes", "--shape", help="Such as 5x5,2x5x5.  [default: the operator's]"),
        repeatable("--dtypes", "--dtype", default=["float64"]),
        repeatable("--distributions", "--distribution", default=["uniform"]),
        repeatable("--scales", "--scale", default=["1"]),
        click.option("--draws", default=draws, show_default=True, help="Inputs per combination."),
        click.option("--seed", default=0, show_default=True),
        parameters,
    )


def axes(given: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `sweep` and `record` from `grid`."""
    return {
        "shapes": ",".join(given["shapes"]) or None,
        "dtypes": listed(given["dtypes"]),
        "distributions": listed(given["distributions"]),
        "scales": list(map(value, listed(given["scales"]))),
        "draws": given["draws"],
        "seed": given["seed"],
    }
