"""Naming a bug: the one edit of the reference that reproduces a kernel's result."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from ulpscope._arrays.blocks import blockwise, same_bits
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Array, format_of, widen
from ulpscope._common.errors import NoReference
from ulpscope._interpreters.edits import Change, Edits, Family, Kind
from ulpscope._interpreters.indexing_edits import unwritten_ends, wrong_reads
from ulpscope._interpreters.opacity import why_opaque
from ulpscope._interpreters.recording import record
from ulpscope._interpreters.tape import Tape
from ulpscope._interpreters.traits import Trait, traits_of
from ulpscope._references.formula import Formula
from ulpscope._references.sample import Part, part_of, repeating_axes
from ulpscope._sides.side import Inputs, Side

from .edit_evidence import UNEDITED, Evidence, errors, fresh_inputs, is_noise
from .terms import Edit

# Of a much larger case, the search uses about this many results, or this many rows: a row shares its errors.
_PART, _FEWEST_ROWS = 8192, 8
# The search computes about 500 edited references. This many elements in the steps of one keep it to seconds.
_MOST_ELEMENTS = 3e6
# Factors for the first input and for the others. Small inputs tell eps from a factor; large ones show clamps.
_SCALES = ((0.07, 1.0), (2.7, 1.0), (0.0043, 0.11))
# With fewer results than this, as from a loss, an edit could fit by chance, so more inputs are drawn.
_FEWEST_RESULTS = 16
# An edit is considered if it leaves at most this share of the squared residual, and only this many are.
_IMPROVED, _MOST_CONSIDERED = 0.97, 16
# A descent that tries more integers than this is not converging.
_MOST_INTEGERS = 40
# The unedited residual must be this many times the noise, and the edited residual.
_GAIN = 4.0
# At this gain no other explanation is likely, so the kernel may be this many times noisier than modelled.
_CLEAR_GAIN, _SLACK = 200.0, 4.0
# A narrowed value near a tie may round the other way in float32, and spoil up to this share of the results.
_FLIPPED = 0.05
# Edits are tied if their squared residuals are within this factor. More ties than these name nothing.
_TIED, _MOST_TIES = 1.1, 3
# Where a kernel rounds its steps, a wrong edit can absorb their bias and fit better by this factor too.
_BIAS = 2.0
# In units of noise, a difference below this means nothing.
_SAME = 0.02
# A fitted number that could as well be this many times smaller or larger is marked as rough.
_UNCERTAIN = 1.5


def find_edit(reference: Formula, side: Side, value: Array) -> Edit | None:
    """The edit of `reference` that gives `value`, which is the result of `side` on the same inputs."""
    inputs = reference.inputs
    if not value.size or any(x.dtype.kind == "c" for x in inputs.arrays) or value.dtype.name not in FLOATS:
        return None
    if why_opaque(reference.side, inputs):
        return None
    with ieee(), np.errstate(all="ignore"), contextlib.suppress(NoReference):
        in_float64 = None
        if value.itemsize < 4 and not why_opaque(side, inputs):  # its rounding could hide the bug
            with contextlib.suppress(NoReference):
                own = record(side, inputs, format_of(value.dtype), needs_steps=True)
                in_float64 = _EditSearch(reference, side, inputs, value, own)
        if in_float64:
            return in_float64.name_formula() or _EditSearch(reference, side, inputs, value).name_rounding()
        search = _EditSearch(reference, side, inputs, value)
        return search.name_formula() or search.name_rounding()
    return None


def find_edit_of(tape: Tape, side: Side, inputs: Inputs, value: Array) -> Edit | None:
    """The edit of the formula on `tape` that gives `value`."""
    with contextlib.suppress(NoReference):
        return _EditSearch(tape, side, inputs, value).name_formula()
    return None


def _rms(x: Array) -> float:
    return math.sqrt(np.mean(np.square(x)))


def _residual(runs: Sequence[Evidence], change: Change) -> Array:
    return np.concatenate([run.residual(change) for run in runs])


def _misfit(runs: Sequence[Evidence], change: Change) -> float:
    return _rms(_residual(runs, change)) ** 2


def _tie_limit(runs: Sequence[Evidence], best: Change) -> float:
    """The misfit up to which an edit is as good as `best`. Few results leave more to chance."""
    factor = _TIED + _FEWEST_RESULTS / sum(run.value.size for run in runs)
    return max(_misfit(runs, best), _SAME**2) * factor * (1 if _is_bitwise(runs, best) else _BIAS)


def _is_bitwise(runs: Sequence[Evidence], change: Change) -> bool:
    return sum(run.mismatches(change) for run in runs) <= _FLIPPED * sum(run.value.size for run in runs)


def _fit_real(runs: Sequence[Evidence], make: Callable[[float], Change], starts: Sequence[float]) -> float:
    """Gauss-Newton steps from the only start, shortened where they overshoot."""
    residual = _residual(runs, make(x := starts[0]))
    for _ in range(16):
        h = max(abs(x) * 1e-4, 1e-9)
        slope = (_residual(runs, make(x + h)) - residual) / h
        step = -np.sum(slope * residual) / np.sum(slope * slope)
        if not _rms(residual + step * slope) < 0.995 * _rms(residual):
            break
        tries = ((x + step * t, _residual(runs, make(x + step * t))) for t in (1, 0.3, 0.03))
        if not (better := next((each for each in tries if _rms(each[1]) < _rms(residual)), None)):
            break
        x, residual = better
    return float(x)


def _fit_integer(runs: Sequence[Evidence], make: Callable[[int], Change], starts: Sequence[float]) -> int:
    """A descent from the best start. With 0 nothing is edited."""
    misfit = functools.cache(lambda n: _misfit(runs, make(n)))
    best = min([0, *map(int, starts)], key=misfit)
    step = abs(best) // 2 + 1
    while best and step and misfit.cache_info().currsize < _MOST_INTEGERS:
        nearby = min((best, best - step, best + step), key=misfit)
        best, step = nearby, step // 2 if nearby == best else step
    return best


def _screened(runs: Sequence[Evidence], entry: Change | Family) -> tuple[float, float]:
    """The entry's least misfit, and the number with which a family has it."""
    if isinstance(entry, Change):
        return _misfit(runs, entry), 0
    x = (_fit_integer if entry.is_integer else _fit_real)(runs, entry.make, entry.starts)
    return _misfit(runs, entry.make(x)), x


def _finished(runs: Sequence[Evidence], entry: Change | Family, x: float) -> list[Change]:
    """A family's best members: the shortest decimal that fits, or the integers that may be tied."""
    if isinstance(entry, Change):
        return [entry]
    make = entry.make
    if entry.is_integer:
        n = _fit_integer(runs, make, [x, *entry.starts])
        # The starts are what tiles of the usual sizes give, and so the simpler description.
        return [*map(make, entry.starts), *(replace(make(n + d), kind=Kind.CONSTANT) for d in (0, -1, 1))]
    limit = _tie_limit(runs, make(x := _fit_real(runs, make, [x])))
    decimals = [float(f"{x:.{digits}g}") for digits in range(1, 10)]
    power_of_two = float(np.exp2(np.rint(np.log2(abs(x)))))
    x = next((n for n in (0.0, decimals[0], power_of_two, *decimals) if _misfit(runs, make(n)) <= limit), x)
    is_uncertain = x and any(_misfit(runs, make(x * _UNCERTAIN**k)) <= limit for k in (-1, 1))
    return [replace(make(x), condition=f"{make(x).condition} (roughly)") if is_uncertain else make(x)]


class _EditSearch:
    """Edits are screened on the given inputs, and then fitted and confirmed on fresh ones too."""

    def __init__(
        self, reference: Formula | Tape, side: Side, inputs: Inputs, value: Array, own: Tape | None = None
    ) -> None:
        """With `own`, the side's tape, its results are computed in float64."""
        form = format_of(value.dtype)
        # Even in float64, a function keeps the float32 roundings of its constants and tables.
        self.form = FLOATS["float32"] if own else form
        self.rerun = lambda x: own.result_on(x.arrays, {}) if own else side.run(x).value
        self.side, self.inputs, self.value = side, inputs, own.result_on(inputs.arrays, {}) if own else value
        is_large = max(value.size, *(x.size for x in inputs.arrays)) > 4 * _PART
        # A part is dense, and a strided input can add a step that copies it.
        recorded = inputs.dense() if is_large and not inputs.is_dense else inputs
        self.tape = self.whole_tape = (
            reference if isinstance(reference, Tape) else record(reference.side, recorded, form)
        )
        self.axes, self.part = {}, None
        if isinstance(reference, Formula) and is_large:
            if inputs.quantised:
                raise NoReference("a quantised input cannot be cut to a part")
            self.axes = dict(repeating_axes(reference))
            row = math.prod(n for axis, n in enumerate(value.shape) if axis not in self.axes)
            worst, most = self._worst(reference.base) if self.axes else (), max(_PART, _FEWEST_ROWS * row)
            for size in (most, most // _FEWEST_ROWS, 1):
                self.size = size
                self.part = self._part_with(worst)
                self.tape = record(reference.side, inputs.replaced(self.part.inputs(inputs.arrays)), form)
                if self.tape.elements <= _MOST_ELEMENTS or not self.axes:
                    break
            if [step.name for step in self.tape.steps] != [step.name for step in self.whole_tape.steps]:
                raise NoReference("its steps depend on the shape")
        if self.tape.elements > _MOST_ELEMENTS:
            raise NoReference("it is too large to edit")
        self.runs = [Evidence(self.tape, inputs, self.value, self.form, self.part)]
        self.edits = Edits(self.tape, self.runs[0].known)

    def _part_with(self, index: tuple[int, ...]) -> Part:
        return part_of([x.shape for x in self.inputs.arrays], self.value.shape, self.axes, self.size, [index])

    def _whole(self, change: Change) -> Array:
        arrays = change.read(self.inputs) if change.read else self.inputs.arrays
        predicted = self.whole_tape.result_on(arrays, change.steps)
        return np.where(*change.unwritten, predicted) if change.unwritten else predicted

    def _worst(self, predicted: Array) -> tuple[int, ...]:
        """The element of the whole result that `predicted` misses most."""
        typical = np.nanmean(np.abs(predicted.flat[:: predicted.size // _PART | 1]))
        worst = blockwise(
            lambda y, x: np.abs(errors(widen(y), x, np.abs(x) + typical)).astype("f4"), self.value, predicted
        ).argmax()
        return tuple(map(int, np.unravel_index(worst, self.value.shape)))

    def name_formula(self) -> Edit | None:
        misread = wrong_reads(self.inputs, [step.label for step in self.tape.steps])
        return self._name(itertools.chain(self.edits.of_formula(), unwritten_ends(self.value), misread))

    def name_rounding(self) -> Edit | None:
        return self._name(self.edits.of_rounding())

    def _name(self, table: Iterable[Change | Family]) -> Edit | None:
        given = self.runs[0]
        is_slight = self._is_noise(given, UNEDITED, given.unedited_noise, 0.5)
        if not given.mismatches(UNEDITED) or (is_slight and self.form.bits > 16):
            return None
        if self.value.size < _FEWEST_RESULTS and not self._draw():
            return None
        few = self.runs[: 1 + 2 // self.value.size]  # any constant fits one or two results
        screened = [(*_screened(few, entry), entry) for entry in table]
        ranked = sorted(misfit for misfit, _, _ in screened)[:_MOST_CONSIDERED]
        limit = min(ranked[-1], _GAIN**2 * max(ranked[0], 1), _IMPROVED * _misfit(few, UNEDITED))
        if not (considered := [(entry, x) for misfit, x, entry in screened if misfit <= limit]):
            return None
        if not self._draw():
            return None
        changes = [change for entry, x in considered for change in _finished(self.runs, entry, x)]
        if not (misfits := {change: _misfit(self.runs, change) for change in changes}):
            return None
        limit = _tie_limit(self.runs, min(changes, key=misfits.__getitem__))
        tied = self._distinct(sorted((x for x in changes if misfits[x] <= limit), key=lambda x: x.kind))
        if any(x.is_slight and x.kind != Kind.NARROWING for x in tied):
            return None
        tied = [x for x in tied if x.kind <= max(tied[0].kind, Kind.NAMED_CONSTANT)]
        if len(tied) > (_MOST_TIES if self.side.reruns else 1):
            return None
        if not (tied := list(filter(self._is_confirmed, tied))):
            return None
        places = [self.tape.steps[min(x.steps)].place if x.steps else "" for x in tied]
        condition = ", or ".join(dict.fromkeys(x.condition for x in tied))
        is_of_jump = any(Trait.JUMPS in traits_of("torch", self.tape.steps[i].name) for i in tied[0].steps)
        is_accumulator = all(x.is_accumulator for x in tied)
        return Edit(condition, places[0], tied[0].kind == Kind.NARROWING, is_of_jump, is_accumulator)

    def _draw(self) -> bool:
        """Run the kernel on fresh inputs, the first time. Return whether there are enough results."""
        if len(self.runs) == 1 and self.side.reruns:
            rng, given = np.random.default_rng(0), self.runs[0]
            count = max(len(_SCALES), _FEWEST_RESULTS // self.value.size)
            for scale, others in itertools.islice(itertools.cycle(_SCALES), count):
                inputs = fresh_inputs(self.inputs, scale * rng.uniform(0.8, 1.2), others, rng)
                if all(map(same_bits, inputs.arrays, self.inputs.arrays)):
                    continue  # the same inputs confirm nothing
                if (value := self.rerun(inputs)) is not None and value.shape == self.value.shape:
                    run = Evidence(self.tape, inputs, value, self.form, self.part)
                    # Inputs that leave the domain or the format's range say nothing about the given ones.
                    if np.isfinite(run.value).all() or not np.isfinite(given.value).all():
                        self.runs.append(run)
        is_rerun = len(self.runs) > 1 or not self.side.reruns
        return is_rerun and sum(run.value.size for run in self.runs) >= _FEWEST_RESULTS / 2

    def _distinct(self, changes: Sequence[Change]) -> list[Change]:
        """The first of each set of edits that are the same function."""
        kept: dict[Change, Array] = {}
        for change in changes:
            residual = _residual(self.runs, change)
            if all(_rms(residual - other) > _SAME for other in kept.values()):
                kept[change] = residual
        return list(kept)

    def _is_noise(self, run: Evidence, change: Change, noise: Array, slack: float) -> bool:
        sizes = np.sort(np.abs(errors(run.value, run.predicted(change), noise)), axis=None)
        if change.kind == Kind.NARROWING:
            sizes = sizes[: math.ceil(sizes.size * (1 - _FLIPPED))]
        return is_noise(sizes, slack)

    def _is_confirmed(self, change: Change) -> bool:
        runs = self.runs
        if _misfit(runs[:1], change) >= _IMPROVED * _misfit(runs[:1], UNEDITED):
            return False
        if self.axes:
            part = self._part_with(self._worst(self._whole(change)))
            runs = [*runs, Evidence(self.tape, self.inputs, self.value, self.form, part)]
        # With few results in each run, only all runs together are evidence.
        groups = [runs] if self.value.size < _FEWEST_RESULTS else [[run] for run in runs]
        gain = max(math.sqrt(_misfit(x, UNEDITED) / max(_misfit(x, change), 1)) for x in groups)
        for run in runs:
            noise = np.maximum(run.noise(change), run.unedited_noise)
            if not self._is_noise(run, change, noise, _SLACK if gain > _CLEAR_GAIN else 1):
                return False
        if gain >= _GAIN or change.is_slight:
            return gain >= _GAIN
        # A 16-bit kernel that rounds only once shows a smaller bug, by matching the edit bit for bit.
        before, after = (sum(run.mismatches(x) for run in runs) for x in (UNEDITED, change))
        return _is_bitwise(runs, change) and before >= _GAIN**2 * after + _FEWEST_RESULTS
