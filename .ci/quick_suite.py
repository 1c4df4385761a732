"""A pytest plugin that shortens a run of the whole suite. It changes no test and leaves none out."""

import gc

import pytest

# The frameworks and the collected tests are millions of objects that live to the end. At Python's default
# of 700 allocations between collections, scanning them again and again takes a twentieth of the run.
gc.set_threshold(50_000)


def takes_long(item: pytest.Item) -> bool:
    return any(mark.name in ("browser", "notebook") for mark in item.iter_markers())


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """The long tests go first, so that no worker is left waiting for one at the end."""
    items.sort(key=takes_long, reverse=True)


def pytest_collection_finish() -> None:
    gc.collect()
    gc.freeze()
