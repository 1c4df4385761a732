"""Remakes the recordings in this folder from real builds. Name some to remake only those."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import builds
import numpy as np

import ulpscope as us
from ulpscope._sides import environments
from ulpscope._sides.builds import JOURNAL, from_journal

HERE = Path(__file__).absolute().parent
MATRICES = {"op": "matrix_exp", "shapes": [(5, 5)], "inputs": [np.random.RandomState(123).random((5, 5))]}
SCRIPTED = {
    "scipy114": MATRICES | {"sides": ["scipy"]},
    "scipy117": MATRICES | {"sides": ["scipy"]},
    "arm114": MATRICES | {"sides": ["paddle", "scipy"]},
    "arm117": MATRICES | {"sides": ["paddle", "scipy"]},
    "torch_default": {"op": "softmax", "sides": ["torch"], "shapes": [(64,)], "dtypes": "float32"},
}


def sweep() -> None:
    found = us.sweep("matrix_exp", ["paddle", "torch", "scipy"], [(5, 5)], ["float64", "float32"], draws=400)
    found.save(HERE / "matrix_exp.parquet", overwrite=True)


def scripts() -> None:
    """As the owner of another machine would: each build runs the script that `record` writes."""
    for name, plan in SCRIPTED.items():
        with tempfile.TemporaryDirectory() as folder:
            script = us.record(path=Path(folder, "record.py"), **plan)
            env, result = environments.get(name), Path(folder, "result.json.gz")
            subprocess.run([env.python, script, "-o", result], env=env.process_variables(), check=True)
            (HERE / f"{name}.json.gz").write_bytes(result.read_bytes())


def notebooks() -> None:
    """Whatever these notebooks ask of a live build is recorded, so that they can be replayed whole."""
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            HERE.parent / "tests/helpers/execution.py",
            *sorted(HERE.parent.glob("notebooks/0[2-5]*")),
        ]
        subprocess.run(command, env=os.environ | {JOURNAL: folder}, check=True)
        for journal in Path(folder).glob("*.jsonl"):
            (HERE / f"{journal.stem}.json.gz").write_bytes(from_journal(journal))


if __name__ == "__main__":
    builds.add_missing()
    for part in (sweep, scripts, notebooks):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
