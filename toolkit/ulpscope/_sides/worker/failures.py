"""An exception as a status and a one-line reason."""

from __future__ import annotations

import os
import re
import sys

_NO_KERNEL = (
    r"not (implemented|registered|supported)|dtype must be|doesn't support|Input dtype|Unsupported dtype"
)
_TOO_OLD = r"module '[\w.]+' has no attribute|unexpected keyword argument"


def one_line(text: str) -> str:
    """Short, printable, and without the paths that would name a user."""
    for path in (sys.prefix, os.path.expanduser("~")):
        text = text.replace(path + os.sep, "~" + os.sep) if path.count(os.sep) > 1 or "root" in path else text
    return "".join(char if char.isprintable() else " " for char in text.strip()[:300])


def failure(error: BaseException, spelled: bool) -> dict[str, str]:
    """`spelled` is true for the catalogue's own call, where a missing name means an older release."""
    lines = [line.strip() for line in str(error).strip().splitlines()] or [""]
    # Paddle can put a C++ traceback before the message.
    line = next((line for line in lines if re.match(r"(\w+Error: )?\([A-Z]\w+\) ", line)), lines[0])
    pattern = f"{_NO_KERNEL}|{_TOO_OLD}" if spelled else _NO_KERNEL
    missing = isinstance(error, NotImplementedError) or re.search(pattern, line, re.I)
    return {
        "status": "unsupported" if missing else "raised",
        "reason": f"{type(error).__name__}: {one_line(line)}",
    }
