"""Find out which side of a failing numerical test is wrong, and measure the tolerance it needs.

The names in `__all__` and in `ulpscope.plots` are the public interface.

PYTEST_DONT_REWRITE keeps pytest from warning when this package, as a plugin's, was imported before it.
"""

import ast
import importlib
from pathlib import Path
from typing import Any

_IMPORTS = ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
_MODULES = {alias.name: statement.module for statement in _IMPORTS for alias in statement.names}
__all__ = sorted(_MODULES)


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})


def __getattr__(name: str) -> Any:
    if name == "plots":
        return importlib.import_module(".plots", __name__)
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name))
