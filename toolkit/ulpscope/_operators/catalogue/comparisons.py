"""Elementwise comparisons."""

from typing import Any

import numpy as np

from ulpscope._operators.operator import Operator


def _comparison(name: str, function: Any, torch_name: str, node: str, **fields: Any) -> Operator:
    return Operator(
        name,
        inputs=("x", "y"),
        exact=lambda x, y: np.asarray(function(x, y)).astype(int),
        spellings={
            "numpy": f"numpy.{function.__name__}(x, y)",
            "torch": f"torch.{torch_name}(x, y)",
            "paddle": f"paddle.{name}(x, y)",
            "jax": f"jax.numpy.{function.__name__}(x, y)",
            "onnxruntime": f"out = {node}(x, y)",
        },
        axes="...,...",
        repeats="...",
        domain=lambda x, y: np.broadcast_shapes(x.shape, y.shape),
        result="bool",
        unrounded=True,
        dtypes=("float32", "int32", "int64"),
        **fields,
    )


OPERATORS = (
    _comparison("greater_than", np.greater, "gt", "Greater", complex_inputs=False),
    _comparison("greater_equal", np.greater_equal, "ge", "GreaterOrEqual", complex_inputs=False),
    _comparison("equal", np.equal, "eq", "Equal", definable=True),
)
