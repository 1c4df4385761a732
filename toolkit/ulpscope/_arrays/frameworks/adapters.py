"""Loading a framework, handing it exact bits, and reading what comes back."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import os
import re
import sys
import warnings
from typing import Any

import numpy as np

from .bits import STORAGE, encode

IMPORTS = {
    "numpy": ("numpy",),
    "scipy": ("scipy.linalg", "scipy.special"),
    "onnxruntime": ("onnxruntime", "onnx"),
    "jax": ("jax", "jax.scipy.linalg", "jax.scipy.special"),
    "torch": ("torch",),
    "paddle": ("paddle",),
    "paddlelite": ("paddle", "paddlelite.lite"),
}
_NO_KERNEL = (
    r"not (implemented|registered|supported)|dtype must be|doesn't support|Input dtype|Unsupported dtype"
)
_TOO_OLD = r"module '[\w.]+' has no attribute|unexpected keyword argument"


@functools.lru_cache(None)
def load(backend: str) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No ccache found")
        for module in IMPORTS[backend]:
            importlib.import_module(module)
    return sys.modules[backend]


def version(backend: str) -> str:
    return str(getattr(load(backend), "__version__", None) or importlib.metadata.version(backend))


def device_name(backend: str, device: str) -> str:
    """The model of a CUDA device; nothing for the CPU. A device that is absent raises."""
    if device == "cpu":
        return ""
    framework, index = load(backend), int(device.partition(":")[2] or 0)
    cuda = framework.cuda if backend == "torch" else framework.device.cuda
    if index >= cuda.device_count():
        raise NotImplementedError(f"{backend} finds no CUDA device {index} on this machine")
    return str(cuda.get_device_name(index))


def to_tensor(name: str, raw: Any, backend: str, device: str) -> Any:
    """`raw` holds values of the format `name`, as bits if NumPy lacks it. Nothing is ever cast."""
    if backend not in ("torch", "paddle"):
        if name not in STORAGE:
            return raw
        try:
            return raw.view(getattr(importlib.import_module("ml_dtypes"), name))
        except ImportError:
            raise NotImplementedError(f"NumPy has no {name} without ml_dtypes") from None
    framework = sys.modules[backend]
    device_name(backend, device)
    if backend == "torch":
        tensor = framework.from_numpy(raw)
        return (tensor.view(getattr(framework, name)) if name in STORAGE else tensor).to(device)
    if name in ("uint16", "uint32", "uint64"):
        raise NotImplementedError(f"Paddle has no {name}")
    index = int(device.partition(":")[2] or 0)
    place = framework.CPUPlace() if device == "cpu" else framework.CUDAPlace(index)
    tensor = framework.to_tensor((raw.view("uint16") if name == "bfloat16" else raw).copy("C"), place=place)
    return tensor.view(name) if name.startswith("float8") else tensor


def from_result(result: Any) -> dict[str, Any]:
    torch, paddle = sys.modules.get("torch"), sys.modules.get("paddle")
    if torch and isinstance(result, torch.Tensor):
        name, result = str(result.dtype).split(".")[-1], result.detach().cpu().resolve_conj().resolve_neg()
        return encode(
            name, (result.view(getattr(torch, STORAGE[name])) if name in STORAGE else result).numpy()
        )
    if paddle and isinstance(result, paddle.Tensor):
        return encode(str(result.dtype).split(".")[-1], np.asarray(result.numpy()))
    array = np.asarray(result)
    if np.ma.is_masked(result) or not (array.dtype.kind in "biufc" or array.dtype.name in STORAGE):
        raise TypeError(f"its result is not one array of numbers, but {type(result).__name__}")
    return encode(array.dtype.name, array)


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)


def one_line(text: str) -> str:
    """Short, printable, and without the paths that would name a user."""
    for path in (sys.prefix, os.path.expanduser("~")):
        text = text.replace(path + os.sep, "~" + os.sep) if path.count(os.sep) > 1 or "root" in path else text
    return printable(text.strip()[:300])


def failure(error: BaseException, spelled: bool) -> dict[str, str]:
    """`spelled` says that the call is the catalogue's, so that a name it lacks means another release."""
    lines = [line.strip() for line in str(error).strip().splitlines()] or [""]
    # Paddle can put a C++ traceback before the message.
    line = next((line for line in lines if re.match(r"(\w+Error: )?\([A-Z]\w+\) ", line)), lines[0])
    pattern = f"{_NO_KERNEL}|{_TOO_OLD}" if spelled else _NO_KERNEL
    missing = isinstance(error, NotImplementedError) or re.search(pattern, line, re.I)
    return {
        "status": "unsupported" if missing else "raised",
        "reason": f"{type(error).__name__}: {one_line(line)}",
    }
