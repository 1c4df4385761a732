"""An exported test as a whole: its cases are chosen, written out, run once, and described."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ulpscope._common.errors import NoReference, UlpscopeError
from ulpscope._common.progress import bar
from ulpscope._common.result import count
from ulpscope._experiments.check.case import Case, case_text
from ulpscope._experiments.check.failures import KernelFailure
from ulpscope._experiments.check.process import Process
from ulpscope._experiments.check.runner import Runner
from ulpscope._experiments.export.codegen import comment
from ulpscope._experiments.export.header import comments
from ulpscope._interpreters.opacity import why_opaque
from ulpscope._sides.detect import detect_framework
from ulpscope._sides.state import keeping_random_state

from .choice import Choice, choose
from .mutants import Key
from .source import ExportedFile
from .study import Entry, MutationStudy

if TYPE_CHECKING:
    from ulpscope._experiments.check.result import Check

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
    "error if the inputs and every step of the reference were rounded. The worst error, the root mean "
    "square and the mean error away from 0 have limits in units of that noise."
)
# For a new process to start and run one case.
_SECONDS = 60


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
    if study.wrt:
        text = re.sub(r"input (\d+)", lambda found: study.runner.space.name_of(int(found[1])), text)
    return f"in {study.title(path)}, {text}" if path else text


def _header(
    file: ExportedFile, entries: Sequence[Entry], standing: Mapping[Case, Any], failing: Sequence[Case]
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
    if copied := ", ".join(file.script.copied):
        lines.append(f"Copied for lack of a module: {copied}. Import your code instead, to guard it.")
    return comments([*lines, *dict.fromkeys(file.notes)])


def _remarks(entry: Entry, failures: Sequence[KernelFailure]) -> Iterator[str]:
    yield from (f"Found by the check: {each.pattern}." for each in failures)
    if entry.is_strict:
        yield "The fault is small, so these limits leave no room for implementations that round every step."


def written(found: Check, runner: Runner, choices: Sequence[Choice], standing: Mapping[Case, Any]) -> str:
    file, entries, mutants = ExportedFile(found, runner), list[Entry](), list[str]()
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
        file.notes += choice.study.notes(title)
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
