"""The hooks of one pytest run."""

import contextlib
import hashlib
import json
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import pytest

from ulpscope._arrays.convert import to_array
from ulpscope._common.errors import UlpscopeError
from ulpscope._common.files import write_text
from ulpscope._common.result import printable
from ulpscope._compare.pair import SUFFIX, Pair, write_pair

from .calls import CheckerCall, NotMeasurable
from .margins import Assertion, Margin, measure, number
from .report import Report
from .taps import Taps

MAX_PAIRS = 20
# Beyond this many at one site, tolerances are evidently computed, and are pooled.
MAX_TOLERANCES = 100
_FAILED = "_ulpscope_failed"
_FULL = f"a run keeps {MAX_PAIRS}"


def _failed_pairs(error: BaseException | None, seen: set[int]) -> Iterator[tuple[str, Pair | str]]:
    """The failing pairs that `_record` left in the traceback of an exception, its causes and its members."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    entry = error.__traceback__
    while entry:
        if entry.tb_frame.f_code.co_name in ("assert_allclose", "assert_close"):
            failed = entry.tb_frame.f_locals.get(_FAILED, [])
            while failed:
                yield failed.pop(0)
        entry = entry.tb_next
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for other in (error.__cause__, error.__context__, *members):
        yield from _failed_pairs(other, seen)


class Session:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._start = config, config.invocation_params.dir
        chosen, to = config.getoption("ulpscope_dir"), config.getoption("ulpscope_json")
        self._own_folder = not chosen
        self._folder = self._start / os.path.expanduser(chosen) if chosen else config.rootpath / ".ulpscope"
        self._json = to and self._start / os.path.expanduser(to)
        self._report, self._test, self._function = Report(), "", ""
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._tolerances: Counter[Assertion] = Counter()
        self._taps = Taps(self._on_call, self._report.notes)
        config.add_cleanup(self._taps.close)

    def _place(self, frame: FrameType) -> str:
        return f"{frame.f_code.co_filename.removeprefix(f'{self._start}{os.sep}')}:{frame.f_lineno}"

    def _site(self, checker: FrameType) -> tuple[str, str]:
        """The line in the test function, and the line in a helper if the assertion is there."""
        frames, frame = [], checker.f_back
        while frame:
            frames.append(frame)
            if frame.f_code.co_name == self._function:
                break
            frame = frame.f_back
        # Skip wrappers that hide from tracebacks.
        visible = (f for f in frames if f is frame or "__tracebackhide__" not in f.f_code.co_varnames)
        via = self._place(next(visible, checker))
        site = self._place(frame) if frame else via
        return site, "" if via == site else via

    def _on_call(self, checker: str, frame: FrameType, read: Callable[[], CheckerCall], passed: bool) -> None:
        # A forked child reports to nobody, and may have inherited the lock while it was held.
        if os.getpid() == self._pid:
            with contextlib.suppress(Exception), self._lock, np.errstate(all="ignore"):
                self._record(checker, frame, read, passed)

    def _record(self, checker: str, frame: FrameType, read: Callable[[], CheckerCall], passed: bool) -> None:
        key, margin = Assertion("", "", checker), Margin(calls=1, failed=int(not passed), zeros_pass=False)
        kept: Pair | str
        try:
            key = Assertion(*self._site(frame), checker)
            call = read()
            dtype, margin = measure(call, passed)
            key = Assertion(*key.place, dtype, number(call.rtol), number(call.atol), call.max_ulp)
            kept = "" if passed else self._pair(key, call)
        except Exception as error:
            kept = str(error) if isinstance(error, NotMeasurable) else f"ulpscope met {type(error).__name__}"
            self._report.unmeasured[kept] += 1
        if not passed:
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

    def _save(self, pair: Pair) -> str:
        if sum("path" in entry for entry in self._report.pairs) >= MAX_PAIRS:
            raise UlpscopeError(_FULL)
        if self._own_folder:
            write_text(self._folder / ".gitignore", "*\n", overwrite=True)
        nth = sum(entry["test"] == pair.test for entry in self._report.pairs)
        digest = hashlib.sha256(ascii((pair.test, nth)).encode()).hexdigest()[:8]
        name = re.sub(r"[^A-Za-z0-9]+", "_", pair.test.partition("::")[2])[:60].strip("_") or "test"
        write_pair(path := self._folder / f"{name}-{digest}{SUFFIX}", pair)
        return str(path)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, None]:
        self._test, self._function = item.nodeid, getattr(item, "originalname", "")
        yield
        self._test = self._function = ""

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Generator[None, Any, None]:
        outcome = yield
        with contextlib.suppress(Exception):
            if not (outcome.get_result().failed and call.excinfo):
                return
            for site, pair in _failed_pairs(call.excinfo.value, set()):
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

    # After the last fixtures are torn down, and before xdist sends a worker's output.
    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        self._taps.close()
        with self._lock:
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

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("ulpscope")
        try:
            lines = list(self._report.lines())
        except Exception as error:
            lines = [f"no report: ulpscope met {error!r}"]
        for line in lines:
            terminalreporter.write_line(printable(line))
