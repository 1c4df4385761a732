"""Writes docs/tables/operators.md from the catalogue."""

import sys
from pathlib import Path

from ulpscope._operators.lookup import FAMILIES
from ulpscope._operators.operator import Operator

PAGE = Path(__file__).parents[1] / "docs" / "tables" / "operators.md"
BACKENDS = ("numpy", "scipy", "torch", "paddle", "jax", "onnxruntime")
INTRODUCTION = """# Operator catalogue

Written by `benchmarks/support.py`. These {count} names are what [`op=`](../operators.md) takes.
Parameters are shown with their defaults. The backends can be named as a side at those defaults, though one
may lack a dtype. "Gradients" lists the inputs that `grad=` takes.
"""


def row(op: Operator) -> str:
    cells = (
        f"`{op.name}`",
        " or ".join(f"({', '.join(each.inputs)})" for each in (op, *op.variants)),
        ", ".join(f"`{name}={value!r}`" for name, value in op.params.items()),
        "yes" if op.complex_inputs else "",
        ", ".join(backend for backend in BACKENDS if op.spelling(backend)),
        ", ".join(dict.fromkeys(name for each in (op, *op.variants) for name in each.gradients)),
    )
    return f"| {' | '.join(cells)} |"


def page() -> str:
    lines = [INTRODUCTION.format(count=sum(map(len, FAMILIES.values())))]
    for family, operators in sorted(FAMILIES.items()):
        if operators:
            title = (sys.modules[f"ulpscope._operators.catalogue.{family}"].__doc__ or family).splitlines()[0]
            lines += [f"## {title.rstrip('.')}", ""]
            lines += ["| Operator | Inputs | Parameters | Complex | Backends | Gradients |", "|---" * 6 + "|"]
            lines += [*map(row, operators), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
