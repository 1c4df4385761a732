"""A tolerance as a whole pytest file that needs only NumPy and the frameworks under test."""

import pprint
import re
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._arrays import framework_of, to_array
from ._backends import Inputs, Side
from ._errors import UlpscopeError
from ._formats import Array, is_integer, is_storage_only, widen
from ._source import Script
from ._tolerance import Tolerance

MAX_ELEMENTS = 200_000


def _literal(x: Array) -> str:
    dtype = f"ml_dtypes.{x.dtype.name}" if is_storage_only(x.dtype) else repr(x.dtype.name)
    if x.size == 0:
        return f"np.zeros({x.shape}, {dtype})"
    values = pprint.pformat((x if is_integer(x.dtype) else widen(x)).tolist(), width=110, compact=True)
    values = re.sub(
        r"\b(inf|nan)(j?)\b", lambda m: f"complex(0, np.{m[1]})" if m[2] else f"np.{m[1]}", values
    )
    return f"np.array(\n{textwrap.indent(values, '    ')},\n    {dtype},\n)"


def numpy_assertion(tolerance: Tolerance) -> tuple[str, str]:
    """The function of numpy.testing to call, and its arguments after the two sides."""
    if tolerance.rtol == tolerance.atol == 0 and all(map(is_integer, tolerance._result_dtypes)):
        return "assert_array_equal", ""  # assert_allclose goes through float64, and misses 2**53 + 1
    return "assert_allclose", f", rtol={tolerance.rtol!r}, atol={tolerance.atol!r}"


def _argument(name: str, x: Array, given: Any, backend: str | None) -> str:
    """Code that turns the stored array `name` into what the side was given."""
    framework = backend or framework_of(given)
    if framework == "torch":
        narrow = f"torch.tensor({name}.astype('float32')).to(torch.{x.dtype})"
        return narrow if is_storage_only(x.dtype) else f"torch.tensor({name})"
    if framework == "paddle":
        narrow = f"paddle.to_tensor({name}.astype('float32')).astype('{x.dtype}')"
        return narrow if is_storage_only(x.dtype) else f"paddle.to_tensor({name})"
    if backend is None and type(given) in (list, int, float, complex, bool):
        return f"{name}.tolist()"
    raw = backend is None and isinstance(given, np.ndarray) and given.dtype.name != x.dtype.name
    return f"{name}.view('{given.dtype.str}').copy()" if raw else f"{name}.copy()"


def _step(role: str, side: Side, inputs: Inputs) -> str:
    """The line that runs a side and leaves its values, not its bits, in a variable."""
    pairs = enumerate(zip(inputs.arrays, inputs.given, strict=True))
    arguments = ", ".join(_argument(f"inputs[{i}]", x, given, side.backend) for i, (x, given) in pairs)
    result = side.call(inputs)
    dtype, suffix = to_array(result, inputs.bits).dtype, ""
    if framework_of(result) == "torch":
        suffix = f".detach().cpu(){'.double()' if is_storage_only(dtype) else ''}.numpy()"
    elif framework_of(result) == "paddle":
        suffix = ".astype('float32').numpy()" if is_storage_only(dtype) else ".numpy()"
    elif isinstance(result, np.ndarray | np.generic) and result.dtype.name != dtype.name:
        suffix = f".view('{dtype}')"
    return f"    {role} = run_{role}({arguments}){suffix}"


def _cases(samples: Sequence[tuple[Inputs, Array]], with_results: bool) -> str:
    rows, room = [], MAX_ELEMENTS
    for inputs, value in samples:
        if (room := room - sum(x.size for x in inputs.arrays) - value.size * with_results) >= 0:
            row = (
                "[\n" + "".join(textwrap.indent(_literal(x), "    ") + ",\n" for x in inputs.arrays) + "],\n"
            )
            rows.append(
                f"(\n{textwrap.indent(f'{row}{_literal(value)},', '    ')}\n),\n" if with_results else row
            )
    if not rows:
        raise UlpscopeError(
            f"The test stores its inputs, up to {MAX_ELEMENTS:,} numbers. Use the numpy or torch export."
        )
    return f"CASES = [\n{textwrap.indent(''.join(rows), '    ')}]"


def whole_test(tolerance: Tolerance) -> str:
    """The file's text, without the comment line. Exact results are stored; other sides run live."""
    actual, expected = tolerance._sides
    if actual.is_exact:
        raise UlpscopeError("A test runs actual, so actual cannot be 'exact'. Swap the sides.")
    cases, first = _cases(tolerance._samples, expected.is_exact), tolerance._samples[0][0]
    dtypes = {*tolerance._result_dtypes, *(x.dtype for x in first.arrays)}
    imports = {"numpy as np", "pytest", *(["ml_dtypes"] if any(map(is_storage_only, dtypes)) else [])}
    script, steps = Script({"np": np}), []
    for role, side in (("actual", actual), ("expected", expected)):
        if not side.is_exact:
            frameworks = {side.backend} if side.backend else set(map(framework_of, first.given))
            imports |= {name for name in ("torch", "paddle") if name in frameworks}
            script.add(f"run_{role}", side)
            steps.append(_step(role, side, first))
    name, arguments = numpy_assertion(tolerance)
    wide = ", 'complex128'" if any(dtype.kind == "c" for dtype in tolerance._result_dtypes) else ", 'float64'"
    wide = wide if arguments else ""
    names = "inputs, expected" if expected.is_exact else "inputs"
    test = [
        f"@pytest.mark.parametrize({names!r}, CASES)",
        f"def test_{tolerance.op or 'sides_agree'}_{tolerance.dtype}({names}):",
        *steps,
        f"    actual, expected = np.asarray(actual{wide}), np.asarray(expected{wide})",
        "    assert actual.shape == expected.shape",
        f"    np.testing.{name}(actual, expected{arguments})\n",
    ]
    header = sorted({f"import {module}" for module in imports} | set(script.imports))
    return "\n\n\n".join(["\n".join(header), *script.statements, cases, "\n".join(test)])
