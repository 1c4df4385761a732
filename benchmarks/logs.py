"""Time and peak memory of reading logs of 20 and 200 MB. Each is read in a process of its own."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ulpscope._common.text import Source
from ulpscope._readers import logs

STAMP = "2025-03-04T05:06:07.1234567Z "
REPORT = """\
_________________ test_softmax[{n}] _________________
E   AssertionError:
E   Not equal to tolerance rtol=1e-06, atol=0
E
E   Mismatched elements: 1 / 3 (33.3%)
E   Max absolute difference among violations: 0.25
E   Max relative difference among violations: 0.5
E    ACTUAL: array([0.25, 0.25, 0.25], dtype=float32)
E    DESIRED: array([0.25, 0.25, 0.5 ], dtype=float32)
"""
LOGS = {
    "quiet": STAMP + "tests/test_softmax.py::test_rows[float32-{n}] PASSED [ 42%]\n",
    "all failures": REPORT,
    "one line": "step {n} of many, with no line break; ",
}


def write(path: Path, piece: str, size: int) -> None:
    with path.open("w", encoding="ascii") as file:
        n = 0
        while size > 0:
            size -= file.write(piece.format(n=(n := n + 1)))


def measure(path: str) -> None:
    start = time.process_time()
    found = sum(1 for _ in logs.failures(Source.of(path)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{found:,} | {time.process_time() - start:.1f} s | {peak / 1e6:.0f} MB |")


def main() -> None:
    print("| Log | Size | Failures | CPU time | Peak memory |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "test.log"
        for name, piece in LOGS.items():
            for megabytes in (20, 200):
                write(path, piece, megabytes * 10**6)
                print(f"| {name} | {megabytes} MB | ", end="", flush=True)
                subprocess.run([sys.executable, __file__, path], check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    else:
        main()
