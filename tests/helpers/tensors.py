"""Seeded torch inputs, and a function that loses its digits."""

import torch

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def variance(x):
    return (x * x).mean(-1) - x.mean(-1) ** 2
