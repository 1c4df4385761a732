"""A tolerance as a whole pytest file that needs only NumPy and the frameworks under test."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ulpscope._arrays.convert import framework_of, to_array
from ulpscope._arrays.formats import Array, is_storage_only
from ulpscope._arrays.frameworks.base import adapter_of
from ulpscope._common.errors import UlpscopeError
from ulpscope._common.result import count
from ulpscope._sides.side import Inputs, Local, Side
from ulpscope._sides.source import Script
from ulpscope._sides.state import keeping_modules
from ulpscope._verdict.terms import ROLES

from . import assertions as code
from .codegen import MAX_ELEMENTS, arguments, literal, tensor
from .header import bugs_text, comments, header
from .quantised_test import HELPER, QuantisedCases

if TYPE_CHECKING:
    from ulpscope._experiments.tolerance.tolerance import Tolerance

# For the frameworks with tensors of their own, the cast of a format that NumPy lacks.
_WIDEN = {"torch": ".double()", "paddle": ".astype('float32')"}
_X64 = 'jax.config.update("jax_enable_x64", True)'
_INSTEAD = "Use the numpy or torch export."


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


def _steps(role: str, call: str, side: Side, inputs: Inputs, checks_dtype: bool) -> list[str]:
    """The lines that run a side through `call`, and leave its values, not its bits, in a variable."""
    pairs = enumerate(zip(inputs.arrays, inputs.given, strict=True))
    values = ", ".join(_argument(f"inputs[{i}]", x, given, side) for i, (x, given) in pairs)
    with keeping_modules(side.function):
        result = side.call(inputs) if isinstance(side, Local) else side.run(inputs).value
    if (adapter := adapter_of(result)) and adapter.is_encoded(result):
        raise UlpscopeError(f"This test cannot read a quantised or packed result. {_INSTEAD}")
    dtype, lines = to_array(result, inputs.bits).dtype, [f"{role} = {call}({values})"]
    framework = side.backend if side.build else framework_of(result)
    if framework in _WIDEN:
        if checks_dtype:
            lines.append(code.tensor_dtype(role, dtype))
        read = f".detach().cpu(){_WIDEN[framework] if is_storage_only(dtype) else ''}.numpy()"
        # The user's function may return a tensor or an array, and only its values come back from there.
        either = f" if hasattr({role}, 'detach') else {role}" if side.build and side.title else ""
        return [*lines, f"{role} = {role}{read}{either}"]
    if isinstance(result, np.ndarray | np.generic) and result.dtype.name != dtype.name:
        lines[0] += f".view('{dtype}')"
    return [*lines, f"assert np.asarray({role}).dtype == {dtype.name!r}"] if checks_dtype else lines


def _cases(t: Tolerance, room: int, quantised: QuantisedCases | None) -> dict[int, str]:
    """By position, the draws that fit in the file, with their results if those are exact or quantised."""
    rows, most = {}, room
    for index, trial in enumerate(t._samples):
        exact = trial.outcomes[1].value if trial.sides[1].is_exact else None
        stored = quantised.stored[index] if quantised else [] if exact is None else [exact]
        room -= sum(x.size for x in (*trial.inputs.arrays, *stored))
        if room >= 0:
            inputs = arguments(map(literal, trial.inputs.arrays), "[]")
            rows[index] = arguments([inputs, *map(literal, stored)]) if stored else inputs
    if not rows:
        step = "Calibrate smaller shapes." if quantised else _INSTEAD
        raise UlpscopeError(f"The test stores its inputs, up to {most:,} numbers. {step}")
    return rows


def _notes(t: Tolerance, indices: Sequence[int]) -> list[str]:
    (stored, failed), cases = t._on_samples(indices), count(len(indices), "stored case")
    notes = [f"As measured, it fails {failed} of its {cases}."] if failed else []
    return [*notes, f"On its {cases} it {bugs_text(stored)}."] if stored.bugs else notes


def _check_exportable(tolerance: Tolerance) -> None:
    (actual, expected), first = tolerance._sides, tolerance._samples[0]
    first.inputs.refuse_encoded()
    if actual.is_exact:
        raise UlpscopeError("A test runs actual, so actual cannot be 'exact'. Swap the sides.")
    if tolerance._gradients and tolerance.op is None:
        raise UlpscopeError(f"This test cannot run a function's backward pass. {_INSTEAD}")
    if any(outputs := first.outcomes[0].outputs):
        stacks = actual.framework == "numpy" and actual.run(first.inputs).value is not None
        if expected.is_exact or not stacks or len({x.dtype for x in outputs.values()}) > 1:
            raise UlpscopeError(f"This test compares one array, but actual has several outputs. {_INSTEAD}")
    if actual.backend and actual.backend == expected.backend and actual.version != expected.version:
        raise UlpscopeError(
            f"One test cannot import two releases of {actual.backend}. Calibrate against 'exact' instead."
        )
    if not all(first.inputs.has_options(trial.inputs.options) for trial in tolerance._samples):
        raise UlpscopeError(f"The keyword inputs that are not arrays differ between draws. {_INSTEAD}")


class _File:
    """The imports, the sides' functions and the tests."""

    def __init__(self) -> None:
        self.script, self.imports = Script({"np": np}), {"numpy as np", "pytest"}
        # Each side that is defined, with the name of its function.
        self.runs: list[tuple[Side, str]] = []
        self.tests: list[str] = []

    def _function(self, role: str, side: Side, suffix: str) -> str:
        if known := next((name for other, name in self.runs if other == side), None):
            return known
        name = f"run_{role}{suffix if any(own == f'run_{role}' for _, own in self.runs) else ''}"
        # Another interpreter need not have the user's module, nor what that imports.
        self.script.live = side.build is None
        self.script.add(name, side)
        self.runs.append((side, name))
        return name

    def add(self, t: Tolerance, room: int, suffix: str) -> list[str]:
        """Returns lines for the comment, which say what this test catches."""
        _check_exportable(t)
        quantised = QuantisedCases(t) if t._unseparated() else None
        rows, first, steps = _cases(t, room, quantised), t._samples[0].inputs, []
        notes = quantised.notes(list(rows)) if quantised else _notes(t, list(rows))
        if not all(trial.inputs.is_dense for trial in t._samples):
            notes.append("These inputs are contiguous, unlike the draws that were calibrated.")
        if any(map(is_storage_only, [*t._result_dtypes, *(x.dtype for x in first.arrays)])):
            self.imports.add("ml_dtypes")
        for role, side in zip(ROLES, t._sides, strict=True):
            if not side.is_exact and not (quantised and role == "expected"):
                frameworks = {side.backend} if side.backend else set(map(framework_of, first.given))
                self.imports |= {name for name in _WIDEN if name in frameworks}
                call = self._function(role, side, suffix)
                steps += _steps(role, call, side, first, t.exact and role == "actual")
        if copied := ", ".join(self.script.copied):
            notes.append(f"Copied for lack of a module: {copied}. Import your code instead, to guard it.")
        plain_jax = any(side.framework == "jax" and side.backend is None for side in t._sides)
        if plain_jax and any(x.dtype in (np.float64, np.complex128) for x in first.arrays):
            self.imports.add("jax")
            if _X64 not in self.script.statements:
                self.script.statements.insert(0, _X64)
        names, cases = "inputs, expected" if t._sides[1].is_exact else "inputs", f"CASES{suffix.upper()}"
        if quantised:
            names, steps = "inputs, expected, noise", steps + quantised.assertions()
        else:
            pair = code.pairs_of(t)[0]._replace(names=("actual", "expected"))
            steps += [code.numpy_shape(pair), code.numpy_values(t, pair, t._limits())]
        self.tests += [
            f"{cases} = {arguments(rows.values(), '[]')}",
            f"@pytest.mark.parametrize({names!r}, {cases})\n"
            f"def test_{_identifier(t.op or 'sides_agree')}{suffix or f'_{t.dtype}'}({names}):\n"
            + textwrap.indent("\n".join(steps), "    "),
        ]
        return notes


def _identifier(text: str) -> str:
    return re.sub(r"\W+", "_", text).strip("_")


def whole_test(tolerances: Sequence[Tolerance], left_out: Mapping[str, str]) -> str:
    """One test for each tolerance. Exact results are stored; other sides run live."""
    file, omitted, written, room = _File(), dict(left_out), [], MAX_ELEMENTS // len(tolerances)
    for number, t in enumerate(tolerances, 1):
        suffix = f"_{number}_{_identifier(f'{t.dtype} {t.shapes[0]}')}" if len(tolerances) > 1 else ""
        try:
            if suffix:
                _File().add(t, room, suffix)  # so that a refusal leaves nothing half written
            written.append((t, file.add(t, room, suffix)))
        except UlpscopeError as error:
            if not written and number == len(tolerances):
                raise
            omitted[t._cell()] = str(error)
    names, *helpers = code.preamble("\n".join(file.tests[1::2]), "numpy")
    imports = [*sorted({f"import {module}" for module in file.imports} | set(file.script.imports)), names]
    plain = {t: notes for t, notes in written if not t._unseparated()}
    pinned = [line for t, notes in written if t not in plain for line in notes]
    blocks = [
        "\n".join(filter(None, imports)),
        *file.script.statements,
        *helpers,
        *([HELPER] if pinned else []),
        *code.range_table(tolerances),
        *file.tests,
    ]
    return (
        comments(pinned) + header(list(plain), omitted, list(plain.values())) + "\n\n\n".join(blocks) + "\n"
    )
