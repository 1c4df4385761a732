"""The progress bar of long calls."""

import contextlib
import contextvars
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")
# Work of unknown length shows its progress after this many seconds.
_PATIENCE = 2.0


class _NotebookLine:
    """A file for tqdm that rewrites one line of a cell's output.

    A widget would be saved with the notebook, and come back as an error without its kernel.
    """

    encoding = "utf-8"
    _shown: Any = None

    def write(self, text: str) -> None:
        from IPython.display import display

        if text in ("", "\r", "\n"):
            return
        data = {"text/plain": text.strip()} if text.strip() else {}
        if self._shown is None:
            self._shown = display(data, raw=True, display_id=True)
        else:
            self._shown.update(data, raw=True)

    def flush(self) -> None:
        pass


def _in_a_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def bar(total: int | None, label: str, show: bool | None, **options: Any) -> Any:
    """With `show=None`, the bar appears once the work has taken a second, and goes when it ends.

    It then stays out of a standard error that is no terminal.
    """
    from tqdm import tqdm

    if _in_a_notebook():
        # Line 0, since tqdm reaches the line of a second bar with a terminal's escape codes.
        options |= {"file": _NotebookLine(), "ncols": 100, "position": 0}
    elif show is None and not (sys.stderr and sys.stderr.isatty()):
        show = False
    usual = {"disable": show is False, "delay": 0 if show else 1, "leave": bool(show), "unit": "draw"}
    return tqdm(total=total, desc=label, **usual | options)


def tracked(items: Iterable[T], total: int, label: str, show: bool | None) -> Iterable[T]:
    return bar(total, label, show, iterable=items)


@dataclass
class _Work:
    label: str
    start: float
    steps: int = 0
    shown: Any = None


_WORK: contextvars.ContextVar[_Work | None] = contextvars.ContextVar("work", default=None)


@contextlib.contextmanager
def working(label: str) -> Iterator[None]:
    """Within this, each `step` is counted on a bar, which appears once the work has taken long."""
    token = _WORK.set(work := _Work(label, time.monotonic()))
    try:
        yield
    finally:
        _WORK.reset(token)
        if work.shown is not None:
            work.shown.close()


def step(what: str) -> None:
    """Announce the next piece of the work, if that is being shown."""
    if (work := _WORK.get()) is None:
        return
    work.steps += 1
    if work.shown is None and time.monotonic() - work.start > _PATIENCE:
        layout = {"bar_format": "{desc}: step {n}{postfix}", "initial": work.steps - 1, "postfix": what}
        work.shown = bar(None, work.label, None, delay=0, mininterval=1, miniters=1, **layout)
    if work.shown is not None:
        work.shown.set_postfix_str(what, refresh=False)
        work.shown.update()
