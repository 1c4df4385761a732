"""The kinds of side: the exact result, a stored result, and code. `Remote` and `Recorded` extend these."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from ulpscope._arrays.convert import outputs_of
from ulpscope._arrays.formats import Array
from ulpscope._arrays.frameworks import FRAMEWORKS
from ulpscope._arrays.frameworks.base import Framework, adapter_of, gradient
from ulpscope._arrays.on_device import kept_on_device
from ulpscope._common.errors import UlpscopeError
from ulpscope._operators.operator import Operator

from .inputs import Inputs, fresh_options
from .outcome import JOINED, Outcome
from .state import keeping_modules
from .tensors import convert, library, read_result
from .worker.failures import failure
from .worker.server import describe

__all__ = ["JOINED", "Inputs", "Outcome", "Side", "convert", "library", "read_result"]

_FLOAT64 = (np.float64, np.complex128)
_WITH_SETTINGS = [each for each in FRAMEWORKS.values() if type(each).settings is not Framework.settings]


class _Absent:
    """What a side reads as in the fields that belong to other kinds."""

    result: Array | None = None
    function: Callable[..., Any] | None = None
    backend: str | None = None
    device: str = "cpu"
    title: str = ""
    source: str | None = None
    op: Operator | None = None
    wrt: int | None = None
    framework: str = ""
    notes: tuple[str, ...] = ()
    # The environment or the recording, if results do not come from this process.
    build: Any = None


@dataclass(frozen=True, repr=False)
class Side(_Absent):
    """One of the two things that are compared."""

    name: str
    # Where results may be nested, the position of the output that counts, or JOINED.
    pick: int | None = None
    # Ends the label, if that of the other side would be the same.
    suffix: str = field(default="", kw_only=True)

    # Whether it can run on any input.
    reruns = True

    @property
    def is_exact(self) -> bool:
        return isinstance(self, Exact)

    @property
    def version(self) -> str:
        return ""

    @functools.cached_property
    def label(self) -> str:
        return self._described() + self.suffix

    def _described(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"{self.label}, {'run live' if self.reruns else 'not run here'}"

    def run(self, inputs: Inputs) -> Outcome:
        """Whatever the side raises becomes the outcome."""
        return Outcome(None)

    def underlying(self, inputs: Inputs) -> tuple["Side", Inputs]:
        """For a wrapper, the side that it runs and the inputs that the user gave for that."""
        return self, inputs

    def arguments(self, inputs: Inputs) -> list[Any]:
        """Copies of the inputs, as `apply` takes them."""
        raise UlpscopeError(f"{self.label} does not run in this process.")

    def apply(self, values: Sequence[Any]) -> Any:
        """The function's own result."""
        raise UlpscopeError(f"{self.label} does not run in this process.")

    def _copy_of(self, result: Any, bits: np.dtype | None) -> Array:
        return read_result(result, bits).copy()

    def _read(self, result: Any, bits: np.dtype | None) -> Outcome:
        """Copies the result, as a function may return the same buffer on every call."""
        try:
            if self.pick is None:
                return Outcome(self._copy_of(result, bits))
            found = {path: self._copy_of(each, bits) for path, each in outputs_of(result)}
            return Outcome.picked(found, self.pick)
        except UlpscopeError as error:
            return Outcome(None, "raised", f"its result is not one array: {error}")


class Exact(Side):
    """The reference, rounded once. It has no value of its own: whoever holds the reference supplies it."""


@dataclass(frozen=True, repr=False, kw_only=True)
class Stored(Side):
    """A result that was computed elsewhere. `result` is the first array of `nested`."""

    result: Array = field()
    nested: Any = None
    reruns = False

    def run(self, inputs: Inputs) -> Outcome:
        return Outcome(self.result) if self.pick is None else self._read(self.nested, inputs.bits)


@dataclass(frozen=True, repr=False, kw_only=True)
class Computed(Side):
    """A side whose results come from code: the catalogue's call of an operator, or the user's function."""

    # The framework that the inputs are converted to. With None they are passed as given.
    backend: str | None = None
    device: str = "cpu"
    # The name of the user's function, if that has a backend.
    title: str = ""
    # The catalogue's call, as the text of a function `run`.
    source: str | None = None
    op: Operator | None = None
    # If the code is a forward pass to be differentiated, the position of the input.
    wrt: int | None = None

    def about(self) -> Mapping[str, Any]:
        """The backend's "version", the "device_name" and the "machine"."""
        return describe(self.backend or "numpy", self.device)

    def tags(self) -> list[str]:
        """Where it runs, for its label."""
        return []

    @property
    def version(self) -> str:
        return str(self.about()["version"]) if self.backend else ""

    def _described(self) -> str:
        if self.backend is None:
            return self.name
        build, tags = f"{self.backend} {self.version.partition('+')[0]}", self.tags()
        if self.device != "cpu":
            tags.append(self.about().get("device_name") or self.device)
        if tags:
            build += f" ({', '.join(tags)})"
        return f"{self.title} on {build}" if self.title else build

    def __call__(self, *inputs: Any) -> Any:
        if self.function is None and self.op is None:
            raise UlpscopeError(f"{self.name} has no function of its own. Give it as a side, with op=.")
        if (outcome := self.run(Inputs.of(inputs))).value is None:
            raise UlpscopeError(f"{self.label} gave no result; {outcome.status}: {outcome.reason}")
        return outcome.value


def call_by_name(function: Callable[..., Any], names: Sequence[str], /, *values: Any, **rest: Any) -> Any:
    return function(**dict(zip(names, values, strict=True)), **rest)


def signature_of(function: Any) -> inspect.Signature | None:
    """For a module, that of its `forward`. None for a built-in that has none."""
    is_module = any(adapter.is_module(function) for adapter in FRAMEWORKS.values())
    try:
        return inspect.signature(function.forward if is_module else function)
    except (TypeError, ValueError):
        return None


@dataclass(frozen=True, repr=False, kw_only=True)
class Runnable(Computed):
    """Code that can be run on new inputs. `function` always takes the arrays by position."""

    function: Callable[..., Any] | None = None
    # The operator's parameters that the user's function takes.
    keywords: Mapping[str, Any] = field(default_factory=dict, hash=False)
    # Those of the keyword inputs that it was last prepared for; see `Inputs`.
    names: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def is_prepared(self, inputs: Inputs) -> bool:
        return not inputs.names or (self.names == inputs.names and inputs.has_options(self.options))

    def prepared(self, inputs: Inputs) -> Self:
        """The side with the keywords of `inputs` bound, so that it takes their arrays by position."""
        if self.is_prepared(inputs):
            return self
        if self.source or self.names not in ((), inputs.names):
            raise UlpscopeError(
                f"{self.name} takes the arrays ({', '.join(self.names or getattr(self.op, 'inputs', ()))}), "
                f"not ({', '.join(inputs.names)}). Keep the same keys, in the same order, in every draw."
            )
        function = self.function if self.names else self._by_position(inputs)
        return dataclasses.replace(self, function=function, names=inputs.names, options=inputs.options)

    def _by_position(self, inputs: Inputs) -> Callable[..., Any]:
        assert self.function is not None
        if signature := signature_of(self.function):
            given = [*inputs.names, *inputs.options]
            try:
                signature.bind(**dict.fromkeys([*given, *self.keywords]))
            except TypeError as error:
                raise UlpscopeError(
                    f"A dict of inputs is passed as keyword arguments, but {self.name} takes "
                    f"({', '.join(signature.parameters)}) and the dict has ({', '.join(given)}): {error}."
                ) from None
            leading = [p.name for p in signature.parameters.values() if p.kind == p.POSITIONAL_OR_KEYWORD]
            if tuple(leading[: len(inputs.names)]) == inputs.names:
                return self.function
        return functools.partial(call_by_name, self.function, inputs.names)


@dataclass(frozen=True, repr=False, kw_only=True)
class Local(Runnable):
    """A function that runs in this process."""

    # Set by `detect_framework`: whose operations the function is made of, and what else a trial showed.
    framework: str = ""
    # Whose arrays it returns, or "python" for plain numbers.
    gives: str = ""
    notes: tuple[str, ...] = ()
    # What `why_opaque` has found. Copies of the side share it.
    opacities: dict[Any, Any] = field(default_factory=dict, compare=False)
    # torch copies its float64 results, and the large ones stay on their GPU.
    is_promoted: bool = False

    def _copy_of(self, result: Any, bits: np.dtype | None) -> Array:
        torch = FRAMEWORKS["torch"]
        if not (self.is_promoted and torch.owns(result) and torch.storage_of(result)):
            return super()._copy_of(result, bits)
        if (held := kept_on_device(result, np.dtype(float))) is not None:
            return held.copy()
        if not result.is_cpu:
            return super()._copy_of(result, bits)
        return read_result(result.detach().clone(memory_format=library("torch").contiguous_format), bits)

    @property
    def key(self) -> tuple[Any, ...]:
        return id(self.function), self.backend, self.device

    def read_all(self, result: Any, inputs: Inputs) -> Outcome:
        return dataclasses.replace(self, pick=JOINED)._read(result, inputs.bits)

    def __call__(self, *inputs: Any) -> Any:
        return self.call(Inputs.of(inputs))

    def arguments(self, inputs: Inputs) -> list[Any]:
        if not self.is_prepared(inputs):
            raise UlpscopeError("the keyword inputs that are not arrays differ from those of the first draw")
        if self.backend:
            with FRAMEWORKS[self.backend].settings(True, False):
                return inputs.converted(self.backend, self.device)
        return inputs.as_given()

    def apply(self, values: Sequence[Any]) -> Any:
        assert self.function is not None
        function, adapter = self.function, FRAMEWORKS[self.backend or "numpy"]
        if self.keywords or self.options:
            function = functools.partial(function, **self.keywords, **fresh_options(self.options))
        if self.wrt is not None:
            vjp = (adapter_of(values[self.wrt]) or adapter).vjp
            function = functools.partial(gradient, vjp, function, self.wrt)
        has_float64 = any(getattr(getattr(x, "dtype", None), "type", None) in _FLOAT64 for x in values)
        with np.errstate(all="ignore"), contextlib.ExitStack() as stack:
            for each in _WITH_SETTINGS:
                stack.enter_context(each.settings(each is adapter, has_float64))
            return adapter.runner(function, values) if adapter.runner else function(*values)

    def call(self, inputs: Inputs) -> Any:
        """The function's own result on copies of the inputs."""
        side = self.prepared(inputs)
        return side.apply(side.arguments(inputs))

    def run(self, inputs: Inputs) -> Outcome:
        with self.keeping_state():
            try:
                result = self.call(inputs)
            except Exception as error:
                return Outcome.read(failure(error, spelled=bool(self.source)))
            return self._read(result, inputs.bits)

    def keeping_state(self) -> contextlib.AbstractContextManager[None]:
        """Every run belongs in this context, which puts the user's modules back as they were."""
        return keeping_modules(None if self.source else (self.function, self.options))
