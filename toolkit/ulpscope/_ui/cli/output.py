"""Prints a result, saves its reports, and decides the exit status."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import click

from ulpscope._common.errors import UlpscopeError
from ulpscope._common.files import as_path, check_free, write_text
from ulpscope._common.result import Message, Result, printable
from ulpscope._ui.report import Facts, rendered

from .options import together

options = together(
    click.option("--json", "as_json", is_flag=True, help="Print JSON."),
    click.option("--html", metavar="FILE", help="Save one self-contained page with the pictures."),
    click.option("--markdown", metavar="FILE", help="Save Markdown for a review, or with -, print it."),
    click.option("--overwrite", is_flag=True, help="Replace any output file that exists."),
)
allow_unchecked = click.option(
    "--allow-unchecked", is_flag=True, help="Exit with 0, not 3, if a part is unchecked and the rest passes."
)


def for_shell(*messages: Message) -> str:
    """The text form, with advice that names commands instead of Python calls."""
    return "\n\n".join(each._replace(advice=each.shell_advice or each.advice).text() for each in messages)


def echo(text: str, end: bool = True) -> None:
    """Print, with an escape sequence for any character that the console lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding), nl=end)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Frameworks and the user's code must neither print into the JSON nor set the exit status."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except SystemExit as error:
        raise UlpscopeError(
            f"The code under test called sys.exit({error.code!r:.80}), so it was not judged."
        ) from error


def set_aside(text: str) -> None:
    """Record that the command was given something that it does not check."""
    click.get_current_context().meta["unchecked"] = text


def leave(failed: bool, checked: bool, unchecked: str = "", allowed: bool = False) -> NoReturn:
    """Exit. Success needs something `checked`, and nothing `unchecked` unless `allowed`."""
    unchecked = unchecked or click.get_current_context().meta.get("unchecked", "")
    if failed:
        sys.exit(1)
    if not checked:
        click.echo(printable(f"Incomplete: {unchecked or 'nothing was checked'}."), err=True)
        sys.exit(3)
    if unchecked and not allowed:
        click.echo(printable(f"Incomplete: {unchecked}. To accept that, give --allow-unchecked."), err=True)
        sys.exit(3)
    if unchecked:
        click.echo(printable(f"Note: {unchecked}."), err=True)
    sys.exit(0)


class Destinations:
    """A command's outputs. They are checked on creation, so that a bad path fails before the work starts."""

    def __init__(self, given: dict[str, Any], inputs: Iterable[str], also: Sequence[Path] = ()) -> None:
        self.as_json, self._overwrite = given["as_json"], given["overwrite"]
        self._targets = {name: given[name] for name in ("html", "markdown") if given[name] is not None}
        if self.as_json + [*self._targets.values()].count("-") > 1:
            raise UlpscopeError("Only one of --json, --html - and --markdown - can be printed.")
        paths = [*also, *(as_path(target) for target in self._targets.values() if target != "-")]
        if len({os.path.realpath(path) for path in paths}) < len(paths):
            raise UlpscopeError("Two outputs have the same file name.")
        read = [Path(os.path.realpath(each)) for each in inputs if os.path.exists(each)]
        for path in paths:
            real = Path(os.path.realpath(path))
            if os.path.exists(real) and any(real.is_relative_to(each) for each in read):
                raise UlpscopeError(f"{path} is an input, and is never overwritten.")
            # The command decides about its own files, which it may be resuming.
            if path not in also:
                check_free(path, self._overwrite)

    @property
    def prints_text(self) -> bool:
        return not self.as_json and "-" not in self._targets.values()

    def reports(self, results: Sequence[Result], facts: Facts) -> None:
        for name, target in self._targets.items():
            text = rendered(results, name, facts)
            if target == "-":
                echo(text, end=False)
            else:
                write_text(target, text, self._overwrite)

    def finish(self, results: Sequence[Result], facts: Facts, data: Any = None, more: str = "") -> None:
        """`data` is the JSON if that is not the first result's, and `more` follows the text."""
        if self.as_json:
            echo(json.dumps(results[0].to_dict() if data is None else data))
        elif self.prints_text:
            texts = [for_shell(*result._messages()) for result in results]
            echo("\n\n".join(filter(None, [*texts, more.rstrip()])))
        self.reports(results, facts)
