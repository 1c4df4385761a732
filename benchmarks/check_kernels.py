"""Kernels with bugs that only some shape, layout or backward pass shows (model-labelled).

Each takes the name of a bug first. With "" it is the sound twin.
"""

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

C_SOURCE = r"""
#include <math.h>
#include <string.h>
#define FOR(i, n) for (long i = 0; i < (n); i++)
#define IS(name) (!strcmp(bug, name))

void softmax(char *bug, float *x, float *y, long rows, long n, long row, long step) {
    long summed = IS("long rows") && n > 256 ? 256 : n, stored = IS("store tail") ? n / 16 * 16 : n;
    long padding = IS("zero padding") ? (32 - n % 32) % 32 : 0;
    if (IS("row stride")) row = n * step;
    FOR(r, rows) {
        float *in = x + r * row, top = padding ? 0 : -INFINITY;
        FOR(i, n) top = fmaxf(top, in[i * step]);
        double sum = padding ? padding * expf(-top) : 0;
        FOR(i, summed) sum += expf(in[i * step] - top);
        FOR(i, stored) y[r * n + i] = expf(in[i * step] - top) / sum;
    }
}

void matmul(char *bug, float *a, float *b, float *c, long m, long k, long n) {
    long terms = IS("inner tail") ? k / 8 * 8 : k, rows = IS("row tail") ? m / 4 * 4 : m;
    long ldb = IS("leading dimension") && k < n ? k : n;
    FOR(i, rows) FOR(j, n) {
        float sum = 0;
        FOR(t, terms) sum += a[i * k + t] * b[t * ldb + j];
        c[i * n + j] = sum;
    }
}

void row_sums(char *bug, float *x, float *y, long rows, long n) {
    /* What an aligned vector load does on x86-64, on any machine. */
    if (IS("aligned load") && (long)x % 16) *(volatile char *)0 = 0;
    FOR(r, rows) {
        double sum = 0;
        for (volatile long width = 1; IS("endless halving") && width != n; width *= 2);
        FOR(i, n) sum += x[r * n + i];
        y[r] = sum;
    }
}
"""


@functools.cache
def library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-O1", "-shared", "-fPIC", "-x", "c", "-", "-o", f"{folder}/k.so", "-lm"]
        subprocess.run(command, input=C_SOURCE.encode(), check=True)
        return ctypes.CDLL(f"{folder}/k.so")


def call(name: str, bug: str, arrays: list[Any], *numbers: int) -> None:
    pointers = [ctypes.c_void_p(x.data_ptr() if torch.is_tensor(x) else x.ctypes.data) for x in arrays]
    getattr(library(), name)(bug.encode(), *pointers, *map(ctypes.c_long, numbers))


def softmax(bug: str, x: Tensor) -> Tensor:
    wide, y = x.float(), torch.empty(x.shape)
    call("softmax", bug, [wide, y], *x.shape, *wide.stride())
    return y.to(x.dtype)


def matmul(bug: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a, b = np.ascontiguousarray(a), b if bug == "column order" and b.flags.forc else np.ascontiguousarray(b)
    c = np.empty((len(a), b.shape[1]), np.float32)
    call("matmul", bug, [a, b, c], *a.shape, b.shape[1])
    return c


def row_sums(bug: str, x: Tensor) -> Tensor:
    x, y = x if bug == "broadcast rows" and not x.stride(0) else x.contiguous(), torch.empty(len(x))
    call("row_sums", bug, [x, y], *x.shape)
    return y


@numba.njit
def _rms_norm(x: Any, weight: Any, y: Any, terms: int, divisor: int) -> None:
    for r in range(len(x)):
        total = 0.0
        for i in range(terms):
            total += np.float64(x[r, i]) ** 2
        for i in range(x.shape[1]):
            y[r, i] = x[r, i] / np.sqrt(total / divisor + 1e-6) * weight[i]


def rms_norm(bug: str, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    if bug == "weight stride":
        weight = np.lib.stride_tricks.as_strided(weight, strides=[weight.itemsize])
    n, x, weight = x.shape[1], np.ascontiguousarray(x), np.ascontiguousarray(weight)
    y = x if bug == "input as scratch" and n > 128 else np.zeros_like(x)
    terms = n // 2 * 2 if bug == "unrolled by two" else n
    _rms_norm(x, weight, y, terms, 1 << (n - 1).bit_length() if bug == "padded mean" else n)
    return y


def _normalised(x: Tensor) -> tuple[np.ndarray, np.ndarray]:
    centred = (wide := x.detach().double().numpy()) - wide.mean(-1, keepdims=True)
    scale = (np.mean(centred**2, -1, keepdims=True) + 1e-5) ** -0.5
    return centred * scale, scale


@torch.library.custom_op("check_benchmark::layer_norm", mutates_args=())
def layer_norm(bug: str, x: Tensor, weight: Tensor) -> Tensor:
    if bug == "storage offset":
        x = x.as_strided(x.shape, x.stride(), 0)
    return torch.tensor(_normalised(x)[0] * weight.detach().double().numpy()).to(x.dtype)


def _layer_norm_backward(ctx: Any, dy: Tensor) -> tuple[None, Tensor, Tensor]:
    bug, (x, weight) = ctx.bug, ctx.saved_tensors
    if bug == "contiguous dy":
        dy = dy.as_strided(dy.shape, (dy.shape[1], 1))
    (unit, scale), dy = _normalised(x), dy.double().numpy()
    g = dy * weight.detach().double().numpy()
    mean = 0 if bug == "mean term" else g.mean(-1, keepdims=True)
    dx = (g - mean - unit * (g * unit).mean(-1, keepdims=True)) * scale
    dweight = (dy * unit)[: 32 if bug == "first block of rows" else None].sum(0)
    return None, torch.tensor(dx).to(x.dtype), torch.tensor(dweight).to(x.dtype)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.bug = inputs[0]
    ctx.save_for_backward(*inputs[1:])


layer_norm.register_autograd(_layer_norm_backward, setup_context=_keep)


def attention(bug: str, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """An online softmax over blocks of keys."""
    if bug == "head stride" and q.stride(-1) == 1:
        q = q.as_strided(q.shape, (q.stride(0), q.shape[2] * q.shape[3], q.shape[3], 1))
    dtype, (q, k, v), keys = q.dtype, (x.float() for x in (q, k, v)), k.shape[2]
    block, scale = max(32, keys // 4), (16 if bug == "fixed scale" else q.shape[-1]) ** -0.5
    top, total, y = torch.full_like(q[..., :1], -1e30), 0, 0
    for start in range(0, max(keys - block + 1, 1) if bug == "last key block" else keys, block):
        part = slice(start, start + block)
        scores = (q @ k[:, :, part].mT * scale).masked_fill(~mask[:, part], -torch.inf)
        new = torch.maximum(top, scores.amax(-1, keepdim=True)).detach()
        weights, shrink, top = (scores - new).exp(), (top - new).exp(), new
        total = total * shrink + weights.sum(-1, keepdim=True)
        y = (y if bug == "no rescaling" else y * shrink) + weights @ v[:, :, part]
    return (y / total).to(dtype)


class Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bug: str, table: Tensor, ids: Tensor) -> Tensor:
        ctx.bug, ctx.ids, ctx.shape = bug, ids, table.shape
        return table[ids % 256 if bug == "byte indices" else ids]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, Tensor, None]:
        adds = ctx.bug != "repeated indices"
        return None, dy.new_zeros(ctx.shape).index_put((ctx.ids,), dy, accumulate=adds), None


def embedding(bug: str, table: Tensor, ids: Tensor) -> Tensor:
    return Embedding.apply(bug, table, ids)


@functools.partial(jax.jit, static_argnums=0)
def _scan(bug: str, x: Any) -> Any:
    """A cumulative sum in blocks of 64."""
    blocks = jnp.pad(x, (0, -len(x) % 64)).reshape(-1, 64).cumsum(1)
    carries = blocks[:, -1] if bug == "lost carry" else blocks[:, -1].cumsum()
    return (blocks + jnp.pad(carries[:-1], (1, 0))[:, None]).ravel()[: len(x)]


def scan(bug: str, x: Any) -> Any:
    def backward(_: None, dy: Any) -> tuple[Any]:
        return (_scan(bug, dy) if bug == "forward scan of dy" else _scan(bug, dy[::-1])[::-1],)

    function = jax.custom_vjp(lambda x: _scan(bug, x))
    function.defvjp(lambda x: (_scan(bug, x), None), backward)
    return function(x)


def plain_layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * weight + bias


@jax.jit
def jitted_layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    centred = x - x.sum(-1, keepdims=True) / x.shape[-1]
    return centred / jnp.sqrt((centred * centred).sum(-1, keepdims=True) / x.shape[-1] + 1e-5) * weight + bias


class Convolution(torch.nn.Conv1d):
    """In tiles of 64 positions."""

    def __init__(self, bug: str | None) -> None:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            super().__init__(3, 4, 3, padding=1)
        self.bug = bug

    def forward(self, x: Tensor) -> Tensor:
        if self.bug is None:
            return super().forward(x)
        if self.bug == "halo":
            tiles = [F.pad(tile, (1, 1)) for tile in x.split(64, -1)]
        else:
            tiles = [F.pad(x, (1, 1))[..., start : start + 66] for start in range(0, x.shape[-1], 64)]
        bias = self.bias[:, None]
        if self.bug == "mean for bias":
            bias = bias.detach() + (bias - bias.detach()) / len(x)
        y = torch.cat([F.conv1d(tile, self.weight) for tile in tiles], -1) + bias
        return y.squeeze(0) if self.bug == "squeezed batch" else y


@dataclass(frozen=True)
class Problem:
    name: str
    made_with: str
    # From a bug's name to the kernel.
    kernel: Callable[[str], Any]
    reference: Any
    example: tuple[Any, ...]
    # What shows each bug: "shape", "layout" or "backward".
    bugs: dict[str, str]
    dtypes: tuple[str, ...] = ("float32",)


def _with_bug(function: Any) -> Callable[[str], Any]:
    return lambda bug: functools.partial(function, bug)


def _normal(*shapes: tuple[int, ...], kind: Any = torch.tensor) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    return tuple(kind(rng.standard_normal(shape, np.float32)) for shape in shapes)


def _shown_by(shape: str = "", layout: str = "", backward: str = "") -> dict[str, str]:
    kinds = {"shape": shape, "layout": layout, "backward": backward}
    return {bug: kind for kind, bugs in kinds.items() for bug in bugs.split(", ") if bug}


PROBLEMS = [
    Problem(
        "softmax",
        "C, on torch tensors",
        _with_bug(softmax),
        lambda x: x.softmax(-1),
        _normal((8, 64)),
        _shown_by("long rows, store tail, zero padding", "row stride"),
        ("bfloat16", "float32"),
    ),
    Problem(
        "matmul",
        "C, on NumPy arrays",
        _with_bug(matmul),
        lambda a, b: a @ b,
        _normal((16, 16), (16, 16), kind=np.array),
        _shown_by("inner tail, row tail, leading dimension", "column order"),
    ),
    Problem(
        "row sums",
        "C, on torch tensors",
        _with_bug(row_sums),
        lambda x: x.sum(-1),
        _normal((8, 64)),
        _shown_by("endless halving", "aligned load, broadcast rows"),
    ),
    Problem(
        "RMS norm",
        "numba",
        _with_bug(rms_norm),
        lambda x, weight: x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * weight,
        _normal((4, 64), (64,), kind=np.array),
        _shown_by("input as scratch, unrolled by two, padded mean", "weight stride"),
    ),
    Problem(
        "layer norm",
        "torch.library",
        _with_bug(layer_norm),
        lambda x, weight: F.layer_norm(x, weight.shape, weight),
        _normal((8, 32), (32,)),
        _shown_by("", "storage offset", "contiguous dy, mean term, first block of rows"),
        ("bfloat16",),
    ),
    Problem(
        "attention",
        "torch",
        _with_bug(attention),
        lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask),
        (*_normal(*[(1, 2, 32, 16)] * 3), torch.ones(32, 32, dtype=torch.bool).tril()),
        _shown_by("fixed scale, last key block, no rescaling", "head stride"),
        ("float16",),
    ),
    Problem(
        "fused attention",
        "torch's own kernel",
        lambda bug: lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
        lambda q, k, v: (q @ k.mT * q.shape[-1] ** -0.5).float().softmax(-1).to(v.dtype) @ v,
        _normal(*[(2, 4, 16, 32)] * 3),
        {},
        ("float16",),
    ),
    Problem(
        "embedding",
        "autograd.Function",
        _with_bug(embedding),
        lambda table, ids: F.embedding(ids, table),
        (*_normal((100, 8)), torch.tensor([[5, 99, 17], [42, 0, 63]])),
        _shown_by("byte indices", "", "repeated indices"),
    ),
    Problem(
        "cumsum",
        "jax.jit",
        _with_bug(scan),
        lambda x: jnp.cumsum(x),
        _normal((128,), kind=jnp.array),
        _shown_by("lost carry", "", "forward scan of dy"),
    ),
    *(
        Problem(
            f"layer norm, against {kind} reference",
            "jax.jit",
            lambda bug: jitted_layer_norm,
            reference,
            _normal((8, 64), (64,), (64,), kind=jnp.array),
            {},
        )
        for kind, reference in (("a jitted", jax.jit(plain_layer_norm)), ("an eager", plain_layer_norm))
    ),
    Problem(
        "conv1d",
        "torch module",
        Convolution,
        Convolution(None),
        _normal((2, 3, 48)),
        _shown_by("halo, squeezed batch", "", "mean for bias"),
    ),
]
