"""A failure as a log states it, and what its figures do and do not show."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ulpscope._arrays.formats import DTYPES, FLOATS, Format, format_of, is_integer
from ulpscope._common.result import Message, Result, count, figure, percent, printable
from ulpscope._compare.comparison import DIAGNOSE

from . import standalone_text
from .wordings import SEQUELS

# The likely dtypes, each with the default (rtol, atol) of torch.testing.assert_close.
_LIKELY = {
    "float64": (1e-7, 1e-7),
    "float32": (1.3e-6, 1e-5),
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
}
# Two sound implementations can differ by this many epsilons.
_FEW_ROUNDINGS = 4
# Logs round their figures, so one counts as below a bound only under this share of it.
_CLEARLY = 0.99
# A printed value may be off by this much, which is NumPy's last digit in assertion messages.
_LAST_DIGIT = 1e-6
_ZERO = re.compile(r"(?<![\w.+-])[-+]?0\.0*+(?!\d)")
VALUE = re.compile(r"-?(?:[\d.]+(?:e[-+]\d+)?|nan|inf)")
_PROBLEMS = {
    "nan": "the sides have NaN in different places",
    "inf": "the sides have different infinities",
    "shape": "the shapes differ",
    "dtype": "the dtypes differ",
}


def uses_finite_differences(seen: Mapping[str, str]) -> bool:
    """Whether the message is from OpTest's, torch's or JAX's gradient check."""
    return "gradient" in seen or "tangent" in seen.get("jax", "")


@dataclass(frozen=True, repr=False)
class Failure(Result):
    """One failed comparison in a log. None means that the log does not say."""

    tool: str
    line: int
    test: str | None
    case: str | None  # PaddleAPITest's one-line call
    backward: bool  # gradients were compared
    problem: str  # "values", "nan", "inf", "shape" or "dtype"
    rtol: float | None
    atol: float | None
    mismatched: int | None
    total: int | None
    max_abs: float | None
    max_rel: float | None
    dtype: str | None  # what the operator ran in
    compared_dtype: str | None  # what the printed arrays are
    actual: str | None
    expected: str | None
    cut_short: bool  # the log stops in a number, which may have lost its end
    output: str | None = None  # the name of the tensor that was compared
    rmse: tuple[float, float] | None = None  # dynamo's distances of the result and the reference from float64
    _seen: Mapping[str, str] = field(default_factory=dict, compare=False)  # every capture, as printed

    def _message(self) -> Message:
        where = f"line {self.line} ({self.tool}{', gradient' if self.backward else ''})"
        rows = [(name, printable(text[:300]) + ("..." if text[300:] else "")) for name, text in self._rows()]
        answer, (advice, shell_advice) = f"{where}: {self._answer()}", self._advice()
        return Message(answer, rows, list(self._remarks()), advice, shell_advice=shell_advice)

    @property
    def _format(self) -> Format | None:
        return format_of(DTYPES[self.dtype]) if self.dtype and not is_integer(DTYPES[self.dtype]) else None

    @property
    def _divisor(self) -> str:
        """pytest.approx divides by the obtained value in a sequence, and by the expected one in a mapping."""
        return "a value" if self.tool == "pytest_approx" else "an expected value"

    @property
    def _is_bits(self) -> bool:
        return (self.dtype, self.compared_dtype) == ("bfloat16", "uint16")

    @property
    def _is_whole(self) -> bool:
        """NumPy and torch print a difference of floats with a point or an exponent."""
        return self.tool not in SEQUELS and self._seen.get("max_abs", "").isdigit()

    @property
    def _hides_zeros(self) -> bool:
        """NumPy leaves elements whose expected value is 0 out of the relative error."""
        by_numpy = "violations" in self._seen or "everywhere" in self._seen
        return by_numpy and self.total != 1 and (not self.expected or bool(_ZERO.search(self.expected)))

    @property
    def _failed_at_zero(self) -> bool:
        """Every element with a relative error is within rtol, so the ones that failed have none."""
        if not self._hides_zeros or self.max_rel is None:
            return False
        # Or the largest absolute error is more than that relative error of any printed value.
        printed = VALUE.findall((self.expected or "").partition("dtype")[0])
        sizes = [abs(float(x)) for x in printed if x.strip("-.") and x.count(".") < 2]
        beyond = bool(sizes) and (self.max_abs or 0) > 2 * self.max_rel * (max(sizes) + _LAST_DIGIT)
        return beyond or self.max_rel <= _CLEARLY * (self.rtol or 0)

    @property
    def _relative(self) -> float | None:
        """A relative error that can be put in ULPs: the largest, or else that of the one printed pair."""
        error = self.max_rel
        if error is None and float(self._seen.get("want", 0)) and "got" in self._seen:
            got, want = float(self._seen["got"]), float(self._seen["want"])
            error = abs(got - want) / abs(want)
        usable = self.problem == "values" and not self._is_whole and "order" not in self._seen
        usable = usable and "ulps" not in self._seen
        usable = usable and not self._failed_at_zero and (not self.dtype or self._format is not None)
        return error if usable and error and 0 < error < math.inf and not self._is_bits else None

    def _ulps(self, error: float, form: Format) -> str:
        if 2 * form.largest < (self.max_abs or 0) < math.inf:
            return "beyond the format's range"
        if self.max_abs and self.max_rel and 0 < self.max_abs / error < 2.0**form.emin:
            # The worst element is subnormal here, where the spacing stops shrinking.
            most = self.max_abs / 2.0**form.least
            return f"at most {figure(most)} ULP" if most >= 1 else "under 1 ULP, among the subnormals"
        low, high = figure(error / form.eps), figure(2 * error / form.eps)
        if "floored" in self._seen:
            return f"{low} ULP or more"
        return "under 1 ULP" if 2 * error / form.eps < _CLEARLY else f"{low} to {high} ULP"

    def _answer(self) -> str:
        seen, error, form = self._seen, self._relative, self._format
        if self.problem != "values":
            return _PROBLEMS[self.problem]
        if self.rmse:
            return standalone_text.rmse_answer(*self.rmse)
        what = "values are out of order" if "order" in seen else "values differ"
        if self.mismatched and self.total:
            what = f"{self.mismatched:,} of {self.total:,} {what}"
        elif self.mismatched and self.tool in SEQUELS:
            what = f"values differ in {count(self.mismatched, 'element')}"
        elif "share" in seen:
            what = f"{percent(min(float(seen['share']) / 100, 1))} of the {what}"
        if "ulps" in seen:
            return f"{what} by up to {figure(float(seen['ulps']))} ULP"
        if error:
            which = "the largest relative error" if self.max_rel else "the printed pair's error"
            if form:
                return f"{what}; {which} is {self._ulps(error, form)} in {self.dtype}"
            return f"{what}; {which} is {error:.2g}, in a dtype that the log does not give"
        if self.max_abs is None:
            return f"{what}; the log does not say by how much"
        if not math.isfinite(self.max_abs):
            return f"{what}, and {'a NaN' if math.isnan(self.max_abs) else 'an infinity'} is involved"
        return f"{what} by up to {self.max_abs:g}{' as integers' if self._is_whole else ''}"

    def _rows(self) -> Iterator[tuple[str, str]]:
        seen = self._seen
        errors = {"absolute": self.max_abs, "relative": self.max_rel}
        limits = [f"{name}={seen[name]}" for name in ("rtol", "atol") if name in seen]
        words = {"decimals": "{} decimals", "digits": "{} significant digits", "allowed": "{} ULP"}
        words["allowed_gap"] = "±{}" if (self.mismatched or 1) == 1 else "±{} at the first mismatch"
        words["places"] = "{} decimal places"
        limits += [text.format(seen[name]) for name, text in words.items() if name in seen]
        if "multiplier" in seen:
            limits.append(
                f"{float(seen['multiplier']):g} times the reference's RMSE, plus {float(seen['tol']) / 10:g}"
            )
        rows = {
            "test": self.test,
            "case": self.case,
            "output": self.output,
            "dtype": self.dtype if self.rmse else None,
            self.problem: seen.get("differ"),
            "pair": f"{seen['got']} and {seen['want']}" if "got" in seen and "want" in seen else None,
            "largest error": ", ".join(f"{x:.3g} {name}" for name, x in errors.items() if x is not None),
            "tolerance": ", ".join(limits) or ("equality" if "equal" in seen else None),
        }
        yield from ((name, text) for name, text in rows.items() if text)
        if (error := self._relative) and not self.dtype:
            for name, default in _LIKELY.items():
                is_default = self.tool == "torch" and (self.rtol, self.atol) == default
                hint = " (the tolerance is torch's default for this dtype)" if is_default else ""
                yield f"if {name}", self._ulps(error, FLOATS[name]) + hint

    def _remarks(self) -> Iterator[str]:
        seen, form = self._seen, self._format
        if "section" in seen:
            yield f"pytest lists this under {seen['section']}, so it did not fail the run"
        if "ends" in seen:
            yield f'the log stops at "{seen["ends"]}" with no line end, so that number may be cut short'
        if self.problem in ("nan", "inf"):
            rest = "" if self.tool in SEQUELS else ", and the other elements were not compared"
            yield f"no tolerance covers this{rest}"
        elif "shows_nan" in seen:
            yield "the printed values include NaN, which no tolerance covers"
        if self.problem != "values":
            return
        yield from standalone_text.remarks(self.tool, seen)
        if self.actual and self.expected:
            a, e = (VALUE.findall(text.partition("dtype")[0]) for text in (self.actual, self.expected))
            if a != e and sorted(a) == sorted(e):
                yield "both sides print the same values in another order, so look at sorting, ties or layout"
        yield from self._about_dtype()
        if error := self._relative:
            yield from self._about_size(error)
        elif self._failed_at_zero:
            yield "it failed where the expected value is 0: only atol applies there, and ULPs say little"
        elif self.max_rel == math.inf and self.max_abs != math.inf and "ulps" not in seen:
            yield f"{self._divisor} is 0, or too near it for a relative error, so the size in ULP is unknown"
        if form and self.rtol and 0 < self.rtol < form.eps and not self._is_whole:
            # Neighbouring numbers differ by between eps / 2 and eps of their size.
            demand = "equality" if self.rtol < form.eps / 2 else "equality, or 1 ULP for some values"
            beyond = "beyond atol " if self.atol else ""
            yield f"rtol is below {form.name}'s epsilon, {form.eps:.2g}, so {beyond}it demands {demand}"
        if "floored" in seen:
            yield "OpTest's figure understates the relative error of gradients near 0"
        if uses_finite_differences(seen):
            yield "the expected gradient is usually a finite difference, which has an error of its own"

    def _about_dtype(self) -> Iterator[str]:
        widens = self.tool in ("jax", "paddle_optest") or "bfloat16" in (self.case or "")
        if self.tool in SEQUELS:
            return
        if self._is_bits:
            yield "Paddle keeps bfloat16 as uint16 bits: these are differences of bit patterns, not of values"
        elif self.compared_dtype == "uint16":
            yield "if this is Paddle, uint16 holds bfloat16 bits, and these are differences of bit patterns"
        elif self.compared_dtype not in (None, self.dtype):
            yield f"the operator ran in {self.dtype}; its results were compared as {self.compared_dtype}"
        elif self.dtype and not self.compared_dtype and "declared" not in self._seen:
            yield f"{self.dtype} is the inputs' dtype; the log does not give the result's"
        elif self.compared_dtype == "float32" and widens and "declared" not in self._seen:
            yield "this harness widens bfloat16 to float32; if it did so here, divide the ULPs by 65,536"

    def _about_size(self, error: float) -> Iterator[str]:
        seen, form = self._seen, self._format
        if form and self.max_rel and error <= _FEW_ROUNDINGS * form.eps and "floored" not in seen:
            unless = "unless an expected value is 0, " if self._hides_zeros else ""
            yield f"{unless}that is a few roundings: two sound implementations can differ by as much"
        elif self.max_abs and self.max_rel and math.isfinite(self.max_abs):
            size = f"about {self.max_abs / error:.2g}"
            if self.total and self.total > 1 and seen.get("max_abs_at", "") != seen.get("max_rel_at"):
                sure = "are" if "max_rel_at" in seen else "may be"
                yield f"the largest absolute and relative errors {sure} at different elements"
                size = f"at most {size}"
            yield f"the worst relative error is at {self._divisor} of {size}"
            yield "if the terms behind that value are far larger, cancellation alone can explain the error"
        located = "max_abs_at" in seen and seen["max_abs_at"] == seen.get("max_rel_at")
        if form and form.emin > FLOATS["float32"].emin and self.max_rel and self.total != 1 and not located:
            yield f"if the worst element is below {2.0**form.emin:.2g}, it is subnormal and fewer ULP off"
        if "everywhere" in seen and (self.total or 2) > (self.mismatched or 0):
            yield "this NumPy takes its maxima over all elements, so the worst may be one that passed"
        elif self.mismatched and self.total and self.mismatched < self.total and self.max_rel and self.atol:
            yield "the maxima cover only the elements that failed"
        if self._hides_zeros:
            yield "NumPy's relative error leaves out expected values of 0, which may be further off"

    def _advice(self) -> tuple[str, str]:
        """The next step, and its wording for the command line if that differs."""
        if self.case:
            text = "Run `{}` to try this case again here."
            return text.format("us.diagnose_cases(LOG)"), text.format("ulpscope triage LOG --rerun")
        if self.problem in ("shape", "dtype"):
            return f"No values were compared. Check which {self.problem} the operator should give.", ""
        if self.tool == "dynamo":
            grad = ", grad=True" if self.backward else ""
            call = f"us.diagnose(torch.compile(FUNCTION), FUNCTION, INPUTS{grad})"
            return f"To see whether that is more than rounding, run `{call}` in Python.", ""
        if self.tool == "gradcheck":
            # It has no reference, and the function as its own `op` would make its backward pass the truth.
            call = "us.diagnose(FUNCTION, 'exact', INPUTS, grad='all')"
            return f"To judge the gradients, run `{call}` in Python, on what gradcheck was given.", ""
        text, (python, shell) = (
            "To see which side is wrong, save both results and the inputs, and run `{}`.",
            DIAGNOSE,
        )
        if self.backward:
            text = (
                "To judge the gradients, run `{}`. KERNEL is the forward function, or a backend's name. "
                "OP is an operator's name, or a reference that does not share KERNEL's backward pass."
            )
            python = "us.diagnose(KERNEL, 'exact', INPUTS, op=OP, grad='all')"
            shell = "ulpscope diagnose KERNEL --op OP --inputs INPUTS --grad all"
        return text.format(python), text.format(shell)
