"""Where an operation was called from: the module's path and the user's line."""

import functools
import inspect
import linecache
import os
import sys
from collections.abc import Collection, Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch

_LIBRARIES = ("torch", "ulpscope")


class StepKey(NamedTuple):
    """Identifies a step. Unlike an index, it finds the same step in a run that does a little more or less."""

    module: str
    source: str
    op: str
    # 1 the first time that this module runs this operation from this line, then 2, and so on.
    turn: int


def _modules_in(function: Any) -> dict[str, Any]:
    """The modules that a function names, by the names it has for them."""
    if isinstance(function, torch.nn.Module):
        return {"": function}
    if isinstance(function, functools.partial):
        named = {type(each).__name__: each for each in function.args} | function.keywords
        named |= _modules_in(function.func)
    elif isinstance(owner := getattr(inspect.unwrap(function), "__self__", None), torch.nn.Module):
        return {"": owner}
    else:
        try:
            found = inspect.getclosurevars(inspect.unwrap(function))
        except (TypeError, ValueError):
            return {}
        named = {**found.globals, **found.nonlocals}
    return {name: each for name, each in named.items() if isinstance(each, torch.nn.Module)}


def uncompiled_module(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)


def is_within(path: str, parent: str) -> bool:
    return not parent or path == parent or path.startswith(f"{parent}.")


def common_parent(paths: Collection[str]) -> str:
    """The innermost module that holds all of these."""
    path = min(paths)
    while not all(is_within(each, path) for each in paths):
        path = path.rpartition(".")[0]
    return path


@functools.lru_cache(4096)
def source_line(file: str, line: int) -> str:
    cell = "ipykernel_" in file or file.startswith("<ipython")
    code = linecache.getline(file, line).strip()
    place = f"{'cell' if cell else os.path.basename(file)}:{line}"
    return f"{place}: {code[:200]}" if code else place


class Places:
    """Reads the call stack. Hooks would miss a `forward` that is called directly, and other hooks' work."""

    def __init__(self, function: Any) -> None:
        # The module is kept, so that its id stays its own. One module can have several paths.
        self.paths: dict[int, tuple[Any, list[str]]] = {}
        # Whether a step has run within torch.compile, which a trace switches off.
        self.compiles = False
        roots = _modules_in(function)
        for name, root in roots.items():
            root = uncompiled_module(root)
            self._learn(root, "" if len(roots) == 1 and list(root.children()) else name)

    def _learn(self, root: Any, prefix: str) -> None:
        for path, module in root.named_modules(prefix=prefix, remove_duplicate=False):
            self.paths.setdefault(id(module), (module, []))[1].append(path.replace("._orig_mod", ""))

    def _path(self, module: Any, parent: str) -> str:
        if id(module) not in self.paths:
            name = f"{parent}.{type(module).__name__}".lstrip(".")
            if not list(module.children()):
                return name
            self._learn(module, name)
        paths = self.paths[id(module)][1]
        return next((path for path in paths if is_within(path, parent)), paths[0])

    def path_of(self, modules: Iterable[Any], parent: str = "") -> str:
        """The path of the last of these modules, each of which is called by the one before."""
        for module in modules:
            parent = self._path(module, parent) if uncompiled_module(module) is module else parent
        return parent

    def here(self, top: FrameType | None) -> tuple[str, str]:
        """The module's path and the source line, looking no further up than `top`."""
        modules: list[Any] = []
        own = layer = None
        frame: FrameType | None = sys._getframe(1)
        while frame and frame is not top:
            if frame.f_code.co_name in ("_call_impl", "forward"):
                module = frame.f_locals.get("self")
                if isinstance(module, torch.nn.Module) and not (modules and modules[-1] is module):
                    modules.append(module)
                    layer = layer or frame
            self.compiles |= frame.f_code.co_name == "compile_wrapper"
            if not own and str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
                own = frame
            frame = frame.f_back
        path = self.path_of(reversed(modules))
        frame = own or layer
        return path, source_line(frame.f_code.co_filename, frame.f_lineno) if frame else ""
