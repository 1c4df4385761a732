"""ONNX exports, and faults to plant in them. Each fault edits a copy of the model before it is exported."""

import copy
import math
import types
import warnings

import onnx
import torch
from torch import nn
from torch.nn import functional as F

import ulpscope as us
from helpers import convnet, transformer

MODELS = {"transformer": lambda seed: transformer.build(torch.float32, seed), "convnet": convnet.build}


def exported(model, inputs, path, exporter="torchscript"):
    """`exporter` is "dynamo", "torchscript", or "nameless" for a file that is stripped of its names."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (inputs,), path, dynamo=exporter == "dynamo", verbose=False)
    if exporter == "nameless":
        saved = onnx.load(path)
        for node in saved.graph.node:
            node.name = ""
        onnx.save(saved, path)
    return us.on("onnxruntime", path)


def runs(module, forward):
    module.forward = types.MethodType(forward, module)


def tanh_gelu(module):
    module.approximate = "tanh"


def other_eps(module):
    module.eps = 1e-3


def slightly_other_eps(module):
    module.eps = 1e-12


def transposed_weight(module):
    module.weight.data = module.weight.data.T.contiguous()


def missing_bias(module):
    module.bias = None


def half_weight(module):
    module.weight.data = module.weight.data.half().float()


def stale_weight(module):
    module.weight.data[3] *= 1.5


def missing_activation(module):
    runs(module, lambda self, x: x)


def attention_with(module, scale, diagonal):
    def forward(self, x):
        q, k, v, future = self.heads(x)
        scores = (q @ k.transpose(-2, -1) * scale).masked_fill(future.triu(diagonal), -math.inf)
        return self.merged(scores.softmax(-1) @ v)

    runs(module, forward)


def unscaled_attention(module):
    attention_with(module, 1, 1)


def shifted_mask(module):
    attention_with(module, 8**-0.5, 2)


def stray_cast(module):
    runs(module, transformer.stray_cast)


def shifted_positions(module):
    module.start = 1


def missing_residual(module):
    runs(module, lambda self, x: self.mlp(self.norm2(x + self.attention(self.norm1(x)))))


def reflected_padding(module):
    module.padding_mode = "reflect"


def uncounted_padding(module):
    module.count_include_pad = False


def aligned_corners(module):
    module.align_corners = True


def other_slope(module):
    module.negative_slope = 0.01


def flipped_kernel(module):
    module.weight.data = module.weight.data.flip(2, 3)


def folded_eps(module):
    module.eps = 1e-3


def clipped_output(module):
    runs(module, lambda self, x: F.linear(x, self.weight, self.bias).clamp(-1, 1))


# Each fault's model and module.
FAULTS = {
    tanh_gelu: ("transformer", "blocks.1.mlp.act"),
    other_eps: ("transformer", "blocks.0.norm2"),
    slightly_other_eps: ("transformer", "norm"),
    transposed_weight: ("transformer", "blocks.0.attention.out"),
    missing_bias: ("transformer", "blocks.1.mlp.up"),
    half_weight: ("transformer", "blocks.0.mlp.down"),
    stale_weight: ("transformer", "blocks.1.attention.qkv"),
    missing_activation: ("transformer", "blocks.0.mlp.act"),
    unscaled_attention: ("transformer", "blocks.1.attention"),
    shifted_mask: ("transformer", "blocks.0.attention"),
    stray_cast: ("transformer", "blocks.1.mlp"),
    shifted_positions: ("transformer", "positions"),
    missing_residual: ("transformer", "blocks.0"),
    clipped_output: ("transformer", "blocks.0.mlp.up"),
    reflected_padding: ("convnet", "stem"),
    uncounted_padding: ("convnet", "pool"),
    aligned_corners: ("convnet", "up"),
    other_slope: ("convnet", "act"),
    flipped_kernel: ("convnet", "blocks.1.conv1"),
    folded_eps: ("convnet", "blocks.0.norm2"),
}


def planted(fault, path, exporter="torchscript", seed=0):
    """The faulty export, the inputs and the sound model."""
    kind, name = FAULTS[fault]
    model, inputs = MODELS[kind](seed)
    fault((faulty := copy.deepcopy(model)).get_submodule(name))
    return exported(faulty, inputs, path, exporter), inputs, model


class Between(nn.Module):
    """A function as the module `middle`, between two that are sound."""

    def __init__(self, function, first, last):
        super().__init__()
        self.first, self.middle, self.last = first, nn.Module(), last
        self.middle.forward = function

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


def small_elu(x):
    """ONNX Runtime's Elu subtracts 1 from exp(x), which loses the digits of a small x."""
    return F.elu(x * 1e-4) * 1e4


def fourth_power_norm(x):
    """ONNX Runtime fuses these steps into a LayerNormalization, without looking at the power."""
    centred, weight = x - x.mean(-1, keepdim=True), torch.tensor([0.5, 1, 1.5, 2, 2.5, 3])
    return centred / ((centred**4).mean(-1, keepdim=True) + 1e-5).sqrt() * weight + weight / 4


def runtime_fault(function, path, exporter="torchscript", seed=0):
    """A right export that ONNX Runtime itself gets wrong."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model, x = Between(function, nn.Conv2d(3, 4, 1), nn.Conv2d(4, 2, 1)).eval(), torch.randn(2, 3, 6, 6)
    return exported(model, x, path, exporter), x, model
