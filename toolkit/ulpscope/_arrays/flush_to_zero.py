"""Keeps flush-to-zero mode, which a framework may have switched on, out of our own arithmetic."""

import contextlib
import ctypes
import struct
import sys
from collections.abc import Iterator

import numpy as np

from ulpscope._common.errors import UlpscopeError

# Built from bits, so that it survives being imported while flushing is on.
_SUBNORMAL = struct.unpack("<d", struct.pack("<Q", 1))[0]


def _flushing() -> bool:
    return struct.pack("<d", _SUBNORMAL + _SUBNORMAL) == bytes(8)


@contextlib.contextmanager
def _default_environment() -> Iterator[None]:
    if sys.platform == "win32":
        control, mask = ctypes.CDLL("ucrtbase")._controlfp, 0x03000000  # _MCW_DN
        before = control(0, 0)
        control(0, mask)
        try:
            yield
        finally:
            control(before, mask)
    else:
        libc, saved = ctypes.CDLL(None), ctypes.create_string_buffer(256)
        if sys.platform == "darwin":
            default = ctypes.addressof(ctypes.c_char.in_dll(libc, "_FE_DFL_ENV"))
        else:
            default = -1  # FE_DFL_ENV in glibc and musl
        libc.fegetenv(saved)
        libc.fesetenv(ctypes.c_void_p(default))
        try:
            yield
        finally:
            libc.fesetenv(saved)


@contextlib.contextmanager
def ieee() -> Iterator[None]:
    """Subnormals work and NumPy is quiet inside. Sides must run outside, in the user's own mode."""
    with _default_environment() if _flushing() else contextlib.nullcontext(), np.errstate(all="ignore"):
        if _flushing():
            raise UlpscopeError(
                "The processor flushes subnormals to zero and that could not be switched off. "
                "Switch it off around this call, as with torch.set_flush_denormal(False)."
            )
        yield
