"""Who is blamed across the catalogue: `python benchmarks/catalogue.py [OPERATOR ...]`.

Every backend's call is judged twice: by the operator's exact form, and as a plain function with no op=.
"""

import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator

import ulpscope as us
from ulpscope._operators.distributions import Cell
from ulpscope._operators.lookup import CATALOGUE
from ulpscope._operators.operator import Operator
from ulpscope._sides.resolve import IN_PROCESS, resolve, runnable

DTYPES = ("float64", "float32", "float16", "bfloat16")
DISTRIBUTIONS = ("uniform", "normal")


def judged(op: Operator) -> Iterator[tuple[str, str, str, str, float]]:
    """Rows of (method, backend, dtype, outcome, ULP). Each function is paired with the next that runs."""
    backends = [name for name in runnable(op) if name in IN_PROCESS]
    for dtype in DTYPES:
        for distribution in DISTRIBUTIONS:
            cell, able = Cell.of(op.shapes[-1], dtype, distribution, 1), {}
            inputs = cell.inputs(op, cell.rng(0, 0))
            for name in backends:
                side = us.diagnose(name, "exact", inputs, op.name).actual
                if side.status == "ok":
                    able[name] = us.on(name, resolve(name, op).function)
                    yield "with op=", name, dtype, side.grade, side.max_ulp
            names = list(able)
            for name, other in zip(names, [*names[1:], *names[:1]], strict=True):
                verdict = us.diagnose(able[name], able[other], inputs)
                blamed = verdict.culprit in ("actual", "both")
                outcome = (
                    "faulty"
                    if blamed
                    else "unclear"
                    if verdict.culprit == "undecided"
                    else verdict.actual.grade
                )
                outcome = (
                    "another formula" if verdict.cause == "different_formula" and not blamed else outcome
                )
                yield "without op=", name, dtype, outcome, verdict.actual.max_ulp


def main(names: list[str]) -> None:
    warnings.simplefilter("ignore")
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    exceptions: dict[tuple[str, str, str, str], dict[str, float]] = defaultdict(dict)
    for name in names or CATALOGUE:
        for method, backend, dtype, outcome, ulps in judged(CATALOGUE[name]):
            totals[method][outcome] += 1
            if outcome in ("faulty", "another formula"):
                found = exceptions[name, backend, method, outcome]
                found[dtype] = max(ulps, found.get(dtype, 0))
    kinds = ("sound", "unclear", "another formula", "faulty")
    print(f"| Judged | {' | '.join(kind.capitalize() for kind in kinds)} |\n|{'---|' * 5}")
    for method, counts in totals.items():
        print(f"| {method} | {' | '.join(f'{counts[kind]:,}' for kind in kinds)} |")
    for key, found in exceptions.items():
        print(*key, ", ".join(f"{dtype} {ulps:.2g} ULP" for dtype, ulps in found.items()), sep="; ")


if __name__ == "__main__":
    main(sys.argv[1:])
