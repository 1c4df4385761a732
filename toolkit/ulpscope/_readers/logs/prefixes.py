"""What CI systems, test runners and terminals put around a line."""

import re
from typing import NamedTuple

_COLOUR = re.compile(r"(?:\x1b|\^\[|\u241b|\ufffd|\\u001[bB]|\\x1[bB]|\\033)\[[0-9;?]{0,40}[A-Za-z]")
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
# A named group tells apart the writers that share a log. Each prefix takes one space, so indents survive.
_PREFIX = re.compile(
    rf"""\ufeff?(?:
      (?P<job>[^\t]{{1,200}}+)\t[^\t]{{0,200}}+\t\ufeff?(?=\d{{4}}-)            # gh run view --log
    | [ ]{{0,8}}+(?:
        (?: \[?(?:\d{{4}}[-/]\d\d[-/]\d\d[T ])?{_CLOCK}(?:Z|[+-]\d\d:?\d\d)?\]?
            (?:[ WiE]?:\t[ ]\[Step[ ]\d+/\d+\]|:)?                              # TeamCity
          | [IWEF]\d{{4,8}}[ ]{_CLOCK}[ ]{{1,8}}\d{{1,20}}[ ][^\s\]]{{1,200}}+\]  # glog
          | \[(?P<worker>(?:gw|rank|default)\d{{1,5}})\]:?                      # xdist, torchrun
          | \#\#\[error\] | >(?!>>[ ])
        )[ ]?
      | (?: (?P<ctest>\d{{1,5}}): | (?P<docker>\#\d{{1,4}})[ ]\d{{1,6}}\.\d{{1,3}}
          | (?P<raised>E|\|)                                                    # pytest, exception groups
        )(?:\s|$)
    ))""",
    re.VERBOSE | re.ASCII,
)
_DEEPEST = 8


class Line(NamedTuple):
    text: str
    writer: str  # the job, ctest number or rank that printed it
    indent: int
    raised: bool  # marked as part of an exception's message


def uncoloured(line: str) -> str:
    """Without colour codes, and with plain spaces for the no-break ones of text copied from a web page."""
    suspect = "\x1b" in line or "^" in line or "\\" in line or not line.isascii()
    return _COLOUR.sub("", line).replace("\xa0", " ") if suspect else line


def bare(line: str) -> Line:
    """A line without its prefixes, however they are stacked."""
    start, writer, raised = 0, "", False
    for _ in range(_DEEPEST):
        if not (prefix := _PREFIX.match(line, start)):
            break
        start = prefix.end()
        if prefix.lastgroup == "raised":
            raised = True
        elif prefix.lastgroup:
            writer += prefix[prefix.lastgroup] + " "
    text = line[start:].lstrip()
    return Line(text.rstrip(), writer, len(line) - start - len(text), raised)
