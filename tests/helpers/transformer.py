"""A small transformer, and faults to plant in it. Each fault replaces the `forward` of one module."""

import math
import types

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS, TOKENS, WORDS = 32, 4, 16, 50


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(1 + torch.randn(WIDTH) / 10)

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return centred * torch.rsqrt((centred * centred).mean(-1, keepdim=True) + 1e-5) * self.weight


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def heads(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        return q, k, v, future

    def merged(self, y):
        return self.out(y.transpose(1, 2).flatten(2))

    def forward(self, x):
        q, k, v, future = self.heads(x)
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
        scores.masked_fill_(future, -math.inf)
        return self.merged(scores.float().softmax(-1).to(x.dtype) @ v)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention, self.norm2, self.mlp = Norm(), Attention(), nn.LayerNorm(WIDTH), Mlp()

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        x += self.mlp(self.norm2(x))
        return x


class Positions(nn.Module):
    start = 0

    def forward(self, x):
        places = torch.arange(self.start, self.start + x.shape[1]).float()
        angles = places[:, None] * 100.0 ** -torch.linspace(0, 1, WIDTH // 2)
        return x + torch.cat([angles.sin(), angles.cos()], -1).to(x.dtype)


class Transformer(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, WIDTH), Positions()
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        x = self.positions(self.words(tokens))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def build(dtype, seed=0, layers=2):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return Transformer(layers).to(dtype).eval(), torch.randint(WORDS, (2, TOKENS))


KERNELS = torch.library.Library("planted", "FRAGMENT")


def kernel(function):
    """Registers a custom operator, which a trace sees as one step."""
    KERNELS.define(torch.library.infer_schema(function, mutates_args=(), op_name=function.__name__))
    KERNELS.impl(function.__name__, function, "CPU")
    return getattr(torch.ops.planted, function.__name__)


@kernel
def tf32_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return F.linear(x.half().float(), weight.half().float(), bias)


@kernel
def truncating_gelu(x: torch.Tensor) -> torch.Tensor:
    return (F.gelu(x.float()).view(torch.int32) & -65536).view(torch.float32).to(x.dtype)


def stray_cast(self, x):
    return self.down(self.act(self.up(x)).half().float())


def coarser_half(self, x):
    return F.gelu(x.bfloat16()).half()


def narrow_buffer(self, x):
    q, k, v, future = self.heads(x)
    cache = torch.empty(v.shape, dtype=torch.bfloat16)
    cache[:] = v
    return self.merged(F.scaled_dot_product_attention(q, k, cache.float(), ~future))


def stray_autocast(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        return F.linear(x, self.weight, self.bias).float()


def dropped_bits(self, x):
    y = F.gelu(x)
    y.view(torch.int32).bitwise_and_(-8192)
    return y


def one_pass_variance(self, x):
    x = x + 60
    mean = x.mean(-1, keepdim=True)
    variance = (x * x).mean(-1, keepdim=True) - mean**2
    return (x - mean) * torch.rsqrt(variance + 1e-5) * self.weight


def unshifted_softmax(self, x):
    q, k, v, future = self.heads(x)
    weights = (q @ k.mT / math.sqrt(q.shape[-1]) + 11).exp().masked_fill(future, 0)
    return self.merged(weights / weights.sum(-1, keepdim=True) @ v)


def overflowing_squares(self, x):
    x = (x - x.mean(-1, keepdim=True)) * 128
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True)) * self.weight


def underflowing_squares(self, x):
    x = (x - x.mean(-1, keepdim=True)) / 4096
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True)) * self.weight


def multiplied_mask(self, x):
    q, k, v, future = self.heads(x)
    return self.merged((q @ k.mT + future.to(x.dtype) * -math.inf).softmax(-1) @ v)


def absorbed_logarithm(self, x):
    return torch.log(1 + F.gelu(x) / 4096) * 4096


def running_sum(self, x):
    total = torch.zeros_like(x)
    for term in [F.gelu(x) / 128] * 128:
        total += term
    return total


def narrow_positions(self, x):
    places = torch.arange(self.start, self.start + x.shape[1]).to(x.dtype)
    angles = places[:, None].float() * 100.0 ** -torch.linspace(0, 1, WIDTH // 2)
    return x + torch.cat([angles.sin(), angles.cos()], -1).to(x.dtype)


def narrow_kernel(self, x):
    return tf32_linear(x, self.weight, self.bias)


def truncating_kernel(self, x):
    return truncating_gelu(x)


# Each fault's format and module, and the operation and the finer cause that a trace should name.
FAULTS = {
    stray_cast: (torch.float32, "blocks.1.mlp", "aten._to_copy", "stray cast"),
    coarser_half: (torch.float16, "blocks.0.mlp.act", "aten._to_copy", "stray cast"),
    narrow_buffer: (torch.float32, "blocks.0.attention", "aten.copy_", "stray cast"),
    stray_autocast: (torch.float32, "blocks.1.mlp.up", "aten._to_copy", "stray cast"),
    dropped_bits: (torch.float32, "blocks.0.mlp.act", "aten.bitwise_and_", "stray cast"),
    one_pass_variance: (torch.float32, "blocks.1.norm1", "aten.sub", "cancellation"),
    unshifted_softmax: (torch.float16, "blocks.1.attention", "aten.exp", "overflow"),
    overflowing_squares: (torch.float16, "blocks.0.norm1", "aten.mul", "overflow"),
    underflowing_squares: (torch.float16, "blocks.1.norm1", "aten.mul", "underflow"),
    multiplied_mask: (torch.bfloat16, "blocks.0.attention", "aten.mul", "NaN"),
    absorbed_logarithm: (torch.float32, "blocks.1.mlp.act", "aten.log", "amplified rounding"),
    running_sum: (torch.bfloat16, "blocks.0.mlp.act", "aten.add_", "narrow accumulator"),
    narrow_positions: (torch.bfloat16, "positions", "aten._to_copy", "rounded integers"),
    narrow_kernel: (torch.float32, "blocks.0.mlp.down", "planted.tf32_linear", "faulty operation"),
    truncating_kernel: (torch.bfloat16, "blocks.1.mlp.act", "planted.truncating_gelu", "truncating store"),
}


def planted(fault, seed=0):
    dtype, name, *_ = FAULTS[fault]
    model, tokens = build(dtype, seed)
    model.positions.start = 1000 * (fault is narrow_positions)
    module = model.get_submodule(name)
    module.forward = types.MethodType(fault, module)
    return model, tokens
