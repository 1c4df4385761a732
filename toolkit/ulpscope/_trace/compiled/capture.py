"""Takes the graphs that dynamo makes of a function, and leaves the user's own compiled code as it is."""

import contextlib
import copy
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo import eval_frame
from torch._dynamo.symbolic_convert import InstructionTranslator

from .graph import DynamoGraph


def _resolved(name: str, scopes: dict[str, Any]) -> Any:
    """The object that dynamo calls `L['self'].blocks.1`, or None."""
    found: Any = scopes.get(name[0])
    try:
        for key, index, attribute in re.findall(r"\['(.*?)'\]|\[(\d+)\]|\.([^.[]+)", name):
            found = getattr(found, attribute) if attribute else found[key or int(index)]
    except (LookupError, AttributeError, TypeError):
        return None
    return found


def _modules(module: torch.fx.GraphModule) -> dict[str, list[Any]]:
    """By node: the modules that it runs in, from the outermost, within the frame that is being compiled."""
    frame = InstructionTranslator.current_tx()
    scopes, found = {"L": frame.f_locals, "G": frame.f_globals}, {}
    for node in module.graph.nodes:
        stack = (_resolved(name, scopes) for name, _ in node.meta.get("nn_module_stack", {}).values())
        found[node.name] = [each for each in stack if isinstance(each, torch.nn.Module)]
    return found


class Capture:
    def __init__(self) -> None:
        self.graphs: list[DynamoGraph] = []
        self._run: Any = None
        self._is_inside = False
        self._callbacks: dict[Any, Any] = {}
        # In a region of its own, dynamo's cache does not count towards the user's recompile limit.
        self._region = next(eval_frame._next_isolate_recompiles_id)

    def _callback(self, backend: Any) -> Any:
        # Dynamo keeps what a backend returns for good, and that must not keep the weights alive.
        owner = weakref.proxy(self)

        def capture(module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
            index, context = len(owner.graphs), torch._guards.TracingContext.get()
            owner.graphs.append(
                DynamoGraph(copy.deepcopy(module), _modules(module), backend, inputs, context)
            )
            return lambda *args: owner._call(index, args)

        return eval_frame._create_wrapped_callback(eval_frame.get_compiler_fn(capture))

    def _call(self, index: int, args: tuple[Any, ...]) -> Any:
        with mock.patch.object(self, "_is_inside", True):
            return self._run(self.graphs[index], args)

    @contextlib.contextmanager
    def running(self, run: Callable[[DynamoGraph, tuple[Any, ...]], Any]) -> Iterator[None]:
        """Call `run(graph, args)` in place of each compiled graph.

        The public `force_backend` would not say which backend the user has chosen.
        """
        usual = eval_frame._callback_from_stance

        def divert(callback: Any) -> Any:
            # A backend may use torch.compile itself.
            if not (callback := usual(callback)) or self._is_inside:
                return callback
            eval_frame.set_eval_frame_isolate_recompiles_id(self._region)
            backend = eval_frame.innermost_backend(callback)
            if id(backend) not in self._callbacks:
                self._callbacks[id(backend)] = self._callback(backend)
            return self._callbacks[id(backend)]

        self._run = run
        with mock.patch.object(eval_frame, "_callback_from_stance", divert):
            yield
