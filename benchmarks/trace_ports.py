"""Ports to Paddle and JAX, for `trace_runtimes.py`. Run by itself, it also counts the faults it names."""

import functools
from types import SimpleNamespace
from typing import Any

import jax
import paddle
import trace_runtimes as driver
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


def placed_and_named(port: Any, fault: ports.Fault) -> str:
    traces = [driver.traced(seed, *ports.planted(port, fault, seed)) for seed in driver.FAULT_SEEDS]
    right = [each for each in traces if each.culprit and each.culprit.module == fault.module]
    return f"{len(right)}, {sum(fault.named in each.reason for each in right)}"


if __name__ == "__main__":
    driver.head("Fault", "Module", *PORTS)
    for title, fault in ports.FAULTS.items():
        driver.row(title, f"`{fault.module}`", *(placed_and_named(port, fault) for port in PORTS.values()))
    driver.sound(SOUND)
