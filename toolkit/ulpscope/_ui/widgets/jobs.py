"""Background work with a progress bar, a Cancel button and a line for messages."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator

import ipywidgets as w

from ulpscope._common.errors import UlpscopeError
from ulpscope._common.html import render
from ulpscope._experiments.tolerance.evidence import Track

# Quick work is waited for, so that it looks immediate; longer work leaves the kernel free to cancel it.
_PATIENCE = 1.5
_TICK = 0.15


class _Cancelled(Exception):
    pass


def notice(text: str, error: bool = False) -> str:
    return render("notice", text, error)


def error_notice(error: Exception) -> str:
    """A traceback from a callback or a thread would reach nobody, so widgets show every error."""
    expected = isinstance(error, UlpscopeError)
    return notice(str(error) if expected else f"Unexpected {type(error).__name__}: {error}", error=True)


class Jobs(w.HBox):
    """Runs one job at a time. A new one stops the one before."""

    def __init__(self) -> None:
        self.bar = w.IntProgress(layout={"width": "220px", "display": "none"})
        self.cancel = w.Button(description="Cancel", layout={"width": "80px", "display": "none"})
        self.message = w.HTML()
        super().__init__([self.bar, self.cancel, self.message], layout={"min_height": "32px"})
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        self.cancel.on_click(lambda _: self._stop.set())

    def start(self, job: Callable[[Track], None], failed: Callable[[], None] | None = None) -> None:
        self._stop.set()
        self._stop, previous = threading.Event(), self._thread
        self._thread = threading.Thread(
            target=self._run, args=(job, failed, self._stop, previous), daemon=True
        )
        self._thread.start()
        self.wait(_PATIENCE)

    def wait(self, timeout: float | None = None) -> None:
        if self._thread:
            self._thread.join(timeout)

    def _busy(self, busy: bool) -> None:
        self.bar.layout.display = self.cancel.layout.display = None if busy else "none"

    def _run(
        self,
        job: Callable[[Track], None],
        failed: Callable[[], None] | None,
        stop: threading.Event,
        previous: threading.Thread | None,
    ) -> None:
        if previous:
            previous.join()

        def track(items: Iterable[int], total: int, label: str) -> Iterator[int]:
            due = time.monotonic() + _TICK
            for done, item in enumerate(items):
                if stop.is_set():
                    raise _Cancelled
                if time.monotonic() > due:
                    due, self.bar.value = time.monotonic() + _TICK, 100 * done // total
                    self.message.value = notice(f"{label}: {done:,} of {total:,} draws")
                    self._busy(True)
                yield item

        self.message.value, outcome = notice("Working..."), ""
        try:
            job(track)
        except _Cancelled:
            outcome = notice("Cancelled.")
        except Exception as error:
            outcome = error_notice(error)
        if outcome and failed:
            failed()
        self._busy(False)
        self.message.value = outcome
