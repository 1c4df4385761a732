"""Two ways to call one model: decoding against prefill, and a row alone against its batch."""

import copy
import dataclasses
from collections import defaultdict

import pytest
import torch
from helpers.tensors import normal
from torch import nn

import ulpscope as us

IDS = torch.tensor([[3, 1, 3, 7, 3], [9, 9, 2, 5, 8]])
MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])


@pytest.fixture(scope="module")
def gpt2():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 8, "n_positions": 8, "vocab_size": 11}
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, initializer_range=0.3)).eval()


def decode(model, ids, first_position=None, spoil=lambda layer: None):
    from transformers import DynamicCache

    cache, logits = DynamicCache(), []
    for start, end in ((0, 3), (3, 4), (4, 5)):
        positions = torch.arange(end - start) + (start if first_position is None else first_position)
        logits.append(model(ids[:, start:end], cache, position_ids=positions[None]).logits)
        spoil(cache.layers[1])
    return torch.cat(logits, 1)


def stale(layer):
    layer.values[:, :, -1] = layer.values[:, :, -2]


def narrow(layer):
    layer.keys = layer.keys.half().float()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("fault", "module", "detail"),
    [
        ({}, None, ""),
        ({"first_position": 0}, "transformer.wpe", "different calls"),
        ({"spoil": stale}, "transformer.h.1.attn", "different calls"),
        ({"spoil": narrow}, "", "stray cast"),
    ],
    ids=["sound", "positions", "stale", "float16"],
)
def test_decoding_against_prefill(gpt2, fault, module, detail):
    found = us.trace(lambda ids: decode(gpt2, ids, **fault), IDS, against=lambda ids: gpt2(ids).logits)
    assert (found.culprit and found.culprit.module, found.detail) == (module, detail)
    assert found.removed > 0.9 if fault else found.cause == "rounding"


def test_a_padded_row_without_its_mask(gpt2):
    def batch(ids):
        return gpt2(ids, position_ids=(MASK.cumsum(1) - 1).clamp(min=0)).logits[1:, 2:]

    found = us.trace(batch, IDS, against=lambda ids: gpt2(ids[1:, 2:]).logits)
    assert found.culprit.module == "transformer.h.0.attn"
    assert "[1:2, 2:5, :] of [2, 5, 8]" in found.reason
    assert found.removed > 0.99


class Scaled(nn.Module):
    def forward(self, x):
        return x / x.abs().max()


def network(middle):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3), middle(), nn.ReLU(), nn.Conv2d(4, 4, 1), middle(), nn.Flatten()
    return nn.Sequential(*layers)


@pytest.mark.parametrize("middle", [Scaled, lambda: nn.BatchNorm2d(4)], ids=["scale", "batch norm"])
@pytest.mark.parametrize("is_copy", [False, True], ids=["one model", "a copy"])
def test_the_first_module_that_reads_other_rows_is_named(middle, is_copy):
    model, x = network(middle), normal(4, 2, 5, 5) * torch.tensor([3, 2, 1, 2]).reshape(4, 1, 1, 1)
    other = copy.deepcopy(model) if is_copy else model
    found = us.trace(lambda x: model(x[2:3]), x, against=lambda x: other(x)[2:3])
    assert (found.culprit.module, found.detail) == ("1", "different calls")
    assert ("training mode" in found.reason) == (middle is not Scaled)
    given = model[0](x).detach()
    expected = (model[1](given[2:3]) - model[1](given)[2:3]).abs().max().item()
    assert found.culprit.compare().max_abs == pytest.approx(expected, rel=1e-4)


def test_a_loop_over_rows_is_sound_and_shows_another_formula():
    model, x = network(lambda: nn.BatchNorm2d(4)).eval(), normal(3, 2, 5, 5)
    other = copy.deepcopy(model)

    def by_rows(x):
        return torch.cat([other(row) for row in x.split(1)])

    assert us.trace(model, x, against=by_rows).cause == "rounding"
    other[4].eps = 1e-3
    found = us.trace(model, x, against=by_rows)
    assert (found.culprit.module, found.detail) == ("4", "different code")


@dataclasses.dataclass
class State:
    total: torch.Tensor

    def __getitem__(self, key):
        return self.total

    def __setitem__(self, key, value):
        self.total = value


class RunningSum(nn.Module):
    def __init__(self, forgets=False):
        super().__init__()
        self.forgets = forgets

    def forward(self, x, caches):
        y = caches[0][0] + x.cumsum(0)
        caches[0][0] = (x if self.forgets else y)[-1]
        return y


@pytest.mark.parametrize(
    "cache", [lambda: [torch.zeros(4)], lambda: defaultdict(float), lambda: State(torch.zeros(4))]
)
def test_a_cache_in_a_plain_container_is_kept_up(cache):
    def run(model, *pieces):
        first, second = cache(), cache()
        return torch.cat([model[1](model[0](x, [first]), [second]) for x in pieces])

    model = nn.ModuleList([RunningSum(), RunningSum(forgets=True)])
    x = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))
    found = us.trace(lambda x: run(model, *x.split(1)), x, against=lambda x: run(model, x))
    assert found.culprit.module == "1" and found.modules.added_gap["0"] < 1
