"""What each side does on chosen cases, beside the mathematical answer."""

import html
import itertools
import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, as_dtype, is_integer, widen
from ulpscope._common.errors import UlpscopeError, several, unknown
from ulpscope._common.files import write_text
from ulpscope._common.progress import tracked
from ulpscope._common.result import Message, Result, count, plain
from ulpscope._operators.distributions import shape_text
from ulpscope._operators.lookup import find
from ulpscope._operators.operator import Operator
from ulpscope._operators.shapes import with_zeros
from ulpscope._references.exact import OperatorTruth, check_work
from ulpscope._sides.resolve import isolated, receivable, resolve
from ulpscope._sides.side import Inputs, Outcome, Side
from ulpscope._verdict.accuracy import Accuracy
from ulpscope._verdict.grade import measure
from ulpscope._verdict.output import exact_outcome

from .export.case_test import Example, parametrized_test
from .sweep import side_names

if TYPE_CHECKING:
    import pandas as pd

MAX_CASES = 20_000
_MARKS = {"right": "✓", "convention": "≈", "wrong": "✗", "undecided": "?", "undefined": "·"}
_KEY = "✓ right, ≈ valid by another convention, ✗ wrong, ? undecided, · outside the operator's domain"
_SHOWN = 9


def _values(items: Sequence[Any], shape: tuple[int, ...]) -> str:
    if not items:
        return f"empty ({shape_text(shape)})"
    if not shape:
        return str(items[0])
    if len(items) > _SHOWN and len(set(map(str, items))) == 1:
        return f"all {items[0]} ({shape_text(shape)})"
    listed = f"[{', '.join(map(str, items[:_SHOWN]))}{', ...' * (len(items) > _SHOWN)}]"
    return listed if len(shape) == 1 and len(items) <= _SHOWN else f"{listed} ({shape_text(shape)})"


def array_text(x: Array) -> str:
    return _values(list(x.ravel()), x.shape)


def _answer(truth: OperatorTruth) -> str:
    if truth.op.truncates and all(is_integer(x.dtype) for x in truth.inputs):
        return _values(["nan" if each is None else each for each in truth.fractions()], truth.shape)
    if is_integer(truth.dtype) and not truth.op.result:
        return _values(truth.integers(), truth.shape)
    reference = truth.rounded()
    return array_text(reference.value) if reference.certified else "not known"


def _state(outcome: Outcome, accuracy: Accuracy | None, truth: OperatorTruth | None) -> str:
    if outcome.value is None:
        return outcome.status
    if truth is None or accuracy is None:
        return "undefined"
    if outcome.value.shape != truth.shape or accuracy.grade == "faulty":
        return "wrong"
    return "undecided" if accuracy.grade == "unclear" else "convention" if accuracy._cause else "right"


def _setting_text(setting: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in setting.items())


@dataclass(frozen=True, repr=False, eq=False)
class Behaviour(Result):
    """The result of `behaviour`. `frame` has one row per case, setting and side."""

    op: str
    frame: "pd.DataFrame"
    _examples: Mapping[str, Sequence[Example]]

    def export(self, side: str | None = None, path: Any = None, *, overwrite: bool = False) -> str:
        """A parametrized pytest file that holds `side` (by default the first) to the mathematical answers."""
        name = next(iter(self._examples)) if side is None else getattr(side, "name", side)
        if name not in self._examples:
            raise unknown("side", name, self._examples)
        return write_text(path, parametrized_test(self._examples[name]), overwrite)

    def to_dict(self) -> dict[str, Any]:
        return plain({"op": self.op, "frame": self.frame.to_dict("records")})

    def _grid(self) -> tuple[list[list[str]], list[str]]:
        """The table, with settings that behave alike on one row; and the numbered reasons."""
        reasons: dict[str, int] = {}
        width, rows = len(self._examples), self.frame.to_dict("records")
        alike: dict[str, dict[tuple[str, ...], list[str]]] = defaultdict(lambda: defaultdict(list))
        for start in range(0, len(rows), width):
            cells = [rows[start]["exact"]]
            for row in rows[start : start + width]:
                if row["status"] == "ok":
                    cells.append(f"{_MARKS[row['outcome']]} {row['value']} {row['result_dtype']}")
                else:
                    reason = textwrap.shorten(row["reason"], 160, placeholder=" ...")
                    cells.append(f"{row['status']} [{reasons.setdefault(reason, len(reasons) + 1)}]")
            alike[rows[start]["case"]][tuple(cells)].append(rows[start]["setting"] or "defaults")
        table = [["case", "setting", "exact", *(row["build"] for row in rows[:width])]]
        for case, groups in alike.items():
            for cells_, settings in groups.items():
                every = len(groups) == 1 and len(settings) > 1
                table.append([case, f"all {len(settings)}" if every else " | ".join(settings), *cells_])
        if not self.frame["setting"].any():
            table = [[row[0], *row[2:]] for row in table]
        return table, [f"[{n}] {reason}" for reason, n in reasons.items()]

    def _summary(self) -> Message:
        rows = []
        for _, part in self.frame.groupby("side", sort=False):
            states = Counter(part["outcome"]).most_common()
            rows.append((part["build"].iloc[0], ", ".join(f"{n:,} {state}" for state, n in states)))
        return Message(f"{self.op} on {count(len(self.frame) // len(rows), 'case')}", rows)

    def _message(self) -> Message:
        (table, reasons), summary = self._grid(), self._summary()
        return Message(summary.text(), table, [_KEY, *reasons])

    def _repr_html_(self) -> str:
        table, reasons = self._grid()

        def cell(tag: str, text: str) -> str:
            bad = text.startswith(("✗", "crashed", "timed_out"))
            tint = "rgba(213,94,0,.25)" if bad else "rgba(0,158,115,.15)" if text.startswith("✓") else "none"
            return (
                f'<{tag} style="text-align:left;background:{tint};max-width:22em">{html.escape(text)}</{tag}>'
            )

        body = "".join(
            f"<tr>{''.join(cell('td' if i else 'th', text) for text in row)}</tr>"
            for i, row in enumerate(table)
        )
        notes = "".join(f"<div>{html.escape(text)}</div>" for text in (_KEY, *reasons))
        return (
            f'{self._summary().html()}<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">'
            f'<table style="table-layout:auto">{body}</table>'
            f'<div style="opacity:.8;font-size:.85em">{notes}</div></div>'
        )


def _labelled(op: Operator, cases: Any, dtypes: Any) -> dict[str, Inputs]:
    if cases is None:
        kinds = list(map(as_dtype, several("dtypes", list(op.dtypes) if dtypes is None else dtypes)))
        cases = [
            tuple(np.ones(shape, dtype) for shape in shapes) for dtype in kinds for shapes in with_zeros(op)
        ]
    elif dtypes is not None:
        raise UlpscopeError("dtypes= is for the 0-size grid. Given cases keep their own dtypes.")
    if isinstance(cases, Mapping):
        return {str(label): Inputs.of(inputs) for label, inputs in cases.items()}
    if not isinstance(cases, list):
        raise UlpscopeError("cases is a list of inputs, or a dict of them by label.")
    labelled, seen = {}, Counter[str]()
    for inputs in map(Inputs.of, cases):
        label = f"{inputs.arrays[0].dtype} {' and '.join(shape_text(x.shape) for x in inputs.arrays)}"
        seen[label] += 1
        labelled[label + f" #{seen[label]}" * (seen[label] > 1)] = inputs
    return labelled


def _truth(op: Operator, inputs: Inputs) -> tuple[OperatorTruth | None, Inputs, str]:
    """The exact result, the inputs with dy if it is needed, and the answer as text."""
    if len(inputs.arrays) not in (len(op.inputs), len((op.forward or op).inputs)):
        op.check([x.shape for x in inputs.arrays], ())
    try:
        inputs = inputs.completed(op, np.random.default_rng(0))
        op.check([x.shape for x in inputs.arrays], [x.dtype for x in inputs.arrays])
    except UlpscopeError as error:
        return None, inputs, f"undefined: {str(error).partition(': ')[2].rstrip('.') or error}"
    check_work(op, [x.shape for x in inputs.arrays], ())
    truth = OperatorTruth(op, inputs.arrays)
    return truth, inputs, _answer(truth)


def _outcome(side: Side, inputs: Inputs, truth: OperatorTruth | None) -> Outcome:
    if truth is None and (side.is_exact or (side.op and len(inputs.arrays) < len(side.op.inputs))):
        return Outcome(None, "unsupported", "the case is outside the operator's domain")
    return exact_outcome(truth) if side.is_exact and truth else side.run(inputs)


def behaviour(
    op: str,
    sides: Sequence[Any],
    cases: Any = None,
    settings: Any = None,
    *,
    dtypes: Any = None,
    progress: bool | None = None,
    **params: Any,
) -> Behaviour:
    """Each side's value, shape, dtype or exception on each case, against the mathematical answer.

    `cases` is a list of inputs, or a dict of them by label. Without it, every choice of axes is made
    empty in turn, in each of `dtypes`. Each case runs with each dict of parameters in `settings`.
    """
    import pandas as pd

    given = list(map(isolated, several("sides", sides)))
    settings = several("settings", {} if settings is None else settings)
    if not all(isinstance(setting, Mapping) for setting in settings):
        raise UlpscopeError("settings is a list of dicts of parameters, such as [{'axis': 0}, {'axis': 1}].")
    operators = [find(op, params | dict(setting)) for setting in settings]
    resolved = [[resolve(side, operator) for side in given] for operator in operators]
    for side, name in itertools.product(resolved[0], operators[0].params):
        if len({repr(each.params[name]) for each in operators}) > 1 and name not in receivable(
            side, operators[0]
        ):
            raise UlpscopeError(f"The settings vary {name}, but {side.name} has no argument of that name.")
    labelled, names = _labelled(operators[0], cases, dtypes), side_names(resolved[0])
    if not 0 < (total := len(labelled) * len(settings)) <= MAX_CASES:
        raise UlpscopeError(
            f"behaviour takes from 1 to {MAX_CASES:,} cases. For many random ones, use sweep()."
        )

    rows, examples = [], defaultdict(list)
    grid = itertools.product(labelled.items(), zip(settings, operators, resolved, strict=True))
    for (label, case), (setting, operator, running) in tracked(grid, total, operators[0].name, progress):
        truth, inputs, answer = _truth(operator, case)
        with ieee():
            magnitude = float(np.abs(widen(inputs.arrays[0])).max(initial=0))
        shared = {"case": label, "setting": _setting_text(setting), "dtype": inputs.arrays[0].dtype.name}
        shared |= {"size": inputs.arrays[0].size, "magnitude": magnitude, "exact": answer}
        for name, side in zip(names, running, strict=True):
            outcome = _outcome(side, inputs, truth)
            accuracy, value = measure(side.label, outcome, truth) if truth else None, outcome.value
            state = _state(outcome, accuracy, truth)
            rows.append(
                shared
                | {"side": name, "build": side.label, "status": outcome.status, "outcome": state}
                | {"value": "" if value is None else array_text(value), "reason": outcome.reason}
                | {"result_shape": "" if value is None else shape_text(value.shape)}
                | {"result_dtype": "" if value is None else value.dtype.name}
                | {key: getattr(accuracy, key, math.nan) for key in ("max_abs", "misrounded")}
            )
            title = ", ".join(filter(None, [label, shared["setting"]]))
            examples[name].append(Example(title, side, truth, outcome))
    return Behaviour(operators[0].name, pd.DataFrame(rows), dict(examples))
