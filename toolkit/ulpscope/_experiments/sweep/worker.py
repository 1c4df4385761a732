"""The worker's end of a sweep: it keeps the jobs it has been sent, and runs batches of their cases."""

import contextlib
import os
import threading
from collections.abc import Iterator

from ulpscope._sides.worker.client import kill_on_close

from .child import Children
from .job import Batch, Job
from .parcel import Parcel

_KEPT = 4
# Sweeps that this process is running itself, which its threads need no parcel for.
_own: dict[str, Job] = {}
_received: dict[str, tuple[Job, Parcel, Children]] = {}
_lock = threading.Lock()
_following = False


class Task:
    """It gives None if the worker needs the parcel. It is no dataclass, since Dask would take that apart."""

    def __init__(self, token: str, cases: range, parcel: Parcel | None, guarded: bool, follow: bool) -> None:
        self.token, self.cases, self.parcel = token, cases, parcel
        # To run in a child process of the worker, and to end the worker when the caller dies.
        self.guarded, self.follow = guarded, follow
        # Dask answers a task that it has seen before from memory, even with a failure.
        self.nonce = os.urandom(8)


@contextlib.contextmanager
def shared(token: str, job: Job) -> Iterator[None]:
    _own[token] = job
    try:
        yield
    finally:
        del _own[token]


def _follow() -> None:
    """The processes of a `ProcessPoolExecutor` would wait forever for a caller that was killed."""
    import multiprocessing

    global _following
    if not _following and (parent := multiprocessing.parent_process()):
        _following = True
        kill_on_close(parent.sentinel, os.getpid())

        def wait() -> None:
            parent.join()
            os._exit(1)

        threading.Thread(target=wait, daemon=True).start()


def _receive(task: Task) -> tuple[Job, Parcel, Children] | None:
    with _lock:
        if task.token not in _received and task.parcel:
            job = task.parcel.open()
            _received[task.token] = job, task.parcel, Children(task.parcel, len(job.sides))
            if len(_received) > _KEPT:
                # Its children end by themselves once they are idle.
                del _received[next(iter(_received))]
        return _received.get(task.token)


def sweep_batch(task: Task) -> Batch | None:
    if task.follow:
        _follow()
    if not (job := _own.get(task.token)):
        if not (received := _receive(task)):
            return None
        job, parcel, children = received
        if task.guarded:
            return children.batch(task.cases)
        parcel.match_threads()
    return job.batch(task.cases)
