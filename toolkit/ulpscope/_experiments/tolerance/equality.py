"""Results that involve no rounding. They are tested for equality, on inputs where both sides are exact."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ulpscope._arrays.formats import Array, format_of, is_integer
from ulpscope._common.errors import UlpscopeError
from ulpscope._experiments.cases import Prepared
from ulpscope._experiments.safe_range import probes, range_of
from ulpscope._operators.distributions import per_input, shape_text
from ulpscope._sides.detect import bound_to
from ulpscope._sides.resolve import isolated
from ulpscope._sides.side import Inputs
from ulpscope._verdict.operator_spec import OperatorSpec
from ulpscope._verdict.trial import Trial

# A safe range takes about this many exact results per shape.
RANGE_REFERENCES = 100
_RANGE_DRAWS = 20
# Small sizes, whose means have fractions on both sides of a half.
_SMALL = (2, -2, 3, -3, 6, -6, 7, -7)


class Cut(NamedTuple):
    """How an integer side drops the fraction that the other side keeps."""

    rule: str
    function: Callable[[Array], Array]
    # The same as code, for NumPy and torch alike.
    code: str


_CUTS = (
    Cut("cut towards zero", np.trunc, "trunc({0})"),
    Cut("rounded down", np.floor, "floor({0})"),
    Cut("rounded to nearest, ties to even", np.rint, "{0}.round()"),
    Cut("rounded to nearest, ties up", lambda x: np.floor(x + 0.5), "floor({0} + 0.5)"),
    Cut(
        "rounded to nearest, ties away from zero",
        lambda x: np.trunc(x + np.sign(x) / 2),
        "trunc({0} + sign({0}) / 2)",
    ),
)


class Range(NamedTuple):
    """Per shape, the largest |input| for which both sides are exact."""

    limits: Mapping[str, int] = {}
    # What a side does on a larger input.
    beyond: str = ""
    # Cases at the limits.
    edges: Sequence[Trial] = ()


def shapes_text(inputs: Inputs) -> str:
    return " and ".join(shape_text(x.shape) for x in inputs.arrays)


def magnitude(inputs: Inputs) -> int:
    """The largest |value| of the integer inputs."""
    return max(
        (max(int(x.max()), -int(x.min())) for x in inputs.arrays if x.size and is_integer(x.dtype)), default=0
    )


def whole(x: Array, cut: Cut | None) -> Array:
    return x if cut is None or is_integer(x.dtype) else np.asarray(cut.function(x.astype(np.float64)))


def _agree(trial: Trial, cut: Cut | None) -> bool:
    actual, expected = (outcome.value for outcome in trial.outcomes)
    if actual is None or expected is None:
        return False
    return bool(whole(actual, cut).tolist() == whole(expected, cut).tolist())


def cut_of(trial: Trial) -> Cut | None:
    """Where only one side keeps the dtype of integer inputs, the rule that it follows on small ones."""
    spec, arrays = trial.spec, trial.inputs.arrays
    if not (
        isinstance(spec, OperatorSpec) and spec.op.truncates and all(x.dtype.kind in "iu" for x in arrays)
    ):
        return None
    if sum(each.value is not None and is_integer(each.value.dtype) for each in trial.outcomes) != 1:
        return None
    rng, trials = np.random.default_rng(0), [trial]

    def small(x: Array, size: int) -> Array:
        values = rng.integers(1, abs(size), x.shape, x.dtype, endpoint=True)
        return -values if size < 0 and x.dtype.kind == "i" and rng.random() < 0.8 else values

    for size in _SMALL * 2 if all(side.reruns for side in trial.sides) else ():
        trials.append(Trial(spec, trial.sides, trial.inputs.replaced([small(x, size) for x in arrays])))
    return max(_CUTS, key=lambda cut: sum(_agree(each, cut) for each in trials))


def has_range(trial: Trial) -> bool:
    """Whether `safe_range` can probe these sides on inputs of this kind."""
    arrays = trial.inputs.arrays
    return (
        isinstance(trial.spec, OperatorSpec)
        and all(side.reruns for side in trial.sides)
        and all(x.size and x.dtype == arrays[0].dtype and x.dtype.kind in "iu" for x in arrays)
    )


def _limit(trial: Trial, cut: Cut | None) -> tuple[int, str]:
    spec, inputs = trial.spec, trial.inputs
    assert isinstance(spec, OperatorSpec)
    shape, found = per_input([x.shape for x in inputs.arrays]), []
    for side, outcome in zip(trial.sides, trial.outcomes, strict=True):
        assert outcome.value is not None
        if cut and not is_integer(outcome.value.dtype):
            # To be cut, a float needs digits for the fraction too.
            digits = (
                format_of(outcome.value.dtype).precision - max(x.size for x in inputs.arrays).bit_length()
            )
            found.append((2 ** max(digits, 0), f"{side.label} has too few digits to be cut to an integer"))
        elif not side.is_exact:
            given = isolated(side.name) if side.source and not side.build else bound_to(side, inputs)
            prepared = Prepared.of(spec, [given], Inputs.of(inputs.arrays))
            safe = range_of(spec.op, prepared, [shape], inputs.arrays[0].dtype, _RANGE_DRAWS)
            (limit,), (example,) = safe.limits.values(), safe.counterexamples.values()
            found.append((limit, f"{side.label} on {example}" if example else ""))
    return min([*found, (int(np.iinfo(inputs.arrays[0].dtype).max), "")])


def safe_for(samples: Sequence[Trial], cut: Cut | None, least_wrong: Mapping[str, int]) -> Range:
    """The range for each shape among `samples`. Raises, with a clause, if there is none.

    `least_wrong` has, per shape, the smallest magnitude of a draw on which the sides differed.
    """
    limits, beyond, edges = {}, "", list[Trial]()
    for shape, trial in {shapes_text(each.inputs): each for each in samples}.items():
        limit, example = _limit(trial, cut)
        if not limit:
            raise UlpscopeError(example)
        arrays = trial.inputs.arrays
        cases = list(probes([x.shape for x in arrays], arrays[0].dtype, limit, 4))
        # With several inputs there are many pairs of edge cases, of which a few are kept.
        kept = [*cases[: -4 : max(len(cases) // 6, 1)], *cases[-4:]]
        own = [Trial(trial.spec, trial.sides, trial.inputs.replaced(case)) for case in kept]
        if least_wrong.get(shape, limit + 1) <= limit or not all(_agree(each, cut) for each in own):
            raise UlpscopeError(f"the sides differ on inputs of {limit:,} or less")
        limits[shape], beyond, edges = limit, beyond or example, [*edges, *own]
    return Range(limits, beyond, edges)
