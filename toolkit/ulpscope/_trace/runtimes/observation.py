"""One run of a version, part by part. Its values are kept in a file, so memory follows the largest part."""

import dataclasses
import functools
import math
import tempfile
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ulpscope._arrays.convert import to_array
from ulpscope._arrays.formats import Array
from ulpscope._interpreters.torch.runs import changed, labelled
from ulpscope._interpreters.torch.shadows import widened
from ulpscope._interpreters.version import Results, RunPart, Version
from ulpscope._sides.tensors import convert
from ulpscope._trace import thresholds as limits
from ulpscope._trace.scores import Yardstick, name_of, perturbed, sound_score, unit
from ulpscope._trace.traced_run import Tensors

# The operator of the parts that stand for a version's results, after all of its own.
RESULT = "result"


def tensor_of(x: Array) -> Any:
    return convert(np.array(x, order="C"), "torch")


def tensors_of(results: Results) -> Tensors:
    return labelled(changed(results, tensor_of), numbers=True)


def fingerprint(x: Any) -> tuple[float, float]:
    """Two norms, which no reshaping or order of axes changes. A mask's fill is left out."""
    sizes = x.double().abs().nan_to_num_(0, 0)
    sizes.masked_fill_(sizes >= -limits.MASK_FILL, 0)
    return float(torch.linalg.vector_norm(sizes)), float(sizes.sum())


class Shelf:
    """Tensors in a temporary file, by key."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: dict[Any, tuple[int, Any, Any]] = {}

    def __contains__(self, key: Any) -> bool:
        return key in self._places

    def __setitem__(self, key: Any, x: Any) -> None:
        self._places[key] = self._file.seek(0, 2), x.shape, x.dtype
        self._file.write(x.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)

    def __getitem__(self, key: Any) -> Any:
        start, shape, dtype = self._places[key]
        x = torch.empty(shape, dtype=dtype)
        self._file.seek(start)
        self._file.readinto(x.reshape(-1).view(torch.uint8).numpy().data)
        return x


class Kernel(NamedTuple):
    """A part against its own definition, on its own inputs. The scores are in roundings of its format."""

    strict: float = math.nan
    at_scale: float = math.nan
    max_ulp: float = math.nan
    # What a sound kernel stays within.
    limit: float = math.nan


class Seen(NamedTuple):
    # Without its arrays.
    part: RunPart
    dtype: Any
    shape: tuple[int, ...]
    inputs: tuple[tuple[str, tuple[int, ...]], ...]
    # Only floats have one.
    fingerprint: tuple[float, float] | None
    kernel: Kernel


def _key(seen: Seen) -> str:
    """The same for all layouts of one tensor, whose sums differ only in their last digits."""
    return " ".join(f"{norm:.11e}" for norm in seen.fingerprint or ())


def exact_value(part: RunPart, rng: np.random.Generator | None = None) -> Any:
    """The part's definition in float64, or None. With `rng`, its inputs first move by one rounding."""

    def moved(x: Array) -> Array:
        if rng is None or not (tensor := tensor_of(x)).is_floating_point():
            return x
        return to_array(perturbed(widened(tensor), unit(tensor.dtype), rng))

    found = part.exact([*map(moved, part.inputs)]) if part.exact else None
    return None if found is None or found.shape != part.value.shape else tensor_of(found).double()


def _scored(part: RunPart, value: Any) -> Kernel:
    if (want := exact_value(part)) is None:
        return Kernel()
    stick, rng = Yardstick(widened(value), want, value.dtype, unit(value.dtype)), np.random.default_rng(0)
    terms = max([1, *(length for x in part.inputs for length in x.shape)])
    limit = sound_score(value.dtype, terms)

    def probe() -> Any:
        return want if (moved := exact_value(part, rng)) is None else moved

    scores = stick.settled(probe, lambda scores: scores.at_scale <= limit, limits.PART_PROBES)
    return Kernel(scores.strict, scores.at_scale, stick.largest_ulp(), limit)


class Observation:
    """With `replace`, a part's value is what `replace(self, index, part)` returns, unless that is None."""

    def __init__(
        self,
        version: Version,
        replace: Callable[["Observation", int, RunPart], Any] | None = None,
        scores: bool = False,
    ) -> None:
        self.parts: list[Seen] = []
        self.values, self._first = Shelf(), dict[str, int]()
        see = functools.partial(self._see, replace, scores)
        self.results: Tensors = {}
        for label, x in tensors_of(version.observe(see)).items():
            replaced = see(RunPart(RESULT, to_array(x), leaves=[""], source=f"result{label}"))
            self.results[label] = x if replaced is None else tensor_of(replaced)

    def _see(self, replace: Any, scores: bool, part: RunPart) -> Array | None:
        index, value = len(self.parts), tensor_of(part.value)
        is_kept = value.is_floating_point() and value.numel() > 0
        self.parts.append(
            Seen(
                dataclasses.replace(part, value=np.empty(0), inputs=(), exact=None),
                value.dtype,
                tuple(value.shape),
                tuple((name_of(x.dtype), x.shape) for x in part.inputs),
                fingerprint(value) if is_kept else None,
                _scored(part, value) if scores and is_kept else Kernel(),
            )
        )
        if is_kept:
            self.values[index] = value
            self._first.setdefault(_key(self.parts[index]), index)
        if replace is None or (new := replace(self, index, part)) is None:
            return None
        return to_array(new.to(value.dtype).contiguous())

    def origin(self, index: int) -> int:
        """The first part that has this one's values, before any reshaping."""
        return self._first.get(_key(self.parts[index]), index)
