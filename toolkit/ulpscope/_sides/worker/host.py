"""What a measurement was made on."""

from __future__ import annotations

import functools
import os
import platform
import subprocess
import sys
from pathlib import Path

# These switch a library to other kernels, and so change its rounding.
SETTINGS = (
    "ATEN_CPU_CAPABILITY",
    "OPENBLAS_CORETYPE",
    "NPY_DISABLE_CPU_FEATURES",
    "MKL_CBWR",
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
)


def _sysctl(name: str) -> str:
    return subprocess.run(["sysctl", "-n", name], capture_output=True, text=True).stdout.strip()


@functools.lru_cache(None)
def _processor() -> tuple[str, str]:
    """The processor's name, and the emulator's if one shows."""
    try:
        if sys.platform == "darwin":
            emulator = "Rosetta" if _sysctl("sysctl.proc_translated") == "1" else ""
            return _sysctl("machdep.cpu.brand_string"), emulator
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return platform.processor(), ""
    # qemu-user shows an Arm program the x86 processor underneath.
    if platform.machine().startswith(("aarch", "arm")) and any("sse2" in line for line in lines):
        return "", "qemu-user"
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), ""), ""


def machine() -> dict[str, str]:
    """The platform and processor. It names no host and no user, so that results can be shared."""
    processor, emulator = _processor()
    found = {
        "platform": sys.platform,
        "architecture": platform.machine(),
        "processor": processor,
        "python": platform.python_version(),
    }
    if emulator := os.environ.get("ULPSCOPE_EMULATOR", emulator):
        found["emulator"] = emulator
    return {**found, **{name: os.environ[name] for name in SETTINGS if name in os.environ}}
