"""Opens what ulpscope or a recording script has saved."""

from typing import Any

from . import _store
from ._errors import UlpscopeError
from ._pair import looks_like_pair, read_pair
from ._recording import looks_like_recording, read_recording
from ._sweep import Sweep


def load(path: Any) -> Any:
    """Open a saved `Sweep`, a `Recording` from another machine, or a `Pair` from a failed test."""
    target = _store.as_path(path)
    if target.suffix == ".py" and target.is_file():
        raise UlpscopeError(f"{target} is a script. Run it, and load the .json.gz file that it writes.")
    if looks_like_pair(target):
        return read_pair(target)
    if looks_like_recording(target):
        return read_recording(target)
    frame, header = _store.read_sweep(_store.sweep_file(target) if target.is_dir() else target)
    return Sweep(frame, header["plan"], header["machine"], header["versions"])
