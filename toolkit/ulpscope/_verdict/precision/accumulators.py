"""Whether a narrow accumulator explains what a kernel adds to its recipe's result.

A kernel sums codes and scales afterwards, so that its roundings cannot be repeated bit for bit.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from ulpscope._arrays.formats import FLOATS, Array
from ulpscope._arrays.quantisation.precisions import Precision
from ulpscope._arrays.quantisation.quantiser import ROW, TENSOR, Integers
from ulpscope._interpreters.edits import running_sum
from ulpscope._interpreters.operands import Operand

from .recipes import SMALL_STEP, Fit, OperandChoice, RecipeSearch
from .statistics import explains, norm

# The running sum of a product is sampled this many times.
_PARTIAL_SUMS = 16
# The numbers of terms after which a kernel may round its sum.
_TILES = (1, 8, 32)
# A simulated accumulator explains a residual if it leaves at most this share of it.
_LEFT = 0.3
# A real accumulator's noise may be this many times that of the worst simulated one.
_NOISIER = 3.0
# Tensor cores keep a few bits more than float16 has, which is no mistake of a kernel's.
LEAST_ERROR = FLOATS["float16"].eps / 3
_SHORT = np.iinfo(np.int16)


def _root_of_partial_sums(a: Array, b: Array) -> Array:
    total = squares = np.zeros(())
    for terms in np.array_split(np.arange(a.shape[-1]), _PARTIAL_SUMS):
        part = slice(terms[0], terms[-1] + 1)
        total = total + a[..., part] @ b[..., part, :]
        squares = squares + np.square(total)
    return np.sqrt(squares / _PARTIAL_SUMS)


def _in_floats(search: RecipeSearch, fit: Fit, at: int, lasts: Callable[[], bool]) -> str:
    step, residual = search.tape.steps[at], search.value - fit.predicted
    a, b = (fit.values[slot] for slot in step.args)
    noisiest = 0.0
    for name, tile in itertools.product(("bfloat16", "float16"), _TILES):
        simulated = search.result_with(fit, at, running_sum(step, FLOATS[name], tile, a, b))
        if norm(search.value - simulated) < _LEFT * norm(residual):
            return f"a running sum in {name} gives nearly its result"
        noisiest = max(noisiest, norm(simulated - fit.predicted))
    if norm(residual) > _NOISIER * noisiest:
        return ""
    # The noise of a quantised operand follows the size of the terms, in whichever order they are added.
    order = np.random.default_rng(0).permutation(a.shape[-1])
    sizes = (
        _root_of_partial_sums(a, b),
        _root_of_partial_sums(a[..., order], b[..., order, :]),
        np.sqrt(np.square(a) @ np.square(b)),
    )
    # A small step keeps what follows linear.
    effects = [search.result_with(fit, at, fit.values[at] + SMALL_STEP * x) - fit.predicted for x in sizes]
    own, *rivals = (x / search.size for x in (*effects, fit.predicted))
    if explains(residual / search.size, own, rivals) and not lasts():
        return "what it adds to each result follows the size of that result's running sum"
    return ""


def _in_integers(
    search: RecipeSearch, precision: Precision, factors: list[Operand]
) -> Iterator[tuple[Fit, Array]]:
    """Each recipe that lets a kernel sum its codes, with the result if it does that in 16 bits."""
    scalings = [each for each in precision.scalings() if each.block in (TENSOR, ROW)]
    for pair in itertools.product(scalings, repeat=2):
        if pair[0].rule is not pair[1].rule:
            continue
        chosen = dict(zip(factors, map(OperandChoice, pair), strict=True))
        fit = search.fit(tuple(chosen.get(each, OperandChoice()) for each in search.operands), search.plain)
        first, second = (
            own.codes(each.as_rows(fit.values[each.source])).scales.ravel()
            for own, each in zip(pair, factors, strict=True)
        )
        at, unit = factors[0].product, np.outer(first, second)
        sums = np.rint(fit.values[at] / unit)
        for held in ((sums - _SHORT.min) % 2**_SHORT.bits + _SHORT.min, sums.clip(_SHORT.min, _SHORT.max)):
            yield fit, search.result_with(fit, at, held * unit)


def narrow_accumulator(
    whole: RecipeSearch, found: Fit, precision: Precision, lasts: Callable[[], bool]
) -> tuple[Fit, str] | None:
    """The kernel's recipe and the evidence, if it has one. No rounding error `lasts` under dither."""
    search = whole.corner or whole
    fit = search.fit(found.recipe, search.plain)
    if not (error := norm(search.value - fit.predicted)) > LEAST_ERROR * norm(search.exact):
        return None
    for at in dict.fromkeys(each.product for each in search.operands):
        factors = [each for each in search.operands if each.product == at]
        shapes = [fit.values[each.source].shape for each in factors]
        if search.tape.steps[at].name != "matmul" or len(shapes[1]) < 2 or shapes[0][-1] < _PARTIAL_SUMS:
            continue
        if evidence := _in_floats(search, fit, at, lasts):
            return found, evidence
        if isinstance(precision.element, Integers) and all(len(shape) == 2 for shape in shapes):
            own, simulated = min(
                _in_integers(search, precision, factors),
                key=lambda x: norm(search.value - x[1]),
                default=(fit, fit.predicted),
            )
            if norm(search.value - simulated) < _LEFT * min(error, norm(search.value - own.predicted)):
                return whole.fit(own.recipe, whole.plain), "sums that overflow int16 give nearly its result"
    return None
