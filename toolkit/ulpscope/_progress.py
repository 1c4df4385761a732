"""The progress bar of long calls."""

import warnings
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def tracked(items: Iterable[T], total: int, label: str, show: bool | None) -> Iterable[T]:
    """With `show=None`, the bar appears once the work has taken a second, and goes when it ends."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm
    delay = 0 if show else 1
    return tqdm(
        items, total=total, desc=label, unit="draw", disable=show is False, delay=delay, leave=bool(show)
    )
