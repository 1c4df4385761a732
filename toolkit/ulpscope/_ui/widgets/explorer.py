"""The panel that `explore` returns."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import ipywidgets as w

from ulpscope._arrays.formats import DTYPES
from ulpscope._common.errors import UlpscopeError, whole_number
from ulpscope._common.html import render
from ulpscope._common.result import percent
from ulpscope._experiments.exploration import Exploration
from ulpscope._experiments.sweep import Sweep, as_frame, side_names
from ulpscope._experiments.tolerance.evidence import MIN_DRAWS, Track
from ulpscope._operators.distributions import DISTRIBUTIONS, LIKE_EXAMPLE, Cell, as_input_shapes, shape_text
from ulpscope._operators.lookup import CATALOGUE, find
from ulpscope._sides.recording import Recording, as_recordings
from ulpscope._sides.resolve import IN_PROCESS, runnable
from ulpscope._ui.plots.png import Overview
from ulpscope._verdict.operator_spec import OperatorSpec
from ulpscope._verdict.trial import Spec

from .limits import LimitsPane
from .panel import Jobs, Panel, notice, picture, wrapping_row

MAX_DRAWS = 100_000
_MAPPED = ("worse side", "actual", "expected")
_AGAINST = ("size", "norm", "magnitude")
_DRAWN = ("dtype", "side", "build", "scale_ulp", "nonfinite_mismatches")
_RATES = (0.05, 0.01, 1e-3, 1e-4)
_LABEL = {"description_width": "90px"}


def usable_sides(spec: Spec) -> list[str]:
    return [*runnable(spec.op), "exact"] if isinstance(spec, OperatorSpec) else ["exact"]


def _forward_name(spec: Spec) -> str:
    return (spec.op.forward or spec.op).name if isinstance(spec, OperatorSpec) else spec.name


class Explorer(Panel):
    """Pick a case at the top; read the verdict in the middle; take a tolerance at the bottom."""

    def __init__(
        self,
        spec: Spec,
        sides: Sequence[Any],
        cells: Sequence[Cell],
        draws: int,
        false_alarm: float,
        seed: int,
        current: tuple[float, float] | None,
        recordings: Sequence[Recording] = (),
        load_sides: bool = True,
    ) -> None:
        self._recordings = recordings
        self._spec, self._seed = spec, seed
        self._results: dict[str, Exploration] = {}
        self._saved: Sweep | None = None
        self._summary = ""
        self._drawing, self._canvas = threading.Lock(), Overview()
        # Loading a framework takes seconds, which saved rows need not wait for.
        names = side_names([spec.side(side) for side in sides]) if load_sides else sides
        self._own = {
            f"{name} (yours)": side
            for name, side in zip(names, sides, strict=True)
            if not isinstance(side, str)
        }
        self._build(cells, draws, false_alarm, current)
        own = iter(self._own)
        # Names with a device or a backend, which no list would offer.
        self._typed = [side for side in sides if isinstance(side, str) and side not in usable_sides(spec)]
        self._offer_sides([side if isinstance(side, str) else next(own) for side in sides])
        self._operator.observe(self._operator_changed, "value")
        self._pass.observe(self._pass_changed, "value")
        for control in (each for each in self._controls if each not in (self._operator, self._pass)):
            control.observe(lambda _: self._run(), "value")
        for view in (self._dtype, self._against, self._mapped):
            view.observe(self._view_changed, "value")
        self._again.on_click(lambda _: self._run())
        self._limits.check.on_click(lambda _: self._jobs.start(self._check))

    def _build(self, cells: Sequence[Cell], draws: int, false_alarm: float, current: Any) -> None:
        def field(kind: type, name: str, tip: str, value: Any = None, **options: Any) -> Any:
            layout = {"width": "260px"}
            return kind(description=name, tooltip=tip, value=value, layout=layout, style=_LABEL, **options)

        def choice(name: str, tip: str, options: Iterable[Any] = (), value: Any = None) -> Any:
            return field(w.Dropdown, name, tip, value, options=list(options))

        shapes = ", ".join(dict.fromkeys(shape_text(cell.shape) for cell in cells))
        dtypes = tuple(dict.fromkeys(cell.dtype for cell in cells))
        op_name, example = _forward_name(self._spec), self._spec.example
        operators = [op_name] if example else dict.fromkeys([*CATALOGUE, op_name])
        distributions = [LIKE_EXAMPLE, *DISTRIBUTIONS] if example else DISTRIBUTIONS
        rates = [(percent(rate), rate) for rate in sorted({*_RATES, false_alarm}, reverse=True)]
        self._operator = choice("Operator", "What both sides compute", operators, op_name)
        self._actual = choice("Actual", "The side under test")
        self._expected = choice("Expected", "What the test compares it with")
        self._shapes = field(w.Text, "Shapes", "Such as 5x5, 2x5x5. Press Enter.", shapes)
        self._distribution = choice("Distribution", "Of the inputs", distributions, cells[0].distribution)
        self._scale = field(w.FloatText, "Scale", "Multiplies the input values", cells[0].scale, step=None)
        self._draws = field(w.IntText, "Draws", "Random inputs per shape and dtype", draws)
        self._rate = choice("False alarms", "The share of sound runs that may fail", rates, false_alarm)
        self._portable = field(w.Checkbox, "Portable", "Leave room for other sound evaluation orders", True)
        self._dtypes = field(w.SelectMultiple, "Dtypes", "Ctrl-click for several", dtypes, options=[*DTYPES])
        self._pass = choice("Pass", "The result, or its gradient for an input")
        self._offer_passes(self._spec)
        self._files = field(w.Text, "Overlay", "Recordings' paths, with ; between. Press Enter.", "")
        self._files.placeholder = "a recording's path"
        self._shapes.continuous_update = self._files.continuous_update = False
        columns = [
            [self._operator, self._pass, self._actual, self._expected],
            [self._shapes, self._distribution, self._scale, self._files],
            [self._dtypes],
            [self._draws, self._rate, self._portable],
        ]
        self._controls = [control for column in columns for control in column]
        self._files.disabled = example is not None
        if example and callable(example.given):
            self._shapes.disabled, self._distribution.disabled = "shape" not in example.takes, True
        self._again = w.Button(description="Run", layout={"width": "80px", "flex": "none"})
        self._jobs, self._limits = Jobs(), LimitsPane(current)
        self._dtype = w.ToggleButtons(layout={"display": "none"})
        small = {"style": {"button_width": "auto", "description_width": "initial"}}
        self._against = w.ToggleButtons(description="Error against", options=_AGAINST, value="norm", **small)
        self._mapped = w.ToggleButtons(description="Map of", options=_MAPPED, **small)
        views = wrapping_row(self._against, self._mapped, grid_gap="0 30px")
        self._verdict, self._problem = w.HTML(), w.HTML()
        self._figure = picture("1150px")
        which_side = [w.HTML(render("heading", "Which side is wrong?")), self._verdict, self._figure, views]
        which_tolerance = [w.HTML(render("heading", "Which tolerance?")), self._problem, self._limits]
        self._body = w.VBox([self._dtype, *which_side, *which_tolerance], layout={"display": "none"})
        top, style = wrapping_row(*map(w.VBox, columns)), w.HTML(render("explorer_style"))
        static_text = "The explorer is interactive: run this notebook in JupyterLab to use it."
        super().__init__([top, w.HBox([self._again, self._jobs]), self._body, style], static_text)
        self.add_class("ulpscope")

    def __repr__(self) -> str:
        return f"<ulpscope explorer: {self._operator.value}>"

    def _chosen_spec(self) -> Spec:
        if not isinstance(self._spec, OperatorSpec):
            return self._spec
        op = self._spec.op if self._operator.value == _forward_name(self._spec) else self._operator.value
        return OperatorSpec(find(op, {"grad": self._pass.value or False}))

    def _offer_passes(self, spec: Spec) -> None:
        if not isinstance(spec, OperatorSpec):
            self._pass.options, self._pass.value = [("as given", "")], ""
            return
        op = spec.op
        names = (op.forward or op).gradients
        self._pass.options = [("forward", ""), *((f"gradient for {name}", name) for name in names)]
        self._pass.value = "" if op.wrt is None else op.inputs[op.wrt]

    def _pass_changed(self, _: Any) -> None:
        if not self._quiet:
            with self._setting_controls():
                self._offer_sides([self._actual.value, self._expected.value])
            self._run()

    def _offer_sides(self, wanted: Sequence[str]) -> None:
        """List the sides that can run the operator, and select the `wanted` ones if they are among them."""
        spec = self._chosen_spec()
        same = _forward_name(spec) == _forward_name(self._spec)
        options = list(dict.fromkeys([*((*self._own, *self._typed) if same else ()), *usable_sides(spec)]))
        # Actual falls back on a framework, and Expected on a reference library.
        free = [name for name in options if name not in wanted and name in IN_PROCESS]
        for control, name in zip((self._actual, self._expected), wanted, strict=True):
            control.options = options
            if name in options:
                control.value = name
            else:
                control.value = free.pop(0 if control is self._actual else -1) if free else "exact"

    def _operator_changed(self, _: Any) -> None:
        with self._setting_controls():
            self._offer_passes(OperatorSpec(op := find(self._operator.value)))
            self._offer_sides([self._actual.value, self._expected.value])
            self._shapes.value = ", ".join(map(shape_text, op.shapes))
        self._run()

    def _run(self) -> None:
        """Measure what the controls say."""
        if not self._quiet:
            self._jobs.start(self._measure, failed=self._clear)

    def _clear(self) -> None:
        """Hide the old results, which could be mistaken for the answer to the new settings."""
        self._results, self._body.layout.display = {}, "none"
        self._limits.show(None)

    def _measure(self, track: Track) -> None:
        spec, shapes = self._chosen_spec(), list(as_input_shapes(self._shapes.value))
        sides = [spec.side(self._own.get(box.value, box.value)) for box in (self._actual, self._expected)]
        if (draws := whole_number("Draws", self._draws.value, MIN_DRAWS)) * len(shapes) > MAX_DRAWS:
            raise UlpscopeError(
                f"The explorer takes up to {MAX_DRAWS:,} draws per dtype. Use sweep() for more."
            )
        if not self._dtypes.value:
            raise UlpscopeError("Choose at least one dtype.")
        results = {}
        for dtype in self._dtypes.value:
            chosen = None if self._shapes.disabled else shapes
            cells = spec.cells(chosen, dtype, self._distribution.value, self._scale.value)
            results[dtype] = Exploration(
                spec, sides, cells, self._rate.value, self._portable.value, self._seed
            )
        paths = [path.strip().strip("\"'") for path in self._files.value.split(";") if path.strip()]
        recordings = [*self._recordings, *as_recordings(paths)]
        for result in results.values():
            result.run(draws, track)
            result.lay_over(recordings, draws, track)
        self._results, self._saved = results, None
        self._list_dtypes(list(results))

    def _show_saved(self, saved: Sweep) -> None:
        self._saved = saved
        self._summary = render("results", [(saved._messages(), ())], "Recorded earlier; not run here.")
        self._list_dtypes(list(saved.frame["dtype"].unique()))

    def _list_dtypes(self, dtypes: list[str]) -> None:
        before = self._dtype.value
        with self._setting_controls():
            self._dtype.options = dtypes
            self._dtype.value = before if before in dtypes else next(iter(dtypes), None)
        self._dtype.layout.display = None if len(dtypes) > 1 else "none"
        self._show()

    def _view_changed(self, _: Any) -> None:
        if not self._quiet and (self._saved or self._results):
            self._show()

    def _show(self) -> None:
        with self._drawing:
            self._draw(self._dtype.value, self._against.value)

    def _draw(self, dtype: str, against: str) -> None:
        if self._saved:
            frame = self._saved.frame[[*_DRAWN, against]]
            self._verdict.value = self._summary
            self._figure.value = self._canvas.draw(frame[frame["dtype"] == dtype], against, None)
            self._problem.value = notice("A sweep stores only errors. Press Run to measure a tolerance here.")
            self._limits.show(None)
        elif result := self._results.get(dtype):
            self._verdict.value = result.summary()
            frame = as_frame(result.all_rows())
            self._figure.value = self._canvas.draw(frame, against, result.verdict, self._mapped.value)
            self._problem.value = notice(result.problem, error=True)
            self._limits.show(result, list(self._results.values()))
        self._body.layout.display = None

    def _check(self, track: Track) -> None:
        for result in self._results.values():
            if result.proposed:
                result.check(track)
        self._limits.show(self._results.get(self._dtype.value), list(self._results.values()))
