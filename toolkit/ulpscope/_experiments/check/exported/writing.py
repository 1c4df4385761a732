"""The chosen cases as a pytest file that needs only NumPy and the frameworks under test."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import inspect
import io
import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ulpscope._arrays.convert import is_array, to_array
from ulpscope._arrays.formats import DTYPES, Array, is_storage_only
from ulpscope._common.errors import NoReference, UlpscopeError
from ulpscope._common.progress import bar
from ulpscope._common.result import count
from ulpscope._experiments.check.case import Case
from ulpscope._experiments.check.failures import KernelFailure
from ulpscope._experiments.check.judging import written_inputs
from ulpscope._experiments.check.process import Process
from ulpscope._experiments.check.runner import SETBACKS, Runner
from ulpscope._experiments.export.case_test import Demand, for_gradient
from ulpscope._experiments.export.codegen import MAX_ELEMENTS, arguments, comment, tensor
from ulpscope._experiments.export.header import comments
from ulpscope._experiments.sweep.child import Died
from ulpscope._interpreters.opacity import why_opaque
from ulpscope._sides.detect import detect_framework, returning
from ulpscope._sides.side import Inputs
from ulpscope._sides.source import Script
from ulpscope._sides.state import keeping_random_state

from . import runtime
from .choice import Choice, choose
from .mutants import Key
from .sides import cast, run_exported
from .study import Entry, MutationStudy

if TYPE_CHECKING:
    from ulpscope._experiments.check.result import Check

_ROLES = ("kernel", "reference")
_COPIED = {name: x for name, x in vars(runtime).items() if getattr(x, "__module__", "") == runtime.__name__}
_OWN_NAMES = ("CASES", "STORED", "MAKE_TENSOR", "verify", "test_kernel", "test_reference", *_COPIED)
_TYPING = "from typing import Any, NamedTuple"
_VERIFY = """def verify(name, role):
    case = CASES[name]
    for _ in range(10 if case.guards == "varies" else 1):
        verify_case(case, role, STORED, MAKE_TENSOR[role])
    if case.guards == "unwritten":
        verify_unwritten(case, role, STORED, MAKE_TENSOR[role])"""
_TESTS = '''@pytest.mark.parametrize("name", CASES)
def test_kernel(name):
    if CASES[name].guards in ("crashed", "hung"):
        verify_apart(name, seconds={seconds:g})
    else:
        verify(name, "kernel")


@pytest.mark.parametrize("name", CASES)
def test_reference(name):
    """If this fails, the definition has changed, and the test has to be exported again."""
    verify(name, "reference")'''
_METHOD = (
    "Each case stores its inputs, the reference's result in float64, and each element's noise: its typical "
    "error if the inputs and every step of the reference were rounded. The worst error and the root mean "
    "square have limits in units of that noise."
)
# For a new process to start and run one case.
_SECONDS = 60


class _TestFile:
    def __init__(self, found: Check, runner: Runner) -> None:
        self.found, self.runner = found, runner
        self.script = Script(dict.fromkeys(_OWN_NAMES) | {"np": np}, live=True)
        self.stored: dict[str, Array] = {}
        self.rows: list[str] = []
        self.names: dict[Case, str] = {}
        self.notes: list[str] = []
        self._makers: dict[str, tuple[Any, str]] = {}
        self._functions: dict[object, str] = {}

    def _forward(self, study: MutationStudy, role: str, inputs: Inputs, dtype: str) -> Any:
        """The kernel is set up as the child found it, since it is not to be run here."""
        reference = study.reference.forward
        if role == "reference":
            return reference
        form = dict(study.kernel_form or {"backend": reference.backend, "device": reference.device})
        side: Any = cast(self.found._job.sides[0], self.runner.space, dtype).prepared(inputs)  # type: ignore[attr-defined]
        if changed := form.pop("changed", ()):
            form["function"] = returning(side.function, changed)
        return dataclasses.replace(side, **{"framework": reference.framework} | form)

    def _function(self, study: MutationStudy, role: str, path: str, entry: Entry) -> str:
        """The name of the function that computes one output."""
        if (key := (study, role, path)) not in self._functions:
            case, names = entry.case, self.runner.space.names
            side = self._forward(study, role, self.runner.space.inputs(case), case.dtype)
            demand = Demand(
                path[2:-2], side, study.kernel_paths[path] if role == "kernel" else path, "", None, None
            )
            if case.grad:
                demand = for_gradient(demand, names, len(entry.inputs.arrays))
            name = f"run_{role}_{sum(role in each for each in self._functions)}"  # type: ignore[operator]
            self.script.add(name, demand.side, demand.output, demand.parameter)
            self._functions[key], self._makers[role] = name, (side.backend, side.device)
        return self._functions[key]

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
        for i, (path, output) in enumerate(entry.outputs.items()):
            functions = [self._function(study, role, path, entry) for role in _ROLES]
            self.stored[key := f"{prefix}_output_{i}"], self.stored[f"{key}_noise"] = (
                output.expected,
                output.noise,
            )
            limits = [f"{field}={limit!r}" for field, limit in entry.limits[path]._asdict().items()]
            outputs.append(f"StoredOutput{arguments([*functions, repr(key), *limits])}")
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
        if any(f"{name!r}" in row for name, x in DTYPES.items() if is_storage_only(x) for row in self.rows):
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
        """The cases of the file itself that the kernel fails."""
        found = []
        for case, name in self.names.items():
            try:
                if self.runner.judged[case].outcome in SETBACKS or self.runner.process.call(
                    run_exported, source, name
                ):
                    found.append(case)
            except Died:
                found.append(case)
        return found


def _mutant_lines(choice: Choice, title: str) -> Iterator[str]:
    survivors, total = choice.survivors, len(choice.best)
    caught = f"{title}: it catches {total - len(survivors):,} of {count(total, 'mutant')} of the reference."
    if unseen := len(choice.study.mutants.described) - total:
        caught += f" Another {unseen:,} change no result on the inputs tried, and are not counted."
    yield comments([f"{caught} These survive:" if survivors else caught])
    for text, n in Counter(_described(choice.study, key) for key in survivors).items():
        yield comment(f"  - {text}{f' ({n} such)' if n > 1 else ''}")


def _described(study: MutationStudy, key: Key) -> str:
    path, text = key[0], study.mutants.described[key]
    if not study.wrt:
        return f"in output {path}, {text}" if path else text
    text = re.sub(r"input (\d+)", lambda found: study.runner.space.name_of(int(found[1])), text)
    return f"in the gradient for {path[2:-2]}, {text}"


def _header(
    file: _TestFile, entries: Sequence[Entry], standing: Mapping[Case, Any], failing: Sequence[Case]
) -> str:
    found, names = file.found, file.names
    lines = [f"ulpscope: {found.kernel} against {found.reference}, in {count(len(names), 'case')}."]
    lines.append(f"As exported, the kernel fails: {'; '.join(names[x] for x in failing) or 'none of them'}.")
    for case in (case for case in standing if case in names and case not in failing):
        lines.append(f"NOT GUARDED: the fault in {names[case]} does not show in this test.")
    failed, draws = sum(x.fresh_failures for x in entries), sum(x.fresh_draws for x in entries)
    lines += [
        _METHOD,
        "The limits leave room for the reference as it runs, for implementations that round every step, "
        f"and for the kernel where it is sound. These exceeded them on {failed:,} of "
        f"{count(draws, 'fresh draw')} like the cases.",
    ]
    if copied := ", ".join(name for name in file.script.copied if name != "in_place"):
        lines.append(f"Copied for lack of a module: {copied}. Import your code instead, to guard it.")
    return comments([*lines, *dict.fromkeys(file.notes)])


def _remarks(entry: Entry, failures: Sequence[KernelFailure]) -> Iterator[str]:
    yield from (f"Found by the check: {each.pattern}." for each in failures)
    if entry.is_strict:
        yield "The fault is small, so these limits leave no room for implementations that round every step."


def written(found: Check, runner: Runner, choices: Sequence[Choice], standing: Mapping[Case, Any]) -> str:
    from ulpscope._experiments.check.result import case_text

    file, entries, mutants = _TestFile(found, runner), list[Entry](), list[str]()
    for choice in (choice for choice in choices if choice.entries):
        first = next(iter(choice.entries))
        title = f"{first.dtype}{', backward' if first.grad else ''}"
        try:
            for case, entry in choice.entries.items():
                remarks = list(_remarks(entry, standing.get(case, ())))
                file.add(choice.study, entry, case_text(runner.space, case), remarks)
        except UlpscopeError as error:
            if not first.grad:
                raise
            file.notes.append(f"NOT GUARDED: {title}. {error}")
            continue
        entries += choice.entries.values()
        mutants += _mutant_lines(choice, title)
    if not entries:
        raise UlpscopeError("No case has limits that hold on fresh draws, so there is nothing to test.")
    before, data = file.blocks()
    header = _header(file, entries, standing, file.failing(f"{before}\n{data}")) + "".join(mutants)
    tests = _TESTS.format(seconds=_SECONDS + (runner.timeout or 0))
    main = 'if __name__ == "__main__":\n    verify(sys.argv[1], "kernel")\n'
    return header + "import pytest\n" + "\n\n\n".join([before, tests, data, main])


@contextlib.contextmanager
def running(found: Check) -> Iterator[Runner]:
    """A new child process, which knows what the check has judged."""
    with contextlib.closing(bar(None, "export", None, unit=" cases")) as shown:
        runner = Runner(Process(found._job, found._forked), found._space, None, shown)
        runner.judged, runner.wrt = dict(found._judged), dict(found._wrt)
        try:
            yield runner
        finally:
            runner.process.stop()


@keeping_random_state()
def pytest_file(found: Check) -> str:
    example = found._space.example.inputs
    if reason := why_opaque(detect_framework(found._job.spec.definition, example), example):  # type: ignore[attr-defined]
        raise UlpscopeError(
            f"A test stores the reference's result in float64, but it is a black box: {reason}."
        )
    with running(found) as runner:
        try:
            choices, standing = choose(runner, found.failures, found._values)
        except NoReference as error:
            raise UlpscopeError(f"A test stores the reference's result in float64, but {error}.") from None
        return written(found, runner, choices, standing)
