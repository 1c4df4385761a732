"""A tolerance as a whole pytest file that needs only NumPy and the frameworks under test."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ulpscope._arrays.convert import framework_of, to_array
from ulpscope._arrays.formats import Array, is_integer, is_storage_only
from ulpscope._common.errors import UlpscopeError
from ulpscope._sides.side import Inputs, Local, Side
from ulpscope._sides.source import Script

from .codegen import MAX_ELEMENTS, literal, tensor

if TYPE_CHECKING:
    from ulpscope._experiments.tolerance.tolerance import Tolerance


def numpy_assertion(tolerance: Tolerance) -> tuple[str, str]:
    """The function of numpy.testing to call, and its arguments after the two sides."""
    if tolerance.rtol == tolerance.atol == 0 and all(map(is_integer, tolerance._result_dtypes)):
        return "assert_array_equal", ""  # assert_allclose goes through float64, and misses 2**53 + 1
    return "assert_allclose", f", rtol={tolerance.rtol!r}, atol={tolerance.atol!r}"


def _argument(name: str, x: Array, given: Any, side: Side) -> str:
    """Code that turns the stored array `name` into what the side was given."""
    backend = side.backend
    framework = backend or framework_of(given)
    if framework in ("torch", "paddle"):
        return tensor(name, framework, side.device, repr(x.dtype.name) * is_storage_only(x.dtype))
    if backend is None and type(given) in (list, int, float, complex, bool):
        return f"{name}.tolist()"
    raw = backend is None and isinstance(given, np.ndarray) and given.dtype.name != x.dtype.name
    return f"{name}.view('{given.dtype.str}').copy()" if raw else f"{name}.copy()"


def _step(role: str, side: Side, inputs: Inputs) -> str:
    """The line that runs a side and leaves its values, not its bits, in a variable."""
    pairs = enumerate(zip(inputs.arrays, inputs.given, strict=True))
    arguments = ", ".join(_argument(f"inputs[{i}]", x, given, side) for i, (x, given) in pairs)
    result = side.call(inputs) if isinstance(side, Local) else side.run(inputs).value
    dtype, suffix = to_array(result, inputs.bits).dtype, ""
    framework = side.backend if side.build else framework_of(result)
    if side.build and side.title and framework in ("torch", "paddle"):
        # The user's function may return a tensor or an array, and only its values come back from there.
        wide = "double()" if framework == "torch" else "astype('float32')"
        read = f"{role}.detach().cpu(){f'.{wide}' * is_storage_only(dtype)}.numpy()"
        unwrap = f"    {role} = {read} if hasattr({role}, 'detach') else {role}"
        return f"    {role} = run_{role}({arguments})\n{unwrap}"
    if framework == "torch":
        suffix = f".detach().cpu(){'.double()' if is_storage_only(dtype) else ''}.numpy()"
    elif framework == "paddle":
        suffix = ".astype('float32').numpy()" if is_storage_only(dtype) else ".numpy()"
    elif isinstance(result, np.ndarray | np.generic) and result.dtype.name != dtype.name:
        suffix = f".view('{dtype}')"
    return f"    {role} = run_{role}({arguments}){suffix}"


def _cases(samples: Sequence[tuple[Inputs, Any]], with_results: bool) -> str:
    rows, room = [], MAX_ELEMENTS
    for inputs, value in samples:
        if (room := room - sum(x.size for x in inputs.arrays) - value.size * with_results) >= 0:
            row = "[\n" + "".join(textwrap.indent(literal(x), "    ") + ",\n" for x in inputs.arrays) + "],\n"
            rows.append(
                f"(\n{textwrap.indent(f'{row}{literal(value)},', '    ')}\n),\n" if with_results else row
            )
    if not rows:
        raise UlpscopeError(
            f"The test stores its inputs, up to {MAX_ELEMENTS:,} numbers. Use the numpy or torch export."
        )
    return f"CASES = [\n{textwrap.indent(''.join(rows), '    ')}]"


def _stacks(side: Side, inputs: Inputs) -> bool:
    return side.framework == "numpy" and dataclasses.replace(side, pick=None).run(inputs).value is not None


def whole_test(tolerance: Tolerance) -> str:
    """The file's text, without the comment line. Exact results are stored; other sides run live."""
    actual, expected = tolerance._sides
    if actual.is_exact:
        raise UlpscopeError("A test runs actual, so actual cannot be 'exact'. Swap the sides.")
    first = tolerance._samples[0].inputs
    nested = any(tolerance._samples[0].outcomes[0].outputs)
    if nested and (expected.is_exact or not _stacks(actual, first)):
        raise UlpscopeError(
            "This test compares one array, but actual has several outputs. Use the numpy or torch export."
        )
    builds = {(side.backend, side.version) for side in (actual, expected) if side.backend}
    if len(builds) > len({backend for backend, _ in builds}):
        raise UlpscopeError(
            f"One test cannot import two releases of {actual.backend}. Calibrate against 'exact' instead."
        )
    cases = _cases([(t.inputs, t.outcomes[1].value) for t in tolerance._samples], expected.is_exact)
    if not all(first.has_options(trial.inputs.options) for trial in tolerance._samples):
        raise UlpscopeError(
            "The keyword inputs that are not arrays differ between draws. Use the numpy or torch export."
        )
    dtypes = {*tolerance._result_dtypes, *(x.dtype for x in first.arrays)}
    imports = {"numpy as np", "pytest", *(["ml_dtypes"] if any(map(is_storage_only, dtypes)) else [])}
    script, steps = Script({"np": np}), []
    for role, side in (("actual", actual), ("expected", expected)):
        if not side.is_exact:
            frameworks = {side.backend} if side.backend else set(map(framework_of, first.given))
            imports |= {name for name in ("torch", "paddle") if name in frameworks}
            script.add(f"run_{role}", side)
            steps.append(_step(role, side, first))
    plain_jax = any(side.framework == "jax" and side.backend is None for side in (actual, expected))
    if plain_jax and any(x.dtype in (np.float64, np.complex128) for x in first.arrays):
        imports.add("jax")
        script.statements.insert(0, 'jax.config.update("jax_enable_x64", True)')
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
