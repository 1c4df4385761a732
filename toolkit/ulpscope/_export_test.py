"""A tolerance as a whole pytest file that needs only NumPy and the frameworks under test."""

import pprint
import re
import textwrap

import numpy as np

from ._errors import UlpscopeError
from ._formats import Array, is_integer, widen
from ._source import Script
from ._tolerance import Tolerance

MAX_ELEMENTS = 200_000
# How a NumPy array becomes a backend's tensor and comes back; `x` is the array and `y` the result.
_TO = {"torch": "torch.tensor(x)", "paddle": "paddle.to_tensor(x)"}
_TO_NARROW = {
    "torch": "torch.tensor(x.astype('float32')).to(getattr(torch, x.dtype.name))",
    "paddle": "paddle.to_tensor(x.astype('float32')).astype(x.dtype.name)",
}


def _is_narrow(x: Array) -> bool:
    return x.dtype.name.startswith(("bfloat", "float8"))


def _literal(x: Array) -> str:
    dtype = f"ml_dtypes.{x.dtype.name}" if _is_narrow(x) else repr(x.dtype.name)
    if x.size == 0:
        return f"np.zeros({x.shape}, {dtype})"
    values = pprint.pformat((x if is_integer(x.dtype) else widen(x)).tolist(), width=110, compact=True)
    values = re.sub(
        r"\b(inf|nan)(j?)\b", lambda m: f"complex(0, np.{m[1]})" if m[2] else f"np.{m[1]}", values
    )
    return f"np.array(\n{textwrap.indent(values, '    ')},\n    {dtype},\n)"


def _call(name: str, backend: str | None, narrow: bool) -> str:
    if backend not in _TO:
        return f"{name}(*(x.copy() for x in inputs))"
    return f"{name}(*({(_TO_NARROW if narrow else _TO)[backend]} for x in inputs))"


def _as_numpy(backend: str | None, narrow: bool) -> str:
    if backend == "torch":
        return ".detach().double().numpy()" if narrow else ".detach().numpy()"
    if backend == "paddle":
        return ".astype('float32').numpy()" if narrow else ".numpy()"
    return ""


def whole_test(tolerance: Tolerance) -> str:
    """The file's text, without the comment line. Exact results are stored; other sides run live."""
    actual, expected = tolerance._sides
    if actual.is_exact:
        raise UlpscopeError("A test runs actual, so actual cannot be 'exact'. Swap the sides.")
    samples, room = [], MAX_ELEMENTS
    for inputs, value in tolerance._samples:
        if (room := room - sum(x.size for x in inputs) - value.size * expected.is_exact) >= 0:
            samples.append((inputs, value))
    if not samples:
        raise UlpscopeError(
            f"The test stores its inputs, up to {MAX_ELEMENTS:,} numbers. Use the numpy or torch export."
        )
    narrow = any(_is_narrow(x) for inputs, _ in samples for x in inputs)
    imports = {"import numpy as np", "import pytest", *(["import ml_dtypes"] if narrow else [])}
    script, steps = Script({"np": np}), []
    for role, side in (("actual", actual), ("expected", expected)):
        if side.is_exact:
            continue
        imports |= {f"import {side.backend}"} if side.backend in _TO else set()
        script.add(f"run_{role}", side)
        steps.append(
            f"    {role} = {_call(f'run_{role}', side.backend, narrow)}{_as_numpy(side.backend, narrow)}"
        )
    rows = []
    for inputs, value in samples:
        row = "[\n" + "".join(textwrap.indent(_literal(x), "    ") + ",\n" for x in inputs) + "],\n"
        rows.append(
            f"(\n{textwrap.indent(f'{row}{_literal(value)},', '    ')}\n),\n" if expected.is_exact else row
        )
    wide = "'complex128'" if tolerance.dtype.startswith("complex") else "'float64'"
    wide = "None" if is_integer(samples[0][1].dtype) else wide
    names = "inputs, expected" if expected.is_exact else "inputs"
    return "\n\n\n".join(
        [
            "\n".join(sorted(imports | set(script.imports))),
            *script.statements,
            f"CASES = [\n{textwrap.indent(''.join(rows), '    ')}]",
            f"@pytest.mark.parametrize({names!r}, CASES)\n"
            f"def test_{tolerance.op or 'sides_agree'}_{tolerance.dtype}({names}):\n"
            + "\n".join(steps)
            + "\n"
            f"    actual, expected = np.asarray(actual, {wide}), np.asarray(expected, {wide})\n"
            "    assert actual.shape == expected.shape\n"
            f"    np.testing.assert_allclose(actual, expected, rtol={tolerance.rtol!r}, "
            f"atol={tolerance.atol!r})\n",
        ]
    )
