"""ONNX Runtime, on the CPU."""

from __future__ import annotations

from typing import Any

from .base import Framework


def run_on_onnx(forward: Any, inputs: Any) -> Any:
    """`forward` gives a result, or nodes in ONNX's text syntax that compute `out` from its arguments."""
    import re

    import onnx
    import onnxruntime

    nodes = forward(*inputs)
    if not isinstance(nodes, str):
        return nodes
    feeds = {name: inputs[i].copy("C") for i, name in enumerate(forward.__code__.co_varnames[: len(inputs)])}
    graph = onnx.parser.parse_graph(f"side () => () {{ {nodes} }}")
    for name, x in feeds.items():
        if x.dtype.kind not in "biuf" or x.dtype.name.startswith("float8"):
            raise NotImplementedError(f"ONNX Runtime takes no {x.dtype.name} array")
        kind = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, kind, x.shape))
    graph.output.append(onnx.helper.make_empty_tensor_value_info("out"))
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:
        if re.search("NOT_IMPLEMENTED|Type Error|unsupported type", str(error)):
            raise NotImplementedError(f"ONNX Runtime has no kernel for {inputs[0].dtype.name}") from error
        raise
    return session.run(None, feeds)[0]


class OnnxRuntime(Framework):
    name, rank = "onnxruntime", 20
    imports = ("onnxruntime", "onnx")
    distributions, companions = ("onnxruntime", "onnxruntime-gpu"), ("onnx",)
    runner = staticmethod(run_on_onnx)

    def spelling(self, op: Any) -> str | None:
        nodes = op.spelling(self.name)
        return nodes and repr(nodes)
