"""The controls that say what two finished results were computed from, and the verdict that follows."""

import ast
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ipywidgets as w

from ulpscope._common.errors import UlpscopeError, UlpscopeWarning
from ulpscope._common.result import Message
from ulpscope._common.text import Source
from ulpscope._compare.comparison import Comparison
from ulpscope._operators.lookup import CATALOGUE, DEFINED, find
from ulpscope._operators.operator import Operator
from ulpscope._readers.arrays import bits_doubt, maybe_bits, source_of
from ulpscope._sides.side import signature_of
from ulpscope._ui.cli.sides import side
from ulpscope._ui.compare_files import arrays_in
from ulpscope._verdict.diagnose import diagnose
from ulpscope._verdict.verdict import Verdict

from .panel import Controls, error_notice, notice, wrapping_row
from .sources import ENTRY, SourceBox, Uploading, arrived, nearby_files, notebook_value

# These are for `diagnose`. A function's other keywords are its own.
_NOT_PARAMETERS = ("grad", "sample")


def values_in(source: Source, dtype: str | None, shape: str | None = None) -> Any:
    """The array in a file, or its arrays by name if it has several."""
    found = arrays_in(source, dtype, shape)
    if dtype is None and (names := maybe_bits(found)):
        raise bits_doubt(source, names[0])
    return next(iter(found.values())) if isinstance(found, dict) and len(found) == 1 else found


def _keywords(text: str) -> dict[str, Any]:
    try:
        call = ast.parse(f"f({text})", mode="eval").body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and not call.args:
            found = {each.arg: ast.literal_eval(each.value) for each in call.keywords if each.arg}
            if len(found) == len(call.keywords):
                return found
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    raise UlpscopeError(f"Cannot read the parameters {text!r:.80}. Write them like axis=0, mode='nearest'.")


def _as_text(params: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in params.items())


def _input_names(op: Any) -> list[str]:
    if isinstance(op, Operator):
        forward = op.forward or op
        longest = max((each.inputs for each in (forward, *forward.variants)), key=len)
        return [*longest, "dy"] if op.forward else list(longest)
    signature = signature_of(getattr(op, "forward", op))
    found = signature.parameters.values() if signature else ()
    return [each.name for each in found if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]


def _check_count(op: Any, inputs: Any) -> None:
    """The operator's own refusal speaks of a tuple, which a panel has no place for."""
    if isinstance(op, Operator) and isinstance(inputs, tuple):
        forward = op.forward or op
        fewest = min((each.inputs for each in (forward, *forward.variants)), key=len)
        if len(inputs) < len(fewest):
            raise UlpscopeError(f"{op.name} also takes {fewest[len(inputs)]}. Give it as the next Input.")


class JudgingControls(Controls, w.VBox):
    """An operator or a function, its parameters, and one box per input with an empty one after them."""

    def __init__(self, changed: Callable[[], None], op: Any, inputs: Any, params: Mapping[str, Any]) -> None:
        self._changed, self._files = changed, nearby_files()
        # A function that was given in Python goes by a label, and its parameters need not be literals.
        label = op if isinstance(op, str) else f"{getattr(op, '__name__', getattr(op, 'name', 'op'))} (given)"
        self._given_op = {} if op is None or isinstance(op, str) else {label: op}
        self._given_params = {_as_text(params): dict(params)}
        hint = "A name in the catalogue, or your function's"
        self.op = w.Combobox(
            "" if op is None else label,
            description="Operator",
            placeholder=hint,
            options=[*CATALOGUE],
            **ENTRY,
        )
        hint = "Its defaults. Also takes precision='int8'"
        self.params = w.Text(_as_text(params), description="Parameters", placeholder=hint, **ENTRY)
        self.inputs: list[SourceBox] = []
        self._rows = wrapping_row()
        super().__init__([wrapping_row(self.op, self.params), self._rows])
        with self._setting_controls():
            self._add_input()
            for value in () if inputs is None else inputs if isinstance(inputs, tuple) else (inputs,):
                if isinstance(value, str | os.PathLike):
                    self.inputs[-1].box.value = os.fspath(value)
                else:
                    shape = "x".join(map(str, getattr(value, "shape", ())))
                    self.inputs[-1].hold(f"{shape} {type(value).__name__} (given)".strip(), value)
        for control in (self.op, self.params):
            control.observe(lambda _: changed(), "value")

    def _add_input(self) -> None:
        label, hint = f"Input {len(self.inputs) + 1}", "A file, or a variable of the notebook"
        box = w.Combobox(description=label, placeholder=hint, options=self._files, **ENTRY)
        self.inputs.append(SourceBox(box, self._input_changed))
        self._rows.children = self.inputs

    def _input_changed(self) -> None:
        if self.inputs[-1].box.value.strip():
            self._add_input()
        if not self._quiet:
            self._changed()

    def _filled(self) -> list[SourceBox]:
        return [each for each in self.inputs if each.box.value.strip()]

    def names(self) -> list[Any]:
        """The files and variables that a verdict may depend on."""
        op = self.op.value.strip()
        return [*(each.given() for each in self._filled()), *op.rpartition(":")[::2]]

    def is_begun(self) -> bool:
        return bool(self.op.value.strip() or self._filled())

    def missing(self) -> str:
        """The next step, unless there is all that a verdict needs."""
        steps = [] if self.op.value.strip() else ["name the Operator"]
        steps += [] if self._filled() else ["give each Input"]
        return (
            f"Two results cannot say which is wrong. For a verdict, {' and '.join(steps)}." if steps else ""
        )

    def _meant(self) -> tuple[Any, dict[str, Any], str]:
        """The operator or function with its parameters set, the keywords for `diagnose`, and its title."""
        name, text = self.op.value.strip(), self.params.value.strip()
        params = dict(self._given_params[text]) if text in self._given_params else _keywords(text)
        others = {key: params.pop(key) for key in _NOT_PARAMETERS if key in params}
        op = self._given_op.get(name, name)
        if isinstance(op, str) and ":" in op:
            op = side(op)
        elif isinstance(op, str) and op not in CATALOGUE | DEFINED and callable(notebook_value(op)):
            op = notebook_value(op)
        if "precision" in params and not (callable(op) and "precision" in _input_names(op)):
            others["precision"] = params.pop("precision")
        if callable(op):
            title = f"the function {name.removesuffix(' (given)')}" + (f", with {text}" if params else "")
            return functools.partial(op, **params) if params else op, others, title
        op = find(op, params | {"grad": others.pop("grad", None)})
        return op, others, f"the operator {op.name}" + (f", with {_as_text(op.params)}" if op.params else "")

    def _inputs(self, names: Sequence[str], dtype: str | None) -> tuple[Any, str]:
        """As `diagnose` takes them, and which input each is taken for."""
        found: list[tuple[str, Any]] = []
        for box in self._filled():
            value, label = arrived(box.given()), box.box.value.strip()[:60]
            if isinstance(value, str) and not os.path.lexists(value) and notebook_value(value) is not None:
                value = notebook_value(value)
            if isinstance(value, str | os.PathLike | Source):
                value = values_in(source_of(value), dtype)
            if isinstance(value, Mapping) and len(self._filled()) == 1 and set(value) & set(names):
                return value, f"{', '.join(value)} from {label}"
            if isinstance(value, Mapping | tuple):
                parts = value.items() if isinstance(value, Mapping) else enumerate(value)
                found += [(f"{label}[{key}]", part) for key, part in parts]
            else:
                found.append((label, value))
        roles = [f"{name} = " for name in names] + [""] * len(found)
        described = ", ".join(role + label for role, (label, _) in zip(roles, found, strict=False))
        return tuple(value for _, value in found), described

    def verdict(self, actual: Any, expected: Any, dtype: str | None = None) -> Verdict:
        """Its first note says what was taken to be meant, since a wrong guess would blame a sound side."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UlpscopeWarning)
            op, keywords, title = self._meant()
            inputs, described = self._inputs(_input_names(op), dtype)
            _check_count(op, inputs)
            verdict = diagnose(actual, expected, inputs, op, **keywords)
        notes = [str(each.message).rstrip(".") for each in caught if each.category is UlpscopeWarning]
        return dataclasses.replace(
            verdict, notes=(f"judged as {title}, on {described}", *notes, *verdict.notes)
        )


def no_verdict(error: Exception) -> str:
    """A notice in HTML, in place of the verdict."""
    if isinstance(error, Uploading):
        return notice(str(error))
    return error_notice(
        error.reworded("No verdict. {}".format) if isinstance(error, UlpscopeError) else error
    )


def beside(verdict: Verdict, message: Message, compared: Comparison) -> Message:
    """A comparison's message, with a remark where its outcome would seem to contradict the verdict."""
    if compared.ok and verdict.culprit in ("actual", "expected", "both"):
        remark = "the sides agree within this tolerance, so it does not catch the fault"
    elif compared.mismatched and verdict.culprit == "neither":
        remark = "both sides are sound, so this tolerance asks for more than sound results give"
    else:
        return message
    return message._replace(remarks=[*message.remarks, f"note: {remark}"])
