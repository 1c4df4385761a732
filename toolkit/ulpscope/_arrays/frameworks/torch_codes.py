"""The values in torch's packed FP4 tensors and in quantised subclasses, such as those of torchao."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from .bits import unpacked

FP4, PACKED_FP4 = "float4_e2m1fn", "float4_e2m1fn_x2"


def is_packed(tensor: Any) -> bool:
    return str(tensor.dtype).endswith(PACKED_FP4)


def packed_axis(tensor: Any) -> int:
    """The last, or the one before it in a transposed matrix, as `torch._scaled_mm` takes its second."""
    return -2 if tensor.ndim > 1 and tensor.stride(-2) == 1 < tensor.stride(-1) else -1


def fp4_codes(tensor: Any) -> Any:
    torch, axis = sys.modules["torch"], packed_axis(tensor)
    data = torch.atleast_1d(tensor.detach().view(torch.uint8)).cpu().numpy()
    return unpacked(data.swapaxes(axis, -1), 4).swapaxes(axis, -1)


def packed_fp4(codes: Any, axis: int = -1) -> Any:
    torch = sys.modules["torch"]
    if not hasattr(torch, PACKED_FP4):
        raise NotImplementedError(f"torch {torch.__version__} has no {FP4} tensors")
    if not codes.ndim or codes.shape[axis] % 2:
        raise NotImplementedError(f"torch holds {FP4} in pairs, which the shape {codes.shape} cannot form")
    codes = codes.view("uint8").swapaxes(axis, -1)
    data = torch.from_numpy((codes[..., ::2] | codes[..., 1::2] << 4).copy("C"))
    return data.view(getattr(torch, PACKED_FP4)).transpose(axis, -1)


def can_dequantise(tensor: Any) -> bool:
    """Whether it is of a subclass that holds other tensors, and has its own method `dequantize`."""
    is_wrapper = hasattr(kind := type(tensor), "__tensor_flatten__")
    return is_wrapper and inspect.isfunction(inspect.getattr_static(kind, "dequantize"))


def dequantised(tensor: Any) -> Any:
    """The exact values, in the first of its own dtype, float32 and float64 that holds them.

    The subclass's own `dequantize` runs in float64, where a code times a scale is not rounded.
    """
    torch = sys.modules["torch"]
    modes = sys.modules["torch.utils._python_dispatch"]

    def wide(x: Any) -> Any:
        return x.double() if torch.is_tensor(x) and x.is_floating_point() else x

    class Unrounded(modes.TorchDispatchMode):  # type: ignore[name-defined]
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name, kwargs = func.overloadpacket.__name__, dict(kwargs or {})
            if name in ("mul", "div", "add", "sub"):
                args = [wide(x) for x in args]
            elif name == "_to_copy" and kwargs.get("dtype", args[0].dtype).is_floating_point:
                kwargs["dtype"] = torch.float64
            return func(*args, **kwargs)

    try:
        # In inference mode, composite operators would arrive whole.
        with modes._disable_current_modes(), torch.inference_mode(False), torch.no_grad(), Unrounded():
            values = tensor.dequantize()
    except Exception as error:
        cause = f"its dequantize() raised {type(error).__name__}: {error}"
        raise ValueError(f"Cannot read the {type(tensor).__name__}: {cause}") from error
    for narrow in (values.to(tensor.dtype), values.float()):
        if ((narrow == values) | values.isnan()).all():
            return narrow
    return values
