"""Times `compare` beside other checkers and a plain read, and measures its memory and its import.

Arguments pick parts: speed, shapes, memory, files, start. The files need 8 GB of disk.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import psutil

import ulpscope as us

DTYPES = [np.dtype(kind) for kind in (np.float64, np.float32, np.float16, ml_dtypes.bfloat16)]


def best(call: Callable[[], Any], budget: float = 0.6) -> float:
    """The shortest of as many runs as fit the budget. A failed assertion is part of the work."""
    times: list[float] = []
    # The first run may pay for imports, unless it is long.
    while sum(times) < budget or (len(times) == 1 and times[0] < 2):
        start = time.perf_counter()
        with contextlib.suppress(AssertionError):
            call()
        times.append(time.perf_counter() - start)
    return min(times)


def pair(dtype: np.dtype, size: int) -> tuple[np.ndarray, np.ndarray, float]:
    """Normal values, and the same with a relative error of about half an eps."""
    rng, eps = np.random.default_rng(0), float(ml_dtypes.finfo(dtype).eps)
    a, e = np.empty(size, dtype), np.empty(size, dtype)
    for start in range(0, size, 10**6):
        values, noise = rng.standard_normal((2, min(size - start, 10**6)))
        a[start : start + 10**6], e[start : start + 10**6] = values * (1 + eps * noise / 2), values
    return a, e, eps


def read(a: np.ndarray, e: np.ndarray) -> None:
    """NumPy's fastest way through every byte."""
    for x in (a, e):
        np.bitwise_or.reduce(x.ravel().view(np.uint64))


def show(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} µs" if seconds < 1e-3 else f"{float(f'{seconds * 1e3:.3g}'):,g} ms"


def speed() -> None:
    import torch

    print("| Elements | dtype | Result | Read | compare | assert_close | allclose | max_ulp | torch |")
    for dtype in DTYPES:
        whole = pair(dtype, 10**8)
        us.compare(*whole[:2])
        for size in (10**2, 10**5, 2 * 10**7, 10**8):
            a, e, eps = whole[0][:size], whole[1][:size], whole[2]
            x, y = (
                torch.from_numpy(s.view(f"i{s.itemsize}")).view(getattr(torch, dtype.name)) for s in (a, e)
            )
            for result, scale in (("passes", 8), ("fails", 1 / 8)):
                limit = {"rtol": eps * scale, "atol": eps * scale / 8}
                assert us.compare(a, e, **limit).ok == (result == "passes")
                calls = [
                    partial(read, a, e),
                    partial(us.compare, a, e, **limit),
                    partial(us.assert_close, a, e, **limit),
                    partial(np.testing.assert_allclose, a, e, **limit),
                    partial(np.testing.assert_array_max_ulp, a, e, int(scale)),
                    partial(torch.testing.assert_close, x, y, **limit),
                ]
                cells = []
                for call in calls:
                    try:
                        cells.append(show(best(call)))
                    except (TypeError, ValueError):
                        cells.append("refuses")
                print(f"| {size:.0e} | {dtype} | {result} | {' | '.join(cells)} |", flush=True)


def hard_cases(a: np.ndarray, e: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    return {
        "flat": (a, e),
        "1000 columns": (a.reshape(-1, 1000), e.reshape(-1, 1000)),
        "4 columns": (a.reshape(-1, 4), e.reshape(-1, 4)),
        "reversed": (a[::-1], e[::-1]),
        "transposed": (a.reshape(-1, 1000).T, e.reshape(-1, 1000).T),
        "all zeros": (e - e, e),
        "against float64": (a, e.astype(np.float64)),
    }


def shapes() -> None:
    print("Time of compare over that of a plain read, for 2e7 elements")
    for dtype in DTYPES:
        a, e, eps = pair(dtype, 2 * 10**7)
        us.compare(a, e)
        ratios = {
            name: round(
                best(partial(us.compare, *sides, rtol=8 * eps, atol=eps)) / best(partial(read, a, e)), 1
            )
            for name, sides in hard_cases(a, e).items()
        }
        print(dtype, ratios, flush=True)


def memory() -> None:
    a, e, eps = pair(DTYPES[1], 10**8)
    others = {"complex": (a.view("c8"), e.view("c8")), "integers": (a.view("i4"), e.view("i4"))}
    for name, sides in (hard_cases(a, e) | others).items():
        us.compare(*(side[: 2 * 10**7 * len(side) // side.size] for side in sides))
        tracemalloc.start()
        start = time.perf_counter()
        us.compare(*sides, rtol=eps)
        took, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(
            f"{name}: {peak / 1e6:.1f} MB extra, {took / sides[0].size * 1e9:.2g} ns an element", flush=True
        )


def command(*arguments: Any) -> tuple[float, float]:
    """Seconds, and the peak resident megabytes."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, process.memory_info().rss)
        time.sleep(0.002)
    assert process.returncode == 0
    return time.perf_counter() - start, peak / 1e6


def files() -> None:
    piece = pair(DTYPES[1], 10**7)[:2]
    for suffix in (".npy", ".safetensors"):
        for pieces in (2, 100):
            size = pieces * piece[0].size
            with tempfile.TemporaryDirectory() as folder:
                paths = [Path(folder, name + suffix) for name in "ae"]
                for path, values in zip(paths, piece, strict=True):
                    with path.open("wb") as file:
                        if suffix == ".npy":
                            header = {"descr": "<f4", "fortran_order": False, "shape": (size // 1000, 1000)}
                            np.lib.format.write_array_header_1_0(file, header)
                        else:
                            entry = {
                                "dtype": "F32",
                                "shape": [size // 1000, 1000],
                                "data_offsets": [0, 4 * size],
                            }
                            text = json.dumps({"w": entry}).encode().ljust(120)
                            file.write(len(text).to_bytes(8, "little") + text)
                        for _ in range(pieces):
                            file.write(values.data)
                took, peak = command("-m", "ulpscope", "compare", *paths, "--rtol", 1e-6)
                print(
                    f"two {suffix} files of {4 * size / 1e9:g} GB: {took:.1f} s, {peak:.0f} MB resident",
                    flush=True,
                )


def start() -> None:
    for code in (
        "import ulpscope",
        "from ulpscope import assert_close; assert_close(numpy.ones(9), numpy.ones(9))",
        "from ulpscope import compare; x = numpy.broadcast_to(1.0, 10**7); compare(x, x)",
    ):
        timed = f"import time, numpy; t = time.perf_counter(); {code}; print(time.perf_counter() - t)"
        times = [float(subprocess.check_output([sys.executable, "-c", timed])) for _ in range(7)]
        print(f"{np.median(times):.3f} s: {code}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in (speed, shapes, memory, files, start):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()
