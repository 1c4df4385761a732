"""A softmax in Triton with its own backward pass. Its options plant bugs."""

import torch
import triton
import triton.language as tl


@triton.jit
def _forward(x, y, n, padding, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * n + columns
    row = tl.load(x + places, columns < n, padding).to(tl.float32)
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(y + places, powers / tl.sum(powers, 0), columns < n)


@triton.jit
def _backward(y, dy, dx, n, CENTRED: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * n + columns
    row = tl.load(y + places, columns < n, 0.0).to(tl.float32)
    given = tl.load(dy + places, columns < n, 0.0).to(tl.float32)
    if CENTRED:
        given -= tl.sum(row * given, 0)
    tl.store(dx + places, row * given, columns < n)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, padding, centred):
        y, (rows, n) = torch.empty_like(x), x.shape
        _forward[(rows,)](x, y, n, padding, triton.next_power_of_2(n))
        ctx.save_for_backward(y)
        ctx.centred = centred
        return y

    @staticmethod
    def backward(ctx, dy):
        (y,) = ctx.saved_tensors
        dx, (rows, n) = torch.empty_like(y), y.shape
        _backward[(rows,)](y, dy.contiguous(), dx, n, ctx.centred, triton.next_power_of_2(n))
        return dx, None, None


def softmax(x, padding=-1e4, centred=True):
    return _Softmax.apply(x.contiguous(), padding, centred)
