"""Measures `calibrate` against drawing and running both sides as often, each case in a fresh process."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

import ulpscope as us

EARLY, TIMED = 30, 100
HEADER = (
    "Case",
    "Draws",
    "CPU seconds",
    "Drawing and running",
    "Ratio",
    "GB before",
    "By draw 30",
    "Peak GB",
)
CASES: dict[str, Any] = {
    "attention, 1x4x128x64": (
        F.scaled_dot_product_attention,
        lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v,
        [(1, 4, 128, 64)] * 3,
    ),
    "silu, 1000x1000": (F.silu, lambda x: x * x.sigmoid(), [(1000, 1000)]),
}


def measure(name: str) -> list[str]:
    torch.set_num_threads(1)
    (actual, expected, shapes), rng, peaks = CASES[name], np.random.default_rng(0), []

    def draw(rng: np.random.Generator) -> tuple[torch.Tensor, ...]:
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
        return tuple(torch.from_numpy(rng.standard_normal(shape, np.float32)) for shape in shapes)

    start = time.process_time()
    for _ in range(TIMED):
        inputs = draw(rng)
        actual(*inputs), expected(*inputs)
    one_draw, start = (time.process_time() - start) / TIMED, time.process_time()
    peaks.clear()
    us.calibrate(actual, expected, draw, progress=False)
    seconds, draws = time.process_time() - start, len(peaks) - 1
    draw(rng)
    times = seconds, draws * one_draw, seconds / (draws * one_draw)
    memory = peaks[0], peaks[EARLY], peaks[-1]
    return [name, f"{draws:,}", *(f"{x:.1f}" for x in times), *(f"{x:.2f}" for x in memory)]


if __name__ == "__main__":
    print(f"| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|", flush=True)
    for case in CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(f"| {' | '.join(process.submit(measure, case).result())} |", flush=True)
