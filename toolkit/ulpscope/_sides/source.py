"""A side as source text that runs without ulpscope."""

import ast
import base64
import contextlib
import copy
import dis
import functools
import inspect
import linecache
import math
import sys
import sysconfig
import types
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ulpscope._arrays.frameworks import FRAMEWORKS
from ulpscope._arrays.frameworks.base import gradient
from ulpscope._common.errors import UlpscopeError

from .side import Runnable, Side, call_by_name

# Weights are written out in base64, and a worker gets the whole text with every case.
MAX_WEIGHT_BYTES = 2**25


def _refusal(function: Any, why: str) -> UlpscopeError:
    name = getattr(function, "__name__", type(function).__name__)
    return UlpscopeError(
        f"Cannot write {name} out as source: {why}. Use a plain function or a torch module, defined in a "
        "file or a notebook, that refers only to imported modules, literals and others of its kind."
    )


_parsed = functools.lru_cache(16)(ast.parse)
_is_module = FRAMEWORKS["torch"].is_module


def _file_of(function: types.FunctionType) -> ast.Module:
    try:
        return _parsed("".join(linecache.getlines(function.__code__.co_filename, function.__globals__)))
    except SyntaxError:
        raise _refusal(function, "its file or cell is not plain Python") from None


@functools.lru_cache(16)
def _functions_in(tree: ast.Module) -> list[ast.FunctionDef | ast.Lambda]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]


def _node(function: types.FunctionType, decorators: int = 0) -> ast.FunctionDef | ast.Lambda:
    """It may have up to that many decorators."""
    code, tree = function.__code__, _file_of(function)
    nodes: Sequence[ast.FunctionDef | ast.Lambda] = [
        node
        for node in _functions_in(tree)
        if len(marks := getattr(node, "decorator_list", [])) <= decorators
        and [*marks, node][0].lineno == code.co_firstlineno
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


def _class_node(kind: type, methods: Sequence[types.FunctionType]) -> ast.ClassDef:
    """Found through one of its methods, since a class does not know its notebook cell."""
    for method in methods:
        for node in ast.walk(_file_of(method)):
            is_named = isinstance(node, ast.ClassDef) and node.name == kind.__name__
            if is_named and node.lineno <= method.__code__.co_firstlineno <= node.end_lineno:  # type: ignore[attr-defined]
                return copy.deepcopy(node)  # type: ignore[return-value]
    raise _refusal(kind, "its source is not available")


def stored_tensor(bits: str, dtype: Any, shape: Any, device: str) -> Any:
    """Generated code holds a copy of this function, and of the next."""
    import base64

    import torch

    data = bytearray(base64.b64decode(bits))
    return (
        (torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)).view(shape).to(device)
    )


def stored_module(kind: Any, attributes: Any) -> Any:
    """A module with these attributes, since the arguments of its constructor are not known."""
    import torch

    module = kind.__new__(kind)
    torch.nn.Module.__init__(module)
    vars(module).update(attributes)
    return module


@functools.lru_cache
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    own = (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return *own, *(name for each in inner for name in _global_names(each))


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


def _own_path(value: Any) -> tuple[str, str] | None:
    """The module and name under which a new process, with this one's sys.path, finds the user's `value`."""
    home, name = str(getattr(value, "__module__", "")), getattr(value, "__name__", "")
    module, package = sys.modules.get(home), home.partition(".")[0]
    if home == "__main__" or module is None or vars(module).get(name) is not value:
        return None
    # A file that was loaded by its path is in sys.modules too. Editable installs have finders of their own.
    found = next(filter(None, (finder.find_spec(package, None) for finder in sys.meta_path)), None)
    is_same = found is not None and found.origin == getattr(sys.modules.get(package), "__file__", None)
    return (home, name) if is_same else None


class Script:
    """Imports and statements that define sides' functions. `bound` names what is defined already.

    With `live`, the user's functions and classes are imported where they have a module, and else copied.
    """

    def __init__(self, bound: dict[str, Any] | None = None, live: bool = False) -> None:
        self.live = live
        # The names of the user's functions and classes whose source was written out.
        self.copied: dict[str, None] = {}
        self.imports: list[str] = []
        self.statements: list[str] = []
        self.bound = dict(bound or {})
        self._weight_bytes = 0

    def path(self, value: Any) -> tuple[str, str] | None:
        """The module and name to import `value` by, if it is not to be copied."""
        return _library_path(value) or (_own_path(value) if self.live else None)

    def add(self, name: str, side: Side, output: str = "", parameter: str = "") -> None:
        """Define `name` as the side's function of its backend's tensors.

        `output` is the path of the one result to return. With `parameter`, the side is a torch module, and
        `name` takes the inputs and then dy and returns that parameter's gradient.
        """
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
        if output:
            layers.append(("outputs", "", f"(*inputs){output}"))
        if parameter:
            weight = f"{self._expression(name, function, function)}.get_parameter({parameter!r})"
            layers.append(("forward", "torch.autograd.grad(", f"(*inputs[:-1]), {weight}, inputs[-1])[0]"))
        if side.wrt is not None:
            vjp = self._helper(FRAMEWORKS[side.backend or side.framework or "numpy"].vjp)
            layers.append(("forward", f"{self._helper(gradient)}({vjp}, ", f", {side.wrt}, *inputs)"))
        if side.backend and (runner := FRAMEWORKS[side.backend].runner):
            layers.append(("model", f"{self._helper(runner)}(", ", inputs)"))
        names = [*(f"{name}_{suffix}" for suffix, _, _ in layers), name]

        if side.source and side.backend:
            self.imports += [f"import {module}" for module in FRAMEWORKS[side.backend].imports]
            self.statements.append(side.source.replace("def run", f"def {names[0]}", 1).rstrip())
        elif isinstance(function, types.FunctionType) or self.path(function):
            self.bind(names[0], function, function)
        elif function is None:
            raise UlpscopeError(
                f"A recording does not hold the source of {side.title}. Use the function itself."
            )
        else:
            moved = f".to({side.device!r})" if _is_module(function) and side.device != "cpu" else ""
            self.statements.append(f"{names[0]} = {self._expression('an object', function, function)}{moved}")
        for (_, before, after), inner, outer in zip(layers, names, names[1:], strict=False):
            self.statements.append(f"def {outer}(*inputs):\n    return {before}{inner}{after}")

    def _helper(self, function: Any) -> str:
        """Define one of ulpscope's functions, once, and return its name here."""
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
        elif path := self.path(value):
            self.imports.append(f"from {path[0]} import {path[1]} as {name}")
        elif isinstance(value, types.FunctionType):
            self.copied[value.__name__] = None
            self.define(name, value)
        elif type(value).__name__ == "CPUDispatcher" and value._can_compile:  # numba's, without a signature
            self.copied[value.__name__] = None
            self.define(name, value.py_func, decorators=1)
            self.imports.append("import numba")
            self.statements.append(f"{name} = numba.jit(**{value.targetoptions!r})({name})")
        elif isinstance(value, type) and name == value.__name__:
            self.copied[name] = None
            self._define_class(value)
        elif _is_module(value):
            blank = vars(sys.modules["torch"].nn.Module())
            changed = {key: own for key, own in vars(value).items() if key not in blank or own != blank[key]}
            parts = (self._expression("an attribute", each, value) for each in (type(value), changed))
            self.statements.append(f"{name} = {self._helper(stored_module)}({', '.join(parts)})")
        elif FRAMEWORKS["torch"].owns(value) and _is_module(owner):
            self.statements.append(f"{name} = {self._weight(value, owner)}")
        elif isinstance(value, type | types.MethodType | functools.partial):
            self.statements.append(f"{name} = {self._expression(name, value, owner)}")
        else:
            self.statements.append(f"{name} = {ast.unparse(_literal(name, value, owner))}")

    def _expression(self, name: str, value: Any, owner: Any) -> str:
        """Code for a value without a name. One that occurs twice, as tied weights do, is written once."""
        code = functools.partial(self._expression, owner=owner)
        if type(value) in (dict, OrderedDict):
            return "{" + ", ".join(f"{key!r}: {code(str(key), own)}" for key, own in value.items()) + "}"
        if type(value) in (list, tuple):
            items = "".join(f"{code(name, own)}, " for own in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, functools.partial):
            self.imports.append("import functools")
            arguments = f"*{code('an argument', value.args)}, **{code(name, value.keywords)}"
            return f"functools.partial({code(name, value.func)}, {arguments})"
        if isinstance(value, types.MethodType):
            return f"{code(name, value.__self__)}.{value.__name__}"
        if type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "Size"):
            self.imports.append("import torch")
            return repr(value)
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        is_weight = FRAMEWORKS["torch"].owns(value) and _is_module(owner)
        if is_weight or _is_module(value) or isinstance(value, type | types.FunctionType) or self.path(value):
            fresh = value.__name__ if isinstance(value, type) else f"_stored_{len(self.bound)}"
            known = (key for key, own in self.bound.items() if own is value and not isinstance(value, type))
            self.bind(variable := next(known, fresh), value, owner)
            return variable
        if value is owner:
            raise _refusal(owner, "it is a callable object")
        return ast.unparse(_literal(name, value, owner))

    def _weight(self, tensor: Any, owner: Any) -> str:
        torch = sys.modules["torch"]
        is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not is_dense:
            raise _refusal(owner, "one of its weights is sparse, quantized, a subclass or without values")
        self._weight_bytes += tensor.nbytes
        if self._weight_bytes > MAX_WEIGHT_BYTES:
            raise _refusal(owner, f"its weights take more than {MAX_WEIGHT_BYTES // 2**20} MiB")
        self.imports.append("import torch")
        bits = base64.b64encode(FRAMEWORKS["torch"].to_bits(tensor).tobytes()).decode()
        layout = f"{tensor.dtype}, {tuple(tensor.shape)}, '{tensor.device}'"
        text = f"{self._helper(stored_tensor)}({bits!r}, {layout})"
        return text if type(tensor) is torch.Tensor else f"torch.nn.Parameter({text}, {tensor.requires_grad})"

    def _define_class(self, kind: type) -> None:
        members = {
            key: getattr(own, "__func__", getattr(own, "fget", own)) for key, own in vars(kind).items()
        }
        methods = {key: inspect.unwrap(own) for key, own in members.items() if inspect.isfunction(own)}
        node = _class_node(kind, list(methods.values()))
        node.bases = [ast.Name(self._expression("its base", base, kind)) for base in kind.__bases__]
        run_at_once: list[ast.AST] = [*node.decorator_list, *node.keywords]
        for statement in node.body:
            if isinstance(statement, ast.FunctionDef) and statement.name in methods:
                self._fix_signature(statement, methods[statement.name])
                run_at_once += statement.decorator_list
            else:
                run_at_once.append(statement)
        scope = vars(sys.modules[kind.__module__])
        for each in (each for part in run_at_once for each in ast.walk(part)):
            if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load) and each.id in scope:
                self.bind(each.id, scope[each.id], kind)
        self.statements.append(ast.unparse(node))
        # What the methods use comes after the class, since it may be a subclass.
        for key, value in (item for method in methods.values() for item in referenced(method).items()):
            if key != "__class__":
                self.bind(key, value, kind)

    def _fix_signature(self, node: ast.FunctionDef | ast.Lambda, function: types.FunctionType) -> None:
        """Defaults become their values and annotations are dropped, so that neither needs another name."""

        def written(name: str, value: Any) -> ast.expr:
            return ast.parse(self._expression(name, value, function), mode="eval").body

        arguments, keywords = node.args, function.__kwdefaults__ or {}
        arguments.defaults = [written("a default", value) for value in function.__defaults__ or ()]
        arguments.kw_defaults = [
            written(each.arg, keywords[each.arg]) if each.arg in keywords else None
            for each in arguments.kwonlyargs
        ]
        for argument in ast.walk(arguments):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        if isinstance(node, ast.FunctionDef):
            node.returns = None

    def define(self, name: str, function: types.FunctionType, decorators: int = 0) -> None:
        node = _node(function, decorators)
        for key, value in referenced(function).items():
            self.bind(key, value, function)
        self._fix_signature(node, function)
        if isinstance(node, ast.Lambda):
            self.statements.append(
                f"def {name}({ast.unparse(node.args)}):\n    return {ast.unparse(node.body)}"
            )
        else:
            node.name, node.decorator_list = name, []
            self.statements.append(ast.unparse(node))


def standalone(side: Side) -> str:
    """A whole module that defines the side as `run`."""
    script = Script()
    script.add("run", side)
    return "\n".join([*dict.fromkeys(script.imports), *script.statements])


def definition_source(side: Side) -> str:
    """The side's own function as text, without the keywords and the backend that a case binds to it."""
    function = side.function
    if isinstance(function, functools.partial) and function.func is call_by_name:
        function = function.args[0]
    return standalone(Runnable(side.name, function=function))


def _literal(name: str, value: Any, owner: Any) -> ast.expr:
    text = repr(value.item() if isinstance(value, np.float64) else value)
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise _refusal(owner, f"it depends on {name}, of type {type(value).__name__}") from None
    return ast.parse(text, mode="eval").body
