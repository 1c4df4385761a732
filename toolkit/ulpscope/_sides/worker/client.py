"""The caller's end of a worker. A crash or a hang becomes a reply, and the next request restarts it."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from typing import Any

from .failures import one_line
from .server import GREETING

STARTUP_SECONDS = 600.0
CASE_SECONDS = 60.0


def kill_on_close(reader: int, target: int) -> None:
    """Have Linux kill a process, or the group -`target`, once the pipe of `reader` has no writer left.

    The kernel sends the signal, so this also ends a process that is stuck in C with the GIL held.
    """
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(reader, fcntl.F_SETOWN, target)
        fcntl.fcntl(reader, getattr(fcntl, "F_SETSIG", 10), signal.SIGKILL)  # named from Python 3.11
        fcntl.fcntl(reader, fcntl.F_SETFL, fcntl.fcntl(reader, fcntl.F_GETFL) | os.O_ASYNC)


def _kill(process: Any) -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)


class Worker:
    """Runs one backend on one device. `prelude` is written to each new process before any request."""

    def __init__(
        self, command: list[str], backend: str, device: str, variables: Any = None, prelude: bytes = b""
    ) -> None:
        self.command, self.variables, self.prelude = command, variables, prelude
        self.target = {"backend": backend, "device": device}
        self.lock = threading.RLock()
        self.process: Any = None
        self.log: Any = None
        # The writing end of a pipe that carries nothing. It closes however this process ends.
        self.lifeline: Any = None
        self.about: dict[str, Any] = {}

    def describe(self) -> dict[str, Any]:
        """The backend's version and the machine, or why the backend does not load."""
        with self.lock:
            if self.about.get("status") != "ok":
                self._start()
            return self.about

    def run(self, source: str, inputs: list[Any], spelled: bool, seconds: float) -> dict[str, Any]:
        with self.lock:
            if self.process is None or self.process.poll() is not None:
                self._start()
            if self.about["status"] != "ok":
                return self.about
            reply = self._exchange({"source": source, "inputs": inputs, "spelled": spelled}, seconds)
            if "CUDA error" in reply.get("reason", ""):
                self.stop()  # after one, every later call in that process fails too
            return reply

    def stop(self) -> None:
        if (process := self.process) is not None:
            self.process = None
            _kill(process)
            process.wait()
            for stream in (process.stdin, process.stdout, self.log, self.lifeline):
                with contextlib.suppress(OSError):
                    stream.close()

    def _start(self) -> None:
        self.stop()
        self.log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        reader, writer = os.pipe()
        self.lifeline = os.fdopen(writer, "wb")
        try:
            self.process = subprocess.Popen(
                self.command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.log,
                env=self.variables,
                start_new_session=True,
                pass_fds=[reader] if sys.platform == "linux" else [],
            )
            kill_on_close(reader, -self.process.pid)
        except OSError as error:
            self.log.close()
            self.lifeline.close()
            self.about = {"status": "crashed", "reason": f"its Python does not start: {error.strerror}"}
            return
        finally:
            os.close(reader)
        self.about = self._exchange({}, STARTUP_SECONDS, first=True)
        if self.about["status"] != "ok":
            self.stop()

    def _exchange(self, request: dict[str, Any], seconds: float, first: bool = False) -> dict[str, Any]:
        process, expired = self.process, threading.Event()

        def expire() -> None:
            expired.set()
            _kill(process)

        watchdog = threading.Timer(seconds, expire)
        watchdog.daemon = True
        watchdog.start()
        try:
            if not first:
                self.log.truncate(0)
            with contextlib.suppress(OSError):
                line = json.dumps({**self.target, **request}).encode() + b"\n"
                process.stdin.write(self.prelude + line if first else line)
                process.stdin.flush()
            # Whatever start-up code prints comes before the greeting.
            while first and process.stdout.readline() not in (GREETING, b""):
                pass
            if (line := process.stdout.readline()).endswith(b"\n"):
                return dict(json.loads(line))
            code = process.wait()
        except BaseException:
            self.stop()  # its late answer would be taken for that of the next case
            raise
        finally:
            watchdog.cancel()
        if expired.is_set():
            reply = {"status": "timed_out", "reason": f"no answer within {seconds:g} s"}
        else:
            reply = {"status": "crashed", "reason": self._crash_reason(code)}
        self.stop()
        return reply

    def _crash_reason(self, code: int) -> str:
        names = {-int(each): each.name for each in signal.Signals}
        self.log.seek(max(self.log.seek(0, os.SEEK_END) - 20_000, 0))
        lines = self.log.read().decode(errors="replace").splitlines()
        # Paddle's handler only repeats the signal.
        errors = [
            line
            for line in lines
            if re.search(r"Error: |Check failed|\[F |what\(\)|[Aa]ssert", line) and "FatalError" not in line
        ]
        # A log prefix holds a time and a build path.
        cause = re.sub(r"^\[F [^\]]*\]\s*", "", errors[-1]) if errors else ""
        ending = f"killed by {names[code]}" if code in names else f"exited with status {code}"
        return f"{ending}: {one_line(cause)}" if cause else ending
