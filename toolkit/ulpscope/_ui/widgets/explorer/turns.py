"""Background work that never overlaps a notebook's cells.

The work runs the user's functions and changes global state, such as random generators and a framework's
flags. So one job runs at a time, and only while the notebook is idle or a caller waits for it. A job can be
held or stopped between any two draws.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from IPython import get_ipython

from ulpscope._sides.state import keeping_random_state

# In Run All, the next cell starts within this time, and then need not wait for a draw.
_AFTER_CELL = 0.3
# The time in which an event from the browser has the interpreter to itself.
_AFTER_EVENT = 0.15
_REPORT_SECONDS = 0.2


class _Stopped(BaseException):
    """Not an Exception, which the code on the way could take for a side's failure."""


class Turns:
    """Decides which job may run: the one that is waited for, or else the newest."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.jobs: list[Background] = []
        self.running: Background | None = None
        self.awaited: Background | None = None
        # When jobs may go on. It is infinite while a cell runs, and outside a notebook.
        self.idle_from = math.inf
        if shell := get_ipython():
            shell.events.register("pre_run_cell", self._cell_starts)
            shell.events.register("post_run_cell", self._cell_ends)

    def _cell_starts(self, _: Any) -> None:
        with self.changed:
            self.idle_from = math.inf
            self.settle()

    def _cell_ends(self, _: Any) -> None:
        with self.changed:
            self.idle_from = time.monotonic() + _AFTER_CELL
            self.changed.notify_all()

    def settle(self) -> None:
        """Wait for the current draw. A job that has to be interrupted in this is given up."""
        try:
            self.changed.wait_for(lambda: self.running is None)
        except KeyboardInterrupt:
            if job := self.running:
                job.is_stopped, self.running = True, None
                self.jobs.remove(job)
            raise

    def hold(self, seconds: float = _AFTER_EVENT) -> None:
        """Let jobs rest for this long from now, unless a cell is running anyway."""
        with self.changed:
            if self.idle_from < math.inf:
                self.idle_from = time.monotonic() + seconds
                self.changed.notify_all()

    def delay(self, job: "Background") -> float:
        """How long `job` has to rest."""
        if self.awaited:
            return 0 if job is self.awaited else math.inf
        return max(self.idle_from - time.monotonic(), 0) if job is self.jobs[-1] else math.inf


TURNS = Turns()


class Background:
    """Runs `work(job)` in a thread. `report(job, text, share)` is told of its progress."""

    def __init__(self, work: Callable[["Background"], None], report: Callable[..., None]) -> None:
        self.is_stopped = False
        self._work, self._report, self._due = work, report, 0.0
        # Closing one of these brings back the user's random state, or the job's own.
        self._users, self._own = contextlib.ExitStack(), contextlib.ExitStack()

    def start(self) -> None:
        with TURNS.changed:
            TURNS.jobs.append(self)
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self) -> None:
        with TURNS.changed:
            self.is_stopped = True
            TURNS.changed.notify_all()

    def wait(self, timeout: float | None = None, until: Callable[[], bool] = lambda: False) -> None:
        """Let the job run until it ends, or `until` holds. It returns between two draws."""
        with TURNS.changed:
            TURNS.awaited = self
            TURNS.changed.notify_all()
            try:
                TURNS.changed.wait_for(lambda: self not in TURNS.jobs or until(), timeout)
            finally:
                TURNS.awaited = None
                TURNS.changed.notify_all()
            if TURNS.idle_from == math.inf:
                TURNS.settle()

    def track(self, subject: str, items: Iterable[int], total: int, label: str) -> Iterator[int]:
        for done, item in enumerate(items):
            self._rest_if_due()
            if time.monotonic() > self._due:
                self._due = time.monotonic() + _REPORT_SECONDS
                self._report(self, f"{subject}: {label}, {done:,} of {total:,} draws", done / total)
            yield item

    def _run(self) -> None:
        try:
            with contextlib.suppress(_Stopped), self._users:
                self._take_turn()
                self._work(self)
        finally:
            with TURNS.changed:
                if self in TURNS.jobs:
                    TURNS.jobs.remove(self)
                if TURNS.running is self:
                    TURNS.running = None
                TURNS.changed.notify_all()

    def _take_turn(self) -> None:
        with TURNS.changed:
            while not self.is_stopped and ((delay := TURNS.delay(self)) or TURNS.running):
                TURNS.changed.wait(delay if 0 < delay < math.inf else None)
            if self.is_stopped:
                raise _Stopped
            TURNS.running = self
        self._users.enter_context(keeping_random_state())
        # Starting from the user's state each time, a draw function would repeat itself.
        self._own.close()

    def _rest_if_due(self) -> None:
        with TURNS.changed:
            if self.is_stopped:
                raise _Stopped
            if TURNS.awaited:
                TURNS.changed.notify_all()  # for `until`
            if not (delay := TURNS.delay(self)):
                return
        if delay == math.inf:
            self._report(self, "Waiting for the notebook's other work", None)
        self._own.enter_context(keeping_random_state())
        self._users.close()
        with TURNS.changed:
            TURNS.running = None
            TURNS.changed.notify_all()
        self._take_turn()
