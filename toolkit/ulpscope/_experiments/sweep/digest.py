"""A digest of a user's function and of all that it refers to. Comments, lines and paths do not count."""

import contextlib
import copyreg
import ctypes
import dis
import functools
import hashlib
import importlib.metadata
import io
import os
import sys
import sysconfig
import threading
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ulpscope._arrays.convert import framework_of, to_array
from ulpscope._arrays.frameworks import FRAMEWORKS

_SCALARS = (type(None), bool, int, float, complex, str, bytes, type(...), range, slice)
_STATELESS = (type(threading.Lock()), type(threading.RLock()), io.IOBase)
# With these, code reaches what it does not name.
_DYNAMIC = {"globals", "eval", "exec", "__import__"}
# A file of these kinds is part of the function that names it. Others are as often its logs.
_CONTENTS = (".onnx", ".so", ".dylib", ".dll", ".npy", ".npz", ".pt", ".pth", ".safetensors")
# What a class holds about its source and its instances, which says nothing of what it computes.
_BOOKKEEPING = {
    *("__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__slotnames__"),
    *("__annotations__", "__dataclass_fields__", "__dataclass_params__", "__orig_bases__", "_abc_impl"),
    *("__annotate_func__", "__annotations_cache__"),
}
_MAX_STEPS = 2_000_000


def _steps(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _steps(constant)


def _code_text(value: Any) -> str:
    if isinstance(value, types.CodeType):
        names = value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars
        signature = value.co_argcount, value.co_kwonlyargcount, value.co_flags & 0x0C
        return repr((value.co_code, value.co_exceptiontable, names, signature, _code_text(value.co_consts)))
    if isinstance(value, tuple | frozenset):
        texts = list(map(_code_text, value))
        return repr(texts if isinstance(value, tuple) else sorted(texts))
    return repr(value)


def file_digest(path: Any) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.cache
def _roots() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(key) + os.sep for key in ("stdlib", "platstdlib", "purelib", "platlib"))


def _is_library(module: Any) -> bool:
    top = str(module).partition(".")[0]
    if top in FRAMEWORKS or top == "ulpscope" or top in sys.builtin_module_names:
        return True
    found = vars(sys.modules[top]) if top in sys.modules and top != "__main__" else {}
    file = found.get("__file__") or next(iter(found.get("__path__", ())), "")
    return file.startswith(_roots()) or bool({"site-packages", "dist-packages"} & set(file.split(os.sep)))


def _is_namesake(item: Any, module: str) -> bool:
    """Whether it is a function from a file that only shares that module's name."""
    scope = item.__globals__ if isinstance(item, types.FunctionType) else {}
    return scope.get("__name__") == module and scope.get("__file__") != getattr(
        sys.modules.get(module), "__file__", None
    )


def _is_compiled(module: Any) -> bool:
    return str(getattr(module, "__file__", "")).endswith((".so", ".pyd"))


@functools.cache
def _version(top: str) -> str:
    if top in sys.stdlib_module_names or top == "ulpscope":
        return ""
    version = str(getattr(sys.modules.get(top), "__version__", ""))
    if top not in FRAMEWORKS:
        # The user's own package is often installed again under the same version.
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found = importlib.metadata.distribution(top)
            lines = (found.read_text("RECORD") or "").splitlines()
            sources = sorted(line for line in lines if line.startswith(top) and ".py," in line)
            version = f"{found.version} (files {zlib.crc32(repr(sources).encode()):08x})"
    return version


class Digest:
    """Takes in values. `doubt` names the first one whose content could not be read."""

    def __init__(self, *values: Any) -> None:
        self.doubt = ""
        # The user's modules and the libraries that were met.
        self.modules: set[str] = set()
        self.libraries: dict[str, str] = {}
        # Functions and constants by their names, to compare with what another process has imported.
        self.definitions: dict[str, str] = {}
        self._assigned: set[str] = set()
        self._hash, self._count = hashlib.sha256(), 0
        # It keeps each value alive, so that no id is used twice.
        self._seen: dict[int, tuple[int, Any]] = {}
        self._add(*values)
        for name in self._assigned:
            self.definitions.pop(name, None)
        self._seen.clear()
        self.value = None if self.doubt else self._hash.hexdigest()

    def _add(self, *values: Any) -> None:
        for value in values:
            self._count += 1
            if self._count > _MAX_STEPS:
                self.doubt = self.doubt or "it refers to too many objects"
                return
            try:
                self._one(value)
            except Exception:
                # Any object's own hooks run here, and may raise anything.
                self.doubt = self.doubt or f"it refers to a {type(value).__name__}, which cannot be read"

    def _text(self, *parts: Any) -> None:
        self._hash.update(ascii(parts).encode())

    def _one(self, value: Any) -> None:
        if isinstance(value, str | os.PathLike) and str(value).endswith(_CONTENTS) and os.path.isfile(value):
            self._text(file_digest(value))
        if type(value) in _SCALARS:
            self._text(value)
        elif type(value) is tuple:
            self._text("tuple", len(value))
            self._add(*value)
        elif id(value) in self._seen:
            self._text("again", self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            self._text(type(value).__name__)
            self._object(value)

    def _object(self, value: Any) -> None:
        if type(value) is list:
            self._add(tuple(value))
        elif type(value) in (dict, types.MappingProxyType):
            self._add(tuple(value.items()))
        elif type(value) in (set, frozenset):
            self._add(tuple(sorted(value, key=repr)))
        elif isinstance(value, types.ModuleType):
            self._module(value)
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, types.MethodType):
            self._add(value.__func__, value.__self__)
        elif isinstance(value, staticmethod | classmethod):
            self._add(value.__func__)
        elif isinstance(value, property):
            self._add(value.fget, value.fset)
        elif isinstance(value, np.ndarray) and value.dtype != object and not np.ma.isMaskedArray(value):
            self._text(str(value.dtype), value.shape)
            self._hash.update(value.tobytes())
        elif framework := framework_of(value):
            self._add(np.asarray(to_array(value)), str(getattr(value, "device", "")))
            self._text(FRAMEWORKS[framework].requires_grad(value))
        elif isinstance(value, ctypes.CDLL):
            self._text(file_digest(value._name))
        elif not isinstance(value, _STATELESS):
            self._instance(value)

    def _library(self, module: str) -> None:
        top = module.partition(".")[0]
        self.libraries[top] = _version(top)
        self._text(module, _version(top))

    def _module(self, module: types.ModuleType) -> None:
        if _is_library(module.__name__):
            self._library(module.__name__)
        elif _is_compiled(module):
            self.definitions[module.__name__] = file_digest(module.__file__)
            self._text(self.definitions[module.__name__])
        else:
            self.modules.add(module.__name__)
            self._globals(vars(module), [name for name in vars(module) if not name.startswith("__")])

    def _globals(self, scope: Mapping[str, Any], names: Any) -> None:
        for name in sorted(set(names) & set(scope)):
            if type(scope[name]) in (bool, int, float, complex):
                self.definitions[f"{scope.get('__name__')}.{name}"] = repr(scope[name])
            self._add(name, scope[name])

    def _function(self, function: types.FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        home, text = str(scope.get("__name__")), _code_text(function.__code__)
        self._text(text)
        cells = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):
                cells.append(cell.cell_contents)
        self._add(function.__defaults__, function.__kwdefaults__, tuple(cells))
        if _is_library(home) and not _is_namesake(function, home):
            self._library(home)
            return
        self.modules.add(home)
        if "<" not in code.co_qualname:
            self.definitions[f"{home}.{code.co_qualname}"] = hashlib.sha256(ascii(text).encode()).hexdigest()
        steps = [step for step in _steps(code) if step.opname != "EXTENDED_ARG"]
        names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        self._assigned |= {f"{home}.{step.argval}" for step in steps if step.opname == "STORE_GLOBAL"}
        if dynamic := (names & _DYNAMIC) | ({"import_module"} & {str(step.argval) for step in steps}):
            self.doubt = self.doubt or f"it calls {min(dynamic)}()"
        self._globals(scope, names)
        self._add(vars(function))
        literals = [step.argval for step in steps if step.opname == "LOAD_CONST"]
        held = [*literals, *cells, *(function.__defaults__ or ()), *map(scope.get, sorted(names))]
        self._files(literals, [*held, os.path.dirname(scope.get("__file__") or "")])
        for first, second, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                self._import(step.argval, scope, second.argval, first.argval)
            elif (first.argval, second.argval) == ("torch", "ops") and step.argval != "aten":
                self.doubt = self.doubt or f"it calls torch.ops.{step.argval}, which is registered elsewhere"

    def _files(self, literals: list[Any], held: list[Any]) -> None:
        """A file name in the code may be meant for any folder that the function holds."""
        folders = [
            "",
            *(each for each in held if isinstance(each, str | os.PathLike) and os.path.isdir(each)),
        ]
        for literal in literals:
            for name in literal if type(literal) is tuple else [literal]:
                if isinstance(name, str) and name.endswith(_CONTENTS):
                    paths = (os.path.join(each, name.lstrip("/") if each else name) for each in folders)
                    if not (found := sorted({file_digest(path) for path in paths if os.path.isfile(path)})):
                        self.doubt = self.doubt or f"it names {name!r:.60}, which is not found from here"
                    self._text(found)

    def _import(self, name: str, scope: dict[str, Any], wanted: Any, level: int) -> None:
        """What an import inside a function would give."""
        try:
            self._add(__import__(name, scope, None, wanted, level))
        except ImportError:
            self.doubt = self.doubt or f"it imports {name}, which is not found here"

    def _class(self, kind: type) -> None:
        self._text(kind.__qualname__)
        if _is_library(kind.__module__) and not any(
            _is_namesake(each, kind.__module__) for each in vars(kind).values()
        ):
            self._library(kind.__module__)
            return
        self.modules.add(kind.__module__)
        home = sys.modules.get(kind.__module__)
        if _is_compiled(home):
            self._add(home)
            return
        self._add(kind.__bases__)
        for name, item in sorted(vars(kind).items()):
            if name not in _BOOKKEEPING and not isinstance(item, types.MemberDescriptorType):
                self._add(name, item)

    def _instance(self, value: Any) -> None:
        kind = type(value)
        compiled = (
            isinstance(value, types.BuiltinFunctionType) or kind.__name__ == "cython_function_or_method"
        )
        if compiled and value.__module__ in sys.modules:
            self._add(value.__name__, sys.modules[value.__module__])
            return
        self._add(kind)
        if kind.__name__ in ("_lru_cache_wrapper", "PjitFunction", "CPUDispatcher"):
            # Their state is a cache. Of their options, only numba's change the arithmetic.
            self._add(value.__wrapped__, getattr(value, "targetoptions", None))
        elif isinstance(value, np.ufunc):
            homes = [name for name in ("numpy", "scipy.special") if name in sys.modules]
            self._library(
                next(name for name in homes if vars(sys.modules[name]).get(value.__name__) is value)
            )
            self._text(value.__name__)
        elif kind.__module__ == "torch._ops" and str(value).startswith("aten."):
            self._text(str(value))
        elif kind.__name__ == "_FuncPtr":
            # Its library is among the objects that it keeps alive.
            (library,) = (each for each in value._objects.values() if isinstance(each, ctypes.CDLL))
            self._add(library, value.__name__, repr((value.argtypes, value.restype)))
        elif reduce := copyreg.dispatch_table.get(kind):
            self._add(reduce(value))
        elif isinstance(state := value.__reduce_ex__(4), str):
            self._add(state, sys.modules[value.__module__], getattr(value, "__wrapped__", None))
        else:
            self._add(*(tuple(part) if isinstance(part, Iterator) else part for part in state))
