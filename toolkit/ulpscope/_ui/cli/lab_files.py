"""Copies the notebooks, their data and the manual to a folder, and never over a file of the user's."""

import hashlib
import json
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path

from ulpscope._common.errors import UlpscopeError, UlpscopeWarning
from ulpscope._common.files import check_version, write_file
from ulpscope._common.text import unreadable

MANIFEST = ".ulpscope-lab.json"
FORMAT_VERSION = 1
# The notebooks read ../data and link to ../docs, so the folders keep their places.
_PATTERNS = ("notebooks/[0-9][0-9]_*.ipynb", "data/*.json.gz", "data/*.parquet", "data/*.md", "docs/**/*.*")


@dataclass(frozen=True)
class Copied:
    """Relative paths, by what became of them. `outdated` are those of `kept` that have a new version."""

    added: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    outdated: list[str] = field(default_factory=list)


def _originals() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[2]
    # A wheel holds them inside the package. An editable install leaves them in the checkout.
    for root in (package / "_lab", package.parents[1]):
        if (root / "notebooks").is_dir():
            paths = (path for pattern in _PATTERNS for path in sorted(root.glob(pattern)))
            return {path.relative_to(root).as_posix(): path for path in paths}
    raise UlpscopeError(f"The notebooks are missing from {package}. Install ulpscope again.")


def _digest(path: Path) -> str | None:
    """None for what cannot be a copy of ours, such as a folder or an unreadable file."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return None
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def read_manifest(path: Path) -> dict[str, str]:
    """The digest of each file as it was copied. Without one, a file that differs counts as the user's."""
    if not os.path.lexists(path):
        return {}
    try:
        header = json.loads(path.read_bytes())
        if type(header["format_version"]) is int:
            check_version(header, FORMAT_VERSION)
        return dict(header["files"].items())
    except UlpscopeError as error:
        raise unreadable(path, error) from error
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        text = f"{path} is damaged, so every file that differs from this release's is kept."
        warnings.warn(text, UlpscopeWarning, stacklevel=1)
        return {}


def _write(path: Path, data: bytes, overwrite: bool) -> None:
    write_file(path, lambda to: to.write_bytes(data), overwrite)


def copy_to(folder: Path) -> Copied:
    originals, done = _originals(), Copied()
    for each in sorted({folder} | {(folder / name).parent for name in originals}):
        if os.path.lexists(each) and not os.path.isdir(each):
            raise UlpscopeError(f"{each} is not a folder, and was left alone. Move it, or name another DIR.")
    before = read_manifest(folder / MANIFEST)
    after = dict(before)
    for name, original in originals.items():
        target, data = folder / name, original.read_bytes()
        new, present = hashlib.sha256(data).hexdigest(), _digest(target)
        if not os.path.lexists(target):
            _write(target, data, overwrite=False)
            done.added.append(name)
        elif present != new:
            if present is None or present != before.get(name) or target.is_symlink():
                done.kept.append(name)
                if before.get(name, new) != new:
                    done.outdated.append(name)
                continue
            _write(target, data, overwrite=True)
            done.updated.append(name)
        after[name] = new
    # With nothing to note, a folder that is complete but read-only still opens.
    if after != before and (done.added or done.updated or os.access(folder, os.W_OK)):
        header = {"format": "lab", "format_version": FORMAT_VERSION, "files": after}
        _write(folder / MANIFEST, json.dumps(header, indent=1).encode(), overwrite=True)
    return done
