"""Runs two versions of a model and measures, module by module, how far they are apart."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from ulpscope._interpreters.torch.runs import Run, changed, labelled, unwatched
from ulpscope._interpreters.torch.shadows import is_dense, is_float, put, widened

from .evidence import Evidence
from .scores import TIES, Gap, gap, worst_of
from .widening import Widened

Tensors = dict[str, Any]
# By module, by which call of it this is, and by whether these are its inputs or its outputs.
Records = dict[tuple[str, int, str], Tensors]


def modules_of(evidence: Evidence) -> dict[str, Any]:
    return {paths[0]: module for module, paths in evidence.subject.places.paths.values() if paths[0]}


@contextlib.contextmanager
def _wrapped(modules: dict[str, Any], around: Callable[..., Any]) -> Iterator[None]:
    """Unlike a hook, this also takes in the work of the module's own hooks."""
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
    """Their labels for ours: the same ones, or by position if they share none, as a tuple and a dict."""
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
    """Of the tensors that correspond. Beside floats, integers count if more differ than ties explain."""
    pairs = [(these[ours], those[theirs]) for ours, theirs in matched(these, those).items()]
    gaps = [(is_float(x), gap(*_unmasked(x, y, dtype), dtype)) for x, y in pairs if corresponds(x, y)]
    ties = TIES * any(floats for floats, _ in gaps)
    return worst_of([each for floats, each in gaps if floats or each.overall > ties])


def results_of(evidence: Evidence, outputs: list[Any]) -> Tensors:
    return dict(zip(evidence.labels, outputs, strict=False))


def _watch(evidence: Evidence, names: Collection[str], run: Run, see: Callable[..., Any]) -> list[Any]:
    """`see(key, owner, value)` may replace what goes into and comes out of each module. `owner` made it."""
    counts, stack = Counter[str](), [""]

    def around(name: str, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        counts[name] += 1
        turn, given = counts[name], (args, kwargs)
        with unwatched():
            args, kwargs = passed = see((name, turn, "in"), stack[-1], given)
            copies = [
                (x, y, y.clone())
                for x, y in zip(_tensors(given).values(), _tensors(passed).values(), strict=True)
                if x is not y
            ]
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

    with _wrapped({name: module for name, module in modules_of(evidence).items() if name in names}, around):
        return evidence.subject.run(run)


def called(evidence: Evidence) -> set[str]:
    """The modules that the function calls."""
    found = set()

    def see(key: tuple[str, int, str], owner: str, value: Any) -> Any:
        found.add(key[0])
        return value

    _watch(evidence, modules_of(evidence), Run(), see)
    return found


def _promoted() -> Widened:
    return Widened(lambda key: True)


def _recorded(evidence: Evidence, names: Collection[str], run: Run, kinds: Collection[str]) -> Records:
    records: Records = {}

    def see(key: tuple[str, int, str], owner: str, value: Any) -> Any:
        if key[2] in kinds:
            found = _tensors(value).items()
            records[key] = {k: (run.twins.read(x) if run.twins.has(x) else x).clone() for k, x in found}
        return value

    outputs = _watch(evidence, names, run, see)
    return records | {("", 1, "out"): results_of(evidence, run.seen if isinstance(run, Widened) else outputs)}


def carried_gaps(a: Evidence, b: Evidence, names: Collection[str], dtype: Any) -> dict[str, Gap]:
    """At each module's output, when both versions run as they are."""
    records, gaps = _recorded(b, names, Run(), ["out"]), dict[str, Gap]()

    def see(key: tuple[str, int, str], owner: str, value: Any) -> Any:
        if key in records:
            gaps[owner] = worst_of(
                [gaps.get(owner, Gap()), between(_tensors(value), records.pop(key), dtype)]
            )
        return value

    _watch(a, names, Run(), see)
    return gaps


def _side_by_side(
    a: Evidence, b: Evidence, names: Collection[str], meet: Callable[[str, Tensors, Tensors], None]
) -> None:
    """Both run promoted. Wherever a value enters or leaves a module of `a`, `meet` gets its owner and both
    versions of it. It is then replaced by that of `b`, so that no difference travels on.
    """
    records, run = _recorded(b, names, _promoted(), ["in", "out"]), _promoted()

    def see(key: tuple[str, int, str], owner: str, value: Any) -> Any:
        own, theirs = _tensors(value), records.pop(key, {})
        if len(theirs) != len(own):  # then only the first is sure to mean the same in both
            own, theirs = (dict(list(each.items())[:1]) for each in (own, theirs))
        meet(owner, {label: run.twins.read(x) for label, x in own.items()}, theirs)
        forced: dict[int, Any] = {}
        for label, other in matched(own, theirs).items():
            if corresponds(x := own[label], y := theirs[other]):
                put(forced.setdefault(id(x), x.detach().clone()), y)
                if is_float(x):
                    run.twins.write(forced[id(x)], widened(y))
        return changed(value, lambda x: forced.get(id(x), x))

    _watch(a, names, run, see)
    meet("", results_of(a, run.seen), records["", 1, "out"])


def added_gaps(a: Evidence, b: Evidence, names: Collection[str], dtype: Any) -> dict[str, Gap]:
    """What each module's own code and weights add, with rounding taken away."""
    gaps: dict[str, Gap] = {}

    def meet(owner: str, own: Tensors, theirs: Tensors) -> None:
        gaps[owner] = worst_of([gaps.get(owner, Gap()), between(own, theirs, dtype)])

    _side_by_side(a, b, names, meet)
    return gaps


def furthest_apart(a: Evidence, b: Evidence, names: Collection[str], name: str, dtype: Any) -> list[Any]:
    """Both versions of the value by which a module adds most to the gap, rounded to `dtype`."""
    worst, found = (-1, 0.0), list[Any]()

    def meet(owner: str, own: Tensors, theirs: Tensors) -> None:
        nonlocal worst, found
        for label, other in matched(own, theirs).items() if owner == name else ():
            x, y = own[label], theirs[other]
            size = between({"": x}, {"": y}, dtype) if name or corresponds(x, y) else Gap(math.inf)
            if (size.unmatched, size.overall) > worst:
                worst = size.unmatched, size.overall
                found = [
                    each.to(dtype if each.is_floating_point() else each.dtype, copy=True) for each in (x, y)
                ]

    _side_by_side(a, b, names, meet)
    return found


def with_swapped(a: Evidence, b: Evidence, names: Collection[str]) -> list[Any]:
    """The results of `a` when it runs these modules of `b` in place of its own."""
    theirs = {name: module._call_impl for name, module in modules_of(b).items()}

    def cast(value: Any, old: Any, new: Any) -> Any:
        return changed(value, lambda x: x.to(new) if x.dtype == old else x)

    def around(name: str, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = cast((args, kwargs), a.dtype, b.dtype)
        return cast(theirs[name](*args, **kwargs), b.dtype, a.dtype)

    with _wrapped({name: module for name, module in modules_of(a).items() if name in names}, around):
        return a.subject.run(Run())
