"""Runs cases in the child process, keeps what came of each, and turns a death into a finding."""

import contextlib
import dataclasses
import time
from typing import Any

from ulpscope._common.errors import UlpscopeError
from ulpscope._experiments.sweep.child import Died
from ulpscope._sides.worker.client import STARTUP_SECONDS
from ulpscope._verdict.verdict import Verdict

from .case import Case, Space, with_dy_varied
from .judging import on_bench
from .outcomes import LOST, SKIPPED, SOUND, UNDECIDED, UNDEFINED, Judged
from .process import Hung, Process

# The first run may compile the kernel. A later one gets the least time, and this many times that of the
# slowest so far. If it is the largest too, that grows as the work of a matrix product does.
_FIRST_SECONDS, _LEAST_SECONDS, _SLOWER, _GROWTH = 120.0, 10.0, 10, 1.5
# A crash costs a restart and a hang far more, so a check can afford only so many.
SETBACKS = {"crashed": 1, LOST: 2, "hung": 4}
MAX_SETBACKS = 12
_REDRAWS = 6


class Runner:
    def __init__(self, process: Process, space: Space, timeout: float | None, progress: Any) -> None:
        self.process, self.space, self.timeout, self.progress = process, space, timeout, progress
        self.judged: dict[Case, Judged] = {}
        # By dtype, the inputs and parameters whose gradients are judged.
        self.wrt: dict[str, tuple[str, ...]] = {}
        self._stage, self._has_run = "", False
        # Among the runs that have ended: the most seconds, and the most elements.
        self._slowest, self._largest = 0.0, 0

    def _call(self, stage: str, *arguments: Any, seconds: float = STARTUP_SECONDS) -> Any:
        self._stage = stage
        try:
            return self.process.call(on_bench, stage, *arguments, seconds=seconds)
        except Died:
            self._has_run = False
            raise

    def _patience(self, elements: int) -> float:
        if self.timeout or not self._largest:
            return self.timeout or _FIRST_SECONDS
        growth = max(elements / self._largest, 1) ** _GROWTH
        return min(round(_LEAST_SECONDS + _SLOWER * self._slowest * growth), STARTUP_SECONDS)

    def _prepare(self, space: Space, case: Case) -> Judged | None:
        return self._call("prepare", dataclasses.replace(space, example=None), case)  # type: ignore[arg-type]

    def undefined(self, space: Space, case: Case) -> str:
        """Why the reference has no result on this case, or "". The kernel is not run."""
        try:
            found = self._prepare(space, case)
        except Died as death:
            return f"the reference ends its process: {death}"
        return found.reason if found else ""

    def _run(self, case: Case) -> Judged | None:
        if undefined := self._prepare(self.space, case):
            return undefined
        elements, began = self.space.elements(case), time.monotonic()
        found = self._call("run", self.wrt[case.dtype] if case.grad else (), seconds=self._patience(elements))
        self._has_run, self._slowest = True, max(self._slowest, time.monotonic() - began)
        if not found:
            self._largest = max(self._largest, elements)
        return found

    def _attempt(self, case: Case) -> Judged:
        try:
            found = self._run(case) or self._call("judge")
        except UlpscopeError as error:
            self.restart()
            return Judged(UNDECIDED, str(error))
        if found.outcome == "crashed":
            self.restart()
        return found

    def _guarded(self, case: Case) -> Judged:
        """A death is the case's own only if it also ends a process in which the kernel has not run before."""
        is_fresh = not self._has_run
        try:
            return self._attempt(case)
        except Hung as death:
            return Judged(
                "hung" if self._stage == "run" else UNDECIDED, f"{death}; a slow kernel needs a timeout"
            )
        except Died as death:
            reason = str(death)
        if is_fresh and self._stage == "run":
            return Judged("crashed", reason)
        if is_fresh and self._stage == "prepare":
            return Judged(UNDEFINED, f"the reference ends its process: {reason}")
        if is_fresh:
            return Judged(LOST, f"the runs that judge it end the process: {reason}")
        # The system sends SIGKILL when memory runs out, which is not the kernel's doing.
        if (again := self._guarded(case)).fails or again.outcome == UNDEFINED or "SIGKILL" in reason:
            return again
        return Judged(LOST, f"the process died after earlier cases, but not on this one alone: {reason}")

    def restart(self) -> None:
        self.process.stop()
        self._has_run = False

    @property
    def setbacks(self) -> int:
        return sum(SETBACKS.get(each.outcome, 0) for each in self.judged.values())

    def visit(self, case: Case) -> Judged:
        if case not in self.judged:
            is_spent = self.setbacks >= MAX_SETBACKS
            self.judged[case] = Judged(SKIPPED, "after many crashes") if is_spent else self._guarded(case)
            self.progress.update()
        return self.judged[case]

    def verdict(self, case: Case) -> Verdict | None:
        """None where the kernel gives no result, or where its fault does not show again."""
        if self.judged[case].outcome not in SETBACKS:
            with contextlib.suppress(Died, UlpscopeError):
                self._run(case)
                verdict = self._call("verdict")
                is_gone = self.judged[case].outcome == "varies" and verdict.actual.grade == "sound"
                return None if is_gone else verdict
        return None

    def dys(self, case: Case) -> tuple[Any, ...]:
        """For a backward pass, the gradient of each float output, with the case's layout or values."""
        if case.grad:
            with contextlib.suppress(Died, UlpscopeError):
                self._prepare(self.space, case)
                inputs = self.space.inputs(case.but(layout=""))
                count = len(inputs.given)
                return with_dy_varied(inputs.followed_by(self._call("dys")), case, count).given[count:]
        return ()

    def passes_redrawn(self, case: Case) -> bool:
        """Whether other values of the same kind hide its fault. These runs are not kept."""
        others = (case.but(seed=case.seed + n) for n in range(1, _REDRAWS + 1))
        return any(self._guarded(other).outcome == SOUND for other in others)

    def differentiable(self, case: Case) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """As `Bench.differentiable`. Raises Died if a backward pass ends the process."""
        self._prepare(self.space, case)
        return self._call("differentiable", seconds=max(self.timeout or 0, _FIRST_SECONDS))
