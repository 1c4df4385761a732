"""For a tolerance that cannot tell a quantiser's mistakes from the format, a test against the recipe."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ulpscope._arrays.formats import Array, keep_bits, widen
from ulpscope._common.errors import NoReference, UlpscopeError
from ulpscope._common.result import count
from ulpscope._experiments.quantised import Planted
from ulpscope._verdict.edit_evidence import SOUND_RMS, SOUND_WORST

if TYPE_CHECKING:
    from ulpscope._experiments.tolerance.tolerance import Tolerance

# The factor on a sound kernel's own errors, where those come near the usual limits.
_ROOM = 1.5


def errors_over_noise(actual: Any, expected: Any, noise: Any) -> tuple[float, float]:
    """The worst and the root mean square."""
    actual = np.asarray(actual, "float64")
    assert actual.shape == expected.shape, f"shape {actual.shape}, not {expected.shape}"
    with np.errstate(all="ignore"):
        is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        errors = np.where(is_same, 0, np.nan_to_num(abs(actual - expected) / noise, nan=np.inf))
        return float(errors.max()), float(np.sqrt(np.mean(errors * errors)))


HELPER = inspect.getsource(errors_over_noise).replace(": Any", "").rstrip()


class QuantisedCases:
    """The tolerance's samples. `stored` has the expected result and the noise of each."""

    def __init__(self, t: Tolerance) -> None:
        assert t._pinned
        self.t, self._values = t, [x for trial in t._samples if (x := trial.outcomes[0].value) is not None]
        try:
            self._references = [
                t._pinned.on(x.inputs, y) for x, y in zip(t._samples, self._values, strict=True)
            ]
        except NoReference as error:
            raise UlpscopeError(f"The test stores the quantised reference's results, but {error}.") from None
        self.stored = [[each.expected, keep_bits(each.noise, 4)] for each in self._references]
        own = [self._errors(i, x) for i, x in enumerate(self._values) if t.culprit == "neither"]
        seen = np.nan_to_num(own, posinf=0).reshape(-1, 2).max(0, initial=0)
        self._limits = np.ceil(np.maximum([SOUND_WORST, SOUND_RMS], _ROOM * seen))

    def _errors(self, index: int, value: Array) -> tuple[float, float]:
        return errors_over_noise(widen(value), *self.stored[index])

    def _fails(self, index: int, value: Array) -> bool:
        return bool((self._errors(index, value) > self._limits).any())

    def assertions(self) -> list[str]:
        return [
            "worst, typical = errors_over_noise(actual, expected, noise)",
            "assert worst <= {:g} and typical <= {:g}".format(*self._limits),
        ]

    def notes(self, indices: Sequence[int]) -> list[str]:
        """What a test of these samples is, and what it catches."""
        t, failed = self.t, sum(self._fails(i, self._values[i]) for i in indices)
        caught: dict[Planted, bool] = {}
        for i in indices:
            for key, value in self._references[i].mistaken_results():
                caught[key] = caught.get(key, False) or self._fails(i, value)
        hidden = dict.fromkeys(name for (name, *_), is_caught in caught.items() if not is_caught)
        names = [name for name in dict.fromkeys(name for name, *_ in caught) if name not in hidden]
        lines = [
            f"ulpscope: {t._subject()}, on {t._where()}. Inputs: {t._cell()}, {t._drawn()}.",
            f"This test is against the quantised reference, since {t._unseparated()}.",
            f"It pins this recipe: {t.recipe}. Export it again if the kernel gets another.",
            "Each case stores its inputs, that reference's result in float64, and each element's noise: its "
            "typical error from rounding, and from codes that could round either way.",
            f"As measured, the kernel fails {failed or 'none'} of its {count(len(indices), 'stored case')}.",
            f"At fault: {t._blame()}." if t.stopgap else "",
            f"Of the quantiser's usual mistakes it catches: {'; '.join(names) or 'none'}.",
            f"It hides some kinds of: {'; '.join(hidden)}." if hidden else "",
        ]
        return list(filter(None, lines))
