"""Where a side is interpreted: on its own device, unless that has no float64."""

import dataclasses

from ulpscope._arrays.frameworks import FRAMEWORKS
from ulpscope._sides.side import Inputs, Local, Side


def with_float64(side: Side, inputs: Inputs) -> tuple[Side, Inputs]:
    """The side and its inputs, moved to the CPU if they are on Apple's MPS."""
    devices = [side.device, *(str(x.device) for x in inputs.given if FRAMEWORKS["torch"].owns(x))]
    if not any(device.startswith("mps") for device in devices):
        return side, inputs
    from .torch.on_cpu import OnCpu

    mode = OnCpu()
    holders = dataclasses.replace(inputs, given=tuple(map(mode.moved, inputs.given)))
    if isinstance(side, Local) and side.function is not None:
        side = dataclasses.replace(side, function=mode.around(side.function), device="cpu")
    return side, holders.replaced(inputs.arrays)
