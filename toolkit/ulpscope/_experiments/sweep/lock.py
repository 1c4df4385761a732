"""A lock on a folder, which the system lifts when its holder dies."""

import contextlib
import errno
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from ulpscope._common.errors import UlpscopeError

# The system's lock is the whole process's, so its threads are kept apart here.
_held: set[tuple[int, str]] = set()
_guard = threading.Lock()


def _take(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            # Unlike flock, this does not pass to forked workers, which can outlive a killed sweep.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Some network file systems have no locks. Two writers there repeat work, but double no row.
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True


def _acquire(path: Path) -> int | None:
    for _ in range(10):
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack, contextlib.suppress(FileNotFoundError):
            stack.callback(os.close, descriptor := os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
            if not _take(descriptor):
                break
            # The last holder may have deleted the file between our opening and our locking it.
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                stack.pop_all()
                return descriptor
    return None


@contextlib.contextmanager
def locked(folder: Path, busy: str) -> Iterator[None]:
    """Makes the folder, and removes it afterwards if it is empty. `busy` is the error for a second holder."""
    path, key = folder / "ulpscope.lock", (os.getpid(), os.path.realpath(folder))
    with _guard:
        try:
            if key in _held or (descriptor := _acquire(path)) is None:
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
            os.close(descriptor)
            _held.remove(key)
