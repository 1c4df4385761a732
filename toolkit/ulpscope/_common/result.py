"""What every result has: a text form, an HTML form and `to_dict()`."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from .html import render

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Message(NamedTuple):
    """The answer, then the evidence, then the next step."""

    answer: str
    rows: Sequence[Sequence[str]] = ()
    remarks: Sequence[str] = ()
    advice: str = ""
    # The first row names the columns.
    header: bool = False
    # The advice for the command line, if that one names commands in place of Python calls.
    shell_advice: str = ""
    # Python that a report shows below the advice.
    code: str = ""

    def text(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        rows = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in self.rows]
        lines = [self.answer, *(f"  {line}" for line in (*rows, *self.remarks)), self.advice]
        # A name from a file must not move the cursor or recolour the terminal.
        return _CONTROL.sub(" ", "\n".join(filter(None, lines)))

    def html(self) -> str:
        return render("messages", [self])


def printable(text: str) -> str:
    """Replace control characters, which could rewrite a terminal, with spaces."""
    return "".join(char if char.isprintable() else " " for char in text)


def plain(value: Any) -> Any:
    """`value` as strict JSON holds it: "inf", "-inf" and "nan" are strings, complex numbers are pairs."""
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, complex):
        return [plain(value.real), plain(value.imag)]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


class Result:
    """Base of the frozen result dataclasses. Fields that start with an underscore are left out."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def _message(self) -> Message:
        raise NotImplementedError

    def _messages(self) -> Sequence[Message]:
        """A result with parts adds a message for each."""
        return [self._message()]

    def to_dict(self) -> dict[str, Any]:
        """The attributes by name, ready for `json.dumps`."""
        names = (field.name for field in dataclasses.fields(self))
        return {name: plain(getattr(self, name)) for name in names if not name.startswith("_")}

    def __repr__(self) -> str:
        return "\n\n".join(message.text() for message in self._messages())

    def _repr_html_(self) -> str:
        return render("messages", self._messages())


def figure(x: float) -> str:
    """A measured figure for prose: 0.52, 6.1, 250, 3,600, 1.7e+07."""
    return f"{x:,.0f}" if 10 <= x < 1e6 else f"{x:.2g}"


def percent(share: float) -> str:
    """A share for prose, never rounded to 0% or 100% unless it is."""
    if 0.995 <= share < 1:
        return f"{math.floor(share * 1e4) / 100:g}%"
    return f"{100 * share:.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"
