"""Quantised kernels in plain torch, written without the package's own quantisers."""

import torch

E4M3 = torch.float8_e4m3fn
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def linear(x, w):
    return x @ w.T


def operands(dtype=torch.float32, rows=16, terms=128, columns=24, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x, w = (torch.randn(n, terms, generator=generator) for n in (rows, columns))
    return x.to(dtype), (0.05 * w).to(dtype)


def product_of(first, second=None, product=linear):
    """A black box that multiplies the quantised operands."""

    def kernel(x, w):
        a, b = (torch.from_numpy(each.float().numpy()) for each in (x, w))
        return product(first(a), (second or first)(b)).to(x.dtype)

    return kernel


def unchanged(x):
    return x


def fp8(x, block=None, decode=lambda codes: codes.float()):
    blocks = x.reshape(1, -1) if block is None else x.reshape(-1, block or x.shape[-1])
    scales = blocks.abs().amax(-1, keepdim=True) / 448
    return (decode((blocks / scales).to(E4M3)) * scales).reshape(x.shape)


def integers(x, bits=8, block=0, rounding=torch.round, scale=None, clamp=True):
    blocks, top = x.reshape(-1, block or x.shape[-1]), 2 ** (bits - 1) - 1
    scales = scale or blocks.abs().amax(-1, keepdim=True) / top
    codes = rounding(blocks / scales)
    return ((codes.clamp(-top - 1, top) if clamp else codes.int().to(torch.int8)) * scales).reshape(x.shape)


def asymmetric(x, slip=0):
    blocks = x.reshape(-1, 32)
    low, high = blocks.aminmax(dim=-1, keepdim=True)
    scales = (high - low) / 15
    zeros = torch.round(-low / scales)
    return (((torch.round(blocks / scales) + zeros).clamp(0, 15) - zeros - slip) * scales).reshape(x.shape)


def mxfp4(x, block=32, on_scales=unchanged, on_codes=unchanged):
    blocks = x.reshape(-1, block)
    scales = torch.exp2(torch.floor(torch.log2(blocks.abs().amax(-1, keepdim=True))) - 2)
    codes = FP4[((blocks / scales).abs()[..., None] - FP4).abs().argmin(-1)] * blocks.sign()
    return (on_codes(codes) * on_scales(scales)).reshape(x.shape)


def summed_in(dtype, tile):
    def product(a, b):
        total = torch.zeros(len(a), len(b), dtype=dtype)
        for k in range(0, a.shape[1], tile):
            total = (total.float() + a[:, k : k + tile] @ b[:, k : k + tile].T).to(dtype)
        return total.float()

    return product
