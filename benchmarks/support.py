"""Writes docs/operators.md from the catalogue."""

import sys
from pathlib import Path

from ulpscope._operators.lookup import FAMILIES
from ulpscope._operators.operator import Operator

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
BACKENDS = ("numpy", "scipy", "torch", "paddle", "jax", "onnxruntime")
INTRODUCTION = """# Operators

These {count} names are what `op=`, `us.exact` and `us.sweep` take. Parameters are keywords, shown with their
defaults. The backends are those that can be named as a side at these defaults; a backend may still lack
a dtype, and any function of your own can be a side. "Gradients" lists the inputs that `grad=` takes.

At poles, infinities and signed zeros, elementwise operators follow IEEE 754 and C. Where those are silent,
the exact result is the limit: `silu(-inf)` and `sinc(inf)` are 0, so a NaN there is a fault. A complex
element is not certified at a pole, or if an input is infinite or NaN.

`python benchmarks/support.py` writes this page from the catalogue.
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
