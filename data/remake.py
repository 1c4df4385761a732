"""Remakes the recordings in this folder from the installed builds."""

from pathlib import Path

import ulpscope as us

if __name__ == "__main__":
    sweep = us.sweep("matrix_exp", ["paddle", "torch", "scipy"], [(5, 5)], ["float64", "float32"], draws=400)
    sweep.save(Path(__file__).with_name("matrix_exp.parquet"), overwrite=True)
    print(sweep)
