"""The scorecard's operators, and the sound implementations of each."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional as F

from ulpscope._operators.lookup import find
from ulpscope._sides.resolve import resolve
from ulpscope._sides.side import convert, library, read_result

Kernel = Callable[..., Any]
Sampler = Callable[[np.random.Generator], np.ndarray]
LIBRARIES = ("numpy", "scipy", "paddle", "jax", "onnxruntime")
EPS = 1e-5


def normal(*shape: int, scale: float = 1, mean: float = 0) -> Sampler:
    return lambda rng: rng.normal(mean, scale, shape)


def uniform(*shape: int, low: float = 0, high: float = 1) -> Sampler:
    return lambda rng: rng.uniform(low, high, shape)


def covariance(rng: np.random.Generator) -> np.ndarray:
    x = rng.standard_normal((8, 24))
    return x @ x.T / 24


@dataclass(frozen=True)
class Family:
    op: str
    # A star marks a cell that is calibrated without op=.
    dtypes: str
    inputs: Sequence[Sampler]
    kernel: Kernel
    # The same from torch's eager steps, each rounded to the inputs' dtype.
    baseline: Kernel
    params: Mapping[str, Any] = field(default_factory=dict)
    # For libraries that the catalogue has no spelling for.
    spellings: Mapping[str, str] = field(default_factory=dict)


def softmax(x: Any) -> Any:
    powers = (x - x.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


def logsumexp(x: Any) -> Any:
    peak = x.amax(-1)
    return peak + (x - peak[..., None]).exp().sum(-1).log()


def mean(x: Any) -> Any:
    return x.mean(-1, keepdim=True)


def centred(x: Any) -> Any:
    return x - mean(x)


def variance(x: Any) -> Any:
    return mean(centred(x) ** 2)


def logits(q: Any, k: Any, diagonal: int = 0, fill: float = -math.inf) -> Any:
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    return scores.masked_fill(~torch.ones_like(scores, dtype=torch.bool).tril(diagonal), fill)


def columns(x: Any, w: Any, product: Kernel = torch.matmul) -> Any:
    """A padded 3x3 convolution as a matrix product."""
    return product(w.flatten(1), F.unfold(x, 3, padding=1)[0]).reshape(1, len(w), *x.shape[2:])


def picked(x: Any, target: Any) -> Any:
    return x.gather(1, target[:, None])[:, 0]


def in_blocks(x: Any, block: int) -> Any:
    return F.pad(x, (0, -x.shape[-1] % block)).unflatten(-1, (-1, block))


def blocked_cumsum(x: Any) -> Any:
    blocks = in_blocks(x, 32).cumsum(-1)
    return (blocks + F.pad(blocks[..., :-1, -1], (1, 0)).cumsum(-1)[..., None]).flatten(-2)[: len(x)]


def taylor_exp(x: Any, terms: int = 18, squarings: int = 3) -> Any:
    x, eye = x / 2**squarings, torch.eye(len(x), dtype=x.dtype)
    y = eye
    for n in range(terms, 0, -1):
        y = eye + x @ y / n
    return torch.linalg.matrix_power(y, 2**squarings)


def outer_cholesky(x: Any, root: Kernel = torch.sqrt, keep: Kernel = torch.clone) -> Any:
    lower = torch.zeros_like(x)
    for j in range(len(x)):
        lower[j:, j] = x[j:, j] / root(x[j, j])
        x = keep(x - torch.outer(lower[:, j], lower[:, j]))
    return lower


def _by_qr(a: Any, b: Any) -> Any:
    q, r = torch.linalg.qr(a)
    return torch.linalg.solve_triangular(r, q.mT @ b, upper=True)


_LAST = {"axis": -1}
_RMS = "x / {0}.sqrt({0}.mean(x * x, -1, keepdims=True) + eps) * weight"
FAMILIES = (
    Family(
        "exp",
        "float64 float32 bfloat16",
        [normal(128, scale=2)],
        torch.exp,
        lambda x: (x / 2).exp().square(),
    ),
    Family(
        "tanh",
        "float32 float16*",
        [normal(256, scale=2)],
        torch.tanh,
        lambda x: x.sign() * -(m := (-2 * x.abs()).expm1()) / (m + 2),
    ),
    Family(
        "gelu",
        "float32 bfloat16",
        [normal(256)],
        F.gelu,
        lambda x: x * torch.erfc(x * -math.sqrt(0.5)) / 2,
    ),
    Family(
        "silu",
        "float32* float16",
        [normal(256, scale=2)],
        F.silu,
        lambda x: x * x.sigmoid(),
        spellings={"scipy": "x * scipy.special.expit(x)", "onnxruntime": "s = Sigmoid(x) out = Mul(x, s)"},
    ),
    Family(
        "erf",
        "float64* float32",
        [normal(128)],
        torch.erf,
        lambda x: torch.where(x.abs() < 0.5, x.erf(), x.sign() * (1 - x.abs().erfc())),
    ),
    Family(
        "lgamma",
        "float32",
        [uniform(128, low=3, high=30)],
        torch.lgamma,
        lambda x: (x + 1).lgamma() - x.log(),
    ),
    Family(
        "sum",
        "float64 float32 float16*",
        [normal(4, 512)],
        lambda x: x.sum(-1),
        lambda x: in_blocks(x, 64).sum(-1).sum(-1),
        _LAST,
    ),
    Family(
        "var",
        "float64* float32 bfloat16",
        [normal(4, 128, mean=3)],
        lambda x: x.var(-1, correction=0),
        lambda x: variance(x)[:, 0],
        _LAST,
    ),
    Family(
        "logsumexp",
        "float32* float16",
        [normal(4, 128, scale=3)],
        lambda x: x.logsumexp(-1),
        logsumexp,
        _LAST,
    ),
    Family("cumsum", "float64 float32* bfloat16", [normal(256)], lambda x: x.cumsum(-1), blocked_cumsum),
    Family(
        "matmul",
        "float64 float32 float16 bfloat16*",
        [normal(8, 128), normal(128, 8)],
        torch.matmul,
        lambda x, y: (x[:, :, None] * y).sum(1),
    ),
    Family(
        "conv2d",
        "float32 float16* bfloat16",
        [normal(1, 8, 6, 6), normal(4, 8, 3, 3, scale=0.1)],
        partial(F.conv2d, padding=1),
        columns,
        {"padding": 1},
    ),
    Family(
        "softmax",
        "float64 float32* float16 bfloat16",
        [normal(2, 128, scale=2)],
        lambda x: x.softmax(-1),
        softmax,
    ),
    Family(
        "layer_norm",
        "float32 float16* bfloat16",
        [normal(2, 128, mean=0.5), normal(128, scale=0.1, mean=1), normal(128, scale=0.1)],
        lambda x, w, b: F.layer_norm(x, w.shape, w, b, EPS),
        lambda x, w, b: centred(x) / (variance(x) + EPS).sqrt() * w + b,
    ),
    Family(
        "rms_norm",
        "float32 bfloat16",
        [normal(2, 128), normal(128, scale=0.1, mean=1)],
        lambda x, w: F.rms_norm(x, w.shape, w, EPS),
        lambda x, w: x * (mean(x * x) + EPS).rsqrt() * w,
        spellings={
            "numpy": _RMS.format("numpy"),
            "jax": _RMS.format("jax.numpy"),
            "paddle": "x * paddle.rsqrt(paddle.mean(x * x, -1, True) + eps) * weight",
            "onnxruntime": "out = SimplifiedLayerNormalization<axis=-1, epsilon=0.00001>(x, weight)",
        },
    ),
    Family(
        "attention",
        "float32 float16 bfloat16*",
        [normal(1, 1, 16, 16)] * 3,
        partial(F.scaled_dot_product_attention, is_causal=True),
        lambda q, k, v: logits(q, k).softmax(-1) @ v,
        {"causal": True},
    ),
    Family(
        "cross_entropy",
        "float32 bfloat16",
        [normal(8, 64, scale=2), lambda rng: rng.integers(0, 64, 8)],
        F.cross_entropy,
        lambda x, target: (logsumexp(x) - picked(x, target)).mean(),
        spellings={
            "scipy": "-scipy.special.log_softmax(x, -1)[range(len(x)), target].mean()",
            "jax": "-jax.numpy.take_along_axis(jax.nn.log_softmax(x), target[:, None], 1).mean()",
            "onnxruntime": "out = SoftmaxCrossEntropyLoss(x, target)",
        },
    ),
    Family(
        "rfft",
        "float64 float32*",
        [normal(128)],
        torch.fft.rfft,
        lambda x: torch.fft.fft(torch.complex(x, 0 * x))[: len(x) // 2 + 1],
    ),
    Family(
        "solve",
        "float64 float32*",
        [lambda rng: rng.standard_normal((8, 8)) + 8 * np.eye(8), normal(8, 2)],
        torch.linalg.solve,
        _by_qr,
    ),
    Family("cholesky", "float32", [covariance], torch.linalg.cholesky, outer_cholesky),
    Family("matrix_exp", "float64", [uniform(5, 5)], torch.linalg.matrix_exp, taylor_exp),
)


def on_tensors(kernel: Kernel, backend: str = "torch") -> Kernel:
    bits = np.dtype(ml_dtypes.bfloat16)
    return lambda *arrays: read_result(kernel(*(convert(x, backend) for x in arrays)), bits)


def cast(x: Any, dtype: torch.dtype) -> Any:
    if x.is_complex():
        return x.to(dtype.to_complex())
    return x.to(dtype) if x.is_floating_point() else x


def computed_in(dtype: torch.dtype, kernel: Kernel) -> Kernel:
    def rounded(*tensors: Any) -> Any:
        return cast(kernel(*(cast(x, dtype) for x in tensors)), tensors[0].dtype)

    return rounded


@dataclass(frozen=True)
class Cell:
    family: Family
    dtype: np.dtype
    plain: bool

    @property
    def name(self) -> str:
        return f"{self.family.op} {self.dtype}"

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        arrays = (sample(rng) for sample in self.family.inputs)
        return tuple(x.astype(self.dtype) if x.dtype.kind == "f" else x for x in arrays)

    def spelled(self, backend: str, sample: Sequence[np.ndarray]) -> Kernel | None:
        """That library's call on arrays like `sample`, or None if it has none for them."""
        op = find(self.family.op, dict(self.family.params)).taking(len(sample))
        op = dataclasses.replace(op, spellings={**op.spellings, **self.family.spellings})
        if not op.spelling(backend):
            return None
        side: Any = resolve(backend, op)
        run = side if backend == "onnxruntime" else side.function
        if backend == "paddle":
            run = on_tensors(run, backend)
        elif backend == "jax":
            library("jax").config.update("jax_enable_x64", True)
            run = library("jax").jit(run)
        try:
            result = np.asarray(run(*sample))
        except Exception:
            return None
        kept = sample[0].dtype.name == result.real.dtype.name
        return (lambda *arrays: np.asarray(run(*arrays))) if kept else None

    def expected(self) -> Kernel:
        """What the test compares torch with, as a function of tensors or, for float64, of arrays."""
        if self.dtype != np.float64:
            return computed_in(torch.float64, self.family.kernel)
        sample = self.draw(np.random.default_rng(0))
        return next(filter(None, (self.spelled(backend, sample) for backend in ("numpy", "scipy"))))

    def others(self, libraries: Sequence[str]) -> Iterator[tuple[str, Kernel]]:
        def widened(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            return [x.astype(np.float32) if x.dtype == self.dtype else x for x in arrays]

        sample = self.draw(np.random.default_rng(0))
        for backend in libraries:
            # NumPy has no bfloat16 kernels. It adds up in bfloat16, which is one of the planted bugs.
            native = backend not in ("numpy", "scipy") or self.dtype != ml_dtypes.bfloat16
            if native and (run := self.spelled(backend, sample)):
                yield backend, run
            if self.dtype.itemsize == 2 and (run := self.spelled(backend, widened(sample))):
                yield f"{backend} via float32", lambda *x, run=run: run(*widened(x)).astype(self.dtype)


CELLS = [
    Cell(family, np.dtype(name.rstrip("*")), name.endswith("*"))
    for family in FAMILIES
    for name in family.dtypes.split()
]
