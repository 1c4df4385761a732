"""Code that also runs in other interpreters: it is sent as text, and needs only Python 3.8 and NumPy."""

import functools
import inspect
import re
from pathlib import Path

from ulpscope._arrays.frameworks import FRAMEWORKS, base, bits, torch_codes


@functools.cache
def program(*modules: str) -> str:
    """The text of one file that holds every adapter, the server, and the named modules of this package."""
    adapters = dict.fromkeys(inspect.getfile(type(each)) for each in FRAMEWORKS.values())
    own = (Path(__file__).with_name(f"{name}.py") for name in ("host", "failures", "server", *modules))
    imports: set[str] = set()
    bodies = []
    for path in (*map(Path, (bits.__file__, base.__file__, torch_codes.__file__, *adapters)), *own):
        text = path.read_text(encoding="utf-8")
        imports |= set(re.findall(r"^(?:import|from) (?!ulpscope)[a-z].*$", text, re.M))
        body = re.sub(r"^(?:import|from) .*\n", "", text, flags=re.M)
        bodies.append(re.sub(r'\A"""(.*)"""\s*', r"# \1\n\n", body).strip())
    ordered = sorted(imports, key=lambda line: (line.startswith("from"), line))
    return "\n\n\n".join(["\n".join(["from __future__ import annotations", "", *ordered]), *bodies]) + "\n"
