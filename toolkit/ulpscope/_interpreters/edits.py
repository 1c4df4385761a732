"""The table of edits: each way in which a kernel commonly differs from its reference, as changed steps."""

import enum
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ulpscope._arrays.formats import FLOATS, Array, Format

from .tape import ARITHMETIC, COUNT, REDUCTIONS, Tape, TapeSlot, TapeStep, rounded

# The formats that a kernel is likely to round to by mistake.
_USUAL = [FLOATS[name] for name in ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")]
_TILES = (4, 8, 16, 32, 64, 128, 256, 512, 1024)
_SAMPLE = 16  # An activation is recognised on this many of its elements.
_erf = np.vectorize(math.erf, otypes=[float])


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


# Any function in a group may have been written for another.
_LOOKALIKES: list[dict[str, Callable[[Array], Array]]] = [
    {
        "exact gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
        "gelu's tanh approximation": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
        "gelu's sigmoid approximation": lambda x: x * _sigmoid(1.702 * x),
        "silu": lambda x: x * _sigmoid(x),
        "relu": lambda x: np.maximum(x, 0),
        "hardswish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
        "softplus": lambda x: np.logaddexp(x, 0),
        "sigmoid": _sigmoid,
        "hardsigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
        "tanh": np.tanh,
    },
    {"exp": np.exp, "exp2": np.exp2, "expm1": np.expm1},
    {"log": np.log, "log2": np.log2, "log10": np.log10, "log1p": np.log1p},
    {"sqrt": np.sqrt, "rsqrt": lambda x: x**-0.5, "the reciprocal": np.reciprocal},
    {"sin": np.sin, "cos": np.cos},
    {"the square": np.square, "abs": np.abs},
    {"round": np.rint, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc},
]
_VERBS = {"add": "addition of", "sub": "subtraction of", "mul": "multiplication by", "div": "division by"}
_OPPOSITES = {"add": "sub", "sub": "add", "mul": "div", "div": "mul"}
_SELECTS = ("where", "masked_fill")


class Kind(enum.IntEnum):
    """From the simplest description to the least simple."""

    OMISSION = enum.auto()
    STRUCTURE = enum.auto()
    NAMED_CONSTANT = enum.auto()
    CONSTANT = enum.auto()
    INSERTED = enum.auto()  # a factor or a clamp that the reference does not have
    NARROWING = enum.auto()


@dataclass(frozen=True, eq=False)
class Change:
    condition: str
    steps: Mapping[int, TapeStep] = field(default_factory=dict)
    kind: Kind = Kind.STRUCTURE
    # A sound kernel may do as much: round a constant, or an intermediate result to 16 bits.
    is_slight: bool = False
    # The arrays that the kernel really reads, from its `Inputs`.
    read: Callable[[Any], Sequence[Array]] | None = None
    # Where the result is not written, and the value that stays there.
    unwritten: tuple[Array, float] | None = None
    # It rounds a running sum.
    is_accumulator: bool = False


class Family(NamedTuple):
    """Changes with one number to be fitted: a real number from one start, or an integer from several."""

    make: Callable[[Any], Change]
    starts: Sequence[float]
    is_integer: bool = False


def then(step: TapeStep, change: Callable[[Array], Array]) -> TapeStep:
    return replace(step, run=lambda *args: change(step.run(*args)))


def _first(step: TapeStep, change: Callable[[Array], Array]) -> TapeStep:
    return replace(step, run=lambda x, *rest: step.run(change(x), *rest))


def terms_in(step: TapeStep, first: Array) -> int:
    """How many terms each result of the step combines, given its first operand."""
    if step.name in REDUCTIONS:
        return math.prod(first.shape[axis] for axis in step.args[1])
    return first.shape[-1] if step.name == "matmul" else 1


def _weighted(step: TapeStep, weights: Array) -> TapeStep:
    """A reduction or a product whose terms count as often as `weights` says."""

    def weigh(x: Array) -> Array:
        if step.name == "matmul":
            return x * weights
        each = weights.reshape([n if axis in step.args[1] else 1 for axis, n in enumerate(x.shape)])
        if step.name == "sum":
            return x * each
        return np.where(each, x, -np.inf if step.name == "max" else np.inf)

    return _first(step, weigh)


def running_sum(step: TapeStep, form: Any, tile: int, x: Array, *rest: Any) -> Array:
    """The step's sum or product, with its total rounded after each tile of terms."""
    if step.name == "sum":
        axes, shape = rest[0], step.run(x, *rest).shape
        x = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*shape, -1)
    total: Any = 0.0
    for start in range(0, x.shape[-1], tile):
        terms = slice(start, start + tile)
        if step.name == "sum":
            total = rounded(total + x[..., terms].sum(-1), form)
        else:
            other = rest[0][terms] if rest[0].ndim == 1 else rest[0][..., terms, :]
            total = rounded(total + x[..., terms] @ other, form)
    return total


def _tf32(offset: int, x: Array) -> Array:
    """Cut to 11 significant bits, after adding `offset` to the bits of the float32 value."""
    return ((x.astype(np.float32).view(np.uint32) + offset) & 0xFFFFE000).view(np.float32).astype(float)


_TF32 = {"rounded to TF32": partial(_tf32, 0x1000), "truncated to TF32": partial(_tf32, 0)}


def misreadings(x: Array, label: str) -> Iterator[tuple[str, Callable[[Array], Array]]]:
    """The ways to index an input or a weight wrongly."""
    long_axes = [axis for axis, n in enumerate(x.shape) if n > 1]
    for axis in long_axes:
        along = f" along axis {axis}" if len(long_axes) > 1 else ""
        for shift in (1, -1):
            text = f"{label} is shifted by one index{along} (roll by {shift})"
            yield text, partial(np.roll, shift=shift, axis=axis)
        text = f"only index 0 of {label} is read{along}"
        yield text, partial(np.take, indices=np.zeros(x.shape[axis], int), axis=axis)
    if x.ndim and x.shape[-1] % 2 == 0:
        yield f"the halves of {label} are swapped", partial(np.roll, shift=x.shape[-1] // 2, axis=-1)
    if x.ndim > 1 and min(x.shape[-2:]) > 1:
        yield f"{label} is transposed", lambda x: x.swapaxes(-1, -2).reshape(x.shape)
        if x.shape[-1] != x.shape[-2]:
            swapped = (*x.shape[:-2], x.shape[-1], x.shape[-2])
            yield f"{label} is read in column-major order", lambda x: x.reshape(swapped).swapaxes(-1, -2)


class Edits:
    """The edits of one tape. `values` are the results of its steps on the given inputs."""

    def __init__(self, tape: Tape, values: Sequence[Any]) -> None:
        self.tape, self.steps, self.values = tape, tape.steps, values
        self.floats = [i for i, x in enumerate(values) if getattr(x, "dtype", None) == np.float64]
        self.computed = [i for i in self.floats if self.steps[i].operands and not self.steps[i].moves]
        self.sums = [i for i in self.computed if self._terms(i) > 1]

    def of_formula(self) -> Iterator[Change | Family]:
        """Of two edits with the same effect, the earlier has the better description."""
        yield from self._masks()
        yield from self._lookalikes()
        yield from self._reductions()
        for i, step in enumerate(self.steps):
            if step.overwriting:
                text = "the terms of a repeated index overwrite each other instead of adding up"
                yield Change(text, {i: replace(step, run=step.overwriting)})
        for i in sorted(self.computed, key=lambda i: self.steps[i].name not in ("add", "sub")):
            yield from self._left_out(i)
            yield from self._swapped(i)
        yield from self._constants()
        for i, step in enumerate(self.steps):
            if step.name == "constant":
                for text, misread in misreadings(self.values[i], step.label):
                    yield Change(text, {i: then(step, misread)})
        yield from self._inserted()

    def _terms(self, i: int) -> int:
        return terms_in(self.steps[i], self.values[self.steps[i].operands[0]])

    def _label(self, step: TapeStep, arg: Any) -> str:
        return self.steps[arg].label if type(arg) is TapeSlot else step.names.get(arg, f"{arg:.7g}")

    def title(self, i: int) -> str:
        return "the result" if i == self.tape.result else self.steps[i].label

    def _origin(self, i: int) -> int:
        """The step that computed what step `i` only moves."""
        while self.steps[i].moves and len(self.steps[i].operands) == 1:
            i = self.steps[i].operands[0]
        return i

    def _masks(self) -> Iterator[Family]:
        def diagonal(i: int, k: int, below: Any, above: Any, shift: int) -> Change:
            rows, columns = self.values[i].shape[-2:]
            moved = then(self.steps[i], lambda _: np.where(np.tri(rows, columns, k + shift), below, above))
            if k + shift >= columns - 1 or k + shift <= -rows:
                return Change("the mask is left out", {i: moved})
            return Change(f"the mask's diagonal moves by {shift}", {i: moved})

        def bound(i: int, shift: int) -> Change:
            moved = _first(self.steps[i], lambda x: x - shift)
            return Change(f"the mask's bound moves by {shift}", {i: moved})

        for i, (step, x) in enumerate(zip(self.steps, self.values, strict=True)):
            if np.ndim(x if isinstance(x, np.ndarray) else 0) > 1 and x.size and not step.moves:
                rows, columns = x.shape[-2:]
                below, above = x[..., -1, 0].flat[0], x[..., 0, -1].flat[0]
                lower = x.reshape(-1, rows, columns)[0] == below
                k = int(lower[0].sum() - 1 if lower[0, 0] else -lower[:, 0].argmax())
                if below != above and (x == np.where(np.tri(rows, columns, k), below, above)).all():
                    shifts = [1, -1, columns - rows, rows - columns]
                    yield Family(partial(diagonal, i, k, below, above), shifts, True)
            if step.name in ("lt", "le", "gt", "ge") and not step.varies:
                yield Family(partial(bound, i), [1, -1], True)

    def _lookalikes(self) -> Iterator[Change]:
        """A function is recognised by its values, so it may be fused or written out in several steps."""
        samples = {i: np.asarray(self.values[i]).flat[:_SAMPLE] for i in self.floats}
        for source, group in itertools.product(self.floats, _LOOKALIKES):
            shape = self.values[source].shape
            later = [i for i in self.computed if i > source and self.values[i].shape == shape]
            if not later or (self.steps[source].moves and source not in self._read_by(later)):
                continue
            results = np.array([samples[i] for i in later])
            for name, function in group.items():
                if np.allclose(expected := function(samples[source]), samples[source], 1e-6, 0):
                    continue
                for i in itertools.compress(later, (abs(results - expected) <= 1e-6 * abs(expected)).all(1)):
                    direct = replace(self.steps[i], run=np.array, args=(TapeSlot(source),))
                    yield Change(f"{name} is left out", {i: direct})
                    for other, run in (each for each in group.items() if each[0] != name):
                        yield Change(f"{other} is used in place of {name}", {i: replace(direct, run=run)})

    def _read_by(self, steps: Sequence[int]) -> set[int]:
        return {x for i in steps for x in self.steps[i].operands}

    def _reductions(self) -> Iterator[Change | Family]:
        """One loop may serve several sums of the same length, as in layer norm and attention."""
        for n in dict.fromkeys(map(self._terms, self.sums)):
            same = [i for i in self.sums if self._terms(i) == n]
            added = [i for i in same if self.steps[i].name in ("sum", "matmul")]
            tails = sorted({1, *(n % tile or tile for tile in _TILES if tile < n)})
            for group in dict.fromkeys([*zip(added or same), *itertools.pairwise(added), tuple(same)]):
                yield Family(partial(self._miscounted, group, "last", 0), tails, True)
                if self._divisors(group, 0):
                    yield Family(partial(self._shortened, group), tails, True)
                yield Family(partial(self._miscounted, group, "first", 0), [1], True)
                yield Family(partial(self._miscounted, group, "last", 2), tails[:3], True)
                yield Family(partial(self._miscounted, group, "first", 2), [1], True)
                yield from self._other_axes(group)
            for group in itertools.pairwise(same):  # a softmax among products of its length
                if self.steps[group[0]].name == "max" and len(same) > 2:
                    yield from self._other_axes(group)
            for i in added:
                if self.steps[i].name == "sum":
                    yield Family(partial(self._padded, i), sorted({-n % tile for tile in _TILES[:6]}), True)

    def _miscounted(self, group: Sequence[int], end: str, times: int, count: int) -> Change:
        weights = np.ones(n := self._terms(group[0]))
        if 0 < count < n:
            weights[slice(count) if end == "first" else slice(-count, None)] = times
        terms = f"{count} of {n} terms are" if count > 1 else f"of {n} terms is"
        text = f"the {end} {terms} {'counted twice' if times else 'left out'}"
        return Change(text, {i: _weighted(self.steps[i], weights) for i in group})

    def _divisors(self, group: Sequence[int], more: int) -> dict[int, TapeStep]:
        """The steps that turn those sums into means, for `more` terms than there are."""
        following = {i + 1: step for i in group for step in self.steps[i + 1 : i + 2]}
        means = {i: step for i, step in following.items() if COUNT in step.names.values()}
        return {i: replace(step, args=(step.args[0], step.args[1] + more)) for i, step in means.items()}

    def _shortened(self, group: Sequence[int], count: int) -> Change:
        change = self._miscounted(group, "last", 0, count)
        steps = {**change.steps, **self._divisors(group, -count)}
        return Change(f"{change.condition}, also from the divisor", steps)

    def _other_axes(self, group: Sequence[int]) -> Iterator[Change]:
        steps = {i: self.steps[i] for i in group}
        if any(step.name == "matmul" or len(step.args[1]) > 1 for step in steps.values()):
            return
        x, (own,), _ = steps[group[0]].args
        for axis, n in enumerate(self.values[x].shape):
            changed = {
                i: replace(each, args=(each.args[0], (axis,), each.args[2])) for i, each in steps.items()
            }
            changed |= self._divisors(group, n - self._terms(group[0]))
            yield Change(f"the reduction runs over axis {axis}, not {own}", changed)

    def _padded(self, i: int, count: int) -> Change:
        """Padding is loaded as 0, and goes through the same steps as a term, such as exp(0 - max)."""
        step, chain = self.steps[i], list[TapeStep]()
        source = self.steps[step.args[0]]
        while len(set(source.operands)) == 1 and not source.moves:
            chain.insert(0, source)
            source = self.steps[source.operands[0]]

        def run(x: Array, axes: Any, keepdims: bool, subtracted: Any) -> Any:
            term = np.zeros_like(step.run(x, axes, True)) - subtracted
            for each in chain:
                term = each.run(*(term if type(arg) is TapeSlot else arg for arg in each.args))
            return step.run(x, axes, keepdims) + max(count, 0) * step.run(term, axes, keepdims)

        padded = replace(step, run=run, args=(*step.args, source.args[1] if source.name == "sub" else 0.0))
        return Change(f"{count} zeros of padding enter the sum of {self._terms(i)} terms", {i: padded})

    def _left_out(self, i: int) -> Iterator[Change]:
        step, shape = self.steps[i], self.values[i].shape
        for kept in dict.fromkeys(step.operands):
            if kept not in self.floats or self.values[kept].shape != shape:
                continue
            text = f"{step.name} is left out"
            if step.name in _VERBS:
                if kept != step.args[0] and step.name in ("sub", "div"):
                    continue
                other = step.args[1] if kept == step.args[0] else step.args[0]
                text = f"the {_VERBS[step.name]} {self._label(step, other)} is left out"
                if step.name == "add" and type(other) is TapeSlot and np.isneginf(self.values[other]).any():
                    text = "the mask is left out"
            elif step.name in _SELECTS:
                text = "the mask is left out"
            elif step.name == "neg":
                text = f"the sign of {self.steps[kept].label} is not flipped"
            yield Change(text, {i: replace(step, run=np.array, args=(kept,))}, Kind.OMISSION)

    def _swapped(self, i: int) -> Iterator[Change]:
        step = self.steps[i]
        if step.name in _OPPOSITES:
            opposite, label = _OPPOSITES[step.name], self._label(step, step.args[1])
            text = f"the {_VERBS[step.name]} {label} is a {_VERBS[opposite].split()[0]}"
            yield Change(
                text.replace("a addition", "an addition"), {i: replace(step, run=ARITHMETIC[opposite])}
            )
        if step.name in ("sub", "div", "matmul"):
            yield Change(f"the operands of {step.name} are swapped", {i: replace(step, args=step.args[::-1])})
        for mask in step.operands:
            if step.name in _SELECTS and mask not in self.floats:
                yield Change("the mask is inverted", {mask: then(self.steps[mask], np.logical_not)})
        # A constant beside a root: sqrt(v + eps) against sqrt(v) + eps.
        j = self._origin(step.operands[0])
        inner = self.steps[j]
        for root, add in ((step, inner), (inner, step)):
            if root.name in ("sqrt", "rsqrt") and add.name == "add" and type(eps := add.args[1]) is float:
                power, is_inside = 1 if root.name == "sqrt" else -1, add is inner
                if is_inside or power == 1:
                    run = partial(_root, eps, power, not is_inside)
                    text = f"{self._label(add, eps)} is added {'outside' if is_inside else 'inside'} the root"
                    yield Change(text, {i: replace(step, run=run, args=inner.args[:1])})

    def _constants(self) -> Iterator[Change | Family]:
        uses: dict[float, list[tuple[int, int]]] = {}
        for i, step in enumerate(self.steps):
            for position, x in enumerate(step.args):
                if type(x) is float and math.isfinite(x):
                    uses.setdefault(x, []).append((i, position))
        for old, spots in uses.items():
            for group in dict.fromkeys([*zip(spots), tuple(spots)]):
                yield Family(make := partial(self._constant, old, group), [old])
                if self.steps[group[0][0]].names.get(old) == COUNT:
                    yield from (replace(make(old + d), kind=Kind.STRUCTURE, is_slight=False) for d in (-1, 1))
            if old > 0.5 and 1 - old in uses:  # a decay rate, as in beta * m + (1 - beta) * g
                yield Family(partial(self._constant, old, [*uses[1 - old], *spots]), [old])

    def _constant(self, old: float, spots: Sequence[tuple[int, int]], new: float) -> Change:
        """Each of `spots` is a step and the position of its argument that is `old`, or else 1 - `old`."""
        steps: dict[int, TapeStep] = {}
        for i, position in spots:
            step = steps.get(i, self.steps[i])
            value = float(new if step.args[position] == old else 1 - new)
            steps[i] = replace(step, args=(*step.args[:position], value, *step.args[position + 1 :]))
        name = step.names.get(old, f"the constant in {step.name}")
        if name == COUNT:
            name = f"the divisor of {step.label}"
        rounding = float(self.tape.form.ulp(np.array(old))) / 2
        if 1e-4 <= old < 1:  # it may be 1 - beta, which a kernel takes from a float32 beta
            rounding = max(rounding, FLOATS["float32"].eps / 4)
        kind = Kind.CONSTANT if step.names.get(old, COUNT) == COUNT else Kind.NAMED_CONSTANT
        return Change(f"{name} is {new:.7g}, not {old:.7g}", steps, kind, abs(new - old) <= 1.1 * rounding)

    def _inserted(self) -> Iterator[Change | Family]:
        def scaled(i: int, factor: float) -> Change:
            steps = {i: then(self.steps[i], lambda x: x * factor)}
            text = f"{self.title(i)} is multiplied by {factor:.7g}"
            if factor == -1:
                text = f"the sign of {self.title(i)} is flipped"
            return Change(text, steps, Kind.INSERTED, abs(factor - 1) <= self.tape.form.eps / 2)

        def offset(i: int, amount: float) -> Change:
            steps = {i: then(self.steps[i], lambda x: x + x.dtype.type(amount))}
            return Change(f"{amount:.7g} is added to {self.title(i)}", steps)

        def clamped(i: int, signs: tuple[float, float], bound: float) -> Change:
            low, high = (
                sign * bound if sign else default
                for sign, default in zip(signs, (-np.inf, np.inf), strict=True)
            )
            steps = {i: then(self.steps[i], lambda x: np.clip(x, low, high))}
            return Change(f"{self.title(i)} is clamped to [{low:.7g}, {high:.7g}]", steps, Kind.INSERTED)

        # A factor passes through a product unchanged, so it is tried only where a product ends.
        ends = [i for i in self.computed if self.steps[i].name not in ("mul", "div", "matmul", "sum", "neg")]
        for i in dict.fromkeys([self.tape.result, *sorted(self._read_by(ends) & set(self.floats))]):
            yield Family(partial(scaled, i), [1.0])
        for i, step in enumerate(self.steps):  # as in 1 + weight, or positions counted from 1
            if step.name in ("input", "constant", "arange") and self.values[i].dtype.kind in "if":
                yield from (offset(i, 1), offset(i, -1))
        leaves = [i for i in self.floats if self.steps[i].name in ("input", "matmul")]
        for i in dict.fromkeys([self.tape.result, *leaves]):
            if i in self.floats and (x := self.values[i][np.isfinite(self.values[i])]).size > 1:
                low, high = np.quantile(x, [0.1, 0.9]).tolist()
                yield Family(partial(clamped, i, (0, 1)), [high])
                yield Family(partial(clamped, i, (1, 0)), [low])
                yield Family(partial(clamped, i, (-1, 1)), [max(high, -low)])

    def in_order(self, form: Format) -> Change:
        """Every sum is added up from left to right in `form`."""
        added = {i: self.steps[i] for i in self.sums if self.steps[i].name in ("sum", "matmul")}
        return Change("", {i: replace(x, run=partial(running_sum, x, form, 1)) for i, x in added.items()})

    def of_rounding(self, forms: Iterable[Format] = _USUAL) -> Iterator[Change]:
        """The edits that make no difference in exact arithmetic."""
        yield from self._overflows()
        own = self.tape.form.precision
        inputs = tuple(i for i in self.floats if self.steps[i].name in ("input", "constant"))
        products = tuple(i for i in self.sums if self.steps[i].name == "matmul")
        for form in (x for x in forms if x.precision < own or x.bits == 16):
            narrowing = partial(Change, kind=Kind.NARROWING, is_slight=form.precision >= own)
            cut = partial(rounded, form=form)
            for group in dict.fromkeys([*zip([self.tape.result, *inputs, *self.computed]), inputs]):
                what = self.title(group[0]) if len(group) == 1 else "every input"
                steps = {i: then(self.steps[i], cut) for i in group}
                yield narrowing(f"{what} is rounded to {form.name}", steps)
            cuts = {f"rounded to {form.name}": cut}
            if form.name == "float16" and form.precision < own:  # TF32 has as many digits, and is likelier
                cuts = _TF32 | cuts
            for group, how in itertools.product(dict.fromkeys([*zip(products), products]), cuts):
                steps = {i: replace(self.steps[i], run=partial(_cut_product, cuts[how])) for i in group}
                yield narrowing(f"the operands of the matrix product are {how}", steps)
            for i, tile in itertools.product(self.sums, (1, *_TILES[1:6])):
                if self.steps[i].name in ("sum", "matmul") and form.bits > 8 and tile < self._terms(i):
                    steps = {i: replace(self.steps[i], run=partial(running_sum, self.steps[i], form, tile))}
                    text = f"the running sum is rounded to {form.name}"
                    if tile == 1:
                        yield narrowing(text, steps, is_slight=False, is_accumulator=True)
                    else:
                        yield narrowing(f"{text} after every {tile} terms", steps, is_accumulator=True)

    def _overflows(self) -> Iterator[Change]:
        for i, form in itertools.product(self.computed, (self.tape.form, FLOATS["float32"])):
            shift = self.steps[j := self.steps[i].operands[0]]
            if self.steps[i].name == "exp" and shift.name == "sub" and len(shift.operands) == 2:
                steps = {i: then(self.steps[i], partial(overflowing, form.largest))}
                steps[j] = replace(shift, run=np.array, args=shift.args[:1])
                text = f"{self.steps[shift.args[1]].label} is not subtracted, and exp overflows {form.name}"
                yield Change(text, steps, Kind.NARROWING)


def _root(eps: float, power: int, is_inside: bool, x: Array) -> Array:
    return (np.sqrt(x + eps) if is_inside else np.sqrt(x) + eps) ** power


def overflowing(largest: float, x: Array) -> Array:
    return np.where(np.abs(x) > largest, x * np.inf, x)


def _cut_product(cut: Callable[[Array], Array], a: Array, b: Array) -> Array:
    return cut(a) @ cut(b)
