"""Whatever a sweep runs on, behind one way of handing it batches."""

import contextlib
import logging
import os
import secrets
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent import futures
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from ulpscope._common.errors import UlpscopeError, UlpscopeWarning, whole_number
from ulpscope._sides.worker.failures import one_line

from .child import Children
from .job import Batch, Job
from .parcel import Parcel
from .worker import Task, shared, sweep_batch

_CONNECT_SECONDS = 5
# A larger parcel goes only to a worker that asks for it.
_SMALL_PARCEL = 2**16
_MAX_LOSSES = 3


@dataclass(frozen=True)
class Processes:
    """Stands for an executor: this many local processes, which are replaced when they die."""

    count: int


def processes(count: Any) -> Processes:
    return Processes(whole_number("--jobs", count, least=1))


@contextlib.contextmanager
def cluster(address: str) -> Iterator[Any]:
    """A client of the Dask scheduler at `address`."""
    try:
        from distributed import Client
        from distributed.comm.addressing import get_address_host_port
    except ImportError:
        raise UlpscopeError("A scheduler needs the dask extra. Run: pip install distributed") from None
    # Given no address, Dask would start a cluster of its own.
    if not address.strip():
        raise UlpscopeError("Give the scheduler's address, such as tcp://127.0.0.1:8786.")
    with contextlib.ExitStack() as stack:
        # It logs a traceback for each failure that is reported here in one line.
        for log in map(logging.getLogger, ("distributed", "distributed.client")):
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.CRITICAL)
        try:
            # A Client that fails on the address's form hangs when it is collected.
            get_address_host_port(address)
            client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except Exception as error:
            cause = one_line(str(error)) or type(error).__name__
            raise UlpscopeError(f"Cannot reach a Dask scheduler at {address:.200}: {cause}.") from error
        yield stack.enter_context(client)


def _is(value: Any, module: str, name: str) -> bool:
    """isinstance, without importing anything."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


class Dispatcher:
    """Hands out ranges of cases and collects their batches. Use it as a context manager."""

    def __init__(self, job: Job, executor: Any) -> None:
        if not isinstance(executor, Processes) and not hasattr(executor, "map"):
            raise UlpscopeError("executor must be a concurrent.futures executor or a Dask Client.")
        self._job, self._token, self._stack = job, secrets.token_hex(16), contextlib.ExitStack()
        self._client = None
        if _is(executor, "distributed", "Client"):
            executor = executor.get_executor(pure=False)
        if _is(executor, "distributed.cfexecutor", "ClientExecutor"):
            self._client = executor._client
            if self._client.asynchronous:
                raise UlpscopeError(
                    "sweep() waits for its results, so it needs a Client that is not asynchronous."
                )
        self._executor = executor
        self._submits = isinstance(executor, Executor) and type(executor).submit is not Executor.submit
        self._pool = _is(executor, "concurrent.futures.process", "ProcessPoolExecutor")
        self._prepared = getattr(executor, "_initializer", None) is not None
        self._workers: int = getattr(executor, "_max_workers", None) or os.cpu_count() or 1
        self._counted = -float("inf")
        self._children: Children | None = None
        self._parcel: Parcel | None = None
        self._guarded = False
        # Per batch under way: its cases, and how many workers it has been lost with.
        self._running: dict[Future[Batch | None], tuple[range, int]] = {}
        self._unmapped: list[tuple[Future[Batch | None], Task]] = []

    def __enter__(self) -> "Dispatcher":
        if isinstance(self._executor, Processes):
            self._use_children(self._executor.count)
        self._stack.enter_context(shared(self._token, self._job))
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            for future in self._running:
                with contextlib.suppress(Exception):
                    future.cancel()

    def _packed(self) -> Parcel:
        self._parcel = self._parcel or Parcel.of(self._job, self._prepared)
        return self._parcel

    def _use_children(self, count: int) -> None:
        self._children, self._workers = Children(self._packed(), len(self._job.sides)), count
        self._stack.callback(self._children.close)
        self._executor = self._stack.enter_context(ThreadPoolExecutor(count))
        self._stack.callback(self._children.interrupt)

    @property
    def workers(self) -> int:
        # A cluster grows and shrinks.
        if self._client and time.monotonic() > self._counted + 5:
            with contextlib.suppress(Exception):
                self._workers = max(sum(self._client.nthreads().values()), 1)
            self._counted = time.monotonic()
        return self._workers

    @property
    def running(self) -> int:
        return len(self._running)

    def place(self) -> dict[str, Any]:
        """Where the rows will come from. Asking also shows at once whether the job can get there."""
        if self._children:
            return self._job.place()
        self.submit(range(0))
        while not (done := list(self.collect())):
            pass
        return done[0][1].place

    def submit(self, cases: range, losses: int = 0, asked: bool = False) -> None:
        parcel = self._packed() if asked else self._parcel
        if parcel and not asked and sum(map(len, parcel.forms)) > _SMALL_PARCEL:
            parcel = None
        task = Task(self._token, cases, parcel, self._guarded, self._pool)
        future: Future[Batch | None] = Future()
        try:
            if self._children:
                future = self._executor.submit(self._children.batch, cases)
            elif self._submits:
                future = self._executor.submit(sweep_batch, task)
            else:
                self._unmapped.append((future, task))
        except Exception as error:
            future.set_exception(error)
        self._running[future] = cases, losses

    def collect(self) -> Iterator[tuple[range, Batch]]:
        """The batches that have ended, after a short wait. They come before any failure beside them."""
        if waiting := self._unmapped:
            self._unmapped = []
            results = self._executor.map(sweep_batch, [task for _, task in waiting])
            for (future, _), result in zip(waiting, results, strict=True):
                future.set_result(result)
                yield from self._settle([future])
            return
        futures.wait(self._running, 1, futures.FIRST_COMPLETED)
        done = [future for future in self._running if future.done()]
        if not done and self._client and self._client.status in ("closing", "closed"):
            raise UlpscopeError("The connection to the Dask scheduler was lost.")
        yield from self._settle(sorted(done, key=lambda each: each.cancelled() or bool(each.exception())))

    def _settle(self, done: Sequence[Future[Batch | None]]) -> Iterator[tuple[range, Batch]]:
        for future in done:
            cases, losses = self._running.pop(future)
            try:
                batch = future.result()
            except UlpscopeError:
                raise
            except Exception as error:
                self._recover(error, losses)
                self.submit(cases, losses + 1, asked=True)
                continue
            if batch is None:
                self.submit(cases, losses, asked=True)
            else:
                yield cases, batch

    def _recover(self, error: Exception, losses: int) -> None:
        """After a worker's death, cases go to child processes: there, a death shows which side caused it."""
        broken = self._pool and isinstance(error, futures.BrokenExecutor)
        if losses < _MAX_LOSSES and _is(error, "distributed", "KilledWorker"):
            self._guarded = True
        elif broken and not self._prepared:
            if not self._children:
                text = "A process of the executor died. The sweep goes on in processes of its own."
                warnings.warn(text, UlpscopeWarning, stacklevel=2)
                self._use_children(self._workers)
        elif self._client and (self._client.status != "running" or isinstance(error, futures.CancelledError)):
            raise UlpscopeError("The Dask scheduler was lost, or it cancelled the work.") from error
        else:
            cause = one_line(str(error)).rstrip(".")
            raise UlpscopeError(f"The executor failed: {type(error).__name__}: {cause}.") from error
