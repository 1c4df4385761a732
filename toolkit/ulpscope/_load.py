"""Opens arrays, and what ulpscope or a recording script has saved."""

import os
import warnings
from pathlib import Path
from typing import Any

from . import _store
from ._errors import UlpscopeError, UlpscopeWarning
from ._pair import looks_like_pair, read_pair
from ._recording import looks_like_recording, read_recording
from ._sweep import Sweep
from ._text import Source


def _is_sweep(path: Path) -> bool:
    if path.is_dir():
        return (path / "sweep.parquet").exists()
    try:
        with path.open("rb") as file:
            return path.suffix.lower() == ".parquet" or file.read(4) == b"PAR1"
    except OSError:
        return False


def saved_result(source: Source) -> Any:
    """The pair, recording or sweep in a file, or None if it is none of ours."""
    # Looking into a pipe would use it up.
    if (path := source.path) is None or not (os.path.isfile(path) or os.path.isdir(path)):
        return None
    if path.suffix == ".py" and path.is_file():
        raise UlpscopeError(f"{path} is a script. Run it, and load the .json.gz file that it writes.")
    if looks_like_pair(path):
        return read_pair(path)
    if looks_like_recording(path):
        return read_recording(path)
    if not _is_sweep(path):
        return None
    frame, header = _store.read_sweep(_store.sweep_file(path) if path.is_dir() else path)
    return Sweep(frame, header["plan"], header["machine"], header["versions"])


def load(path: Any, *, dtype: Any = None, shape: Any = None) -> Any:
    """Open an array, a dictionary of named arrays, or a saved `Sweep`, `Recording` or `Pair`.

    `path` is a .npy, .npz, safetensors, torch, ONNX TensorProto, raw, JSON, CSV or text file, a folder of
    them, or pasted text such as "tensor([0.1235, 0.6789])". `dtype` and `shape` say what raw bits or text
    hold; `dtype` never casts. Text that has lost digits gives an array that tells `compare` so.
    """
    from . import _readers

    source = _readers.source_of(path)
    if (saved := saved_result(source)) is not None:
        return saved
    found = _readers.read_arrays(source, dtype, shape)
    if dtype is None and (names := _readers.maybe_bits(found)):
        warnings.warn(_readers.bits_doubt(source, names[0]), UlpscopeWarning, stacklevel=2)
    _readers.check_used(dtype, shape, [(source.name, found)])
    return found
