"""What the panels share: a base class, notices, and background jobs that can be cancelled."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import ipywidgets as w

from ulpscope._common.errors import UlpscopeError
from ulpscope._common.html import render
from ulpscope._experiments.tolerance.evidence import Track

# Quick work is waited for, so that it looks immediate; longer work leaves the kernel free to cancel it.
_WAIT_SECONDS = 1.5
_UPDATE_SECONDS = 0.15


class _Cancelled(Exception):
    pass


def notice(text: str, error: bool = False) -> str:
    return render("notice", text, error)


def error_notice(error: Exception) -> str:
    """A traceback from a callback or a thread would reach nobody, so widgets show every error."""
    expected = isinstance(error, UlpscopeError)
    return notice(str(error) if expected else f"Unexpected {type(error).__name__}: {error}", error=True)


def picture(max_width: str | None = None) -> w.Image:
    return w.Image(layout={"width": "100%", "max_width": max_width, "height": "auto"}).add_class(
        "ulpscope-picture"
    )


def wrapping_row(*children: w.Widget, **layout: str) -> w.Box:
    return w.Box(children, layout={"flex_flow": "row wrap", **layout})


class Controls:
    """A mixin for widgets whose handlers return early while `_quiet` is set."""

    _quiet = False

    @contextlib.contextmanager
    def _setting_controls(self) -> Iterator[None]:
        """Values that the code sets in here do not count as the user's changes."""
        self._quiet = True
        try:
            yield
        finally:
            self._quiet = False


class Panel(Controls, w.VBox):
    """`static_text` is what a notebook shows where no kernel is running."""

    _jobs: Any = None

    def __init__(self, children: Sequence[w.Widget], static_text: str) -> None:
        super().__init__([*children, w.HTML(render("picture_style", tag=True))])
        self._static_text = static_text

    def wait(self, timeout: float | None = None) -> None:
        """Block until any work in the background has ended."""
        if self._jobs:
            self._jobs.wait(timeout)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return {**super()._repr_mimebundle_(**options), "text/plain": self._static_text}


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

    def start(self, job: Callable[[Track], None], failed: Callable[[], None] = lambda: None) -> None:
        self._stop.set()
        stop = self._stop = threading.Event()
        previous = self._thread

        def run() -> None:
            if previous:
                previous.join()
            self.message.value, outcome = notice("Working..."), ""
            try:
                job(functools.partial(self._track, stop))
            except Exception as error:
                outcome = notice("Cancelled.") if isinstance(error, _Cancelled) else error_notice(error)
                failed()
            self.bar.layout.display = self.cancel.layout.display = "none"
            self.message.value = outcome

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()
        self.wait(_WAIT_SECONDS)

    def wait(self, timeout: float | None = None) -> None:
        if self._thread:
            self._thread.join(timeout)

    def _track(self, stop: threading.Event, items: Iterable[int], total: int, label: str) -> Iterator[int]:
        due = time.monotonic() + _UPDATE_SECONDS
        for done, item in enumerate(items):
            if stop.is_set():
                raise _Cancelled
            if time.monotonic() > due:
                due, self.bar.value = time.monotonic() + _UPDATE_SECONDS, 100 * done // total
                self.message.value = notice(f"{label}: {done:,} of {total:,} draws")
                self.bar.layout.display = self.cancel.layout.display = None
            yield item
