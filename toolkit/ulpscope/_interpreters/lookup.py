"""Finds a framework's interpreter, which is the module or folder of that name beside this file.

It defines `call_wide(function, inputs, keywords, watch)` for `promote`. To be replayed, a framework also
defines `call_exact(function, arguments, arrays, balls, budget)`, and if it has fused operations,
`call_stepwise(function, inputs, keywords)`.
"""

import importlib.util
from typing import Any


def entry_point(framework: str, name: str) -> Any:
    """The interpreter's function `name`, or None if there is no such interpreter or function."""
    module = f"{__package__}.{framework}"
    if not framework or importlib.util.find_spec(module) is None:
        return None
    return getattr(importlib.import_module(module), name, None)
