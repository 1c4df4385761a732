"""The figures for traces in docs/tables/. Name the parts to run, or none for all."""

import copy
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import psutil
import torch

import ulpscope as us

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from helpers import transformer

DTYPES = ("float32", "bfloat16", "float16")
SEEDS = range(20)


def row(*cells: Any) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def faults() -> None:
    row("Fault", "Format", "Named as", "Right module", "Right operation and cause", "Error removed")
    for fault, (dtype, module, op, detail) in transformer.FAULTS.items():
        traces = [us.trace(*transformer.planted(fault, seed)) for seed in SEEDS]
        placed = [each for each in traces if each.culprit and each.culprit.module == module]
        named = sum((each.culprit.op, each.detail) == (op, detail) for each in placed)
        removed = f"{statistics.median(each.removed for each in placed):.0%}"
        row(fault.__name__.replace("_", " "), str(dtype)[6:], detail, len(placed), named, removed)
        if missed := Counter(each._headline() for each in traces if each not in placed):
            print(missed, file=sys.stderr)


def false_alarms() -> None:
    for dtype in DTYPES:
        traces = [us.trace(*transformer.build(getattr(torch, dtype), seed)) for seed in range(100)]
        row(dtype, dict(Counter(each.cause for each in traces)))


def distilgpt2() -> tuple[Any, Any]:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    text = (
        "The test passed on my machine and failed on yours, so we loosened the tolerance and went home. " * 4
    )
    return model.eval(), transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(
        text, return_tensors="pt"
    ).input_ids[:, :64]


def seconds(work: Callable[..., Any], *args: Any, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        with torch.no_grad():
            work(*args)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def through_cache(module: Any, inputs: Any, qkv: Any) -> Any:
    return qkv.to(torch.float8_e5m2).to(qkv.dtype)


def cost() -> None:
    original, tokens = distilgpt2()
    plain = seconds(original, tokens, repeats=21)
    print(f"float32 forward pass of {tokens.numel()} tokens: {plain:.3f} s")
    row("Format", "Its own forward pass", "Trace", "Trace with a fault, and its experiment")
    for dtype in DTYPES:
        model = copy.deepcopy(original).to(getattr(torch, dtype))
        times = [seconds(model, tokens, repeats=5), seconds(us.trace, model, tokens, repeats=3)]
        model.transformer.h[3].attn.c_attn.register_forward_hook(through_cache)
        times.append(seconds(us.trace, model, tokens, repeats=3))
        row(dtype, *(f"{each / plain:.2g}" if each < 10 * plain else round(each / plain) for each in times))


def smallest_fix() -> None:
    original, tokens = distilgpt2()
    found = us.trace(copy.deepcopy(original).bfloat16(), tokens[:, :32], against=original)
    print(f"{len([*original.modules()]) - 1} modules, and a gap of {found.final_error:.2f} roundings")
    row("Target", "Confirmed gap", "Modules", "Share of the traffic", "Runs")
    for target in (0.8, 0.6, 0.4, 0.2):
        fix = found.smallest_fix(target)
        row(target, f"{fix.error:.2g}", len(fix.modules), f"{fix.share:.0%}", fix.runs)


def peak(turns: str) -> None:
    """The blocks are run several times over, which adds steps and no weights."""
    model, tokens = distilgpt2()
    model.transformer.h = torch.nn.ModuleList([*model.transformer.h] * int(turns))
    seconds(model, tokens, repeats=1)
    process = psutil.Process()
    before = most = process.memory_info().rss
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(us.trace, model, tokens)
        while not wait([job], 0.002).done:
            most = max(most, process.memory_info().rss)
    row(f"{len(job.result().steps):,}", round((most - before) / 1e6))


def memory() -> None:
    row("Steps", "Peak memory beyond the model's (MB)")
    for turns in ("1", "4", "16"):
        subprocess.run([sys.executable, __file__, "--peak", turns], check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peak"]:
        peak(sys.argv[2])
    else:
        parts = {each.__name__: each for each in (faults, false_alarms, cost, memory, smallest_fix)}
        for name in sys.argv[1:] or parts:
            parts[name]()
