"""The figures for large sweeps in docs/tables/speed.md. Name the parts to run, or none for all."""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

import ulpscope as us

SIZES = (10_000, 100_000)
COMMAND = "-m ulpscope sweep sum --sides numpy,exact --shapes 4,16 --dtypes float32"


def measured(cases: int, out: Path, flags: Sequence[str], others: Sequence[psutil.Process]) -> str:
    """The time of the whole command, its peak memory, and that of its largest worker."""
    arguments = [sys.executable, *COMMAND.split(), "--draws", str(cases // 2), "--out", str(out), *flags]
    began, own, worker = time.perf_counter(), 0, 0
    command = psutil.Popen(arguments, stdout=subprocess.DEVNULL)
    while command.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            own = max(own, command.memory_info().rss)
            worker = max([worker, *(each.memory_info().rss for each in (*command.children(), *others))])
        time.sleep(0.02)
    seconds = time.perf_counter() - began
    assert command.returncode == 0
    memory = f"{own / 2**20:.0f} MiB | " + (f"{worker / 2**20:.0f} MiB" if worker else "-")
    return f"{cases:,} | {seconds:.1f} s | {seconds / cases * 1e3:.2f} ms | {memory}"


def redraws(out: Path) -> str:
    """The time to open the explorer on the saved rows, and its slowest redraw."""
    began = time.perf_counter()
    panel = us.explore(out)
    times = [time.perf_counter() - began]
    for against in ("size", "magnitude", "norm"):
        before, began = panel._errors, time.perf_counter()
        panel._handle("against", against)
        times.append(time.perf_counter() - began)
        assert panel._errors != before
    return f"{times[0]:.2f} s | {max(times[1:]):.2f} s"


def table(label: str, flags: Sequence[str] = (), others: Sequence[psutil.Process] = ()) -> None:
    for cases in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder)
            print(f"| {label} | {measured(cases, out, flags, others)} | {redraws(out)} |", flush=True)


def serial() -> None:
    table("serial")


def jobs() -> None:
    table("`--jobs 2`", ["--jobs", "2"])


def dask() -> None:
    from distributed import LocalCluster

    local = {
        "host": "127.0.0.1",
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
        workers = [psutil.Process(each.pid) for each in cluster.workers.values()]
        table("Dask, 2 workers", ["--scheduler", cluster.scheduler_address], workers)


if __name__ == "__main__":
    # The first panel of a process also pays for its imports.
    us.explore(us.sweep("sum", ["numpy"], draws=1))
    print("| Run | Cases | Time | Per case | Peak memory | Of a worker | Explorer opens | Redraws |")
    for part in sys.argv[1:] or ("serial", "jobs", "dask"):
        {"serial": serial, "jobs": jobs, "dask": dask}[part]()
