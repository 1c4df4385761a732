"""Atomic file writing. An existing file is replaced only on request."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .errors import UlpscopeError

MAX_HEADER = 2**20


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise UlpscopeError(f"Expected a file's path, not {path!r:.60}.")
    return Path(path).expanduser()


def check_free(path: Path, overwrite: bool) -> None:
    """Make the folder, and fail now if `path` cannot or should not be written."""
    try:
        if path.is_dir():
            raise UlpscopeError(f"{path} is a folder. Give a file's name.")
        if os.path.lexists(path) and not overwrite:
            text = f"{path} exists already and was left alone. Choose another name, or"
            raise UlpscopeError(f"{text} give overwrite=True.", shell=f"{text} give --overwrite.")
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UlpscopeError(f"Cannot write {path}: {error.strerror}.") from error
    if not os.access(path.parent, os.W_OK):
        raise UlpscopeError(f"Cannot write {path}: its folder is read-only.")


def write_file(
    path: Path, write: Callable[[Path], object], overwrite: bool, scratch: Path | None = None
) -> None:
    """Write atomically, through a temporary file in the folder `scratch` or else beside `path`."""
    check_free(path, overwrite)
    partial = (scratch or path.parent) / f".{secrets.token_hex(8)}.partial"
    try:
        try:
            write(partial)
            check_free(path, overwrite)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UlpscopeError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_text(path: Any, text: str, overwrite: bool) -> str:
    """Return `text`, and save it if there is a path."""
    if path is not None:
        write_file(as_path(path), lambda to: to.write_text(text, encoding="utf-8"), overwrite)
    return text


def check_version(header: dict[str, Any], newest: int) -> None:
    if type(version := header.get("format_version")) is not int or not 1 <= version <= newest:
        raise UlpscopeError(
            f"it has format version {version!r:.20} and this release reads up to {newest}; upgrade ulpscope"
        )
