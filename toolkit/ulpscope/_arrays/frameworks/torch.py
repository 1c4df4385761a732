"""PyTorch."""

from __future__ import annotations

import sys
from typing import Any

from .base import Framework
from .bits import is_held_as_bits, storage


def torch_vjp(forward: Any, inputs: Any, wrt: Any, dys: Any) -> Any:
    import torch

    with torch.enable_grad():
        inputs = [
            x.detach().requires_grad_(i in wrt) if torch.is_tensor(x) else x for i, x in enumerate(inputs)
        ]
        # The clones let `forward` work in place.
        outputs = forward(*[x.clone() if torch.is_tensor(x) else x for x in inputs])
        pairs = [(y, dy) for y, dy in zip(outputs, dys) if y.requires_grad]
        if not pairs:
            raise RuntimeError("its result has no grad_fn: it is detached, or made outside autograd")
        outputs, dys = zip(*pairs)
        return torch.autograd.grad(outputs, [inputs[i] for i in wrt], dys, allow_unused=True)


class Torch(Framework):
    name, rank = "torch", 40
    imports = distributions = ("torch",)
    tensor_class, module_class = "torch.Tensor", "torch.nn.Module"
    has_cuda = True
    vjp = staticmethod(torch_vjp)

    def cuda(self) -> Any:
        return self.load().cuda

    def device_of(self, tensor: Any) -> str:
        return str(tensor.device)

    def to_tensor(self, dtype: str, bits: Any, device: str) -> Any:
        self.device_name(device)
        torch = sys.modules["torch"]
        tensor = torch.from_numpy(bits)
        return (tensor.view(getattr(torch, dtype)) if is_held_as_bits(dtype) else tensor).to(device)

    def to_bits(self, tensor: Any) -> Any:
        torch, dtype = sys.modules["torch"], self.dtype_of(tensor)
        if tensor.is_meta or tensor.is_nested:
            raise ValueError("A meta or nested torch tensor has no regular array of values to compare.")
        tensor = tensor.detach().cpu()
        tensor = (
            (tensor if tensor.layout == torch.strided else tensor.to_dense()).resolve_conj().resolve_neg()
        )
        return (
            tensor.view(getattr(torch, storage(dtype).name)) if is_held_as_bits(dtype) else tensor
        ).numpy()

    def copy(self, tensor: Any) -> Any:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    def requires_grad(self, tensor: Any) -> bool:
        return bool(tensor.requires_grad)

    def leaves(self, forward: Any) -> list[Any]:
        with self.load().enable_grad():
            waiting, seen = [y.grad_fn for y in forward()], set()
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
        return [node.variable for node in seen if hasattr(node, "variable")]

    def tensor_code(self, array: str, device: str, dtype: str = "") -> str:
        moved = "" if device == "cpu" else f", device={device!r}"
        if dtype:
            return f"torch.tensor({array}.astype('float32'){moved}).to(getattr(torch, {dtype}))"
        return f"torch.tensor({array}{moved})"
