"""The progress bar of long calls."""

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

T = TypeVar("T")


def bar(total: int, label: str, show: bool | None, **options: Any) -> Any:
    """With `show=None`, the bar appears once the work has taken a second, and goes when it ends."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm
    options |= {"disable": show is False, "delay": 0 if show else 1, "leave": bool(show)}
    return tqdm(total=total, desc=label, unit="draw", **options)


def tracked(items: Iterable[T], total: int, label: str, show: bool | None) -> Iterable[T]:
    return bar(total, label, show, iterable=items)
