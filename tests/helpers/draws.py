"""Seeded NumPy inputs, and small functions to judge."""

import ml_dtypes
import numpy as np

import ulpscope as us

f16, f32, f64, bf16 = np.float16, np.float32, np.float64, ml_dtypes.bfloat16


def T(function):
    return us.on("torch", function)


def J(function):
    return us.on("jax", function)


def normal(*shape, dtype=f32, scale=1.0, mean=0.0, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape) * scale + mean).astype(
        dtype
    )


def uniform(low, high, *shape, dtype=f32):
    return np.random.default_rng(shape).uniform(low, high, shape).astype(dtype)


def whole(low, high, *shape, dtype=np.int64, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def attention(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def gram_schmidt(a):
    q = np.zeros_like(a)
    for j in range(a.shape[1]):
        v = a[:, j] - q[:, :j] @ (q[:, :j].T @ a[:, j])
        q[:, j] = v / np.linalg.norm(v)
    return q


def qkv(dtype, *shape):
    return [normal(*shape, dtype=dtype, seed=seed) for seed in range(3)]
