"""Opens arrays, and what ulpscope or a recording script has saved."""

import dataclasses
import os
import warnings
from typing import Any

from ulpscope._common.errors import UlpscopeError, UlpscopeWarning
from ulpscope._common.text import Source
from ulpscope._compare.pair import looks_like_pair, read_pair
from ulpscope._experiments.sweep import is_saved, read_saved
from ulpscope._experiments.sweep.journal import is_begun
from ulpscope._sides.recording import looks_like_recording, read_recording


def saved_result(source: Source) -> Any:
    """The pair, recording or sweep in a file, or None if it is none of ours."""
    if (path := source.path) is None:
        return None
    # Looking into a pipe would use it up.
    if not (os.path.isfile(path) or os.path.isdir(path)):
        return read_saved(path) if is_begun(path) else None
    if path.suffix == ".py" and path.is_file():
        raise UlpscopeError(f"{path} is a script. Run it, and load the .json.gz file that it writes.")
    if looks_like_pair(path):
        return read_pair(path)
    if looks_like_recording(path):
        return read_recording(path)
    return read_saved(path) if is_saved(path) else None


def load(path: Any, *, dtype: Any = None, shape: Any = None, mmap: bool = False) -> Any:
    """Open an array, a dictionary of named arrays, or a saved `Sweep`, `Recording` or `Pair`.

    `path` is a .npy, .npz, safetensors, torch, ONNX TensorProto, raw, JSON, CSV or text file, a folder of
    them, or pasted text such as "tensor([0.1235, 0.6789])". `dtype` and `shape` say what raw bits or text
    hold; `dtype` never casts. Text that has lost digits gives an array that tells `compare` so.
    With `mmap`, large .npy, safetensors and raw files stay on disk, read-only, and must not change meanwhile.
    """
    from ulpscope._readers import arrays

    source = arrays.source_of(path)
    if (saved := saved_result(source)) is not None:
        return saved
    found, unread = arrays.read_arrays(dataclasses.replace(source, mapped=bool(mmap)), dtype, shape)
    arrays.warn_unread(source, unread)
    if dtype is None and (names := arrays.maybe_bits(found)):
        warnings.warn(str(arrays.bits_doubt(source, names[0])), UlpscopeWarning, stacklevel=2)
    arrays.check_used(dtype, shape, [source.name], [found])
    return found
