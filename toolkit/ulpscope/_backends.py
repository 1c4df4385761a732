"""The implementations under test: frameworks, users' functions and finished results, all as sides."""

import contextlib
import copy
import functools
import importlib
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._arrays import framework_of, to_array, to_inputs
from ._errors import UlpscopeError, unknown
from ._formats import Array, as_dtype, is_storage_only
from ._ieee import ieee
from ._operators import Operator

IMPORTS = {
    "numpy": ("numpy",),
    "scipy": ("scipy.linalg", "scipy.special"),
    "torch": ("torch",),
    "paddle": ("paddle",),
}
GIVEN = "given result"
_PACKAGES = {"paddle": "paddlepaddle setuptools"}
_UNSUPPORTED = re.compile(
    r"not (implemented|registered|supported)|dtype must be|doesn't support|Input dtype", re.I
)


@functools.cache
def library(name: str) -> Any:
    """Import a backend's framework."""
    if name not in IMPORTS:
        raise unknown("backend", name, IMPORTS)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No ccache found")
            for module in IMPORTS[name]:
                importlib.import_module(module)
    except ImportError as error:
        package = _PACKAGES.get(name, name)
        raise UlpscopeError(f"{name} cannot be imported ({error}). Run: pip install {package}") from error
    return sys.modules[name]


def convert(x: Array, backend: str) -> Any:
    """A copy of `x` as that framework's tensor, with the same bits. It is never cast."""
    x = x.copy(order="K")
    if backend not in ("torch", "paddle"):
        return x
    framework, name = library(backend), x.dtype.name
    raw = is_storage_only(x.dtype)
    if backend == "torch":
        if raw:
            return framework.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(framework, name))
        return framework.from_numpy(x)
    if name in ("uint16", "uint32", "uint64"):
        raise NotImplementedError(f"Paddle has no {name}")
    bits = x.view(np.uint16 if x.itemsize == 2 else np.int8) if raw else x
    tensor = framework.to_tensor(bits.copy(order="C"), place=framework.CPUPlace())
    return tensor.view(name) if name.startswith("float8") else tensor


def _copy(value: Any) -> Any:
    if framework_of(value) == "torch":
        return value.detach().clone().requires_grad_(value.requires_grad)
    return value.clone() if framework_of(value) == "paddle" else copy.deepcopy(value)


def _like(given: Any, x: Array) -> Any:
    if framework_of(given) == "torch":
        return convert(x, "torch").to(given.device)
    if framework_of(given) == "paddle":
        return convert(x, "paddle")
    return x.tolist() if type(given) in (list, int, float, complex, bool) else x


@dataclass(frozen=True)
class Inputs:
    """One set of inputs, as the user gave them and as arrays. `bits` says how to read raw bits."""

    given: tuple[Any, ...]
    arrays: tuple[Array, ...]
    bits: np.dtype | None = None

    @classmethod
    def of(cls, inputs: Any, dtype: Any = None) -> "Inputs":
        bits = None if dtype is None else as_dtype(dtype)
        given = inputs if isinstance(inputs, tuple) else (inputs,)
        if not given:
            raise UlpscopeError("There are no inputs. Give a tuple of arrays, such as (x,).")
        with ieee():
            return cls(given, to_inputs(given, bits), bits)

    def copy(self) -> "Inputs":
        """A snapshot, since a draw function may refill one buffer."""
        return Inputs(tuple(map(_copy, self.given)), tuple(x.copy() for x in self.arrays), self.bits)

    def replaced(self, arrays: Sequence[Array]) -> "Inputs":
        """Other values, in the same kinds of container."""
        given = (
            x.view(old.dtype)
            if isinstance(old, np.ndarray) and self.bits is not None and x.dtype == self.bits
            else _like(old, x)
            for old, x in zip(self.given, arrays, strict=True)
        )
        return Inputs(tuple(given), tuple(arrays), self.bits)


@dataclass(frozen=True)
class Outcome:
    """What a side gave: status "ok" with a value, or "unsupported" or "raised" with a reason."""

    value: Array | None
    status: str = "ok"
    reason: str = ""


@dataclass(frozen=True)
class Side:
    """A function, with the framework its inputs are converted to, or a finished result, or "exact"."""

    name: str
    function: Callable[..., Any] | None = None
    backend: str | None = None
    result: Array | None = None
    # For a catalogue spelling, the text of a function `run`.
    source: str | None = None

    @property
    def is_exact(self) -> bool:
        return self.function is None and self.result is None

    @property
    def version(self) -> str:
        return str(library(self.backend).__version__) if self.backend else ""

    @property
    def label(self) -> str:
        if self.backend is None:
            return self.name
        build = f"{self.backend} {self.version.partition('+')[0]}"
        return build if self.name == self.backend else f"{self.name} on {build}"

    def __call__(self, *inputs: Any) -> Any:
        assert self.function and self.backend
        return self.function(*(convert(x, self.backend) for x in to_inputs(inputs)))

    def call(self, inputs: Inputs) -> Any:
        """The function's own result, on copies of the inputs."""
        assert self.function
        with np.errstate(all="ignore"), _eager(self.backend):
            return self(*inputs.arrays) if self.backend else self.function(*map(_copy, inputs.given))

    def run(self, inputs: Inputs) -> Outcome:
        """Whatever the side raises becomes the outcome."""
        if self.function is None:
            return Outcome(self.result)
        try:
            result = self.call(inputs)
        except Exception as error:
            first_line = (str(error).strip().splitlines() or [""])[0]
            missing = isinstance(error, NotImplementedError) or _UNSUPPORTED.search(first_line)
            return Outcome(
                None, "unsupported" if missing else "raised", f"{type(error).__name__}: {first_line:.300}"
            )
        try:
            # A side may hand back the same buffer on every call.
            return Outcome(_read(result, inputs.bits).copy())
        except UlpscopeError as error:
            return Outcome(None, "raised", f"its result is not one array: {error}")


def _eager(backend: str | None) -> contextlib.AbstractContextManager[Any]:
    """Paddle's tests leave the process in static-graph mode, where operators return no values."""
    if backend == "paddle" and not library("paddle").in_dynamic_mode():
        return library("paddle").base.dygraph.guard()
    return contextlib.nullcontext()


def _read(result: Any, bits: np.dtype | None) -> Array:
    if np.ma.is_masked(result):
        raise UlpscopeError("Masked elements cannot be judged. Fill the mask first.")
    with ieee():
        return to_array(result, bits)


def _name(function: Callable[..., Any]) -> str:
    name = str(getattr(function, "__name__", type(function).__name__))
    return "lambda" if name == "<lambda>" else name


def on(backend: str, fn: Callable[..., Any]) -> Side:
    """A side that converts the inputs to `backend`'s tensors and then calls `fn`."""
    if not isinstance(backend, str):
        raise UlpscopeError("on() takes the backend's name first, as in on('torch', fn).")
    library(backend)
    if not callable(fn):
        raise UlpscopeError(f"on() needs a function, not {type(fn).__name__}.")
    return Side(_name(fn), fn, backend)


def _spelled(backend: str, op: Operator) -> Side:
    if backend not in op.spellings:
        raise UlpscopeError(f"{backend} has no {op.name}. Use {', '.join(op.spellings)}, or a function.")
    arguments = ", ".join([*op.inputs, *(f"{name}={value!r}" for name, value in op.params.items())])
    source = f"def run({arguments}):\n    return {op.spellings[backend]}\n"
    namespace = {backend: library(backend)}
    exec(source, namespace)  # the catalogue's own text, with literal parameters
    return Side(backend, namespace["run"], backend, source=source)


def resolve(side: Any, op: Operator | None, bits: np.dtype | None = None, results: bool = False) -> Side:
    """Any way of naming a side, as a Side. `results` allows one that was computed elsewhere."""
    if isinstance(side, Side):
        return side
    if isinstance(side, str):
        if side != "exact" and side not in IMPORTS:
            raise unknown("side", side, [*IMPORTS, "exact"])
        if op is None:
            raise UlpscopeError(f"The side {side!r} needs op= to say what to run, as in op='matrix_exp'.")
        return Side("exact") if side == "exact" else _spelled(side, op)
    if callable(side):
        return Side(_name(side), side)
    if not results:
        raise UlpscopeError("Here a side has to run on new inputs: give a backend's name or a function.")
    return Side(GIVEN, result=_read(side, bits))
