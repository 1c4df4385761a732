"""The phrases that the tools print. Every repeat is bounded, so matching is linear in a line's length."""

import re
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

_REAL = r"(?>[-+]?(?:\d{1,320}(?:\.\d{0,320})?(?:[eE][-+]?\d{1,3})?|inf|nan))"
# A number that runs into "..." or a letter was cut short.
_NUMBER = rf"{_REAL}(?!\w|\.\.)"
_COUNT = r"\d{1,19}(?!\w|\.\.)"


class Slot(IntEnum):
    """The parts of a message in their printed order. One that comes again belongs to the next failure."""

    CASE = 0
    HEADER = 1
    TITLE = 2
    DETAIL = 3
    COUNT = 4
    ABSOLUTE = 5
    RELATIVE = 6
    ACTUAL = 7
    EXPECTED = 8
    SAMPLE = 9


class Wording(NamedTuple):
    part: Slot
    tool: str  # empty if several print it
    opens: bool  # distinctive enough to be a failure with no header above it
    pattern: re.Pattern[str]


_WORDINGS: dict[str, list[Wording]] = {}
# The tools whose messages share no part with another's, each with the lines that may follow its header.
# Such lines are too plain to mean anything elsewhere. A capture `last` or `failed` ends the message.
SEQUELS: dict[str, list[re.Pattern[str]]] = {}


def _pattern(text: str) -> str:
    """<x> captures a number and <#x> a count."""
    text = re.sub(r"(?<!P)<(#?)(\w+)>", lambda m: f"(?P<{m[2]}>{_COUNT if m[1] else _NUMBER})", text)
    return text.replace(" ", " {1,4}")


def _add(part: Slot, tool: str, starts: str, rest: str, opens: bool = True) -> None:
    """`starts` lists literal first words."""
    for start in starts.split("|"):
        pattern = re.compile(re.escape(start) + _pattern(rest), re.ASCII)
        _WORDINGS.setdefault(start, []).append(Wording(part, tool, opens, pattern))


def _standalone(tool: str, headers: dict[str, str], *sequels: str) -> None:
    for start, rest in headers.items():
        _add(Slot.HEADER, tool, start, rest)
    SEQUELS[tool] = [re.compile(_pattern(sequel), re.ASCII) for sequel in sequels]


def _torch_difference(figure: str, limit: str) -> str:
    index = rf"(?: at (?:index )?(?P<{figure}_at>\([\d,\s]{{0,400}}\)|\d{{1,19}}))?"
    return rf" difference: <{figure}>{index}(?: \(up to <{limit}> allowed)?"


_CALL = r"(?P<phase>[\w\s/|]{1,80}?)(?=paddle\.)"
_add(Slot.CASE, "paddleapitest", "[accuracy error]|[paddle_accuracy]", _CALL)

_add(Slot.HEADER, "numpy", "Not equal to tolerance", r" rtol=(?=\d|inf)(?:<rtol>(?:, atol=<atol>)?)?")
_add(Slot.HEADER, "numpy", "Arrays are", r" not almost equal to <#decimals> decimals")
_ULPS = r" up to <allowed> ULP(?: \(max \w{1,10} is <ulps>)?"
_add(Slot.HEADER, "numpy", "Arrays are", rf" not almost equal{_ULPS}")
_add(Slot.HEADER, "numpy", "Arrays are|X and Y are", r" not equal to <allowed> ULP(?: \(max is <ulps>)?")
_add(Slot.HEADER, "numpy", "Arrays are", r" not (?:(?P<equal>equal)|almost equal)\b(?! to| up)")
_add(Slot.HEADER, "numpy", "Arrays are", r" not (?P<order>strictly |less-)ordered")
_add(Slot.HEADER, "numpy", "Items are", r" not (?P<items>equal)(?: to <#digits> significant digits)?:")
_add(Slot.DETAIL, "numpy", "JVP|VJP|LIN", r" (?P<jax>tangent|cotangent projection|primal)", False)
_add(Slot.COUNT, "", "Mismatched elements:", r" (?!0)<#mismatched> /(?: <#total>)?")
_add(Slot.COUNT, "numpy", "(mismatch|Mismatch:", r" <share>%", False)
_add(Slot.COUNT, "numpy", "nan location|inf location|inf values", r" (?P<special>mismatch):", False)
_DIFFERING = r" (?P<differ>[\d\s(),L]{1,400}\)|\w{1,20}, \w{1,20}) mismatch\)"
_add(Slot.COUNT, "numpy", "(shapes|(dtypes", _DIFFERING, False)
_add(Slot.ABSOLUTE, "numpy", "Max absolute", r" difference (?P<violations>among) violations: <max_abs>")
_add(Slot.ABSOLUTE, "numpy", "Max absolute", r" difference: (?P<everywhere>)<max_abs>", False)
_add(Slot.RELATIVE, "numpy", "Max relative", r" difference(?: among violations)?: <max_rel>", False)
for _part, _name, _letter in ((Slot.ACTUAL, "ACTUAL:", "x:"), (Slot.EXPECTED, "DESIRED:", "y:")):
    _add(_part, "numpy", f"{_name}|{_letter}", r" (?=(?:masked_|Device)?[aA]rray\()", False)
    _add(_part, "numpy", _name, r" (?:np\.(?P<printed>\w{1,12})\()?<value>(?![-+j])", False)
    _add(_part, "", _name, r" \(shape=[^=]{1,400}=(?:torch|paddle)\.(?P<printed>\w{1,20})\)", False)

_SUBJECTS = "Tensor-likes|Tensors|Scalars|Quantized tensor-likes"
_add(Slot.TITLE, "torch", _SUBJECTS, r" are not (?:close|'?(?P<equal>equal)'?)!")
_add(Slot.TITLE, "torch", "Sparse", r" \w{3} \w{1,12} are not (?:close|(?P<equal>equal))!")
_add(Slot.TITLE, "torch", "Tensors|Scalars", r" failed to compare as equal!")
_ATTRIBUTE = r" attribute '(?P<attribute>shape|dtype)' do not match: (?=\w|\()"
_add(Slot.TITLE, "torch", "The values for", _ATTRIBUTE)
_FOUND = r"found <#mismatched> \S{10} \(out of <#total>"
_add(Slot.COUNT, "torch", "With rtol=", f"<rtol> and atol=<atol>, {_FOUND}")
_add(Slot.ABSOLUTE, "torch", "The greatest", r" difference was <max_abs>(?: \(<got> vs\. <want>\))?", False)
_ALLOWED = r"(?:, but the allowed difference with rtol=<rtol> and atol=<atol>)?"
_add(Slot.ABSOLUTE, "torch", "Comparing", f" <got> and <want> gives a difference of <max_abs>{_ALLOWED}")
_add(Slot.ABSOLUTE, "torch", "Greatest absolute", _torch_difference("max_abs", "atol"))
_add(Slot.ABSOLUTE, "torch", "Absolute", _torch_difference("max_abs", "atol"), False)
_add(Slot.RELATIVE, "torch", "Greatest relative|Relative", _torch_difference("max_rel", "rtol"), False)
_add(Slot.SAMPLE, "", "Caused by", r" (?:sample|reference) input", False)

_add(Slot.TITLE, "paddle_optest", ") has diff", r" at [A-Za-z]")
_VARIABLE = r" \S{1,60} [vV]ariable \S{1,200}"
_DECLARED = r"(?:\(shape: [\d\s(),L]{1,400}dtype: (?:<class\s'numpy\.)?(?P<declared>\w{1,20})(?:'>)?\) )?"
_GRADIENT = r"max (?P<gradient>gradient) diff(?: (?P<floored>)<max_rel>(?: over limit <rtol>)?)?"
_add(Slot.TITLE, "paddle_optest", "Gradient Check On", f"{_VARIABLE} {_DECLARED}{_GRADIENT}")

_add(Slot.DETAIL, "tensorflow", "not close|not equal", r" (?:where|lhs) = ", False)
_add(Slot.DETAIL, "tensorflow", "dtype = ", r"(?P<declared>\w{1,20}), shape = \(", False)

_SHAPE = r"(?P<shape>[\d,\s]{0,400})"
_RMSE = r" <rmse>, \(ref-fp64\): <reference_rmse> and shape=torch\.Size\(\[" + _SHAPE + r"\]\)"
_RMSE += r"(?:\. res\.dtype: torch\.(?P<declared>\w{1,20}), multiplier: <multiplier>, tol: <tol>)?"
_standalone(
    "dynamo",
    {"RMSE (res-fp64):": _RMSE, "Accuracy failed:": r" allclose not within tol=(?=<rtol>)<atol>"},
    r"Accuracy failed for key name (?P<output>\S{1,300})(?P<last>)",
)
_standalone(
    "gradcheck",
    {"Jacobian": r" (?:computed with forward mode )?mismatch for (?P<gradient>output) \d"},
    r"^(?P<side>[nN]umerical|[aA]nalytical):",
    r"^The max per-element difference \(slow mode\) is: <max_abs>(?P<last>)",
)
_EXCEEDS = r"Difference exceeds tolerance \(rel=<rtol>, abs=<atol>"
_MISSHAPEN = r"(?P<shapes>Will not compare outputs of different shapes)"
_VERDICT = rf" \| (?:Output: ['`](?P<output>[^'`]{{1,300}})['`] \| )?(?P<failed>{_EXCEEDS}|{_MISSHAPEN})"
_standalone(
    "polygraphy",
    {
        "Comparing": r" Output: '(?P<output>[^']{1,300})' \(dtype=(?:torch\.)?(?P<printed>\w{1,20}), "
        + r"shape=(?:torch\.Size\(\[|\()"
        + _SHAPE
        + r"[\])]",
        "FAILED": _VERDICT,
    },
    f"FAILED{_VERDICT}",
    r"(?P<last>PASSED) \| ",
    r"Tolerance: \[abs=<atol>, rel=<rtol>\] \| Checking (?P<statistic>\w{1,20}) error",
    r"Minimum Required Tolerance: (?:elemwise|max) error \| \[abs=<max_abs>\] OR \[rel=<max_rel>\]",
    r"Absolute Difference \| Stats: .{0,600}?, max=<max_abs>",
    r"Relative Difference \| Stats: .{0,600}?, max=<max_rel>",
    rf"(?P<failed>{_MISSHAPEN})",
)
_standalone(
    "googletest",
    {"The difference between": r" .{1,600}? is <max_abs>, (?:which exceeds .{1,300}?, )?where\b"},
    r"^(?P<operand>.{1,300}?) evaluates to <value>",
)
_standalone(
    "liger",
    {"Number of mismatched elements:": r" (?!0)<#mismatched>"},
    r"^Mismatch at index .{1,600}?\] = <got>, tensor2\[.{1,300}?\] = <want>",
)
_standalone(
    "unittest",
    {"within": r" (?:<#places> places|<atol> delta) \(<max_abs> difference\)(?P<last>)"},
)
_GROUPED = r"\d{1,3}(?:,\d{3}){0,6}"
_standalone(
    "ulpscope",
    {
        "not close": rf": (?P<mismatched>{_GROUPED}) of (?P<total>{_GROUPED}) elements? outside"
        r" (?:rtol=<rtol>, atol=<atol>|max_ulp=<#allowed>)"
    },
    r"^NaN or infinity\s{1,20}(?P<unmatched>[\d,]{1,30}) unmatched",
    rf"^largest gap\s{{1,20}}(?P<max_abs>{_GROUPED}|{_NUMBER}) absolute, <max_rel> relative, "
    rf"(?:(?P<ulps>{_GROUPED}) ULP)?(?P<last>)",
)
_COMPLEX = rf"(?:{_REAL}j|\({_REAL}(?=[-+]){_REAL}j\))"
_standalone(
    "pytest_approx",
    {"comparison failed": r"(?:\. Mismatched elements: <#mismatched> /(?: <#total>)?|(?<=^.{17})$)"},
    r"^Max absolute difference: (?!-)<max_abs>",
    r"^Max relative difference: (?!-)<max_rel>",
    r"^Obtained: <got>$",
    rf"^Obtained: (?P<complex_got>{_COMPLEX})$",
    rf"^Expected: (?P<complex_want>{_COMPLEX}) ± <allowed_gap> ∠ ±180°(?P<last>)$",
    r"^Expected: <want> ± <allowed_gap>(?P<last>)$",
    r"\| \S{1,60} ± <allowed_gap>(?P<last>)$",
)

# Literal first words let `re` skip most characters of a line without trying any pattern.
_STARTS = re.compile("|".join(map(re.escape, _WORDINGS)))
OPENERS = "|".join(re.escape(start) for start, each in _WORDINGS.items() if any(w.opens for w in each))


def phrases(text: str) -> Iterator[tuple[Wording, re.Match[str], str]]:
    """Each phrase in a line, with the text that follows it up to the next."""
    last, position = None, 0
    while start := _STARTS.search(text, position):
        position = start.end()
        for wording in _WORDINGS[start[0]]:
            if (match := wording.pattern.match(text, start.start())) and not _is_quoted(match):
                if last:
                    yield *last, text[last[1].end() : match.start()]
                last, position = (wording, match), match.end()
                break
    if last:
        yield *last, text[last[1].end() :]


def _is_quoted(match: re.Match[str]) -> bool:
    """A phrase alone in quotes is source code or a variable's value."""
    quote = match.string[match.start() - 1 : match.start()]
    return quote in ("'", '"') and match.string.startswith(quote, match.end())


def mentions_failure(text: str) -> bool:
    return any(wording.opens for wording, _, _ in phrases(text))
