"""The worker's own end: it answers one JSON line with another, until its input closes."""

from __future__ import annotations

import functools
import json
import os
import platform
import signal
import sys
import threading
import time
from typing import Any

import numpy as np

from ulpscope._arrays.frameworks.base import ADAPTERS, adapter_of, strided
from ulpscope._arrays.frameworks.bits import decode, encode, is_held_as_bits

from .failures import failure
from .host import machine

GREETING = b"ulpscope worker ready\n"


@functools.lru_cache(256)
def _compiled(source: str) -> Any:
    namespace: dict[str, Any] = {"__name__": "ulpscope_side"}
    exec(source, namespace)  # the caller's own code, which is what a worker is for
    return namespace["run"]


def _encoded(result: Any) -> dict[str, Any]:
    if adapter := adapter_of(result):
        result = adapter.plain(result, rounded=True)
        return encode(adapter.dtype_of(result), np.asarray(adapter.to_bits(result)))
    array = np.asarray(result)
    if np.ma.is_masked(result) or not (array.dtype.kind in "biufc" or is_held_as_bits(array.dtype.name)):
        raise TypeError(f"its result is not one array of numbers, but {type(result).__name__}")
    return encode(array.dtype.name, array)


def system() -> dict[str, str]:
    """What a recording adds to `machine`. On a Mac, the BLAS is part of the system."""
    return {"system": platform.platform(), "blas": ADAPTERS["numpy"].blas()}


def describe(backend: str, device: str) -> dict[str, Any]:
    """The versions, the machine and the device's name, which is "" if the device is absent."""
    found = {"version": ADAPTERS[backend].version(), "numpy": np.__version__, "machine": machine()}
    found.update(blas=ADAPTERS[backend].blas(), system=system())
    try:
        return {**found, "device_name": ADAPTERS[backend].device_name(device)}
    except NotImplementedError:
        return {**found, "device_name": ""}


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    """A client's first request has no source, and loads the framework."""
    backend, device = request["backend"], request["device"]
    if "source" not in request:
        return {"status": "ok", **describe(backend, device)}
    items = request["inputs"]
    sent = [ADAPTERS[backend].to_tensor(item["dtype"], decode(item), device) for item in items]
    views = [item.get("view") for item in items]
    inputs = [strided(sent[view[0]], *view[1:]) if view else x for x, view in zip(sent, views)]
    with np.errstate(all="ignore"):
        return {"status": "ok", "value": _encoded(_compiled(request["source"])(*inputs))}


def _exit_with(parent: int) -> None:
    """A hung case must not outlive a caller that was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def serve(answer: Any = _answer) -> None:
    # Libraries may use stdin and stdout, so the protocol gets its own copies of them.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_exit_with, args=(os.getppid(),), daemon=True).start()
    replies.write(b"\n" + GREETING)
    replies.flush()
    for line in requests:
        request = json.loads(line)
        try:
            reply = answer(request)
        except (Exception, SystemExit) as error:
            reply = failure(error, request.get("spelled", False))
        replies.write(json.dumps(reply).encode() + b"\n")
        replies.flush()
    os._exit(0)
