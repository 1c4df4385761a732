"""A side that runs in an environment's own process."""

import atexit
import json
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ulpscope._arrays.convert import to_array
from ulpscope._arrays.frameworks.bits import encode
from ulpscope._common.errors import UlpscopeError

from .environments import LOCAL, Environment
from .machine import tags
from .side import Inputs, Outcome, Runnable
from .source import standalone
from .worker import program
from .worker.client import Worker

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


def _encoded(inputs: Inputs, backend: str) -> list[dict[str, Any]]:
    """A view is sent as its memory and its layout. Aliases name the position of the first of them."""
    layouts, items, first = dict(enumerate(inputs.layouts_for(backend))), [], dict[int, int]()
    for i, x in enumerate(inputs.arrays):
        if layout := layouts.get(i):
            view = [first.setdefault(id(layout.memory), i), layout.shape, layout.strides, layout.offset]
            items.append(encode(x.dtype.name, to_array(layout.memory, inputs.bits)) | {"view": view})
        else:
            items.append(encode(x.dtype.name, x))
    return items


@dataclass(frozen=True, repr=False, kw_only=True)
class Remote(Runnable):
    """Code that is sent as text to a worker process."""

    build: Environment = field()
    # The side's source, if it is written out already: another process may not see its file or cell.
    text: str = ""

    def _worker(self) -> Worker:
        env = self.build
        # A forked process must not share its parent's pipes, nor a rebuilt environment its old worker.
        key = (os.getpid(), repr(env), *env.requirements, self.backend, self.device)
        with _lock:
            if key not in _workers:
                assert self.backend
                prelude = json.dumps(program() + "serve()\n").encode() + b"\n"
                command = [env.python, "-c", _BOOT]
                _workers[key] = Worker(command, self.backend, self.device, env.process_variables(), prelude)
            return _workers[key]

    def about(self) -> Mapping[str, Any]:
        if (about := self._worker().describe())["status"] != "ok":
            raise UlpscopeError(f"{self.backend} does not load in {self.build.name}: {about['reason']}")
        return about

    def tags(self) -> list[str]:
        name = self.build.name
        return [] if name == LOCAL else [name, *tags(self.about()["machine"], native=False)]

    def reply(self, inputs: Inputs) -> dict[str, Any]:
        if inputs.quantised and self.backend == "torch":
            return {"status": "unsupported", "reason": "a quantised tensor cannot be sent to another process"}
        text = self.text if self.text and self.is_prepared(inputs) else standalone(self.prepared(inputs))
        return self._worker().run(
            text, _encoded(inputs, str(self.backend)), bool(self.source), self.build.timeout
        )

    def run(self, inputs: Inputs) -> Outcome:
        return Outcome.read(self.reply(inputs))
