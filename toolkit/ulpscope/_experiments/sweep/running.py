"""Runs the cases that are left, a batch at a time, and keeps their rows."""

import contextlib
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from ulpscope._common.errors import UlpscopeError, UlpscopeWarning
from ulpscope._common.progress import bar
from ulpscope._verdict.specs import as_spec
from ulpscope._verdict.trial import FLOAT64, UNIFORM

from .executors import Dispatcher
from .identity import Identity
from .job import BATCH_SECONDS, Job, in_time
from .journal import Journal
from .result import Sweep
from .table import Row, SweepFile, as_table, frame_of, sweep_file

_MAX_BATCH = 1000
Keep = Callable[[range, Sequence[Row]], None]


class _Queue:
    """The cases to run, in batches that start small and grow to fill their time."""

    def __init__(self, todo: Sequence[range]) -> None:
        self._todo, self._size = deque(todo), 1
        self.left = sum(map(len, todo))

    def take(self, workers: int = 1) -> range:
        cases = self._todo.popleft()
        # Towards the end, every worker gets a share.
        size = min(self._size, -(-self.left // workers))
        if cases[size:]:
            self._todo.appendleft(cases[size:])
        self.left -= len(cases[:size])
        return cases[:size]

    def ran(self, cases: range, done: int, seconds: float) -> range:
        """Takes back the cases that there was no time for, and gives the others."""
        if rest := cases[done:]:
            self._todo.appendleft(rest)
            self.left += len(rest)
        fitting = int(0.8 * BATCH_SECONDS * done / max(seconds, 1e-6))
        self._size = max(min(fitting, max(2 * done, self._size), _MAX_BATCH), 1)
        return cases[:done]


def _run_here(job: Job, queue: _Queue, keep: Keep) -> None:
    while queue.left:
        cases, began, rows = queue.take(), time.monotonic(), []
        try:
            for index in in_time(cases):
                rows += job.rows(index)
        finally:
            # An interrupt keeps the cases before it.
            if rows:
                keep(queue.ran(cases, len(rows) // len(job.sides), time.monotonic() - began), rows)


def _run_on(dispatcher: Dispatcher, job: Job, place: dict[str, Any], queue: _Queue, keep: Keep) -> None:
    while queue.left or dispatcher.running:
        # One batch runs and one waits per worker, however many cases are left.
        while queue.left and dispatcher.running < 2 * (workers := dispatcher.workers):
            dispatcher.submit(queue.take(workers))
        for cases, batch in dispatcher.collect():
            _check_place(place, batch.place)
            keep(queue.ran(cases, len(batch.rows) // len(job.sides), batch.seconds), batch.rows)


def _check_place(wanted: dict[str, Any], found: dict[str, Any]) -> None:
    first, second = (each["machine"] | {"builds": each["builds"]} for each in (wanted, found))
    for name in first | second:
        if first.get(name) != second.get(name):
            raise UlpscopeError(
                f"The workers differ in {name} ({first.get(name)} and {second.get(name)}), and a sweep "
                "describes one machine. Use workers that are alike."
            )


def run_job(job: Job, executor: Any, out: Any, overwrite: bool, progress: bool | None) -> Sweep:
    target = None if out is None else sweep_file(out)
    with contextlib.nullcontext() if executor is None else Dispatcher(job, executor) as dispatcher:
        place, identity = dispatcher.place() if dispatcher else job.place(), Identity(job)
        header: dict[str, Any] = {
            "plan": job.plan(),
            "machine": place["machine"],
            "versions": identity.versions(),
        }

        def run(todo: Sequence[range], store: Keep) -> None:
            queue = _Queue(todo)
            with bar(job.cases, job.spec.name, progress, initial=job.cases - queue.left) as counter:

                def keep(cases: range, rows: Sequence[Row]) -> None:
                    store(cases, rows)
                    counter.update(len(cases))

                if dispatcher:
                    _run_on(dispatcher, job, place, queue, keep)
                else:
                    _run_here(job, queue, keep)

        if target is None:
            tables: dict[int, Any] = {}
            run([range(job.cases)], lambda cases, rows: tables.update({cases.start: as_table(rows)}))
            return Sweep(frame_of(tables.pop(start) for start in sorted(tables)), **header, _spec=job.spec)
        builds = {"the build of a side": ", ".join(place["builds"])}
        header |= {"cases": job.cases, "identity": identity.stored() | builds}
        journal = Journal(target, header, overwrite)
        if (file := journal.finished()) is None:
            return Sweep._on_disk(_saved(journal, identity, run), job.spec)
        journal.tidy()
        print(f"This sweep is finished in {target}, so nothing was run.", file=sys.stderr)
        return Sweep._on_disk(file, job.spec)


def _saved(journal: Journal, identity: Identity, run: Callable[[Sequence[range], Keep], None]) -> SweepFile:
    with journal.writing(), identity.running():
        doubts = [f"{name}: {digest.doubt}" for name, digest in identity.digests.items() if digest.doubt]
        if doubts:
            text = f"This sweep cannot be resumed, since a change would go unseen in {doubts[0]}."
            warnings.warn(text, UlpscopeWarning, stacklevel=4)
        try:
            run(journal.todo, journal.add)
            return journal.finish()
        except UlpscopeError as error:
            if doubts or not journal.saved:
                raise
            raise UlpscopeError(
                f"{error} The finished cases are saved, and the same sweep resumes."
            ) from error


def sweep(
    op: Any,
    sides: Sequence[Any],
    shapes: Any = None,
    dtypes: Any = FLOAT64,
    *,
    inputs: Any = None,
    distributions: Any = UNIFORM,
    scales: Any = 1.0,
    draws: int = 200,
    seed: int | Sequence[int] = 0,
    out: Any = None,
    overwrite: bool = False,
    executor: Any = None,
    progress: bool | None = None,
    **params: Any,
) -> Sweep:
    """Measure each side against the exact result, on `draws` inputs per combination of the other axes.

    `op` is an operator, or a function or module that says what is meant. A function needs `inputs`: an
    example (an array, a tuple or a dict of keywords), or `draw(rng)`, which may also take `shape` and
    `dtype`. The shape, dtype and values default to the example's, or else to the operator's shapes, float64
    and "uniform". An entry of `shapes` is that of the first float input, which the others follow, or a tuple
    with one shape per input, or a dict by input name.

    `out` is a Parquet file or a folder, where rows are saved as they come. The same call resumes there, and
    another is refused unless `overwrite` is set. `executor` is a `concurrent.futures` executor or a Dask
    `Client`. `grad` is as in `diagnose`. Other keywords are the operator's parameters.
    """
    axes = {"shapes": shapes, "dtypes": dtypes, "distributions": distributions, "scales": scales}
    job = Job.of(as_spec(op, params, inputs), sides, draws, seed, **axes)
    return run_job(job, executor, out, overwrite, progress)
