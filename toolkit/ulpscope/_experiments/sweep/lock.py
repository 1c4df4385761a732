"""A lock on a folder, which the system lifts when its holder dies."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from fasteners import InterProcessLock

from ulpscope._common.errors import UlpscopeError

# The system's lock is the whole process's, so its threads are kept apart here.
_held: set[tuple[int, str]] = set()
_guard = threading.Lock()
_TRIES = 10


def _acquire(path: Path) -> IO[str] | None:
    """The open file, whose closing lifts the lock. None if another process holds it."""
    for _ in range(_TRIES):
        lock = InterProcessLock(path)
        with contextlib.suppress(FileNotFoundError):
            # Some network file systems have no locks. Two writers there repeat work, but double no row.
            with contextlib.suppress(threading.ThreadError):
                if not lock.acquire(blocking=False):
                    lock.lockfile.close()
                    break
            # The last holder may have deleted the file between our opening and our locking it.
            if path.exists() and os.path.samestat(os.fstat(lock.lockfile.fileno()), path.stat()):
                return lock.lockfile
            lock.lockfile.close()
    return None


@contextlib.contextmanager
def locked(folder: Path, busy: str) -> Iterator[None]:
    """Makes the folder, and removes it afterwards if it is empty. `busy` is the error for a second holder."""
    path, key = folder / "ulpscope.lock", (os.getpid(), os.path.realpath(folder))
    with _guard:
        try:
            if key in _held or (file := _acquire(path)) is None:
                raise UlpscopeError(busy)
        except OSError as error:
            raise UlpscopeError(f"Cannot write {folder}: {error.strerror}.") from error
        _held.add(key)
    try:
        yield
    finally:
        with _guard:
            with contextlib.suppress(OSError):
                path.unlink()
                folder.rmdir()
            file.close()
            _held.remove(key)
