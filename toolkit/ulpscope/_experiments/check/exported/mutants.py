"""Mutants of a reference: the edits that name bugs, each under a key that holds for every shape."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import FLOATS
from ulpscope._interpreters.edits import Change, Edits, Family, Kind, then
from ulpscope._interpreters.indexing_edits import wrong_reads
from ulpscope._interpreters.tape import Tape
from ulpscope._sides.side import Inputs

# The format that a careless kernel would hold something in.
_NARROWER = {"float64": ("float32",), "float32": ("float16",), "float16": ("float16", "bfloat16")}
# A length or a constant in an edit's description, either of which may follow the shape.
_NUMBER = re.compile(r"(?<![\w.])(?<!axis )-?\d[\d.]*(e[+-]?\d+)?")
# The output, the edited steps' names, the text without its numbers, and a count among edits alike in those.
Key = tuple[str, tuple[str, ...], str, int]
# In ULPs of 1, the size of a stray term: an epsilon, a threshold, or a step of a fixed-point format.
_STRAY = 8


def _small_errors(edits: Edits) -> Iterator[Change]:
    """These name no bug, but only a case with small values or many results shows them."""
    form, result, steps = edits.tape.form, edits.tape.result, edits.steps
    stray = _STRAY * form.eps
    for i in (i for i in dict.fromkeys([*edits.sums, result]) if i in edits.floats):
        yield Change(f"{stray:.2g} is added to {edits.title(i)}", {i: then(steps[i], lambda x: x + stray)})
    if result in edits.floats and form.bits < 32:
        truncating = then(steps[result], lambda x: np.trunc(x / form.ulp(x)) * form.ulp(x))
        yield Change("the result is truncated", {result: truncating})


class Mutants:
    """Of one dtype's cases. `described` has each mutant's text, with the numbers of its first case."""

    def __init__(self) -> None:
        self.described: dict[Key, str] = {}
        # Once it is set, a shape adds no mutants of the formula. Short axes make edits fit by chance.
        self.is_complete = False
        # A factor or a bound that is inserted keeps its first value, whatever later inputs suggest.
        self._inserted: dict[object, float] = {}

    def of_formula(self, output: str, tape: Tape, inputs: Inputs) -> dict[Key, Change]:
        """`inputs` must be ordinary ones, since some steps are recognised by their values."""
        with ieee():
            edits = Edits(tape, tape.run(inputs.arrays, {}))
            forms = [FLOATS[name] for name in _NARROWER.get(tape.form.name, [tape.form.name])]
            table = itertools.chain(edits.of_formula(), edits.of_rounding(forms), _small_errors(edits))
            changes = (change for entry in table for change in self._members(entry, tape))
            return self._keyed(output, tape, changes, may_add=not self.is_complete)

    def of_indexing(self, output: str, tape: Tape, inputs: Inputs) -> dict[Key, Change]:
        return self._keyed(output, tape, wrong_reads(inputs, [step.label for step in tape.steps]), True)

    def _members(self, entry: Change | Family, tape: Tape) -> Iterator[Change]:
        if isinstance(entry, Change):
            yield entry
        elif entry.is_integer:  # the least is the hardest to see
            yield from (entry.make(n) for n in itertools.islice(filter(None, entry.starts), 1))
        else:
            first = entry.make(start := entry.starts[0])
            if first.kind is Kind.INSERTED:
                start = self._inserted.setdefault(_NUMBER.sub("", first.condition), start)
            for factor in (1 + math.sqrt(tape.form.eps) / 2, 10, 0.1):
                yield entry.make(float(np.format_float_scientific(start * factor, 4)))

    def _keyed(self, output: str, tape: Tape, changes: Iterator[Change], may_add: bool) -> dict[Key, Change]:
        found, counts = {}, Counter[object]()
        for change in changes:
            kind = output, tuple(tape.steps[i].name for i in change.steps), _NUMBER.sub("", change.condition)
            counts[kind] += 1
            if not change.is_slight and ((key := (*kind, counts[kind])) in self.described or may_add):
                found[key] = change
                self.described.setdefault(key, change.condition)
        return found
