"""The code that an exported test holds a copy of. It may use only what `IMPORTS` imports."""

import base64
import io
import os
import subprocess
import sys
import unittest.mock
from typing import Any, NamedTuple

import numpy as np

IMPORTS = ("base64", "io", "os", "subprocess", "sys", "unittest.mock", "numpy as np")


class StoredInput(NamedTuple):
    """An array of STORED. With `view`, the input has that shape, strides and offset in it."""

    key: str
    dtype: str
    view: Any = None


class StoredOutput(NamedTuple):
    """The functions that compute it, the key of its exact value and noise, and limits in units of noise."""

    kernel: Any
    reference: Any
    key: str
    name: str
    # The most bytes in an element of the kernel's result.
    itemsize: int
    worst: float
    typical: float
    bias: float


class StoredCase(NamedTuple):
    inputs: Any
    outputs: Any
    # The positions of the inputs that may be written to.
    writable: Any = ()
    # What the case guards against besides wrong values: "crashed", "hung", "unwritten" or "varies".
    guards: str = ""


def read_stored(text: str) -> Any:
    return dict(np.load(io.BytesIO(base64.b64decode(text))))


def as_numbers(x: Any) -> Any:
    """Any tensor as an array of integers, float64 or complex128."""
    if hasattr(x, "detach"):
        x = x.detach().cpu()
        x = np.array(x.tolist()).reshape(tuple(x.shape))
    x = np.asarray(x)
    return x.copy() if x.dtype.kind in "biu" else x.astype("complex128" if x.dtype.kind == "c" else "float64")


def signed_errors(actual: Any, expected: Any, noise: Any) -> Any:
    """In units of noise, and positive away from 0."""
    with np.errstate(all="ignore"):
        is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        errors = np.where(is_same, 0, (actual * 1.0 - expected) / np.where(expected.real < 0, -noise, noise))
        return np.where(np.isfinite(errors), errors, np.inf)


def error_sizes(errors: Any) -> Any:
    """The worst error, the root mean square, and the size of the mean."""
    with np.errstate(all="ignore"):
        sizes = np.abs(errors)
        return float(sizes.max()), float(np.sqrt(np.mean(sizes * sizes))), float(abs(errors.mean()))


def stored_arguments(case: Any, stored: Any, make_tensor: Any) -> Any:
    """Inputs with one key share their memory."""
    arrays = [each for each in case.inputs if isinstance(each, StoredInput)]
    memories, arguments = {each.key: make_tensor(stored[each.key], each.dtype) for each in arrays}, []
    for each in case.inputs:
        x = memories[each.key] if isinstance(each, StoredInput) else each
        if isinstance(each, StoredInput) and each.view:
            shape, strides, offset = each.view
            if isinstance(x, np.ndarray):
                x = np.lib.stride_tricks.as_strided(x[offset:], shape, [n * x.itemsize for n in strides])
            else:
                x = x.as_strided(shape, strides, offset)
        arguments.append(x)
    return arguments


def verify_case(case: Any, role: str, stored: Any, make_tensor: Any) -> None:
    """`role` is "kernel" or "reference"."""
    for output in (each for each in case.outputs if getattr(each, role)):
        arguments = stored_arguments(case, stored, make_tensor)
        before = {i: as_numbers(x) for i, x in enumerate(arguments) if i not in case.writable}
        result, expected, name = getattr(output, role)(*arguments), stored[output.key], output.name
        actual, itemsize = as_numbers(result), getattr(result, "itemsize", 0)
        assert actual.shape == expected.shape, f"{name} has shape {actual.shape}, not {expected.shape}"
        assert role != "kernel" or itemsize <= output.itemsize, f"{name} has the wider dtype {result.dtype}"
        for i, x in before.items():
            np.testing.assert_array_equal(as_numbers(arguments[i]), x, f"input {i} is overwritten")
        errors = signed_errors(actual, expected, stored[f"{output.key}_noise"])
        at = tuple(map(int, np.unravel_index(np.abs(errors).argmax(), errors.shape)))
        kinds, limits = ("worst", "typical", "mean"), (output.worst, output.typical, output.bias)
        for kind, size, limit in zip(kinds, error_sizes(errors), limits, strict=True):
            assert size <= limit, (
                f"the {kind} error of {name} is {size:.3g} times the noise, and the limit is {limit}; "
                f"the worst is at {list(at)}, with {actual[at]} for {expected[at]}"
            )


def spoiled_memory(module: Any) -> Any:
    """A context in which the module's uninitialized arrays hold a value that no result should have."""

    def spoiled(make: Any) -> Any:
        def empty(*arguments: Any, **keywords: Any) -> Any:
            x = make(*arguments, **keywords)
            (x.data if hasattr(x, "detach") else x)[...] = 123
            return x

        return empty

    names = [name for name in ("empty", "empty_like", "new_empty") if hasattr(module, name)]
    return unittest.mock.patch.multiple(module, **{name: spoiled(getattr(module, name)) for name in names})


def verify_unwritten(*arguments: Any) -> None:
    torch = sys.modules.get("torch")
    for module in (np, torch, torch.Tensor) if torch else (np,):
        with spoiled_memory(module):
            verify_case(*arguments)


def verify_apart(name: str, seconds: float) -> None:
    """In a process of its own, since the case has ended one before."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__, name], env=environment, timeout=seconds, check=True)
