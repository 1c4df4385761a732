"""Says what differs in a module: the one edit of torch's that gives the other version's value."""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ulpscope._arrays.convert import to_array
from ulpscope._interpreters.torch.interpreter import unwatched
from ulpscope._interpreters.torch.places import common_parent
from ulpscope._interpreters.torch.runs import labelled
from ulpscope._interpreters.version import RunPart
from ulpscope._references.formula import Formula
from ulpscope._sides.side import Inputs, Local, Stored
from ulpscope._sides.state import keeping_modules
from ulpscope._trace import thresholds as limits
from ulpscope._trace.alignment import between, modules_of
from ulpscope._trace.scores import MISMATCH, Gap
from ulpscope._verdict.naming import find_edit

from .lining_up import Place
from .module_edits import Edits, ModuleEdit, edits_of, flattened_with_channels_last, loadings, weights_of
from .observation import Observation, fingerprint, tensor_of
from .observed import Observed


class NamedDifference(NamedTuple):
    module: str
    detail: str
    phrase: str = ""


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
            return [labelled(subject.function(*args, **kwargs), numbers=True)[place.label]]
        hook = module.register_forward_hook if place.way == "out" else module.register_forward_pre_hook
        with hook(keep, with_kwargs=True):
            modules.get(name, subject.function)(*args, **kwargs)
        return found

    inputs = [*labelled(given).values()]
    gaps = [between({"": x}, {"": ours}, ours.dtype).roundings() for x in values(*inputs)]
    return lambda *tensors: values(*tensors)[int(np.argmin(gaps))], inputs, theirs


def _modules(run: Observed) -> dict[str, Any]:
    """With the model itself, if it was given as a module."""
    function = run.pair.model.subject.function
    return modules_of(run.pair.model) | ({"": function} if isinstance(function, torch.nn.Module) else {})


def _usual_edits(run: Observed, place: Place, names: list[str]) -> Edits:
    modules = _modules(run)
    for name in filter(modules.__contains__, names):
        yield from edits_of(name, modules[name])
    sources = run.lining.lineages[place].sources if place.module else ()
    for shape in {run.lining.matches[each].shape(run.seen) for each in sources}:
        if len(shape) > 2:
            yield from flattened_with_channels_last(place.module, modules[place.module], shape)


def _unread(run: Observed, name: str) -> dict[str, list[tuple[str, Any]]]:
    """For each weight of a module that its steps do not read, what else of that shape they do read."""
    modules, rounding = _modules(run), run.pair.unit
    weights = weights_of(modules[name]) if name in modules else {}
    shapes = [sorted(x.shape) for x in weights.values()]
    # A weight that is missing is read by no step.
    read = {(x.numel(), 0.0, 0.0): torch.zeros_like(x) for x in weights.values()}

    def collect(seen: Observation, index: int, part: RunPart) -> None:
        if run.steps[index].module == name:
            arrays = (tensor_of(x) for x in part.inputs if sorted(x.shape) in shapes)
            read.update({(x.numel(), *fingerprint(x)): x for x in arrays if x.is_floating_point()})

    def holds(weight: Any, x: Any) -> bool:
        return weight.numel() == x.numel() and np.allclose(fingerprint(weight), fingerprint(x), rounding, 0)

    def described(x: Any) -> str:
        if x.min() == x.max():
            return f"all {float(x.max()):g}"
        owners = (
            path for path, each in modules.items() if any(holds(w, x) for w in weights_of(each).values())
        )
        return next((f"that of {path}" for path in owners), "another array")

    if weights:
        Observation(run.version, collect)
    others = [(described(x), x) for x in read.values() if not any(holds(w, x) for w in weights.values())]
    return {key: others for key, w in weights.items() if not any(holds(w, x) for x in read.values())}


class _EditTrials:
    """Tries edits on the smallest called module that holds these, and on the version's very inputs."""

    def __init__(self, run: Observed, place: Place, names: list[str]) -> None:
        called = {each.module for each in run.lining.lineages}
        parent = common_parent([*names, place.holder])
        while parent not in called | {""}:
            parent = parent.rpartition(".")[0]
        self.run, self.place, self.module = run, place, _modules(run).get(parent)
        with keeping_modules(self.module):
            self.function, self.inputs, self.theirs = _isolated(run, place, parent)

    def _gap(self, edit: Any) -> Gap:
        with contextlib.suppress(RuntimeError, IndexError, ValueError), keeping_modules(self.module), edit:
            if (x := self.function(*self.inputs)).shape == self.theirs.shape:
                return between({"": self.theirs}, {"": x}, self.run.pair.dtype)
        return MISMATCH

    def among(self, edits: Edits) -> NamedDifference | None:
        run, gaps = self.run, dict[ModuleEdit, Gap]()
        for edit, made in itertools.islice(edits, limits.MOST_EDITS):
            gaps[edit] = min(gaps.get(edit, MISMATCH), self._gap(made), key=Gap.roundings)
        least = min((each.roundings() for each in gaps.values()), default=math.inf)
        tied = [edit for edit, each in gaps.items() if each.roundings() <= limits.TIED * least]
        is_better = limits.UNEXPLAINED * least < run.added[self.place].roundings()
        if not is_better or run.pair.exceeds(gaps[tied[0]], run.own.get(self.place, Gap())):
            return None
        states = " or ".join(edit.state for edit in tied if edit[:3] == tied[0][:3])
        others = "".join(
            f", or else {x.subject} is {x.state} in {x.module}" for x in tied if x[:3] != tied[0][:3]
        )
        return NamedDifference(tied[0].module, tied[0].detail, f"{tied[0].subject} is {states}{others}")

    def in_steps(self, culprit: str) -> NamedDifference | None:
        """An edit of one of the module's operations, as `diagnose` finds for a kernel."""
        value, reference = to_array(self.theirs), Local("torch", function=self.function, backend="torch")
        stored = Stored(self.run.name, result=value)
        formula = Formula(reference, Inputs.of(tuple(self.inputs)), value) if self.inputs else None
        if formula and (edit := find_edit(formula, stored, value)):
            return NamedDifference(culprit, "different code", f"they match if, in torch, {edit.condition}")
        return None


def what_differs(run: Observed, place: Place, culprit: str) -> NamedDifference:
    """Of modules that ran as one or in each other's place, only an edit singles one out from their parent."""
    names = sorted(run.lining.lineages[place].modules) or [culprit]
    named = run.seen.parts[run.part_at(place)].part.module
    whole = common_parent([*names, culprit if named is None else named])
    if described := run.version.describe(culprit):
        return NamedDifference(culprit, *described)
    subject = run.pair.model.subject
    with subject._setting(), torch.no_grad(), keeping_modules(subject.function):
        search = _EditTrials(run, place, names)
        if found := search.among(_usual_edits(run, place, names)):
            return found
        unread = _unread(run, culprit) if len(names) == 1 else {}
        found = search.among(loadings(culprit, _modules(run)[culprit], unread)) if unread else None
        found = found or search.in_steps(whole)
    return found or NamedDifference(
        whole, "different code or weights" if unread or len(names) > 1 else "different code"
    )
