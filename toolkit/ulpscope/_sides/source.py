"""A side as source text that runs without ulpscope."""

import ast
import contextlib
import copy
import dis
import functools
import linecache
import sys
import sysconfig
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ulpscope._arrays.frameworks import FRAMEWORKS
from ulpscope._arrays.frameworks.base import gradient
from ulpscope._common.errors import UlpscopeError

from .side import Runnable, Side, call_by_name


def _refusal(function: Any, why: str) -> UlpscopeError:
    name = getattr(function, "__name__", type(function).__name__)
    return UlpscopeError(
        f"Cannot write {name} out as source: {why}. Use a plain function, defined in a file or a notebook, "
        "that refers only to modules, literals and other such functions."
    )


_parsed = functools.lru_cache(16)(ast.parse)


def _node(function: types.FunctionType) -> ast.FunctionDef | ast.Lambda:
    code = function.__code__
    try:
        tree = _parsed("".join(linecache.getlines(code.co_filename, function.__globals__)))
    except SyntaxError:
        raise _refusal(function, "its file or cell is not plain Python") from None
    nodes: Sequence[ast.FunctionDef | ast.Lambda] = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and node.lineno == code.co_firstlineno
        and getattr(node, "name", "<lambda>") == code.co_name
    ]
    if len(nodes) > 1:
        # Several lambdas share the line: take the innermost whose body holds all of the instructions.
        spans = [p for p in code.co_positions() if p[2] is not None and p[3] and p[2] != p[3]]
        nodes = [
            node
            for node in nodes
            if isinstance(node, ast.Lambda)
            and spans
            and all(
                (node.body.lineno, node.body.col_offset) <= (line, column)
                and (end_line, end_column) <= (node.body.end_lineno, node.body.end_col_offset)
                for line, end_line, column, end_column in spans
            )
        ][-1:]
    if not nodes:
        raise _refusal(function, "its source is not available, or it is decorated")
    return copy.deepcopy(nodes[0])


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (
        step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    )
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def referenced(function: types.FunctionType) -> dict[str, Any]:
    """The globals and the variables of enclosing functions that a function uses, by name."""
    scope = function.__globals__
    found = {name: scope[name] for name in _global_names(function.__code__) if name in scope}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    return found


def _library_path(value: Any) -> tuple[str, str] | None:
    """The module and name under which an installed library offers `value`."""
    name = getattr(value, "__name__", "")
    homes = ("numpy", "scipy.special", "scipy.linalg", "torch", "torch.linalg", "torch.special", "torch.fft")
    for home in (*homes, getattr(value, "__module__", None) or ""):
        module = sys.modules.get(home)
        for alias in (name, name.partition("_")[2]):
            if module and alias and vars(module).get(alias) is value:
                file = getattr(module, "__file__", None)
                roots = tuple(sysconfig.get_paths()[key] for key in ("stdlib", "purelib", "platlib"))
                if home in homes or (home != "__main__" and (file is None or file.startswith(roots))):
                    return home, alias
    return None


class Script:
    """Imports and statements that define sides' functions. `bound` names what is defined already."""

    def __init__(self, bound: dict[str, Any] | None = None) -> None:
        self.imports: list[str] = []
        self.statements: list[str] = []
        self.bound = dict(bound or {})

    def add(self, name: str, side: Side) -> None:
        """Define `name` as the side's function of its backend's tensors."""
        function, layers = side.function, []
        # Each layer is a suffix for the name of what it calls, and the code before and after that name.
        if isinstance(side, Runnable):
            keywords = "".join(f", {key}={value!r}" for key, value in side.keywords.items())
            if side.options:
                options = {key: _literal(key, value, function) for key, value in side.options.items()}
                keywords += ", **{" + ", ".join(f"{k!r}: {ast.unparse(v)}" for k, v in options.items()) + "}"
            if isinstance(function, functools.partial) and function.func is call_by_name:
                function = function.args[0]
                layers.append(("function", "", f"(**dict(zip({side.names!r}, inputs)){keywords})"))
            elif keywords:
                layers.append(("function", "", f"(*inputs{keywords})"))
        if side.wrt is not None:
            vjp = self._helper(FRAMEWORKS[side.backend or side.framework or "numpy"].vjp)
            layers.append(("forward", f"{self._helper(gradient)}({vjp}, ", f", {side.wrt}, *inputs)"))
        if side.backend and (runner := FRAMEWORKS[side.backend].runner):
            layers.append(("model", f"{self._helper(runner)}(", ", inputs)"))
        names = [*(f"{name}_{suffix}" for suffix, _, _ in layers), name]

        if side.source and side.backend:
            self.imports += [f"import {module}" for module in FRAMEWORKS[side.backend].imports]
            self.statements.append(side.source.replace("def run", f"def {names[0]}", 1).rstrip())
        elif isinstance(function, types.FunctionType) or _library_path(function):
            self.bind(names[0], function, function)
        elif function is None:
            raise UlpscopeError(
                f"A recording does not hold the source of {side.title}. Use the function itself."
            )
        else:
            raise _refusal(function, "it is a callable object")
        for (_, before, after), inner, outer in zip(layers, names, names[1:], strict=False):
            self.statements.append(f"def {outer}(*inputs):\n    return {before}{inner}{after}")

    def _helper(self, function: Any) -> str:
        """Define one of an adapter's functions, once, and return its name here."""
        name = f"_{function.__name__}"
        if self.bound.get(name) is None:
            self.bound[name] = function
            self.define(name, function)
        return name

    def bind(self, name: str, value: Any, owner: Any) -> None:
        """Add statements after which `name` means `value`."""
        if name in self.bound:
            if self.bound[name] is not value:
                raise _refusal(owner, f"the two sides give the name {name} different values")
            return
        self.bound[name] = value
        if isinstance(value, types.ModuleType):
            if name in FRAMEWORKS:
                self.imports += [f"import {module}" for module in FRAMEWORKS[name].imports if module != name]
            self.imports.append(
                f"import {name}" if name == value.__name__ else f"import {value.__name__} as {name}"
            )
        elif path := _library_path(value):
            self.imports.append(f"from {path[0]} import {path[1]} as {name}")
        elif isinstance(value, types.FunctionType):
            self.define(name, value)
        else:
            self.statements.append(f"{name} = {ast.unparse(_literal(name, value, owner))}")

    def define(self, name: str, function: types.FunctionType) -> None:
        node = _node(function)
        for key, value in referenced(function).items():
            self.bind(key, value, function)
        arguments, keywords = node.args, function.__kwdefaults__ or {}
        arguments.defaults = [_literal("a default", value, function) for value in function.__defaults__ or ()]
        arguments.kw_defaults = [
            _literal(each.arg, keywords[each.arg], function) if each.arg in keywords else None
            for each in arguments.kwonlyargs
        ]
        for argument in ast.walk(arguments):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        body = ast.unparse(node.body) if isinstance(node, ast.Lambda) else ""
        if isinstance(node, ast.FunctionDef):
            node.name, node.returns = name, None
        self.statements.append(
            f"def {name}({ast.unparse(arguments)}):\n    return {body}" if body else ast.unparse(node)
        )


def standalone(side: Side) -> str:
    """A whole module that defines the side as `run`."""
    script = Script()
    script.add("run", side)
    return "\n".join([*dict.fromkeys(script.imports), *script.statements])


def _literal(name: str, value: Any, owner: Any) -> ast.expr:
    text = repr(value.item() if isinstance(value, np.float64) else value)
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise _refusal(owner, f"it depends on {name}, of type {type(value).__name__}") from None
    return ast.parse(text, mode="eval").body
