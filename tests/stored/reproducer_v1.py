# aten.sub, on the inputs that it received. Written by ulpscope with torch 2.13.0+cpu.
from pathlib import Path

import torch
from safetensors.torch import load_file

saved = load_file(Path(__file__).with_suffix(".safetensors"))


def load(name, shape, strides, dtype, device="cpu"):
    """Kernels are chosen by layout too, so each input has the strides that it had."""
    return saved[name].clone().view(dtype).to(device).as_strided(shape, strides)


def error(result):
    """Relative, in the 2-norm, against the same steps in float64."""
    exact = saved["reference"]
    result = result.cpu().resolve_conj()
    result = (torch.view_as_real(result) if result.is_complex() else result).double()
    finite = result.isfinite() & exact.isfinite()
    unmatched = ~finite & (result != exact) & ~(result.isnan() & exact.isnan())
    gap = (result - exact)[finite].norm()
    relative = gap and gap / exact[finite].norm()
    broken = f"{(~result.isfinite()).sum()} NaN or infinity, of which {unmatched.sum()} not in float64"
    return f"{relative:.3g} relative error" + f"; {broken}" * (not finite.all())


# kernels.py:2: return (x * x).mean(-1) - x.mean(-1) ** 2
x0 = load('x0', (2, 8), (8, 1), torch.float32)
y2 = torch.ops.aten.mul.Tensor(x0, x0)
y3 = torch.ops.aten.mean.dim(y2, [-1])
y4 = torch.ops.aten.mean.dim(x0, [-1])
y5 = torch.ops.aten.pow.Tensor_Scalar(y4, 2)
y6 = torch.ops.aten.sub.Tensor(y3, y5)

print("here:  ", error(y6))
print("traced:", error(saved["traced"]))
