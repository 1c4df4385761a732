"""Cases run in child processes, so that a side that kills its process becomes a row."""

import base64
import contextlib
import gc
import json
import os
import pickle
import sys
import threading
from collections.abc import Iterator
from typing import Any

from ulpscope._common.errors import UlpscopeError
from ulpscope._sides.side import Outcome
from ulpscope._sides.worker.client import Worker, _kill
from ulpscope._verdict.function_spec import NoDefinedResult

from .job import BATCH_SECONDS, Batch, Job, in_time
from .parcel import Parcel
from .table import Row

# A new interpreter: a fork can hang once a framework has threads, and multiprocessing reruns the main script.
_BOOT = """
import sys
sys.path.sort(key=lambda path: not path)
import json
sys.path[:] = json.loads(sys.stdin.buffer.raw.readline())
from ulpscope._sides.worker.server import serve
from ulpscope._experiments.sweep.child import Server
serve(Server().answer)
"""
# Nothing tells a Dask worker's children that the sweep is over.
_IDLE_SECONDS = 60


def _packed(value: Any) -> str:
    return base64.b64encode(pickle.dumps(value)).decode()


def _unpacked(text: str) -> Any:
    return pickle.loads(base64.b64decode(text))  # from our own process, over a pipe


class Server:
    """The child's end."""

    job: Job

    def __init__(self) -> None:
        self._idle: threading.Timer | None = None

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        if self._idle:
            self._idle.cancel()
        try:
            method, *arguments = _unpacked(request["call"]) if "call" in request else ("greet",)
            return {"status": "ok", "value": _packed(getattr(self, method)(*arguments))}
        except UlpscopeError as error:
            return {"status": "refused", "reason": str(error)}
        except SystemExit as error:
            os._exit(error.code if isinstance(error.code, int) else 1)
        finally:
            self._idle = threading.Timer(_IDLE_SECONDS, os._exit, [0])
            self._idle.start()

    def greet(self) -> None:
        pass

    def open(self, parcel: Parcel) -> dict[str, Any]:
        self.job = parcel.open()
        parcel.match_threads()
        gc.freeze()  # the frameworks' own objects live as long as the process, and are slow to search
        return self.job.place()

    def batch(self, cases: range) -> Batch:
        return self.job.batch(cases)

    def apply(self, function: Any, *arguments: Any) -> Any:
        return function(self.job, *arguments)

    def rows(self, index: int, known: dict[int, Outcome], undefined: str = "") -> list[Row]:
        return self.job.rows(index, known, undefined)

    def run(self, index: int, known: dict[int, Outcome]) -> None:
        """Run the sides on the case itself, without the further runs that grade them."""
        with contextlib.suppress(NoDefinedResult):
            _ = self.job.trial(index, known).runs


class Died(Exception):
    """The child process ended during a call. The message says how."""


class _Child(Worker):
    def __init__(self, parcel: Parcel, closed: threading.Event) -> None:
        path = json.dumps([os.path.abspath(each) for each in sys.path])
        super().__init__([sys.executable, "-c", _BOOT], "", "", prelude=path.encode() + b"\n")
        self._parcel, self._closed = parcel, closed
        self.place: dict[str, Any] = {}

    def _ask(self, *call: Any) -> Any:
        if self._closed.is_set():
            raise UlpscopeError("The sweep was stopped.")
        reply = self._exchange({"call": _packed(call)}, threading.TIMEOUT_MAX)
        if reply["status"] == "ok":
            return _unpacked(reply["value"])
        if reply["status"] == "crashed":
            raise Died(reply["reason"])
        raise UlpscopeError(
            reply["reason"] if reply["status"] == "refused" else f"A worker failed: {reply['reason']}"
        )

    def ready(self) -> None:
        """A process that dies while it starts says nothing about a case, and gets more tries."""
        if self.process is not None and self.process.poll() is None:
            return
        for _ in range(3):
            try:
                if not self._closed.is_set():
                    self._start()
                    if self.about["status"] != "ok":
                        raise Died(self.about["reason"])
                self.place = self._ask("open", self._parcel)
                return
            except (Died, OSError) as error:
                cause = getattr(error, "strerror", None) or str(error)
            except UlpscopeError:
                self.stop()
                raise
        raise UlpscopeError(f"A worker process does not start: {cause}.")

    def call(self, *call: Any) -> Any:
        self.ready()
        return self._ask(*call)


class Children:
    """One job's processes. Each thread that calls at the same time gets one of its own."""

    def __init__(self, parcel: Parcel, sides: int) -> None:
        self._parcel, self._sides, self._closed = parcel, sides, threading.Event()
        self._all: list[_Child] = []
        self._free: list[_Child] = []

    @contextlib.contextmanager
    def one(self) -> Iterator[_Child]:
        try:
            child = self._free.pop()
        except IndexError:
            self._all.append(child := _Child(self._parcel, self._closed))
        try:
            yield child
        finally:
            self._free.append(child)

    def batch(self, cases: range) -> Batch:
        with self.one() as child:
            with contextlib.suppress(Died):
                return child.call("batch", cases)
            child.ready()
            rows = [row for index in in_time(cases) for row in self._case(child, index)]
            return Batch(rows, BATCH_SECONDS, child.place)

    def _case(self, child: _Child, index: int) -> list[Row]:
        """A side is blamed only if its batch, its case, and then it alone have each ended a process."""
        with contextlib.suppress(Died):
            return child.call("rows", index, {})
        return [self._side(child, index, position) for position in range(self._sides)]

    def _side(self, child: _Child, index: int, position: int) -> Row:
        known = {i: Outcome(None, "unsupported") for i in range(self._sides) if i != position}
        try:
            return child.call("rows", index, known)[position]
        except Died as death:
            reason = f"the further runs that grade it, such as in float64, end its process: {death}"
        try:
            child.call("run", index, known)
            known[position] = Outcome(None, "ok", reason)
        except Died as death:
            known[position] = Outcome(None, "crashed", str(death))
        try:
            return child.call("rows", index, known)[position]
        except Died as death:
            reason = f"the reference ends its process: {death}"
        try:
            return child.call("rows", index, known, reason)[position]
        except Died as death:
            raise UlpscopeError(f"Drawing case {index:,} ends its process: {death}.") from None

    def interrupt(self) -> None:
        """Ends the calls that other threads are waiting in."""
        self._closed.set()
        for child in self._all:
            if process := child.process:
                _kill(process)

    def close(self) -> None:
        for child in self._all:
            child.stop()
