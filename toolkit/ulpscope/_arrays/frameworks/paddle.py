"""PaddlePaddle."""

from __future__ import annotations

import sys
from typing import Any

from .base import Framework
from .bits import is_held_as_bits


def paddle_vjp(forward: Any, inputs: Any, wrt: Any, dys: Any) -> Any:
    import paddle

    with paddle.enable_grad():
        # All gradients are asked for, since grid_sample's kernel crashes if that of x is not.
        others = [x for i, x in enumerate(inputs) if i not in wrt and paddle.is_tensor(x)]
        wanted = [inputs[i] for i in wrt] + [x for x in others if x.is_floating_point()]
        for x in wanted:
            x.stop_gradient = False
        pairs = [(y, dy) for y, dy in zip(forward(*inputs), dys) if not y.stop_gradient]
        if not pairs:
            raise RuntimeError("its result has stop_gradient set, so Paddle gives no gradient")
        outputs, dys = map(list, zip(*pairs))
        return paddle.grad(outputs, wanted, dys, allow_unused=True)[: len(wrt)]


class Paddle(Framework):
    name, rank = "paddle", 50
    imports = ("paddle",)
    distributions = ("paddlepaddle", "paddlepaddle-gpu")
    companions = ("setuptools",)  # Paddle imports it without declaring it
    tensor_class, module_class = "paddle.Tensor", "paddle.nn.Layer"
    accelerators = ("cuda",)
    vjp = staticmethod(paddle_vjp)

    def checkpoint(self, tensor: Any, with_values: bool) -> Any:
        has_grad = tensor.is_leaf and tensor.grad is not None
        values = tensor.numpy() if with_values and tensor.is_dense() and tensor._is_initialized() else None

        def restore() -> None:
            if values is not None and values.tobytes() != tensor.numpy().tobytes():
                tensor.set_value(values)
            if tensor.is_leaf and tensor.grad is not None and not has_grad:
                tensor.clear_gradient(False)

        return restore

    def generators(self) -> list[Any]:
        paddle = sys.modules["paddle"]
        return [(paddle.get_rng_state, paddle.set_rng_state)]

    def cuda(self) -> Any:
        return self.load().device.cuda

    def device_of(self, tensor: Any) -> str:
        return f"cuda:{tensor.place.gpu_device_id()}" if tensor.place.is_gpu_place() else "cpu"

    def to_tensor(self, dtype: str, bits: Any, device: str) -> Any:
        self.device_name(device)
        paddle = sys.modules["paddle"]
        if dtype in ("uint16", "uint32", "uint64") or not hasattr(paddle, dtype):
            raise NotImplementedError(f"Paddle has no {dtype}")
        place = paddle.CPUPlace() if device == "cpu" else paddle.CUDAPlace(int(device.partition(":")[2] or 0))
        if dtype == "bfloat16":  # Paddle reads uint16 as bfloat16
            return paddle.to_tensor(bits.view("uint16").copy("C"), place=place)
        tensor = paddle.to_tensor(bits.copy("C"), place=place)
        return tensor.view(dtype) if is_held_as_bits(dtype) else tensor

    def to_bits(self, tensor: Any) -> Any:
        return (tensor.to_dense() if tensor.is_sparse() else tensor).numpy()

    def copy(self, tensor: Any) -> Any:
        return tensor.clone()

    def requires_grad(self, tensor: Any) -> bool:
        return not tensor.stop_gradient

    def submodules(self, module: Any) -> Any:
        return module.sublayers(include_self=True)

    def around(self, function: Any, wrapper: Any) -> Any:
        """A layer stays a layer, since that is promoted by casting a copy of it."""
        if not self.is_module(function):
            return super().around(function, wrapper)
        methods = {"forward": lambda layer, *inputs: wrapper(layer[0], *inputs)}
        return type("Around", (self.load().nn.Sequential,), methods)(function)

    def settings(self, is_backend: bool, has_float64: bool) -> Any:
        """Paddle's tests leave the process in static-graph mode, where operators return no values."""
        if is_backend and not self.load().in_dynamic_mode():
            return self.load().base.dygraph.guard()
        return super().settings(is_backend, has_float64)

    def tensor_code(self, array: str, device: str, dtype: str = "") -> str:
        place = "cpu" if device == "cpu" else f"gpu:{device.partition(':')[2] or 0}"
        if dtype:
            return f"paddle.to_tensor({array}.astype('float32'), place={place!r}).astype({dtype})"
        return f"paddle.to_tensor({array}, place={place!r})"
