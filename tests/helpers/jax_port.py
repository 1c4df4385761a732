"""The transformer and the convolutional network as JAX closures. The second has its channels last."""

import math

import jax
import jax.numpy as jnp

from helpers.transformer import HEADS, WIDTH


def linear(weights, path, x):
    return x @ weights[f"{path}.weight"].T + weights[f"{path}.bias"]


def norm(weights, path, x, eps=1e-5, ddof=0):
    y = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True, ddof=ddof) + eps)
    y = y * weights[f"{path}.weight"]
    return y + weights[f"{path}.bias"] if f"{path}.bias" in weights else y


def attention(weights, path, x, axis=-1, masked=True, width=WIDTH // HEADS):
    qkv = linear(weights, f"{path}.qkv", x).reshape(*x.shape[:2], 3, HEADS, -1)
    scores = jnp.einsum("bqhd,bkhd->bhqk", qkv[:, :, 0], qkv[:, :, 1]) / math.sqrt(width)
    if masked:
        scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e9)
    y = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores, axis), qkv[:, :, 2])
    return linear(weights, f"{path}.out", y.reshape(x.shape))


def block(weights, options, path, x):
    y = norm(weights, f"{path}.norm1", x, **options(f"{path}.norm1"))
    x = x + attention(weights, f"{path}.attention", y, **options(f"{path}.attention"))
    y = linear(weights, f"{path}.mlp.up", norm(weights, f"{path}.norm2", x, **options(f"{path}.norm2")))
    return x + linear(weights, f"{path}.mlp.down", jax.nn.gelu(y, bool(options(f"{path}.mlp.act"))))


def transformer(weights, options, scans=False):
    """With `scans`, the blocks' weights are stacked, and one loop runs both."""
    names = [name.removeprefix("blocks.0") for name in weights if name.startswith("blocks.0")]
    stacked = {f"blocks.0{k}": jnp.stack([weights[f"blocks.{i}{k}"] for i in range(2)]) for k in names}

    def forward(tokens):
        places = jnp.arange(tokens.shape[1]) + options("positions").get("start", 0)
        angles = places[:, None] * 100.0 ** -jnp.linspace(0, 1, WIDTH // 2)
        x = jnp.asarray(weights["words.weight"])[tokens] + jnp.hstack([jnp.sin(angles), jnp.cos(angles)])
        if scans:
            x, _ = jax.lax.scan(lambda x, own: (block(own, options, "blocks.0", x), None), x, stacked)
        else:
            x = block(weights, options, "blocks.1", block(weights, options, "blocks.0", x))
        return linear(weights, "head", norm(weights, "norm", x))

    return forward


def convnet(weights, options):
    def conv(path, x, stride=1):
        kernel = weights[f"{path}.weight"].transpose(2, 3, 1, 0)
        padding = "SAME" if options(path) else [(len(kernel) // 2,) * 2] * 2
        layout = ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)
        return y + weights[f"{path}.bias"]

    def batch_norm(path, x):
        variance = jnp.asarray(weights[f"{path}.running_var"]) + options(path).get("eps", 1e-5)
        y = (x - weights[f"{path}.running_mean"]) * (weights[f"{path}.weight"] * jax.lax.rsqrt(variance))
        return y + weights[f"{path}.bias"]

    def pooled(x):
        padding = [(0, 0), (1, 1), (1, 1), (0, 0)]
        return jax.lax.reduce_window(x, 0.0, jax.lax.add, (1, 3, 3, 1), (1, 2, 2, 1), padding)

    def forward(x):
        x = jax.nn.leaky_relu(conv("stem", x.transpose(0, 2, 3, 1), 2), options("act").get("slope", 0.1))
        x = pooled(x) / (pooled(jnp.ones_like(x)) if options("pool") else 9)
        for path in ("blocks.0", "blocks.1"):
            y = jax.nn.relu(batch_norm(f"{path}.norm1", conv(f"{path}.conv1", x)))
            x = jax.nn.relu(x + batch_norm(f"{path}.norm2", conv(f"{path}.conv2", y)))
        x = conv("mix", jax.image.resize(x, (len(x), 8, 8, 6), options("up").get("mode", "bilinear")))
        return linear(
            weights, "head", (x if options("head") else x.transpose(0, 3, 1, 2)).reshape(len(x), -1)
        )

    return forward
