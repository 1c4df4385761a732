"""The interpreter for Paddle. It widens a layer's weights, and sees nothing inside a function."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import paddle

from ulpscope._interpreters.watch import Watch


def call_wide(function: Any, inputs: Sequence[Any], keywords: Mapping[str, Any], watch: Watch) -> Any:
    if issubclass(type(function), paddle.nn.Layer):
        function = copy.deepcopy(function).to(dtype="float64")
    return function(*inputs, **keywords)
