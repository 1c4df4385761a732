"""The hooks of one pytest run."""

import contextlib
import hashlib
import importlib.util
import json
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from types import CodeType, FrameType, TracebackType
from typing import Any

import numpy as np
import pytest

from ulpscope._arrays.convert import to_array
from ulpscope._common.errors import UlpscopeError
from ulpscope._common.files import write_file, write_text
from ulpscope._common.result import printable
from ulpscope._compare.pair import SUFFIX, Pair, write_pair

from .calls import CheckerCall, NotMeasurable
from .margins import Assertion, Margin, measure, number
from .outcomes import Outcomes
from .report import Report, read_report
from .source import asserting_lines, call_end, digest
from .taps import PREDICATES, Taps

MAX_PAIRS = 20
# Beyond this many at one site, tolerances are evidently computed, and are pooled.
MAX_TOLERANCES = 100
_FAILED = "_ulpscope_failed"
_FULL = f"a run keeps {MAX_PAIRS}"


def _tracebacks(error: BaseException | None, seen: set[int]) -> Iterator[TracebackType]:
    """The entries in the traceback of an exception, its causes and its members."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    entry = error.__traceback__
    while entry:
        yield entry
        entry = entry.tb_next
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for other in (error.__cause__, error.__context__, *members):
        yield from _tracebacks(other, seen)


def _is_wrapper(frame: FrameType) -> bool:
    """It hides from tracebacks, or is a context manager used as a decorator, as NumPy 1 has on a checker."""
    return "__tracebackhide__" in frame.f_code.co_varnames or frame.f_globals is vars(contextlib)


def _is_half(checker: FrameType) -> bool:
    """assert_almost_equal checks the real and imaginary parts by calling itself, and then the whole."""
    caller = checker.f_back
    if not (caller and caller.f_back and caller.f_code.co_name == "assert_almost_equal"):
        return False
    return caller.f_code is caller.f_back.f_code


class Session:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._start = config, config.invocation_params.dir
        chosen = config.getoption("ulpscope_dir")
        self._own_folder = not chosen
        self._folder = self._path(chosen) if chosen else config.rootpath / ".ulpscope"
        self._json, self._patch = self._output("--ulpscope-json"), self._output("--ulpscope-tighten")
        self._pooled = {} if hasattr(config, "workerinput") else self._read_pool()
        self._report, self._test, self._function = Report(), "", ""
        self._tests = Outcomes(self._report, self._outermost)
        self._outcomes: set[str] = set()
        self._patch_lines: list[str] = []
        # The assertion whose allclose has just returned false: its code, lines, site and pair.
        self._refuted: tuple[CodeType, range, str, Pair | str] | None = None
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._tolerances: Counter[Assertion] = Counter()
        self._taps = Taps(self._on_call, self._report.notes)
        config.add_cleanup(self._taps.close)

    def _path(self, name: str) -> Path:
        return Path(os.path.normpath(self._start / os.path.expanduser(name)))

    def _output(self, option: str) -> Path | None:
        name = self._config.getoption(option)
        # Without a name of its own, the option takes the tests' path that follows it.
        if name and (".py::" in f"{name}::" or self._path(name).is_dir()):
            raise pytest.UsageError(
                f"{option} needs a file to write, and {name} is a folder or Python source."
            )
        return self._path(name) if name else None

    def _read_pool(self) -> dict[str, Report]:
        names = self._config.getoption("--ulpscope-pool")
        if names and not self._patch:
            raise pytest.UsageError(
                "--ulpscope-pool adds evidence to a patch. Give --ulpscope-tighten=FILE too."
            )
        if self._patch and not importlib.util.find_spec("libcst"):
            raise pytest.UsageError("--ulpscope-tighten needs libcst. Run `pip install libcst`.")
        try:
            return {name: read_report(self._path(name)) for name in names}
        except UlpscopeError as error:
            raise pytest.UsageError(str(error)) from error

    def _file(self, code: CodeType) -> str:
        return code.co_filename.removeprefix(f"{self._start}{os.sep}")

    def _outermost(self, code: CodeType) -> str:
        return f"{self._file(code)}::{code.co_qualname.partition('.<locals>')[0]}"

    def _assertion(self, name: str, checker: FrameType) -> Assertion:
        """The line in the test function, and the line in a helper if the assertion is there."""
        frames, frame = [], checker.f_back
        while frame:
            frames.append(frame)
            if frame.f_code.co_name == self._function:
                break
            frame = frame.f_back
        caller = next((f for f in frames if f is frame or not _is_wrapper(f)), checker)
        site, via = (f"{self._file(f.f_code)}:{f.f_lineno}" for f in (frame or caller, caller))
        if (file := self._file(caller.f_code).replace("\\", "/")) not in self._report.sources:
            self._report.sources[file] = digest(caller.f_code.co_filename)
        end = "{}:{}".format(*call_end(caller)) if caller is checker.f_back else ""
        return Assertion(site, "" if via == site else via, name, end, self._outermost(caller.f_code))

    def _on_call(self, checker: str, frame: FrameType, read: Callable[[], CheckerCall], passed: bool) -> None:
        # A forked child reports to nobody, and may have inherited the lock while it was held.
        if os.getpid() == self._pid:
            with contextlib.suppress(Exception), self._lock, np.errstate(all="ignore"):
                self._record(checker, frame, read, passed)

    def _record(self, checker: str, frame: FrameType, read: Callable[[], CheckerCall], passed: bool) -> None:
        asserted = None
        if checker in PREDICATES:
            if not (frame.f_back and (asserted := asserting_lines(frame.f_back))):
                return
            self._refuted = None
        elif passed and _is_half(frame):
            return
        key, margin = Assertion("", "", checker), Margin(calls=1, failed=int(not passed), zeros_pass=False)
        kept: Pair | str
        try:
            key = self._assertion(checker, frame)
            call = read()
            dtype, margin = measure(call, passed)
            key = Assertion(*key.place, dtype, number(call.rtol), number(call.atol), call.max_ulp)
            kept = "" if passed else self._pair(key, call)
        except Exception as error:
            kept = str(error) if isinstance(error, NotMeasurable) else f"ulpscope met {type(error).__name__}"
            self._report.unmeasured[kept] += 1
        if not passed and asserted and frame.f_back:
            self._refuted = frame.f_back.f_code, asserted, key.site, kept
        elif not passed:
            # On the frame, a pair lives exactly as long as the traceback, so a caught failure leaves nothing.
            failed = frame.f_locals.setdefault(_FAILED, [])
            failed.append((key.site, kept if len(failed) < MAX_PAIRS else _FULL))
        if key not in self._report.margins:
            self._tolerances[pooled := Assertion(*key.place, key.dtype)] += 1
            if self._tolerances[pooled] > MAX_TOLERANCES:
                key = pooled
        margin.test = self._test
        self._report.margins[key].add(margin)

    def _pair(self, key: Assertion, call: CheckerCall) -> Pair | str:
        try:
            a, e = to_array(call.actual).copy(), to_array(call.expected).copy()
        except UlpscopeError:
            return "of an unsupported type"
        origin = self._test, key.site, key.checker, call.output
        return Pair(a, e, key.rtol, key.atol, *origin, key.max_ulp, call.equal_nan)

    def _failed_pairs(self, error: BaseException) -> Iterator[tuple[str, Pair | str]]:
        """The failing pairs that `_record` kept for the frames that an exception passed."""
        for entry in _tracebacks(error, set()):
            code = entry.tb_frame.f_code
            if self._refuted and code is self._refuted[0] and entry.tb_lineno in self._refuted[1]:
                yield self._refuted[2:]
                self._refuted = None
            if code.co_name.startswith("assert"):
                failed = entry.tb_frame.f_locals.get(_FAILED, [])
                while failed:
                    yield failed.pop(0)

    def _save(self, pair: Pair) -> str:
        if sum("path" in entry for entry in self._report.pairs) >= MAX_PAIRS:
            raise UlpscopeError(_FULL)
        if self._own_folder:
            write_text(self._folder / ".gitignore", "*\n", overwrite=True)
        nth = sum(entry["test"] == pair.test for entry in self._report.pairs)
        tag = hashlib.sha256(ascii((pair.test, nth)).encode()).hexdigest()[:8]
        name = re.sub(r"[^A-Za-z0-9]+", "_", pair.test.partition("::")[2])[:60].strip("_") or "test"
        write_pair(path := self._folder / f"{name}-{tag}{SUFFIX}", pair)
        return str(path)

    # This hook also sees the tests that the command line leaves out.
    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, Any, None]:
        outcome = yield
        if not outcome.excinfo:
            self._tests.add_collected(outcome.get_result())

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, None]:
        self._test, self._function = item.nodeid, getattr(item, "originalname", "")
        self._outcomes, self._refuted = set(), None
        yield
        worst = next((each for each in ("failed", "skipped", "passed") if each in self._outcomes), "not run")
        self._tests.add(item, worst)
        self._test = self._function = ""

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Generator[None, Any, None]:
        outcome = yield
        with contextlib.suppress(Exception):
            report = outcome.get_result()
            if call.when == "call" or not report.passed:
                self._outcomes.add("failed" if hasattr(report, "wasxfail") else report.outcome)
            if not (report.failed and call.excinfo):
                return
            for site, pair in self._failed_pairs(call.excinfo.value):
                try:
                    fate = {"reason": pair} if isinstance(pair, str) else {"path": self._save(pair)}
                except Exception as error:
                    fate = {"reason": str(error)}
                self._report.pairs.append({"test": item.nodeid, "site": site} | fate)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: Any) -> None:
        if state := getattr(node, "workeroutput", {}).pop("ulpscope", None):
            self._report.merge(json.loads(state))
        elif error:
            self._report.notes.append("a worker crashed, so its comparisons are missing from these figures")

    def _trim(self) -> None:
        """Keep MAX_PAIRS files in all, counting every worker and, in the default folder, earlier runs."""
        saved = [entry for entry in self._report.pairs if "path" in entry]
        kept = {entry["path"] for entry in saved[:MAX_PAIRS]}
        for entry in saved[MAX_PAIRS:]:
            entry["reason"] = _FULL
            if (path := entry.pop("path")) not in kept:
                Path(path).unlink(missing_ok=True)
        if saved and self._own_folder:
            older = [file for file in self._folder.glob(f"*{SUFFIX}") if str(file) not in kept]
            for file in sorted(older, key=os.path.getmtime, reverse=True)[MAX_PAIRS - len(kept) :]:
                file.unlink()

    def _write_patch(self, path: Path) -> None:
        from .patch import Patch  # libcst is optional, and slow to import

        patch = Patch(self._report, self._pooled, self._start)
        write_file(path, lambda to: to.write_bytes(patch.content()), overwrite=True)
        self._patch_lines = ["", *patch.lines(path)]

    # After the last fixtures are torn down, and before xdist sends a worker's output.
    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        self._taps.close()
        with self._lock:
            self._tests.add_callers()
            if self._patch:
                self._tests.add_unopened()
            if hasattr(self._config, "workeroutput"):
                self._config.workeroutput["ulpscope"] = json.dumps(self._report.state())
                return
            with contextlib.suppress(OSError):
                self._trim()
            try:
                if self._json:
                    write_text(self._json, json.dumps(self._report.to_dict(), indent=1), overwrite=True)
                    self._report.notes.append(f"full report: {self._json}")
            except Exception as error:
                self._report.notes.append(f"no full report: {error}")
            try:
                if self._patch:
                    self._write_patch(self._patch)
            except Exception as error:
                self._report.notes.append(f"no patch: {error}")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("ulpscope")
        try:
            lines = [*self._report.lines(), *self._patch_lines]
        except Exception as error:
            lines = [f"no report: ulpscope met {error!r}"]
        for line in lines:
            terminalreporter.write_line(printable(line))
