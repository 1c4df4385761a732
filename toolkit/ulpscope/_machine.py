"""What a measurement was made on."""

import functools
import importlib.metadata
import os
import platform
import sys
from collections.abc import Iterable
from pathlib import Path

from ._backends import Side

# These switch a library to other kernels, and so change its rounding.
_SETTINGS = ("ATEN_CPU_CAPABILITY", "OPENBLAS_CORETYPE", "NPY_DISABLE_CPU_FEATURES", "MKL_CBWR")


_installed = functools.cache(importlib.metadata.version)


@functools.cache
def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return platform.processor()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "")


def machine() -> dict[str, str]:
    """The platform and processor. It names no host and no user, so that results can be shared."""
    return {
        "platform": sys.platform,
        "architecture": platform.machine(),
        "processor": _processor(),
        "python": platform.python_version(),
    } | {name: os.environ[name] for name in _SETTINGS if name in os.environ}


def versions(sides: Iterable[Side]) -> dict[str, str]:
    own = {name: _installed(name) for name in ("ulpscope", "numpy", "python-flint")}
    return own | {side.backend: side.version for side in sides if side.backend}
