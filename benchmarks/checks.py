"""Runs `check` on kernels whose bugs their example hides, and on their sound twins. Prints Markdown.

python benchmarks/checks.py [PROBLEM ...] > docs/tables/check.md
"""

import sys
import time
from typing import Any

from check_kernels import PROBLEMS, Problem

import ulpscope as us


def run(problem: Problem, bug: str) -> tuple[Any, float]:
    """The result, and the seconds that the call took."""
    before = time.perf_counter()
    found = us.check(
        problem.kernel(bug), problem.reference, problem.example, dtypes=problem.dtypes, progress=False
    )
    seconds = time.perf_counter() - before
    print(f"{problem.name}, {bug or 'sound'}, {seconds:.0f} s: {found}\n", file=sys.stderr, flush=True)
    return found, seconds


def table(header: list[str], rows: list[list[Any]]) -> str:
    return "\n".join(
        "| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows]
    )


def main(names: list[str]) -> None:
    bugs, twins = [], []
    for problem in (each for each in PROBLEMS if not names or each.name in names):
        found, seconds = run(problem, "")
        answer = "blamed" if found.failures else "ok" if found.ok else "undecided"
        tally = ", ".join(f"{n} {outcome}" for outcome, n in found.outcomes.items())
        twins.append(
            [problem.name, problem.made_with, ", ".join(problem.dtypes), answer, tally, f"{seconds:.0f}"]
        )
        for bug, kind in problem.bugs.items():
            found, seconds = run(problem, bug)
            patterns = "; ".join(each.pattern for each in found.failures) or "missed"
            on_example = found.frame.outcome[0]
            bugs.append(
                [problem.name, bug, kind, on_example, len(found.failures), patterns, f"{seconds:.0f}"]
            )
    caught, blamed = sum(row[4] > 0 for row in bugs), sum(row[3] == "blamed" for row in twins)
    print("# Bugs that the example hides\n")
    print(
        f"`python benchmarks/checks.py`: `check` finds {caught} of {len(bugs)} bugs (model-labelled),",
        end=" ",
    )
    print(f"{sum(row[4] == 1 for row in bugs)} of them as exactly one failure.")
    print(
        f"It blames {blamed} of {len(twins)} sound kernels. Times include the start of the child process.\n"
    )
    print(table(["Kernel", "Bug", "Shown by", "The example is", "Failures", "Pattern", "Seconds"], bugs))
    print("\n## Sound kernels\n")
    print(table(["Kernel", "Made with", "Dtypes", "Answer", "Cases", "Seconds"], twins))


if __name__ == "__main__":
    main(sys.argv[1:])
