"""Says what differs in a module: the one edit of torch's that gives the other version's value."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ulpscope._arrays.convert import to_array
from ulpscope._interpreters.torch.interpreter import unwatched
from ulpscope._interpreters.torch.places import common_parent
from ulpscope._interpreters.torch.runs import labelled
from ulpscope._interpreters.version import RunPart
from ulpscope._sides.side import Inputs, Local, Stored
from ulpscope._sides.state import keeping_modules
from ulpscope._trace import thresholds as limits
from ulpscope._trace.alignment import between, modules_of
from ulpscope._trace.scores import MISMATCH, Gap
from ulpscope._verdict.naming import find_edit

from .lining_up import Place
from .observation import Observation, fingerprint, tensor_of
from .observed import Observed

_EPS = (0.0, 1e-12, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2)
# The settings of torch's modules in which frameworks and exporters differ.
_SETTINGS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("eps", "variance_epsilon"), _EPS),
    **dict.fromkeys(("align_corners", "count_include_pad", "ceil_mode"), (False, True)),
    "approximate": ("none", "tanh"),
    "padding_mode": ("zeros", "reflect", "replicate", "circular"),
    "dim": (0, 1, -2, -1),
}
_WEIGHTS: dict[str, Callable[[Any], Any]] = {
    "transposed": lambda w: w.transpose(0, 1).reshape(w.shape),
    "transposed in its spatial axes": lambda w: w.mT.reshape(w.shape) if w.ndim > 2 else w,
    "flipped along its spatial axes": lambda w: w.flip([*range(2, w.ndim)]),
    "missing, or 0": torch.zeros_like,
    "missing, or 1": torch.ones_like,
    "rounded to float16": lambda w: w.half().to(w.dtype),
    "rounded to bfloat16": lambda w: w.bfloat16().to(w.dtype),
}


class Finding(NamedTuple):
    module: str
    detail: str
    phrase: str = ""


@contextlib.contextmanager
def _set(owner: Any, key: str, value: Any) -> Iterator[None]:
    old = getattr(owner, key)
    setattr(owner, key, value)
    try:
        yield
    finally:
        setattr(owner, key, old)


def _weights(module: Any) -> dict[str, Any]:
    named = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return {key: x for key, x in named if x.is_floating_point()}


class _ModuleEdit(NamedTuple):
    module: str
    detail: str
    # As in "its eps" and "0.001", or "its weight" and "transposed".
    subject: str
    state: str


def _edits(name: str, module: Any) -> Iterator[tuple[_ModuleEdit, Any]]:
    """Each edit, with a context in which the module has it."""
    for key, values in _SETTINGS.items():
        for value in values if key in vars(module) else ():
            subject = f"its {key}, {getattr(module, key)!r} in torch,"
            yield _ModuleEdit(name, "different code", subject, repr(value)), _set(module, key, value)
    for key, x in _weights(module).items():
        for state, edit in _WEIGHTS.items():
            with contextlib.suppress(RuntimeError, IndexError):  # it has too few axes
                detail = "rounded weights" if "rounded" in state else "different weights"
                yield _ModuleEdit(name, detail, f"its {key}", state), _set(x, "data", edit(x.data))


def _isolated(run: Observed, place: Place, name: str) -> tuple[Callable[..., Any], list[Any], Any]:
    """A function that gives torch's tensor at a place from a module's inputs, those, and the other value."""
    modules, subject = modules_of(run.pair.model), run.pair.model.subject
    given, found = (subject.args, subject.kwargs), list[Any]()

    def capture(module: Any, *arguments: Any) -> None:
        nonlocal given
        with unwatched():
            given = copy.deepcopy(arguments)

    with (
        modules[name].register_forward_pre_hook(capture, with_kwargs=True)
        if name
        else contextlib.nullcontext()
    ):
        theirs, ours = run.lining.both_at(place, run.seen, wide=False)

    def keep(module: Any, args: Any, kwargs: Any, *result: Any) -> None:
        found.append(labelled(result[0] if result else (args, kwargs))[place.label].clone())

    def values(*tensors: Any) -> list[Any]:
        # Other arguments are copied too, since a call may change them, as it does a cache.
        copies = {id(old): x.clone() for old, x in zip(inputs, tensors, strict=True)}
        (args, kwargs), module = copy.deepcopy(given, copies), modules.get(place.module)
        found.clear()
        if module is None:
            return [labelled(subject.function(*args, **kwargs))[place.label]]
        hook = module.register_forward_hook if place.way == "out" else module.register_forward_pre_hook
        with hook(keep, with_kwargs=True):
            modules.get(name, subject.function)(*args, **kwargs)
        return found

    inputs = [*labelled(given).values()]
    gaps = [between({"": x}, {"": ours}, ours.dtype).roundings() for x in values(*inputs)]
    return lambda *tensors: values(*tensors)[int(np.argmin(gaps))], inputs, theirs


def _by_edit(run: Observed, place: Place, culprit: str, names: list[str]) -> Finding | None:
    modules, called = modules_of(run.pair.model), {each.module for each in run.lining.lineages}
    parent = common_parent([*names, place.holder])
    while parent not in called | {""}:
        parent = parent.rpartition(".")[0]
    function, inputs, theirs = _isolated(run, place, parent)

    def gap(edit: Any) -> Gap:
        with contextlib.suppress(RuntimeError, IndexError, ValueError), edit:
            x = function(*inputs)
            return between({"": theirs}, {"": x}, run.pair.dtype) if x.shape == theirs.shape else MISMATCH
        return MISMATCH

    gaps = {edit: gap(made) for name in filter(None, names) for edit, made in _edits(name, modules[name])}
    least = min((each.roundings() for each in gaps.values()), default=math.inf)
    tied = [edit for edit, each in gaps.items() if each.roundings() <= limits.TIED * least]
    is_better = limits.UNEXPLAINED * least < run.added[place].roundings()
    if is_better and not run.pair.exceeds(gaps[tied[0]], run.own[place]):
        states = " or ".join(edit.state for edit in tied if edit[:3] == tied[0][:3])
        others = "".join(
            f", or else {x.subject} is {x.state} in {x.module}" for x in tied if x[:3] != tied[0][:3]
        )
        return Finding(tied[0].module, tied[0].detail, f"{tied[0].subject} is {states}{others}")
    value = to_array(theirs)
    reference, stored = Local("torch", function=function, backend="torch"), Stored(run.name, result=value)
    if inputs and (edit := find_edit(reference, stored, Inputs.of(tuple(inputs)), value)):
        return Finding(culprit, "different code", f"they match if, in torch, {edit.condition}")
    return None


def _unread(run: Observed, name: str) -> Finding | None:
    """A weight whose values no step reads, though one of its module reads others of that shape."""
    weights = _weights(modules_of(run.pair.model)[name]) if name else {}
    read, others = set[str](), set[str]()

    def check(seen: Observation, index: int, part: RunPart) -> None:
        for key, weight in weights.items():
            for x in (x for x in part.inputs if sorted(x.shape) == sorted(weight.shape)):
                if np.allclose(fingerprint(tensor_of(x)), fingerprint(weight.detach()), run.pair.unit, 0):
                    read.add(key)
                elif run.steps[index].module == name:
                    others.add(key)

    if weights:
        Observation(run.version, check)
    unread = sorted(others - read)
    return Finding(name, "different weights", f"its {unread[0]} has other values") if unread else None


def what_differs(run: Observed, place: Place, culprit: str) -> Finding:
    """Of modules that ran as one, an edit also tells which is the culprit."""
    names = sorted(run.lining.lineages[place].modules) or [culprit]
    if described := run.version.describe(culprit):
        return Finding(culprit, *described)
    subject = run.pair.model.subject
    with subject._setting(), torch.no_grad(), keeping_modules(subject.function):
        found = _by_edit(run, place, culprit, names)
    if len(names) > 1:
        return found or Finding(culprit, "different code or weights")
    return found or _unread(run, culprit) or Finding(culprit, "different code")
