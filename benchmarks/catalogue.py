"""Tries the catalogue on every backend, and writes docs/tables/findings.md.

It fails if mpmath does not confirm a blame, if no known fault explains one, or if a reproducer shows nothing.
With names of operators, it only prints their blames.
"""

import contextlib
import io
import platform
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import mpmath as mp
from catalogue_cases import FAMILIES, LONG, Blame, survey
from catalogue_faults import FAULTS, Fault
from catalogue_oracles import exact, ulps

from ulpscope._operators.lookup import CATALOGUE

PAGE = Path(__file__).parents[1] / "docs" / "tables" / "findings.md"
PACKAGES = ("torch", "numpy", "ml_dtypes", "scipy", "paddlepaddle", "jax", "onnxruntime", "mpmath")
# By the name that code uses.
IMPORTS = {name: name for name in ("jax", "ml_dtypes", "onnx", "onnxruntime", "paddle", "scipy", "torch")}
IMPORTS |= {"jnp": "jax.numpy as jnp", "mp": "mpmath as mp", "np": "numpy as np"}
# A blame is confirmed if mpmath finds the result this many ULP off. Rounding once leaves half of one.
LEAST_ULP = 3
GRADES = ("sound", "unclear", "faulty")


def confirmed(blame: Blame) -> float:
    """The error by mpmath, in ULP, at the element that ulpscope names. It is NaN for a wrong shape."""
    op, index = CATALOGUE[blame.op], blame.accuracy.worst
    with mp.workprec(200):
        meant = exact(op, blame.inputs, index)
        if index is None and meant != blame.value.shape:
            return float("nan")
        if (
            index is not None
            and (error := ulps(blame.value[index], meant, blame.value.real.dtype.name)) > LEAST_ULP
        ):
            return error
    raise SystemExit(f"mpmath does not confirm {blame[:4]}.")


def fault_of(blame: Blame) -> Fault:
    """The first that fits."""
    names = {f"{blame.backend} {blame.op} {rest}".strip() for rest in ("", blame.dtype, blame.case)}
    for fault in (fault for group in FAULTS.values() for fault in group):
        if names & set(fault.blames.split(", ")):
            return fault
    raise SystemExit(f"No known fault explains {blame[:4]}. Look into it, and add it to catalogue_faults.py.")


def reproducer(fault: Fault) -> str:
    """Its code, with what it prints here."""
    prints = [f"print({'float' if fault.dtype else 'list'}({each}))" for each in (fault.got, fault.exact)]
    code = "\n".join([fault.setup, *prints])
    imports = sorted(module for name, module in IMPORTS.items() if re.search(rf"(?<![\w.]){name}\.", code))
    start = "\n".join(filter(None, [f"import {', '.join(imports)}", fault.setup]))
    with contextlib.redirect_stdout(printed := io.StringIO()):
        exec("\n".join([start, *prints]), {})
    got, meant = printed.getvalue().splitlines()
    if got == meant or (fault.dtype and ulps(float(got), mp.mpf(meant), fault.dtype) <= LEAST_ULP):
        raise SystemExit(f"The reproducer shows nothing: {fault.title}: {got} against {meant}.")
    return f"{start}\n{prints[0]}  # {got}\n{prints[1]}  # {meant}"


def section(fault: Fault, blames: Sequence[Blame]) -> str:
    formats = defaultdict(dict)
    for blame in blames:
        formats[f"{blame.backend} `{blame.op}`"][blame.dtype] = None
    where = "; ".join(f"{name} in {', '.join(own)}" for name, own in formats.items())
    error = max(map(confirmed, blames))
    size = f"by up to {error:.2g} ULP" if error < float("inf") else "among them NaN or infinity"
    results = f"{len(blames)} blamed result{'s' if len(blames) > 1 else ''}"
    found = f"{results}, {size if fault.dtype else 'in the wrong shape'}: {where}."
    return f"### {fault.title}\n\n{found}\n\n```py\n{reproducer(fault)}\n```\n"


def page(grades: Counter[tuple[str, str]], blames: Sequence[Blame]) -> str:
    by_fault = defaultdict(list)
    for blame in blames:
        by_fault[fault_of(blame)].append(blame)
    backends = sorted({backend for backend, _ in grades})
    rows = (f"| {name} | {' | '.join(f'{grades[name, grade]:,}' for grade in GRADES)} |" for name in backends)
    versions = ", ".join(f"{name} {version(name).partition('+')[0]}" for name in PACKAGES)
    lines = [
        f"""# Faults in the libraries

Written by `benchmarks/catalogue.py`, on an {platform.machine()} CPU under {platform.system()}, with
{versions}.

Each of the catalogue's {len(CATALOGUE)} operators ran on every backend that has it, in float64, float32,
float16 and bfloat16, on up to {len(FAMILIES) + 4} cases: uniform and normal values, a first input that is
{", ".join(FAMILIES[:-1])} or {FAMILIES[-1]}, a batch with two leading axes, and a positive row of {LONG:,}.
Parameters had their defaults, and gradients were not tried.

| Backend | Sound | Unclear | Faulty |
|---|---|---|---|""",
        *rows,
        f"""
mpmath at 200 bits confirms each of the {len(blames)} faulty results: it is more than {LEAST_ULP} ULP off, or
has the wrong shape. They come down to these {len(by_fault)} faults. The grouping and the causes are
model-labelled, from the results. A fault is a departure from the exact result, which a library may accept for
speed. An error of many ULP in a tail can still be tiny in absolute terms.

Each reproducer prints the library's result and then the right one.
""",
    ]
    for kind, faults in FAULTS.items():
        lines += [f"## {kind}\n", *(section(x, by_fault[x]) for x in faults if x in by_fault)]
    return "\n".join(lines)


def main(names: list[str]) -> None:
    warnings.simplefilter("ignore")
    grades, blames = Counter[tuple[str, str]](), []
    for name in names or CATALOGUE:
        own, found = survey(CATALOGUE[name])
        grades, blames = grades + own, blames + found
        for blame in found:
            print(*blame[:4], f"{blame.accuracy.max_ulp:.2g} ULP", sep="; ", flush=True)
    if not names:
        PAGE.write_text(page(grades, blames), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
