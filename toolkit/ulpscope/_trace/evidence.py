"""What a traced run showed, and the experiments that can be made on it."""

import functools
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from ulpscope._common.errors import UlpscopeError
from ulpscope._interpreters.key import Key
from ulpscope._interpreters.torch.runs import Run, Subject
from ulpscope._interpreters.torch.shadows import is_float
from ulpscope._verdict.thresholds import FAULT_FACTOR

from .recorder import INPUTS, Recorder, Row
from .scores import Gap, Scores, Yardstick, gap, name_of, settled, sound_score, unit, worst_of
from .widening import Shake, Widened


def _floats(dtypes: Iterable[Any]) -> list[Any]:
    return [each.to_real() for each in dtypes if each.is_floating_point or each.is_complex]


def _working_dtype(subject: Subject, run: Recorder) -> Any:
    """The coarsest format that the caller has evidently chosen. Rounding to it is ordinary."""
    inputs = sorted(filter(is_float, subject.inputs), key=torch.Tensor.numel)[-1:]
    weights = sorted(run.weights, key=run.weights.__getitem__)[-1:]
    # Autocast around every module is a choice, and autocast around one of them may be a slip.
    autocast = [*subject.autocast.values(), *(run.autocasts if len(run.autocasts) == 1 else ())]
    chosen = _floats([*(x.dtype for x in inputs), *weights, *run.dtypes[:1], *filter(None, autocast)])
    made = _floats(row.dtype for row in run.rows if row.dtype)
    return max(chosen, key=unit) if chosen else min(made, key=unit, default=None)


def _first_run(subject: Subject) -> tuple[Recorder, list[Any]]:
    try:
        return (run := Recorder(subject)), subject.run(run)
    except UlpscopeError:
        raise
    except Exception as error:
        if "not require grad" in str(error) and not subject.differentiates:
            subject.differentiates = True
            return _first_run(subject)
        unpacked = isinstance(error, TypeError) and "argument" in str(error)
        hint = ". A list or a dict is unpacked into arguments; (inputs,) passes it whole." * unpacked
        raise UlpscopeError(
            f"{subject.name.capitalize()} raised {type(error).__name__}: {error}{hint}"
        ) from error


class Evidence:
    def __init__(self, subject: Subject) -> None:
        (run, self.outputs), who = _first_run(subject), subject.name.capitalize()
        if not self.outputs:
            raise UlpscopeError(f"{who} returns no tensor or number, so it has no final error to explain.")
        if (dtype := _working_dtype(subject, run)) is None or not run.rows:
            raise UlpscopeError(f"{who} ran no floating-point torch operation. trace() follows only those.")
        self.labels = run.labels
        self.subject, self.rows, self.dtypes, self.escape = subject, run.rows, run.dtypes, run.escape
        # The steps that give the result, those whose values Python sees too, and all that lead to either.
        self.ends, self.exits = run.ends, {*run.ends, *run.exits}
        self.reaching = self.ancestors(self.exits)
        self.dtype, self.format, self.unit = dtype, name_of(dtype), unit(dtype)
        self.limit = sound_score(dtype)
        self.fault = FAULT_FACTOR * self.limit
        self.promoted, self.fork, self.diverges = run.promoted, run.fork, ""
        if run.fork:
            self._follow_fork()
        self.holds_nan = any(x.isnan().any() for x in self.outputs)
        self.final = self.error_of(self.outputs)
        results = zip(self.outputs, self.promoted, self.dtypes, strict=True)
        # The largest share of an integer result that differs in the promoted run.
        self.flips = max((gap(*each).overall for each in results if not is_float(each[0])), default=0.0)
        self._autocast = any([*subject.autocast.values(), *run.autocasts])

    def ancestors(self, steps: Iterable[int], through: Callable[[Row], bool] = lambda row: True) -> set[int]:
        """The steps and all that they depend on, by way of steps that pass `through`."""
        found, waiting = set(), list(steps)
        while waiting:
            if (index := waiting.pop()) != INPUTS and index not in found and through(self.rows[index]):
                found.add(index)
                waiting += self.rows[index].parents
        return found

    def _rerun(self, run: Run) -> list[Any] | None:
        try:
            return self.subject.run(run)
        except Exception:  # the function's own, such as an assertion that other values trip
            return None

    def _follow_fork(self) -> None:
        """The twins alone are not the promoted run, so it is made in full and its path compared."""
        assert self.fork
        promoted = Widened(lambda key: True)
        outputs, (again, path) = self._rerun(promoted), self._again
        if again is None:
            return
        if outputs is not None and len(outputs) == len(self.outputs):
            self.promoted = promoted.seen
        parted = next((i for i, (a, b) in enumerate(zip(path, promoted.path, strict=False)) if a != b), None)
        if parted is None and (len(path) != len(promoted.path) or outputs is None):
            parted = min(len(path), len(promoted.path))
        if parted is not None:
            own, other = (
                f"goes on to {keys[parted][2]} at {keys[parted][1]}" if parted < len(keys) else "ends"
                for keys in (path, promoted.path)
            )
            self.diverges = f"this run {own}, while the promoted run {other}"
            if parted:
                self.diverges = f"after {path[parted - 1][1]}, {self.diverges}"
        elif self.fork.reshaped:
            self.diverges = f"{self.fork.reshaped}, at {self.fork.source}"

    @functools.cached_property
    def _again(self) -> tuple[list[Any] | None, list[Key]]:
        """A plain rerun's results and steps. It has no results if it does not repeat the first run."""
        outputs = self._rerun(run := Widened(lambda key: False))
        if outputs is None or len(outputs) != len(self.outputs):
            return None, []
        # Kernels that add in any order may differ by a few roundings.
        apart = worst_of([*map(gap, outputs, self.outputs, self.dtypes)])
        same = not apart.unmatched and apart.overall <= 2 * self.unit
        return (outputs if same else None), run.path

    @property
    def repeats(self) -> bool:
        return self._again[0] is not None

    def skips(self, steps: Iterable[int]) -> bool:
        """Whether a rerun leaves out some of these steps, as it does once their result is cached."""
        return not {self.rows[index].key for index in steps}.issubset(self._again[1])

    @property
    def obstacle(self) -> str:
        """Why an experiment could not be made."""
        if not self.repeats:
            return "a second run gives another result"
        if self.skips(self.reaching):
            return "a second run leaves out some steps, perhaps through a cache"
        return "the function fails when it is widened"

    def error_of(self, outputs: list[Any]) -> Gap:
        """Against the promoted run. Integers count only where there are no floats."""
        if len(outputs) != len(self.promoted):
            return Gap(math.inf, math.inf, math.inf)
        results = list(zip(outputs, self.promoted, self.dtypes, strict=True))
        return worst_of([gap(*each) for each in [each for each in results if is_float(each[1])] or results])

    def _chooser(self, part: Collection[int]) -> Callable[[Key], bool]:
        return {self.rows[index].key for index in part}.__contains__

    def with_widened(self, part: Collection[int]) -> Gap | None:
        """The final error when only these steps are widened, or None if that cannot be tried."""
        if (outputs := self._rerun(run := Widened(self._chooser(part)))) is None:
            return None
        if not {self.rows[index].key for index in part}.issubset(run.path) and self.skips(part):
            return None
        after = self.error_of(outputs)
        # An error that has not moved already shows that the function repeats itself.
        unmoved = after.unmatched == self.final.unmatched and math.isclose(
            after.overall, self.final.overall, rel_tol=0.02
        )
        return after if (unmoved and not after.unmatched) or self.repeats else None

    def result_of(self, index: int, part: Collection[int], seed: int | None = None) -> list[Any]:
        """A step's results with `part` widened. With a seed, the part's inputs are moved by one rounding."""
        shake = None if seed is None else self._shake(seed)
        self._rerun(run := Widened(self._chooser(part), shake, self.rows[index].key))
        return run.seen

    def verdict_on(self, part: Collection[int], enough: Callable[[Scores], bool]) -> Scores:
        """Scores the steps as one operation, on the very inputs that they received."""
        end, seeds = max(part), iter(range(99))
        got, want = self.result_of(end, ()), self.result_of(end, part)
        if not got or not want or got[0].shape != want[0].shape:
            return Scores()

        def probe() -> Any:
            return (self.result_of(end, part, next(seeds)) or want)[0]

        stick = Yardstick(got[0], want[0], self.rows[end].dtype, self.unit)
        return settled(stick, probe, enough, 8 if got[0].numel() < 64 else 4)

    @functools.cached_property
    def tables(self) -> set[int]:
        """The steps that build constants, such as frequencies, which are as good as float32 can make them."""
        found: set[int] = set()
        for row in self.rows:
            narrow = row.is_float and unit(row.dtype) > unit(torch.float32) and row.added.overall
            if not (row.varies or narrow) and found.issuperset(row.parents):
                found.add(row.index)
        return found

    @functools.cached_property
    def fine(self) -> set[int]:
        """The steps whose values have never been in the working format, such as rotary angles."""
        found = set(self.tables)
        for row in self.rows if not self._autocast else ():
            formats = _floats(filter(None, [row.dtype, *(dtype for dtype, _ in row.inputs)]))
            if all(unit(each) < self.unit for each in formats) and found.issuperset(
                set(row.parents) - {INPUTS}
            ):
                found.add(row.index)
        return found

    def _shake(self, seed: int) -> Shake:
        return Shake(self.unit, seed, self._chooser(self.fine), self._autocast)

    def conditioning(self) -> tuple[float, float]:
        """The score of the whole run, and how much it amplifies a rounding of its inputs and weights."""
        is_table = self._chooser(self.tables)
        results = zip(self.outputs, self.promoted, self.dtypes, strict=True)
        sticks = {i: Yardstick(*each, self.unit) for i, each in enumerate(results) if is_float(each[1])}
        score = math.inf
        for seed in range(8):
            run = Widened(lambda key: not is_table(key), self._shake(seed))
            if self._rerun(run) is not None and len(run.seen) == len(self.outputs):
                for i, stick in sticks.items():
                    stick.probe(run.seen[i])
            score = max(max(stick.scores()[1:]) for stick in sticks.values())
            if score <= self.limit:
                break
        return score, max(stick.amplification for stick in sticks.values())
