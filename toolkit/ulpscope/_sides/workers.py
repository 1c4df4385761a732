"""A side that runs in an environment's own process."""

import atexit
import json
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ulpscope._arrays.formats import Array
from ulpscope._arrays.frameworks import program
from ulpscope._arrays.frameworks.bits import encode
from ulpscope._arrays.frameworks.client import Worker
from ulpscope._common.errors import UlpscopeError

from .environments import LOCAL, Environment
from .machine import tags
from .side import Outcome, Side
from .source import standalone

# The working folder goes last on the path: in a framework's checkout it would hide the installed build.
_BOOT = """
import sys
sys.path.sort(key=lambda path: not path)
import json
exec(json.loads(sys.stdin.buffer.raw.readline()))
"""
_workers: dict[tuple[Any, ...], Worker] = {}
_lock = threading.Lock()


@atexit.register
def stop_workers() -> None:
    for key in [key for key in _workers if key[0] == os.getpid()]:
        _workers.pop(key).stop()


@dataclass(frozen=True)
class Live:
    """The `Build` of an environment."""

    environment: Environment
    # The side's source, where it is written out already: another process may not see its file or cell.
    text: str = ""
    reruns = True

    def _worker(self, side: Side) -> Worker:
        env = self.environment
        # A forked process must not share its parent's pipes, nor a rebuilt environment its old worker.
        key = (os.getpid(), repr(env), *env.requirements, side.backend, side.device)
        with _lock:
            if key not in _workers:
                assert side.backend
                text = program("bits", "host", "adapters", "server") + "serve()\n"
                prelude = json.dumps(text).encode() + b"\n"
                command = [env.python, "-c", _BOOT]
                _workers[key] = Worker(command, side.backend, side.device, env.process_variables(), prelude)
            return _workers[key]

    def about(self, side: Side) -> Mapping[str, Any]:
        if (about := self._worker(side).describe())["status"] != "ok":
            raise UlpscopeError(f"{side.backend} does not load in {self.environment.name}: {about['reason']}")
        return about

    def tags(self, side: Side) -> list[str]:
        name = self.environment.name
        return [] if name == LOCAL else [name, *tags(self.about(side)["machine"], native=False)]

    def reply(self, side: Side, arrays: Sequence[Array]) -> dict[str, Any]:
        inputs = [encode(x.dtype.name, x) for x in arrays]
        text = self.text or standalone(side)
        return self._worker(side).run(text, inputs, bool(side.source), self.environment.timeout)

    def run(self, side: Side, arrays: Sequence[Array]) -> Outcome:
        return Outcome.read(self.reply(side, arrays))
