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
    worst: float
    typical: float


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


def error_sizes(actual: Any, expected: Any, noise: Any) -> Any:
    """The worst error and the root mean square, in units of noise."""
    with np.errstate(all="ignore"):
        is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        errors = np.where(is_same, 0, np.abs(actual * 1.0 - expected) / noise)
        errors = np.where(np.isnan(errors), np.inf, errors)
        return float(errors.max()), float(np.sqrt(np.mean(errors * errors)))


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
    for output in case.outputs:
        arguments = stored_arguments(case, stored, make_tensor)
        before = {i: as_numbers(x) for i, x in enumerate(arguments) if i not in case.writable}
        actual, expected = as_numbers(getattr(output, role)(*arguments)), stored[output.key]
        assert actual.shape == expected.shape, f"the result has shape {actual.shape}, not {expected.shape}"
        for i, x in before.items():
            np.testing.assert_array_equal(as_numbers(arguments[i]), x, f"input {i} is overwritten")
        worst, typical = error_sizes(actual, expected, stored[f"{output.key}_noise"])
        assert worst <= output.worst, f"an error is {worst:.3g} times the noise; the limit is {output.worst}"
        assert typical <= output.typical, f"errors are typically {typical:.3g} times the noise"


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
