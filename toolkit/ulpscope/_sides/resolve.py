"""Turns a backend's name, a function, a recording or a result into a `Side`."""

import contextlib
import dataclasses
import importlib.util
import inspect
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ulpscope._arrays.convert import outputs_of
from ulpscope._arrays.frameworks import FRAMEWORKS
from ulpscope._common.errors import UlpscopeError, unknown
from ulpscope._operators.operator import Operator

from . import environments
from .recording import Recorded, Recording
from .remote import Remote
from .side import Computed, Exact, Local, Runnable, Side, Stored
from .source import standalone
from .tensors import library, read_result

_DEVICE = re.compile(r"(.*?)(?::(cpu|mps|cuda(?::[0-9]{1,3})?))?", re.S)
_IMPORTABLE = re.compile(r"([A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*):([A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*)")
# Usual names for the gradient of the output.
_COTANGENT = re.compile(r"d[yz]|g|gy|grad|ct|cotangent|(d|g|grad)_?(y|out\w*)|(y|out\w*)_grad")
IN_PROCESS = tuple(name for name, adapter in FRAMEWORKS.items() if not adapter.own_environment)
_Kind = TypeVar("_Kind", bound=Computed)


def _spelling(backend: str, op: Operator) -> str | None:
    return FRAMEWORKS[backend].spelling(op)


def runnable(op: Operator) -> list[str]:
    """The installed backends that have `op`, those usually under test first, and then the environments."""
    found = [name for name in reversed(IN_PROCESS) if _spelling(name, op) and importlib.util.find_spec(name)]
    for name in environments.names():
        with contextlib.suppress(UlpscopeError):
            if any(_spelling(each, op) is not None for each in environments.get(name).backends):
                found.append(name)
    return found


def place(name: str, op: Operator | None, what: str = "side") -> Runnable:
    """Read "[ENVIRONMENT:]BACKEND[:DEVICE]" or "ENVIRONMENT[:DEVICE]". Nothing is imported."""
    match = _DEVICE.fullmatch(name)
    assert match
    (first, _, backend), device = match[1].partition(":"), match[2] or "cpu"
    is_backend = first in FRAMEWORKS and (first in environments.RESERVED or first not in environments.names())
    if is_backend and backend:
        raise UlpscopeError(
            f"Unknown device {backend!r:.40}. Write {first}:cuda, {first}:cuda:1 or torch:mps."
        )
    if is_backend:
        side: Runnable = Local(name, backend=first, device=device)
    elif first == environments.LOCAL or first in environments.names():
        env = environments.get(first)
        if backend and backend not in env.backends:
            raise unknown(f"backend of {first}", backend, env.backends)
        if first == environments.LOCAL and not backend:
            raise UlpscopeError("Name the backend too, as in 'local:torch'.")
        able = (each for each in env.backends if op is None or _spelling(each, op))
        side = Remote(name, backend=backend or next(able, "numpy"), device=device, build=env)
    elif os.path.isfile(name):
        raise UlpscopeError(f"{name!r} is a file. Give its contents, as in us.load({name!r}).")
    else:
        known = [*IN_PROCESS, "exact"] if what == "side" else IN_PROCESS
        error = unknown(what, name, [*known, *environments.names()])
        raise UlpscopeError(f"{error} `ulpscope env add` names another environment.")
    kind, own = device.partition(":")[0], FRAMEWORKS[str(side.backend)].accelerators
    if kind not in ("cpu", *own):
        others = " or ".join(name for name, adapter in FRAMEWORKS.items() if kind in adapter.accelerators)
        runs = " and ".join(["the CPU", *map(str.upper, own)])
        raise UlpscopeError(f"{side.backend} runs only on {runs}. For {kind.upper()}, use {others}.")
    return side


def spelled(side: _Kind, op: Operator) -> _Kind:
    """`side` with the catalogue's call of `op` as its source."""
    assert side.backend
    if (spelling := _spelling(side.backend, op)) is None:
        able = ", ".join(name for name in IN_PROCESS if _spelling(name, op))
        raise UlpscopeError(f"{side.backend} has no {op.name}. Use {able}, or a function.")
    forward = op.forward or op
    used = {name: value for name, value in op.params.items() if re.search(rf"\b{name}\b", spelling)}
    arguments = ", ".join([*forward.inputs, *(f"{name}={value!r}" for name, value in used.items())])
    return dataclasses.replace(
        side, source=f"def run({arguments}):\n    return {spelling}\n", op=op, wrt=op.wrt
    )


def lacks_spelling(side: Any, op: Operator) -> bool:
    """Whether a named backend has no call for these parameters."""
    side = place(side, op) if isinstance(side, str) and side != "exact" else side
    named = isinstance(side, Side) and side.backend and not side.title
    return bool(named) and _spelling(side.backend, op) is None


def _name(function: Callable[..., Any]) -> str:
    name = str(getattr(function, "__name__", type(function).__name__))
    if name == "apply" and isinstance(owner := getattr(function, "__self__", None), type):
        return f"{owner.__name__}.apply"
    return "lambda" if name == "<lambda>" else name


def _imported(text: str) -> Callable[..., Any]:
    """A stand-in that imports the function where it runs."""
    if not (match := _IMPORTABLE.fullmatch(text)):
        raise UlpscopeError(f"on() needs a function or 'module:function', not {text!r:.60}.")
    module, path = match[1], match[2]

    def call(*inputs, **keywords):  # type: ignore[no-untyped-def]  # noqa: ANN002, ANN003, ANN202
        import importlib
        import operator

        return operator.attrgetter(path)(importlib.import_module(module))(*inputs, **keywords)

    call.__name__ = path
    vars(call)["imports"] = module
    return call


def _model(path: str) -> Callable[..., Any]:
    """A saved ONNX model as a function of its inputs, in their order or by name."""
    if not os.path.isfile(path):
        raise UlpscopeError(f"There is no model file {path}.")

    def call(*inputs, **keywords):  # type: ignore[no-untyped-def]  # noqa: ANN002, ANN003, ANN202
        import onnxruntime

        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        names = [each.name for each in session.get_inputs()]
        outputs = session.run(None, {**{names[i]: x for i, x in enumerate(inputs)}, **keywords})
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    call.__name__ = os.path.basename(path)
    vars(call)["model_path"] = path
    return call


def on(backend: str, fn: Callable[..., Any] | str | os.PathLike[str]) -> Side:
    """A side that converts the inputs to `backend`'s tensors and then calls `fn`.

    `backend` may name a device or an environment, as in "torch:cuda" or "old:scipy". `fn` goes to an
    environment as source text; "module:function" is imported there instead. For "onnxruntime", `fn` may be
    the path of a .onnx model.
    """
    if not isinstance(backend, str):
        raise UlpscopeError("on() takes the backend's name first, as in on('torch', fn).")
    side = place(backend, None, "backend")
    if side.build is None:
        library(str(side.backend))
    if side.backend == "onnxruntime" and str(fn).endswith(".onnx"):
        fn = _model(os.path.abspath(str(fn)))
    if not callable(function := _imported(fn) if isinstance(fn, str) else fn):
        raise UlpscopeError(f"on() needs a function, not {type(fn).__name__}.")
    side = dataclasses.replace(side, name=_name(function), function=function, title=_name(function))
    if side.build:
        standalone(side)
    return side


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        found = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}
    return {name: p for name, p in found.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def receivable(side: Side, op: Operator) -> set[str]:
    """The operator's parameters that can be varied for this side."""
    if side.source or side.function is None:
        return set(op.params)
    fixed = getattr(side.function, "keywords", None) or {}
    named = list(_parameters(side.function).values())[len((op.forward or op).inputs) :]
    return {
        p.name for p in named if p.name in op.params and p.kind != p.POSITIONAL_ONLY and p.name not in fixed
    }


def _with_operator(side: Runnable, op: Operator) -> Side:
    """A function gets the parameters that it names, if they were set or it has no default for them."""
    assert side.function is not None
    parameters = _parameters(side.function)
    required = [name for name, p in parameters.items() if p.default is p.empty]
    keywords = {name: op.params[name] for name in sorted(receivable(side, op) & {*op.given, *required})}
    arrays = [name for name in required if name not in keywords]
    # One that cannot be called without dy is the backward pass itself.
    backward = op.forward and len(arrays) == len(op.inputs)
    if backward and (early := next(filter(_COTANGENT.fullmatch, arrays[:-1]), None)):
        raise UlpscopeError(
            f"{side.name} takes {early} early, but a backward function is called as ({', '.join(op.inputs)})."
        )
    return dataclasses.replace(side, op=op, wrt=None if backward else op.wrt, keywords=keywords)


@dataclasses.dataclass(frozen=True)
class FromFile:
    """A result that was computed elsewhere, with what to call it."""

    name: str
    result: Any


def named_by_files(sides: Sequence[Any], files: Sequence[str]) -> list[Any]:
    """Each stored result is called by its file. Folders are left out unless only they tell two apart."""
    names = [os.path.basename(each.rstrip(os.sep)) or each for each in files]
    labels = names if len(set(names)) == len(set(files)) else files
    return [
        side if callable(side) or isinstance(side, str | Side | Recording) else FromFile(label, side)
        for side, label in zip(sides, labels, strict=True)
    ]


def _stored(given: Any, op: Operator | None, bits: np.dtype | None) -> Side:
    name, result = (given.name, given.result) if isinstance(given, FromFile) else ("given result", given)
    if op is not None:
        return Stored(name, result=read_result(result, bits))
    first = next((value for _, value in outputs_of(result)), result)
    return Stored(name, result=read_result(first, bits), nested=result)


def resolve(side: Any, op: Operator | None, bits: np.dtype | None = None, results: bool = False) -> Side:
    """Any way of naming a side, as a Side. `results` allows one that was computed elsewhere."""
    if isinstance(side, str):
        side = Exact("exact") if side == "exact" else place(side, op)
    elif isinstance(side, Recording):
        if len(side.sides) > 1:
            raise UlpscopeError(
                f"{side.name} holds {', '.join(side.sides)}. Pick one, as in recording[name]."
            )
        side = side[next(iter(side.sides))]
    elif not isinstance(side, Side):
        if not callable(side) and not results:
            raise UlpscopeError("Here a side has to run on new inputs: give a backend's name or a function.")
        side = Local(_name(side), function=side) if callable(side) else _stored(side, op, bits)
    if isinstance(side, Runnable) and side.function is not None and side.source is None:
        return _with_operator(side, op) if op else side
    if not isinstance(side, Computed):
        return side
    if op is None and isinstance(side, Recorded) and side.build._definition:
        return side
    if op is None:
        raise UlpscopeError(
            f"The side {side.name!r} needs op= to say what to run, as in op='matrix_exp'.",
            shell=f"The side {side.name!r} needs --op to say what to run, as in --op matrix_exp.",
        )
    if side.title:
        return dataclasses.replace(side, op=op)
    side = spelled(side, op)
    if not isinstance(side, Local):
        side.about()  # raises if the backend does not load there
        return side
    assert side.source and side.backend
    namespace = {side.backend: library(side.backend)}
    exec(side.source, namespace)  # the catalogue's own text, with literal parameters
    return dataclasses.replace(side, function=namespace["run"])


def told_apart(sides: Sequence[Side]) -> list[Side]:
    """The sides, numbered if they would share a label."""
    if len({side.label for side in sides}) == len(sides):
        return list(sides)
    return [dataclasses.replace(side, suffix=f" #{i}") for i, side in enumerate(sides, 1)]


def isolated(side: Any) -> Any:
    """A framework's name, moved to a process of its own: edge cases crash kernels."""
    if isinstance(side, str) and side.partition(":")[0] in IN_PROCESS:
        found = place(side, None)
        build = found.build or environments.get(environments.LOCAL)
        return Remote(side, backend=found.backend, device=found.device, build=build)
    return side
