"""The implementations under test: frameworks, users' functions and finished results, all as sides."""

import contextlib
import copy
import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from ulpscope._arrays.convert import framework_of, is_jax, outputs_of, to_array, to_inputs
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import DTYPES, Array, as_dtype, is_integer
from ulpscope._arrays.frameworks import adapters as frameworks
from ulpscope._arrays.frameworks import wrappers
from ulpscope._arrays.frameworks.bits import decode, storage
from ulpscope._common.errors import UlpscopeError, UlpscopeWarning, unknown
from ulpscope._operators.operator import Operator

GIVEN = "given result"
JOINED = -1
STATUSES = ("ok", "unsupported", "raised", "crashed", "timed_out", "unrecorded")
_PACKAGES = {"paddle": "paddlepaddle setuptools", "onnxruntime": "onnxruntime onnx"}


@functools.cache
def library(name: str) -> Any:
    """Import a backend's framework."""
    if name not in frameworks.IMPORTS:
        raise unknown("backend", name, frameworks.IMPORTS)
    try:
        return frameworks.load(name)
    except ImportError as error:
        remedy = f"pip install {_PACKAGES.get(name, name)}"
        if name == "paddlelite":
            remedy = (
                "ulpscope env add lite --python python3.10 paddlelite==2.13rc0 paddlepaddle==2.6.2 'numpy<2'"
            )
        raise UlpscopeError(f"{name} cannot be imported ({error}). Run: {remedy}") from error


def convert(x: Array, backend: str, device: str = "cpu") -> Any:
    """A copy of `x` as that framework's tensor, with the same bits. It is never cast."""
    library(backend)
    return frameworks.to_tensor(x.dtype.name, x.copy(order="K").view(storage(x.dtype.name)), backend, device)


def read_array(item: Mapping[str, Any]) -> Array:
    """An array from a worker or a recording."""
    if item["dtype"] not in DTYPES:
        raise unknown("dtype", item["dtype"], DTYPES)
    if not all(type(n) is int and n >= 0 for n in item["shape"]):
        raise TypeError("a shape holds whole numbers")
    return decode(dict(item)).view(DTYPES[item["dtype"]])


def sixty_four_bits(wanted: bool) -> contextlib.AbstractContextManager[Any]:
    """Keeps JAX, if it is in use, from narrowing float64."""
    jax: Any = sys.modules.get("jax")
    if not (jax and wanted):
        return contextlib.nullcontext()
    return (jax if hasattr(jax, "enable_x64") else importlib.import_module("jax.experimental")).enable_x64(
        True
    )


def _copy(value: Any) -> Any:
    if is_jax(value):
        with sixty_four_bits(True):
            return value.copy()
    if framework_of(value) == "torch":
        return value.detach().clone().requires_grad_(value.requires_grad)
    return value.clone() if framework_of(value) == "paddle" else copy.deepcopy(value)


def _like(given: Any, x: Array) -> Any:
    if framework_of(given) == "torch":
        return convert(x, "torch").to(given.device)
    if framework_of(given) == "paddle":
        return convert(x, "paddle")
    if is_jax(given):
        with sixty_four_bits(True):
            return library("jax").device_put(x.copy(), given.sharding)
    if type(given) is tuple and x.ndim:
        return tuple(x.tolist())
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
        if isinstance(inputs, list) and inputs and all(getattr(x, "ndim", 0) for x in inputs):
            text = "A list is stacked into one input. Give several inputs, or just one, as a tuple."
            warnings.warn(text, UlpscopeWarning, stacklevel=3)
        for index, x in enumerate(given):
            if x is None or isinstance(x, str | Mapping) or "key" in str(getattr(x, "dtype", "")):
                raise UlpscopeError(
                    f"Expected an array or a number as input {index}, not {type(x).__name__}. Bind other "
                    "arguments in a lambda, or with functools.partial."
                )
        with ieee():
            return cls(given, to_inputs(given, bits), bits)

    def completed(self, op: Operator | None, rng: np.random.Generator) -> "Inputs":
        """With a random output gradient added, if `op` is a gradient and none was given."""
        if op is None or op.forward is None or len(self.arrays) != len(op.forward.inputs):
            return self
        with ieee():
            dy = op.cotangent(self.arrays, rng)
        return Inputs((*self.given, self._held_like(self.given[0], dy)), (*self.arrays, dy), self.bits)

    def _held_like(self, old: Any, x: Array) -> Any:
        raw = isinstance(old, np.ndarray) and self.bits is not None and x.dtype == self.bits
        return x.view(old.dtype) if raw else _like(old, x)

    def copy(self) -> "Inputs":
        """A snapshot, since a draw function may refill one buffer."""
        return Inputs(tuple(map(_copy, self.given)), tuple(x.copy() for x in self.arrays), self.bits)

    def replaced(self, arrays: Sequence[Array]) -> "Inputs":
        """Other values, in the same kinds of container."""
        given = (self._held_like(old, x) for old, x in zip(self.given, arrays, strict=True))
        return Inputs(tuple(given), tuple(arrays), self.bits)


@dataclass(frozen=True)
class Outcome:
    """What a side gave: status "ok" with a value, or another of `STATUSES` with a reason."""

    value: Array | None
    status: str = "ok"
    reason: str = ""
    # For a side with a `pick`, every output by its path.
    outputs: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def picked(cls, outputs: Mapping[str, Array], pick: int) -> "Outcome":
        values = list(outputs.values())
        if len(values) <= max(pick, 0):
            return cls(None, "raised", "it returns no array" + " here" * bool(values))
        return cls(joined(values) if pick == JOINED else values[pick], outputs=outputs)

    @classmethod
    def read(cls, reply: Mapping[str, Any]) -> "Outcome":
        """From a worker's reply."""
        if reply["status"] != "ok":
            return cls(None, reply["status"], frameworks.one_line(reply["reason"]))
        if reply["value"]["dtype"] not in DTYPES:
            return cls(None, "raised", frameworks.one_line(f"its result has dtype {reply['value']['dtype']}"))
        return cls(read_array(reply["value"]))


class Build(Protocol):
    """Somewhere else that a side's results come from: another process, or a recording."""

    @property
    def reruns(self) -> bool: ...

    def about(self, side: "Side") -> Mapping[str, Any]:
        """The backend's "version", the "device_name" and the "machine"."""

    def tags(self, side: "Side") -> list[str]: ...

    def run(self, side: "Side", arrays: Sequence[Array]) -> Outcome: ...


@dataclass(frozen=True, repr=False)
class Side:
    """A function, with the framework its inputs are converted to, or a finished result, or "exact"."""

    name: str
    function: Callable[..., Any] | None = None
    backend: str | None = None
    result: Array | None = None
    # For a catalogue spelling, the text of a function `run`.
    source: str | None = None
    device: str = "cpu"
    build: Build | None = None
    # The name of the user's own function, where it has a backend.
    title: str = ""
    op: Operator | None = None
    # Set where the function is a forward pass, to be differentiated for the input at this position.
    wrt: int | None = None
    # The operator's parameters that the user's function takes.
    keywords: Mapping[str, Any] = field(default_factory=dict, hash=False)
    # Where results may be nested, the position of the output that counts, or JOINED.
    pick: int | None = None
    # A finished result as it was given.
    nested: Any = None
    # Whose operations the function is made of, and what else a trial run showed.
    framework: str = ""
    notes: tuple[str, ...] = ()

    @property
    def is_exact(self) -> bool:
        return self.function is None and self.result is None and self.backend is None

    @property
    def reruns(self) -> bool:
        """Whether it can run on any input."""
        return self.build.reruns if self.build else self.result is None

    @property
    def wrapper(self) -> Any:
        """What calls the function, unless it is called directly."""
        if self.wrt is not None and self.backend != "jax":
            return wrappers.gradient
        return wrappers.RUNNERS.get(self.backend)

    @property
    def version(self) -> str:
        if self.build:
            return str(self.build.about(self)["version"])
        return frameworks.version(self.backend) if self.backend else ""

    @functools.cached_property
    def label(self) -> str:
        if self.backend is None:
            return self.name
        tags = self.build.tags(self) if self.build else []
        if self.device != "cpu":
            tags.append(self._device_name() or self.device)
        build = f"{self.backend} {self.version.partition('+')[0]}" + f" ({', '.join(tags)})" * bool(tags)
        return f"{self.title} on {build}" if self.title else build

    def __repr__(self) -> str:
        return f"{self.label}, {'run live' if self.reruns else 'not run here'}"

    def _device_name(self) -> str:
        if self.build:
            return str(self.build.about(self).get("device_name", ""))
        with contextlib.suppress(NotImplementedError):
            return frameworks.device_name(str(self.backend), self.device)
        return ""

    def __call__(self, *inputs: Any) -> Any:
        assert self.backend
        if self.build is None:
            return self._apply([convert(x, self.backend, self.device) for x in to_inputs(inputs)])
        if self.function is None and self.op is None:
            raise UlpscopeError(f"{self.name} has no function of its own. Give it as a side, with op=.")
        if (outcome := self.build.run(self, to_inputs(inputs))).value is None:
            raise UlpscopeError(f"{self.label} gave no result; {outcome.status}: {outcome.reason}")
        return outcome.value

    def _apply(self, values: Sequence[Any]) -> Any:
        assert self.function
        function = functools.partial(self.function, **self.keywords) if self.keywords else self.function
        if self.wrapper is None:
            return function(*values)
        return self.wrapper(function, values, *[self.wrt] * (self.wrt is not None))

    def arguments(self, inputs: Inputs) -> list[Any]:
        """Copies of the inputs, as the function takes them."""
        if self.backend:
            return [convert(x, self.backend, self.device) for x in inputs.arrays]
        return list(map(_copy, inputs.given))

    def apply(self, values: Sequence[Any]) -> Any:
        """The function's own result in this process."""
        wide = any(str(getattr(x, "dtype", "")) in ("float64", "complex128") for x in values)
        with np.errstate(all="ignore"), _eager(self.backend), sixty_four_bits(wide):
            return self._apply(values)

    def call(self, inputs: Inputs) -> Any:
        with _eager(self.backend):
            return self.apply(self.arguments(inputs))

    def run(self, inputs: Inputs) -> Outcome:
        """Whatever the side raises becomes the outcome."""
        if self.build:
            outcome = self.build.run(self, inputs.arrays)
            return outcome if outcome.value is None else Outcome(outcome.value, outputs={"": outcome.value})
        if self.function is None and self.pick is None:
            return Outcome(self.result)
        try:
            result = self.call(inputs) if self.function else self.nested
        except Exception as error:
            return Outcome.read(frameworks.failure(error, spelled=bool(self.source)))
        try:
            # A side may hand back the same buffer on every call.
            if self.pick is None:
                return Outcome(read_result(result, inputs.bits).copy())
            found = {path: read_result(each, inputs.bits).copy() for path, each in outputs_of(result)}
            return Outcome.picked(found, self.pick)
        except UlpscopeError as error:
            return Outcome(None, "raised", f"its result is not one array: {error}")


def joined(values: Sequence[Array]) -> Array:
    """Several outputs as one array. Integers beside floats are left out, as no tolerance is for them."""
    kept = [x for x in values if not is_integer(x.dtype)] or list(values)
    if len(kept) == 1:
        return kept[0]
    mixed = len({x.dtype for x in kept}) > 1 and not is_integer(kept[0].dtype)
    return np.concatenate([(x.astype(np.float32) if mixed and x.itemsize < 4 else x).ravel() for x in kept])


def _eager(backend: str | None) -> contextlib.AbstractContextManager[Any]:
    """Paddle's tests leave the process in static-graph mode, where operators return no values."""
    if backend == "paddle" and not library("paddle").in_dynamic_mode():
        return library("paddle").base.dygraph.guard()
    return contextlib.nullcontext()


def read_result(result: Any, bits: np.dtype | None) -> Array:
    if np.ma.is_masked(result):
        raise UlpscopeError("Masked elements cannot be judged. Fill the mask first.")
    with ieee():
        return to_array(result, bits)
