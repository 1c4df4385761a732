"""ulpscope triage."""

import json
from typing import Any

import click

from ulpscope._common.text import Source
from ulpscope._experiments.paddleapitest import ApiCase, Cases, run_case
from ulpscope._readers.logs import SHOWN, Failure, Totals, Triage, failures

from . import output


@click.command()
@click.argument("log")
@click.option("--rerun", is_flag=True, help="Run each PaddleAPITest case that a failure names, on Paddle.")
@click.option("--device", default="cpu", show_default=True, help="For --rerun.")
@output.options
def triage(log: str, rerun: bool, device: str, **given: Any) -> None:
    """Find the numerical failures in a test log.

    LOG may be gzipped, or - for standard input. Each failure comes with its size for the dtype, what the log
    cannot tell, and what to run next. The exit status is 0 whatever is found.

    \b
    ulpscope triage ci.log
    ulpscope triage ci.log --rerun --markdown review.md
    gh run view --log | ulpscope triage - --json
    """
    out, source = output.Destinations(given, [log]), Source.of(log)
    kept: list[Failure] = []
    cut: list[int] = []
    reruns: dict[tuple[str | None, bool], ApiCase] = {}
    found, totals = 0, Totals()
    # A log can hold a million failures, so each is printed as it comes.
    for found, failure in enumerate(failures(source, cut.append, totals), 1):
        if found <= SHOWN:
            kept.append(failure)
        case = reruns.get(key := (failure.case, failure.backward))
        if rerun and failure.case and not case:
            with output.quiet():
                case = reruns[key] = run_case(
                    failure.case, failure.line, backward=failure.backward, device=device
                )
        if out.as_json:
            item = failure.to_dict() | ({"rerun": case and case.to_dict()} if rerun else {})
            output.echo(("[" if found == 1 else ",\n") + json.dumps(item), end=False)
        elif out.prints_text:
            message, again = failure._message(), ""
            if case:
                message = message._replace(advice="", shell_advice="")
                again = f"\nRun again, {output.for_shell(*case._messages())}"
            output.echo(f"{output.for_shell(message)}{again}\n")
    if rerun and not reruns:
        click.echo("Warning: no failure names a PaddleAPITest case, so nothing was run again.", err=True)
    result = Triage(tuple(kept), len(cut), found - len(kept), totals.unrecognised)
    if out.as_json:
        output.echo("]" if found else "[]")
        for remark in result._message().remarks:
            click.echo(f"Warning: {remark}.", err=True)
    elif out.prints_text:
        output.echo(result._message().text())
    out.reports([result, Cases(tuple(reruns.values()))] if reruns else [result], [("log", source.name)])
