"""A Triton kernel in a pickle. It holds a lock and compiled code, and is compiled from its source text."""

import importlib
import linecache
import sys
from typing import Any

_OPTIONS = ("version", "do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


def _jitted(function: Any, lines: list[str], options: dict[str, Any]) -> Any:
    # A notebook's cell has no file that the worker could read.
    name = function.__code__.co_filename
    linecache.cache[name] = (len("".join(lines)), None, lines, name)
    return importlib.import_module("triton").jit(function, **options)


def reduce_kernel(item: Any) -> Any:
    """For `reducer_override`. It gives NotImplemented for any other object."""
    if not issubclass(type(item), getattr(sys.modules.get("triton"), "JITFunction", ())):
        return NotImplemented
    options = {name: getattr(item, name) for name in _OPTIONS if hasattr(item, name)}
    return _jitted, (item.fn, linecache.getlines(item.fn.__code__.co_filename), options)
