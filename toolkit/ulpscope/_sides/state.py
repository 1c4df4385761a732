"""Puts back what running the user's code changes: its modules, and the random state."""

import collections
import contextlib
import functools
import math
import random
import sys
import sysconfig
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ulpscope._arrays.frameworks import FRAMEWORKS
from ulpscope._arrays.frameworks.base import Framework

# While one thread has a module in a changed state, no other may save or use it.
MODULE_LOCK = threading.RLock()
# Before each run, a parameter or another tensor is copied if it has at most this many elements. That
# covers statistics and caches. Large weights are copied only if a rehearsal shows that they are written to.
_MOST_COPIED_PARAMETER, _MOST_COPIED = 2**14, 2**22
# The search for modules looks at this many objects, the nearest first.
_MOST_SEARCHED = 1000
# A longer list or dict, such as a vocabulary, is taken to be constant data.
_MOST_ITEMS = 2000
# A module's state includes objects this far away, such as the tensors in the layers of its cache.
_STATE_DEPTH = 5

_LIBRARIES = tuple(sysconfig.get_paths()[key] for key in ("stdlib", "purelib", "platlib"))
_CONTAINERS = (dict, list, set, tuple)
# By their ids, the large tensors that a rehearsal saw being written to.
_written: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """For a whole call of ulpscope. Its runs still draw different numbers, so a random side shows."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        for adapter in _with_modules():
            for get_state, set_state in adapter.generators():
                stack.callback(set_state, get_state())
        yield


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Within this, what the global generators draw follows from `seed`."""
    with keeping_random_state():
        random.seed(seed)
        np.random.seed(seed)
        for name, setter in (("torch", "manual_seed"), ("paddle", "seed")):
            if name in sys.modules:
                getattr(sys.modules[name], setter)(seed)
        yield


def _with_modules() -> list[Framework]:
    return [each for each in FRAMEWORKS.values() if each.module_class and each.name in sys.modules]


def _contents(value: Any) -> list[Any]:
    """What a container or an ordinary object holds. Loggers, locks and the like are left alone."""
    if issubclass(kind := type(value), _CONTAINERS):
        return list(value.values() if isinstance(value, dict) else value) if len(value) <= _MOST_ITEMS else []
    is_standard = str(kind.__module__).partition(".")[0] in sys.stdlib_module_names
    if issubclass(kind, type | types.ModuleType) or (is_standard and kind is not types.SimpleNamespace):
        return []
    return [vars(value)] if kind.__dictoffset__ else []


def _names(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _reached_from(value: Any) -> list[Any]:
    if (kind := type(value)) is types.MethodType:
        return [value.__self__, value.__func__]
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind is not types.FunctionType:
        return [*_contents(value), *([kind.__call__] if callable(value) else [])]
    found = [value.__defaults__, value.__kwdefaults__]
    for cell in value.__closure__ or ():
        with contextlib.suppress(ValueError):  # it has no value yet
            found.append(cell.cell_contents)
    # Following a library's globals would walk through the whole library.
    if not value.__code__.co_filename.startswith(_LIBRARIES) and not str(value.__module__).startswith(
        "ulpscope"
    ):
        names = _names(value.__code__)
        used = [value.__globals__.get(name) for name in names]
        imported = [vars(each) for each in used if type(each) is types.ModuleType]
        own = [each for each in imported if not str(each.get("__file__")).startswith(_LIBRARIES)]
        found += [*used, *(scope.get(name) for scope in own for name in names)]
    return found


def stateful(function: Any) -> Iterator[tuple[Framework, Any]]:
    """The modules and optimizers that `function` can reach."""
    adapters, seen = _with_modules(), {id(None): None}
    waiting = collections.deque([function])
    kinds = tuple(each.stateful_classes() for each in adapters)
    while adapters and waiting and len(seen) < _MOST_SEARCHED:
        if id(value := waiting.popleft()) not in seen:
            seen[id(value)] = value
            if issubclass(type(value), kinds):
                yield next(each for each in adapters if each.is_stateful(value)), value
                waiting.append(getattr(type(value), "forward", None))
            else:
                waiting += _reached_from(value)


def _state_of(roots: Iterable[tuple[Framework, Any]]) -> tuple[list[Any], list[tuple[Framework, Any]]]:
    """The dicts, lists and sets that hold the state of these modules, and their tensors."""
    containers, tensors, seen = [], [], set()
    for adapter, root in roots:
        waiting = [(root, 0)]
        while waiting:
            value, depth = waiting.pop()
            if id(value) in seen or depth > _STATE_DEPTH:
                continue
            seen.add(id(value))
            if issubclass(type(value), _CONTAINERS):
                if not isinstance(value, tuple) and len(value) <= _MOST_ITEMS:
                    containers.append(value)
                if not value:
                    continue
            elif adapter.owns(value):
                tensors.append((adapter, value))
                if value.is_leaf and (grad := value.grad) is not None:
                    tensors.append((adapter, grad))
                continue
            elif adapter.is_module(value):
                # A lazy module's first run makes its weights, and changes its class for good.
                if hasattr(type(value), "has_uninitialized_params") and value.has_uninitialized_params():
                    continue
                depth = 0
            held = (each for each in _contents(value) if type(each) not in (bool, int, str, types.NoneType))
            waiting += [(each, depth + 1) for each in held]
    return containers, tensors


def _is_copied(tensor: Any) -> bool:
    most = _MOST_COPIED_PARAMETER if "Param" in type(tensor).__name__ else _MOST_COPIED
    return math.prod(tensor.shape) <= most or _written.get(id(tensor)) is tensor


def _identities(container: Any) -> list[int]:
    return list(map(id, [*container, *container.values()] if isinstance(container, dict) else container))


def _refill(container: Any, saved: Any) -> None:
    """Only a container that has changed is touched."""
    if (container or saved) and _identities(container) != _identities(saved):
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(saved)


@contextlib.contextmanager
def keeping_modules(function: Any) -> Iterator[None]:
    """For one run. Its result has to be read inside, since that may be a buffer or a gradient."""
    if not (roots := list(stateful(function))):
        yield
        return
    with MODULE_LOCK:
        containers, tensors = _state_of(roots)
        saved = [dict(each) if isinstance(each, dict) else list(each) for each in containers]
        restores = [adapter.checkpoint(x, _is_copied(x)) for adapter, x in tensors]
        try:
            yield
        finally:
            for container, contents in zip(containers, saved, strict=True):
                _refill(container, contents)
            for restore in restores:
                restore()


def rehearse(function: Any, run: Callable[[], Any]) -> int:
    """Learn which large tensors of its modules `run` writes to, as an optimizer's step does.

    Gives the number of elements in its large tensors.
    """
    _, tensors = _state_of(stateful(function))
    if large := [x for adapter, x in tensors if adapter.name == "torch" and not _is_copied(x)]:
        from .writes import undoing_writes

        with keeping_modules(function), undoing_writes(large) as written, contextlib.suppress(Exception):
            run()
        _written.update({id(x): x for x in written})
    return sum(math.prod(x.shape) for x in large)
