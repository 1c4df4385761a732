"""A tolerance as a whole pytest file that needs only NumPy and the frameworks under test."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ulpscope._arrays.convert import framework_of, to_array
from ulpscope._arrays.formats import Array, is_integer, is_storage_only
from ulpscope._common.errors import UlpscopeError
from ulpscope._sides.side import Inputs, Local, Side
from ulpscope._sides.source import Script
from ulpscope._sides.state import keeping_modules
from ulpscope._verdict.trial import Trial

from .codegen import MAX_ELEMENTS, arguments, literal, tensor

if TYPE_CHECKING:
    from ulpscope._experiments.tolerance.tolerance import Tolerance

# For the frameworks with tensors of their own, the cast of a format that NumPy lacks.
_WIDEN = {"torch": ".double()", "paddle": ".astype('float32')"}
_INSTEAD = "Use the numpy or torch export."


def numpy_assertion(tolerance: Tolerance) -> tuple[str, str]:
    """The function of numpy.testing to call, and its arguments after the two sides."""
    if tolerance.rtol == tolerance.atol == 0 and all(map(is_integer, tolerance._result_dtypes)):
        return "assert_array_equal", ""  # assert_allclose goes through float64, and misses 2**53 + 1
    return "assert_allclose", f", rtol={tolerance.rtol!r}, atol={tolerance.atol!r}"


def _argument(name: str, x: Array, given: Any, side: Side) -> str:
    """Code that turns the stored array `name` into what the side was given."""
    backend = side.backend
    framework = backend or framework_of(given)
    if framework in _WIDEN:
        return tensor(name, framework, side.device, repr(x.dtype.name) if is_storage_only(x.dtype) else "")
    if backend is None and type(given) in (list, int, float, complex, bool):
        return f"{name}.tolist()"
    raw = backend is None and isinstance(given, np.ndarray) and given.dtype.name != x.dtype.name
    return f"{name}.view('{given.dtype.str}').copy()" if raw else f"{name}.copy()"


def _step(role: str, side: Side, inputs: Inputs) -> str:
    """The line that runs a side and leaves its values, not its bits, in a variable."""
    pairs = enumerate(zip(inputs.arrays, inputs.given, strict=True))
    values = ", ".join(_argument(f"inputs[{i}]", x, given, side) for i, (x, given) in pairs)
    with keeping_modules(side.function):
        result = side.call(inputs) if isinstance(side, Local) else side.run(inputs).value
    dtype, line = to_array(result, inputs.bits).dtype, f"    {role} = run_{role}({values})"
    framework = side.backend if side.build else framework_of(result)
    if framework in _WIDEN:
        read = f".detach().cpu(){_WIDEN[framework] if is_storage_only(dtype) else ''}.numpy()"
        if side.build and side.title:
            # The user's function may return a tensor or an array, and only its values come back from there.
            return f"{line}\n    {role} = {role}{read} if hasattr({role}, 'detach') else {role}"
        return line + read
    is_raw = isinstance(result, np.ndarray | np.generic) and result.dtype.name != dtype.name
    return f"{line}.view('{dtype}')" if is_raw else line


def _cases(samples: Sequence[Trial]) -> str:
    """The draws that fit in the file, with their results if those are exact."""
    rows, room = [], MAX_ELEMENTS
    for trial in samples:
        exact = trial.outcomes[1].value if trial.sides[1].is_exact else None
        room -= sum(x.size for x in trial.inputs.arrays) + (0 if exact is None else exact.size)
        if room >= 0:
            inputs = arguments(map(literal, trial.inputs.arrays), "[]")
            rows.append(inputs if exact is None else arguments([inputs, literal(exact)]))
    if not rows:
        raise UlpscopeError(f"The test stores its inputs, up to {MAX_ELEMENTS:,} numbers. {_INSTEAD}")
    is_dense = all(trial.inputs.is_dense for trial in samples)
    remark = "" if is_dense else "# These inputs are contiguous, unlike the draws that were calibrated.\n"
    return f"{remark}CASES = {arguments(rows, '[]')}"


def _check_exportable(tolerance: Tolerance) -> None:
    (actual, expected), first = tolerance._sides, tolerance._samples[0]
    if actual.is_exact:
        raise UlpscopeError("A test runs actual, so actual cannot be 'exact'. Swap the sides.")
    if tolerance._gradients and tolerance.op is None:
        raise UlpscopeError(f"This test cannot run a function's backward pass. {_INSTEAD}")
    if any(first.outcomes[0].outputs):
        stacks = actual.framework == "numpy" and actual.run(first.inputs).value is not None
        if expected.is_exact or not stacks:
            raise UlpscopeError(f"This test compares one array, but actual has several outputs. {_INSTEAD}")
    if actual.backend and actual.backend == expected.backend and actual.version != expected.version:
        raise UlpscopeError(
            f"One test cannot import two releases of {actual.backend}. Calibrate against 'exact' instead."
        )
    if not all(first.inputs.has_options(trial.inputs.options) for trial in tolerance._samples):
        raise UlpscopeError(f"The keyword inputs that are not arrays differ between draws. {_INSTEAD}")


def whole_test(tolerance: Tolerance) -> str:
    """The file's text, without the comment line. Exact results are stored; other sides run live."""
    _check_exportable(tolerance)
    (actual, expected), first = tolerance._sides, tolerance._samples[0].inputs
    cases, imports = _cases(tolerance._samples), {"numpy as np", "pytest"}
    if any(map(is_storage_only, [*tolerance._result_dtypes, *(x.dtype for x in first.arrays)])):
        imports.add("ml_dtypes")
    script, steps = Script({"np": np}), []
    for role, side in (("actual", actual), ("expected", expected)):
        if not side.is_exact:
            frameworks = {side.backend} if side.backend else set(map(framework_of, first.given))
            imports |= {name for name in _WIDEN if name in frameworks}
            script.add(f"run_{role}", side)
            steps.append(_step(role, side, first))
    plain_jax = any(side.framework == "jax" and side.backend is None for side in (actual, expected))
    if plain_jax and any(x.dtype in (np.float64, np.complex128) for x in first.arrays):
        imports.add("jax")
        script.statements.insert(0, 'jax.config.update("jax_enable_x64", True)')
    name, limits = numpy_assertion(tolerance)
    wide = ", 'complex128'" if any(dtype.kind == "c" for dtype in tolerance._result_dtypes) else ", 'float64'"
    wide = wide if limits else ""
    names = "inputs, expected" if expected.is_exact else "inputs"
    test = [
        f"@pytest.mark.parametrize({names!r}, CASES)",
        f"def test_{tolerance.op or 'sides_agree'}_{tolerance.dtype}({names}):",
        *steps,
        f"    actual, expected = np.asarray(actual{wide}), np.asarray(expected{wide})",
        "    assert actual.shape == expected.shape",
        f"    np.testing.{name}(actual, expected{limits})\n",
    ]
    header = sorted({f"import {module}" for module in imports} | set(script.imports))
    return "\n\n\n".join(["\n".join(header), *script.statements, cases, "\n".join(test)])
