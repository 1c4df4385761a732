"""Writes miscompiled nodes as a script with their backend, and checks that it shows the fault."""

import functools
import math
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config, decomposition

from ulpscope._common.errors import UlpscopeError, UlpscopeWarning
from ulpscope._sides.source import Script
from ulpscope._trace import thresholds as limits
from ulpscope._trace.reproducer import Reproducer, loading, script_path

from .graph import Segment, source_of
from .narrowing import Miscompiled, exact_value

_LABELLED = """def labelled(graph, inputs):
    # The fault depends on the modules that the nodes come from.
    calls = [node for node in graph.graph.nodes if node.op.startswith("call")]
    for node, stack in zip(calls, {stacks}):
        node.meta["nn_module_stack"] = stack
    return torch._dynamo.lookup_backend(backend)(graph, inputs)
"""


class _BackendScript(Script):
    """Also writes what backends are made of: operators, and objects such as a custom pass."""

    def _special(self, value: Any) -> str:
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return f"torch.ops.{value}"
        if isinstance(value, torch._ops._OpNamespace):
            return value.__name__
        if isinstance(value, dict) and value:
            return "{" + ", ".join(f"{self.code(key)}: {self.code(own)}" for key, own in value.items()) + "}"
        if type(value) in (list, tuple, set):
            # Graphs that a backend has logged are left out.
            items = ", ".join(self.code(each) for each in value if not isinstance(each, torch.fx.GraphModule))
            return f"[{items}]" if isinstance(value, list) else f"{type(value).__name__}([{items}])"
        if isinstance(value, torch.dtype):
            return repr(value)
        if callable(value) and not hasattr(value, "__name__") and type(value).__module__ != "functools":
            name = f"_object_{len(self.bound)}"
            self.bound[name] = value
            self.statements.append(f"{name} = object.__new__({self.code(type(value))})")
            self.statements.append(f"vars({name}).update({self.code(vars(value))})")
            return name
        return ""

    def _expression(self, name: str, value: Any, owner: Any) -> str:
        return self._special(value) or super()._expression(name, value, owner)

    def bind(self, name: str, value: Any, owner: Any) -> None:
        if name in self.bound or not (code := self._special(value)):
            return super().bind(name, value, owner)
        self.bound[name] = value
        self.statements.append(f"{name} = {code}")

    def code(self, value: Any) -> str:
        return self._expression("a value", value, self)

    def add_backend(self, backend: Any) -> None:
        """Define `backend`, with the settings and decompositions that the user has given Inductor."""
        function = getattr(backend, "compiler_fn", backend)
        given = config._get_dict(skip_default=True)
        settings = {key: value for key, value in given.items() if value != config._config[key].default}
        if isinstance(backend, torch._TorchCompileInductorWrapper):
            function, settings = "inductor", settings | backend.config
        elif options := getattr(backend, "kwargs", {}):
            function = functools.partial(function, **options)
        elif getattr(backend, "compiler_name", "") in torch.compiler.list_backends(()) and _is_torchs(
            function
        ):
            function = backend.compiler_name
        targets = {f"torch._inductor.config.{key}": value for key, value in settings.items()}
        for op, rule in decomposition.decompositions.items():
            # Libraries register rules for their own operators on import, and the script has none of those.
            if str(op).startswith(("aten.", "prims.")) and not _is_torchs(rule):
                targets[f"torch._inductor.decomposition.decompositions[torch.ops.{op}]"] = rule
        self.imports += ["import torch._inductor.decomposition"] if targets else []
        for target, value in (targets | {"backend": function}).items():
            self.statements.append(f"{target} = {self.code(value)}")


def _is_torchs(function: Any) -> bool:
    return str(getattr(getattr(function, "func", function), "__module__", "")).partition(".")[0] == "torch"


def _reproducer(
    fault: Miscompiled, title: str, segment: Segment, inputs: list[Any], labels: bool
) -> Reproducer:
    if any(node.op == "get_attr" for node in segment.nodes):
        raise UlpscopeError("These nodes hold a subgraph or a constant, which cannot be saved.")
    script, saved, remarks = _BackendScript(), dict[str, Any](), [source_of(segment.end)]
    try:
        script.add_backend(segment.graph.backend)
    except (UlpscopeError, RecursionError) as why:
        script, remarks = _BackendScript(), [*remarks, str(why)]
        script.statements.append('backend = "eager"  # Put your backend here.')
    code = segment.extracted().graph.python_code("self")
    for name in code.globals.keys() & set(re.findall(r"(?<![\w.])\w+", code.src)) - {"torch"}:
        script.statements.append(f"{name} = {script.code(code.globals[name])}")
    nodes = re.sub(
        r";  [\w =]+ = None", "", re.sub(r"def forward\(self(, )?", "def nodes(", code.src)
    ).strip()
    if labels:
        stacks = [
            {key: (path, kind if _is_torchs(kind) else object) for key, (path, kind) in stack.items()}
            for stack in (node.meta.get("nn_module_stack", {}) for node in segment.nodes)
        ]
        script.statements.append(_LABELLED.format(stacks=script.code(stacks)))
    given = [loading(f"x{i}", x, saved) if hasattr(x, "dtype") else repr(x) for i, x in enumerate(inputs)]
    casts = segment.graph.autocasts[segment.end]
    modes = ["torch.no_grad()", *(f"torch.autocast({device!r}, {dtype})" for device, dtype in casts.items())]
    is_dynamic = any(
        isinstance(node.meta.get("example_value"), torch.SymInt) for node in segment.graph.inputs
    )
    how = f"backend={'labelled' if labels else 'backend'}, dynamic={is_dynamic}"
    body = [
        *dict.fromkeys(script.imports),
        *(f"{each}\n" for each in script.statements),
        f"{nodes}\n",
        "def inputs():\n    return [\n" + "".join(f"        {each},\n" for each in given) + "    ]\n",
        f"with {', '.join(modes)}:",
        f"    eager, compiled = nodes(*inputs()), torch.compile(nodes, {how})(*inputs())",
        '\nprint("eager: ", error(eager))',
    ]
    return Reproducer(
        title, remarks, body, "compiled", saved, fault.value, exact_value(segment.subject(inputs))
    )


def _shows(reproducer: Reproducer) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        reproducer.write(script := Path(folder) / "reproducer.py", False)
        printed = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False).stdout
    lines = re.findall(
        r"^(eager|here|traced): +(\S+) relative error(.* [1-9]\d* not in float64)?", printed, re.M
    )
    errors = {name: math.inf if unmatched else float(error) for name, error, unmatched in lines}
    if len(errors) < 3:
        return False
    return errors["here"] > limits.WORSE * errors["eager"] and errors["here"] >= errors["traced"] / 2


def export(fault: Miscompiled, title: str, path: Any, overwrite: bool) -> str:
    """A new process tries the nodes alone, then with their modules' names, then with all before them."""
    script, segment = script_path(path, overwrite), fault.segment
    whole = segment.graph.segment(segment.end, (), is_result=not segment.key[1])
    arguments = dict(zip(segment.graph.inputs, fault.arguments, strict=True))
    choices = [(segment, fault.inputs, False), (segment, fault.inputs, True)] if segment.nodes else []
    choices.append((whole, [arguments[node] for node in whole.inputs], True))
    for choice in choices:
        if _shows(reproducer := _reproducer(fault, title, *choice)):
            return reproducer.write(script, overwrite)
    text = (
        f"In a new process, {script.name} shows only the saved result of the fault. To make the fault again, "
        "add the backend, or whatever has patched it."
    )
    warnings.warn(text, UlpscopeWarning, stacklevel=3)
    first = _reproducer(fault, title, *choices[0])
    return first._replace(remarks=[*first.remarks, text]).write(script, overwrite)
