"""What the verdict scorecard's kernels are meant to compute: torch references, and their inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Inputs = tuple[Tensor, ...]


class Draw:
    """Seeded random tensors of one dtype."""

    def __init__(self, dtype: torch.dtype, seed: int) -> None:
        self.dtype = dtype
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape: int, std: float = 1.0, mean: float = 0.0) -> Tensor:
        return (torch.randn(shape, generator=self.generator) * std + mean).to(self.dtype)

    def integers(self, *shape: int, low: int, high: int, dtype: torch.dtype = torch.int8) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator, dtype=dtype)

    def scales(self, *shape: int, about: float) -> Tensor:
        """Positive and float32, whatever the dtype."""
        return (torch.rand(shape, generator=self.generator) + 0.5) * about


@dataclass(frozen=True)
class Problem:
    reference: Callable[..., Tensor]
    inputs: Callable[[Draw], Inputs]
    # The result has the dtype of the input at this position.
    result_like: int = 0


def rms_norm(x: Tensor, w: Tensor) -> Tensor:
    h = x.float()
    h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
    return w * h.to(x.dtype)


def layer_norm(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], w, b, eps=1e-5)


def group_norm(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.group_norm(x, 4, w, b, eps=1e-5)


def softmax(x: Tensor) -> Tensor:
    return torch.softmax(x, -1)


def log_softmax(x: Tensor) -> Tensor:
    return torch.log_softmax(x, -1)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def linear_gelu(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.gelu(F.linear(x, w, b))


def scaled_residual(x: Tensor, w: Tensor, residual: Tensor) -> Tensor:
    return 0.5 * (x @ w) + residual


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
    return torch.softmax(scores.float(), -1).to(q.dtype) @ v


def window_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    position = torch.arange(q.shape[-2])
    distance = position[:, None] - position[None, :]
    scores = q.float() @ k.float().transpose(-1, -2) * q.shape[-1] ** -0.5
    scores = scores.masked_fill((distance < 0) | (distance >= 16), -math.inf)
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, reduction="none")


def smoothed_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=0.1).to(logits.dtype)


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x)


def gelu_tanh(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def softcap(x: Tensor) -> Tensor:
    return 30.0 * torch.tanh(x / 30.0)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def rope_from_positions(x: Tensor) -> Tensor:
    length, width = x.shape[-2:]
    frequency = 10000.0 ** (-torch.arange(0, width, 2).float() / width)
    angle = torch.arange(length).float()[:, None] * frequency
    first, second = x.float().chunk(2, -1)
    cos, sin = angle.cos(), angle.sin()
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1).to(x.dtype)


def row_sum(x: Tensor) -> Tensor:
    return x.sum(-1)


def row_variance(x: Tensor) -> Tensor:
    return x.var(-1)


def cumsum(x: Tensor) -> Tensor:
    return x.cumsum(-1)


def adamw(p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> Tensor:
    """The parameters after the tenth step."""
    m = 0.9 * m.float() + 0.1 * g.float()
    v = 0.999 * v.float() + 0.001 * g.float() ** 2
    step = m / (1 - 0.9**10) / ((v / (1 - 0.999**10)).sqrt() + 1e-8)
    return (p.float() * (1 - 0.01 * 0.1) - 0.01 * step).to(p.dtype)


def nesterov(p: Tensor, g: Tensor, velocity: Tensor) -> Tensor:
    velocity = 0.9 * velocity + g
    return p - 0.1 * (g + 0.9 * velocity)


def scaled_product(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor) -> Tensor:
    return ((a.float() @ b.float()) * a_scale * b_scale + bias.float()).to(bias.dtype)


def grouped_int4(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    w = (codes.float() - 8) * scales.repeat_interleave(32, 0)
    return x @ w.to(x.dtype)


def linear(x: Tensor, w: Tensor) -> Tensor:
    return F.linear(x, w)


def biased_linear(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.linear(x, w, b)


def mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, up)), down)


def convolution(x: Tensor, w: Tensor) -> Tensor:
    return F.conv2d(x, w, padding=1)


def layer(draw: Draw) -> Inputs:
    return draw.normal(32, 256), draw.normal(64, 256, std=0.05)


def outlier_channels(draw: Draw) -> Inputs:
    x, w = layer(draw)
    x[:, 5::67] *= 20
    return x, w


def unlike_rows(draw: Draw) -> Inputs:
    """The rows of each operand span a factor of about 50. A bug may spoil only the small ones."""
    return tuple(t * (draw.normal(len(t), 1) * 0.9).exp() for t in layer(draw))


def gain(draw: Draw, n: int) -> Tensor:
    return draw.normal(n, std=0.1, mean=1.0)


def heads(draw: Draw, queries: int, keys: int, width: int) -> Inputs:
    return tuple(draw.normal(1, 2, length, width) for length in (queries, keys, keys))


def labelled(draw: Draw) -> Inputs:
    return draw.normal(45, 523, std=2.0), draw.integers(45, low=0, high=523, dtype=torch.int64)


def rope_inputs(draw: Draw) -> Inputs:
    angle = (torch.arange(41.0)[:, None] * 10000.0 ** (-torch.arange(0, 48, 2) / 48)).repeat(1, 2)
    return draw.normal(3, 41, 48), angle.cos().to(draw.dtype), angle.sin().to(draw.dtype)


def adamw_inputs(draw: Draw) -> Inputs:
    p, g, m = (draw.normal(3001, std=std) for std in (0.05, 0.1, 0.03))
    return p, g, m, draw.scales(3001, about=2e-4).to(draw.dtype)


def int8_inputs(draw: Draw) -> Inputs:
    a, b = draw.integers(21, 200, low=-127, high=128), draw.integers(200, 40, low=-127, high=128)
    return a, b, draw.scales(21, 1, about=0.02), draw.scales(40, about=0.001), draw.normal(40)


def fp8_inputs(draw: Draw) -> Inputs:
    a, b = (draw.normal(*shape, std=60.0).to(torch.float8_e4m3fn) for shape in ((24, 160), (160, 36)))
    return a, b, draw.scales(about=0.015), draw.scales(about=0.002), draw.normal(36)


def int4_inputs(draw: Draw) -> Inputs:
    return draw.normal(13, 192), draw.integers(192, 50, low=0, high=16), draw.scales(6, 50, about=0.02)


RMS_NORM = Problem(rms_norm, lambda d: (d.normal(37, 300), gain(d, 300)))
RMS_NORM_OF_EMBEDDINGS = Problem(rms_norm, lambda d: (d.normal(20, 576, std=0.02), gain(d, 576)))
RMS_NORM_OF_A_SLICE = Problem(rms_norm, lambda d: (d.normal(26, 288)[:, :96], gain(d, 96)))
LAYER_NORM = Problem(layer_norm, lambda d: (d.normal(29, 70, mean=0.5), gain(d, 70), d.normal(70, std=0.1)))
LAYER_NORM_OFF_CENTRE = Problem(
    layer_norm, lambda d: (d.normal(16, 520, mean=40.0), gain(d, 520), d.normal(520, std=0.1))
)
GROUP_NORM = Problem(group_norm, lambda d: (d.normal(3, 12, 50), gain(d, 12), d.normal(12, std=0.1)))
SOFTMAX = Problem(softmax, lambda d: (d.normal(33, 197, std=2.0),))
LOG_SOFTMAX = Problem(log_softmax, lambda d: (d.normal(11, 1000, std=3.0),))
MATMUL = Problem(matmul, lambda d: (d.normal(24, 1030), d.normal(1030, 20, std=0.03)))
MATMUL_OF_A_TRANSPOSE = Problem(matmul, lambda d: (d.normal(30, 88), d.normal(52, 88, std=0.1).T))
LINEAR_GELU = Problem(linear_gelu, lambda d: (d.normal(35, 70), d.normal(45, 70, std=0.12), d.normal(45)))
SCALED_RESIDUAL = Problem(
    scaled_residual, lambda d: (d.normal(50, 64), d.normal(64, 64, std=0.12), d.normal(50, 64))
)
CAUSAL_ATTENTION = Problem(causal_attention, lambda d: heads(d, 70, 70, 32))
ATTENTION = Problem(attention, lambda d: heads(d, 19, 150, 40))
WINDOW_ATTENTION = Problem(window_attention, lambda d: heads(d, 53, 53, 16))
CROSS_ENTROPY = Problem(cross_entropy, labelled)
SMOOTHED_CROSS_ENTROPY = Problem(smoothed_cross_entropy, labelled)
GELU = Problem(gelu, lambda d: (d.normal(17, 250, std=1.5),))
GELU_TANH = Problem(gelu_tanh, lambda d: (d.normal(17, 250, std=1.5),))
SWIGLU = Problem(swiglu, lambda d: (d.normal(23, 172, std=1.5), d.normal(23, 172)))
SOFTCAP = Problem(softcap, lambda d: (d.normal(9, 401, std=8.0),))
ROPE = Problem(rope, rope_inputs)
ROPE_FROM_POSITIONS = Problem(rope_from_positions, lambda d: (d.normal(1, 300, 32),))
ROW_SUM = Problem(row_sum, lambda d: (d.normal(40, 1500, mean=0.25),))
ROW_VARIANCE = Problem(row_variance, lambda d: (d.normal(48, 130, mean=20.0),))
CUMSUM = Problem(cumsum, lambda d: (d.normal(12, 333, mean=0.25),))
ADAMW = Problem(adamw, adamw_inputs)
NESTEROV = Problem(nesterov, lambda d: tuple(d.normal(2050, std=std) for std in (0.05, 0.1, 0.2)))
INT8_PRODUCT = Problem(scaled_product, int8_inputs, result_like=4)
FP8_PRODUCT = Problem(scaled_product, fp8_inputs, result_like=4)
GROUPED_INT4 = Problem(grouped_int4, int4_inputs)

LINEAR = Problem(linear, layer)
BIASED_LINEAR = Problem(biased_linear, lambda d: (*layer(d), d.normal(64, std=0.5)))
OUTLIER_CHANNELS = Problem(linear, outlier_channels)
UNLIKE_ROWS = Problem(linear, unlike_rows)
LONG_LINEAR = Problem(
    linear, lambda d: (d.normal(16, 2048, mean=0.7), d.normal(24, 2048, std=0.02, mean=0.02))
)
MLP = Problem(mlp, lambda d: (d.normal(32, 128), d.normal(192, 128, std=0.09), d.normal(64, 192, std=0.07)))
BLOCK_ATTENTION = Problem(attention, lambda d: heads(d, 32, 64, 64))
CONVOLUTION = Problem(convolution, lambda d: (d.normal(2, 16, 10, 10), d.normal(24, 16, 3, 3, std=0.08)))
BLOCK_RMS_NORM = Problem(rms_norm, lambda d: (d.normal(32, 256), gain(d, 256)))
