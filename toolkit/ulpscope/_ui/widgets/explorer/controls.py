"""The explorer's controls: how Settings are shown, and what each entry does to them."""

import ast
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ulpscope._arrays.formats import DTYPES
from ulpscope._arrays.quantisation.precisions import PRECISIONS, as_precision
from ulpscope._common.errors import UlpscopeError, unknown
from ulpscope._common.result import percent
from ulpscope._experiments.grid.settings import Settings, is_literal
from ulpscope._operators.distributions import DISTRIBUTIONS, LIKE_EXAMPLE
from ulpscope._operators.lookup import CATALOGUE, find
from ulpscope._operators.operator import Operator
from ulpscope._sides.recording import as_recordings
from ulpscope._sides.resolve import IN_PROCESS, runnable
from ulpscope._verdict.operator_spec import OperatorSpec
from ulpscope._verdict.terms import ROLES

from .shapes import shape_boxes, with_shapes

_RATES = (0.05, 0.01, 1e-3, 1e-4)
_FORWARD, _OWN_FORMULA = "forward", "each side's own"
_USUAL_DTYPES = {"float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"}
_USUAL_DTYPES |= {"complex128", "int8", "int32", "int64", "uint8", "bool"}


@dataclass(frozen=True)
class Control:
    """`kind` is "text", "choice", "flag" or "several". `apply` gives the Settings for another value."""

    label: str
    kind: str
    value: Any
    apply: Callable[[Any], Settings]
    tip: str = ""
    # What can be chosen. For text, suggestions.
    options: Sequence[str] = ()
    placeholder: str = ""
    # The options that are folded away unless they are chosen.
    rare: Sequence[str] = ()


# Rows of controls by name.
Form = Sequence[Mapping[str, Control]]


def literal(text: str) -> Any:
    """A number, None, a truth value, a tuple or a word."""
    try:
        value = ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        value = text.strip() if text.strip().isidentifier() else ...
    if not is_literal(value := tuple(value) if isinstance(value, list) else value):
        raise UlpscopeError(f"Cannot read {text!r:.60}. Write a value such as 3, 1e-5, None or (2, 1).")
    return value


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) and value.isidentifier() else repr(value)


def _choice(
    label: str, tip: str, options: Mapping[str, Any], value: Any, apply: Callable[[Any], Settings]
) -> Control:
    def chosen(name: str) -> Settings:
        if name not in options:
            raise unknown(label.lower(), name, options)
        return apply(options[name])

    shown = next(name for name, each in options.items() if each is value or each == value)
    return Control(label, "choice", shown, chosen, tip, list(options))


def _named(sides: Sequence[Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for side in sides:
        if isinstance(side, str):
            found[side] = side
        elif not any(side is each for each in found.values()):
            name = getattr(side, "__name__", None) or getattr(side, "name", type(side).__name__)
            number = sum(each.startswith(f"{name} (yours") for each in found) + 1
            found[f"{name} (yours{f', #{number}' if number > 1 else ''})"] = side
    return found


def _sides(settings: Settings, origin: Settings) -> dict[str, Any]:
    """Those that were given go with the operator that they were given for."""
    if not isinstance(spec := settings.spec, OperatorSpec):
        return _named([*origin.sides, "exact"])
    given = origin.sides if settings.op.name == origin.op.name else ()
    own = [side for side in given if side not in (*IN_PROCESS, "exact")]
    return _named([*own, *runnable(spec.op), "exact"])


def _with_usable_sides(settings: Settings, origin: Settings) -> Settings:
    """Actual falls back on a framework, and Expected on a reference library."""
    usable, sides = list(_sides(settings, origin).values()), list(settings.sides)
    free = [side for side in usable if side in IN_PROCESS and side not in sides]
    for i, side in enumerate(sides):
        if side not in usable:
            sides[i] = free.pop(-i) if free else "exact"
    return dataclasses.replace(settings, sides=tuple(sides))


def _subject(s: Settings, origin: Settings) -> Iterator[tuple[str, Control]]:
    """What is computed, and by which sides."""

    def with_operator(name: str) -> Settings:
        op = origin.op if name == origin.op.name else find(name)
        shapes = origin.shapes if op is origin.op else op.shapes
        return _with_usable_sides(dataclasses.replace(s, op=op, params={}, grad=False, shapes=shapes), origin)

    def with_pass(grad: Any) -> Settings:
        return _with_usable_sides(dataclasses.replace(s, grad=grad), origin)

    def with_side(index: int, side: Any) -> Settings:
        return dataclasses.replace(s, sides=(*s.sides[:index], side, *s.sides[index + 1 :]))

    def with_precision(text: str) -> Settings:
        return dataclasses.replace(s, precision=as_precision(text.strip().strip("\"'") or None))

    passes: dict[str, Any] = {_FORWARD: False}
    if isinstance(s.op, Operator):
        names = {name: name for name in ([s.op.name] if s.example else [*CATALOGUE, origin.op.name])}
        yield "operator", _choice("Operator", "What both sides compute", names, s.op.name, with_operator)
        inputs = [*s.op.gradients, s.grad]
    else:
        functions = [each for each in (*origin.sides, origin.op) if callable(each)]
        meant, tip = {_OWN_FORMULA: None, **_named(functions)}, "The function that says what is meant: op="
        yield "definition", _choice("Definition", tip, meant, s.op, lambda op: dataclasses.replace(s, op=op))
        passes["all gradients"] = True
        inputs = [*(s.example.inputs.names if s.example else ()), origin.grad]
    passes |= {f"gradient for {name}": name for name in inputs if isinstance(name, str)}
    yield "pass", _choice("Pass", "The result, or its gradient for an input", passes, s.grad, with_pass)
    sides = _sides(s, origin)
    sides |= {side: side for side in s.sides if isinstance(side, str)}
    for i, tip in enumerate(("The side under test", "What the test compares it with")):
        yield ROLES[i], _choice(ROLES[i].title(), tip, sides, s.sides[i], functools.partial(with_side, i))
    tip = "The coarsest arithmetic that a side may use for its operands, such as tf32, mxfp4 or int4:32"
    text = s.precision.name if s.precision else ""
    yield (
        "precision",
        Control("Precision", "text", text, with_precision, tip, list(PRECISIONS), "the dtype's"),
    )


def _parameter(s: Settings, name: str) -> Control:
    def with_value(value: Any) -> Settings:
        return dataclasses.replace(s, params={**s.params, name: value})

    def with_text(text: str) -> Settings:
        if text.strip():
            return with_value(literal(text))
        return dataclasses.replace(s, params={k: v for k, v in s.params.items() if k != name})

    defaults, choices = s.parameters[name], s.op.choices.get(name, ()) if isinstance(s.op, Operator) else ()
    values, tip = [s.params[name]] if name in s.params else defaults, "A parameter. Empty for its default."
    if len(values) == 1 and all(isinstance(each, bool) for each in (*values, *defaults, *choices)):
        return Control(name, "flag", values[0], with_value, "A parameter")
    if choices and all(isinstance(each, str) for each in (*values, *choices)):
        return _choice(name, "A parameter", {v: v for v in (*choices, *values)}, values[0], with_value)
    text, placeholder = _as_text(values[0]) if len(values) == 1 else "", " or ".join(map(_as_text, defaults))
    return Control(name, "text", text, with_text, tip, list(map(_as_text, choices)), placeholder)


def _inputs(s: Settings, origin: Settings) -> Iterator[tuple[str, Control]]:
    """How inputs are drawn, and what a tolerance is fitted for."""

    def setter(field: str, read: Callable[[Any], Any] = lambda value: value) -> Callable[[Any], Settings]:
        return lambda value: dataclasses.replace(s, **{field: read(value)})

    def overlaid(text: str) -> Settings:
        paths = tuple(path.strip().strip("\"'") for path in text.split(";") if path.strip())
        return dataclasses.replace(
            s, recordings=(*origin.recordings, *as_recordings(paths)), recording_paths=paths
        )

    for i, (name, text) in enumerate(shape_boxes(s).items()):
        tip = "One per row of the grid, as in 5x5, 2x5x5. Empty, it follows the first input."
        control = Control(f"Shapes of {name}", "text", text, functools.partial(with_shapes, s, i), tip)
        yield f"shapes of {name}", control
    if not (s.example and callable(s.example.given)):
        kinds = {name: name for name in ([LIKE_EXAMPLE] if s.example else []) + list(DISTRIBUTIONS)}
        control = _choice("Distribution", "Of the inputs", kinds, s.distribution, setter("distribution"))
        yield "distribution", control
    scale = repr(s.scale).removesuffix(".0")
    yield "scale", Control("Scale", "text", scale, setter("scale", literal), "Multiplies the inputs")
    tip = "Random inputs per cell that are judged against the reference"
    yield "draws", Control("Draws", "text", str(s.draws), setter("draws", literal), tip)
    rates = {percent(rate): rate for rate in (*_RATES, origin.false_alarm)} | {
        percent(s.false_alarm): s.false_alarm
    }
    tip = "The share of sound runs that may fail"
    yield "false alarms", _choice("False alarms", tip, rates, s.false_alarm, setter("false_alarm"))
    tip = "Leave room for other sound evaluation orders"
    yield "portable", Control("Portable", "flag", s.portable, setter("portable", bool), tip)
    if not s.example:
        tip, paths = "Recordings to draw over the results, with ; between", "; ".join(s.recording_paths)
        yield "overlay", Control("Overlay", "text", paths, overlaid, tip, placeholder="a recording's path")


def form_of(settings: Settings, origin: Settings) -> Form:
    """`origin` is what the explorer was opened with."""

    def with_dtypes(dtypes: Sequence[str]) -> Settings:
        return dataclasses.replace(settings, dtypes=tuple(dtypes))

    parameters = {f"parameter {name}": _parameter(settings, name) for name in settings.parameters}
    tip, rare = "The grid's columns", [name for name in DTYPES if name not in _USUAL_DTYPES]
    dtypes = Control("Dtypes", "several", settings.dtypes, with_dtypes, tip, list(DTYPES), rare=rare)
    return [
        dict(_subject(settings, origin)) | parameters,
        dict(_inputs(settings, origin)),
        {"dtypes": dtypes},
    ]
