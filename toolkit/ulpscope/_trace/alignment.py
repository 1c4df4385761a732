"""Runs two versions of a model and measures, module by module, how far they are apart."""

import contextlib
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from ulpscope._interpreters.torch.interpreter import unwatched
from ulpscope._interpreters.torch.runs import Stepper, changed, labelled, standing_in
from ulpscope._interpreters.torch.shadows import is_dense, is_float, put, widened

from .pieces import Crossing, Records, Window, matched, windows_in
from .scores import Gap, gap, worst_of
from .thresholds import SAME_FORMULA, TIES
from .traced_run import Tensors, TracedRun
from .widening import Widened

_BOTH = ("in", "out")


def modules_of(version: TracedRun) -> dict[str, Any]:
    return {paths[0]: module for module, paths in version.subject.places.paths.values() if paths[0]}


@contextlib.contextmanager
def _wrapped(modules: dict[str, Any], around: Callable[..., Any]) -> Iterator[None]:
    """Call `around(name, call, ...)` in place of each module. Unlike a hook, it encloses the other hooks."""
    with contextlib.ExitStack() as stack:
        for name, module in modules.items():
            own = vars(module)
            own["_call_impl"] = functools.partial(around, name, module._call_impl)
            stack.callback(own.pop, "_call_impl")
            if compiled := own.pop("_compiled_call_impl", None):  # it would go round the wrapper
                stack.callback(own.update, _compiled_call_impl=compiled)
        yield


def _tensors(value: Any) -> Tensors:
    return {label: x for label, x in labelled(value).items() if is_dense(x)}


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


def watch(version: TracedRun, names: Collection[str], run: Stepper, see: Callable[..., Any]) -> Tensors:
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
            with standing_in(given, passed):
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
    """Every crossing of these modules. Only those of `kinds` keep their values, and the rest their shapes."""
    records: Records = {}

    def kept(x: Any, kind: str) -> Any:
        if kind not in kinds:
            return torch.empty(x.shape, device="meta")
        return (run.shadows.read(x) if run.shadows.has(x) else x).clone()

    def see(key: Crossing, owner: str, value: Any) -> Any:
        records[key] = {label: kept(x, key[2]) for label, x in _tensors(value).items()}
        return value

    watch(version, names, run, see)
    return records


def _size_ratio(own: Records, theirs: Records) -> float:
    """How much of the other's first input the first call gets in which they are not as large."""
    for key in (key for key in own if key[2] == "in" and own[key] and theirs.get(key)):
        ours, others = (next(iter(each[key].values())).numel() for each in (own, theirs))
        if ours != others:
            return float(ours / max(others, 1))
    return 1


def _corrected(x: Any, own: Any, theirs: Any) -> Any:
    """`x`, moved as far as it is from `own` to `theirs`."""
    if not is_float(x):
        return x.where(own == theirs, theirs)
    return (x + (theirs - own)).where((theirs - own).isfinite(), theirs).to(x.dtype)


class Alignment:
    """The modules that both versions call, and which of their values correspond.

    One version, the follower, runs beside the recorded values of the other. If one calls its modules on
    pieces of what the other gives them whole, it is that one.
    """

    def __init__(self, a: TracedRun, b: TracedRun, dtype: Any) -> None:
        self.a, self.b, self.dtype = a, b, dtype
        shapes = [_recorded(each, modules_of(each), Stepper(), []) for each in (a, b)]
        self.called = [{name for name, _, _ in each} for each in shapes]
        self.names = self.called[0] & self.called[1]
        self.follower, self.leader, self.windows = a, b, dict[Crossing, Window]()
        self.in_pieces = False
        if (ratio := _size_ratio(*shapes)) != 1:
            self._find_pieces(*((a, b) if ratio < 1 else (b, a)))

    def _find_pieces(self, follower: TracedRun, leader: TracedRun) -> None:
        pieces, whole = (_recorded(each, self.names, Stepper(), _BOTH) for each in (follower, leader))
        windows = windows_in(pieces, whole)
        names = self.names - {name for name, _, _ in pieces.keys() - windows.keys()}
        # Two models may simply have other sizes.
        own, theirs = modules_of(follower), modules_of(leader)
        self.in_pieces = all(own[name] is theirs[name] for name in self.names)
        self.in_pieces |= any(window.place for key, window in windows.items() if key[0] in names)
        if self.in_pieces:
            self.follower, self.leader, self.windows, self.names = follower, leader, windows, names

    def _paired(self, key: Crossing, own: Tensors, records: Records) -> tuple[Tensors, Tensors]:
        """Those of the follower's tensors that are to be compared, and the leader's."""
        if not self.in_pieces:
            theirs = records.pop(key, {})
            if len(theirs) != len(own):  # then only the first is sure to mean the same in both
                own, theirs = (dict(list(each.items())[:1]) for each in (own, theirs))
            return own, theirs
        crossing, found, _ = self.windows.get(key, Window(key, {}, ""))
        whole = records.get(crossing, {})
        # Positions, like masks and caches, are left alone. They show in the module that reads them.
        labels = [
            k for k in found if k in own and found[k][0] in whole and (key[2] == "out" or is_float(own[k]))
        ]
        theirs = {k: whole[found[k][0]][found[k][1]] for k in labels}
        theirs = {k: y.reshape(own[k].shape) for k, y in theirs.items() if y.numel() == own[k].numel()}
        return {label: own[label] for label in theirs}, theirs

    def carried_gaps(self) -> dict[str, Gap]:
        """The gap at each module's output, when both versions run as they are."""
        records, gaps = _recorded(self.leader, self.names, Stepper(), ["out"]), dict[str, Gap]()

        def see(key: Crossing, owner: str, value: Any) -> Any:
            if key[2] == "out" and (key in records or key in self.windows):
                apart = between(*self._paired(key, _tensors(value), records), self.dtype)
                gaps[owner] = worst_of([gaps.get(owner, Gap()), apart])
            return value

        watch(self.follower, self.names, Stepper(), see)
        return gaps

    def _side_by_side(self, meet: Callable[[Crossing, str, Tensors, Tensors], None]) -> None:
        """Run both promoted, and call `meet(key, owner, own, theirs)` where values enter or leave a module.

        The follower's are then replaced by the leader's, so that no difference travels on.
        """
        run, other_run = Widened(lambda key: True), Widened(lambda key: True)
        records = _recorded(self.leader, self.names, other_run, _BOTH)

        def see(key: Crossing, owner: str, value: Any) -> Any:
            own, theirs = self._paired(key, _tensors(value), records)
            meet(key, owner, {label: run.shadows.read(x) for label, x in own.items()}, theirs)
            forced: dict[int, Any] = {}
            for label, other in matched(own, theirs).items():
                if corresponds(x := own[label], y := theirs[other]):
                    put(forced.setdefault(id(x), x.detach().clone()), y)
                    if is_float(x):
                        run.shadows.write(forced[id(x)], widened(y))
            return changed(value, lambda x: forced.get(id(x), x))

        watch(self.follower, self.names, run, see)
        meet(("", 1, "out"), "", run.unrounded, other_run.unrounded)

    def added_gaps(self) -> dict[str, Gap]:
        """What each module's own code and weights add, with rounding taken away."""
        gaps: dict[str, Gap] = {}

        def meet(key: Crossing, owner: str, own: Tensors, theirs: Tensors) -> None:
            gaps[owner] = worst_of([gaps.get(owner, Gap()), between(own, theirs, self.dtype)])

        self._side_by_side(meet)
        return gaps

    def furthest_apart(self, name: str) -> list[Any]:
        """Both versions of the value by which a module adds most to the gap, in the working format."""
        worst, found, dtype = (-1, 0.0), list[Any](), self.dtype

        def meet(key: Crossing, owner: str, own: Tensors, theirs: Tensors) -> None:
            nonlocal worst, found
            for label, other in matched(own, theirs).items() if owner == name else ():
                x, y = own[label], theirs[other]
                size = between({"": x}, {"": y}, dtype) if name or corresponds(x, y) else Gap(math.inf)
                if (size.unmatched, size.overall) > worst:
                    worst = size.unmatched, size.overall
                    found = [z.to(dtype if z.is_floating_point() else z.dtype, copy=True) for z in (x, y)]

        self._side_by_side(meet)
        return found if self.follower is self.a else found[::-1]

    def with_swapped(self, names: Collection[str]) -> Tensors:
        """The first version's results when it runs these modules of the second in place of its own."""
        a, b = self.a, self.b
        theirs = {name: module._call_impl for name, module in modules_of(b).items()}

        def cast(value: Any, old: Any, new: Any) -> Any:
            return changed(value, lambda x: x.to(new) if x.dtype == old else x)

        def around(name: str, call: Any, /, *args: Any, **kwargs: Any) -> Any:
            args, kwargs = cast((args, kwargs), a.dtype, b.dtype)
            return cast(theirs[name](*args, **kwargs), b.dtype, a.dtype)

        with _wrapped({name: module for name, module in modules_of(a).items() if name in names}, around):
            return a.subject.run(Stepper())

    @functools.cached_property
    def _differences(self) -> dict[tuple[Crossing, str], dict[str, tuple[Any, Any]]]:
        """By crossing and owner, both versions of each tensor that is not the same in float64."""
        found = defaultdict[tuple[Crossing, str], dict[str, tuple[Any, Any]]](dict)

        def meet(key: Crossing, owner: str, own: Tensors, theirs: Tensors) -> None:
            for label, other in matched(own, theirs).items():
                x, y = own[label], theirs[other]
                if between({"": x}, {"": y}, self.dtype).roundings() > SAME_FORMULA:
                    found[key, owner][label] = x.clone(), y.to(x.device)

        self._side_by_side(meet)
        return dict(found)

    def with_corrected(self, names: Collection[str]) -> Tensors:
        """The follower's results, less what these modules add. It stands in for a swap within one model."""
        chosen = {key: pairs for (key, owner), pairs in self._differences.items() if owner in names}

        def see(key: Crossing, owner: str, value: Any) -> Any:
            own = _tensors(value)
            moved = {id(own[k]): _corrected(own[k], *pair) for k, pair in chosen.get(key, {}).items()}
            return changed(value, lambda x: moved.get(id(x), x))

        return watch(self.follower, self.names, Stepper(), see)

    def first_piece(self, name: str) -> str:
        """The first piece in which a module parts from the whole."""
        key = next((key for key, owner in self._differences if owner == name and key in self.windows), None)
        if key is None or not self.windows[key].place:
            return ""
        what = f"call {key[1]}" if key[2] == "out" else f"the input of {key[0]} in call {key[1]}"
        return f"{what}, which has {self.windows[key].place}"
