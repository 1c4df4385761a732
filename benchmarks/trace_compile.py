"""torch.compile's cases for trace_runtimes.py."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from helpers import backends, convnet, transformer
from helpers.backends import editing
from torch._inductor.compile_fx import compile_fx
from torch._inductor.decomposition import select_decomp_table
from torch.nn import functional as F

SINGLE = functools.partial(transformer.build, torch.float32)
HALF = functools.partial(transformer.build, torch.bfloat16)


def case(build: Callable[[int], Any], *module: str, **how: Any) -> Callable[[int], Any]:
    def make(seed: int) -> Any:
        torch.compiler.reset()  # past eight variants of one function, torch stops compiling it
        model, inputs = build(seed)
        model.requires_grad_(build is convnet.build)  # the transformer has no backward pass
        return torch.compile(model, **how), inputs, model, *module

    return make


def edited(build: Callable[[int], Any], module: str, target: Any, edit: Any) -> Callable[[int], Any]:
    return case(build, module, backend=editing(target, module, edit))


def with_pass(module: str, change: Any) -> Callable[[int], Any]:
    return case(SINGLE, module, options={"post_grad_custom_post_pass": change})


def with_decomposition(graph: Any, inputs: Any) -> Any:
    table = select_decomp_table() | {torch.ops.aten.leaky_relu.default: backends.steep_leaky_relu}
    return compile_fx(graph, inputs, decompositions=table)


FAULTS = {
    "Another GELU": edited(SINGLE, "blocks.1.mlp.act", F.gelu, backends.tanh_gelu),
    "Another eps": edited(SINGLE, "blocks.0.norm2", F.layer_norm, backends.large_eps),
    "A mask shifted by one": edited(SINGLE, "blocks.1.attention", "triu", backends.shifted_mask),
    "Softmax on another axis, bfloat16": edited(HALF, "blocks.0.attention", "softmax", backends.other_axis),
    "A dropped bias, bfloat16": edited(HALF, "blocks.0.mlp.down", F.linear, backends.no_bias),
    "A product in bfloat16": edited(SINGLE, "blocks.1.attention.qkv", F.linear, backends.narrow_product),
    "A wrong sum in place": edited(SINGLE, "blocks.1", operator.iadd, backends.subtracted),
    "A clamped ReLU in place": edited(convnet.build, "blocks.1.act", F.relu, backends.clamped),
    "A node found by counting": case(SINGLE, "blocks.1.norm1", backend=backends.second_rsqrt),
    "Scaled results": case(SINGLE, "head", backend=backends.scaling_results),
    "A wrong fold of a batch norm": edited(
        convnet.build, "blocks.1.norm1", F.batch_norm, backends.folding_without_mean
    ),
    "A wrong AOTAutograd decomposition": case(convnet.build, "pool", backend=backends.decomposing),
    "Inductor: a pass swaps erf for tanh": with_pass("blocks.0.mlp.act", backends.tanh_for_erf),
    "Inductor: a fusing pass drops a scale": with_pass("blocks.0.attention", backends.fused_mask),
    "Inductor: a wrong decomposition": case(convnet.build, "act", backend=with_decomposition),
}
SOUND = {
    "Transformer, Inductor": case(SINGLE),
    "Transformer in bfloat16, Inductor": case(HALF),
    "Convolutional network, Inductor": case(convnet.build),
}
