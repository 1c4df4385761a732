"""The command line."""

import os
import sys
import warnings
from typing import Any

import click

from ulpscope._common.errors import UlpscopeError, UlpscopeWarning
from ulpscope._common.result import printable

from .check import check
from .compare import compare
from .diagnose import diagnose
from .env import env
from .lab import lab
from .sweep import record, sweep
from .triage import triage


class _BadInput(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        try:
            return super().main(*args, **options)
        except OSError as error:
            # Python would fail once more on what is left in the buffer, and change the status.
            sys.stdout = open(os.devnull, "w")  # noqa: SIM115
            click.echo(printable(f"Error: {error}."), err=True)
            sys.exit(2)

    def invoke(self, ctx: click.Context) -> Any:
        # Held back, so that bad input ends in a single line.
        with warnings.catch_warnings(record=True) as caught:
            try:
                return super().invoke(ctx)
            except UlpscopeError as error:
                caught.clear()
                raise _BadInput(printable(error.shell or str(error))) from error
            except KeyboardInterrupt:
                # Click's status for this is 1, which here means that a side is at fault.
                click.echo("Stopped.", err=True)
                ctx.exit(130)
            finally:
                for each in caught:
                    if issubclass(each.category, UlpscopeWarning):
                        click.echo(f"Warning: {printable(str(each.message))}", err=True)


@click.group(
    cls=_Commands,
    commands=[lab, check, compare, diagnose, sweep, triage, record, env],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="ulpscope")
def main() -> None:
    """Find out which side of a failing numerical test is wrong.

    The exit status is 0 for agreement or success, 1 for a mismatch or a side at fault, 2 for bad input, and
    3 if nothing failed but something was left unchecked.
    """
