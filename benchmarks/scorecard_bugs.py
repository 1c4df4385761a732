"""The scorecard's faulty kernels.

Each takes torch tensors in float32 or wider, and its result is then rounded to the cell's dtype. One that
names `t` gets that dtype.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from scorecard_cells import (
    EPS,
    Kernel,
    centred,
    columns,
    in_blocks,
    logits,
    logsumexp,
    mean,
    outer_cholesky,
    picked,
    softmax,
    taylor_exp,
    variance,
)
from torch.nn import functional as F

LN2 = math.log(2)


def narrow(x: Any, t: torch.dtype) -> Any:
    """As held in a variable too narrow for a kernel of dtype `t`."""
    return x.to({torch.float64: torch.float32, torch.float32: torch.float16}.get(t, t)).to(x.dtype)


def chopped(x: Any, t: torch.dtype) -> Any:
    near = x.to(t)
    return torch.where(near.abs() > x.abs(), near.nextafter(torch.zeros_like(near)), near)


def running(terms: Any, t: torch.dtype) -> Any:
    """Prefix sums along the last axis, in a narrow accumulator."""
    totals = [torch.zeros_like(terms[..., 0])]
    for term in terms.unbind(-1):
        totals.append(narrow(totals[-1] + term, t))
    return torch.stack(totals[1:], -1)


def narrow_sum(terms: Any, t: torch.dtype, block: int = 1) -> Any:
    return running(in_blocks(terms, block).sum(-1), t)[..., -1]


def narrow_product(x: Any, y: Any, t: torch.dtype, block: int = 1) -> Any:
    return narrow_sum(x[..., :, None, :] * y.mT[..., None, :, :], t, block)


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    y = torch.zeros_like(x)
    for c in reversed(coefficients):
        y = y * x + c
    return y


def series_exp(x: Any, degree: int = 14, ln2: float = LN2) -> Any:
    n = (x.double() / LN2).round()
    return (polynomial(x - n * ln2, [1 / math.factorial(k) for k in range(degree + 1)]) * 2**n).to(x.dtype)


def linear_exp(x: Any) -> Any:
    """Schraudolph's, which writes x into the exponent field."""
    n = (x / LN2).floor()
    return (1 + x / LN2 - n) * 2**n


def newton_rsqrt(x: Any, steps: int) -> Any:
    y = (0x5F3759DF - (x.float().view(torch.int32) >> 1)).view(torch.float32).to(x.dtype)
    for _ in range(steps):
        y = y * (1.5 - 0.5 * x * y * y)
    return y


def table(f: Kernel, x: Any, step: float) -> Any:
    left = (x / step).floor() * step
    return torch.lerp(f(left), f(left + step), (x - left) / step)


def stegun_erf(x: Any, p: float = 0.3275911) -> Any:
    s = 1 / (1 + p * x.abs())
    tail = polynomial(s, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    return x.sign() * (1 - tail * (-x * x).exp())


def stirling(x: Any, terms: Sequence[float], constant: float = math.log(2 * math.pi) / 2) -> Any:
    return (x - 0.5) * x.log() - x + constant + polynomial(1 / (x * x), terms) / x


def online(x: Any, rescale: bool) -> tuple[Any, Any]:
    """The peak and the sum of powers, over two blocks."""
    first, second = x.chunk(2, -1)
    early, peak = first.amax(-1, keepdim=True), x.amax(-1, keepdim=True)
    total = (first - early).exp().sum(-1, keepdim=True) * (linear_exp(early - peak) if rescale else 1)
    return peak, total + (second - peak).exp().sum(-1, keepdim=True)


def shares(powers: Any) -> Any:
    return powers / powers.sum(-1, keepdim=True)


def shifted(x: Any) -> Any:
    return x - x.amax(-1, keepdim=True)


def dft(x: Any, twiddle: Kernel = torch.clone, pi: float = math.pi) -> Any:
    n = len(x)
    angles = (torch.outer(torch.arange(n // 2 + 1), torch.arange(n)) % n).double() * (-2 * pi / n)
    return torch.complex(twiddle(angles.cos()) @ x.double(), twiddle(angles.sin()) @ x.double())


def recurrent_dft(x: Any) -> Any:
    n = len(x)
    step = torch.polar(torch.ones(n // 2 + 1), torch.arange(n // 2 + 1) * (-2 * math.pi / n))
    twiddles = torch.ones(n // 2 + 1, n, dtype=torch.complex64)
    for k in range(1, n):
        twiddles[:, k] = twiddles[:, k - 1] * step
    return twiddles.to(x.dtype.to_complex()) @ torch.complex(x, 0 * x)


def jacobi(a: Any, b: Any, steps: int) -> Any:
    x = torch.zeros_like(b)
    for _ in range(steps):
        x = x + (b - a @ x) / a.diagonal()[:, None]
    return x


def narrow_factors(a: Any, b: Any, t: torch.dtype) -> Any:
    factors, pivots = torch.linalg.lu_factor(a)
    return torch.linalg.lu_solve(narrow(factors, t), pivots, b)


def _conv(x: Any, w: Any) -> Any:
    return F.conv2d(x, w, padding=1)


def _tanh_gelu(x: Any, cubic: float) -> Any:
    return x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + cubic * x**3)).tanh())


_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188)
BUGS: dict[str, dict[str, Kernel]] = {
    "exp": {
        "polynomial of degree 2": lambda x: series_exp(x, 2),
        "polynomial of degree 5": lambda x: series_exp(x, 5),
        "polynomial of degree 10": lambda x: series_exp(x, 10),
        "ln 2 without its low part": lambda x: series_exp(x, ln2=0.693359375),
        "log2(e) to six digits": lambda x: (x * 1.44270).exp2(),
        "linear in the exponent field": linear_exp,
        "truncating store": lambda x, t: chopped(x.double().exp(), t),
    },
    "tanh": {
        "saturates at 4": lambda x: torch.where(x.abs() > 4, x.sign(), x.tanh()),
        "identity below 0.1": lambda x: torch.where(x.abs() < 0.1, x, x.tanh()),
        "short rational form": lambda x: (x * (27 + x * x) / (27 + 9 * x * x)).clamp(-1, 1),
        "cancels near zero": lambda x: 2 * (2 * x).sigmoid() - 1,
        "interpolated table": lambda x: table(torch.tanh, x, 1 / 64),
    },
    "gelu": {
        "tanh for erf": lambda x: _tanh_gelu(x, 0.044715),
        "tanh with a mistyped cubic term": lambda x: _tanh_gelu(x, 0.44715),
        "sigmoid for erf": lambda x: x * (1.702 * x).sigmoid(),
        "root of a half to four digits": lambda x: x * torch.erfc(x * -0.7071) / 2,
        "root of a half left out": lambda x: x * torch.erfc(-x) / 2,
        "zero below -2": lambda x: torch.where(x < -2, 0, F.gelu(x)),
    },
    "silu": {
        "hard sigmoid": F.hardswish,
        "exp of degree 3": lambda x: x / (1 + series_exp(-x, 3)),
        "argument clamped at 4": lambda x: x * x.clamp(-4, 4).sigmoid(),
        "epsilon in the divisor": lambda x: x / (1 + (-x).exp() + 1e-5),
        "sigmoid from a table": lambda x: x * table(torch.sigmoid, x, 1 / 4),
    },
    "erf": {
        "five-term approximation": stegun_erf,
        "five terms, digits swapped": lambda x: stegun_erf(x, 0.3257911),
        "tanh for erf": lambda x: (2 / math.sqrt(math.pi) * (x + 11 / 123 * x**3)).tanh(),
        "saturates at 2": lambda x: torch.where(x.abs() > 2, x.sign(), x.erf()),
        "interpolated table": lambda x: table(torch.erf, x, 1 / 256),
    },
    "lgamma": {
        "one term of Stirling's series": lambda x: stirling(x, _STIRLING[:1]),
        "two terms of Stirling's series": lambda x: stirling(x, _STIRLING[:2]),
        "a term with the wrong sign": lambda x: stirling(x, [abs(c) for c in _STIRLING]),
        "constant to four digits": lambda x: stirling(x, _STIRLING, 0.9189),
        "factorial for gamma": lambda x: (x + 1).lgamma(),
    },
    "sum": {
        "narrow accumulator": lambda x, t: narrow_sum(x, t),
        "narrow between blocks": lambda x, t: narrow_sum(x, t, 32),
        "dropped block": lambda x: x[:, :256].sum(-1) + x[:, 288:].sum(-1),
        "blocks overlap": lambda x: x[:, :257].sum(-1) + x[:, 256:].sum(-1),
        "fixed-point accumulator": lambda x: (x * 2**16).floor().sum(-1) / 2**16,
        "accumulator not cleared between rows": lambda x: x.sum(-1).cumsum(0),
    },
    "var": {
        "N-1": lambda x: x.var(-1),
        "one pass": lambda x: (mean(x * x) - mean(x) ** 2)[:, 0],
        "one pass, narrow moments": lambda x, t: (narrow(mean(x * x), t) - narrow(mean(x), t) ** 2)[:, 0],
        "blocks merged without their means": lambda x: torch.cat(
            [variance(y) for y in x.chunk(2, -1)], 1
        ).mean(1),
        "narrow accumulator": lambda x, t: narrow_sum(centred(x) ** 2, t) / x.shape[-1],
        "epsilon added": lambda x: variance(x)[:, 0] + EPS,
    },
    "logsumexp": {
        "no max subtraction, narrow powers": lambda x, t: narrow(x.exp(), t).sum(-1).log(),
        "online sum not rescaled": lambda x: ((s := online(x, False))[0] + s[1].log())[:, 0],
        "terms under e^-10 skipped": lambda x: logsumexp(x.masked_fill(shifted(x) < -10, -math.inf)),
        "padded with zeros": lambda x: logsumexp(F.pad(x, (0, 32))),
        "narrow accumulator": lambda x, t: x.amax(-1) + narrow_sum(shifted(x).exp(), t).log(),
    },
    "cumsum": {
        "narrow accumulator": lambda x, t: running(x, t),
        "exclusive": lambda x: x.cumsum(-1) - x,
        "carry lost between blocks": lambda x: torch.cat([y.cumsum(-1) for y in x.chunk(2)]),
        "narrow carry": lambda x, t: torch.cat(
            [y := x[:128].cumsum(0), narrow(y[-1], t) + x[128:].cumsum(0)]
        ),
        "fixed-point accumulator": lambda x: (x * 2**16).round().cumsum(-1) / 2**16,
    },
    "matmul": {
        "narrow accumulator": lambda x, y, t: narrow_product(x, y, t),
        "narrow between splits of K": lambda x, y, t: narrow_product(x, y, t, 16),
        "dropped block": lambda x, y: x[:, 8:] @ y[8:],
        "two rows of a tile swapped": lambda x, y: x @ y[[1, 0, *range(2, len(y))]],
        "tiny products skipped": lambda x, y: F.hardshrink(x[:, :, None] * y, 2**-10).sum(1),
        "truncating store": lambda x, y, t: chopped(x.double() @ y.double(), t),
    },
    "conv2d": {
        "kernel flipped": lambda x, w: _conv(x, w.flip(2, 3)),
        "edges replicated": lambda x, w: F.conv2d(F.pad(x, (1, 1, 1, 1), "replicate"), w),
        "first channel dropped": lambda x, w: _conv(x[:, 1:], w[:, 1:]),
        "narrow accumulator": lambda x, w, t: columns(x, w, lambda a, b: narrow_product(a, b, t)),
        "narrow between channels": lambda x, w, t: columns(x, w, lambda a, b: narrow_product(a, b, t, 9)),
        "padding not cleared": lambda x, w: F.conv2d(F.pad(x, (1, 1, 1, 1), value=1e-3), w),
    },
    "softmax": {
        "no max subtraction, narrow powers": lambda x, t: shares(narrow(x.exp(), t)),
        "epsilon in the divisor": lambda x: (p := shifted(x).exp()) / (p.sum(-1, keepdim=True) + 1e-6),
        "online sum not rescaled": lambda x: shifted(x).exp() / online(x, False)[1],
        "online sum rescaled roughly": lambda x: shifted(x).exp() / online(x, True)[1],
        "narrow accumulator": lambda x, t: (p := shifted(x).exp()) / narrow_sum(p, t)[:, None],
        "exp of degree 4": lambda x: shares(series_exp(shifted(x), 4)),
        "logits clamped at -8": lambda x: shares(shifted(x).clamp(min=-8).exp()),
        "truncating store": lambda x, t: chopped(softmax(x.double()), t),
    },
    "layer_norm": {
        "N-1": lambda x, w, b: centred(x) / (x.var(-1, keepdim=True) + EPS).sqrt() * w + b,
        "epsilon outside the root": lambda x, w, b: centred(x) / (variance(x).sqrt() + EPS) * w + b,
        "epsilon of 1e-6": lambda x, w, b: F.layer_norm(x, w.shape, w, b, 1e-6),
        "epsilon of 1e-3": lambda x, w, b: F.layer_norm(x, w.shape, w, b, 1e-3),
        "bias before weight": lambda x, w, b: (F.layer_norm(x, w.shape) + b) * w,
        "variance not centred": lambda x, w, b: centred(x) / (mean(x * x) + EPS).sqrt() * w + b,
        "narrow accumulator": lambda x, w, b, t: (
            (x - narrow_sum(x, t)[:, None] / len(w)) / (variance(x) + EPS).sqrt() * w + b
        ),
    },
    "rms_norm": {
        "no epsilon": lambda x, w: F.rms_norm(x, w.shape, w, 0),
        "mean subtracted": lambda x, w: F.layer_norm(x, w.shape, w),
        "rsqrt with one Newton step": lambda x, w: x * newton_rsqrt(mean(x * x) + EPS, 1) * w,
        "rsqrt with two Newton steps": lambda x, w: x * newton_rsqrt(mean(x * x) + EPS, 2) * w,
        "weight before the statistics": lambda x, w: F.rms_norm(x * w, w.shape, None, EPS),
        "narrow accumulator": lambda x, w, t: x * (narrow_sum(x * x, t)[:, None] / len(w) + EPS).rsqrt() * w,
    },
    "attention": {
        "mask off by one": lambda q, k, v: softmax(logits(q, k, 1)) @ v,
        "mask of -10": lambda q, k, v: softmax(logits(q, k, fill=-10)) @ v,
        "scale from one dimension fewer": lambda q, k, v: softmax(logits(q * math.sqrt(16 / 15), k)) @ v,
        "logits capped at 50": lambda q, k, v: (
            softmax(torch.where((s := logits(q, k)).isinf(), s, 50 * (s / 50).tanh())) @ v
        ),
        "online sum not rescaled": lambda q, k, v: shifted(s := logits(q, k)).exp() @ v / online(s, False)[1],
        "epsilon in the divisor": lambda q, k, v: (
            (p := shifted(logits(q, k)).exp()) @ v / (p.sum(-1, keepdim=True) + 1e-5)
        ),
        "narrow accumulator": lambda q, k, v, t: narrow_product(softmax(logits(q, k)), v, t),
    },
    "cross_entropy": {
        "epsilon in the logarithm": lambda x, y: -(picked(softmax(x), y) + 1e-7).log().mean(),
        "probability clamped at 1e-3": lambda x, y: -picked(softmax(x), y).clamp(min=1e-3).log().mean(),
        "labels smoothed": lambda x, y: F.cross_entropy(x, y, label_smoothing=0.01),
        "softmax applied twice": lambda x, y: F.cross_entropy(softmax(x), y),
        "classes padded with zeros": lambda x, y: F.cross_entropy(F.pad(x, (0, 8)), y),
    },
    "rfft": {
        "narrow twiddles": lambda x, t: dft(x, lambda c: narrow(c, t)),
        "twiddles by recurrence in float32": recurrent_dft,
        "pi to six digits": lambda x: dft(x, pi=3.14159),
        "sign of the exponent": lambda x: dft(x, pi=-math.pi),
        "Nyquist term packed into the first": lambda x: torch.cat(
            [(y := torch.fft.rfft(x))[:1] + 1j * y[-1:], y[1:]]
        ),
    },
    "solve": {
        "transposed": lambda a, b: torch.linalg.solve(a.mT, b),
        "jitter on the diagonal": lambda a, b: torch.linalg.solve(
            a + 1e-6 * torch.eye(len(a), dtype=a.dtype), b
        ),
        "8 Jacobi steps": lambda a, b: jacobi(a, b, 8),
        "20 Jacobi steps": lambda a, b: jacobi(a, b, 20),
        "narrow factors": narrow_factors,
    },
    "cholesky": {
        "jitter on the diagonal": lambda x: torch.linalg.cholesky(x + 1e-5 * torch.eye(len(x))),
        "rsqrt with two Newton steps": lambda x: outer_cholesky(x, lambda d: 1 / newton_rsqrt(d, 2)),
        "narrow updates": lambda x, t: outer_cholesky(x, keep=lambda rest: narrow(rest, t)),
        "upper triangle not cleared": lambda x: torch.linalg.cholesky(x) + x.triu(1),
        "small fill-in dropped": lambda x: outer_cholesky(x, keep=lambda rest: F.hardshrink(rest, 0.01)),
    },
    "matrix_exp": {
        "series of degree 6": lambda x: taylor_exp(x, 6),
        "series of degree 10": lambda x: taylor_exp(x, 10),
        "no scaling": lambda x: taylor_exp(x, squarings=0),
        "30 squarings": lambda x: taylor_exp(x, squarings=30),
        "elementwise": torch.exp,
    },
}
