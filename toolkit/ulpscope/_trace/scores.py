"""The measures of a trace: how far a tensor is from its reference, and whether rounding accounts for it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS
from ulpscope._arrays.perturb import nudge
from ulpscope._interpreters.torch.calls import Call
from ulpscope._interpreters.torch.shadows import is_float, widened
from ulpscope._interpreters.traits import Trait
from ulpscope._references.noise import limit_for
from ulpscope._verdict.drift import truncation

from . import thresholds as limits

# Both are prime, so that no axis shares their period.
_SAMPLE, _POOL = 4093, 65521
_PIECE = 2**19


def unit(dtype: Any) -> float:
    """One rounding: the largest relative error of a correctly rounded result."""
    return float(torch.finfo(dtype).eps) / 2


def name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def sound_score(dtype: Any, terms: int = 1) -> float:
    """The score that a sound kernel stays within, where `terms` values meet in each result."""
    return limit_for(round(-math.log2(unit(dtype))), terms)


@functools.cache
def _pool() -> Any:
    form = FLOATS["float32"]
    return torch.from_numpy(nudge(np.ones(_POOL), form, np.random.default_rng(0)) / (form.eps / 2))


def perturbed(x: Any, amount: float, rng: np.random.Generator) -> Any:
    """Each value moved by about the relative `amount`."""
    if not is_float(x):
        return x
    size, start = x.numel(), int(rng.integers(_POOL))
    moves = _pool()[start : start + size] if start + size <= _POOL else _pool().roll(start)
    factors = (1 + amount * moves).to(x.device).repeat(max(math.ceil(size / _POOL), 1))
    return x * factors[:size].reshape(x.shape)


def _sample(x: Any) -> Any:
    x = x.reshape(-1)
    return x if len(x) <= _SAMPLE else x[torch.arange(_SAMPLE, device=x.device) * 2654435761 % len(x)]


def _quartile(x: Any) -> float:
    """The value that a quarter of the elements reach."""
    return float(x.kthvalue(len(x) * 3 // 4 + 1).values) if len(x) else 0.0


def _norm(x: Any) -> float:
    """The 2-norm, rescaled where its squares would leave float64's range."""
    if 1e-140 < (size := float(torch.linalg.vector_norm(x))) < 1e140 or not x.numel():
        return size
    peak = float(x.abs().max())
    return peak * float(torch.linalg.vector_norm(x / peak)) if 0 < peak < math.inf else peak


def is_finite(x: Any) -> bool:
    if is_float(x) and x.element_size() < (8 if x.is_complex() else 2):  # torch cannot add these up
        x = widened(x)
    return not is_float(x) or bool(x.sum().isfinite()) or bool(x.isfinite().all())


class Gap(NamedTuple):
    """Relative errors: of the whole in the 2-norm, that a quarter of the elements reach, and the largest."""

    overall: float = 0.0
    typical: float = 0.0
    worst: float = 0.0
    # NaN or infinity on one side only.
    unmatched: int = 0
    # The largest error over the largest value, which shows a few spoiled elements among many.
    peak: float = 0.0

    def roundings(self, unit: float = 1) -> float:
        """The overall error in units of `unit`. It is infinite if anything is unmatched."""
        return math.inf if self.unmatched else self.overall / unit

    @property
    def size(self) -> float:
        """The overall error, unless a few spoiled elements or many small ones are far worse."""
        return max(self.roundings(), max(self.peak, self.typical) / limits.TYPICAL)

    def measure(self, sound: float) -> str:
        """The field that shows the error: "typical" if small elements are far worse than the whole."""
        return "typical" if self.typical > max(sound, limits.TYPICAL * self.overall) else "overall"


MISMATCH = Gap(math.inf, math.inf, math.inf)


def worst_of(gaps: Sequence[Gap]) -> Gap:
    worst = Gap._make(max(column) for column in zip(Gap(), Gap(), *gaps, strict=True))
    return worst._replace(unmatched=sum(each.unmatched for each in gaps))


def _ordinary(got: Any, want: Any, dtype: Any) -> Any:
    """The elements that are finite in both and no mask's fill, which would set the scale. None is all."""
    low = not want.is_complex() and want.numel() and not want.min() > limits.MASK_FILL
    if is_finite(got) and is_finite(want) and not low:
        return None
    finite = got.isfinite() & want.isfinite()
    if not low:
        return finite
    agree = (got - want).abs() <= limits.MASK_ROUNDINGS * unit(dtype) * want.abs()
    large = finite & agree & (want <= limits.MASK_FILL)
    kept = finite & ~(large & (want <= max(torch.finfo(dtype).min / 4, limits.MASK_CERTAIN)))
    fill, rest = want[large & kept], want[kept & ~large]
    if len(fill) > limits.MASK_SHARE * want.numel() and len(rest):
        is_one_value = fill.min() > limits.MASK_SPREAD * fill.max()
        if is_one_value and limits.MASK_GAP * rest.abs().max() < -fill.max():
            return kept & ~large
    return kept


def gap(got: Any, want: Any, dtype: Any) -> Gap:
    """Between two tensors in float64, of which `got` came from `dtype`. Integers are equal or not."""
    if got.shape != want.shape:
        return MISMATCH
    if not is_float(got):
        return Gap(float((got != want).sum()) / max(got.numel(), 1))
    unmatched = 0
    if (where := _ordinary(got, want, dtype)) is not None:
        same = (got == want) | (got.isnan() & want.isnan()) | (got.isfinite() & want.isfinite())
        unmatched, got, want = int((~same).sum()), got[where], want[where]
    errors = got - want
    if not (size := _norm(errors)):
        return Gap(unmatched=unmatched)
    overall, errors, sizes = size / (_norm(want) or size), errors.abs(), want.abs()
    peak = float(errors.max() / sizes.max())
    relative = errors / sizes.clamp_(min=float(torch.finfo(dtype).tiny))
    return Gap(overall, _quartile(_sample(relative)), float(relative.max()), unmatched, peak)


class Scores(NamedTuple):
    """Errors divided by what one rounding of the inputs and one of the result do."""

    # The largest, as in a verdict.
    strict: float = 0.0
    # The largest, when no element is held to less than the tensor's mean allowance.
    at_scale: float = 0.0
    # What a quarter of the elements reach.
    typical: float = 0.0


class Yardstick:
    """Scores one result against its reference. Each probe refines the estimate of its sensitivity."""

    def __init__(self, got: Any, want: Any, dtype: Any, rounding: float) -> None:
        self.info = info = torch.finfo(dtype)
        self.want, self.where = want, _ordinary(got, want, dtype)
        # An overflow is no error of the kernel's if the exact result is out of range too.
        self.lost = self.where is not None and bool((~got.isfinite() & (want.abs() < info.max)).any())
        got, want = self._kept(got), self._kept(want)
        self.errors, self.sizes = (got - want).abs(), want.abs()
        self.rounding = (self.sizes * rounding).clamp_(min=max(info.tiny * unit(dtype), math.ulp(0)))
        self._spread: Any = None
        self.probes = 0

    def _kept(self, x: Any) -> Any:
        return x if self.where is None else x[self.where]

    def add(self, move: Any) -> None:
        """`move` is how far a probe moved each element. Where it left the domain, anything goes."""
        move = self._kept(move).abs().nan_to_num_(math.inf, math.inf)
        self._spread = move if self._spread is None else torch.hypot(self._spread, move)
        self.probes += 1

    def probe(self, result: Any) -> None:
        if result.shape == self.want.shape:
            self.add(result - self.want)

    @property
    def amplification(self) -> float:
        """How many times the probes move the result by more than its own rounding does."""
        if not self.probes or not self.errors.numel():
            return 0.0
        ratio = self._spread / math.sqrt(self.probes) / self.rounding
        overall = _norm(self._spread) / math.sqrt(self.probes) / _norm(self.rounding)
        return max(overall, _quartile(_sample(ratio)))

    def scores(self) -> Scores:
        if self.lost:
            return Scores(math.inf, math.inf, math.inf)
        if not self.errors.numel():
            return Scores()
        level = self.rounding + self._spread / math.sqrt(self.probes) if self.probes else self.rounding
        if not math.isfinite(mean := float(level.mean())):
            mean = float(level[level.isfinite()].mean().nan_to_num(0))
        strict, at_scale = self.errors / level, self.errors / level.clamp(min=mean)
        return Scores(float(strict.max()), float(at_scale.max()), _quartile(_sample(strict)))

    def settled(self, probe: Callable[[], Any], enough: Callable[[Scores], bool], most: int) -> Scores:
        """Add probes, doubling their number, until the scores are low enough or there are `most`."""
        done = 0
        while not enough(scores := self.scores()) and done < most and not self.lost:
            for _ in range(max(done, 2)):
                self.probe(probe())
            done += max(done, 2)
        return scores

    def largest_ulp(self) -> float:
        if self.lost or not self.errors.numel():
            return math.inf if self.lost else 0.0
        # With its fraction's bits cleared, a float64 is the power of two below it.
        binades = (self.sizes.contiguous().view(torch.int64) & 0x7FF << 52).view(torch.float64)
        return float((self.errors / binades.clamp_(min=self.info.tiny)).max()) / self.info.eps


def truncation_in(got: Any, want: Any, dtype: Any) -> str:
    """The evidence that a 16-bit or narrower result was truncated, if there is any."""
    if not (form := FLOATS.get(name_of(dtype))) or form.precision > limits.TRUNCATED_PRECISION:
        return ""
    value, exact = (_sample(widened(x)).cpu().numpy() for x in (got, want))
    with ieee():
        return truncation(value, exact, form)


def terms_of(call: Call) -> int:
    """About how many values meet in one result."""
    if Trait.PLAIN_MATMUL in call.traits:
        return int(call.operands[-2].shape[-1])
    if call.traits & (Trait.CONVOLUTION | Trait.ATTENTION):
        return int(max(call.operands[1][:1].numel(), 1))
    if torch.Tag.pointwise in call.func.tags or not call.operands:
        return 1
    most = max(each.numel() for each in call.operands)
    return int(max(most // max(call.results[0].numel(), 1), *call.operands[0].shape, 1))


def product_spread(call: Call, values: dict[int, Any]) -> Any:
    """For a real matrix product, the exact effect of independent relative errors of 1 in each factor."""
    *added, a, b = (values[id(each)] for each in call.operands)
    # A large weight is squared piece by piece, which spares a copy of it.
    pieces = b.split(max(_PIECE * b.shape[-1] // max(b.numel(), 1), 64), -1) if b.ndim > 1 else [b]
    squares = a.square()
    products = [squares @ piece.square() for piece in pieces]
    product = torch.cat(products, -1) if len(products) > 1 else products[0]
    product *= 2 * call.named.get("alpha", 1) ** 2
    product = product.sum(0) if call.name == "addbmm" else product
    beta = call.named.get("beta", 1)
    return (product + (added[0] * beta).square() if added and beta else product).sqrt_()
