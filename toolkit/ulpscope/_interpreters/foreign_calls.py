"""Notices when Python code hands its work to code that no interpreter here can follow."""

import dis
import functools
import inspect
import itertools
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

# These check the dtypes and shapes that they are given, so whatever they call inside is safe.
_TRUSTED = {"numpy", "scipy", "torch", "jax", "jaxlib", "paddle", "ml_dtypes", "mpmath", "sympy", "pandas"}
_TRUSTED |= {"ulpscope", *sys.stdlib_module_names} - {"ctypes", "_ctypes"}
# By the start of a function's full name, what it means that the user's code calls it.
_CALLED_BY_USER = {
    "it calls C code": ("ctypes.", "cffi.", "numpy.ctypeslib.", "numpy._core._internal._ctypes."),
    "it runs another process": ("subprocess.", "multiprocessing.", "posix.system", "os.popen"),
    "it runs another thread or process": ("concurrent.futures.", "threading.Thread.start"),
    "it calls a JAX foreign function": ("jax._src.ffi.",),
    "it runs a model compiled by Inductor": ("torch._inductor.", "torch.export.pt2_archive."),
}
# The same, whoever calls it.
_CALLED_BY_ANYONE = {
    "it launches a Triton kernel": ("triton.runtime.",),
    "it replays a CUDA graph": ("torch.cuda.graphs.CUDAGraph.replay",),
    "it gives away a pointer": ("torch._tensor.Tensor.__cuda_array_interface__",),
    "it calls numba": ("numba.",),
    "it runs ONNX Runtime": ("onnxruntime.",),
    "it calls a JAX callback or Pallas kernel": ("jax._src.callback.", "jax._src.pallas."),
}
# Built-in functions that give away an array's memory, or run a custom operator of Paddle.
_RAW_ACCESS = {"_to_dlpack", "from_buffer", "_run_custom_op"}
_PADDLE_RAW_ACCESS = {"numpy", "data_ptr", "get_tensor"}
# A kernel may be named as `self.kernels["forward"]`. These bound the search for it.
_MOST_STEPS, _MOST_ITEMS = 4, 64
_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")


def _is_trusted(module: Any) -> bool:
    return str(module).partition(".")[0] in _TRUSTED


def _meaning(name: str, table: dict[str, tuple[str, ...]]) -> str:
    return next((reason for reason, starts in table.items() if name.startswith(starts)), "")


def _home(function: Any) -> str:
    """Its module. For a built-in method, that of the class which first defines it, as dict does `get`."""
    name, owner = getattr(function, "__name__", ""), type(getattr(function, "__self__", function))
    definer = next((each for each in reversed(owner.__mro__) if name in vars(each)), owner)
    return str(getattr(function, "__module__", None) or definer.__module__)


def _foreign(value: Any) -> str:
    """A reason if `value` is a function in machine code from outside the trusted libraries."""
    kind = type(value)
    if not callable(value) or issubclass(kind, type) or inspect.isfunction(kind.__call__):
        return ""
    if kind.__module__ != "builtins" and _is_trusted(kind.__module__):
        return ""
    if kind in (types.FunctionType, types.MethodType) or _is_trusted(home := _home(value)):
        return ""
    known = _meaning(f"{kind.__module__}.", _CALLED_BY_USER | _CALLED_BY_ANYONE)
    return known or f"it calls compiled code ({getattr(value, '__name__', home)})"


def _members(value: Any, names: tuple[str, ...]) -> list[Any]:
    """What code that uses these attribute names can get from `value`. No property is evaluated."""
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, dict | list | tuple):
        return list(itertools.islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS))
    if isinstance(value, types.ModuleType):
        return [] if _is_trusted(value.__name__) else [vars(value).get(name) for name in names]
    if isinstance(value, staticmethod | types.MethodType):
        return [value.__func__]
    if _is_trusted(type(value).__module__) and not isinstance(value, type | types.SimpleNamespace):
        return []
    return [inspect.getattr_static(value, name, None) for name in names]


def _foreign_among(values: list[Any], names: tuple[str, ...] = ()) -> str:
    for _ in range(_MOST_STEPS):
        values = list({id(value): value for value in values}.values())
        if reason := next(filter(None, map(_foreign, values)), ""):
            return reason
        values = [member for value in values for member in _members(value, names)]
    return ""


class ForeignCalls:
    """Follows the calls of one run through Python's profiling hook. `reason` is the first that leaves.

    The hook is not told of calls to numba, Cython or ctypes functions. Those cannot read a torch or Paddle
    tensor unnoticed, but they can read a NumPy array. So once values are in NumPy, it is enough that a
    function which runs refers to one.
    """

    def __init__(self, function: Any, in_numpy: bool, on_paddle: bool) -> None:
        self.reason, self.uses_torch_compile = _foreign_among([function]), False
        self._in_numpy, self._on_paddle = in_numpy, on_paddle
        self._searched: set[types.CodeType] = set()

    def follow(self, function: Callable[..., Any], *arguments: Any) -> Any:
        previous: Any = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            return function(*arguments)
        finally:
            sys.setprofile(previous if callable(previous) else None)
            if hasattr(previous, "enable"):  # cProfile
                previous.enable()

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self.reason:
            return
        module, reason = frame.f_globals.get("__name__"), ""
        if event == "call":
            reason = self._python_call(frame, module)
        elif event == "c_call":
            self._in_numpy |= argument.__name__ in ("numpy", "tolist")
            reason = "" if _is_trusted(module) else self._builtin_call(argument)
        elif event == "return" and self._in_numpy and not _is_trusted(module):
            reason = self._referred_to(frame, argument)
        if reason and not _is_importing(frame):
            self.reason = reason

    def _python_call(self, frame: types.FrameType, module: Any) -> str:
        # Only the wrapper that torch.compile puts around a function holds the compiler as `callback`.
        if module == "torch._dynamo.eval_frame" and "callback" in frame.f_code.co_freevars:
            self.uses_torch_compile = True
        by_anyone, by_user = _meanings(module, frame.f_code.co_qualname)
        if by_user and frame.f_back and not _is_trusted(frame.f_back.f_globals.get("__name__")):
            return by_user
        return by_anyone

    def _builtin_call(self, function: Any) -> str:
        name = function.__name__
        if name in _RAW_ACCESS or (self._on_paddle and name in _PADDLE_RAW_ACCESS):
            return f"it reads its arrays' memory with {name}()"
        return _meaning(f"{function.__module__}.{name}", _CALLED_BY_USER) or _foreign(function)

    def _referred_to(self, frame: types.FrameType, returned: Any) -> str:
        if (code := frame.f_code) in self._searched:
            return ""
        self._searched.add(code)
        used = [
            frame.f_globals.get(x.argval) for x in dis.get_instructions(code) if x.opname in _LOADS_GLOBAL
        ]
        return _foreign_among([returned, *used, *frame.f_locals.values()], code.co_names)


def _is_importing(frame: types.FrameType) -> bool:
    """Whether the followed function is importing a module, which calls much that it never uses."""
    callers = (each.f_code for each, _ in traceback.walk_stack(frame))
    within = itertools.takewhile(lambda code: code is not ForeignCalls.follow.__code__, callers)
    return any(code.co_filename.startswith("<frozen importlib") for code in within)


@functools.cache
def _meanings(module: Any, function: str) -> tuple[str, str]:
    name = f"{module}.{function}"
    return _meaning(name, _CALLED_BY_ANYONE), _meaning(name, _CALLED_BY_USER)
