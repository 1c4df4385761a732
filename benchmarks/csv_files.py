"""Time and peak memory of reading a CSV file of 120 MB. Each is read in a process of its own."""

import io
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import ulpscope as us

SIZE = 120 * 10**6
# The format of a number, and how many are in a row.
TABLES = (("%.18e", 100), ("%.6f", 100), ("%.9g", 1), ("%.9g", 4096), ("%d", 100))


def write(path: Path, form: str, width: int) -> None:
    values = np.random.default_rng(0).standard_normal((100_000 // width, width)) * 100
    np.savetxt(piece := io.BytesIO(), values, form, delimiter=",")
    with path.open("wb") as file:
        file.writelines([piece.getvalue()] * round(SIZE / piece.tell()))


def measure(path: str) -> None:
    start = time.process_time()
    values = us.load(path)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{values.size:,} | {time.process_time() - start:.1f} s | {peak / 1e6:.0f} MB |")


def main() -> None:
    print("| Format | Columns | Values | CPU time | Peak memory |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for form, width in TABLES:
            write(path := Path(folder, "table.csv"), form, width)
            print(f"| `{form}` | {width:,} | ", end="", flush=True)
            subprocess.run([sys.executable, __file__, path], check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    else:
        main()
