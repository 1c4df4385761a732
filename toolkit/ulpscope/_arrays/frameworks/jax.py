"""JAX, on the CPU."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from .base import Framework


def run_on_jax(forward: Any, inputs: Any) -> Any:
    """Call a function of JAX arrays on the CPU."""
    import jax
    import jax.experimental

    # By default JAX silently narrows 64-bit inputs.
    wide = any(x.dtype.name in ("float64", "complex128", "int64", "uint64") for x in inputs)
    home = jax if hasattr(jax, "enable_x64") else jax.experimental
    with home.enable_x64(wide or jax.config.jax_enable_x64), jax.default_device(jax.devices("cpu")[0]):
        return forward(*[jax.numpy.asarray(x.copy()) for x in inputs])


def _conjugate(x: Any) -> Any:
    return x.conj() if x.dtype.kind == "c" else x


def jax_vjp(forward: Any, inputs: Any, wrt: Any, dys: Any) -> Any:
    import jax

    def of_wanted(*values: Any) -> Any:
        wanted = dict(zip(wrt, values))
        return forward(*[wanted.get(i, x) for i, x in enumerate(inputs)])

    outputs, pull = jax.vjp(of_wanted, *[inputs[i] for i in wrt])
    # The conjugates give torch's convention for complex gradients.
    found = pull([_conjugate(dy).astype(y.dtype) for y, dy in zip(outputs, dys)])
    return list(map(_conjugate, found))


class Jax(Framework):
    name, rank = "jax", 30
    imports = ("jax", "jax.scipy.linalg", "jax.scipy.special")
    distributions = ("jax",)
    tensor_class = "jax.Array"
    runner, vjp = staticmethod(run_on_jax), staticmethod(jax_vjp)

    def like(self, tensor: Any, dtype: str, bits: Any) -> Any:
        with self.settings(True, True):
            return sys.modules["jax"].device_put(self.to_tensor(dtype, bits, "cpu"), tensor.sharding)

    def copy(self, tensor: Any) -> Any:
        # `tensor.copy()` is compiled anew for each shape.
        with self.settings(True, True):
            return sys.modules["jax"].device_put(tensor, may_alias=False)

    def settings(self, is_backend: bool, has_float64: bool) -> Any:
        """Keeps JAX from narrowing float64, even inside a function of NumPy arrays."""
        if not (has_float64 and (jax := sys.modules.get("jax"))):
            return super().settings(is_backend, has_float64)
        home = jax if hasattr(jax, "enable_x64") else importlib.import_module("jax.experimental")
        return home.enable_x64(True)
