"""The panel that `explore` returns for a trace."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import ipywidgets as w

from ulpscope._common.html import render
from ulpscope._common.result import count, figure
from ulpscope._experiments.tolerance.evidence import Track
from ulpscope._trace import Step, Trace
from ulpscope._trace.result import SIDES
from ulpscope._ui.plots.png import RunPicture
from ulpscope._ui.report import section

from .panel import Jobs, Panel, notice, picture, wrapping_row

# A browser's list grows slow past this.
_MOST_LISTED = 2000


def _size(step: Step) -> float:
    return 0.0 if math.isnan(step.added_at_scale) else step.added_at_scale


def _label(name: str, added: float, carried: float, is_culprit: bool) -> str:
    named = (("adds", added), ("carries", carried))
    sizes = ", ".join(f"{word} {figure(size)}" for word, size in named if not math.isnan(size))
    return f"▶ {name}: {sizes}" if is_culprit else f"{name}: {sizes}"


class TraceExplorer(Panel):
    """From a module to one of its steps, and to that step's result beside its reference."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self._picture, self._jobs = trace, RunPicture(), Jobs()
        self._figure = picture("1050px")
        sides = [(text, side) for side, text in SIDES.items()]
        self._side = w.ToggleButtons(options=sides, value=trace.side or "traced")
        self._module, self._step = (w.Select(rows=8, layout={"width": "98%"}) for _ in range(2))
        self._about, self._comparison = w.HTML(), w.HTML()
        self._path = w.Text("reproducer.py", layout={"width": "260px"})
        self._export, self._saved = w.Button(description="Export this step"), w.HTML()
        lists = [
            w.VBox([w.Label(name), box], layout={"flex": "1 1 340px", "max_width": "525px"})
            for name, box in (("Module", self._module), ("Operation", self._step))
        ]
        top = [w.HTML(trace._repr_html_()), self._figure]
        if trace.against:
            top.append(self._side)
        export = w.HBox([self._path, self._export, self._saved, self._jobs])
        static_text = f"{trace!r}\n(The interactive explorer needs a running kernel.)"
        super().__init__([*top, wrapping_row(*lists), self._about, export, self._comparison], static_text)
        self._side.observe(self._list_modules, "value")
        self._module.observe(self._list_steps, "value")
        self._step.observe(self._show, "value")
        self._export.on_click(self._save)
        self._list_modules()

    def __repr__(self) -> str:
        return f"<ulpscope explorer: a trace of {count(len(self.trace.steps), 'step')}>"

    @property
    def _steps(self) -> Sequence[Step]:
        other = self.trace.against
        return other.steps if other and self._side.value == "against" else self.trace.steps

    @property
    def _culprit(self) -> Step | None:
        return self.trace.culprit if self.trace.side == self._side.value else None

    @property
    def _chosen(self) -> Step:
        culprit = self._culprit
        return culprit if culprit and culprit.index == self._step.value else self._steps[self._step.value]

    def _list_modules(self, _: Any = None) -> None:
        self._by_module = defaultdict(list)
        for step in self._steps:
            self._by_module[step.module].append(step)
        first = self._steps[self._culprit.index] if self._culprit else max(self._steps, key=_size)
        options = []
        for name, steps in self._by_module.items():
            added, marked = max(map(_size, steps)), bool(self._culprit) and name == first.module
            options.append((_label(name or "(outermost code)", added, steps[-1].carried, marked), name))
        with self._setting_controls():
            self._module.options, self._module.value = options, first.module
        self._list_steps()

    def _list_steps(self, _: Any = None) -> None:
        if self._quiet:
            return
        steps, marked = self._by_module[self._module.value], self._culprit.index if self._culprit else None
        ranked = sorted(steps, key=lambda step: (step.index != marked, -_size(step)))[:_MOST_LISTED]
        options = [
            (_label(f"{s.index} {s.op}", s.added_at_scale, s.carried, s.index == marked), s.index)
            for s in sorted(ranked, key=lambda step: step.index)
        ]
        with self._setting_controls():
            self._step.options, self._step.value = options, ranked[0].index
        self._show()

    def _show(self, _: Any = None) -> None:
        if self._quiet:
            return
        step = self._chosen
        self._about.value, self._comparison.value, self._saved.value = step._repr_html_(), "", ""
        self._figure.value = self._picture.draw(self.trace, self._by_module[self._module.value], step)

        def job(track: Track) -> None:
            if self._chosen is not step:
                return
            comparison = step.compare()
            what = "This step" if len(step._part) == 1 else f"The {len(step._part)} steps that were widened"
            lead = f"{what} (actual), beside float64 on the same inputs, rounded once (expected):"
            if step._versions:
                lead = "The first version (actual) beside the second (expected), on the same inputs:"
            page = render("results", [section(comparison)], before=lead)
            if self._chosen is step:
                self._comparison.value = page

        self._jobs.start(job)

    def _save(self, _: Any) -> None:
        step, path = self._chosen, self._path.value

        def job(track: Track) -> None:
            step.export(path)
            self._saved.value = notice(f"Saved {path}, with its inputs beside it.")

        self._saved.value = ""
        self._jobs.start(job)
