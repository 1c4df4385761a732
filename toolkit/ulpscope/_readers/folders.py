"""A folder of dumps, or a sharded checkpoint, as named arrays."""

import json
import os
import re
from collections import Counter
from pathlib import Path

import numpy as np

from ulpscope._common.errors import UlpscopeError
from ulpscope._common.text import Source, reading

from .binary import METADATA, Shape
from .files import SUFFIXES, read_file
from .limits import MAX_ARRAYS, Entries, NoNumbers, Unread, check_depth, collected

INDEX = (".safetensors.index.json", ".bin.index.json")
_NUMBERED = re.compile(r"(.*)-\d+-of-(\d+)(\.safetensors|\.bin)")
_SHARD = re.compile(rf"{_NUMBERED.pattern}|(?:model|(?:diffusion_)?pytorch_model)\.(?:safetensors|bin)")
_SETTINGS = re.compile(
    r"(?:.*config|.*\.bin\.index|tokenizer|vocab|merges|added_tokens|special_tokens_map)\.(?:json|txt)"
)
# What tools leave in a folder unasked.
_LITTER = re.compile(
    r"\.(?:git|git(?:attributes|ignore|keep)|ipynb_checkpoints|DS_Store)|__pycache__|__MACOSX"
)


def _is_litter(path: Path) -> bool:
    # An archive made on a Mac keeps the attributes of x in ._x.
    is_sidecar = path.name.startswith("._") and os.path.lexists(path.parent / path.name[2:])
    return is_sidecar or path.match(".cache/huggingface") or bool(_LITTER.fullmatch(path.name))


def _files(folder: Path) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    found = []
    for root, inner, names in os.walk(folder, onerror=fail):
        inner[:] = [name for name in inner if not _is_litter(Path(root, name))]
        check_depth(len(Path(root).relative_to(folder).parts))
        # os.walk does not follow a link to a folder.
        names += [name for name in inner if os.path.islink(Path(root, name))]
        found += [Path(root, name) for name in names if not _is_litter(Path(root, name))]
        if len(found) > MAX_ARRAYS:
            raise UlpscopeError(f"it holds more than {MAX_ARRAYS:,} files")
    parts = Counter((x.parent, match.groups()) for x in found if (match := _NUMBERED.fullmatch(x.name)))
    for (_, (stem, total, _)), held in parts.items():
        if held != int(total):
            raise UlpscopeError(f"it holds {held:,} of the {int(total):,} shards of {stem:.80}")
    return sorted(found)


def _listed(index: Path) -> dict[str, Path]:
    """The shard of each tensor that a checkpoint's index names."""
    with reading(index):
        try:
            weights = json.loads(index.read_bytes())["weight_map"]
            return {name: index.with_name(shard) for name, shard in weights.items()}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise UlpscopeError("it is no checkpoint's index, with a weight_map") from error


def _entries(path: Path, dtype: np.dtype | None, shape: Shape, mapped: bool) -> Entries:
    """Only damage to a file that is meant to hold arrays refuses the whole folder."""
    kind = SUFFIXES.get(path.suffix.lower())
    if path.exists() and not path.is_file():
        return {"": Unread("it is a link to a folder, or a special file")}
    if kind is None:
        return {"": Unread("its ending is none of an array's file", path)}
    try:
        return read_file(Source(str(path), path, mapped=mapped), dtype, shape)
    except UlpscopeError as error:
        may_be_other = kind in ("text", "JSON", "raw") and not _SHARD.fullmatch(path.name)
        if not (may_be_other or isinstance(error.__cause__, NoNumbers)):
            raise
        return {"": Unread(str(error.__cause__).rstrip("."), path)}


def read_folder(given: Path, dtype: np.dtype | None, shape: Shape, mapped: bool = False) -> Entries:
    """A folder, or the shards that an index names.

    A name is the file's path without its ending, so that a.npy matches a.pt in another folder. The tensors of
    a checkpoint at the top keep their own names, however it is sharded.
    """
    if given.is_dir():
        with reading(folder := given):
            paths = _files(folder)
        # A download of the safetensors alone often brings the index of the .bin files along.
        endings = INDEX[0] if any(path.suffix == ".safetensors" for path in paths) else INDEX
        indices = [path for path in paths if path.name.endswith(endings)]
        copies = [path for path in paths if path.parent == folder and _SHARD.fullmatch(path.name)]
    else:
        folder, indices = given.parent, [given]
        paths = copies = sorted({*_listed(given).values()})
    shards = [path for path in copies if path.suffix == ".safetensors"] or copies
    files: dict[Path, Entries] = {}
    for path in (path for path in paths if path not in indices):
        if path not in shards and (path in copies or (shards and _SETTINGS.fullmatch(path.name))):
            files[path] = {"": Unread("it is the checkpoint's settings, or a second copy of it", path)}
        else:
            files[path] = _entries(path, dtype, shape, mapped)
    wanted = [item for index in indices for item in _listed(index).items()]
    stems = Counter(path.with_suffix("") for path in files if path.suffix.lower() in SUFFIXES)
    listed, items = {path for _, path in wanted}, []
    for path, entries in files.items():
        keeps_ending = stems[path.with_suffix("")] > 1 or isinstance(entries.get(""), Unread)
        whole = path.with_name(_NUMBERED.sub(r"\1\3", path.name))
        shown = whole if path in listed and whole not in files and not keeps_ending else path
        name = (shown if keeps_ending else shown.with_suffix("")).relative_to(folder).as_posix()
        prefix = "" if path in shards else f"{name}/"
        # Each shard has metadata of its own.
        own = {"": name, METADATA: f"{path.relative_to(folder).as_posix()}/{METADATA}"}
        items += [(own.get(key, prefix + key), x) for key, x in entries.items()]
    with reading(given):
        for name, path in wanted:
            if not {name, ""} & files.get(path, {}).keys():
                raise UlpscopeError(
                    f"its index puts {name!r:.80} in {path.name:.80}, which lacks it or is missing"
                )
        return collected(items)
