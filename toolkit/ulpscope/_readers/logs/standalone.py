"""The message of a tool that shares no wording with another: a header, then lines of its own."""

import dataclasses
import math
import re
from dataclasses import dataclass, field

from ulpscope._arrays.formats import DTYPES, is_integer

from .block import ArrayText, Block
from .failure import VALUE, Failure
from .wordings import SEQUELS, Slot, Wording

# Polygraphy draws four histograms between its header and its verdict, and may print the arrays.
_POLYGRAPHY_REACH = 500
_EXPECTED = re.compile(r"expect|ref|gold|want", re.IGNORECASE)


def _printed_values(array: ArrayText) -> list[float]:
    """The elements of a real matrix that is printed whole."""
    body = array.text.rpartition("]")[0]
    if array.depth or "..." in body or "j" in body:
        return []
    try:
        return list(map(float, VALUE.findall(body)))
    except ValueError:
        return []


def _relative(got: float, want: float) -> float:
    return abs(got - want) / abs(want) if want else math.inf


@dataclass
class StandaloneBlock(Block):
    # googletest's expressions with their values, and Liger's pairs.
    operands: list[tuple[str, str]] = field(default_factory=list)
    pairs: list[tuple[str, str]] = field(default_factory=list)

    @property
    def tool(self) -> str:
        (tool,) = self.tools
        return tool

    @property
    def _is_over(self) -> bool:
        return "last" in self.seen or "failed" in self.seen

    def accepts(self, wording: Wording) -> bool:
        return False

    def follow(self, text: str) -> bool:
        if self._is_over:
            return False
        match = next(filter(None, (sequel.search(text) for sequel in SEQUELS[self.tool])), None)
        if not match:
            return False
        found = {name: each for name, each in match.groupdict().items() if each is not None}
        self.foreign = 0
        if "side" in found:
            # In fast mode, the whole Jacobians come second, and replace the projections.
            self.part = Slot.EXPECTED if found["side"].lower() == "numerical" else Slot.ACTUAL
            self.arrays[self.part] = ArrayText()
            if row := text[match.end() :].strip():
                self.arrays[self.part].add(row)
        elif "operand" in found:
            self.operands.append((found["operand"], found["value"]))
            if len(self.operands) == 3:
                self.seen |= {"atol": found["value"], "last": ""}
        elif "got" in found and "want" in found:
            self.pairs.append((found["got"], found["want"]))
        else:
            self.seen |= found
        return True

    def skip(self, text: str) -> bool:
        if self._is_over:
            return False
        if self.tool != "polygraphy":
            return super().skip(text)
        self.foreign += 1
        return self.foreign <= _POLYGRAPHY_REACH

    @property
    def is_failure(self) -> bool:
        """Polygraphy describes the outputs that pass too, and many programs print Liger's first line."""
        return {"polygraphy": "failed" in self.seen, "liger": bool(self.pairs)}.get(self.tool, True)

    def figures(self) -> int:
        return hash((super().figures(), self.seen.get("rmse"), self.seen.get("reference_rmse"), *self.pairs))

    def _derive(self) -> None:
        """Add the figures that follow from what was printed."""
        seen = self.seen
        total = math.prod(map(int, re.findall(r"\d+", seen.get("shape", ""))))
        if "shape" in seen and total < 2**63:
            seen["total"] = str(total)
        for name in seen.keys() & {"mismatched", "total", "max_abs", "ulps"}:
            seen[name] = seen[name].replace(",", "")
        if "complex_got" in seen and "complex_want" in seen:
            gap = complex(seen["complex_got"]) - complex(seen["complex_want"])
            seen["max_abs"] = str(math.hypot(gap.real, gap.imag))
        if "shapes" in seen:
            seen["problem"] = "shape"
        if len(self.operands) >= 2:
            # EXPECT_NEAR takes its sides in either order.
            sides = sorted(self.operands[:2], key=lambda operand: bool(_EXPECTED.search(operand[0])))
            seen["got"], seen["want"] = (value for _, value in sides)
        if self.pairs:
            self._derive_from_pairs()
        elif "got" in seen and "want" in seen:
            seen.setdefault("max_abs", str(abs(float(seen["got"]) - float(seen["want"]))))
        a, e = (_printed_values(self.arrays.get(part, ArrayText())) for part in (Slot.ACTUAL, Slot.EXPECTED))
        if a and len(a) == len(e):
            seen["total"] = str(len(a))
            gaps = [abs(x - y) for x, y in zip(a, e, strict=True)]
            if "max_abs" not in seen and any(gaps):
                seen["max_abs"] = "nan" if any(map(math.isnan, gaps)) else f"{max(gaps):.5g}"
                seen["from_digits"] = ""

    def _derive_from_pairs(self) -> None:
        seen, values = self.seen, [(float(got), float(want)) for got, want in self.pairs]
        odd = [pair for pair in values if not all(map(math.isfinite, pair))]
        worst = odd[0] if odd else max(values, key=lambda pair: _relative(*pair))
        seen["got"], seen["want"] = self.pairs[values.index(worst)]
        if odd:
            seen["problem"] = "nan" if any(map(math.isnan, worst)) else "inf"
        elif len(values) == int(seen["mismatched"]):
            seen["max_abs"] = str(max(abs(got - want) for got, want in values))
            seen["max_rel"] = str(_relative(*worst))
        else:
            seen["some_pairs"] = str(len(values))

    def failure(self) -> Failure:
        self._derive()
        seen, failure = self.seen, super().failure()
        if self.tool == "polygraphy" and seen.get("printed") in DTYPES:
            # An engine converts its outputs, so a float's dtype says little about what it ran in.
            dtype = seen["printed"] if is_integer(DTYPES[seen["printed"]]) else None
            return dataclasses.replace(failure, dtype=dtype, compared_dtype=seen["printed"])
        if self.tool == "dynamo":
            rmse = (float(seen["rmse"]), float(seen["reference_rmse"])) if "rmse" in seen else None
            return dataclasses.replace(failure, rmse=rmse, backward=seen.get("output", "").endswith(".grad"))
        # torch leaves out its default dtype, which a test may have changed.
        named = next((array.dtype for array in self.arrays.values() if array.dtype in DTYPES), None)
        seen["named_dtype"] = named or ""
        return dataclasses.replace(failure, dtype=named, compared_dtype=named)
