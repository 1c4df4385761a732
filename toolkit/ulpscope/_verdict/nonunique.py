"""The verdict on results that have more than one right answer."""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np

from ulpscope._arrays.flush_to_zero import ieee
from ulpscope._arrays.formats import Array, is_integer, widen
from ulpscope._common.errors import NoReference
from ulpscope._common.result import percent
from ulpscope._references.inferred import Meaning
from ulpscope._references.invariants import (
    DECOMPOSES,
    RANKS,
    Reading,
    as_decomposition,
    as_selection,
    looks_decomposed,
    same_set,
    sound_residual,
)

from .accuracy import Accuracy
from .verdict import ROLES, Verdict, advice_for

Readings = Sequence[dict[str, Reading]]
_INVARIANT = "Compare an invariant, such as the residual or |V₁ᴴV₂|, instead of the factors themselves."
_TIES = "Compare the selected values, not their indices; or keep ties out of the test, or sort stably."


def seen(meanings: Sequence[Meaning]) -> tuple[set[str], list[Array]]:
    """The operations that the sides use, and what they decompose or rank."""
    for meaning in meanings:
        with contextlib.suppress(NoReference):
            _ = meaning.side.reruns and not meaning.side.is_exact and meaning.base
    watches = [meaning.watch for meaning in meanings]
    return {name for watch in watches for name in watch.names}, [
        key for watch in watches for key in watch.keys
    ]


def _verdict(
    meanings: Sequence[Meaning],
    name: str,
    figures: Sequence[Reading],
    limit: float,
    say: Callable[[float], str],
    answer: tuple[str, str, str],
    notes: Sequence[str] = (),
) -> Verdict:
    culprit, cause, advice = answer
    accuracies = [
        Accuracy(
            meaning.side.label,
            grade="sound" if own.residual <= limit else "faulty" if culprit == role else "unclear",
            reason=say(own.residual) + f" as {own.name}" * (own.name != name),
            dtype=meaning.value.dtype.name,
            max_rel=own.residual,
        )
        for role, meaning, own in zip(ROLES, meanings, figures, strict=True)
    ]
    reference = f"the defining property of {name}" + f"; a sound residual is under {limit:.1g}" * (limit > 0)
    return Verdict(culprit, cause, advice, None, accuracies[0], accuracies[1], reference, tuple(notes))


def _valid(readings: Readings, limit: float) -> list[list[str]]:
    return [[name for name, each in own.items() if each.residual <= limit] for own in readings]


def _one_valid(
    meanings: Sequence[Meaning],
    readings: Readings,
    limit: float,
    near: float,
    say: Callable[[float], str],
    wide: Callable[[int, str], bool | None],
) -> Verdict | None:
    """`wide` says whether a side has that property once it is promoted."""
    valid = _valid(readings, limit)
    if all(valid):
        figures = [own[names[0]] for own, names in zip(readings, valid, strict=True)]
        answer = ("undecided", "different_formula", advice_for("unaligned"))
        return _verdict(meanings, valid[1][0], figures, limit, say, answer)
    if not any(valid):
        return None
    bad = valid.index([])
    if not (names := [name for name in valid[1 - bad] if name in readings[bad]]):
        return None
    name = min(names, key=lambda each: readings[bad][each].residual)
    holds = wide(bad, name)
    # A result far from the property may be meant as something else, unless the reference has it.
    if (limit == 0 and holds) or (readings[bad][name].residual > near and ROLES[bad] == "expected"):
        return None
    if readings[bad][name].residual <= 2.5 * limit:
        answer = ("undecided", "undecided", "Try more inputs: this residual is high, but proves no fault.")
    else:
        lost = holds or readings[bad][name].residual < 1e-3 * (limit > 0)
        cause = (
            "precision_loss"
            if lost
            else "undecided"
            if readings[bad][name].residual < near
            else "different_formula"
        )
        answer = (
            ROLES[bad],
            cause,
            f"Fix {ROLES[bad]}: its result is not {name}, and no tolerance should pass it.",
        )
    return _verdict(meanings, name, [own[name] for own in readings], limit, say, answer)


def _is_generic(matrix: Array) -> bool:
    """A matrix with structure, such as an orthogonal one, makes results valid by accident."""
    values = np.linalg.svd(widen(matrix), compute_uv=False)
    return bool(widen(matrix).all() and (values[..., -1] < values[..., 0] / 1.1).all())


def _why_apart(outputs: Sequence[Sequence[Array]], spectrum: Array, limit: float) -> tuple[str, str]:
    """The cause, and a note, for two valid decompositions."""
    pairs = [(widen(a), widen(e)) for a, e in zip(*outputs, strict=True)]
    close = max(limit**0.5, 4 * limit)

    def within(form: Callable[[Array], Array], bound: float) -> bool:
        return all(np.abs(form(a) - form(e)).max() <= bound * np.abs(e).max() for a, e in pairs)

    if within(np.asarray, 100 * limit):
        return "rounding", ""
    if within(np.abs, close) and not within(np.asarray, close):
        return "non_unique", "they differ by the signs or phases of whole vectors"
    if within(lambda x: np.sort(np.abs(x)), close) and not within(np.asarray, close):
        return "non_unique", "they give the values in another order"
    gaps = np.diff(np.sort(np.abs(spectrum))) if spectrum.size else np.zeros(1)
    if gaps.size and limit < gaps.min() < close:
        return "ill_conditioned", "some values lie so close that rounding turns their vectors"
    return (
        ("rounding", "")
        if within(np.asarray, close)
        else ("non_unique", "they are different bases for the same spaces")
    )


def decomposition(meanings: Sequence[Meaning], outputs: Sequence[Sequence[Array]]) -> Verdict | None:
    """For eigenvectors, an SVD or a QR, whole or in part. None if the results are no such thing."""
    arrays = meanings[0].inputs.arrays
    with ieee():
        spectra = all(len(own) == 1 and own[0].shape == arrays[0].shape[:-1] for own in outputs)
        spectra = spectra and arrays[0].ndim >= 2 and arrays[0].shape[-1] == arrays[0].shape[-2]
        if not (spectra or any(map(looks_decomposed, outputs))):
            return None
    names, keys = seen(meanings)
    used = any(map(DECOMPOSES.search, names))
    for matrix in (*arrays, *keys) if used or not spectra else ():
        with ieee():
            readings = [as_decomposition(matrix, own) for own in outputs]
            if not any(readings):
                continue
            limit = sound_residual(matrix, [*arrays[:1], *outputs[0], *outputs[1]])
            valid = _valid(readings, limit)
            if not any(valid) or not (used or _is_generic(matrix)):
                continue

        def say(residual: float) -> str:
            return f"residual {residual:.2g}"

        def wide(index: int, name: str, matrix: Array = matrix, limit: float = limit) -> bool | None:
            if len(outputs[index]) > 1 or meanings[index].promoted is None:
                return None
            with ieee():
                return as_decomposition(matrix, [meanings[index].base])[name].residual <= limit

        if not (shared := [name for name in valid[0] if name in valid[1]]):
            return _one_valid(meanings, readings, limit, 0.05, say, wide)
        figures = [own[shared[0]] for own in readings]
        with ieee():
            shapes = [[x.shape for x in own] for own in outputs]
            if shapes[0] != shapes[1] or not same_set(figures[0].invariant, figures[1].invariant, limit**0.5):
                answer = ("undecided", "different_formula", advice_for("unaligned"))
                return _verdict(
                    meanings,
                    shared[0],
                    figures,
                    limit,
                    say,
                    answer,
                    ["both are valid, but they hold different parts of the decomposition"],
                )
            cause, note = _why_apart(outputs, figures[0].invariant, limit)
        real = spectra and not any(x.dtype.kind == "c" for own in outputs for x in own)
        if real and cause == "rounding" and any(each.promoted or each.certified for each in meanings):
            return None  # sorted eigenvalues are unique, and a reference says more
        advice = advice_for(cause) if cause == "rounding" else _INVARIANT
        return _verdict(
            meanings, shared[0], figures, limit, say, ("neither", cause, advice), [note] * bool(note)
        )
    return None


def selection(meanings: Sequence[Meaning]) -> Verdict | None:
    """For the indices of a sort, a top-k or an argmax. None if the results are no such thing."""
    values, arrays = [meaning.value for meaning in meanings], meanings[0].inputs.arrays
    if not all(is_integer(x.dtype) and x.dtype != bool for x in values) or values[0].shape != values[1].shape:
        return None
    names, keys = seen(meanings)
    if not any(map(RANKS.search, names)) and values[0].size < 8:
        return None

    def say(share: float) -> str:
        return f"{percent(share)} of its indices are wrong" if share else "its indices are valid"

    for position, key in enumerate((*arrays, *keys)):
        with ieee():
            readings = [as_selection(key, x) for x in values]
        valid = _valid(readings, 0)
        if shared := [name for name in valid[0] if name in valid[1]]:
            figures = [own[shared[0]] for own in readings]
            if "any order" in shared[0] and all("any order" not in own[0] for own in valid):
                return None  # each is sorted, the other way round
            if np.array_equal(values[0], values[1]):
                answer, notes = (
                    ("neither", "rounding", "Both sides give the same indices, so test for equality."),
                    [],
                )
            else:
                order = not np.array_equal(figures[0].invariant, figures[1].invariant, equal_nan=True)
                notes = [
                    "they select the same values, "
                    f"{'in another order' if order else 'and break ties differently'}"
                ]
                answer = ("neither", "non_unique", _TIES)
            return _verdict(meanings, shared[0], figures, 0, say, answer, notes)

        # These have no rule here, but indices that pick equal values are equally right.
        if names & {"mode", "cummax", "cummin"} and not np.array_equal(values[0], values[1]):
            for name in readings[0].keys() & readings[1].keys():
                if np.array_equal(readings[0][name].invariant, readings[1][name].invariant):
                    figures = [Reading("indices of equal values", 0, key)] * 2
                    return _verdict(
                        meanings, figures[0].name, figures, 0, say, ("neither", "non_unique", _TIES)
                    )

        def wide(index: int, name: str, key: Array = key) -> bool | None:
            promoted = meanings[index].base if meanings[index].promoted else None
            found = None if promoted is None else as_selection(key, promoted).get(name)
            return None if found is None else found.residual == 0

        direct = position < len(arrays) and any(valid) and not all(valid) and values[0].size > 1
        if direct and (verdict := _one_valid(meanings, readings, 0, 0.0, say, wide)):
            return verdict
    return None
