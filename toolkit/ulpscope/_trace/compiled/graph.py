"""One of dynamo's graphs: compiled with taps that show its values, and run eagerly from tap to tap."""

import copy
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ulpscope._interpreters.torch.calls import Call, tensors
from ulpscope._interpreters.torch.interpreter import Handler
from ulpscope._interpreters.torch.places import source_line
from ulpscope._interpreters.torch.runs import Subject, autocasts
from ulpscope._interpreters.torch.shadows import is_dense

# For each graph that is running: what is shown a tapped node and its value, and returns the value to use.
_listeners: list[Callable[[int, Any], Any]] = []


@torch.library.custom_op("ulpscope::tap", mutates_args=())
def _tap(value: torch.Tensor, index: int) -> torch.Tensor:
    """No compiler can see into it, so one compilation serves the observation and every experiment."""
    return torch.empty_like(value).copy_(_listeners[-1](index, value))


_tap.register_fake(lambda value, index: torch.empty_like(value))
_tap.register_autograd(lambda context, gradient: (gradient, None))


def source_of(node: Node) -> str:
    """The innermost line outside torch, if there is one."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
    own = [each for each in frames if not each[0].startswith(torch.__path__[0] + os.sep)] or frames
    return source_line(own[-1][0], int(own[-1][1])) if own else ""


class Segment(NamedTuple):
    """The nodes that lead from known values, of taps and of the graph's inputs, to the value of `end`."""

    graph: "DynamoGraph"
    end: Node
    nodes: tuple[Node, ...]
    inputs: tuple[Node, ...]

    @property
    def key(self) -> tuple[Node, bool]:
        return self.end, self.end in self.nodes

    def extracted(self) -> GraphModule:
        graph = torch.fx.Graph()
        made = {node: graph.placeholder(node.name) for node in self.inputs}
        for node in self.nodes:
            made[node] = graph.node_copy(node, made.__getitem__)
        graph.output(made[self.end])
        return GraphModule(self.graph.module, graph)

    def subject(self, values: Sequence[Any]) -> Subject:
        subject = Subject(self.extracted().forward, tuple(values), {}, "the compiled nodes")
        subject.autocast, subject.differentiates = self.graph.autocasts[self.end], False
        return subject


class _Survey(Handler):
    """Finds what a node writes to, and whether it draws random numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.written: set[Any] = set()
        self.is_random = False

    def operation(self, call: Call) -> Any:
        self.written |= {x.untyped_storage() for x in call.written if is_dense(x)}
        self.is_random |= call.is_random
        return call.run()


class DynamoGraph:
    def __init__(
        self,
        module: GraphModule,
        modules: dict[str, list[Any]],
        backend: Any,
        inputs: list[Any],
        context: Any,
    ) -> None:
        self.module, self.modules, self.backend = module, modules, backend
        self._examples, self._context = list(inputs), context
        self.nodes: list[Node] = list(module.graph.nodes)
        self.inputs = [node for node in self.nodes if node.op == "placeholder"]
        self._order = {node: index for index, node in enumerate(self.nodes)}
        # The nodes that can be tapped: those that make a tensor, and views that pass to another module.
        self.makers: list[Node] = []
        # By node and input: the nodes that have written to that input in place by then.
        self._writers: dict[Node, dict[Node, list[Node]]] = {}
        self._changed_inputs: list[Node] = []
        self.autocasts: dict[Node, dict[str, Any]] = {}
        self.is_random = False
        self._compiled: dict[frozenset[Node], Any] = {}

    def survey(self, args: Sequence[Any]) -> Any:
        """Run eagerly, and learn which nodes share memory."""
        interpreter, survey = torch.fx.Interpreter(self.module, garbage_collect_values=False), _Survey()
        sharers, writers = defaultdict[Any, list[Node]](list), defaultdict[Any, list[Node]](list)
        makers, ever_written = set[Node](), set[Any]()
        values = interpreter.env = dict(zip(self.inputs, args, strict=True))

        def written(node: Node) -> list[Node]:
            return [w for x in filter(is_dense, tensors(values[node])) for w in writers[x.untyped_storage()]]

        for node in self.nodes:
            self._writers[node] = {each: written(each) for each in node.all_input_nodes}
            self.autocasts[node], survey.written = autocasts(), set()
            if node not in values:
                values[node] = survey.interpret(interpreter.run_node, node)
            ever_written |= survey.written
            for storage in survey.written:
                writers[storage].append(node)
            if isinstance(x := values[node], torch.Tensor) and is_dense(x):
                others = sharers[storage := x.untyped_storage()]
                is_new = storage in survey.written or not others
                others.append(node)
                if is_new and self._takes_over(node, others, values):
                    makers.add(node)
                    writers[storage] = []
        for storage in sharers.keys() - ever_written:
            makers.update(filter(self._leaves_module, sharers[storage]))
        self.makers = [node for node in self.nodes if node in makers]
        self._changed_inputs, self.is_random = [*filter(written, self.inputs)], survey.is_random
        return values[self.nodes[-1]]

    def _leaves_module(self, node: Node) -> bool:
        if not node.op.startswith("call") or self.nodes[-1] in node.users:
            return False
        return any(self.modules[user.name] != self.modules[node.name] for user in node.users)

    def _takes_over(self, node: Node, others: list[Node], values: dict[Node, Any]) -> bool:
        """Make a node that works in place stand for the earlier names of its tensor, if it covers them."""

        def is_later(user: Node) -> bool:
            return self._order[user] > self._order[node]

        live = [each for each in others[:-1] if any(map(is_later, each.users))]
        if not all(each.op.startswith("call") for each in others):
            return False
        if not all(values[each].is_set_to(values[node]) for each in live):
            return False
        for each in live:
            each.replace_all_uses_with(node, is_later)
        return True

    def segment(self, end: Node, taps: Collection[Node], is_result: bool = False) -> Segment:
        """A result that is tapped has a segment without nodes, which shows a change after the last tap."""
        nodes, inputs = set[Node](), set[Node]()
        waiting = [end, *self._writers[self.nodes[-1]][end]] if is_result else [end]
        while waiting:
            node = waiting.pop()
            if node.op == "placeholder" or (node in taps and (is_result or node is not end)):
                inputs.add(node)
            elif node not in nodes:
                nodes.add(node)
                waiting += itertools.chain(node.all_input_nodes, *self._writers[node].values())
        in_order = (tuple(sorted(each, key=self._order.__getitem__)) for each in (nodes, inputs))
        return Segment(self, end, *in_order)

    def _compile(self, taps: frozenset[Node]) -> Any:
        module = copy.deepcopy(self.module)
        for index, node in enumerate(list(module.graph.nodes)):
            if self.nodes[index] in taps:
                with module.graph.inserting_after(node):
                    tap = module.graph.call_function(torch.ops.ulpscope.tap.default, (node, index))
                tap.meta["example_value"] = node.meta.get("example_value")
                node.replace_all_uses_with(tap, lambda user, tap=tap: user is not tap)
        module.recompile()
        with torch._guards.tracing(self._context):
            return self.backend(module, list(self._examples))

    def run(
        self, args: Sequence[Any], taps: Collection[Node], see: Callable[[Segment, list[Any], Any], Any]
    ) -> Any:
        """Run by the backend. `see` gets each segment, its inputs and its value, and returns one to use."""
        taps = frozenset(node for node in self.makers if node in taps)
        if taps not in self._compiled:
            self._compiled[taps] = self._compile(taps)
        known = dict(zip(self.inputs, args, strict=True))
        known |= {node: known[node].detach().clone() for node in self._changed_inputs}

        def show(segment: Segment, value: Any) -> Any:
            return see(segment, [known[each] for each in segment.inputs], value)

        def listen(index: int, value: Any) -> Any:
            node = self.nodes[index]
            value = value.detach().to(node.meta["example_value"].dtype, copy=True)
            known[node] = show(self.segment(node, taps), value)
            return known[node]

        _listeners.append(listen)
        try:
            results = list(self._compiled[taps](*args))
        finally:
            _listeners.pop()
        for place, node in enumerate(self.nodes[-1].args[0]):
            if isinstance(x := results[place], torch.Tensor) and is_dense(x):
                results[place] = show(self.segment(node, taps, is_result=True), x)
        return results
