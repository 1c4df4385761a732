"""A folder of dumps, or a sharded checkpoint, as named arrays."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ulpscope._arrays.formats import Array
from ulpscope._common.errors import UlpscopeError, UlpscopeWarning
from ulpscope._common.result import printable
from ulpscope._common.text import Source, reading

from .binary import Shape
from .files import SUFFIXES, read_file
from .limits import MAX_ARRAYS, NoNumbers, check_depth, collected

_SHARD = re.compile(r"(?:.*-\d+-of-\d+|model|(?:diffusion_)?pytorch_model)\.(?:safetensors|bin)")


def _files(folder: Path) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    found = []
    for root, inner, names in os.walk(folder, onerror=fail):
        inner[:] = [name for name in inner if not name.startswith((".", "__"))]
        check_depth(len(Path(root).relative_to(folder).parts))
        # os.walk does not follow a link to a folder. It is named among what was left out.
        names += [name for name in inner if os.path.islink(Path(root, name))]
        found += [Path(root, name) for name in names if not name.startswith(".")]
        if len(found) > MAX_ARRAYS:
            raise UlpscopeError(f"it holds more than {MAX_ARRAYS:,} files")
    return sorted(found)


def read_folder(folder: Path, dtype: np.dtype | None, shape: Shape, mapped: bool = False) -> dict[str, Array]:
    """A name is the file's path without its ending, so that a.npy matches a.pt in another folder."""
    with reading(folder):
        every = _files(folder)
    shards = [path for path in every if path.parent == folder and _SHARD.fullmatch(path.name)]
    shards = [path for path in shards if path.suffix == ".safetensors"] or shards
    known = [path for path in every if path.suffix.lower() in SUFFIXES]
    paths = shards or [path for path in known if path.is_file() or not path.exists()]
    stems = Counter(path.with_suffix("") for path in paths)
    skipped = set(every) - set(paths)

    def arrays() -> Iterator[tuple[str, Array]]:
        for path in paths:
            try:
                found = read_file(Source(str(path), path, mapped=mapped), dtype, shape)
            except UlpscopeError as error:
                if not isinstance(error.__cause__, NoNumbers):
                    raise
                skipped.add(path)
                continue
            stem = path.with_suffix("")
            name = (path if stems[stem] > 1 else stem).relative_to(folder).as_posix()
            if isinstance(found, dict):
                yield from ((key if shards else f"{name}/{key}", x) for key, x in found.items())
            else:
                yield name, found

    items = list(arrays())
    with reading(folder):
        found = collected(items)
    if skipped:
        names = sorted(path.relative_to(folder).as_posix() for path in skipped)
        listed = ", ".join(names[:8]) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")
        warnings.warn(printable(f"In {folder}, not read as arrays: {listed}."), UlpscopeWarning, stacklevel=2)
    return found
