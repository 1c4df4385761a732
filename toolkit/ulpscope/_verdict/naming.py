"""Naming a bug: the one edit of the reference that reproduces a kernel's result."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ulpscope._arrays.convert import to_array
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Array, format_of, widen
from ulpscope._common.errors import NoReference
from ulpscope._interpreters.edits import Change, Edits, Family, Kind, misreadings
from ulpscope._interpreters.opacity import why_opaque
from ulpscope._interpreters.recording import record
from ulpscope._references.formula import Formula
from ulpscope._references.sample import part_of, repeating_axes
from ulpscope._sides.side import Inputs, Local, Side

from .edit_evidence import UNEDITED, Evidence, errors, fresh_inputs

# With more elements than this in an input or the result, the search uses about this many results.
_PART = 8192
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
# In units of noise, the root mean square and the worst error of a sound kernel. It was at most 1.4 and 7.
_SOUND_RMS, _SOUND_WORST = 2.0, 12.0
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


class Edit(NamedTuple):
    # It completes "actual matches expected if ...". Ties are listed with "or".
    condition: str
    # The reference's source line, or "".
    place: str
    # The edit only rounds something to a narrower format.
    is_narrowing: bool


def find_edit(reference: Side, side: Side, inputs: Inputs, value: Array) -> Edit | None:
    """The edit of `reference` that gives `value`, which is the result of `side` on `inputs`."""
    if not value.size or any(x.dtype.kind == "c" for x in inputs.arrays) or value.dtype.name not in FLOATS:
        return None
    if why_opaque(reference, inputs):
        return None
    with ieee(), np.errstate(all="ignore"), contextlib.suppress(NoReference):
        form, search = format_of(value.dtype), None
        if form.bits < 32 and not why_opaque(side, inputs):
            with contextlib.suppress(NoReference):
                own = record(side, inputs, form)

                def in_float64(x: Inputs) -> Array:
                    return np.asarray(own.run(x.arrays, {}, keep=False)[own.result])

                search = _Search(reference, side, inputs, value, in_float64)
        if search and (edit := search.name_formula()):
            return edit
        is_formula_judged, search = search is not None, _Search(reference, side, inputs, value)
        return (None if is_formula_judged else search.name_formula()) or search.name_rounding()
    return None


def _rms(x: Array) -> float:
    return math.sqrt(np.mean(np.square(x)))


def _residual(runs: Sequence[Evidence], change: Change) -> Array:
    return np.concatenate([run.residual(change) for run in runs])


def _misfit(runs: Sequence[Evidence], change: Change) -> float:
    return _rms(_residual(runs, change)) ** 2


def _tie_limit(runs: Sequence[Evidence], best: float) -> float:
    """Few results leave more to chance. A misfit far below the noise says nothing more."""
    return max(best, 1e-3) * (_TIED + 16 / sum(run.value.size for run in runs))


def _is_bitwise(runs: Sequence[Evidence], change: Change) -> bool:
    return sum(run.mismatches(change) for run in runs) <= _FLIPPED * sum(run.value.size for run in runs)


def _fit_real(runs: Sequence[Evidence], make: Callable[[float], Change], x: float) -> float:
    """Gauss-Newton steps, shortened where they overshoot."""
    residual = _residual(runs, make(x))
    for _ in range(16):
        h = max(abs(x) * 1e-4, 1e-9)
        slope = (_residual(runs, make(x + h)) - residual) / h
        step = -(slope @ residual) / (slope @ slope)
        if not _rms(residual + step * slope) < 0.995 * _rms(residual):
            break
        tries = ((x + step * t, _residual(runs, make(x + step * t))) for t in (1, 0.3, 0.03))
        if not (better := next((each for each in tries if _rms(each[1]) < _rms(residual)), None)):
            break
        x, residual = better
    return float(x)


def _shortest(runs: Sequence[Evidence], make: Callable[[float], Change], x: float) -> float:
    limit = _tie_limit(runs, _misfit(runs, make(x)))
    decimals = [0.0, *(float(f"{x:.{digits}g}") for digits in range(1, 10))]
    return next((each for each in decimals if _misfit(runs, make(each)) <= limit), x)


def _fit_integer(runs: Sequence[Evidence], family: Family, unedited: float) -> Iterator[Change]:
    """The best number, by descent from the best start. That start and the neighbours may be tied with it."""
    misfits = {0: unedited}

    def misfit(n: int) -> float:
        return misfits[n] if n in misfits else misfits.setdefault(n, _misfit(runs, family.make(n)))

    start = best = min([0, *map(int, family.starts)], key=misfit)
    step = abs(best) // 2 + 1
    while best and step and len(misfits) < _MOST_INTEGERS:
        nearby = min((best, best - step, best + step), key=misfit)
        best, step = nearby, step // 2 if nearby == best else step
    for n in dict.fromkeys((start, best, best - 1, best + 1)):
        if n and best:
            yield family.make(n) if n == start else replace(family.make(n), kind=Kind.CONSTANT)


def _read_as_dense(side: Side, i: int, keeps_offset: bool, inputs: Inputs) -> list[Array]:
    """The inputs, with one of them read through its pointer alone. Raises if that is past its storage."""
    x, arrays = (side.arguments(inputs) if isinstance(side, Local) else inputs.given)[i], list(inputs.arrays)
    if isinstance(x, np.ndarray):
        if np.lib.array_utils.byte_bounds(x)[1] < x.ctypes.data + x.nbytes:
            raise NoReference("a dense array would end past its memory")
        arrays[i] = np.lib.stride_tricks.as_strided(x, (x.size,), (x.itemsize,)).reshape(x.shape).copy()
    elif keeps_offset:
        arrays[i] = to_array(x.as_strided((x.numel(),), (1,))).reshape(x.shape)
    else:
        arrays[i] = to_array(x.as_strided(x.shape, x.stride(), 0))
    return arrays


def _read_wrongly(i: int, misread: Callable[[Array], Array], inputs: Inputs) -> list[Array]:
    return [misread(x) if j == i else x for j, x in enumerate(inputs.arrays)]


def _read_swapped(i: int, j: int, inputs: Inputs) -> list[Array]:
    return [inputs.arrays[{i: j, j: i}.get(k, k)] for k in range(len(inputs.arrays))]


def _input_edits(side: Side, inputs: Inputs, names: Sequence[str]) -> Iterator[Change]:
    for i, (given, x, name) in enumerate(zip(inputs.given, inputs.arrays, names, strict=False)):
        if not x.flags.c_contiguous:
            text = f"{name}'s rows were dense" if x.ndim > 1 else f"{name}'s elements were adjacent"
            yield Change(text, read=partial(_read_as_dense, side, i, True))
        if hasattr(given, "storage_offset") and given.storage_offset():
            yield Change(f"{name}'s storage offset is ignored", read=partial(_read_as_dense, side, i, False))
    for i, (x, name) in enumerate(zip(inputs.arrays, names, strict=False)):
        for text, misread in misreadings(x, name):
            yield Change(text, read=partial(_read_wrongly, i, misread))
    for (i, a), (j, b) in itertools.combinations(enumerate(inputs.arrays), 2):
        if (a.shape, a.dtype) == (b.shape, b.dtype):
            yield Change(f"{names[i]} and {names[j]} are swapped", read=partial(_read_swapped, i, j))


def _unwritten(value: Array) -> Iterator[Change]:
    """A result that ends in one repeated value may not have been written there."""
    fill = float(value.flat[-1])
    is_filled = np.isnan(value) if math.isnan(fill) else value == value.flat[-1]
    for axis, n in (*enumerate(value.shape), (None, value.size)):
        slabs = is_filled.ravel() if axis is None else np.moveaxis(is_filled, axis, 0).reshape(n, -1).all(1)
        if (count := int(slabs[::-1].argmin())) and (count > 1 or n < value.size or fill == 0):
            shape = [n if each == axis else 1 for each in range(value.ndim)]
            tail = (np.arange(n) >= n - count).reshape(value.shape if axis is None else shape)
            what = "elements" if axis is None or value.ndim == 1 else f"indices along axis {axis}"
            text = f"the result's last {count} of {n} {what} are not written, and hold {fill:g}"
            yield Change(text, unwritten=(np.broadcast_to(tail, value.shape), fill))


class _Search:
    """Edits are screened on the given inputs, and then fitted and confirmed on fresh ones too."""

    def __init__(
        self, reference: Side, side: Side, inputs: Inputs, value: Array, in_float64: Any = None
    ) -> None:
        form = format_of(value.dtype)
        # Even in float64, a function keeps the float32 roundings of its constants and tables.
        self.form = FLOATS["float32"] if in_float64 else form
        self.rerun = in_float64 or (lambda x: side.run(x).value)
        self.side, self.inputs, self.value = side, inputs, in_float64(inputs) if in_float64 else value
        self.tape = self.whole_tape = record(reference, inputs, form)
        self.axes, self.part = {}, None
        largest = max(value.size, *(x.size for x in inputs.arrays))
        if largest > 4 * _PART:
            self.axes = dict(repeating_axes(Formula(reference, inputs, value)))
            self.part = self._part_with_worst(UNEDITED)
            self.tape = record(reference, inputs.replaced(self.part.inputs(inputs.arrays)), form)
            if [step.name for step in self.tape.steps] != [step.name for step in self.whole_tape.steps]:
                raise NoReference("its steps depend on the shape")
        if self.tape.elements > _MOST_ELEMENTS:
            raise NoReference("it is too large to edit")
        self.runs = [Evidence(self.tape, inputs, self.value, self.form, self.part)]
        self.edits = Edits(self.tape, self.runs[0].known)

    def _part_with_worst(self, change: Change) -> Any:
        """A part of the result that holds the element which the edited reference misses most."""
        arrays = change.read(self.inputs) if change.read else self.inputs.arrays
        predicted = self.whole_tape.run(arrays, change.steps, keep=False)[self.whole_tape.result]
        if change.unwritten:
            predicted = np.where(*change.unwritten, predicted)
        unit = np.abs(predicted)
        unit += np.nanmean(unit)
        worst = np.unravel_index(
            np.abs(errors(widen(self.value), predicted, unit)).argmax(), self.value.shape
        )
        return part_of([x.shape for x in arrays], self.value.shape, self.axes, _PART, [worst])

    def name_formula(self) -> Edit | None:
        names = [step.label for step in self.tape.steps]
        outer = itertools.chain(_unwritten(self.value), _input_edits(self.side, self.inputs, names))
        return self._name(itertools.chain(self.edits.of_formula(), outer))

    def name_rounding(self) -> Edit | None:
        return self._name(self.edits.of_rounding())

    def _name(self, table: Iterable[Change | Family]) -> Edit | None:
        given = self.runs[0]
        is_noise = self._is_noise(given, UNEDITED, given.unedited_noise, 0.5)
        if not given.mismatches(UNEDITED) or (is_noise and self.form.bits > 16):
            return None
        if self.value.size < _FEWEST_RESULTS and not self._draw():
            return None
        considered = list(self._screened(table))
        if not considered or not self._draw():
            return None
        ranked = sorted(misfit for misfit, _ in considered)[:_MOST_CONSIDERED]
        limit = min(ranked[-1], _GAIN**2 * max(ranked[0], 1))
        changes = [finish() for misfit, finish in considered if misfit <= limit]
        misfits = {change: _misfit(self.runs, change) for change in changes}
        best = min(changes, key=misfits.__getitem__)
        limit = _tie_limit(self.runs, misfits[best]) * (1 if _is_bitwise(self.runs, best) else _BIAS)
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
        return Edit(condition, places[0], tied[0].kind == Kind.NARROWING)

    def _screened(self, table: Iterable[Change | Family]) -> Iterator[tuple[float, Callable[[], Change]]]:
        """For each edit that helps on the given inputs, its misfit and a function that finishes its fit."""
        runs = self.runs[: 1 + 2 // self.value.size]  # any constant fits one or two results
        unedited = _misfit(runs, UNEDITED)

        def finished(make: Callable[[float], Change], x: float) -> Change:
            return make(_shortest(self.runs, make, _fit_real(self.runs, make, x)))

        for entry in table:
            if isinstance(entry, Change):
                found: list[tuple[Change, Any]] = [(entry, None)]
            elif entry.is_integer:
                found = [(change, None) for change in _fit_integer(runs, entry, unedited)]
            else:
                x = _fit_real(runs, entry.make, entry.starts[0])
                found = [(entry.make(x), partial(finished, entry.make, x))]
            for change, finish in found:
                if (misfit := _misfit(runs, change)) < _IMPROVED * unedited:
                    yield misfit, finish or partial(lambda x: x, change)

    def _draw(self) -> bool:
        """Run the kernel on fresh inputs, the first time. Return whether there are enough results."""
        if len(self.runs) == 1 and self.side.reruns:
            rng, given = np.random.default_rng(0), self.runs[0]
            count = max(len(_SCALES), _FEWEST_RESULTS // self.value.size)
            for scale, others in itertools.islice(itertools.cycle(_SCALES), count):
                inputs = fresh_inputs(self.inputs, scale * rng.uniform(0.8, 1.2), others, rng)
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
            if all(_rms(residual - other) > 0.01 for other in kept.values()):
                kept[change] = residual
        return list(kept)

    def _is_noise(self, run: Evidence, change: Change, noise: Array, slack: float) -> bool:
        sizes = np.sort(np.abs(errors(run.value, run.predicted(change), noise)), axis=None)
        if change.kind == Kind.NARROWING:
            sizes = sizes[: math.ceil(sizes.size * (1 - _FLIPPED))]
        limit = _SOUND_RMS + _SOUND_WORST / sizes.size
        return bool(_rms(sizes) <= slack * limit and sizes[-1] <= slack * _SOUND_WORST)

    def _is_confirmed(self, change: Change) -> bool:
        runs = self.runs
        if _misfit(runs[:1], change) >= _IMPROVED * _misfit(runs[:1], UNEDITED):
            return False
        if self.axes:
            runs = [
                *runs,
                Evidence(self.tape, self.inputs, self.value, self.form, self._part_with_worst(change)),
            ]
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
