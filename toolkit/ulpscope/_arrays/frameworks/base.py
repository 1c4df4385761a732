"""What an adapter provides. The defaults suit a framework that works on NumPy arrays."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.metadata
import sys
import warnings
from typing import Any

import numpy as np

from .bits import is_held_as_bits

ADAPTERS: dict[str, Framework] = {}


def no_vjp(forward: Any, inputs: Any, wrt: Any, dys: Any) -> Any:
    raise NotImplementedError(
        "only torch, Paddle and JAX can differentiate a function; use on('torch', fn), or give a backward "
        "function that takes the inputs and then dy"
    )


def gradient(vjp: Any, forward: Any, index: int, *inputs: Any) -> Any:
    """The gradient for the input at `index`. The last of `inputs` is the output's gradient."""
    (found,) = vjp(lambda *values: [forward(*values)], inputs[:-1], [index], inputs[-1:])
    if found is None:
        raise RuntimeError("it gives no gradient for this input")
    return found


class Framework:
    """Defining a subclass registers it. `runner` and `vjp` stand alone, as generated tests copy them."""

    name = ""
    # Where several frameworks could run an operator, the highest is taken to be the one under test.
    rank = 0
    imports: tuple[str, ...] = ()
    # Its alternative names for pip, and what has to be installed beside it.
    distributions: tuple[str, ...] = ()
    companions: tuple[str, ...] = ()
    # If it cannot share an interpreter with ulpscope, the arguments of `ulpscope env add` that install it.
    own_environment = ""
    # The full names of its classes for tensors and for layers, if it has them.
    tensor_class = ""
    module_class = ""
    optimizer_class = ""
    # The kinds of device that it runs on, besides the CPU.
    accelerators: tuple[str, ...] = ()
    # Whether functions can be given a view with any strides.
    has_views = False
    # runner(forward, arrays) calls a function on NumPy arrays. Without one, functions get `to_tensor`'s.
    runner: Any = None
    # vjp(forward, inputs, wrt, dys) gives the gradient, or None, for the input at each position in `wrt`.
    # `forward` returns a list with one output for each dy.
    vjp: Any = staticmethod(no_vjp)

    def __init_subclass__(cls) -> None:
        ADAPTERS[cls.name] = cls()

    def load(self) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No ccache found")
            for module in self.imports:
                importlib.import_module(module)
        return sys.modules[self.name]

    def version(self) -> str:
        return str(getattr(self.load(), "__version__", None) or importlib.metadata.version(self.name))

    def spelling(self, op: Any) -> str | None:
        """The expression that computes a catalogue operator, if there is one."""
        return op.spelling(self.name)

    def owns(self, value: Any) -> bool:
        return isinstance(value, _loaded_class(self.tensor_class))

    def is_module(self, value: Any) -> bool:
        return issubclass(type(value), _loaded_class(self.module_class))

    def stateful_classes(self) -> tuple[Any, ...]:
        return _loaded_class(self.module_class), _loaded_class(self.optimizer_class)

    def is_stateful(self, value: Any) -> bool:
        return issubclass(type(value), self.stateful_classes())

    def checkpoint(self, tensor: Any, with_values: bool) -> Any:
        """A function that puts back a module's tensor as it is now, and whether it has a gradient."""
        return lambda: None

    def generators(self) -> list[Any]:
        """For each of its global random generators, the functions that get and set its state."""
        return []

    def blas(self) -> str:
        """The name and version of the BLAS that it was built with, or "" if it does not say."""
        config = getattr(getattr(self.load(), "__config__", None), "CONFIG", {})
        blas = config.get("Build Dependencies", {}).get("blas", {})
        return f"{blas.get('name', '')} {blas.get('version', '')}".strip()

    def cuda(self) -> Any:
        """The namespace with `device_count` and `get_device_name`."""
        raise NotImplementedError(f"{self.name} runs only on the CPU")

    def device_name(self, device: str) -> str:
        """The model of a CUDA device, or "" for another. Raises NotImplementedError if it is absent."""
        if not device.startswith("cuda"):
            return ""
        if (index := int(device.partition(":")[2] or 0)) >= self.cuda().device_count():
            raise NotImplementedError(f"{self.name} finds no CUDA device {index} on this machine")
        return str(self.cuda().get_device_name(index))

    def device_of(self, tensor: Any) -> str:
        return "cpu"

    def to_tensor(self, dtype: str, bits: Any, device: str) -> Any:
        """`bits` is an array of `storage(dtype)`. Nothing is ever cast."""
        if not is_held_as_bits(dtype):
            return bits
        try:
            return bits.view(getattr(importlib.import_module("ml_dtypes"), dtype))
        except (ImportError, AttributeError):
            raise NotImplementedError(f"NumPy has no {dtype} without a recent ml_dtypes") from None

    def is_quantised(self, tensor: Any) -> bool:
        """Whether it holds codes and scales, so that no tensor of its kind can be made from other values."""
        return False

    def is_encoded(self, tensor: Any) -> bool:
        """Whether `to_tensor` of its values would be another kind of tensor."""
        return False

    def plain(self, tensor: Any, rounded: bool) -> Any:
        """The values, for `to_bits` to read. Unless `rounded`, quantised ones may need a wider dtype."""
        return tensor

    def dtype_of(self, tensor: Any) -> str:
        return str(tensor.dtype).split(".")[-1]

    def to_bits(self, tensor: Any) -> Any:
        """A NumPy array with the tensor's bits, in any dtype of that width."""
        return tensor.__array__()

    def like(self, tensor: Any, dtype: str, bits: Any) -> Any:
        """A tensor with these bits, on the device of `tensor`."""
        return self.to_tensor(dtype, bits, self.device_of(tensor))

    def copy(self, tensor: Any) -> Any:
        return tensor.copy()

    def storage_of(self, tensor: Any) -> Any:
        """The address of its storage, that storage as a flat tensor, and its strides and offset in there.

        It is None if the framework does not show them.
        """
        return None

    def requires_grad(self, tensor: Any) -> bool:
        return False

    def submodules(self, module: Any) -> Any:
        return module.modules()

    @contextlib.contextmanager
    def swapped(self, modules: Any, tensors: dict[int, Any]) -> Any:
        """A context in which `tensors` replace the parameters with those ids in `modules`."""
        tables = [each._parameters for module in modules for each in self.submodules(module)]
        places = [(table, name, own) for table in tables for name, own in table.items() if id(own) in tensors]
        try:
            for table, name, own in places:
                table[name] = tensors[id(own)]
            yield
        finally:
            for table, name, own in places:
                table[name] = own

    def leaves(self, forward: Any) -> list[Any]:
        """The tensors that the list `forward()` has gradients for, if the framework shows them."""
        return []

    def around(self, function: Any, wrapper: Any) -> Any:
        """A function that calls `wrapper(function, *inputs)`, and can be promoted as `function` can."""
        return functools.partial(wrapper, function)

    def settings(self, is_backend: bool, has_float64: bool) -> Any:
        """A context in which a side's function is called."""
        return contextlib.nullcontext()

    def tensor_code(self, array: str, device: str, dtype: str = "") -> str:
        """Code for a generated test that converts `array`. `dtype` is code for a format that NumPy lacks."""
        return f"{array}.copy()"


def strided(memory: Any, shape: Any, strides: Any, offset: int) -> Any:
    """A view of a flat NumPy array or torch tensor. `strides` and `offset` count elements."""
    if not isinstance(memory, np.ndarray):
        return memory.as_strided(shape, strides, memory.storage_offset() + offset)
    size = memory.itemsize
    return np.ndarray(shape, memory.dtype, memory.view("u1"), offset * size, [n * size for n in strides])


def _loaded_class(path: str) -> Any:
    """An empty tuple, which matches nothing, until someone else imports the framework."""
    module, _, name = path.rpartition(".")
    return getattr(sys.modules.get(module), name, ())


def adapter_of(value: Any) -> Framework | None:
    """The framework whose tensor this is. It is None for a NumPy array."""
    return next((each for each in ADAPTERS.values() if each.tensor_class and each.owns(value)), None)
