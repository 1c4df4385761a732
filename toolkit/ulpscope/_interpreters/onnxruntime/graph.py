"""An ONNX model as a version of a torch model."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from ulpscope._arrays.formats import Array
from ulpscope._common.errors import UlpscopeError
from ulpscope._interpreters.version import Observer, RunPart, Version

from .scopes import Scopes, reads, source_of

_LEVELS = onnxruntime.GraphOptimizationLevel
# ONNX's reference loops over the results of these in Python, so larger ones are judged with their module.
_LOOPED, _MOST_LOOPED = ("MaxPool", "AveragePool", "LpPool", "ConvTranspose", "Resize", "GridSample"), 4096
# These compute nothing, which spares a float64 copy of a large weight.
_MOVES = ("Gather", "Transpose", "Reshape", "Identity")


@contextlib.contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnx and ONNX Runtime have no base class for theirs
        raise UlpscopeError(f"{what}: {' '.join(str(error).split())[:400]}") from error


def _session(model: str | bytes, level: Any, save_to: str = "") -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 4
    if isinstance(model, bytes):  # there is one of these for each kind of node
        options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    if save_to:
        options.optimized_model_filepath = save_to
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _feeds(graph: Any, args: Sequence[Array], keywords: Mapping[str, Array]) -> dict[str, Array]:
    """The graph's inputs: by name, and the rest in order. Each is cast to the graph's format of its kind."""
    weights = {each.name for each in graph.initializer}
    wanted = {each.name: each.type.tensor_type.elem_type for each in graph.input if each.name not in weights}
    rest = [name for name in wanted if name not in keywords]
    unnamed = [x for name, x in keywords.items() if name not in wanted and rest]
    if len(rest) != len(args) + len(unnamed) or len(unnamed) > 1:
        given = ", ".join([f"{len(args)} in order", *keywords])
        raise UlpscopeError(f"The ONNX graph takes {', '.join(wanted)}, but the tensors given are {given}.")
    feeds = {**keywords, **dict(zip(rest, [*args, *unnamed], strict=True))}

    def cast(x: Array, dtype: Any) -> Array:
        return np.array(x, dtype if np.can_cast(x.dtype, dtype, "same_kind") else None, order="C")

    return {name: cast(feeds[name], helper.tensor_dtype_to_np_dtype(kind)) for name, kind in wanted.items()}


def _declared(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(
            name, helper.np_dtype_to_tensor_dtype(value[0].dtype), None
        )
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)


def _anonymous(node: Any) -> Any:
    """The node without its names, so that its likes share a session. A subgraph needs them."""
    if any(each.HasField("g") for each in node.attribute):
        return node
    inputs = [name and f"x{reads(node).index(name)}" for name in node.input]
    outputs = [name and f"y{i}" for i, name in enumerate(node.output)]
    return onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        overload=node.overload,
        input=inputs,
        output=outputs,
        attribute=node.attribute,
    )


class Graph(Version):
    name = "the ONNX graph"

    def __init__(
        self, path: str, args: Sequence[Array], keywords: Mapping[str, Array], modules: Collection[str]
    ) -> None:
        """`modules` are the paths of the torch model's."""
        with _refusing(f"{os.path.basename(path)} cannot be read as an ONNX model"):
            self.path, self.model = path, onnx.load(path)
        if not (graph := self.model.graph).output:
            raise UlpscopeError(f"{os.path.basename(path)} holds no graph with a result.")
        self.feeds, self.outputs = _feeds(graph, args, keywords), [each.name for each in graph.output]
        self.scopes = Scopes(graph.node, self.outputs, modules)
        self._weights = {each.name: each for each in graph.initializer}

    def _whole(self, level: Any, save_to: str = "") -> dict[str, Array]:
        with _refusing("ONNX Runtime cannot run the model on these inputs"):
            return dict(
                zip(self.outputs, _session(self.path, level, save_to).run(None, self.feeds), strict=True)
            )

    def run(self) -> dict[str, Array]:
        return self._whole(_LEVELS.ORT_ENABLE_ALL)

    def _alone(self, node: Any, values: Sequence[Any]) -> Any:
        """A model of one node."""
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = helper.make_graph([node], "node", [*map(_declared, reads(node), values)], outputs)
        kept = {key: getattr(self.model, key) for key in ("ir_version", "functions")}
        return helper.make_model(graph, opset_imports=self.model.opset_import, **kept)

    def _exact(self, node: Any, position: int, inputs: list[Array]) -> Array | None:
        """One result by ONNX's reference implementation. A cast is held to the value that it is given."""
        if node.op_type == "Cast":
            return inputs[0]
        if node.op_type not in _MOVES:
            inputs = [x.astype(float, copy=False) if x.dtype.kind == "f" else x for x in inputs]
        try:
            with np.errstate(all="ignore"):
                found = ReferenceEvaluator(self._alone(node, inputs)).run(
                    None, dict(zip(reads(node), inputs, strict=True))
                )
        except Exception:  # it lacks ONNX Runtime's own operators, and some forms of the others
            return None
        return np.asarray(found[position])

    def _part(
        self, index: int, node: Any, position: int, name: str, value: Array, given: list[Any]
    ) -> RunPart:
        original, arrays = self.model.graph.node[index], [x for x in given if isinstance(x, np.ndarray)]
        is_slow = node.op_type in _LOOPED and value.size > _MOST_LOOPED
        return RunPart(
            op=node.op_type,
            value=value,
            inputs=arrays,
            module=self.scopes.modules[index],
            enters=sorted(self.scopes.enters[name]),
            leaves=sorted(self.scopes.leaves[name]),
            source=source_of(original),
            exact=None
            if is_slow or len(arrays) < len(given)
            else functools.partial(self._exact, node, position),
        )

    def observe(self, see: Observer) -> dict[str, Array]:
        nodes, values, sessions = self.model.graph.node, dict[str, Any](self.feeds), dict[bytes, Any]()
        last_read = {name: index for index, node in enumerate(nodes) for name in reads(node)}

        def read(name: str) -> Any:
            return values[name] if name in values else numpy_helper.to_array(self._weights[name])

        for index, node in enumerate(nodes):
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                values[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
                continue
            with _refusing(
                f"The {node.op_type} at {source_of(node)} cannot be run alone, and so not observed"
            ):
                given, alone = [*map(read, reads(node))], _anonymous(node)
                if (model := self._alone(alone, given).SerializeToString()) not in sessions:
                    sessions[model] = _session(model, _LEVELS.ORT_DISABLE_ALL)
                results = sessions[model].run(None, dict(zip(reads(alone), given, strict=True)))
            for position, (name, value) in enumerate(zip(filter(None, node.output), results, strict=True)):
                is_numeric = isinstance(value, np.ndarray) and value.dtype != object
                new = see(self._part(index, alone, position, name, value, given)) if is_numeric else None
                values[name] = value if new is None else new
            for name in (*reads(node), *node.output):
                if last_read.get(name, index) == index and name not in self.outputs:
                    values.pop(name, None)
        return {name: read(name) for name in self.outputs}

    def optimised(self) -> "Graph":
        """The graph at the lowest level of optimisation that is nearer the real result than none is."""
        real = self.run()

        def distance(results: dict[str, Array]) -> float:
            gaps = (np.abs(results[name] - np.asarray(real[name], float)) for name in real)
            return sum(float(np.nan_to_num(gap, nan=1e30).sum()) for gap in gaps)

        plain = distance(self._whole(_LEVELS.ORT_DISABLE_ALL))
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "optimised.onnx")
            for level in (_LEVELS.ORT_ENABLE_BASIC, _LEVELS.ORT_ENABLE_EXTENDED, _LEVELS.ORT_ENABLE_ALL):
                if distance(self._whole(level, path)) < plain / 2:
                    break
            # A fused node keeps the name of just one of its nodes, so only values can line it up.
            graph = Graph(path, (), self.feeds, ())
        graph.name = f"the ONNX graph at {level.name}"
        return graph
