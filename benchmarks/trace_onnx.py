"""ONNX's cases for trace_runtimes.py. Run alone, it measures `pretrained` models and `memory`."""

import copy
import functools
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import psutil
import torch
from trace_runtimes import head, row
from traces import distilgpt2

import ulpscope as us

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from helpers import exports

logging.getLogger("torch.onnx").setLevel(logging.ERROR)
FOLDER = tempfile.TemporaryDirectory()
PATH = str(Path(FOLDER.name) / "model.onnx")
EXPORTERS = ("dynamo", "torchscript", "nameless")


def _planted(fault: Any, exporter: str, seed: int) -> tuple[Any, ...]:
    if fault in exports.FAULTS:
        return *exports.planted(fault, PATH, exporter, seed), exports.FAULTS[fault][1]
    return *exports.runtime_fault(fault, PATH, exporter, seed), "middle"


def _sound(kind: str, exporter: str, seed: int) -> tuple[Any, ...]:
    model, inputs = exports.MODELS[kind](seed)
    return exports.exported(model, inputs, PATH, exporter), inputs, model


def _by_turns(fault: Any, seed: int) -> tuple[Any, ...]:
    """The three seeds of a fault use the three kinds of file."""
    return _planted(fault, EXPORTERS[seed % 3], seed)


FAULTS = {
    fault.__name__.replace("_", " "): functools.partial(_by_turns, fault)
    for fault in (*exports.FAULTS, exports.small_elu, exports.fourth_power_norm)
}
SOUND = {
    f"{kind}, {exporter}": functools.partial(_sound, kind, exporter)
    for kind in exports.MODELS
    for exporter in EXPORTERS
}


def _cpu_seconds(work: Any) -> float:
    start = time.process_time()
    with torch.no_grad():
        work()
    return time.process_time() - start


def _timed(title: str, version: Any, inputs: dict[str, Any], model: Any) -> None:
    plain = statistics.median(_cpu_seconds(lambda: model(**inputs)) for _ in range(5))
    found: list[us.Trace] = []
    cost = _cpu_seconds(lambda: found.append(us.trace(version, inputs, against=model)))
    removed = f"{found[0].removed:.0%}" if found[0].culprit else ""
    row(title, f"{len(found[0].steps):,}", found[0]._headline(), removed, round(cost / plain))
    print(found[0], file=sys.stderr)


def pretrained() -> None:
    import huggingface_hub
    import transformers

    head("Model", "Steps", "Answer", "Gap removed", "Forward passes")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False).eval()
    texts = ["The test passed on my machine and failed on yours. " * 5, "So we loosened the tolerance."]
    inputs = dict(transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt"))
    path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    _timed("MiniLM, Xenova's published export", us.on("onnxruntime", path), inputs, model)
    model, tokens = distilgpt2()
    _timed("distilgpt2", exports.exported(model, tokens, PATH, "dynamo"), {"input_ids": tokens}, model)
    changed = copy.deepcopy(model)
    for block in changed.transformer.h:
        block.mlp.act = torch.nn.GELU()
    version = exports.exported(changed, tokens, PATH, "dynamo")
    _timed("distilgpt2, exported with the exact GELU", version, {"input_ids": tokens}, model)
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    image = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    _timed("ResNet-50", exports.exported(model, image, PATH), {"pixel_values": image}, model)


# How often each stack calls its layer. The amplifying one has suspects, so torch reruns it many times.
STACKS = {"well conditioned": (4, 16, 64, 128), "amplifying": (2, 8, 32)}


def _stack(kind: str, layers: int, rows: int = 1024) -> tuple[Any, Any]:
    """One layer is called over and over, which adds nodes of 0.26 MB each and no weights."""
    torch.manual_seed(0)
    layer = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.LayerNorm(64))
    if kind == "amplifying":
        layer.append(torch.nn.Tanh())
    else:
        torch.nn.init.orthogonal_(layer[0].weight)
    return torch.nn.Sequential(*[layer] * layers).eval(), torch.randn(rows, 64)


def peak(kind: str, layers: str, path: str) -> None:
    model, x = _stack(kind, 1, rows=2)
    us.trace(us.on("onnxruntime", f"{path}.small.onnx"), x, against=model)  # so that imports do not count
    (model, x), version, process = _stack(kind, int(layers)), us.on("onnxruntime", path), psutil.Process()
    before = most = process.memory_info().rss
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(us.trace, version, x, against=model)
        while not wait([job], 0.002).done:
            most = max(most, process.memory_info().rss)
    row(kind, len(job.result().steps), round((most - before) / 1e6), job.result().cause)


def memory() -> None:
    head("Stack", "Steps", "Peak memory (MB)", "Answer")
    for kind, depths in STACKS.items():
        exports.exported(*_stack(kind, 1, rows=2), f"{PATH}.small.onnx")
        for layers in depths:
            exports.exported(*_stack(kind, layers), PATH)
            subprocess.run([sys.executable, __file__, "--peak", kind, str(layers), PATH], check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peak"]:
        peak(*sys.argv[2:])
    else:
        for name in sys.argv[1:] or ("pretrained", "memory"):
            {"pretrained": pretrained, "memory": memory}[name]()
