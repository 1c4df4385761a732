"""Runs two versions of a model and measures, module by module, how far they are apart."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from ulpscope._interpreters.torch.interpreter import unwatched
from ulpscope._interpreters.torch.runs import Stepper, changed, labelled
from ulpscope._interpreters.torch.shadows import is_dense, is_float, put, widened

from .scores import Gap, gap, worst_of
from .thresholds import TIES
from .traced_run import Tensors, TracedRun
from .widening import Widened

# A module's path, which call of it this is, and "in" for its inputs or "out" for its outputs.
Crossing = tuple[str, int, str]
Records = dict[Crossing, Tensors]


def modules_of(version: TracedRun) -> dict[str, Any]:
    return {paths[0]: module for module, paths in version.subject.places.paths.values() if paths[0]}


@contextlib.contextmanager
def _wrapped(modules: dict[str, Any], around: Callable[..., Any]) -> Iterator[None]:
    """Call `around(name, call, ...)` in place of each module. Unlike a hook, it encloses the other hooks."""
    for name, module in modules.items():
        vars(module)["_call_impl"] = functools.partial(around, name, module._call_impl)
    try:
        yield
    finally:
        for module in modules.values():
            del vars(module)["_call_impl"]


def _tensors(value: Any) -> Tensors:
    return {label: x for label, x in labelled(value).items() if is_dense(x)}


def matched(these: Tensors, those: Tensors) -> dict[str, str]:
    """Map our labels to theirs: by name, or by position if they share none, as a tuple and a dict do."""
    return {label: label for label in these if label in those} or dict(zip(these, those, strict=False))


def corresponds(x: Any, y: Any) -> bool:
    return bool(x.shape == y.shape and (x.is_complex(), is_float(x)) == (y.is_complex(), is_float(y)))


def _unmasked(x: Any, y: Any, dtype: Any) -> tuple[Any, Any]:
    """Each version may fill a mask with the least value of its own format."""
    x, y = widened(x), widened(y.to(x.device))
    if not x.is_floating_point():
        return x, y
    fill = torch.maximum(x, y) <= torch.finfo(dtype).min / 4
    return x.masked_fill_(fill, 0), y.masked_fill_(fill, 0)


def between(these: Tensors, those: Tensors, dtype: Any) -> Gap:
    """The gap of matching tensors. Beside floats, integers count if more differ than ties explain."""
    pairs = [(these[ours], those[theirs]) for ours, theirs in matched(these, those).items()]
    gaps = [(is_float(x), gap(*_unmasked(x, y, dtype), dtype)) for x, y in pairs if corresponds(x, y)]
    ties = TIES if any(floats for floats, _ in gaps) else 0
    return worst_of([each for floats, each in gaps if floats or each.overall > ties])


def _watch(version: TracedRun, names: Collection[str], run: Stepper, see: Callable[..., Any]) -> Tensors:
    """Run with `see(key, owner, value)` replacing each module's inputs and outputs, which `owner` made."""
    counts, stack = Counter[str](), [""]

    def around(name: str, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        counts[name] += 1
        turn, given = counts[name], (args, kwargs)
        with unwatched():
            args, kwargs = passed = see((name, turn, "in"), stack[-1], given)
            pairs = zip(_tensors(given).values(), _tensors(passed).values(), strict=True)
            copies = [(x, y, y.clone()) for x, y in pairs if x is not y]
        stack.append(name)
        try:
            result = call(*args, **kwargs)
        finally:
            stack.pop()
        for original, copy, before in copies:
            with unwatched():
                untouched = bool(((copy == before) | (before != before)).all())
            if not untouched:  # it works in place
                original.copy_(copy)
        with unwatched():
            return see((name, turn, "out"), name, result)

    with _wrapped({name: module for name, module in modules_of(version).items() if name in names}, around):
        return version.subject.run(run)


def _recorded(version: TracedRun, names: Collection[str], run: Stepper, kinds: Collection[str]) -> Records:
    """Every crossing of these modules, with its tensors if it is one of `kinds`."""
    records: Records = {}

    def see(key: Crossing, owner: str, value: Any) -> Any:
        found = _tensors(value).items() if key[2] in kinds else ()
        records[key] = {k: (run.shadows.read(x) if run.shadows.has(x) else x).clone() for k, x in found}
        return value

    _watch(version, names, run, see)
    return records


def called(version: TracedRun) -> set[str]:
    """The modules that the function calls."""
    return {name for name, _, _ in _recorded(version, modules_of(version), Stepper(), [])}


def carried_gaps(a: TracedRun, b: TracedRun, names: Collection[str], dtype: Any) -> dict[str, Gap]:
    """The gap at each module's output, when both versions run as they are."""
    records, gaps = _recorded(b, names, Stepper(), ["out"]), dict[str, Gap]()

    def see(key: Crossing, owner: str, value: Any) -> Any:
        if key[2] == "out" and key in records:
            apart = between(_tensors(value), records.pop(key), dtype)
            gaps[owner] = worst_of([gaps.get(owner, Gap()), apart])
        return value

    _watch(a, names, Stepper(), see)
    return gaps


def _side_by_side(a: TracedRun, b: TracedRun, names: Collection[str], meet: Callable[..., None]) -> None:
    """Run both promoted, and call `meet(owner, own, theirs)` wherever values enter or leave a module of `a`.

    They are then replaced by those of `b`, so that no difference travels on.
    """
    run, other_run = Widened(lambda key: True), Widened(lambda key: True)
    records = _recorded(b, names, other_run, ["in", "out"])

    def see(key: Crossing, owner: str, value: Any) -> Any:
        own, theirs = _tensors(value), records.pop(key, {})
        if len(theirs) != len(own):  # then only the first is sure to mean the same in both
            own, theirs = (dict(list(each.items())[:1]) for each in (own, theirs))
        meet(owner, {label: run.shadows.read(x) for label, x in own.items()}, theirs)
        forced: dict[int, Any] = {}
        for label, other in matched(own, theirs).items():
            if corresponds(x := own[label], y := theirs[other]):
                put(forced.setdefault(id(x), x.detach().clone()), y)
                if is_float(x):
                    run.shadows.write(forced[id(x)], widened(y))
        return changed(value, lambda x: forced.get(id(x), x))

    _watch(a, names, run, see)
    meet("", run.unrounded, other_run.unrounded)


def added_gaps(a: TracedRun, b: TracedRun, names: Collection[str], dtype: Any) -> dict[str, Gap]:
    """What each module's own code and weights add, with rounding taken away."""
    gaps: dict[str, Gap] = {}

    def meet(owner: str, own: Tensors, theirs: Tensors) -> None:
        gaps[owner] = worst_of([gaps.get(owner, Gap()), between(own, theirs, dtype)])

    _side_by_side(a, b, names, meet)
    return gaps


def furthest_apart(a: TracedRun, b: TracedRun, names: Collection[str], name: str, dtype: Any) -> list[Any]:
    """Both versions of the value by which a module adds most to the gap, rounded to `dtype`."""
    worst, found = (-1, 0.0), list[Any]()

    def meet(owner: str, own: Tensors, theirs: Tensors) -> None:
        nonlocal worst, found
        for label, other in matched(own, theirs).items() if owner == name else ():
            x, y = own[label], theirs[other]
            size = between({"": x}, {"": y}, dtype) if name or corresponds(x, y) else Gap(math.inf)
            if (size.unmatched, size.overall) > worst:
                worst = size.unmatched, size.overall
                found = [z.to(dtype if z.is_floating_point() else z.dtype, copy=True) for z in (x, y)]

    _side_by_side(a, b, names, meet)
    return found


def with_swapped(a: TracedRun, b: TracedRun, names: Collection[str]) -> Tensors:
    """The results of `a` when it runs these modules of `b` in place of its own."""
    theirs = {name: module._call_impl for name, module in modules_of(b).items()}

    def cast(value: Any, old: Any, new: Any) -> Any:
        return changed(value, lambda x: x.to(new) if x.dtype == old else x)

    def around(name: str, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = cast((args, kwargs), a.dtype, b.dtype)
        return cast(theirs[name](*args, **kwargs), b.dtype, a.dtype)

    with _wrapped({name: module for name, module in modules_of(a).items() if name in names}, around):
        return a.subject.run(Stepper())
