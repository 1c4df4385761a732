"""Sides as the shell can name them: backends, files and functions."""

import importlib
import operator
import os
import re
import runpy
import sys
from pathlib import Path
from typing import Any

from ulpscope._arrays.frameworks import FRAMEWORKS
from ulpscope._common.errors import UlpscopeError
from ulpscope._common.text import Source
from ulpscope._compare.pair import Pair, looks_like_pair, read_pair
from ulpscope._readers.arrays import bits_doubt, described, maybe_bits, source_of, warn_unread
from ulpscope._sides import environments
from ulpscope._sides.recording import Recording
from ulpscope._sides.resolve import on
from ulpscope._ui.compare_files import contents_of
from ulpscope._ui.load import saved_result

from . import output

_FUNCTION = re.compile(r"(.+\.py|[A-Za-z_][\w.]*):([A-Za-z_][\w.]*)")


def _function(where: str, name: str) -> Any:
    folder = os.path.dirname(os.path.abspath(where)) if where.endswith(".py") else os.getcwd()
    sys.path.append(folder)
    try:
        if not where.endswith(".py"):
            return operator.attrgetter(name)(importlib.import_module(where))
        first, _, rest = name.partition(".")
        found = runpy.run_path(os.path.abspath(where), run_name=os.path.basename(where)[:-3])
        if first not in found:
            raise AttributeError(f"it defines no {first}")
        return operator.attrgetter(rest)(found[first]) if rest else found[first]
    except Exception as error:
        raise UlpscopeError(f"Cannot import {name} from {where}: {type(error).__name__}: {error}") from error


def arrays(text: str, dtype: str | None, shape: str | None) -> Any:
    found, unread = contents_of(source := source_of(text), dtype, shape)
    if lines := described(unread):
        warn_unread(source, unread)
        output.set_aside(f"{source.name} holds more than its arrays ({lines[0]})")
    if dtype is None and (names := maybe_bits(found)):
        raise bits_doubt(source, names[0])
    return found


def pair(text: str, with_second: bool) -> Pair | None:
    """Both sides, if `text` names a failing pair that the pytest plugin saved."""
    if not (os.path.isfile(text) and looks_like_pair(Path(text))):
        return None
    if with_second:
        raise UlpscopeError(f"{text} holds both sides, so give no second one.")
    return read_pair(Path(text))


def side(text: str, dtype: str | None = None) -> Any:
    """Resolve a side. A backend's name wins over a path, as a checkout of torch has a folder of that name."""
    first, _, rest = text.partition(":")
    if first in (environments.LOCAL, *environments.names()):
        return text
    if text == "exact" or (first in FRAMEWORKS and re.fullmatch(r"|cpu|mps|cuda.*|gpu.*", rest)):
        return text
    if (match := _FUNCTION.fullmatch(text)) and not os.path.exists(text):
        return _function(*match.groups())
    if text.endswith(".onnx"):
        return on("onnxruntime", text)
    if not os.path.exists(text) and not re.search(r"[./\\]", text):
        return text
    if isinstance(saved := saved_result(Source.of(text)), Recording):
        return saved
    found = arrays(text, dtype, None)
    return next(iter(found.values())) if isinstance(found, dict) and len(found) == 1 else found


def paths(texts: list[str]) -> list[str]:
    """The files that these sides may read."""
    return [*texts, *(text.rpartition(":")[0] for text in texts)]
