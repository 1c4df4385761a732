"""The code and data of an exported test, which need only NumPy and the frameworks under test."""

from __future__ import annotations

import base64
import dataclasses
import inspect
import io
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ulpscope._arrays.convert import is_array, to_array
from ulpscope._arrays.formats import DTYPES, Array, is_storage_only
from ulpscope._arrays.frameworks.bits import is_held_as_bits
from ulpscope._common.errors import UlpscopeError
from ulpscope._experiments.check.case import Case
from ulpscope._experiments.check.judging import written_inputs
from ulpscope._experiments.check.runner import SETBACKS, Runner
from ulpscope._experiments.export.case_test import Demand, for_gradient
from ulpscope._experiments.export.codegen import MAX_ELEMENTS, arguments, comment, tensor
from ulpscope._experiments.sweep.child import Died
from ulpscope._sides.side import Inputs
from ulpscope._sides.source import Script

from . import runtime
from .sides import cast, form_of, run_exported
from .study import Entry, MutationStudy

if TYPE_CHECKING:
    from ulpscope._experiments.check.result import Check

_ROLES = ("kernel", "reference")
_COPIED = {name: x for name, x in vars(runtime).items() if getattr(x, "__module__", "") == runtime.__name__}
_OWN_NAMES = ("CASES", "STORED", "MAKE_TENSOR", "verify", "test_kernel", "test_reference", *_COPIED)
_TYPING = "from typing import Any, NamedTuple"
_IN_PLACE = """def {name}(*inputs):
    {name}_in_place(*inputs)
    return inputs[{position}]"""
_VERIFY = """def verify(name, role):
    case = CASES[name]
    for _ in range(10 if case.guards == "varies" else 1):
        verify_case(case, role, STORED, MAKE_TENSOR[role])
    if case.guards == "unwritten":
        verify_unwritten(case, role, STORED, MAKE_TENSOR[role])"""


class ExportedFile:
    def __init__(self, found: Check, runner: Runner) -> None:
        self.found, self.runner = found, runner
        self.script = Script(dict.fromkeys(_OWN_NAMES) | {"np": np}, live=True)
        self.stored: dict[str, Array] = {}
        self.rows: list[str] = []
        self.names: dict[Case, str] = {}
        self.notes: list[str] = []
        self._makers: dict[str, tuple[Any, str]] = {}
        self._functions: dict[tuple[MutationStudy, str, str], str] = {}

    def _function(self, study: MutationStudy, role: str, path: str, case: Case) -> str:
        """The name of the function that computes one output. Neither side is run for it."""
        if (key := (study, role, path)) in self._functions:
            return self._functions[key]
        job, space, form = self.found._job, self.runner.space, form_of(study.reference.forward)
        given: Any = job.spec.definition  # type: ignore[attr-defined]
        output, inputs = path, space.inputs(case)
        if role == "kernel":
            given, form, output = job.sides[0], dict(study.kernel_form or form), study.kernel_paths[path]
        changed = form.pop("changed")
        side = dataclasses.replace(cast(given, space, case.dtype).prepared(inputs), **form)  # type: ignore[attr-defined]
        name = f"run_{role}_{sum(own == role for _, own, _ in self._functions)}"
        if case.grad:
            if changed or list(study.reference.spec.run(study.reference.forward, inputs).by_path()) != [""]:
                raise UlpscopeError("Generated code differentiates only a function that returns one array.")
            demand = for_gradient(Demand(path[2:-2], side, "", "", None, None), space.names, 0)
            self.script.add(name, demand.side, parameter=demand.parameter)
        elif changed:
            self.script.add(f"{name}_in_place", side)
            held = changed[list(study.kernel_paths).index(path)]
            self.script.statements.append(_IN_PLACE.format(name=name, position=held))
        else:
            self.script.add(name, side, output)
        self._functions[key], self._makers[role] = name, (side.backend, side.device)
        return name

    def _inputs(self, inputs: Inputs, prefix: str) -> Iterator[str]:
        keys: dict[int, str] = {}
        for i, (given, x) in enumerate(zip(inputs.given, inputs.arrays, strict=True)):
            layout = inputs.layouts[i] if i < len(inputs.layouts) else None
            if not is_array(given):
                yield repr(given)
                continue
            key, view = f"{prefix}_input_{i}", ""
            if layout:
                key, x = keys.setdefault(id(layout.memory), key), to_array(layout.memory)
                view = f", {tuple(layout.shape), tuple(layout.strides), layout.offset}"
            self.stored[key] = x.astype("f4") if is_storage_only(x.dtype) else np.array(x, order="C")
            yield f"StoredInput({key!r}, {x.dtype.name!r}{view})"

    def add(self, study: MutationStudy, entry: Entry, name: str, remarks: Sequence[str]) -> None:
        prefix, outputs, case = f"case_{len(self.rows)}", [], entry.case
        (results,) = study.kernel_results(case, [0])[1]
        for i, (path, output, limits, roles) in enumerate(study.stored(entry)):
            functions = [self._function(study, x, path, case) if x in roles else "None" for x in _ROLES]
            key = f"{prefix}_output_{i}"
            self.stored |= {key: output.expected, f"{key}_noise": output.noise}
            own = results.get(study.kernel_paths[path], output.dtype)
            fields = {"name": study.title(path), "itemsize": max(own.itemsize, output.dtype.itemsize)}
            named = [f"{field}={x!r}" for field, x in (fields | limits._asdict()).items()]
            outputs.append(f"StoredOutput{arguments([*functions, repr(key), *named])}")
        parts = [arguments(self._inputs(entry.inputs, prefix), "[]"), arguments(outputs, "[]")]
        if writable := sorted(written_inputs(study.reference.forward, self.runner.space.inputs(case))):
            parts.append(f"writable={writable}")
        if (outcome := self.runner.judged[case].outcome) in ("crashed", "hung", "unwritten", "varies"):
            parts.append(f"guards={outcome!r}")
        self.names[case] = name = f"{name} {len(self.rows)}" if name in self.names.values() else name
        self.rows.append("".join(map(comment, remarks)) + f"{name!r}: StoredCase{arguments(parts)}")

    def _maker(self, role: str) -> str:
        backend, device = self._makers[role]
        if backend in ("torch", "paddle"):
            self.script.imports.append(f"import {backend}")
            narrow = tensor("x", backend, device, "dtype")
            return f"lambda x, dtype: {tensor('x', backend, device)} if x.dtype.name == dtype else {narrow}"
        if any(f"{name!r}" in row for name in DTYPES if is_held_as_bits(name) for row in self.rows):
            self.script.imports.append("import ml_dtypes  # noqa: F401")
        return "lambda x, dtype: x.astype(dtype)"

    def blocks(self) -> tuple[str, str]:
        """The code before the tests and after them."""
        if sum(x.size for key, x in self.stored.items() if "input" in key) > 5 * MAX_ELEMENTS:
            raise UlpscopeError(
                f"The test stores its inputs, up to {5 * MAX_ELEMENTS:,} numbers. Check a smaller example."
            )
        makers = arguments((f"{role!r}: {self._maker(role)}" for role in _ROLES), "{}")
        lines = {*(f"import {name}" for name in runtime.IMPORTS), *self.script.imports, _TYPING}
        imports = sorted(lines, key=lambda line: (line.startswith("from"), line))
        helpers = [inspect.getsource(each).rstrip() for each in _COPIED.values()]
        cases = "".join(f"{textwrap.indent(row, '    ')},\n" for row in self.rows)
        np.savez_compressed(buffer := io.BytesIO(), allow_pickle=False, **self.stored)
        data = base64.encodebytes(buffer.getvalue()).decode()
        before = ["\n".join(imports), *self.script.statements, *helpers]
        before += [f"CASES = {{\n{cases}}}\nMAKE_TENSOR = {makers}", _VERIFY]
        return "\n\n\n".join(before), f'# A .npz file.\nSTORED = read_stored("""\n{data}""")'

    def failing(self, source: str) -> list[Case]:
        """The cases of the file itself that the kernel fails. Raises if it fails one for no fault."""

        def error_of(name: str, role: str) -> str:
            try:
                return str(self.runner.process.call(run_exported, source, name, role))
            except Died as death:
                return str(death)

        found = []
        for case, name in self.names.items():
            judged = self.runner.judged[case]
            error = judged.reason if judged.outcome in SETBACKS else error_of(name, "kernel")
            if unexpected := ("" if judged.fails else error) or error_of(name, "reference"):
                raise UlpscopeError(f"The exported test would fail on {name} for no fault: {unexpected}.")
            if error:
                found.append(case)
        return found
