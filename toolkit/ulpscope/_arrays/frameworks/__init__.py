"""One adapter per framework. To add a framework, add a module here with a subclass of `Framework`.

These modules are also sent to other interpreters as text, so they need only Python 3.8 and NumPy.
"""

import importlib
import pkgutil

from .base import ADAPTERS

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

FRAMEWORKS = dict(sorted(ADAPTERS.items(), key=lambda item: item[1].rank))
