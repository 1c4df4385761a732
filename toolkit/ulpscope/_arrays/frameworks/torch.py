"""PyTorch."""

from __future__ import annotations

import re
import sys
from typing import Any

from .base import Framework
from .bits import is_held_as_bits, storage
from .torch_codes import FP4, can_dequantise, dequantised, fp4_codes, is_packed, packed_axis, packed_fp4


def torch_vjp(forward: Any, inputs: Any, wrt: Any, dys: Any) -> Any:
    import torch

    with torch.enable_grad():
        inputs = [
            x.detach().requires_grad_(i in wrt) if torch.is_tensor(x) else x for i, x in enumerate(inputs)
        ]
        # The clones let `forward` work in place. A slice keeps its own memory, since a clone is dense.
        clones = [x.clone() if torch.is_tensor(x) else x for x in inputs]
        for i, x in enumerate(inputs):
            is_strided = torch.is_tensor(x) and x.layout == torch.strided
            if is_strided and (x.storage_offset() or x.stride() != clones[i].stride()):
                clones[i] = x.detach().copy_(x)
        outputs = forward(*clones)
        pairs = [(y, dy) for y, dy in zip(outputs, dys) if y.requires_grad]
        if not pairs:
            raise RuntimeError("its result has no grad_fn: it is detached, or made outside autograd")
        outputs, dys = zip(*pairs)
        return torch.autograd.grad(outputs, [inputs[i] for i in wrt], dys, allow_unused=True)


def _is_plain(tensor: Any) -> bool:
    """Whether its values lie in its storage as its strides say."""
    torch = sys.modules["torch"]
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not is_special


class Torch(Framework):
    name, rank = "torch", 40
    imports = distributions = ("torch",)
    tensor_class, module_class = "torch.Tensor", "torch.nn.Module"
    optimizer_class = "torch.optim.Optimizer"
    accelerators, has_views = ("cuda", "mps"), True
    vjp = staticmethod(torch_vjp)

    def checkpoint(self, tensor: Any, with_values: bool) -> Any:
        if not _is_plain(tensor):
            return super().checkpoint(tensor, with_values)
        data, requires_grad = tensor.data, tensor.requires_grad
        values, grad = data.clone() if with_values else None, tensor.grad if tensor.is_leaf else None

        def restore() -> None:
            if (tensor.data_ptr(), tensor.shape) != (data.data_ptr(), data.shape):
                tensor.data = data
            if values is not None and not values.equal(data):
                with sys.modules["torch"].inference_mode():
                    data.copy_(values)
            if tensor.is_leaf and (tensor.grad is not grad or tensor.requires_grad != requires_grad):
                tensor.requires_grad, tensor.grad = requires_grad, grad

        return restore

    def generators(self) -> list[Any]:
        torch = sys.modules["torch"]
        found = [(torch.get_rng_state, torch.set_rng_state)]
        if torch.cuda.is_initialized():
            found.append((torch.cuda.get_rng_state_all, torch.cuda.set_rng_state_all))
        if torch.backends.mps.is_available():
            found.append((torch.mps.get_rng_state, torch.mps.set_rng_state))
        return found

    def blas(self) -> str:
        found = re.search(r"BLAS_INFO=(\w+)", self.load().__config__.show())
        return found[1] if found else ""

    def cuda(self) -> Any:
        return self.load().cuda

    def device_name(self, device: str) -> str:
        if not device.startswith("mps"):
            return super().device_name(device)
        if not self.load().backends.mps.is_available():
            raise NotImplementedError("torch finds no MPS device on this machine")
        return "Apple MPS"

    def device_of(self, tensor: Any) -> str:
        return str(tensor.device)

    def to_tensor(self, dtype: str, bits: Any, device: str) -> Any:
        self.device_name(device)
        torch = sys.modules["torch"]
        if device.startswith("mps") and dtype in ("float64", "complex128"):
            raise NotImplementedError(f"MPS has no {dtype}")
        if dtype == FP4:
            return packed_fp4(bits).to(device)
        # torch's int4 and uint4 are only names, without values.
        if is_held_as_bits(dtype) and not getattr(torch, dtype, torch.int8).is_floating_point:
            raise NotImplementedError(f"torch has no {dtype} tensors")
        tensor = torch.from_numpy(bits)
        return (tensor.view(getattr(torch, dtype)) if is_held_as_bits(dtype) else tensor).to(device)

    def is_quantised(self, tensor: Any) -> bool:
        return can_dequantise(tensor)

    def is_encoded(self, tensor: Any) -> bool:
        return can_dequantise(tensor) or is_packed(tensor)

    def plain(self, tensor: Any, rounded: bool) -> Any:
        if not can_dequantise(tensor):
            return tensor
        return dequantised(tensor).to(tensor.dtype) if rounded else dequantised(tensor)

    def dtype_of(self, tensor: Any) -> str:
        return FP4 if is_packed(tensor) else super().dtype_of(tensor)

    def to_bits(self, tensor: Any) -> Any:
        torch, dtype = sys.modules["torch"], self.dtype_of(tensor)
        if tensor.is_meta or tensor.is_nested:
            raise ValueError("A meta or nested torch tensor has no regular array of values to compare.")
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise ValueError(
                f"Cannot read the {type(tensor).__name__}, a tensor subclass without a method dequantize(). "
                "Give its values as a plain tensor."
            )
        if dtype == FP4:
            return fp4_codes(tensor)
        if "int4" in dtype:
            raise ValueError(f"torch does not define the values of a {dtype} tensor. Give them as int8.")
        tensor = tensor.detach().cpu()
        tensor = (
            (tensor if tensor.layout == torch.strided else tensor.to_dense()).resolve_conj().resolve_neg()
        )
        return (
            tensor.view(getattr(torch, storage(dtype).name)) if is_held_as_bits(dtype) else tensor
        ).numpy()

    def like(self, tensor: Any, dtype: str, bits: Any) -> Any:
        """MPS has no float64, so that stays on the CPU."""
        if dtype == FP4 and is_packed(tensor):
            return packed_fp4(bits, packed_axis(tensor)).to(tensor.device)
        stays = tensor.is_mps and dtype in ("float64", "complex128")
        return self.to_tensor(dtype, bits, "cpu" if stays else self.device_of(tensor))

    def storage_of(self, tensor: Any) -> Any:
        if not _is_plain(tensor) or is_packed(tensor) or tensor.is_conj() or tensor.is_neg():
            return None
        storage = tensor.untyped_storage()
        memory = tensor.detach().as_strided((storage.nbytes() // tensor.element_size(),), (1,), 0)
        return (tensor.device, storage.data_ptr()), memory, tensor.stride(), tensor.storage_offset()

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
