"""Memory that one promoted run leaves to the next. Fresh pages cost more than a model's arithmetic."""

import contextlib
import contextvars
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

_SPARES: contextvars.ContextVar[dict[Hashable, list[Any]] | None] = contextvars.ContextVar(
    "spares", default=None
)


@contextlib.contextmanager
def reusing_memory() -> Iterator[None]:
    token = _SPARES.set(defaultdict(list))
    try:
        yield
    finally:
        _SPARES.reset(token)


def spares(kind: Hashable) -> list[Any]:
    """The unused buffers of that kind, to take from or add to. Outside `reusing_memory`, none is kept."""
    return [] if (found := _SPARES.get()) is None else found[kind]
