"""The package's one error type and one warning type, and argument checks that raise the former."""

import difflib
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np


class UlpscopeError(ValueError):
    """A bad argument or an unreadable file. The message names the cause."""

    def __init__(self, *message: object, shell: str = "") -> None:
        super().__init__(*message)
        # The message for the command line, if that one names flags in place of Python arguments.
        self.shell = shell

    def reworded(self, change: Callable[[str], str]) -> "UlpscopeError":
        """A new error with `change` applied to both wordings, such as to add a file's name."""
        return UlpscopeError(change(str(self)), shell=self.shell and change(self.shell))


class NoReference(UlpscopeError):
    """A function has no reference of the kind asked for. The message is a clause that says why."""


class UlpscopeWarning(UserWarning):
    """A check passed, but would have passed a wrong result too."""


def unknown(what: str, name: object, choices: Iterable[str]) -> UlpscopeError:
    """The error for a name that is not among `choices`."""
    choices = list(choices)
    close = difflib.get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    listed = f"Choose from: {', '.join(choices)}." if choices else "There are none."
    return UlpscopeError(f"Unknown {what} {name!r:.80}.{hint} {listed}")


def asking_for(text: str, *options: str) -> UlpscopeError:
    """An error that ends with the options to give: "dtype=" in Python, and "--dtype" in the shell."""
    keywords, flags = [f"{name}=" for name in options], [f"--{name}" for name in options]
    return UlpscopeError(f"{text} {' and '.join(keywords)}.", shell=f"{text} {' and '.join(flags)}.")


def whole_number(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise UlpscopeError(f"{name} must be a whole number of at least {least}, not {value!r:.80}.")
    return int(value)


def non_negative(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise UlpscopeError(f"{name} must be a finite number of at least 0, not {value!r:.80}.")
    return float(value)


def as_limits(name: str, value: Any) -> tuple[float, float] | None:
    """An optional (rtol, atol), or a Tolerance."""
    if value is None:
        return None
    value = (value.rtol, value.atol) if hasattr(value, "atol") else value
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise UlpscopeError(f"{name} is a pair, (rtol, atol).")
    return non_negative("rtol", value[0]), non_negative("atol", value[1])


def several(name: str, value: Any) -> list[Any]:
    """A list from one value or many."""
    many = isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim == 1)
    if not (items := list(value) if many else [value]):
        raise UlpscopeError(f"{name} is empty.")
    return items
