"""The progress bar of long calls."""

import contextlib
import contextvars
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")
# Work of unknown length shows its progress after this many seconds.
_PATIENCE = 2.0


def bar(total: int | None, label: str, show: bool | None, **options: Any) -> Any:
    """With `show=None`, the bar appears once the work has taken a second, and goes when it ends."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm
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
