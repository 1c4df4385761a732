"""Code that also runs in other interpreters: it needs only Python 3.8 and NumPy, and travels as text."""

import functools
import re
from pathlib import Path


@functools.cache
def program(*modules: str) -> str:
    """The named modules of this package as one file's text."""
    texts = (Path(__file__).with_name(f"{name}.py").read_text(encoding="utf-8") for name in modules)
    imports: set[str] = set()
    bodies = []
    for text in texts:
        imports |= set(re.findall(r"^(?:import|from) [a-z].*$", text, re.M))
        body = re.sub(r"^(?:import|from) .*\n", "", text, flags=re.M)
        bodies.append(re.sub(r'\A"""(.*)"""\s*', r"# \1\n\n", body).strip())
    ordered = sorted(imports, key=lambda line: (line.startswith("from"), line))
    return "\n\n\n".join(["\n".join(["from __future__ import annotations", "", *ordered]), *bodies]) + "\n"
