"""The call itself: its arguments, the start of the child process, and the order of the work."""

import contextlib
import inspect
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ulpscope._arrays.formats import DTYPES, as_dtype, format_of, is_integer
from ulpscope._common.errors import UlpscopeError, non_negative, several, unknown, whole_number
from ulpscope._common.progress import bar
from ulpscope._common.result import count
from ulpscope._experiments.sweep.child import Died
from ulpscope._experiments.sweep.job import Job
from ulpscope._operators.families import FINITE, LAYOUTS, VALUES
from ulpscope._sides.draws import main_input
from ulpscope._sides.gradients import input_names
from ulpscope._sides.state import keeping_random_state, seeded
from ulpscope._verdict.function_spec import FunctionSpec
from ulpscope._verdict.specs import as_spec

from .axes import chosen_lengths, fixed_axes, learn_axes, structure_of
from .case import Case, Space
from .failures import failures_of
from .outcomes import REFUSED, SOUND, UNDEFINED, Judged
from .plan import CheckPlan
from .process import Hung, Process, can_fork, uses_jax
from .result import Check, doubt_about, frame_of
from .runner import Runner

_FEWER_LENGTHS = (
    "JAX compiles for each shape, so fewer lengths were tried. sizes= asks for others, and a reference "
    "under jax.jit saves time"
)


def _names(what: str, given: Any, usual: Sequence[str], known: Collection[str]) -> list[str]:
    names = usual if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise unknown(what, name, known)
    return list(names)


def _dtypes(given: Any, own: str) -> list[str]:
    """The most precise comes first, since a fault shows best in it."""
    names = list(
        dict.fromkeys(as_dtype(each).name for each in several("dtypes", own if given is None else given))
    )
    if strange := [name for name in names if is_integer(DTYPES[name]) and name != own]:
        raise UlpscopeError(f"The inputs are {own}, which cannot be rounded to {strange[0]}.")
    return sorted(
        names, key=lambda name: 0 if is_integer(DTYPES[name]) else -format_of(DTYPES[name]).precision
    )


def _made_by(function: Any) -> Any:
    """The example, from a function without sizes."""
    try:
        with seeded(0):
            return function()
    except Exception as error:
        raise UlpscopeError(f"{function.__name__}() raised {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def _started(job: Job, space: Space, first: Case, timeout: float | None, progress: Any) -> Iterator[Runner]:
    """With the axes learnt and the example tried, in a new interpreter if both sides work in one."""
    ways = [False, True] if can_fork(job) else [False]
    for forked in ways:
        with contextlib.ExitStack() as stack:
            try:
                runner = Runner(Process(job, forked), space, timeout, progress)
                stack.callback(runner.process.stop)
                runner.space = _learnt(runner, first)
            except UlpscopeError:
                if forked is ways[-1]:
                    raise
                continue
            # An operator that this process has registered is missing from a new one.
            if runner.visit(first.but(sizes=runner.space.sizes)).outcome != REFUSED or forked is ways[-1]:
                yield runner
                return


def _learnt(runner: Runner, first: Case) -> Space:
    def is_defined(space: Space, length: int) -> bool:
        return not runner.undefined(space, first.but(sizes=(length,)))

    space = runner.space
    if callable(space.example.given):
        space = learn_axes(space, is_defined)
    if reason := runner.undefined(space, first.but(sizes=space.sizes)):
        raise UlpscopeError(f"The example has no defined result in {first.dtype}: {reason.rstrip('.')}.")
    return learn_axes(space, is_defined)


def _check_gradients(plan: CheckPlan, base: Case, is_full: bool) -> list[str]:
    """Gives notes on the gradients that could not be checked."""
    runner = plan.runner
    try:
        runner.wrt[base.dtype], missing = runner.differentiable(base)
    except Died as death:
        runner.judged[base.but(grad=True)] = Judged(
            "hung" if isinstance(death, Hung) else "crashed", str(death)
        )
        return []
    if runner.wrt[base.dtype]:
        plan.run(base.but(grad=True), is_full)
    return [f"the kernel's result carries no gradient for {', '.join(missing)}"] if missing else []


def _notes(runner: Runner, is_quiet_about_lengths: bool) -> Iterator[str]:
    space = runner.space
    if fixed := fixed_axes(space):
        yield f"not varied, since the reference or an input's structure fixes the length: {', '.join(fixed)}"
    longest = [max(case.sizes[i] for case in runner.judged) for i in range(len(space.axes))]
    short = [f"{axis.name} above {n}" for axis, n in zip(space.axes, longest, strict=True) if n < 1024]
    if short and not is_quiet_about_lengths:
        yield f"not tried, as too large unless sizes= asks for it: {', '.join(short)}"
    if not callable(space.example.given):
        inputs = space.example.inputs
        for i, (name, x) in enumerate(zip(space.names, inputs.arrays, strict=True)):
            if structure := "quantised" if i in inputs.quantised else structure_of(x):
                yield f"{name} is {structure}, so it is kept as it is; a function of sizes can vary it"
    elif not space.axes:
        yield "no shape was varied; give the function named sizes, as in draw(rng, rows=4, columns=32)"
    shared = (case for case, found in runner.judged.items() if found.is_shared and found.outcome == UNDEFINED)
    if families := " or ".join(dict.fromkeys(case.values for case in shared)):
        yield f"the kernel and the reference are both faulty on {families} values, which is no failure"
    if unsteady := sum(
        found.is_unsteady and (found.outcome == SOUND or found.is_slight) for found in runner.judged.values()
    ):
        yield f"the kernel's results vary between runs in {count(unsteady, 'case')}, within rounding"


@keeping_random_state()
def check(
    kernel: Any,
    reference: Any,
    inputs: Any,
    *,
    dtypes: Any = None,
    sizes: Any = None,
    values: Any = None,
    layouts: Any = None,
    grad: bool = True,
    precision: Any = None,
    seed: int = 0,
    timeout: float | None = None,
    progress: bool | None = None,
) -> Check:
    """Look for the shapes, layouts and values on which `kernel` or its gradients differ from `reference`.

    `inputs` is one example, as a tuple or a dict, or a function of named sizes with defaults, such as
    `draw(rng, rows=4, columns=32)`. `dtypes` defaults to the example's.

    `sizes` lists the lengths to try on every axis, or on some by name: `{"x.1": [64, 4096]}`. `values` and
    `layouts` list the families to try; `[]` leaves them out. Cases run in a child process, where one that
    takes more than `timeout` seconds counts as a hang. `precision` is the coarsest arithmetic that the
    kernel may use for its operands, as in `diagnose`.
    """
    if not callable(kernel) or not callable(reference):
        raise UlpscopeError("check takes two functions or modules: the kernel, and then its reference.")
    if inspect.isfunction(inputs) and not inspect.signature(inputs).parameters:
        inputs = _made_by(inputs)
    spec = as_spec(reference, {"precision": precision}, inputs)
    assert isinstance(spec, FunctionSpec)
    assert spec.definition
    if (example := spec.example) is None:
        raise UlpscopeError("check needs inputs: an example, or a function of named sizes.")
    families = _names("family of values", values, [each.__name__ for each in FINITE], VALUES)
    layouts, seed = _names("layout", layouts, list(LAYOUTS), LAYOUTS), whole_number("seed", seed)
    if timeout is not None and not non_negative("timeout", timeout):
        raise UlpscopeError("timeout must be above 0.")
    if "dtype" in example.takes and dtypes is not None:
        example.asked["dtype"] = as_dtype(several("dtypes", dtypes)[0]).name
    own = example.inputs.arrays[main_input(example.inputs)].dtype.name
    dtypes, job = _dtypes(dtypes, own), Job(spec, [spec.side(kernel)], [], [seed], 1)
    for dtype in dtypes if is_integer(DTYPES[own]) else ():
        spec.cast(job.sides, dtype)  # raises if there is no module for the dtype to apply to
    space = Space(example, tuple(input_names(spec.definition, example.inputs)))
    first, notes = Case(own if own in dtypes else dtypes[0], (), seed=seed), []
    with (
        contextlib.closing(bar(None, "check", progress, unit=" cases")) as shown,
        _started(job, space, first, timeout, shown) as runner,
    ):
        plan = CheckPlan(runner, chosen_lengths(runner.space, sizes), families, layouts, uses_jax(job))
        if plan.compiles and sizes is None:
            notes.append(_FEWER_LENGTHS)
        for dtype in dtypes:
            start, is_full = Case(dtype, runner.space.sizes, seed=seed), dtype == dtypes[0]
            if (base := plan.run(start, is_full)) and grad:
                notes += _check_gradients(plan, base, is_full)
        failures = failures_of(plan)
    doubt = "" if failures else doubt_about(runner.judged)
    return Check(
        kernel=job.sides[0].name,
        reference=spec.name,
        ok=not (failures or doubt),
        failures=failures,
        doubt=doubt,
        outcomes=dict(Counter(found.outcome for found in runner.judged.values()).most_common()),
        notes=tuple(dict.fromkeys([*notes, *_notes(runner, bool(failures or plan.chosen))])),
        seed=seed,
        frame=frame_of(runner.space, runner.judged, failures),
        _job=job,
        _space=runner.space,
        _judged=runner.judged,
        _topics=plan.topics,
        _wrt=runner.wrt,
        _values=tuple(families),
        _forked=runner.process.is_forked,
    )
