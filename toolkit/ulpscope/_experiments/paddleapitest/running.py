"""From a line to a verdict and a tolerance."""

import dataclasses
import functools
import importlib.util
import math

import numpy as np

from ulpscope._arrays.formats import DTYPES, is_integer
from ulpscope._common.errors import UlpscopeError, whole_number
from ulpscope._common.progress import tracked
from ulpscope._common.result import figure
from ulpscope._experiments.tolerance.calibrate import ROUNDS
from ulpscope._experiments.tolerance.evidence import MIN_DRAWS, Drawer, NoTolerance, Study
from ulpscope._experiments.tolerance.tolerance import Tolerance
from ulpscope._references.exact import OperatorTruth
from ulpscope._sides.resolve import place
from ulpscope._sides.side import Exact, Inputs, Outcome, Side
from ulpscope._sides.tensors import library
from ulpscope._sides.worker.failures import one_line
from ulpscope._verdict.accuracy import Accuracy
from ulpscope._verdict.decision import Culprit
from ulpscope._verdict.grade import measure
from ulpscope._verdict.operator_spec import OperatorSpec
from ulpscope._verdict.trial import Trial
from ulpscope._verdict.verdict import Verdict

from .apis import translate
from .grammar import MAX_LINE, ApiCall, Unparsed, parse, written
from .inputs import cotangent, draw, fills_format
from .plan import View, held, operator_of
from .results import ApiCase
from .shrinking import Shrunk, shrink
from .sides import side_of

DRAWS = 50
FRESH_PER_DRAW = 2
FALSE_ALARM = 1e-2
_BUG_DRAWS = 5
# The ball operations that one line may spend where each draw needs an exact result.
_EXACT_WORK = 1e6
# The lines are tracked, and not each one's draws.
_untracked = functools.partial(tracked, show=False)


def _fitted(study: Study, case: Drawer, draws: int) -> Tolerance:
    study.finds_range = False
    study.run(case, draws, [FRESH_PER_DRAW * draws] * ROUNDS, FALSE_ALARM, _untracked, _BUG_DRAWS)
    return study.tolerance(*study.limits, FALSE_ALARM)


def _badness(verdict: Verdict) -> tuple[int, float]:
    return list(Culprit).index(Culprit(verdict.culprit)), float(np.nan_to_num(verdict.actual.score))


def _refusal(outcome: Outcome, torch: Accuracy, inputs: Inputs, device: str) -> str:
    """Why Paddle gives nothing to judge, and what is known without it."""
    why, dtypes = f"Paddle refuses it ({outcome.reason[:160]})", sorted({x.dtype.name for x in inputs.arrays})
    if outcome.status == "unsupported" and "kernel" in outcome.reason and device == "cpu":
        why = f"Paddle has no CPU kernel for it in {' and '.join(dtypes)}"
        if {"float16", "bfloat16"} & {*dtypes}:
            why += ", so it needs a CUDA device"
    if torch.status != "ok":
        return f"{why}; torch gives no result either"
    return f"{why}; torch alone is {torch.grade}, {torch._evidence()}"


def _stored_numbers(
    call: ApiCall, shrunk: Shrunk, wrt: str | None, paddle: Side, inputs: Inputs
) -> list[str]:
    """A note if Paddle's fault goes once the line's numbers are rounded, as its kernel may hold them."""
    a = shrunk.arguments
    numbers = {name: x for name in a.read if type(x := a.raw(name)) in (int, float) and not math.isnan(x)}
    for dtype in dict.fromkeys([DTYPES["float32"], inputs.arrays[0].dtype]):
        changed = {name: held(x, dtype) for name, x in numbers.items() if held(x, dtype) != x}
        if changed and not is_integer(dtype):
            plan, rounded = translate(call, shrunk.changes | changed)
            truth = OperatorTruth(operator_of(plan, rounded, wrt), inputs.arrays)
            overflows = any(map(math.isinf, changed.values()))
            if overflows or measure("", paddle.run(inputs), truth).grade == "sound":
                pairs = ", ".join(f"{numbers[name]!r} is {x!r}" for name, x in changed.items())
                return [f"Paddle's result fits the numbers as {dtype} holds them: {pairs}"]
    return []


def _judged(line: ApiCase, call: ApiCall, shrunk: Shrunk, wrt: str | None, seed: int, draws: int) -> ApiCase:
    """`line` with the verdict and the tolerance for its result, or for its gradient for `wrt`."""
    plan, a, notes = shrunk.plan, shrunk.arguments, []
    op, shapes = operator_of(plan, a, wrt), [x.shape for x in a.tensors.values()]

    def case(stream: int, index: int) -> Inputs:
        arrays = draw(a, rng := np.random.default_rng([seed, stream, index]))
        if op.forward:
            arrays += (cotangent(op.with_dy(shapes)[-1], op.result_dtype([x.dtype for x in arrays]), rng),)
        return Inputs(arrays, arrays)

    spec = OperatorSpec(op, checks_drift=all(isinstance(x, View) for x in plan.operands))
    sides = [side_of(backend, line.device, plan, a, op) for backend in ("paddle", "torch")]
    # The fitting draws are stream 0, and the fresh ones follow it.
    first = case(ROUNDS + 1, 0)
    if (outcome := sides[0].run(first)).status in ("unsupported", "raised"):
        raise UlpscopeError(
            _refusal(outcome, Trial(spec, sides[1:], first).accuracies[0], first, line.device)
        )
    if (other := sides[1].run(first)).value is None:
        notes.append(
            f"Paddle is compared with exact alone, as torch gave no result; {other.status}: {other.reason}"
        )
        sides[1] = Exact("exact")
        draws = max(
            min(
                draws,
                int(_EXACT_WORK / (1 + FRESH_PER_DRAW) / (op.cost([x.shape for x in first.arrays]) + 1)),
            ),
            MIN_DRAWS,
        )
    # Only this draw and the one with the largest gap are judged.
    study, tolerance, reason = Study(spec, sides, True, seed, most_judged=1), None, ""
    if shrunk.share < 1 and not shrunk.shortened:
        # The line's own shapes are so many shrunk cases at once, and fail if any of those does.
        study.kinds = math.ceil(1 / shrunk.share)
        study.note(f"it is extrapolated to the line's own shapes, {figure(study.kinds)} times as large")
    study.judge(trial := Trial(spec, sides, first, {0: outcome, 1: other}))
    if outcome.value is None:
        reason = "Paddle gave no result"
    elif outcome.value.size == 0:
        reason = "the result has no elements"
    elif sides[1].is_exact and is_integer(outcome.value.dtype):
        reason = "Paddle's result is an integer, and torch gives none"
    else:
        try:
            tolerance = _fitted(study, case, draws)
        except NoTolerance as error:
            reason = error.reason
            study.judge_suspects(_untracked)
    if tolerance and study.least_wrong and any(map(is_integer, study.result_dtypes)):
        tolerance, reason = None, "the sides give different integers, which no tolerance should pass"
    worst = max([trial, *study.worst], key=lambda each: _badness(each.verdict))
    if worst.verdict.actual.grade == "faulty":
        notes += _stored_numbers(call, shrunk, wrt, sides[0], worst.inputs)
    notes += _notes(call, shrunk, line.device)
    return dataclasses.replace(
        line, reason=reason, verdict=worst.verdict, tolerance=tolerance, notes=tuple(notes)
    )


def _notes(call: ApiCall, shrunk: Shrunk, device: str) -> list[str]:
    plan, a, notes = shrunk.plan, shrunk.arguments, []
    original = translate(call, {})[1]
    if shrunk.shortened:
        notes.append(
            "a length that rounding errors grow with was shortened, so neither the verdict nor the tolerance "
            "holds for the line's own shapes"
        )
    elif shrunk.changes:
        notes.append("every reduction kept its length; the line's own shapes were not run")
    for name, value in shrunk.changes.items():
        if name not in a.tensors and value != original.raw(name):
            notes.append(f"{name} shrank with the shapes, to {written(value)}")
    if any(x.place is not None for x in a.tensors.values()):
        notes.append(f"every tensor was placed on {device}, whatever its place= says")
    for name, x in a.tensors.items():
        if fills_format(a.api, name) and not is_integer(DTYPES[x.dtype]):
            notes.append(
                f"PaddleAPITest draws {name} from half of {x.dtype}'s range, which leaves little to round"
            )
    return [*notes, plan.pick[1]] if plan.pick else notes


def _ran(line: ApiCase, call: ApiCall, seed: int, draws: int) -> ApiCase:
    shrunk = shrink(call, line.backward)
    tensors, op = shrunk.arguments.tensors, shrunk.plan.op
    # A tensor that is no operand, such as a running mean, has no gradient.
    operands = {x.name for x in shrunk.plan.operands if isinstance(x, View)}
    floats = [name for name, x in tensors.items() if name in operands and not is_integer(DTYPES[x.dtype])]
    if line.backward and not (floats and op.gradients):
        raise UlpscopeError(f"the catalogue has no exact gradient of {op.name} for these inputs")
    for backend in ("paddle", "torch"):
        if importlib.util.find_spec(backend) is None:
            library(backend)  # it raises, and says how to install it
    shapes, changed = tuple(x.shape for x in tensors.values()), bool(shrunk.changes)
    line = dataclasses.replace(line, status="ran", shrunk=changed, shortened=shrunk.shortened, shapes=shapes)
    if not line.backward:
        return _judged(line, call, shrunk, None, seed, draws)
    results = {name: _judged(line, call, shrunk, name, seed, draws) for name in floats}
    verdicts = {name: each.verdict for name, each in results.items() if each.verdict}
    wrt = max(verdicts, key=lambda name: _badness(verdicts[name]))
    worst, notes = results.pop(wrt), []
    for name, other in results.items():
        limit = f"needs {other.tolerance._limits()}" if other.tolerance else "has no tolerance"
        notes.append(
            f"this is the gradient for {wrt}; that for {name} {limit}, and {verdicts[name]._headline()}"
        )
    return dataclasses.replace(worst, notes=(*worst.notes, *notes))


def check_options(seed: int, draws: int, device: str) -> None:
    whole_number("seed", seed)
    whole_number("draws", draws, MIN_DRAWS)
    place(f"paddle:{device}", None)
    if not device:
        raise UlpscopeError('device is "cpu", "cuda" or "cuda:1".')


def run_case(
    text: str, line: int, *, backward: bool = False, seed: int = 0, draws: int = DRAWS, device: str = "cpu"
) -> ApiCase:
    """Judge one line, or its gradients. Whatever is wrong with the line or a framework becomes the reason."""
    check_options(seed, draws, device)
    try:
        call = parse(text)
    except Unparsed as error:
        text = text if len(text) <= MAX_LINE else f"{text[:300]}..."
        return ApiCase(line, text, "unparsed", error.reason, backward=backward)
    skipped = ApiCase(line, text, "skipped", api=call.api, backward=backward, device=device)
    try:
        return _ran(skipped, call, seed, draws)
    except UlpscopeError as error:
        reason = str(error).rstrip(".")
    except Exception as error:  # one odd line must not end a file of thousands
        reason = f"ulpscope failed on it ({type(error).__name__}: {error})"
    return dataclasses.replace(skipped, reason=one_line(reason))
