"""The pieces of generated tests and scripts, which need only NumPy and the framework under test."""

import pprint
import re
import textwrap
from collections.abc import Iterable, Sequence

import numpy as np

from ulpscope._arrays.formats import Array, is_integer, is_storage_only, widen
from ulpscope._arrays.frameworks import FRAMEWORKS
from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import printable
from ulpscope._sides.side import Side
from ulpscope._sides.source import Script
from ulpscope._verdict.expectation import Expectation

MAX_ELEMENTS = 200_000
_CHECK = '''def check(actual, expected, limit):
    """`limit` is the error that rounding explains, per element; None demands equality."""
    assert actual.shape == expected.shape, f"shape {actual.shape}, not {expected.shape}"
    if limit is None and expected.dtype.kind in "biu":
        right = actual.tolist() == expected.tolist()
    else:
        wide = [x.astype("complex128" if x.dtype.kind == "c" else "float64") for x in (actual, expected)]
        right = np.isclose(*wide, rtol=0, atol=0 if limit is None else limit, equal_nan=True).all()
    assert right, f"got {actual.tolist()}, not {expected.tolist()}"'''


def comment(text: str) -> str:
    # Python would read "coding:" in a first line as the file's encoding.
    return re.sub(r"coding(?=[:=])", "coding ", printable(f"# {text}")) + "\n"


def literal(x: Array) -> str:
    dtype = f"ml_dtypes.{x.dtype.name}" if is_storage_only(x.dtype) else repr(x.dtype.name)
    if x.size == 0:
        return f"np.zeros({x.shape}, {dtype})"
    constant = x.size > 3 and x.tobytes() == x.ravel()[:1].tobytes() * x.size
    numbers = x if is_integer(x.dtype) else widen(x)
    values = pprint.pformat((numbers.ravel()[0] if constant else numbers).tolist(), width=110, compact=True)
    values = re.sub(
        r"\b(inf|nan)(j?)\b", lambda m: f"complex(0, np.{m[1]})" if m[2] else f"np.{m[1]}", values
    )
    if constant:
        return f"np.full({x.shape}, {values}, {dtype})"
    if len(values) < 70:
        return f"np.array({values}, {dtype})"
    return f"np.array(\n{textwrap.indent(values, '    ')},\n    {dtype},\n)"


def arguments(items: Iterable[str], brackets: str = "()") -> str:
    """On one line if they fit, or else one to a line."""
    items = list(items)
    if len(joined := ", ".join(items)) < 90 and "\n" not in joined:
        return brackets[0] + joined + brackets[1]
    return f"{brackets[0]}\n" + "".join(textwrap.indent(item, "    ") + ",\n" for item in items) + brackets[1]


def expected_arguments(expected: Expectation) -> list[str]:
    return [literal(expected.value), "None" if expected.limit is None else literal(expected.limit)]


def tensor(name: str, backend: str | None, device: str, narrow: str = "") -> str:
    """Code that makes the array `name` a tensor. `narrow` is code for a dtype's name, if NumPy lacks it."""
    return FRAMEWORKS[backend or "numpy"].tensor_code(name, device, narrow)


def _caller(side: Side, narrow: bool) -> str:
    made, read = tensor("x", side.backend, side.device), "np.asarray(result)"
    is_narrow = "'bfloat' in str({0}.dtype) or 'float8' in str({0}.dtype)".format
    if side.backend in ("torch", "paddle"):
        read = "result.detach().cpu().numpy()"
        if narrow:
            made = f"{tensor('x', side.backend, side.device, 'x.dtype.name')} if {is_narrow('x')} else {made}"
            wide = "result.float()" if side.backend == "torch" else "result.astype('float32')"
            read = f"({wide} if {is_narrow('result')} else result).detach().cpu().numpy()"
    return f"def call(run, inputs):\n    result = run(*[{made} for x in inputs])\n    return {read}"


def module(script: Script, side: Side, arrays: Sequence[Array], body: Sequence[str], pytest: bool) -> str:
    """`script`, then `call(run, inputs)` and `check(actual, expected, limit)`, then `body`."""
    if sum(x.size for x in arrays) > MAX_ELEMENTS:
        raise UlpscopeError(
            f"Generated code stores its inputs, up to {MAX_ELEMENTS:,} numbers. Use smaller cases."
        )
    narrow = any(is_storage_only(x.dtype) for x in arrays)
    needed = {"numpy as np": True, "pytest": pytest, "ml_dtypes": narrow}
    needed[str(side.backend)] = side.backend in ("torch", "paddle")
    header = sorted({f"import {name}" for name, used in needed.items() if used} | set(script.imports))
    return "\n\n\n".join(["\n".join(header), *script.statements, _caller(side, narrow), _CHECK, *body]) + "\n"


def new_script() -> Script:
    """The generated code's own names are taken, so that no function of the user's is replaced."""
    return Script({"np": np, "call": None, "check": None})
