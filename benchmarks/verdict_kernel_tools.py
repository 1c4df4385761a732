"""Turns the verdict scorecard's NumPy and C bodies into black boxes, and holds what those bodies share."""

import ctypes
import inspect
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from verdict_problems import Problem

Array = np.ndarray
Rounding = Callable[[Array], Array]
BlackBox = Callable[..., Tensor]
LOG2_E = 1.4426950408889634
NUMPY_DTYPES = {
    torch.float64: np.float64,
    torch.float32: np.float32,
    torch.float16: np.float16,
    torch.bfloat16: ml_dtypes.bfloat16,
}
# Every C kernel is `void name(inputs..., float *y, int m, int n, int k)`. The result has m rows of n, and
# k is the length of the first input's rows.
C_HEADER = "#include <math.h>\n#include <string.h>\n#define FOR(i, n) for (int i = 0; i < (n); i++)\n"


@dataclass(frozen=True)
class Kernel:
    name: str
    # "sound", or the kind of bug: "logic" or "precision".
    label: str
    problem: Problem
    # A NumPy function, or the statements of a C function.
    body: Callable[..., Any] | str
    # If one edit of the reference gives this kernel, a pattern that a right name for that edit contains.
    edit: str = ""
    # The NumPy body is registered with torch.library.
    operator: bool = False
    # The body is a function of tensors.
    tensors: bool = False
    # What a low-bit kernel declares as `precision=`.
    precision: str = ""
    # The sound kernel that a faulty low-bit kernel differs from by its bug alone.
    twin: "Kernel | None" = None


@dataclass
class Kernels:
    """One file's kernels."""

    all: list[Kernel] = field(default_factory=list)

    def numpy(self, label: str, problem: Problem, **options: Any) -> Callable[[Any], None]:
        return lambda body: self.all.append(Kernel(body.__name__, label, problem, body, **options))

    def c(self, name: str, label: str, problem: Problem, body: str, edit: str = "") -> None:
        self.all.append(Kernel(name, label, problem, body, edit))

    def low_bit(self, name: str, precision: str, problem: Problem, body: Any, **options: Any) -> Kernel:
        self.all.append(Kernel(name, "sound", problem, body, precision=precision, **options))
        return self.all[-1]

    def fault(self, name: str, kind: tuple[str, str], twin: Kernel, body: Any) -> None:
        """`kind` is the label and the edit's pattern."""
        label, edit = kind
        self.all.append(
            replace(twin, name=f"{twin.name}_{name}", label=label, edit=edit, body=body, twin=twin)
        )


def black_boxes(kernels: Sequence[Kernel], shapes: Sequence[torch.Size]) -> list[BlackBox]:
    """A function of tensors for each kernel. `shapes` are those of the results."""
    library = compile_c([kernel for kernel in kernels if isinstance(kernel.body, str)])
    boxes = []
    for kernel, shape in zip(kernels, shapes, strict=True):
        if isinstance(kernel.body, str):
            box = through_ctypes(kernel, library[kernel.name], shape)
        elif kernel.tensors:
            box = through_torch(kernel)
        else:
            box = through_operator(kernel) if kernel.operator else through_numpy(kernel)
        box.__name__ = box.__qualname__ = "kernel"
        box.__signature__ = inspect.signature(kernel.problem.reference)
        boxes.append(box)
    return boxes


def parameters(kernel: Kernel) -> list[str]:
    return list(inspect.signature(kernel.problem.reference).parameters)


def compile_c(kernels: Sequence[Kernel]) -> ctypes.CDLL:
    source = C_HEADER
    for kernel in kernels:
        pointers = ", ".join(f"const float *{name}" for name in parameters(kernel))
        source += f"void {kernel.name}({pointers}, float *y, int m, int n, int k) {{{kernel.body}}}\n"
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder) / "kernels.so")
        command = ["gcc", "-O1", "-shared", "-fPIC", "-x", "c", "-", "-o", library, "-lm"]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(library)


def through_ctypes(kernel: Kernel, function: Any, shape: torch.Size) -> Any:
    """Trusts its inputs' dtypes and shapes, as a kernel's launcher does."""

    def launch(*inputs: Tensor) -> Tensor:
        dense = [x.float().contiguous() for x in inputs]
        y = torch.zeros(shape, dtype=torch.float32)
        pointers = [ctypes.c_void_p(x.data_ptr()) for x in (*dense, y)]
        function(*pointers, y.numel() // shape[-1], shape[-1], dense[0].shape[-1])
        return y.to(inputs[kernel.problem.result_like].dtype)

    return launch


def through_numpy(kernel: Kernel) -> Any:
    """The body gets float32 arrays. By naming them it can ask for more.

    `store` rounds to the result's format, `half` to that format if it has 16 bits and else to bfloat16, and
    `memory` holds each input's elements as a kernel that ignores strides would read them.
    """
    wanted = inspect.signature(kernel.body).parameters

    def launch(*inputs: Tensor) -> Tensor:
        dtype = inputs[kernel.problem.result_like].dtype
        extras: dict[str, Any] = {}
        if "store" in wanted:
            extras["store"] = rounding(dtype)
        if "half" in wanted:
            extras["half"] = rounding(dtype if dtype.itemsize == 2 else torch.bfloat16)
        if "memory" in wanted:
            extras["memory"] = [x.as_strided([x.numel()], [1]).view(x.shape).float().numpy() for x in inputs]
        with np.errstate(all="ignore"):
            y = kernel.body(*(x.detach().float().numpy() for x in inputs), **extras)
        return torch.from_numpy(np.ascontiguousarray(y)).to(dtype)

    return launch


def through_torch(kernel: Kernel) -> Any:
    return lambda *inputs: kernel.body(*inputs).to(inputs[kernel.problem.result_like].dtype)


def through_operator(kernel: Kernel) -> Any:
    schema = f"({', '.join(f'Tensor {name}' for name in parameters(kernel))}) -> Tensor"
    operator = torch.library.custom_op(
        f"verdicts::{kernel.name}", through_numpy(kernel), mutates_args=(), schema=schema
    )
    return lambda *inputs: operator(*inputs)


def rounding(dtype: torch.dtype) -> Rounding:
    return lambda x: np.asarray(x).astype(NUMPY_DTYPES[dtype]).astype(np.float32)


def keep_bits(x: Array, bits: int) -> Array:
    """Truncate float32 to that many bits of mantissa."""
    mask = np.uint32(0xFFFFFFFF ^ ((1 << (23 - bits)) - 1))
    return (np.ascontiguousarray(x, np.float32).view(np.uint32) & mask).view(np.float32)


def tiles(n: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, n)) for start in range(0, n, size)]


def row_sum(x: Array) -> Array:
    return x.sum(-1, keepdims=True)


def row_mean(x: Array) -> Array:
    return x.mean(-1, keepdims=True)


def row_max(x: Array) -> Array:
    return x.max(-1, keepdims=True)


def running_sums(x: Array, rounded: Rounding) -> Array:
    """Left to right along the last axis, in an accumulator that is rounded after each term."""
    sums, total = np.empty_like(x), np.float32(0)
    for j in range(x.shape[-1]):
        sums[..., j] = total = rounded(total + x[..., j])
    return sums


def pad_to(x: Array, multiple: int, axis: int = -1) -> Array:
    """With zeros, as a masked load does by default."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return np.pad(x, widths)


def softmax(x: Array) -> Array:
    e = np.exp(x - row_max(x))
    return e / row_sum(e)


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def scores(q: Array, k: Array) -> Array:
    return q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5


def causal(s: Array, diagonal: int = 0) -> Array:
    return np.where(np.tri(*s.shape[-2:], diagonal, dtype=bool), s, -np.inf)


def pick(x: Array, labels: Array) -> Array:
    return x[np.arange(len(x)), labels.astype(int)]


def rotate(x: Array, angle: Array) -> Array:
    first, second = np.split(x, 2, -1)
    cos, sin = np.cos(angle), np.sin(angle)
    return np.concatenate((first * cos - second * sin, second * cos + first * sin), -1)


def angles(x: Array, base: float = 10000.0) -> Array:
    length, width = x.shape[-2:]
    frequency = (base ** (-np.arange(0, width, 2) / width)).astype(np.float32)
    return np.arange(length, dtype=np.float32)[:, None] * frequency
