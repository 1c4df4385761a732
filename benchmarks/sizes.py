"""Measures the time and memory of `diagnose` at real sizes, each case in a fresh process.

A pass is one call of the RMSNorm reference in float64, or one forward pass of the model in its own dtype.
Calls count how often ulpscope ran the first side, and the second side or `op=`. The model is downloaded from
the Hugging Face Hub.
"""

import argparse
import multiprocessing
import re
import resource
import sys
import time
import timeit
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import ulpscope as us

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 11
TEXT = "The quick brown fox jumps over the lazy dog and runs far away into the woods."
HEADER = ("Case", "Seconds", "Passes", "Target", "Calls", "GB before", "Peak GB", "Verdict")
CALLS: Counter[str] = Counter()


class Job(NamedTuple):
    verdict: Callable[[], Any]
    # Returns the seconds of one pass. It runs last, so that it adds nothing to the peak.
    one_pass: Callable[[], float]


def formula(x: Tensor, w: Tensor) -> Tensor:
    h = x.to(torch.promote_types(x.dtype, torch.float32))
    return w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def reference(x: Tensor, w: Tensor) -> Tensor:
    CALLS["second"] += 1
    return formula(x, w)


def transparent(x: Tensor, w: Tensor) -> Tensor:
    CALLS["first"] += 1
    h = x.float()
    return (h / torch.sqrt((h * h).mean(-1, keepdim=True) + 1e-6) * w.float()).to(x.dtype)


def black_box(eps: float = 1e-6, left_out: int = 0) -> Callable[[Tensor, Tensor], Tensor]:
    def kernel(x: Tensor, w: Tensor) -> Tensor:
        CALLS["first"] += 1
        h = x.float().cpu().numpy()
        summed = h[:, : h.shape[1] - left_out]
        mean = np.einsum("ij,ij->i", summed, summed)[:, None] / h.shape[1]
        y = h / np.sqrt(mean + eps)
        y *= w.float().cpu().numpy()
        return torch.from_numpy(y).to(x)

    return kernel


def fastest(call: Callable[[], Any]) -> float:
    return min(timeit.repeat(call, number=1, repeat=5))


def finished(x: Tensor, w: Tensor) -> float:
    """Reading a result waits for a GPU."""
    return formula(x, w)[0, 0].item()


def norm_job(kind: str, with_op: bool, rows: int, columns: int, device: str = "cpu") -> Job:
    kernel = {
        "sound black box": black_box(),
        "sound transparent function": transparent,
        "wrong eps": black_box(eps=1e-5),
        "tail left out": black_box(left_out=columns // 16),
    }[kind]
    torch.manual_seed(0)
    x = torch.empty(rows, columns, dtype=torch.bfloat16).normal_(std=0.005 if kind == "wrong eps" else 1.0)
    w = torch.empty(columns, dtype=torch.bfloat16).normal_(1.0, 0.1)
    x, w = x.to(device), w.to(device)
    return Job(
        lambda: us.diagnose(kernel, reference, (x, w), op=reference if with_op else None),
        lambda: fastest(partial(finished, x.double(), w.double())),
    )


def model_job(alone: bool, dtype: str, layers: int | None) -> Job:
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()

    def load(attention: str, side: str) -> torch.nn.Module:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            MODEL,
            dtype=getattr(torch, dtype),
            attn_implementation=attention,
            use_cache=False,
            **({"num_hidden_layers": layers} if layers else {}),
        )
        model.register_forward_pre_hook(lambda *_: CALLS.update([side]))
        return model.eval()

    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids[:, :TOKENS]
    first, second = load("eager", "first"), "exact" if alone else load("sdpa", "second")
    return Job(
        lambda: us.diagnose(first, second, (ids,)), torch.no_grad()(lambda: fastest(lambda: first(ids)))
    )


def peak_gb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def measure(name: str, target: str, prepare: Callable[[], Job]) -> list[str]:
    job = prepare()
    # A first verdict imports much of ulpscope and of torch, which takes as long at any size.
    norm_job("sound black box", True, 4, 64).verdict()
    CALLS.clear()
    before, start = peak_gb(), time.perf_counter()
    verdict = job.verdict()
    seconds, peak = time.perf_counter() - start, peak_gb()
    calls = f"{CALLS['first']} + {CALLS['second']}"
    figures = [
        f"{seconds:.1f}",
        f"{seconds / job.one_pass():.0f}",
        target,
        calls,
        f"{before:.2f}",
        f"{peak:.2f}",
    ]
    return [name, *figures, str(verdict).splitlines()[0]]


def cases(options: argparse.Namespace) -> list[tuple[str, str, Callable[[], Job]]]:
    """Each has a name, a target, and what sets it up."""
    norms = [
        ("sound black box", True, "20 passes, 1.2 GB"),
        ("sound black box", False, "20 passes, 1.2 GB"),
        ("sound transparent function", True, "20 passes, 1.2 GB"),
        ("sound transparent function", False, "20 passes, 1.2 GB"),
        ("wrong eps", True, "60 passes"),
        ("tail left out", True, "60 passes"),
    ]
    found: list[tuple[str, str, Callable[[], Job]]] = []
    for rows in (options.rows, options.rows // 4):
        for kind, with_op, target in norms:
            name = f"RMSNorm {rows}x{options.columns}, {kind}, {'with' if with_op else 'without'} op="
            job = partial(norm_job, kind, with_op, rows, options.columns, options.device)
            found.append((name, target if rows == options.rows else "", job))
    model = f"SmolLM2-135M, {options.model_dtype}"
    if options.layers:
        model += f", first {options.layers} layers"
    for against, alone in (("sdpa", False), ("exact", True)):
        job = partial(model_job, alone, options.model_dtype, options.layers)
        found.append((f"{model}, eager against {against}", "60 passes", job))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only cases whose name matches this regex")
    parser.add_argument("--rows", type=int, default=2048, help="a quarter of them is measured too")
    parser.add_argument("--columns", type=int, default=4096)
    parser.add_argument("--device", default="cpu", help="of the RMSNorm")
    parser.add_argument("--model-dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--layers", type=int, help="keep only the model's first layers")
    options = parser.parse_args()
    chosen = [case for case in cases(options) if re.search(options.pattern, case[0])]
    if not chosen:
        parser.error(f"no case's name matches {options.pattern!r}")
    print(f"torch {torch.__version__}, threads: {torch.get_num_threads()}. RMSNorm is in bfloat16.\n")
    print(f"| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|", flush=True)
    for case in chosen:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(f"| {' | '.join(process.submit(measure, *case).result())} |", flush=True)


if __name__ == "__main__":
    main()
