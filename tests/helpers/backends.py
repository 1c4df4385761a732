"""Faulty torch.compile backends and Inductor options, for `transformer` and `convnet`."""

import operator

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional as F

aten = torch.ops.aten


def module_of(node):
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    return stack[-1][0] if stack else ""


def editing(target, module, edit):
    """A backend that calls `edit` on each node with this target, in the modules whose path ends so."""

    def backend(graph, inputs):
        for node in list(graph.graph.nodes):
            if node.target == target and module_of(node).endswith(module):
                edit(node)
        graph.recompile()
        return graph.forward

    return backend


def tanh_gelu(node):
    node.update_kwarg("approximate", "tanh")


def large_eps(node):
    node.update_arg(4, 1e-3)


def shifted_mask(node):
    node.update_arg(1, 2)


def other_axis(node):
    node.update_arg(1, -2)


def no_bias(node):
    node.update_arg(2, None)


def bfloat16_linear(x, weight, bias):
    return F.linear(x.bfloat16(), weight.bfloat16(), bias.bfloat16()).to(x.dtype)


def narrow_product(node):
    node.target = bfloat16_linear


def clamped(node):
    node.target = lambda x, inplace: x.clamp_(0, 0.25)


def subtracted(node):
    node.target = operator.isub


def folding_without_mean(node):
    """A rewrite of two nodes, which applies only if one feeds the other."""
    if node.args[0].target == torch.conv2d:
        with node.graph.inserting_before(node):
            node.update_arg(1, node.graph.call_function(torch.zeros_like, (node.args[1],)))


def second_rsqrt(graph, inputs):
    """It finds its node by counting, as a fault in a scheduler may."""
    for node in [each for each in graph.graph.nodes if each.target == torch.rsqrt][1:2]:
        node.target = torch.reciprocal
    graph.recompile()
    return graph.forward


def scaling_results(graph, inputs):
    return lambda *args: [x * 1.001 for x in graph(*args)]


def crude_pooling(x, kernel, stride, padding, *rest):
    return F.max_pool2d(x, kernel, stride, padding)


def decomposing(graph, inputs):
    table = {aten.avg_pool2d.default: crude_pooling}
    return aot_autograd(fw_compiler=lambda graph, inputs: graph, decompositions=table)(graph, inputs)


def tanh_for_erf(graph):
    """A pass over Inductor's decomposed graph."""
    for node in graph.find_nodes(op="call_function", target=aten.erf.default):
        node.target = aten.tanh.default


def fused_mask(graph):
    """Another, which drops the scale of scores that go straight into a mask."""
    for node in graph.find_nodes(op="call_function", target=aten.where.self):
        if node.args[2].target == aten.div.Tensor:
            node.update_arg(2, node.args[2].args[0])


def steep_leaky_relu(x, slope=0.01):
    return torch.where(x > 0, x, x * (2 * slope))
