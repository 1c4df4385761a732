"""Runs two versions of a model and measures, module by module, how far they are apart."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from .errors import Gap, gap, worst_of
from .evidence import Evidence
from .runs import Run, changed, unwatched
from .twins import is_dense, is_float, put, widened
from .widening import Widened

# By module, by which call of it this is, and by whether these are its inputs or its outputs.
Records = dict[tuple[str, int, str], list[Any]]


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


def _tensors(value: Any) -> list[Any]:
    found: list[Any] = []
    changed(value, lambda x: found.append(x) or x)  # type: ignore[func-returns-value]
    return [x for x in found if isinstance(x, torch.Tensor) and is_dense(x)]


def between(these: list[Any], those: list[Any], dtype: Any) -> Gap:
    """Of the tensors that correspond. A mask may be made of either format's least value."""
    floor = torch.finfo(dtype).min / 4

    def values(x: Any) -> Any:
        return (
            widened(x).masked_fill_(x.double() <= floor, -math.inf) if x.is_floating_point() else widened(x)
        )

    pairs = [(x, y) for x, y in zip(these, those, strict=False) if _corresponds(x, y)]
    pairs = [pair for pair in pairs if is_float(pair[0])] or pairs
    return worst_of([gap(values(x), values(y.to(x.device)), dtype) for x, y in pairs])


def _corresponds(x: Any, y: Any) -> bool:
    return bool(x.shape == y.shape and (x.is_complex(), is_float(x)) == (y.is_complex(), is_float(y)))


def _watch(evidence: Evidence, names: Collection[str], run: Run, see: Callable[..., Any]) -> list[Any]:
    """`see(key, owner, value)` may replace what goes into and comes out of each module. `owner` made it."""
    counts, stack = Counter[str](), [""]

    def around(name: str, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        counts[name] += 1
        turn, given = counts[name], (args, dict(sorted(kwargs.items())))
        with unwatched():
            args, kwargs = passed = see((name, turn, "in"), stack[-1], given)
            copies = [
                (x, y, y.clone())
                for x, y in zip(_tensors(given), _tensors(passed), strict=True)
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


def _promoted() -> Widened:
    return Widened(lambda key: True)


def _recorded(evidence: Evidence, names: Collection[str], run: Run, kinds: Collection[str]) -> Records:
    records: Records = {}

    def see(key: tuple[str, int, str], owner: str, value: Any) -> Any:
        if key[2] in kinds:
            records[key] = [(run.twins.read(x) if run.twins.has(x) else x).clone() for x in _tensors(value)]
        return value

    outputs = _watch(evidence, names, run, see)
    return records | {("", 1, "out"): run.seen if isinstance(run, Widened) else outputs}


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


def added_gaps(a: Evidence, b: Evidence, names: Collection[str], dtype: Any) -> dict[str, Gap]:
    """What each module's own code and weights add, with rounding taken away.

    Both run promoted. Wherever a value enters or leaves a module of `a`, it is compared with that of `b` and
    then replaced by it, so that no difference travels on.
    """
    records, gaps, run = _recorded(b, names, _promoted(), ["in", "out"]), dict[str, Gap](), _promoted()

    def see(key: tuple[str, int, str], owner: str, value: Any) -> Any:
        own, theirs = _tensors(value), records.pop(key, [])
        # Arguments of which one version has more cannot be matched by their order.
        theirs = theirs if len(theirs) == len(own) else theirs[:1]
        gaps[owner] = worst_of([gaps.get(owner, Gap()), between([*map(run.twins.read, own)], theirs, dtype)])
        forced: dict[int, Any] = {}
        for x, y in zip(own, theirs, strict=False):
            if _corresponds(x, y):
                put(forced.setdefault(id(x), x.detach().clone()), y)
                if is_float(x):
                    run.twins.write(forced[id(x)], widened(y))
        return changed(value, lambda x: forced.get(id(x), x))

    _watch(a, names, run, see)
    gaps[""] = worst_of([gaps.get("", Gap()), between(run.seen, records["", 1, "out"], dtype)])
    return gaps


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
