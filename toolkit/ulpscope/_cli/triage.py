"""ulpscope triage."""

import json
from typing import Any

import click

from .._logs import SHOWN, Failure, Triage, failures
from .._text import Source
from . import output


@click.command()
@click.argument("log")
@output.options
def triage(log: str, **given: Any) -> None:
    """Find the numerical failures in a test log.

    LOG may be gzipped, or - for standard input. Each failure comes with its size for the dtype, what the log
    cannot tell, and what to run next. The exit status is 0 whatever is found.

    \b
    ulpscope triage ci.log
    gh run view --log | ulpscope triage - --json
    """
    out, source = output.Output(given, [log]), Source.of(log)
    kept: list[Failure] = []
    cut: list[int] = []
    found = 0
    # A log can hold a million failures, so each is printed as it comes.
    for found, failure in enumerate(failures(source, cut.append), 1):
        if found <= SHOWN:
            kept.append(failure)
        if out.as_json:
            output.echo(("[" if found == 1 else ",\n") + json.dumps(failure.to_dict()), end=False)
        elif out.prints_text:
            output.echo(f"{failure}\n")
    result = Triage(tuple(kept), len(cut), found - len(kept))
    if out.as_json:
        output.echo("]" if found else "[]")
        for remark in result._message().remarks:
            click.echo(f"Warning: {remark}.", err=True)
    elif out.prints_text:
        output.echo(result._message().text())
    out.reports([result], [("log", source.name)])
