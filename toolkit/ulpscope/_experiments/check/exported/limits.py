"""What a test allows one output on one input: a noise for each element, and three limits in units of it.

The noise is what rounding the inputs, the constants and every step of the reference does to that element.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS, Array, is_integer, keep_bits, round_to, widen
from ulpscope._experiments.tolerance.fit import round_up
from ulpscope._interpreters.edits import Change, Edits, then
from ulpscope._interpreters.tape import Tape, TapeStep
from ulpscope._sides.side import Inputs
from ulpscope._verdict.edit_evidence import NO_MATCH, UNEDITED, Evidence
from ulpscope._verdict.thresholds import WIDE_SOUND_NORM

from .runtime import as_numbers, error_sizes, signed_errors

_NOISY_RUNS = 10
# Another algorithm may take this many more steps than the reference, each rounded at the result's size.
_MORE_ROUNDINGS = 3
# The factor on the largest errors seen. In 32 bits and more, it is what a verdict allows another algorithm.
_NARROW_ROOM, _WIDE_ROOM = 1.3, WIDE_SOUND_NORM
# The errors of a sound kernel stay within this many standard deviations of their expected size.
_SIGMAS = 3
# The mean error that rounding may have where results are not spread evenly between two floats. A truncation
# has about 0.7. In 32 bits and more, libraries' functions may lean to one side by all of their error.
_NARROW_BIAS, _WIDE_BIAS = 0.2, 1.0


class Sizes(NamedTuple):
    """The worst error, the root mean square and the mean in units of noise, or the limits on them."""

    worst: float
    typical: float
    bias: float

    def over(self, limits: "Sizes") -> float:
        """Above 1 if a test with those limits fails."""
        return max(size / limit for size, limit in zip(self, limits, strict=True))


class ExpectedOutput:
    """One output of the reference on one input."""

    def __init__(self, tape: Tape, inputs: Inputs, dtype: np.dtype) -> None:
        """`dtype` is that of the kernel's result."""
        self.tape, self.dtype, self._rng = tape, dtype, np.random.default_rng(0)
        # The tape runs in float64, so the errors of that format are modelled in float32 and scaled down.
        self._model = min(tape.form, FLOATS["float32"], key=lambda form: form.precision)
        with ieee():
            self._run = Evidence(tape, inputs, tape.result_on(inputs.arrays, {}), self._model, None)
            self._exact = self._run.predicted(UNEDITED)
        self.expected = self._exact if tape.form.bits > 16 or is_integer(dtype) else self._exact.astype("f4")

    @property
    def stays_in_range(self) -> bool:
        """Whether a kernel that holds every step in the result's format gives a finite result."""
        steps = [x for x in self._run.known if getattr(x, "dtype", None) == np.float64]
        largest = max(
            (np.abs(x[np.isfinite(x)]).max(initial=0) for x in steps[len(self._run.arrays) :]), default=0
        )
        return bool(largest < self.tape.form.largest and np.isfinite(self._exact).all())

    def _shared_errors(self) -> Iterator[tuple[int, TapeStep]]:
        """Roundings that many elements share: of a factor or its reciprocal, and of a scan's carry."""
        for i, step in enumerate(self.tape.steps):
            factors = [x for x in step.args if type(x) is float and abs(math.frexp(x)[0]) != 0.5]
            if step.varies and (step.name == "cumsum" or (step.name in ("mul", "div") and factors)):
                error = self._model.eps * (self._rng.random() - 0.5) / math.sqrt(2)
                yield i, then(step, functools.partial(np.multiply, 1 + error))

    def _errors(self) -> Array:
        """Of one simulated sound kernel."""
        with ieee():
            errors = self._run.noisy(Change("", dict(self._shared_errors())), self._rng) * 1.0 - self._exact
            return np.nan_to_num(errors, posinf=0, neginf=0) * (self.tape.form.eps / self._model.eps)

    @functools.cached_property
    def _samples(self) -> list[Array]:
        return [self._errors() for _ in range(_NOISY_RUNS)]

    @functools.cached_property
    def noise(self) -> Array:
        form = self.tape.form
        with ieee():
            noise = functools.reduce(np.hypot, map(np.abs, self._samples)) / math.sqrt(_NOISY_RUNS)
            if not is_integer(self.dtype):
                own = form.ulp(np.nan_to_num(np.abs(self._exact), posinf=0)) * math.sqrt(_MORE_ROUNDINGS / 12)
                # Processors flush subnormals only in the formats that have float32's range or more.
                noise = np.maximum(np.hypot(noise, own), 2.0**form.emin if form.emin < -100 else 0)
            return keep_bits(np.asarray(noise), 4)  # which compresses well

    def sizes(self, value: Array) -> Sizes:
        if value.shape != self.expected.shape:
            return Sizes(math.inf, math.inf, math.inf)
        with ieee():
            return Sizes(*error_sizes(signed_errors(as_numbers(value), self.expected, self.noise)))

    def result(self, change: Change) -> Array | None:
        """What the edited reference gives, rounded once. None if the edit changes nothing or cannot run."""
        with ieee():
            value = self._run.predicted(change)
            if (value == NO_MATCH).all() or (np.abs(value * 1.0 - self._exact) <= self.noise / 64).all():
                return None
            return value if is_integer(self.dtype) else round_to(value, self.dtype)

    def rounded_once(self) -> Array:
        with ieee():
            return self._exact if is_integer(self.dtype) else round_to(self._exact, self.dtype)

    def simulated(self, in_order: bool) -> list[Array]:
        """Results of sound kernels. Where values repeat, so do the errors of a sum added `in_order`."""
        with ieee():
            found = [np.asarray(self._exact + self._errors())]
            if in_order and not is_integer(self.dtype):
                form = max(self.tape.form, FLOATS["float32"], key=lambda each: each.precision)
                found.append(self._run.predicted(Edits(self.tape, self._run.known).in_order(form)))
            return [x if is_integer(self.dtype) else widen(round_to(x, self.dtype)) for x in found]

    def limits(self, seen: Iterable[Sizes] = (), is_strict: bool = False) -> Sizes:
        """With room beyond the errors that were `seen`, and unless strict, beyond the noise's own."""
        count, is_narrow = self.expected.size, self.tape.form.bits < 32
        # Elements share some errors, such as that of a row's sum, which then do not average out.
        means = (self.sizes(self._exact + x).bias for x in self._samples)
        spread = max(math.hypot(*means) / math.sqrt(_NOISY_RUNS), 1 / math.sqrt(count))
        usual = Sizes(
            _SIGMAS + math.sqrt(2 * math.log(count)),
            1 + _SIGMAS / math.sqrt(2 * count),
            (_NARROW_BIAS if is_narrow else _WIDE_BIAS) + _SIGMAS * spread,
        )
        every = [*seen, usual._replace(typical=1e-3) if is_strict else usual]
        room = _NARROW_ROOM if is_strict or is_narrow else _WIDE_ROOM
        return Sizes(*(round_up(room * max(each)) for each in zip(*every, strict=True)))
