"""The panel that `explore` returns for a trace."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import ipywidgets as w

from ulpscope._common.html import render
from ulpscope._common.result import Message, count, figure
from ulpscope._compare.comparison import Comparison
from ulpscope._experiments.tolerance.evidence import Track
from ulpscope._trace import Step, Trace
from ulpscope._trace.result import SIDES
from ulpscope._ui.plots.png import RunPicture
from ulpscope._ui.report import section

from .panel import Jobs, Panel, picture, wrapping_row
from .saving import SaveRow

# A browser's list grows slow past this.
_MOST_LISTED = 2000


def _size(step: Step) -> float:
    return 0.0 if math.isnan(step.added_at_scale) else step.added_at_scale


def _label(name: str, added: float, carried: float, is_culprit: bool) -> str:
    named = (("adds", added), ("carries", carried))
    sizes = ", ".join(f"{word} {figure(size)}" for word, size in named if not math.isnan(size))
    label = f"{name}: {sizes}" if sizes else name
    return f"▶ {label}" if is_culprit else label


def _on_its_inputs(step: Step, comparison: Comparison) -> Message:
    """No tolerance is at stake here, so the words "close" and "not close" would read as a verdict."""
    message = comparison._message()
    if comparison.problems:
        return message
    what = "This step" if len(step._part) == 1 else f"The {len(step._part)} steps that were widened"
    other = "float64's, rounded once"
    if step._versions:
        what, other = "The first version", "the second's"
    differing = f"{comparison.mismatched:,} of {count(comparison.total, 'result')} differ from"
    answer = (
        f"{what}, on the same inputs: {differing if comparison.mismatched else 'every result equals'} {other}"
    )
    remarks = [text for text in message.remarks if "no tolerance" not in text]
    if comparison.ok and step.note == "it overflows" and not step._versions:
        remarks.append(f"the exact result is too large for {step.dtype}, so it rounds to infinity too")
    elif comparison.ok and not step._versions and step.note.startswith("it makes"):
        remarks.append(f"{step.note} in float64 too, so its inputs or its formula are the cause")
    return Message(answer, message.rows, remarks)


class TraceExplorer(Panel):
    """From a module to one of its steps, and to that step's result beside its reference."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self._picture, self._jobs = trace, RunPicture(), Jobs()
        self._figure = picture("1050px")
        sides = [(text, side) for side, text in SIDES.items()]
        self._side = w.ToggleButtons(options=sides, value=trace.side or "traced")
        self._module, self._step = (w.Select(rows=8, layout={"width": "98%"}) for _ in range(2))
        self._about, self._comparison = w.HTML(), w.HTML()
        self._saving = SaveRow("Export this step", "reproducer.py", self._save)
        lists = [
            w.VBox([w.Label(name), box], layout={"flex": "1 1 340px", "max_width": "525px"})
            for name, box in (("Module", self._module), ("Operation", self._step))
        ]
        top = [w.HTML(trace._repr_html_()), self._figure]
        if trace.against:
            top.append(self._side)
        export = wrapping_row(self._saving, self._jobs)
        static_text = f"{trace!r}\n(The interactive explorer needs a running kernel.)"
        super().__init__([*top, wrapping_row(*lists), self._about, export, self._comparison], static_text)
        self._side.observe(self._list_modules, "value")
        self._module.observe(self._list_steps, "value")
        self._step.observe(self._show, "value")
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

    def _at(self, index: int) -> Step:
        """The culprit has figures of its own, such as the compiled code's where the steps are eager's."""
        culprit = self._culprit
        return culprit if culprit and culprit.index == index else self._steps[index]

    @property
    def _chosen(self) -> Step:
        return self._at(self._step.value)

    def _list_modules(self, _: Any = None) -> None:
        self._by_module = defaultdict(list)
        for step in self._steps:
            self._by_module[step.module].append(self._at(step.index))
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
        self._about.value, self._comparison.value, self._saving.status.value = step._repr_html_(), "", ""
        self._figure.value = self._picture.draw(self.trace, self._by_module[self._module.value], step)

        def job(track: Track) -> None:
            if self._chosen is not step:
                return
            comparison = step.compare()
            page = render("results", [([_on_its_inputs(step, comparison)], section(comparison)[1])])
            if self._chosen is step:
                self._comparison.value = page

        self._jobs.start(job)

    def _save(self, path: str, overwrite: bool) -> str:
        # The function cannot run twice at once.
        self.wait()
        self._chosen.export(path, overwrite=overwrite)
        return f"Saved {path}, with its inputs beside it."
