"""How far one result is from the truth, and whether rounding can account for that."""

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from ulpscope._arrays.convert import working_dtype
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Array, coarsest, format_of, is_integer, keep_bits, widen
from ulpscope._common.result import Message, Result, count, figure
from ulpscope._compare.ulp import nonfinite_mismatch
from ulpscope._references.noise import Noise, signed_error
from ulpscope._references.truth import Truth
from ulpscope._sides.side import Outcome

# A side is faulty once it scores this many times the limit for sound ones.
FAULT_FACTOR = 2.5
# Beside an exact zero, a count of ULPs is astronomical and says nothing.
MEANINGFUL_ULP = 1e18
_EXCUSES = {
    "non_unique": "it breaks an exact tie the other way, which is as valid",
    "ill_conditioned": "the result jumps within rounding of this input, and it lands on the other side",
}


@dataclass(frozen=True, repr=False, eq=False)
class Accuracy(Result):
    """One side against the exact result. A figure that was not measured is NaN."""

    side: str
    status: str = "ok"
    # "sound", "faulty" or "unclear"; `reason` says why it is unclear.
    grade: str = "unclear"
    reason: str = ""
    dtype: str = ""
    max_ulp: float = math.nan
    scale_ulp: float = math.nan
    max_abs: float = math.nan
    max_rel: float = math.nan
    misrounded: float = math.nan
    bias: float = math.nan
    nonfinite_mismatches: int = 0
    worst: tuple[int, ...] | None = None
    score: float = math.nan
    sound_score: float = math.nan
    sound_ulp: float = math.nan
    amplification: float = math.nan
    notes: tuple[str, ...] = ()
    _ulps: Array | None = None
    _decisive: Array | None = None
    # The elements that no sound algorithm gives, unless the operator has an excuse for them.
    _suspect: Array | None = None
    # Set where the result is wrong in a way that already names the cause.
    _kind: str = ""
    # Per element, the largest sound error.
    _allowed: Array | None = None
    # The format whose ULPs are counted; none for integers.
    _format: str = ""
    # A finer cause that is already known, as (name, evidence).
    _symptom: tuple[str, str] | None = None
    # The side's result in float64, where only that shows the fault.
    _wide: Array | None = None
    # In a sample, the arrays above hold only these indices of each axis.
    _places: tuple[Array, ...] = ()

    def _evidence(self, name_format: bool = False) -> str:
        # Where the reference is unknown, no error was found because none could be looked for.
        unmeasured = (
            self.grade == "unclear" and self.reason and not (self.max_ulp or self.nonfinite_mismatches)
        )
        if self._ulps is None or unmeasured:
            return self.reason or "not measured"
        parts = []
        if self.nonfinite_mismatches:
            parts.append(f"{self.nonfinite_mismatches:,} unmatched NaN or infinity")
        if math.isfinite(self.max_ulp) or not parts:
            unit = f"{f' {self._format}' * name_format} ULP" if self._format else ""
            amount = f"{figure(self.max_ulp)}{unit} from exact"
            parts.append(
                amount
                if self.max_ulp < MEANINGFUL_ULP
                else f"{self.max_abs:.2g} from exact in absolute terms"
            )
            if min(self.max_ulp, MEANINGFUL_ULP) > 8 * max(self.scale_ulp, 1):
                parts[-1] += f" ({figure(self.scale_ulp)} ULP at the output's scale)"
        if self.grade != "sound" and self.worst:
            there = self._ulps[tuple(map(np.searchsorted, self._places, self.worst)) or self.worst]
            lead = f"an unexplained {figure(there)}" if there < min(self.max_ulp, MEANINGFUL_ULP) else "worst"
            parts.append(f"{lead} at {list(self.worst)}")
        return ", ".join(parts) + (f"; {self.reason}" if self.reason else "")

    def _message(self) -> Message:
        return Message(f"{self.side} is {self.grade}: {self._evidence()}", remarks=self.notes)


def _grade(
    value: Array, noise: Noise, score: float, limit: float, unmatched: Array
) -> tuple[str, str, list[str]]:
    """The grade, the reason if that is "unclear", and notes."""
    plain = score > noise.base_limit and not noise.unrounded and noise.plain_score > score / 3
    notes = ["a plain evaluation order, such as a left-to-right sum, loses about as much here"] * plain
    if score > limit * FAULT_FACTOR:
        return "faulty", "", notes
    if score > limit:
        return (
            "unclear",
            "its error is more than sound algorithms show, but too small to prove a fault",
            notes,
        )
    if reason := noise.doubt(value, unmatched, limit):
        return "unclear", reason, notes
    if noise.truth.op.normwise_axes and noise.scores(value, noise.own).max(initial=0) > 10 * limit:
        notes.append("its small elements are accurate only relative to the largest of their matrix")
    return "sound", "", notes


def _held_by(values: Array, exact: Array) -> str:
    """A narrow format whose digits suffice for many different `values`, but not for the exact ones."""
    for name in ("bfloat16", "float16"):
        held = [keep_bits(x, FLOATS[name].precision) == x for x in (values, exact)]
        if held[0].all() and values.size >= 32 and held[1].mean() < 0.5:
            # Whole numbers and a few repeated values are short for other reasons.
            return name * bool(np.unique(values).size >= 16 and (values.real % 1).any())
    return ""


def _measure_floats(name: str, value: Array, truth: Truth, notes: list[str]) -> Accuracy:
    dtype = coarsest(value.dtype, working_dtype(tuple(truth.inputs)))
    assert dtype is not None
    reference = truth.rounded(dtype if truth.dtype.kind == "c" else format_of(dtype).dtype)
    for probes in truth.probes:
        noise = Noise(truth, reference, probes)
        scores = noise.scores(value)
        if (score := float(scores.max(initial=0))) <= noise.base_limit / 2:
            break
    limit = noise.limit(score)

    y, rounded = widen(value), widen(reference.value)
    unmatched = nonfinite_mismatch(y, rounded) & reference._decided
    finite = np.isfinite(y) & np.isfinite(rounded) & reference._decided
    signed = signed_error(value, reference, reference._unit)
    ulps = np.where(finite, np.abs(signed), np.where(unmatched, np.inf, 0.0))
    errors = np.where(finite, np.abs(signed_error(value, reference)), 0.0)
    outwards = np.asarray(signed * (np.conj(rounded) / noise.size)).real[finite & (rounded != 0)]
    # The elements that the grade rests on, and the largest error among them.
    decisive = scores > max(bar for bar in (-1, limit, limit * FAULT_FACTOR) if score > bar)
    worst = np.unravel_index(np.where(decisive, ulps, -1).argmax(), value.shape) if value.size else None
    grade, reason, remarks = _grade(value, noise, score, limit, unmatched)
    flushed = (y == 0) & (noise.size < 2.0 ** (noise.form.emin + 1))
    out_of_range = grade == "faulty" and ((unmatched | flushed)[decisive].all() or unmatched[worst])
    if out_of_range and (others := int((decisive & finite & ~flushed).sum())):
        remarks.append(
            f"besides, it is faulty at {count(others, 'finite element')}, which may have another cause"
        )
    elif grade == "faulty" and noise.form.precision > 11 and (short := _held_by(y[finite], rounded[finite])):
        remarks.append(f"all its values fit {short}, so they were probably held in such a format")
    return Accuracy(
        name,
        grade=grade,
        reason=reason,
        dtype=value.dtype.name,
        max_ulp=float(ulps.max(initial=0, where=finite)) if finite.any() or not unmatched.any() else math.inf,
        scale_ulp=float(
            np.abs(signed_error(value, reference, noise.largest_ulp)).max(initial=0, where=finite)
        ),
        max_abs=float(errors.max(initial=0)),
        max_rel=float(np.where(errors == 0, 0.0, errors / noise.size).max(initial=0)),
        misrounded=float(np.mean(ulps > 0.5)) if value.size else 0.0,
        bias=float(outwards.mean()) if outwards.size else 0.0,
        nonfinite_mismatches=int(unmatched.sum()),
        worst=None if worst is None else tuple(map(int, worst)),
        score=score,
        sound_score=limit,
        sound_ulp=math.nan
        if worst is None or noise.unrounded
        else float(limit * noise.level[worst] / reference._unit[worst]),
        amplification=float(noise.sensitivity.max(initial=0, where=noise.judged) / noise.largest_ulp),
        notes=(*notes, *remarks),
        _ulps=ulps,
        _decisive=decisive,
        _suspect=scores > limit,
        _allowed=np.zeros(value.shape)
        if noise.unrounded
        else np.where(noise.judged, limit * noise.level, np.inf),
        _kind="range" if out_of_range else "",
        _format=noise.form.name,
    )


def _measure_integers(name: str, value: Array, truth: Truth, notes: list[str]) -> Accuracy:
    """An integer result has no rounding to blame: it is exact, follows a convention, or is wrong."""
    results, modulus = [int(n) for n in value.ravel().tolist()], 2 ** (8 * value.itemsize)
    reference = truth.rounded(np.dtype(np.complex128 if truth.dtype.kind == "c" else np.float64))
    nearest, offsets = (
        reference.value.ravel().tolist(),
        (reference._offset * reference._unit).ravel().tolist(),
    )
    wholes = [None] * value.size if truth.dtype.kind == "c" else truth.integers()
    gaps: list[float] = []
    conventions = set()
    cuts = truth.op.truncates and (truth.op.inferred or all(is_integer(x.dtype) for x in truth.inputs))
    from_floats = not all(is_integer(x.dtype) for x in truth.inputs)
    low, high = (0, 1) if value.dtype == bool else (np.iinfo(value.dtype).min, np.iinfo(value.dtype).max)
    for got, whole, near, offset in zip(results, wholes, nearest, offsets, strict=True):
        if whole is not None:
            gaps.append(abs(got - whole) if whole.bit_length() < 1000 else math.inf)
            wraps = bool(whole) == got if value.dtype == bool else (got - whole) % modulus == 0
            wraps &= not truth.op.result
            clips = truth.op.inferred and got == min(max(whole, low), high)
            kind = f"it wraps around in {value.dtype}" if wraps else "it saturates" if clips else "wrong"
            if kind == "wrong" and truth.op.inferred and from_floats and not low <= whole <= high:
                kind = f"it casts a value that {value.dtype} cannot hold"
            conventions.add("" if got == whole else kind)
        elif isinstance(near, float) and math.isfinite(near):
            error = got - int(near) - (near - int(near)) - offset
            gaps.append(abs(error))
            # To nearest, down, or towards zero.
            cut = abs(error) <= 0.5 or (abs(error) < 1 and (error < 0 or near < 0))
            if value.dtype == bool:
                conventions.add("it casts the result to bool" if got and cuts else "wrong")
            else:
                conventions.add("it cuts the result to an integer" if cut and cuts else "wrong")
        else:
            gaps.append(math.inf)
            cast = truth.op.inferred and from_floats and reference.undecided == 0
            conventions.add("it casts a NaN or infinity to an integer" if cast else "unknown")
    ulps, size = np.array(gaps, float).reshape(value.shape), np.abs(reference.value)
    # A function's wrong integer need have nothing to do with types.
    typed = (
        conventions - {""}
        and not truth.op.is_unrounded
        and not (truth.op.inferred and "wrong" in conventions)
    )
    grade = "faulty" if "wrong" in conventions else "unclear" if "unknown" in conventions else "sound"
    return Accuracy(
        name,
        grade=grade,
        reason="the exact result is no real, finite number" if grade == "unclear" else "",
        dtype=value.dtype.name,
        max_ulp=float(ulps.max(initial=0)),
        scale_ulp=float(ulps.max(initial=0)),
        max_abs=float(ulps.max(initial=0)),
        max_rel=float(np.where(ulps == 0, 0.0, ulps / size).max(initial=0)),
        misrounded=float(np.mean(ulps > 0.5)) if value.size else 0.0,
        worst=tuple(map(int, np.unravel_index(ulps.argmax(), value.shape))) if value.size else None,
        notes=(*notes, *sorted(conventions - {"", "wrong", "unknown"})),
        _ulps=ulps,
        _suspect=(ulps > 0) & reference._decided,
        _kind="type_semantics" if typed else "",
    )


def _measured(name: str, value: Array, truth: Truth, notes: list[str]) -> Accuracy:
    return (_measure_integers if is_integer(value.dtype) else _measure_floats)(name, value, truth, notes)


def _excused(accuracy: Accuracy, value: Array, truth: Truth) -> Accuracy:
    """Grade again without the elements at which the result jumps, and either side of the jump is sound."""
    op, inputs = truth.op, list(map(widen, truth.inputs))
    assert accuracy._suspect is not None
    form = FLOATS[accuracy._format] if accuracy._format else truth.form
    settled, causes = value.copy(), Counter[str]()
    if (beyond := truth.jumps_to(value, accuracy._suspect)).any():
        causes["ill_conditioned"] = int(beyond.sum())
        settled[beyond] = truth.rounded().value[beyond]
    for index in map(tuple, np.argwhere(accuracy._suspect).tolist() if op.excuse else ()):
        got = widen(np.asarray(value[index])).item()
        if cause := op.excuse and op.excuse(index, got, *inputs, form=form, **op.params):
            causes[cause] += 1
            settled[index] = truth.rounded().value[index]
    if not causes:
        return accuracy
    rest = _measured(accuracy.side, settled, truth, [])
    grade, reason, kind = rest.grade, rest.reason, rest._kind
    if grade == "sound" and "undecided" in causes:
        grade, reason = "unclear", "it differs only where the exact result jumps, which proves nothing"
    elif grade == "sound":
        kind = max(causes)
    notes = [f"{_EXCUSES[cause]} ({count(n, 'element')})" for cause, n in causes.items() if cause in _EXCUSES]
    return dataclasses.replace(
        accuracy,
        grade=grade,
        reason=reason,
        score=rest.score,
        worst=rest.worst if rest.grade != "sound" else accuracy.worst,
        notes=(*accuracy.notes, *notes),
        _decisive=rest._decisive,
        _kind=kind,
    )


def fits(value: Array, shape: tuple[int, ...]) -> bool:
    """Whether it has that shape, but for axes of length 1."""
    return value.squeeze().shape == tuple(n for n in shape if n != 1)


def measure(name: str, outcome: Outcome, truth: Truth) -> Accuracy:
    """Judge one side's outcome on the inputs of `truth`."""
    value, notes = outcome.value, []
    if value is None:
        return Accuracy(
            name, outcome.status, reason=f"{outcome.status}: {outcome.reason}".removeprefix("ok: ")
        )
    if value.shape != truth.shape:
        shapes = f"its result has shape {value.shape}, but {truth.op.name} gives {truth.shape}"
        if not fits(value, truth.shape):
            return Accuracy(name, reason=f"{shapes}; check op= and its parameters", dtype=value.dtype.name)
        value, notes = value.reshape(truth.shape), [shapes]
    with ieee():
        accuracy = _measured(name, value, truth, notes)
        jumps = truth.op.excuse or truth.op.inferred
        return _excused(accuracy, value, truth) if jumps and accuracy.grade != "sound" else accuracy
