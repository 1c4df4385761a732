"""A box that names data, by path, paste or upload, and a watch on what such boxes name."""

import asyncio
import base64
import contextlib
import itertools
import json
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import ipywidgets as w

from ulpscope._common.errors import UlpscopeError
from ulpscope._common.html import render
from ulpscope._common.text import Source
from ulpscope._readers.files import SUFFIXES

MAX_UPLOAD = 128 * 2**20
# Jupyter's server closes the connection on a message of 10 MiB, and base64 adds a third.
_PART = 2 * 2**20
_WATCH_SECONDS = 0.4
# At most this many files are suggested, and watched in a folder.
_MOST_FILES = 500
LABEL = {"description_width": "75px"}
# A text counts once it is entered, not while it is typed.
ENTRY = {"continuous_update": False, "style": LABEL, "layout": {"width": "auto", "flex": "1 1 200px"}}


def nearby_files() -> list[str]:
    """Suggestions for the file boxes."""
    paths = itertools.islice(itertools.chain(Path().glob("*"), Path().glob("*/*")), 20 * _MOST_FILES)
    return sorted(str(path) for path in paths if path.suffix.lower() in SUFFIXES)[:_MOST_FILES]


def notebook_value(name: str) -> Any:
    """The notebook's variable of that name, or None."""
    return vars(sys.modules["__main__"]).get(name)


class SourceBox(w.HBox):
    """Holds text, or else a label that stands for an upload or for a value given in Python."""

    def __init__(self, box: Any, changed: Callable[[], None]) -> None:
        self.box, self._changed = box, changed
        self._pipe = w.Textarea(continuous_update=False, layout={"display": "none"}).add_class(
            "ulpscope-pipe"
        )
        self._label: str | None = None
        self._held: Any = None
        self._parts = bytearray()
        button = w.HTML(render("upload_button", MAX_UPLOAD, _PART), layout={"flex": "none"})
        super().__init__([box, button, self._pipe], layout={"flex": "1 1 380px"})
        self.add_class("ulpscope-source")
        box.observe(lambda _: changed(), "value")
        self._pipe.observe(self._received, "value")

    def hold(self, label: str, value: Any) -> None:
        self._label, self._held = label, value
        if self.box.value == label:
            self._changed()
        else:
            self.box.value = label

    def given(self) -> Any:
        """The held value or the text. An upload that is under way or has failed is an UlpscopeError."""
        text = self.box.value
        if text == self._label:
            return self._held
        return text if "\n" in text.strip() else text.strip()

    def _received(self, change: Any) -> None:
        if change.new:
            try:
                self._take(**json.loads(change.new))
            finally:
                self._pipe.value = ""

    def _take(self, name: str, size: int, start: int = 0, data: str = "", error: str = "") -> None:
        """One message of the upload button: first the name and size alone, and then each part."""
        if size > MAX_UPLOAD:
            error = f"it has {-(-size // 2**20):,} MiB, and an upload may have {MAX_UPLOAD // 2**20} MiB"
        elif start and start != len(self._parts):
            error = "a part was lost"
        elif data and not isinstance(self.given(), Uploading):
            return  # The user has typed something else meanwhile.
        if not start or error:
            self._parts = bytearray()
        if error:
            way_out = "Put the file where the kernel can read it, and type its path."
            refusal = UlpscopeError(f"{name} was not uploaded: {error.rstrip('.')}. {way_out}")
            return self.hold(f"{name} (not uploaded)", refusal)
        self._parts += base64.b64decode(data)
        if len(self._parts) < size:
            share = f"{100 * len(self._parts) // size}%"
            return self.hold(f"{name} (uploading, {share})", Uploading(f"Uploading {name}: {share}"))
        whole, self._parts = bytes(self._parts), bytearray()
        self.hold(f"{name} (uploaded)", Source(name, data=whole))


class Uploading(UlpscopeError):
    """Stands for a file that has not arrived whole yet."""


def arrived(given: Any) -> Any:
    if isinstance(given, UlpscopeError):
        raise given.with_traceback(None)
    return given


def _stamp(name: str) -> list[object]:
    """What changes when the file, the folder or the notebook's variable of that name does."""
    found: list[object] = [id(notebook_value(name))]
    with contextlib.suppress(OSError, ValueError):
        path = Path(os.path.expanduser(name))
        for each in (path, *itertools.islice(path.rglob("*"), _MOST_FILES)):
            status = each.stat()
            found.append((status.st_mtime_ns, status.st_ctime_ns, status.st_size))
    return found


class FileWatch:
    """Calls `changing` as soon as something that was read differs, and `changed` once it is at rest.

    It looks from the kernel's event loop, so between cells, and only while `panel` is on a page.
    """

    def __init__(self, panel: w.Widget, changing: Callable[[], None], changed: Callable[[], None]) -> None:
        self._panel, self._changing, self._changed = panel, changing, changed
        self._stamps: dict[str, list[object]] = {}
        self._is_stale = False
        # Set to a number, it is kept up to date by the browser.
        panel._view_count = 0
        with contextlib.suppress(RuntimeError):  # Outside a kernel there is no loop, and no page.
            asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._tick)

    def reading(self, names: Iterable[Any]) -> None:
        """Call it before reading, so that a change in the meantime is seen too."""
        self._stamps = {
            name: _stamp(name) for name in names if isinstance(name, str) and 0 < len(name) < 4096
        }
        self._is_stale = False

    def look(self) -> None:
        before = self._stamps
        now = {name: _stamp(name) for name in before}
        if before is not self._stamps:
            return  # A control has had them read again meanwhile.
        if now != before:
            self._stamps, self._is_stale = now, True
            self._changing()
        elif self._is_stale:
            self._changed()

    def _tick(self) -> None:
        if self._panel.comm is not None:
            asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._tick)
            if self._panel._view_count:
                self.look()
