"""One failure's message, gathered phrase by phrase."""

import functools
import re
from dataclasses import dataclass, field

from ulpscope._arrays.formats import DTYPES, coarsest
from ulpscope._common.result import printable

from .failure import Failure, uses_finite_differences
from .wordings import SEQUELS, Slot, Wording

LONGEST_TEXT = 20_000  # of a case or a printed array
# How many unrecognised lines a message may hold: above its title, where NumPy prints the caller's own
# text, and elsewhere.
_MOST_ABOVE_TITLE, _MOST_CUSTOM, _MOST_FOREIGN = 3, 50, 12
_VALUES = r"(?:[-+\d\s.,\[\]ej]|nan|inf|True|False)"
_ARRAY = re.compile(
    rf"(?:array|tensor)\({_VALUES}+(?:shape=\([\d, ]*\),? ?)?(?:dtype=[\w.]+(?:\(\w+\))?)?\)",
    re.ASCII | re.IGNORECASE,
)
_ROW = re.compile(rf"(?:Expect|But Got)?{_VALUES}*+(?:$|shape=|dtype=|device=|\)| ?in class)", re.ASCII)
_DTYPE = re.compile(r"dtype=(?:torch\.|dtype\()?(\w{1,20})[,)\]]")
_FIGURES = ("rtol", "atol", "mismatched", "total", "max_abs", "max_rel", "share", "ulps")


@dataclass
class ArrayText:
    """A printed array, which may span many lines."""

    text: str = ""
    intact: bool = True
    depth: int = 0
    dtype: str | None = None

    def add(self, row: str) -> None:
        end = len(row)
        self.depth += row.count("(") - row.count(")")
        if self.depth <= 0:
            end = row.rfind(")") + 1
        elif row.endswith("...") or not row.endswith(","):
            self.intact = False
        if "dtype=" in row and (found := _DTYPE.search(row)):
            self.dtype = found[1]
        self.intact = self.intact and len(self.text) + end < LONGEST_TEXT
        self.text = f"{self.text} {row[:end]}".lstrip() if self.intact else ""

    def whole(self) -> str | None:
        text = self.text
        complete = self.depth == 0 and "..." not in text and text.count("[") == text.count("]")
        return text if complete and _ARRAY.fullmatch(text) else None


@dataclass
class Block:
    line: int
    test: str | None
    located: bool = False  # it starts behind "file.py:12:"
    seen: dict[str, str] = field(default_factory=dict)  # the captures of `wordings`, as printed
    tools: set[str] = field(default_factory=set)
    arrays: dict[int, ArrayText] = field(default_factory=dict)
    part: int = -1
    foreign: int = 0

    def accepts(self, wording: Wording) -> bool:
        if wording.part <= self.part or wording.tool in SEQUELS:
            return wording.tool == "tensorflow" and wording.part == self.part
        if wording.part <= Slot.TITLE:
            # A wrapper's header is directly above the message that it wraps.
            is_wrapped = (self.part, wording.tool) == (Slot.HEADER, "torch")
            return self.foreign <= (0 if is_wrapped else _MOST_ABOVE_TITLE)
        body = "torch" if "torch" in self.tools else "numpy" if self.part > Slot.COUNT else ""
        if wording.tool == "torch":
            return body == "torch" or not (body or "numpy" in self.tools)
        return not (wording.tool and body == "torch")

    def take(self, wording: Wording, match: re.Match[str], after: str) -> None:
        self.part, self.foreign = wording.part, 0
        self.tools.add(wording.tool)
        found = {name: text for name, text in match.groupdict().items() if text is not None}
        if wording.part in (Slot.ACTUAL, Slot.EXPECTED):
            array = self.arrays[wording.part] = ArrayText(dtype=found.get("printed"))
            if "value" in found:
                self.seen["got" if wording.part == Slot.ACTUAL else "want"] = found["value"]
            elif after.strip():
                array.add(after.strip())
            return
        self.seen |= found
        if wording.part == Slot.CASE:
            case = after.strip().removesuffix("...")
            if case.endswith(")") and case.count("(") == case.count(")") and len(case) <= LONGEST_TEXT:
                self.seen["case"] = case
        elif wording.part == Slot.SAMPLE:
            self.seen["sample"] = " ".join(set(_DTYPE.findall(after)) & DTYPES.keys())
        elif "special" in found:
            self.seen["problem"] = match[0][:3]
            if "values" in match[0]:
                self.seen["excerpt"] = ""  # NumPy then prints only the infinite elements
        elif "differ" in found or "attribute" in found:
            self.seen["problem"] = found.get("attribute") or match[0][1:6]
            self.seen.setdefault("differ", after[:200].rstrip("."))

    def follow(self, text: str) -> bool:
        """Takes a line that has a meaning only in this message."""
        return False

    @property
    def is_failure(self) -> bool:
        """assert_equal compares strings and containers in the words that it has for numbers."""
        return "items" not in self.seen or "want" in self.seen

    def skip(self, text: str) -> bool:
        """Takes a line with no phrase in it. False once the message must have ended."""
        array = self.arrays.get(self.part)
        is_row = bool(_ROW.match(text))
        if array and (array.depth > 0 or (array.intact and not array.text and text.startswith("tensor("))):
            if is_row or not array.depth:
                array.add(text)
                return True
            array.intact, array.text = False, ""
        elif is_row and "paddle_optest" in self.tools and "nan" in text:
            self.seen["shows_nan"] = ""
        # A custom message may print whole arrays between the header and the figures.
        if not (is_row and self.foreign and self.part <= Slot.DETAIL):
            self.foreign += 1
        return self.foreign <= (_MOST_CUSTOM if self.part == Slot.HEADER else _MOST_FOREIGN)

    def figures(self) -> int:
        """A hash that is equal for two printings of one failure."""
        texts = [array.text for array in self.arrays.values()]
        return hash((*map(self.seen.get, (*_FIGURES, "case", "problem", "got", "want")), *texts))

    def failure(self) -> Failure:
        seen = self.seen
        order = ("paddleapitest", "paddle_optest", "tensorflow", "torch", "jax", "numpy", *SEQUELS)
        tool = next((name for name in order if name in self.tools), "unknown")
        if tool == "numpy" and "jax" in seen:
            tool = "jax"
        sides = [self.arrays.get(part, ArrayText()) for part in (Slot.ACTUAL, Slot.EXPECTED)]
        actual, expected = (None if "excerpt" in seen else side.whole() for side in sides)
        compared = _coarsest(*(side.dtype for side in sides))
        if actual and expected and not any(side.dtype for side in sides) and "torch" not in self.tools:
            compared = _default_dtype(actual + expected)
        numbers = {n: float(seen[n]) if n in seen else None for n in ("rtol", "atol", "max_abs", "max_rel")}
        counts = {n: int(seen[n]) if n in seen else None for n in ("mismatched", "total")}
        return Failure(
            tool=tool,
            line=self.line,
            test=self.test,
            case=seen.get("case"),
            backward="backward" in seen.get("phase", "") or uses_finite_differences(seen),
            problem=seen.get("problem", "values"),
            **numbers,  # type: ignore[arg-type]
            **counts,  # type: ignore[arg-type]
            dtype=_working_dtype(compared, seen, tool),
            compared_dtype=compared,
            actual=actual,
            expected=expected,
            cut_short="ends" in seen,
            output=printable(seen.get("output", "")) or None,
            _seen=seen,
        )


@functools.lru_cache
def _coarsest(*names: str | None) -> str | None:
    known = [DTYPES[name] for name in names if name and name in DTYPES]
    return (coarsest(*known) or known[0]).name if known else None


def _default_dtype(printed: str) -> str | None:
    """NumPy names every dtype but its defaults. The default integer depends on the platform."""
    if "j" in printed:
        return "complex128"
    return "float64" if any(mark in printed for mark in (".", "nan", "inf")) else None


def _working_dtype(compared: str | None, seen: dict[str, str], tool: str) -> str | None:
    """The dtype that the operator ran in, which a harness may widen before it compares."""
    named = re.findall(r"\b(?:b?float|complex)\d\w{0,12}", seen.get("case") or seen.get("sample", ""))
    floats = set(named) & DTYPES.keys()
    given = seen.get("declared") or (floats.pop() if len(floats) == 1 else None)
    if tool.startswith("paddle") and "uint16" in (given, compared):
        return "bfloat16"
    if given in DTYPES and (compared is None or (given, compared) == ("bfloat16", "float32")):
        return given
    return compared
