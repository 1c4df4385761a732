"""What each side does on chosen cases, beside the mathematical answer."""

import dataclasses
import itertools
import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import as_dtype, widen
from ulpscope._common.errors import UlpscopeError, several, unknown
from ulpscope._common.files import write_text
from ulpscope._common.html import render
from ulpscope._common.progress import tracked
from ulpscope._common.result import Message, Result, count, plain
from ulpscope._operators.distributions import shape_text
from ulpscope._operators.shapes import emptied, with_zeros
from ulpscope._references.exact import check_work
from ulpscope._sides.detect import detect_framework
from ulpscope._sides.resolve import isolated, receivable, resolve
from ulpscope._sides.side import Inputs, Local, Outcome, Runnable, Side, signature_of
from ulpscope._verdict.function_spec import NoDefinedResult
from ulpscope._verdict.gradient_spec import GradientSpec
from ulpscope._verdict.operator_spec import OperatorSpec
from ulpscope._verdict.trial import Spec, Trial

from .cases import Prepared, defined_spec, exact_text, example_cells, is_misshapen, outcome_text
from .export.case_test import SideCase, parametrized_test
from .sweep import side_names

if TYPE_CHECKING:
    import pandas as pd

MAX_CASES = 20_000
_MARKS = {"right": "✓", "convention": "≈", "wrong": "✗", "undecided": "?", "undefined": "·"}
_TINTS = {"right": "good", "wrong": "bad", "crashed": "bad", "timed_out": "bad"}
_KEY = "✓ right, ≈ valid by another convention, ✗ wrong, ? undecided, · outside the domain"

# A cell's text and its tint.
_TableCell = tuple[str, str]


def _setting_text(setting: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in setting.items())


@dataclass(frozen=True, repr=False, eq=False)
class Behaviour(Result):
    """The result of `behaviour`. `frame` has one row per case, setting and side."""

    op: str
    frame: "pd.DataFrame"
    _examples: Mapping[str, Sequence[SideCase]]

    def export(self, side: str | None = None, path: Any = None, *, overwrite: bool = False) -> str:
        """A parametrized pytest file that holds `side` (by default the first) to the mathematical answers."""
        name = next(iter(self._examples)) if side is None else getattr(side, "name", side)
        if name not in self._examples:
            raise unknown("side", name, self._examples)
        return write_text(path, parametrized_test(self._examples[name]), overwrite)

    def to_dict(self) -> dict[str, Any]:
        return plain({"op": self.op, "frame": self.frame.to_dict("records")})

    def _grid(self) -> tuple[list[str], list[list[_TableCell]], list[str]]:
        """The header; the rows, with settings that behave alike on one; and the notes below them."""
        reasons: dict[str, int] = {}
        width, rows = len(self._examples), self.frame.to_dict("records")
        alike: dict[str, dict[tuple[_TableCell, ...], list[str]]] = defaultdict(lambda: defaultdict(list))
        for start in range(0, len(rows), width):
            cells = [(rows[start]["exact"], "")]
            for row in rows[start : start + width]:
                if row["status"] == "ok":
                    text = f"{_MARKS[row['outcome']]} {row['value']} {row['result_dtype']}"
                else:
                    reason = textwrap.shorten(row["reason"], 160, placeholder=" ...")
                    text = f"{row['status']} [{reasons.setdefault(reason, len(reasons) + 1)}]"
                cells.append((text, _TINTS.get(row["outcome"], "")))
            alike[rows[start]["case"]][tuple(cells)].append(rows[start]["setting"] or "defaults")
        header, table = ["case", "setting", "exact", *(row["build"] for row in rows[:width])], []
        for case, groups in alike.items():
            for shared, settings in groups.items():
                every = len(groups) == 1 and len(settings) > 1
                table.append(
                    [(case, ""), (f"all {len(settings)}" if every else " | ".join(settings), ""), *shared]
                )
        if not self.frame["setting"].any():
            header, table = [header[0], *header[2:]], [[row[0], *row[2:]] for row in table]
        return header, table, [_KEY, *(f"[{n}] {reason}" for reason, n in reasons.items())]

    def _summary(self) -> Message:
        rows = []
        for _, part in self.frame.groupby("side", sort=False):
            states = Counter(part["outcome"]).most_common()
            rows.append((part["build"].iloc[0], ", ".join(f"{n:,} {state}" for state, n in states)))
        return Message(f"{self.op} on {count(len(self.frame) // len(rows), 'case')}", rows)

    def _message(self) -> Message:
        header, table, notes = self._grid()
        return Message(self._summary().text(), [header, *([text for text, _ in row] for row in table)], notes)

    def _repr_html_(self) -> str:
        return render("tinted_table", self._summary(), *self._grid())


def _zero_size_cases(spec: Spec, dtypes: Any) -> list[tuple[Inputs, str]]:
    """Each with the dtype that it was drawn in."""
    if isinstance(spec, OperatorSpec) and not spec.example:
        kinds = map(as_dtype, several("dtypes", list(spec.op.dtypes) if dtypes is None else dtypes))
        grid = itertools.product(kinds, with_zeros(spec.op))
        return [(Inputs.of(tuple(np.ones(shape, kind) for shape in shapes)), "") for kind, shapes in grid]
    cells = spec.cells(list(emptied(example_cells(spec, dtypes)[0].shape)), dtypes)
    return [(spec.forward_inputs(cell, cell.rng(0, 0)), cell.dtype) for cell in cells]


def _labelled(spec: Spec, cases: Any, dtypes: Any) -> dict[str, tuple[Inputs, str]]:
    if cases is not None and dtypes is not None:
        raise UlpscopeError("dtypes= is for the 0-size grid. Given cases keep their own dtypes.")
    if isinstance(cases, Mapping):
        return {str(label): (Inputs.of(inputs), "") for label, inputs in cases.items()}
    if cases is not None and not isinstance(cases, list):
        raise UlpscopeError("cases is a list of inputs, or a dict of them by label.")
    labelled, seen = {}, Counter[str]()
    for inputs, dtype in (
        _zero_size_cases(spec, dtypes) if cases is None else [(Inputs.of(x), "") for x in cases]
    ):
        label = (
            f"{dtype or inputs.arrays[0].dtype} {' and '.join(shape_text(x.shape) for x in inputs.arrays)}"
        )
        seen[label] += 1
        labelled[f"{label} #{seen[label]}" if seen[label] > 1 else label] = inputs, dtype
    return labelled


def _with_keywords(given: Any, setting: Mapping[str, Any]) -> Side:
    if (side := resolve(given, None)).is_exact or not setting:
        return side
    if not isinstance(side, Runnable):
        raise UlpscopeError(f"{side.name} does not run here, so it cannot take settings.")
    try:
        if signature := signature_of(side.function):
            signature.bind_partial(**setting)
    except TypeError as error:
        raise UlpscopeError(f"Settings are passed as keyword arguments, but {side.name} {error}.") from None
    return dataclasses.replace(side, keywords=setting)


def _is_alike(first: Inputs, second: Inputs) -> bool:
    """Whether sides that are prepared for one can run the other."""
    kinds = [[(type(x), getattr(x, "dtype", None)) for x in each.given] for each in (first, second)]
    return (
        str(kinds[0]) == str(kinds[1]) and first.names == second.names and first.has_options(second.options)
    )


class _Setting:
    """The spec and the sides under one dict of settings."""

    def __init__(
        self, op: Any, sides: Sequence[Any], params: dict[str, Any], setting: Any, inputs: Any
    ) -> None:
        self.values, self._prepared = dict(setting), list[Prepared]()
        if callable(op):
            op, *sides = (_with_keywords(each, self.values) for each in (op, *sides))
        self.spec = defined_spec(op, params if callable(op) else params | self.values, inputs)
        self.sides, self._functions = sides, [op, *sides] if callable(op) else []

    def prepared(self, case: Inputs, dtype: str, others: Sequence[Inputs]) -> Prepared:
        """A function's framework shows only on a case that it can run, which may be one of `others`."""
        if self._functions and (twice := self.values.keys() & {*case.names, *case.options}):
            raise UlpscopeError(f"{min(twice)} is both in a case and in the settings. Keep one of them.")
        if known := next((each for each in self._prepared if _is_alike(each.example, case)), None):
            return known
        if self.spec.example and dtype:
            cell = self.spec.cells(dtypes=dtype)[0]
            example = self.spec.forward_inputs(cell, cell.rng(0, 0), as_given=True)
        else:
            local = [side for side in self._functions if isinstance(side, Local)]
            alike = (each for each in others if local and _is_alike(each, case))
            example = next((x for x in alike if all(detect_framework(f, x).framework for f in local)), case)
        self._prepared.append(Prepared.of(self.spec, self.sides, example, dtype))
        return self._prepared[-1]


def _check_receivable(settings: Sequence[_Setting]) -> None:
    operators = [each.spec.op for each in settings if isinstance(each.spec, OperatorSpec)]
    for name in operators[0].params if operators else ():
        if len({repr(op.params[name]) for op in operators}) > 1:
            for side in map(settings[0].spec.side, settings[0].sides):
                if name not in receivable(side, operators[0]):
                    raise UlpscopeError(
                        f"The settings vary {name}, but {side.name} has no argument of that name."
                    )


def _trial(prepared: Prepared, case: Inputs) -> tuple[Trial | None, str]:
    """The trial, which is None outside the domain, and the right answer as text."""
    op = prepared.spec.op if isinstance(prepared.spec, OperatorSpec) else None
    if op and len(case.arrays) not in (len(op.inputs), len((op.forward or op).inputs)):
        op.check([x.shape for x in case.arrays], ())
    try:
        trial = prepared.trial(case)
    except NoDefinedResult as error:
        return None, f"undefined: {str(error).partition(': ')[2] or error}"
    if op:
        check_work(op, [x.shape for x in trial.inputs.arrays], ())
    return trial, exact_text(trial)


def _columns(prepared: Prepared, case: Inputs, trial: Trial | None, index: int) -> dict[str, Any]:
    """What one side gave on one case."""
    side, accuracy = prepared.sides[index], trial.accuracies[index] if trial else None
    # Outside the domain there is no dy to give to a backward pass.
    lacks_dy = len(case.arrays) < len(side.op.inputs) if side.op else isinstance(prepared.spec, GradientSpec)
    if trial:
        outcome = trial.outcomes[index]
    elif side.is_exact or lacks_dy:
        outcome = Outcome(None, "unsupported", "the case is outside the domain")
    else:
        outcome = prepared.spec.run(side, case.for_operator(side.op))

    if outcome.value is None:
        state = outcome.status
    elif not (trial and accuracy):
        state = "undefined"
    elif accuracy.grade == "faulty" or is_misshapen(trial, index):
        state = "wrong"
    elif accuracy.grade == "unclear":
        state = "undecided"
    else:
        state = "convention" if accuracy._cause else "right"
    values = outcome.by_path().values()
    return {
        "build": side.label,
        "status": outcome.status,
        "outcome": state,
        "value": outcome_text(outcome),
        "reason": outcome.reason,
        "result_shape": " and ".join(shape_text(x.shape) for x in values),
        "result_dtype": " and ".join(dict.fromkeys(x.dtype.name for x in values)),
        "max_abs": accuracy.max_abs if accuracy else math.nan,
        "misrounded": accuracy.misrounded if accuracy else math.nan,
    }


def behaviour(
    op: Any,
    sides: Sequence[Any],
    cases: Any = None,
    settings: Any = None,
    *,
    dtypes: Any = None,
    inputs: Any = None,
    progress: bool | None = None,
    **params: Any,
) -> Behaviour:
    """Each side's value, shape, dtype or exception on each case, against the mathematical answer.

    `op` is an operator's name, or a function or module that says what is meant. `cases` is a list of
    inputs, or a dict of them by label. Without it, every choice of axes is made empty in turn, in each of
    `dtypes`; for a function those are the axes of the example `inputs`. Each case runs with each dict in
    `settings`, which holds an operator's parameters or the functions' keyword arguments.
    """
    import pandas as pd

    given = list(map(isolated, several("sides", sides)))
    settings = several("settings", {} if settings is None else settings)
    if not all(isinstance(setting, Mapping) for setting in settings):
        raise UlpscopeError("settings is a list of dicts of parameters, such as [{'axis': 0}, {'axis': 1}].")
    settings = [_Setting(op, given, params, setting, inputs) for setting in settings]
    _check_receivable(settings)
    spec = settings[0].spec
    labelled, names = _labelled(spec, cases, dtypes), side_names(list(map(spec.side, given)))
    if not 0 < (total := len(labelled) * len(settings)) <= MAX_CASES:
        raise UlpscopeError(
            f"behaviour takes from 1 to {MAX_CASES:,} cases. For many random ones, use sweep()."
        )

    rows, examples = [], defaultdict(list)
    others = [case for case, _ in labelled.values()]
    if spec.example and cases is not None:
        others.insert(0, spec.example.inputs)
    grid = itertools.product(labelled.items(), settings)
    for (label, (case, dtype)), setting in tracked(grid, total, spec.name, progress):
        prepared, first = setting.prepared(case, dtype, others), case.arrays[0]
        trial, answer = _trial(prepared, case)
        with ieee():
            magnitude = float(np.abs(widen(first)).max(initial=0))
        shared = {"case": label, "setting": _setting_text(setting.values), "dtype": dtype or first.dtype.name}
        shared |= {"size": first.size, "magnitude": magnitude, "exact": answer}
        title = ", ".join(filter(None, [label, shared["setting"]]))
        for index, name in enumerate(names):
            rows.append(shared | {"side": name} | _columns(prepared, case, trial, index))
            examples[name].append(SideCase(title, prepared, index, trial))
    return Behaviour(spec.name, pd.DataFrame(rows), dict(examples))
