"""RMS norm as a plain definition, and as sound and faulty kernels."""

import torch
import torch.nn.functional as F


def rms_norm(x, w, eps=1e-5):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * w


def fused_rms_norm(x, w, eps=1e-5):
    return F.rms_norm(x, w.shape, w, eps)


def small_eps(x, w, eps=1e-5):
    return F.rms_norm(x, w.shape, w, eps / 10)


def drops_tail(x, w):
    n = x.shape[-1]
    return x * torch.rsqrt((x[..., : n - n % 4] ** 2).sum(-1, keepdim=True) / n + 1e-5) * w


class ForgetsMean(torch.autograd.Function):
    """Its backward pass treats the scale as a constant."""

    @staticmethod
    def forward(ctx, x, w):
        scale = torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5)
        ctx.save_for_backward(x, w, scale)
        return x * scale * w

    @staticmethod
    def backward(ctx, dy):
        x, w, scale = ctx.saved_tensors
        return dy * w * scale, (dy * x * scale).sum(0)


class Block(torch.nn.Module):
    def __init__(self, norm=rms_norm, seed: int = 0):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.norm, self.linear = norm, torch.nn.Linear(4, 4, bias=False)
        self.linear.weight.data = torch.randn(4, 4, generator=generator)
        self.weight = torch.nn.Parameter(torch.randn(4, generator=generator))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm(self.linear(x), self.weight)
