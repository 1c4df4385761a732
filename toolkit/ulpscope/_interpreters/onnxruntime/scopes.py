"""Which torch module each node of an ONNX graph came from, as torch's two exporters record it."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any


def reads(node: Any) -> list[str]:
    """The values that a node takes, with those that its branches or its body take from outside."""
    names = list(node.input)
    for graph in (each.g for each in node.attribute if each.HasField("g")):
        made = {x.name for x in (*graph.input, *graph.initializer)}.union(*(x.output for x in graph.node))
        used = [*(name for inner in graph.node for name in reads(inner)), *(x.name for x in graph.output)]
        names += [name for name in used if name not in made]
    return list(dict.fromkeys(filter(None, names)))


def _recorded(node: Any, key: str) -> str:
    return next((each.value for each in node.metadata_props if each.key == f"pkg.torch.onnx.{key}"), "")


def source_of(node: Any) -> str:
    """The node's name, and the model's line if the exporter kept it."""
    frames = re.findall(r'File "(.*)", line (\d+), in .*\n\s*(.*)', _recorded(node, "stack_trace"))
    own = [frame for frame in frames if not re.search(r"[/\\]torch[/\\]", frame[0])]
    lines = [f"{os.path.basename(file)}:{line}: {code[:200]}" for file, line, code in own]
    return ", ".join([f"node {node.name or node.output[0]}", *lines[-1:]])


def _short(path: str) -> str:
    """A path from its last name that is no number, as in "layers.0"."""
    return re.sub(r".*\.(?=\D)", "", path)


def _module(node: Any, paths: dict[str, list[str]]) -> str | None:
    if scopes := re.findall(r"'([^']*)'", _recorded(node, "name_scopes")):
        names = [_short(scope) for scope in scopes[1:-1]]
    elif node.name.startswith("/"):
        names = node.name.split("/")[1:-1]
    else:
        return None
    path = ""
    for name in names:
        # A second call of a module has a suffix. A name that the model lacks is that of a wrapper.
        known = paths.get(name) or paths.get(re.sub(r"_\d+$", "", name), [])
        inside = sorted((each for each in known if each.startswith(path and f"{path}.")), key=len)
        if len(inside) > 1 and inside[0].count(".") == inside[1].count("."):
            return None
        path = inside[0] if inside else path
    return path


def _within(path: str | None) -> set[str]:
    return set(itertools.accumulate(path.split("."), "{}.{}".format)) if path else set()


class Scopes:
    """Each node's module, and by value the modules that it enters and leaves."""

    def __init__(self, nodes: Sequence[Any], outputs: Collection[str], paths: Collection[str]) -> None:
        by_name = defaultdict(list)
        for path in paths:
            by_name[_short(path)].append(path)
        found = [_module(node, by_name) for node in nodes]
        self.modules = found if any(found) else [None] * len(nodes)
        maker = {name: i for i, node in enumerate(nodes) for name in node.output}
        edges = [(maker[x], x, i) for i, node in enumerate(nodes) for x in reads(node) if x in maker]
        inside = [_within(path) for path in self.modules]
        # A node without a module may belong to that of any neighbour.
        before, after = [set(each) for each in inside], [set(each) for each in inside]
        for source, _, target in edges:
            if self.modules[target] is None:
                before[target] |= before[source]
        for source, _, target in reversed(edges):
            if self.modules[source] is None:
                after[source] |= after[target]
        self.enters, self.leaves = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
        for source, name, target in edges:
            self.leaves[name] |= before[source] - inside[target]
            self.enters[name] |= after[target] - inside[source]
            # A convolution is named after the batch norm that was folded into it, but has another input.
            if nodes[target].op_type.startswith("Conv") and "batch_norm" in _recorded(
                nodes[target], "fx_node"
            ):
                self.enters[name].discard(str(self.modules[target]))
        for name in maker.keys() & outputs:
            self.leaves[name] |= before[maker[name]]
