"""The child process that runs a check's cases: a new interpreter, or else a fork of this one."""

import faulthandler
import os
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

from ulpscope._common.errors import UlpscopeError
from ulpscope._experiments.sweep.child import Died, Server, _Child, _packed, _unpacked
from ulpscope._experiments.sweep.identity import Identity
from ulpscope._experiments.sweep.job import Job
from ulpscope._experiments.sweep.parcel import Parcel
from ulpscope._sides.worker.client import STARTUP_SECONDS, Worker, kill_on_close
from ulpscope._sides.worker.failures import one_line
from ulpscope._sides.worker.server import serve


class Hung(Died):
    """The child gave no answer in time, and was killed."""


class _Fork:
    """A copy of this process that serves `job`, with as much of `Popen` as a `Worker` uses."""

    def __init__(self, job: Job, log: int, lifeline: int) -> None:
        (requests, to_child), (from_child, replies) = os.pipe(), os.pipe()
        with warnings.catch_warnings(action="ignore"):  # of threads, which the copy does not use
            self.pid = os.fork()
        self._code: int | None = None
        if not self.pid:
            os.close(to_child)
            os.close(lifeline)
            self._serve(job, requests, replies, log)
        os.close(requests)
        os.close(replies)
        self.stdin, self.stdout = os.fdopen(to_child, "wb"), os.fdopen(from_child, "rb")

    @staticmethod
    def _serve(job: Job, *streams: int) -> NoReturn:
        try:
            os.setsid()
            for standard, stream in enumerate(streams):
                os.dup2(stream, standard)
            sys.stdout = sys.stderr = os.fdopen(2, "w")
            faulthandler.disable()
            warnings.simplefilter("ignore")
            # Their threads did not survive the fork, so a function that refuses its inputs must not be
            # offered their tensors.
            for name in {"jax", "paddle"} - set(Identity(job).libraries):
                sys.modules.pop(name, None)
            (server := Server()).job = job
            # The OpenMP pool of this thread did not survive the fork. A new thread gets one of its own.
            thread = ThreadPoolExecutor(1)
            serve(lambda request: thread.submit(server.answer, request).result())
        finally:
            os._exit(1)

    def poll(self, options: int = os.WNOHANG if sys.platform != "win32" else 0) -> int | None:
        if self._code is None and (ended := os.waitpid(self.pid, options))[0]:
            self._code = os.waitstatus_to_exitcode(ended[1])
        return self._code

    def wait(self) -> int | None:
        return self.poll(0)


class _Forked(Worker):
    def __init__(self, job: Job) -> None:
        super().__init__([], "", "")
        self._job = job

    def ready(self) -> None:
        if self.process is None or self.process.poll() is not None:
            self.stop()
            self.log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
            reader, writer = os.pipe()
            self.lifeline = os.fdopen(writer, "wb")
            self.process = _Fork(self._job, self.log.fileno(), writer)
            kill_on_close(reader, self.process.pid)
            os.close(reader)
            if (reply := self._exchange({}, STARTUP_SECONDS, first=True))["status"] != "ok":
                raise UlpscopeError(f"A child process does not start: {reply['reason']}.")


def uses_jax(job: Job) -> bool:
    return not {"jax", "jaxlib"}.isdisjoint(Identity(job).libraries)


def can_fork(job: Job) -> bool:
    """A copy of a process cannot use the GPU that the original has opened, and JAX waits for its threads."""
    uses_gpu = "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()
    return hasattr(os, "fork") and not (uses_gpu or uses_jax(job))


class Process:
    """It starts again after each death.

    A new interpreter is the safer kind, since no library in it has lost its threads. A fork also has what
    cannot be sent, such as an operator that a notebook has registered with torch.
    """

    def __init__(self, job: Job, forked: bool = False) -> None:
        self.job, self.is_forked = job, forked
        try:
            self._child = _Forked(job) if forked else _Child(Parcel.of(job), threading.Event())
        except UlpscopeError as error:
            raise UlpscopeError(
                f"The functions cannot be sent to a child process ({one_line(str(error.__cause__))}). "
                "Define them in a file, and import them from there."
            ) from error

    def call(self, function: Any, *arguments: Any, seconds: float = STARTUP_SECONDS) -> Any:
        """`function(job, *arguments)` in the child. Raises Died or Hung."""
        self._child.ready()
        reply = self._child._exchange({"call": _packed(("apply", function, *arguments))}, seconds)
        if reply["status"] == "ok":
            return _unpacked(reply["value"])
        if reply["status"] in ("crashed", "timed_out"):
            raise (Died if reply["status"] == "crashed" else Hung)(reply["reason"])
        raise UlpscopeError(reply["reason"])

    def stop(self) -> None:
        self._child.stop()
