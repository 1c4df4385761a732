"""A Paddle model as a version for a trace. Hooks show what enters and leaves each layer."""

import contextlib
import inspect
import itertools
import math
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import paddle

from ulpscope._arrays.convert import is_array, to_array
from ulpscope._arrays.frameworks import FRAMEWORKS
from ulpscope._interpreters.tape import source_line
from ulpscope._interpreters.version import Observer, Port, Results, RunPart
from ulpscope._sides.state import keeping_modules, seeded, stateful
from ulpscope._sides.tensors import convert

_mapped = paddle.utils.map_structure


def _children(modules: Mapping[str, Any]) -> dict[str, dict[str, int]]:
    """For each parent, how many elements the largest weight of each child has."""
    found = defaultdict[str, dict[str, int]](dict)
    for path, module in modules.items():
        parent, _, name = path.rpartition(".")
        found[parent][name] = max((math.prod(x.shape) for x in module.parameters()), default=0)
    return found


def _namesakes(layers: Mapping[str, Any], modules: Mapping[str, Any]) -> set[str]:
    """The paths that mean the same in both. A number does not, in a list that holds other things."""
    own, theirs, found = _children(layers), _children(modules), {""}
    for path in sorted(layers.keys() & modules.keys()):
        parent, _, name = path.rpartition(".")
        if parent in found and (not name.isdigit() or own[parent] == theirs[parent]):
            found.add(path)
    return found


def _calling_line() -> str:
    """The user's line that calls the running layer. There is none if only Paddle's containers do."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    for frame in itertools.takewhile(lambda frame: frame.f_code is not Layers.run.__code__, frames):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("paddle", "ulpscope"):
            return source_line(frame.f_code.co_filename, frame.f_lineno)
    return ""


class Layers(Port):
    name = "the Paddle model"

    def __init__(self, function: Any, args: Any, kwargs: Any, modules: Mapping[str, Any]) -> None:
        """`modules` are the torch model's, by path."""
        super().__init__(function, args, kwargs)
        roots = [each for _, each in stateful(function) if isinstance(each, paddle.nn.Layer)]
        self.layers = [pair for root in roots for pair in root.named_sublayers(include_self=True)]
        # With several models in one function, a path does not say which is meant.
        named = {path: layer for path, layer in self.layers if path and len(roots) == 1}
        self.shared = {path: named.get(path) for path in _namesakes(named, modules)}
        weights = (x for root in roots for x in root.parameters())
        self.device = next(map(FRAMEWORKS["paddle"].device_of, weights), "cpu")

    def run(self) -> Results:
        def tensor(x: Any) -> Any:
            return convert(to_array(x), "paddle", self.device) if is_array(x) else x

        # A seed makes dropout repeat itself.
        with self.reporting(), FRAMEWORKS["paddle"].settings(True, False), seeded(0), paddle.no_grad():
            args, kwargs = _mapped(tensor, (self.args, self.kwargs))
            with keeping_modules(self.function):
                results = self.function(*args, **kwargs)
                return _mapped(lambda x: to_array(x).copy() if is_array(x) else x, results)

    def observe(self, see: Observer) -> Results:
        with contextlib.ExitStack() as stack:
            running: list[str | None] = [""]
            for path, layer in {id(layer): (path, layer) for path, layer in reversed(self.layers)}.values():
                stack.enter_context(self._hooked(layer, path, running, see))
            results = self.run()
        if self.layers:
            return results

        def show(x: Any) -> Any:
            new = see(RunPart("the Paddle function", x)) if is_array(x) else None
            return x if new is None else new

        return _mapped(show, results)

    @contextlib.contextmanager
    def _hooked(self, layer: Any, path: str, running: list[str | None], see: Observer) -> Iterator[None]:
        """`running` has the torch path, or None, of each layer that has been entered and not yet left."""
        names = [path] if path in self.shared else []
        op = f"paddle.{type(layer).__name__}"

        def shown(value: Any, **fields: Any) -> Any:
            def show(x: Any) -> Any:
                if not isinstance(x, paddle.Tensor):
                    return x
                new = see(RunPart(value=to_array(x), module=running[-1], source=_calling_line(), **fields))
                return x if new is None else convert(new, "paddle", self.device)

            return _mapped(show, value)

        def enter(layer: Any, args: Any, kwargs: Any) -> Any:
            given = shown((args, kwargs), op=f"the input of {op}", enters=names)
            running.append(path if names else None)
            return given

        def leave(layer: Any, args: Any, result: Any) -> Any:
            read = [
                *args,
                *layer.parameters(include_sublayers=False),
                *layer.buffers(include_sublayers=False),
            ]
            inputs = [to_array(x) for x in read if isinstance(x, paddle.Tensor)]
            result = shown(result, op=op, leaves=names, inputs=inputs)
            running.pop()
            return result

        with contextlib.ExitStack() as stack:
            stack.callback(layer.register_forward_pre_hook(enter, with_kwargs=True).remove)
            stack.callback(layer.register_forward_post_hook(leave).remove)
            yield

    def describe(self, module: str) -> tuple[str, str] | None:
        layer = self.shared.get(module)
        if layer is not None and layer.training and "Dropout" in type(layer).__name__:
            return "different code", "Paddle's layer is in training mode"
        return None
