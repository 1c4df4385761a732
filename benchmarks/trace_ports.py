"""Ports to Paddle and JAX, for `trace_runtimes.py`."""

import functools
from types import SimpleNamespace
from typing import Any

import jax
import paddle
from helpers import jax_port, paddle_port, ports


def changed(port: Any, change: Any) -> Any:
    def make(model: str, *args: Any) -> Any:
        return change(getattr(port, model)(*args))

    return SimpleNamespace(**{model: functools.partial(make, model) for model in ports.MODELS})


PORTS = {
    "Paddle": paddle_port,
    # No layer of it has a path that the torch model has.
    "Paddle, other names": changed(paddle_port, lambda port: paddle.nn.Sequential(("port", port))),
    "JAX": changed(jax_port, jax.jit),
}


def planted(port: Any, fault: ports.Fault, seed: int) -> tuple[Any, ...]:
    return *ports.planted(port, fault, seed), fault.module


FAULTS = {
    f"{name}: {title}": functools.partial(planted, port, fault)
    for name, port in PORTS.items()
    for title, fault in ports.FAULTS.items()
}
SOUND = {
    f"{name}: {model}": functools.partial(ports.sound, port, model)
    for name, port in PORTS.items()
    for model in ports.MODELS
}
