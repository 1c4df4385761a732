"""What the first run of a trace showed, and the experiments that rerun it."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from ulpscope._common.errors import UlpscopeError
from ulpscope._interpreters.torch.places import StepKey
from ulpscope._interpreters.torch.runs import Subject
from ulpscope._interpreters.torch.shadows import is_float
from ulpscope._verdict.thresholds import FAULT_FACTOR

from . import thresholds as limits
from .recorder import INPUTS, Recorder, Row
from .scores import MISMATCH, Gap, Scores, Yardstick, gap, name_of, sound_score, unit, worst_of
from .widening import Perturbation, Widened

# A function's results, by label.
Tensors = dict[str, Any]


def _floats(dtypes: Iterable[Any]) -> list[Any]:
    return [each.to_real() for each in dtypes if each and (each.is_floating_point or each.is_complex)]


def _working_dtype(subject: Subject, run: Recorder) -> Any:
    """The coarsest format that the caller has evidently chosen. Rounding to it is ordinary."""
    inputs = sorted(filter(is_float, subject.inputs), key=torch.Tensor.numel)[-1:]
    weights = sorted(run.weights, key=run.weights.__getitem__)[-1:]
    # Autocast around every module is a choice, and autocast around one of them may be a slip.
    autocast = [*subject.autocast.values(), *(run.autocasts if len(run.autocasts) == 1 else ())]
    chosen = _floats([*(x.dtype for x in inputs), *weights, *run.dtypes[:1], *autocast])
    made = _floats(row.dtype for row in run.rows)
    return max(chosen, key=unit) if chosen else min(made, key=unit, default=None)


def _first_run(subject: Subject) -> tuple[Recorder, Tensors]:
    try:
        return (run := Recorder(subject)), subject.run(run)
    except UlpscopeError:
        raise
    except Exception as error:
        if "not require grad" in str(error) and not subject.differentiates:
            subject.differentiates = True
            return _first_run(subject)
        text = f"{subject.name.capitalize()} raised {type(error).__name__}: {error}"
        if isinstance(error, TypeError) and "argument" in str(error):
            text += ". A list or a dict is unpacked into arguments; (inputs,) passes it whole."
        raise UlpscopeError(text) from error


class TracedRun:
    def __init__(self, subject: Subject) -> None:
        (run, self.outputs), who = _first_run(subject), subject.name.capitalize()
        if not self.outputs:
            raise UlpscopeError(f"{who} returns no tensor or number, so it has no final error to explain.")
        if (dtype := _working_dtype(subject, run)) is None or not run.rows:
            raise UlpscopeError(f"{who} ran no floating-point torch operation. trace() follows only those.")
        self.subject, self.rows, self.dtypes, self.outside = subject, run.rows, run.dtypes, run.outside
        # The steps that give the result, those whose values Python sees too, and all that lead to either.
        self.ends, self.exits = run.ends, {*run.ends, *run.exits}
        self.reaching = self.ancestors(self.exits)
        self.dtype, self.format, self.unit = dtype, name_of(dtype), unit(dtype)
        # In roundings: what a sound algorithm stays within, and what proves a fault.
        self.limit = sound_score(dtype)
        self.fault = FAULT_FACTOR * self.limit
        self.sound_error = self.limit * self.unit
        self.promoted, self.fork = run.unrounded, run.fork
        self.diverges = "" if run.fork is None else self._follow_fork(run.reshaped)
        self.holds_nan = any(x.isnan().any() for x in self.outputs.values())
        self.final = self.error_of(self.outputs)
        # The largest share of an integer result that differs in the promoted run.
        integers = (each for each in self._paired(self.outputs, self.promoted) if not is_float(each[0]))
        self.flips = max((gap(*each).overall for each in integers), default=0.0)
        self._autocast = any([*subject.autocast.values(), *run.autocasts])

    def _paired(self, got: Tensors, want: Tensors) -> list[tuple[Any, Any, Any]]:
        return list(zip(got.values(), want.values(), self.dtypes, strict=True))

    def keys(self, steps: Iterable[int]) -> set[StepKey]:
        return {self.rows[index].key for index in steps}

    def ancestors(self, steps: Iterable[int], through: Callable[[Row], bool] = lambda row: True) -> set[int]:
        """The steps and all that they depend on, by way of steps that pass `through`."""
        found, waiting = set(), list(steps)
        while waiting:
            if (index := waiting.pop()) != INPUTS and index not in found and through(self.rows[index]):
                found.add(index)
                waiting += self.rows[index].parents
        return found

    def _rerun(self, run: Widened) -> Tensors | None:
        try:
            return self.subject.run(run)
        except Exception:  # the function's own, such as an assertion that other values trip
            return None

    def _follow_fork(self, reshaped: str) -> str:
        """The shadows were lost, so make the promoted run in full. Return where it diverges, if anywhere."""
        promoted = Widened(lambda key: True)
        outputs = self._rerun(promoted)
        if not self.repeats:
            return ""
        if outputs is not None and len(outputs) == len(self.outputs):
            self.promoted = promoted.unrounded
        paths = self._plain_path or [], promoted.path
        if outputs is not None and paths[0] == paths[1]:
            return f"{reshaped} gives another shape in the promoted run, at {self.fork}" if reshaped else ""
        shared = [*itertools.takewhile(lambda keys: keys[0] == keys[1], zip(*paths, strict=False))]
        rests = (path[len(shared) :] for path in paths)
        own, other = (f"goes on to {rest[0].op} at {rest[0].source}" if rest else "ends" for rest in rests)
        after = f"after {shared[-1][0].source}, " if shared else ""
        return f"{after}this run {own}, while the promoted run {other}"

    @functools.cached_property
    def _plain_path(self) -> list[StepKey] | None:
        """The steps of a plain rerun, or None if that does not give the first run's results."""
        outputs = self._rerun(run := Widened())
        if outputs is None or len(outputs) != len(self.outputs):
            return None
        apart = worst_of([gap(*each) for each in self._paired(outputs, self.outputs)])
        return run.path if apart.roundings(self.unit) <= limits.REPEAT_ROUNDINGS else None

    @property
    def repeats(self) -> bool:
        return self._plain_path is not None

    def skips(self, steps: Iterable[int]) -> bool:
        """Whether a rerun leaves out some of these steps, as it does once their result is cached."""
        return not self.keys(steps).issubset(self._plain_path or ())

    @property
    def obstacle(self) -> str:
        """Why an experiment could not be made."""
        if not self.repeats:
            return "a second run gives another result"
        if self.skips(self.reaching):
            return "a second run leaves out some steps, perhaps through a cache"
        return "the function fails when it is widened"

    def error_of(self, outputs: Tensors) -> Gap:
        """Against the promoted run. Integers count only where there are no floats."""
        if len(outputs) != len(self.promoted):
            return MISMATCH
        results = self._paired(outputs, self.promoted)
        floats = [each for each in results if is_float(each[1])]
        return worst_of([gap(*each) for each in floats or results])

    def with_widened(self, part: Collection[int]) -> Gap | None:
        """The final error when only these steps are widened, or None if that cannot be tried."""
        keys = self.keys(part)
        outputs = self._rerun(run := Widened(keys.__contains__))
        if outputs is None or (not keys.issubset(run.path) and self.skips(part)):
            return None
        after = self.error_of(outputs)
        # An error that has not moved already shows that the function repeats itself.
        finite = not after.unmatched and not self.final.unmatched
        unmoved = finite and math.isclose(after.overall, self.final.overall, rel_tol=limits.SAME)
        return after if unmoved or self.repeats else None

    def result_of(self, index: int, part: Collection[int], seed: int | None = None) -> Any:
        """A step's result with `part` widened, or None. A seed moves the part's inputs by one rounding."""
        noise = None if seed is None else self._noise(seed)
        self._rerun(run := Widened(self.keys(part).__contains__, noise, self.rows[index].key))
        return run.last_wide

    def scores_of(self, part: Collection[int], enough: Callable[[Scores], bool]) -> Scores:
        """Score the steps as one operation, on the very inputs that they received."""
        end, seeds = max(part), itertools.count()
        got, want = self.result_of(end, ()), self.result_of(end, part)
        if got is None or want is None or got.shape != want.shape:
            return Scores()

        def probe() -> Any:
            return want if (moved := self.result_of(end, part, next(seeds))) is None else moved

        most = 2 * limits.PART_PROBES if got.numel() < limits.FEW_ELEMENTS else limits.PART_PROBES
        return Yardstick(got, want, self.rows[end].dtype, self.unit).settled(probe, enough, most)

    @functools.cached_property
    def tables(self) -> set[int]:
        """The steps that build constants, such as frequencies, as accurately as float32 can."""
        found: set[int] = set()
        for row in self.rows:
            narrow = row.is_float and unit(row.dtype) > unit(torch.float32) and row.added.overall
            if not (row.varies or narrow) and found.issuperset(row.parents):
                found.add(row.index)
        return found

    @functools.cached_property
    def fine(self) -> set[int]:
        """The steps whose values have never been in the working format, such as rotary angles."""
        found = self.tables | {INPUTS}
        for row in self.rows if not self._autocast else ():
            formats = _floats([row.dtype, *(dtype for dtype, _ in row.inputs)])
            if all(unit(each) < self.unit for each in formats) and found.issuperset(row.parents):
                found.add(row.index)
        return found - {INPUTS}

    def _noise(self, seed: int) -> Perturbation:
        return Perturbation(self.unit, seed, self.keys(self.fine), self._autocast)

    def conditioning(self) -> tuple[float, float]:
        """The score of the whole run, and how much it amplifies a rounding of its inputs and weights."""
        tables, results = self.keys(self.tables), self._paired(self.outputs, self.promoted)
        sticks = {i: Yardstick(*each, self.unit) for i, each in enumerate(results) if is_float(each[1])}
        for seed in range(limits.RUN_PROBES):
            self._rerun(run := Widened(lambda key: key not in tables, self._noise(seed)))
            if len(moved := [*run.unrounded.values()]) == len(self.outputs):
                for i, stick in sticks.items():
                    stick.probe(moved[i])
            score = max(max(each.at_scale, each.typical) for each in map(Yardstick.scores, sticks.values()))
            if score <= self.limit:
                break
        return score, max(stick.amplification for stick in sticks.values())
