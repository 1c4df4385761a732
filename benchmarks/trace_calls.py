"""Two ways to call a tiny GPT-2 or Llama with random weights, for `trace_runtimes.py`."""

import functools
from typing import Any

import torch
import transformers

CONFIGS = {
    "GPT-2": transformers.GPT2Config(n_layer=2, n_head=2, n_embd=16, vocab_size=50, initializer_range=0.2),
    "Llama": transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.2,
    ),
}
POSITIONS = {"GPT-2": "transformer.wpe", "Llama": "model.rotary_emb"}
ATTENTION = {"GPT-2": "transformer.h.{}.attn", "Llama": "model.layers.{}.self_attn"}
PROMPT, LENGTH, PADDING = 4, 7, 2


def built(name: str, seed: int) -> tuple[Any, Any]:
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[name]).eval(), torch.randint(50, (2, LENGTH))


def decoding(name: str, fault: str, seed: int) -> tuple[Any, ...]:
    model, ids = built(name, seed)

    def decode(ids: Any) -> Any:
        cache = transformers.DynamicCache()
        logits = [model(ids[:, :PROMPT], past_key_values=cache).logits]
        for i in range(PROMPT, LENGTH):
            positions, layer = torch.tensor([[i - (fault == "offset")]]), cache.layers[1]
            if fault == "stale":
                layer.values[:, :, -1] = layer.values[:, :, -2]
            if fault == "float16":
                layer.keys = layer.keys.half().float()
            logits.append(model(ids[:, i : i + 1], past_key_values=cache, position_ids=positions).logits)
        return torch.cat(logits, 1)

    return decode, ids, lambda ids: model(ids).logits


def padded(name: str, is_masked: bool, seed: int) -> tuple[Any, ...]:
    model, ids = built(name, seed)
    mask = torch.ones_like(ids)
    mask[1, :PADDING] = 0
    options = {
        "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
        "attention_mask": mask if is_masked else None,
    }
    return (
        lambda ids: model(ids[1:, PADDING:]).logits,
        ids,
        lambda ids: model(ids, **options).logits[1:, PADDING:],
    )


def with_module(module: str, make: Any, *args: Any) -> Any:
    return lambda seed: (*make(*args, seed), module)


FAULTS, SOUND = {}, {}
for name in CONFIGS:
    FAULTS |= {
        f"{name}: positions 1 too low": with_module(POSITIONS[name], decoding, name, "offset"),
        f"{name}: stale cache": with_module(ATTENTION[name].format(1), decoding, name, "stale"),
        f"{name}: cache cast to float16 by the loop": with_module("", decoding, name, "float16"),
        f"{name}: no padding mask": with_module(ATTENTION[name].format(0), padded, name, False),
    }
    SOUND |= {
        f"{name}: decoding against prefill": functools.partial(decoding, name, ""),
        f"{name}: a row against its padded batch": functools.partial(padded, name, True),
    }
