"""The child process's end. A case goes through three stages, so that a death shows whose it was."""

import contextlib
import dataclasses
import re
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

from ulpscope._arrays.blocks import same_bits
from ulpscope._arrays.convert import to_array
from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import DTYPES, Array, format_of, is_integer, widen
from ulpscope._common.errors import UlpscopeError
from ulpscope._experiments.sweep.job import Job
from ulpscope._sides.detect import detect_framework
from ulpscope._sides.draws import in_dtype
from ulpscope._sides.gradients import cotangents, input_names
from ulpscope._sides.side import Inputs, Local, Outcome, Side
from ulpscope._verdict.function_spec import FunctionSpec, distance
from ulpscope._verdict.gradient_spec import GradientSpec
from ulpscope._verdict.thresholds import RUNS
from ulpscope._verdict.trial import Trial
from ulpscope._verdict.verdict import Verdict

from .case import Case, Space, with_dy_varied
from .gradients import carried
from .grading import KERNEL, REFERENCE, Experience, Grading
from .outcomes import REFUSED, UNDECIDED, UNDEFINED, Judged

# After one of these, every later call in the process fails too.
_POISONED = re.compile(r"CUDA error|Error \[CUDA\]|CUDA_ERROR|HIP error")
_UNUSABLE_DEVICE = re.compile(r"illegal|misaligned|device-side assert|launch fail", re.I)


class Bench:
    """The kernel and the reference in one process. A stage gives None if the case goes on to the next."""

    def __init__(self, job: Job) -> None:
        spec = job.spec
        assert isinstance(spec, FunctionSpec)
        assert spec.example
        assert spec.definition
        self._example, self._given = spec.example, (job.sides[0], spec.definition)
        self._precision, self._experience = spec.precision, Experience()
        self._sides: dict[tuple[int, str], Side] = {}
        self._passes: dict[tuple[str, tuple[str, ...]], tuple[Any, list[Any]]] = {}

    def _side(self, which: int) -> Side:
        """With its modules in the case's dtype, and its framework known once it has given a result."""
        key, side = (which, self._case.dtype), self._given[which]
        if key not in self._sides:
            own = self._example.has_dtype(self._case.dtype)
            self._sides[key] = side if own else in_dtype(side, self._case.dtype)
        if (side := detect_framework(self._sides[key], self._inputs)).framework:
            self._sides[key] = side
        # What it has learnt about earlier shapes would be searched for modules on every run.
        return (
            dataclasses.replace(side, opacities=self._opacities[which]) if isinstance(side, Local) else side
        )

    def _run(self, which: int) -> Outcome:
        return FunctionSpec().run(self._side(which), self._inputs)

    def _backward(self, sides: list[Side], wrt: tuple[str, ...]) -> tuple[Any, list[Side]]:
        """The spec and the sides for gradients. Making them takes several runs, so they serve many cases."""
        spec, passes = self._passes.get(key := (self._case.dtype, wrt), (None, []))
        if not (spec and self._inputs.has_options(spec.options)):
            gradients = GradientSpec(sides[REFERENCE], wrt, precision=self._precision)
            spec, passes = self._passes[key] = gradients.prepared(sides, self._inputs)
        passes = [dataclasses.replace(each, opacities={}) for each in passes]
        return dataclasses.replace(spec, definition=passes[REFERENCE]), passes

    def prepare(self, space: Space, case: Case) -> Judged | None:
        """Draws the inputs, and runs only the reference. The example of `space` is not sent along."""
        self._overwritten: list[str] = []
        # A side may reach compiled code only for some shapes, layouts or values.
        self._opacities: list[dict[Any, Any]] = [{}, {}]
        try:
            self._case, self._inputs = case, dataclasses.replace(space, example=self._example).inputs(case)
            self._meant = self._run(REFERENCE)
        except UlpscopeError as error:
            return Judged(UNDEFINED, str(error))
        if self._meant.value is None:
            return Judged(UNDEFINED, f"the reference raises {self._meant.reason}")
        is_drawn = case.values or case.layout or case.sizes != space.sizes
        # A reference that masks its result gives infinities on ordinary values too.
        is_broken = _has_nonfinite(self._meant) if case.values else np.isnan(widen(self._meant.value)).any()
        if is_drawn and is_broken and case.values not in ("infinite", "nan"):
            return Judged(UNDEFINED, "the reference gives NaN or infinity")
        return None if self._meant.value.size else Judged(UNDEFINED, "the result is empty")

    def run(self, wrt: tuple[str, ...]) -> Judged | None:
        """Runs the kernel, and with `wrt` its backward pass, and finds the faults that need no reference."""
        if (outcome := self._run(KERNEL)).value is None:
            return _without_result(outcome)
        sides, inputs, meant = [self._side(KERNEL), self._side(REFERENCE)], self._inputs, self._meant
        spec: Any = FunctionSpec(sides[REFERENCE], precision=self._precision)
        if wrt:
            try:
                spec, sides = self._backward(sides, wrt)
                inputs = spec.case(inputs, np.random.default_rng(0))
            except UlpscopeError as error:
                return Judged(UNDECIDED, str(error))
            inputs = with_dy_varied(inputs, self._case, len(self._inputs.arrays))
            if (meant := spec.run(sides[REFERENCE], inputs)).value is None or _has_nonfinite(meant):
                return Judged(UNDEFINED, meant.reason or "the reference's gradient is NaN or infinity")
            if (outcome := spec.run(sides[KERNEL], inputs)).value is None:
                return _without_result(outcome)
        runs = [outcome, *(spec.run(sides[KERNEL], inputs) for _ in range(RUNS - 1))]
        if failed := next((each for each in runs if each.value is None), None):
            return _without_result(failed)
        outcome = _worst(runs, meant)
        meant = dataclasses.replace(meant, is_repeated=_same(spec.run(sides[REFERENCE], inputs), meant))
        self._trial = Trial(spec, sides, inputs, {KERNEL: outcome, REFERENCE: meant})
        self._varies = meant.is_repeated and not outcome.is_repeated
        found, wanted = ([x.shape for x in each.by_path().values()] for each in (outcome, meant))
        if found != wanted:
            shapes = [", ".join(map(str, each)) for each in (found, wanted)]
            return Judged("misshapen", f"its result has shape {shapes[0]}, not {shapes[1]}")
        for own, other in zip(outcome.by_path().values(), meant.by_path().values(), strict=True):
            # It would be judged in ULPs of its own format. A reference may be wider than its inputs.
            if not wrt and _is_narrower(own.dtype, other.dtype, DTYPES[self._case.dtype]):
                return Judged("narrowed", f"its result is {own.dtype}, not {other.dtype}")
        if written := written_inputs(sides[KERNEL], inputs):
            written -= written_inputs(sides[REFERENCE], inputs)
        names = input_names(self._side(REFERENCE), self._inputs)
        if wrt:
            # What the forward pass overwrites is a fault of the forward cases.
            self._overwritten = ["dy"] if max(written, default=0) >= len(names) else []
            return None
        self._overwritten = [names[i] for i in sorted(written)]
        if left := _left_empty(lambda: self._run(KERNEL)):
            return Judged("unwritten", f"it never writes {left:,} of the results in its np.empty")
        return None

    def judge(self) -> Judged:
        results = list(self._meant.by_path().values())
        found = Grading(self._case, self._trial, results, self._varies, self._experience).outcome()
        if found.fails or not self._overwritten:
            return found
        return found.but(
            "overwrites", f"it writes to {' and '.join(self._overwritten)}, unlike the reference"
        )

    def verdict(self) -> Verdict:
        self._experience.recipes.tell(self._trial.outputs.values(), is_brief=False)
        return self._trial.verdict

    def dys(self) -> list[Array]:
        """Those of `run`."""
        return cotangents(self._side(REFERENCE), self._inputs, np.random.default_rng(0))

    def differentiable(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return carried(self._side(KERNEL), self._side(REFERENCE), self._inputs, self._example.inputs)


def _is_narrower(dtype: Any, *others: Any) -> bool:
    if any(map(is_integer, (dtype, *others))):
        return False
    return all(format_of(dtype).precision < format_of(other).precision for other in others)


def _without_result(outcome: Outcome) -> Judged:
    is_dead = _POISONED.search(outcome.reason) and _UNUSABLE_DEVICE.search(outcome.reason)
    is_lost = outcome.status in ("crashed", "timed_out")
    return Judged("crashed" if is_dead or is_lost else REFUSED, outcome.reason)


def _has_nonfinite(outcome: Outcome) -> bool:
    with ieee():
        return not all(np.isfinite(widen(x)).all() for x in outcome.by_path().values())


def _same(first: Outcome, second: Outcome) -> bool:
    one, other = first.by_path(), second.by_path()
    return one.keys() == other.keys() and all(same_bits(one[path], other[path]) for path in one)


def _worst(runs: list[Outcome], meant: Outcome) -> Outcome:
    """A fault that shows only now and then may be gone on the next run, so the run that shows it is kept."""
    if all(_same(runs[0], each) for each in runs[1:]):
        return dataclasses.replace(runs[0], is_repeated=True)
    return max(runs, key=lambda each: distance(meant.by_path(), each.by_path()))


def written_inputs(side: Side, inputs: Inputs) -> set[int]:
    """The positions of the inputs that a run changes."""
    if not isinstance(side, Local):
        return set()
    with side.keeping_state(), contextlib.suppress(Exception):
        side = side.prepared(inputs)
        side.apply(arguments := side.arguments(inputs))
        after = [to_array(x, inputs.bits) for x in arguments]
        return {i for i, x in enumerate(inputs.arrays) if not same_bits(x, after[i])}
    return set()


def _left_empty(run: Callable[[], Outcome]) -> int:
    """How many results keep what NumPy's uninitialized arrays held. The verdict does this for torch's."""
    made = []

    def marking(make: Callable[..., Array], mark: float) -> Callable[..., Array]:
        def marked(*arguments: Any, **keywords: Any) -> Array:
            if (
                type(x := make(*arguments, **keywords)) is np.ndarray
                and np.can_cast(x.dtype, complex)
                and not is_integer(x.dtype)
            ):
                made.append(True)
                x.fill(mark)
            return x

        return marked

    kept: Any = True
    for mark in (-96.0, 224.0):
        with mock.patch.multiple(np, empty=marking(np.empty, mark), empty_like=marking(np.empty_like, mark)):
            value = run().value
        if not made or value is None or not np.any(kept := kept & (value == mark)):
            return 0
    return int(np.count_nonzero(kept))


_bench: list[Bench] = []


def on_bench(job: Job, stage: str, *arguments: Any) -> Any:
    """What the caller sends to the child, which has one job for all its life."""
    if not _bench:
        _bench.append(Bench(job))
    return getattr(_bench[0], stage)(*arguments)
