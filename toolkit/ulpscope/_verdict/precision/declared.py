"""Grades a result by the precision that its side may use, and splits its error into two parts."""

import dataclasses
import math

import numpy as np

from ulpscope._arrays.formats import FLOATS, Array
from ulpscope._arrays.quantisation.mistakes import mistakes
from ulpscope._arrays.quantisation.precisions import LIKELY, PRECISIONS, Precision
from ulpscope._common.result import figure, percent
from ulpscope._sides.side import Side
from ulpscope._verdict import thresholds
from ulpscope._verdict.accuracy import Accuracy
from ulpscope._verdict.edit_evidence import errors
from ulpscope._verdict.naming import find_edit_of
from ulpscope._verdict.terms import Cause, Edit, Symptom

from .accumulators import LEAST_ERROR, narrow_accumulator
from .allowance import Allowance
from .matching import explains_better, listed, precision_used, recipe_words
from .moves import Recipes
from .recipes import FEWEST_RESULTS, Fit, OperandChoice, RecipeSearch
from .statistics import norm

# A recipe with a fixed scale or another format may cost this many times the worst one of the declared format.
_MOST_COST = 4.0
# Where the format may cost this share of the result, no error can be told from it.
_HOPELESS = 0.6
# Beyond chance, this share of a sound kernel's squared error may outlast a dithering of its inputs.
_LASTING = 0.1


class Declared:
    """One result of a side that may use `precision`. `measured` has its figures in its own format."""

    def __init__(self, search: RecipeSearch, precision: Precision, side: Side, measured: Accuracy) -> None:
        self.search, self.precision, self.side, self.measured = search, precision, side, measured
        self._signal, self._recipes = norm(search.exact), Recipes(search, precision)

    def graded(self) -> Accuracy:
        """A recipe that reproduces the result settles it. Without one, the size of the error has to."""
        search, precision = self.search, self.precision
        if search.may_fit_by_chance:
            return self._by_size(Allowance(search, search.plain, precision))
        if search.reproduces(fit := self._recipes.sound()):
            return self._reproduced(fit)
        if found := self._mistake(mistaken := self._recipes.mistaken(fit), fit):
            return found
        for name in precision.siblings:
            if found := self._mistake(Recipes(search, PRECISIONS[name]).mistaken(fit), fit):
                return found
        if search.reproduces(fit := self._recipes.with_fixed_scales(fit)):
            return self._reproduced(fit)
        allowance = Allowance(search, fit, precision)
        proven = allowance.fit
        if found := self._narrow_accumulator(allowance) or self._edit(proven) or self._same_codes(allowance):
            return found
        if self._share(allowance.residual) < _HOPELESS and (wider := search.requantised(proven)):
            return Declared(wider, precision, self.side, self.measured).graded()
        if (by_size := self._by_size(allowance)).grade == "sound":
            return by_size
        return self._mistake_with_fixed_scale(mistaken, fit) or self._coarser() or by_size

    def reviewed(self) -> Accuracy:
        """For a result that its own format clears, as 16 bits do for errors of several roundings.

        That stands, unless the result shows a quantiser or a named mistake.
        """
        if self.search.reproduces(self.search.plain):
            return self.measured
        found = self.graded()
        is_explained = found.recipe or found._edit or found._cause is Cause.PRECISION_LOSS
        return found if is_explained else self.measured

    def _share(self, error: Array) -> float:
        return norm(error) / self._signal if self._signal else math.inf

    def _accuracy(self, grade: str, fit: Fit, finding: str = "", symptom: Symptom | None = None) -> Accuracy:
        """`fit` is the sound recipe, whose error is what the format costs."""
        search = self.search
        pairs = (search.value, search.exact), (fit.predicted, search.exact), (search.value, fit.predicted)
        total, cost, added = (self._share(a - b) for a, b in pairs)
        split = f"the format costs {_amount(cost)}, and the kernel adds {_amount(added)}"
        recipe = recipe_words(search, fit)
        return dataclasses.replace(
            self.measured,
            grade=grade,
            reason="",
            sqnr=_decibels(total),
            format_sqnr=_decibels(cost),
            added_sqnr=_decibels(added),
            recipe=recipe,
            _recipe=fit.recipe if recipe else (),
            notes=(f"it quantises {recipe}",) if recipe else (),
            _summary=f"{_amount(total)} from exact: {finding or split}",
            _added=np.abs(errors(search.value, fit.predicted, (self._signal or 1) / search.value.size**0.5)),
            _finding=finding or split,
            _cause=Cause.ROUNDING if grade == "sound" else symptom and symptom.cause,
            _symptom=symptom,
            _jumps=None,
        )

    def _reproduced(self, fit: Fit) -> Accuracy:
        search = self.search
        usual = Allowance(search, search.plain, self.precision)
        is_usual = all(
            not x.sound
            or (x.sound.element == self.precision.element and x.sound.rule in self.precision.rules)
            for x in fit.recipe
        )
        if is_usual or (ratio := norm(fit.predicted - search.exact) / norm(usual.whole)) <= _MOST_COST:
            return self._accuracy("sound", fit)
        evidence = f"that costs {figure(ratio)} times as much as scales that follow the values"
        step = "Fit the scale to these values: it clips them, or leaves most codes unused."
        symptom = Symptom("an unsuitable scale", evidence, step, Cause.RANGE)
        return dataclasses.replace(self._accuracy("faulty", fit, symptom=symptom), _recipe=())

    def _same_codes(self, allowance: Allowance) -> Accuracy | None:
        slope, most = allowance.slope(with_open=False)
        is_rounding = allowance.excess(allowance.rounding)[0] <= 1 and abs(slope) <= most
        # Nothing in a wider result says that 16 bits were used on the way, so its error has to be noise.
        is_assumed = self.search.form.bits > 16 and self._share(allowance.residual) > LEAST_ERROR
        return (
            self._reproduced(allowance.fit)
            if is_rounding and not (is_assumed and self._lasts(allowance))
            else None
        )

    def _mistake(self, fit: Fit, sound: Fit) -> Accuracy | None:
        search = self.search
        made = {i: x.mistake for i, x in enumerate(fit.recipe) if x.mistake}
        if len({x.name for x in made.values()}) != 1 or search.value.size < FEWEST_RESULTS:
            return None
        # In both factors a swap cancels, but for an odd last term, which it drops as other faults do.
        products = [search.operands[i].product for i, x in made.items() if x.cancels_in_pairs]
        if any(at and products.count(at) > 1 for at in products):
            return None
        mended = search.fit(tuple(OperandChoice(x.sound) for x in fit.recipe), fit)
        if not explains_better(search, fit, self.precision, sound, mended):
            return None
        first = next(iter(made.values()))
        conditions = (
            text.format(" and of ".join(self._where(fit, i) for i, x in made.items() if x.condition == text))
            for text in dict.fromkeys(x.condition for x in made.values())
        )
        cause = Cause.PRECISION_LOSS if first.name == "truncation" else Cause.DIFFERENT_FORMULA
        evidence = "the definition gives its result when quantised with that mistake"
        symptom = Symptom(first.name, evidence, first.advice, cause, is_never_meant=True)
        edit = Edit(listed(conditions), "", is_narrowing=False)
        found = self._accuracy("faulty", mended, symptom=symptom)
        notes = (f"without the mistake, it would quantise {found.recipe}",) if found.recipe else ()
        return dataclasses.replace(found, notes=notes, _edit=edit, _recipe=fit.recipe)

    def _where(self, fit: Fit, i: int) -> str:
        """The operand that has the mistake. In a product, some have the same effect on either factor."""
        search, mistake = self.search, fit.recipe[i].mistake
        names = [search.operands[i].label]
        for j, other in enumerate(fit.recipe):
            if other.sound and not other.mistake:
                recipe = list(fit.recipe)
                recipe[i], recipe[j] = OperandChoice(recipe[i].sound), OperandChoice(other.sound, mistake)
                if search.fit(tuple(recipe), fit).misfit <= 2 * fit.misfit:
                    names.append(search.operands[j].label)
        return " or ".join(dict.fromkeys(names))

    def _mistake_with_fixed_scale(self, mistaken: Fit, sound: Fit) -> Accuracy | None:
        """A missing clamp shows under no other scale, so nothing has hinted at it yet."""
        recipes = self._recipes
        if not self.precision.allows_fixed_scale:
            return None
        if any(x.mistake for x in mistaken.recipe) and (
            found := self._mistake(recipes.with_fixed_scales(mistaken), sound)
        ):
            return found
        unclamped = next(each for each in mistakes(self.precision) if "overflow" in each.changes)
        return self._mistake(recipes.with_fixed_scales(self.search.plain, unclamped), sound)

    def _lasts(self, allowance: Allowance) -> bool:
        return (allowance.lasting_share(self.side) or 0) > _LASTING

    def _narrow_accumulator(self, allowance: Allowance) -> Accuracy | None:
        found = narrow_accumulator(self.search, allowance.fit, self.precision, lambda: self._lasts(allowance))
        if not found:
            return None
        step = "Accumulate in float32 or int32, and round once at the end."
        symptom = Symptom("narrow accumulator", found[1], step, Cause.PRECISION_LOSS)
        return self._accuracy("faulty", found[0], symptom=symptom)

    def _edit(self, fit: Fit) -> Accuracy | None:
        # The rounding of a scale may have been chosen only because it absorbs part of a wrong factor.
        search, single = self.search, FLOATS["float32"]
        simpler = tuple(
            OperandChoice(x.sound and x.sound.but(scale_form=single, quotient_form=single))
            for x in fit.recipe
        )
        fits = [fit] if simpler == fit.recipe else [fit, search.fit(simpler, fit)]
        edits = (find_edit_of(search.quantised_tape(x), self.side, search.inputs, search.given) for x in fits)
        if not (edit := next(filter(None, edits), None)):
            return None
        evidence = "the edit reproduces its result, once the operands are quantised"
        step = "Remove that difference; no format explains it, and no tolerance should cover it."
        symptom = Symptom("", evidence, step, Cause.DIFFERENT_FORMULA)
        return dataclasses.replace(self._accuracy("faulty", fit, symptom=symptom), _edit=edit)

    def _coarser(self) -> Accuracy | None:
        own = self.precision
        coarser = [x for x in LIKELY if x.element.precision < own.element.precision]
        if not (found := precision_used(self.search, coarser)):
            return None
        finding = f"{found[0].name} explains that, but it is coarser than {own.name}"
        step = f"Compute in {own.name}, or else declare precision={found[0].name!r}."
        symptom = Symptom("a coarser format", "that recipe reproduces its result", step, Cause.PRECISION_LOSS)
        return dataclasses.replace(self._accuracy("faulty", found[1], finding, symptom), _recipe=())

    def _excess(self, allowance: Allowance) -> tuple[float, str]:
        """The residual over its limit, by the measure that finds it largest; and that in words."""
        if not np.array_equal(np.isfinite(self.search.value), np.isfinite(allowance.fit.predicted)):
            return math.inf, "it differs in NaN or infinities from every known recipe"
        (excess, place), (slope, most) = allowance.excess(allowance.whole), allowance.slope(with_open=True)
        if abs(slope) / most > excess:
            way = "large" if slope > 0 else "small"
            return abs(slope) / most, f"its results are {percent(abs(slope))} too {way}"
        return excess, f"its error{place} is {figure(excess)} times what {self.precision.name} allows"

    def _doubt(self, allowance: Allowance, cost: float) -> str:
        """Why an error that is no larger than the format's may still not be the format's."""
        name = self.precision.name
        if cost > _HOPELESS:
            return f"on these inputs {name} may leave too little of the result to judge"
        if allowance.is_below_format:
            return f"what it adds is more than rounding, but too little for {name}"
        is_in_view = self.precision.is_standard and all(each.is_stored for each in self.search.operands)
        if is_in_view and allowance.excess(allowance.same_recipe)[0] > 1:
            return f"its error is no larger than that of {name}, but no variant of {name} gives its result"
        if (lasting := allowance.lasting_share(self.side)) is None:
            return "no known recipe reproduces it, and it cannot be run again to tell noise from a fault"
        if lasting > _LASTING:
            return (
                f"no known recipe reproduces it, and {percent(min(lasting, 1))} of its error stays when the "
                "inputs are dithered: that is a fault, or weights that were quantised in another way"
            )
        return ""

    def _is_spread_otherwise(self, allowance: Allowance) -> bool:
        """Whether its error is noise of a legitimate size in all. A rotation moves that between results."""
        most = thresholds.PRECISION_FAULT * norm(allowance.whole)
        if not (allowance.open and norm(allowance.residual) <= most):
            return False
        return (lasting := allowance.lasting_share(self.side)) is not None and lasting <= _LASTING

    def _by_size(self, allowance: Allowance) -> Accuracy:
        """Against the worst legitimate recipe, for the operands whose own was not found."""
        fit, name, unknown = allowance.fit, self.precision.name, self._share(allowance.of_format)
        cost = math.hypot(self._share(fit.predicted - self.search.exact), unknown)
        finding = f"the format costs at most {_amount(cost)}" if allowance.open else ""
        excess, evidence = self._excess(allowance)
        closest = recipe_words(self.search, fit)
        notes = [f"the nearest known recipe quantises {closest}"] if closest else []
        if excess > thresholds.PRECISION_FAULT and not self._is_spread_otherwise(allowance):
            step = (
                f"Fix it: {name} does not explain its error. If its recipe is unusual, write that into the "
                "reference, and declare no precision."
            )
            symptom = Symptom(
                f"beyond {name}", evidence, step, Cause.UNDECIDED if excess < math.inf else Cause.RANGE
            )
            accuracy = self._accuracy("faulty", fit, finding, symptom)
        elif reason := evidence if excess > 1 else self._doubt(allowance, cost):
            accuracy = dataclasses.replace(self._accuracy("unclear", fit, finding), reason=reason)
        else:
            accuracy = self._accuracy("sound", fit, finding)
            hidden = self._share(allowance.residual) / 2 if self.search.value.size >= FEWEST_RESULTS else cost
            notes.append(
                f"no known recipe reproduces it; its error is noise of a size that {name} explains, in which "
                f"a fault of {percent(hidden)} could hide"
            )
        recipe = closest and f"nearest known: {closest}"
        accuracy = dataclasses.replace(accuracy, recipe=recipe, _recipe=(), notes=tuple(notes))
        if not allowance.open:
            return accuracy
        return dataclasses.replace(accuracy, format_sqnr=_decibels(cost), added_sqnr=math.nan)


def _decibels(share: float) -> float:
    """The ratio of signal to noise, for an error that is this share of the result in norm."""
    return -20 * math.log10(share) if share else math.inf


def _amount(share: float) -> str:
    if not 0 < share < math.inf:
        return "an unbounded share" if share else "nothing"
    size = percent(share) if share >= 1e-4 else f"{share:.1e}"
    return f"{size} (SQNR {_decibels(share):.1f} dB)"
