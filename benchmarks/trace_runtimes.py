"""The tables of docs/tables/trace.md. Name the runtimes to run, as in `onnx`, or none for all.

Each runtime has a file `trace_<runtime>.py` with two dicts, from a case's title to a function of a seed:

- `FAULTS`, whose functions give the version, the inputs, the torch model and the faulty module's path;
- `SOUND`, whose functions give the first three.
"""

import importlib
import statistics
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import ulpscope as us

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests"))

FAULT_SEEDS, SOUND_SEEDS = range(3), range(10)


def row(*cells: Any) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def head(*cells: str) -> None:
    print(f"\n| {' | '.join(cells)} |\n{'|---' * len(cells)}|")


def traced(seed: int, version: Any, inputs: Any, model: Any) -> us.Trace:
    """Odd seeds give the torch model first."""
    return us.trace(model, inputs, against=version) if seed % 2 else us.trace(version, inputs, against=model)


def faults(cases: dict[str, Any]) -> None:
    head("Fault", f"Right module, of {len(FAULT_SEEDS)}", "Other module", "Named as", "Gap removed")
    for title, make in cases.items():
        right, others = [], 0
        for seed in FAULT_SEEDS:
            *case, module = make(seed)
            if (found := traced(seed, *case)).culprit and found.culprit.module == module:
                right.append(found)
            else:
                others += bool(found.culprit)
                print(f"{title}, seed {seed}: {found}", file=sys.stderr)
        removed = f"{statistics.median(each.removed for each in right):.0%}" if right else ""
        row(title, len(right), others, ", ".join(sorted({each.detail for each in right})), removed)


def sound(cases: dict[str, Any]) -> None:
    head("Sound version", f"Blamed, of {len(SOUND_SEEDS)}", "Answers")
    for title, make in cases.items():
        traces = [traced(seed, *make(seed)) for seed in SOUND_SEEDS]
        causes = ", ".join(f"{n} {cause}" for cause, n in Counter(each.cause for each in traces).items())
        row(title, sum(bool(each.culprit) for each in traces), causes)


if __name__ == "__main__":
    known = sorted({path.stem.removeprefix("trace_") for path in HERE.glob("trace_*.py")} - {"runtimes"})
    for runtime in sys.argv[1:] or known:
        cases = importlib.import_module(f"trace_{runtime}")
        print(f"\n## {runtime}")
        faults(cases.FAULTS)
        sound(cases.SOUND)
