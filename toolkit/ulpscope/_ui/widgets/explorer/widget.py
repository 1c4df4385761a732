"""The widget that holds the explorer's State, and the job that measures for it."""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Hashable
from importlib import resources
from typing import Any

import anywidget
import traitlets

from ulpscope._common.html import render
from ulpscope._experiments.grid.measurement import Limits, checked, first_look
from ulpscope._experiments.grid.settings import Settings
from ulpscope._experiments.grid.table import name_of
from ulpscope._experiments.sweep import Sweep

from .controls import form_of
from .page import page
from .pictures import PICTURES, Wanted
from .saved import SavedSweep
from .state import Remark, State, after
from .turns import TURNS, Background

# The first look is waited for this long, so that the panel has an answer while later cells run.
_WAIT_SECONDS = 1.5
# The kernel sends from another thread, which would otherwise compete with the drawing for the interpreter.
_SEND_SECONDS = 0.005
_STATIC_TEXT = "The explorer is interactive: run this notebook in JupyterLab to use it."
_FILES = resources.files(__package__)


def _unexpected(error: Exception) -> Remark:
    """A traceback from a message handler or a thread would reach nobody."""
    return Remark(f"Unexpected {type(error).__name__}: {error}", True)


class Explorer(anywidget.AnyWidget):
    """Controls, then the answer, then the evidence."""

    _esm = (_FILES / "explorer.js").read_text(encoding="utf-8")
    _css = (_FILES / "explorer.css").read_text(encoding="utf-8") + render("picture_style")
    # These are only ever written. A picture is its key and its URL.
    _page = traitlets.Unicode().tag(sync=True)
    _progress = traitlets.Tuple().tag(sync=True)
    _gaps = traitlets.Tuple().tag(sync=True)
    _errors = traitlets.Tuple().tag(sync=True)

    def __init__(self, settings: Settings, current: Limits | None, saved: Sweep | None) -> None:
        shown = SavedSweep(saved) if saved else None
        self._state = State(settings, settings, form_of(settings, settings), current, shown)
        super().__init__()
        self._lock, self._painting, self._keys = threading.RLock(), threading.Lock(), itertools.count()
        # By name, each picture that the page calls for with its key, and the key last drawn.
        self._wanted: dict[str, tuple[Wanted, str]] = {}
        self._drawn: dict[str, Hashable] = {}
        self.on_msg(lambda _, event, buffers: self._handle(**event))
        self._update(lambda state: state)
        self._first_look(_WAIT_SECONDS)
        self._paint()

    def __repr__(self) -> str:
        return f"<ulpscope explorer: {self._state.settings.spec.name}>"

    def _repr_mimebundle_(self, **options: Any) -> Any:
        data, metadata = super()._repr_mimebundle_(**options) or ({}, {})
        return {**data, "text/plain": _STATIC_TEXT}, metadata

    def wait(self, timeout: float | None = None) -> None:
        """Block until every cell is measured and checked."""
        if job := self._state.job:
            job.wait(timeout)

    def _first_look(self, timeout: float | None = None) -> None:
        """Block until every cell has a verdict."""
        if job := self._state.job:
            job.wait(timeout, lambda: len(self._state.measured) == len(self._state.settings.cells))

    def _handle(self, name: str, value: Any = None, cell: str = "", event: str = "") -> None:
        """The user has used a control."""
        TURNS.hold()
        job = self._state.job
        try:
            self._update(lambda state: after(state, name, value, cell).but(event=event))
        except Exception as error:
            ending = _unexpected(error)
            self._update(lambda s: s.but(measured={}, saved=None, job=None, ending=ending, event=event))
        if self._state.job is not job:
            TURNS.hold(0)
        self._paint()

    def _update(self, change: Callable[[State], State], job: Background | None = None) -> None:
        """The only place where the State changes. A change from an outdated `job` is dropped."""
        with self._lock:
            old = self._state
            if job and job is not old.job:
                return
            new = change(old)
            if new.has_work and not new.job and not new.ending.text:
                new = new.but(job=Background(self._measure, self._report))
            self._render(new)
            self._state = new
            if new.job is not old.job:
                self._progress = ("Starting", 0)
                if old.job:
                    old.job.stop()
                if new.job:
                    new.job.start()

    def _render(self, state: State) -> None:
        wanted = {}
        for name, called_for in PICTURES.items():
            if picture := called_for(state):
                old = self._wanted.get(name)
                wanted[name] = (
                    old if old and old[0].sources == picture.sources else (picture, str(next(self._keys)))
                )
        self._page = page(state, {name: key for name, (_, key) in wanted.items()})
        self._wanted = wanted

    def _paint(self) -> None:
        """Pictures are slow, so they follow the page."""
        with self._painting:
            for name in PICTURES:
                picture, key = self._wanted.get(name, (None, ""))
                if picture and self._drawn.get(name) != key:
                    time.sleep(_SEND_SECONDS)
                    setattr(self, f"_{name}", (key, picture.as_url()))
                    self._drawn[name] = key

    def _report(self, job: Background, text: str, share: float | None) -> None:
        if job is self._state.job:
            self._progress = (text, share)

    def _measure(self, job: Background) -> None:
        """Give each cell a first look, and then check each. The selected cell goes first."""
        ending = Remark()
        try:
            while (state := self._state).job is job and state.has_work:
                cells = [state.selected.cell, *state.settings.cells]
                if cell := next((each for each in cells if each not in state.measured), None):
                    found = first_look(state.settings, cell, functools.partial(job.track, name_of(cell)))
                else:
                    cell = next(each for each in cells if state.measured[each].needs_check)
                    found = checked(state.measured[cell], functools.partial(job.track, name_of(cell)))
                self._update(lambda s, found=found: s.but(measured={**s.measured, found.cell: found}), job)  # type: ignore[misc]
                self._paint()
        except Exception as error:
            ending = _unexpected(error)
        self._update(lambda state: state.but(job=None, ending=ending), job)
