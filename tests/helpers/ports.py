"""Faults to plant in a port of the transformer or the convolutional network.

A port is made from torch's weights and from options by module path. A fault changes either.
"""

from typing import NamedTuple

import numpy as np
import torch

from helpers import convnet, transformer


def strided_convnet(seed):
    """Only a strided convolution tells "same" padding from torch's."""
    model, _ = convnet.build(seed)
    model.stem.stride = (2, 2)
    return model, torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(seed))


MODELS = {"transformer": lambda seed: transformer.build(torch.float32, seed), "convnet": strided_convnet}


class Fault(NamedTuple):
    model: str
    module: str
    # What the trace's reason says if it names the fault.
    named: str
    options: dict = {}  # noqa: RUF012
    # Is given all weights and the module's path, and returns the module's changed ones.
    weights: object = lambda weights, path: {}
    # Further modules that have the same options.
    also: tuple = ()


def transposed(weights, path):
    return {"weight": weights[f"{path}.weight"].swapaxes(-1, -2)}


def zero_bias(weights, path):
    return {"bias": np.zeros_like(weights[f"{path}.bias"])}


def initialised(weights, path):
    fresh = np.random.default_rng(0).uniform(-0.2, 0.2, weights[f"{path}.weight"].shape)
    return {"weight": fresh.astype("float32"), **zero_bias(weights, path)}


def no_statistics(weights, path):
    return {"running_mean": np.zeros(6, "float32"), "running_var": np.ones(6, "float32")}


def of_first_block(weights, path):
    return {name: weights[f"{path.replace('1', '0', 1)}.{name}"] for name in ("weight", "bias")}


FAULTS = {
    "transposed weight": Fault("transformer", "blocks.1.attention.out", "transposed", weights=transposed),
    "bias not loaded": Fault("transformer", "blocks.0.mlp.down", "bias is missing, or 0", weights=zero_bias),
    "layer not loaded": Fault(
        "transformer", "blocks.1.mlp.up", "weight is another array and its bias is all 0", weights=initialised
    ),
    "another layer's weights": Fault("transformer", "blocks.1.mlp.down", "blocks.0", weights=of_first_block),
    "eps of 1e-3": Fault("transformer", "blocks.1.norm2", "1e-05 in torch, is 0.001", {"eps": 1e-3}),
    "eps of 1e-6": Fault("transformer", "blocks.0.norm2", "1e-05 in torch, is 1e-06", {"eps": 1e-6}),
    "tanh GELU in every layer": Fault(
        "transformer", "blocks.0.mlp.act", "is 'tanh'", {"tanh": True}, also=("blocks.1.mlp.act",)
    ),
    "softmax over the queries": Fault("transformer", "blocks.0.attention", "axis 2, not 3", {"axis": -2}),
    "no causal mask": Fault("transformer", "blocks.1.attention", "mask is left out", {"masked": False}),
    "scaled by the model's width": Fault("transformer", "blocks.1.attention", "5.65", {"width": 32}),
    "unbiased variance": Fault("transformer", "blocks.1.norm1", "31, not 32", {"ddof": 1}),
    "positions from 1": Fault("transformer", "positions", "1 is added", {"start": 1}),
    "same padding": Fault("convnet", "stem", "is 'SAME'", {"same": True}),
    "pooling without its padding": Fault("convnet", "pool", "count_include_pad", {"exclusive": True}),
    "batch norm's eps": Fault("convnet", "blocks.0.norm2", "1e-05 in torch, is 0.001", {"eps": 1e-3}),
    "statistics not loaded": Fault("convnet", "blocks.1.norm1", "var is all 1", weights=no_statistics),
    "default slope": Fault("convnet", "act", "is 0.01, not 0.1", {"slope": 0.01}),
    "kernel's axes swapped": Fault("convnet", "blocks.1.conv1", "transposed", weights=transposed),
    "nearest upsampling": Fault("convnet", "up", "nearest", {"mode": "nearest"}),
    "flattened with channels last": Fault("convnet", "head", "channels last", {"channels_last": True}),
}


def planted(port, fault, seed=0):
    """The port, its input and the torch model. `port` has a function for each model's name."""
    model, x = MODELS[fault.model](seed)
    weights = {name: each.numpy() for name, each in model.state_dict().items()}
    weights |= {
        f"{fault.module}.{k}": each.copy() for k, each in fault.weights(weights, fault.module).items()
    }
    options = dict.fromkeys([fault.module, *fault.also], fault.options)
    return getattr(port, fault.model)(weights, lambda path: options.get(path, {})), x, model


def sound(port, model, seed=0):
    return planted(port, Fault(model, "", ""), seed)
